#!/usr/bin/env python3
"""Checks a candor binary on a real GPU, and measures its speed. It needs no network and no Python package."""

import argparse
import contextlib
import json
import shutil
import statistics
import subprocess
import sys
import tempfile
import time
import urllib.request
from collections.abc import Iterator
from pathlib import Path

CASES = Path(__file__).resolve().parents[1] / "reference" / "cases"
ON_GPU = ["--device", "cuda", "--gpu-layers", "all", "--parallel", "1"]
PATIENCE_SECONDS = 600


class Failure(Exception):
    pass


def run(*command: str) -> None:
    print("$", *command, flush=True)
    if status := subprocess.run(command, check=False).returncode:
        raise Failure(f"{command[0]} exited with status {status}")


@contextlib.contextmanager
def serving(binary: str, flags: list[str]) -> Iterator[str]:
    """Gives the server's address."""
    with tempfile.NamedTemporaryFile() as log:
        server = subprocess.Popen([binary, "serve", "--port", "0", *ON_GPU, *flags], stderr=log)
        try:
            deadline = time.monotonic() + PATIENCE_SECONDS
            while True:
                ended = server.poll() is not None or time.monotonic() > deadline
                text = Path(log.name).read_text(errors="replace")
                address, whole_line, _ = text.partition("server is listening on ")[2].partition("\n")
                if whole_line:
                    break
                if ended:
                    raise Failure(f"the server did not start:\n{text}")
                time.sleep(0.05)
            yield address
        finally:
            server.kill()
            server.wait()


def scores(address: str, prompt: list[int], more: int) -> list[float]:
    """The log-probabilities of a prompt after its first token, and of `more` greedy tokens."""
    body = {"prompt": prompt, "max_tokens": more, "temperature": 0, "echo": True, "logprobs": 1}
    request = urllib.request.Request(f"{address}/v1/completions", json.dumps(body).encode())
    direct = urllib.request.build_opener(urllib.request.ProxyHandler({}))
    with direct.open(request, timeout=PATIENCE_SECONDS) as reply:
        return json.load(reply)["choices"][0]["logprobs"]["token_logprobs"][1:]


def suite(args: argparse.Namespace) -> None:
    run(args.binary, "check-gpu")


def reference(args: argparse.Namespace) -> None:
    """Judges each case as tests/reference.rs does."""
    cases = [json.loads(path.read_bytes()) for path in sorted(CASES.glob(f"{args.cases}.json"))]
    # The real model's case would need a download.
    cases = [case for case in cases if "greedy_logprobs" in case]
    if not cases:
        raise Failure(f"no case in {CASES} matches {args.cases}")
    failed = []
    for case in cases:
        prompt, greedy = case["prompt_logprobs"], case["greedy_logprobs"]
        with serving(args.binary, ["--model", str(CASES / case["model"]), "--ctx", "4096", *case["flags"]]) as address:
            found = scores(address, case["prompt"], len(greedy))
        errors = [abs(ours - theirs) for ours, theirs in zip(found, prompt + greedy)]
        prefill, decode = statistics.mean(errors[: len(prompt)]), statistics.median_high(errors[len(prompt) :])
        print(f"{case['model']}: prefill is off by {prefill:.4f}, decode by {decode:.4f}", flush=True)
        if len(found) != len(prompt + greedy) or max(prefill, decode) >= case["tolerance"]:
            failed.append(case["model"])
    if failed:
        raise Failure(f"beyond the tolerance: {', '.join(failed)}")


def sanitizer(args: argparse.Namespace) -> None:
    program = "compute-sanitizer"
    if not shutil.which(program):
        raise Failure(f"{program} is not in PATH; it comes with the CUDA toolkit, or in nvidia-cuda-sanitizer-api")
    run(program, "--error-exitcode=1", "--tool=memcheck", args.binary, "check-gpu")
    # How cuBLAS's own kernels synchronize is not candor's business.
    ours = [f"--kernel-name-exclude=kns={name}" for name in ["gemm", "nvjet", "cutlass", "cublas"]]
    for tool in ["racecheck", "synccheck"]:
        run(program, "--error-exitcode=1", f"--tool={tool}", *ours, args.binary, "check-gpu")


def benchmark(args: argparse.Namespace) -> None:
    with tempfile.TemporaryDirectory() as folder:
        model = args.model or f"{folder}/llama-8b.gguf"
        if not args.model:
            run(args.binary, "synth", "llama-8b", "Q4_K_M", model)
        run(args.binary, "bench", "--model", model, *ON_GPU, "--prefill", "2048")


def main() -> int:
    steps = {step.__name__: step for step in [suite, reference, sanitizer, benchmark]}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("binary", help="the path of candor")
    parser.add_argument("--only", nargs="+", choices=steps, default=steps, help="run only these steps")
    parser.add_argument("--cases", default="*", metavar="GLOB", help="run only these reference cases")
    parser.add_argument("--model", help="measure this file, not 5 GB of random weights written under TMPDIR")
    args = parser.parse_args()
    if not shutil.which(args.binary):
        parser.error(f"{args.binary} is not a program; `cargo build --release` makes target/release/candor")

    results = dict.fromkeys(steps, "not run")
    for name in args.only:
        print(f"== {name}", flush=True)
        try:
            steps[name](args)
            results[name] = "passed"
        except (Failure, OSError) as error:
            results[name] = f"FAILED: {error}"
    print("== summary", *(f"{name}: {result}" for name, result in results.items()), sep="\n")
    return int(any(results[name] != "passed" for name in args.only))


if __name__ == "__main__":
    sys.exit(main())
