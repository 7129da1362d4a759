"""The error that comes from the choice of examples, were they a random sample."""

import math
from collections.abc import Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from ...linalg.error_bars import widened_variance
from ...objective import BatchLoss, Ranks
from ...per_example import Layout

# The probes' own scatter is taken out, but it is an estimate too, and may not take out more.
_LEAST_SHARE = 0.25


@dataclass(frozen=True)
class Units:
    """Things that were drawn independently: the examples of a batch, or the batch as a whole.

    Each has a weight, a share of the weighted trace, and the variance that probes left in that.
    """

    weights: Tensor
    totals: Tensor
    noise: Tensor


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
        math.isclose(total, each, rel_tol=1e-4) for each in (1, largest * divisor)
    )


def sample_stderr(batches: Sequence[Units], ranks: Ranks) -> float:
    """That of a ratio of two sums, widened where few units, or a few large ones, make it up."""
    none = torch.zeros(0, dtype=torch.float64, device="cpu")
    weights, totals, noise = (
        torch.cat([none, *(getattr(each, name) for each in batches)])
        for name in ("weights", "totals", "noise")
    )
    sums = torch.stack([weights.sum(), totals.sum(), noise.sum(), (weights > 0).sum()])
    weight, total, probe_noise, count = ranks.sum(sums).tolist()
    if count < 2:
        return math.nan
    squares = (totals - weights * (total / weight)).square()
    second, fourth = ranks.sum(torch.stack([squares.sum(), squares.square().sum()])).tolist()
    if not fourth:
        return 0.0
    variance = second * count / (count - 1)
    variance = max(variance - probe_noise, _LEAST_SHARE * variance)
    freedom = min(count - 1, 2 * second**2 / fourth)
    return math.sqrt(widened_variance(variance, freedom)) / weight
