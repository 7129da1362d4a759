"""Flat vectors, and matrices that are known only by their products with them."""

from collections.abc import Callable

import torch
from torch import Tensor

# A symmetric matrix, as its product with a vector. Where said, also with each row of a matrix.
Product = Callable[[Tensor], Tensor]

# A long sum is wrong by several roundings, so a result this few above zero counts as zero.
_ROUNDINGS = 10


def resolution(like: Tensor) -> float:
    """The relative size below which a product or a residual in this dtype is only rounding."""
    return _ROUNDINGS * torch.finfo(like.dtype).eps


def sums_by_piece(vector: Tensor, sizes: list[int]) -> Tensor:
    """From ``(sum(sizes),)`` to ``(len(sizes),)``."""
    return torch.stack([piece.sum() for piece in vector.split(sizes)])
