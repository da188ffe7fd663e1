"""`candor audit` against a real llama-server and a real Ollama, and their logs."""

import json
import os
import socket
import subprocess
import time
from contextlib import contextmanager, suppress
from pathlib import Path

import httpx
import pytest

CASES = Path(__file__).parent.parent / "reference/cases"


def audit(*args):
    done = subprocess.run([os.environ["CANDOR"], "audit", "--json", *map(str, args)], capture_output=True, timeout=600, check=False)
    return done.returncode, json.loads(done.stdout)


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as probe:
        return probe.getsockname()[1]


@contextmanager
def started(command, ready, log, **variables):
    with log.open("wb") as output:
        process = subprocess.Popen(list(map(str, command)), env=os.environ | variables, stdout=output, stderr=output)
    try:
        for _ in range(600):
            with suppress(httpx.TransportError):
                if httpx.get(ready, trust_env=False).is_success:
                    break
            time.sleep(0.1)
        yield
    finally:
        process.terminate()
        process.wait()


@pytest.mark.parametrize("name, verdict", [("qwen3-custom-yarn", "ignored"), ("qwen2-yarn", "applied")])
def test_llama_server(program, tmp_path, name, verdict):
    port, model, log = free_port(), CASES / f"{name}.gguf", tmp_path / "log"
    with started([program("llama-server"), "-m", model, "-c", 4096, "-np", 4, "--port", port], f"http://127.0.0.1:{port}/health", log):
        status, report = audit(f"127.0.0.1:{port}", "--file", model)
    assert (status, report["overflow"], report["rope"]["verdict"]) == (verdict == "ignored", "error", verdict)
    assert (report["server"], report["advertised"]) == ("llama-server", 1024) and 1004 <= report["measured"] <= 1024
    status, report = audit("--log", log)
    assert status == 0 and [runner["window"] for runner in report["log"]["runners"]] == [1024] and report["log"]["refusals"] >= 2


def test_ollama(program, tmp_path):
    address, log, ollama = f"127.0.0.1:{free_port()}", tmp_path / "log", program("ollama")
    variables = {"HOME": str(tmp_path), "OLLAMA_HOST": address, "OLLAMA_NO_CLOUD": "1", "OLLAMA_CONTEXT_LENGTH": "1500", "OLLAMA_DEBUG": "1"}
    (tmp_path / "Modelfile").write_text(f"FROM {CASES / 'llama2.gguf'}")
    with started([ollama, "serve"], f"http://{address}/api/version", log, **variables):
        subprocess.run([ollama, "create", "bytes"], cwd=tmp_path, env=os.environ | variables, capture_output=True, check=True)
        status, report = audit(address)
    assert (status, report["overflow"], report["search"]["long_chat"]) == (1, "silent", "dropped_turns")
    assert (report["advertised"], report["trained"]) == (1500, 4096) and 1470 <= report["measured"] <= 1500
    assert "OLLAMA_CONTEXT_LENGTH=4096" in report["fixes"][0] and "ollama:bytes" in report["candor_command"]
    status, report = audit("--log", log)
    found = report["log"]
    assert (status, found["default_window"], found["configured_window"], found["runners"][-1]["window"]) == (1, 4096, 1500, 1500)
    assert {entry["what"].split()[1] for entry in found["truncations"]} == {"chat", "prompt"}
