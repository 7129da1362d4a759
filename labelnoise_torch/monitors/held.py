"""Batches that the monitors hold: private copies, the fingerprints of their examples, and an even
sample of however many pass, in bounded memory."""

import copy
import hashlib
import random
from collections.abc import Mapping
from dataclasses import dataclass, is_dataclass
from typing import Any, Generic, TypeVar

import numpy as np
import torch
from torch import Tensor

from ..objective import BatchIndex, batch_size
from ..support.failures import users_code
from ..support.nested import kind_of, leaves, mapped, tensors_in

T = TypeVar("T")

# A data set of up to so many examples is waited for, and measured whole where that is cheap.
FEW_EXAMPLES = 512
# The most that are held. Their choice leaves an error of 1% to 4% on a fitted MLP.
MOST_EXAMPLES = 16_384
_MOST_BYTES = 2**27


@dataclass(frozen=True)
class HeldBatch:
    """A batch as the step receives it."""

    batch: Any
    index: BatchIndex
    attributes: dict[Any, Any]  # that hooks have set for this batch: see ``BatchAttributes``
    keys: Tensor  # a random number for each row. A fixed sample takes the rows with the lowest
    rows: list[int] | None = None  # those that count, unless all do

    @property
    def item(self) -> tuple[Any, BatchIndex, dict[Any, Any]]:
        """What the objective has for a batch."""
        return self.batch, self.index, self.attributes

    @property
    def counted_rows(self) -> list[int]:
        return self.rows or list(range(len(self.keys)))


def examples_that_fit(batch: Any) -> int:
    """How many examples like these may be held."""
    size = sum(each.numel() * each.element_size() for each in tensors_in(batch))
    return max(_MOST_BYTES * batch_size(batch) // max(size, 1), FEW_EXAMPLES)


class Reservoir(Generic[T]):
    """``items`` stays an even sample of all that pass (Vitter's algorithm R). They were the first.

    Part of a later epoch would then count twice, which matters if the data is sorted. So once the
    length of an epoch is known, each item keeps its position in it, and is an even draw from the
    epochs so far.
    """

    def __init__(self, items: list[T], passed: int, seed: int) -> None:
        self.items, self.numbers = items, list(range(len(items)))  # in the order of passing
        self._passed, self._random = passed, random.Random(seed)
        self._epoch: int | None = None
        self._places: dict[int, int] = {}  # by position in the epoch

    @property
    def knows_epoch(self) -> bool:
        return self._epoch is not None

    def set_epoch(self, length: int) -> None:
        if not self.knows_epoch:
            self._epoch = length
            self._places = {number % length: place for place, number in enumerate(self.numbers)}

    def place_of_next(self) -> int | None:
        """The item that the next one replaces, if any. It has to be asked once for each."""
        number, self._passed = self._passed, self._passed + 1
        if self._epoch is None:
            place = self._random.randrange(self._passed)
            return place if place < len(self.items) else None
        epochs, position = divmod(number, self._epoch)
        held = self._places.get(position)
        return None if held is None or self._random.randrange(epochs + 1) else held

    def put(self, place: int, item: T) -> None:
        """The one that has just passed."""
        self.items[place], self.numbers[place] = item, self._passed - 1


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


def fingerprints(batch: Any) -> list[bytes] | None:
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
