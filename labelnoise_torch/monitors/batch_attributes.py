"""Find the attributes that a hook sets for each batch, such as mixup's weight.

Such a value belongs to its batch, and has to be replayed with it. A schedule is set in the same
way, but belongs to the step that is measured. The run shows which is which: a batch's own number
keeps going up and down, or comes back with its batch in the next epoch. A schedule does neither.
What was set before a batch was fetched cannot belong to it.
"""

from collections.abc import Sequence
from dataclasses import dataclass, field
from numbers import Number
from typing import Any

import numpy as np
import torch
from torch import Tensor

from .held import private_copy

Place = tuple[int, str]  # the number of a dictionary that the model reaches, and a key in it

# Points wait for so many batches. A random number then passes for a schedule once in 10⁸ runs.
_BATCHES_TO_DECIDE = 16
# After so many, nothing more is read: reading a number may wait for the device.
_BATCHES_WATCHED = 1000
# A random number turns round at two of three moves, and a cyclic schedule at far fewer than this.
_TURNS_PER_MOVE = 1 / 6


class BatchAttributes:
    """Watches ``dicts``: the ``__dict__`` of each module, and the dictionaries that those reach."""

    def __init__(self, dicts: Sequence[dict], is_watched: bool) -> None:
        self._dicts, self._is_watched = dicts, is_watched
        self._between_batches = self.copies() if is_watched else []
        self._histories: dict[Place, _History] = {}  # of the candidates
        self._batches = 0

    def between_batches(self) -> None:
        """Before any hook has seen the next batch."""
        if self._is_watched and self._batches < _BATCHES_TO_DECIDE:
            self._between_batches = self.copies()

    def before_batch(self, index: int) -> None:
        """After all hooks have seen this batch, and before the step does."""
        self._batches += 1
        if self._is_watched and self._batches <= _BATCHES_TO_DECIDE:
            for place in self.assigned_since(self._between_batches):
                self._histories.setdefault(place, _History())
        if self._batches <= _BATCHES_WATCHED:
            for place, value in self._values().items():
                self._histories[place].add(value, index)

    @property
    def is_undecided(self) -> bool:
        """Whether a candidate may yet prove to belong to its batch."""
        return self._batches < _BATCHES_TO_DECIDE and len(self.places()) < len(self._histories)

    def places(self) -> set[Place]:
        """The attributes that belong to their batch, as far as the run has shown."""
        return {place for place, history in self._histories.items() if history.belongs_to_batch}

    def candidates(self) -> dict[Place, Any]:
        """Copies of the present values, of which ``places`` later tells those that count."""
        return private_copy(self._values())

    def assign(self, values: dict[Place, Any]) -> None:
        for (number, name), value in values.items():
            self._dicts[number][name] = value

    def copies(self) -> list[dict[str, Any]]:
        """The attributes as they are now, for ``assigned_since``."""
        return [dict(each) for each in self._dicts]

    def assigned_since(self, before: list[dict[str, Any]]) -> dict[Place, Any]:
        """The attributes that have got new numbers, tensors or arrays without a graph."""
        assigned = {}
        for number, (now, old) in enumerate(zip(self._dicts, before, strict=True)):
            for name, value in now.items():
                is_new = value is not old.get(name) and name != "training"
                if is_new and all(map(_is_data, _parts(value))):
                    assigned[number, name] = value
        return assigned

    def _values(self) -> dict[Place, Any]:
        places = ((number, name) for number, name in self._histories if name in self._dicts[number])
        return {(number, name): self._dicts[number][name] for number, name in places}


@dataclass
class _History:
    """How the values of one attribute have moved from batch to batch."""

    last: Tensor | None = None
    direction: Tensor | int = 0  # of each entry's last move
    values: int = 0
    moves: int = 0
    turns: int = 0
    by_index: dict[int, Tensor] = field(default_factory=dict)  # at the start of the first epoch
    returns: int = 0  # how often the same batch has had the same value, less the times it has not
    is_irregular: bool = False  # its values are no numbers, or shrink, as no schedule's do

    def add(self, value: Any, index: int) -> None:
        if self.is_irregular:
            return
        now = _as_vector(value)
        if now is None:
            self.is_irregular = True
            return
        if self.last is not None and len(now) != len(self.last):
            self.is_irregular = len(now) < len(self.last)  # a log of earlier steps only grows
            self.last, self.direction, self.by_index = now, 0, {}
            return
        if self.last is not None and (move := (now - self.last).sign()).any():
            self.moves += 1
            if (move * self.direction < 0).any():
                self.turns += 1
            self.direction = torch.where(move != 0, move, self.direction)
            if index in self.by_index:
                self.returns += 1 if now.equal(self.by_index[index]) else -1
        if len(self.by_index) < _BATCHES_TO_DECIDE:
            self.by_index.setdefault(index, now)
        self.last = now
        self.values += 1

    @property
    def belongs_to_batch(self) -> bool:
        keeps_turning = self.turns >= max(2, _TURNS_PER_MOVE * self.moves)
        # In a run too short to show turns, many numbers that change with each batch are labels.
        are_many = self.last is not None and len(self.last) > 1
        are_labels = are_many and self.moves in (1, 2) and self.moves == self.values - 1
        return self.is_irregular or keeps_turning or self.returns > 0 or are_labels


def _parts(value: Any) -> list[Any]:
    """A dictionary, such as ``{"kind": "mixup", "weight": 0.3}``, counts by its numbers."""
    if type(value) is dict:
        return [each for each in value.values() if not isinstance(each, str | None)]
    return [value]


def _is_data(value: Any) -> bool:
    is_data = isinstance(value, Tensor | np.ndarray | Number | list | tuple)
    return is_data and not getattr(value, "requires_grad", False)


def _as_vector(value: Any) -> Tensor | None:
    try:
        parts = [torch.as_tensor(each, device="cpu") for each in _parts(value) or [0]]
        return torch.cat([each.double().flatten() for each in parts])
    except (TypeError, ValueError, RuntimeError):
        return None
