"""Conjugate gradients, on the device of their vectors."""

import math
from collections.abc import Iterator

import torch
from torch import Tensor

from .vectors import Product, resolution


class ConjugateGradients:
    """Solves ``M solution = target`` for a positive semi-definite ``M``, one step at a time.

    Iterating takes steps, and the caller decides when the ``solution`` is good enough. Each step
    yields its squared length under ``M``. The steps are orthogonal under ``M``, so the recent ones
    measure the error that is left. They end when only rounding is left of the ``residual``, or
    when what is left lies where ``M`` is zero.
    """

    def __init__(
        self,
        product: Product,
        target: Tensor,
        start: Tensor | None = None,
        preconditioner: Tensor | None = None,
    ) -> None:
        self._product, self._preconditioner = product, preconditioner
        self._length = target.norm().item()
        self.solution = torch.zeros_like(target) if start is None else start.clone()
        self.residual = target.clone() if start is None else target - product(start)
        self.largest = 0.0  # eigenvalue, as far as the steps have shown it

    def __iter__(self) -> Iterator[float]:
        residual, floor = self.residual, resolution(self.solution)
        direction, previous = torch.zeros_like(residual), math.inf
        while True:
            smoothed = residual if self._preconditioner is None else self._preconditioner @ residual
            alignment = (residual @ smoothed).item()
            if residual.norm() <= floor * self._length or alignment <= 0:
                return
            # In place, as a fresh vector of a large model costs more to allocate than to compute.
            direction.mul_(alignment / previous).add_(smoothed)
            image, previous = self._product(direction), alignment
            curvature, length = (direction @ image).item(), (direction @ direction).item()
            self.largest = max(self.largest, curvature / length)
            if not curvature > floor * self.largest * length:
                return
            self.solution.add_(direction, alpha=alignment / curvature)
            residual.sub_(image, alpha=alignment / curvature)
            yield alignment**2 / curvature
