"""What can be measured on each checkpoint, and the columns that each measure fills."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial

from ..curvature import hessian_trace, top_eigenvalues
from ..manifold import Manifold
from ..objective import Objective


@dataclass(frozen=True)
class Measure:
    """``take(objective, rtol, seed)`` gives a value for each of the ``columns``. The first is the
    measure itself, which is logged under ``tag``. ``band`` is the column and the multiple of it
    within which the truth should lie."""

    title: str
    tag: str
    columns: tuple[str, ...]
    take: Callable[[Objective, float, int], tuple[float | bool, ...]]
    band: tuple[str, float] | None = None


def _trace(scale: str | None, objective: Objective, rtol: float, seed: int) -> tuple:
    found = hessian_trace(objective, rtol=rtol, seed=seed, scale=scale)
    return found.value, found.stderr, found.sample_stderr, found.converged


def _top_eigenvalue(objective: Objective, rtol: float, seed: int) -> tuple:
    found = top_eigenvalues(objective, rtol=rtol, seed=seed)
    return found.values.item(), found.residuals.item(), found.converged


def _distance(objective: Objective, rtol: float, seed: int) -> tuple:
    """A descent that was cut short is no estimate."""
    found = Manifold(objective).distance(rtol=rtol)
    return found.value if found.converged else math.nan, found.converged


def _of_a_trace(name: str, title: str, scale: str | None) -> Measure:
    columns = name, f"{name}_stderr", f"{name}_sample_stderr", f"{name}_converged"
    return Measure(title, f"curvature/{name}", columns, partial(_trace, scale), (columns[1], 2))


MEASURES = {
    "trace": _of_a_trace("trace", "trace of the Hessian", None),
    "relative_trace": _of_a_trace("relative_trace", "relative trace", "weights"),
    "top_eigenvalue": Measure(
        "top eigenvalue",
        "curvature/top_eigenvalue",
        ("top_eigenvalue", "top_eigenvalue_residual", "top_eigenvalue_converged"),
        _top_eigenvalue,
        ("top_eigenvalue_residual", 1),
    ),
    "distance": Measure(
        "distance to a minimum", "manifold/distance", ("distance", "distance_converged"), _distance
    ),
    "loss": Measure("loss", "objective/loss", ("loss",), lambda each, *_: (each.loss().item(),)),
}
