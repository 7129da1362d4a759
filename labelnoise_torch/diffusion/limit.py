"""The limit of noisy SGD on the manifold, as the learning rate goes to zero."""

import warnings
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch
from torch import Tensor
from tqdm import tqdm

from ..curvature.objective import Objective, unwrap
from ..noise import Noise, active, check_noise
from ..support.checks import count, positive
from ..support.memory import require
from ..support.progress import progress
from ..support.randomness import generator_for, resolve_seed
from .dynamics import Drift, Dynamics
from .frame import Frame
from .geometry import Geometry
from .integrators import DIFFUSION_RTOL, FLOW_RTOL, DiffusionStepper, FlowStepper
from .landscape import widest
from .manifold import SOLVE_RTOL, on_manifold_slack
from .trajectory import Trajectory

_FLOW_STEPS = 2000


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
        unwrap(objective)
        if extra_drift is not None and not callable(extra_drift):
            raise TypeError("extra_drift must be a function of x, such as lambda x: -0.1 * x.")
        self._noise, self._extra_drift = active(check_noise(noise)), extra_drift
        self._loss = unwrap(objective.under(noise))
        self._batch_size = positive("batch_size", batch_size)

    def _prepare(self, x: Tensor, rtol: float) -> tuple[Tensor, Geometry, Dynamics]:
        wide = widest(self._loss, x)
        geometry = Geometry(self._loss, wide, rtol)
        landscape = geometry.landscape
        landscape.require_smooth()
        dynamics = Dynamics(
            self._noise, landscape, wide, self._batch_size, self._extra_drift, x.dtype
        )
        return wide, geometry, dynamics

    def drift(self, x: Tensor | None = None) -> Drift:
        """The drift at a point ``x`` on the manifold, term by term."""
        x = self._loss.vector("x", x)
        wide, geometry, dynamics = self._prepare(x, SOLVE_RTOL)
        return dynamics.drift(geometry.frame_on_manifold(wide, on_manifold_slack(x)))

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
        x, paths, seed = self._loss.vector("x", x), count("paths", paths), resolve_seed(seed)
        moments = _checked_times(times)
        rtol = None if rtol is None else positive("rtol", rtol)
        if observe is None:
            what = f"{paths} path(s) at {len(moments)} times"
            require(2 * paths * len(moments) * len(x), x, what, "Pass observe= to record less.")
        flow_rtol = min(rtol or FLOW_RTOL, 0.05)
        wide, geometry, dynamics = self._prepare(x, flow_rtol / 10)
        slack = max(on_manifold_slack(x), flow_rtol)
        start = geometry.settle(wide, slack) or geometry.frame_on_manifold(
            geometry.limit(wide, flow_rtol / 10, _FLOW_STEPS), slack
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
                for stepper in _diffusions(
                    flow, paths, rtol or DIFFUSION_RTOL, seed, bar, geometry
                ):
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
    flow: FlowStepper, paths: int, rtol: float, seed: int, bar: tqdm, geometry: Geometry
) -> Iterator[DiffusionStepper]:
    """Groups of paths, each as large as memory allows, that start where the flow stands."""
    frame: Frame = flow.frame
    size = 1 if geometry.is_network else geometry.landscape.paths_at_once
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
