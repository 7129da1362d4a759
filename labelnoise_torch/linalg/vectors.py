"""Flat vectors, and matrices that are known only by their products with them."""

from collections.abc import Callable

import torch
from torch import Tensor

# A symmetric matrix, as its product with a vector. Where said, also with each row of a matrix.
Product = Callable[[Tensor], Tensor]


def sums_by_piece(vector: Tensor, sizes: list[int]) -> Tensor:
    """From ``(sum(sizes), ...)`` to ``(len(sizes), ...)``."""
    return torch.stack([piece.sum(0) for piece in vector.split(sizes)])
