"""How the monitors spend their share of a run. Every such decision is made in this file.

Each monitor has an ``Account``, which entitles it to a share of the training time.

- ``Budget`` decides how much one point may compute: the size of the sample, and the count of probes
  or iterations. With ``P`` gradients of the sample taking as long as the whole run, a task gets

      count = clamp(P · fraction / planned_points / cost of one, least, most)

  This work is counted and not timed, so that equal runs log equal numbers however busy their
  machines are. Its unit is a second on one core of a 2.8 GHz Xeon.
- ``Schedule`` decides when the next point is due, from the wall time that the account was charged.
"""

import math
import time
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass

from torch import Tensor

from ..linalg.lbfgs import memory_size
from ..objective import Cost
from .run import Run, RunLength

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

# The default sample is as large as lets the run pay for this many gradients of it. The monitors
# get a tenth of them, which covers the least that the trace, the distance and the spectrum need.
_PASSES_IN_A_RUN = 4000
# Batches that stay apart are evaluated again for each product, which makes it this much slower.
_STREAMING = 2
# Tiny batches cost little but their launch. That is overlooked for a sample of up to so many
# examples, and for any sample in a run of so few seconds that it can only be a try-out.
_SMALL_SAMPLE, _TRYOUT_SECONDS = 64, 15.0
# A costly batch is cut to no fewer examples than this.
FEWEST_EXAMPLES = 32

# Of the time that training takes: the shares of all monitors together, and the most that they may
# use to give each its fewest points. That is a ninth of the whole run.
_ALL_SHARES, _MOST_IN_ALL = 0.10, 0.125
_SHORTEST_INTERVAL = 10  # steps
# The pace of a run changes, so the clock is read again once the run has grown by this share.
_LONGEST_WAIT = 0.25


@dataclass(eq=False)
class Account:
    """The share of one monitor, and what it has spent. Times are wall seconds."""

    fraction: float  # of the time that training takes
    planned_points: int  # one point is sized so that this many fit in that fraction
    fewest_points: int  # for which it may exceed that fraction
    interval: int | None  # the user's ``every_n_steps``, which overrides the schedule
    due: int = 0  # no point is considered before this step
    point_seconds: float = 0.0  # of the last point, as the forecast of the next
    seconds: float = 0.0  # in all, with an equal part of the common work
    charged: float = 0.0  # since training began or resumed, without the common work
    has_measured: bool = False  # likewise


@dataclass(frozen=True)
class Task:
    """Work that comes in units, such as probes, of which a point gets ``least`` to ``most``."""

    passes: float  # what one unit costs, in gradients of the sample
    least: int
    most: int
    vectors: float = 0.0  # and besides, in operations on a vector of the model's size
    reserve: float = 0.0  # gradients of the run that are left to the other tasks
    skipped_below: float = 0.0  # gradients of the run, unless the user has set an interval


TRACE_PROBES = Task(passes=2.5, least=4, most=64)
ROOT_DIAGONAL_PROBES = Task(passes=10, least=4, most=8)
# A density takes 50 gradients or more, which is too much of a short run.
DENSITY_STEPS = Task(passes=8, least=10, most=30, skipped_below=3500)
_SHARE_BEYOND_RESERVE = 0.03  # for one point of a task that has a reserve


def descent_iterations(parameters: int) -> Task:
    """L-BFGS also works on each step that it remembers. In a run that is worth less than the
    reserve, the trace needs all the time for its fewest points."""
    return Task(passes=1, least=10, most=500, vectors=0.6 * memory_size(parameters), reserve=2500)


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
        speed = _CPU_SECONDS_PER_FLOP if x.device.type == "cpu" else _DEVICE_SECONDS_PER_FLOP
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

    def passes_over(self, batches: float, pieces: int) -> float:
        """``passes`` for a sample of so many batches, which are merged into so many pieces."""
        seconds = batches * self.compute + max(pieces, 1) * self.launch
        return self.run / seconds / (_STREAMING if pieces > 1 else 1)

    def affordable(self, task: Task, account: Account) -> int:
        """The units of a task that one point gets, or 0 if it is skipped."""
        if self.passes < task.skipped_below and account.interval is None:
            return 0
        passes = self.passes * account.fraction / account.planned_points
        if task.reserve:
            passes = min(passes, _SHARE_BEYOND_RESERVE * (self.passes - task.reserve))
        each = task.passes + task.vectors * self.passes / (self.run / self.vector)
        return min(max(int(passes / each), task.least), task.most)


class Schedule:
    """Charges wall time to the accounts of one run, and tells when each has earned a point."""

    def __init__(self, run: Run, accounts: Sequence[Account]) -> None:
        self._run, self._accounts = run, accounts
        self._first_step, self._start = run.step, time.perf_counter()
        self._common = 0.0  # seconds of the work that serves all, such as copying batches
        self._payers: Sequence[Account | None] = ()  # of the time since ``_switched_at``
        self._switched_at = self._start
        for account in accounts:
            account.charged, account.has_measured = 0.0, False
        wanted = sum(each.fraction for each in accounts if each.interval is None)
        self._scale = min(1.0, _ALL_SHARES / wanted) if wanted else 1.0

    @contextmanager
    def charging(self, *payers: Account | None) -> Iterator[None]:
        """The time inside goes to these accounts in equal parts, unless a nested call takes it.

        ``None``, or no payer at all, stands for the common work.
        """
        outer = self._switch_to(payers or [None])
        try:
            yield
        finally:
            self._switch_to(outer)

    def _switch_to(self, payers: Sequence[Account | None]) -> Sequence[Account | None]:
        now, earlier = time.perf_counter(), self._payers
        for payer in earlier:
            part = (now - self._switched_at) / len(earlier)
            if payer is None:
                self._common += part
                for account in self._accounts:
                    account.seconds += part / len(self._accounts)
            else:
                payer.charged += part
                payer.seconds += part
        self._payers, self._switched_at = payers, now
        return earlier

    @contextmanager
    def point(self, accounts: Sequence[Account]) -> Iterator[None]:
        """Surrounds one point of these monitors, whose cost is the forecast of their next."""
        before = [account.charged for account in accounts]
        # A first point includes checks that are not repeated, so those count as common work.
        with self.charging(*(each if each.has_measured else None for each in accounts)):
            yield
        for account, charged in zip(accounts, before, strict=True):
            account.point_seconds, account.has_measured = account.charged - charged, True
            account.due = self._run.step + _SHORTEST_INTERVAL

    def longest_interval(self, account: Account) -> int:
        """The steps between its fewest points, or 0 in a run of unknown length."""
        return (self._run.length().steps or 0) // (account.fewest_points - 1)

    def has_earned_a_point(self, account: Account) -> bool:
        """All ranks call this together, and the clock of rank 0 decides."""
        if self._run.step < account.due:
            return False
        wait = self._run.ranks.first(self._steps_to_wait(account))
        account.due = self._run.step + wait
        return wait == 0

    def _steps_to_wait(self, account: Account) -> int:
        """Until the account has earned what it was charged, at the pace of the run so far."""
        length, elapsed = self._run.length(), time.perf_counter() - self._start
        steps = self._run.step - self._first_step
        done = [steps / max(length.steps - self._first_step, 1)] if length.steps else []
        if length.seconds:
            done.append(elapsed / length.seconds)
        # A run of unknown length may end at any step.
        progress = min(max(done, default=1), 1) or 1
        training = elapsed - self._common - sum(each.charged for each in self._accounts)
        # What this point and the one at the end leave of the allowance is earned evenly.
        allowance = self._allowance(account, training / progress)
        earned = (allowance - 2 * account.point_seconds) * progress
        if earned >= account.charged:
            return 0
        overdraft = account.charged / max(earned, 1e-9) - 1
        return math.ceil(steps * min(overdraft, _LONGEST_WAIT)) or 1

    def _allowance(self, account: Account, training: float) -> float:
        """The seconds of this account in a run that trains for so long.

        That is its share, or the cost of its fewest points if that is more and the others can
        spare it.
        """
        promised = sum(
            max(other.charged + other.point_seconds, _cost_of_fewest_points(other))
            for other in self._accounts
            if other is not account and other.interval is None
        )
        share = self._scale * account.fraction * training
        share -= self._common / len(self._accounts)
        needed = _cost_of_fewest_points(account)
        # Others whose first and last points break the budget do not take its own share away.
        spare = max(_MOST_IN_ALL * training - self._common - promised, min(share, needed))
        return min(max(share, needed), spare)


def _cost_of_fewest_points(account: Account) -> float:
    return account.fewest_points * account.point_seconds
