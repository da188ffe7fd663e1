"""Benchmark harnesses, run as docs/switching.md says to."""

import json
import math
import os
import re
import subprocess
import sys
import threading
from functools import partial
from http.server import HTTPServer, SimpleHTTPRequestHandler
from pathlib import Path

import pytest
from conftest import REPOSITORY
from huggingface_hub import hf_hub_download
from tokenizers import Tokenizer

CAPITALS = {"France": "Paris", "Japan": "Tokyo", "Italy": "Rome", "Germany": "Berlin"}


def run(program, *args, **variables):
    command = [Path(sys.executable).parent / program, *map(str, args)]
    done = subprocess.run(command, env=os.environ | variables, capture_output=True, text=True, timeout=600, check=False)
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout


def lm_eval(folder, task, *args):
    """The results and the samples of a task over the capitals."""
    cities = list(CAPITALS.values())
    rows = [{"country": country, "cities": cities, "city": city} for country, city in CAPITALS.items()]
    (folder / "rows.jsonl").write_text("\n".join(map(json.dumps, rows)))
    data = {"dataset_path": "json", "dataset_kwargs": {"data_files": {"test": str(folder / "rows.jsonl")}}}
    (folder / "task.yaml").write_text(json.dumps({"task": "capitals", "test_split": "test"} | data | task))
    output = ["--output_path", folder / "out", "--log_samples"]
    run("lm_eval", "--tasks", folder / "task.yaml", *output, *args, HF_HOME=str(folder), HF_HUB_OFFLINE="1")
    [results], [samples] = folder.glob("out/*/results*"), folder.glob("out/*/samples*")
    return json.loads(results.read_text())["results"]["capitals"], list(map(json.loads, samples.read_text().splitlines()))


@pytest.mark.parametrize("back_end", ["local-completions", "gguf"])
def test_lm_eval_scores_choices(smollm, tmp_path, back_end):
    task = {
        "output_type": "multiple_choice",
        "doc_to_text": "Question: What is the capital of {{country}}?\nAnswer:",
        "doc_to_choice": "cities",
        "doc_to_target": "city",
        "metric_list": [{"metric": "acc"}],
    }
    model = f"model=any,base_url={smollm.url}/v1/completions,tokenizer_backend=remote,max_length=1024"
    model = f"base_url={smollm.url}" if back_end == "gguf" else model
    results, samples = lm_eval(tmp_path, task, "--model", back_end, "--model_args", model, "--batch_size", 4)
    assert results["acc,none"] == 1
    best = {sample["doc"]["city"]: max(float(logprob) for logprob, _ in sample["filtered_resps"]) for sample in samples}
    # transformers' values in f32. Eight bits move them by up to 0.4 here, and by 0.3 in llama-server.
    assert best == pytest.approx({"Paris": -3.33, "Tokyo": -5.72, "Rome": -5.66, "Berlin": -4.49}, abs=0.6)


def test_lm_eval_generates_answers(smollm, tmp_path):
    task = {
        "output_type": "generate_until",
        "doc_to_text": "What is the capital of {{country}}?",
        "doc_to_target": "city",
        "generation_kwargs": {"until": ["."], "max_gen_toks": 20},
        "filter_list": [{"name": "city", "filter": [{"function": "regex", "regex_pattern": r"is (\w+)"}, {"function": "take_first"}]}],
        "metric_list": [{"metric": "exact_match"}],
    }
    model = f"model=any,base_url={smollm.url}/v1/chat/completions,max_length=1024"
    flags = ["--model", "local-chat-completions", "--apply_chat_template", "--model_args", model]
    results, samples = lm_eval(tmp_path, task, *flags)
    assert results["exact_match,city"] == 1, [sample["resps"] for sample in samples]
    assert not any("." in sample["resps"][0][0] for sample in samples)


@pytest.fixture
def book(tmp_path):
    """The address of a text for llama-benchy to take its prompts from."""
    (tmp_path / "book.txt").write_text(" ".join(f"On day {day} the ship sailed on." for day in range(500)))
    with HTTPServer(("127.0.0.1", 0), partial(SimpleHTTPRequestHandler, directory=tmp_path)) as server:
        threading.Thread(target=server.serve_forever).start()
        yield f"http://127.0.0.1:{server.server_port}/book.txt"
        server.shutdown()


def test_llama_benchy_counts_every_token(smollm, book, tmp_path):
    sizes = ["--pp", 64, "--tg", 12, "--exact-tg", "--no-cache", "--runs", 1, "--concurrency", 1, 2]
    sources = ["--tokenizer", hf_hub_download(REPOSITORY, "tokenizer.json"), "--book-url", book]
    output = ["--format", "json", "--save-result", tmp_path / "result.json", "--exit-on-first-fail"]
    said = run("llama-benchy", "--base-url", f"{smollm.url}/v1", "--model", REPOSITORY, *sizes, *sources, *output, HOME=str(tmp_path))
    assert "No complete token_ids" not in said
    rows = json.loads((tmp_path / "result.json").read_text())["benchmarks"]
    assert [(row["concurrency"], row["response_size"]) for row in rows] == [(1, 12), (2, 12)]
    assert all(row["pp_throughput"]["mean"] > 0 and row["tg_throughput"]["mean"] > 0 for row in rows)


def test_aiperf_counts_the_tokens_that_it_asked_for(smollm, program, tmp_path):
    flags = "--endpoint-type chat --streaming --request-count 3 --isl 40 --osl 8 --extra-inputs ignore_eos:true --ui-type none"
    quiet = ["--no-gpu-telemetry", "--no-server-metrics", "--use-server-token-count"]
    command = [program("aiperf"), "profile", "--model", REPOSITORY, "--url", smollm.url, *flags.split(), *quiet, "--artifact-dir", tmp_path]
    done = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True, timeout=300, check=False)
    assert done.returncode == 0, done.stdout + done.stderr
    results = json.loads((tmp_path / "profile_export_aiperf.json").read_text())
    assert (results["request_count"]["avg"], results["output_sequence_length"]["avg"]) == (3, 8)


def test_guidellm_counts_the_tokens_that_it_asked_for(smollm, program, tmp_path):
    options = {
        "--backend": f"kind=openai_http,target={smollm.url}",
        "--profile": "kind=concurrent,streams=2",
        "--constraint": "kind=max_requests,count=4",
        "--data": "kind=synthetic_text,prompt_tokens=40,output_tokens=8",
        "--tokenizer": f"kind=huggingface_auto,model={REPOSITORY}",
        "--output": f"kind=json,path={tmp_path}/report.json",
    }
    run(program("guidellm"), "run", *(word for pair in options.items() for word in pair))
    [benchmark] = json.loads((tmp_path / "report.json").read_text())["benchmarks"]
    assert [request["output_tokens"] for request in benchmark["requests"]["successful"]] == [8] * 4


def test_perplexity_is_llama_perplexitys(program, tmp_path):
    model, text = run(os.environ["CANDOR"], "pull", f"hf:{REPOSITORY}").strip(), Path(__file__).parents[2] / "LICENSE"
    # It scores the second half of one chunk, and wants a text of two.
    command = [program("llama-perplexity"), "-m", model, "-f", text, "-c", "96", "--chunks", "1", "--no-escape"]
    said = subprocess.run(command, capture_output=True, text=True, timeout=300, check=True).stderr
    _, end = Tokenizer.from_file(hf_hub_download(REPOSITORY, "tokenizer.json")).encode(text.read_text()).offsets[95]
    (tmp_path / "chunk.txt").write_text(text.read_text()[:end])
    report = json.loads(run(os.environ["CANDOR"], "perplexity", "-m", model, "--json", tmp_path / "chunk.txt"))
    late = [row for row in report["by_position"] if row["from"] > 48]
    ours = sum(math.log(row["perplexity"]) * row["tokens"] for row in late) / sum(row["tokens"] for row in late)
    assert ours == pytest.approx(math.log(float(re.search(r"PPL = ([\d.]+)", said)[1])), abs=0.02)
