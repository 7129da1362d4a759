"""``forecast``: check the arguments, follow the flow, and measure the points that it reaches."""

from collections.abc import Sequence
from itertools import pairwise
from numbers import Integral

import torch
from torch import Tensor
from torch.optim.lr_scheduler import LRScheduler

from ..curvature import MATRICES, Estimate, hessian_trace
from ..diffusion import places_in, read_groups, stepping_optimizer
from ..noise import LabelNoise, active, check_noise
from ..objective import Objective, ObjectiveSpec, plain_spec_of, spec_of
from ..optim import options_of
from ..support.memory import require
from ..support.progress import announced
from ..support.validation import count, one_of, positive, tolerance
from .flow import Course, Position, follow
from .phases import Phase, scheduled
from .result import Forecast
from .scope import require_followable
from .strides import RTOL

_ROUGHEST, _TRACE_PROBES = 0.1, 32


@torch.inference_mode(False)
def forecast(
    objective: Objective,
    noise: LabelNoise | None,
    steps: Sequence[int] | Tensor,
    *,
    optimizer: torch.optim.Optimizer,
    batch_size: float,
    scheduler: LRScheduler | None = None,
    seed: int | None = None,
    scheduler_every: int = 1,
    rtol: float = RTOL,
    matrix: str = "hessian",
) -> Forecast:
    """Predict the weights and the trace of an SGD run under label noise, without training.

    The model may have ReLUs, pooling, batch norm and dropout, and need not fit its data. Leave it
    in the mode that it trains in. The model, the optimizer and the scheduler are only read.
    Where the prediction would not hold, as at too high a rate, it raises ``AssumptionError``.

    Args:
        objective: The loss on all the training data. It is put under ``noise`` here.
        noise: The noise of the run, or ``None`` for that of the minibatches alone.
        steps: Counts of optimizer steps from now, ascending, such as ``range(0, 10_001, 1000)``.
        optimizer: The run's SGD. Its rates, momentum and weight decay count.
        batch_size: Examples per optimizer step (labels, such as tokens, for a cross-entropy).
        scheduler: The run's scheduler of the learning rate.
        seed: Fixes the batches and the probes.
        scheduler_every: The optimizer steps for each step of the scheduler. For one that steps
            once an epoch, pass the length of an epoch, and call this between two epochs.
        rtol: The error that long strides may add, up to 0.1. Less takes longer.
        matrix: Whose trace to report, as in ``hessian_trace``. For a model with norm layers or
            smooth activations, ``"gauss_newton"`` needs no second derivatives.

    >>> import labelnoise_torch as ln
    >>> olm = ln.problems.OLM(4, 8, 1, seed=0)
    >>> model, noise = olm.model(), ln.LabelNoise(std=1.0)
    >>> sgd = torch.optim.SGD(model.parameters(), lr=0.01)
    >>> ahead = forecast(olm.objective(model), noise, [0, 200], optimizer=sgd, batch_size=4, seed=0)
    >>> bool(ahead.trace[1] < ahead.trace[0])
    True
    """
    state, marks = plain_spec_of(objective).state, _checked_steps(steps)
    batch_size = positive("batch_size", batch_size)
    every = count("scheduler_every", scheduler_every)
    if tolerance("rtol", rtol) > _ROUGHEST:
        raise ValueError(f"rtol={rtol:g} is too rough. Pass {_ROUGHEST} or less.")
    one_of("matrix", matrix, MATRICES)
    sgd = stepping_optimizer(optimizer)
    require_followable(sgd, active(check_noise(noise)), state.parameters)
    places, phases = places_in(sgd, state.parameters), [Phase(marks[-1], read_groups(sgd))]
    objective = objective.under(noise)
    with announced("forecast") as task:
        spec = spec_of(objective)
        x, seed = spec.checked_point(None), spec.shared_seed(seed)
        require(len(marks) * len(x), x, f"The weights at {len(marks)} steps", "Pass fewer steps.")
        if scheduler is not None:
            task.stage("reading the schedule", marks[-1])
            phases = scheduled(marks[-1], sgd, scheduler, every, state.modules, task.update)
        course = Course(phases, batch_size, places, state.in_train_mode)
        points = x.repeat(len(marks), 1)
        del x  # the last row is the one that moves
        position = Position(points[-1], _pending(sgd, spec, places, points[-1]))
        rows = list(zip(marks, points, strict=True))
        follow(spec.gathered(), course, position, rtol, seed, task, rows)
        del position
        task.stage("measuring the trace", len(points))
        traces, losses = [], []
        for point in points:
            traces.append(trace_at(objective, point, seed, matrix))
            losses.append(objective.loss(point).item())
            task.update()
    values, errors = points.new_tensor([(each.value, each.stderr) for each in traces]).unbind(1)
    counts = torch.tensor(marks, device=points.device)
    return Forecast(counts, points, values, points.new_tensor(losses), errors)


def trace_at(objective: Objective, point: Tensor, seed: int, matrix: str = "hessian") -> Estimate:
    """To 1% where that is cheap. A forecast's own error does not justify more probes."""
    return hessian_trace(objective, point, probes=_TRACE_PROBES, seed=seed, matrix=matrix)


def _checked_steps(steps: Sequence[int] | Tensor) -> list[int]:
    marks = steps.tolist() if hasattr(steps, "tolist") else steps
    if not (isinstance(marks, Sequence) and len(marks) and all(map(_is_a_count, marks))):
        raise ValueError(
            f"steps must be a list of whole numbers of 0 or more, such as [0, 1000], got {steps}."
        )
    for earlier, later in pairwise(marks):
        if later < earlier:
            raise ValueError(f"steps must ascend, but {later} follows {earlier}. Sort them.")
    return [*map(int, marks)]


def _is_a_count(value: object) -> bool:
    is_whole = isinstance(value, Integral) or (isinstance(value, float) and value.is_integer())
    return is_whole and not isinstance(value, bool) and value >= 0  # type: ignore[operator]


def _pending(
    optimizer: torch.optim.Optimizer, spec: ObjectiveSpec, places: list[int], x: Tensor
) -> Tensor:
    """The way that SGD's momentum would still carry the weights without any further gradient."""
    backlog, groups = torch.zeros_like(x), options_of(optimizer)
    parameters = spec.state.parameters
    for parameter, part, place in zip(parameters, spec.state.split(backlog), places, strict=True):
        buffer, group = optimizer.state.get(parameter, {}).get("momentum_buffer"), groups[place]
        if buffer is not None:
            momentum = float(group["momentum"])
            carried = momentum ** (1 + group["nesterov"]) / (1 - momentum)
            part.sub_(buffer.to_dense().to(part), alpha=float(group["lr"]) * carried)
    return backlog
