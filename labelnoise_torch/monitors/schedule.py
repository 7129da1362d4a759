"""When the monitors without an interval measure: as often as their share of the time allows."""

import math
import time
from collections.abc import Iterator, Sequence
from contextlib import contextmanager

from .monitor import Monitor
from .run import Run

# Of the time that training takes: the shares of all monitors together, and the most that they may
# use to give each its fewest points. That is a ninth of the whole run.
_ALL_TOGETHER, _AT_MOST = 0.10, 0.125
_SHORTEST_INTERVAL = 10
# The pace of a run changes, so the clock is read again once the run has grown by this share.
_LONGEST_WAIT = 0.25


class Schedule:
    """One account for all monitors. What they spend together is charged to each in equal parts."""

    def __init__(self, run: Run, monitors: Sequence[Monitor]) -> None:
        self._run, self._monitors = run, monitors
        self._first_step, self._start = run.step, time.perf_counter()
        self._own = dict.fromkeys(monitors, 0.0)
        self._spent = 0.0  # by all, on anything
        self._is_timing, self._has_measured = False, set[Monitor]()
        wanted = sum(monitor._time_share for monitor in monitors if monitor._interval is None)
        self._scale = min(1.0, _ALL_TOGETHER / wanted) if wanted else 1.0

    @contextmanager
    def shared_work(self) -> Iterator[None]:
        """Surrounds all that the monitors do."""
        if self._is_timing:
            yield
            return
        start, own, self._is_timing = time.perf_counter(), sum(self._own.values()), True
        try:
            yield
        finally:
            seconds, self._is_timing = time.perf_counter() - start, False
            self._spent += seconds
            for monitor in self._monitors:
                monitor.seconds += (seconds - sum(self._own.values()) + own) / len(self._monitors)

    @contextmanager
    def measuring(self, monitors: Sequence[Monitor]) -> Iterator[None]:
        """Surrounds one point of these monitors, whose cost is the forecast of the next."""
        start, before = time.perf_counter(), dict(self._own)
        yield
        common = time.perf_counter() - start - sum(self._own.values()) + sum(before.values())
        for monitor in monitors:
            # The first point includes trials that are not repeated.
            if monitor in self._has_measured:
                self._charge(monitor, common / len(monitors))
            monitor._cost = self._own[monitor] - before[monitor]
            monitor._due = self._run.step + _SHORTEST_INTERVAL
            self._has_measured.add(monitor)

    @contextmanager
    def own_work(self, monitor: Monitor) -> Iterator[None]:
        start = time.perf_counter()
        yield
        self._charge(monitor, time.perf_counter() - start)

    def _charge(self, monitor: Monitor, seconds: float) -> None:
        self._own[monitor] += seconds
        monitor.seconds += seconds

    def is_affordable(self, monitor: Monitor) -> bool:
        """Rank 0's clock decides for all."""
        if self._run.step < monitor._due:
            return False
        wait = self._run.ranks.first(self._steps_to_wait(monitor))
        monitor._due = self._run.step + wait
        return not wait

    def _steps_to_wait(self, monitor: Monitor) -> int:
        length, elapsed = self._run.length(), time.perf_counter() - self._start
        steps = self._run.step - self._first_step
        shares = [steps / max(length.steps - self._first_step, 1)] if length.steps else []
        shares += [elapsed / length.seconds] if length.seconds else []
        # A run of unknown length may end at any step.
        progress = min(max(shares, default=1), 1) or 1
        allowance = self._allowance(monitor, (elapsed - self._spent) / progress)
        # What this point and the last one leave of it is earned evenly.
        earned = (allowance - 2 * monitor._cost) * progress
        if earned >= (spent := self._own[monitor]):
            return 0
        return math.ceil(steps * min(spent / max(earned, 1e-9) - 1, _LONGEST_WAIT)) or 1

    def _allowance(self, monitor: Monitor, training: float) -> float:
        """Its seconds in a run that trains for so long."""
        common = self._spent - sum(self._own.values())
        others = [m for m in self._monitors if m is not monitor and m._interval is None]
        promised = sum(max(self._own[m] + m._cost, m._fewest_points * m._cost) for m in others)
        share = self._scale * monitor._time_share * training - common / len(self._monitors)
        needed = monitor._fewest_points * monitor._cost
        # Others whose first and last points break the budget do not take its own share away.
        spare = max(_AT_MOST * training - common - promised, min(share, needed))
        return min(max(share, needed), spare)
