"""The anthropic, openai and ollama packages in a two-step tool loop with a real model.

The model is too small to choose a tool by itself, so the first step requires one, and it then has to read the result.
"""

import json
from pathlib import Path
from typing import Literal

import anthropic
import ollama
import openai
import pydantic
import pytest
from conftest import REPOSITORY, running

QUESTION = {"role": "user", "content": "What is the temperature in Oslo?"}
PARAMETERS = {"type": "object", "properties": {"city": {"enum": ["Oslo"]}}, "required": ["city"]}
FUNCTION = {"name": "temperature", "description": "The temperature in a city", "parameters": PARAMETERS}
RESULT = "The temperature in Oslo is 17 degrees."


class Capital(pydantic.BaseModel):
    city: Literal["Paris", "Oslo", "Rome"]


@pytest.fixture(scope="module")
def url():
    template = Path(__file__).parent / "tools.jinja"
    with running("--model", f"hf:{REPOSITORY}", "--ctx", 1024, "--temp", 0, "--chat-template-file", template) as server:
        yield server.url


@pytest.fixture
def gpt(url):
    return openai.OpenAI(base_url=f"{url}/v1", api_key="unused", max_retries=0)


def test_anthropic_messages(url):
    client = anthropic.Anthropic(base_url=url, api_key="unused", max_retries=0)
    request = {"model": "any", "tools": [{"name": "temperature", "input_schema": PARAMETERS}]}
    choice = {"type": "tool", "name": "temperature"}
    with client.messages.stream(**request, messages=[QUESTION], tool_choice=choice, max_tokens=200) as stream:
        first = stream.get_final_message()
    call = first.content[-1]
    assert (first.stop_reason, call.name, call.input) == ("tool_use", "temperature", {"city": "Oslo"})

    result = {"type": "tool_result", "tool_use_id": call.id, "content": RESULT}
    messages = [QUESTION, {"role": "assistant", "content": first.content}, {"role": "user", "content": [result]}]
    second = client.messages.create(**request, messages=messages, max_tokens=200)
    assert second.stop_reason == "end_turn" and "17" in second.content[-1].text
    count = client.messages.count_tokens(**request, messages=messages).input_tokens
    assert count == second.usage.input_tokens + second.usage.cache_read_input_tokens
    assert second.usage.cache_read_input_tokens >= first.usage.input_tokens


def test_openai_chat(gpt):
    request = {"model": "any", "tools": [{"type": "function", "function": FUNCTION}], "max_tokens": 200}
    with gpt.chat.completions.stream(**request, messages=[QUESTION], tool_choice="required") as stream:
        first = stream.get_final_completion().choices[0]
    call = first.message.tool_calls[0]
    assert (first.finish_reason, json.loads(call.function.arguments)) == ("tool_calls", {"city": "Oslo"})

    result = {"role": "tool", "tool_call_id": call.id, "content": RESULT}
    second = gpt.chat.completions.create(**request, messages=[QUESTION, first.message, result]).choices[0]
    assert second.finish_reason == "stop" and "17" in second.message.content


def test_openai_responses(gpt):
    request = {"model": "any", "tools": [{"type": "function", **FUNCTION}], "max_output_tokens": 200}
    first = gpt.responses.create(**request, input=[QUESTION], tool_choice="required")
    call = first.output[-1]
    assert (call.type, json.loads(call.arguments)) == ("function_call", {"city": "Oslo"})

    result = {"type": "function_call_output", "call_id": call.call_id, "output": RESULT}
    with gpt.responses.stream(**request, input=[QUESTION, *first.output, result]) as stream:
        assert "17" in stream.get_final_response().output_text


def test_ollama_chat(url):
    call = ollama.Message.ToolCall(function={"name": "temperature", "arguments": {"city": "Oslo"}})
    said = ollama.Message(role="assistant", tool_calls=[call])
    messages = [QUESTION, said, {"role": "tool", "tool_name": "temperature", "content": RESULT}]
    tools = [{"type": "function", "function": FUNCTION}]
    reply = ollama.Client(host=url).chat("any", messages, tools=tools, options={"num_predict": 200})
    assert "17" in reply.message.content


def test_a_pydantic_model_as_the_format(url, gpt):
    question = [{"role": "user", "content": "What is the capital of France?"}]
    chat = gpt.chat.completions.parse(model="any", messages=question, response_format=Capital)
    response = gpt.responses.parse(model="any", input=question, text_format=Capital)
    message = anthropic.Anthropic(base_url=url, api_key="unused").messages.parse(
        model="any", messages=question, output_format=Capital, max_tokens=200
    )
    answers = [chat.choices[0].message.parsed, response.output_parsed, message.parsed_output]
    assert answers == [Capital(city="Paris")] * 3
