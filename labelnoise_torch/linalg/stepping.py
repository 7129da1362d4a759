"""Integration with adaptive steps: the loop, and the formulas from which steppers are built.

A stepper tries a step of size ``h``, and estimates its error ``e`` in units of its tolerance.
The step is accepted if ``e ≤ 1``. Either way, the next size is

    h ← 0.9 h e^(−1 / order)

The state that is integrated belongs to the stepper, so it may have any shape.
"""

import math
from abc import ABC, abstractmethod
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Generic, TypeVar

import numpy as np
import torch
from torch import Tensor

State = TypeVar("State")
Weights = tuple[float, ...]

_SAFETY = 0.9  # aims a little under the tolerance, so that few steps are rejected
_DEEPEST_CUT = 0.15  # further out, the estimate of the error cannot be trusted
_CUT_AFTER_FAILURE = 0.3  # where there is no estimate at all
_MOST_REJECTIONS = 60  # in a row: the step has then shrunk by many orders of magnitude


class Stepper(ABC, Generic[State]):
    """A method of integration, for ``adaptive_steps``. It stands at ``time``, and will try a step
    of the size ``step``. A method needs ``attempt`` and ``accept``; the rest has defaults."""

    order: int  # the estimate of the error grows as the step to this power
    growth: float  # the most that a step may grow over the last one
    longest = math.inf
    rejects = True  # whether a step beyond the tolerance is taken again

    def __init__(self, time: float, step: float) -> None:
        self.time, self.step, self.has_stopped = time, step, False

    @abstractmethod
    def attempt(self, step: float) -> tuple[float, State | None]:
        """Try a step without moving. Returns its error over the tolerance and the state at its
        end, or an infinite error and ``None`` if it has failed."""

    @abstractmethod
    def accept(self, state: State, step: float) -> None:
        """Move to the state that ``attempt`` has just returned. ``time`` has moved already."""

    def choose_step(self, remaining: float) -> float:
        """The size to try, with this much time left."""
        return min(self.step, self.longest, remaining)

    def next_step(self, step: float, error: float) -> float:
        """The size that should follow an attempt with this error."""
        if not math.isfinite(error):
            return step * _CUT_AFTER_FAILURE
        if not error:
            return step * self.growth
        return step * min(max(_SAFETY * error ** (-1 / self.order), _DEEPEST_CUT), self.growth)

    def is_stuck(self) -> bool:
        """After a rejection: whether the step has become too short to be worth a try."""
        return self.time + self.step == self.time

    def give_up(self) -> None:
        """No step from here can be accepted."""
        self.has_stopped = True


def adaptive_steps(stepper: Stepper[State], end: float = math.inf) -> Iterator[float]:
    """Advance the stepper, and yield the size of each step that is accepted.

    The last step lands on ``end``, unless the stepper stops before. The caller may leave the loop
    after any step, and take it up later with another call.

    >>> class Decay(Stepper):  # y' = −y by Heun's method, whose error is judged by Euler's
    ...     order, growth, y = 2, 5.0, 1.0
    ...     def attempt(self, step):
    ...         return self.y * step**2 / 2 / 1e-5, self.y * (1 - step + step**2 / 2)
    ...     def accept(self, state, step):
    ...         self.y = state
    >>> decay = Decay(time=0.0, step=1.0)
    >>> steps = list(adaptive_steps(decay, end=1.0))
    >>> print(decay.time, f"{decay.y:.4f}")
    1.0 0.3679
    """
    rejections = 0
    while stepper.time < end and not stepper.has_stopped:
        remaining = end - stepper.time
        step = stepper.choose_step(remaining)
        error, state = stepper.attempt(step)
        if stepper.has_stopped:
            return
        stepper.step = stepper.next_step(step, error)
        if state is not None and (error <= 1 or not stepper.rejects):
            stepper.time = end if step >= remaining else stepper.time + step
            stepper.accept(state, step)
            rejections = 0
            yield step
        else:
            rejections += 1
            if rejections == _MOST_REJECTIONS or stepper.is_stuck():
                stepper.give_up()
        del state  # which may be large, before the next is made


def combine(weights: Sequence[float], vectors: Sequence[Tensor]) -> Tensor:
    """``Σ weightᵢ vectorᵢ``."""
    total = torch.zeros_like(vectors[0])
    for weight, vector in zip(weights, vectors, strict=True):
        total.add_(vector, alpha=weight)
    return total


@dataclass(frozen=True)
class Tableau:
    """An embedded Runge-Kutta pair whose last slope is the first of the next step.

    With the slopes ``k`` so far, the next one is taken at ``y + h Σ stageᵢ kᵢ``. The point of the
    last stage is the end of the step, and its error is about ``h Σ errorᵢ kᵢ``.
    """

    order: int
    stages: tuple[Weights, ...]
    error: Weights
    dense: Weights  # what its interpolant adds to Hermite's cubic

    @property
    def nodes(self) -> list[float]:
        """The time of each slope, as a share of the step."""
        return [0.0, *map(sum, self.stages)]

    @property
    def stage_errors(self) -> list[float]:
        """For the point of each slope, the coefficient of its error of second order."""
        nodes, errors = self.nodes, []
        for weights, node in zip(((), *self.stages), nodes, strict=True):
            errors.append(sum(a * c for a, c in zip(weights, nodes, strict=False)) - node**2 / 2)
        return errors

    def interpolate(
        self, start: Tensor, end: Tensor, step: float, slopes: list[Tensor], share: float
    ) -> Tensor:
        """The point at this ``share`` of a step from ``start`` to ``end``."""
        change = end - start
        first = step * slopes[0] - change
        dense = (1 - share) * step * combine(self.dense, slopes)
        inner = change - step * slopes[-1] - first + dense
        return start + share * (change + (1 - share) * (first + share * inner))


BOGACKI_SHAMPINE = Tableau(
    order=3,
    stages=((1 / 2,), (0, 3 / 4), (2 / 9, 1 / 3, 4 / 9)),
    error=(-5 / 72, 1 / 12, 1 / 9, -1 / 8),
    dense=(0, 0, 0, 0),
)

DORMAND_PRINCE = Tableau(
    order=5,
    stages=(
        (1 / 5,),
        (3 / 40, 9 / 40),
        (44 / 45, -56 / 15, 32 / 9),
        (19372 / 6561, -25360 / 2187, 64448 / 6561, -212 / 729),
        (9017 / 3168, -355 / 33, 46732 / 5247, 49 / 176, -5103 / 18656),
        (35 / 384, 0, 500 / 1113, 125 / 192, -2187 / 6784, 11 / 84),
    ),
    error=(71 / 57600, 0, -71 / 16695, 71 / 1920, -17253 / 339200, 22 / 525, -1 / 40),
    dense=(
        -12715105075 / 11282082432,
        0,
        87487479700 / 32700410799,
        -10690763975 / 1880347072,
        701980252875 / 199316789632,
        -1453857185 / 822651844,
        69997945 / 29380423,
    ),
)


def backward_differences(
    history: Sequence[tuple[float, Tensor]], end: float
) -> tuple[Tensor, float, Tensor, float]:
    """The backward differentiation formula for a step to ``end``, as ``(base, rate, guess, gain)``.

    ``history`` holds ``(time, point)``, latest first, and the order is one less than its length.
    The new point solves ``rate · (y − base) = y'(end)``. Newton's method can start at ``guess``,
    and the error of the step is about ``gain · ‖y − guess‖``.
    """
    times, points = zip(*history, strict=True)
    order = max(len(history) - 1, 1)
    rate, *others = _polynomial_weights((end, *times[:order]), end, derivative=1)
    base = combine(others, points[:order]) / -rate
    guess = combine(_polynomial_weights(times, end, derivative=0), points)
    return base, rate, guess, 1 / (rate * (end - times[-1]))


def _polynomial_weights(nodes: Sequence[float], at: float, derivative: int) -> list[float]:
    """They give the value, or the slope, of the polynomial through some values at the ``nodes``."""
    powers = np.vander(np.subtract(nodes, at), increasing=True).T
    return np.linalg.solve(powers, np.eye(len(nodes))[derivative]).tolist()
