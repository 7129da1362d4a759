"""Which examples the monitors measure on. They are fixed, so that the points of a curve compare.

- ``TrainingSample`` copies real batches as they pass, and never reads the user's loader. It tells
  examples by their fingerprints, so that a small training set is held exactly once.
- ``GivenData`` reads the ``data=`` that a user passes in its place.

Both give a list of ``SampleBatch``.
"""

import copy
import hashlib
import math
from collections import Counter, deque
from collections.abc import Callable, Hashable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, is_dataclass, replace
from typing import Any

import numpy as np
import torch
from torch import Tensor

from ..objective import BatchIndex, as_batches, batch_size, is_one_share, known_length
from ..support.failures import users_code
from ..support.nested import kind_of, leaves, mapped, tensors_in
from ..support.randomness import borrowed_global_state, rewound_generators
from .run import Run

# A training set that fits in the sample is waited for until this many times the sample has passed.
_PATIENCE = 3
# Spreading the sample over an epoch holds the first points back, too long in a shorter run.
_EPOCHS_TO_SPREAD = 2
# A stream of unknown length that has gone on for this many examples is taken to be endless.
_LONGEST_STREAM = 10_000


@dataclass(frozen=True)
class SampleBatch:
    """A batch as the step receives it."""

    batch: Any
    index: BatchIndex
    attributes: dict[Any, Any]  # that hooks have set for this batch: see ``BatchAttributes``
    rows: list[int] | None = None  # those that belong to the sample, unless all do

    @property
    def item(self) -> tuple[Any, BatchIndex, dict[Any, Any]]:
        """What the objective has for a batch."""
        return self.batch, self.index, self.attributes


@dataclass(frozen=True)
class _Seen:
    """What all ranks know of a batch that one of them has kept."""

    rank: int
    place: int  # among the batches of that rank
    fingerprints: Sequence[Hashable]
    has_sorted_labels: bool


class TrainingSample:
    """Fills until it has ``size`` examples, over all ranks, or all that there are.

    Every rank learns the fingerprints of all, so they come to the same decisions. From a loader
    that does not shuffle, the batches are spread evenly over the first epoch: if the run is long
    enough to wait for that, or if the data proves to be sorted.
    """

    def __init__(self, size: int, run: Run) -> None:
        self.size, self.is_complete = size, False
        self._ranks, self._loader, length = run.ranks, run.loader_info(), run.length()
        epochs = (length.steps or 0) * length.batches_in_step / (self._loader.batches or math.inf)
        self._is_long_run, self._is_sorted = epochs >= _EPOCHS_TO_SPREAD, True
        self._kept: list[SampleBatch] = []  # on this rank
        self._kept_examples = self._passed_batches = 0
        self._unshared: list[_Seen] = []
        self._seen: list[_Seen] = []  # on all ranks, in order
        self._counts: Counter[Hashable] = Counter()  # how often each fingerprint was seen
        # The length of ``_seen`` when an example was last new, and the counts at that time.
        self._last_new, self._counts_at_last_new = 0, self._counts.copy()
        self._epoch_start = 0  # in ``_seen``
        self._whole_epoch: list[_Seen] = []  # one that has proved to hold all the data

    @property
    def is_empty(self) -> bool:
        return not self._seen

    @property
    def is_spread(self) -> bool:
        """Whether it takes batches from all over the first epoch, and not only the first ones."""
        is_worth_waiting = self._is_long_run or self._is_sorted
        return self._loader.is_ordered and self._has_too_much_data and is_worth_waiting

    @property
    def has_all_data(self) -> bool:
        """Whether these are all the examples that training has."""
        if self._whole_epoch:
            return sum(len(seen.fingerprints) for seen in self._whole_epoch) <= self.size
        fewest, most = self._rounds()
        has_come_round = fewest >= 2 and most - fewest <= 1
        is_proved = has_come_round and not self._loader.draws_with_replacement
        return (self._has_seen_all or is_proved) and len(self._counts) <= self.size

    def wants_next(self) -> bool:
        """Whether to keep the batch that is passing. It has to be asked once for each."""
        self._passed_batches += 1
        filled = self._kept_examples * self._ranks.size / self.size
        is_ahead = filled * (self._loader.batches or 0) >= self._passed_batches
        return not (is_ahead and self.is_spread and self._epoch_start == 0)

    def add(self, batch: Any, index: int, attributes: dict[Any, Any]) -> None:
        """Keep a batch that a step is about to receive. This waits for no other rank."""
        own, rank, place = private_copy(batch), self._ranks.index, len(self._kept)
        size = batch_size(own)
        if size == 0:
            return
        marks: Sequence[Hashable] | None = None if self._has_too_much_data else _fingerprints(own)
        marks = marks or [(rank, place, row) for row in range(size)]  # each counts as new
        self._kept.append(SampleBatch(own, BatchIndex(index), attributes))
        self._unshared.append(_Seen(rank, place, marks, _has_sorted_labels(own)))
        self._kept_examples += size

    def after_step(self, ends_epoch: bool) -> None:
        """Share the new fingerprints, and see if the sample is complete. All ranks call this."""
        new, self._unshared = self._unshared, []
        for of_one_rank in self._ranks.gather(new):
            for seen in of_one_rank:
                self._count(seen)
        if ends_epoch:
            self._end_epoch()
        # In the middle of a later epoch, other padding may have made an old example look new.
        has_seen_all = self._has_seen_all and (ends_epoch or self._epoch_start == 0)
        self.is_complete = bool(self._whole_epoch) or has_seen_all or self._is_full

    def shrink(self, size: int) -> None:
        self.size = min(self.size, size)
        self.is_complete |= self._is_full

    def batches(self) -> list[SampleBatch]:
        """This rank's share of what has passed, without the repeats of later epochs."""
        is_once_each = self._has_seen_all and not self._whole_epoch
        room = min(self.size, self._loader.examples or 0) if is_once_each else self.size
        # Where no epochs are known, the examples coming round evenly shows where the first ended.
        fewest, most = self._rounds()
        end = self._last_new if is_once_each or most - fewest <= 1 else None
        batches, taken = [], set[Hashable]()
        for seen in self._whole_epoch or self._seen[:end]:
            rows: list[int] = []
            for row, mark in enumerate(seen.fingerprints):
                if len(rows) < room and not (is_once_each and mark in taken):
                    rows.append(row)
                    taken.add(mark)
            room -= len(rows)
            if rows and seen.rank == self._ranks.index:
                is_all = len(rows) == len(seen.fingerprints)
                batches.append(replace(self._kept[seen.place], rows=None if is_all else rows))
        return batches

    def _count(self, seen: _Seen) -> None:
        if self.is_empty:
            self._check_batch_size(len(seen.fingerprints))
        self._is_sorted &= seen.has_sorted_labels
        distinct = len(self._counts)
        self._seen.append(seen)
        self._counts.update(seen.fingerprints)
        if len(self._counts) > distinct:
            self._last_new, self._counts_at_last_new = len(self._seen), self._counts.copy()

    def _check_batch_size(self, rows: int) -> None:
        """The loader's count of examples is of no use if they are not the rows of a batch."""
        expected, examples = self._loader.batch_size, self._loader.examples
        if expected and examples and rows != expected and examples >= expected * self._ranks.size:
            self._loader = replace(self._loader, examples=None)

    def _end_epoch(self) -> None:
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

    @property
    def _has_too_much_data(self) -> bool:
        """Whether the training set is known to be larger than the sample."""
        return (self._loader.examples or 0) > self.size

    @property
    def _is_full(self) -> bool:
        """Whether enough examples have passed, repeats included."""
        could_hold_all = self._loader.examples and not self._has_too_much_data
        return self._counts.total() >= self.size * (_PATIENCE if could_hold_all else 1)

    @property
    def _has_seen_all(self) -> bool:
        return len(self._counts) >= (self._loader.examples or math.inf)

    def _rounds(self) -> tuple[float, float]:
        """How often the rarest and the commonest example have come round."""
        ratios = [self._counts[mark] / count for mark, count in self._counts_at_last_new.items()]
        return min(ratios, default=0), max(ratios, default=0)


# From a batch as a loader yields it, and its index, to the batch as the step receives it.
Transfer = Callable[[Any, int], SampleBatch]


class GivenData:
    """The first ``examples`` of the data, or else all of it: in memory if that is no more than
    ``usual`` examples, and streamed otherwise. Of an endless stream, ``usual`` are taken."""

    def __init__(self, batches: Iterable[Any], examples: int | None, usual: int) -> None:
        self.held: list[Any] = []
        self.has_all_data, self._room = True, examples or usual
        self.length = seen = 0  # in batches, and in examples
        known = known_length(batches)
        with rewound_generators(batches):
            for batch in batches:
                if seen < self._room:
                    self.held.append(private_copy(batch))
                elif examples or seen > _LONGEST_STREAM:
                    self.has_all_data = False
                    break
                elif known is not None:
                    self.length = known
                    break
                seen += batch_size(batch)
                self.length += 1
        self._source, self._is_cut = batches, bool(examples) or not self.has_all_data

    def batches(self, transfer: Transfer) -> list[SampleBatch]:
        """Those that are held."""
        batches, room = [], self._room
        for index, held in enumerate(self.held):
            batch = transfer(held, index)
            size = batch_size(batch.batch)
            if self._is_cut and 0 < room < size:
                batch = replace(batch, rows=list(range(room)))
            batches.append(batch)
            room -= size
        return batches

    def stream(self, transfer: Transfer) -> Iterable[Any] | None:
        """The items of all batches, read anew at each pass, if there are more than are held."""
        is_streamed = self.has_all_data and self.length > len(self.held)
        return _Stream(self._source, transfer) if is_streamed else None


class _Stream:
    def __init__(self, batches: Iterable[Any], transfer: Transfer) -> None:
        self._batches, self._transfer = batches, transfer

    def __iter__(self) -> Iterator[Any]:
        return (self._transfer(batch, index).item for index, batch in enumerate(self._batches))


def checked_data(data: Any, examples: int | None) -> Any:
    """Raises for what cannot be measured. An iterator is read here, as it can be only once."""
    if isinstance(data, Iterator) and examples is not None:
        with borrowed_global_state(torch.device("cpu")):
            data = deque(GivenData(data, examples, examples).held)  # a list could be one batch
    if data is not None:
        as_batches(data, has_criterion=False, is_share=is_one_share(data))
    return data


def private_copy(batch: Any) -> Any:
    """A copy that nothing in the run can change, with its tensors off the accelerator."""

    def own(tensor: Tensor) -> Tensor:
        is_input = tensor.is_leaf and tensor.requires_grad
        return tensor.detach().to("cpu", copy=True).requires_grad_(is_input)

    return with_own_objects(mapped(batch, Tensor, own))


def with_own_objects(batch: Any) -> Any:
    """The batch with copies of its arrays and custom objects, which a step may change."""
    with users_code:
        return mapped(batch, _CUSTOM_OBJECT, copy.deepcopy)


def _is_custom_object(value: Any) -> bool:
    is_walked = isinstance(value, Tensor | Mapping | list | tuple) or is_dataclass(value)
    return not is_walked and (hasattr(value, "__dict__") or isinstance(value, np.ndarray))


def _is_column(value: Any) -> bool:
    """Whether this is a list of strings or numbers, which may hold one for each example."""
    return isinstance(value, list | tuple) and all(isinstance(v, str | int | float) for v in value)


_CUSTOM_OBJECT, _COLUMN = kind_of(_is_custom_object), kind_of(_is_column)


def _has_sorted_labels(batch: Any) -> bool:
    """Whether the batch has one whole number for each example, and these only rise or only fall."""
    size = batch_size(batch)
    for tensor in tensors_in(batch):
        if tensor.shape == (size,) and not tensor.is_floating_point():
            labels = tensor.long()
            is_sorted = (labels.diff() >= 0).all() or (labels.diff() <= 0).all()
            # Indices or lengths in order say nothing of the examples. Classes repeat.
            if is_sorted and len(labels.unique()) < size:
                return True
    return False


def _fingerprints(batch: Any) -> list[bytes] | None:
    """A hash of each example, or ``None`` if a part of the batch cannot be read."""
    digests = [hashlib.blake2b(digest_size=8) for _ in range(batch_size(batch))]
    try:
        for part in leaves(batch, (Tensor, _COLUMN)):
            for digest, row in zip(digests, _bytes_by_row(part, len(digests)), strict=True):
                digest.update(row)
    except (TypeError, RuntimeError):  # as from a sparse tensor
        return None
    return [digest.digest() for digest in digests]


def _bytes_by_row(part: Any, rows: int) -> Any:
    """A part without one row for each example counts for all of them."""
    if isinstance(part, Tensor):
        flat = part.detach().reshape(-1).contiguous().view(torch.uint8).numpy()
        return flat.reshape(rows, -1) if part.shape[:1] == (rows,) and len(flat) else [flat] * rows
    if isinstance(part, list | tuple) and len(part) == rows:
        return [repr(item).encode() for item in part]
    if isinstance(part, list | tuple | str | int | float | None):
        return [repr(part).encode()] * rows
    raise TypeError(type(part).__name__)
