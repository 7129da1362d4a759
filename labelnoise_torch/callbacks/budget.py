"""How much a monitor may compute by default.

Work is counted and not timed, so a run logs the same figures however busy the machine is.
"""

from dataclasses import dataclass

from ..objective.cost import cost_of_first_batch
from ..objective.merging import batches_at_once
from ..objective.objective import Objective

# Writing one number to memory takes as long as this many floating-point operations.
_FLOPS_PER_NUMBER = 50
# The forward work of one measurement: on a CPU, about half a minute of one core.
_WORK = {"cpu": 2e11}
_DEFAULT_WORK = 2e13


@dataclass(frozen=True)
class Budget:
    """Both are counted in batches like the first."""

    passes: float  # that one measurement may make
    at_once: int  # that fit in memory together


def budget_for(objective: Objective) -> Budget:
    x = objective.point()
    with objective._alone_at(x) as loss:
        cost = cost_of_first_batch(loss)
    work = cost.flops + _FLOPS_PER_NUMBER * (cost.numbers + len(x))
    return Budget(_WORK.get(x.device.type, _DEFAULT_WORK) / work, batches_at_once(cost, x.device))
