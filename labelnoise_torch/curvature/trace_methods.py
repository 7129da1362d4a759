"""Choose a method for the trace, and run it.

    known loss          tr H = tr G + tr R, sampled part by part (``trace_parts.py``)
    and many examples   the same, on those that a forward pass has marked out (``drawn.py``)
    unknown loss        XTrace, or plain Hutchinson if its vectors would not fit
    few parameters      Σᵢ eᵢᵀ H eᵢ, with one product for each

Every method gives a share for each parameter, in one scale or in two.
"""

import math
from collections import defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor

from .. import accelerators
from ..linalg.hutchinson import FIRST_SKETCH, exact_diagonal, sketch_limit, xtrace
from ..linalg.vectors import Product, sums_by_piece
from ..objective import (
    BatchLoss,
    ObjectiveSpec,
    PointLoss,
    caveats,
    operator,
    within_memory,
)
from ..support.randomness import generator_for, mix
from .batch_split import in_scale, whole_probe
from .data_errors import ExampleTraces, label_variance, sample_stderr
from .drawn import drawn_estimate
from .estimate import Estimate
from .estimator import estimate
from .gauss_newton import batch_product, can_split, product_with
from .quick_trace import QuickTraceEstimator
from .trace_parts import PARTS, TraceEstimator

# With so few parameters, every diagonal entry costs no more than the first probes would.
_TINY = 16
# The same for a loss of unknown form, whose probes scatter far more.
_SMALL = 160
# Where labels are sampled: the share of the error that the probes may have, and the probes that
# measure the rest.
_SHARE, _LABEL_PROBES = 0.7, 4
# A method that does not go example by example gets its sample_stderr from a short run that does.
_SHORT_RTOL, _SHORT_BUDGET = 0.01, 16


@dataclass(frozen=True)
class Request:
    """The checked arguments of a trace. ``budgets`` has the most probes for each of the ``PARTS``.
    That of ``"whole"`` also limits XTrace and the exact method, which take the same products."""

    matrix: str
    rtol: float
    budgets: dict[str, int]
    seed: int
    scales: Sequence[str | None] = (None,)  # one or two
    may_draw: bool = False  # some examples in the place of all, which leaves no ``columns``


@dataclass
class Measured:
    """An ``estimate``, with what a comparison and ``by_example`` need to know of it."""

    estimate: Estimate
    columns: dict[int, ExampleTraces]  # by the index of each batch, where the method has any
    batches: Iterable[Any] = ()  # those of the objective, or their pieces
    checksums: tuple[float, float] = (math.nan, math.nan)
    label_variance: float = 0.0  # the part of the error that comes from draws of the labels


def traces_within(
    objective: ObjectiveSpec, x: Tensor, method: str, request: Request
) -> list[Measured]:
    """``hessian_trace`` on checked arguments, in each of the request's scales. If memory runs out,
    it starts again on pieces."""
    return within_memory(objective, lambda fitting: _traces(fitting, x, method, request), x)


def _traces(objective: ObjectiveSpec, x: Tensor, method: str, request: Request) -> list[Measured]:
    with objective.at(x) as loss:  # the model is held at x, and is put back afterwards
        # Under some label noise, the loss is a mean over draws of the labels, which add an error.
        loss.first()  # this evaluation shows whether there are any
        rtol = request.rtol * (_SHARE if loss.draws() else 1)
        found = _by_method(loss, method, replace(request, rtol=rtol))
        has_draws, words, checksums = loss.draws() > 0, caveats(loss), loss.checksums()
        loss.release()
    if request.matrix == "gauss_newton":
        words.insert(0, "of the Gauss-Newton matrix")
    for each, scale in zip(found, request.scales, strict=True):
        route = each.estimate.route
        route = "every diagonal entry" if has_draws and route == "exact" else route
        each.estimate = replace(
            each.estimate,
            route=", ".join([route, *words]),
            rtol=request.rtol,
            scale=scale,
        )
        each.checksums, each.batches = checksums, objective.batches
        if has_draws:
            _add_label_error(each, objective, x, request.seed)
    return found


def _by_method(loss: PointLoss, method: str, request: Request) -> list[Measured]:
    # No product can be taken in the whole of a sketched point.
    size, budget = math.inf if loss.state.sketch else len(loss.x), request.budgets["whole"]
    if method == "hutchinson":
        return _sampled(loss, request, may_split=False)
    is_known = request.matrix == "gauss_newton" or loss.holds_everywhere(
        lambda batch: can_split(loss, batch)
    )
    is_tiny = size <= min(_TINY, budget)
    if method == "auto" and is_known and not is_tiny:  # the usual case
        if request.may_draw and accelerators.are_enabled():
            options = request.matrix, request.scales[0], request.rtol, request.budgets, request.seed
            if (drawn := drawn_estimate(loss, *options)) is not None:
                return [Measured(_result(drawn, converged=True), {})]
        found = _sampled(loss, request)
        if found[0].estimate.converged or size > budget:
            return found
        return _with_columns(_exact(loss, request), found)
    if method == "exact" or is_tiny or (method == "auto" and size <= min(_SMALL, budget)):
        found = _exact(loss, request)
    elif loss.state.sketch:
        return _sampled(loss, request, may_split=False)
    elif method == "xtrace" or min(sketch_limit(len(loss.x)), budget // 2) >= FIRST_SKETCH:
        found = [_by_xtrace(loss, request, scale) for scale in request.scales]
    else:
        return _sampled(loss, request, may_split=False)
    if not is_known:
        return found
    short = replace(request, rtol=_SHORT_RTOL, budgets=dict.fromkeys(PARTS, _SHORT_BUDGET), seed=0)
    return _with_columns(found, _sampled(loss, short))


def _with_columns(found: list[Measured], sampled: list[Measured]) -> list[Measured]:
    return [
        Measured(replace(own.estimate, sample_stderr=other.estimate.sample_stderr), other.columns)
        for own, other in zip(found, sampled, strict=True)
    ]


def _sampled(loss: PointLoss, request: Request, may_split: bool = True) -> list[Measured]:
    """From probes of ``tr G`` and ``tr R``, or without ``may_split`` of the whole matrix. A second
    scale gets its ``tr G`` from the passes of the first, and then draws what it still needs."""
    kind = QuickTraceEstimator if accelerators.are_enabled() else TraceEstimator
    first, *others = (
        kind(loss, request.matrix, may_split, scale, mix(request.seed, place))
        for place, scale in enumerate(request.scales)
    )
    for other in others:
        first.lead(other)
    found = [_estimated(first, request)]
    for other in others:
        other.follow(first)
        found.append(_estimated(other, request))
    return found


def _estimated(estimator: TraceEstimator, request: Request) -> Measured:
    converged = estimate(estimator, request.rtol, request.budgets)
    return Measured(_result(estimator, converged), estimator.by_example())


def _result(estimator: TraceEstimator, converged: bool) -> Estimate:
    named = estimator.loss.state.named
    return Estimate(
        estimator.value.sum().item(),
        math.sqrt(estimator.variance.item()),
        converged,
        named(estimator.value),
        estimator.route(),
        estimator.passes(),
        estimator.sample_stderr(),
        by_parameter_stderr=named(estimator.share_variances().sqrt()),
    )


def _exact(loss: PointLoss, request: Request) -> list[Measured]:
    """One product for each parameter. Each batch is a column."""
    ones = torch.ones_like(loss.x)
    squares = torch.stack([ones if scale is None else loss.x.square() for scale in request.scales])
    weights, traces = {}, defaultdict[int, Tensor](lambda: squares.new_zeros(len(squares)))

    def build(batch: BatchLoss) -> Product:
        product, index = batch_product(loss, batch, request.matrix), batch.index
        weights[index] = batch.weight

        def noting_the_trace(unit: Tensor) -> Tensor:
            column = product(unit)
            traces[index] += squares @ (column * unit)
            return column

        return noting_the_trace

    diagonal, found = exact_diagonal(operator(loss, build), loss.x), []
    for place, own in enumerate(squares):
        shares = sums_by_piece((own * diagonal).cpu().double(), loss.state.sizes)
        columns = {
            index: ExampleTraces(*shares.new_tensor([[w], [w * traces[index][place].item()], [0]]))
            for index, w in weights.items()
        }
        named, errors = loss.state.named(shares), loss.state.named(torch.zeros_like(shares))
        value, passes = shares.sum().item(), len(loss.x)
        of_sample = sample_stderr(columns.values(), loss.ranks)
        exact = Estimate(
            value, 0.0, True, named, "exact", passes, of_sample, by_parameter_stderr=errors
        )
        found.append(Measured(exact, columns))
    return found


def _by_xtrace(loss: PointLoss, request: Request, scale: str | None) -> Measured:
    product, rtol = in_scale(product_with(loss, request.matrix), loss.x, scale), request.rtol
    generator, budget = generator_for(loss.x.device, request.seed), request.budgets["whole"]
    shares, errors, spent = xtrace(product, loss.x, loss.state.sizes, rtol, budget, generator)
    value, stderr, named = shares.sum().item(), errors[-1].item(), loss.state.named
    found = Estimate(value, stderr, stderr <= rtol * abs(value), named(shares), "XTrace", spent)
    return Measured(replace(found, by_parameter_stderr=named(errors[:-1])), {})


def _add_label_error(found: Measured, objective: ObjectiveSpec, x: Tensor, seed: int) -> None:
    """The error from the draws of the labels. All groups of draws get the same probes, so that they
    differ by their labels alone."""
    before = found.estimate

    def shares_and_total(loss: PointLoss) -> Tensor:
        def on_batch(batch: BatchLoss) -> Tensor:
            probe, generator = whole_probe(loss, batch), generator_for(x.device, seed, "labels")
            samples = [probe(before.scale, generator) for _ in range(_LABEL_PROBES)]
            return torch.stack(samples).mean(0)

        shares = loss.mean(on_batch, x.new_zeros(len(loss.leaves)))
        return torch.cat([shares, shares.sum()[None]])

    *variances, found.label_variance = label_variance(objective, x, shares_and_total).tolist()
    stderr = math.sqrt(before.stderr**2 + found.label_variance)
    pairs = zip((before.by_parameter_stderr or {}).items(), variances, strict=True)
    found.estimate = replace(
        before,
        stderr=stderr,
        converged=stderr <= before.rtol * abs(before.value),
        by_parameter_stderr={name: math.sqrt(own**2 + more) for (name, own), more in pairs},
    )
