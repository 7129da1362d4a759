"""Record the elementary operations of a function once, and run them again on other input.

On a small model, nearly all the time of a derivative goes on Python and on autograd's records. A
replay has neither. Like a CUDA graph, it writes every result to where it was in the recording.
"""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from .internals import OperationWatcher, written_by


class OtherPathError(Exception):
    """At this input the function would have run other operations."""


@dataclass(frozen=True)
class _Step:
    operation: Any
    args: tuple
    kwargs: dict
    result: Any
    reads: set[int]
    writes: set[int]  # empty for one that hands a number to Python
    is_in_place: bool

    def run(self) -> None:
        found = self.operation(*self.args, **self.kwargs)
        if not self.writes:
            if found != self.result:
                raise OtherPathError
        elif not self.is_in_place:
            is_one = isinstance(found, Tensor)
            pairs = [(self.result, found)] if is_one else zip(self.result, found, strict=True)
            for place, value in pairs:
                if place is not None:
                    if place.shape != value.shape:
                        raise OtherPathError
                    place.copy_(value)


def _detached(value: Any) -> Any:
    if isinstance(value, list | tuple):
        return [_detached(each) for each in value]
    return value.detach() if isinstance(value, Tensor) else value


def _storages(values: Any) -> Iterator[int]:
    if isinstance(values, Tensor):
        yield values.untyped_storage().data_ptr()
    elif isinstance(values, list | tuple):
        for value in values:
            yield from _storages(value)


class Tape:
    """``function``, as it ran on ``x``.

    Numbers that leave torch through ``tolist`` or ``numpy`` are replayed as constants, so compare a
    replay with the function before relying on it.
    """

    def __init__(self, function: Callable[[Tensor], Sequence[Tensor]], x: Tensor) -> None:
        self._input, self._steps = x.clone(), list[_Step]()
        with OperationWatcher(self._record):
            self._outputs = [each.detach() for each in function(self._input)]
        self._steps = self._needed(self._varying(self._steps))

    def _record(self, operation: Any, args: tuple, kwargs: dict, result: Any) -> None:
        if operation.is_view or torch.Tag.inplace_view in operation.tags:
            return
        reads, made = set(_storages([args, *kwargs.values()])), set(_storages(result))
        changed = set(_storages(written_by(operation, args, kwargs)))
        if made and made <= reads and not changed:  # a view in all but name
            return
        options = {name: _detached(value) for name, value in kwargs.items()}
        is_in_place = bool(changed) and made <= changed
        recorded = tuple(_detached(args)), options, _detached(result)
        self._steps.append(_Step(operation, *recorded, reads, made | changed, is_in_place))

    def _varying(self, steps: list[_Step]) -> list[_Step]:
        """What is changed in place has to be made anew too."""
        varying, kept = set(_storages(self._input)), []
        varying.update(*(step.writes & step.reads for step in steps))
        for step in steps:
            if not varying.isdisjoint(step.reads | step.writes):
                varying |= step.writes
                kept.append(step)
        return kept

    def _needed(self, steps: list[_Step]) -> list[_Step]:
        needed, kept = set(_storages(self._outputs)), []
        for step in reversed(steps):
            if not step.writes or not needed.isdisjoint(step.writes):
                needed |= step.reads
                kept.append(step)
        return kept[::-1]

    @torch.no_grad()
    def __call__(self, x: Tensor) -> list[Tensor]:
        self._input.copy_(x)
        for step in self._steps:
            step.run()
        return [each.clone() for each in self._outputs]
