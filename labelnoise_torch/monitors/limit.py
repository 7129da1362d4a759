"""The monitor that predicts a run beside real training.

The prediction is a tensor of ``(paths, D)`` points. At a measurement, the limiting diffusion takes
them through the stretches of the run since the last one. With ``Φ(x)`` for the minimiser that the
real weights descend to, it then logs

    limit/trace = mean over paths of tr H(point)
    limit/gap   = root mean square over paths of ‖point − Φ(x)‖

Once an assumption of the limit fails, a forecast takes the point on instead, and it logs

    forecast/trace = tr H(point)
"""

import math
from collections.abc import Callable
from contextlib import suppress
from dataclasses import asdict, dataclass, replace
from functools import cached_property
from typing import Any

import torch
from torch import Tensor, nn

from ..curvature import hessian_trace, root_diagonal
from ..diffusion import (
    FLOW_STEPS,
    Group,
    StepRule,
    Training,
    examples_in,
    places_in,
    read_groups,
    read_moments,
    simulate,
)
from ..forecasting import RTOL, Course, Pace, Position, follow, require_followable, trace_at
from ..manifold import AssumptionError, Geometry, Linearisation
from ..noise import CovarianceNoise, LabelNoise, Noise, active
from ..objective import ObjectiveSpec, batch_size, named_weights, objective_of, own_noise
from ..optim import NoisyRun, is_adaptive
from ..stored.monitors import upgraded_limit_state
from ..support.progress import Task, announced
from ..support.randomness import mix
from ..support.validation import MOST_PATHS, non_negative, tolerance, work_limit
from .monitor import MeasureContext, Monitor
from .replay import gathered
from .run import Run
from .stretches import Stretch

_ADAPTIVE_KEYS, _FORECAST_KEY = ("limit/root_diagonal", "limit/stderr"), "forecast/trace"
FORECAST_INSTEAD = "The limit does not apply, so forecast/trace is logged in its place."
# The predicted values are measured more finely than the run's own, which they are drawn beside.
_TRACE_RTOL, _ROOT_PROBES = 0.003, 16
# Warnings of the simulation that begin with the same letters differ only in their figures.
_LETTERS_OF_A_KIND = 20


@dataclass(frozen=True)
class _Prediction:
    points: Tensor  # (paths, D)
    moments: Tensor | None = None  # Adam's v, (D,)
    stderr: float = 0.0  # of the points, from sampling Adam's drift
    backlog: Tensor | None = None  # with the ``pace``, the state of a forecast that has taken over
    pace: Pace | None = None

    def to(self, device: torch.device | str) -> "_Prediction":
        tensors = {name: each for name, each in vars(self).items() if isinstance(each, Tensor)}
        moved: dict[str, Any] = {name: each.to(device) for name, each in tensors.items()}
        return replace(self, **moved)


@dataclass(frozen=True)
class _Part:
    """The part of the run that a measurement has to predict."""

    objective: ObjectiveSpec  # with the data of all ranks
    noisy: NoisyRun
    noise: Noise | None  # at its end
    modes: frozenset[nn.Module]  # the modules that it has had in train mode
    stretches: list[Stretch]
    step: int  # at its end

    @cached_property
    def rows_per_example(self) -> float:
        """A stretch has counted rows, but the examples of a language model are its tokens."""
        x = self.objective.point()
        with self.objective.at(x) as loss:
            return loss.mean(
                lambda batch: x.new_tensor(batch_size(batch.batch) / examples_in(loss, batch)),
                x.new_zeros(()),
            ).item()


@dataclass(eq=False, repr=False, kw_only=True)
class LimitMonitor(Monitor):
    """Logs the predicted ``limit/trace``, and ``limit/gap``: how far the run is from that path.

    Where the limit does not apply, as with ReLU, batch norm or dropout, it says so once, and for
    SGD logs ``forecast/trace`` instead. For Adam and RMSprop it also logs the predicted
    ``limit/root_diagonal``. Where their drift is sampled, ``limit/stderr`` is the point's error.

    The prediction follows the run's learning rates, momentum, weight decay, batch size and noise.
    It needs a ``NoisyOptimizer`` around SGD, Adam, AdamW or RMSprop, and all the training data:
    here ``data`` is the whole of it on every process, and ``examples`` is 4,096 by default.

    >>> import labelnoise_torch as ln
    >>> model, mse = nn.Linear(1, 1), nn.MSELoss()
    >>> x, y = data = torch.ones(1, 1), torch.ones(1, 1)
    >>> sgd = torch.optim.SGD(model.parameters(), lr=0.1)
    >>> sgd = ln.NoisyOptimizer(sgd, ln.LabelNoise(std=0.1), seed=0)
    >>> tracker = ln.Tracker(model, [ln.LimitMonitor(1)], data=data, criterion=mse, optimizer=sgd)
    >>> with sgd.noisy():
    ...     mse(model(x), y).backward()
    >>> sgd.step()
    >>> round(tracker.step(data)["limit/trace"], 3)
    4.0

    Args:
        start_step: The prediction starts from the weights at this step, or where noise is first on
            after it.
        rtol: The accuracy of the limit's simulation.
        paths: How many paths to simulate, for a noise that moves at random along the manifold. The
            trace is their mean, and the gap their root mean square.
    """

    start_step: int = 0
    rtol: float = 1e-3
    paths: int = 4

    keys = ("limit/trace", "limit/gap", *_ADAPTIVE_KEYS, _FORECAST_KEY)
    follows_steps = True
    needs_all_data, usual_sample_size = True, 4096
    state_format = 3

    def __post_init__(self) -> None:
        super().__post_init__()
        self.start_step = math.ceil(non_negative("start_step", self.start_step))
        self.rtol = tolerance("rtol", self.rtol)
        self.paths = work_limit("paths", self.paths, MOST_PATHS)

    def reset_state(self) -> None:
        super().reset_state()
        self._prediction: _Prediction | None = None  # until it has started
        self._stretches: list[Stretch] = []  # that are yet to be simulated
        self._closed: Stretch | None = None  # a point is due at its end, so it takes no more steps
        self._trained_modules: set[nn.Module] = set()  # in train mode since the last point
        self._step_settings: tuple[Noise | None, list[Group], int] | None = None

    def is_point(self, metrics: dict[str, float]) -> bool:
        return super().is_point(metrics) or _FORECAST_KEY in metrics

    def charted_keys(self, run: Run) -> set[str]:
        unused = [_FORECAST_KEY] if is_adaptive(run.only_optimizer()) else _ADAPTIVE_KEYS
        return super().charted_keys(run).difference(unused)

    def _lacks_data(self) -> str:
        return (
            "LimitMonitor needs all the training data, which decides where the run goes, and "
            f"could not take it from the loader. Raise examples= (now {self.sample_size}), or "
            "pass data=."
        )

    def begin(self, run: Run) -> None:
        loader = run.loader_info()
        is_too_large = (loader.examples or 0) > self.sample_size
        has_data = self.data is not None or run.data is not None
        if not has_data and (is_too_large or loader.draws_with_replacement):
            raise ValueError(self._lacks_data())
        for stretch in self._stretches:
            if stretch.missing_noise:
                stretch.noise, stretch.missing_noise = self.noise_in(run), None

    def before_step(self, run: Run) -> None:
        self._step_settings = None
        self._trained_modules.update(module for module in run.modules() if module.training)
        noise = active(self.noise_in(run))
        try:
            groups = _optimizer_settings(run, noise)
        except AssumptionError:
            return  # the next measurement says so
        noisy = run.noisy_runs()[0]
        if self._prediction is None and noise is not None and run.step >= self.start_step:
            self._prediction = _starting_prediction(run, noisy)
        if self._prediction is not None and any(group.rate for group in groups):
            self._step_settings = noise, groups, noisy.streams.step

    def after_step(self, run: Run, examples: int) -> None:
        settings, self._step_settings = self._step_settings, None
        if settings is None:
            return
        noise, groups, steps_before = settings
        steps = run.noisy_runs()[0].streams.step - steps_before
        if steps > 0:  # a gradient scaler may have skipped the step
            last = self._stretches[-1] if self._stretches else None
            if last is None or last is self._closed or not last.admits(noise, groups):
                self._stretches.append(Stretch.starting(noise, groups))
            self._stretches[-1].add(steps, examples, groups)

    def note(self, run: Run) -> tuple[bool, Stretch | None]:
        """Whether the prediction has started, and the last stretch that belongs to this point."""
        self._closed = self._stretches[-1] if self._stretches else None
        return self._prediction is not None, self._closed

    def measure(self, context: MeasureContext) -> dict[str, float]:
        run, (had_started, last) = context.run, context.note
        noise = self.noise_in(run)
        groups = _optimizer_settings(run, active(noise))
        if not run.ranks.first(had_started and self._prediction is not None):
            return {}
        due = next((n + 1 for n, each in enumerate(self._stretches) if each is last), 0)
        stretches, self._stretches = self._stretches[:due], self._stretches[due:]
        trained, self._trained_modules = frozenset(self._trained_modules), set()
        try:
            pool, noisy = context.pool, run.noisy_runs()[0]
            objective = pool.whole().objective.gathered()
            _require_same_parameters(objective, noisy, noise)
            modes = trained or objective.state.in_train_mode  # as after a resume
            if not pool.has_all_data or pool.ranks.total(pool.repeats_examples):
                other = _obstacle_to_the_limit(objective, modes) or ""
                raise ValueError(f"{self._lacks_data()} Or train for a whole epoch. {other}")
            due_part = _Part(objective, noisy, noise, modes, stretches, context.step)
            self._prediction, metrics = run.ranks.on_first(lambda: self._predict(due_part, groups))
        except Exception as error:
            self._prediction, self._stretches = None, []
            error.add_note("The prediction starts again from the present weights.")
            raise
        return metrics

    def _predict(self, part: _Part, groups: list[Group]) -> tuple[_Prediction, dict[str, float]]:
        """The prediction after this part of the run, and its metrics. Rank 0 does this alone."""
        assert self._prediction is not None
        x = part.objective.point()
        start = replace(self._prediction, points=self._prediction.points.to(x)).to(x.device)
        with announced(self.name, is_logged=False) as task:
            if start.pace is not None:
                return _forecast(part, start, task)
            try:
                return self._limit(part, start, groups, task)
            except AssumptionError as error:
                reason = str(error)
            try:
                found = _forecast(part, start, task)
            except AssumptionError as error:
                raise AssumptionError(f"{reason} Nor can the run be forecast. {error}") from None
        self.warn_once("forecast", f"{FORECAST_INSTEAD} {reason}")
        return found

    def _limit(
        self, part: _Part, prediction: _Prediction, groups: list[Group], task: Task
    ) -> tuple[_Prediction, dict[str, float]]:
        objective, noisy, stretches = part.objective, part.noisy, part.stretches
        x = objective.point()
        if reason := _obstacle_to_the_limit(objective, part.modes):
            raise AssumptionError(reason)
        for index, stretch in enumerate(stretches):
            training = _training_in(stretch, part, prediction, self._warn_by_kind)
            seed = mix(part.step, index)
            prediction = self._simulated(objective, training, prediction, stretch.time, seed, task)
            groups = stretch.mean_groups()
        by_parameter = [groups[n] for n in places_in(noisy.inner, objective.state.parameters)]

        def project(point: Tensor) -> Tensor:
            return _projected(objective, point, by_parameter, prediction.moments, self.rtol)

        if not stretches:  # the first points are weights of the run, which lie off the manifold
            prediction = replace(prediction, points=torch.stack([*map(project, prediction.points)]))
        points, public = prediction.points, objective_of(objective)
        traces = [hessian_trace(public, point, rtol=_TRACE_RTOL, seed=0).value for point in points]
        gap = (points - project(x)).square().sum(1).mean().sqrt()
        metrics = {"limit/trace": sum(traces) / len(traces), "limit/gap": gap.item()}
        if groups[0].forgetting:
            roots = root_diagonal(objective, points[0], _ROOT_PROBES, seed=0)
            metrics["limit/root_diagonal"] = roots.value
        if prediction.stderr:
            metrics["limit/stderr"] = prediction.stderr
        return prediction.to("cpu"), metrics

    def _simulated(
        self,
        objective: ObjectiveSpec,
        training: Training,
        start: _Prediction,
        time: float,
        seed: int,
        task: Task,
    ) -> _Prediction:
        """After so much slow time. Noise along the manifold splits one point into ``paths``."""
        if training.noise is None and not any(g.forgetting or g.decay for g in training.groups):
            return start
        is_flow = training.noise is None or isinstance(training.noise, LabelNoise)
        paths = 1 if is_flow or len(start.points) > 1 else self.paths
        objective, rtol, ends = objective.under(training.noise), self.rtol if is_flow else None, []
        for n, x in enumerate(start.points):
            trajectory, flow = simulate(
                objective, training, [time], x, paths, rtol, mix(seed, n), task
            )
            if reason := next(filter(None, trajectory.exit_reason), None):
                raise AssumptionError(f"The prediction has ended: {reason}.")
            ends.append(trajectory.points[:, 0])
        # Each stretch has probes of its own, so their errors are independent.
        stderr = math.hypot(start.stderr, flow.stderr_at(time))
        return _Prediction(torch.cat(ends), flow.moments, stderr)

    def _warn_by_kind(self, message: str) -> None:
        self.warn_once("".join(filter(str.isalpha, message))[:_LETTERS_OF_A_KIND], message)

    def state_dict(self) -> dict[str, Any]:
        prediction = self._prediction
        return {
            **super().state_dict(),
            "points": prediction and prediction.points,
            "stretches": [stretch.stored() for stretch in self._stretches],
            "moments": prediction and prediction.moments,
            "stderr": prediction.stderr if prediction else 0.0,
            "backlog": prediction and prediction.backlog,
            "pace": prediction and prediction.pace and asdict(prediction.pace),
        }

    def load_state_dict(self, state: dict[str, Any]) -> None:
        state = upgraded_limit_state(state)
        super().load_state_dict(state)
        self._stretches = [Stretch.restored(fields) for fields in state["stretches"]]
        self._prediction = None
        if state["points"] is not None:
            parts = state["points"], state["moments"], state["stderr"], state["backlog"]
            self._prediction = _Prediction(*parts, state["pace"] and Pace(**state["pace"]))


def _optimizer_settings(run: Run, noise: Noise | None) -> list[Group]:
    """One for each parameter group. Raises for a run that the theory does not cover."""
    runs, reason = run.noisy_runs(), None
    if len(run.optimizers()) != 1 or not runs or run.only_optimizer() is not runs[0].inner:
        reason = "it needs a single optimizer, which is a NoisyOptimizer around torch's own"
    elif runs[0].penalty is not None and runs[0].penalty.strength:
        reason = "it predicts the effect of noise alone, and this run has a TracePenalty"
    elif run.clips_gradients:
        reason = "gradient clipping changes the noise"
    if reason:
        raise AssumptionError(f"This run is outside the theory: {reason}.")
    groups = read_groups(runs[0].inner)
    if groups[0].forgetting and not isinstance(noise, LabelNoise | None):
        raise AssumptionError(
            "This run is outside the theory: the limit of Adam and RMSprop is known only under "
            "LabelNoise. Use that, or SGD."
        )
    # A group that trains nothing must not set the slow time, so it copies one that does.
    trains = [any(p.requires_grad for p in group["params"]) for group in runs[0].inner.param_groups]
    stand_in = groups[trains.index(True) if any(trains) else 0]
    return [group if used else stand_in for group, used in zip(groups, trains, strict=True)]


def _starting_prediction(run: Run, noisy: NoisyRun) -> _Prediction:
    """The present weights, with Adam's ``v`` if the optimizer has one already."""
    weights = list(named_weights(run.model, run.criteria(), run.weights()).values())
    point, moments = torch.cat([gathered(p.detach()).reshape(-1) for p in weights]), None
    with suppress(AssumptionError):
        moments = read_moments(noisy.inner, weights, gathered)
    return _Prediction(point[None], moments)


def _obstacle_to_the_limit(objective: ObjectiveSpec, modes: frozenset[nn.Module]) -> str | None:
    """Why the model has no limit on any data, with these modules in train mode."""
    if reason := own_noise(objective, objective.point(), modes):
        return reason
    try:
        Geometry(objective, objective.point()).derivatives.require_smooth()
    except AssumptionError as error:
        return str(error)
    return None


def _forecast(part: _Part, start: _Prediction, task: Task) -> tuple[_Prediction, dict[str, float]]:
    """The forecast after this part of the run, and its metrics."""
    objective, sgd, x = part.objective, part.noisy.inner, start.points[0].clone()
    parameters = objective.state.parameters
    for noise in (active(part.noise), *(stretch.noise for stretch in part.stretches)):
        require_followable(sgd, noise, parameters)
    backlog = torch.zeros_like(x) if start.backlog is None else start.backlog.to(x, copy=True)
    position = Position(x, backlog, start.pace or Pace())
    for stretch in part.stretches:
        if sum(phase.steps for phase in stretch.phases) != stretch.steps or not stretch.steps:
            raise AssumptionError("The checkpoint is from a release that did not keep the rates.")
        size, places = _batch_size_in(stretch, part), _places_in(stretch, part)
        course = Course(stretch.phases, size, places, part.modes)
        marks = [(stretch.steps, x)] if stretch is part.stretches[-1] else []
        follow(objective.under(stretch.noise), course, position, RTOL, 0, task, marks)
    trace = trace_at(objective_of(objective), x, seed=0).value
    prediction = _Prediction(x[None], backlog=backlog, pace=position.pace)
    return prediction.to("cpu"), {_FORECAST_KEY: trace}


def _require_same_parameters(objective: ObjectiveSpec, run: NoisyRun, noise: Noise | None) -> None:
    measured, trained = [*map(id, objective.state.parameters)], [*map(id, run.trainable())]
    if not set(measured) <= set(trained):
        raise AssumptionError("Some trainable parameters are not in the optimizer. Freeze them.")
    if measured != trained and isinstance(noise, CovarianceNoise):
        raise AssumptionError(
            "CovarianceNoise needs the optimizer's parameters in the order of parameters()."
        )


def _batch_size_in(stretch: Stretch, part: _Part) -> float:
    return round(stretch.time / stretch.time_per_example / part.rows_per_example, 4)


def _places_in(stretch: Stretch, part: _Part) -> list[int]:
    """The stretch's group of each parameter."""
    places = places_in(part.noisy.inner, part.objective.state.parameters)
    if max(places) >= len(stretch.decays):
        raise AssumptionError("The optimizer has gained parameters.")
    return places


def _training_in(
    stretch: Stretch, part: _Part, prediction: _Prediction, warn: Callable[[str], None]
) -> Training:
    """The stretch as ``simulate`` takes it."""
    _require_same_parameters(part.objective, part.noisy, stretch.noise)
    size = _batch_size_in(stretch, part)
    groups = stretch.mean_groups()
    by_parameter = [groups[place] for place in _places_in(stretch, part)]
    return Training(stretch.noise, size, by_parameter, prediction.moments, warn=warn)


def _projected(
    objective: ObjectiveSpec, x: Tensor, groups: list[Group], moments: Tensor | None, rtol: float
) -> Tensor:
    """``Φ(x)`` for an optimizer with these settings of each parameter, and this ``v``."""
    geometry = Geometry(objective, x)
    if all(group.rate for group in groups):  # a warm-up starts at a rate of zero
        rule, start = StepRule(groups, objective.state.sizes, geometry.start), geometry.start
        if rule.is_adaptive and (moments is None or moments.isnan().any()):
            # v is the diagonal times the size of the noise, on which Φ does not depend.
            moments = Linearisation(geometry.derivatives, start).diagonal()
        geometry.scales = rule.scales(None if moments is None else moments.to(start))
    return geometry.limit(rtol, FLOW_STEPS).to(x.dtype)
