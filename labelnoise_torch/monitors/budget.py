"""What a run can afford, counted and not timed, so that equal runs get equal samples and probes.

With ``P`` gradients of a fixed sample taking as long as the whole run, a task on that sample gets

    count = clamp(P · its share / cost of one, least, most)

The unit is a second on one core of a 2.8 GHz Xeon. The real clock has the last word, in
``schedule.py``.
"""

import math
from dataclasses import dataclass, replace

from torch import Tensor

from ..objective import Cost
from .run import RunLength

# A gradient takes this long for each floating-point operation of its forward pass.
_CPU_SECONDS_PER_FLOP, _DEVICE_SECONDS_PER_FLOP = 8e-11, 8e-13
# Writing one number to memory takes as long as this many such operations.
_FLOPS_PER_NUMBER = 50
# Seconds to launch an operation and its derivative: in training, and inside a measurement.
_TRAINING_LAUNCH, _MEASURED_LAUNCH = 2e-5, 6e-5
_LOOP_SECONDS = 1e-3  # what a training loop spends on a batch beside the model
# A shorter run is budgeted as if it were this long, and a longer one as if it were no longer: it
# may stop early, and its first point should not take hours.
_SHORTEST_RUN, _LONGEST_RUN = 90.0, 7200.0
_ASSUMED_STEPS = 500  # of a run whose length is unknown

# A fixed sample is by default as large as lets the run pay for this many gradients of it.
_PASSES_IN_A_RUN = 4000
# Batches that stay apart are evaluated again for each product, which makes it this much slower.
_STREAMING = 2
# Tiny batches cost little but their launch. That is overlooked for a sample of up to so many
# examples, and for any sample in a run of so few seconds that it can only be a try-out.
_SMALL_SAMPLE, _TRYOUT_SECONDS = 64, 15.0
# A costly batch is cut to no fewer examples than this.
FEWEST_EXAMPLES = 32
# Data whose gradient takes no longer is cheap to measure whole, even in a short run.
_CHEAP_SECONDS = 0.25
# The count of a gradient is about this many times a real forward pass.
_COUNTED_FOR_REAL = 12
# One that is this many times slower than that count, and takes long enough to tell on a busy
# machine, does work that cannot be counted, as in NumPy.
_FAR_SLOWER, _TIMEABLE_SECONDS = 3, 0.04


def _speed(x: Tensor) -> float:
    return _CPU_SECONDS_PER_FLOP if x.device.type == "cpu" else _DEVICE_SECONDS_PER_FLOP


def is_undercounted(cost: Cost, x: Tensor, seconds: float) -> bool:
    """Whether a forward pass has taken far more ``seconds`` than its ``cost`` explains."""
    counted = _speed(x) * (cost.flops + _FLOPS_PER_NUMBER * cost.numbers)
    return seconds > max(
        _FAR_SLOWER * (counted + _MEASURED_LAUNCH * cost.operations), _TIMEABLE_SECONDS
    )


def recounted(cost: Cost, x: Tensor, seconds: float) -> Cost:
    """The cost that explains them."""
    if not is_undercounted(cost, x, seconds):
        return cost
    return replace(cost, numbers=round(_COUNTED_FOR_REAL * seconds / _speed(x) / _FLOPS_PER_NUMBER))


@dataclass(frozen=True)
class Task:
    """Work that comes in units, such as probes, of which a point gets ``least`` to ``most``."""

    passes: float  # what one unit costs, in gradients of the sample
    least: int
    most: int
    share: float  # of the run, for one point


TRACE_PROBES = Task(passes=2.5, least=4, most=64, share=0.002)
ROOT_DIAGONAL_PROBES = Task(passes=10, least=4, most=8, share=0.002)
DENSITY_STEPS = Task(passes=8, least=10, most=30, share=0.007)
_PASSES_FOR_EXTRAS, _PASSES_FOR_A_SEARCH = 3500, 200  # of the sample, that the run is worth


@dataclass(frozen=True)
class Budget:
    """The counted seconds of a run, and those of the gradient of one batch."""

    run: float
    compute: float  # the part of a batch's gradient that grows with the batch
    launch: float  # the rest, which merged batches pay once
    vector: float  # the part of ``launch`` that handles a vector of the model's size
    is_tryout: bool
    passes: float = 0.0  # gradients of the sample that take as long as the run, once it is known

    @classmethod
    def for_run(cls, length: RunLength, cost: Cost, x: Tensor, scale: float) -> "Budget":
        """``cost`` is that of a batch's forward pass. A training batch is ``scale`` times that."""
        speed = _speed(x)
        compute = speed * (cost.flops + _FLOPS_PER_NUMBER * cost.numbers)
        vector = speed * _FLOPS_PER_NUMBER * len(x)
        batch = scale * compute + _TRAINING_LAUNCH * cost.operations + _LOOP_SECONDS
        step = length.batches_in_step * batch + vector
        limits = [] if length.seconds is None else [length.seconds]
        if length.steps is not None:
            limits.append(length.steps * step)
        run = min(limits, default=_ASSUMED_STEPS * step)
        return cls(
            run=min(max(run, _SHORTEST_RUN), _LONGEST_RUN),
            compute=compute,
            launch=vector + _MEASURED_LAUNCH * cost.operations,
            vector=vector,
            is_tryout=bool(limits) and run < _TRYOUT_SECONDS,
        )

    def affordable_examples(self, batch_size: int, at_once: int) -> int:
        """The size of the default sample on each rank, if ``at_once`` batches can be merged."""
        seconds = self.run / _PASSES_IN_A_RUN  # for one gradient of the sample
        if at_once == 1 and not self.is_tryout:
            seconds /= _STREAMING
        with_launch = max(seconds - self.launch, 0) / (self.compute + self.launch / at_once)
        # So many batches may be taken as if launching them were free.
        small = math.inf if self.is_tryout else _SMALL_SAMPLE / batch_size
        batches = max(with_launch, min(small, seconds / (self.compute + self.vector)))
        examples = int(batches) * batch_size if batches >= 1 else int(batches * batch_size)
        return max(examples, min(FEWEST_EXAMPLES, batch_size))

    def _seconds_for(self, batches: float, pieces: int) -> float:
        return batches * self.compute + max(pieces, 1) * self.launch

    def passes_over(self, batches: float, pieces: int) -> float:
        """``passes`` for a sample of so many batches, which are merged into so many pieces."""
        return self.run / self._seconds_for(batches, pieces) / (_STREAMING if pieces > 1 else 1)

    def is_cheap(self, batches: float, pieces: int) -> bool:
        return self._seconds_for(batches, pieces) <= _CHEAP_SECONDS

    @property
    def has_room_for_extras(self) -> bool:
        """For the density and the root diagonal, which would take too much of a short run."""
        return self.passes >= _PASSES_FOR_EXTRAS

    @property
    def is_hopeless(self) -> bool:
        """Whether a search on the sample would take a good part of the run."""
        return self.passes < _PASSES_FOR_A_SEARCH

    @property
    def real_seconds(self) -> float:
        """Roughly those of a gradient of the sample, which is three forward passes."""
        return self.run / self.passes * 3 / _COUNTED_FOR_REAL

    def affordable(self, task: Task) -> int:
        """The units of a task that one point gets."""
        return min(max(int(self.passes * task.share / task.passes), task.least), task.most)
