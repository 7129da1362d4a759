"""Follow the mean path of SGD, ``dx/dk = −η force(x)``, through the phases of a run.

Besides the activations of one batch, it holds four vectors: the point, its backlog, the weights
that the model has, and one gradient.
"""

import itertools
import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any

import torch
from torch import Tensor, nn

from ..diffusion import Group
from ..objective import ObjectiveSpec
from ..support.progress import Task
from ..support.randomness import generator_for
from .force import Forces, Probing, Rates
from .phases import Phase
from .sampling import sampler_for
from .scope import require_in_range, training_loss
from .strides import Pace, StrideRule

_FIRST_ITERATIONS, _STRIDES_PER_ITERATION = 8, 16  # of the power method


@dataclass(frozen=True)
class Course:
    """The run to follow. Its noise is that of the objective."""

    phases: Sequence[Phase]
    batch_size: float
    places: Sequence[int]  # of each parameter's group in the optimizer
    modes: frozenset[nn.Module]  # the modules that it has in train mode


@dataclass
class Position:
    """How far a forecast has come. Its tensors are flat."""

    x: Tensor
    backlog: Tensor
    pace: Pace = field(default_factory=Pace)


def follow(
    objective: ObjectiveSpec,
    course: Course,
    position: Position,
    rtol: float,
    seed: int,
    task: Task,
    marks: Sequence[int] = (),
) -> Tensor:
    """Move the ``position`` to the end of the course, for an ``objective`` in one process. Returns
    the points after each of the ascending ``marks``, which count steps from the start."""
    task.stage("checking the loss")
    x, start = position.x, position.pace.steps
    trained = training_loss(objective, course.modes, x)
    sampler = sampler_for(objective, x, course.batch_size)
    examples = math.inf if trained.is_random or sampler.is_augmented else sampler.examples
    batching = _Batching(course.batch_size, sampler.examples_per_batch, examples)
    ends = list(itertools.accumulate((each.steps for each in course.phases), initial=start))
    points, place = x.new_empty(len(marks), len(x)), 0
    task.stage("following the run")
    with trained.spec.alone_at(x.clone()) as loss:
        batches = sampler.endless(loss, generator_for(torch.device("cpu"), seed, start))
        walker = _Walker(position, Forces(loss, seed, trained.is_reentrant), batches, task)
        for phase, end in zip(course.phases, ends[1:], strict=True):
            spans = _spans(phase, course.places, objective.state.sizes, trained.used)
            settings = _Settings(spans, batching, rtol, horizon=ends[-1])
            while place < len(marks) and start + marks[place] <= end:
                walker.walk_to(start + marks[place], settings)
                points[place], place = x, place + 1
            walker.walk_to(end, settings)
    return points


@dataclass(frozen=True)
class _Span:
    """Neighbouring parameters with the same settings."""

    part: slice
    group: Group


def _spans(
    phase: Phase, places: Sequence[int], sizes: Sequence[int], used: set[int]
) -> list[_Span]:
    # An optimizer skips a parameter without a gradient, and with it its decay.
    groups = (
        phase.groups[place] if number in used else replace(phase.groups[place], decay=0)
        for number, place in enumerate(places)
    )
    spans, start = [], 0
    for group, alike in itertools.groupby(zip(groups, sizes, strict=True), lambda pair: pair[0]):
        end = start + sum(size for _, size in alike)
        spans.append(_Span(slice(start, end), group))
        start = end
    return spans


@dataclass(frozen=True)
class _Batching:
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
        step, batch = (
            max(1 / n - 1 / self.in_the_data, 0) for n in (self.in_a_step, self.in_a_batch)
        )
        return self.in_a_step * max(step - length * batch / self.batches, 0.0)


@dataclass(frozen=True)
class _Settings:
    """Of the strides in one phase."""

    spans: list[_Span]
    batching: _Batching
    rtol: float
    horizon: int

    @cached_property
    def rule(self) -> StrideRule:
        rate = max(span.group.rate for span in self.spans)
        decay = max(span.group.decay for span in self.spans)
        return StrideRule(self.rtol, self.horizon, rate, decay, self.batching.batches)

    @cached_property
    def rates(self) -> Rates:
        return [(span.part, span.group.rate / self.rule.rate) for span in self.spans]

    def feedback(self, pace: Pace) -> float:
        return pace.feedback(self.rule.rate) * self.batching.noise_left(0)

    def probing(self, pace: Pace, length: int) -> Probing:
        gain, rate = 1 / (1 - self.feedback(pace)), self.rule.rate
        examples = gain * self.batching.noise_left(length)
        return Probing(self.batching.in_a_step, gain, examples, rate, pace.reach(rate))


class _Walker:
    """Takes the strides, while the model is held."""

    def __init__(
        self, position: Position, forces: Forces, batches: Iterator[Any], task: Task
    ) -> None:
        self._position, self._forces, self._batches, self._task = position, forces, batches, task
        self._watched_batch = next(batches)  # whose top eigenvalue is followed
        self._strides = 0

    def walk_to(self, step: int, settings: _Settings) -> None:
        position, rule = self._position, settings.rule
        if not rule.rate:
            position.pace = replace(position.pace, steps=step)
        while left := step - position.pace.steps:
            if self._strides % _STRIDES_PER_ITERATION == 0:
                self._look_around(settings)
            strides = math.ceil(left / rule.longest(position.pace))
            self._stride(math.ceil(left / strides), settings)
            self._strides += 1
            self._task.update()

    def _look_around(self, settings: _Settings) -> None:
        position, iterations = self._position, 1 if self._strides else _FIRST_ITERATIONS
        top = self._forces.top_eigenvalue(
            position.x, self._watched_batch, settings.rates, iterations
        )
        pace = position.pace.with_top(top)
        if pace.samples:
            probing, batch = settings.probing(pace, 0), next(self._batches)
            found = self._forces.roughness(position.x, batch, pace.samples, settings.rates, probing)
            pace = pace.with_roughness(found)
            self._task.expect(settings.rule.strides_left(pace))
        position.pace = pace
        groups = [span.group for span in settings.spans]
        require_in_range(groups, top, pace.roughness, pace)

    def _stride(self, length: int, settings: _Settings) -> None:
        position, force, rule = self._position, self._forces.total, settings.rule
        x, backlog, pace = position.x, position.backlog, position.pace
        probing = settings.probing(pace, length)
        for place, batch in enumerate(itertools.islice(self._batches, rule.batches)):
            sample = self._forces.find(x, batch, pace.samples, settings.rates, probing)
            if not math.isfinite(sample.heat + sample.curvature):
                raise FloatingPointError(
                    f"The gradient is not finite after {pace.steps:,} steps. Check the data, or "
                    "lower the learning rate."
                )
            if not place:
                length = min(length, rule.longest(pace, sample))
            pace = pace.seen(sample)
            for span in settings.spans:
                pull = force[span.part]
                if span.group.decay:
                    pull.add_(x[span.part], alpha=span.group.decay)
                backlog[span.part].sub_(pull, alpha=length * span.group.rate / rule.batches)
        position.pace = pace = rule.after(pace, length)
        for span in settings.spans:
            share = length / max(pace.memory, 1 / (1 - span.group.momentum))
            x[span.part].add_(backlog[span.part], alpha=share)
            backlog[span.part].mul_(1 - share)
