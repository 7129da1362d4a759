"""One limit, ready to be evaluated or followed: its geometry, its coefficients and its start."""

import warnings
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace

import torch
from torch import Tensor
from tqdm import tqdm

from ..manifold import AssumptionError, Frame, Geometry, Linearisation, on_manifold_slack
from ..noise import LabelNoise, Noise
from ..objective import ObjectiveSpec
from .adaptive import AdaptiveModel
from .adaptive_stepper import AdaptiveStepper
from .dynamics import Dynamics
from .flow_stepper import FlowStepper
from .label_covariance import LabelCovariance
from .label_skew import LabelSkew
from .noise_models import NoiseModel, UserFunction, model_of
from .step_rule import Group, StepRule

SOLVE_SHARE = 0.1  # of a step's accuracy, for the solves within it
PROBES = 16


@dataclass(frozen=True)
class Training:
    """The run whose limit is wanted. ``groups`` has the settings of each trainable parameter, and
    ``moments`` is Adam's ``v``, with NaN where it has none yet."""

    noise: Noise | None
    batch_size: float
    groups: Sequence[Group]
    moments: Tensor | None = None
    extra_drift: Callable[[Tensor], Tensor] | None = None
    probes: int = PROBES
    warn: Callable[[str], None] = warnings.warn  # is told where the limit may not hold


class Problem:
    """``objective`` is under the run's noise, and ``rtol`` is the accuracy of the solves."""

    def __init__(
        self, objective: ObjectiveSpec, training: Training, x: Tensor, rtol: float, seed: int
    ) -> None:
        self._x, self._rtol, self._training = x, rtol, training
        self.geometry = geometry = Geometry(objective, x, rtol)
        derivatives, start = geometry.derivatives, geometry.start
        derivatives.require_smooth()
        # An optimizer skips a parameter without a gradient, and with it its decay.
        pairs = enumerate(training.groups)
        groups = [
            own if place in derivatives.used else replace(own, decay=0) for place, own in pairs
        ]
        self._rule = rule = StepRule(groups, objective.state.sizes, start)
        self._adaptive = self._adaptive_model(seed) if rule.is_adaptive else None
        noise: NoiseModel = self._adaptive or model_of(
            training.noise, derivatives, start, training.batch_size, x.dtype
        )
        extra = training.extra_drift and UserFunction(training.extra_drift, x.dtype)
        self.dynamics = Dynamics(noise, rule, extra)
        moments = self._moments(Linearisation(derivatives, start)) if rule.is_adaptive else None
        geometry.scales = rule.scales(moments)

    def _adaptive_model(self, seed: int) -> AdaptiveModel:
        training, geometry = self._training, self.geometry
        if not isinstance(training.noise, LabelNoise):
            raise AssumptionError(
                f"The limit of Adam and RMSprop is known only under LabelNoise, got "
                f"{training.noise}. Use label noise, or SGD."
            )
        covariance = LabelCovariance(geometry.derivatives, geometry.start, training.batch_size)
        if (constant := covariance.constant) is None:
            raise AssumptionError(
                "The limit of Adam and RMSprop needs label noise whose covariance is a multiple of "
                "the Hessian. Use one loss without class weights, smoothing or soft targets."
            )
        skew = LabelSkew(geometry.derivatives, geometry.start, covariance.batches_in_data)
        return AdaptiveModel(constant, skew, self._rule, training.probes, self._rtol, seed)

    def _moments(self, jacobian: Linearisation) -> Tensor:
        """The optimizer's ``v``, and where it has none the value at which that would settle."""
        assert self._adaptive is not None
        settled, given = self._adaptive.variances(jacobian), self._training.moments
        if given is None:
            return settled
        # After training without noise v may be zero, but the first noisy step adds this much.
        least = settled * self._rule.flat(lambda group: group.forgetting)
        return torch.where((given := given.to(settled)).isnan(), settled, given.maximum(least))

    def _ready(self, frame: Frame) -> Frame:
        if self._adaptive is not None:
            frame = self._adaptive.at(frame, self._moments(frame.linearisation))
        for doubt in self._rule.doubts(frame.top_eigenvalue, frame.scales):
            self._training.warn(doubt)
        return frame

    def frame_at_the_point(self) -> Frame:
        """It has to be on the manifold."""
        geometry, slack = self.geometry, on_manifold_slack(self._x)
        return self._ready(geometry.frame_on_manifold(geometry.start, slack, allows_edge=True))

    def frame_at_its_limit(self, max_steps: int) -> Frame:
        """At ``Φ`` of the point."""
        rtol = self._rtol / SOLVE_SHARE
        slack = max(on_manifold_slack(self._x), rtol)
        return self._ready(self.geometry.frame_at_limit(rtol, max_steps, slack))

    def flow(self, frame: Frame, end: float, bar: tqdm) -> FlowStepper:
        kind = FlowStepper if self._adaptive is None else AdaptiveStepper
        return kind(self.dynamics, frame, end, self._rtol / SOLVE_SHARE, bar)
