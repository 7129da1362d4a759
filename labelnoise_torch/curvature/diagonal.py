"""The diagonal of the Hessian or of the Gauss-Newton matrix, with an error for each entry."""

import math
from dataclasses import dataclass, field, replace

import torch
from torch import Tensor

from ..linalg.error_bars import widened_variance
from ..linalg.hutchinson import exact_diagonal
from ..linalg.vectors import resolution
from ..objective import GROUPS, Objective, ObjectiveSpec, PointLoss, caveats, spec_of, within_memory
from ..support.memory import require
from ..support.progress import progress
from ..support.randomness import generator_for, mix
from ..support.validation import one_of, tolerance, work_limit
from .diagonal_sampler import DiagonalSampler
from .gauss_newton import MATRICES, product_with

_BUDGET = 1000
# With so few parameters, a product for each costs little more than the first probes would.
_TINY = 64
# Of the model's size: a sum and a variance for two parts, a batch and the result, and temporaries.
_VECTORS = 12
# Where labels are sampled, the share of the error that the probes may have.
_SHARE = 0.5


@dataclass(frozen=True)
class Diagonal:
    """An estimate of the diagonal of a matrix, on the given data.

    Attributes:
        value: The estimate, flat, in the order of ``model.parameters()``.
        stderr: The standard error of each entry, widened for few probes: ``value ± 2 stderr``
            covers about 95% of the true entries. It is infinite after fewer than 6 probes.
        converged: Whether ``‖stderr‖ ≤ rtol · ‖value‖`` was reached, in the Euclidean norm. A
            small entry can still have a large relative error.
        route: How it was computed, in words.
        probes: The passes that were spent on each batch.
    """

    value: Tensor = field(repr=False)
    stderr: Tensor = field(repr=False)
    converged: bool
    route: str
    probes: int

    def __str__(self) -> str:
        error, size = self.stderr.norm().item(), self.value.norm().item()
        warning = "" if self.converged else ", NOT converged"
        return (
            f"{len(self.value):,} entries of norm {size:.6g}, with errors of norm {error:.2g} "
            f"({self.route}{warning})"
        )


def hessian_diagonal(
    objective: Objective,
    x: Tensor | None = None,
    *,
    matrix: str = "hessian",
    rtol: float = 0.05,
    probes: int | None = None,
    seed: int | None = None,
) -> Diagonal:
    """The diagonal of ``∇²L(x)``, with the standard error of each entry.

    The Gauss-Newton part comes from squared per-example gradients, and the remainder from
    Hutchinson probes. A loss of unknown form has Hutchinson probes alone.

    Args:
        objective: The loss.
        x: The point; by default the model's parameters.
        matrix: ``"hessian"``, or ``"gauss_newton"`` for ``Jᵀ (∇²ℓ) J``, where ``J`` is the Jacobian
            of the outputs and ``∇²ℓ`` the Hessian of the known losses in them.
        rtol: Stop once ``‖stderr‖ ≤ rtol · ‖value‖``, in the Euclidean norm over all entries.
        probes: The budget for each of the two parts, by default 1,000. Running out gives
            ``converged=False``. If it covers one product for each parameter, those are taken
            wherever sampling would cost more.
        seed: Fixes the probes. Without one they are fresh at every call.

    >>> bowl = Objective.from_function(lambda x: x[0] ** 2 + 3 * x[1] ** 2, torch.zeros(2))
    >>> hessian_diagonal(bowl).value
    tensor([2., 6.])
    """
    spec = spec_of(objective)
    x = spec.checked_point(x)
    matrix, rtol = one_of("matrix", matrix, MATRICES), tolerance("rtol", rtol, allows_zero=True)
    budget, seed = (
        _BUDGET if probes is None else work_limit("probes", probes),
        spec.shared_seed(seed),
    )
    fix = "Freeze the parameters that you do not need, with requires_grad_(False)."
    require(_VECTORS * len(x), x, f"The diagonal for {len(x):,} parameters", fix)
    is_tiny = len(x) <= min(_TINY, budget)

    def measure(fitting: ObjectiveSpec) -> Diagonal:
        with fitting.at(x) as loss:
            loss.first()
            if not loss.draws():
                found = _estimate(loss, matrix, rtol, budget, seed, is_tiny)
                if not loss.draws():  # a later batch may be the first to need them
                    return _with_caveats(found, loss)
            loss.release()
        return _over_draws(fitting, x, matrix, rtol, budget, seed, is_tiny)

    return within_memory(spec, measure, x)


def _with_caveats(found: Diagonal, loss: PointLoss) -> Diagonal:
    return replace(found, route=", ".join([found.route, *caveats(loss)]))


def _estimate(
    loss: PointLoss, matrix: str, rtol: float, budget: int, seed: int, is_tiny: bool
) -> Diagonal:
    if is_tiny:
        return _exact(loss, matrix)
    found = _sampled(loss, matrix, rtol, budget, seed)
    return found if isinstance(found, Diagonal) else _exact(loss, matrix, spent=found)


def _sampled(loss: PointLoss, matrix: str, rtol: float, budget: int, seed: int) -> Diagonal | int:
    """Gives up where every entry is affordable and no dearer, and returns the probes spent."""
    size, generator = len(loss.x), generator_for(loss.x.device, seed, loss.ranks.index)
    with progress("diagonal", unit=" probes") as bar:
        sampler = DiagonalSampler(loss, matrix, generator, bar)
        sampler.start(budget)
        while not sampler.is_within(rtol):
            more = sampler.next_round(rtol, budget)
            if size <= budget and (not more or size <= sampler.would_need_products(rtol)):
                return sampler.spent
            if not more:
                break
            sampler.draw(more)
    stderr, converged = sampler.variance.sqrt(), sampler.is_within(rtol)
    return Diagonal(sampler.value, stderr, converged, sampler.route(matrix), sampler.spent)


def _exact(loss: PointLoss, matrix: str, spent: int = 0) -> Diagonal:
    value = exact_diagonal(product_with(loss, matrix), loss.x)
    if matrix == "gauss_newton":
        # Rounding must not leave a zero below zero, where its square root would be NaN.
        value.masked_fill_((value < 0) & (value > -resolution(value) * value.abs().max()), 0)
    return Diagonal(value, torch.zeros_like(value), True, "exact", spent + len(value))


def _over_draws(
    objective: ObjectiveSpec,
    x: Tensor,
    matrix: str,
    rtol: float,
    budget: int,
    seed: int,
    is_tiny: bool,
) -> Diagonal:
    """Each group of draws has its own probes, so their scatter holds both kinds of error."""
    mean, squares, spent = torch.zeros_like(x), torch.zeros_like(x), 0
    own_rtol, own_budget = _SHARE * rtol * math.sqrt(GROUPS), max(budget // GROUPS, 1)
    for group in range(GROUPS):
        with objective.on_draws(group).at(x) as loss:
            found = _estimate(loss, matrix, own_rtol, own_budget, mix(seed, group), is_tiny)
            route = "every diagonal entry" if found.route == "exact" else found.route
            found = _with_caveats(replace(found, route=route), loss)
            loss.release()
        change, spent = found.value - mean, spent + found.probes
        mean.add_(change, alpha=1 / (group + 1))
        squares.addcmul_(change, change, value=group / (group + 1))
    stderr = squares.mul_(widened_variance(1 / GROUPS, GROUPS - 1) / (GROUPS - 1)).sqrt_()
    return Diagonal(mean, stderr, bool(stderr.norm() <= rtol * mean.norm()), found.route, spent)
