"""The trace of the Hessian, as a user asks for it.

For a ReLU MLP under cross-entropy, it is that of the Gauss-Newton matrix ``G``: a sum of squared
per-example gradient norms. To follow that case, read in turn:

    trace_methods.py            _traces, the first case of _by_method, _sampled
    objective/spec.py           ``at`` holds the model at the point to measure
    objective/point_loss.py     ``visit`` runs the user's loss on each batch
    estimator.py                ``estimate`` asks each part for probes until the error is small
    batch_split.py              ``BatchSplit`` prepares a batch
    trace_parts.py              ``Norms.draw`` probes it
    per_example/passes.py       ``ExampleNorms`` makes one backward pass for each probe
    per_example/factors.py      ``Matrix`` gives a layer's input and its output's gradient
    per_example/reductions.py   ``norms`` turns those two into a number for each example

The rest can wait. ``gauss_newton.py`` defines ``G`` and ``R``, ``tally.py`` averages the samples,
and ``losses/roots.py`` has the square root of the loss's Hessian that shapes each probe. The
default estimator, in ``quick_trace.py``, is a subclass of the plain one that needs less work.
"""

from typing import Any

from torch import Tensor

from ..linalg.hutchinson import FEWEST_PRODUCTS
from ..objective import (
    Objective,
    spec_of,
)
from ..per_example import SCALES
from ..support.validation import one_of, tolerance, work_limit
from .by_example import ByExample
from .estimate import Estimate, offer_by_example
from .gauss_newton import MATRICES
from .trace_methods import Request, traces_within
from .trace_parts import PARTS

_EXACT_LIMIT = 50_000  # parameters, beyond which a product for each is taken for a mistake
_BUDGETS = {"auto": 1000, "hutchinson": 10_000, "xtrace": 1000, "exact": _EXACT_LIMIT}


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
            gradient norms and ``tr R`` from Hutchinson probes. Of many examples it probes only
            some, which a forward pass picks. For a loss of unknown form it uses XTrace. The
            others are ``"hutchinson"``, ``"xtrace"`` and ``"exact"``.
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
    spec = spec_of(objective, may_be_sharded=x is None)
    point = spec.checked_point(x)
    if one_of("method", method, _BUDGETS) in ("exact", "xtrace") and spec.state.sketch:
        raise ValueError(
            f'method="{method}" needs the whole model on each rank. Use method="auto".'
        )
    if method == "exact" and len(point) > _EXACT_LIMIT:
        raise ValueError(
            f'method="exact" takes one Hessian-vector product for each of {len(point):,} '
            f'parameters, and its limit is {_EXACT_LIMIT:,}. Use method="auto" with a small rtol.'
        )
    budget = _BUDGETS[method] if probes is None else work_limit("probes", probes)
    if method == "xtrace" and budget < FEWEST_PRODUCTS:
        raise ValueError(f'method="xtrace" needs probes={FEWEST_PRODUCTS} or more.')
    rtol, seed = tolerance("rtol", rtol, allows_zero=True), spec.shared_seed(seed)
    matrix, scales = one_of("matrix", matrix, MATRICES), [checked_scale(scale)]
    request = Request(matrix, rtol, dict.fromkeys(PARTS, budget), seed, scales, may_draw=True)
    (found,) = traces_within(spec, point, method, request)
    later = ByExample(spec, x, found.checksums, method, request)
    offer_by_example(found.estimate, later.detached())
    return found.estimate


def checked_scale(scale: Any) -> str | None:
    return None if scale is None else one_of("scale", scale, SCALES[1:])
