"""The training data, as far as it can be held. Real batches are copied as they pass, and the user's
loader is never read.

At first every batch is kept. That ends in one of two ways:

- The data proves to be *whole*: an epoch has ended, or the examples come round, as their
  fingerprints show. Each is then held once.
- There is no more room. From then on, what is held is an even sample of all that has passed.

A large set that was whole is still watched. If other examples turn up, as under augmentation, it
goes the second way after all.
"""

import math
from collections import Counter, deque
from collections.abc import Hashable, Sequence
from dataclasses import dataclass, replace
from typing import Any

import torch

from ..objective import BatchIndex, batch_size
from ..support.randomness import generator_for, mix
from .held import FEW_EXAMPLES, HeldBatch, Reservoir, examples_that_fit, fingerprints, private_copy
from .run import Run

# A small training set is waited for until this many times its room has passed.
_PATIENCE, _MOST_FOR_PATIENCE = 3, 4096
# Points wait for the end of the first epoch in a run of so many.
_EPOCHS_TO_WAIT = 2
# Otherwise they wait for so many batches, and no longer than this share of the run.
_BATCHES_TO_WAIT, _SHARE_TO_WAIT = 256, 0.25
# A large set has come round if it began with this share of distinct examples. Dropping the last
# batch of an epoch leaves a few for the next, which would keep a strict proof waiting.
_DISTINCT = 0.99
_WATCH_EVERY, _GAPS = 64, 3  # batches


@dataclass(frozen=True)
class _Seen:
    """What all ranks know of a batch that one of them has kept."""

    rank: int
    place: int  # among the batches of that rank
    fingerprints: Sequence[Hashable]
    room: int  # for examples of this size


class TrainingSample:
    """Holds up to ``size`` examples over all ranks.

    Every rank learns the fingerprints of all, so they come to the same decisions. With
    ``is_exact`` it is all the data or of no use, and so never gives up room or starts to draw.
    ``is_restarted`` says that the run has trained on data before.
    """

    def __init__(self, size: int, run: Run, is_exact: bool, is_restarted: bool) -> None:
        self.size = size
        self.is_complete = self._is_whole = self.is_large = False  # the same on all ranks
        self._ranks, self._loader, self._is_exact = run.ranks, run.loader_info(), is_exact
        self.is_restarted, self._length, self._first_step = is_restarted, run.length(), run.step
        self._kept: list[HeldBatch] = []  # on this rank
        self._run, self._passed = run, 0  # the batches that this rank has seen
        self._generator = generator_for(torch.device("cpu"), "keys", run.ranks.index)
        self._unshared: list[_Seen] = []
        self._seen: list[_Seen] = []  # on all ranks, in order
        self._counts: Counter[Hashable] = Counter()  # how often each fingerprint was seen
        self._total = 0
        # The length of ``_seen`` when an example was last new, and how often each has come since.
        self._last_new, self._since_last_new = 0, Counter[Hashable]()
        # When a batch was last mostly new: the length of ``_seen``, the total, the distinct.
        self._round = 0, 0, 0
        self._next_proof = FEW_EXAMPLES  # the total at which to look for one
        self._epoch_length = 0  # in batches, once one has ended
        self._epoch_start = 0  # in ``_seen``
        self._whole_epoch: list[_Seen] = []  # one that has proved to hold all the data
        self._whole: list[HeldBatch] | None = None  # this rank's share, once it is complete
        self._reservoir: Reservoir[HeldBatch] | None = None
        # To find an epoch: when each held batch passed, and how soon some recurred.
        self._numbers: dict[float, int] = {}
        self._gaps = deque[int](maxlen=_GAPS)
        self._place: int | None = None  # in it, of the batch that is passing

    # What there is

    @property
    def is_empty(self) -> bool:
        return not (self._seen or self.is_complete)

    @property
    def is_shuffled(self) -> bool:
        return bool(self._loader.examples) and not self._loader.is_ordered

    def has_enough(self, examples: int) -> bool:
        """Whether so many have passed, or all that there are."""
        is_near = 0 < (self._loader.examples or 0) <= examples <= _MOST_FOR_PATIENCE
        return self.is_complete or self._total >= examples * (_PATIENCE if is_near else 1)

    @property
    def is_settling(self) -> bool:
        """Whether a far more even sample is soon to be had, as the data has yet to come round."""
        loader, length = self._loader, self._length
        if self._is_whole:
            return False
        steps = (length.steps or math.inf) - self._first_step
        taken = self._run.step - self._first_step
        epoch = (loader.batches or math.inf) / length.batches_in_step
        is_worth_it = loader.is_ordered or self.is_restarted or not self._has_too_much_data
        epochs = 1 if self.is_restarted else _EPOCHS_TO_WAIT
        if is_worth_it and loader.batches and epochs * epoch <= steps:
            return taken < epoch
        longest = min(_BATCHES_TO_WAIT / length.batches_in_step, _SHARE_TO_WAIT * steps)
        return not self.is_complete and taken < longest

    @property
    def has_all_data(self) -> bool:
        """Whether these are all the examples that training has."""
        if self._reservoir is not None:
            return False
        if self._whole_epoch:
            return sum(len(seen.fingerprints) for seen in self._whole_epoch) <= self.size
        fewest, most = self._rounds()
        has_come_round = fewest >= 2 and most - fewest <= 1
        is_proved = has_come_round and not self._loader.draws_with_replacement
        return (self._has_seen_all or is_proved) and len(self._counts) <= self.size

    @property
    def share(self) -> float:
        """Of the data, that which is held, or 0 if there may be no end to it.

        While only a few examples have passed, they count as all that there are.
        """
        if self._reservoir is not None:
            return 0.0
        if self._total <= FEW_EXAMPLES or len(self._counts) <= FEW_EXAMPLES:
            return 1.0
        if self.is_complete and self._whole_epoch:
            held = sum(len(seen.fingerprints) for seen in self._whole_epoch)
            return held / max(self._loader.examples or 0, len(self._counts), held)
        if self.is_complete:
            return float(self.has_all_data)
        is_first_epoch = self._loader.examples and self._total == len(self._counts)
        return min(self._total / (self._loader.examples or 1), 1) if is_first_epoch else 0.0

    def batches(self) -> list[HeldBatch]:
        """This rank's share."""
        if self._reservoir is not None:
            return list(self._reservoir.items)
        return self._without_repeats() if self._whole is None else self._whole

    def _without_repeats(self) -> list[HeldBatch]:
        """What has passed, but for later epochs."""
        is_once_each = self._has_seen_all and not self._whole_epoch
        room = min(self.size, self._loader.examples or 0) if is_once_each else self.size
        # Where no epochs are known, the examples coming round evenly shows where the first ended.
        fewest, most = self._rounds()
        end = self._last_new if is_once_each or most - fewest <= 1 else None
        batches, taken = [], set[Hashable]()
        for seen in self._whole_epoch or self._seen[:end]:
            rows = list(range(min(len(seen.fingerprints), room)))
            if is_once_each:
                firsts = {mark: row for row, mark in reversed([*enumerate(seen.fingerprints)])}
                rows = sorted(row for mark, row in firsts.items() if mark not in taken)[:room]
                taken.update(firsts)
            room -= len(rows)
            if rows and seen.rank == self._ranks.index:
                is_all = len(rows) == len(seen.fingerprints)
                batches.append(replace(self._kept[seen.place], rows=None if is_all else rows))
        return batches

    # Following the run

    def wants_next(self) -> bool:
        """Whether to ``add`` the batch that is passing. It has to be asked once for each."""
        self._passed += 1
        if self._reservoir is not None:
            self._place = self._reservoir.place_of_next()
            return self._place is not None
        is_watched = self.is_large and not self._is_exact
        return not self.is_complete or (is_watched and self._passed % _WATCH_EVERY == 0)

    def add(self, batch: Any, index: int, attributes: dict[Any, Any]) -> None:
        """Take a batch that a step is about to receive. This waits for no other rank."""
        own, rank, place = private_copy(batch), self._ranks.index, len(self._kept)
        if (size := batch_size(own)) == 0:
            return
        is_drawing = self._reservoir is not None
        skips_marks = self._has_too_much_data or (is_drawing and self._epoch_length)
        marks = None if skips_marks else fingerprints(own)
        if self._reservoir is not None:
            held = HeldBatch(own, BatchIndex(index), attributes, self._keys(marks, size))
            self._swap_in(self._reservoir, held)
            return
        if self.is_complete:
            if marks and 2 * sum(mark not in self._counts for mark in marks) > size:
                self._start_drawing(self.batches())
            return
        self._kept.append(HeldBatch(own, BatchIndex(index), attributes, self._keys(marks, size)))
        each_new = [(rank, place, row) for row in range(size)]
        self._unshared.append(_Seen(rank, place, marks or each_new, examples_that_fit(own)))

    def _swap_in(self, reservoir: Reservoir[HeldBatch], batch: HeldBatch) -> None:
        """Where no epochs are reported, batches that are held already show how long one is. A few
        have to agree, as equal batches may also come by chance."""
        place, number = self._place or 0, self._passed - 1
        if not reservoir.knows_epoch:
            self._numbers = self._numbers or {
                _mark(each): n for each, n in zip(reservoir.items, reservoir.numbers, strict=True)
            }
            if (earlier := self._numbers.get(_mark(batch))) is not None:
                self._gaps.append(number - earlier)
                if self._gaps.count(gap := number - earlier) == _GAPS and gap >= len(self._numbers):
                    reservoir.set_epoch(gap)
                    return
            self._numbers.pop(_mark(reservoir.items[place]), None)
            self._numbers[_mark(batch)] = number
        reservoir.put(place, batch)

    def end_epoch(self) -> None:
        """This waits for no other rank."""
        self._epoch_length = self._epoch_length or self._passed
        if self._reservoir is not None:
            self._reservoir.set_epoch(self._epoch_length)

    @property
    def should_start_again(self) -> bool:
        """Whether it has had the rest of an epoch that was resumed, and a whole one is to come."""
        batches, length = self._loader.batches or 0, self._length
        left = ((length.steps or math.inf) - self._run.step) * length.batches_in_step
        is_partial = self.is_restarted and self._passed == self._epoch_length < batches
        return is_partial and self._passed > 0 and left >= batches

    def _keys(self, marks: list[bytes] | None, size: int) -> torch.Tensor:
        """From the fingerprints, so that another run on the same data draws the same examples."""
        if marks is None:
            return torch.rand(size, generator=self._generator, dtype=torch.float64, device="cpu")
        keys, times = [], Counter[bytes]()
        for mark in marks:
            repeat = self._counts[mark] + times[mark]  # equal examples must not be drawn together
            keys.append(2 * mix(mark, repeat) if repeat else int.from_bytes(mark))
            times[mark] += 1
        return torch.tensor([key / 2**64 for key in keys], dtype=torch.float64, device="cpu")

    def share_progress(self, ends_epoch: bool) -> None:
        """Share the new fingerprints, and see if the sample is complete. All ranks call this."""
        new, self._unshared = self._unshared, []
        for of_one_rank in self._ranks.gather(new):
            for seen in of_one_rank:
                self._count(seen)
        if ends_epoch:
            self._look_for_whole_epoch()
        # In the middle of a later epoch, other padding may have made an old example look new.
        has_seen_all = self._has_seen_all and (ends_epoch or self._epoch_start == 0)
        is_whole = bool(self._whole_epoch) or has_seen_all or self._has_come_round()
        if not (is_whole or self.has_enough(self.size)):
            return
        self.is_complete, self.is_large = True, len(self._counts) > FEW_EXAMPLES
        self._is_whole = is_whole and len(self._counts) <= self.size
        if self._is_exact or self._is_whole:
            self._whole, self._kept = self._without_repeats(), []
        else:
            self._start_drawing(self._kept)

    def _start_drawing(self, batches: list[HeldBatch]) -> None:
        self._reservoir = Reservoir(list(batches), self._passed, mix(self._ranks.index))
        if length := self._epoch_length or self._is_whole * len(batches):
            self._reservoir.set_epoch(length)
        self._kept, self._seen, self._whole_epoch, self._whole = [], [], [], None
        self._counts, self._since_last_new = Counter(), Counter()

    # Has the data come round?

    def _count(self, seen: _Seen) -> None:
        if self.is_empty:
            self._check_batch_size(len(seen.fingerprints))
            self.size = self.size if self._is_exact else min(self.size, seen.room)
        before = len(self._counts)
        self._seen.append(seen)
        self._counts.update(seen.fingerprints)
        self._total += len(seen.fingerprints)
        if new := len(self._counts) - before:
            self._last_new, self._since_last_new = len(self._seen), Counter()
        else:
            self._since_last_new.update(seen.fingerprints)
        if 2 * new > len(seen.fingerprints):
            self._round = len(self._seen), self._total, len(self._counts)

    def _check_batch_size(self, rows: int) -> None:
        """The loader's count of examples is of no use if they are not the rows of a batch."""
        expected, examples = self._loader.batch_size, self._loader.examples
        if expected and examples and rows != expected and examples >= expected * self._ranks.size:
            self._loader = replace(self._loader, examples=None)

    def _look_for_whole_epoch(self) -> None:
        """An epoch is whole if it has the size of the data set, or all that earlier epochs had."""
        epoch, examples = self._seen[self._epoch_start :], self._loader.examples
        marks = [mark for seen in epoch for mark in seen.fingerprints]
        distinct = len(set(marks))
        is_repeat = self._epoch_start > 0 and distinct == len(self._counts)
        if len(marks) == examples or (is_repeat and not self._loader.draws_with_replacement):
            self._whole_epoch = epoch
        if examples and distinct >= examples and len(marks) > examples:
            # It has every example, and repeats some to even out the ranks.
            self._whole_epoch, self._seen, self._last_new = [], epoch, len(epoch)
        self._epoch_start = len(self._seen)

    def _has_come_round(self) -> bool:
        """Whether the fingerprints show that, where no epoch has."""
        batches, total, distinct = self._round
        is_large = distinct > FEW_EXAMPLES and not self._is_exact
        if is_large and self._total - total >= FEW_EXAMPLES and distinct >= _DISTINCT * total:
            self._whole_epoch = self._seen[:batches]
            return True
        if self._total < self._next_proof:
            return False
        self._next_proof += max(len(self._counts), FEW_EXAMPLES)  # a proof reads every count
        return self.has_all_data

    @property
    def _has_too_much_data(self) -> bool:
        """Whether the training set is known to be larger than the sample."""
        return (self._loader.examples or 0) > self.size

    @property
    def _has_seen_all(self) -> bool:
        return len(self._counts) >= (self._loader.examples or math.inf)

    def _rounds(self) -> tuple[float, float]:
        """How often the rarest and the commonest example have come round."""
        since = self._since_last_new
        ratios = [count / (count - since[mark]) for mark, count in self._counts.items()]
        return min(ratios, default=0), max(ratios, default=0)


def _mark(batch: HeldBatch) -> float:
    return batch.keys.sum().item()
