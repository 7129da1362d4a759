"""How small is zero: the thresholds that decide rank and fit, as powers of the machine epsilon.

The figures are for float64, in which the geometry is computed wherever the model allows it.
"""

import torch
from torch import Tensor

# The smallest ratio between the last normal eigenvalue and the first tangent one.
MINIMUM_GAP = 1e3
# The same, between the firm eigenvalues and those that vanish at an edge of the manifold.
EDGE_GAP = 1e4
# Against the top eigenvalue: a stable run needs a million steps to feel one that is below this.
SOFT = 1e-6

# 1e-11: the noise in a spectrum, at a point that is itself on the manifold only to rounding.
SPECTRUM_NOISE = 0.7
# 2e-12: a share of a sum that cannot change its trusted digits.
DISPENSABLE = 0.75
# 1e-8: a change that shows in a first derivative, and is lost to rounding in the value.
HALF_THE_DIGITS = 0.5
# 5e-7: a misfit or a singular value whose square is only a thousand roundings.
BARELY_RESOLVED = 0.4
# 2e-5: the least ratio of eigenvalues at which a Gram matrix still gives eleven digits.
GRAM_CONDITION = 0.3

# Newton's method cannot get nearer to the manifold than this many roundings of the point.
NEWTON_ROUNDINGS = 100
# The same, on a manifold that may be ill-conditioned.
SETTLED_ROUNDINGS = 1e4


def epsilon(like: Tensor, power: float = 1.0) -> float:
    return torch.finfo(like.dtype).eps ** power


def numerical_rank(values: Tensor, noise: float) -> tuple[int, float]:
    """How many of the descending ``values`` stand above their rounding ``noise``, and the ratio
    between the last of those and the first of the rest, which counts as no less than the noise."""
    floor = noise * values.abs().max().item()
    rank = int((values > MINIMUM_GAP * floor).sum())
    if rank in (0, len(values)):
        return rank, float("inf")
    return rank, values[rank - 1].item() / max(values[rank:].abs().max().item(), floor)


def firm_rank(eigenvalues: Tensor, noise: float) -> int | None:
    """How many of the descending ``eigenvalues`` are firm, if others are on their way to zero.

    Those come after a steep fall. Or else they are soft, and still stand clear of their ``noise``.
    """
    is_firm = eigenvalues > SOFT * eigenvalues[:1]
    falls = (is_firm[:-1] & (eigenvalues[:-1] > EDGE_GAP * eigenvalues[1:])).nonzero()
    if len(falls):
        return int(falls[0]) + 1
    is_resolved = bool(eigenvalues[-1] > MINIMUM_GAP * noise * eigenvalues[0])
    return int(is_firm.sum()) if is_resolved and not is_firm.all() else None


def is_negligible(part: Tensor, whole: Tensor) -> bool:
    return bool(part.norm() <= epsilon(part, HALF_THE_DIGITS) * whole.norm())
