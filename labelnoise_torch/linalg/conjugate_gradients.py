"""Conjugate gradients, on the device of their vectors."""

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

    The steps are taken ``at_once``, and the device is waited for only after each such round.
    """

    def __init__(
        self,
        product: Product,
        target: Tensor,
        start: Tensor | None = None,
        preconditioner: Product | None = None,
        at_once: int = 1,
    ) -> None:
        self._product, self._preconditioner, self._at_once = product, preconditioner, at_once
        self._rounding = resolution(target) * target.norm()
        self.solution = torch.zeros_like(target) if start is None else start.clone()
        self.residual = target.clone() if start is None else target - product(start)
        self.largest = target.new_zeros(())  # eigenvalue, as far as the steps have shown it
        self._direction, self._alignment = torch.zeros_like(target), target.new_ones(())
        self._is_live = self.residual.norm() > self._rounding

    def _step(self) -> Tensor:
        """After the end it changes nothing, and has the length zero."""
        residual, direction = self.residual, self._direction
        smoothed = residual if self._preconditioner is None else self._preconditioner(residual)
        alignment = residual @ smoothed
        self._is_live &= alignment > 0
        # In place, as a fresh vector of a large model costs more to allocate than to compute.
        direction.mul_(torch.where(self._is_live, alignment / self._alignment, 0)).add_(smoothed)
        image, self._alignment = self._product(direction), alignment
        curvature, length = direction @ image, direction @ direction
        self.largest = self.largest.fmax(curvature / length)
        self._is_live &= curvature > resolution(residual) * self.largest * length
        size = torch.where(self._is_live, alignment / curvature, 0)
        self.solution.addcmul_(direction, size)
        residual.addcmul_(image, size, value=-1)
        self._is_live &= residual.norm() > self._rounding
        return size * alignment

    def __iter__(self) -> Iterator[float]:
        is_live = bool(self._is_live)
        while is_live:
            lengths = [self._step() for _ in range(self._at_once)]
            *steps, is_live = torch.stack([*lengths, self._is_live.to(lengths[0])]).tolist()
            yield from (step for step in steps if step > 0)
