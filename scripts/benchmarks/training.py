"""Pretrained GPT-2 trained on one-thread stages, beside torch.distributed.pipelining's 1F1B."""

import json
from collections.abc import Callable, Iterator
from functools import partial

import numpy
from measure import HERE, PPLAUNCH, VENV, Measure
from pipeline import (
    MEMORY,
    MODEL,
    RATE,
    SCRATCH,
    TOKENS,
    VOCABULARY,
    Figures,
    export,
    run,
    take_turns,
)
from safetensors.numpy import save_file

EXPORTED = SCRATCH / "gpt2-train.pt2"
DATA = SCRATCH / "training.safetensors"
BATCH, MICRO_BATCHES = 16, 8
STEPS = 3  # The first makes the optimizer's state, and is not timed.
PEER_CUT = 8  # The peer is fastest at block 8 or 9, and takes less memory at 8.


def prepare() -> None:
    export(EXPORTED, "--task=train", "--inputs=input_ids,labels")
    ids = numpy.random.default_rng(0).integers(VOCABULARY, size=(STEPS * BATCH, TOKENS))
    save_file({"input_ids": ids, "labels": ids}, DATA)


def figures(step_ends: list[float], megabytes: float) -> Figures:
    seconds = max(step_ends) - min(step_ends)
    return {RATE: (STEPS - 1) * BATCH / seconds, MEMORY: megabytes}


def ours(stages: int) -> Figures:
    trace = SCRATCH / "trace.json"
    command = [PPLAUNCH, "--device=cpu", f"--nproc-per-node={stages}", str(EXPORTED), "--train"]
    command += [f"--input={DATA}", f"--batch-size={BATCH}", f"--micro-batches={MICRO_BATCHES}"]
    _, megabytes = run([*command, f"--trace={trace}"])
    events = json.loads(trace.read_text())["traceEvents"]
    updates = [event for event in events if event["name"] == "update" and event["tid"] == 1]
    return figures([(event["ts"] + event["dur"]) / 1e6 for event in updates], megabytes)


def peer() -> Figures:
    command = [str(VENV / "torchrun"), "--nproc-per-node=2", str(HERE / "training_peer.py")]
    printed, megabytes = run([*command, MODEL, *map(str, (DATA, BATCH, MICRO_BATCHES, PEER_CUT))])
    return figures([float(line) for line in printed.splitlines()], megabytes)


def beside_the_peer(rounds: int) -> Iterator[Measure]:
    prepare()
    contenders: dict[str, Callable[[], Figures]] = {
        "pplaunch, 2 stages": partial(ours, 2),
        "pipelining, 2 stages": peer,
    }
    yield from take_turns(contenders, rounds)
