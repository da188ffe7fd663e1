"""Real coding agents, set up as docs/agents.md says, against a scripted model. `programs/install` gets them."""

import base64
import json
import os
import subprocess
from pathlib import Path

import httpx
import pytest
from scripted import write_model

WINDOW, OUTPUT = 65536, 8192
TEMPLATE = (Path(__file__).parent / "task.jinja").read_text()
PICTURE = base64.b64decode("iVBORw0KGgoAAAANSUhEUgAAAAEAAAABCAIAAACQd1PeAAAADElEQVR4nGP4z8AAAAMBAQDJ/pLvAAAAAElFTkSuQmCC")
OLD, NEW = "Hello", "Good morning to everyone, in a line that is long enough to be streamed"
QUIET = {
    "CLAUDE_CODE_DISABLE_NONESSENTIAL_TRAFFIC": "1", "DISABLE_AUTOUPDATER": "1", "DISABLE_TELEMETRY": "1", "DO_NOT_TRACK": "1",
    "OPENCODE_DISABLE_AUTOUPDATE": "1", "OPENCODE_DISABLE_MODELS_FETCH": "1", "OPENCODE_DISABLE_DEFAULT_PLUGINS": "1",
    "OPENCODE_DISABLE_LSP_DOWNLOAD": "1", "PI_OFFLINE": "1", "PI_SKIP_VERSION_CHECK": "1", "PI_TELEMETRY": "0",
    "LITELLM_LOCAL_MODEL_COST_MAP": "True", "npm_config_offline": "true",
}


def claude(url, home, work):
    variables = {
        "ANTHROPIC_BASE_URL": url, "ANTHROPIC_AUTH_TOKEN": "unused", "CLAUDE_CODE_ATTRIBUTION_HEADER": "0",
        "CLAUDE_CODE_MAX_CONTEXT_TOKENS": str(WINDOW), "CLAUDE_CODE_MAX_OUTPUT_TOKENS": str(OUTPUT),
    }
    return ["claude", "--model", "candor", "--allowedTools", "Read,Edit", "--print"], variables


def codex(url, home, work):
    settings = [
        "model=candor", "model_provider=candor", f"model_context_window={WINDOW}", f"tool_output_token_limit={OUTPUT}",
        f"model_providers.candor={{name='candor', base_url='{url}/v1'}}",
        "analytics.enabled=false", "check_for_update_on_startup=false", "features.plugins=false", "features.apps=false",
    ]
    # Its sandbox needs user namespaces, which containers lack. The only commands that it gets are this file's.
    flags = ["--skip-git-repo-check", "--sandbox", "danger-full-access"]
    return ["codex", "exec", *flags, *(f"--config={setting}" for setting in settings)], {}


def opencode(url, home, work):
    model = {"limit": {"context": WINDOW, "output": OUTPUT}, "modalities": {"input": ["text", "image"], "output": ["text"]}}
    provider = {"npm": "@ai-sdk/openai-compatible", "options": {"baseURL": f"{url}/v1"}, "models": {"local": model}}
    (work / "opencode.json").write_text(json.dumps({"model": "candor/local", "provider": {"candor": provider}}))
    return ["opencode", "run"], {}


def pi(url, home, work):
    model = {"id": "local", "contextWindow": WINDOW, "maxTokens": OUTPUT, "input": ["text", "image"]}
    provider = {"baseUrl": f"{url}/v1", "api": "openai-completions", "apiKey": "unused", "models": [model]}
    (home / ".pi/agent").mkdir(parents=True)
    (home / ".pi/agent/models.json").write_text(json.dumps({"providers": {"candor": provider}}))
    (home / ".pi/agent/settings.json").write_text(json.dumps({"compaction": {"reserveTokens": OUTPUT, "keepRecentTokens": 1}}))
    return ["pi", "--model", "candor/local", "--print"], {}


def aider(url, home, work):
    limits = {"max_input_tokens": WINDOW - OUTPUT, "max_output_tokens": OUTPUT, "litellm_provider": "openai", "mode": "chat"}
    (work / ".aider.model.metadata.json").write_text(json.dumps({"openai/candor": limits | {"supports_vision": True}}))
    flags = "--model openai/candor --openai-api-key unused --no-git --yes-always --no-analytics --no-check-update --no-show-release-notes"
    return ["aider", *flags.split(), "--openai-api-base", f"{url}/v1", "note.txt", "--message"], {}


def calls(agent, work):
    """How the agent reads the note, looks at the picture, and edits the note."""
    note, picture = str(work / "note.txt"), str(work / "logo.png")
    return {
        claude: [("Read", {"file_path": note}), ("Read", {"file_path": picture}), ("Edit", {"file_path": note, "old_string": OLD, "new_string": NEW})],
        codex: [("exec_command", {"cmd": "cat note.txt"}), ("view_image", {"path": picture}), ("exec_command", {"cmd": f"sed -i 's/{OLD}/{NEW}/' note.txt"})],
        opencode: [("read", {"filePath": note}), ("read", {"filePath": picture}), ("edit", {"filePath": note, "oldString": OLD, "newString": NEW})],
        pi: [("read", {"path": note}), ("read", {"path": picture}), ("edit", {"path": note, "edits": [{"oldText": OLD, "newText": NEW}]})],
    }[agent]


def pieces(call):
    text = f"<tool_call>{json.dumps({'name': call[0], 'arguments': call[1]})}</tool_call>"
    return [text[at : at + 64] for at in range(0, len(text), 64)]


class Task:
    def __init__(self, tmp_path, serve, program):
        self.home, self.work, self.serve, self.program = tmp_path / "home", tmp_path / "work", serve, program
        self.home.mkdir()
        self.work.mkdir()
        self.note = self.work / "note.txt"
        self.note.write_text(f"{OLD}\n")
        (self.work / "logo.png").write_bytes(PICTURE)

    def run(self, agent, replies, template=TEMPLATE, *more):
        """What the agent prints. It has an empty home, and none of this process's keys or proxies."""
        self.url = self.serve("--model", write_model(self.home / "m.gguf", template, replies), "--ctx", WINDOW, "--temp", 0).url
        (name, *flags), variables = agent(self.url, self.home, self.work)
        variables |= QUIET | {"HOME": str(self.home), "PATH": os.environ["PATH"], "PWD": str(self.work)}
        command = [self.program(name), *flags, "Change the note.", *more]
        done = subprocess.run(command, cwd=self.work, env=variables, stdin=subprocess.DEVNULL, capture_output=True, text=True, timeout=180, check=False)
        return done.stdout + done.stderr

    def lead(self, agent, first, second):
        steps = [pieces(calls(agent, self.work)[step]) for step in (first, second)]
        return self.run(agent, {"first": steps[0], "second": steps[1], "done": ["Task done."]})

    def overflows(self):
        lines = httpx.get(f"{self.url}/metrics").text.splitlines()
        return next(float(line.split()[1]) for line in lines if line.startswith("candor:") and "overflows" in line)


@pytest.fixture
def task(tmp_path, serve, program):
    return Task(tmp_path, serve, program)


READ, LOOK, EDIT = range(3)


@pytest.mark.parametrize("agent", [claude, codex, opencode, pi])
def test_an_agent_finishes_an_edit(task, agent):
    said = task.lead(agent, READ, EDIT)
    assert task.note.read_text() == f"{NEW}\n" and "Task done." in said, said


@pytest.mark.parametrize("agent", [claude, codex, opencode, pi])
def test_an_agent_goes_on_after_an_image(task, agent):
    template = TEMPLATE.replace("<|done|>", "{{ '<|done|>' if 'image omitted' in messages | string or not tools else '<|other|>' }}")
    look = pieces(calls(agent, task.work)[LOOK])
    said = task.run(agent, {"first": look, "second": pieces(calls(agent, task.work)[READ]), "done": ["Task done."], "other": ["Unseen."]}, template)
    assert "Task done." in said, said


@pytest.mark.parametrize(("agent", "outcome"), [(claude, "Task done."), (codex, "context window"), (opencode, "Task done."), (pi, "Task done.")])
def test_an_agent_meets_an_overflow(task, agent, outcome):
    task.note.write_text("FLOOD\n")
    said = task.lead(agent, READ, LOOK)
    assert 1 <= task.overflows() <= 4 and outcome in said, said


def test_aider_edits_beside_an_image(task):
    said = task.run(aider, {"done": [f"note.txt\n```\n{NEW}\n```\n"]}, TEMPLATE, "--read", "logo.png")
    assert task.note.read_text() == f"{NEW}\n", said


def test_aider_reports_an_overflow_and_does_not_retry(task):
    said = task.run(aider, {"done": ["Never."]}, TEMPLATE + '{{ "." * 140000 }}')
    assert task.overflows() == 1 and "token limit" in said, said
