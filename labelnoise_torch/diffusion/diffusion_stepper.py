"""Steps along the manifold for noise that has a part along it."""

import math

import torch
from torch import Tensor
from tqdm import tqdm

from ..manifold import ESCAPE, Frame
from .dynamics import Dynamics
from .stepper import ESCAPED, LOST_RANK, Stepper

DIFFUSION_RTOL = 0.02
_FINEST_RTOL = 1e-5  # the number of steps grows as its inverse

# A diffusion's roughness is itself random, so the step moves only part of the way to what it asks
# for (in the logarithm), and each wish is clipped.
_SMOOTHING, _WISHES = 0.3, (0.1, 4.0)
_SHORTEST_STEP = 1e-6  # against the time asked for, so that a path at a wall cannot stall all
_FIRST_STEP_TRIALS = 30
_TINY = 1e-300  # in place of a divisor of zero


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
        if rtol < _FINEST_RTOL:
            raise ValueError(
                f"Under this noise the path is random, and takes about 1 / rtol steps. Pass an "
                f"rtol of {_FINEST_RTOL:g} or more, and not {rtol:g}."
            )
        super().__init__(dynamics, frame, time, bar)
        self._rtol, self._generator = rtol, generator
        self._is_live = torch.ones(len(frame.x), dtype=torch.bool, device=frame.x.device)
        self._step = math.nan

    def advance_to(self, time: float) -> Tensor:
        while self.time < time and self._is_live.any():
            if math.isnan(self._step):
                self._find_first_step(time - self.time)
            if not self.dynamics.noise.is_random(self.frame):  # so it gives no warning of its onset
                self._step = min(self._step, self._rtol * time)
            # Equal steps that land on the time asked for.
            pieces = math.ceil((time - self.time) / self._step)
            step = (time - self.time) / pieces
            self.frame, self.velocity, is_on, roughness = self._trial(step)
            self._pass(step)
            self.time = time if pieces == 1 else self.time
            is_near = self.frame.x.norm(dim=1) < ESCAPE * self._scale
            for path in (self._is_live & ~(is_on & is_near)).nonzero().flatten().tolist():
                self._exit(path, LOST_RANK if is_near[path] else ESCAPED)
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
