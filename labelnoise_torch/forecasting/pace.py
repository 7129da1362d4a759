"""What the strides so far have measured, and the size of the real run's jitter that follows.

Along a direction of curvature ``λ``, a run's weights jitter with the variance ``η Σ / 2λ``. So a
move by ``√(η / 2λ) u`` raises the loss as much as the jitter does, where ``λ`` is the curvature
along a probe's ``u``.
"""

import math
from dataclasses import dataclass, replace

from .force import Response, Sample

# A probe moves by this many times the jitter. That also fills the soft directions, and so flips
# more gates for its size. With 1 the weights of a ReLU network were a fifth further off, and from
# 3 up the probes' noise took over.
_REACH = 1.8
# The weight of the newest value in a mean.
_OF_SAMPLES, _OF_SCATTER, _OF_RESPONSES = 0.1, 0.02, 0.2
_TOP_KEPT = 0.7  # at each new look, as another batch may be sharper than the one that is watched


@dataclass(frozen=True)
class Pace:
    """Plain numbers, which a monitor stores. Those named as in ``Sample`` and ``Response`` are
    their recent means."""

    steps: int = 0
    unstable_steps: int = 0  # at which SGD would be unstable, and the strides were not
    rough_steps: int = 0  # that were taken with real noise
    samples: int = 0
    responses: int = 0
    memory: float = 1.0  # it never shrinks, which would turn the backlog's noise into a jump
    top: float = 0.0  # eigenvalue
    energy: float = 0.0
    heat: float = 0.0
    scatter: float = 1.0  # the variance of the energy, over its squared mean
    curvature: float = 0.0
    echo: float = 0.0
    roughness: float = 0.0
    bending: float = 0.0

    def _averaged(self, count: int, least_weight: float, **values: float) -> "Pace":
        weight, own = max(1 / (count + 1), least_weight), vars(self)
        return Pace(**own | {k: own[k] + weight * (new - own[k]) for k, new in values.items()})

    def with_sample(self, sample: Sample) -> "Pace":
        pace = self._averaged(self.samples, _OF_SAMPLES, energy=sample.energy, heat=sample.heat)
        miss = (sample.energy / pace.energy - 1) ** 2 if pace.energy else 0.0
        pace = pace._averaged(self.samples + 1, _OF_SCATTER, scatter=miss)
        return replace(pace, samples=self.samples + 1, top=max(self.top, sample.curvature))

    def with_response(self, response: Response) -> "Pace":
        pace = self._averaged(self.responses, _OF_RESPONSES, **vars(response))
        return replace(pace, responses=self.responses + 1)

    def with_top(self, top: float) -> "Pace":
        return replace(self, top=max(top, _TOP_KEPT * self.top))

    def _jitter(self, rate: float) -> float:
        """As a multiple of ``s u``. At first it has not built up, and is all the noise so far."""
        settled = rate / (2 * self.curvature) if self.curvature > 0 else math.inf
        return math.sqrt(min(settled, rate**2 * (self.steps + 1)))

    def reach(self, rate: float) -> float:
        return _REACH * self._jitter(rate)

    def feedback(self, rate: float) -> float:
        """The share of a step's noise that the jitter itself brings, as it leaves each example a
        little unfitted. At 1 the jitter would grow without bound."""
        return self.echo * self._jitter(rate) ** 2
