"""The limit of noisy training on the manifold, as the learning rate ``η`` goes to zero.

    dY = P Σ^½ dW + ½ ∂²Φ[Σ] dt,      Y(0) = Φ(x),      in the slow time t = Σ η²

``Σ`` is the covariance of the gradient noise, ``P`` projects on the tangent space, and ``Φ`` maps a
point of shape ``(D,)`` to the end of its gradient flow (Li, Wang and Arora, arXiv 2110.06914).
"""

import warnings
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor

from ..manifold import SOLVE_RTOL, Frame, Geometry, on_manifold_slack
from ..noise import (
    CovarianceNoise,
    IsotropicNoise,
    LabelNoise,
    Noise,
    active,
    check_noise,
    factor_at,
)
from ..objective import Objective, ObjectiveSpec, own_noise, plain_spec_of, spec_of
from ..support.devices import differentiable_kernels
from ..support.failures import users_code
from ..support.memory import require
from ..support.progress import Task, announced
from ..support.randomness import generator_for
from ..support.rounding import epsilon
from ..support.validation import MOST_PATHS, positive, tolerance, work_limit
from .adam import AdamDynamics, AdamStepper
from .drift import CovarianceDynamics, Drift, Dynamics, IsotropicDynamics, at_each_row
from .label_noise import LabelDynamics
from .step_rule import (
    PROBES,
    Group,
    StepRule,
    Training,
    decaying_if_used,
    places_in,
    read_groups,
    read_moments,
    stepping_optimizer,
)
from .steppers import DIFFUSION_RTOL, FLOW_RTOL, DiffusionStepper, FlowStepper
from .trajectory import Trajectory

FLOW_STEPS = 2000  # on the way to the manifold
_ROUGHEST_FLOW = 0.05  # beyond this rtol, a step's estimate of its own error means nothing
_SOLVE_SHARE = 0.1  # of a step's accuracy, for the solves within it


class LimitingDiffusion:
    """Predicts where noise takes a model that has fitted its data, without training it.

    This is the limit of the run as its learning rate ``η`` goes to zero. Its clock is the slow
    time ``t = Σ η²``, so ``t = 1`` stands for ``1 / η²`` steps.

    Args:
        objective: The loss on all the training data. It is put under ``noise`` here.
        noise: The noise of the run.
        batch_size: Examples per optimizer step (tokens, for a language model). It scales label
            noise only.
        extra_drift: A function of ``x``, projected and added. For weight decay ``λ`` at the
            learning rate ``η``, pass ``lambda x: -λ / η * x``, or give the ``optimizer``.
        optimizer: The run's SGD, Adam, AdamW or RMSprop, which is read at each call and never
            stepped. Its rates, weight decay and ``v`` count, and ``η`` is its largest rate. By
            default, SGD with one rate.
        probes: How many random vectors estimate the part of Adam's drift that is sampled on a
            problem with many outputs. A path spreads them over its steps, with two for each at
            least. Four times as many halve the error.

    >>> import labelnoise_torch as ln
    >>> motor = ln.problems.Motor(k=4)
    >>> LimitingDiffusion(motor.objective(), motor.noise).drift()
    drift of norm 0.5 ± 0
    """

    def __init__(
        self,
        objective: Objective,
        noise: Noise | None,
        *,
        batch_size: float = 1,
        extra_drift: Callable[[Tensor], Tensor] | None = None,
        optimizer: torch.optim.Optimizer | None = None,
        probes: int = PROBES,
    ) -> None:
        plain_spec_of(objective)  # which refuses anything else
        self._objective = objective.under(noise)
        if extra_drift is not None and not callable(extra_drift):
            raise TypeError("extra_drift must be a function of x, such as lambda x: -0.1 * x.")
        self._noise, self._extra_drift = active(check_noise(noise)), extra_drift
        self._batch_size = positive("batch_size", batch_size)
        self._probes = work_limit("probes", probes)
        self._optimizer = None if optimizer is None else stepping_optimizer(optimizer)
        if self._optimizer is not None:  # refuse an unknown or a foreign one at once
            read_groups(self._optimizer)
            places_in(self._optimizer, self._parameters(plain_spec_of(self._objective)))

    def _parameters(self, objective: ObjectiveSpec) -> Sequence[Tensor]:
        """A plain function has a copy of its point, for which the optimizer's one tensor stands."""
        own = objective.state.parameters
        if self._optimizer is None or not objective.is_opaque:
            return own
        given = [p for group in self._optimizer.param_groups for p in group["params"]]
        return given if [p.shape for p in given] == [own[0].shape] else own

    def _training(self, objective: ObjectiveSpec, x: Tensor) -> Training:
        """The run as it stands now."""
        if reason := own_noise(objective, x):
            warnings.warn(reason, stacklevel=3)
        parameters, optimizer = self._parameters(objective), self._optimizer
        groups, moments = [Group(rate=1.0)] * len(parameters), None
        if optimizer is not None:
            settings = read_groups(optimizer)
            groups = [settings[place] for place in places_in(optimizer, parameters)]
            moments = read_moments(optimizer, parameters)
        noise, size = self._noise, self._batch_size
        return Training(noise, size, groups, moments, self._extra_drift, self._probes)

    @torch.inference_mode(False)
    def drift(self, x: Tensor | None = None, *, seed: int | None = None) -> Drift:
        """The drift, term by term.

        Args:
            x: A point on the manifold, as from ``Manifold.project``; by default the model's
                parameters.
            seed: Fixes the probes of Adam's drift.
        """
        objective = spec_of(self._objective)
        x, seed = objective.checked_point(x), objective.shared_seed(seed)
        training = self._training(objective, x)
        geometry, dynamics = _prepare(objective, training, x, SOLVE_RTOL, seed)
        frame = geometry.frame_on_manifold(geometry.start, on_manifold_slack(x), allows_edge=True)
        return dynamics.drift(_first_frame(dynamics, frame, training), x.dtype)

    @torch.inference_mode(False)
    def simulate(
        self,
        times: Sequence[float] | Tensor,
        x: Tensor | None = None,
        *,
        paths: int = 1,
        rtol: float | None = None,
        observe: Callable[[Tensor], Any] | None = None,
        seed: int | None = None,
        max_steps: int = FLOW_STEPS,
    ) -> Trajectory:
        """Follow the limit from ``Φ(x)`` at slow time 0.

        Args:
            times: The slow times at which to record, ascending.
            x: The start; by default the model's parameters.
            paths: How many to draw. Without tangent noise they are all the same.
            rtol: The accuracy of a step: by default 1e-5 for a flow and 0.02 for a diffusion. From
                1e-3 up, a large float32 network is differentiated in float32, unless it is
                ill-conditioned. All else is computed in float64. Where Adam's drift is sampled,
                a step is only as accurate as its probes make worthwhile.
            observe: A function of a point, to record in its place.
            seed: Fixes the paths, and the probes of Adam's drift.
            max_steps: The most steps of the gradient flow to ``Φ(x)``. Running out raises
                ``AssumptionError``.
        """
        slow_times, paths = _checked_times(times), work_limit("paths", paths, MOST_PATHS)
        rtol = None if rtol is None else tolerance("rtol", rtol)
        with announced("simulate") as task:
            objective = spec_of(self._objective)
            x, seed = objective.checked_point(x), objective.shared_seed(seed)
            if observe is None:
                what = f"{paths} path(s) at {len(slow_times)} times"
                fix = "Pass observe= to record less."
                require(2 * paths * len(slow_times) * len(x), x, what, fix)
            options = paths, rtol, seed, task, observe, work_limit("max_steps", max_steps)
            training = self._training(objective, x)
            trajectory, _ = simulate(objective, training, slow_times, x, *options)
        if reasons := [reason for reason in trajectory.exit_reason if reason]:
            warnings.warn(
                f"{len(reasons)} of {paths} path(s) exited, the first at slow time "
                f"{trajectory.exit_time.min():.4g}: {'; '.join(sorted(set(reasons)))}. "
                "See Trajectory.exit_time.",
                stacklevel=2,
            )
        return trajectory


def _checked_times(times: Sequence[float] | Tensor) -> list[float]:
    values = torch.as_tensor(times, dtype=torch.float64, device="cpu")
    if values.dim() != 1 or not len(values) or not values.isfinite().all() or values.min() < 0:
        raise ValueError(
            f"times must be a list of finite slow times of 0 or more, such as [0, 1], got {times}."
        )
    falls = (values.diff() < 0).nonzero()
    if len(falls):
        place = int(falls[0])
        raise ValueError(
            f"times must ascend, but {values[place + 1]:g} follows {values[place]:g}. Sort them."
        )
    return values.tolist()


def _prepare(
    objective: ObjectiveSpec, training: Training, x: Tensor, rtol: float, seed: int
) -> tuple[Geometry, Dynamics]:
    """For an ``objective`` under the run's noise. ``rtol`` is the accuracy of the solves."""
    geometry = Geometry(objective, x, rtol)
    geometry.derivatives.require_smooth()
    groups = decaying_if_used(training.groups, geometry.derivatives.used)
    rule, noise = StepRule(groups, objective.state.sizes, geometry.start), training.noise
    extra = None if training.extra_drift is None else at_each_row(training.extra_drift, x.dtype)
    dynamics: Dynamics
    if rule.is_adaptive:
        dynamics = AdamDynamics(rule, extra, geometry, training, seed)
    elif isinstance(noise, LabelNoise):
        dynamics = LabelDynamics(rule, extra, geometry, training.batch_size)
    elif isinstance(noise, IsotropicNoise):
        dynamics = IsotropicDynamics(rule, extra, noise.std)
    elif isinstance(noise, CovarianceNoise):
        factor = at_each_row(partial(factor_at, noise), x.dtype)
        dynamics = CovarianceDynamics(rule, extra, factor, x.dtype)
    else:
        dynamics = Dynamics(rule, extra)
    geometry.scales = dynamics.first_scales(geometry)
    return geometry, dynamics


def _first_frame(dynamics: Dynamics, frame: Frame, training: Training) -> Frame:
    """Warns if the optimizer will not follow the limit from here."""
    frame = dynamics.first_frame(frame)
    for caveat in dynamics.rule.caveats(frame.top_eigenvalue, frame.scales):
        training.warn(caveat)
    return frame


def simulate(
    objective: ObjectiveSpec,
    training: Training,
    times: list[float],
    x: Tensor,
    paths: int,
    rtol: float | None,
    seed: int,
    bar: Task,
    observe: Callable[[Tensor], Any] | None = None,
    max_steps: int = FLOW_STEPS,
) -> tuple[Trajectory, FlowStepper]:
    """Follow the limit: as one flow while it is deterministic, and then as a diffusion.

    Returns the paths, and the flow as it stands at its end. The arguments are those of
    ``LimitingDiffusion.simulate``, checked.
    """
    flow_rtol = min(rtol or FLOW_RTOL, _ROUGHEST_FLOW)
    bar.stage("checking the model")
    geometry, dynamics = _prepare(objective, training, x, _SOLVE_SHARE * flow_rtol, seed)

    def record(points: Tensor) -> Tensor:
        points = points.to(x.dtype)
        return points if observe is None else torch.stack([_observed(observe, p) for p in points])

    # Backward passes in float32 run outside the model's own context, and must not drop to TF32.
    with differentiable_kernels(x.device, False):
        bar.stage("finding the manifold")
        frame = geometry.frame_at_limit(flow_rtol, max_steps, max(on_manifold_slack(x), flow_rtol))
        bar.stage("following the limit", times[-1])
        frame = _first_frame(dynamics, frame, training)
        kind = AdamStepper if isinstance(dynamics, AdamDynamics) else FlowStepper
        flow: FlowStepper = kind(dynamics, frame, times[-1], flow_rtol, bar)  # type: ignore[arg-type]
        del frame  # its graphs are not needed once the path has moved on
        columns, errors = list[Tensor](), [0.0] * len(times)
        for place, time in enumerate(times):
            point = flow.advance_to(time, epsilon(x))
            if point is None:
                break
            row, errors[place] = record(point), flow.stderr_at(time)
            columns.append(row.expand(paths, *row.shape[1:]))
        exit_times, reasons = flow.exit_time * paths, flow.exit_reason * paths
        if later := times[len(columns) :]:
            groups, exit_times, reasons = [], [], []
            for stepper in _diffusions(flow, paths, rtol or DIFFUSION_RTOL, seed, bar):
                groups.append([record(stepper.advance_to(time)) for time in later])
                exit_times += stepper.exit_time
                reasons += stepper.exit_reason
            columns += [torch.cat(pieces) for pieces in zip(*groups, strict=True)]
    if flow.faded:
        training.warn(
            f"The optimizer switches units off, and the noise on {flow.faded:,} parameter(s) dies "
            "out. A real run keeps a little noise there, so its weights into those units can end "
            "far from the limit's. The other weights are much less affected."
        )
    trajectory = Trajectory(
        x.new_tensor(times),
        torch.stack(columns, 1),
        x.new_tensor(exit_times),
        tuple(reasons),
        x.new_tensor(errors) if any(errors) else None,
    )
    return trajectory, flow


def _diffusions(
    flow: FlowStepper, paths: int, rtol: float, seed: int, bar: Task
) -> Iterator[DiffusionStepper]:
    """Groups of paths, each as large as memory allows, that start where the flow stands."""
    frame, size = flow.frame, flow.frame.paths_at_once
    firsts = range(0, paths, size)
    bar.total = flow.time + ((bar.total or 0) - flow.time) * len(firsts)
    for first in firsts:
        group = frame.moved(frame.x.repeat(min(size, paths - first), 1))
        generator = generator_for(frame.x.device, seed, first)
        yield DiffusionStepper(flow.dynamics, group, flow.time, rtol, generator, bar)


def _observed(observe: Callable[[Tensor], Any], point: Tensor) -> Tensor:
    with users_code:
        value = observe(point.clone())
    if isinstance(value, Tensor):
        return value.detach()
    return point.new_tensor(value if hasattr(value, "__len__") else float(value))
