"""How many steps the next stride may stand for.

A stride of ``h`` steps adds their whole descent to a *backlog*, and moves by a share of that:

    backlog ← backlog − h η force,      x ← x + (h / m) backlog,      backlog ← (1 − h / m) backlog

This is heavy-ball momentum with a *memory* of ``m`` steps, and for ``h = 1`` it is SGD itself.
Nothing is lost, but ``x`` lags by about ``m`` steps. In return the top eigenvalue ``λ`` limits only
``h² η / m``, and not ``h η``. Three errors bound ``h``, each from what the last strides measured:

    lag       m is at most ``rtol`` of the steps so far, and the stride has to be stable with it
    heat      h steps' worth of the force's own noise is a small share of the real run's noise
    probes    there are enough strides to average the probes' scatter down to ``rtol``
"""

import math
from dataclasses import dataclass, replace

from .force import Sample

RTOL = 0.03
# For h² η λ / m, whose true limit is 2 to 4: the most, and what it is where the lag allows.
_STABLE, _CALM = 1.5, 0.5
_HOT_SAMPLE = 3.0  # against the mean heat that is allowed: such a stride is cut short
_HEAT_PER_RTOL = 5.0
# A probe moves the outputs by this many times the real jitter. That jitter also fills the soft
# directions, and so flips more gates for its size. With 1 the weights of a ReLU network were a
# fifth further off, and from 3 up the probes' noise took over.
_REACH = 1.75
_MOST_REACH = 30.0  # against that for the top eigenvalue, as rounding may hide the curvature
# The weight of the newest value in a mean.
_FORGETTING, _FORGETTING_OF_SCATTER, _FORGETTING_OF_ROUGHNESS = 0.1, 0.02, 0.2
_MOST_FEEDBACK = 0.9
_TOP_KEPT = 0.7  # at each new look, as another batch may be sharper than the one that is watched
_GROWTH = 1.1  # of the steps, between the places at which the remaining strides are estimated


@dataclass(frozen=True)
class Pace:
    """What the strides so far have shown. The fields of ``Sample`` are its recent means."""

    steps: int = 0
    samples: int = 0
    memory: float = 1.0  # it never shrinks, which would turn the backlog's noise into a jump
    top: float = 0.0  # eigenvalue
    roughness: float = 0.0
    energy: float = 0.0
    curvature: float = 0.0
    heat: float = 0.0
    echo: float = 0.0
    scatter: float = 1.0  # the variance of the energy, over its squared mean

    def seen(self, sample: Sample) -> "Pace":
        weight = max(1 / (self.samples + 1), _FORGETTING)
        means = {
            name: getattr(self, name) + weight * (value - getattr(self, name))
            for name, value in vars(sample).items()
        }
        miss = (sample.energy / means["energy"] - 1) ** 2 if means["energy"] else 0.0
        weight = max(1 / (self.samples + 2), _FORGETTING_OF_SCATTER)
        scatter = self.scatter + weight * (miss - self.scatter)
        top = max(self.top, sample.eigenvalue)
        return replace(self, samples=self.samples + 1, scatter=scatter, top=top, **means)

    def with_roughness(self, roughness: float) -> "Pace":
        weight = _FORGETTING_OF_ROUGHNESS if self.roughness else 1.0
        return replace(self, roughness=self.roughness + weight * (roughness - self.roughness))

    def with_top(self, top: float) -> "Pace":
        return replace(self, top=max(top, _TOP_KEPT * self.top))

    def jitter(self, rate: float) -> float:
        """The multiple of ``s u`` that raises the loss as much as the real run's jitter does."""
        least = 1 / (self.top or 1.0)
        inverse = self.energy / self.curvature if self.curvature > 0 else least
        return math.sqrt(rate / 2 * min(max(inverse, least), _MOST_REACH**2 * least))

    def reach(self, rate: float) -> float:
        return _REACH * self.jitter(rate)

    def feedback(self, rate: float) -> float:
        """The share of a step's noise that the jitter itself brings, as it leaves each example a
        little unfitted. At 1 the jitter would grow without bound."""
        return min(self.echo * self.jitter(rate) ** 2, _MOST_FEEDBACK)


@dataclass(frozen=True)
class StrideRule:
    """For one phase. ``rate`` is the largest, and ``decay`` its weight decay's curvature."""

    rtol: float
    horizon: int  # the step up to which the forecast goes
    rate: float
    decay: float
    batches: int  # that a stride averages over

    def _stiffness(self, pace: Pace) -> float:
        return self.rate * (pace.top + self.decay)

    def _most_memory(self, pace: Pace) -> float:
        return max(pace.memory, self.rtol * pace.steps)

    def longest(self, pace: Pace, own: Sample | None = None) -> int:
        """``own`` is the stride's sample, once it has one. That may show a sudden cliff."""
        if own is not None:
            heat = max(pace.heat, own.heat / _HOT_SAMPLE)
            pace = replace(pace, top=max(pace.top, own.eigenvalue), heat=heat)
        memory = self._most_memory(pace)
        bounds = [memory, self.horizon * self.rtol**2 / (pace.scatter or math.ulp(1))]
        if stiffness := self._stiffness(pace):
            bounds.append(math.sqrt(_STABLE * memory / stiffness))
        if pace.heat:
            bounds.append(_HEAT_PER_RTOL * self.rtol * pace.energy * self.batches / pace.heat)
        return max(int(min(bounds)), 1)

    def after(self, pace: Pace, length: int) -> Pace:
        """With no more memory than a stride of this length needs."""
        calm = min(length**2 * self._stiffness(pace) / _CALM, self._most_memory(pace))
        memory = max(pace.memory, length, calm if length > 1 else 1)
        return replace(pace, steps=pace.steps + length, memory=memory)

    def strides_left(self, pace: Pace) -> int:
        """An estimate, for which all that was measured stays as it is."""
        strides = 0.0
        while pace.steps < self.horizon:
            later = min(int(_GROWTH * pace.steps) + 1, self.horizon)
            strides += (later - pace.steps) / self.longest(pace)
            pace = replace(pace, steps=later)
        return math.ceil(strides)
