"""The trace of a whole data set from some of its examples, with an error that covers the rest.

Some *candidates* are drawn evenly, and are the share ``f`` of the data set. Of those, column ``i``
is probed with the chance ``πᵢ``. It has the weight ``wᵢ`` in the loss, and the weighted trace
``tᵢ``, in which its probes have left the variance ``σᵢ²``. With ``aᵢ`` for a guess of ``tᵢ`` that
is known for all candidates, and ``A`` and ``W`` for their totals of ``a`` and ``w``:

    T = r A / W          r = Σ (tᵢ / πᵢ) / Σ (aᵢ / πᵢ)

    W² var T = Σ (1 − πᵢ) (tᵢ − r aᵢ)² / πᵢ²  +  (1 − f) Σ (tᵢ − T wᵢ)² / πᵢ  +  f Σ σᵢ² / πᵢ

The terms are for the choice among the candidates, for the choice of those, and for what the first
two miss of the probes. Without a guess, ``a = w``. This is the ratio estimator of a sample in two
phases (Särndal, Swensson and Wretman, Model Assisted Survey Sampling, chapter 9).

Examples also come in batches, of which the share ``g`` is drawn. If the data is sorted, those of
one batch are alike. So with ``dᵢ = (tᵢ − T wᵢ) / πᵢ``, a last term adds ``(1 − g) Σ dᵢ dⱼ`` over
the pairs ``i ≠ j`` of each batch.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor

from ..linalg.hutchinson import widened_variance

_LEVEL = 0.975  # at which Student's law is applied, for a 95% interval
# Where batches add more than this share to the variance, the data is taken to be sorted.
_CLUSTERED = 0.5


class Columns(NamedTuple):
    """Vectors with an entry for each probed column, on the CPU."""

    weights: Tensor
    values: Tensor
    variances: Tensor  # NaN after a single probe
    guesses: Tensor
    chances: Tensor
    batches: Tensor  # the number of the batch of the data set that it comes from


@dataclass(frozen=True)
class Stratum:
    """The estimate from the data of one rank."""

    weight: float
    value: float
    variance: float
    freedom: float  # the degrees of freedom behind the variance
    probe_variance: float = 0.0  # the part that more probes would remove
    endless_variance: float = 0.0  # were the data set itself a sample of endless data


def estimate_of(
    columns: Columns, share: float, share_of_batches: float, totals: tuple[float, float] | None
) -> Stratum:
    """``share`` is ``f``, and ``share_of_batches`` is ``g``. ``totals`` are ``A`` and ``W``, unless
    there are no guesses."""
    columns = Columns(*(each[columns.guesses > 0] for each in columns))
    weights, values, variances, guesses, chances, batches = columns
    expanded, count = (guesses / chances).sum().item(), len(weights)
    guessed, weight = totals or (expanded, expanded)
    if not (weight and expanded):
        return Stratum(0.0, 0.0, 0.0, math.inf)
    ratio = (values / chances).sum().item() / expanded
    value = ratio * guessed / weight
    if count < 2 or (share_of_batches < 1 and len(batches.unique()) < 2):
        return Stratum(weight, value, math.inf, 1.0, math.inf, math.inf)
    misses, deviations = (values - ratio * guesses) / chances, (values - value * weights) / chances
    among_candidates = (1 - chances) * misses.square() * (count / (count - 1))
    of_candidates = chances * deviations.square() * (count / (count - 1))
    # Without a second probe, all that the guess misses may be the probe's.
    of_probes = torch.where(variances.isnan(), misses.square(), variances / chances.square())
    terms = among_candidates + (1 - share) * of_candidates + share * chances * of_probes
    variance, freedom = terms.sum().item(), _freedom(terms)

    by_batch = batches.bincount(deviations)[batches.unique()].square()
    if share_of_batches < 1 and len(by_batch) < count:
        together = by_batch.sum().item() * len(by_batch) / (len(by_batch) - 1)
        apart = deviations.square().sum().item() * count / (count - 1)
        of_batches = (1 - share_of_batches) * max(together - apart, 0.0)
        variance += of_batches
        if of_batches > _CLUSTERED * variance:
            freedom = _freedom(by_batch)
    others = of_probes.sum().item(), (among_candidates + of_candidates).sum().item()
    return Stratum(weight, value, variance / weight**2, freedom, *(v / weight**2 for v in others))


def _freedom(terms: Tensor) -> float:
    """Where a few of its terms make up a variance, it rests on those few."""
    total, squares = terms.sum().item(), terms.square().sum().item()
    return max(min(len(terms) - 1, 2 * total**2 / squares), 1) if squares else math.inf


def combined(strata: Sequence[Stratum]) -> Stratum:
    """The estimate from the data of all ranks, with its variances widened by Student's law."""
    weight = sum(each.weight for each in strata)
    shares = [(each.weight / weight, each) for each in strata if each.weight]
    variance = sum(share**2 * each.variance for share, each in shares)
    spread = sum((share**2 * each.variance) ** 2 / each.freedom for share, each in shares)
    freedom = variance**2 / spread if 0 < spread < math.inf else math.inf
    widening = widened_variance(1.0, freedom, _LEVEL) if freedom < math.inf else 1.0
    return Stratum(
        weight,
        sum(share * each.value for share, each in shares),
        widening * variance,
        freedom,
        widening * sum(share**2 * each.probe_variance for share, each in shares),
        widening * sum(share**2 * each.endless_variance for share, each in shares),
    )
