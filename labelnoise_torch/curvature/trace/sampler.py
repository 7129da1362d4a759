"""Draw the samples of each part of the trace over one set of batches, and sum them up."""

from collections import defaultdict
from dataclasses import dataclass

import torch
from torch import Tensor
from tqdm import tqdm

from ...linalg.error_bars import skewed_variance, widened_variance
from ...objective import BatchLoss, NotFiniteDerivativeError, PointLoss, batch_size
from ...per_example import Layout
from ...support.randomness import generator_for
from .deflation import HardProbes
from .focus import Plan, Profile, profile
from .remainder import RemainderProbes
from .rider import Ride
from .sample_error import Units, example_weights
from .split import NORMS, PARTS, Split, Unsplit, can_split
from .tally import TRUSTED_COUNT, Tally


@dataclass(frozen=True)
class Request:
    """``budgets`` has the most probes for each part of the trace."""

    matrix: str
    rtol: float
    budgets: dict[str, int]
    seed: int


@dataclass(frozen=True)
class Summary:
    """Sums over the batches of all ranks, not yet divided by the total weight.

    For the ``bounded`` parts, too few samples stand behind the variance, and a bound replaces it.
    """

    by_parameter: Tensor
    variances: dict[str, float]
    freedom: dict[str, float]
    bounded: set[str]
    sampled_norms: dict[str, float]
    weight: float
    may_enumerate: bool

    def widened(self, part: str) -> float:
        variance = widened_variance(self.variances[part], self.freedom[part])
        return skewed_variance(variance, self.sampled_norms[part]) if part in NORMS else variance


class Sampler:
    """Without ``may_split``, or on a batch that does not allow it, that is plain Hutchinson."""

    def __init__(self, loss: PointLoss, request: Request, may_split: bool) -> None:
        self.loss, self._matrix, self._may_split = loss, request.matrix, may_split
        self._generator = generator_for(loss.x.device, request.seed, loss.ranks.index)
        self.tallies: dict[str, dict[int, Tally]] = defaultdict(dict)
        self.counts = dict.fromkeys(PARTS, 0)
        self.profiles: dict[int, Profile | None] = {}
        self.has_pooled = self.has_exact_head = self._is_wide = False
        self._held: Split | Unsplit | None = None  # for a single batch
        self._copies: dict[int, Tensor] = {}
        self.rides: dict[int, Ride] = {}
        self._weights: dict[int, Tensor] = {}

    def focus(self, plan: Plan) -> None:
        """Start the remainder afresh, as the samples that chose the hard examples would bias it."""
        self._copies = {
            index: each.copies(plan.number) for index, each in self.profiles.items() if each
        }
        self.tallies["remainder"].clear()
        self.counts = self.counts | {"remainder": 0, "hard": 0}
        if self._held is not None:
            self._held.probes.pop("remainder", None)

    def deflate(self, passes: int, bar: tqdm) -> None:
        """Only for a single batch: a stream could not keep the directions between its rounds."""
        if self._held is not None and isinstance(hard := self._held.probes.get("hard"), HardProbes):
            ((index, tally),) = self.tallies["hard"].items()
            hard.deflate(self._copies[index], passes, tally, bar)
        self.counts = self.counts | {"hard": 0}

    def ride(self, takes: bool) -> None:
        """Decide whether the probes of the remainder stand in for those of the norms."""
        self.rides = self.rides if takes else {}
        for index, ride in self.rides.items():
            ride.is_taken, self.tallies["remainder"][index] = True, ride.tally
            self.tallies["norms"][index].void_samples()
            self.tallies["norms"][index].is_exact = True

    def sample(self, counts: dict[str, int], bar: tqdm) -> None:
        """Bring every batch up to ``counts``. Equal counts keep chance from steering the work."""
        growing = {part for part in PARTS if counts[part] > self.counts[part]}

        def on_batch(batch: BatchLoss) -> None:
            split = self._held or self._split(batch)
            self._held = split if self.loss.is_single else None
            if isinstance(split, Split) and split.has_remainder:
                self._add_remainders(batch.index, split, growing)
            for part, probes in split.probes.items():
                tally = self.tallies[part].setdefault(batch.index, Tally(batch.weight))
                if isinstance(probes, RemainderProbes) and part == "remainder":
                    probes.ride = self._ride(batch, split)
                probes.top_up(tally, counts[part], bar)
            if batch.index not in self._weights:
                self._note(batch, split)

        if growing:
            self.loss.visit(on_batch)
            self.counts = counts

    def _ride(self, batch: BatchLoss, split: Split | Unsplit) -> Ride | None:
        if batch.index not in self._weights and isinstance(split, Split) and split.rider:
            shares = self.tallies["norms"][batch.index].sampled
            if shares.sum() > 0:
                self.rides[batch.index] = Ride(shares / shares.sum(), Tally(batch.weight))
        return self.rides.get(batch.index)

    def _split(self, batch: BatchLoss) -> Split | Unsplit:
        # Where G is asked for and is not defined, the split raises.
        splits = self._may_split and (self._matrix != "hessian" or can_split(self.loss, batch))
        return (Split if splits else Unsplit)(self.loss, batch, self._matrix, self._generator)

    def _add_remainders(self, index: int, split: Split, growing: set[str]) -> None:
        if index in self._copies and "hard" in growing and "hard" not in split.probes:
            if hard := split.hard_remainder(self._copies[index]):
                split.probes["hard"] = hard
            elif index not in self.tallies["hard"]:
                del self._copies[index]
            else:
                raise RuntimeError("The model's outputs changed between two passes over one batch.")
        if "remainder" in growing and "remainder" not in split.probes:
            may_ride = index in self.rides or index not in self._weights
            split.probes["remainder"] = split.remainder(self._copies.get(index), may_ride)

    def _note(self, batch: BatchLoss, split: Split | Unsplit) -> None:
        self.profiles[batch.index], layout = None, Layout(1)
        if isinstance(split, Split):
            layout, remainder = split.norms.layout, split.probes.get("remainder")
            self.has_pooled |= bool(split.separation.pooled) and batch_size(batch.batch) > 1
            self._is_wide |= split.norms.directions.is_wide
            self.has_exact_head |= bool(split.norms.exact)
            if isinstance(remainder, RemainderProbes):
                self.profiles[batch.index] = profile(batch, split.separation, remainder.spread)
        self._weights[batch.index] = example_weights(batch, layout)

    def units(self) -> list[Units]:
        """For each batch: its examples if every part has a column for each, and else itself."""
        found = []
        for index, weights in self._weights.items():
            parts = []
            for part in PARTS:
                if index in self.tallies[part]:
                    values, noise = self.tallies[part][index].by_column()
                    if part == "hard" and len(values) > 1:
                        owners = torch.repeat_interleave(self._copies[index])
                        values, noise = (
                            owners.bincount(each, len(weights)) for each in (values, noise)
                        )
                    parts.append((-values if part == "concave" else values, noise))
            if any(values.shape != weights.shape for values, _ in parts):
                weights = weights.sum()[None]
                parts = [(values.sum()[None], noise.sum()[None]) for values, noise in parts]
            found.append(
                Units(weights, *(torch.stack(each).sum(0) for each in zip(*parts, strict=True)))
            )
        return found

    def summary(self) -> Summary:
        totals = torch.zeros(len(self.loss.leaves), dtype=torch.float64, device="cpu")
        moments = torch.zeros(len(PARTS) + 1, 5, dtype=torch.float64, device="cpu")
        for row, part in enumerate(PARTS):
            for tally in self.tallies[part].values():
                totals += (-1 if part == "concave" else 1) * tally.weight * tally.by_parameter
                squares = tally.weight * tally.sampled.sum().item(), tally.bound_for_squares()
                moments[row] += moments.new_tensor(
                    [*tally.moments(), *squares, not tally.is_trusted]
                )
        moments[-1, 0] = sum(weights.sum().item() for weights in self._weights.values())
        moments[-1, 1] = self._is_wide
        totals = self.loss.ranks.sum(totals)
        if not totals.isfinite().all():
            raise NotFiniteDerivativeError
        *rows, (weight, wide, *_) = self.loss.ranks.sum(moments).tolist()
        variances, freedom, sampled_norms = {}, {}, {}
        bounded: set[str] = set()
        for part, (variance, share, sampled, bound, doubts) in zip(PARTS, rows, strict=True):
            bounded |= {part} if doubts else set()
            variances[part], sampled_norms[part] = variance, sampled
            freedom[part] = variance**2 / share if share else 1.0
            if part in NORMS and freedom[part] < TRUSTED_COUNT - 1 and bound > variance:
                variances[part], freedom[part] = bound, TRUSTED_COUNT
                bounded.add(part)
        return Summary(totals, variances, freedom, bounded, sampled_norms, weight, not wide)
