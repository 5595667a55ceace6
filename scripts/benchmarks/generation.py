"""Greedy text from pretrained GPT-2, beside transformers' generate(). Downloads the model once."""

import functools
import re
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from pathlib import Path

from measure import ENVIRONMENT, HERE, PPLAUNCH, Measure, interleave, side_by_side

MODEL = "openai-community/gpt2"
NEW_TOKENS = 64
PROMPTS = [
    "The capital of France is",
    "Once upon a time, in a village by the sea,",
    "To bake good bread you need",
    "The committee met on Tuesday to discuss the new bridge, and",
    "Water boils at",
    "In the second half the home team",
    "She opened the letter and read:",
    "A compiler translates",
]
HALF = len(PROMPTS) // 2

# The export has cached the model, so the peer spends no time on asking the hub.
PEER = [sys.executable, str(HERE / "generation_peer.py"), MODEL]
PEER_ENVIRONMENT = ENVIRONMENT | {"OMP_NUM_THREADS": "2", "HF_HUB_OFFLINE": "1"}


@functools.cache
def exported() -> tempfile.TemporaryDirectory[str]:
    folder = tempfile.TemporaryDirectory()
    export = [PPLAUNCH, "export", MODEL, "-o", "model.pt2", "--task", "generate"]
    subprocess.run(export, cwd=folder.name, env=ENVIRONMENT, check=True)
    return folder


def command(stages: int, prompts: list[str], *options: str) -> list[str]:
    launcher = [PPLAUNCH, "--device=cpu", "--log-level=warning", f"--nproc-per-node={stages}"]
    model = str(Path(exported().name) / "model.pt2")
    return [*launcher, model, *(f"--prompt={prompt}" for prompt in prompts), *options]


def our_rate(stages: int) -> float:
    """From the first turn to the last, so it includes the first reading of the weights."""
    line = command(stages, PROMPTS, f"--max-new-tokens={NEW_TOKENS}", "--micro-batches=2")
    report = subprocess.run(line, env=ENVIRONMENT, capture_output=True, text=True, check=True)
    return float(re.findall(r"([\d.]+) tokens/s", report.stderr)[0])


def rates(rounds: int) -> Iterator[Measure]:
    exported()
    with subprocess.Popen(
        [*PEER, str(NEW_TOKENS), *PROMPTS],
        env=PEER_ENVIRONMENT,
        stdin=subprocess.PIPE,
        stdout=subprocess.PIPE,
        text=True,
    ) as peer:
        assert peer.stdin is not None and peer.stdout is not None
        requests, answers = peer.stdin, peer.stdout
        answers.readline()  # Its first token, so it is loaded and warm.

        def peer_rate(batch: int) -> float:
            print(batch, file=requests, flush=True)
            return float(answers.readline())

        contenders = {
            "pplaunch, 2 stages": lambda: our_rate(2),
            "pplaunch, 1 stage": lambda: our_rate(1),
            "two 1-stage jobs at once": lambda: side_by_side(lambda: our_rate(1)),
            f"generate(), batch {HALF}": lambda: peer_rate(HALF),
            f"generate(), batch {len(PROMPTS)}": lambda: peer_rate(len(PROMPTS)),
        }
        samples = interleave(contenders, rounds, warm_up=False)
    name = f"{len(PROMPTS)} prompts, {NEW_TOKENS} tokens each: micro-batches of {HALF}"
    yield Measure(f"{name}, 1 thread a stage and 2 for generate()", "tokens/s", samples)


def seconds_to_output(line: list[str], environment: dict[str, str]) -> float:
    start = time.perf_counter()
    with subprocess.Popen(
        line,
        env=environment,
        stdin=subprocess.DEVNULL,
        stdout=subprocess.PIPE,
        stderr=subprocess.PIPE,
    ) as process:
        assert process.stdout is not None
        first = process.stdout.read(1)
        seconds = time.perf_counter() - start
        _, errors = process.communicate()
    if process.returncode != 0 or not first:
        sys.exit(f"{' '.join(line)} failed:\n{errors.decode()}")
    return seconds


def first_token(rounds: int) -> Iterator[Measure]:
    ours = command(2, PROMPTS[:1], "--max-new-tokens=1")
    contenders = {
        "pplaunch, 2 stages": lambda: seconds_to_output(ours, ENVIRONMENT),
        "a generate() script": lambda: seconds_to_output(
            [*PEER, "1", PROMPTS[0]], PEER_ENVIRONMENT
        ),
    }
    yield Measure("Launch to the first token", "s", interleave(contenders, rounds))
