"""What ``LimitMonitor`` records of a run between two measurements.

A *stretch* is steps with one noise and nearly constant settings. For the limit it counts as its
slow time ``t = Σ η²``, with the batch size ``t / Σ (η² / B)``. A forecast also needs the rates
themselves, which are in its ``phases``.
"""

import math
from dataclasses import asdict, dataclass, field, replace
from typing import Any

from ..diffusion import Group
from ..forecasting import Phase, add_steps
from ..noise import Noise
from ..optim import describe, is_storable, rebuild

# Within a stretch, the share by which a setting may differ from that of its first step. Decays and
# Adam's rates are averaged, so only their spread is lost. The ratios between rates are not.
_DECAY_RTOL, _RATE_RTOL, _RATIO_RTOL = 0.1, 0.1, 0.01


@dataclass
class Stretch:
    """Steps with one noise, and much the same optimizer for each unit of slow time."""

    noise: Noise | None
    decays: list[float]  # λ / η at the first step, for each parameter group
    groups: list[Group]  # at the first step. Empty for SGD with one rate, where only ``t`` counts
    time: float = 0.0  # Σ η²
    time_per_example: float = 0.0  # Σ η² / B
    mean_decays: list[float] | None = None
    steps: int = 0
    missing_noise: dict[str, Any] | None = None  # describes one that a checkpoint could not hold
    phases: list[Phase] = field(default_factory=list)

    @classmethod
    def starting(cls, noise: Noise | None, groups: list[Group]) -> "Stretch":
        has_one_rate = all(math.isclose(ratio, 1) for ratio in _rate_ratios(groups))
        is_plain_sgd = has_one_rate and not groups[0].forgetting
        return cls(noise, _decay_ratios(groups), [] if is_plain_sgd else groups)

    def admits(self, noise: Noise | None, groups: list[Group]) -> bool:
        """Whether a step with these settings can be added."""
        other = Stretch.starting(noise, groups)
        if noise != self.noise or not _are_near(self.decays, other.decays, _DECAY_RTOL):
            return False
        if not self.groups or not other.groups:
            return self.groups == other.groups
        for first, new in zip(self.groups, groups, strict=True):
            if (first.forgetting, first.eps) != (new.forgetting, new.eps):
                return False
            # The limit of SGD does not depend on the rate itself, but that of Adam does.
            if first.forgetting and not _are_near([first.rate], [new.rate], _RATE_RTOL):
                return False
        return _are_near(_rate_ratios(self.groups), _rate_ratios(groups), _RATIO_RTOL)

    def add(self, steps: int, examples: int, groups: list[Group]) -> None:
        time, decays = steps * max(group.rate for group in groups) ** 2, _decay_ratios(groups)
        add_steps(self.phases, steps, [group.rate for group in groups], lambda: groups)
        self.time += time
        self.steps += steps
        self.time_per_example += time / examples
        pairs = zip(self.mean_decays or decays, decays, strict=True)
        self.mean_decays = [mean + (new - mean) * time / self.time for mean, new in pairs]

    def mean_groups(self) -> list[Group]:
        """The constant settings that have the same effect."""
        decays = self.mean_decays or self.decays
        if not self.groups:
            return [Group(rate=1.0, decay=decay) for decay in decays]
        rate = math.sqrt(self.time / self.steps)
        triples = zip(self.groups, _rate_ratios(self.groups), decays, strict=True)
        return [replace(g, rate=ratio * rate, decay=decay * rate) for g, ratio, decay in triples]

    def stored(self) -> dict[str, Any]:
        fields = dict(vars(self))
        fields["noise"] = fields.pop("missing_noise") or describe(self.noise)
        return fields | {name: [*map(asdict, fields[name])] for name in ("groups", "phases")}

    @classmethod
    def restored(cls, fields: dict[str, Any]) -> "Stretch":
        phases = [Phase(each["steps"], _groups(each["groups"])) for each in fields["phases"]]
        fields = {**fields, "groups": _groups(fields["groups"]), "phases": phases}
        noise = fields.pop("noise")
        if is_storable(noise):
            return cls(rebuild(noise), **fields)
        return cls(None, **fields, missing_noise=noise)


def _groups(stored: list[dict[str, Any]]) -> list[Group]:
    return [Group(**group) for group in stored]


def _rate_ratios(groups: list[Group]) -> list[float]:
    largest = max(group.rate for group in groups)
    return [group.rate / largest for group in groups]


def _decay_ratios(groups: list[Group]) -> list[float]:
    largest = max(group.rate for group in groups)
    return [group.decay / largest for group in groups]


def _are_near(first: list[float], second: list[float], rtol: float) -> bool:
    pairs = zip(first, second, strict=False)
    return len(first) == len(second) and all(abs(a - b) <= rtol * a for a, b in pairs)
