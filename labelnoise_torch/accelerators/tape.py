"""Record the elementary operations of a function once, and run them again on other input.

On a small model, nearly all the time of a derivative goes on Python and on autograd's records. A
replay has neither. Like a CUDA graph, it writes every result to where it was in the recording.
"""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch import Tensor

from ..support.internals import OperationWatcher, written_by
from ..support.validation import is_validating


class OtherPathError(Exception):
    """At this input the function would have run other operations."""


@dataclass(frozen=True)
class _Step:
    compute: partial[Any]
    result: Any
    reads: set[int]
    writes: set[int]  # empty for one that hands a number to Python
    is_in_place: bool

    def _writing_directly(self) -> Callable[[], Any] | None:
        """torch's function of the same name with ``out=``, if that gives the same. It is several
        times quicker than the general way to call an operation."""
        operation, result = self.compute.func, self.result
        function = getattr(torch, operation.overloadpacket.__name__, None)  # type: ignore[attr-defined]
        if function is None or torch.Tag.dynamic_output_shape in operation.tags:  # type: ignore[attr-defined]
            return None
        direct = partial(function, *self.compute.args, **self.compute.keywords)
        try:
            is_same = torch.equal(direct(out=result.new_empty(0)), self.compute())
        except (TypeError, RuntimeError):
            return None
        return partial(direct, out=result) if is_same else None

    def replay(self) -> Callable[[], Any]:
        compute, result = self.compute, self.result

        def guard() -> None:
            if compute() != result:
                raise OtherPathError

        def store(place: Tensor | None = result, found: Tensor | None = None) -> None:
            found = compute() if found is None else found
            if place is not None:
                if place.shape != found.shape:
                    raise OtherPathError
                place.copy_(found)

        def store_each() -> None:
            for place, found in zip(result, compute(), strict=True):
                if found is not None:
                    store(place, found)

        if self.is_in_place or not self.writes:
            return compute if self.writes else guard
        return (self._writing_directly() or store) if isinstance(result, Tensor) else store_each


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
        self._replays = [step.replay() for step in self._needed(self._varying(self._steps))]
        del self._steps

    def _record(self, operation: Any, args: tuple, kwargs: dict, result: Any) -> None:
        if operation.is_view or torch.Tag.inplace_view in operation.tags:
            return
        reads, made = set(_storages([args, *kwargs.values()])), set(_storages(result))
        changed = set(_storages(written_by(operation, args, kwargs)))
        if made and made <= reads and not changed:  # a view in all but name
            return
        if not (made or changed or not is_validating()):
            return
        name = operation.overloadpacket.__name__
        reads = set() if name.endswith("_like") or name.startswith("new_") else reads
        options = {name: _detached(value) for name, value in kwargs.items()}
        compute, is_in_place = partial(operation, *_detached(args), **options), made <= changed
        self._steps.append(_Step(compute, _detached(result), reads, made | changed, is_in_place))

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

    def __call__(self, x: Tensor) -> list[Tensor]:
        with torch.inference_mode():
            self._input.copy_(x)
            for replay in self._replays:
                replay()
        return [each.clone() for each in self._outputs]
