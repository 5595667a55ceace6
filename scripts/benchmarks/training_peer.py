"""GPT-2 trained by torch.distributed.pipelining's 1F1B on two ranks, for torchrun.

Arguments: MODEL INPUT BATCH MICRO_BATCHES CUT. Rank 0 prints the monotonic clock after each step.
Each rank keeps only its own layers, and uses PyTorch's fused AdamW. The library does not sum the
gradients of tied weights, so an all-reduce does.
"""

import sys
import time
from typing import Any

import torch
import torch.distributed as dist
import transformers
from safetensors.torch import load_file
from torch import nn
from torch.distributed.pipelining import PipelineStage, Schedule1F1B


class Half(nn.Module):  # type: ignore[misc]
    def __init__(self, model: Any, is_first: bool, cut: int) -> None:
        super().__init__()
        body = model.transformer
        self.is_first = is_first
        self.tied = body.wte
        self.blocks = body.h[:cut] if is_first else body.h[cut:]
        self.end = body.wpe if is_first else body.ln_f
        self.drop = body.drop

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        if self.is_first:
            x = self.drop(self.tied(x) + self.end(torch.arange(x.shape[1])))
        for block in self.blocks:
            x = block(x)
        return x if self.is_first else nn.functional.linear(self.end(x), self.tied.weight)


def next_token_loss(logits: torch.Tensor, labels: torch.Tensor) -> torch.Tensor:
    following = nn.functional.pad(labels[:, 1:], (0, 1), value=-100)
    return nn.functional.cross_entropy(logits.flatten(0, 1), following.flatten())


def main(name: str, path: str, batch: int, micro_batches: int, cut: int) -> None:
    dist.init_process_group("gloo")
    rank = dist.get_rank()
    half = Half(transformers.AutoModelForCausalLM.from_pretrained(name), rank == 0, cut).train()
    optimizer = torch.optim.AdamW(half.parameters(), fused=True)
    stage = PipelineStage(half, rank, 2, torch.device("cpu"))
    schedule = Schedule1F1B(stage, micro_batches, loss_fn=next_token_loss)
    for ids in load_file(path)["input_ids"].split(batch):
        if rank == 0:
            schedule.step(ids)
        else:
            schedule.step(target=ids, return_outputs=False)
        dist.all_reduce(half.tied.weight.grad)
        optimizer.step()
        optimizer.zero_grad()
        if rank == 0:
            print(time.monotonic(), flush=True)
    dist.destroy_process_group()


if __name__ == "__main__":
    main(sys.argv[1], sys.argv[2], int(sys.argv[3]), int(sys.argv[4]), int(sys.argv[5]))
