"""The data that a user gives a monitor, in place of a sample."""

from collections import deque
from collections.abc import Callable, Iterable, Iterator
from dataclasses import replace
from typing import Any

import torch

from ..objective import as_batches, batch_size, is_one_share, known_length
from ..support.randomness import borrowed_global_state, rewound_generators
from .rows import kept
from .sample import Portion

# A stream of unknown length that has gone on for this many examples is taken to be endless.
_LONGEST_STREAM = 10_000

Transfer = Callable[[Any, int], Portion]


def checked_data(data: Any, examples: int | None) -> Any:
    """Raises for what cannot be measured. An iterator is read here, as it can be only once."""
    if isinstance(data, Iterator) and examples is not None:
        with borrowed_global_state(torch.device("cpu")):
            data = deque(Given(data, examples, examples).batches)  # a list could be one batch
    if data is not None:
        as_batches(data, has_criterion=False, is_share=is_one_share(data))
    return data


class Given:
    """The first ``examples`` of the data, or else all of it: in memory if that is no more than
    ``usual`` examples, and as a stream otherwise. Of an endless stream, ``usual`` are taken."""

    def __init__(self, batches: Iterable[Any], examples: int | None, usual: int) -> None:
        self.batches: list[Any] = []
        self.stream: Iterable[Any] | None = None
        self.is_whole, self._room = True, examples or usual
        seen, length, is_sized = 0, 0, known_length(batches) is not None
        with rewound_generators(batches):
            for batch in batches:
                if seen < self._room:
                    self.batches.append(kept(batch))
                elif examples or seen > _LONGEST_STREAM:
                    self.is_whole = False
                    break
                elif is_sized:
                    length = known_length(batches) or 0
                    break
                seen, length = seen + batch_size(batch), length + 1
        self.length = length
        if self.is_whole and length > len(self.batches):
            self.stream = batches
        self._is_cut = bool(examples) or not self.is_whole

    def portions(self, transfer: Transfer) -> list[Portion]:
        """The batches that are held, as a step would receive them."""
        portions, room = [], self._room
        for index, batch in enumerate(self.batches):
            size = batch_size((portion := transfer(batch, index)).batch)
            is_cut = self._is_cut and 0 < room < size
            portions.append(replace(portion, rows=list(range(room))) if is_cut else portion)
            room -= size
        return portions


class Streamed:
    """All of a large data set, one batch at a time."""

    def __init__(self, batches: Iterable[Any], transfer: Transfer) -> None:
        self._batches, self._transfer = batches, transfer

    def __iter__(self) -> Iterator[Any]:
        return (self._transfer(batch, index).item for index, batch in enumerate(self._batches))
