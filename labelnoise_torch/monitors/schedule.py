"""How the monitors spend their share of a run, by the clock.

Each monitor has an ``Account``, with two limits for the whole run:

- its *share* of the training time, which it earns evenly and spends on as many points as it can;
- its part of the *most* that all may take, 12% of the run or 10 seconds, which it draws on only to
  get its fewest points.

``Schedule`` tells from these when a point is due, and gives each a ``Grant`` of time. Points that
the user asks for, by an interval or by reading a value, come on top. The clock of rank 0 decides.
"""

import math
import statistics
import time
from collections import deque
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import Literal

from ..objective import Ranks
from .budget import FEWEST_EXAMPLES
from .run import Run

# Why a point is taken: by the schedule, as the last of the run, or because the user asks.
Reason = Literal["due", "last", "asked"]

# Of the time that training takes: the shares of all monitors together, and the most. With the last
# piece of work running over, that stays below 12% of the whole run, and below 10 seconds.
_ALL_SHARES, _MOST_IN_ALL, _MOST_SECONDS = 0.115, 0.131, 9.0
_MOST_OVER = 1.3  # a point may take this many times its part, and leaves the rest to later ones
_BRIEF_POINTS = 20  # where they are accurate enough, a share is spread over at least so many
# A run may stop early. So it is taken to last at most this many times as long as it has, or this
# many seconds.
_HORIZON, _NEAREST_HORIZON = 4, 600.0
# A point that is asked for gets its share of the time since the one before, and at least so much.
_ASKED_USUAL, _ASKED_STRETCHED, _ASKED_UTMOST = 0.5, 2.0, 10.0
_SHORTEST_INTERVAL = 10  # steps
_STEPS_FOR_A_PACE, _PACE_WINDOW = 3, 64  # the first steps are slow, so the median is taken
_LONGEST_WARM_UP = 2.0  # seconds, of the first step of a small model
_ITERATIONS_FOR_A_PACE = 3
_OVERRUN = 3  # a search that has outlasted a usual one is taken to need this many times as long
# The pace of a run changes, so the clock is read again once the run has grown by this share.
_LONGEST_WAIT = 0.25


@dataclass(eq=False)
class Account:
    """The share of one monitor, and what it has spent. Times are wall seconds."""

    fraction: float  # of the time that training takes
    fewest_points: int
    least_steps: float  # a guess of its first point, in training steps; 0 if it is never left out
    interval: int | None  # the user's ``every_n_steps``, which overrides the schedule
    due: int = 0  # no point is considered before this step
    point_seconds: float = 0.0  # of the last point, as the forecast of the next
    seconds: float = 0.0  # in all, with an equal part of the common work
    # These start again when training resumes.
    charged: float = 0.0  # for points that were not asked for, without the common work
    needed: float | None = None  # the least for which a point can be had
    points: int = 0  # that were logged
    last_step: int = 0  # of the last point, logged or not


@dataclass(frozen=True)
class Grant:
    """The seconds for one point. It may use each next amount only if it is in greater need."""

    brief: float
    usual: float  # with this for each of its fewest points, the monitor keeps to its share
    stretched: float  # and with this, to the most
    utmost: float  # which is taken from its later points
    ranks: Ranks
    start: float = field(default_factory=lambda: time.perf_counter())

    def spent(self) -> float:
        """All ranks call this together, and get the same."""
        return self.ranks.first(time.perf_counter() - self.start)


class OutOfTimeError(Exception):
    """A measurement would take about so many ``seconds``, which it does not have."""

    def __init__(self, seconds: float) -> None:
        super().__init__(seconds)
        self.seconds = seconds


class Watch:
    """Is called at each iteration of a search, with the share of a usual search that this is.

    It raises ``OutOfTimeError`` as soon as the search is not expected to end by the time that the
    ``grant`` has spent ``limit`` seconds. All ranks call it together.
    """

    def __init__(self, grant: Grant, limit: float) -> None:
        self._grant, self._limit = grant, limit
        self._start = self._last = grant.spent()
        self._times: list[float] = []
        self._done = 0.0

    @property
    def seconds_each(self) -> float:
        """The first iterations include checks, so the quickest of the latest is taken."""
        return min(self._times[-_ITERATIONS_FOR_A_PACE:], default=0.0)

    def __call__(self, share: float) -> None:
        now = self._grant.spent()
        self._times.append(now - self._last)
        self._last, self._done = now, self._done + share
        has_pace = len(self._times) >= _ITERATIONS_FOR_A_PACE
        rest = max((1 - self._done) / share, 1) * self.seconds_each
        if now + has_pace * rest > self._limit:
            raise OutOfTimeError(max(now + rest - self._start, _OVERRUN * (now - self._start)))


class Schedule:
    """Charges wall time to the accounts of one run. All ranks call its questions together."""

    def __init__(self, run: Run, accounts: Sequence[Account]) -> None:
        self._run, self._accounts = run, accounts
        self._automatic = [each for each in accounts if each.interval is None]
        self._first_step, self._start = run.step, time.perf_counter()
        self._common = 0.0  # seconds of the work that serves all, such as copying batches
        self._monitoring = 0.0  # of all the monitors' work
        self._payers: Sequence[Account | None] = ()  # of the time since ``_switched_at``
        self._switched_at, self._trained = self._start, 0.0
        self._paces = deque[float](maxlen=_PACE_WINDOW)
        for account in accounts:
            account.charged, account.needed, account.points = 0.0, None, 0
            account.last_step = run.step
        wanted = sum(each.fraction for each in self._automatic)
        self._scale = min(1.0, _ALL_SHARES / wanted) if wanted else 1.0

    # Keeping time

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
            self._monitoring += part
            if payer is None:
                self._common += part
                for account in self._accounts:
                    account.seconds += part / len(self._accounts)
            else:
                payer.charged += part
                payer.seconds += part
        self._payers, self._switched_at = payers, now
        return earlier

    def count_steps(self, steps: int) -> None:
        """Right after so many optimizer steps."""
        trained = time.perf_counter() - self._start - self._monitoring
        self._paces.append((trained - self._trained) / steps)
        self._trained = trained

    @contextmanager
    def point(self, accounts: Sequence[Account], reason: Reason) -> Iterator[None]:
        """Surrounds one point of these monitors, whose cost is the forecast of their next."""
        before = [account.charged for account in accounts]
        # A first point includes checks that are not repeated, so those count as common work.
        with self.charging(*(None if each.needed is None else each for each in accounts)):
            yield
        for account, charged in zip(accounts, before, strict=True):
            account.point_seconds = account.charged - charged
            account.due = self._run.step + _SHORTEST_INTERVAL
            if account.needed is None:
                account.needed = account.point_seconds
            if _is_asked(account, reason):
                account.charged = charged

    # The length of the run

    @property
    def is_early(self) -> bool:
        """Whether the run is planned, and has had too few steps to tell how long it will take."""
        is_early = len(self._paces) < _STEPS_FOR_A_PACE
        return is_early and self._run.length().steps is not None

    @property
    def _pace(self) -> float:
        """The seconds of a step."""
        return statistics.median_low(self._paces) if self._paces else 0.0

    def _steps_left(self) -> float | None:
        length, limits = self._run.length(), list[float]()
        if length.steps is not None:
            limits.append(length.steps - self._run.step)
        if length.seconds is not None and self._pace:
            left = length.seconds - (time.perf_counter() - self._start)
            limits.append(left / (self._pace * (1 + _MOST_IN_ALL)))
        return max(min(limits), 0) if limits else None

    def _training(self) -> float:
        """The seconds that the run is counted on to train for."""
        left = self._steps_left() if len(self._paces) >= _STEPS_FOR_A_PACE else None
        horizon = max(_HORIZON * self._trained, _NEAREST_HORIZON)
        return min(self._trained + (left or 0) * self._pace, horizon)

    def longest_interval(self, account: Account) -> int:
        """The steps between its fewest points, or 0 in a run of unknown length."""
        steps = self._run.length().steps
        return max(steps // (account.fewest_points - 1), _SHORTEST_INTERVAL) if steps else 0

    # What each account has

    def _share(self, account: Account) -> float:
        share = self._scale * account.fraction * self._training()
        return max(share - self._common / len(self._accounts), 0.0)

    def _needed(self, account: Account) -> float:
        if account.needed is not None:
            return account.needed
        # Most of that work is on a part of a large batch.
        size = self._run.loader_info().batch_size or FEWEST_EXAMPLES
        steps = account.least_steps * min(1.0, FEWEST_EXAMPLES / size)
        is_known = len(self._paces) >= _STEPS_FOR_A_PACE or self._pace > _LONGEST_WARM_UP
        return is_known * steps * self._pace / self._run.length().batches_in_step

    def _left(self, account: Account, borrows: bool = True) -> float:
        """Of its part of the most, with what the others can spare if it ``borrows``. A monitor that
        cannot pay for a point leaves its part to the others, and has nothing."""
        most = max(_MOST_IN_ALL * self._training(), _MOST_SECONDS) - self._common
        contenders = list(self._automatic)
        while account in contenders:
            total = sum(each.fraction for each in contenders)
            parts = {each: most * each.fraction / total - each.charged for each in contenders}
            spares = {each: self._spare(each, part) for each, part in parts.items()}
            funds = {each: parts[each] + sum(spares.values()) - spares[each] for each in parts}
            poorest = min(contenders, key=lambda each: funds[each] - self._needed(each))
            if len(contenders) == 1 or funds[poorest] >= self._needed(poorest):
                return max(funds[account] if borrows else min(funds[account], parts[account]), 0.0)
            contenders.remove(poorest)
            most -= poorest.charged
        return 0.0

    def _spare(self, account: Account, part: float) -> float:
        """What others may use of its ``part``, which may be negative. Where the most is the floor
        of a short run, that is all that its fewest points will not need."""
        if account.needed is None or _MOST_IN_ALL * self._training() > _MOST_SECONDS:
            return min(part, 0.0)
        each = max(account.charged / max(account.points, 1), account.needed) * _MOST_OVER
        return min(part, max(part - each * max(account.fewest_points - account.points, 1), 0.0))

    def _points_left(self, account: Account) -> int:
        """Of its fewest, as far as it can pay for them. The last point is among them."""
        affordable = self._left(account) / (self._needed(account) or 1e-9)
        return int(min(max(account.fewest_points - account.points, 2), affordable))

    def shortfall(self, account: Account, reason: Reason) -> float | None:
        """The seconds that a point would take, if that is more than the account has for it."""
        if _is_asked(account, reason) or not account.least_steps:
            return None
        is_short = self._points_left(account) < (1 if reason == "last" else 2)
        return self._run.ranks.first(self._needed(account) if is_short else None)

    def grant(self, account: Account, reason: Reason) -> Grant:
        """The time for the rest of a point, from now."""
        self._switch_to(self._payers)
        if _is_asked(account, reason):
            since = self._pace * (account.interval or self._run.step - account.last_step)
            since = min(since, self._training())
            usual = max(account.fraction * since, _ASKED_USUAL)
            stretched = max(2 * usual, _ASKED_STRETCHED)
            rest = max(self._left(account), 2 * account.point_seconds, _ASKED_STRETCHED)
            utmost = rest if account.interval is None else max(since, _ASKED_UTMOST)
            amounts = [usual, usual, stretched, utmost]
        else:
            share, left, fewest = self._share(account), self._left(account), account.fewest_points
            # A guess of the first point's cost has its checks in it, and says little of the others.
            points = fewest if account.needed is None else max(self._points_left(account), 2)
            points = 1 if reason == "last" else points
            utmost = left / max(points / _MOST_OVER, 1)
            if account.needed is None:  # a run that can afford few points learns so only here
                utmost = max(utmost, min(left / 2, _MOST_SECONDS / 2))
            amounts = [
                share / _BRIEF_POINTS,
                min((share - account.charged) / points, share / (fewest - 1)),
                self._left(account, borrows=False) / points,
                utmost,
            ]
        amounts = [max(min(amounts[place:]), 0.0) for place in range(len(amounts))]
        brief, usual, stretched, utmost = self._run.ranks.first(amounts)
        return Grant(brief, usual, stretched, utmost, self._run.ranks)

    # When the next point is due

    def is_due(self, account: Account) -> bool:
        if self._run.step < account.due:
            return False
        wait = self._run.ranks.first(self._steps_to_wait(account))
        account.due = self._run.step + wait
        return wait == 0

    def _steps_to_wait(self, account: Account) -> int:
        """Until it has earned what it was charged, or until the next of its fewest points."""
        step, left = self._run.step, self._steps_left()
        longest = math.ceil(_LONGEST_WAIT * (step - self._first_step)) or 1
        points = self._points_left(account) if account.least_steps else 2
        since = step - account.last_step
        if points < 2 or (left is not None and left <= since * _LONGEST_WAIT):
            return longest  # the last point is near enough, or is all that it can afford
        # What this point and the last one leave of the share is earned evenly.
        progress = self._trained / (self._training() or 1)
        earned = (self._share(account) - 2 * account.point_seconds) * progress
        overdraft = account.charged / earned - 1 if earned > 0 else math.inf
        wait = (step - self._first_step) * overdraft
        if left is not None and account.fewest_points - account.points >= 2:
            wait = min(wait, (since + left) / points - since)
        elif left is not None and left >= since / 2:  # early points were cheap, so they came often
            wait = min(wait, (step - self._first_step + left) / (account.fewest_points - 1) - since)
        return math.ceil(min(max(wait, 0), longest))


def _is_asked(account: Account, reason: Reason) -> bool:
    return reason == "asked" or account.interval is not None
