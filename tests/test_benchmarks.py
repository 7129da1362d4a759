"""Every benchmark runs in its quick mode. No time is judged here."""

import json
import subprocess
import sys
from pathlib import Path

import pytest

FOLDER = Path(__file__).parents[1] / "benchmarks"
COMMANDS = [
    "trace",
    "distance",
    "limit",
    "overhead",
    "monitors",
    "sparse_recovery",
    "sample_complexity",
    "convergence",
    "real_data",
    "real_data --dataset cifar-10 --models resnet18 --steps 2",
]


@pytest.mark.parametrize("command", COMMANDS)
def test_quick_mode(command, tmp_path):
    name, *options = command.split()
    if name == "real_data":
        pytest.importorskip("pytorch_optimizer")
    arguments = [sys.executable, FOLDER / f"{name}.py", "--quick", "--out", tmp_path, *options]
    done = subprocess.run(arguments, capture_output=True, text=True, timeout=600)
    assert done.returncode == 0, done.stderr[-3000:]
    (record,), (figure,) = tmp_path.glob("*.json"), tmp_path.glob("*.png")
    assert json.loads(record.read_text())["results"] and figure.stat().st_size > 1000
