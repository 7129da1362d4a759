"""L-BFGS's picture of a Hessian, which can be shifted by a multiple of the identity."""

import torch
from torch import Tensor

from .vectors import resolution

# A long memory pays on networks, whose spectrum is wide. A large model gets a shorter one.
_LONGEST, _NUMBERS, _SHORTEST = 100, 2**25, 4


def memory_size(parameters: int) -> int:
    return max(min(_LONGEST, _NUMBERS // parameters), _SHORTEST)


class Lbfgs:
    """The latest steps, each with the change of the gradient along it."""

    def __init__(self, like: Tensor) -> None:
        size = memory_size(len(like))
        self._steps, self._changes = like.new_empty(2, size, len(like))
        # The inner products of each step with later changes, and with later steps.
        self._products = torch.zeros(2, size, size, dtype=torch.float64, device="cpu")
        self._count, self._stiffness = 0, 0.0

    def __bool__(self) -> bool:
        return self._count > 0

    def add(self, step: Tensor, change: Tensor) -> None:
        """A step along which the function is not convex is left out."""
        length = step.norm()
        step, change = step / length, change / length
        stiffness = change.norm().item()
        if not (step @ change).item() > resolution(step) * stiffness:
            return
        place, self._stiffness = self._count % len(self._steps), stiffness
        self._steps[place], self._changes[place] = step, change
        self._count += 1
        steps = self._steps[: self._count]
        self._products[:, : len(steps), place] = torch.stack([steps @ change, steps @ step]).cpu()

    def solve(self, vector: Tensor, shift: float) -> Tensor:
        """About ``(H + shift)⁻¹ vector``. The two usual loops are two triangular solves here."""
        steps, changes = self._steps[: self._count], self._changes[: self._count]
        by_age = torch.arange(self._count - len(steps), self._count, device="cpu") % len(
            self._steps
        )
        by_place = by_age.argsort()
        products = self._products[:, by_age][:, :, by_age]
        matrix, curvature = (products[0] + shift * products[1]).triu(), products[0, -1, -1].item()
        scale = (curvature + shift) / (self._stiffness**2 + shift * (2 * curvature + shift))

        def small(values: Tensor) -> Tensor:
            return values.cpu().double()[by_age, None]

        def large(values: Tensor) -> Tensor:
            return values[by_place, 0].to(vector)

        first = torch.linalg.solve_triangular(matrix, small(steps @ vector), upper=True)
        result = scale * (vector - large(first) @ changes - shift * (large(first) @ steps))
        missed = matrix.diagonal()[:, None] * first - small(
            changes @ result + shift * (steps @ result)
        )
        return result + large(torch.linalg.solve_triangular(matrix.T, missed, upper=False)) @ steps
