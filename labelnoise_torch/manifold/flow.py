"""Gradient flow, which is stiff, by an exponential integrator that needs only products with ``H``.

The scheme is exprb43 of Hochbruck, Ostermann and Schweitzer. It is exact for a quadratic loss, so
near the manifold its steps grow geometrically.
"""

import math
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass

import torch
from torch import Tensor

from ..linalg.lanczos import Lanczos
from ..linalg.relaxation import phi
from ..linalg.step_control import step_factor
from ..linalg.vectors import Product
from ..objective import ObjectiveSpec, hessian
from ..support.progress import progress
from .errors import AssumptionError

_BASIS_NUMBERS, _LARGEST_BASIS = 2**24, 150
ESCAPE = 1e6  # a path this many times further out than its start has diverged
_ORDER = 4
_FIRST_STEP = 0.1  # against the time in which the stiffest direction of the gradient decays
# The most that a step may grow: freely, and after the Krylov basis has been too short for it.
_GROWTH, _GROWTH_AT_CAPACITY = 5.0, 1.4
_CUT_AT_CAPACITY = 0.7  # gentle, as the basis is reused and so a retry is free
_RETRIES = 60
_STIFF = 1e4  # times the decay time of the stiffest direction: the Krylov basis is then too short
_POINT_ROUNDINGS = 4
# A stiff direction comes to rest before a flat one has moved, which one long step cannot tell.
_QUIET_STEPS = 3
# A tenth of the way before its end, a parabola has a tenth of its first slope, and a quartic a
# thousandth. An exponential tail has far less.
_MARGIN, _FADED = 0.1, 1e-4


class _Exponentials:
    """``h φₖ(−hH) v``, for one vector ``v``."""

    def __init__(self, product: Product, v: Tensor) -> None:
        capacity = max(20, min(_LARGEST_BASIS, _BASIS_NUMBERS // len(v)))
        self._krylov, self._length = Lanczos(product, v, capacity), v.norm().item()
        self._zero = torch.zeros_like(v)

    def _coordinates(self, order: int, step: float) -> Tensor:
        values, vectors = self._krylov.ritz()
        return vectors @ (phi(order, -step * values) * vectors[0]) * (step * self._length)

    def reach(self, order: int, step: float, tolerance: float) -> bool:
        """Grow the basis until a step of this size is accurate, if it can be."""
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
        return (
            self._krylov.lift(self._coordinates(order, step)) if self._krylov.size else self._zero
        )


class Rescaled:
    """The loss in the variables ``x / √S``, whose gradient flow is ``−S ∇L``."""

    def __init__(self, objective: ObjectiveSpec, scales: Tensor | None) -> None:
        self._objective, self.root = objective, 1.0 if scales is None else scales.sqrt()

    def gradient(self, point: Tensor) -> Tensor:
        return self.root * self._objective.gradient(self.root * point)

    @contextmanager
    def at(self, point: Tensor) -> Iterator[tuple[Tensor, Product]]:
        """The gradient, and the product with the Hessian."""
        with self._objective.at(self.root * point) as loss:
            product = hessian(loss)
            yield self.root * loss.gradient(), lambda v: self.root * product(self.root * v)


@dataclass(frozen=True)
class FlowEnd:
    point: Tensor
    is_finished: bool
    steps: int
    description: str


def gradient_flow(
    objective: ObjectiveSpec,
    start: Tensor,
    duration: float,
    rtol: float,
    max_steps: int,
    is_close_enough: Callable[[Tensor, bool], bool] | None = None,
    scales: Tensor | None = None,
) -> FlowEnd:
    """Follow ``−S ∇L`` for ``duration``, which may be infinite, or until ``is_close_enough``,
    which is given the point and whether the flow has turned stiff.

    ``rtol`` bounds the error of each step against the distance moved. All the data has to be on
    this rank, as a step that meets an infinite loss is retried.
    """
    rescaled = Rescaled(objective, scales)
    root, start = rescaled.root, start / rescaled.root
    x, time, step, scale = start, 0.0, math.nan, 1 + start.norm().item()
    rounding, description = _POINT_ROUNDINGS * torch.finfo(x.dtype).eps * scale, ""
    changes = [math.inf]
    with progress("gradient flow", unit=" steps") as bar:
        for steps in range(max_steps):
            with rescaled.at(x) as (gradient, product):
                slope = gradient.norm().item()
                description = f"at time {time:.3g}, ‖x‖ is {x.norm():.3g} and ‖∇L‖ is {slope:.3g}"
                if time >= duration or slope == 0:
                    return FlowEnd(root * x, True, steps, description)
                if not steps:
                    stiffness = max(product(gradient / slope).norm().item(), slope / scale)
                    step = _FIRST_STEP / stiffness
                if slope <= rounding * stiffness and math.isinf(duration):
                    return FlowEnd(root * x, True, steps, description)
                moved = (x - start).norm().item()
                tolerance = rtol * max(moved, slope / stiffness) + rounding
                following, taken, step = _advance(
                    rescaled, x, gradient, product, min(step, duration - time), tolerance
                )
            change, x = (following - x).norm().item(), following
            if not x.norm() < ESCAPE * scale or time + taken == time:
                raise AssumptionError(
                    f"Gradient flow diverges: {description}, and growing. "
                    "Check that the loss is bounded below, and start nearer to a minimiser."
                )
            time = duration if taken >= duration - time else time + taken
            bar.update()
            # A step as long as all before it has changed nothing.
            is_quiet = change <= tolerance and 2 * taken >= time
            is_slowing = change <= max(changes[-1], rounding)
            changes = [*changes, change] if is_quiet and is_slowing else [change]
            has_settled = math.isinf(duration) and len(changes) > _QUIET_STEPS
            is_stiff = time * stiffness > _STIFF
            if has_settled or (is_close_enough and is_close_enough(root * x, is_stiff)):
                return FlowEnd(root * x, True, steps + 1, description)
    return FlowEnd(root * x, time >= duration, max_steps, description)


def _advance(
    objective: Rescaled,
    x: Tensor,
    gradient: Tensor,
    product: Product,
    step: float,
    tolerance: float,
) -> tuple[Tensor, float, float]:
    """One accepted step: the new point, the size taken, and the size to try next."""

    def defect(point: Tensor) -> _Exponentials:
        """What the linearised flow misses at ``point``."""
        if not point.isfinite().all():
            raise FloatingPointError
        there = objective.gradient(point)
        return _Exponentials(product, gradient + product(point - x) - there)

    linear, growth = _Exponentials(product, -gradient), _GROWTH
    for _ in range(_RETRIES):
        error = math.inf
        if not linear.reach(1, step, tolerance):
            step, growth = _CUT_AT_CAPACITY * step, _GROWTH_AT_CAPACITY
            continue
        try:
            straight = x + linear(1, step)
            half = defect(x + linear(1, step / 2))
            if half.reach(3, step, tolerance / 16):
                full = defect(straight + half(1, step))
                if full.reach(3, step, tolerance / 2):
                    fourth = 12 * full(4, step) - 48 * half(4, step)
                    error = fourth.norm().item() / tolerance
        except FloatingPointError:
            pass  # a shorter step may stay where the loss is finite
        factor = step_factor(error, _ORDER, growth)
        if error <= 1:
            point = straight + 16 * half(3, step) - 2 * full(3, step) + fourth
            return point, step, step * factor
        step, growth = step * factor, 1.0
    return x, 0.0, step


def has_faded_out(objective: ObjectiveSpec, start: Tensor, end: Tensor) -> bool:
    """Whether a descent stopped only because its gradient faded, as on a loss that falls for ever.

    Short of a true minimiser there is still a slope, or else the loss rises again behind it.
    """
    margin = _MARGIN * (end - start)
    if not objective.gradient(end - margin).norm() < _FADED * objective.gradient(start).norm():
        return False
    there, beyond, first = (objective.loss(x) for x in (end, end + margin, start))
    return bool(beyond - there <= torch.finfo(end.dtype).eps * (first.abs() + there.abs()))
