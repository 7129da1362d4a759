"""The parts of the trace, for the estimator of ``estimator.py``.

    tr H = tr G + tr R

    norms       tr G, from squared per-example gradient norms (``per_example/passes.py``)
    concave     the same, to be subtracted, where a loss is concave in its outputs
    remainder   tr R, from Hutchinson probes of the network's curvature (``per_example/probes.py``).
                In a ReLU network that is zero, and nothing is drawn
    whole       plain Hutchinson, on a batch that has no known loss to split off

A sample of any part has the shape ``(parameters, columns)``. Its columns are independent: one for
each example where those can be told apart, and else one for the batch. ``tally.py`` averages them.

In each round ``TraceEstimator.set_up`` makes a ``BatchSplit`` of a batch, and each part's ``draw``
probes it. A part that the batch lacks does nothing, so a ReLU network has only ``Norms.draw``.

Each probe is seeded from its batch, its part and its number. So under one seed, two models get the
same probes, however many each of them needs.
"""

import math
from collections import Counter
from collections.abc import Callable, Mapping, Sequence

import torch
from torch import Tensor
from tqdm import tqdm

from ..linalg.hutchinson import widened_variance, widened_variances
from ..objective import BatchLoss, PointLoss, batch_size
from ..per_example import WATCHED_PROBES, ExampleNorms, Layout, ProbeSites
from ..support.randomness import generator_for, mix
from .batch_split import BatchSplit
from .data_errors import ExampleTraces, example_weights, sample_stderr
from .estimator import Estimator, Part
from .gauss_newton import route_of
from .tally import FEW_COLUMNS, TRUSTED_COUNT, BatchTally, fill

# The names under which parts get their budgets. Only ``quick_trace.py`` has one for hard examples.
NORMS = ("norms", "concave")
PARTS = (*NORMS, "hard", "remainder", "whole")

# Squares that fall short also scatter less, so their variance is taken at a mean that is this many
# deviations higher. With 2, the interval of a small graph network covered only 92% of runs.
_SKEW = 4
_LEAST_SKEW_FACTOR = 0.25  # below which that correction would grow without limit
# The most that a round may multiply the probes, and how far beyond the need it aims. Another round
# over streamed data repeats its forward passes, so there it is bolder.
_HELD_GROWTH, _STREAMED_GROWTH, _STREAMED_MARGIN = 4, 16, 1.3
# A plan for the norms looks so many directions ahead, and allows for a variance that is so many
# times its forecast.
_AHEAD, _CAUTION = 12, 4
_FIRST_DIRECTIONS = 4  # the most that are enumerated before any sample
# Probes that are kept for the rest, so that their variance can be judged: of many examples or few.
_FEWEST_PROBES = {False: 2, True: 4}
# Enumerating more discards the probes so far, so it has to cut the variance to this share.
_WORTHWHILE = 0.7
# The squared cosine between the gradients of two directions was 0.2 to 0.6 on average in trained
# networks. For the example that scatters most, it is taken to be 1.
_OVERLAP = 0.3


class TracePart(Part[BatchSplit]):
    """A part of the trace. It has a tally for each batch, by index, and its value has a share for
    each parameter."""

    seed, keeps_cells = 0, False  # which the estimator sets

    def __init__(self, name: str, cost: float, pilot: int) -> None:
        super().__init__(name, cost, pilot)
        self.tallies: dict[int, BatchTally] = {}
        self.sign = -1 if name == "concave" else 1
        self._is_bounded = False  # too few samples stand behind the variance, so it is a bound
        self._drawn = Counter[int]()  # the probes of each batch, with those that were discarded

    def tally(self, batch: BatchLoss) -> BatchTally:
        if batch.index not in self.tallies:
            self.tallies[batch.index] = BatchTally(batch.weight, self.keeps_cells)
        return self.tallies[batch.index]

    def probe(
        self,
        split: BatchSplit,
        tallies: Sequence[BatchTally],
        sample: Callable[[int], Sequence[Tensor]],
        bar: tqdm,
    ) -> None:
        """Bring the ``tallies`` of one batch up to ``count``, as ``tally.fill`` does."""

        def seeded(number: int) -> Sequence[Tensor]:
            self.seed_signs(split)
            return sample(number)

        fill(tallies, seeded, self.count, bar)

    def seed_signs(self, split: BatchSplit) -> None:
        """For the next probe of this batch."""
        index = split.batch.index
        self._drawn[index] += 1
        split.generator.manual_seed(mix(self.seed, index, self.name, self._drawn[index]))

    def by_column(self, index: int) -> tuple[Tensor, Tensor]:
        values, variances = self.tallies[index].by_column()
        return self.sign * values, variances

    def cells(self, index: int) -> Tensor:
        return self.sign * self.tallies[index].cells()

    def summarise(self, loss: PointLoss, weight: float) -> tuple[Tensor, Tensor]:
        size, tallies = len(loss.leaves), self.tallies.values()
        sums = torch.zeros(size + 3, dtype=torch.float64, device="cpu")
        for tally in tallies:
            sums[:size] += tally.weight * tally.by_parameter()
            sums[size:] += sums.new_tensor([*tally.variance(), not tally.is_trusted])
        sums = loss.ranks.sum(sums)
        variance, satterthwaite, untrusted = sums[size:].tolist()
        self._is_bounded = untrusted > 0
        freedom = variance * variance / satterthwaite if satterthwaite else 1.0
        variance, widened = self._with_widened(loss, variance, freedom)
        self.variance, self.widened = variance / weight**2, widened / weight**2
        return sums[:size] * (self.sign / weight), sums.new_tensor(self.widened)

    def _with_widened(
        self, loss: PointLoss, variance: float, freedom: float
    ) -> tuple[float, float]:
        return variance, widened_variance(variance, freedom)

    def toward(self, need: float, is_held: bool) -> float:
        if self._is_bounded and self.count < TRUSTED_COUNT:  # a bound can be far too high
            return min(need, self.count + 1 if is_held else TRUSTED_COUNT)
        return min(need, self._growth(is_held))

    def _growth(self, is_held: bool) -> int:
        return (_HELD_GROWTH if is_held else _STREAMED_GROWTH) * self.count + 4


class Norms(TracePart):
    """``tr G``. A pass for each class gives it exactly, and a pass with random signs on all classes
    gives a sample. Where samples would scatter too much, it enumerates the heaviest classes of each
    example, as many as a forecast asks for, and samples the rest.

    A ``follower`` is the same part in a second scale, which gets its results from these passes.
    With an ``rtol``, a batch's first forecast comes before any sample, so that none is discarded.
    """

    goes_first = True

    def __init__(self, name: str) -> None:
        super().__init__(name, cost=1.0, pilot=2)
        self.follower: Norms | None = None
        self.rtol = 0.0
        self._is_wide = self._is_small = False
        self._sizes: dict[int, float] = {}  # for each batch, the mean that its variance goes with
        self._forecasts: dict[int, Tensor] = {}
        self._ahead: list[float] = []  # their sum on all ranks, over the variance of the mean

    def start_round(self, count: int) -> None:
        super().start_round(count)
        if self.follower:
            self.follower.count = count

    def draw(self, split: BatchSplit, bar: tqdm) -> None:
        if (norms := split.norms.get(self.name)) is None:
            return
        parts = [self, self.follower] if self.follower else [self]
        is_new = split.batch.index not in self.tallies
        tallies = [part.tally(split.batch) for part in parts]
        for part in parts:
            part._is_wide |= norms.is_wide
            part._is_small |= _is_small(norms)
        if is_new:
            for tally, known in zip(tallies, norms.known, strict=True):
                tally.add_exact(known)
                tally.is_exact = norms.is_all_known
            if not norms.is_all_known:
                self._enumerate(norms, self._first_directions(norms), tallies, bar)
            for tally in tallies:
                tally.passes, tally.set_up_passes = 0, tally.passes
        if not tallies[0].is_exact:
            self._enumerate(norms, self._worth_enumerating(norms, tallies[0]), tallies, bar)
        if not tallies[0].is_exact:
            self.probe(split, tallies, lambda _: norms.sample(tallies[0].enumerated).unbind(), bar)
        for part, known in zip(parts, norms.known, strict=True):
            part._look_ahead(norms, split.batch.index, known)

    def _enumerate(
        self, norms: ExampleNorms, more: Tensor | None, tallies: list[BatchTally], bar: tqdm
    ) -> None:
        done = tallies[0].enumerated
        if more is not None:
            totals = torch.zeros((), device="cpu")
            for result in norms.enumerated(more):
                totals = totals + result
                bar.update()
            done = more if done is None else torch.cat([done, more], 1)
            for tally, total in zip(tallies, totals, strict=True):
                tally.add_exact(total)
                tally.discard_samples()  # which included those directions
                tally.passes += more.shape[1]
                tally.enumerated = done
        for tally in tallies:
            tally.is_exact = not norms.left_after(done)

    def _first_directions(self, norms: ExampleNorms) -> Tensor | None:
        """The fewest without which, by their weights, a probe would be within ``rtol``. Only if
        those are a few of all: the weights say nothing of a share that is known in closed form."""
        if not self.rtol or norms.is_wide or _is_small(norms):
            return None
        directions, pairs = norms.heaviest(None, min(norms.width // 2, _FIRST_DIRECTIONS))
        allowed = (self.rtol * norms.weights(None).sum().item()) ** 2
        count = int((_OVERLAP * pairs.sum(0) > allowed).sum())
        return directions[:, :count] if 0 < count <= directions.shape[1] else None

    def _worth_enumerating(self, norms: ExampleNorms, tally: BatchTally) -> Tensor | None:
        """All the directions that are left, if the passes of this round suffice. Else the heaviest,
        if probes of the light rest would then scatter less than more probes of all."""
        left, passes = norms.left_after(tally.enumerated), self.count - tally.passes
        most = left if left <= passes else passes - _FEWEST_PROBES[_is_small(norms)]
        if most < 1 or (most < left and norms.is_wide):
            return None
        directions, pairs = norms.heaviest(tally.enumerated, most)
        if most == left:
            return directions
        pairs = pairs.sum(0)
        lowest, place = (pairs[1:] / (passes - torch.arange(1, most + 1, device="cpu"))).min(0)
        pays = lowest < _WORTHWHILE * pairs[0] / (tally.columns.count + passes)
        return directions[:, : int(place) + 1] if pays else None

    def _look_ahead(self, norms: ExampleNorms, index: int, known: Tensor) -> None:
        """Forecast the variance of one probe of this batch, after 0 to ``_AHEAD`` more directions.

        Where one example has most of it, a few probes can agree by chance. So the tally is also
        told what to expect of each.
        """
        tally = self.tallies[index]
        found = self._forecasts[index] = torch.zeros(_AHEAD + 1, dtype=torch.float64, device="cpu")
        self._sizes[index] = tally.weight * tally.rows.mean.sum().item()
        if tally.is_exact or tally.columns.count < 2 or norms.is_wide:
            return
        ahead = min(norms.left_after(tally.enumerated), _AHEAD)
        traces = tally.by_column()[0] / tally.weight - known.sum(0).cpu()
        # A direction's norm for its weight: that of all of them, or of those left if that is more.
        weights = torch.stack([norms.weights(done).sum(1) for done in (None, tally.enumerated)])
        gains = (torch.stack([traces, tally.columns.mean]) / weights.cpu()).nan_to_num(0, 0, 0)
        pairs = norms.heaviest(tally.enumerated, ahead)[1]
        variances = 2 * _OVERLAP * gains.amax(0)[:, None] ** 2 * pairs
        variances[variances[:, 0].argmax()] /= _OVERLAP
        tally.expected = variances[:, 0]
        if not _is_small(norms):
            self._sizes[index] = tally.weight * traces.sum().item()
        shares = (variances.sum(0) / variances[:, 0].sum()).nan_to_num(1.0)
        found[: ahead + 1] = shares * tally.variance()[0] * tally.columns.count

    def _with_widened(
        self, loss: PointLoss, variance: float, freedom: float
    ) -> tuple[float, float]:
        """Squares are skewed, and have a bound on their variance for when samples are few."""
        mean = sum(self._sizes.values())
        bound = sum(tally.bound_for_squares() for tally in self.tallies.values())
        flags = self._is_wide, self._is_small
        own = torch.tensor([mean, bound, *flags], dtype=torch.float64, device="cpu")
        ahead = sum(self._forecasts.values(), own.new_zeros(_AHEAD + 1))
        mean, bound, wide, small, *forecast = loss.ranks.sum(torch.cat([own, ahead])).tolist()
        self._is_wide, self._is_small = wide > 0, small > 0
        self._ahead = [each / variance for each in forecast] if variance else []
        if freedom < TRUSTED_COUNT - 1 and bound > variance:
            variance, freedom, self._is_bounded = bound, TRUSTED_COUNT, True
        widened = widened_variance(variance, freedom)
        if mean:
            widened /= max(1 - _SKEW * math.sqrt(widened) / mean, _LEAST_SKEW_FACTOR) ** 2
        return variance, widened

    def toward(self, need: float, is_held: bool) -> float:
        if self._is_wide:
            return super().toward(need, is_held)
        # Enumerating needs several passes at once, which single steps would never offer.
        most = min(need, self._growth(is_held)) if is_held else super().toward(need, is_held)
        for number, share in enumerate(self._ahead[1:], 1):
            probes = _CAUTION * share * need / self.count if share else 0
            most = min(most, self.count + number + max(probes, _FEWEST_PROBES[self._is_small]))
        return most

    def feasible(self, count: int, budget: int) -> int:
        """Few examples need many probes before those are trusted. If fewer passes would leave no
        two directions, it takes all at once."""
        if self._is_small and not self._is_wide and 0 in self._ahead:
            exact = self.count + self._ahead.index(0) + 1
            return max(count, exact) if exact <= min(TRUSTED_COUNT, budget) else count
        return count


def _is_small(norms: ExampleNorms) -> bool:
    return norms.layout.examples <= FEW_COLUMNS


class Remainder(TracePart):
    """``tr R``, from the mean of ``vᵀRv``. A pass for each sign of ``v`` makes it exact. If it
    ``enumerates`` any, it does so for that many signs, or for as many as it would draw probes."""

    enumerates = 0

    def __init__(self, name: str = "remainder") -> None:
        super().__init__(name, cost=2.0, pilot=WATCHED_PROBES)

    def draw(self, split: BatchSplit, bar: tqdm) -> None:
        tally = self.tallies.get(split.batch.index)
        if not split.curved or (tally and tally.is_exact):
            return
        if self.name not in split.sites:
            if (built := self.sites_of(split)) is None:
                return
            split.sites[self.name] = built
        sites = split.sites[self.name]
        if tally is None:
            self.begin(split, sites, tally := self.tally(split.batch), bar)
        may_enumerate = self.enumerates and sites.is_linear
        if not sites.edges or (may_enumerate and sites.width() <= max(self.count, self.enumerates)):
            tally.discard_samples()
            tally.is_exact = True
            for result in sites.enumerated():
                tally.add_exact(result)
                bar.update()
            return
        self.probe(split, [tally], lambda number: [sites.sample(split.signs, number)], bar)
        if tally.expected is None:
            tally.expected = sites.variances.view(sites.columns, -1).sum(1).cpu().double()

    def sites_of(self, split: BatchSplit) -> ProbeSites | None:
        """``None`` if the batch lacks this part."""
        return split.remainder_sites()

    def begin(self, split: BatchSplit, sites: ProbeSites, tally: BatchTally, bar: tqdm) -> None:
        """Give a new ``tally`` what the probes leave out."""


class Whole(TracePart):
    """The trace of a batch that is not split, from the mean of ``vᵀHv``."""

    def __init__(self) -> None:
        # It has no examples to show its variance, and its probes are skewed, so it needs more.
        super().__init__("whole", cost=3.5, pilot=TRUSTED_COUNT)

    def draw(self, split: BatchSplit, bar: tqdm) -> None:
        if split.whole is not None:
            tally, scale = self.tally(split.batch), split.scale_names[0]
            self.probe(split, [tally], lambda _: [split.whole_sample(scale)], bar)


class TraceEstimator(Estimator[BatchSplit]):
    """``tr G + tr R`` wherever a batch allows it, if ``may_split``; otherwise plain Hutchinson."""

    title = "Hessian trace"
    parts: list[TracePart]

    def __init__(
        self, loss: PointLoss, matrix: str, may_split: bool, scale: str | None, seed: int
    ) -> None:
        super().__init__(loss, self._make_parts())
        self.margin = 1.0 if self.is_held else _STREAMED_MARGIN
        self._matrix, self._may_split, self._scales = matrix, may_split, [scale]
        self._seed, self._visits = mix(seed, loss.ranks.index), Counter[int]()
        for part in self.parts:
            part.seed = self._seed
        self._weights: dict[int, Tensor] = {}  # of the columns of each batch
        self._notes: set[str] = set()  # for the route

    def _make_parts(self) -> list[TracePart]:
        return [Norms("norms"), Norms("concave"), Remainder(), Whole()]

    def before_pilot(self, rtol: float, budgets: Mapping[str, int]) -> None:
        """The errors of many batches average out, so only a single one can plan by its own."""
        for part in self.parts:
            if isinstance(part, Norms) and self.is_held and budgets[part.name] > _AHEAD:
                part.rtol = rtol * math.sqrt(self.loss.ranks.size)

    def set_up(self, batch: BatchLoss) -> BatchSplit:
        self._visits[batch.index] += 1
        generator = generator_for(
            self.loss.x.device, self._seed, batch.index, self._visits[batch.index]
        )
        split = BatchSplit(self.loss, batch, self._matrix, self._may_split, self._scales, generator)
        if batch.index not in self._weights:
            layout = split.norms["norms"].layout if split.norms else Layout(1)
            self._weights[batch.index] = example_weights(batch, layout)
        if split.norms and split.separation.pooled and batch_size(batch.batch) > 1:
            self._notes.add("pooled")
        return split

    def lead(self, other: "TraceEstimator") -> None:
        """Before either has started: give an estimator in another scale its ``tr G`` from the
        passes of this one."""
        self._scales.append(other._scales[0])
        for own, theirs in zip(self.parts, other.parts, strict=True):
            if isinstance(own, Norms) and isinstance(theirs, Norms):
                own.follower = theirs

    def follow(self, leader: "TraceEstimator") -> None:
        """Once that has finished: take what it has learnt of the batches, so that no pass over them
        is made for a part that they lack."""
        self.weight, self._weights = leader.weight, leader._weights
        self._notes |= leader._notes & {"pooled", "last layer"}
        leader.held = None
        for own, theirs in zip(self.parts, leader.parts, strict=True):
            if not self.loss.ranks.total(len(theirs.tallies)):
                own.count = max(own.count, own.pilot)

    def by_example(self) -> dict[int, ExampleTraces]:
        """For each batch of this rank, by its index: the traces of its examples if every part has
        a column for each, and else its own."""
        found = {}
        for index, weights in self._weights.items():
            terms = [part.by_column(index) for part in self.parts if index in part.tallies]
            if any(values.shape != weights.shape for values, _ in terms):
                weights = weights.sum()[None]
                terms = [(values.sum()[None], variances.sum()[None]) for values, variances in terms]
            values, variances = (torch.stack(each).sum(0) for each in zip(*terms, strict=True))
            found[index] = ExampleTraces(weights, values, variances)
        return found

    def sample_stderr(self) -> float:
        return sample_stderr(self.by_example().values(), self.loss.ranks)

    def share_variances(self) -> Tensor:
        """The widened variance of each parameter's share. All ranks call this together."""
        sums = torch.zeros(2, len(self.loss.leaves), dtype=torch.float64, device="cpu")
        for part in self.parts:
            for tally in part.tallies.values():
                sums += tally.row_variances()
        variances, satterthwaite = self.loss.ranks.sum(sums)
        return widened_variances(variances, variances.square() / satterthwaite) / self.weight**2

    def passes(self) -> int:
        """The most that a batch has had, on any rank."""
        own = sum(
            max((t.passes + t.set_up_passes for t in part.tallies.values()), default=0)
            for part in self.parts
        )
        return max(self.loss.ranks.gather(own))

    def route(self) -> str:
        """What was done on any rank, in words."""
        own = self._notes | {part.name for part in self.parts if part.tallies}
        for part in self.parts:
            if not all(tally.is_exact for tally in part.tallies.values()):
                own.add("sampled" if part.name in NORMS else "probed")
        done = own.union(*self.loss.ranks.gather(own))
        return route_of(done if "probed" in done else done | {"closed"}, self._matrix)
