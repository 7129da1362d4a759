"""Descend as gradient flow does, at about the speed of L-BFGS.

L-BFGS alone finds a minimiser, but strays sideways on its way, and on networks it ends up to 70%
further off than the flow. So it solves implicit Euler steps of the flow here, each of which
minimises ``f(y) + ‖y − anchor‖² / 2h``. The time steps ``h`` grow geometrically.
"""

import math
from collections.abc import Callable, Iterator

import torch
from torch import Tensor

from .lbfgs import Lbfgs
from .vectors import resolution

_GROWTH = 1.5  # of the time step. At 2, the path strays twice as far from the flow's
# A time step is solved once its equation is missed by less than the speed, or after so many moves.
_MOVES_IN_A_STEP = 20
# A move is accepted if it gains this share of what its slope promised (Armijo's condition).
_SUFFICIENT_GAIN = 1e-4
# A rejected move is cut to the minimum of a parabola, within these shares of itself.
_CUTS, _MOST_CUTS = (0.1, 0.5), 8
_PROBE = 1e-4  # against the size of the point: the trial that finds the first time step


class Descent:
    """``function`` returns a value, which may be infinite, and a gradient.

    Iterating evaluates it once, and yields whether the ``point`` has moved there. It ends when no
    lower point can be found. ``heading`` is the direction of the last time step, ``slope``
    the mean slope along it, and ``sharpest`` the largest curvature that was met.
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
            length = (step := self.point - self._anchor).norm().item()
            if self._slopes().norm() < self._pull * length or self._moves >= _MOVES_IN_A_STEP:
                self.heading = step / (length or 1.0)
                self.slope = -((self.gradient + self._anchor_gradient) @ self.heading).item() / 2
                self._anchor, self._anchor_gradient, self._moves = self.point, self.gradient, 0
                self._pull /= _GROWTH

    def _probe(self) -> None:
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
        slopes, pull = self._slopes(), self._pull
        move = (
            -self._memory.solve(slopes, pull) if self._memory else slopes / -(pull + self.sharpest)
        )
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
