"""What "equal up to rounding" means."""

import torch
from torch import Tensor

# Two evaluations of one value agree to this in float32, whichever kernels they use.
SAME_VALUE = 1e-5
# Two routes to one derivative agree far better than this in float32, and a wrong one far worse.
SAME_DERIVATIVE = 1e-3


def epsilon(like: Tensor, power: float = 1.0) -> float:
    """The machine epsilon of this tensor's dtype, to a power: 0.5 is half of the digits."""
    return torch.finfo(like.dtype).eps ** power


def resolution(like: Tensor) -> float:
    """The relative error of one long sum, such as an entry of a matrix product."""
    return 10 * epsilon(like)


def rounding(like: Tensor) -> float:
    """The relative error of a chain of such sums, such as a gradient or an eigenvalue."""
    return 100 * epsilon(like)


def is_rounding(miss: Tensor, size: Tensor) -> bool:
    """Whether a difference is no more than the rounding of values of this ``size``."""
    return bool(miss.norm() <= rounding(miss) * size.norm())
