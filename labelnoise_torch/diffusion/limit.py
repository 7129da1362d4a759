"""The limit of noisy SGD on the manifold, as the learning rate goes to zero."""

import warnings
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch
from torch import Tensor
from tqdm import tqdm

from ..manifold.geometry import SOLVE_RTOL, Geometry, on_manifold_slack
from ..noise import Noise, active, check_noise
from ..objective.objective import Objective, require_objective
from ..support.checks import count, positive
from ..support.memory import require
from ..support.progress import progress
from ..support.randomness import generator_for
from .drift import Drift
from .dynamics import Dynamics
from .noise_models import UserFunction, model_of
from .steppers import DIFFUSION_RTOL, FLOW_RTOL, DiffusionStepper, FlowStepper
from .trajectory import Trajectory

_FLOW_STEPS = 2000
_ROUGHEST_FLOW = 0.05  # beyond this rtol, a step's estimate of its own error means nothing
_SOLVE_SHARE = 0.1  # of a step's accuracy, for the solves within it


class LimitingDiffusion:
    """``dY = P Σ^½ dW + ½ ∂²Φ[Σ] dt``: where SGD goes in the slow time ``t = Σ η²``.

    Args:
        objective: The loss on all the training data. It is put under ``noise`` here.
        noise: The noise of the run.
        batch_size: Examples per optimizer step (tokens, for a language model). It scales label
            noise only.
        extra_drift: A function of ``x``, projected and added. For weight decay ``λ`` at the
            learning rate ``η``, pass ``lambda x: -λ / η * x``.

    >>> import labelnoise_torch as ln
    >>> motor = ln.problems.Motor(k=4)
    >>> drift = LimitingDiffusion(motor.objective(), motor.noise).drift()
    >>> print(f"{drift.total.norm():.6f}")
    0.500000
    """

    def __init__(
        self,
        objective: Objective,
        noise: Noise | None,
        *,
        batch_size: float = 1,
        extra_drift: Callable[[Tensor], Tensor] | None = None,
    ) -> None:
        self._objective = require_objective(objective).under(noise)
        if extra_drift is not None and not callable(extra_drift):
            raise TypeError("extra_drift must be a function of x, such as lambda x: -0.1 * x.")
        self._noise, self._extra_drift = active(check_noise(noise)), extra_drift
        self._batch_size = positive("batch_size", batch_size)

    def _prepare(self, x: Tensor, rtol: float) -> tuple[Geometry, Dynamics]:
        geometry = Geometry(self._objective, x, rtol)
        derivatives = geometry.derivatives
        derivatives.require_smooth()
        noise = model_of(self._noise, derivatives, geometry.start, self._batch_size, x.dtype)
        extra = None if self._extra_drift is None else UserFunction(self._extra_drift, x.dtype)
        return geometry, Dynamics(noise, extra)

    def drift(self, x: Tensor | None = None) -> Drift:
        """The drift, term by term.

        Args:
            x: A point on the manifold, as from ``Manifold.project``; by default the model's
                parameters.
        """
        x = self._objective._point(x)
        geometry, dynamics = self._prepare(x, SOLVE_RTOL)
        frame = geometry.frame_on_manifold(geometry.start, on_manifold_slack(x))
        return dynamics.drift(frame, x.dtype)

    def simulate(
        self,
        times: Sequence[float] | Tensor,
        x: Tensor | None = None,
        *,
        paths: int = 1,
        rtol: float | None = None,
        observe: Callable[[Tensor], Any] | None = None,
        seed: int | None = None,
    ) -> Trajectory:
        """Follow the limit from ``Φ(x)`` at slow time 0.

        Args:
            times: The slow times at which to record, ascending.
            x: The start; by default the model's parameters.
            paths: How many to draw. Without tangent noise they are all the same.
            rtol: The accuracy of a step: by default 1e-5 for a flow and 0.02 for a diffusion.
            observe: A function of a point, to record in its place.
            seed: Fixes the paths.
        """
        x, seed = self._objective._point(x), self._objective._seed(seed)
        moments, paths = _checked_times(times), count("paths", paths)
        rtol = None if rtol is None else positive("rtol", rtol)
        if observe is None:
            what = f"{paths} path(s) at {len(moments)} times"
            require(2 * paths * len(moments) * len(x), x, what, "Pass observe= to record less.")
        flow_rtol = min(rtol or FLOW_RTOL, _ROUGHEST_FLOW)
        geometry, dynamics = self._prepare(x, _SOLVE_SHARE * flow_rtol)
        slack = max(on_manifold_slack(x), flow_rtol)
        start = geometry.settle(geometry.start, slack) or geometry.frame_on_manifold(
            geometry.limit(_SOLVE_SHARE * flow_rtol, _FLOW_STEPS), slack
        )

        def record(points: Tensor) -> Tensor:
            points = points.to(x.dtype)
            if observe is None:
                return points
            return torch.stack([_as_tensor(observe(point.clone()), x) for point in points])

        with progress("slow time", float(moments[-1])) as bar:
            flow = FlowStepper(dynamics, start, moments[-1], flow_rtol, bar)
            common: list[Tensor] = []
            while (
                len(common) < len(moments)
                and (point := flow.advance_to(moments[len(common)])) is not None
            ):
                common.append(record(point))
            columns = [row.expand(paths, *row.shape[1:]) for row in common]
            exits = [(flow.exit_time[0], flow.exit_reason[0])] * paths
            if rest := moments[len(common) :]:
                groups, exits = [], []
                for stepper in _diffusions(flow, paths, rtol or DIFFUSION_RTOL, seed, bar):
                    groups.append([record(stepper.advance_to(time)) for time in rest])
                    exits += zip(stepper.exit_time, stepper.exit_reason, strict=True)
                columns += [torch.cat(pieces) for pieces in zip(*groups, strict=True)]
        exit_times, reasons = zip(*exits, strict=True)
        if found := {reason for reason in reasons if reason}:
            warnings.warn(
                f"{sum(map(bool, reasons))} of {paths} path(s) exited, the first at slow time "
                f"{min(exit_times):.4g}: {'; '.join(sorted(found))}. See Trajectory.exit_time.",
                stacklevel=2,
            )
        return Trajectory(
            x.new_tensor(moments), torch.stack(columns, 1), x.new_tensor(exit_times), reasons
        )


def _diffusions(
    flow: FlowStepper, paths: int, rtol: float, seed: int, bar: tqdm
) -> Iterator[DiffusionStepper]:
    """Groups of paths, each as large as memory allows, that start where the flow stands."""
    frame, size = flow.frame, flow.frame.paths_at_once
    bar.total = flow.time + ((bar.total or 0) - flow.time) * -(-paths // size)
    for first in range(0, paths, size):
        group = frame.moved(frame.x.repeat(min(size, paths - first), 1))
        generator = generator_for(frame.x.device, seed, first)
        yield DiffusionStepper(flow.dynamics, group, flow.time, rtol, generator, bar)


def _as_tensor(value: Any, like: Tensor) -> Tensor:
    if isinstance(value, Tensor):
        return value.detach()
    return like.new_tensor(value if hasattr(value, "__len__") else float(value))


def _checked_times(times: Sequence[float] | Tensor) -> list[float]:
    moments = torch.as_tensor(times, dtype=torch.float64, device="cpu")
    if moments.dim() != 1 or not len(moments) or not moments.isfinite().all() or moments.min() < 0:
        raise ValueError(
            f"times must be a list of finite slow times of 0 or more, such as [0, 1], got {times}."
        )
    if len(falls := (moments.diff() < 0).nonzero()):
        place = int(falls[0])
        raise ValueError(
            f"times must ascend, but {moments[place + 1]:g} follows {moments[place]:g}. Sort them."
        )
    return moments.tolist()
