"""The trace of the Hessian: choose a method, run it, and report the result.

    known loss          tr H = tr G + tr R, sampled part by part (``trace_parts.py``)
    unknown loss        XTrace, or plain Hutchinson if its vectors would not fit
    few parameters      Σᵢ eᵢᵀ H eᵢ, with one product for each

Every method gives a share for each parameter. For a ReLU MLP under cross-entropy ``tr R`` is zero,
and ``tr G`` is a sum of squared per-example gradient norms. To follow that case, read in turn:

    this file                   hessian_trace, _trace, the first case of _by_method, _sampled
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
from dataclasses import dataclass, field, replace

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
from ..support.randomness import generator_for, signs
from ..support.validation import one_of, tolerance, work_limit
from .data_errors import ExampleTraces, label_variance, sample_stderr
from .estimator import estimate
from .gauss_newton import MATRICES, batch_product, can_split, product_with
from .quick_trace import QuickTraceEstimator
from .trace_parts import PARTS, TraceEstimator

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
_NEAR_MISS = 2  # an error up to this many times the tolerance is printed without alarm


@dataclass(frozen=True)
class Estimate:
    """An estimate of ``tr ∇²L`` on the given data. It prints as ``value ± stderr``.

    Attributes:
        value: The estimate.
        stderr: The error from the probes, widened where they are few: ``value ± 2 stderr`` is a 95%
            interval for the trace on these data.
        converged: Whether ``stderr ≤ rtol · |value|`` was reached within the budget.
        by_parameter: The share of each trainable parameter, by name. They add up to ``value``.
        route: How it was computed, in words.
        probes: The passes that were spent on each batch.
        sample_stderr: The error from the choice of examples, were they a random sample of more.
            It is NaN where there are no two examples or batches whose traces can be told apart.
        rtol: The relative error that was asked for.

    >>> import torch
    >>> bowl = Objective.from_function(lambda x: x[0] ** 2 + 3 * x[1] ** 2, torch.zeros(2))
    >>> found = hessian_trace(bowl)
    >>> found.value, found.stderr, found.route
    (8.0, 0.0, 'exact')
    """

    value: float
    stderr: float
    converged: bool
    by_parameter: dict[str, float]
    route: str
    probes: int
    sample_stderr: float = field(default=math.nan, compare=False)
    rtol: float = 0.0

    def __float__(self) -> float:
        return self.value

    def __repr__(self) -> str:
        text = f"{self.value:.6g} ± {self.stderr:.2g}"
        if self.converged:
            return text
        reached = self.stderr / abs(self.value) if self.value else math.inf
        if reached <= _NEAR_MISS * self.rtol:
            return f"{text} (reached {100 * reached:.3g}%, not {100 * self.rtol:.3g}%)"
        return f"{text} (NOT converged)"


@dataclass(frozen=True)
class Request:
    """The checked arguments of a trace. ``budgets`` has the most probes for each of the ``PARTS``.
    That of ``"whole"`` also limits XTrace and the exact method, which take the same products."""

    matrix: str
    rtol: float
    budgets: dict[str, int]
    seed: int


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
    >>> hessian_trace(bowl)
    8 ± 0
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
    """``hessian_trace`` on checked arguments. If memory runs out, it starts again on pieces."""
    return within_memory(objective, lambda fitting: _trace(fitting, x, method, request), x)


def _trace(objective: ObjectiveSpec, x: Tensor, method: str, request: Request) -> Estimate:
    with objective.at(x) as loss:  # the model is held at x, and is put back afterwards
        # Under some label noise, the loss is a mean over draws of the labels, which add an error.
        loss.first()  # this evaluation shows whether there are any
        rtol = request.rtol * (_SHARE if loss.draws() else 1)
        found = _by_method(loss, method, replace(request, rtol=rtol))
        has_draws, route = loss.draws() > 0, [found.route, *caveats(loss)]
        if request.matrix == "gauss_newton":
            route.insert(1, "of the Gauss-Newton matrix")
        loss.release()
    if has_draws:
        route[0] = "every diagonal entry" if route[0] == "exact" else route[0]
        found = _with_label_error(found, objective, x, request)
    return replace(found, route=", ".join(route), rtol=request.rtol)


def _by_method(loss: PointLoss, method: str, request: Request) -> Estimate:
    size, budget = len(loss.x), request.budgets["whole"]
    if method == "hutchinson":
        return _sampled(loss, request, may_split=False)
    is_known = request.matrix == "gauss_newton" or loss.holds_everywhere(
        lambda batch: can_split(loss, batch)
    )
    is_tiny = size <= min(_TINY, budget)
    if method == "auto" and is_known and not is_tiny:  # the usual case
        found = _sampled(loss, request)
        if found.converged or size > budget:
            return found
        return replace(_exact(loss, request.matrix), sample_stderr=found.sample_stderr)
    if method == "exact" or is_tiny or (method == "auto" and size <= min(_SMALL, budget)):
        found = _exact(loss, request.matrix)
    elif method == "xtrace" or min(sketch_limit(size), budget // 2) >= FIRST_SKETCH:
        found = _by_xtrace(loss, request)
    else:
        return _sampled(loss, request, may_split=False)
    if not is_known:
        return found
    short = Request(request.matrix, _SHORT_RTOL, dict.fromkeys(PARTS, _SHORT_BUDGET), seed=0)
    return replace(found, sample_stderr=_sampled(loss, short).sample_stderr)


def _sampled(loss: PointLoss, request: Request, may_split: bool = True) -> Estimate:
    """From probes of ``tr G`` and ``tr R``, or without ``may_split`` of the whole matrix."""
    kind = QuickTraceEstimator if accelerators.are_enabled() else TraceEstimator
    estimator = kind(loss, request.matrix, may_split, request.seed)
    converged = estimate(estimator, request.rtol, request.budgets)
    return Estimate(
        estimator.value.sum().item(),
        math.sqrt(estimator.variance.item()),
        converged,
        loss.state.named(estimator.value),
        estimator.route(),
        estimator.passes(),
        sample_stderr(estimator.by_example(), loss.ranks),
    )


def _exact(loss: PointLoss, matrix: str) -> Estimate:
    """One product for each parameter. The batches' own traces give the ``sample_stderr``."""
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
    batches = [
        ExampleTraces(*shares.new_tensor([[weight], [weight * traces[index].item()], [0.0]]))
        for index, weight in weights.items()
    ]
    named, error = loss.state.named(shares), sample_stderr(batches, loss.ranks)
    return Estimate(shares.sum().item(), 0.0, True, named, "exact", len(loss.x), error)


def _by_xtrace(loss: PointLoss, request: Request) -> Estimate:
    product, rtol = product_with(loss, request.matrix), request.rtol
    generator, budget = generator_for(loss.x.device, request.seed), request.budgets["whole"]
    shares, stderr, spent = xtrace(product, loss.x, loss.state.sizes, rtol, budget, generator)
    value, named = shares.sum().item(), loss.state.named(shares)
    return Estimate(value, stderr, stderr <= rtol * abs(value), named, "XTrace", spent)


def _with_label_error(
    found: Estimate, objective: ObjectiveSpec, x: Tensor, request: Request
) -> Estimate:
    """Add the error from the draws of the labels. All groups of draws get the same probes, so that
    they differ by their labels alone."""
    probes = signs((_LABEL_PROBES, len(x)), x, generator_for(x.device, request.seed, "labels"))
    variance = label_variance(
        objective, x, lambda product: (product(probes) * probes).sum(1).mean()
    )
    stderr = math.sqrt(found.stderr**2 + variance.item())
    return replace(found, stderr=stderr, converged=stderr <= request.rtol * abs(found.value))
