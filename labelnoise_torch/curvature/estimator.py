"""An estimator: a sum of random parts, sampled until its error or its budget is reached.

Each part is a weighted mean over the batches. A *probe* is one random sample of it on one batch,
which costs a backward pass or a few. A *round* is one pass over the data, in which every batch gets
the same number of probes of a part, so that chance cannot steer the work. If one probe of part
``p`` has the deviation ``σₚ`` and the cost ``cₚ``, the cheapest way to a total variance ``V`` is
Neyman's allocation:

    nₚ = (σₚ / √cₚ) · Σ_q σ_q √c_q / V

A small first round, the pilot, measures the ``σₚ``, and each later round measures them better.
The trace, the diagonal and the root diagonal differ only in their parts.
"""

import math
from abc import ABC, abstractmethod
from collections.abc import Iterator, Mapping, Sequence
from typing import Generic, TypeVar

from torch import Tensor
from tqdm import tqdm

from ..objective import EMPTY, BatchLoss, NotFiniteDerivativeError, PointLoss
from ..support.progress import progress

Split = TypeVar("Split")  # one batch, prepared for the probes of every part

# Once the allocation is met, parts get more only if they hold this share of the widened variance.
_WORTH_SPENDING = 0.1
# They then grow by one over this. A round over streamed data repeats its forward passes, so it
# takes larger steps.
_HELD_STEPS, _STREAMED_STEPS = 16, 2
_LOWEST_TARGET = 1e-300  # in the place of zero, by which the allocation would divide


class Part(ABC, Generic[Split]):
    """One term of the sum.

    Attributes:
        cost: Of one probe, in backward passes.
        pilot: Its probes in the first round.
        count: The probes that each batch has had, or has after the round that is running.
        variance: That of its mean, summed over the entries. The allocation goes by this.
        widened: The same, widened for few or skewed probes. The error bar goes by this.
        width: The passes that would make it exact.
    """

    goes_first = False  # a round of its own may remove its variance, and so spare the others

    def __init__(self, name: str, cost: float, pilot: int) -> None:
        self.name, self.cost, self.pilot = name, cost, pilot
        self.count = 0
        self.variance = self.widened = 0.0
        self.width = math.inf

    def start_round(self, count: int) -> None:
        self.count = count

    @abstractmethod
    def draw(self, split: Split, bar: tqdm) -> None:
        """Bring one batch up to ``count``. A batch that lacks this part is left alone."""

    @abstractmethod
    def summarise(self, loss: PointLoss, weight: float) -> tuple[Tensor, Tensor]:
        """Its mean over the batches of all ranks, which have this total ``weight``, and the widened
        variance of that. It also sets ``variance`` and ``widened``."""

    def toward(self, need: float, is_held: bool) -> float:
        """Its next count, if at its ``variance`` so far it would ``need`` so many probes."""
        return need

    def feasible(self, count: int, budget: int) -> int:
        """The count nearest to this one to which it can grow in one round."""
        return count


class Estimator(ABC, Generic[Split]):
    """Some ``parts``, and their sum so far. ``estimate`` samples them.

    Attributes:
        value: The sum of the parts, on all ranks.
        variance: Its widened variance, for each entry or for their total.
        is_held: Whether every rank has a single batch, whose graph lasts from round to round.
        held: What ``set_up`` gave for this rank's batch, if it has a single one.
        weight: The total of the batches' weights.
        size: ``size_of(value)``.
    """

    title: str  # of the progress bar
    margin = 1.0  # how far beyond the allocation a round aims
    value: Tensor
    variance: Tensor

    def __init__(self, loss: PointLoss, parts: Sequence[Part[Split]]) -> None:
        self.loss, self.parts = loss, parts
        self.is_held = not loss.ranks.total(not loss.is_single)
        self.held: Split | None = None
        self.weight = self.size = 0.0

    @abstractmethod
    def set_up(self, batch: BatchLoss) -> Split:
        """Prepare one batch for its probes: once if it is held, and else in every round."""

    def size_of(self, value: Tensor) -> Tensor:
        """The number to which ``rtol`` is relative."""
        return value.sum().abs()

    def target(self, rtol: float) -> float:
        """The variance at which the allocation aims."""
        return (rtol * self.size) ** 2

    def is_within(self, rtol: float) -> bool:
        return math.sqrt(sum(part.widened for part in self.parts)) <= rtol * self.size

    def is_futile(self, rtol: float) -> bool:
        """Whether it has an error that no probes would bring within ``rtol``."""
        return False

    def before_pilot(self, rtol: float, budgets: Mapping[str, int]) -> None:
        """Once the aim is known."""

    def after_round(self) -> None:
        """Once the parts have been summed anew."""

    def revisions(self, rtol: float, budgets: Mapping[str, int], bar: tqdm) -> Iterator[None]:
        """After the pilot, rearrange the parts as it suggests, and yield after each change. A part
        whose count has been set to zero then gets a new pilot."""
        return iter(())


def estimate(
    estimator: Estimator[Split],
    rtol: float,
    budget: int | Mapping[str, int],
    ceiling: float = math.inf,
) -> bool:
    """Sample until ``stderr ≤ rtol · size``, and return whether that was reached.

    The result is in the estimator's ``value`` and ``variance``. ``budget`` is the most probes for
    each part, by its name or for all alike. It also gives up once the whole work is expected to
    exceed ``ceiling`` backward passes. Decisions rest on sums over the ranks, so they stay in step.
    """
    parts = estimator.parts
    budgets = {p.name: budget if isinstance(budget, int) else budget[p.name] for p in parts}
    pilots = {part: min(part.pilot, budgets[part.name]) for part in parts}
    estimator.before_pilot(rtol, budgets)
    with progress(estimator.title, unit=" probes") as bar:
        _round(estimator, pilots, bar)
        for _ in () if estimator.is_futile(rtol) else estimator.revisions(rtol, budgets, bar):
            _round(estimator, pilots, bar)
        # A single probe shows no variance to allocate by.
        while min(budgets.values()) > 1 and not estimator.is_within(rtol):
            if estimator.is_futile(rtol):
                break
            needs = _allocation(parts, estimator.target(rtol))
            if sum(min(need, part.width) * part.cost for part, need in needs.items()) > ceiling:
                break
            counts = _toward(needs, estimator, budgets) or _top_up(estimator, budgets)
            if not counts:
                break
            _round(estimator, counts, bar)
    return estimator.is_within(rtol)


def _round(estimator: Estimator[Split], counts: Mapping[Part[Split], int], bar: tqdm) -> None:
    """One pass over the data, which brings the parts up to ``counts``, and a new sum."""
    loss, weights = estimator.loss, list[float]()
    growing = [part for part in estimator.parts if counts.get(part, 0) > part.count]

    def on_batch(batch: BatchLoss) -> None:
        split = estimator.set_up(batch) if estimator.held is None else estimator.held
        if loss.is_single:
            estimator.held = split
        for part in growing:
            part.draw(split, bar)
        weights.append(batch.weight)

    for part in growing:
        part.start_round(counts[part])
    if growing:
        loss.visit(on_batch)
    estimator.weight = estimator.weight or loss.ranks.total(sum(weights))
    if not estimator.weight:
        raise ValueError(EMPTY)
    estimator.value, estimator.variance = estimator.parts[0].summarise(loss, estimator.weight)
    for part in estimator.parts[1:]:
        value, variance = part.summarise(loss, estimator.weight)
        estimator.value += value
        estimator.variance += variance
    estimator.size = estimator.size_of(estimator.value).item()
    if not math.isfinite(estimator.size):
        raise NotFiniteDerivativeError
    estimator.after_round()


def _allocation(parts: Sequence[Part[Split]], target: float) -> dict[Part[Split], float]:
    """The ``nₚ`` of each part that has any variance."""
    deviations = {part: math.sqrt(part.variance * part.count) for part in parts if part.variance}
    effort = sum(deviation * math.sqrt(part.cost) for part, deviation in deviations.items())
    scale = effort / max(target, _LOWEST_TARGET)
    return {
        part: scale * deviation / math.sqrt(part.cost) for part, deviation in deviations.items()
    }


def _toward(
    needs: Mapping[Part[Split], float], estimator: Estimator[Split], budgets: Mapping[str, int]
) -> dict[Part[Split], int]:
    """The next counts of the parts that need more, and can take more."""
    counts = {}
    for part, need in needs.items():
        budget = budgets[part.name]
        count = math.ceil(min(part.toward(estimator.margin * need, estimator.is_held), budget))
        if count > part.count and (count := part.feasible(count, budget)) > part.count:
            counts[part] = count
    first = {part: count for part, count in counts.items() if part.goes_first and estimator.is_held}
    return first or counts


def _top_up(estimator: Estimator[Split], budgets: Mapping[str, int]) -> dict[Part[Split], int]:
    """Where the variances are low enough but rest on too few probes to be trusted, or a part has
    run out of budget: a few more for the part in which they lower the error most."""
    unspent = [part for part in estimator.parts if part.count < budgets[part.name]]
    total = sum(part.widened for part in estimator.parts)
    if not sum(part.widened for part in unspent) > _WORTH_SPENDING * total:
        return {}
    part = max(unspent, key=lambda each: each.widened / (each.count * each.cost))
    more = max(1, part.count // (_HELD_STEPS if estimator.is_held else _STREAMED_STEPS))
    count = part.feasible(min(part.count + more, budgets[part.name]), budgets[part.name])
    return {part: count} if count > part.count else {}
