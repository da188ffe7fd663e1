"""The openai, ollama and litellm packages."""

import subprocess

import litellm
import ollama
import openai
import pytest

QUESTION = [{"role": "user", "content": "What is the capital of France?"}]
TOO_LONG = [{"role": "user", "content": "word " * 1100}]


def test_openai(smollm):
    client = openai.OpenAI(base_url=f"{smollm.url}/v1", api_key="unused", max_retries=0)
    assert client.models.list().data[0].max_model_len == 1024
    options = {"model": "any", "messages": QUESTION, "temperature": 0, "max_tokens": 12, "logprobs": True}
    whole = client.chat.completions.create(**options)
    assert "Paris" in whole.choices[0].message.content and whole.context["window"] == 1024
    with client.chat.completions.stream(**options | {"max_tokens": None}, stream_options={"include_usage": True}) as stream:
        streamed = stream.get_final_completion()
    assert streamed.choices[0].message.content.startswith(whole.choices[0].message.content)
    assert len(streamed.choices[0].logprobs.content) == streamed.usage.completion_tokens
    with pytest.raises(openai.BadRequestError) as refusal:
        client.chat.completions.create(model="any", messages=TOO_LONG, stream=True)
    assert refusal.value.code == "context_length_exceeded"


def test_ollama(smollm):
    client, options = ollama.Client(host=smollm.url), {"temperature": 0, "num_predict": 12}
    name = client.list().models[0].model
    assert client.ps().models[0].context_length == client.show(name).modelinfo["llama.context_length"] == 1024
    whole = client.chat(name, QUESTION, options=options)
    assert "Paris" in whole.message.content and whole.total_duration > whole.eval_duration > 0
    parts = list(client.generate(name, QUESTION[0]["content"], options=options, stream=True))
    assert "".join(part.response for part in parts) == whole.message.content
    assert len(parts[-1].context) == whole.prompt_eval_count + whole.eval_count
    assert client.chat(name, [{"role": "system", "content": ""}, *QUESTION], options=options).done
    with pytest.raises(ollama.ResponseError, match="prompt is too long"):
        list(client.chat(name, TOO_LONG, stream=True))
    with pytest.raises(ollama.ResponseError, match="Manage models with Ollama"):
        client.pull(name)


@pytest.mark.parametrize(("model", "path"), [("openai/any", "/v1"), ("ollama_chat/any", "")])
def test_litellm_gets_an_answer(smollm, model, path):
    reply = litellm.completion(model, QUESTION, api_base=smollm.url + path, api_key="unused", temperature=0, max_tokens=12)
    assert "Paris" in reply.choices[0].message.content


@pytest.mark.parametrize("stream", [False, True])
def test_litellm_recognises_an_overflow(smollm, stream):
    with pytest.raises(litellm.ContextWindowExceededError):
        litellm.completion("openai/any", TOO_LONG, api_base=f"{smollm.url}/v1", api_key="unused", stream=stream)


def test_ollamas_own_command(smollm, program, tmp_path):
    def ollama_says(*words):
        variables = {"OLLAMA_HOST": smollm.url, "HOME": str(tmp_path), "OLLAMA_NO_CLOUD": "1"}
        return subprocess.check_output([program("ollama"), *words], env=variables, stdin=subprocess.DEVNULL, text=True, timeout=60)

    assert "SmolLM2" in ollama_says("list") and "1024" in ollama_says("ps")
    assert "1024" in ollama_says("show", "smollm")
    assert ollama_says("run", "smollm", "What is the capital of France?").strip()
