"""Exponential integrators, which solve the stiff, linear part of an equation exactly.

For ``y' = −H y + g(t)`` and a polynomial ``g``, a step of size ``h`` is a sum of terms
``h φₖ(−hH) v``, with ``φₖ(z) = Σⱼ zʲ / (j + k)!``. Points and ``v`` have the shape ``(D,)``.
"""

import math
from collections.abc import Callable, Sequence

import torch
from torch import Tensor

from .lanczos import Lanczos
from .stepping import Stepper
from .vectors import Product

_SERIES_TERMS = 18  # 1 / 18! is below the rounding of float64
# A Krylov basis has as many vectors as fit in these numbers, within these limits.
_BASIS_NUMBERS, _SMALLEST_BASIS, _LARGEST_BASIS = 2**24, 20, 150
# The most that a step may grow: freely, and after the Krylov basis has been too short for it.
_GROWTH, _GROWTH_AT_CAPACITY = 5.0, 1.4
_CUT_AT_CAPACITY = 0.7  # gentle, as the basis is reused and so a retry is free


def phi(order: int, z: Tensor) -> Tensor:
    """``φₖ(z)`` for a vector on the CPU. Near zero the recurrence cancels, so it is a series."""
    value = z.exp()
    for k in range(order):
        value = (value - 1 / math.factorial(k)) / z
    powers = torch.arange(_SERIES_TERMS, dtype=z.dtype, device="cpu")
    series = (z[:, None].clamp(-1, 1) ** powers / (powers + order + 1).lgamma().exp()).sum(1)
    return torch.where(z.abs() < 1, series, value)


def relaxation_weights(
    stiffness: float, nodes: Sequence[float], errors: Sequence[float]
) -> list[float]:
    """Weights that integrate ``v' = k (d − v)``, where ``stiffness`` is ``k`` times the step.

    They give ``v`` at the last of up to four ``nodes``, which are shares of a step from 0. The
    first weight is that of ``v`` at 0, and the others are those of ``d`` at each node. They are
    exact for a ``d`` that is a parabola, or with two nodes a line. A fourth node serves to cancel
    an error in ``d`` that is in proportion to ``errors``.
    """
    end, powers = nodes[-1], range(min(len(nodes), 3))
    z = torch.tensor([-stiffness * end], dtype=torch.float64, device="cpu")
    rows = [[node**power for node in nodes] for power in powers]
    moments = [
        math.factorial(power) * stiffness * end ** (power + 1) * phi(power + 1, z).item()
        for power in powers
    ]
    if len(nodes) > len(rows):
        rows, moments = [*rows, list(errors)], [*moments, 0.0]
    return [z.exp().item(), *torch.linalg.solve(z.new_tensor(rows), z.new_tensor(moments)).tolist()]


class _PhiProducts:
    """``h φₖ(−hH) v`` for one vector ``v``, from a Krylov basis that serves all ``h`` and ``k``."""

    def __init__(self, product: Product, v: Tensor) -> None:
        capacity = max(_SMALLEST_BASIS, min(_LARGEST_BASIS, _BASIS_NUMBERS // len(v)))
        self._krylov, self._length = Lanczos(product, v, capacity), v.norm().item()
        self._zero = torch.zeros_like(v)

    def _coordinates(self, order: int, step: float) -> Tensor:
        values, vectors = self._krylov.ritz()
        return vectors @ (phi(order, -step * values) * vectors[0]) * (step * self._length)

    def reach(self, order: int, step: float, tolerance: float) -> bool:
        """Grow the basis until a step of this size is accurate. Returns whether it could."""
        krylov = self._krylov
        while not krylov.is_invariant:
            if krylov.size:
                last = abs(self._coordinates(order + 1, step)[-1].item())
                if step * krylov.residual * last <= tolerance:
                    break
            if krylov.size == krylov.capacity:
                return False
            krylov.grow(max(4, krylov.size // 4))
        return True

    def __call__(self, order: int, step: float) -> Tensor:
        if not self._krylov.size:
            return self._zero
        return self._krylov.lift(self._coordinates(order, step))


class ExponentialStepper(Stepper[Tensor]):
    """Gradient flow, ``y' = −gradient(y)``, by exprb43 of Hochbruck, Ostermann and Schweitzer.

    It needs only products with the Hessian. It is exact for a quadratic loss, so near a minimiser
    its steps grow geometrically. Call ``linearise`` before each step. ``gradient`` may raise
    ``FloatingPointError``, which rejects the step.
    """

    order = 4

    def __init__(self, gradient: Callable[[Tensor], Tensor], start: Tensor) -> None:
        super().__init__(0.0, math.inf)
        self._gradient_at, self.point = gradient, start

    def linearise(self, gradient: Tensor, product: Product, tolerance: float) -> None:
        """Give the gradient and the Hessian at ``point``, and the error allowed in a step."""
        self._gradient, self._product, self._tolerance = gradient, product, tolerance
        self._linear, self.growth = _PhiProducts(product, -gradient), _GROWTH

    def _defect(self, point: Tensor) -> _PhiProducts:
        """Of what the linearised flow misses at ``point``."""
        if not point.isfinite().all():
            raise FloatingPointError
        there = self._gradient_at(point)
        linearised = self._gradient + self._product(point - self.point)
        return _PhiProducts(self._product, linearised - there)

    def attempt(self, step: float) -> tuple[float, Tensor | None]:
        linear, tolerance = self._linear, self._tolerance
        self._is_at_capacity = not linear.reach(1, step, tolerance)
        if self._is_at_capacity:
            return math.inf, None
        try:
            straight = self.point + linear(1, step)
            half = self._defect(self.point + linear(1, step / 2))
            if not half.reach(3, step, tolerance / 16):
                return math.inf, None
            full = self._defect(straight + half(1, step))
            if not full.reach(3, step, tolerance / 2):
                return math.inf, None
        except FloatingPointError:  # a shorter step may stay where the loss is finite
            return math.inf, None
        fourth = 12 * full(4, step) - 48 * half(4, step)
        point = straight + 16 * half(3, step) - 2 * full(3, step) + fourth
        return fourth.norm().item() / tolerance, point

    def next_step(self, step: float, error: float) -> float:
        if self._is_at_capacity:
            self.growth = _GROWTH_AT_CAPACITY
            return step * _CUT_AT_CAPACITY
        following = super().next_step(step, error)
        self.growth = 1.0  # after a rejection, and until the next linearisation
        return following

    def accept(self, state: Tensor, step: float) -> None:
        self.point = state
        del self._linear, self._product  # which hold a basis and a graph
