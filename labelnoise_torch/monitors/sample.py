"""A fixed sample of the training data: copies of real batches, kept as they pass."""

from collections import Counter
from collections.abc import Hashable, Sequence
from dataclasses import dataclass, replace
from typing import Any

from ..objective import BatchIndex, Ranks, batch_size
from .census import Census
from .companions import Place
from .rows import fingerprints, has_sorted_labels, kept

# A training set that fits in the sample is waited for until this many times the sample has passed.
_PATIENCE = 3


@dataclass(frozen=True)
class Portion:
    """A batch, and the ``rows`` of it that belong to the sample: ``None`` for all."""

    batch: Any
    index: BatchIndex
    companions: dict[Place, Any]
    rows: list[int] | None = None

    @property
    def item(self) -> tuple[Any, BatchIndex, dict[Place, Any]]:
        """What the objective has for a batch."""
        return self.batch, self.index, self.companions


@dataclass(frozen=True)
class _Passed:
    """A batch of any rank, by the fingerprints of its examples."""

    rank: int
    place: int
    marks: Sequence[Hashable]
    is_sorted: bool


class Sample:
    """Fills until it has ``size`` examples, over all ranks, or all that there are.

    Every rank learns the fingerprints of all, so they come to the same decisions. From a loader
    that does not shuffle, the batches are taken evenly over the first epoch: if the run ``is_long``
    enough to wait for that, or if the data proves to be sorted.
    """

    def __init__(self, size: int, ranks: Ranks, census: Census, is_long: bool) -> None:
        self.size, self.census, self.is_complete = size, census, False
        self._ranks, self._is_long, self._is_sorted = ranks, is_long, True
        self._own: list[Portion] = []
        self._unsettled: list[_Passed] = []
        self._log: list[_Passed] = []
        self._counts: Counter[Hashable] = Counter()
        # How long the log was when something new last passed, and the counts at that time.
        self._news, self._counts_at_news = 0, self._counts.copy()
        self._offered = self._own_examples = self._epoch_start = 0
        self._whole_epoch: list[_Passed] = []  # one that has proved to hold all the data

    @property
    def _is_too_large(self) -> bool:
        return (self.census.examples or 0) > self.size

    @property
    def is_empty(self) -> bool:
        return not self._log

    @property
    def spreads(self) -> bool:
        return self.census.is_ordered and self._is_too_large and (self._is_long or self._is_sorted)

    def takes_next(self) -> bool:
        """Asked once for each batch that passes."""
        self._offered += 1
        share = self._own_examples * self._ranks.size / self.size
        is_early = share * (self.census.batches or 0) >= self._offered
        return not (is_early and self.spreads and not self._epoch_start)

    def offer(self, batch: Any, index: int, companions: dict[Place, Any]) -> None:
        """A batch that a step is about to receive. This waits for no other rank."""
        own, place = kept(batch), len(self._own)
        if not (size := batch_size(own)):
            return
        marks: Sequence[Hashable] | None = None if self._is_too_large else fingerprints(own)
        marks = marks or [(self._ranks.index, place, row) for row in range(size)]
        self._own.append(Portion(own, BatchIndex(index), companions))
        self._unsettled.append(_Passed(self._ranks.index, place, marks, has_sorted_labels(own)))
        self._own_examples += size

    def settle(self, ends_epoch: bool) -> None:
        """After a step, on all ranks together."""
        news, self._unsettled = self._unsettled, []
        for passed in (each for own in self._ranks.gather(news) for each in own):
            if not self._log:
                self._confirm_layout(len(passed.marks))
            self._is_sorted &= passed.is_sorted
            distinct = len(self._counts)
            self._log.append(passed)
            self._counts.update(passed.marks)
            if len(self._counts) > distinct:
                self._news, self._counts_at_news = len(self._log), self._counts.copy()
        if ends_epoch:
            self._end_epoch()
        # After a part of an epoch, padding may have made an old example look new.
        has_everyone = self._has_everyone and (ends_epoch or not self._epoch_start)
        self.is_complete = bool(self._whole_epoch) or has_everyone or self._is_full

    def _end_epoch(self) -> None:
        """It is whole if it has the size of the data set, or all that earlier epochs had."""
        epoch = self._log[self._epoch_start :]
        marks = [mark for passed in epoch for mark in passed.marks]
        is_repeat = self._epoch_start and len(set(marks)) == len(self._counts)
        is_drawn = self.census.draws_with_replacement
        if len(marks) == self.census.examples or (is_repeat and not is_drawn):
            self._whole_epoch = epoch
        if self.census.examples and len(set(marks)) >= self.census.examples < len(marks):
            self._whole_epoch, self._log, self._news = [], epoch, len(epoch)  # and some repeats
        self._epoch_start = len(self._log)

    def shrink(self, size: int) -> None:
        self.size = size
        self.is_complete |= self._is_full

    @property
    def _is_full(self) -> bool:
        fits = self.census.examples and not self._is_too_large
        return self._counts.total() >= self.size * (_PATIENCE if fits else 1)

    def _confirm_layout(self, size: int) -> None:
        """The loader's counts are of no use if examples are not the rows of a batch."""
        expected, examples = self.census.batch_size, self.census.examples
        if expected and examples and size != expected and examples >= expected * self._ranks.size:
            self.census = replace(self.census, examples=None)

    @property
    def _has_everyone(self) -> bool:
        return len(self._counts) >= (self.census.examples or float("inf"))

    def _rounds(self) -> tuple[float, float]:
        """How often the rarest and the commonest example have come round."""
        ratios = [self._counts[mark] / count for mark, count in self._counts_at_news.items()]
        return min(ratios, default=0), max(ratios, default=0)

    @property
    def _has_come_round(self) -> bool:
        least, most = self._rounds()
        return least >= 2 and most - least <= 1 and not self.census.draws_with_replacement

    @property
    def is_whole(self) -> bool:
        """Whether these are all the examples that training has."""
        if self._whole_epoch:
            return sum(len(passed.marks) for passed in self._whole_epoch) <= self.size
        return (self._has_everyone or self._has_come_round) and len(self._counts) <= self.size

    def portions(self) -> list[Portion]:
        """This rank's share of what has passed, without the repeats of later epochs."""
        least, most = self._rounds()
        is_once_each = self._has_everyone and not self._whole_epoch
        # Where no epochs are known, the examples coming round evenly shows where the first ended.
        repeats = is_once_each or most - least <= 1
        room = min(self.size, self.census.examples or 0) if is_once_each else self.size
        portions, seen = [], set[Hashable]()
        for passed in self._whole_epoch or self._log[: self._news if repeats else None]:
            rows: list[int] = []
            for row, mark in enumerate(passed.marks):
                if len(rows) < room and not (is_once_each and mark in seen):
                    rows.append(row)
                    seen.add(mark)
            room -= len(rows)
            if rows and passed.rank == self._ranks.index:
                is_all = len(rows) == len(passed.marks)
                portions.append(replace(self._own[passed.place], rows=None if is_all else rows))
        return portions
