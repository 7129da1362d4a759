"""Survey a large data set: probe one random batch after another, for as long as there is time.

Examples differ far more than the probes of one do, so a survey takes one or two probes of each of
many. After each batch, ``design.py`` gives the trace of the whole set and its error.

The first batch is drawn evenly. It shows what a forward pass costs beside a probe, and how unevenly
the ``difficulty`` is spread. If that pays, many candidates then get a forward pass, and are probed
in the order of ``difficulty / u``, with ``u`` uniform. With ``τ`` for the first such priority that
was not reached, each has had the chance ``min(1, difficulty / τ)``, wherever the survey stops
(Duffield, Lund and Thorup, Priority sampling for estimation of arbitrary subset sums, 2007).

A second scale makes a batch up to half as dear again. So after the first few batches, only every
other one gets it, or every fourth beyond the planned time. Their chances are lowered to match.
"""

import math
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import torch
from torch import Tensor

from ..objective import BatchLoss, NotFiniteDerivativeError, PointLoss, batch_size
from ..support.randomness import generator_for, mix
from .design import Columns, Stratum, combined, estimate_of
from .example_probes import Prober
from .screening import difficulty
from .tally import Tally

_EVEN_SHARE = 0.1  # of the draws, which keeps a wrong guess from hiding an example
# The variance of a probe, against that between examples, and against the square of its difficulty.
# Both were between a quarter and five on trained networks, and the best plan changes little there.
_PROBE_VARIANCE, _UNEXPLAINED_VARIANCE = 1.0, 2.0
_MOST_AT_FIRST = 4  # probes of a batch, before all have had some
_SCORING_SHARES = (0.3, 0.5, 0.7, 0.85)  # of the time, for the forward passes
_SAME_DIFFICULTY = 0.01  # in another batch
_SHARES_TIME = 0.15  # the most for batches that are probed the slow way to get the layers' shares
_FEWEST_COLUMNS = 64  # in all the data, where a batch has only one
_WORTH_PROBING = 0.25  # of the variance: with less from the probes, more are no help
_FIRST_IN_ALL_SCALES = 4  # batches
_SEEDS = 2**30  # the index of a batch seeds NumPy


@dataclass(frozen=True)
class Population:
    """The data of one rank, as units that can be drawn: examples, or whole batches."""

    batches: Tensor  # for each unit, the number of the batch that it comes from
    batch_of: Callable[[Tensor], Any]  # from the numbers of some units
    at_once: int  # the units in one batch, which is 1 if they are batches
    share: float  # of the rank's whole data set, of whose batches these are an even sample
    is_shuffled: bool  # so the examples of one batch are as independent as any others

    @property
    def size(self) -> int:
        return len(self.batches)


@dataclass(frozen=True)
class Surveyed:
    """The result so far, on all ranks."""

    value: float
    stderr: float  # from the probes and the examples
    sample_stderr: float  # likewise, for endless data of this kind
    examples: int
    columns: int
    draws: int  # that were surely independent: of examples, or of whole batches
    can_improve: bool


@dataclass
class _Batch:
    """Some units, and their probes so far. Values are weighted."""

    units: Tensor
    index: int
    values: list[Tally]  # in each scale
    examples: int = 0
    weights: Tensor = field(default_factory=lambda: torch.zeros(1, device="cpu").double())
    shares: Tally = field(default_factory=Tally)  # (parameters, columns), in the first scale

    @property
    def probes(self) -> int:
        return self.values[0].count


@dataclass
class _Timing:
    """The seconds for one unit, as the latest batch took them."""

    forward: float = 0.0
    set_up: float = 0.0  # with the forward pass
    probe: float = 0.0

    def of(self, probes: int) -> float:
        return self.set_up + probes * self.probe


class TraceSurvey:
    """``advance`` probes another batch on each rank. The work is planned for so many ``seconds``,
    and an example gets ``most_probes`` at most. It is steered by the first of the ``scales``."""

    def __init__(
        self,
        loss: PointLoss,
        population: Population,
        scales: Sequence[str | None],
        seconds: float,
        most_probes: int,
        seed: int,
    ) -> None:
        self._scales = scales
        self._loss, self._population, self._most_probes = loss, population, most_probes
        self._seed, self._planned = mix(seed, loss.ranks.index), seconds
        self._end = time.perf_counter() + seconds
        self._prober = Prober(loss, generator_for(loss.x.device, self._seed, "probes"))
        self._generator = generator_for(torch.device("cpu"), self._seed, "examples")
        self._may_score, self._at_once = True, population.at_once
        self._timing, self._seconds, self._seconds_for_shares = _Timing(), 0.0, 0.0
        self._restart()

    def _restart(self) -> None:
        size = self._population.size
        self._order = torch.randperm(size, generator=self._generator, device="cpu")  # candidates
        self._batches: list[_Batch] = []
        self._taken = self._revisited = 0
        self._first_difficulty: Tensor | None = None
        # Once the candidates are scored: by unit, and in their order.
        self._difficulty = self._guesses = self._priorities = torch.zeros(0, device="cpu")
        self._totals: tuple[float, float] | None = None

    def advance(self) -> Surveyed:
        """Returns the result in the first scale. All ranks call this together."""
        if len(self._batches) == 1 and self._may_score:
            self._may_score = False
            self._score(self._candidates_worth_scoring())
        if self._taken < len(self._order):
            units = self._order[self._taken : self._taken + self._at_once]
            tallies = [Tally() for _ in self._scales]
            self._batches.append(_Batch(units, self._index(self._taken), tallies))
            self._taken += len(units)
            self._probe(self._batches[-1], self._probes_for(units), self._is_in_all_scales())
        elif self._batches:  # every candidate has been probed, so each gets as many probes again
            batch = self._batches[self._revisited % len(self._batches)]
            self._revisited += 1
            self._probe(batch, min(batch.probes, self._most_probes - batch.probes), True)
        return self.result(0)

    def shares(self, value: float) -> dict[str, float]:
        """Each parameter's share of the ``value``. All ranks call this together."""
        sums = torch.zeros(len(self._loss.leaves) + 1, dtype=torch.float64, device="cpu")
        if self._batches:
            columns = self._columns(0)
            sizes = [len(batch.weights) for batch in self._batches]
            parts = zip(columns.chances.split(sizes), columns.guesses.split(sizes), strict=True)
            for batch, (chances, guesses) in zip(self._batches, parts, strict=True):
                if batch.shares.count:
                    sums[:-1] += batch.shares.mean.double() @ (1 / chances)
                    sums[-1] += (guesses / chances).sum()
        guessed, weight = self._totals or (1.0, 1.0)
        sums[-1] *= weight / guessed
        sums = self._loss.ranks.sum(sums)
        shares = sums[:-1] / sums[-1]
        # Batches without shares have moved the total.
        shares += (value - shares.sum()) * (shares.abs() / shares.abs().sum()).nan_to_num()
        return self._loss.state.named(shares)

    # Probing

    def _index(self, place: int) -> int:
        """Each batch has its own, so that a random loss draws anew."""
        return mix(self._seed, place) % _SEEDS

    def _evaluated(self, units: Tensor, index: int) -> BatchLoss | None:
        return self._loss.if_weighted(self._population.batch_of(units), index)

    def _probe(self, batch: _Batch, probes: int, in_all_scales: bool) -> None:
        if probes < 1:
            return
        start, scales = time.perf_counter(), self._scales if in_all_scales else self._scales[:1]
        if (loss := self._evaluated(batch.units, batch.index)) is None:
            batch.weights = batch.weights.new_zeros(len(batch.units))
            for tally in probes * batch.values[: len(scales)]:
                tally.add(torch.zeros_like(batch.weights))
            return
        if self._totals is not None and not self._has_same_difficulty(loss, batch.units):
            self._restart()  # the outputs are not in the order of the examples, or are random
            return
        if len(self._batches) == 1 and self._may_score and len(batch.units) > 1:
            self._first_difficulty = difficulty(loss)
        evaluated = self._now()
        needs_shares = self._seconds_for_shares <= _SHARES_TIME * self._seconds
        source = self._prober.prepare(loss, scales, needs_shares)
        prepared = self._now()
        for _ in range(probes):
            samples = [loss.weight * each.cpu().double() for each in source.draw()]
            for tally, sample in zip(batch.values, samples, strict=False):
                if not sample.isfinite().all():
                    raise NotFiniteDerivativeError
                tally.add(sample.sum(0))
            if source.has_shares:
                batch.shares.add(samples[0].float())
        batch.weights = source.weights(loss, len(batch.values[0].mean))
        batch.examples, count, end = batch_size(loss.batch), len(batch.units), time.perf_counter()
        seconds = evaluated - start, prepared - start, (end - prepared) / probes
        self._timing = _Timing(*(each / count for each in seconds))
        self._seconds += end - start
        self._seconds_for_shares += (end - start) * source.has_shares
        if len(batch.weights) != count > 1:
            self._may_score = False
            self._at_once = min(self._at_once, max(self._population.size // _FEWEST_COLUMNS, 2))
            if self._totals is not None:
                self._restart()

    def _now(self) -> float:
        self._loss.x[:1].cpu()  # which waits for an accelerator
        return time.perf_counter()

    # Planning

    def _affordable(self, seconds_each: float) -> float:
        """How many more units there is time for."""
        return max(self._end - time.perf_counter(), 0.0) / max(seconds_each, 1e-9)

    def _is_in_all_scales(self) -> bool:
        """For the batch that was drawn last. Time beyond the plan is granted to save the first
        scale, so an even sample, which may be thinned anywhere, then has the second less often."""
        number, is_late = len(self._batches), self._totals is None and self._seconds > self._planned
        return number <= _FIRST_IN_ALL_SCALES or (number + self._seed) % (4 if is_late else 2) == 0

    def _probes_for(self, units: Tensor) -> int:
        """The count that gives the least variance in the time that there is."""
        size, timing = len(self._order), self._timing

        def variance(probes: int) -> float:
            count = min(max(self._planned, self._seconds) / timing.of(probes), size)
            # That a part of the data is known shows only where the probes can be told from it.
            unknown = 1 - (probes > 1) * self._population.share * count / self._population.size
            return (unknown + _PROBE_VARIANCE / probes) / count

        if not timing.probe:
            probes = 2 if self._at_once > 1 else 1
        elif self._totals is None:
            probes = min(range(1, _MOST_AT_FIRST + 1), key=variance)
        else:  # an example that is sure to be drawn deserves as many probes as it would get draws
            count = min(self._taken + self._affordable(timing.of(1)), size)
            probes = min(round(self._guesses[units].mean().item() * count / size), _MOST_AT_FIRST)
        return max(min(probes, self._most_probes), 1)

    def _candidates_worth_scoring(self) -> int:
        """How many, for the least variance, or 0 if drawing evenly is better."""
        if self._first_difficulty is None:
            return 0
        timing, size = self._timing, self._population.size
        spread = _guesses_from(self._first_difficulty).var().item()
        even = self._taken + self._affordable(timing.of(1))
        if even >= size:
            return 0
        plans = {0: (spread + _UNEXPLAINED_VARIANCE * (1 + spread)) / even}
        for share in _SCORING_SHARES:
            scored = min(int(share * self._affordable(timing.forward)), size - self._taken)
            probed = self._affordable(timing.of(1)) - scored * timing.forward / timing.of(1)
            if scored > probed >= self._at_once:
                plans[self._taken + scored] = spread / scored + _UNEXPLAINED_VARIANCE / probed
        return min(plans, key=plans.__getitem__)

    def _score(self, count: int) -> None:
        """Keep so many candidates, and put all but the first batch in the order of priority."""
        if not count or self._first_difficulty is None:
            return
        first, rest = self._order[: self._taken], self._order[self._taken : count]
        found, weight = [self._first_difficulty], self._batches[0].weights.sum().item()
        for place, units in enumerate(rest.split(self._at_once)):
            loss = self._evaluated(units, self._index(-1 - place))
            own = found[0].new_zeros(2, len(units)) if loss is None else difficulty(loss)
            if own is None or not own.isfinite().all():
                return
            found.append(own)
            weight += 0.0 if loss is None else loss.weight
            del loss
        scores, candidates = torch.cat(found, 1), self._order[:count]
        self._difficulty = scores.new_zeros(2, self._population.size)
        self._difficulty[:, candidates] = scores
        self._guesses = scores.new_zeros(self._population.size)
        self._guesses[candidates] = _guesses_from(scores)
        uniform = 1 - torch.rand(
            len(rest), generator=self._generator, dtype=torch.float64, device="cpu"
        )
        self._priorities, order = (self._guesses[rest] / uniform).sort(descending=True)
        self._order = torch.cat([first, rest[order]])
        self._totals = self._guesses.sum().item(), weight

    def _has_same_difficulty(self, loss: BatchLoss, units: Tensor) -> bool:
        found, expected = difficulty(loss), self._difficulty[:, units]
        slack = _SAME_DIFFICULTY * expected.norm()
        return found is not None and bool((found - expected).norm() <= slack)

    # The result

    def _columns(self, scale: int) -> Columns:
        """Those that have been probed in the scale that has this place."""
        batches = [batch for batch in self._batches if batch.values[scale].count]
        tallies, units = [b.values[scale] for b in batches], torch.cat([b.units for b in batches])
        weights = torch.cat([batch.weights for batch in batches])
        values = torch.cat([tally.mean for tally in tallies])
        variances = torch.cat([t.variance() + (0 if t.count > 1 else math.nan) for t in tallies])
        origins = torch.cat([self._batches_of(batch) for batch in batches])
        if self._totals is None:
            chances = torch.full_like(weights, len(units) / len(self._order))
            return Columns(weights, values, variances, weights, chances, origins)
        guesses, first = self._guesses[units], len(batches[0].units)
        threshold = self._priorities[self._taken - first :][:1].sum()  # 0 once all are taken
        chances = (guesses / threshold).clamp_max(1)
        chances[:first] = 1
        sure = sum(len(batch.units) for batch in batches[:_FIRST_IN_ALL_SCALES])
        chances[sure:] *= (len(units) - sure) / max(self._taken - sure, 1)
        return Columns(weights, values, variances, guesses, chances, origins)

    def _batches_of(self, batch: _Batch) -> Tensor:
        """For each column. One that stands for examples from all over gets a number of its own."""
        origins, columns = self._population.batches[batch.units], len(batch.weights)
        if len(origins) in (1, columns):
            return origins.expand(columns)
        return (self._population.size + batch.units[:1]).expand(columns)

    def result(self, scale: int) -> Surveyed:
        """In the scale that has this place. All ranks call this together."""
        batches, population = self._batches, self._population
        # A rank that has had to start again is not without data.
        own = Stratum(float(population.size > 0), 0.0, math.inf, 1.0)
        if batches:
            # No data set exhausts the draws of its labels.
            held = 0.0 if self._loss.checks.draws else population.share
            share = held * len(self._order) / population.size
            taken = sum(len(batch.units) for batch in batches if batch.values[scale].count)
            of_batches = held * (taken / population.size if population.at_once == 1 else 1)
            of_batches = 1.0 if population.is_shuffled else of_batches
            own = estimate_of(self._columns(scale), share, of_batches, self._totals)
            own = replace(own, weight=own.weight * population.size / len(self._order))
        sizes = [int(batch.weights.count_nonzero()) for batch in batches]
        counts = (
            sum(batch.examples for batch in batches),
            sum(sizes),
            sum(min(len(batch.units), size) for batch, size in zip(batches, sizes, strict=True)),
            self._taken < len(self._order),
            any(batch.probes < self._most_probes for batch in batches),
        )
        strata, by_rank = zip(*self._loss.ranks.gather((own, counts)), strict=True)
        examples, columns, draws, have_units, have_probes = map(sum, zip(*by_rank, strict=True))
        if not examples:
            return Surveyed(math.nan, math.inf, math.inf, 0, 0, 0, have_units > 0)
        found = combined(strata)
        needs_probes = have_probes and found.probe_variance > _WORTH_PROBING * found.variance
        errors = math.sqrt(found.variance), math.sqrt(found.endless_variance)
        can_improve = bool(have_units or needs_probes)
        return Surveyed(found.value, *errors, examples, columns, draws, can_improve)


def _guesses_from(difficulties: Tensor) -> Tensor:
    """From ``(2, examples)`` to a positive guess of each trace, with a mean of 1."""
    relative = (difficulties / difficulties.mean(1, keepdim=True)).nan_to_num(nan=1.0).mean(0)
    return (1 - _EVEN_SHARE) * relative + _EVEN_SHARE
