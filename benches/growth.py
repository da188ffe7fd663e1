"""Measures how the time and memory that a request takes before the model runs grow with its size. Linux only.

    python3 benches/growth.py -- target/release/candor serve --model M --ctx 128

Each size gets a fresh server. A row gives the best of three times, and how far the first raised peak memory.
"""

import argparse
import json
import time
from collections.abc import Callable
from contextlib import closing
from http.client import HTTPConnection
from typing import Any

from soak import CHAT, PATIENCE, form, peak_bytes, serving, shaped

MESSAGES = [1_000, 10_000, 100_000]
BYTES = [100_000, 1_000_000, 10_000_000]


def chat(size: int) -> dict[str, Any]:
    roles = ["assistant", "user"]
    messages = [{"role": roles[turn % 2], "content": f"This is turn {turn}."} for turn in range(1, size)]
    return {"messages": [{"role": "system", "content": "Be brief."}, *messages], "max_tokens": 0}


def word(size: int) -> str:
    return "abcdefghij" * (size // 10)


# Each has a route, the status that it must give, its sizes, and the body for a size.
CASES: dict[str, tuple[str, int, list[int], Callable[[int], dict[str, Any]]]] = {
    "messages, refused": (CHAT, 400, MESSAGES, chat),
    "messages, trimmed": (CHAT, 200, MESSAGES, lambda size: chat(size) | {"truncation": "auto"}),
    "messages, tokenized": ("/tokenize", 200, MESSAGES, chat),
    "properties, compiled": (CHAT, 200, [50, 500, 5000], lambda size: shaped(form(size), 0)),
    "bytes in one word, refused": (CHAT, 400, BYTES, lambda size: {"messages": [{"role": "user", "content": word(size)}]}),
    "bytes in one word, tokenized": ("/tokenize", 200, BYTES, lambda size: {"content": word(size)}),
}


def seconds(port: int, path: str, status: int, body: dict[str, Any]) -> float:
    text = json.dumps(body)
    with closing(HTTPConnection("127.0.0.1", port, timeout=PATIENCE)) as connection:
        start = time.perf_counter()
        connection.request("POST", path, text)
        response = connection.getresponse()
        answer = response.read()
        if response.status != status:
            raise SystemExit(f"{path} gave {response.status}: {answer[:300]!r}")
        return time.perf_counter() - start


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("command", nargs="+", help="a command that serves a chat model with a small window")
    command = parser.parse_args().command
    for name, (path, status, sizes, body) in CASES.items():
        for size in sizes:
            with serving(command) as (process, port):
                # The first request builds the tokenizer and reads the weights.
                seconds(port, CHAT, 200, chat(100) | {"truncation": "auto"})
                before = peak_bytes(process.pid, reset=True)
                times = [seconds(port, path, status, body(size))]
                grown = peak_bytes(process.pid) - before
                times += [seconds(port, path, status, body(size)) for _ in range(2)]
            print(f"{size:>10} {name:30} {1000 * min(times):8.0f} ms {grown / 2**20:7.1f} MiB", flush=True)


if __name__ == "__main__":
    main()
