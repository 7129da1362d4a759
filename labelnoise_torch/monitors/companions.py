"""Attributes that a hook sets for each batch, such as mixup's weight.

They belong to that batch, and are kept with it. A schedule is set in the same way, and belongs to
the present. The run shows which is which: a batch's own number keeps going up and down, or comes
back with its batch in the next epoch. A schedule does neither. Nor can what was set before a batch
was fetched belong to it.
"""

from collections.abc import Sequence
from dataclasses import dataclass, field
from numbers import Number
from typing import Any

import numpy as np
import torch
from torch import Tensor

from .rows import kept

Place = tuple[int, str]  # the number of a dictionary that the model reaches, and a key in it
# Points wait for so many batches. A random number then passes for a schedule once in 10⁸ runs.
_BATCHES_TO_DECIDE = 16
# After so many, nothing more is read: reading a number may wait for the device.
_BATCHES_WATCHED = 1000
# A random number turns round at two of three moves, and a cyclic schedule at far fewer than this.
_TURNING = 1 / 6


def attributes_of(dicts: Sequence[dict]) -> list[dict[str, Any]]:
    return [dict(each) for each in dicts]


def rebound(dicts: Sequence[dict], before: list[dict[str, Any]]) -> dict[Place, Any]:
    """The plain values among these attributes that are not those of ``before``."""
    return {
        (place, name): value
        for place, (now, old) in enumerate(zip(dicts, before, strict=True))
        for name, value in now.items()
        if value is not old.get(name) and name != "training"
        if all(map(_is_plain, _parts(value)))
    }


def _parts(value: Any) -> list[Any]:
    if type(value) is dict:
        return [each for each in value.values() if not isinstance(each, str | None)]
    return [value]


def _is_plain(value: Any) -> bool:
    is_data = isinstance(value, Tensor | np.ndarray | Number | list | tuple)
    return is_data and not getattr(value, "requires_grad", False)


@dataclass
class _Course:
    """The values that one attribute has taken."""

    last: Tensor | None = None
    direction: Tensor | int = 0
    seen: int = 0
    moves: int = 0
    turns: int = 0
    by_index: dict[int, Tensor] = field(default_factory=dict)  # at the start of the first epoch
    returns: int = 0  # how often the same batch has had the same value, less the times it has not
    is_irregular: bool = False  # it is no numbers of one shape

    def add(self, value: Any, index: int) -> None:
        try:
            parts = (torch.as_tensor(each, device="cpu") for each in _parts(value) or [0])
            now = torch.cat([each.double().flatten() for each in parts])
        except (TypeError, ValueError, RuntimeError):
            now = None
        if now is None or (self.last is not None and now.shape != self.last.shape):
            # A history only grows.
            self.is_irregular = now is None or self.last is None or now.numel() < self.last.numel()
            self.last, self.direction, self.by_index = now, 0, {}
            return
        if self.last is not None and (move := (now - self.last).sign()).any():
            self.moves += 1
            self.turns += bool((move * self.direction < 0).any())
            self.direction = torch.where(move != 0, move, self.direction)
            if index in self.by_index:
                self.returns += 1 if now.equal(self.by_index[index]) else -1
        if len(self.by_index) < _BATCHES_TO_DECIDE:
            self.by_index.setdefault(index, now)
        self.last, self.seen = now, self.seen + 1

    @property
    def belongs_to_batch(self) -> bool:
        keeps_turning = self.turns >= max(2, _TURNING * self.moves)
        # In a run too short to show turns, many numbers that change with each batch are labels.
        are_many = self.last is not None and self.last.numel() > 1
        are_labels = are_many and 0 < self.moves == self.seen - 1 < 3
        return self.is_irregular or keeps_turning or self.returns > 0 or are_labels


class Companions:
    def __init__(self, dicts: Sequence[dict]) -> None:
        self._dicts, self._after_step = dicts, attributes_of(dicts)
        self._courses: dict[Place, _Course] = {}
        self._batches = 0

    def before_batch(self, index: int) -> None:
        self._batches += 1
        if self._batches <= _BATCHES_TO_DECIDE:
            for place in rebound(self._dicts, self._after_step):
                self._courses.setdefault(place, _Course())
        for place, value in self._values().items() if self._batches <= _BATCHES_WATCHED else ():
            if not self._courses[place].is_irregular:
                self._courses[place].add(value, index)

    def between_batches(self) -> None:
        if self._batches < _BATCHES_TO_DECIDE:
            self._after_step = attributes_of(self._dicts)

    def _values(self) -> dict[Place, Any]:
        owners = ((place, self._dicts[place[0]]) for place in self._courses)
        return {place: own[place[1]] for place, own in owners if place[1] in own}

    def present(self) -> dict[Place, Any]:
        """The candidates, of which ``names`` later tells those that count."""
        return kept(self._values())

    @property
    def is_undecided(self) -> bool:
        is_open = any(not course.belongs_to_batch for course in self._courses.values())
        return is_open and self._batches < _BATCHES_TO_DECIDE

    def names(self) -> set[Place]:
        return {place for place, course in self._courses.items() if course.belongs_to_batch}
