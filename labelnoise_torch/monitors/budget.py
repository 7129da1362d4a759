"""How much the monitors may compute by default, given the planned length of the run.

Work is counted and not timed, so that two runs get the same sample and the same budgets however
busy their machines are. It is counted in the seconds that it takes on one core of a 2.8 GHz Xeon,
or on a device a hundred times as fast.
"""

import math
from dataclasses import dataclass

from torch import Tensor

from ..objective import Cost
from .run import Length

# Writing one number to memory takes as long as this many floating-point operations.
_FLOPS_PER_NUMBER = 50
# A gradient takes this long for each such operation of its forward pass.
_SECONDS_PER_FLOP = {"cpu": 8e-11}
_DEFAULT_SECONDS_PER_FLOP = 8e-13
# Starting an operation and its derivative, in training and under a measurement's watch.
_LAUNCH, _WATCHED_LAUNCH = 2e-5, 6e-5
_LOOP = 1e-3  # what a training loop spends on a batch beside the model

# A shorter run is sized as if it were this long, and a longer one as if it were no longer: it may
# stop early, and its first point should not take hours.
_SHORTEST_RUN, _LONGEST_RUN = 90.0, 7200.0
_ASSUMED_STEPS = 500  # of a run whose length is unknown
# The default sample is as large as lets the run pay for this many gradients of it. The monitors
# get a tenth of them, which covers the least that the trace, the distance and the spectrum need.
_PASSES_IN_A_RUN = 4000
# Batches that stay apart are evaluated again for each product, which a single one is not.
_STREAMING = 2
# Tiny batches cost little but their launch. That is overlooked for a sample of up to this size,
# and for any sample in a run so short that it can only be a trial.
_SMALL_SAMPLE, _TRIAL_RUN = 64, 15.0


@dataclass(frozen=True)
class Budget:
    """``run`` is all of training. ``compute`` and ``launch`` make up the gradient of a batch,
    and ``vector`` is the part of the latter that handles a vector of the model's size."""

    run: float
    compute: float
    launch: float
    vector: float
    is_trial: bool

    def affordable_batches(self, at_once: int, batch_size: int) -> float:
        """How many batches the default sample may have on each rank, if so many can be merged."""
        seconds = self.run / _PASSES_IN_A_RUN
        if at_once <= 1 and not self.is_trial:
            seconds /= _STREAMING
        launched = max(seconds - self.launch, 0) / (self.compute + self.launch / max(at_once, 1))
        free = math.inf if self.is_trial else _SMALL_SAMPLE / batch_size
        return max(launched, min(free, seconds / (self.compute + self.vector)))

    def passes(self, batches: float, merged: int) -> float:
        """The gradients of a sample, in ``merged`` pieces, that take as long as the whole run."""
        seconds = batches * self.compute + max(merged, 1) * self.launch
        return self.run / seconds / (_STREAMING if merged > 1 else 1)


def budget_for(cost: Cost, x: Tensor, length: Length, scale: float) -> Budget:
    """``cost`` is that of the forward pass of a batch. A training batch is ``scale`` times it."""
    speed = _SECONDS_PER_FLOP.get(x.device.type, _DEFAULT_SECONDS_PER_FLOP)
    compute = speed * (cost.flops + _FLOPS_PER_NUMBER * cost.numbers)
    # Each evaluation also copies and sums vectors of the model's size.
    vectors = speed * _FLOPS_PER_NUMBER * len(x)
    step = length.batches_in_step * (scale * compute + _LAUNCH * cost.operations + _LOOP) + vectors
    limits = [length.seconds, None if length.steps is None else length.steps * step]
    run = min((each for each in limits if each is not None), default=_ASSUMED_STEPS * step)
    is_trial = limits != [None, None] and run < _TRIAL_RUN
    run = min(max(run, _SHORTEST_RUN), _LONGEST_RUN)
    return Budget(run, compute, vectors + _WATCHED_LAUNCH * cost.operations, vectors, is_trial)
