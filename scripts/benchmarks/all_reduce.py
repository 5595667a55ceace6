"""One Gloo all-reduce. With an argument, rank 0 then fails once, and prints when that was and when
the next attempt's all-reduce was done."""

import os
import signal
import sys
import time

import torch
import torch.distributed as dist

attempt = os.environ.get("TORCHELASTIC_RESTART_COUNT", "0")
store, rank, size = next(dist.rendezvous("env://"))
# torchrun keeps the last attempt's keys, whose stale addresses would fail this one.
dist.init_process_group("gloo", store=dist.PrefixStore(attempt, store), rank=rank, world_size=size)
total = torch.ones(1)
dist.all_reduce(total)
assert total.item() == size
if sys.argv[1:]:
    if rank == 0:
        print(time.monotonic(), flush=True)
    if attempt == "0":
        os._exit(1) if rank == 0 else signal.pause()
dist.destroy_process_group()
