"""Renders chats through candor and through Python's Jinja, set up as transformers does, and lists any difference.

Usage: compare.py CANDOR TEMPLATE.jinja...    (needs jinja2)

A case is `same` if both give the same bytes or both refuse it, and `helped` if Python's Jinja fails on it or loses a
message or reasoning while candor, having rearranged it, does not.
The status is 1 if any case is `different`.
"""

import contextlib
import json
import subprocess
import sys
import urllib.error
import urllib.request
from collections import Counter
from collections.abc import Iterator
from datetime import datetime
from pathlib import Path
from typing import Any, NoReturn

import jinja2
from jinja2.sandbox import ImmutableSandboxedEnvironment

Json = dict[str, Any]

MODEL = Path(__file__).parent.parent / "reference/cases/llama2.gguf"
TOKENS = {"bos_token": "<|endoftext|>", "eos_token": "<|im_end|>"}
ODD = "a<b & it's é \"😸\"\n\\"
PROPERTIES = {
    "zone": {"type": "string", "description": ODD, "enum": ["b", "a"], "default": "b"},
    "days": {"type": "number", "description": "How many", "minimum": 0.5, "default": 1e-05},
    "tags": {"type": "array", "description": "Tags", "items": {"type": "string"}},
    "more": {"type": "object", "description": "More", "properties": {"on": {"type": "boolean", "default": True}}},
    "note": {"type": ["string", "null"], "description": "A note"},
    "either": {"description": "Either", "oneOf": [{"type": "integer"}, {"type": "string"}]},
}
PARAMETERS = {"type": "object", "properties": PROPERTIES, "required": ["zone"], "additionalProperties": False}
TOOLS = [
    {"type": "function", "function": {"name": "weather", "description": ODD, "parameters": PARAMETERS}},
    {"type": "function", "function": {"name": "now", "description": "Time", "parameters": {"properties": {}}}},
]
ARGUMENTS = {"zone": ODD, "days": 1e-05, "tags": ["x", ODD], "more": {"on": True, "far": 1e16}, "note": None}


def say(role: str, content: str, **fields: Any) -> Json:
    return {"role": role, "content": content, **fields}


def calling(*ids: str, content: str = "", **fields: Any) -> list[Json]:
    calls = [{"id": id, "type": "function", "function": {"name": "weather", "arguments": ARGUMENTS}} for id in ids]
    results = [say("tool", f"{ODD} {id}", tool_call_id=id) for id in ids]
    return [say("assistant", content, tool_calls=calls, **fields), *results]


SYSTEM, USER = say("system", f" First {ODD}"), say("user", f"{ODD} ")
THOUGHT = {"reasoning_content": "Hm.", "thinking": "Hm."}
CHATS: dict[str, Json] = {
    "question": {"messages": [USER]},
    "turns": {"messages": [SYSTEM, USER, say("assistant", ODD, **THOUGHT), say("user", "More")]},
    "no generation prompt": {"messages": [USER, say("assistant", ODD)], "add_generation_prompt": False},
    "thinking": {"messages": [USER], "chat_template_kwargs": {"enable_thinking": True, "reasoning_effort": "high"}},
    "no thinking": {"messages": [USER], "chat_template_kwargs": {"enable_thinking": False}},
    "tools": {"messages": [SYSTEM, USER], "tools": TOOLS},
    "call": {"messages": [USER, *calling("a00000001", **THOUGHT)], "tools": TOOLS},
    "parallel calls": {"messages": [USER, *calling("a00000001", "a00000002", content="Wait.")], "tools": TOOLS},
    "past call": {"messages": [SYSTEM, USER, *calling("a00000001"), say("assistant", "So."), USER], "tools": TOOLS},
    "long id": {"messages": [USER, *calling("call_0123456789", content="Wait.", **THOUGHT)], "tools": TOOLS},
    "bare tool": {"messages": [USER], "tools": [{"type": "function", "function": {"name": "now"}}]},
    "systems": {"messages": [SYSTEM, say("system", "Second"), USER, say("system", "Third")]},
}


def raise_exception(message: str) -> NoReturn:
    raise jinja2.TemplateError(message)


def python_prompt(source: str, chat: Json) -> str | None:
    env = ImmutableSandboxedEnvironment(trim_blocks=True, lstrip_blocks=True, extensions=["jinja2.ext.loopcontrols"])
    env.filters["tojson"] = lambda value, **options: json.dumps(value, **{"ensure_ascii": False} | options)
    env.globals.update(raise_exception=raise_exception, strftime_now=datetime.now().strftime)
    for tag in ("generation", "endgeneration"):
        source = source.replace(f" {tag} %}}", f" {tag.replace('generation', 'with')} %}}")
        source = source.replace(f" {tag} -%}}", f" {tag.replace('generation', 'with')} -%}}")
    variables = {"tools": None, "documents": None, "add_generation_prompt": True} | TOKENS | chat
    try:
        return env.from_string(source).render(variables | chat.get("chat_template_kwargs", {}))
    except (jinja2.TemplateError, TypeError, RecursionError):
        return None


@contextlib.contextmanager
def serving(candor: str, template: str) -> Iterator[str]:
    command = [candor, "serve", "--model", str(MODEL), "--port", "0", "--chat-template-file", template]
    with subprocess.Popen(command, stderr=subprocess.PIPE, text=True) as server:
        try:
            yield next((line.split()[-1] for line in server.stderr or () if "is listening on" in line), "")
        finally:
            server.kill()


def candor_prompt(url: str, chat: Json) -> str | None:
    opener = urllib.request.build_opener(urllib.request.ProxyHandler({}))
    try:
        return json.load(opener.open(f"{url}/apply-template", json.dumps(chat).encode()))["prompt"] if url else None
    except urllib.error.HTTPError:
        return None


def verdict(source: str, chat: Json, ours: str | None) -> str:
    theirs = python_prompt(source, chat)
    shows_no_tools = "tools" in chat and theirs == python_prompt(source, chat | {"tools": None})
    if ours == theirs or (ours is None and shows_no_tools):
        return "same"
    texts = [message["content"].split()[0] for message in chat["messages"] if message["role"] == "system"]
    texts += ["Hm."] if ours and "Hm." in ours else []
    loses = theirs is None or any(text not in theirs for text in texts)
    return "helped" if ours and loses and all(text in ours for text in texts) else "different"


def main(candor: str, *templates: str) -> bool:
    totals: Counter[str] = Counter()
    for template in templates:
        with serving(candor, template) as url:
            for name, chat in CHATS.items():
                found = verdict(Path(template).read_text(), chat, candor_prompt(url, chat))
                totals[found] += 1
                if found != "same":
                    print(f"{Path(template).stem}, {name}: {found}")
    print(dict(totals))
    return totals["different"] > 0


if __name__ == "__main__":
    sys.exit(main(*sys.argv[1:]))
