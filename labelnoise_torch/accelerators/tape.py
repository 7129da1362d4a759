"""Record the elementary operations of a function once, and run them again on other input.

On a small model, nearly all the time of a derivative goes on Python and on autograd's records. A
replay has neither. Like a CUDA graph, it writes every result to where it was in the recording.
``Tape`` is the recording, and ``Replay`` decides when to make one and whether to trust it.
"""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch import Tensor

from ..support.failures import Attempt, users_code
from ..support.internals import UnreadableError, watching_operations, written_by
from ..support.rounding import epsilon
from ..support.validation import is_validating

Function = Callable[[Tensor], Sequence[Tensor]]

_USES_BEFORE_RECORDING = 2  # a single use would not repay it


class ReplayError(Exception):
    """The function cannot be recorded, or at this input it would have run other operations."""


@dataclass(frozen=True)
class _Step:
    """One operation, with its arguments bound. Tensors are known by their storage."""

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
        """A function that runs the operation again, and stores or checks what it gives."""
        compute, result = self.compute, self.result

        def guard() -> None:
            if compute() != result:
                raise ReplayError

        def store_each() -> None:
            results = compute()
            if len(results) != len(result):
                raise ReplayError
            for place, found in zip(result, results, strict=True):
                if place is not None and found is not None:
                    _store(place, found)

        if not self.writes:
            return guard
        if self.is_in_place:
            return compute
        if compute.func.overloadpacket.__name__ in ("zeros_like", "new_zeros"):  # type: ignore[attr-defined]
            return result.zero_  # they have no ``out=``, and would allocate at every replay
        if isinstance(result, Tensor):
            return self._writing_directly() or (lambda: _store(result, compute()))
        return store_each


def _store(place: Any, found: Tensor) -> None:
    if not isinstance(place, Tensor) or place.shape != found.shape:
        raise ReplayError
    place.copy_(found)


# The arguments of an elementary operation nest only in lists and tuples. A recording goes through
# thousands of them, for which the general walkers of ``support/nested.py`` are too slow.


def _detached(value: Any) -> Any:
    if isinstance(value, (list, tuple)):
        return [_detached(each) for each in value]
    return value.detach() if isinstance(value, Tensor) else value


def _storages(values: Iterable[Any]) -> set[int]:
    found = set()
    for value in values:
        if isinstance(value, Tensor):
            found.add(value.untyped_storage().data_ptr())
        elif isinstance(value, (list, tuple)):
            found |= _storages(value)
    return found


class Tape:
    """``function``, as it ran on ``x``.

    Numbers that leave torch through ``tolist`` or ``numpy`` are replayed as constants, so compare a
    replay with the function before relying on it.
    """

    def __init__(self, function: Function, x: Tensor) -> None:
        self._input, self._steps = x.clone(), list[_Step]()
        with watching_operations(self._record):
            self._outputs = [each.detach() for each in function(self._input)]
        steps = self._needed(self._varying(self._steps))
        del self._steps
        with users_code:  # this runs each operation once more
            self._replays = [step.replay() for step in steps]

    def _record(self, operation: Any, args: tuple, kwargs: dict, result: Any) -> None:
        if operation.is_view or torch.Tag.inplace_view in operation.tags:
            return
        reads, made = _storages([*args, *kwargs.values()]), _storages([result])
        changed = _storages(written_by(operation, args, kwargs))
        if made and made <= reads and not changed:  # a view in all but name
            return
        if is_validating() and not (made or changed):  # a check of ours, and no branch to guard
            return
        name = operation.overloadpacket.__name__
        reads = set() if name.endswith("_like") or name.startswith("new_") else reads
        options = {name: _detached(value) for name, value in kwargs.items()}
        compute, is_in_place = partial(operation, *_detached(args), **options), made <= changed
        self._steps.append(_Step(compute, _detached(result), reads, made | changed, is_in_place))

    def _varying(self, steps: list[_Step]) -> list[_Step]:
        """The steps that depend on the input. What is changed in place has to be made anew too."""
        varying, kept = _storages([self._input]), []
        varying.update(*(step.writes & step.reads for step in steps))
        for step in steps:
            if not varying.isdisjoint(step.reads | step.writes):
                varying |= step.writes
                kept.append(step)
        return kept

    def _needed(self, steps: list[_Step]) -> list[_Step]:
        """The steps that lead to an output, or to a branch."""
        needed, kept = _storages(self._outputs), []
        for step in reversed(steps):
            if not step.writes or not needed.isdisjoint(step.writes):
                needed |= step.reads
                kept.append(step)
        return kept[::-1]

    def __call__(self, x: Tensor) -> list[Tensor]:
        with torch.inference_mode(), users_code:
            self._input.copy_(x)
            for replay in self._replays:
                replay()
        return [each.clone() for each in self._outputs]


class Replay:
    """A recording that stands in for the function ``plain``, where that is safe.

    What is recorded is ``recordable``, which returns the same tensors as ``plain``, or raises
    ``ReplayError``. The recording is used only if it agrees with ``plain`` at another input, which
    ``distant`` makes of the recorded one.
    """

    def __init__(
        self, recordable: Function, plain: Function, distant: Callable[[Tensor], Tensor]
    ) -> None:
        self._recordable, self._plain, self._distant = recordable, plain, distant
        self._uses = 0
        self._tape: Tape | None = None

    def note_use(self, x: Tensor) -> None:
        """The results are needed at ``x``. The second time, they are recorded."""
        self._uses += 1
        if self._uses != _USES_BEFORE_RECORDING:
            return
        far, rtol = self._distant(x), epsilon(x, 0.5)
        # torch refuses with a RuntimeError what cannot be replayed, such as a sparse tensor.
        with Attempt(ReplayError, UnreadableError, RuntimeError, FloatingPointError):
            tape = Tape(self._recordable, x)
            pairs = zip(tape(far), self._plain(far), strict=True)
            if all((a - b).norm() <= rtol * b.norm() for a, b in pairs):
                self._tape = tape

    def __call__(self, x: Tensor) -> list[Tensor] | None:
        """The results of ``plain``, or ``None`` where the caller has to compute them."""
        if self._tape is None:
            return None
        try:
            return self._tape(x)
        except ReplayError:
            self._tape = None  # the next inputs lie near this one, and would fail too
            return None
