"""Repeat a measurement that fails: on ever smaller pieces of the batches if it runs out of memory,
and by finite differences if autograd gives NaN."""

import gc
from collections.abc import Callable
from contextvars import ContextVar
from dataclasses import dataclass
from functools import cached_property
from typing import TYPE_CHECKING, Generic, TypeVar

import torch
from torch import Tensor

from ..support.memory import is_out_of_memory
from .batches import leading_shape
from .cutting import Cut, Cutter, UncuttableError
from .forecast import Forecast, WouldNotFitError, heeding
from .hessian import NotFiniteDerivativeError
from .ranks import PeerFailedError

if TYPE_CHECKING:
    from .spec import ObjectiveSpec

T = TypeVar("T")
_is_inside: ContextVar[bool] = ContextVar("is_inside", default=False)


class OutOfMemoryError(torch.OutOfMemoryError, MemoryError):
    """A measurement does not fit, and smaller pieces are no help."""


@dataclass(frozen=True)
class _Setback:
    """Why an attempt ended on one rank. The error itself would keep the graphs alive."""

    rank: int
    message: str
    is_refusal: bool  # to cut
    is_forecast: bool
    is_nan: bool  # from autograd, so finite differences may still work


def within_memory(
    objective: "ObjectiveSpec",
    work: "Callable[[ObjectiveSpec], T]",
    x: Tensor | None = None,
    order: int = 2,
) -> T:
    """``work(objective)``, or if that does not fit, ``work`` on the same loss in smaller batches.

    ``work`` is a whole measurement at ``x``, with derivatives up to this ``order``. It may run
    several times, so it has to make its own generators. All ranks call this together.
    """
    if _is_inside.get():  # the measurement that this is a part of starts again
        return work(objective)
    token = _is_inside.set(True)
    try:
        with objective.ranks.together():
            return _Search(objective, work, x, order).result()
    finally:
        _is_inside.reset(token)


class _Search(Generic[T]):
    """Its decisions rest on the setbacks of all ranks, so each rank makes the same."""

    def __init__(
        self,
        objective: "ObjectiveSpec",
        work: "Callable[[ObjectiveSpec], T]",
        x: Tensor | None,
        order: int,
    ) -> None:
        self._objective, self._work, self._x = objective, work, x
        self._checks, self._ranks, self._order = objective.checks, objective.ranks, order
        self._heeds = objective.state.device.type == "cpu"
        self._passed: Cut | None = None  # the smallest pieces that are known to be right

    def result(self) -> T:
        size, shortages = self._checks.piece_size, list[_Setback]()
        while True:
            results, setbacks = self._attempt(size)
            if any(each.is_nan for each in setbacks):
                self._checks.autograd_gives_nan = True
                continue
            if not setbacks:
                self._checks.piece_size, self._checks.cut = size, self._passed
                return results[0]
            refusal = next((each.message for each in setbacks if each.is_refusal), None)
            if refusal is None:
                shortages = [each for each in setbacks if not each.is_forecast] or shortages
                if (tried := size or self._largest[0]) > 1:
                    size = -(-tried // 2)
                    continue
            if shortages:
                self._give_up(shortages, size, refusal)
            # Only an estimate, or an earlier measurement, has spoken against larger batches.
            self._heeds = False
            size = self._passed.size if self._passed else None

    def _attempt(self, size: int | None) -> tuple[list[T], list[_Setback]]:
        own, ranks = None, self._ranks
        forecast = Forecast(self._order) if self._heeds and size != 1 else None
        try:
            with ranks.together(anew=True), heeding(forecast):
                result = self._work(self._in_pieces(size) if size else self._objective)
            return [result], []
        except PeerFailedError:
            pass
        except Exception as error:
            is_refusal = isinstance(error, UncuttableError)
            is_nan = isinstance(error, NotFiniteDerivativeError)
            is_nan = is_nan and not self._checks.autograd_gives_nan
            if not (is_refusal or is_nan or is_out_of_memory(error)):
                raise  # which the other ranks learn of as they gather
            message = str(error) or type(error).__name__
            is_forecast = isinstance(error, WouldNotFitError)
            own = _Setback(ranks.index, message, is_refusal, is_forecast, is_nan)
        gc.collect()  # graphs hang in cycles, such as those of a traceback
        if self._objective.state.device.type == "cuda":
            torch.cuda.empty_cache()
        return [], [each for each in ranks.gather(own) if each is not None]

    def _in_pieces(self, size: int) -> "ObjectiveSpec":
        known = self._passed or self._checks.cut
        if known is None or known.size != size or self._objective.state.statistics:
            known = self._cutter.cut(size)
        self._passed = known
        known.checks.autograd_gives_nan = self._checks.autograd_gives_nan
        return known.of(self._objective)

    @cached_property
    def _cutter(self) -> Cutter:
        return Cutter(self._objective, self._objective.point() if self._x is None else self._x)

    @cached_property
    def _largest(self) -> tuple[int, ...]:
        """The shape of the batch with the most examples, on any rank."""
        with self._objective.alone_at(self._objective.point()) as loss:
            own = max((leading_shape(batch) for _, batch in loss.batches()), default=())
        return max(self._ranks.gather(own)) or (1,)

    def _give_up(self, shortages: list[_Setback], size: int | None, refusal: str | None) -> None:
        state, shape = self._objective.state, self._largest
        own = next((each for each in shortages if each.rank == self._ranks.index), None)
        if own is None:
            self._ranks.total(0)  # which raises, as another rank does
        if refusal is None:
            outcome = "Even one example at a time does not fit."
            fix = "Use shorter or smaller examples, train fewer parameters, or use a larger device."
        else:
            outcome = f"Pieces of {size} examples were refused, as {refusal}."
            fix = "Pass data in smaller batches, and the result is that of those batches."
        raise OutOfMemoryError(
            f"The measurement ran out of memory on {state.device}, with {sum(state.sizes):,} "
            f"trainable parameters of {state.total:,}, and batches of shape {shape}. {outcome} "
            f"{fix} The last error was: {(own or shortages[0]).message}"
        )
