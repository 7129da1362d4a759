"""The monitor that runs the limiting diffusion beside real training."""

from contextlib import suppress
from dataclasses import replace
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from ..curvature import hessian_trace, root_diagonal
from ..diffusion import Group, places_in, read_groups, read_moments
from ..manifold import AssumptionError
from ..noise import LabelNoise, Noise, active
from ..objective import ObjectiveSpec, named_weights, objective_of, own_noise
from ..optim import NoisyRun, is_adaptive, is_storable
from ..support.randomness import mix
from ..support.validation import MOST_PATHS, non_negative, tolerance, work_limit
from .moment import gathered
from .monitor import LossFunction, Monitor, NoiseChoice, Occasion, with_shared_arguments
from .prediction import Prediction, Stretch, advance, projected, require_predictable, training_of
from .run import Run
from .subject import ALL_EXAMPLES, Wish

_ADAPTIVE_KEYS = ("limit/root_diagonal", "limit/stderr")
_TRACE_RTOL, _ROOT_PROBES = 0.003, 16
_KIND_LETTERS = 20


@with_shared_arguments
class LimitMonitor(Monitor):
    """Logs the predicted ``limit/trace``, and ``limit/gap``: how far the run is from that path.

    For Adam and RMSprop it also logs the predicted ``limit/root_diagonal``. Where their drift is
    sampled, ``limit/stderr`` is the error of the predicted point.

    The prediction follows the run's learning rates, momentum, weight decay, batch size and noise.
    It needs a smooth model, a ``NoisyOptimizer`` around SGD, Adam, AdamW or RMSprop, and all the
    training data: here ``data`` is the whole of it on every process, and ``examples`` is 4,096 by
    default.

    Args:
        start_step: The prediction starts from the weights at this step, or where noise is first on
            after it.
        rtol: The accuracy of the simulation.
        paths: How many paths to simulate, for a noise that moves at random along the manifold. The
            trace is their mean, and the gap their root mean square.
    """

    keys = ("limit/trace", "limit/gap", *_ADAPTIVE_KEYS)
    _follows_steps, _newest_format = True, 2
    _sealed: Stretch | None = None  # a point is due at its end, so no step is added to it
    _moments: Tensor | None = None  # these three also for a monitor that an earlier release pickled
    _stderr = 0.0
    _training: frozenset[nn.Module] = frozenset()

    def __init__(
        self,
        every_n_steps: int | None = None,
        *,
        start_step: int = 0,
        rtol: float = 1e-3,
        paths: int = 4,
        data: Any = None,
        loss_fn: LossFunction | None = None,
        noise: NoiseChoice = "auto",
        prefix: str = "",
        examples: int | None = None,
        batch_statistics: bool = True,
    ) -> None:
        super().__init__(
            every_n_steps,
            data=data,
            loss_fn=loss_fn,
            noise=noise,
            prefix=prefix,
            examples=examples,
            batch_statistics=batch_statistics,
        )
        self._start_step = non_negative("start_step", start_step)
        self._rtol, self._paths = tolerance("rtol", rtol), work_limit("paths", paths, MOST_PATHS)

    def _reset(self) -> None:
        super()._reset()
        self._points: Tensor | None = None
        self._stretches: list[Stretch] = []
        self._unstorable: list[Stretch] = []
        self._moments, self._stderr, self._training = None, 0.0, frozenset()
        self._step_settings: tuple[Noise | None, list[Group], int] | None = None

    def _wish(self) -> Wish:
        return replace(super()._wish(), needs_all=True)

    def _lacks_data(self) -> str:
        return (
            "LimitMonitor needs all the training data, which defines the manifold, and could not "
            f"take it from the loader. Raise examples= (now {self._examples or ALL_EXAMPLES}), or "
            "pass data=."
        )

    def _begin(self, run: Run) -> None:
        census = run.census()
        is_too_large = (census.examples or 0) > (self._examples or ALL_EXAMPLES)
        has_data = self._data is not None or run.data is not None
        if not has_data and (is_too_large or census.draws_with_replacement):
            raise ValueError(self._lacks_data())
        for stretch in self._unstorable:
            stretch.noise = self._noise(run)

    def _charted(self, run: Run) -> set[str]:
        unused = () if is_adaptive(run.only_optimizer()) else _ADAPTIVE_KEYS
        return super()._charted(run).difference(unused)

    def _groups(self, run: Run) -> list[Group]:
        """The optimizer's settings. Raises for a run that the theory does not cover."""
        runs, reason = run.noisy_runs(), None
        if len(run.optimizers()) != 1 or not runs or run.only_optimizer() is not runs[0].inner:
            reason = "it needs a single optimizer, which is a NoisyOptimizer around torch's own"
        elif runs[0].penalty is not None and runs[0].penalty.strength:
            reason = "it predicts the effect of noise alone, and this run has a TracePenalty"
        elif run.clips_gradients:
            reason = "gradient clipping changes the noise"
        if reason:
            raise AssumptionError(f"This run is outside the theory: {reason}.")
        groups, noise = read_groups(runs[0].inner), active(self._noise(run))
        if groups[0].forgetting and not isinstance(noise, LabelNoise | None):
            raise AssumptionError(
                "This run is outside the theory: the limit of Adam and RMSprop is known only under "
                "LabelNoise. Use that, or SGD."
            )
        # A group that trains nothing must not set the clock, so it stands in for one that does.
        own = runs[0].inner.param_groups
        trains = [any(p.requires_grad for p in group["params"]) for group in own]
        stand_in = groups[trains.index(True) if any(trains) else 0]
        return [group if used else stand_in for group, used in zip(groups, trains, strict=True)]

    def _before_step(self, run: Run) -> None:
        self._step_settings = None
        self._training |= {module for module in run.modules() if module.training}
        try:
            groups = self._groups(run)
        except AssumptionError:
            return  # the next measurement says so
        noisy, noise = run.noisy_runs()[0], active(self._noise(run))
        if self._points is None and noise is not None and run.step >= self._start_step:
            trainable = [*named_weights(run.model, run.criteria(), run.weights()).values()]
            self._points = torch.cat([gathered(p.detach()).reshape(-1) for p in trainable])[None]
            with suppress(AssumptionError):
                self._moments = read_moments(noisy.inner, trainable, gathered)
        if self._points is not None and any(group.rate for group in groups):
            self._step_settings = noise, groups, noisy.streams.step

    def _after_step(self, run: Run, examples: int) -> None:
        if self._step_settings is not None:
            noise, groups, before = self._step_settings
            if (steps := run.noisy_runs()[0].streams.step - before) > 0:
                last = self._stretches[-1] if self._stretches else None
                if last is None or last is self._sealed or not last.admits(noise, groups):
                    self._stretches.append(Stretch.starting(noise, groups))
                self._stretches[-1].add(steps, examples, groups)
        self._step_settings = None

    def _note(self, run: Run) -> tuple[bool, Stretch | None]:
        """Whether the prediction has begun, and the last stretch that belongs to this point."""
        self._sealed = self._stretches[-1] if self._stretches else None
        return self._points is not None, self._sealed

    def _measure(self, occasion: Occasion, objective: ObjectiveSpec) -> dict[str, float]:
        run, (has_begun, last) = occasion.run, occasion.note
        groups = self._groups(run)
        if not run.ranks.first(has_begun and self._points is not None):
            return {}
        due = next((n + 1 for n, each in enumerate(self._stretches) if each is last), 0)
        stretches, self._stretches = self._stretches[:due], self._stretches[due:]
        training, self._training = self._training, frozenset()
        try:
            objective, noisy = objective.gathered(), run.noisy_runs()[0]
            if reason := own_noise(objective, objective.point(), training):
                raise AssumptionError(f"This run is outside the theory. {reason}")
            require_predictable(objective, noisy, self._noise(run))
            if not occasion.prepared.is_whole:
                raise ValueError(f"{self._lacks_data()} Or train for a whole epoch.")
            prediction, metrics = run.ranks.on_first(
                lambda: self._predict(objective, noisy, groups, stretches, occasion.step)
            )
        except Exception as error:
            self._points, self._stretches, self._moments, self._stderr = None, [], None, 0.0
            error.add_note("The prediction starts again from the present weights.")
            raise
        self._points, self._moments = prediction.points, prediction.moments
        self._stderr = prediction.stderr
        return metrics

    def _doubt(self, message: str) -> None:
        """Once for each kind, whose figures change from point to point."""
        self._warn_once("".join(filter(str.isalpha, message))[:_KIND_LETTERS], message)

    def _predict(
        self,
        objective: ObjectiveSpec,
        run: NoisyRun,
        groups: list[Group],
        stretches: list[Stretch],
        step: int,
    ) -> tuple[Prediction, dict[str, float]]:
        assert self._points is not None
        x = objective.point()
        prediction = Prediction(self._points.to(x), self._moments, self._stderr).to(x.device)
        for index, stretch in enumerate(stretches):
            training, seed = (
                training_of(objective, run, stretch, prediction, self._doubt),
                mix(step, index),
            )
            options = stretch.time, self._paths, self._rtol, seed
            prediction, groups = (
                advance(objective, training, prediction, *options),
                stretch.mean_groups(),
            )
        own = [groups[place] for place in places_in(run.inner, objective.state.parameters)]
        project = partial(projected, objective, own, prediction.moments, self._rtol)
        if not stretches:
            prediction = replace(prediction, points=torch.stack([*map(project, prediction.points)]))
        points = prediction.points
        traces = [
            hessian_trace(objective_of(objective), p, rtol=_TRACE_RTOL, seed=0).value
            for p in points
        ]
        gap = (points - project(x)).square().sum(1).mean().sqrt()
        metrics = {"limit/trace": sum(traces) / len(traces), "limit/gap": gap.item()}
        if groups[0].forgetting:
            roots = root_diagonal(objective, points[0], _ROOT_PROBES, seed=0)
            metrics["limit/root_diagonal"] = roots.value
        if prediction.stderr:
            metrics["limit/stderr"] = prediction.stderr
        return prediction.to("cpu"), metrics

    def state_dict(self) -> dict[str, Any]:
        stretches = [each.stored() for each in self._stretches]
        state = {**super().state_dict(), "points": self._points, "stretches": stretches}
        if self._moments is None and not any(each.groups for each in self._stretches):
            return state
        return {**state, "version": 2, "moments": self._moments, "stderr": self._stderr}

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        self._moments, self._stretches = None, []  # so that no more than format 1 is asked for
        super().load_state_dict(state_dict)
        self._points, self._moments = state_dict["points"], state_dict.get("moments")
        self._stderr = state_dict.get("stderr", 0.0)
        self._stretches = [Stretch.restored(fields) for fields in state_dict["stretches"]]
        pairs = zip(self._stretches, state_dict["stretches"], strict=True)
        self._unstorable = [each for each, fields in pairs if not is_storable(fields["noise"])]
