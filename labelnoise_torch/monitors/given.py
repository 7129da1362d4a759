"""The ``data=`` that a user passes in place of the batches of training."""

import random
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from dataclasses import replace
from itertools import chain, islice
from typing import Any

import torch

from ..objective import as_batches, batch_size, is_one_share, known_length, some_batches
from ..support.randomness import borrowed_global_state, rewound_generators
from .held import HeldBatch, Reservoir, examples_that_fit, private_copy

# A stream of unknown length that has gone on for this many examples is taken to be endless.
_LONGEST_STREAM = 10_000

# From a batch as a loader yields it, and its index, to the batch as the step receives it.
Transfer = Callable[[Any, int], HeldBatch]


class GivenData:
    """The first ``examples`` of the data, or else an even sample of up to ``size``.

    Attributes:
        held: Copies of the batches, by their index.
        length: The batches of the data, as far as it was read.
        has_all_data: False if it was cut short: at ``examples``, or as it seemed endless.
    """

    def __init__(self, batches: Iterable[Any], examples: int | None, size: int) -> None:
        self.held: list[tuple[int, Any]] = []
        self.length, self.has_all_data = 0, True
        self._source, self._examples = batches, examples
        with rewound_generators(batches):
            if examples:
                self._read_first(examples)
            else:
                self._read_evenly(size)

    def _read_first(self, examples: int) -> None:
        for index, batch in enumerate(self._source):
            if examples <= 0:
                break
            self.held.append((index, private_copy(batch)))
            examples -= batch_size(batch)
        else:
            self.length, self.has_all_data = len(self.held), examples >= 0
            return
        self.length, self.has_all_data = len(self.held), False

    def _read_evenly(self, size: int) -> None:
        source, known = iter(self._source), known_length(self._source)
        first = list(islice(source, 1))
        if not first:
            return
        room = -(-min(size, examples_that_fit(first[0])) // max(batch_size(first[0]), 1))
        if known is not None and known > room:
            chosen = sorted(random.Random(0).sample(range(known), room))
            if (some := some_batches(self._source, chosen)) is not None:
                self.held, self.length = [*zip(chosen, map(private_copy, some), strict=True)], known
                return
        reservoir, seen = Reservoir(self.held, room, seed=0), 0
        for index, batch in enumerate(chain(first, source)):
            if known is None and seen > _LONGEST_STREAM:
                self.has_all_data = False
                break
            if index < room:
                self.held.append((index, private_copy(batch)))
            elif (place := reservoir.place_of_next()) is not None:
                self.held[place] = index, private_copy(batch)
            self.length, seen = index + 1, seen + batch_size(batch)

    @property
    def share(self) -> float:
        """Of the data, that which is held. It is 0 where the rest is unknown."""
        return self.has_all_data * len(self.held) / max(self.length, 1)

    def batches(self, transfer: Transfer) -> list[HeldBatch]:
        """Those that are held."""
        batches = [transfer(batch, index) for index, batch in self.held]
        surplus = sum(len(batch.keys) for batch in batches) - (self._examples or 0)
        if self._examples and batches and 0 < surplus < len(batches[-1].keys):
            batches[-1] = replace(batches[-1], rows=batches[-1].counted_rows[:-surplus])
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
            # A list could be taken for one batch.
            data = deque(batch for _, batch in GivenData(data, examples, examples).held)
    if data is not None:
        as_batches(data, has_criterion=False, is_share=is_one_share(data))
    return data
