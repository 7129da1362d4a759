"""Follow a limit through some times: as a flow while it is one, and then as a diffusion."""

from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor
from tqdm import tqdm

from ..objective import ObjectiveSpec
from ..support.kernels import differentiable_kernels
from ..support.progress import progress
from ..support.randomness import generator_for
from .diffusion_stepper import DIFFUSION_RTOL, DiffusionStepper
from .flow_stepper import FLOW_RTOL, FlowStepper
from .problem import SOLVE_SHARE, Problem, Training
from .trajectory import Trajectory

FLOW_STEPS = 2000
_ROUGHEST_FLOW = 0.05  # beyond this rtol, a step's estimate of its own error means nothing


def simulate(
    objective: ObjectiveSpec,
    training: Training,
    times: list[float],
    x: Tensor,
    paths: int,
    rtol: float | None,
    seed: int,
    observe: Callable[[Tensor], Any] | None = None,
    max_steps: int = FLOW_STEPS,
) -> tuple[Trajectory, FlowStepper]:
    """The paths, and the flow as it stands at their end."""
    flow_rtol = min(rtol or FLOW_RTOL, _ROUGHEST_FLOW)
    problem = Problem(objective, training, x, SOLVE_SHARE * flow_rtol, seed)

    def record(points: Tensor) -> Tensor:
        points = points.to(x.dtype)
        if observe is None:
            return points
        return torch.stack([_as_tensor(observe(point.clone()), x) for point in points])

    # Backward passes in float32 run outside the model's own context, and must not drop to TF32.
    with differentiable_kernels(x.device, False), progress("slow time", float(times[-1])) as bar:
        flow = problem.flow(problem.frame_at_its_limit(max_steps), times[-1], bar)
        columns, errors = list[Tensor](), [0.0] * len(times)
        for place, time in enumerate(times):
            if (point := flow.advance_to(time, torch.finfo(x.dtype).eps)) is None:
                break
            row, errors[place] = record(point), flow.stderr_at(time)
            columns.append(row.expand(paths, *row.shape[1:]))
        exits = [(flow.exit_time[0], flow.exit_reason[0])] * paths
        if rest := times[len(columns) :]:
            groups, exits = [], []
            for stepper in _diffusions(flow, paths, rtol or DIFFUSION_RTOL, seed, bar):
                groups.append([record(stepper.advance_to(time)) for time in rest])
                exits += zip(stepper.exit_time, stepper.exit_reason, strict=True)
            columns += [torch.cat(pieces) for pieces in zip(*groups, strict=True)]
    if flow.faded:
        training.warn(
            f"The optimizer switches units off, and the noise on {flow.faded:,} parameter(s) dies "
            "out. A real run keeps a little noise there, so its weights into those units can end "
            "far from the limit's. The other weights are much less affected."
        )
    exit_times, reasons = zip(*exits, strict=True)
    stderr = x.new_tensor(errors) if any(errors) else None
    points = torch.stack(columns, 1)
    return Trajectory(x.new_tensor(times), points, x.new_tensor(exit_times), reasons, stderr), flow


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
