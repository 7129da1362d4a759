"""Follow the mean path of SGD, ``dx/dk = −η force(x)``, through the phases of a run.

Besides the activations of one batch, it holds four vectors: the point, its backlog, the weights
that the model has, and one gradient.
"""

import itertools
import math
from collections import deque
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import torch
from torch import Tensor, nn

from ..objective import ObjectiveSpec, within_memory
from ..support.progress import Task
from ..support.randomness import generator_for, mix
from .force import Forces, Probing
from .pace import Pace
from .phases import Phase
from .sampling import Sampler, sampler_for
from .scope import TrainingLoss, training_loss
from .settings import Batching, Settings, Span, spans_of
from .validity import is_rough, require_to_go_on, require_to_report

_FIRST_ITERATIONS = 6  # of the power method. Each later look adds one
# A look comes after an eighth of the strides so far, within these bounds.
_LOOK_SHARE, _SOONEST_LOOK, _LATEST_LOOK = 1 / 8, 8, 40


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
    marks: Sequence[tuple[int, Tensor]],
) -> None:
    """Move the ``position`` to the end of the course, for an ``objective`` in one process. Each of
    the ``marks`` is a count of steps from the start, ascending, and gets a copy of the point."""
    task.stage("checking the loss")
    x, start = position.x, position.pace.steps

    def prepare(fitting: ObjectiveSpec) -> tuple[TrainingLoss, Sampler]:
        return training_loss(fitting, course.modes, x), sampler_for(fitting, x, course.batch_size)

    trained, sampler = within_memory(objective, prepare, x, order=1)
    examples = math.inf if trained.is_random or sampler.is_augmented else sampler.examples
    batching = Batching(sampler.examples_per_step, sampler.examples_per_batch, examples)
    ends = list(itertools.accumulate((each.steps for each in course.phases), initial=start))
    waiting = deque((start + steps, point) for steps, point in marks)
    task.stage("following the run")
    with trained.spec.alone_at(x.clone()) as loss:
        batches = sampler.endless(loss, generator_for(torch.device("cpu"), seed, start))
        walker = _Walker(position, Forces(loss, seed, trained.is_reentrant), batches, task)
        for phase, end in zip(course.phases, ends[1:], strict=True):
            spans = spans_of(phase, course.places, objective.state.sizes, trained.used)
            while position.pace.steps < end or (waiting and waiting[0][0] == end):
                next_point = waiting[0][0] if waiting else ends[-1]
                settings = Settings(spans, batching, rtol, next_point, horizon=ends[-1])
                walker.walk_to(min(next_point, end), settings)
                if waiting and next_point <= end:
                    require_to_report(position.pace, settings.feedback(position.pace))
                    waiting.popleft()[1].copy_(x)


class _Walker:
    """Takes the strides, while the model is held."""

    def __init__(
        self, position: Position, forces: Forces, batches: Iterator[Any], task: Task
    ) -> None:
        self._position, self._forces, self._batches, self._task = position, forces, batches, task
        self._watched_batch = next(batches)  # whose top eigenvalue is followed
        self._spans: list[Span] = []  # of the last stride
        self._strides, self._next_look, self._top = 0, 0.0, 0.0

    def walk_to(self, step: int, settings: Settings) -> None:
        position, rule = self._position, settings.rule
        self._rescale_momentum(settings.spans)
        if not rule.rate:
            position.pace = replace(position.pace, steps=step)
        while left := step - position.pace.steps:
            if self._strides >= self._next_look:
                self._look_around(settings)
            if is_rough(position.pace, settings.feedback(position.pace)):
                self._real_step(settings)
            else:
                strides = math.ceil(left / rule.longest(position.pace))
                self._stride(math.ceil(left / strides), settings)
            self._strides += 1
            self._task.update()

    def _rescale_momentum(self, spans: list[Span]) -> None:
        """SGD applies a new rate to the momentum that it has. That shows only while the backlog is
        no more than this momentum."""
        position, earlier, self._spans = self._position, self._spans, spans
        if [span.part for span in earlier] == [span.part for span in spans]:
            for (part, old), (_, new) in zip(earlier, spans, strict=True):
                if old.rate and position.pace.memory <= old.memory:
                    position.backlog[part].mul_(new.rate / old.rate)

    def _look_around(self, settings: Settings) -> None:
        """Measure what changes slowly."""
        x, pace, rates = self._position.x, self._position.pace, settings.rates
        iterations = 1 if self._strides else _FIRST_ITERATIONS
        self._top = self._forces.top_eigenvalue(x, self._watched_batch, rates, iterations)
        probing = settings.probing(pace, 0)
        response = self._forces.response(x, next(self._batches), mix(pace.steps), rates, probing)
        pace = pace.with_top(self._top)
        self._position.pace = pace = pace if response is None else pace.with_response(response)
        self._next_look += min(max(_LOOK_SHARE * self._strides, _SOONEST_LOOK), _LATEST_LOOK)
        require_to_go_on(pace, settings.horizon)
        if self._strides:
            self._task.expect(settings.rule.strides_left(pace))

    def _stride(self, length: int, settings: Settings) -> None:
        x, pace, rule = self._position.x, self._position.pace, settings.rule
        probing = settings.probing(pace, length)
        for place, batch in enumerate(itertools.islice(self._batches, rule.batches)):
            sample = self._forces.find(x, batch, pace.samples, settings.rates, probing)
            if not place:
                length = min(length, rule.longest(pace, sample))
            pace = pace.with_sample(sample)
            self._add_to_backlog(length, settings)
        pace = rule.after(pace, length)
        if settings.hides_instability(self._top, pace):
            pace = replace(pace, unstable_steps=pace.unstable_steps + length)
        self._move(pace, settings)

    def _real_step(self, settings: Settings) -> None:
        """Where the jitter is large, as at the start of a deep network, only the noise itself has
        the right effect."""
        x, pace, batching = self._position.x, self._position.pace, settings.batching
        share = batching.batches  # each batch has noise of its own, and they are averaged
        probing = Probing(batching.in_a_step / share, 1.0, batching.noise_left(1), 0.0, 0.0)
        for place, batch in enumerate(itertools.islice(self._batches, share)):
            self._forces.draw(x, batch, pace.steps * share + place, probing)
            self._add_to_backlog(1, settings)
        self._move(replace(pace, steps=pace.steps + 1, rough_steps=pace.rough_steps + 1), settings)

    def _add_to_backlog(self, length: int, settings: Settings) -> None:
        x, backlog, force = self._position.x, self._position.backlog, self._forces.total
        for part, group in settings.spans:
            if group.decay:
                force[part].add_(x[part], alpha=group.decay)
            backlog[part].sub_(force[part], alpha=length * group.rate / settings.rule.batches)

    def _move(self, pace: Pace, settings: Settings) -> None:
        """On to the step of this ``pace``."""
        position = self._position
        if not position.backlog.sum().isfinite():
            raise FloatingPointError(
                f"The gradient is not finite after {position.pace.steps:,} steps. Check the data, "
                "or lower the learning rate."
            )
        for part, group in settings.spans:
            share = (pace.steps - position.pace.steps) / max(pace.memory, group.memory)
            position.x[part].add_(position.backlog[part], alpha=share)
            position.backlog[part].mul_(1 - share)
        position.pace = pace
