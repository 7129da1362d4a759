"""Descend as gradient flow does, at about the speed of L-BFGS. Points have the shape ``(D,)``.

L-BFGS alone finds a minimiser, but strays sideways on its way, and on networks it ends up to 70%
further off than the flow. So it solves implicit Euler steps of the flow here, each of which is

    y ← argmin f(y) + ‖y − anchor‖² / 2h

where the anchor is the end of the step before. The time steps ``h`` grow geometrically.
"""

import math
from collections.abc import Callable, Iterator

import torch
from torch import Tensor

from ..support.rounding import resolution

# A long memory pays on networks, whose spectrum is wide. A large model gets a shorter one.
_LONGEST, _NUMBERS, _SHORTEST = 100, 2**25, 4
_GROWTH = 1.5  # of the time step. At 2, the path strays twice as far from the flow's
# A time step is solved once its equation is missed by less than the speed, or after so many moves.
_MOVES_IN_A_STEP = 20
# A move is accepted if it gains this share of what its slope promised (Armijo's condition).
_SUFFICIENT_GAIN = 1e-4
# A rejected move is cut to the minimum of a parabola, within these shares of itself.
_CUTS, _MOST_CUTS = (0.1, 0.5), 8
_PROBE = 1e-4  # against the size of the point: the move that finds the first time step


def memory_size(parameters: int) -> int:
    """How many steps L-BFGS remembers, each in two vectors of this length."""
    return max(min(_LONGEST, _NUMBERS // parameters), _SHORTEST)


class Lbfgs:
    """The estimate of a Hessian from the latest steps, each with the change of the gradient along
    it. It can be shifted by a multiple of the identity. It is false while it is empty."""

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
        numbers = torch.arange(self._count - len(steps), self._count, device="cpu")
        by_age = numbers % len(self._steps)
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
        met = small(changes @ result + shift * (steps @ result))
        missed = matrix.diagonal()[:, None] * first - met
        return result + large(torch.linalg.solve_triangular(matrix.T, missed, upper=False)) @ steps


class Descent:
    """A descent on ``function``, which returns a value, perhaps infinite, and a gradient.

    Each iteration evaluates it at one new place, and yields whether ``point`` has moved there. It
    ends when no lower point can be found. ``heading`` is the direction of the last time step,
    ``slope`` the mean slope along it, and ``sharpest`` the largest curvature that was met.
    """

    def __init__(self, function: Callable[[Tensor], tuple[float, Tensor]], start: Tensor) -> None:
        self._function, self._pull = function, 0.0  # the pull is 1 / h
        self.heading, self.slope, self.sharpest = torch.zeros_like(start), 0.0, 0.0
        self.restart(start)

    def restart(self, point: Tensor) -> None:
        """Go on with the same time step, for instance in another precision."""
        self.point = self._anchor = point
        self.value, self.gradient = self._function(point)
        self.heading = self.heading.to(point)
        self._memory, self._moves, self._anchor_gradient = Lbfgs(point), 0, self.gradient

    def __iter__(self) -> Iterator[bool]:
        if not self._pull and self.gradient.any():
            self._probe()
            yield False
        while self.gradient.any():
            before = self.point
            yield from self._search()
            if self.point is not before:
                self._moves += 1
            elif not self._memory and self._anchor is before:
                return
            else:
                self._memory, self._moves = Lbfgs(before), _MOVES_IN_A_STEP
            step = self.point - self._anchor
            length = step.norm().item()
            if self._slopes().norm() < self._pull * length or self._moves >= _MOVES_IN_A_STEP:
                self.heading = step / (length or 1.0)
                self.slope = -((self.gradient + self._anchor_gradient) @ self.heading).item() / 2
                self._anchor, self._anchor_gradient, self._moves = self.point, self.gradient, 0
                self._pull /= _GROWTH

    def _probe(self) -> None:
        """Choose the first time step from the curvature along the gradient."""
        slope, size = self.gradient.norm().item(), 1 + self.point.norm().item()
        step = self.gradient * (-_PROBE * size / slope)
        value, gradient = self._function(self.point + step)
        if math.isfinite(value):
            self._learn(step, gradient - self.gradient)
        self._pull = max(self.sharpest, slope / size)

    def _learn(self, step: Tensor, change: Tensor) -> None:
        self.sharpest = max(self.sharpest, (change.norm() / step.norm()).item())
        self._memory.add(step, change)

    def _slopes(self) -> Tensor:
        """The gradient of what this time step minimises."""
        return self.gradient + self._pull * (self.point - self._anchor)

    def _search(self) -> Iterator[bool]:
        """One move of L-BFGS, cut back until it gains enough."""
        slopes, pull = self._slopes(), self._pull
        if self._memory:
            move = -self._memory.solve(slopes, pull)
        else:
            move = slopes / -(pull + self.sharpest)
        for _ in range(_MOST_CUTS):
            point = self.point + move
            move = point - self.point
            if not (slope := (slopes @ move).item()) < 0:
                return
            value, gradient = self._function(point)
            rise = value - self.value
            if abs(rise) <= resolution(point) * abs(self.value):
                # The values have lost the difference, and the gradients still show it.
                rise = ((gradient + self.gradient) @ move).item() / 2
            rise += pull * ((self.point - self._anchor + move / 2) @ move).item()
            if rise <= _SUFFICIENT_GAIN * slope:
                self._learn(move, gradient - self.gradient)
                self.point, self.value, self.gradient = point, value, gradient
                yield True
                return
            yield False
            move = move * min(max(slope / (2 * (slope - rise)), _CUTS[0]), _CUTS[1])
