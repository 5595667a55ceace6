"""GPT-2 on two ranks of torch.distributed.pipelining, for torchrun: MODEL INPUT ROWS CUT.

Each rank prints its number and the monotonic clock as it finishes each micro-batch of ROWS rows.
"""

import sys
import time

import torch
import torch.distributed as dist
import transformers
from safetensors.torch import load_file
from torch.distributed.pipelining import ScheduleGPipe, SplitPoint, pipeline

# It keeps every output until its step ends, so short steps need least memory. They cost no speed:
# with no backward pass, the first rank starts a step while the last finishes the one before.
MICRO_BATCHES_PER_STEP = 4


def report(*_: object) -> None:
    # In one write, since the ranks share the file.
    sys.stdout.write(f"{dist.get_rank()} {time.monotonic()}\n")


def main(name: str, path: str, rows: int, cut: str) -> None:
    torch.set_grad_enabled(False)
    dist.init_process_group("gloo")
    model = transformers.AutoModelForCausalLM.from_pretrained(name).eval()
    model.config.use_cache = False
    ids = load_file(path)["input_ids"]
    pipe = pipeline(model, (ids[:rows],), split_spec={cut: SplitPoint.BEGINNING})
    stage = pipe.build_stage(dist.get_rank(), torch.device("cpu"))
    del model, pipe
    stage.submod.register_forward_hook(report)
    schedule = ScheduleGPipe(stage, MICRO_BATCHES_PER_STEP)
    for batch in ids.split(rows * MICRO_BATCHES_PER_STEP):
        schedule.step(*([batch] if stage.is_first else []), return_outputs=False)
    dist.destroy_process_group()


if __name__ == "__main__":
    main(sys.argv[1], sys.argv[2], int(sys.argv[3]), sys.argv[4])
