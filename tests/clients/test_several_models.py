"""Ollama's own command and a browser against a server of several models, and `candor run` in a terminal."""

import json
import os
import pty
import select
import subprocess
from pathlib import Path

import pytest
from conftest import running
from playwright.sync_api import expect, sync_playwright
from scripted import BYTE_MODEL, write_model


@pytest.fixture
def store(tmp_path, monkeypatch):
    """A store of Ollama's in which each model says its name, and a hub cache with nothing."""
    (tmp_path / "blobs").mkdir()
    for name in ("red", "blue"):
        template = "{% for message in messages %}{{ message.content }}{% endfor %}<|say|>"
        write_model(tmp_path / f"blobs/sha256-{name}", template, {"say": [f"I am {name}."]})
        manifest = tmp_path / f"manifests/registry.ollama.ai/library/{name}/latest"
        manifest.parent.mkdir(parents=True)
        manifest.write_text(json.dumps({"layers": [{"mediaType": "application/vnd.ollama.image.model", "digest": f"sha256:{name}"}]}))
    # More than the models have, as a setting for all of them often is.
    for name, value in {"OLLAMA_MODELS": tmp_path, "HF_HOME": tmp_path / "hub", "OLLAMA_CONTEXT_LENGTH": 1 << 18}.items():
        monkeypatch.setenv(name, str(value))
    return tmp_path


def test_ollamas_own_command_works_with_every_model(store, program):
    with running("--threads", 1) as server:

        def ollama_says(*words):
            variables = {"OLLAMA_HOST": server.url, "HOME": str(store), "OLLAMA_NO_CLOUD": "1"}
            return subprocess.check_output([program("ollama"), *words], env=variables, stdin=subprocess.DEVNULL, text=True, timeout=60)

        def names(command):
            return [line.split()[0] for line in ollama_says(command).splitlines()[1:]]

        assert "131072" in ollama_says("show", "red")
        assert (sorted(names("list")), names("ps")) == (["blue:latest", "red:latest"], [])
        assert [ollama_says("run", name, "Hi").strip() for name in ("red", "blue")] == ["I am red.", "I am blue."]
        assert "131072" in ollama_says("ps") and "minutes from now" in ollama_says("ps")
        ollama_says("stop", "red")
        assert names("ps") == ["blue:latest"]
        audit = subprocess.run([os.environ["CANDOR"], "audit", server.url, "--model", "red", "--ceiling", "512", "--json"], capture_output=True, check=False)
        assert json.loads(audit.stdout)["advertised"] == 131072
    refusal = subprocess.run([os.environ["CANDOR"], "rm", "red"], capture_output=True, text=True, check=False)
    assert refusal.returncode == 1 and "ollama rm" in refusal.stderr and Path(store, "blobs/sha256-red").exists()


def test_the_page_chats_with_the_model_that_is_picked(store, program):
    with running("--threads", 1) as server, sync_playwright() as playwright:
        page = playwright.chromium.launch(executable_path=program("chromium"), args=["--disable-quic"]).new_page()
        page.goto(server.url)
        for name in ("red", "blue"):
            page.locator("#picker").select_option(f"{name}:latest")
            expect(page.locator("#cache")).to_contain_text("not loaded", timeout=60_000)
            page.get_by_label("Message").fill("Hi")
            page.get_by_role("button", name="Send").click()
            expect(page.locator("#turns .text").last).to_have_text(f"I am {name}.", timeout=60_000)
            expect(page.locator("#figures")).to_contain_text("Running0", timeout=60_000)


def test_a_chat_in_the_terminal_edits_lines_and_owns_up_to_dropped_turns():
    ours, theirs = pty.openpty()
    command = [os.environ["CANDOR"], "run", BYTE_MODEL, "--", "--ctx", "128", "--max-tokens", "4", "--ignore-eos"]
    process = subprocess.Popen(command, stdin=theirs, stdout=theirs, stderr=theirs, env=os.environ | {"TERM": "xterm"}, start_new_session=True)

    def until_the_prompt(after):
        seen = b""
        while b">>> " not in seen.partition(after)[2]:
            assert select.select([ours], [], [], 60)[0], seen
            seen += os.read(ours, 4096)
        return seen.decode(errors="replace")

    def say(keys, after=b"% full"):
        os.write(ours, keys.encode() + b"\r")
        return until_the_prompt(after)

    try:
        until_the_prompt(b"A window of 128 tokens")
        assert "[73 of 128 tokens, 57% full" in say("x" * 52 + "\x7f\x7f")
        assert "dropped the oldest messages (2 of them" in say("\x1b[A")
        assert "Nothing was dropped" in say("z" * 200, b"error:")
        say("/clear", b"\n")
        assert "[25 of 128 tokens" in say("Hi")
        os.write(ours, b"\x04")
        assert process.wait(60) == 0
    finally:
        process.kill()
