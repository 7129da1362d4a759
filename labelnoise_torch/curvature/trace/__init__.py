"""The trace of the Hessian: choose an estimator, and run it."""

import dataclasses
import math
from collections import defaultdict

import torch
from torch import Tensor

from ...linalg.hutchinson import exact_diagonal
from ...linalg.vectors import Product, sums_by_piece
from ...linalg.xtrace import FEWEST_PRODUCTS, FIRST_SKETCH, sketch_limit, xtrace
from ...objective import (
    BatchLoss,
    Objective,
    ObjectiveSpec,
    PointLoss,
    caveats,
    operator,
    spec_of,
    within_memory,
)
from ...support.randomness import generator_for, signs
from ...support.validation import one_of, tolerance, work_limit
from ..gauss_newton import MATRICES, batch_product, product_with
from ..label_error import label_variance
from .allocation import sampled_trace
from .estimate import Estimate
from .sample_error import Units, sample_stderr
from .sampler import Request
from .split import PARTS, can_split

_EXACT_LIMIT = 50_000
_BUDGETS = {"auto": 1000, "hutchinson": 10_000, "xtrace": 1000, "exact": _EXACT_LIMIT}
# With so few parameters, every diagonal entry costs no more than the first probes would.
_TINY = 16
# The same for a loss of unknown form, whose probes scatter far more.
_SMALL = 160
# Where labels are sampled: the share of the error that the probes may have, and the probes that
# measure the rest.
_SHARE, _LABEL_PROBES = 0.7, 4
# A route that does not go example by example gets its sample_stderr from a short one that does.
_SHORT_RTOL, _SHORT_BUDGET = 0.01, 16


def hessian_trace(
    objective: Objective,
    x: Tensor | None = None,
    *,
    rtol: float = 0.01,
    method: str = "auto",
    probes: int | None = None,
    seed: int | None = None,
    matrix: str = "hessian",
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

    >>> import torch
    >>> bowl = Objective.from_function(lambda x: x[0] ** 2 + 3 * x[1] ** 2, torch.zeros(2))
    >>> print(hessian_trace(bowl))
    8 ± 0 (exact)
    """
    spec = spec_of(objective)
    x = spec.checked_point(x)
    if one_of("method", method, _BUDGETS) == "exact" and len(x) > _EXACT_LIMIT:
        raise ValueError(
            f'method="exact" takes one Hessian-vector product for each of {len(x):,} parameters, '
            f'and its limit is {_EXACT_LIMIT:,}. Use method="auto" with a small rtol.'
        )
    budget = _BUDGETS[method] if probes is None else work_limit("probes", probes)
    if method == "xtrace" and budget < FEWEST_PRODUCTS:
        raise ValueError(f'method="xtrace" needs probes={FEWEST_PRODUCTS} or more.')
    rtol, seed = tolerance("rtol", rtol, allows_zero=True), spec.shared_seed(seed)
    request = Request(one_of("matrix", matrix, MATRICES), rtol, dict.fromkeys(PARTS, budget), seed)
    return trace_within(spec, x, method, request)


def trace_within(objective: ObjectiveSpec, x: Tensor, method: str, request: Request) -> Estimate:
    return within_memory(objective, lambda fitting: _trace(fitting, x, method, request), x)


def _trace(objective: ObjectiveSpec, x: Tensor, method: str, request: Request) -> Estimate:
    with objective.at(x) as loss:
        loss.first()
        rtol = request.rtol * (_SHARE if loss.draws() else 1)
        estimate = _estimate(loss, method, dataclasses.replace(request, rtol=rtol))
        is_sampled, route = loss.draws() > 0, [estimate.route, *caveats(loss)]
        if request.matrix == "gauss_newton":
            route.insert(1, "of the Gauss-Newton matrix")
        loss.release()
    if is_sampled:
        route[0] = "every diagonal entry" if route[0] == "exact" else route[0]
        estimate = _with_label_error(estimate, objective, x, request.rtol, request.seed)
    return dataclasses.replace(estimate, route=", ".join(route), rtol=request.rtol)


def _with_label_error(
    estimate: Estimate, objective: ObjectiveSpec, x: Tensor, rtol: float, seed: int
) -> Estimate:
    """All groups get the same probes, whose own scatter then drops out."""
    probes = signs((_LABEL_PROBES, len(x)), x, generator_for(x.device, seed, "labels"))
    variance = label_variance(
        objective, x, lambda product: (product(probes) * probes).sum(1).mean()
    )
    stderr = math.sqrt(estimate.stderr**2 + variance.item())
    converged = stderr <= rtol * abs(estimate.value)
    return dataclasses.replace(estimate, stderr=stderr, converged=converged)


def _estimate(loss: PointLoss, method: str, request: Request) -> Estimate:
    size, budget = len(loss.x), request.budgets["whole"]
    if method == "hutchinson":
        return sampled_trace(loss, request, may_split=False)
    is_known = request.matrix == "gauss_newton" or loss.holds_everywhere(
        lambda batch: can_split(loss, batch)
    )
    if method == "exact" or size <= min(_TINY, budget):
        estimate = _exact(loss, request.matrix)
    elif method == "xtrace":
        estimate = _by_xtrace(loss, request)
    elif is_known:
        sampled = sampled_trace(loss, request)
        if sampled.converged or size > budget:
            return sampled
        return _with_sample_error(_exact(loss, request.matrix), sampled)
    elif size <= min(_SMALL, budget):
        return _exact(loss, request.matrix)
    elif min(sketch_limit(size), budget // 2) >= FIRST_SKETCH:
        return _by_xtrace(loss, request)
    else:
        return sampled_trace(loss, request, may_split=False)
    if not is_known:
        return estimate
    short = Request(request.matrix, _SHORT_RTOL, dict.fromkeys(PARTS, _SHORT_BUDGET), 0)
    return _with_sample_error(estimate, sampled_trace(loss, short))


def _with_sample_error(estimate: Estimate, by_example: Estimate) -> Estimate:
    return dataclasses.replace(estimate, sample_stderr=by_example.sample_stderr)


def _exact(loss: PointLoss, matrix: str) -> Estimate:
    weights, traces = {}, defaultdict[int, Tensor](lambda: loss.x.new_zeros(()))

    def build(batch: BatchLoss) -> Product:
        product, index = batch_product(loss, batch, matrix), batch.index
        weights[index] = batch.weight

        def noting_the_trace(unit: Tensor) -> Tensor:
            column = product(unit)
            traces[index] += column @ unit
            return column

        return noting_the_trace

    diagonal = exact_diagonal(operator(loss, build), loss.x).cpu().double()
    shares = sums_by_piece(diagonal, loss.state.sizes)
    rows = [[[weight], [weight * traces[index].item()], [0.0]] for index, weight in weights.items()]
    error = sample_stderr(
        [Units(*torch.tensor(row, dtype=torch.float64, device="cpu")) for row in rows], loss.ranks
    )
    named = loss.state.named(shares)
    return Estimate(shares.sum().item(), 0.0, True, named, "exact", len(loss.x), error)


def _by_xtrace(loss: PointLoss, request: Request) -> Estimate:
    product, rtol = product_with(loss, request.matrix), request.rtol
    generator, budget = generator_for(loss.x.device, request.seed), request.budgets["whole"]
    shares, stderr, spent = xtrace(product, loss.x, loss.state.sizes, rtol, budget, generator)
    value, named = shares.sum().item(), loss.state.named(shares)
    return Estimate(value, stderr, stderr <= rtol * abs(value), named, "XTrace", spent)
