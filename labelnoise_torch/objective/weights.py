"""Find the weights of the batches under which the loss does not depend on the batching.

A loss that is ``total / count`` on each batch needs the weight ``w = count``. The graph shows the
candidates for that count. Which is right is checked on two sets of examples ``A`` and ``B``:

    ∇ℓ(A ∪ B) = (w_A ∇ℓ(A) + w_B ∇ℓ(B)) / (w_A + w_B)        each of shape (D,)

A loss that sums has ``∇ℓ(A ∪ B) = ∇ℓ(A) + ∇ℓ(B)``, and its batches weigh equally. If no candidate
fits, the same equation is solved for ``w_B / w_A``, for each batch ``B`` in turn.
"""

import math
import warnings
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from operator import itemgetter
from typing import Any

import torch
from torch import Tensor

from ..support.failures import Attempt, users_code
from ..support.nested import mapped
from ..support.progress import progress
from ..support.rounding import rounding
from .batch_loss import BatchLoss, Weigh
from .batches import batch_size, joined, on_guessed_batches, take
from .point_loss import PointLoss

# Against the difference of two gradients. A count from the graph is right or plainly wrong.
_COUNT_TOLERANCE = 1e-4
# A measured weight is accepted beside a small term that no weights suit, such as a router's loss.
_MIXTURE_TOLERANCE = 1e-3
# Places in ``_counts``: the number of examples, and the first that the loss really divides by.
_EXAMPLES, _FIRST_DIVISOR = 0, 2
_ASK_FOR_WEIGHTS = "Give each batch its weight with Objective(weight_fn=...)."
Columns = list[tuple[float, ...]]  # for each candidate, its count on every set of examples seen


def find_weights(loss: PointLoss, weight_fn: Callable[[Any], Any] | None = None) -> Weigh:
    """The rule that gives each batch its weight. All ranks call this together, and get the same."""
    if weight_fn is not None:
        return lambda batch: given_weight(weight_fn, batch.batch, batch.index)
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
        return _best_rule(nearby, rows, samples)


def given_weight(weight_fn: Callable[[Any], Any], batch: Any, index: int) -> float:
    """What the user's ``weight_fn`` returns for a batch, as a number."""
    with users_code:
        weight = weight_fn(batch)
    with Attempt(TypeError, ValueError, RuntimeError):
        if 0 <= (number := float(weight)) < math.inf:
            return number
    raise ValueError(
        f"weight_fn must return one finite number of 0 or more, got {weight!r} for batch "
        f"{index}. Return, for instance, the number of examples."
    )


def equal_weights(loss: BatchLoss) -> float:
    return 1.0


def _counts(loss: BatchLoss) -> list[float]:
    """The candidates for a batch's weight. The two that are mere guesses come first."""
    return [float(batch_size(loss.batch)), loss.terms_by_share, *loss.divisors]


def _by_count(place: int, loss: BatchLoss) -> float:
    """The rule that takes the candidate in this place."""
    if place == _EXAMPLES:
        return float(batch_size(loss.batch))
    counts = _counts(loss)
    return counts[place] if place < len(counts) and counts[place] >= 0 else loss.terms()


@dataclass(frozen=True)
class _Part:
    """Some examples, with the value and gradient of their loss, and its ``_counts``."""

    batch: Any
    value: float
    gradient: Tensor
    counts: list[float]

    @classmethod
    def of(cls, loss: PointLoss, batch: Any) -> "_Part":
        found = loss.evaluate(batch, 0)
        if not found.value.isfinite():  # a mean over no terms
            return cls(batch, 0.0, torch.zeros_like(loss.x), _counts(found))
        return cls(batch, found.value.item(), found.gradient(), _counts(found))


@dataclass(frozen=True)
class _Split:
    """The sets ``A``, ``B`` and ``A ∪ B`` of the formula."""

    first: _Part
    second: _Part
    both: _Part

    def _fits(self, shares: tuple[float, float], tolerance: float) -> bool:
        """Whether ``∇ℓ(A ∪ B)`` is this combination of ``∇ℓ(A)`` and ``∇ℓ(B)``."""
        first, second = self.first.gradient, self.second.gradient
        miss = (self.both.gradient - shares[0] * first - shares[1] * second).norm()
        slack = rounding(first) * self.both.gradient.norm()
        return bool(miss <= tolerance * (first - second).norm() + slack)

    @property
    def is_informative(self) -> bool:
        return bool(self.first.gradient.any() and self.second.gradient.any())

    @property
    def is_sum(self) -> bool:
        return self._fits((1, 1), _COUNT_TOLERANCE)

    @property
    def is_nearer_to_sum(self) -> bool:
        """Whether ``ℓ(A ∪ B)`` is nearer to the sum of ``ℓ(A)`` and ``ℓ(B)`` than to their mean."""
        total = self.first.value + self.second.value
        return abs(self.both.value - total) < abs(self.both.value - total / 2)

    def suits(self, place: int) -> bool:
        """Whether the candidate in this place gives the right weights."""
        first, second = self.first.counts[place], self.second.counts[place]
        total = first + second or math.inf
        return self._fits((first / total, second / total), _COUNT_TOLERANCE)

    def measured_ratio(self) -> float | None:
        """``w_B / w_A`` by least squares, or ``None`` if the loss is no such mean."""
        apart = self.first.gradient - self.second.gradient
        tiny, share = rounding(apart), 0.5
        if apart.norm() > tiny * self.first.gradient.norm():
            share = ((self.both.gradient - self.second.gradient) @ apart / (apart @ apart)).item()
        if share > 1 - tiny:
            share = 1.0
        is_mean = share > tiny and self._fits((share, 1 - share), _MIXTURE_TOLERANCE)
        return (1 - share) / share if is_mean else None


def _best_rule(loss: PointLoss, rows: list[list[float]], samples: list[Any]) -> Weigh:
    """``rows`` has the counts of every batch, and ``samples`` the batches to check them on."""
    ranks, splits = loss.ranks, _splits(loss, samples)
    rows = rows + [part.counts for s in splits for part in (s.first, s.second, s.both)]
    columns: Columns = list(zip(*rows, strict=False))
    usable = [place for place, column in enumerate(columns) if not math.isnan(sum(column))]
    # What is the same for any number of examples is no count, but the factor of a penalty, say.
    candidates = [place for place in usable if place < _FIRST_DIVISOR or _varies(columns[place])]
    suiting = [place for place in candidates if splits and all(s.suits(place) for s in splits)]
    informative = [split for split in splits if split.is_informative]
    is_sum = bool(informative) and all(split.is_sum for split in splits)
    is_mean = bool(informative) and all(split.measured_ratio() is not None for split in informative)
    is_sum, is_mean, suiting = ranks.first((is_sum, is_mean, suiting))

    if is_sum:
        return equal_weights
    if divisors := [place for place in suiting if place >= _FIRST_DIVISOR]:
        return _common_rule(divisors, columns)
    measured, can_join = _measured(loss, informative[0].first) if is_mean else (None, True)
    if measured is not None:
        loss.checks.weighs_by_index = True
        return lambda batch: measured[batch.index]
    if suiting:
        return partial(_by_count, suiting[-1])
    if not can_join:
        raise ValueError(
            "The loss averages over each batch, but by a count that does not show in its graph, "
            f"and these batches cannot be joined to measure it. {_ASK_FOR_WEIGHTS}"
        )

    # No weights fit: examples interact, or the loss is random, or its batches cannot be cut.
    loss.checks.depends_on_batching = ranks.first(bool(informative))
    divisors = [place for place in usable if place >= _FIRST_DIVISOR]
    if varying := [place for place in divisors if _varies(tuple(filter(None, columns[place])))]:
        return _common_rule(varying, columns)
    if informative:
        looks_like_sum = all(split.is_nearer_to_sum for split in informative)
    else:  # a divisor that is the same for every batch
        looks_like_sum = _FIRST_DIVISOR in usable
    return equal_weights if ranks.first(looks_like_sum) else partial(_by_count, _EXAMPLES)


def _varies(column: tuple[float, ...]) -> bool:
    return max(column, default=0) > min(column, default=0) * (1 + _COUNT_TOLERANCE)


def _common_rule(places: list[int], columns: Columns) -> Weigh:
    """The rule of the first of these candidates, if the others give the same weights."""
    shares = torch.tensor([columns[place] for place in places], dtype=torch.float64, device="cpu")
    shares /= shares.sum(1, keepdim=True)
    if torch.allclose(shares, shares[:1], rtol=_COUNT_TOLERANCE, atol=0):
        return partial(_by_count, places[0])
    warnings.warn(
        "The loss adds up means over different counts, so it depends on how the data is batched. "
        f"Batches weigh by their number of examples. {_ASK_FOR_WEIGHTS}",
        stacklevel=2,
    )
    return partial(_by_count, _EXAMPLES)


def _survey(loss: PointLoss) -> tuple[list[list[float]], list[Any]]:
    """The counts of every batch, and three samples: the fullest, the emptiest and the last."""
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
    return rows, chosen if loss.ranks.size == 1 else mapped(chosen, Tensor, Tensor.cpu)


def _splits(loss: PointLoss, samples: list[Any]) -> list[_Split]:
    """Pair the first sample with a few others, and with itself if their gradients are zero."""
    others = [*samples[1:3], *samples[3:][-1:]]  # the rest of rank 0's, and one of another rank's
    splits = [_split(loss, samples[0], other) for other in others]
    if not any(split and split.is_informative for split in splits):
        splits.append(_split(loss, samples[0], samples[0]))
    return [split for split in splits if split]


def _split(loss: PointLoss, one: Any, other: Any) -> _Split | None:
    """``A`` is a third of ``one`` and ``B`` two thirds of ``other``. If those cannot be joined,
    both come from ``other``; and if that cannot be cut, the result is ``None``."""
    for source in (one, other):
        size, third = batch_size(other), -(-batch_size(source) // 3)
        back = torch.arange(size // 3, size, device="cpu")
        with on_guessed_batches():
            for front in torch.arange(batch_size(source), device="cpu").split(third):
                if (first := _Part.of(loss, take(source, front))).gradient.any():
                    break  # a part that is all masked would show nothing
            if len(back) == len(front):
                back = back.repeat(2)
            parts = first.batch, take(other, back)
            both = take(other, torch.cat([front, back])) if source is other else joined(parts)
            return _Split(first, _Part.of(loss, parts[1]), _Part.of(loss, both))
    return None


def _measured(loss: PointLoss, reference: _Part) -> tuple[dict[int, float] | None, bool]:
    """The weight of every batch, from joining it to a reference, which needs no guess; or ``None``
    if one has no such weight. Also says whether the batches could be joined."""
    weights: dict[int, float | None] = {}
    can_join = True
    with progress("weights of the batches") as bar:
        for index, batch in loss.batches():
            with on_guessed_batches() as attempt:
                both = _Part.of(loss, joined([reference.batch, batch]))
                weights[index] = _Split(reference, _Part.of(loss, batch), both).measured_ratio()
            if attempt.error is not None:
                weights[index], can_join = None, False
            if weights[index] is None:
                break
            bar.update()
    known = {index: weight for index, weight in weights.items() if weight is not None}
    is_whole = not loss.ranks.total(len(known) < len(weights))
    return known if is_whole else None, not loss.ranks.total(not can_join)
