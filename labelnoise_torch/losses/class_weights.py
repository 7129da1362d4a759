"""The mean of a cross-entropy with class weights, whose divisor moves with the labels.

The loss is ``Σᵢ w(yᵢ) ℓᵢ / S`` with ``S = Σᵢ w(yᵢ)``. As ``1 / S = ∫ exp(−t S) dt`` and the labels
are independent, its mean needs only ``φᵢ(t) = E exp(−t w(yᵢ))``:

    E[1 / S | yᵢ = k] = ∫ exp(−t wₖ) Π_{j ≠ i} φⱼ(t) dt
"""

import torch
from torch import Tensor

from .laws import widest

# Equal steps in log t, between ends beyond which lies less than 1e-13 of the integral.
_NODES, _FIRST, _LAST = 160, 1e-13, 40.0


def inverse_divisors(chances: Tensor, counts: Tensor, weight: Tensor) -> tuple[Tensor, Tensor]:
    """``E[1 / S | yᵢ = k]`` for each group and class, and ``E[1 / S]``.

    ``counts[g]`` labels have the ``chances[g]`` of each class. Draws with ``S = 0`` count as zero.
    """
    dtype, wide = chances.dtype, widest(chances)
    chances, counts, weight = (each.to(wide) for each in (chances, counts, weight))
    low = (_FIRST / (counts.sum().clamp_min(1) * weight.max())).log()
    high = (_LAST / torch.where(weight > 0, weight, weight.max()).min()).log()
    step = (high - low) / (_NODES - 1)
    t = (low + step * torch.arange(_NODES, device=weight.device)).exp()
    decays = (-t[:, None] * weight).exp()
    logs = (chances @ decays.T).clamp_min(torch.finfo(wide).tiny).log()
    total = counts @ logs
    given = ((total - logs).clamp_max(0).exp() * (step * t)) @ decays
    return given.to(dtype), ((total.exp() - total[-1].exp()) @ (step * t)).to(dtype)
