"""Starts the server under test, and keeps the clients from calling anything but it and the hub."""

import os
import re
import shutil
import subprocess
import tempfile
import time
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from pathlib import Path

import pytest

os.environ |= {"LITELLM_LOCAL_MODEL_COST_MAP": "True", "HF_HUB_DISABLE_TELEMETRY": "1"}

REPOSITORY = "HuggingFaceTB/SmolLM2-135M-Instruct"
# The first start downloads the model.
PATIENCE = 600


@dataclass
class Server:
    url: str
    process: subprocess.Popen


@contextmanager
def running(*flags):
    with tempfile.NamedTemporaryFile() as log:
        process = subprocess.Popen([os.environ["CANDOR"], "serve", "--port", "0", *map(str, flags)], stderr=log)
        try:
            deadline = time.monotonic() + PATIENCE
            while not (found := re.search(r"server is listening on (\S+)\n", said := Path(log.name).read_text())):
                assert process.poll() is None and time.monotonic() < deadline, said
                time.sleep(0.02)
            yield Server(found[1], process)
        finally:
            process.kill()
            process.wait()


@pytest.fixture(scope="session")
def smollm():
    """A real chat model, with a window of 1024."""
    with running("--model", f"hf:{REPOSITORY}", "--ctx", 1024) as server:
        yield server


@pytest.fixture
def serve():
    """Starts servers that last until the test ends. The model has one token for each byte, unless a flag names another."""
    model = Path(__file__).parent.parent / "reference/cases/llama2.gguf"
    with ExitStack() as stack:
        yield lambda *flags: stack.enter_context(running("--model", model, "--threads", 1, *flags))


@pytest.fixture
def program():
    """Finds a program that pip cannot install. Without it a test is skipped, except in CI."""

    def find(name):
        path = shutil.which(name) or shutil.which(name, path="/usr/sbin")
        return path or (pytest.fail if os.environ.get("CI") else pytest.skip)(f"{name} is not installed")

    return find
