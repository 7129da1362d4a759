"""The parts of the trace, for the estimator of ``estimator.py``.

    tr H = tr G + tr R

    norms       tr G, from squared per-example gradient norms (``per_example/passes.py``)
    concave     the same, to be subtracted, where a loss is concave in its outputs
    remainder   tr R, from Hutchinson probes of the network's curvature (``per_example/probes.py``).
                In a ReLU network that is zero, and nothing is drawn
    whole       plain Hutchinson, on a batch that has no known loss to split off

A sample of any part has the shape ``(parameters, columns)``. Its columns are independent: one for
each example where those can be told apart, and else one for the batch.
"""

import math
from collections.abc import Callable, Sequence
from functools import cached_property

import torch
from torch import Tensor
from tqdm import tqdm

from ..linalg.hutchinson import hutchinson_probe, widened_variance
from ..linalg.vectors import Product, sums_by_piece
from ..objective import BatchLoss, PointLoss, batch_size
from ..per_example import (
    WATCHED_PROBES,
    ExampleNorms,
    Layout,
    ProbeSites,
    Separation,
    for_sampling,
    undivided,
)
from ..support.randomness import generator_for, signs
from ..support.rounding import SAME_VALUE
from .data_errors import ExampleTraces, example_weights
from .estimator import Part, Parts, Tally
from .gauss_newton import (
    batch_product,
    can_split,
    concave_roots,
    curved_parameters,
    gauss_newton_roots,
    is_network_alone,
    remainder_terms,
)

# The names under which parts get their budgets. Only ``quick_trace.py`` has one for hard examples.
NORMS = ("norms", "concave")
PARTS = (*NORMS, "hard", "remainder", "whole")

# Fewer samples can agree by chance, so they may not claim less variance than was expected.
TRUSTED_COUNT = 12
# With more independent examples than this in a batch, their scatter shows even in two samples.
FEW_COLUMNS = 8
# Squares that fall short also scatter less, so their variance is taken at a mean that is this many
# deviations higher. With 2, the interval of a small graph network covered only 92% of runs.
_SKEW = 4
_LEAST_SKEW_FACTOR = 0.25  # below which that correction would grow without limit
# The most that a round may multiply the probes, and how far beyond the need it aims. Another round
# over streamed data repeats its forward passes, so there it is bolder.
_HELD_GROWTH, _STREAMED_GROWTH, _STREAMED_MARGIN = 4, 16, 1.3
_PROBES_AT_ONCE = 8  # so that a GPU is not made to wait after each


class BatchProbes:
    """What the parts share on one batch. Without ``may_split``, there is only the ``product``."""

    def __init__(
        self,
        loss: PointLoss,
        batch: BatchLoss,
        matrix: str,
        may_split: bool,
        generator: torch.Generator,
    ) -> None:
        self.loss, self.batch, self.generator = loss, batch, generator
        self.norms: dict[str, ExampleNorms] = {}
        self.curved: list[int] = []  # the parameters that have a remainder
        self.sites: dict[str, ProbeSites] = {}  # built by the parts, once they need them
        self.product: Product | None = None
        is_hessian = matrix == "hessian"
        if not may_split or (is_hessian and not can_split(loss, batch)):
            self.product = batch_product(loss, batch, matrix)
            return
        roots = batch.roots() if is_hessian else gauss_newton_roots(loss, batch)
        self.roots = for_sampling(roots, batch_size(batch.batch))
        self.norms["norms"] = ExampleNorms(batch, self.roots, loss.checks, generator)
        self.separation = self.norms["norms"].separation
        self.is_network_alone = is_network_alone(batch, self.roots)
        # Any other loss has its concave part in the remainder.
        if self.is_network_alone or not is_hessian:
            concave = concave_roots(batch, self.roots)
            if concave:
                self.norms["concave"] = ExampleNorms(batch, concave, loss.checks, generator)
        if is_hessian:
            self.curved = curved_parameters(batch, self.roots)

    def signs(self, shape: Sequence[int]) -> Tensor:
        return signs(shape, self.batch.leaves[0], self.generator)

    @cached_property
    def separation_for_remainder(self) -> Separation:
        """Where examples interact they share a probe, which can still enter at the outputs."""
        if not self.is_network_alone:
            return Separation(Layout(1))
        return (
            undivided(self.batch, self.loss.checks) if self.separation.pooled else self.separation
        )


class BatchTally:
    """The samples of one part on one batch, and what is known of it exactly.

    Attributes:
        rows: The tally of each parameter's sum over the columns.
        columns: The tally of each column's sum over the parameters.
        passes: Those that count against the budget. ``set_up_passes`` do not.
        expected: A forecast of each column's variance in one sample, where there is one.
        enumerated: The directions that are known exactly, and that the samples leave out.
    """

    def __init__(self, weight: float) -> None:
        self.weight, self.is_exact = weight, False
        self.passes = self.set_up_passes = 0
        self.expected: Tensor | None = None
        self.enumerated: Tensor | None = None
        self._known_rows = self._known_columns = torch.zeros((), dtype=torch.float64, device="cpu")
        self.discard_samples()

    def discard_samples(self) -> None:
        self.rows, self.columns = Tally(), Tally()

    def add_exact(self, total: Tensor) -> None:
        """Take a ``(parameters, columns)`` total that the samples leave out."""
        total = total.cpu().double()
        self._known_rows = self._known_rows + total.sum(1)
        self._known_columns = self._known_columns + total.sum(0)

    def add(self, samples: list[Tensor]) -> None:
        """A sample with one dimension has only the totals of the columns."""
        pieces = torch.cat([each.flatten() for each in samples]).cpu().double()
        for flat, like in zip(pieces.split([s.numel() for s in samples]), samples, strict=True):
            sample = flat.view(-1, like.shape[-1])
            if self.columns.count and sample.shape[1] != len(self.columns.mean):
                raise RuntimeError("The model's graph changed between two passes over one batch.")
            if like.dim() > 1:
                self.rows.add(sample.sum(1))
            self.columns.add(sample.sum(0))
            self.passes += 1

    def fill(self, sample: Callable[[int], Tensor], passes: int, bar: tqdm) -> None:
        """Add samples until it has had so many passes. ``sample`` is told how many came before."""
        while (more := min(passes - self.passes, _PROBES_AT_ONCE)) > 0:
            self.add([sample(self.columns.count + number) for number in range(more)])
            bar.update(more)

    def by_parameter(self) -> Tensor:
        """What the samples without rows add goes to the parameters whose own rows scatter."""
        shares = self._known_rows + self.rows.mean
        if self.rows.count == self.columns.count:
            return shares
        scatter = self.rows.squares if self.rows.squares.any() else torch.ones_like(shares)
        return shares + (self.columns.mean.sum() - self.rows.mean.sum()) * scatter / scatter.sum()

    def by_column(self) -> tuple[Tensor, Tensor]:
        """The weighted value of each column, and the variance of that."""
        values = self.weight * (self._known_columns + self.columns.mean)
        return values, (self.weight**2 * self.columns.variance()).expand_as(values)

    @property
    def is_trusted(self) -> bool:
        """Whether the samples are enough to show their variance. Many like columns need few."""
        count, expected = self.columns.count, self.expected
        if count >= TRUSTED_COUNT or expected is None:
            return True
        return bool((count - 1) * expected.sum() ** 2 >= TRUSTED_COUNT * expected.square().sum())

    def variance(self) -> tuple[float, float]:
        """That of the weighted mean, and its term in Satterthwaite's degrees of freedom."""
        columns = self.columns
        if self.is_exact or columns.count < 2:
            return (0.0 if self.is_exact else math.inf), 0.0
        variances = self.weight**2 * columns.variance()
        variance = variances.sum().item()
        if columns.count < TRUSTED_COUNT:
            floor = 0.0 if self.is_trusted or self.expected is None else self.expected.sum().item()
            size = columns.mean.square().sum().item()
            if columns.squares.sum() <= SAME_VALUE**2 * size:
                floor = max(floor, size)  # with few directions, the same signs can be drawn twice
            floor *= self.weight**2 / columns.count
            if variance < floor:
                return floor, floor**2 / TRUSTED_COUNT
        return variance, variances.square().sum().item() / (columns.count - 1)

    def bound_for_squares(self) -> float:
        """While samples and columns are few, the most variance that the weighted mean can have.

        This holds for squared norms, whose variance is at most twice their mean squared.
        """
        columns = self.columns
        if (
            self.is_exact
            or not 0 < columns.count < TRUSTED_COUNT
            or len(columns.mean) > FEW_COLUMNS
        ):
            return 0.0
        return 2 * self.weight**2 * columns.mean.square().sum().item() / columns.count


class TracePart(Part[BatchProbes]):
    """It has a tally for each batch, by index, and its value has a share for each parameter."""

    def __init__(self, name: str, cost: float, pilot: int) -> None:
        super().__init__(name, cost, pilot)
        self.tallies: dict[int, BatchTally] = {}
        self.sign = -1 if name == "concave" else 1
        self._is_bounded = False  # too few samples stand behind the variance, so it is a bound

    def tally(self, batch: BatchLoss) -> BatchTally:
        if batch.index not in self.tallies:
            self.tallies[batch.index] = BatchTally(batch.weight)
        return self.tallies[batch.index]

    def by_column(self, index: int) -> tuple[Tensor, Tensor]:
        values, variances = self.tallies[index].by_column()
        return self.sign * values, variances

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

    def most(self, is_held: bool) -> float:
        if self._is_bounded and self.count < TRUSTED_COUNT:  # a bound can be far too high
            return self.count + 1 if is_held else TRUSTED_COUNT
        return self._growth(is_held)

    def _growth(self, is_held: bool) -> int:
        return (_HELD_GROWTH if is_held else _STREAMED_GROWTH) * self.count + 4


class Norms(TracePart):
    """The heaviest directions in output space one by one, and probes for the rest."""

    goes_first = True

    def __init__(self, name: str) -> None:
        super().__init__(name, cost=1.0, pilot=2)
        self._is_wide = False

    def draw(self, probes: BatchProbes, bar: tqdm) -> None:
        if (norms := probes.norms.get(self.name)) is None:
            return
        self._is_wide |= norms.is_wide
        is_new, tally = probes.batch.index not in self.tallies, self.tally(probes.batch)
        if is_new:
            tally.add_exact(norms.known)
            tally.is_exact = norms.is_all_known
        if not tally.is_exact:
            self._enumerate(norms, tally, bar)
        if not tally.is_exact:
            tally.fill(lambda _: norms.sample(tally.enumerated), self.count, bar)

    def _enumerate(self, norms: ExampleNorms, tally: BatchTally, bar: tqdm) -> None:
        done = tally.enumerated
        more = norms.worth_enumerating(done, tally.columns.count, self.count - tally.passes)
        if more is not None:
            total = torch.zeros((), device="cpu")
            for result in norms.enumerated(more):
                total = total + result
                bar.update()
            tally.add_exact(total)
            tally.discard_samples()  # which included those directions
            tally.passes += more.shape[1]
            tally.enumerated = done = more if done is None else torch.cat([done, more], 1)
        tally.is_exact = norms.width == (0 if done is None else done.shape[1])

    def _with_widened(
        self, loss: PointLoss, variance: float, freedom: float
    ) -> tuple[float, float]:
        """Squares are skewed, and have a bound on their variance for when samples are few."""
        mean = sum(tally.weight * tally.rows.mean.sum().item() for tally in self.tallies.values())
        bound = sum(tally.bound_for_squares() for tally in self.tallies.values())
        own = torch.tensor([mean, bound, self._is_wide], dtype=torch.float64, device="cpu")
        mean, bound, wide = loss.ranks.sum(own).tolist()
        self._is_wide = wide > 0
        if freedom < TRUSTED_COUNT - 1 and bound > variance:
            variance, freedom, self._is_bounded = bound, TRUSTED_COUNT, True
        widened = widened_variance(variance, freedom)
        if mean:
            widened /= max(1 - _SKEW * math.sqrt(widened) / mean, _LEAST_SKEW_FACTOR) ** 2
        return variance, widened

    def most(self, is_held: bool) -> float:
        # Enumerating needs several passes at once, which single steps would never offer.
        return self._growth(is_held) if is_held and not self._is_wide else super().most(is_held)


class Remainder(TracePart):
    def __init__(self, name: str = "remainder") -> None:
        super().__init__(name, cost=2.0, pilot=WATCHED_PROBES)

    def draw(self, probes: BatchProbes, bar: tqdm) -> None:
        if not probes.curved:
            return
        if self.name not in probes.sites:
            batch, separation = probes.batch, probes.separation_for_remainder
            outputs, cotangents = remainder_terms(batch, probes.roots, subtracts_concave=False)
            sites = ProbeSites(batch.leaves, outputs, cotangents, probes.curved, separation)
            probes.sites[self.name] = sites
        sites, tally = probes.sites[self.name], self.tally(probes.batch)
        tally.fill(lambda number: sites.sample(probes.signs, number), self.count, bar)
        if tally.expected is None:
            tally.expected = sites.variances.view(sites.columns, -1).sum(1).cpu().double()


class Whole(TracePart):
    def __init__(self) -> None:
        # It has no examples to show its variance, and its probes are skewed, so it needs more.
        super().__init__("whole", cost=3.5, pilot=TRUSTED_COUNT)

    def draw(self, probes: BatchProbes, bar: tqdm) -> None:
        loss, product = probes.loss, probes.product
        if product is None:
            return

        def sample(number: int) -> Tensor:
            diagonal = hutchinson_probe(product, loss.x, probes.generator)
            return sums_by_piece(diagonal, loss.state.sizes)[:, None]

        self.tally(probes.batch).fill(sample, self.count, bar)


class TraceParts(Parts[BatchProbes]):
    """``tr G + tr R`` wherever a batch allows it, if ``may_split``; otherwise plain Hutchinson."""

    title = "Hessian trace"
    _probes_class = BatchProbes

    def __init__(self, loss: PointLoss, matrix: str, may_split: bool, seed: int) -> None:
        self.terms = self._make_terms()
        super().__init__(loss, self.terms)
        self.margin = 1.0 if self.is_held else _STREAMED_MARGIN
        self._matrix, self._may_split = matrix, may_split
        self._generator = generator_for(loss.x.device, seed, loss.ranks.index)
        self._weights: dict[int, Tensor] = {}  # of the columns of each batch
        self._notes: set[str] = set()  # for the route

    def _make_terms(self) -> list[TracePart]:
        return [Norms("norms"), Norms("concave"), Remainder(), Whole()]

    def set_up(self, batch: BatchLoss) -> BatchProbes:
        probes = self._probes_class(
            self.loss, batch, self._matrix, self._may_split, self._generator
        )
        if batch.index not in self._weights:
            layout = probes.norms["norms"].layout if probes.norms else Layout(1)
            self._weights[batch.index] = example_weights(batch, layout)
        if probes.norms and probes.separation.pooled and batch_size(batch.batch) > 1:
            self._notes.add("pooled")
        return probes

    def by_example(self) -> list[ExampleTraces]:
        """For each batch of this rank, in order: the traces of its examples if every part has a
        column for each, and else its own."""
        found = []
        for index, weights in self._weights.items():
            terms = [part.by_column(index) for part in self.terms if index in part.tallies]
            if any(values.shape != weights.shape for values, _ in terms):
                weights = weights.sum()[None]
                terms = [(values.sum()[None], variances.sum()[None]) for values, variances in terms]
            values, variances = (torch.stack(each).sum(0) for each in zip(*terms, strict=True))
            found.append(ExampleTraces(weights, values, variances))
        return found

    def passes(self) -> int:
        """The most that a batch has had, on any rank."""
        own = sum(
            max((t.passes + t.set_up_passes for t in part.tallies.values()), default=0)
            for part in self.terms
        )
        return max(self.loss.ranks.gather(own))

    def route(self) -> str:
        """What was done on any rank, in words."""
        own = self._notes | {part.name for part in self.terms if part.tallies}
        norms = [t for part in self.terms if part.name in NORMS for t in part.tallies.values()]
        if not all(tally.is_exact for tally in norms):
            own.add("sampled")
        done, words = own.union(*self.loss.ranks.gather(own)), []
        if "norms" in done:
            how = "sampled" if done & {"sampled", "shared"} else "exact"
            source = " from the remainder's probes" if "shared" in done else ""
            words.append(f"{how} per-example Gauss-Newton norms{source}")
            if "last layer" in done and how == "sampled":
                words.append("the last layer in closed form")
            if "pooled" in done:
                words.append("whole-batch norms where examples interact or cannot be told apart")
            if "remainder" in done:
                kind = "deflated, " if "deflated" in done else ""
                kind += "stratified " if "hard" in done else ""
                words.append(f"{kind}Hutchinson on the remainder")
            elif self._matrix == "hessian":
                words.append("no remainder")
        if "whole" in done:
            words.append("Hutchinson")
        return " + ".join(words)
