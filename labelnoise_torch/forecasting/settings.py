"""What stays the same for the strides of one phase: the rates, and the sizes of the batches."""

import itertools
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

from ..diffusion import Group, decaying_if_used
from .force import Probing, Rates
from .pace import Pace
from .phases import Phase
from .strides import StrideRule
from .validity import MOST_FEEDBACK


class Span(NamedTuple):
    """Neighbouring parameters with the same settings."""

    part: slice
    group: Group


def spans_of(
    phase: Phase, places: Sequence[int], sizes: Sequence[int], used: set[int]
) -> list[Span]:
    groups = decaying_if_used((phase.groups[place] for place in places), used)
    spans, start = [], 0
    for group, alike in itertools.groupby(zip(groups, sizes, strict=True), lambda pair: pair[0]):
        end = start + sum(size for _, size in alike)
        spans.append(Span(slice(start, end), group))
        start = end
    return spans


@dataclass(frozen=True)
class Batching:
    """Counts of examples. Those of the data are infinite if each draw of one differs."""

    in_a_step: float
    in_a_batch: float  # of the forecast's
    in_the_data: float

    @property
    def batches(self) -> int:
        """In a stride."""
        return max(round(min(self.in_a_step, self.in_the_data) / self.in_a_batch), 1)

    def noise_left(self, length: int) -> float:
        """The share of the examples' variance that a probe has to stand for, in a stride of this
        length. A batch of all the examples has none, and the stride's own batches bring a part."""
        step = max(1 / self.in_a_step - 1 / self.in_the_data, 0)
        batch = max(1 / self.in_a_batch - 1 / self.in_the_data, 0)
        return self.in_a_step * max(step - length * batch / self.batches, 0.0)


@dataclass(frozen=True)
class Settings:
    """Of the strides in one phase."""

    spans: list[Span]
    batching: Batching
    rtol: float
    next_point: int
    horizon: int

    @cached_property
    def rule(self) -> StrideRule:
        rate = max(span.group.rate for span in self.spans)
        decay = max(span.group.decay for span in self.spans)
        return StrideRule(
            self.rtol, self.next_point, self.horizon, rate, decay, self.batching.batches
        )

    @cached_property
    def rates(self) -> Rates:
        return [(span.part, span.group.rate / self.rule.rate) for span in self.spans]

    def feedback(self, pace: Pace) -> float:
        return pace.feedback(self.rule.rate) * self.batching.noise_left(0)

    def hides_instability(self, top: float, pace: Pace) -> bool:
        """Whether SGD is unstable at this eigenvalue, while the strides' memory keeps them calm.
        Single steps meet the same limit as SGD, and so follow it through a sharp start."""
        groups = [span.group for span in self.spans]
        is_unstable = self.rule.rate * top > min(group.stable_below for group in groups)
        return is_unstable and pace.memory > max(group.memory for group in groups)

    def probing(self, pace: Pace, length: int) -> Probing:
        """For a stride of this length. The jitter's feedback amplifies all the noise."""
        gain, rate = 1 / (1 - min(self.feedback(pace), MOST_FEEDBACK)), self.rule.rate
        examples = gain * self.batching.noise_left(length)
        return Probing(self.batching.in_a_step, gain, examples, rate, pace.reach(rate))
