"""Conjugate gradients, on the device of their vectors."""

import math
from dataclasses import dataclass

import torch
from torch import Tensor

from ..curvature.hessian import Product
from ..support.progress import progress


def conjugate_gradients(
    transpose: Product,
    apply: Product,
    target: Tensor,
    start: Tensor | None,
    preconditioner: Tensor | None,
    goal: float | None,
    budget: int,
) -> tuple[Tensor, Tensor, int, bool]:
    """Solve ``A Aᵀ c = target``, until ``Aᵀ c`` is within about ``goal``, or else a hundredth.

    Returns ``c``, ``Aᵀ c``, the products spent, and whether the goal was met. The steps are
    orthogonal in ``Aᵀ c``, so the length of the recent ones measures the error.
    """
    solution = torch.zeros_like(target) if start is None else start
    result = transpose(solution)
    residual = target if start is None else target - apply(result)
    direction, previous, steps = torch.zeros_like(target), math.inf, []
    floor = (10 * torch.finfo(target.dtype).eps * target.norm()).item()
    for spent in range(budget):
        smoothed = residual if preconditioner is None else preconditioner @ residual
        alignment = (residual @ smoothed).item()
        if residual.norm() <= floor or alignment <= 0:
            return solution, result, spent, True
        direction, previous = smoothed + alignment / previous * direction, alignment
        change = transpose(direction)
        size = alignment / (change @ change).item() if change.any() else 0.0
        solution, result = solution + size * direction, result + size * change
        residual = residual - size * apply(change)
        steps.append(size * alignment)
        window = max(2 if preconditioner is not None else 10, len(steps) // 3)
        allowed = 1e-4 * sum(steps) if goal is None else goal**2
        if len(steps) >= window and sum(steps[-window:]) <= allowed:
            return solution, result, spent + 1, True
    return solution, result, budget, False


@dataclass(frozen=True)
class Distance:
    """The distance to the manifold. If not ``converged``, ``value`` is a lower bound."""

    value: float
    converged: bool
    iterations: int

    def __float__(self) -> float:
        return self.value

    def __str__(self) -> str:
        return f"{self.value:.6g}" if self.converged else f"at least {self.value:.6g}"


def step_length(product: Product, gradient: Tensor, rtol: float, budget: int) -> Distance:
    """``‖G⁺ gradient‖``. The iterates grow in length, so a solve cut short is a lower bound."""
    scale = gradient.norm().item()
    if scale == 0:
        return Distance(0.0, True, 0)
    floor = 10 * torch.finfo(gradient.dtype).eps
    # In place, as a fresh vector of a large model costs more to allocate than to compute.
    residual, direction = gradient / scale, gradient / scale
    step, power, largest, lengths = torch.zeros_like(gradient), 1.0, 0.0, [0.0]
    with progress("distance", budget) as bar:
        for iteration in range(1, budget + 1):
            image = product(direction)
            curvature, length = (direction @ image).item(), (direction @ direction).item()
            largest = max(largest, curvature / length)
            if curvature <= floor * largest * length:
                # What is left of the gradient lies where G is zero: rounding, if it is small.
                return Distance(scale * lengths[-1], power <= floor, iteration)
            step.add_(direction, alpha=power / curvature)
            residual.sub_(image, alpha=power / curvature)
            previous, power = power, (residual @ residual).item()
            direction.mul_(power / previous).add_(residual)
            lengths.append(step.norm().item())
            has_settled = lengths[-1] - lengths[2 * iteration // 3] <= rtol * lengths[-1]
            # A length can also rest for a while before a small eigenvalue is found.
            if power <= floor**2 or (has_settled and power <= floor):
                return Distance(scale * lengths[-1], True, iteration)
            bar.update()
    return Distance(scale * lengths[-1], False, budget)
