"""What the integrators of the limit share."""

import math

from tqdm import tqdm

from ..manifold import HALF_THE_DIGITS, Frame, epsilon
from .dynamics import Dynamics

LOST_RANK = "the Hessian lost rank or gained it, or the manifold ended"
ESCAPED = "the path ran off to infinity"


class Stepper:
    """Paths that advance together. One that has exited stays where it stopped."""

    def __init__(self, dynamics: Dynamics, frame: Frame, time: float, bar: tqdm) -> None:
        self.dynamics, self.frame, self.time, self._bar = dynamics, frame, time, bar
        self.velocity = dynamics.velocity(frame)
        self.exit_time = [math.inf] * len(frame.x)
        self.exit_reason: list[str | None] = [None] * len(frame.x)
        self._scale = 1 + frame.x[0].norm().item()
        self._closeness = epsilon(frame.x, HALF_THE_DIGITS)

    def _pass(self, step: float) -> None:
        self.time += step
        self._bar.update(step)

    def _exit(self, path: int, reason: str) -> None:
        self.exit_time[path], self.exit_reason[path] = self.time, reason
