"""A standalone coordinator, and simulated agents that each have a gRPC connection over loopback."""

import json
import subprocess
from collections.abc import Iterator
from pathlib import Path

from measure import BIN, ENVIRONMENT, PPLAUNCH, Measure, field

SIZES = (128, 1024, 4096)
HEARTBEAT_SECONDS = 60


def one_job(agents: int, seconds: int) -> dict[str, float]:
    listen = [PPLAUNCH, "rendezvous", "--listen=127.0.0.1:0"]
    with subprocess.Popen(listen, env=ENVIRONMENT, stderr=subprocess.PIPE, text=True) as server:
        assert server.stderr is not None
        port = server.stderr.readline().partition("127.0.0.1:")[2].partition(",")[0]
        status = Path(f"/proc/{server.pid}/status")
        before = field(status, "VmRSS")
        try:
            crowd = [str(BIN / "pplaunch-crowd"), port, str(agents), str(seconds)]
            figures: dict[str, float] = json.loads(subprocess.check_output(crowd))
            return figures | {"memory": field(status, "VmHWM") - before}
        finally:
            server.terminate()


def meeting(rounds: int) -> Iterator[Measure]:
    """For each agent, so that the ratios between sizes are 1 where the growth is linear."""
    jobs = [{size: one_job(size, 0) for size in SIZES} for _ in range(rounds)]
    if lost := sum(int(figures["lost"]) for job in jobs for figures in job.values()):
        raise RuntimeError(f"{lost} agents ended before they had met, so the times mean nothing")
    for key, name, unit in [
        ("meet", "Rendezvous", "ms"),
        ("spread", "Spreading one failure", "ms"),
        ("memory", "The coordinator's added memory", "KiB"),
    ]:
        samples = {f"{n} agents": [job[n][key] / n for job in jobs] for n in reversed(SIZES)}
        yield Measure(name, f"{unit} for each agent", samples)


def heartbeats(_rounds: int) -> Iterator[Measure]:
    lost = one_job(SIZES[-1], HEARTBEAT_SECONDS)["lost"]
    yield Measure(
        "Ended falsely in a minute of heartbeats", "agents", {f"{SIZES[-1]} agents": [lost]}
    )
