"""Pretrained GPT-2 on one-thread stages, beside torch.distributed.pipelining."""

import json
import os
import subprocess
import sys
import tempfile
import time
from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping
from functools import cache, partial
from pathlib import Path

import numpy
from measure import BIN, ENVIRONMENT, HERE, PPLAUNCH, VENV, Measure, side_by_side
from safetensors.numpy import save_file

MODEL = "openai-community/gpt2"
VOCABULARY = 50257
SCRATCH = BIN.parent / "bench"
EXPORTED = SCRATCH / "gpt2.pt2"
ROWS, TOKENS = 2, 64  # Of one micro-batch.
MICRO_BATCHES = 40
# Before these, caches are cold and weights unpacked. After them, a stage may have the cores alone.
STEADY = slice(12, 37)
# Of the places between its modules, the one at which the peer is fastest.
PEER_CUT = "transformer.h.8.mlp"

FIRST = ("Time to first output", "s")
MEMORY = ("Peak resident memory of the largest rank", "MB")
RATE = ("Steady throughput", "rows/s")
WHOLE = ("Launch to exit", "s")

Figures = dict[tuple[str, str], float]


def export(path: Path, *options: str) -> float:
    """Returns the seconds that it took, less any download. It leaves the weights cached."""
    SCRATCH.mkdir(exist_ok=True)
    fetch = f"from transformers import AutoModel; AutoModel.from_pretrained('{MODEL}')"
    run([sys.executable, "-c", fetch], ENVIRONMENT)
    began = time.monotonic()
    run([PPLAUNCH, "export", MODEL, "-o", str(path), *options])
    return time.monotonic() - began


@cache
def seconds_to_export() -> float:
    return export(EXPORTED, "--inputs=input_ids")


@cache
def random_tokens(micro_batches: int) -> str:
    path = SCRATCH / f"tokens-{micro_batches}.safetensors"
    ids = numpy.random.default_rng(0).integers(VOCABULARY, size=(micro_batches * ROWS, TOKENS))
    save_file({"input_ids": ids}, path)
    return str(path)


def run(
    command: list[str], environment: Mapping[str, str] = ENVIRONMENT | {"HF_HUB_OFFLINE": "1"}
) -> tuple[str, float]:
    """Returns what it printed, and the most megabytes that one of its processes had resident."""
    with tempfile.TemporaryFile("w+") as out, tempfile.TemporaryFile("w+") as errors:
        job = subprocess.Popen(command, env=environment, stdout=out, stderr=errors)
        _, status, usage = os.wait4(job.pid, 0)
        job.returncode = os.waitstatus_to_exitcode(status)
        out.seek(0)
        errors.seek(0)
        if job.returncode != 0:
            raise RuntimeError(f"{command} exited with {job.returncode}:\n{errors.read()}")
        return out.read(), usage.ru_maxrss * 1024 / 1e6


def steady_rate(finished: Mapping[int, list[float]]) -> float:
    """That of the slowest stage, since another may be working off a queue."""
    windows = [sorted(times)[STEADY] for times in finished.values()]
    return min(ROWS * (len(times) - 1) / (times[-1] - times[0]) for times in windows)


def launch(stages: int, micro_batches: int, *options: str) -> Figures:
    command = [PPLAUNCH, "--device=cpu", f"--nproc-per-node={stages}", str(EXPORTED)]
    command += ["--input", random_tokens(micro_batches), f"--micro-batches={micro_batches}"]
    began = time.monotonic()
    _, megabytes = run([*command, *options])
    return {WHOLE: time.monotonic() - began, MEMORY: megabytes}


def traced(stages: int) -> Figures:
    with tempfile.TemporaryDirectory() as folder:
        trace = Path(folder) / "trace.json"
        megabytes = launch(stages, MICRO_BATCHES, f"--trace={trace}")[MEMORY]
        events = json.loads(trace.read_text())["traceEvents"]
    finished = defaultdict(list)
    for event in events:
        if event["name"] == "forward":
            finished[event["tid"]].append((event["ts"] + event["dur"]) / 1e6)
    return {MEMORY: megabytes, RATE: steady_rate(finished)}


def ours(stages: int) -> Figures:
    # The whole of a run of one micro-batch, its exit included.
    return {FIRST: launch(stages, 1)[WHOLE]} | traced(stages)


def peer() -> Figures:
    command = [str(VENV / "torchrun"), "--nproc-per-node=2", str(HERE / "pipeline_peer.py")]
    command += [MODEL, random_tokens(MICRO_BATCHES), str(ROWS), PEER_CUT]
    began = time.monotonic()
    printed, megabytes = run(command)
    finished = defaultdict(list)
    for line in printed.splitlines():
        rank, when = line.split()
        finished[int(rank)].append(float(when))
    return {FIRST: finished[1][0] - began, MEMORY: megabytes, RATE: steady_rate(finished)}


def take_turns(contenders: Mapping[str, Callable[[], Figures]], rounds: int) -> list[Measure]:
    """Each turn gives several figures."""
    measures: dict[tuple[str, str], Measure] = {}
    for _ in range(rounds):
        for name, turn in contenders.items():
            for kind, figure in turn().items():
                samples = measures.setdefault(kind, Measure(*kind, {})).samples
                samples.setdefault(name, []).append(figure)
    return list(measures.values())


def beside_the_peer(rounds: int) -> Iterator[Measure]:
    seconds = seconds_to_export()
    contenders: dict[str, Callable[[], Figures]] = {
        "pplaunch, 2 stages": partial(ours, 2),
        "pipelining, 2 stages": peer,
        "pplaunch, 1 stage": partial(ours, 1),
        "two 1-stage jobs at once": lambda: {RATE: side_by_side(lambda: traced(1)[RATE])},
    }
    first, *others = take_turns(contenders, rounds)
    first.samples["the one-off export"] = [seconds]
    yield from (first, *others)


def growing(rounds: int) -> Iterator[Measure]:
    seconds_to_export()
    output = SCRATCH / "logits.safetensors"

    def writing(micro_batches: int) -> Figures:
        figures = launch(2, micro_batches, f"--output={output}")
        output.unlink()
        return figures

    # Enough for either run to pack its weights.
    sizes = {f"{count * ROWS} rows, 2 stages": partial(writing, count) for count in (160, 16)}
    yield from take_turns(sizes, rounds)
