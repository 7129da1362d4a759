"""``Σ √Gᵢᵢ``, the sharpness that Adam descends under label noise, from a few probes.

The probes of ``diag G`` are kept in ``k`` groups, each a ``(D,)`` vector. The root of a noisy mean
is too low, by about one over the count. The jackknife measures that by leaving out one group at a
time. With ``f`` the sum of roots from all groups, and ``f₋ⱼ`` that without group ``j``,

    value = f − (k − 1) mean(f₋ⱼ − f)        variance = (k − 1) var(f₋ⱼ)
"""

import math
from dataclasses import dataclass

import torch
from scipy.special import stdtrit
from torch import Tensor
from tqdm import tqdm

from ..objective import (
    LEFT_OUT,
    BatchLoss,
    NotFiniteDerivativeError,
    ObjectiveSpec,
    PeerFailedError,
    PointLoss,
)
from ..per_example import chunks
from ..support.failures import Attempt
from ..support.memory import is_out_of_memory, require
from ..support.randomness import generator_for
from .diagonal import GaussNewtonSquares
from .estimator import Estimator, Part, estimate
from .gauss_newton import NoGaussNewtonError, checked_roots

# More groups give a steadier error, and are taken if together they fit in 256 MiB. Four probes take
# the time of 4 to 10 gradients (one CPU core; MLP, CNNs, ResNet-18, small transformers). Without
# the jackknife, four probes of one example give a value that is 6% too low.
_FEWEST_GROUPS, _MOST_GROUPS = 4, 8
_NUMBERS_FOR_MOST = 2**26
_OTHER_VECTORS = 3  # the exact part, one pass's squares, and a sum over ranks
# Student's law is applied at 97%, as squares are skewed. At 95%, four probes of a trained language
# model covered the truth in only 91% of runs.
_LEVEL = 0.985
# The ways in which a measurement is refused. A monitor then goes on without this number.
_REFUSALS = (ValueError, FloatingPointError, MemoryError, PeerFailedError)

_WeightedSquares = tuple[GaussNewtonSquares, float]  # with the weight of the batch


@dataclass(frozen=True)
class RootDiagonal:
    """``value ± 2 stderr`` is a 95% interval. ``leaves_out`` says that the loss has terms outside
    its known losses, which ``G`` does not hold."""

    value: float
    stderr: float
    leaves_out: bool


class UnavailableError(Exception):
    """The root diagonal cannot be measured. All ranks raise it alike, and can go on together."""


def root_diagonal(objective: ObjectiveSpec, x: Tensor, probes: int, seed: int) -> RootDiagonal:
    """With about ``probes`` passes over each batch. An entry of ``G`` below zero counts as zero."""
    fits = _MOST_GROUPS * len(x) <= _NUMBERS_FOR_MOST
    groups = _MOST_GROUPS if fits and probes >= _MOST_GROUPS else _FEWEST_GROUPS
    budget = groups * max(probes // groups, 1)
    with objective.at(x) as loss:
        with Attempt(*_REFUSALS) as attempt, loss.ranks.together(anew=True):
            estimator = _RootEstimator(loss, groups, budget, seed)
            estimate(estimator, 0.0, budget)
        loss.release()
        own = _in_words(attempt.error), LEFT_OUT in loss.caveats
        failures, leave_out = zip(*loss.ranks.gather(own), strict=True)
        if any(failures):
            raise UnavailableError(next(filter(None, failures)))
    stderr = math.sqrt(estimator.variance.item())
    return RootDiagonal(estimator.value.item(), stderr, any(leave_out))


def _in_words(error: Exception | None) -> str | None:
    if error is None or isinstance(error, PeerFailedError):
        return None
    if isinstance(error, NoGaussNewtonError):
        return f"The Gauss-Newton matrix of this loss cannot be measured. {error.reason}"
    if isinstance(error, NotFiniteDerivativeError):
        return "A derivative of the model is not finite."
    if isinstance(error, MemoryError) or is_out_of_memory(error):
        return "It ran out of memory. Lower examples=, or pass data= in smaller batches."
    return f"{type(error).__name__}: {error}"


class _RootEstimator(Estimator[_WeightedSquares]):
    title = "root diagonal"

    def __init__(self, loss: PointLoss, groups: int, budget: int, seed: int) -> None:
        super().__init__(loss, [_Roots(loss.x, groups, budget)])
        self._generator = generator_for(loss.x.device, seed, "root diagonal", loss.ranks.index)

    def set_up(self, batch: BatchLoss) -> _WeightedSquares:
        roots = checked_roots(self.loss, batch, needs_products=False)
        return GaussNewtonSquares(self.loss, batch, roots, self._generator), batch.weight


class _Roots(Part[_WeightedSquares]):
    """Its pilot is its whole budget, so it has a single round. The first of its rows holds the
    batches that are enumerated, and each other row a group of probes of the rest."""

    def __init__(self, x: Tensor, groups: int, budget: int) -> None:
        super().__init__("roots", cost=1.0, pilot=budget)
        size = (groups + _OTHER_VECTORS) * len(x)
        require(size, x, "The probes of the diagonal", "Train fewer parameters.")
        self._rows, self._is_sampled = x.new_zeros(1 + groups, len(x)), False

    def draw(self, split: _WeightedSquares, bar: tqdm) -> None:
        squares, weight = split
        if squares.width <= self.count:
            squares.add_exact(self._rows[0], weight, bar)
            return
        self._is_sampled, each = True, self.count // (len(self._rows) - 1)
        for row in self._rows[1:]:
            for _ in range(each):
                squares.add_sample(row, weight / each)
                bar.update()

    def summarise(self, loss: PointLoss, weight: float) -> tuple[Tensor, Tensor]:
        rows = self._rows if loss.ranks.total(self._is_sampled) else self._rows[:1]
        if loss.ranks.size > 1:
            for row in rows:  # one at a time and in place, to spare memory
                row.copy_(loss.ranks.sum(row))
        value, stderr = _jackknife(rows)
        self.variance = self.widened = stderr**2 / weight
        both = [value / math.sqrt(weight), self.variance]
        found = torch.tensor(both, dtype=torch.float64, device="cpu")
        return found[0], found[1]


def _jackknife(rows: Tensor) -> tuple[float, float]:
    """The corrected sum of roots and its standard error, from ``(1 + groups, D)`` rows."""
    groups, pieces = len(rows) - 1, []
    for entries in chunks(rows.shape[1], len(rows), rows.device):
        known, sampled = rows[0, entries], rows[1:, entries]
        total = sampled.sum(0)
        roots = (known + total / max(groups, 1)).clamp_min_(0).sqrt_()
        others = (total - sampled).div_(max(groups - 1, 1)).add_(known).clamp_min_(0).sqrt_()
        # The differences are summed, as those of two long sums would be lost to rounding.
        pieces.append(torch.cat([roots.sum()[None], others.sub_(roots).sum(1)]))
    sums = torch.stack(pieces).cpu().double().sum(0)
    plain, changes = sums[0].item(), sums[1:]
    if not groups:
        return plain, 0.0
    correction = -(groups - 1) * changes.mean().item()
    scatter = math.sqrt((groups - 1) * changes.var(correction=0).item())
    scatter *= float(stdtrit(groups - 1, _LEVEL)) / 2
    # What the correction misses is of the next order in one over the count.
    return plain + correction, math.hypot(scatter, correction / groups)
