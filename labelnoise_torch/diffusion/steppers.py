"""Steps along the manifold: adaptive Runge-Kutta for a flow, and Euler steps for a diffusion."""

import math

import torch
from torch import Tensor
from tqdm import tqdm

from ..linalg.step_control import step_factor
from ..manifold.errors import AssumptionError
from ..manifold.flow import ESCAPE
from ..manifold.frame import Frame
from ..manifold.precision import HALF_THE_DIGITS, epsilon
from .dynamics import Dynamics
from .tableaux import BOGACKI_SHAMPINE, DORMAND_PRINCE, combine

FLOW_RTOL, DIFFUSION_RTOL = 1e-5, 0.02

_LOW_ORDER_RTOL = 1e-3  # from here up, three stages are cheaper than six
_FIRST_MOVE = 0.05  # against the size of the point: short of where most manifolds bend
_FLOW_GROWTH = 6.0
# A flow whose step has shrunk to this share of its time has met a wall. Early on, its time counts
# as no less than the second share of the whole.
_STUCK, _EARLIEST = 1e-7, 1e-6
_FAR_OUT = 100  # a stuck path this many times further out than its start was running away

# A diffusion's roughness is itself random, so the step moves only part of the way to what it asks
# for (in the logarithm), and each wish is clipped.
_SMOOTHING, _WISHES = 0.3, (0.1, 4.0)
_SHORTEST_STEP = 1e-6  # against the time asked for, so that a path at a wall cannot stall all
_FIRST_STEP_TRIALS = 30
_TINY = 1e-300  # in place of a divisor of zero

_LOST_RANK = "the Hessian lost rank, or the manifold ended"
_ESCAPED = "the path ran off to infinity"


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


class FlowStepper(Stepper):
    """One deterministic path. ``rtol`` bounds each step's error against the distance moved."""

    def __init__(
        self, dynamics: Dynamics, frame: Frame, end: float, rtol: float, bar: tqdm
    ) -> None:
        super().__init__(dynamics, frame, 0.0, bar)
        self._start, self._end, self._rtol = frame.x, end, rtol
        self._tableau = BOGACKI_SHAMPINE if rtol >= _LOW_ORDER_RTOL else DORMAND_PRINCE
        speed = self.velocity.norm().item()
        self._step = _FIRST_MOVE * self._scale / speed if speed else end
        self._last: tuple[Tensor, float, list[Tensor]] | None = None

    def advance_to(self, time: float) -> Tensor | None:
        """The point at ``time``, or ``None`` if the noise has turned tangent before then."""
        while self.time < time and self.exit_reason[0] is None:
            if self.dynamics.noise.is_random(self.frame):
                return None
            self._try_step()
        point = self.frame.x
        if self.time > time and self._last is not None:
            start, step, slopes = self._last
            point = self._tableau.interpolate(
                start, point, step, slopes, 1 - (self.time - time) / step
            )
        return self.frame.retract(point, self._closeness)[0]

    def _try_step(self) -> None:
        step, x = min(self._step, self._end - self.time), self.frame.x
        try:
            frame, slopes = self._stages(step)
            moved = max((x - self._start).norm().item(), (frame.x - x).norm().item())
            tolerance = self._rtol * min(moved, self._scale) + self._closeness * self._scale
            error = step * combine(self._tableau.error, slopes).norm().item() / tolerance
        except AssumptionError:
            error = math.inf
        self._step = step * step_factor(error, self._tableau.order, _FLOW_GROWTH)
        if error <= 1:
            self.frame, self.velocity, self._last = frame, slopes[-1], (x, step, slopes)
            is_last = step == self._end - self.time
            self._pass(step)
            self.time = self._end if is_last else self.time
            if frame.x.norm() > ESCAPE * self._scale:
                self._exit(0, _ESCAPED)
        elif self._step < _STUCK * max(self.time, _EARLIEST * self._end):
            self._exit(0, _ESCAPED if x.norm() > _FAR_OUT * self._scale else _LOST_RANK)

    def _stages(self, step: float) -> tuple[Frame, list[Tensor]]:
        frame, slopes = self.frame, [self.velocity]
        stages, is_bare = self._tableau.stages, not frame.holds_off_manifold
        # Between steps it is enough to be as near as the steps are accurate.
        length = step * self.velocity.norm().item() / self._scale
        closeness = self._closeness if is_bare else max(self._closeness, self._rtol * length)
        for weights in stages:
            point = self.frame.x + step * combine(weights, slopes)
            if weights is stages[-1] or is_bare:
                point, is_on = frame.retract(point, closeness)
                if not is_on:
                    raise AssumptionError(_LOST_RANK)
            frame = frame.moved(point)
            if not frame.is_regular():
                raise AssumptionError(_LOST_RANK)
            slopes.append(self.dynamics.velocity(frame))
        return frame, slopes


class DiffusionStepper(Stepper):
    """Euler steps in the tangent space, each followed by a return to the manifold.

    ``rtol`` bounds how much the coefficients change over a step, on average over the paths. The
    error of an expectation is proportional to it.
    """

    def __init__(
        self,
        dynamics: Dynamics,
        frame: Frame,
        time: float,
        rtol: float,
        generator: torch.Generator,
        bar: tqdm,
    ) -> None:
        super().__init__(dynamics, frame, time, bar)
        self._rtol, self._generator = rtol, generator
        self._is_live = torch.ones(len(frame.x), dtype=torch.bool, device=frame.x.device)
        self._step = math.nan

    def advance_to(self, time: float) -> Tensor:
        while self.time < time and self._is_live.any():
            if math.isnan(self._step):
                self._find_first_step(time - self.time)
            # Equal steps that land on the time asked for.
            pieces = math.ceil((time - self.time) / self._step)
            step = (time - self.time) / pieces
            self.frame, self.velocity, is_on, roughness = self._trial(step)
            self._pass(step)
            self.time = time if pieces == 1 else self.time
            is_near = self.frame.x.norm(dim=1) < ESCAPE * self._scale
            for path in (self._is_live & ~(is_on & is_near)).nonzero().flatten().tolist():
                self._exit(path, _LOST_RANK if is_near[path] else _ESCAPED)
            self._is_live &= is_on & is_near
            # The size follows past steps only. Rejecting a step for its own noise would bias it.
            wanted = step * self._rtol / max(roughness, _TINY)
            self._step *= min(max(wanted / self._step, _WISHES[0]), _WISHES[1]) ** _SMOOTHING
            self._step = max(self._step, _SHORTEST_STEP * time)
        return self.frame.x

    def _find_first_step(self, span: float) -> None:
        noise = self.dynamics.noise
        kick = noise.kick(self.frame, noise.draw(self.frame, self._generator))
        rate = (
            kick.square().sum(1).mean() / self._scale**2
            + self.velocity.norm(dim=1).mean() / self._scale
        )
        self._step = min(span, self._rtol / max(rate.item(), _TINY))
        for _ in range(_FIRST_STEP_TRIALS):
            _, _, is_on, roughness = self._trial(self._step)
            if is_on.all() and roughness <= 2 * self._rtol:
                break
            self._step *= min(0.5, max(self._rtol / max(roughness, _TINY), _WISHES[0]))

    def _trial(self, step: float) -> tuple[Frame, Tensor, Tensor, float]:
        dynamics, old = self.dynamics, self.frame
        draw = dynamics.noise.draw(old, self._generator)
        kick = dynamics.noise.kick(old, draw)
        move = (step * self.velocity + step**0.5 * kick) * self._is_live[:, None]
        points, is_on = old.retract(old.x + move, self._closeness)
        frame = old.moved(torch.where((is_on & self._is_live)[:, None], points, old.x))
        if not (is_regular := frame.is_regular()).all():
            frame = old.moved(torch.where(is_regular[:, None], frame.x, old.x))
        velocity, is_on = dynamics.velocity(frame), is_on & is_regular
        counted = is_on & self._is_live

        def power(vectors: Tensor) -> float:
            return vectors[counted].square().sum().item()

        turn = step * power(dynamics.noise.kick(frame, draw) - kick) / 2
        swerve = step * math.sqrt(power(velocity - self.velocity) * power(move))
        # Short steps near a vanishing wall, or a path could cross it and return unseen.
        softening = (frame.eigenvalues[:, -1] / old.eigenvalues[:, -1] - 1).square().clamp_max(1)
        wall = torch.where(is_on, softening, 1.0)[self._is_live].mean().item()
        return frame, velocity, is_on, max((turn + swerve) / max(power(move), _TINY), wall)
