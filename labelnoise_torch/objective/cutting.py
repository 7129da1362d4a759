"""The same loss on batches that are cut in pieces, where a trial shows that it is the same.

The loss of a batch has to be a weighted mean of the losses of its pieces, or their sum. That is
tried on every batch, at two points. A whole batch is evaluated without keeping its activations.
"""

import copy
import math
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, nullcontext, suppress
from dataclasses import dataclass, replace
from functools import partial
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor

from ..support.memory import is_out_of_memory, raise_if_out_of_memory
from ..support.progress import progress
from .batch_loss import BatchLoss
from .batches import Pieces
from .checks import CheckCache
from .forecast import heeding
from .point_loss import PointLoss
from .ranks import PeerFailedError
from .weights import equal_weights, find_weights, given_weight

if TYPE_CHECKING:
    from .spec import ObjectiveSpec

# Of the second point, against the weights that keep the size of a signal. A head of zeros, or a
# loss of zero, hides how examples interact. Much further off, a deep network magnifies rounding.
_DISTANCE = 0.3
# Two thirds of the digits agree: batches of other sizes round otherwise in every layer.
_DIGITS = 2 / 3
_DIFFERS = (
    "the loss of a batch is neither the mean nor the sum of the losses of its pieces. Its examples "
    "interact, or it is random, or it adds up terms that are divided by different counts"
)


class UncuttableError(Exception):
    """The message says why."""


@dataclass(frozen=True)
class Cut:
    """Pieces that have passed the trial. Their loss is multiplied by ``scale``."""

    size: int
    scale: float
    checks: CheckCache

    def of(self, objective: "ObjectiveSpec") -> "ObjectiveSpec":
        loss_of = objective.loss_of
        return replace(
            objective,
            batches=Pieces(objective.batches, self.size),
            # No default: under another noise, the pieces have not been tried.
            checks_by_noise={objective.noise: self.checks},
            loss_of=loss_of if self.scale == 1 else partial(_scaled, loss_of, self.scale),
        )


def _scaled(loss_of: Callable[[Any], Any], scale: float, batch: Any) -> Any:
    value = loss_of(batch)
    return scale * value if isinstance(value, Tensor) else value


@dataclass(frozen=True)
class _Seen:
    """One batch at one point. The value is ``None`` where training skips the batch."""

    whole: float | None
    values: list[float | None]
    weights: list[float]

    def combined(self, is_sum: bool) -> float | None:
        pairs = [(w, v) for w, v in zip(self.weights, self.values, strict=True) if w]
        if not pairs:  # no terms, so at most a penalty
            return self.values[0]
        total = sum(weight * (value or 0.0) for weight, value in pairs)
        return total if is_sum else total / sum(self.weights)


class Cutter:
    """Tries sizes for one objective near ``x``. All ranks call it together."""

    def __init__(self, objective: "ObjectiveSpec", x: Tensor) -> None:
        self._objective, self._x = objective, x
        self._wholes: dict[tuple[str, int], float | None] = {}

    def cut(self, size: int) -> Cut:
        """Raises ``UncuttableError``, or runs out of memory if the pieces are still too large."""
        if self._objective.state.statistics:
            raise UncuttableError("norm layers take their statistics over the whole batch")
        try:
            return self._cut(size)
        except Exception as error:
            if is_out_of_memory(error) or isinstance(error, PeerFailedError | UncuttableError):
                raise
            cause = f"{type(error).__name__}: {error}"
            raise UncuttableError(f"the loss fails on a part of a batch ({cause})") from None

    def _cut(self, size: int) -> Cut:
        checks, weight_fn = CheckCache(may_merge=False), self._objective.weight_fn
        objective = Cut(size, 1.0, checks).of(self._objective)
        objective = replace(objective, state=objective.state.as_on_first_rank(objective.ranks))
        with objective.alone_at(self._x) as loss:
            if weight_fn is not None:
                # The user's weights may be the count that the loss divides by, and may not.
                checks.weigh = partial(_or_zero, weight_fn)
                if (cut := self._tried(loss, size)) is not None:
                    return cut
                checks.weigh = None
            checks.weigh = find_weights(loss)
            cut = None if checks.depends_on_batching else self._tried(loss, size)
            if loss.draws():
                raise UncuttableError("the loss is averaged over draws of the labels of each batch")
        if cut is None:
            raise UncuttableError(_DIFFERS)
        return cut

    def _tried(self, loss: PointLoss, size: int) -> Cut | None:
        loss.release()
        rule, ranks = loss.checks.weigh, loss.ranks
        assert rule is not None
        is_sum, here = rule is equal_weights, self._seen(loss, "here")
        rtol = torch.finfo(loss.x.dtype).eps ** _DIGITS
        pairs = list(zip(here, self._elsewhere(loss), strict=True))
        differs = not all(_agree(pair, is_sum, rtol) for pair in pairs)
        if ranks.total(differs) or not ranks.total(any(there.whole for _, there in pairs)):
            return None
        shares = self._weights_of_wholes(loss, here)
        batches = list(zip(shares, here, strict=True))
        if ranks.total(any(share and not any(seen.weights) for share, seen in batches)):
            return None
        factors = [
            share if is_sum else share / (sum(seen.weights) or 1)
            for share, seen in batches
            for _ in seen.weights
        ]
        if self._objective.weight_fn is not None:
            loss.checks.weigh = lambda piece: factors[piece.index] * rule(piece)
        # A mean over the sums of pieces falls short of the mean over the sums of batches.
        scale = ranks.total(sum(factors)) / (ranks.total(sum(shares)) or 1) if is_sum else 1.0
        return Cut(size, scale, loss.checks)

    def _weights_of_wholes(self, loss: PointLoss, seen: list[_Seen]) -> list[float]:
        """Without a ``weight_fn``, sums weigh equally, and the counts of a mean need no help."""
        if (weight_fn := self._objective.weight_fn) is None:
            return [float(any(each.weights)) for each in seen]
        return [
            0.0 if each.whole is None else given_weight(weight_fn, batch, index)
            for each, (index, batch) in zip(seen, _uncut(loss).batches(), strict=True)
        ]

    def _elsewhere(self, loss: PointLoss) -> list[_Seen]:
        try:
            with loss.moved(loss.distant_point(_DISTANCE)) as there:
                seen = self._seen(there, "distant")
            if all(math.isfinite(each.whole or 0) for each in seen if any(each.weights)):
                return seen
        except (ValueError, RuntimeError) as error:  # the parameters have a range of their own
            raise_if_out_of_memory(error)
        with loss.moved(loss.nearby_point()) as there:
            return self._seen(there, "nearby")

    def _seen(self, loss: PointLoss, point: str) -> list[_Seen]:
        assert isinstance(loss.data, Pieces)
        seen, place, uncut = [], 0, _uncut(loss)
        with progress("pieces of the batches") as bar:
            for index, batch in uncut.batches():
                values, weights = [], []
                for piece in loss.data.of(batch):
                    found = loss.evaluate(piece, place)
                    values.append(_value(found))
                    weights.append(found.weight)
                    place += 1
                    del found
                if (point, index) not in self._wholes:
                    self._wholes[point, index] = _whole_value(uncut, batch, index)
                seen.append(_Seen(self._wholes[point, index], values, weights))
                bar.update()
        return seen


def _uncut(loss: PointLoss) -> PointLoss:
    assert isinstance(loss.data, Pieces)
    return loss.over(loss.data.whole)


def _or_zero(weight_fn: Callable[[Any], Any], loss: BatchLoss) -> float:
    """A ``weight_fn`` need not accept a piece. The trial then fails."""
    with suppress(TypeError, ValueError, LookupError):
        return given_weight(weight_fn, loss.batch, loss.index)
    return 0.0


def _value(loss: BatchLoss) -> float | None:
    return None if loss.is_skipped else loss.mean_value().item()


def _agree(points: tuple[_Seen, _Seen], is_sum: bool, rtol: float) -> bool:
    """Near a minimiser the loss is mostly rounding, so the larger of the two sets the scale."""
    sizes = [abs(v) for seen in points for v in (seen.whole, *seen.values) if v]
    slack = rtol * max(filter(math.isfinite, sizes), default=0.0)
    for seen in points:
        whole, combined = seen.whole, seen.combined(is_sum)
        if whole is None or None in seen.values:
            is_same = all(value is whole for value in seen.values)
        elif math.isfinite(whole):
            is_same = combined is not None and abs(whole - combined) <= slack
        else:
            is_same = not math.isfinite(combined or 0) or not any(seen.weights)
        if not is_same:
            return False
    return True


class _DroppedError(torch.OutOfMemoryError):
    """An activation was needed after all. Of this type, so that no fall-back hides it."""


def _unpack(_: None) -> Tensor:
    raise _DroppedError


def _ways(is_noisy: bool) -> Iterator[AbstractContextManager[Any]]:
    """To evaluate a batch, the leanest first. Only a loss with a graph gets label noise, and a
    loss that takes derivatives itself needs its activations too."""
    if not is_noisy:
        yield torch.no_grad()
    yield torch.autograd.graph.saved_tensors_hooks(lambda _: None, _unpack)


def _whole_value(loss: PointLoss, batch: Any, index: int) -> float | None:
    def value(way: AbstractContextManager[Any]) -> float | None:
        # What an evaluation without activations finds out must not be kept.
        own = copy.copy(loss)
        own.checks = replace(loss.checks, routes=dict(loss.checks.routes))
        own.checks.memories = {key: dict(each) for key, each in own.checks.memories.items()}
        with heeding(None), way:
            return _value(own.evaluate(batch, index))

    try:
        for way in _ways(loss.is_noisy):
            try:
                if math.isfinite((found := value(way)) or 0):
                    return found
            except _DroppedError:
                pass
            except Exception as error:
                raise_if_out_of_memory(error)
        return value(nullcontext())
    except Exception as error:
        if not is_out_of_memory(error):
            raise
    raise UncuttableError(
        "even the forward pass of a whole batch does not fit, so they cannot be checked against it"
    )
