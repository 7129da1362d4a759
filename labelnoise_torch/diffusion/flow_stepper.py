"""Steps along the manifold for a limit that is deterministic: adaptive Runge-Kutta."""

import math

from torch import Tensor
from tqdm import tqdm

from ..linalg.polynomials import combine
from ..linalg.step_control import step_factor
from ..manifold import ESCAPE, AssumptionError, Frame
from .dynamics import Dynamics, NotFiniteError
from .stepper import ESCAPED, LOST_RANK, Stepper
from .tableaux import BOGACKI_SHAMPINE, DORMAND_PRINCE, Tableau

FLOW_RTOL = 1e-5

_LOW_ORDER_RTOL = 1e-3  # from here up, three stages are cheaper than six
_FIRST_MOVE = 0.05  # against the size of the point: short of where most manifolds bend
_GROWTH = 6.0
_NEAR_ENOUGH = 0.5  # of the error allowed in a step, for the last correction after it
# A flow whose step has shrunk to this share of its time has met a wall. Early on, its time counts
# as no less than the second share of the whole.
_STUCK, _EARLIEST = 1e-7, 1e-6
_FAR_OUT = 100  # a stuck path this many times further out than its start was running away
_WATCHFUL_STEP = 1 / 16  # of the whole time, where noise along the manifold may set in anywhere


class _TurnedRandomError(Exception):
    """Within the step, the noise has a part along the manifold."""


class FlowStepper(Stepper):
    """One deterministic path. ``rtol`` bounds each step's error against the distance moved.

    The ``stderr`` of a sampled drift adds up along the path, as its probes stay the same.
    """

    moments: Tensor | None = None  # Adam's v, where the path stands
    faded = 0  # the parameters whose v has all but gone
    _emphasis: Tensor | float = 1.0  # on the error of each parameter

    def __init__(
        self, dynamics: Dynamics, frame: Frame, end: float, rtol: float, bar: tqdm
    ) -> None:
        super().__init__(dynamics, frame, 0.0, bar)
        self._start, self._end, self._rtol = frame.x, end, rtol
        self._step = self._first_step()
        self._longest = end * (_WATCHFUL_STEP if dynamics.noise.may_turn_random else 1)
        self._last: tuple[Tensor, float, list[Tensor]] | None = None
        self._is_random = dynamics.noise.is_random(frame)
        self._stderr, self._drift_stderr, self._mean_stderr = 0.0, dynamics.noise.stderr, 0.0

    def _first_step(self) -> float:
        speed = self.velocity.norm().item()
        return _FIRST_MOVE * self._scale / speed if speed else self._end

    @property
    def _tableau(self) -> Tableau:
        return BOGACKI_SHAMPINE if self._rtol >= _LOW_ORDER_RTOL else DORMAND_PRINCE

    def stderr_at(self, time: float) -> float:
        """For a time that it has just advanced to."""
        return max(self._stderr - max(self.time - time, 0) * self._mean_stderr, 0)

    def advance_to(self, time: float, rounding: float) -> Tensor | None:
        """The point at ``time``, on the manifold to ``rounding``. ``None`` if the noise has turned
        tangent before then."""
        while self.time < time and self.exit_reason[0] is None:
            if self._is_random:
                return None
            self._try_step(min(self._step, self._longest, self._end - self.time))
        point = self.frame.x
        if self.time > time and self._last is not None:
            start, step, slopes = self._last
            point = self._tableau.interpolate(
                start, point, step, slopes, 1 - (self.time - time) / step
            )
        return self.frame.retract(point, max(self._closeness, rounding))[0]

    def _tolerance(self, length: float) -> float:
        """The error allowed in a step of this length from here."""
        moved = max((self.frame.x - self._start).norm().item(), length)
        return self._rtol * min(moved, self._scale) + self._closeness * self._scale

    def _try_step(self, step: float) -> None:
        x, error, failure = self.frame.x, math.inf, None
        try:
            frame, slopes = self._stages(step)
            tolerance = self._tolerance((frame.x - x).norm().item())
            errors = self._emphasis * combine(self._tableau.error, slopes)
            error = step * errors.norm().item() / tolerance
        except _TurnedRandomError:
            self._is_random = True
            return
        except AssumptionError as caught:  # a shorter step may stay where all is well
            failure = caught
        self._step = step * step_factor(error, self._tableau.order, _GROWTH)
        if error <= 1:
            self._accept(frame, slopes, step)
        elif self._step < _STUCK * max(self.time, _EARLIEST * self._end):
            if isinstance(failure, NotFiniteError):
                raise NotFiniteError(f"At slow time {self.time:.4g}: {failure}")
            self._exit(0, ESCAPED if x.norm() > _FAR_OUT * self._scale else LOST_RANK)

    def _accept(self, frame: Frame, slopes: list[Tensor], step: float) -> None:
        self.frame, self.velocity, self._last = frame, slopes[-1], (self.frame.x, step, slopes)
        before, self._drift_stderr = self._drift_stderr, self.dynamics.noise.stderr
        self._mean_stderr = (before + self._drift_stderr) / 2
        self._stderr += step * self._mean_stderr
        is_last = step == self._end - self.time
        self._pass(step)
        self.time = self._end if is_last else self.time
        if frame.x.norm() > ESCAPE * self._scale:
            self._exit(0, ESCAPED)

    def _at_stage(self, frame: Frame, stage: int, step: float) -> Frame:
        """The frame in which to take slope number ``stage``, counted from 0 at the step's start."""
        return frame

    def _stages(self, step: float) -> tuple[Frame, list[Tensor]]:
        frame, slopes = self.frame, [self.velocity]
        stages, is_bare = self._tableau.stages, not frame.holds_off_manifold
        # Between steps it is enough to be as near as the steps are accurate.
        moved = min((frame.x - self._start).norm().item(), self._scale)
        length = max(step * self.velocity.norm().item(), _NEAR_ENOUGH * moved) / self._scale
        closeness = self._closeness if is_bare else max(self._closeness, self._rtol * length)
        for weights in stages:
            point = self.frame.x + step * combine(weights, slopes)
            if weights is stages[-1] or is_bare:
                point, is_on = frame.retract(point, closeness)
                if not is_on:
                    raise AssumptionError(LOST_RANK)
            frame = frame.moved(point)
            if not frame.is_regular() or (weights is stages[-1] and frame.has_gained_rank()):
                raise AssumptionError(LOST_RANK)
            frame = self._at_stage(frame, len(slopes), step)
            slopes.append(self.dynamics.velocity(frame))
            if self.dynamics.noise.is_random(frame):
                raise _TurnedRandomError
        return frame, slopes
