"""Monte Carlo over the batches, with the probes going to the part that has the variance."""

import math
from collections import defaultdict
from dataclasses import dataclass

import torch
from torch import Tensor
from tqdm import tqdm

from ...support.progress import progress
from ...support.randomness import generator_for
from ..evaluation import Evaluation
from ..hessian import batch_hessian, has_second_derivative
from ..session import Session, Sweep, divided
from .estimate import REPORTING_LEVEL, STOPPING_LEVEL, Estimate, widened_variance
from .example_norms import ExampleNorms
from .remainder import RemainderProbes, WholeProbes, curved_parameters

# The parts of the trace: per-example norms, the remainder, and plain probes of an unsplit batch.
_COSTS = {"norms": 1.0, "remainder": 2.0, "whole": 3.0}
# Norms get their error from many examples at once. Plain probes are skewed, and need more.
_PILOTS = {"norms": 2, "remainder": 3, "whole": 12}

Source = ExampleNorms | RemainderProbes | WholeProbes


class _Tally:
    """The samples of one part on one batch. Their columns are independent of each other."""

    def __init__(self, weight: float) -> None:
        self.weight, self.count, self.passes, self.is_exact = weight, 0, 0, False
        self.by_parameter = self._means = self._squares = torch.zeros((), dtype=torch.float64)

    def add(self, samples: list[Tensor]) -> None:
        for sample in torch.stack(samples).cpu().double():
            self.count += 1
            self.passes += 1
            self.by_parameter = self.by_parameter + (sample.sum(1) - self.by_parameter) / self.count
            if self.count > 1 and sample.shape[1] != len(self._means):
                raise RuntimeError("The model's graph changed between two passes over one batch.")
            change = sample.sum(0) - self._means
            self._means = self._means + change / self.count
            self._squares = self._squares + change.square() * (1 - 1 / self.count)

    def settle(self, exact: Tensor, passes: int) -> None:
        self.by_parameter, self.is_exact = exact.cpu().double().sum(1), True
        self.passes += passes

    def moments(self) -> tuple[float, float]:
        """The variance of the weighted mean, and its share in Satterthwaite's formula."""
        if self.is_exact or self.count < 2:
            return (0.0 if self.is_exact else math.inf), 0.0
        variances = self._squares * (self.weight**2 / (self.count * (self.count - 1)))
        return variances.sum().item(), variances.square().sum().item() / (self.count - 1)


@dataclass(frozen=True)
class _Summary:
    by_parameter: Tensor
    variances: dict[str, float]
    freedom: dict[str, float]

    def widened(self, level: float) -> dict[str, float]:
        return {p: widened_variance(v, self.freedom[p], level) for p, v in self.variances.items()}


class _Sampler:
    def __init__(self, session: Session, split: bool, seed: int) -> None:
        self._session, self._split = session, split
        self._generator = generator_for(session.x.device, seed, session.ranks.index)
        self._sweep = Sweep(session, self._sources)
        self._tallies: dict[str, dict[int, _Tally]] = defaultdict(dict)
        self._weights: dict[int, float] = {}
        self.has_pooled = False

    def _sources(self, evaluation: Evaluation) -> dict[str, Source]:
        session, generator = self._session, self._generator
        if not (self._split and can_split(session, evaluation)):
            product, sizes = batch_hessian(session, evaluation), session.loss.sandbox.sizes
            return {"whole": WholeProbes(product, session.x, sizes, generator)}
        roots = [part.root() for part in evaluation.parts]
        norms = ExampleNorms(evaluation, roots, generator)
        self.has_pooled |= bool(norms.separation.pooled) and norms.exact_passes > 1
        if not curved_parameters(evaluation):
            return {"norms": norms}
        remainder = RemainderProbes(evaluation, roots, norms.separation, generator)
        return {"norms": norms, "remainder": remainder}

    def sample(self, counts: dict[str, int], bar: tqdm) -> None:
        """Bring every batch up to ``counts``. Equal counts keep chance from steering the work."""

        def on_batch(evaluation: Evaluation, sources: dict[str, Source]) -> None:
            self._weights[evaluation.index] = evaluation.weight
            for part, source in sources.items():
                tally = self._tallies[part].setdefault(evaluation.index, _Tally(evaluation.weight))
                missing = 0 if tally.is_exact else counts[part] - tally.count
                if isinstance(source, ExampleNorms) and missing >= max(source.exact_passes, 1):
                    tally.settle(sum(source.enumerated(), torch.zeros(())), source.exact_passes)
                    continue
                while missing > 0:
                    # A few at a time, so that a GPU is not made to wait after each.
                    tally.add([source.sample() for _ in range(min(missing, 8))])
                    bar.update(min(missing, 8))
                    missing -= 8

        self._sweep.visit(on_batch)

    def summary(self) -> _Summary:
        totals = torch.zeros(len(self._session.leaves), dtype=torch.float64)
        moments = torch.zeros(len(_COSTS), 2, dtype=torch.float64)
        for row, part in enumerate(_COSTS):
            for tally in self._tallies[part].values():
                totals += tally.weight * tally.by_parameter
                moments[row] += moments.new_tensor(tally.moments())
        ranks = self._session.ranks
        weight = ranks.total(sum(self._weights.values()))
        totals = divided(ranks.sum(totals), weight)
        if not totals.isfinite().all():
            raise FloatingPointError(
                "A derivative of the loss is not finite here, as that of a square root or of a "
                "norm is at zero. Add a small constant inside that operation."
            )
        rows = dict(zip(_COSTS, ranks.sum(moments).tolist(), strict=True))
        return _Summary(
            totals,
            {part: variance / weight**2 for part, (variance, _) in rows.items()},
            {part: v**2 / spread if spread else 1.0 for part, (v, spread) in rows.items()},
        )

    def passes(self, part: str) -> int:
        return max((tally.passes for tally in self._tallies[part].values()), default=0)

    def route(self) -> str:
        words = []
        if self._tallies["norms"]:
            is_exact = all(tally.is_exact for tally in self._tallies["norms"].values())
            words.append(f"{'exact' if is_exact else 'sampled'} per-example Gauss-Newton norms")
            if self.has_pooled:
                words.append("whole-batch norms where examples interact or cannot be told apart")
            is_probed = bool(self._tallies["remainder"])
            words.append("Hutchinson on the remainder" if is_probed else "no remainder")
        return " + ".join(words + ["Hutchinson"] * bool(self._tallies["whole"]))


def can_split(session: Session, evaluation: Evaluation) -> bool:
    return bool(evaluation.parts) and has_second_derivative(session, evaluation)


def _next_counts(
    counts: dict[str, int], summary: _Summary, target: float, budget: int, is_single: bool
) -> dict[str, int]:
    """Neyman's allocation: probes in proportion to deviation over the root of cost."""
    deviations = {part: math.sqrt(summary.variances[part] * counts[part]) for part in counts}
    effort = sum(deviation * math.sqrt(_COSTS[part]) for part, deviation in deviations.items())
    # Another round over streamed data repeats its forward passes, so it aims a little beyond.
    margin, growth = (1.0, 4) if is_single else (1.3, 16)
    wanted = dict(counts)
    for part, deviation in deviations.items():
        if deviation:
            need = margin * deviation * effort / math.sqrt(_COSTS[part]) / max(target, 1e-300)
            wanted[part] = max(counts[part], math.ceil(min(need, growth * counts[part] + 4, budget)))
    if wanted == counts:
        widened = summary.widened(STOPPING_LEVEL)
        open_parts = [part for part in counts if widened[part] and counts[part] < budget]
        if open_parts and sum(widened[p] for p in open_parts) > 0.1 * sum(widened.values()):
            part = max(open_parts, key=lambda p: widened[p] / (counts[p] * _COSTS[p]))
            wanted[part] = min(budget, counts[part] + max(1, counts[part] // (16 if is_single else 2)))
    return wanted


def sampled_trace(session: Session, split: bool, rtol: float, budget: int, seed: int) -> Estimate:
    """``tr G + tr R`` wherever a batch allows it, if ``split``; otherwise plain Hutchinson."""
    sampler = _Sampler(session, split, seed)
    counts = {part: min(pilot, budget) for part, pilot in _PILOTS.items()}
    is_single = not session.ranks.total(not session.is_single)
    with progress("Hessian trace", unit=" probes") as bar:
        while True:
            sampler.sample(counts, bar)
            summary = sampler.summary()
            value = summary.by_parameter.sum().item()
            target = (rtol * value) ** 2
            if sum(summary.widened(STOPPING_LEVEL).values()) <= target or budget == 1:
                break
            previous, counts = counts, _next_counts(counts, summary, target, budget, is_single)
            if counts == previous:
                break
    stderr = math.sqrt(sum(summary.widened(REPORTING_LEVEL).values()))
    shares = dict(zip(session.loss.sandbox.names, summary.by_parameter.tolist(), strict=True))
    probes = sum(map(sampler.passes, _COSTS))
    return Estimate(value, stderr, stderr <= rtol * abs(value), shares, sampler.route(), probes)
