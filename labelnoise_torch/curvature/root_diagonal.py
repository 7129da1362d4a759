"""``Σ √Gᵢᵢ``, the sharpness that Adam descends under label noise, from a few probes."""

import math
from dataclasses import dataclass

import torch
from scipy.special import stdtrit
from torch import Tensor
from tqdm import tqdm

from ..objective import EMPTY, LEFT_OUT, BatchLoss, ObjectiveSpec
from ..per_example import chunks
from ..support.memory import is_out_of_memory, require
from ..support.progress import progress
from ..support.randomness import generator_for
from .diagonal_probes import GaussNewtonProbes
from .gauss_newton import NoGaussNewtonError, checked_roots

# The probes are kept in groups, each a vector of the model's size. More give a steadier error.
FEWEST_GROUPS, _MOST_GROUPS = 4, 8
_NUMBERS_FOR_MOST = 2**26
_OTHER_VECTORS = 3  # the exact part, one pass's squares, and a sum over ranks
# Student's law is applied at 97%, as squares are skewed. At 95%, four probes of a trained language
# model covered the truth in only 91% of runs.
_LEVEL = 0.985


@dataclass(frozen=True)
class RootDiagonal:
    """``value ± 2 stderr`` is a 95% interval. ``leaves_out`` terms outside the known losses."""

    value: float
    stderr: float
    leaves_out: bool


class UnavailableError(Exception):
    """Raised on all ranks alike, so that they can go on together."""


def root_diagonal(objective: ObjectiveSpec, x: Tensor, probes: int, seed: int) -> RootDiagonal:
    """With about ``probes`` passes over each batch. An entry of ``G`` below zero counts as zero."""
    fits = _MOST_GROUPS * len(x) <= _NUMBERS_FOR_MOST
    groups = _MOST_GROUPS if fits and probes >= _MOST_GROUPS else FEWEST_GROUPS
    with objective.at(x) as loss, progress("root diagonal", unit=" probes") as bar:
        generator = generator_for(x.device, seed, "root diagonal", loss.ranks.index)
        sums, failure = _Sums(groups, max(probes // groups, 1), bar), None

        def on_batch(batch: BatchLoss) -> None:
            roots = checked_roots(loss, batch, needs_products=False)
            sums.add(GaussNewtonProbes(loss, batch, roots, generator), batch.weight)

        try:  # no sum over ranks happens in here
            sums.allocate(loss.x)
            loss.visit(on_batch)
        except Exception as error:
            failure = _in_words(error)
        loss.release()
        own = failure, sums.weight, sums.is_sampled, LEFT_OUT in loss.caveats
        failures, weights, are_sampled, leave_out = zip(*loss.ranks.gather(own), strict=True)
        if any(failures) or not sum(weights):
            raise UnavailableError(next(filter(None, failures), EMPTY))
        rows = sums.rows if any(are_sampled) else sums.rows[:1]
        for row in rows if loss.ranks.size > 1 else ():
            row.copy_(loss.ranks.sum(row))
    value, stderr = _sum_of_roots(rows)
    if not math.isfinite(value):
        raise UnavailableError("A derivative of the model is not finite.")
    scale = 1 / math.sqrt(sum(weights))
    return RootDiagonal(scale * value, scale * stderr, any(leave_out))


def _in_words(error: Exception) -> str:
    if isinstance(error, NoGaussNewtonError):
        return f"The Gauss-Newton matrix of this loss cannot be measured. {error.reason}"
    if isinstance(error, MemoryError) or is_out_of_memory(error):
        return "It ran out of memory. Lower examples=, or pass data= in smaller batches."
    return f"{type(error).__name__}: {error}"


class _Sums:
    """The first of the ``rows`` has the batches that are enumerated, and each other one a group of
    probes of the rest."""

    rows: Tensor

    def __init__(self, groups: int, each: int, bar: tqdm) -> None:
        self._groups, self._each, self._bar = groups, each, bar
        self.weight, self.is_sampled = 0.0, False

    def allocate(self, x: Tensor) -> None:
        size = (self._groups + _OTHER_VECTORS) * len(x)
        require(size, x, "The probes of the diagonal", "Train fewer parameters.")
        self.rows = x.new_zeros(1 + self._groups, len(x))

    def add(self, probes: GaussNewtonProbes, weight: float) -> None:
        self.weight += weight
        if probes.width <= self._groups * self._each:
            probes.add_exact(self.rows[0], weight, self._bar)
            return
        self.is_sampled = True
        for row in self.rows[1:]:
            for _ in range(self._each):
                probes.add_sample(row, weight / self._each)
                self._bar.update()


def _sum_of_roots(rows: Tensor) -> tuple[float, float]:
    """The root of a noisy mean is too low, by about one over the count. The jackknife measures
    that by leaving out one group at a time, and also gives the variance."""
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
