"""The errors that come from the data and not from the probes: from the choice of examples, and
from the draws of the labels.

The trace is a ratio ``T = Σ tᵢ / Σ wᵢ`` of the examples' weighted traces and their weights. Were
the ``n`` examples a random sample, its variance would be

    n / (n − 1) · Σ (tᵢ − wᵢ T)² / (Σ wᵢ)²
"""

import math
from collections.abc import Callable, Iterable
from typing import NamedTuple

import torch
from torch import Tensor

from ..linalg.hutchinson import widened_variance
from ..objective import GROUPS, BatchLoss, ObjectiveSpec, PointLoss, Ranks
from ..per_example import Layout
from ..support.rounding import SAME_VALUE

# The probes' own scatter is taken out, but it is an estimate too, and has to leave this share.
_LEAST_SHARE = 0.25
_SUM_RTOL = 10 * SAME_VALUE  # for a sum over all the tokens of a batch


class ExampleTraces(NamedTuple):
    """For each example of a batch, or for the batch as one: its weight ``wᵢ``, its weighted trace
    ``tᵢ``, and the variance that the probes have left in that. All are float64, on the CPU."""

    weights: Tensor
    values: Tensor
    variances: Tensor

    @classmethod
    def joined(cls, batches: Iterable["ExampleTraces"]) -> "ExampleTraces":
        none = torch.zeros(0, dtype=torch.float64, device="cpu")  # a rank may have no batch
        return cls(*map(torch.cat, zip(cls(none, none, none), *batches, strict=True)))


def example_weights(batch: BatchLoss, layout: Layout) -> Tensor:
    """How the weight of a batch is shared. In a mean over tokens, longer sequences have more."""
    shares = torch.ones(layout.examples, dtype=torch.float64, device="cpu")
    if layout.examples > 1:
        call = batch.convex_calls[0]
        counted = call.term_weights * call.scale
        if counted.dim() and len(counted) % layout.examples == 0 and _is_a_ratio(batch, counted):
            shares = layout.arrange(counted).reshape(layout.examples, -1).sum(1).cpu().double()
    return batch.weight * shares / shares.sum()


def _is_a_ratio(batch: BatchLoss, counted: Tensor) -> bool:
    """Whether the loss divides by the weights of its terms, and not by a constant."""
    call = batch.convex_calls[0]
    total, largest = torch.stack([counted.sum(), call.scale.max()]).tolist()
    divisor = float(call.denominator) if call.reduction == "mean" else batch.weight
    return total > 0 and any(
        math.isclose(total, each, rel_tol=_SUM_RTOL) for each in (1, largest * divisor)
    )


def sample_stderr(
    batches: Iterable[ExampleTraces],
    ranks: Ranks,
    chances: Tensor | float = 1.0,
    weight: float | None = None,
) -> float:
    """The error from the choice of examples, widened where few, or a few large ones, make it up.

    Examples that were drawn with some ``chances`` have been divided by those, and stand for data of
    this total ``weight``.
    """
    weights, values, variances = ExampleTraces.joined(batches)
    sums = [weights, values, chances * variances, (weights > 0) / chances]
    own_weight, total, probe_variance, count = ranks.sum(torch.stack(sums).sum(1)).tolist()
    if count < 2:
        return math.nan
    weight = weight or own_weight
    squares = chances * (values - weights * (total / weight)).square()
    second, fourth = ranks.sum(torch.stack([squares.sum(), squares.square().sum()])).tolist()
    if not fourth:
        return 0.0
    variance = second * count / (count - 1)
    variance = max(variance - probe_variance, _LEAST_SHARE * variance)
    freedom = min(count - 1, 2 * second**2 / fourth)
    return math.sqrt(widened_variance(variance, freedom)) / weight


def label_variance(
    objective: ObjectiveSpec, x: Tensor, of: Callable[[PointLoss], Tensor]
) -> Tensor:
    """Where the loss is averaged over some draws of its labels: the variance of what ``of`` finds
    in it, from its scatter over the ``GROUPS`` of those draws."""
    found = []
    for group in range(GROUPS):
        with objective.on_draws(group).at(x) as loss:
            found.append(of(loss))
    return torch.stack(found).var(0) * widened_variance(1 / GROUPS, GROUPS - 1)
