"""Carry predicted points through the steps that a real run has taken."""

import math
from collections.abc import Callable
from dataclasses import asdict, dataclass, replace
from typing import Any

import torch
from torch import Tensor

from ..diffusion import FLOW_STEPS, Group, StepRule, Training, examples_in, places_in, simulate
from ..manifold import AssumptionError, Geometry, Linearisation
from ..noise import CovarianceNoise, LabelNoise, Noise
from ..objective import ObjectiveSpec, batch_size
from ..optim import NoisyRun, describe, is_storable, rebuild
from ..support.randomness import mix

# Within a stretch, the share by which a setting may differ from that of its first step. The mean
# of the first two is used, so only their spread is lost.
_DECAYS, _RATES, _RATIOS = 0.1, 0.1, 0.01


def _are_near(first: list[float], second: list[float], share: float) -> bool:
    pairs = zip(first, second, strict=False)
    return len(first) == len(second) and all(abs(a - b) <= share * a for a, b in pairs)


def _over_the_rate(groups: list[Group], name: str) -> list[float]:
    rate = max(group.rate for group in groups)
    return [getattr(group, name) / rate for group in groups]


@dataclass
class Stretch:
    """Steps with one noise, and much the same optimizer for each unit of slow time."""

    noise: Noise | None
    decays: list[float]  # λ / η, for each parameter group
    time: float = 0.0
    time_per_example: float = 0.0  # Σ η² / B
    mean_decays: list[float] | None = None
    groups: list[Group] | None = None  # at the first step, unless that was of SGD with one rate
    steps: int = 0

    @classmethod
    def starting(cls, noise: Noise | None, groups: list[Group]) -> "Stretch":
        ratios = _over_the_rate(groups, "rate")
        is_plain = not groups[0].forgetting and all(math.isclose(ratio, 1) for ratio in ratios)
        return cls(noise, _over_the_rate(groups, "decay"), groups=None if is_plain else groups)

    def admits(self, noise: Noise | None, groups: list[Group]) -> bool:
        other = Stretch.starting(noise, groups)
        if noise != self.noise or not _are_near(self.decays, other.decays, _DECAYS):
            return False
        if self.groups is None or other.groups is None:
            return self.groups is other.groups
        pairs = list(zip(self.groups, groups, strict=True))
        is_same = all((a.forgetting, a.eps) == (b.forgetting, b.eps) for a, b in pairs)
        # The limit of SGD does not depend on the rate itself, but that of Adam does.
        adaptive = [[each.rate for each in own if each.forgetting] for own in (self.groups, groups)]
        ratios = [_over_the_rate(own, "rate") for own in (self.groups, groups)]
        return is_same and _are_near(*adaptive, _RATES) and _are_near(*ratios, _RATIOS)  # type: ignore[call-arg,arg-type]

    def add(self, steps: int, examples: int, groups: list[Group]) -> None:
        time, decays = steps * max(g.rate for g in groups) ** 2, _over_the_rate(groups, "decay")
        self.time, self.steps = self.time + time, self.steps + steps
        self.time_per_example += time / examples
        pairs = zip(self.mean_decays or decays, decays, strict=True)
        self.mean_decays = [mean + (new - mean) * time / self.time for mean, new in pairs]

    def mean_groups(self) -> list[Group]:
        """The constant settings that have the same effect."""
        decays = self.mean_decays or self.decays
        if self.groups is None:
            return [Group(rate=1.0, decay=decay) for decay in decays]
        rate = math.sqrt(self.time / self.steps)
        triples = zip(self.groups, _over_the_rate(self.groups, "rate"), decays, strict=True)
        return [replace(g, rate=ratio * rate, decay=decay * rate) for g, ratio, decay in triples]

    def stored(self) -> dict[str, Any]:
        fields = {**vars(self), "noise": describe(self.noise)}
        if self.groups is None:
            return {
                name: value for name, value in fields.items() if name not in ("groups", "steps")
            }
        return {**fields, "groups": [asdict(group) for group in self.groups]}

    @classmethod
    def restored(cls, fields: dict[str, Any]) -> "Stretch":
        """Without its noise, if that was a function."""
        noise = rebuild(fields["noise"]) if is_storable(fields["noise"]) else None
        groups = [Group(**group) for group in fields.get("groups", ())] or None
        return cls(**{**fields, "noise": noise, "groups": groups})


@dataclass(frozen=True)
class Prediction:
    """A point for each path. ``moments`` is Adam's ``v``, and ``stderr`` the error of the points
    that comes from sampling its drift."""

    points: Tensor
    moments: Tensor | None = None
    stderr: float = 0.0

    def to(self, device: torch.device | str) -> "Prediction":
        moments = None if self.moments is None else self.moments.to(device)
        return Prediction(self.points.to(device), moments, self.stderr)


def training_of(
    objective: ObjectiveSpec,
    run: NoisyRun,
    stretch: Stretch,
    prediction: Prediction,
    warn: Callable[[str], None],
) -> Training:
    _require_same_parameters(objective, run, stretch.noise)
    x, groups = prediction.points[0], stretch.mean_groups()
    with objective.at(x) as loss:
        # A language model's batch size counts tokens.
        rows_each = loss.mean(
            lambda batch: x.new_tensor(batch_size(batch.batch) / examples_in(loss, batch)),
            x.new_zeros(()),
        )
    size = round(stretch.time / stretch.time_per_example / rows_each.item(), 4)
    places = places_in(run.inner, objective.state.parameters)
    if max(places) >= len(groups):
        raise AssumptionError("The optimizer has gained parameters.")
    return Training(
        stretch.noise, size, [groups[place] for place in places], prediction.moments, warn=warn
    )


def advance(
    objective: ObjectiveSpec,
    training: Training,
    prediction: Prediction,
    time: float,
    paths: int,
    rtol: float,
    seed: int,
) -> Prediction:
    """After so much slow time. Tangent noise splits one point into ``paths``."""
    is_adaptive = any(group.forgetting for group in training.groups)
    if training.noise is None and not (is_adaptive or any(g.decay for g in training.groups)):
        return prediction
    is_flow = training.noise is None or isinstance(training.noise, LabelNoise)
    each = 1 if is_flow or len(prediction.points) > 1 else paths
    objective, ends = objective.under(training.noise), []
    for place, point in enumerate(prediction.points):
        options = each, rtol if is_flow else None, mix(seed, place)
        trajectory, flow = simulate(objective, training, [time], point, *options)
        if reason := next(filter(None, trajectory.exit_reason), None):
            raise AssumptionError(f"The prediction has ended: {reason}.")
        ends.append(trajectory.points[:, 0])
    # Each stretch has probes of its own.
    stderr = math.hypot(prediction.stderr, flow.stderr_at(time))
    return Prediction(torch.cat(ends), flow.moments, stderr)


def projected(
    objective: ObjectiveSpec, groups: list[Group], moments: Tensor | None, rtol: float, x: Tensor
) -> Tensor:
    """``Φ(x)`` for an optimizer with these settings of each parameter, and this ``v``."""
    geometry, sizes = Geometry(objective, x), objective.state.sizes
    if all(group.rate for group in groups):  # as they are not at the start of a warm-up
        rule, start = StepRule(groups, sizes, geometry.start), geometry.start
        if rule.is_adaptive and (moments is None or moments.isnan().any()):
            # Φ does not depend on the size of v, which is that of the noise.
            moments = Linearisation(geometry.derivatives, start).diagonal()
        geometry.scales = rule.scales(None if moments is None else moments.to(start))
    return geometry.limit(rtol, FLOW_STEPS).to(x.dtype)


def require_predictable(objective: ObjectiveSpec, run: NoisyRun, noise: Noise | None) -> None:
    """Raise for a model or an optimizer that no amount of data would make predictable."""
    _require_same_parameters(objective, run, noise)
    Geometry(objective, objective.point()).derivatives.require_smooth()


def _require_same_parameters(objective: ObjectiveSpec, run: NoisyRun, noise: Noise | None) -> None:
    parameters = objective.state.parameters
    if not set(map(id, parameters)) <= set(map(id, run.trainable())):
        raise AssumptionError("Some trainable parameters are not in the optimizer. Freeze them.")
    is_reordered = list(map(id, run.trainable())) != list(map(id, parameters))
    if is_reordered and isinstance(noise, CovarianceNoise):
        raise AssumptionError(
            "CovarianceNoise needs the optimizer's parameters in the order of parameters()."
        )
