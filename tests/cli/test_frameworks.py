"""Scripts of the frameworks that people launch, unchanged, on two CPU ranks."""

import importlib.util
import re
from pathlib import Path

from support.jobs import run_pplaunch

SCRIPTS = Path(__file__).parent / "scripts"
LAUNCH = ["launch", "--cpu", "--num_processes", "2"]


def bundled(name: str) -> Path:
    return Path(importlib.util.find_spec("accelerate").origin).parent / "test_utils/scripts" / name


def output_of(*args: object, folder: Path) -> str:
    env = {"HF_HOME": folder, "HF_HUB_OFFLINE": 1, "PYTHONPATH": SCRIPTS / "settled_exit"}
    result = run_pplaunch(*args, env=env, cwd=folder, timeout=600)
    assert result.returncode == 0, result.stderr
    return result.stdout


def assert_trained_together(output: str) -> None:
    """Two ranks halve the 8 steps of an epoch, and end with the same weights."""
    first, second = re.findall(r"result: .*", output)
    assert first == second
    assert first.startswith("result: world 2, steps 4, ")


def test_accelerates_test_script(tmp_path: Path) -> None:
    output = output_of(*LAUNCH, bundled("test_script.py"), folder=tmp_path)
    assert output.count("Num processes: 2") == 2
    assert "Training yielded the same results on one CPU or distributed setup" in output


def test_accelerates_test_sync(tmp_path: Path) -> None:
    output = output_of(*LAUNCH, "--tee=1", bundled("test_sync.py"), folder=tmp_path)
    # It runs this part only in a distributed job, and only its first rank announces it.
    announcements = re.findall(r".*Test Distributed `no_sync` context manager\*\*", output)
    assert [line.partition(":")[0] for line in announcements] == ["[default0]"]


def test_transformers_trainer(tmp_path: Path) -> None:
    assert_trained_together(output_of(*LAUNCH, SCRIPTS / "trainer.py", folder=tmp_path))


def test_lightning(tmp_path: Path) -> None:
    output = output_of("--nproc-per-node=2", SCRIPTS / "lightning_fit.py", folder=tmp_path)
    assert_trained_together(output)
    assert output.count("placed by TorchElasticEnvironment") == 2
