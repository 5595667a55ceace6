"""Lets a script's native threads come to rest before Python exits.

After a collective, a thread of Gloo's takes the GIL to free its tensors. On a busy machine Python
may have begun to exit by then, and the process aborts, under any launcher.
"""

import atexit
import contextlib
import os
from pathlib import Path


def running_threads():
    count = 0
    for task in Path("/proc/self/task").iterdir():
        with contextlib.suppress(OSError):
            count += (task / "stat").read_text().rpartition(") ")[2].startswith("R")
    return count


@atexit.register
def settle():
    # Each look lets go of the GIL, which wakes a thread that was waiting for it.
    while max(running_threads() for _ in range(3)) > 1:
        os.sched_yield()
