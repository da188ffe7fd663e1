"""deploy/nginx.conf, in front of two replicas."""

import socket
import subprocess
import time
from contextlib import suppress
from pathlib import Path

import httpx
import pytest

SITE = Path(__file__).parents[2] / "deploy/nginx.conf"
CONVERSATIONS = 24


@pytest.fixture
def balanced(serve, program, tmp_path):
    """A client of nginx, and the replicas behind it. Only the addresses in the file are changed."""
    nginx, replicas = program("nginx"), [serve("--ignore-eos") for _ in range(2)]
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    site = SITE.read_text().replace(":8080", f":{port}")
    for written, replica in zip(["127.0.0.1:8081", "127.0.0.1:8082"], replicas, strict=True):
        site = site.replace(written, replica.url.removeprefix("http://"))
    paths = " ".join(f"{kind}_temp_path {kind};" for kind in ["client_body", "proxy", "fastcgi", "uwsgi", "scgi"])
    main = f"daemon off; master_process off; pid pid; events {{}} http {{ access_log off; {paths}\n{site} }}"
    (tmp_path / "nginx.conf").write_text(main)
    process = subprocess.Popen([nginx, "-p", tmp_path, "-c", "nginx.conf", "-e", "stderr"])
    try:
        with httpx.Client(base_url=f"http://127.0.0.1:{port}", timeout=60, trust_env=False) as client:
            for _ in range(500):
                with suppress(httpx.ConnectError):
                    client.get("/health").raise_for_status()
                    break
                time.sleep(0.02)
            yield client, replicas
    finally:
        process.kill()
        process.wait()


def cached(client, conversation, turns):
    """The cached tokens in one turn of a conversation, whose first 108 tokens are always the same."""
    messages = [{"role": "user", "content": chr(ord("a") + conversation) * 100}] * turns
    body, headers = {"messages": messages, "max_tokens": 1}, {"X-Conversation-Id": f"chat {conversation}"}
    return client.post("/v1/chat/completions", json=body, headers=headers).raise_for_status().json()["timings"]["cache_n"]


def test_conversations_keep_their_cache_and_outlive_a_replica(balanced):
    client, replicas = balanced
    assert all(cached(client, chat, 1) < 108 for chat in range(CONVERSATIONS))
    assert all(cached(client, chat, 2) >= 108 for chat in reversed(range(CONVERSATIONS)))
    replicas[0].process.kill()
    replicas[0].process.wait()
    kept = [cached(client, chat, 3) >= 216 for chat in range(CONVERSATIONS)]
    assert any(kept) and not all(kept)


def test_a_stream_is_not_held_back(balanced):
    client, replicas = balanced
    body = {"prompt": "Once", "max_tokens": 4000, "stream": True}
    with client.stream("POST", "/v1/completions", json=body) as reply:
        # Dropping the iterator would close the stream.
        lines = reply.iter_lines()
        assert next(lines).startswith("data: {")
        slots = [httpx.get(f"{replica.url}/slots", trust_env=False).json()[0] for replica in replicas]
    assert any(slot["is_processing"] for slot in slots)
