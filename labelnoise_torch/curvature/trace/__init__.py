"""The trace of the Hessian: choose an estimator, and run it."""

import dataclasses

from torch import Tensor

from ...support.checks import count, non_negative
from ...support.randomness import resolve_seed
from ..hessian import used_finite_differences
from ..objective import Objective, unwrap
from ..session import Session
from .estimate import Estimate
from .exact import LIMIT, exact_trace
from .sampler import can_split
from .sampling import sampled_trace
from .xtrace import sketch_limit, xtrace

_BUDGETS = {"auto": 1000, "hutchinson": 10_000, "xtrace": 1000, "exact": LIMIT}
# With so few parameters, every diagonal entry costs no more than the first probes would.
_TINY = 16


def hessian_trace(
    objective: Objective,
    x: Tensor | None = None,
    *,
    rtol: float = 0.01,
    method: str = "auto",
    probes: int | None = None,
    seed: int | None = None,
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

    >>> import torch
    >>> bowl = Objective.from_function(lambda x: x[0] ** 2 + 3 * x[1] ** 2, torch.zeros(2))
    >>> print(hessian_trace(bowl))
    8 ± 0 (exact)
    """
    loss = unwrap(objective)
    if method not in _BUDGETS:
        raise ValueError(f"method must be one of {list(_BUDGETS)}, got {method!r}.")
    size = sum(loss.sandbox.sizes)
    if method == "exact" and size > LIMIT:
        raise ValueError(
            f'method="exact" takes one Hessian-vector product for each of {size:,} parameters, '
            f'and its limit is {LIMIT:,}. Use method="auto" with a small rtol.'
        )
    budget = _BUDGETS[method] if probes is None else count("probes", probes)
    if method == "xtrace" and budget < 4:
        raise ValueError('method="xtrace" needs probes=4 or more.')
    rtol, seed = non_negative("rtol", rtol), resolve_seed(seed)
    with loss.at(loss.vector("x", x)) as session:
        estimate = _estimate(session, method, rtol, budget, seed)
        if used_finite_differences(session):
            return dataclasses.replace(estimate, route=f"{estimate.route}, by finite differences")
        return estimate


def _estimate(session: Session, method: str, rtol: float, budget: int, seed: int) -> Estimate:
    size = len(session.x)
    if method == "hutchinson":
        return sampled_trace(session, False, rtol, budget, seed)
    if method == "exact" or size <= min(_TINY, budget):
        return exact_trace(session)
    if method == "xtrace":
        return xtrace(session, rtol, budget, seed)
    if session.holds_everywhere(lambda batch: can_split(session, batch)):
        estimate = sampled_trace(session, True, rtol, budget, seed)
        return exact_trace(session) if not estimate.converged and size <= budget else estimate
    if size <= min(10 * _TINY, budget):
        return exact_trace(session)
    if min(sketch_limit(size), budget // 2) >= 12:
        return xtrace(session, rtol, budget, seed)
    return sampled_trace(session, False, rtol, budget, seed)
