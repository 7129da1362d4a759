"""Draw the samples of each part of the trace, over one set of batches."""

from collections import defaultdict
from dataclasses import dataclass
from functools import partial

import torch
from torch import Tensor
from tqdm import tqdm

from ..batches import batch_size
from ..evaluation import Evaluation
from ..hessian import batch_hessian, has_second_derivative
from ..session import Session, Sweep
from .estimate import skewed_variance, widened_variance
from .example_norms import ExampleNorms
from .remainder import RemainderProbes, WholeProbes, curved_parameters
from .strata import Profile, profile
from .tally import Tally

# Per-example norms, the remainder, and plain probes of a batch that cannot be split.
PARTS = ("norms", "remainder", "whole")

Source = ExampleNorms | RemainderProbes | WholeProbes


@dataclass(frozen=True)
class Summary:
    """Sums over the batches of all ranks, not yet divided by the total weight."""

    by_parameter: Tensor
    variances: dict[str, float]
    freedom: dict[str, float]
    sampled_norms: float
    weight: float
    loss: float

    def widened(self, part: str, level: float) -> float:
        variance = widened_variance(self.variances[part], self.freedom[part], level)
        return skewed_variance(variance, self.sampled_norms) if part == "norms" else variance


def can_split(session: Session, evaluation: Evaluation) -> bool:
    return bool(evaluation.parts) and has_second_derivative(session, evaluation)


def _sources(
    session: Session, split: bool, generator: torch.Generator, evaluation: Evaluation
) -> dict[str, Source]:
    if not (split and can_split(session, evaluation)):
        product, sizes = batch_hessian(session, evaluation), session.loss.sandbox.sizes
        return {"whole": WholeProbes(product, session.x, sizes, generator)}
    roots = [part.root() for part in evaluation.parts]
    norms = ExampleNorms(evaluation, roots, generator)
    if not curved_parameters(evaluation):
        return {"norms": norms}
    remainder = RemainderProbes(evaluation, roots, norms.separation, generator)
    return {"norms": norms, "remainder": remainder}


class Sampler:
    """``cost`` is that of a pass over these batches, against one over all the data."""

    def __init__(
        self, session: Session, split: bool, generator: torch.Generator, cost: float = 1.0
    ) -> None:
        self.session, self.cost = session, cost
        self.sweep = Sweep(session, partial(_sources, session, split, generator))
        self.tallies: dict[str, dict[int, Tally]] = defaultdict(dict)
        self.counts = dict.fromkeys(PARTS, 0)
        self.profiles: dict[int, Profile | None] = {}
        self.has_pooled = False
        self._losses: dict[int, tuple[float, float]] = {}

    def sample(self, counts: dict[str, int], bar: tqdm) -> None:
        """Bring every batch up to ``counts``. Equal counts keep chance from steering the work."""

        def on_batch(evaluation: Evaluation, sources: dict[str, Source]) -> None:
            for part, source in sources.items():
                tally = self.tallies[part].setdefault(evaluation.index, Tally(evaluation.weight))
                _top_up(tally, source, counts[part], bar)
            if evaluation.index not in self._losses:
                self._note(evaluation, sources)

        if counts != self.counts:
            self.sweep.visit(on_batch)
            self.counts = counts

    def _note(self, evaluation: Evaluation, sources: dict[str, Source]) -> None:
        self._losses[evaluation.index] = evaluation.weight, evaluation.loss.item()
        self.profiles[evaluation.index] = None
        norms, remainder = sources.get("norms"), sources.get("remainder")
        if isinstance(norms, ExampleNorms):
            self.has_pooled |= bool(norms.separation.pooled) and batch_size(evaluation.batch) > 1
            if isinstance(remainder, RemainderProbes):
                found = profile(evaluation, norms.separation, remainder.spread)
                self.profiles[evaluation.index] = found

    def summary(self) -> Summary:
        totals = torch.zeros(len(self.session.leaves), dtype=torch.float64)
        moments = torch.zeros(len(PARTS) + 2, 2, dtype=torch.float64)
        for row, part in enumerate(PARTS):
            for tally in self.tallies[part].values():
                totals += tally.weight * tally.by_parameter
                moments[row] += moments.new_tensor(tally.moments())
        moments[-2] = sum(t.weight * t.sampled.sum() for t in self.tallies["norms"].values())
        moments[-1, 0] = sum(weight for weight, _ in self._losses.values())
        moments[-1, 1] = sum(weight * loss for weight, loss in self._losses.values())
        totals = self.session.ranks.sum(totals)
        if not totals.isfinite().all():
            raise FloatingPointError(
                "A derivative of the loss is not finite here, as that of a square root or of a "
                "norm is at zero. Add a small constant inside that operation."
            )
        *rows, (sampled_norms, _), (weight, loss) = self.session.ranks.sum(moments).tolist()
        variances = {part: variance for part, (variance, _) in zip(PARTS, rows, strict=True)}
        freedom = {p: v**2 / s if s else 1.0 for p, (v, s) in zip(PARTS, rows, strict=True)}
        return Summary(totals, variances, freedom, sampled_norms, weight, loss)


def _top_up(tally: Tally, source: Source, passes: int, bar: tqdm) -> None:
    draw = source.sample
    if isinstance(source, ExampleNorms) and not tally.is_exact:
        _enumerate_heaviest(tally, source, passes, bar)
        draw = partial(source.sample, tally.enumerated)
    # A few at a time, so that a GPU is not made to wait after each.
    for left in range(0 if tally.is_exact else passes - tally.passes, 0, -8):
        tally.add([draw() for _ in range(min(left, 8))])
        bar.update(min(left, 8))
    if isinstance(source, RemainderProbes) and not tally.expected_variance:
        tally.expected_variance = source.variance


def _enumerate_heaviest(tally: Tally, norms: ExampleNorms, passes: int, bar: tqdm) -> None:
    directions, layout = norms.directions, norms.layout
    more = directions.worth_enumerating(
        layout, tally.enumerated, tally.count, passes - tally.passes
    )
    if more is not None:
        total = torch.zeros(())
        for result in norms.enumerated(more):
            total = total + result
            bar.update()
        tally.enumerate(more, total)
    tally.is_exact = not directions.left(layout, tally.enumerated)
