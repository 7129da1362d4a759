"""Every benchmark runs in its quick mode. No time is judged here."""

import json
import runpy
import sys
from pathlib import Path

import pytest

from .processes import FORKING

pytestmark = pytest.mark.long
FOLDER = Path(__file__).parents[1] / "benchmarks"
COMMANDS = [
    "trace",
    "whole_data",
    "sharded",
    "distance",
    "limit",
    "adam_limit",
    "forecast",
    "overhead",
    "monitors",
    "sparse_recovery",
    "sample_complexity",
    "convergence",
    "penalty",
    "strength",
    "finished_runs",
    "real_data --starts full-batch",
    "real_data --escape --device cpu --starts adversarial --methods penalty --seeds 1 --tries 1",
]


def run_script(arguments):
    sys.argv = arguments
    sys.path.insert(0, str(FOLDER))
    runpy.run_path(arguments[0], run_name="__main__")


@pytest.mark.parametrize("command", COMMANDS)
def test_quick_mode(command, tmp_path):
    name, *options = command.split()
    if name in ("penalty", "real_data"):
        pytest.importorskip("pytorch_optimizer")
    arguments = [str(FOLDER / f"{name}.py"), "--quick", "--out", str(tmp_path), *options]
    process = FORKING.Process(target=run_script, args=[arguments])
    process.start()
    process.join(600)
    process.kill()
    assert process.exitcode == 0
    (record,), (figure,) = tmp_path.glob("*.json"), tmp_path.glob("*.png")
    assert json.loads(record.read_text())["results"] and figure.stat().st_size > 1000
