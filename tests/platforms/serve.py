#!/usr/bin/env python3
"""Checks a build of candor that the Rust tests cannot start: one for another platform, or one from a wheel.

    serve.py [--tier NAME] [--cases] [--hub] -- COMMAND ...

It always scores a reference case and has a chat. `--cases` scores them all, and `--hub` downloads, converts and chats
with a real model, in a cache of its own.
"""

import argparse
import json
import os
import re
import subprocess
import tempfile
import time
import urllib.request
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

CASES = Path(__file__).resolve().parents[1] / "reference" / "cases"
# An emulator is slow. These are enough for a panel, and for more than two pages.
SCORED_TOKENS = 70
PATIENCE_SECONDS = 1800


@contextmanager
def serving(command: list[str], tier: str | None) -> Iterator[str]:
    """Gives the server's address. It runs in an empty folder, which is its cache too."""
    with tempfile.TemporaryDirectory() as folder:
        log = Path(folder, "log")
        with log.open("w") as out:
            server = subprocess.Popen([*command, "--port", "0"], stdout=out, stderr=out, cwd=folder, env=os.environ | {"HF_HOME": folder})
        try:
            deadline = time.monotonic() + PATIENCE_SECONDS
            while not (found := re.search(r"listening on (http://\S+)", log.read_text(errors="replace"))):
                assert server.poll() is None and time.monotonic() < deadline, log.read_text(errors="replace")
                time.sleep(0.05)
            assert tier is None or f"cpu_tier={tier} " in log.read_text(), log.read_text()
            yield found[1]
        finally:
            server.terminate()
            server.wait()


def post(url: str, body: dict[str, Any]) -> dict[str, Any]:
    request = urllib.request.Request(url, json.dumps(body | {"temperature": 0}).encode())
    with urllib.request.urlopen(request, timeout=PATIENCE_SECONDS) as reply:
        return json.load(reply)["choices"][0]


def chat(url: str, text: str, tokens: int) -> dict[str, Any]:
    return post(f"{url}/v1/chat/completions", {"messages": [{"role": "user", "content": text}], "max_tokens": tokens})


def check_case(command: list[str], tier: str | None, path: Path) -> None:
    case = json.loads(path.read_text())
    with serving([*command, "serve", "--model", str(CASES / case["model"]), "--ctx", "4096", *case["flags"]], tier) as url:
        body = {"prompt": case["prompt"][:SCORED_TOKENS], "echo": True, "logprobs": 1, "max_tokens": 0}
        found = post(f"{url}/v1/completions", body)["logprobs"]["token_logprobs"][1:]
        expected = case["prompt_logprobs"][: SCORED_TOKENS - 1]
        error = sum(abs(a - b) for a, b in zip(found, expected, strict=True)) / len(expected)
        assert error < case["tolerance"], f"{path.stem} is off by {error:.4f}"
        assert chat(url, "Hello", 3)["finish_reason"] in ("length", "stop")
    print(f"{path.stem} is off by {error:.4f}", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--tier")
    parser.add_argument("--cases", action="store_true")
    parser.add_argument("--hub", action="store_true")
    parser.add_argument("command", nargs="+")
    args = parser.parse_args()
    for path in sorted(CASES.glob("*.json" if args.cases else "llama2.json")):
        if not path.stem.endswith("-real"):
            check_case(args.command, args.tier, path)
    if args.hub:
        with serving([*args.command, "serve", "--model", "hf:HuggingFaceTB/SmolLM2-135M-Instruct", "--ctx", "512"], args.tier) as url:
            reply = chat(url, "What is the capital of France?", 12)["message"]["content"]
            assert "Paris" in reply, reply
            print(reply)


if __name__ == "__main__":
    main()
