"""The trace of all the data from the examples that matter, with an error that covers the rest.

A forward pass gives a guess ``aᵢ`` of each example's share (``screening.py``). It is then drawn
with the chance ``πᵢ = min(1, aᵢ / τ)``, and counts ``1 / πᵢ`` times. The usual estimator runs on
the drawn examples, and is right on average whatever the guess. With ``yᵢ`` for their traces so
counted, the draw adds the variance

    Σ (1 − πᵢ) (yᵢ − ȳ)²        ȳ = Σ (1 − πᵢ) yᵢ / Σ (1 − πᵢ)

(Hájek, Asymptotic theory of rejective sampling, 1964). That is about ``u Σ aᵢ² (1 / πᵢ − 1)`` times
the squared trace, where the *misfit* ``u`` says how far the guesses are off. A small draw measures
``u``. If its error is too large, it is put aside for a larger one, or for all the data.
"""

import math
from collections.abc import Mapping
from dataclasses import dataclass
from itertools import count

import torch
from torch import Tensor

from ..linalg.hutchinson import widened_variances
from ..objective import (
    BatchLoss,
    PeerFailedError,
    PointLoss,
    batch_size,
    known_length,
    on_guessed_batches,
)
from ..per_example import Layout, falling_back
from ..support.internals import output_shape
from ..support.memory import usable_bytes
from ..support.randomness import generator_for, mix
from ..support.rounding import SAME_DERIVATIVE
from .batch_split import BatchSplit
from .data_errors import ExampleTraces, example_weights, sample_stderr
from .estimator import estimate
from .quick_trace import QuickTraceEstimator
from .screening import Screened, difficulty, guesses_from, screened, signs_of_trace

# The misfit was 0.2 to 0.4 on trained networks. No error bar relies on less than the second.
_USUAL_MISFIT, _LEAST_MISFIT = 0.3, 0.1
_CAUTION = 1.5  # a plan allows for a misfit that is so many times as large
_LARGEST_SHARE = 0.8  # of the variance that is allowed, which the draw may take from the probes
_EVEN_SHARE = 0.05  # of the chances, which keeps a wrong guess from hiding an example
_FEWEST_BY_CHANCE = 24  # examples, whose scatter has to show the variance
_RATE_STEP = 1.15  # between the plans that are tried
_LARGE_DRAW, _FIRST_DRAW = 1024, 400  # examples. Beyond the first, a trial of the second leads
_WORTHWHILE = 0.7  # of the work on all examples. The forward pass has to be paid for too
# A draw has a fixed cost. It pays on this many examples, or on the second count if their forward
# passes put out so many numbers.
_MANY_EXAMPLES, _FEWEST_EXAMPLES, _FEWEST_NUMBERS = 4096, 128, 2**22
_LARGEST_BATCH = 256
_LEAST_OF_SCATTER = 0.25  # that is left to the draw once the probes' part is taken out


class _NoOwnTraceError(ValueError):
    """In a drawn batch the examples are not as they were, or cannot be told apart."""


@dataclass(frozen=True)
class _Plan:
    """The ``chances`` of all examples, and the relative variance that a misfit of 1 would give."""

    chances: Tensor
    variance: float

    @classmethod
    def of(cls, guesses: Tensor, rate: float) -> "_Plan":
        """``rate`` is ``1 / τ``."""
        evened = (1 - _EVEN_SHARE) * guesses + _EVEN_SHARE / len(guesses)
        chances = (evened * rate).clamp_max(1)
        return cls(chances, (guesses.square() * (1 / chances - 1)).sum().item())

    @classmethod
    def cheapest(cls, guesses: Tensor, limit: float, of_probes: float = 1.0) -> "_Plan | None":
        """The one that needs the least work, or ``None`` if that saves little. At a ``variance``
        of ``limit`` the draw would take all of the error that is allowed, and the nearer it gets
        the more probes are needed. That counts by the share ``of_probes`` in the variance."""
        best, least, rate = None, _WORTHWHILE * len(guesses), float(_FEWEST_BY_CHANCE)
        while limit and (plan := cls.of(guesses, rate)).size < least:
            by_chance = plan.chances[plan.chances < 1].sum().item()
            room, rate = 1 - _CAUTION * plan.variance / limit, rate * _RATE_STEP
            work = plan.size * (1 - of_probes + of_probes / room) if room > 0 else math.inf
            if by_chance >= _FEWEST_BY_CHANCE and work < least:
                best, least = plan, work
        return best

    @property
    def size(self) -> float:
        return self.chances.sum().item()

    def drawn(self, generator: torch.Generator) -> Tensor:
        """A mask of the examples. They are laid end to end in a random order, each as long as its
        chance, and marks at steps of 1 pick them. That fixes their count."""
        order = torch.randperm(len(self.chances), generator=generator, device="cpu")
        chances = self.chances[order]
        start = torch.rand(1, generator=generator, dtype=torch.float64, device="cpu")
        ends = torch.cat([start, chances * (chances < 1)]).cumsum(0)
        is_drawn = torch.empty_like(order, dtype=torch.bool)
        is_drawn[order] = (ends.floor().diff() > 0) | (chances == 1)
        return is_drawn


class DrawnEstimator(QuickTraceEstimator):
    """On the examples of one draw.

    Attributes:
        draw_variance: What the draw adds, widened. The other variances include it.
        misfit: As this draw shows it, or ``least_misfit`` if that is more.
    """

    least_misfit = _LEAST_MISFIT

    def __init__(
        self, data: Screened, plan: _Plan, start: int, matrix: str, scale: str | None, seed: int
    ) -> None:
        """The examples of this rank come from ``start`` on, among those of all."""
        loss, own = data.source, slice(start, start + data.signs.shape[1])
        is_drawn = plan.drawn(generator_for(torch.device("cpu"), seed, "draw"))
        examples = is_drawn[own].nonzero()[:, 0]
        batches = data.batches_of(examples, min(max(data.sizes.values()), _LARGEST_BATCH))
        super().__init__(loss.over([batch for batch, _ in batches]), matrix, True, scale, seed)
        self.weight = loss.ranks.total(data.weight)
        self._chances = [plan.chances[own][examples[places]] for _, places in batches]
        self._difficulties = [data.signs[:2, examples[places]] for _, places in batches]
        self._plan, self._count = plan, int(is_drawn.sum())
        self.draw_variance = self.misfit = 0.0
        for part in self.parts:
            part.keeps_cells = True

    def set_up(self, batch: BatchLoss) -> BatchSplit:
        chances = self._chances[batch.index]
        if difficulty(batch) is None or batch_size(batch.batch) != len(chances):
            raise _NoOwnTraceError
        layout = Layout(len(chances))
        self._weights.setdefault(batch.index, example_weights(batch, layout) / chances)
        batch.count_examples(1 / chances)
        expected = self._difficulties[batch.index] / chances
        misses = (difficulty(batch) - expected).norm(dim=1)  # type: ignore[operator]
        if not (misses <= SAME_DERIVATIVE * expected.norm(dim=1)).all():
            raise _NoOwnTraceError
        split = super().set_up(batch)
        if not split.norms or split.norms["norms"].layout != layout or split.separation.pooled:
            raise _NoOwnTraceError
        return split

    def _columns(self) -> tuple[ExampleTraces, Tensor]:
        """Those of this rank's examples, and their chances."""
        found = self.by_example()
        if any(len(own.values) != len(self._chances[index]) for index, own in found.items()):
            raise _NoOwnTraceError
        if any(own.any() for index, own in enumerate(self._difficulties) if index not in found):
            raise _NoOwnTraceError  # the loss has skipped a batch, perhaps for its size
        chances = [self._plan.chances[:0], *(self._chances[index] for index in found)]
        return ExampleTraces.joined(found.values()), torch.cat(chances)

    def _of_draw(self, values: Tensor, variances: Tensor, chances: Tensor) -> Tensor:
        """The widened variance of the sum of each row of ``values``, less that of the probes."""
        doubts, total = 1 - chances, self.loss.ranks.sum
        means = total(values @ doubts) / total(doubts.sum()).clamp_min(torch.finfo().tiny)
        terms = doubts * (values - means[:, None]).square()
        sums = [terms.sum(1), terms.square().sum(1), variances @ doubts]
        scatter, fourths, of_probes = total(torch.stack(sums))
        variance = (scatter - of_probes).maximum(_LEAST_OF_SCATTER * scatter)
        return widened_variances(variance, 2 * scatter.square() / fourths) / self.weight**2

    def after_round(self) -> None:
        (_, values, variances), chances = self._columns()
        unit = self._plan.variance * self.size**2
        found = self._of_draw(values[None], variances[None], chances).item()
        self.draw_variance = max(found, self.least_misfit * unit)
        self.variance += self.draw_variance
        self.misfit = self.draw_variance / unit if unit else math.inf

    def target(self, rtol: float) -> float:
        return super().target(rtol) - self.draw_variance

    def is_within(self, rtol: float) -> bool:
        return math.sqrt(self.variance.item()) <= rtol * self.size

    def is_futile(self, rtol: float) -> bool:
        return self.draw_variance > _LARGEST_SHARE * super().target(rtol)

    def share_variances(self) -> Tensor:
        none = torch.zeros(len(self.loss.leaves), 0, dtype=torch.float64, device="cpu")
        by_batch = [
            sum(part.cells(index) for part in self.parts if index in part.tallies)
            for index in self._weights
        ]
        cells = torch.cat([none, *by_batch], 1)  # type: ignore[list-item]
        of_draw = self._of_draw(cells, torch.zeros_like(cells), self._columns()[1])
        return super().share_variances() + of_draw

    def sample_stderr(self) -> float:
        columns, chances = self._columns()
        return sample_stderr([columns], self.loss.ranks, chances, self.weight)

    def route(self) -> str:
        total = len(self._plan.chances)
        return f"{super().route()}, on {self._count:,} of {total:,} examples, drawn by importance"


def drawn_estimate(
    loss: PointLoss,
    matrix: str,
    scale: str | None,
    rtol: float,
    budgets: Mapping[str, int],
    seed: int,
) -> DrawnEstimator | None:
    """One that has reached ``rtol``, or ``None`` where all the examples have to be probed. All
    ranks call this together."""
    ranks, limit = loss.ranks, rtol**2 / _USUAL_MISFIT
    if not rtol or min(budgets.values()) < 2 or ranks.total(not _may_pay(loss, limit)):
        return None
    data = screened(loss)
    by_rank = ranks.gather(None if data is None else data.signs)
    signs = [each for each in by_rank if each is not None]
    if data is None or len(signs) < len(by_rank):
        return None
    guesses = guesses_from(torch.cat(signs, 1))
    start = sum(each.shape[1] for each in signs[: ranks.index])
    room = usable_bytes(torch.device("cpu")) / 2 / max(data.example_bytes, 1) * ranks.size
    room, plan = min(ranks.gather(room)), _Plan.cheapest(guesses, limit)
    if plan is not None and plan.size > _LARGE_DRAW:
        plan = _Plan.of(guesses, _FIRST_DRAW)
    misfit = _LEAST_MISFIT
    for attempt in count():
        if plan is None or plan.size > room:
            break
        with on_guessed_batches(PeerFailedError) as trial, ranks.together(anew=True):
            estimator = DrawnEstimator(data, plan, start, matrix, scale, mix(seed, attempt))
            # Or a draw that has missed the outliers which an earlier one met would be believed.
            estimator.least_misfit = misfit
            if estimate(estimator, rtol, budgets):
                return estimator
        if ranks.total(trial.error is not None) or not estimator.is_futile(rtol):
            break
        of_probes = 1 - estimator.draw_variance / estimator.variance.item()
        misfit = estimator.misfit
        plan = _Plan.cheapest(guesses, rtol**2 / misfit, of_probes)
        del estimator
    return None


def _may_pay(loss: PointLoss, limit: float) -> bool:
    """Whether a draw would be small, if all the data were like the first batch of this rank."""
    first, batches = loss.first(), known_length(loss.data)
    if first is None or loss.checks.weighs_by_index or loss.checks.depends_on_batching:
        return False
    if batches is None:
        return signs_of_trace(first) is not None
    batches *= loss.ranks.size
    examples = batches * batch_size(first.batch)
    if examples < _FEWEST_EXAMPLES or (signs := signs_of_trace(first)) is None:
        return False
    if examples < _MANY_EXAMPLES and batches * _numbers_in(first) < _FEWEST_NUMBERS:
        return False
    guesses = guesses_from(signs).repeat(batches) / batches
    return _Plan.cheapest(guesses, limit) is not None


def _numbers_in(batch: BatchLoss) -> int:
    with falling_back():
        return sum(math.prod(output_shape(node)) for node in batch.output_graph.inputs)
    return 0
