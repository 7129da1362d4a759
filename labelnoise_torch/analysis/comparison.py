"""The difference of two traces, with an error from the probes, the examples and the seeds.

A trace is ``T = Σ tᵢ / Σ wᵢ`` over the examples (``curvature/data_errors.py``), so example ``i``
moves it by ``eᵢ = (tᵢ − wᵢ T) / Σ wᵢ``. With ``c = ±1 / (the seeds of its side)`` for each model:

    difference      D = Σ c T
    examples        the scatter of ``Σ c eᵢ``, in which an example that is hard for all cancels
    probes          the scatter of the same sums between two measurements, in each of which all
                    models get the same probes
    seeds           s²_a / n_a + s²_b / n_b, widened by Student's law with Welch's freedom

The scatter of the seeds holds a little of the other two again, which errs on the safe side.
"""

import math
import statistics
import warnings
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass
from itertools import accumulate

import torch
from torch import Tensor

from ..curvature import (
    PARTS,
    TRACE_NAMES,
    ExampleTraces,
    Measured,
    Request,
    checked_scale,
    sample_stderr,
    traces_within,
)
from ..linalg.hutchinson import widened_variance
from ..objective import Objective, ObjectiveSpec, Ranks, UncuttableError, in_pieces, spec_of
from ..support.progress import progress
from ..support.randomness import mix
from ..support.rounding import rounding
from ..support.validation import tolerance
from .fingerprints import Examples, examples_of

_BUDGET = 500  # probes, in each of the two measurements
# Where a batch has only one trace, it is cut so that there are this many in all.
_FEWEST_COLUMNS = 32
_SEEDS_LEVEL = 0.975  # seeds are not stopped by their own scatter, as probes are


@dataclass(frozen=True)
class Comparison:
    """How the trace of A differs from that of B. It prints as a sentence.

    Attributes:
        difference: That of A less that of B, so it is negative if A is flatter.
        ratio: That of A over that of B.
        stderr: The error of the difference. ``difference ± 2 stderr`` is a 95% interval.
        parts: The errors from the ``"probes"``, the ``"examples"`` and the ``"seeds"``, whose
            squares add up to that of ``stderr``. A part that could not be measured is 0, and the
            sentence says so.
        a: The trace for each seed of A.
        b: Likewise for B.
        examples: How many were paired, or 0 if their traces could not be told apart.
        is_clear: Whether the difference exceeds two errors, and rounding.
        scale: ``"weights"`` for the relative trace, and ``None`` for the plain one.

    >>> import labelnoise_torch as ln
    >>> x, y = torch.arange(1.0, 9.0)[:, None] / 4, torch.zeros(8, 1)
    >>> a, b = (torch.nn.Linear(1, 1, bias=has_bias) for has_bias in (False, True))
    >>> found = compare(*(ln.Objective(m, (x, y), criterion=torch.nn.MSELoss()) for m in (a, b)))
    >>> round(found.difference, 3), found.is_clear
    (-2.0, True)
    """

    difference: float
    ratio: float
    stderr: float
    parts: dict[str, float]
    a: tuple[float, ...]
    b: tuple[float, ...]
    examples: int
    is_clear: bool
    scale: str | None = None

    def __repr__(self) -> str:
        means = statistics.fmean(self.a), statistics.fmean(self.b)
        lower, higher = ("A", "B") if self.difference < 0 else ("B", "A")
        verdict = f"{lower} is flatter than {higher}"
        if not self.is_clear:
            verdict = "Neither A nor B is clearly flatter"
        elif min(means) < 0:  # as at a saddle
            verdict = f"{lower} has a lower trace than {higher}"
        largest = max(map(abs, means))
        size = min(max(self.stderr, 1e-4 * largest), largest / 10)
        digits = max(1 - math.floor(math.log10(size)), 0) if 0 < size < math.inf else 0
        a, b, gap, error = (f"{n:z.{digits}f}" for n in (*means, self.difference, self.stderr))
        return (
            f"{verdict}: the {TRACE_NAMES[self.scale]} is {a} for A and {b} for B, a ratio of "
            f"{self.ratio:#.3g} and a difference of {gap} ± {error} (standard error {self._basis})."
        )

    @property
    def _basis(self) -> str:
        counts = {"A": len(self.a), "B": len(self.b)}
        covered, left_out = ["the probes"], []
        if self.examples:
            covered.append(f"{self.examples:,} paired examples")
        else:
            left_out.append("these examples")
        if len(self.a) == len(self.b) > 1:
            covered.append(f"{len(self.a)} seeds of each")
        else:
            covered += [f"{count} seeds of {side}" for side, count in counts.items() if count > 1]
        if singles := [side for side, count in counts.items() if count == 1]:
            left_out.append(f"one seed of {'each' if len(singles) > 1 else singles[0]}")
        listed = " and ".join(filter(None, [", ".join(covered[:-1]), covered[-1]]))
        return f"over {listed}" + (f"; only for {' and '.join(left_out)}" if left_out else "")


def compare(
    a: Objective | Sequence[Objective],
    b: Objective | Sequence[Objective],
    *,
    scale: str | None = None,
    rtol: float = 0.01,
    seed: int | None = None,
) -> Comparison:
    """Whether A is flatter than B, on the same examples and with the same probes.

    Args:
        a: An ``Objective``, or a list of them with one for each seed of training. With one, the
            result is about that model, and not about the way in which it was trained.
        b: Likewise. All need the same examples, in the same order.
        scale: ``"weights"`` compares the relative trace, which ignores rescaling. Use it unless
            the weights of all models have the same sizes, layer by layer.
        rtol: The error from the probes that each trace may have, as a share of it.
        seed: Fixes the probes. Without one they are fresh at every call.

    >>> bowls = [Objective.from_function(lambda x, k=k: k * x @ x, torch.ones(2)) for k in (1, 2)]
    >>> compare(*bowls).ratio
    0.5
    """
    scale, rtol = checked_scale(scale), tolerance("rtol", rtol, allows_zero=True)
    first, second = _side("a", a), _side("b", b)
    specs, ranks = [*first, *second], first[0].ranks
    factors = [1 / len(first)] * len(first) + [-1 / len(second)] * len(second)
    examples, seed = _same_examples(specs), first[0].shared_seed(seed)
    with progress("models", len(specs)) as bar:
        models = []
        for spec, own in zip(specs, examples, strict=True):
            models.append(_Model.measured(spec, own, scale, rtol, seed))
            bar.update()
    values = [model.value for model in models]
    sides = tuple(values[: len(first)]), tuple(values[len(first) :])
    of_probes, of_examples = _paired_errors(models, factors, ranks)
    has_examples = math.isfinite(of_examples)
    parts = {"probes": of_probes, "examples": of_examples if has_examples else 0.0}
    parts["seeds"] = _error_of_seeds(sides)
    means = [statistics.fmean(side) for side in sides]
    difference, stderr = means[0] - means[1], math.hypot(*parts.values())
    if not difference and a is not b and _share_a_model([first[0], second[0]]):
        warnings.warn(
            "a and b share one model, so both have the weights that were loaded last. Give each a "
            "model of its own.",
            stacklevel=2,
        )
    count = int(ranks.total(sum(examples[0].sizes)))  # which is too low for batches of arrays
    slack = max(rounding(torch.zeros((), dtype=s.state.dtype, device="cpu")) for s in specs)
    return Comparison(
        difference,
        means[0] / means[1] if means[1] else math.nan,
        stderr,
        parts,
        *sides,
        max(count, models[0].columns) if has_examples else 0,
        abs(difference) > 2 * stderr + slack * max(map(abs, means)),
        scale,
    )


def _side(name: str, side: Objective | Sequence[Objective]) -> list[ObjectiveSpec]:
    objectives = list(side) if isinstance(side, list | tuple) else [side]
    if not objectives:
        raise ValueError(f"{name} is empty. Pass an Objective, or a list with one for each seed.")
    specs = [spec_of(objective) for objective in objectives]  # type: ignore[arg-type]
    if _share_a_model(specs):
        warnings.warn(
            f"Objectives in {name} share one model, so they have the same weights, and the error "
            "from the seeds is too small. Give each seed a model of its own.",
            stacklevel=3,
        )
    return specs


def _share_a_model(specs: Sequence[ObjectiveSpec]) -> bool:
    return len({id(spec.state.parameters[0]) for spec in specs}) < len(specs)


def _same_examples(specs: Sequence[ObjectiveSpec]) -> list[Examples]:
    ranks = specs[0].ranks
    if any(spec.ranks.size != ranks.size for spec in specs):
        raise ValueError("Only some objectives are distributed. Give all the same distributed=.")
    with ranks.together():
        found = [examples_of(spec) for spec in specs]
        if any(each.checksums != found[0].checksums for each in found):
            raise ValueError(
                "compare needs the same examples, in the same order, in every Objective, and these "
                "differ. Make one list(loader), and give that to all. If the models need other "
                "inputs, prepare those in loss_fn."
            )
    if ranks.total(any(each.sizes != found[0].sizes for each in found)) and any(
        spec.is_sum() for spec in specs
    ):
        raise ValueError(
            "The loss is a sum over each batch, so its trace grows with the batch size, and the "
            "objectives have different ones. Give all the same batches."
        )
    return found


@dataclass(frozen=True)
class _Model:
    """Two measurements of one model, and the sizes of the batches that each had."""

    runs: tuple[Measured, Measured]
    sizes: tuple[list[int], list[int]]
    columns: int  # at first, on all ranks

    @classmethod
    def measured(
        cls, spec: ObjectiveSpec, examples: Examples, scale: str | None, rtol: float, seed: int
    ) -> "_Model":
        x, method, whole = spec.checked_point(None), "auto", spec.batches

        def run(number: int) -> Measured:
            budgets = dict.fromkeys(PARTS, _BUDGET)
            request = Request("hessian", math.sqrt(2) * rtol, budgets, mix(seed, number), (scale,))
            return traces_within(spec, x, method, request)[0]

        first, total = run(0), spec.ranks.total
        columns = total(sum(len(each.values) for each in first.columns.values()))
        count = int(total(sum(examples.sizes)))
        if not columns:
            method = "hutchinson"  # XTrace keeps no batches apart
        if 2 * max(columns, 1) <= min(count, _FEWEST_COLUMNS):
            with suppress(UncuttableError):
                spec = in_pieces(spec, x, -(-count // _FEWEST_COLUMNS))
        if not columns or spec.batches is not whole:
            first = run(0)
        runs = first, run(1) if first.estimate.stderr else first
        sizes = [
            examples.sizes if each.batches is whole else examples_of(spec.on(each.batches)).sizes
            for each in runs
        ]
        return cls(runs, (sizes[0], sizes[1]), int(columns))

    @property
    def value(self) -> float:
        return statistics.fmean(run.estimate.value for run in self.runs)


def _running_sums(run: Measured, sizes: list[int], ranks: Ranks) -> dict[float, Tensor]:
    """``Σ wᵢ`` and ``Σ tᵢ`` up to the end of each column, over the total weight, by the number of
    examples up to there."""
    ends, columns = [0.0], [torch.zeros(1, 2, dtype=torch.float64, device="cpu")]
    for index, (start, size) in enumerate(zip(accumulate([0, *sizes]), sizes, strict=False)):
        own = run.columns.get(index)
        columns.append(columns[0] if own is None else torch.stack([own.weights, own.values], 1))
        count = len(columns[-1])
        ends += [start + size * place / count for place in range(1, count + 1)]
    sums = torch.cat(columns).cumsum(0)
    return dict(zip(ends, sums / ranks.total(sums[-1, 0].item()), strict=True))


def _paired_errors(models: list[_Model], factors: list[float], ranks: Ranks) -> tuple[float, float]:
    """From the probes and from the examples. The second is NaN if there is only one column."""
    sums = [
        _running_sums(run, sizes, ranks)
        for model in models
        for run, sizes in zip(model.runs, model.sizes, strict=True)
    ]
    # Where the batches differ, the columns are joined until they end together.
    ends = sorted(set.intersection(*map(set, sums)))
    joined = torch.stack([torch.stack([own[end] for end in ends]) for own in sums]).diff(dim=1)
    weights, values = joined.unflatten(0, (len(models), 2)).unbind(3)  # (models, 2, columns)
    signed = values.new_tensor(factors)
    is_sampled = values.new_tensor([model.runs[0].estimate.stderr > 0 for model in models])

    variances = ((signed * is_sampled) @ (values[:, 0] - values[:, 1])).square() / 4
    paired, fourth = ranks.sum(torch.stack([variances.sum(), variances.square().sum()])).tolist()
    runs = [(c, run) for c, model in zip(factors, models, strict=True) for run in model.runs]
    of_labels = sum(c**2 * run.label_variance / 2 for c, run in runs)
    # Few columns show the paired variance poorly, and pairing does no harm.
    unpaired = sum(c**2 * (run.estimate.stderr**2 - run.label_variance) / 4 for c, run in runs)
    of_probes = min(widened_variance(paired, paired**2 / fourth) if fourth else 0.0, unpaired)

    deviations = (values - weights * ranks.sum(values.sum(2, keepdim=True))).mean(1)
    differences = ExampleTraces(weights.mean((0, 1)), signed @ deviations, variances)
    return math.sqrt(max(of_probes, 0.0) + of_labels), sample_stderr([differences], ranks)


def _error_of_seeds(sides: Sequence[Sequence[float]]) -> float:
    terms = [(statistics.variance(s) / len(s), len(s) - 1) for s in sides if len(s) > 1]
    if not (variance := sum(term for term, _ in terms)):
        return 0.0
    freedom = variance**2 / sum(term**2 / own for term, own in terms)
    return math.sqrt(widened_variance(variance, freedom, _SEEDS_LEVEL))
