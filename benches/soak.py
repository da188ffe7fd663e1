"""Keeps a server on loopback under mixed load, and checks that nothing is lost and nothing leaks. Linux only.

    python3 benches/soak.py --seconds 600 -- target/release/candor serve --model M --ctx 1024 --memory-limit 400MiB

One request in five is heavy: a large schema, a huge reply, a long chat, or connections that say nothing.
Every request must end in a complete reply or a clear error, peak memory must stay inside the plan, every page must be
free or cached at the end, and SIGTERM must then end the server cleanly.
"""

import argparse
import json
import random
import re
import socket
import subprocess
import sys
import tempfile
import time
from collections import Counter
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, closing, contextmanager
from http.client import HTTPConnection, HTTPException, HTTPResponse
from pathlib import Path
from typing import Any

PATIENCE = 600
MOST_REQUESTS_PER_CLIENT = 100_000
KINDS = {"whole": 5, "stream": 5, "trimmed chat": 2, "overflow": 2, "disconnect": 3, "stalled reader": 1}
CHAT, COMPLETIONS = "/v1/chat/completions", "/v1/completions"
HELLO = [{"role": "user", "content": "Hello"}]
# What each of so many connections sends before it falls silent.
SILENT = {
    "idle connections": (200, b"GET /health HTTP/1.1\r\nHost: localhost\r\n\r\n"),
    "stalled uploads": (5, b"POST /v1/completions HTTP/1.1\r\nHost: localhost\r\nTransfer-Encoding: chunked\r\n\r\n1\r\n{\r\n"),
}


def shaped(schema: dict[str, Any], max_tokens: int = 4) -> dict[str, Any]:
    return {"messages": HELLO, "max_tokens": max_tokens, "json_schema": schema}


def form(fields: int) -> dict[str, Any]:
    return {"type": "object", "properties": {f"field_{n}": {"type": "string"} for n in range(fields)}}


def chain(links: int) -> dict[str, Any]:
    parts = {f"d{n}": {"properties": {"next": {"$ref": f"#/$defs/d{(n + 1) % links}"}}} for n in range(links)}
    return {"$ref": "#/$defs/d0", "$defs": parts}


# Each may be served or refused, as memory allows.
HEAVY = {
    "chained references": shaped(chain(250)),
    "200 properties": shaped(form(200)),
    "7000 properties": shaped(form(7000)),
    "long string": shaped({"type": "string", "minLength": 90_000, "maxLength": 100_000}, 200),
    "128 choices": {"messages": HELLO, "n": 128, "max_tokens": 2},
    "huge reply": {"messages": HELLO, "n": 48, "logprobs": True, "top_logprobs": 100, "ignore_eos": True},
    "scores without a ceiling": {"messages": HELLO, "logprobs": True, "top_logprobs": 100},
    "9001 messages": {"messages": HELLO * 9001, "max_tokens": 1, "truncation": "auto"},
}


class Wrong(Exception):
    """The server did something that it must not."""


def require(holds: bool, what: object) -> None:
    if not holds:
        raise Wrong(str(what)[:300])


class Client:
    def __init__(self, port: int, window: int, seed: int) -> None:
        self.port, self.window, self.random = port, window, random.Random(seed)

    def run(self, deadline: float) -> Counter[str]:
        outcomes: Counter[str] = Counter()
        while time.monotonic() < deadline and outcomes.total() < MOST_REQUESTS_PER_CLIENT:
            kind = self.random.choices(list(KINDS), list(KINDS.values()))[0]
            if self.random.random() < 0.2:
                kind = self.random.choice([*HEAVY, *SILENT])
            try:
                outcomes[self.fall_silent(kind) if kind in SILENT else self.attempt(kind)] += 1
            except (Wrong, OSError, HTTPException, ValueError, LookupError) as error:
                outcomes[f"FAILED {kind}: {error!r}"] += 1
                time.sleep(1)
        return outcomes

    def fall_silent(self, kind: str) -> str:
        count, opening = SILENT[kind]
        with ExitStack() as sockets:
            for _ in range(count):
                sockets.enter_context(socket.create_connection(("127.0.0.1", self.port), PATIENCE)).sendall(opening)
            time.sleep(self.random.uniform(2, 10))
        return kind

    def request(self, kind: str) -> tuple[str, dict[str, Any]]:
        if kind in HEAVY:
            return CHAT, HEAVY[kind]
        body: dict[str, Any] = {"max_tokens": self.random.choice([1, 8, 32, 100]), "ignore_eos": True}
        if kind == "trimmed chat":
            messages = [{"role": "user", "content": f"{turn}, {self.random.random()}"} for turn in range(self.window // 8)]
            return CHAT, body | {"messages": messages, "truncation": "auto"}
        length = self.window + 5 if kind == "overflow" else self.random.choice([1, 20, 100, 100, self.window - 20])
        # Half of the prompts open alike, so that pages are shared as well as evicted.
        shared = [7] * (length // 2) if self.random.random() < 0.5 else []
        body["prompt"] = shared + self.random.choices(range(32, 127), k=length - len(shared))
        body["stream"] = kind in ("stream", "disconnect", "stalled reader")
        # Long events fill the socket of a reader that has stalled.
        return COMPLETIONS, body | ({"logprobs": 100} if kind == "stalled reader" else {})

    def attempt(self, kind: str) -> str:
        path, body = self.request(kind)
        with closing(HTTPConnection("127.0.0.1", self.port, timeout=PATIENCE)) as connection:
            connection.connect()
            connection.sock.setsockopt(socket.SOL_SOCKET, socket.SO_RCVBUF, 1 << 16)
            connection.request("POST", path, json.dumps(body))
            response = connection.getresponse()
            if response.status == 503:
                require("queue is full" in response.read().decode(), "503 for another reason")
                time.sleep(int(response.headers["Retry-After"]))
                return "queue full"
            if kind in HEAVY:
                answer = json.load(response)
                require(answer["choices"] if response.status == 200 else response.status in (400, 413), answer)
                return f"{kind}: {response.status}"
            if kind == "overflow":
                require(json.load(response)["error"]["code"] == "context_length_exceeded", response.status)
                return kind
            require(response.status == 200, response.status)
            if kind == "disconnect":
                # Some leave while they wait, and some in the middle of a reply.
                response.read(self.random.choice([0, 1]))
                return kind
            if kind == "stalled reader":
                response.read(1 if self.random.random() < 0.5 else 0)
                time.sleep(self.random.uniform(2, 20))
            self.check(kind, body, response)
            return kind

    def check(self, kind: str, body: dict[str, Any], response: HTTPResponse) -> None:
        text = response.read().decode()
        if body.get("stream"):
            require(text.endswith("data: [DONE]\n\n"), text[-200:])
            text = re.findall(r"ata: (\{.*)", text)[-1]
        reply = json.loads(text)
        room = self.window - reply["context"]["prompt_tokens"]
        require(reply["timings"]["predicted_n"] == min(body["max_tokens"], room), reply["timings"])
        require((reply["context"]["truncation"] is not None) == (kind == "trimmed chat"), reply["context"])


def get(port: int, path: str) -> str:
    with closing(HTTPConnection("127.0.0.1", port, timeout=PATIENCE)) as connection:
        connection.request("GET", path)
        return connection.getresponse().read().decode()


def idle_metrics(port: int) -> dict[str, float]:
    """The metrics once the server has noticed that its clients are gone, or after half a minute."""
    for _ in range(300):
        metrics = {name: float(value) for name, value in re.findall(r"(?m)^\w+:(\w+) (.+)$", get(port, "/metrics"))}
        if metrics["requests_processing"] + metrics["queue_depth"] == 0:
            break
        time.sleep(0.1)
    return metrics


def peak_bytes(pid: int, reset: bool = False) -> int:
    """The most memory that a process has had resident. A reset lowers that to what it has now."""
    if reset:
        Path(f"/proc/{pid}/clear_refs").write_text("5")
    return int(Path(f"/proc/{pid}/status").read_text().split("VmHWM:")[1].split()[0]) * 1024


@contextmanager
def serving(command: list[str]) -> Iterator[tuple[subprocess.Popen[bytes], int]]:
    with tempfile.NamedTemporaryFile() as log:
        process = subprocess.Popen([*command, "--host", "127.0.0.1", "--port", "0"], stderr=log)
        try:
            deadline = time.monotonic() + PATIENCE
            while not (found := re.search(r"listening on http://127.0.0.1:(\d+)\D", said := Path(log.name).read_text())):
                if process.poll() is not None or time.monotonic() > deadline:
                    sys.exit(f"the server did not start:\n{said}")
                time.sleep(0.05)
            yield process, int(found[1])
        finally:
            process.kill()
            process.wait()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--seconds", type=float, default=600, help="how long new requests are sent")
    parser.add_argument("--clients", type=int, default=32)
    parser.add_argument("command", nargs="+", help="a command that serves on the CPU with a window of 256 or more")
    args = parser.parse_args()

    with serving(args.command) as (process, port), ThreadPoolExecutor(args.clients) as pool:
        plan, start = json.loads(get(port, "/v1/context")), time.monotonic()
        runs = [pool.submit(Client(port, plan["window"], seed).run, start + args.seconds) for seed in range(args.clients)]
        outcomes = sum((run.result() for run in runs), Counter[str]())
        elapsed, metrics = time.monotonic() - start, idle_metrics(port)
        peak = peak_bytes(process.pid)
        process.terminate()
        status = process.wait(PATIENCE)

    planned = sum(plan["devices"][0][f"{share}_bytes"] for share in ("weights", "scratch", "reserve", "kv"))
    print(f"{outcomes.total()} requests from {args.clients} clients in {elapsed:.0f} s")
    print("{available_bytes} bytes available, measured by {measured_by}".format(**plan["devices"][0]))
    for outcome, times in sorted(outcomes.items()):
        print(f"{times:8} {outcome}")
    held = metrics["cache_pages_in_use"] + metrics["requests_processing"] + metrics["queue_depth"]
    pages = "{cache_pages_in_use:.0f} of {cache_pages:.0f} pages in use, {cache_pages_cached:.0f} cached"
    checks = {
        "every request ended in a reply or a clear error": not any(name.startswith("FAILED") for name in outcomes),
        f"peak memory {peak / 2**20:.1f} MiB of {planned / 2**20:.1f} MiB planned": peak <= planned,
        f"no request is left: {pages.format(**metrics)}": held == 0,
        f"exit status {status} after SIGTERM": status == 0,
    }
    for what, passed in checks.items():
        print("ok  " if passed else "FAIL", what)
    sys.exit(not all(checks.values()))


if __name__ == "__main__":
    main()
