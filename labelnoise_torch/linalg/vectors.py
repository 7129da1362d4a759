"""Flat vectors, and matrices that are known only by their products with them."""

from collections.abc import Callable
from dataclasses import dataclass

import torch
from torch import Tensor

# A symmetric matrix, as its product with a vector. Where said, also with each row of a matrix.
Product = Callable[[Tensor], Tensor]


def sums_by_piece(vector: Tensor, sizes: list[int]) -> Tensor:
    """From ``(sum(sizes), ...)`` to ``(len(sizes), ...)``."""
    return torch.stack([piece.sum(0) for piece in vector.split(sizes)])


@dataclass(frozen=True)
class Space:
    """Where vectors lie. Each process may hold only a part of each vector. ``total`` then adds a
    tensor up over the processes, and ``size`` is the length of a whole vector."""

    total: Callable[[Tensor], Tensor] = lambda tensor: tensor
    size: int | None = None

    def norm(self, vector: Tensor) -> Tensor:
        return vector.norm() if self.size is None else self.total(vector.norm().square()).sqrt()


WHOLE = Space()
