"""The trace of the Hessian: choose a method, run it, and report the result.

    known loss          tr H = tr G + tr R, sampled part by part (``trace_parts.py``)
    unknown loss        XTrace, or plain Hutchinson if its vectors would not fit
    few parameters      Σᵢ eᵢᵀ H eᵢ, with one product for each

Every method gives a share for each parameter. For a ReLU MLP under cross-entropy ``tr R`` is zero,
and ``tr G`` is a sum of squared per-example gradient norms. To follow that case, read in turn:

    this file                   hessian_trace, _traces, the first case of _by_method, _sampled
    objective/spec.py           ``at`` holds the model at the point to measure
    objective/point_loss.py     ``visit`` runs the user's loss on each batch
    estimator.py                ``estimate`` asks each part for probes until the error is small
    trace_parts.py              ``BatchSplit`` prepares a batch, and ``Norms.draw`` probes it
    per_example/passes.py       ``ExampleNorms`` makes one backward pass for each probe
    per_example/factors.py      ``Matrix`` gives a layer's input and its output's gradient
    per_example/reductions.py   ``norms`` turns those two into a number for each example

The rest can wait. ``gauss_newton.py`` defines ``G`` and ``R``, ``tally.py`` averages the samples,
and ``losses/roots.py`` has the square root of the loss's Hessian that shapes each probe. The
default estimator, in ``quick_trace.py``, is a subclass of the plain one that needs less work.
"""

import math
from collections import defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor

from .. import accelerators
from ..linalg.hutchinson import FEWEST_PRODUCTS, FIRST_SKETCH, exact_diagonal, sketch_limit, xtrace
from ..linalg.vectors import Product, sums_by_piece
from ..objective import (
    BatchLoss,
    Objective,
    ObjectiveSpec,
    PointLoss,
    caveats,
    operator,
    spec_of,
    within_memory,
)
from ..per_example import SCALES
from ..support.randomness import generator_for, mix, signs
from ..support.validation import one_of, tolerance, work_limit
from .by_example import ByExample, marks_of
from .data_errors import ExampleTraces, label_variance, sample_stderr
from .estimate import Estimate, offer_by_example
from .estimator import estimate
from .gauss_newton import MATRICES, batch_product, can_split, product_with
from .quick_trace import QuickTraceEstimator
from .trace_parts import PARTS, TraceEstimator, in_scale

_EXACT_LIMIT = 50_000  # parameters, beyond which a product for each is taken for a mistake
_BUDGETS = {"auto": 1000, "hutchinson": 10_000, "xtrace": 1000, "exact": _EXACT_LIMIT}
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


@dataclass
class Measured:
    """An ``estimate``, with what a comparison and ``by_example`` need to know of it."""

    estimate: Estimate
    columns: dict[int, ExampleTraces]  # by the index of each batch, where the method has any
    batches: Iterable[Any] = ()  # those of the objective, or their pieces
    marks: tuple[float, float] = (math.nan, math.nan)
    label_variance: float = 0.0  # the part of the error that comes from draws of the labels


def hessian_trace(
    objective: Objective,
    x: Tensor | None = None,
    *,
    rtol: float = 0.01,
    method: str = "auto",
    probes: int | None = None,
    seed: int | None = None,
    matrix: str = "hessian",
    scale: str | None = None,
) -> Estimate:
    """``tr ∇²L(x)``, with its standard error.

    Args:
        objective: The loss.
        x: The point; by default the model's parameters.
        rtol: Stop once ``stderr ≤ rtol · |value|``. With 0, the whole budget is spent.
        method: ``"auto"`` splits ``H = G + R``: ``tr G = mean ‖Jᵢᵀ Sᵢ‖²`` comes from per-example
            gradient norms and ``tr R`` from Hutchinson probes. For a loss of unknown form it uses
            XTrace. The others are ``"hutchinson"``, ``"xtrace"`` and ``"exact"``.
        probes: The budget, for each of the two parts. Running out gives ``converged=False``.
        seed: Fixes the probes. Without one they are fresh at every call.
        matrix: ``"hessian"``, or ``"gauss_newton"`` for ``tr G`` alone, which is quicker.
        scale: ``"weights"`` gives the relative trace ``Σ xᵢ² Hᵢᵢ``. Rescaling a ReLU unit or a LoRA
            pair changes the plain trace, and leaves this one as it is.

    >>> import torch
    >>> bowl = Objective.from_function(lambda x: x[0] ** 2 + 3 * x[1] ** 2, torch.zeros(2))
    >>> hessian_trace(bowl)
    8 ± 0
    >>> hessian_trace(bowl, torch.tensor([1.0, 2.0]), scale="weights")
    26 ± 0
    """
    spec = spec_of(objective)
    point = spec.checked_point(x)
    if one_of("method", method, _BUDGETS) == "exact" and len(point) > _EXACT_LIMIT:
        raise ValueError(
            f'method="exact" takes one Hessian-vector product for each of {len(point):,} '
            f'parameters, and its limit is {_EXACT_LIMIT:,}. Use method="auto" with a small rtol.'
        )
    budget = _BUDGETS[method] if probes is None else work_limit("probes", probes)
    if method == "xtrace" and budget < FEWEST_PRODUCTS:
        raise ValueError(f'method="xtrace" needs probes={FEWEST_PRODUCTS} or more.')
    rtol, seed = tolerance("rtol", rtol, allows_zero=True), spec.shared_seed(seed)
    budgets = dict.fromkeys(PARTS, budget)
    request = Request(
        one_of("matrix", matrix, MATRICES), rtol, budgets, seed, (checked_scale(scale),)
    )
    (found,) = traces_within(spec, point, method, request)

    def alone(example: ObjectiveSpec, at: Tensor) -> Estimate:
        return traces_within(example, at, method, request)[0].estimate

    later = ByExample(spec, x, found.marks, matrix, scale, rtol, seed, alone)
    offer_by_example(found.estimate, later.detached())
    return found.estimate


def checked_scale(scale: Any) -> str | None:
    return None if scale is None else one_of("scale", scale, SCALES[1:])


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
        has_draws, words, marks = loss.draws() > 0, caveats(loss), marks_of(loss)
        loss.release()
    if request.matrix == "gauss_newton":
        words.insert(0, "of the Gauss-Newton matrix")
    for each, scale in zip(found, request.scales, strict=True):
        route = each.estimate.route
        route = "every diagonal entry" if has_draws and route == "exact" else route
        each.estimate = replace(
            each.estimate,
            route=", ".join([route, *words]),
            sample_stderr=sample_stderr([*each.columns.values()], objective.ranks),
            rtol=request.rtol,
            scale=scale,
        )
        each.marks, each.batches = marks, objective.batches
        if has_draws:
            _add_label_error(each, objective, x, request.seed)
    return found


def _by_method(loss: PointLoss, method: str, request: Request) -> list[Measured]:
    size, budget = len(loss.x), request.budgets["whole"]
    if method == "hutchinson":
        return _sampled(loss, request, may_split=False)
    is_known = request.matrix == "gauss_newton" or loss.holds_everywhere(
        lambda batch: can_split(loss, batch)
    )
    is_tiny = size <= min(_TINY, budget)
    if method == "auto" and is_known and not is_tiny:  # the usual case
        found = _sampled(loss, request)
        if found[0].estimate.converged or size > budget:
            return found
        return _with_columns(_exact(loss, request), found)
    if method == "exact" or is_tiny or (method == "auto" and size <= min(_SMALL, budget)):
        found = _exact(loss, request)
    elif method == "xtrace" or min(sketch_limit(size), budget // 2) >= FIRST_SKETCH:
        found = [_by_xtrace(loss, request, scale) for scale in request.scales]
    else:
        return _sampled(loss, request, may_split=False)
    if not is_known:
        return found
    short = replace(request, rtol=_SHORT_RTOL, budgets=dict.fromkeys(PARTS, _SHORT_BUDGET), seed=0)
    return _with_columns(found, _sampled(loss, short))


def _with_columns(found: list[Measured], sampled: list[Measured]) -> list[Measured]:
    return [
        Measured(own.estimate, other.columns) for own, other in zip(found, sampled, strict=True)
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
    converged, named = (
        estimate(estimator, request.rtol, request.budgets),
        estimator.loss.state.named,
    )
    found = Estimate(
        estimator.value.sum().item(),
        math.sqrt(estimator.variance.item()),
        converged,
        named(estimator.value),
        estimator.route(),
        estimator.passes(),
        by_parameter_stderr=named(estimator.share_variances().sqrt()),
    )
    return Measured(found, estimator.by_example())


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
        exact = Estimate(value, 0.0, True, named, "exact", passes, by_parameter_stderr=errors)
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
    probes = signs((_LABEL_PROBES, len(x)), x, generator_for(x.device, seed, "labels"))
    before, state = found.estimate, objective.state

    def shares_and_total(product: Product) -> Tensor:
        diagonal = (in_scale(product, x, before.scale)(probes) * probes).mean(0)
        return torch.cat([sums_by_piece(diagonal, state.sizes), diagonal.sum()[None]])

    *variances, found.label_variance = label_variance(objective, x, shares_and_total).tolist()
    stderr = math.sqrt(before.stderr**2 + found.label_variance)
    pairs = zip((before.by_parameter_stderr or {}).items(), variances, strict=True)
    found.estimate = replace(
        before,
        stderr=stderr,
        converged=stderr <= before.rtol * abs(before.value),
        by_parameter_stderr={name: math.sqrt(own**2 + more) for (name, own), more in pairs},
    )
