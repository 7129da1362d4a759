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
"""

import math
from collections.abc import Sequence
from typing import NamedTuple

import torch
from scipy.special import ndtri, stdtrit
from torch import Tensor

# Student's law is applied for the 95% interval. Its freedom is lowered where the traces are skewed.
_LEVEL = 0.975
# Batches that scatter this many times as much as their examples explain are taken to be sorted.
_CLUSTERED = 2.0


class Columns(NamedTuple):
    """Vectors with an entry for each probed column, in float64 on the CPU."""

    weights: Tensor
    values: Tensor
    variances: Tensor  # NaN after a single probe
    guesses: Tensor
    chances: Tensor
    draws: Tensor  # the number of the draw that brought it, which may have been a whole batch


class Stratum(NamedTuple):
    """The estimate from the data of one rank."""

    weight: float
    value: float
    variance: float
    freedom: float  # the degrees of freedom behind the variance
    probe_variance: float = 0.0  # the part that more probes would remove
    endless_variance: float = 0.0  # were the data set itself a sample of endless data


def estimate_of(columns: Columns, share: float, totals: tuple[float, float] | None) -> Stratum:
    """``share`` is ``f``, and ``totals`` are ``A`` and ``W``. Without them, ``a = w``."""
    weights, values, variances, guesses, chances, draws = columns
    expanded = (guesses / chances).sum().item()
    guessed, weight = totals or (expanded, expanded)
    if not (weight and expanded):
        return Stratum(0.0, 0.0, 0.0, math.inf)
    ratio = (values / chances).sum().item() / expanded
    value = ratio * guessed / weight
    # Without a second probe, all that the guess misses may be the probe's.
    misses, deviations = values - ratio * guesses, values - value * weights
    is_known = ~variances.isnan()

    def scatter(groups: Tensor, share: float) -> tuple[float, float]:
        """The variance and its freedom, if these groups of columns were drawn independently."""
        count = groups.bincount()
        miss, deviation, probes, chance, unknown = (
            groups.bincount(each)[count > 0]
            for each in (
                misses,
                deviations,
                variances.nan_to_num(),
                chances,
                1.0 - is_known.double(),
            )
        )
        chance, size = chance / count[count > 0], len(chance)
        probes = torch.where(unknown > 0, miss.square(), probes)
        terms = (1 - chance) * (miss / chance).square() + (1 - share) * deviation.square() / chance
        is_all = share == 1 and bool((chance == 1).all() & is_known.all())
        if size < 2 and not is_all:
            return math.inf, 1.0
        terms = terms * (size / max(size - 1, 1)) + share * probes / chance
        total, squares = terms.sum().item(), terms.square().sum().item()
        # Where a few columns make up the variance, it rests on those few.
        freedom = min(max(size - 1, 1), 2 * total**2 / squares) if squares else math.inf
        return total / weight**2, freedom

    apart = (weights + guesses > 0).cumsum(0).sub_(1).clamp_min_(0)  # empty columns do not count
    variance, freedom = scatter(apart, share)
    if draws.unique().numel() < len(draws):
        together, few = scatter(draws, share)
        if together > _CLUSTERED * variance:
            variance, freedom = together, few
        variance = max(variance, together)
    of_probes = (variances.nan_to_num(nan=math.inf) / chances.square()).sum().item() / weight**2
    return Stratum(weight, value, variance, freedom, of_probes, scatter(apart, 0.0)[0])


def combined(strata: Sequence[Stratum]) -> Stratum:
    """The estimate from the data of all ranks, with its variances widened by Student's law."""
    weight = sum(each.weight for each in strata)
    shares = [(each.weight / weight, each) for each in strata if each.weight]
    variance = sum(share**2 * each.variance for share, each in shares)
    spread = sum((share**2 * each.variance) ** 2 / each.freedom for share, each in shares)
    freedom = variance**2 / spread if 0 < spread < math.inf else math.inf
    widening = float(stdtrit(freedom, _LEVEL) / ndtri(_LEVEL)) ** 2 if freedom < math.inf else 1.0
    return Stratum(
        weight,
        sum(share * each.value for share, each in shares),
        widening * variance,
        freedom,
        widening * sum(share**2 * each.probe_variance for share, each in shares),
        widening * sum(share**2 * each.endless_variance for share, each in shares),
    )
