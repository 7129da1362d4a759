"""Steps along the manifold. Each moves in the tangent space, and returns by Newton's method.

    FlowStepper         dY = b dt,               one path, by an embedded Runge-Kutta pair
    DiffusionStepper    dY = b dt + P S σ dW,    many paths, by Euler's method

``b`` is the tangent drift, or *velocity*. Points and velocities have the shape ``(paths, D)``.
"""

import math

import torch
from torch import Tensor
from tqdm import tqdm

from ..linalg.stepping import (
    BOGACKI_SHAMPINE,
    DORMAND_PRINCE,
    State,
    Stepper,
    Tableau,
    adaptive_steps,
    combine,
)
from ..manifold import ESCAPE, HALF_THE_DIGITS, AssumptionError, Frame
from ..support.rounding import epsilon
from .drift import Dynamics, NotFiniteError

# The defaults, for each step. The errors of the steps add up: at 1e-2, a long flow on a network can
# end 3% of its length away.
FLOW_RTOL, DIFFUSION_RTOL = 1e-5, 0.02

_LOST_RANK = "the Hessian lost rank or gained it, or the manifold ended"
_ESCAPED = "the path ran off to infinity"

_LOW_ORDER_RTOL = 1e-3  # from here up, three stages are cheaper than six
_OF_SAMPLING = 0.5  # the estimated error that a step may have, against that of its probes
_FIRST_MOVE = 0.05  # against the size of the point: short of where most manifolds bend
_NEAR_ENOUGH = 0.5  # of the error allowed in a step, for the last correction after it
# A flow whose step has shrunk to this share of its time has met a wall. Early on, its time counts
# as no less than the second share of the whole.
_STUCK, _EARLIEST = 1e-7, 1e-6
_FAR_OUT = 100  # a stuck path this many times further out than its start was running away
# The longest step, against the whole time, for a noise whose tangent part may set in anywhere.
_LONGEST_STEP = 1 / 16

_FINEST_RTOL = 1e-5  # of a diffusion, whose number of steps grows as its inverse
# A diffusion's error is itself random, so the change of the step that it asks for is clipped, and
# only this share of it is made (in the logarithm).
_SMOOTHING, _LEAST_CHANGE, _MOST_CHANGE = 0.3, 0.1, 4.0
_SHORTEST_STEP = 1e-6  # against the time asked for, so that a path at a wall cannot stall all
_FIRST_STEP_ATTEMPTS = 30
_TINY = 1e-300  # in place of a divisor of zero


class _PathStepper(Stepper[State]):
    """Paths that advance together, and stand at ``frame``. One that has exited stays put."""

    def __init__(self, dynamics: Dynamics, frame: Frame, time: float, bar: tqdm) -> None:
        super().__init__(time, math.nan)
        self.dynamics, self.frame, self._bar = dynamics, frame, bar
        self.velocity = dynamics.velocity(frame)
        self.exit_time = [math.inf] * len(frame.x)
        self.exit_reason: list[str | None] = [None] * len(frame.x)
        self._scale = 1 + frame.x[0].norm().item()
        self._closeness = epsilon(frame.x, HALF_THE_DIGITS)  # to the manifold, against the scale

    def _exit(self, path: int, reason: str) -> None:
        self.exit_time[path], self.exit_reason[path] = self.time, reason


class FlowStepper(_PathStepper[tuple[Frame, list[Tensor]]]):
    """One deterministic path, from time 0 to ``end``. It stops if the noise gets a tangent part.

    ``rtol`` bounds each step's error against the distance moved. A sampled drift has fresh probes
    in each step, so their variances add up, and no step has to be far more accurate than they are.
    """

    growth = 6.0
    moments: Tensor | None = None  # Adam's v, where the path stands
    faded = 0  # the parameters whose v has all but gone
    _error_weights: Tensor | float = 1.0  # of each parameter

    def __init__(
        self,
        dynamics: Dynamics,
        frame: Frame,
        end: float,
        rtol: float,
        bar: tqdm,
        tableau: Tableau | None = None,
    ) -> None:
        super().__init__(dynamics, frame, 0.0, bar)
        self._start, self._end, self._rtol = frame.x, end, rtol
        self._tableau = tableau or (BOGACKI_SHAMPINE if rtol >= _LOW_ORDER_RTOL else DORMAND_PRINCE)
        self.order, self.step = self._tableau.order, self._first_step()
        if dynamics.may_turn_random:
            self.longest = _LONGEST_STEP * end
        self.has_stopped = dynamics.is_random(frame)
        self._last_step: tuple[Tensor, float, list[Tensor]] | None = None  # start, size, slopes
        self._failure: AssumptionError | None = None  # of the last attempt
        self._variance = self._last_stderr = 0.0  # before the last step, and of that step's drift
        self._last_start = 0.0

    def _first_step(self) -> float:
        speed = self.velocity.norm().item()
        return _FIRST_MOVE * self._scale / speed if speed else self._end

    def advance_to(self, time: float, rounding: float) -> Tensor | None:
        """The point at ``time``, on the manifold to ``rounding``, or ``None`` if the path has
        become random before then. Steps may pass ``time``, and are then interpolated."""
        steps = adaptive_steps(self, self._end)
        while self.time < time and not self.has_stopped:
            self._bar.update(next(steps, 0.0))
        if self.time < time and self.exit_reason[0] is None:
            return None
        point = self.frame.x
        if self.time > time and self._last_step is not None:
            start, step, slopes = self._last_step
            share = 1 - (self.time - time) / step
            point = self._tableau.interpolate(start, point, step, slopes, share)
        return self.frame.retract(point, max(self._closeness, rounding))[0]

    def stderr_at(self, time: float) -> float:
        """The standard error of the point, at a time that it has just advanced to."""
        covered = min(max(time, self._last_start), self.time) - self._last_start
        return math.sqrt(self._variance + (covered * self._last_stderr) ** 2)

    def _tolerance(self, length: float) -> float:
        """The error allowed in a step of this length from here."""
        moved = max((self.frame.x - self._start).norm().item(), length)
        return self._rtol * min(moved, self._scale) + self._closeness * self._scale

    def attempt(self, step: float) -> tuple[float, tuple[Frame, list[Tensor]] | None]:
        self._failure = None
        try:
            frame, slopes = self._stages(step)
        except AssumptionError as error:  # a shorter step may stay where all is well
            self._failure = error.with_traceback(None)  # which would keep its frames alive
            return math.inf, None
        if self.has_stopped:
            return math.inf, None
        tolerance = self._tolerance((frame.x - self.frame.x).norm().item())
        tolerance = max(tolerance, _OF_SAMPLING * step * self.dynamics.stderr)
        errors = self._error_weights * combine(self._tableau.error, slopes)
        return step * errors.norm().item() / tolerance, (frame, slopes)

    def _stages(self, step: float) -> tuple[Frame, list[Tensor]]:
        """The frame at the end of a step, and the velocity at each stage."""
        frame, slopes, stages = self.frame, [self.velocity], self._tableau.stages
        closeness = self._closeness
        if frame.holds_off_manifold:  # it is then enough to be as near as the steps are accurate
            moved = min((frame.x - self._start).norm().item(), self._scale)
            length = max(step * self.velocity.norm().item(), _NEAR_ENOUGH * moved) / self._scale
            closeness = max(closeness, self._rtol * length)
        for weights in stages:
            point, is_last = self.frame.x + step * combine(weights, slopes), weights is stages[-1]
            if is_last or not frame.holds_off_manifold:
                point, is_on = frame.retract(point, closeness)
                if not is_on:
                    raise AssumptionError(_LOST_RANK)
            frame = frame.moved(point)
            if not frame.is_regular() or (is_last and frame.has_gained_rank()):
                raise AssumptionError(_LOST_RANK)
            frame = self._at_stage(frame, len(slopes), step)
            slopes.append(self.dynamics.velocity(frame))
            if self.dynamics.is_random(frame):
                self.has_stopped = True
                break
        return frame, slopes

    def _at_stage(self, frame: Frame, stage: int, step: float) -> Frame:
        """The frame in which to take slope number ``stage``, counted from 0 at the step's start."""
        return frame

    def accept(self, state: tuple[Frame, list[Tensor]], step: float) -> None:
        frame, slopes = state
        self._last_step = self.frame.x, step, slopes
        self.frame, self.velocity = frame, slopes[-1]
        self._variance = self.stderr_at(start := self.time - step) ** 2
        self._last_start, self._last_stderr = start, self.dynamics.stderr
        if frame.x.norm() > ESCAPE * self._scale:
            self._exit(0, _ESCAPED)

    def is_stuck(self) -> bool:
        return self.step < _STUCK * max(self.time, _EARLIEST * self._end)

    def give_up(self) -> None:
        if isinstance(self._failure, NotFiniteError):
            raise NotFiniteError(f"At slow time {self.time:.4g}: {self._failure}")
        self._exit(0, _ESCAPED if self.frame.x.norm() > _FAR_OUT * self._scale else _LOST_RANK)

    def _exit(self, path: int, reason: str) -> None:
        super()._exit(path, reason)
        self.has_stopped = True


class DiffusionStepper(_PathStepper[tuple[Frame, Tensor, Tensor]]):
    """Random paths, for noise that has a part along the manifold.

    ``rtol`` bounds how much the coefficients change over a step, on average over the paths. The
    error of an expectation is proportional to it. The state after a step is the frame, the
    velocity, and which paths are still on the manifold.
    """

    rejects = False  # rejecting a step for its own noise would bias it

    def __init__(
        self,
        dynamics: Dynamics,
        frame: Frame,
        time: float,
        rtol: float,
        generator: torch.Generator,
        bar: tqdm,
    ) -> None:
        if rtol < _FINEST_RTOL:
            raise ValueError(
                f"Under this noise the path is random, and takes about 1 / rtol steps. Pass an "
                f"rtol of {_FINEST_RTOL:g} or more, and not {rtol:g}."
            )
        super().__init__(dynamics, frame, time, bar)
        self._rtol, self._generator = rtol, generator
        self._is_live = torch.ones(len(frame.x), dtype=torch.bool, device=frame.x.device)

    def advance_to(self, time: float) -> Tensor:
        """The points at ``time``."""
        self._end = time
        for step in adaptive_steps(self, time):
            self._bar.update(step)
        return self.frame.x

    def choose_step(self, remaining: float) -> float:
        if math.isnan(self.step):
            self.step = self._first_step(remaining)
        # Where the noise has no tangent part yet, a long step could skip the place where it starts.
        if not self.dynamics.is_random(self.frame):
            self.step = min(self.step, self._rtol * self._end)
        return remaining / math.ceil(remaining / self.step)  # equal steps that land on the end

    def next_step(self, step: float, error: float) -> float:
        change = min(max(step / max(error, _TINY) / self.step, _LEAST_CHANGE), _MOST_CHANGE)
        return max(self.step * change**_SMOOTHING, _SHORTEST_STEP * self._end)

    def _first_step(self, remaining: float) -> float:
        """From attempts whose draws are thrown away."""
        dynamics, frame = self.dynamics, self.frame
        noise = dynamics.tangent_noise(frame, dynamics.draw(frame, self._generator))
        spread, speed = noise.square().sum(1).mean(), self.velocity.norm(dim=1).mean()
        rate = (spread / self._scale**2 + speed / self._scale).item()
        step = min(remaining, self._rtol / max(rate, _TINY))
        for _ in range(_FIRST_STEP_ATTEMPTS):
            error, (_, _, is_on) = self.attempt(step)
            if is_on.all() and error <= 2:
                break
            step *= min(0.5, max(1 / max(error, _TINY), _LEAST_CHANGE))
        return step

    def attempt(self, step: float) -> tuple[float, tuple[Frame, Tensor, Tensor]]:
        dynamics, old = self.dynamics, self.frame
        draw = dynamics.draw(old, self._generator)
        noise = dynamics.tangent_noise(old, draw)
        move = (step * self.velocity + step**0.5 * noise) * self._is_live[:, None]
        points, is_on = old.retract(old.x + move, self._closeness)
        frame = old.moved(torch.where((is_on & self._is_live)[:, None], points, old.x))
        is_regular = frame.is_regular()
        if not is_regular.all():
            frame = old.moved(torch.where(is_regular[:, None], frame.x, old.x))
        velocity, is_on = dynamics.velocity(frame), is_on & is_regular
        counted = is_on & self._is_live

        def power(vectors: Tensor) -> float:
            return vectors[counted].square().sum().item()

        # What the change of each coefficient adds to the squared length of the move.
        of_noise = step * power(dynamics.tangent_noise(frame, draw) - noise) / 2
        of_drift = step * math.sqrt(power(velocity - self.velocity) * power(move))
        # Short steps near a vanishing wall, or a path could cross it and return unseen.
        softening = (frame.eigenvalues[:, -1] / old.eigenvalues[:, -1] - 1).square().clamp_max(1)
        of_wall = torch.where(is_on, softening, 1.0)[self._is_live].mean().item()
        change = max((of_noise + of_drift) / max(power(move), _TINY), of_wall)
        return change / self._rtol, (frame, velocity, is_on)

    def accept(self, state: tuple[Frame, Tensor, Tensor], step: float) -> None:
        self.frame, self.velocity, is_on = state
        is_near = self.frame.x.norm(dim=1) < ESCAPE * self._scale
        for path in (self._is_live & ~(is_on & is_near)).nonzero().flatten().tolist():
            self._exit(path, _LOST_RANK if is_near[path] else _ESCAPED)
        self._is_live &= is_on & is_near
        self.has_stopped = not self._is_live.any()
