"""How many steps the next stride may stand for.

A stride of ``h`` steps adds their whole descent to a *backlog*, and moves by a share of that:

    backlog ← backlog − h η force,      x ← x + (h / m) backlog,      backlog ← (1 − h / m) backlog

This is heavy-ball momentum with a *memory* of ``m`` steps, and for ``h = 1`` it is SGD itself.
Nothing is lost, but ``x`` lags by about ``m`` steps. In return the top eigenvalue ``λ`` limits only
``h² η / m``, and not ``h η``. Three errors bound ``h``, each from what the last strides measured:

    lag       m is at most ``rtol`` of the steps at the next point that is reported, and the stride
              has to be stable with it
    heat      h steps' worth of the force's own noise is a small share of the real run's noise
    probes    there are enough strides to average the probes' scatter down to ``rtol``
"""

import math
from dataclasses import dataclass, replace

from .force import Sample
from .pace import Pace

RTOL = 0.03
# For h² η λ / m, whose true limit is 2 to 4: the most, and what it is where the lag allows.
_STABLE, _CALM = 1.8, 0.5
_EARLY = 4.0  # far from the next point, the lag may be this many times ``rtol`` of the steps so far
_HEAT_PER_RTOL = 7.0
_HOT_SAMPLE = 3.0  # against the mean heat that is allowed: such a stride is cut short
_GROWTH = 1.1  # of the steps, between the places at which the remaining strides are estimated


@dataclass(frozen=True)
class StrideRule:
    """For one phase. ``rate`` and ``decay`` are the largest of any group."""

    rtol: float
    next_point: int  # the step at which one is reported
    horizon: int  # the step up to which the forecast goes
    rate: float
    decay: float
    batches: int  # that a stride averages over

    def _stiffness(self, pace: Pace) -> float:
        return self.rate * (pace.top + self.decay)

    def _most_memory(self, pace: Pace) -> float:
        steps = max(pace.steps, min(_EARLY * pace.steps, self.next_point / 2))
        return max(pace.memory, self.rtol * steps)

    def longest(self, pace: Pace, own: Sample | None = None) -> int:
        """``own`` is the stride's sample, once it has one. That may show a sudden cliff."""
        if own is not None:
            heat = max(pace.heat, own.heat / _HOT_SAMPLE)
            pace = replace(pace, top=max(pace.top, own.curvature), heat=heat)
        bounds = [memory := self._most_memory(pace)]
        if (stiffness := self._stiffness(pace)) > 0:
            bounds.append(math.sqrt(_STABLE * memory / stiffness))
        if pace.heat:
            bounds.append(_HEAT_PER_RTOL * self.rtol * pace.energy * self.batches / pace.heat)
        if pace.scatter:
            bounds.append(self.horizon * self.rtol**2 / pace.scatter)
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
