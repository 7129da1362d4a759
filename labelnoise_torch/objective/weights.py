"""Find the weights of the batches under which the loss does not depend on the batching.

A loss that is ``total / count`` on each batch needs the weight ``count``. The graph shows the
candidates for it. Which is right is tried: the gradient on two sets of examples together has to be
the mean of their own gradients, under those weights.
"""

import math
import warnings
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import partial
from operator import itemgetter
from typing import Any

import torch
from torch import Tensor

from ..support.memory import raise_if_out_of_memory
from ..support.progress import progress
from .batch_loss import BatchLoss
from .batches import batch_size, joined, map_tensors, take
from .point_loss import PointLoss

Weigh = Callable[[BatchLoss], float]

# Against the difference of two gradients. A count from the graph is right or plainly wrong.
_COUNT_TOLERANCE = 1e-4
# A measured weight is accepted beside a small term that no weights suit, such as a router's loss.
_MIXTURE_TOLERANCE = 1e-3
_GRADIENT_ROUNDINGS = 100
_ASK_FOR_WEIGHTS = "Give each batch its weight with Objective(weight_fn=...)."


def given_weight(weight_fn: Callable[[Any], Any], batch: Any, index: int) -> float:
    weight = weight_fn(batch)
    try:
        if 0 <= (number := float(weight)) < math.inf:
            return number
    except (TypeError, ValueError, RuntimeError):
        pass
    raise ValueError(
        f"weight_fn must return one finite number of 0 or more, got {weight!r} for batch "
        f"{index}. Return, for instance, the number of examples."
    )


def given_weights(weight_fn: Callable[[Any], Any]) -> Weigh:
    return lambda loss: given_weight(weight_fn, loss.batch, loss.index)


@dataclass(frozen=True)
class _Piece:
    """Some examples, and what their loss shows."""

    batch: Any
    value: float
    gradient: Tensor
    counts: list[float]

    @classmethod
    def of(cls, loss: PointLoss, batch: Any) -> "_Piece":
        found = loss.evaluate(batch, 0)
        if not found.value.isfinite():  # a mean over no terms
            return cls(batch, 0.0, torch.zeros_like(loss.x), _counts(found))
        return cls(batch, found.value.item(), found.gradient(), _counts(found))


@dataclass(frozen=True)
class _Trial:
    first: _Piece
    second: _Piece
    both: _Piece

    def _fits(self, shares: tuple[float, float], tolerance: float) -> bool:
        first, second = self.first.gradient, self.second.gradient
        miss = (self.both.gradient - shares[0] * first - shares[1] * second).norm()
        rounding = _GRADIENT_ROUNDINGS * torch.finfo(first.dtype).eps * self.both.gradient.norm()
        return bool(miss <= tolerance * (first - second).norm() + rounding)

    @property
    def is_informative(self) -> bool:
        return bool(self.first.gradient.any() and self.second.gradient.any())

    @property
    def is_sum(self) -> bool:
        return self._fits((1, 1), _COUNT_TOLERANCE)

    @property
    def is_nearer_to_sum(self) -> bool:
        total = self.first.value + self.second.value
        return abs(self.both.value - total) < abs(self.both.value - total / 2)

    def suits(self, column: int) -> bool:
        first, second = self.first.counts[column], self.second.counts[column]
        total = first + second or math.inf
        return self._fits((first / total, second / total), _COUNT_TOLERANCE)

    def measured_ratio(self) -> float | None:
        """The weight of the second piece over that of the first, if the loss is such a mean."""
        apart = self.first.gradient - self.second.gradient
        rounding = _GRADIENT_ROUNDINGS * torch.finfo(apart.dtype).eps
        share = 0.5
        if apart.norm() > rounding * self.first.gradient.norm():
            share = ((self.both.gradient - self.second.gradient) @ apart / (apart @ apart)).item()
        share = 1.0 if share > 1 - rounding else share
        is_mean = share > rounding and self._fits((share, 1 - share), _MIXTURE_TOLERANCE)
        return (1 - share) / share if is_mean else None


def _counts(loss: BatchLoss) -> list[float]:
    """The candidates for a batch's weight. The two that are mere guesses come first."""
    return [float(batch_size(loss.batch)), loss.terms_by_share, *loss.divisors]


_EXAMPLES, _BY_SHARE, _GUESSES = 0, 1, 2


def _by_column(column: int, loss: BatchLoss) -> float:
    counts = _counts(loss) if column != _EXAMPLES else [float(batch_size(loss.batch))]
    return counts[column] if column < len(counts) and counts[column] >= 0 else loss.terms()


def equal_weights(loss: BatchLoss) -> float:
    return 1.0


def find_weights(loss: PointLoss) -> Weigh:
    """All ranks call this together, and get the same rule."""
    ranks = loss.ranks
    if (loss.is_single and ranks.size == 1) or loss.holds_everywhere(BatchLoss.is_one_mean):
        return BatchLoss.terms
    loss.release()
    surveys = ranks.gather(_survey(loss))
    rows = [row for own, _ in surveys for row in own]
    samples = [batch for _, own in surveys for batch in own]
    if len(rows) < 2 or not samples:
        return BatchLoss.terms
    with loss.moved(loss.nearby_point()) as nearby:
        others = [*samples[1:3], *samples[3:][-1:]]
        trials = [t for other in others for t in _trial(nearby, samples[0], other)]
        if not any(trial.is_informative for trial in trials):
            trials += _trial(nearby, samples[0], samples[0])
        rows += [piece.counts for t in trials for piece in (t.first, t.second, t.both)]
        columns = list(zip(*rows, strict=False))
        usable = [place for place, column in enumerate(columns) if not math.isnan(sum(column))]
        # What is the same for any number of examples is no count, but the factor of a penalty, say.
        candidates = [place for place in usable if place < _GUESSES or _varies(columns[place])]
        suiting = [place for place in candidates if trials and all(t.suits(place) for t in trials)]
        telling = [trial for trial in trials if trial.is_informative]
        is_sum = bool(telling) and all(trial.is_sum for trial in trials)
        is_mean = bool(telling) and all(trial.measured_ratio() is not None for trial in telling)
        is_sum, is_mean, suiting = ranks.first((is_sum, is_mean, suiting))
        if is_sum:
            return equal_weights
        if divisors := [place for place in suiting if place >= _GUESSES]:
            return _agreed_column(divisors, columns)
        measured, can_join = _measured(nearby, telling[0].first) if is_mean else (None, True)
    if measured is not None:
        return lambda batch: measured[batch.index]
    if suiting:
        return partial(_by_column, suiting[-1])
    if not can_join:
        raise ValueError(
            "The loss averages over each batch, but by a count that does not show in its graph, "
            f"and these batches cannot be joined to measure it. {_ASK_FOR_WEIGHTS}"
        )
    # Examples interact, or the loss is random, or its batches cannot be cut.
    loss.checks.depends_on_batching = ranks.first(bool(telling))
    counts = {place: tuple(filter(None, columns[place])) for place in usable if place >= _GUESSES}
    if varying := [place for place, nonzero in counts.items() if _varies(nonzero)]:
        return _agreed_column(varying, columns)
    sums = all(trial.is_nearer_to_sum for trial in telling) and (telling or _GUESSES in usable)
    return equal_weights if ranks.first(bool(sums)) else partial(_by_column, _EXAMPLES)


def _varies(column: tuple[float, ...]) -> bool:
    return max(column, default=0) > min(column, default=0) * (1 + _COUNT_TOLERANCE)


def _agreed_column(places: list[int], columns: list[tuple[float, ...]]) -> Weigh:
    """The rule of the first of these columns, if the others give the same weights."""
    shares = torch.tensor([columns[place] for place in places], dtype=torch.float64, device="cpu")
    shares /= shares.sum(1, keepdim=True)
    if torch.allclose(shares, shares[:1], rtol=_COUNT_TOLERANCE, atol=0):
        return partial(_by_column, places[0])
    warnings.warn(
        "The loss adds up means over different counts, so it depends on how the data is batched. "
        f"Batches weigh by their number of examples. {_ASK_FOR_WEIGHTS}",
        stacklevel=2,
    )
    return partial(_by_column, _EXAMPLES)


def _survey(loss: PointLoss) -> tuple[list[list[float]], list[Any]]:
    """The counts of every batch, and three to try: the fullest, the emptiest and the last."""
    rows, samples = [], dict[str, tuple[tuple[float, ...], Any]]()
    with progress("weights of the batches") as bar:
        for index, batch in loss.batches():
            found = loss.evaluate(batch, index)
            if not found.is_skipped:
                rows.append(_counts(found))
            if not found.is_skipped and found.value.isfinite():
                # A count that is clamped to 1 hides an empty batch, which its value gives away.
                size = abs(found.value.item())
                sample = (size > 0, found.terms() / batch_size(batch), size), batch
                for name, choose in (("fullest", max), ("emptiest", min)):
                    samples[name] = choose(samples.get(name, sample), sample, key=itemgetter(0))
                samples["last"] = sample
            del found
            bar.update()
    chosen = list({id(batch): batch for _, batch in samples.values()}.values())
    return rows, chosen if loss.ranks.size == 1 else map_tensors(chosen, Tensor.cpu)


def _trial(loss: PointLoss, one: Any, other: Any) -> Iterator[_Trial]:
    """On unequal parts of two batches, or of one if the two cannot be joined, or not at all."""
    for source in (one, other):
        size, third = batch_size(other), -(-batch_size(source) // 3)
        back = torch.arange(size // 3, size, device="cpu")
        try:
            for front in torch.arange(batch_size(source), device="cpu").split(third):
                if (first := _Piece.of(loss, take(source, front))).gradient.any():
                    break  # a part that is all masked would show nothing
            back = back.repeat(2) if len(back) == len(front) else back
            parts = first.batch, take(other, back)
            both = take(other, torch.cat([front, back])) if source is other else joined(parts)
            trial = _Trial(first, _Piece.of(loss, parts[1]), _Piece.of(loss, both))
        except Exception as error:
            raise_if_out_of_memory(error)
            continue
        yield trial
        return


def _measured(loss: PointLoss, reference: _Piece) -> tuple[dict[int, float] | None, bool]:
    """The weight of every batch, from joining it to a reference, which needs no guess; or ``None``
    if one has no such weight. Also says whether the batches could be joined."""
    weights: dict[int, float | None] = {}
    can_join = True
    with progress("weights of the batches") as bar:
        for index, batch in loss.batches():
            try:
                both = _Piece.of(loss, joined([reference.batch, batch]))
                weights[index] = _Trial(reference, _Piece.of(loss, batch), both).measured_ratio()
            except Exception as error:
                raise_if_out_of_memory(error)
                weights[index], can_join = None, False
            if weights[index] is None:
                break
            bar.update()
    known = {index: weight for index, weight in weights.items() if weight is not None}
    is_whole = not loss.ranks.total(len(known) < len(weights))
    return known if is_whole else None, not loss.ranks.total(not can_join)
