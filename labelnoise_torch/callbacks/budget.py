"""How much a monitor may compute by default.

Work is counted and not timed, so a run logs the same figures however busy the machine is.
"""

import warnings
from dataclasses import dataclass

from torch.utils.flop_counter import FlopCounterMode

from ..curvature.merging import batches_at_once
from ..curvature.session import TrainingLoss

# Writing one number to memory takes as long as this many floating-point operations.
_FLOPS_PER_NUMBER = 50
# The forward work of one measurement: half a minute on one core, or seconds on a GPU.
_WORK = {"cpu": 2e11}
_DEFAULT_WORK = 2e13


@dataclass(frozen=True)
class Budget:
    """Both are counted in batches like the first."""

    passes: float  # that one measurement may make
    at_once: int  # that fit in memory together


def budget_for(loss: TrainingLoss) -> Budget:
    with loss.at(loss.sandbox.point()) as session, warnings.catch_warnings(action="ignore"):
        # The counter's hooks would make a compiled model warn.
        with FlopCounterMode(display=False) as counter:
            first = session.first()
        numbers, at_once = first.graph.numbers if first else 0, batches_at_once(session)
    work = max(counter.get_total_flops() + _FLOPS_PER_NUMBER * numbers, 1)
    return Budget(_WORK.get(session.x.device.type, _DEFAULT_WORK) / work, at_once)
