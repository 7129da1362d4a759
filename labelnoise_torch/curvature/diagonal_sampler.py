"""Monte Carlo for the diagonal, with the probes going to the part that has the variance."""

import math
from collections.abc import Callable
from functools import partial

import torch
from torch import Tensor
from tqdm import tqdm

from ..linalg.error_bars import widened_variance
from ..objective import EMPTY, BatchLoss, NotFiniteDerivativeError, PointLoss, Ranks, batch_size
from .diagonal_probes import parts_of

# Of a probe, in backward passes.
_COSTS = {"squares": 1.5, "products": 2.5}
# An entry has no others to lend it a variance, and with fewer probes its own misleads.
_PILOT, _SMALLEST_ROUND = 16, 8
# An entry can have two likely values, and fewer probes than this too often all find the same.
_FEWEST_FOR_AN_ERROR = 6
_MARGIN = 1.1  # how far beyond the need a round aims
# Squares that fall short also scatter less. So their error is raised by this many times its own
# share of the entry.
_SKEW = 1.0


class _Tally:
    """Weighted sums of one part over the batches and rounds of this rank. Batches share them, so
    memory does not grow with the data."""

    def __init__(self, like: Tensor) -> None:
        self._total, self._variance = torch.zeros_like(like), torch.zeros_like(like)
        self.count = self.rounds = 0
        self.is_sampled = False

    def add(self, sample: Callable[[], Tensor], count: int, weight: float, bar: tqdm) -> None:
        mean, squares = torch.zeros_like(self._total), torch.zeros_like(self._total)
        for seen in range(1, count + 1):
            change = sample().sub_(mean)
            mean.add_(change, alpha=1 / seen)
            squares.addcmul_(change, change, value=1 - 1 / seen)
            bar.update()
        self._total.add_(mean, alpha=weight * count)
        self._variance.add_(squares, alpha=weight**2 * count / max(count - 1, 1))
        self.is_sampled = True

    def add_exact(self, add: Callable[..., None], count: int, weight: float, bar: tqdm) -> None:
        add(self._total, weight * count, bar)

    def moments(self, ranks: Ranks, weight: float) -> tuple[Tensor, Tensor]:
        """The mean over all ranks, and its variance, widened for few probes."""
        scale = 1 / (weight * self.count)
        widening = widened_variance(1.0, max(self.count - self.rounds, 1))
        return ranks.sum(self._total) * scale, ranks.sum(self._variance) * (widening * scale**2)


class DiagonalSampler:
    """``value`` and ``variance`` are those of all the rounds so far, on all ranks."""

    def __init__(self, loss: PointLoss, matrix: str, generator: torch.Generator, bar: tqdm) -> None:
        self._loss, self._bar = loss, bar
        self._parts_of = loss.reusing(partial(parts_of, loss, matrix, generator))
        self._tallies: dict[str, _Tally] = {}
        self._kinds: set[str] = set()  # of the work that the batches have needed
        self._width = self.spent = 0
        self._variances: dict[str, float] = {}  # of each part that is sampled, summed over entries
        self._squared_norm = 0.0
        self.value = self.variance = loss.x

    def start(self, budget: int) -> None:
        self.draw(dict.fromkeys(_COSTS, min(_PILOT, budget)))

    def draw(self, more: dict[str, int]) -> None:
        """One pass over the data, with so many probes of each part on each batch."""
        loss, weights = self._loss, list[float]()
        if more.get("squares", 0) >= self._width:
            self._tallies.pop("squares", None)  # all is enumerated, so the samples are of no use
        self._tallies |= {part: _Tally(loss.x) for part in more if part not in self._tallies}

        def on_batch(batch: BatchLoss) -> None:
            weights.append(batch.weight)
            self._draw_on(batch, more)

        loss.visit(on_batch)
        sampled = {part for part, tally in self._tallies.items() if tally.is_sampled}
        found = loss.ranks.gather((sum(weights), self._width, self._kinds, sampled))
        totals, widths, kinds, sampled_anywhere = zip(*found, strict=True)
        if not sum(totals):
            raise ValueError(EMPTY)
        self._width, self._kinds = max(widths), set().union(*kinds)
        for part, count in more.items():
            if not self._kinds & ({"squares"} if part == "squares" else {"remainder", "whole"}):
                del self._tallies[part]
                continue
            self._tallies[part].count += count
            self._tallies[part].rounds += 1
            self.spent += min(count, self._width) if part == "squares" else count
        self._summarise(sum(totals), set().union(*sampled_anywhere))

    def _draw_on(self, batch: BatchLoss, more: dict[str, int]) -> None:
        parts = self._parts_of(batch)
        if (squares := parts.squares) is not None and (count := more.get("squares")):
            self._kinds.add("squares")
            if squares.is_pooled and batch_size(batch.batch) > 1:
                self._kinds.add("pooled")
            self._width, tally = max(self._width, squares.width), self._tallies["squares"]
            if squares.width <= count:
                tally.add_exact(squares.add_exact, count, batch.weight, self._bar)
            else:
                tally.add(squares.sample, count, batch.weight, self._bar)
        if parts.products is not None and (count := more.get("products")):
            self._kinds.add("whole" if squares is None else "remainder")
            self._tallies["products"].add(parts.products, count, batch.weight, self._bar)

    def _summarise(self, weight: float, sampled: set[str]) -> None:
        self.value, self.variance = torch.zeros_like(self.value), torch.zeros_like(self.value)
        sums = []
        for part, tally in self._tallies.items():
            mean, variance = tally.moments(self._loss.ranks, weight)
            if part == "squares" and part in sampled:
                share = variance.sqrt().div_(mean.abs()).nan_to_num_(0.0).clamp_max_(1)
                variance *= share.mul_(_SKEW).add_(1).square_()
            self.value += mean
            self.variance += variance
            sums.append(variance.sum())
        self._squared_norm, *totals = torch.stack([self.value.square().sum(), *sums]).tolist()
        if not math.isfinite(self._squared_norm + sum(totals)):
            raise NotFiniteDerivativeError
        pairs = zip(self._tallies, totals, strict=True)
        self._variances = {part: total for part, total in pairs if part in sampled}
        for part in self._variances:
            if self._tallies[part].count < _FEWEST_FOR_AN_ERROR:
                self._variances[part] = math.inf
                self.variance.fill_(math.inf)

    def is_within(self, rtol: float) -> bool:
        return sum(self._variances.values()) <= rtol**2 * self._squared_norm

    def needs(self, rtol: float) -> dict[str, float]:
        """The probes of each sampled part that would reach ``rtol``, by Neyman's allocation."""
        # Noise lengthens the estimate, so the target would otherwise recede round by round.
        norm = max(self._squared_norm - sum(self._variances.values()), self._squared_norm / 10)
        deviations = {p: math.sqrt(v * self._tallies[p].count) for p, v in self._variances.items()}
        effort = sum(deviation * math.sqrt(_COSTS[p]) for p, deviation in deviations.items())
        target = max(rtol**2 * norm, 1e-300)
        if math.isinf(effort):
            return dict.fromkeys(deviations, math.inf)
        return {p: d * effort / math.sqrt(_COSTS[p]) / target for p, d in deviations.items()}

    def next_round(self, rtol: float, budget: int) -> dict[str, int]:
        """Empty once the budget of every part that needs more is spent."""
        more = {}
        for part, need in self.needs(rtol).items():
            count, wanted = self._tallies[part].count, math.ceil(min(_MARGIN * need, budget))
            if wanted <= count:
                continue
            extra = min(max(wanted - count, _SMALLEST_ROUND), budget - count)
            if part == "squares" and self._width <= min(count + extra, budget - count):
                more[part] = self._width
            elif extra > 1:  # one probe would bring no variance of its own
                more[part] = extra
        return more

    def would_need_products(self, rtol: float) -> float:
        """The work to reach ``rtol``, counted in products with the matrix."""
        needs = self.needs(rtol)
        squares = min(needs.get("squares", 0), self._width)
        return needs.get("products", 0) + squares * _COSTS["squares"] / _COSTS["products"]

    def route(self, matrix: str) -> str:
        words = []
        if "squares" in self._kinds:
            how = "sampled" if "squares" in self._variances else "exact"
            words.append(f"{how} per-example Gauss-Newton squares")
            if "pooled" in self._kinds:
                words.append("whole-batch squares where examples interact or cannot be told apart")
            if matrix == "hessian":
                has_one = "remainder" in self._kinds
                words.append("Hutchinson on the remainder" if has_one else "no remainder")
        return " + ".join(words + ["Hutchinson"] * ("whole" in self._kinds))
