"""The diagonal of the Hessian or of the Gauss-Newton matrix, with an error for each entry.

    diag H = diag G + diag R

    squares     diag G = E Σᵢ gᵢ², from per-example gradients (``per_example/passes.py``)
    products    diag R = E v ∘ Rv, for random signs v. Without a known loss, all of H

These are the two parts of an estimator (``estimator.py``). Every sample has the shape ``(D,)``.
"""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import NamedTuple

import torch
from torch import Tensor
from tqdm import tqdm

from ..linalg.hutchinson import exact_diagonal, hutchinson_probe, widened_variance
from ..losses import Root
from ..objective import (
    GROUPS,
    BatchLoss,
    NotFiniteDerivativeError,
    Objective,
    ObjectiveSpec,
    PointLoss,
    batch_hessian,
    batch_size,
    caveats,
    spec_of,
    within_memory,
)
from ..per_example import ExampleSquares, for_sampling
from ..support.graph import backward, flattened
from ..support.memory import require
from ..support.randomness import generator_for, mix, signs
from ..support.rounding import resolution
from ..support.validation import one_of, tolerance, work_limit
from .estimator import Estimator, Part, estimate
from .gauss_newton import (
    MATRICES,
    can_split,
    concave_roots,
    curved_parameters,
    gauss_newton_roots,
    product_with,
    remainder_terms,
    route_of,
)
from .tally import Tally

_BUDGET = 1000
# With so few parameters, a product for each costs little more than the first probes would.
_TINY = 64
# Of the model's size: a sum and a variance for two parts, a batch and the result, and temporaries.
_VECTORS = 12
# Where labels are sampled, the share of the error that the probes may have.
_SHARE = 0.5
_SQUARES_COST, _PRODUCT_COST = 1.5, 2.5  # of a probe, in backward passes
# An entry has no others to lend it a variance, and with fewer probes its own misleads.
_PILOT, _SMALLEST_ROUND = 16, 8
# An entry can have two likely values, and fewer probes than this too often all find the same.
_FEWEST_FOR_AN_ERROR = 6


@dataclass(frozen=True)
class Diagonal:
    """An estimate of the diagonal of a matrix, on the given data. It prints as the norm of
    ``value`` and that of ``stderr``.

    Attributes:
        value: The estimate, flat, in the order of ``model.parameters()``.
        stderr: The standard error of each entry, widened for few probes: ``value ± 2 stderr``
            covers about 95% of the true entries. It is infinite after fewer than 6 probes.
        converged: Whether ``‖stderr‖ ≤ rtol · ‖value‖`` was reached, in the Euclidean norm. A
            small entry can still have a large relative error.
        route: How it was computed, in words.
        probes: The passes that were spent on each batch.

    >>> bowl = Objective.from_function(lambda x: 1.5 * x[0] ** 2 + 2 * x[1] ** 2, torch.zeros(2))
    >>> hessian_diagonal(bowl)
    2 entries of norm 5 ± 0
    """

    value: Tensor
    stderr: Tensor
    converged: bool
    route: str
    probes: int

    def __repr__(self) -> str:
        error, size = self.stderr.norm().item(), self.value.norm().item()
        warning = "" if self.converged else " (NOT converged)"
        return f"{len(self.value):,} entries of norm {size:.6g} ± {error:.2g}{warning}"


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
    budget = _BUDGET if probes is None else work_limit("probes", probes)
    seed = spec.shared_seed(seed)
    fix = "Freeze the parameters that you do not need, with requires_grad_(False)."
    require(_VECTORS * len(x), x, f"The diagonal for {len(x):,} parameters", fix)
    is_tiny = len(x) <= min(_TINY, budget)

    def measure(fitting: ObjectiveSpec) -> Diagonal:
        with fitting.at(x) as loss:
            loss.first()  # which shows whether the labels have to be sampled
            if not loss.draws():
                found = _diagonal(loss, matrix, rtol, budget, seed, is_tiny)
                if not loss.draws():  # a later batch may be the first to need them
                    return replace(found, route=", ".join([found.route, *caveats(loss)]))
            loss.release()
        return _over_draws(fitting, x, matrix, rtol, budget, seed, is_tiny)

    return within_memory(spec, measure, x)


def _diagonal(
    loss: PointLoss, matrix: str, rtol: float, budget: int, seed: int, is_tiny: bool
) -> Diagonal:
    """Sampled, unless a product for each entry is within the budget and no dearer."""
    size, spent = len(loss.x), 0
    if not is_tiny:
        estimator = _DiagonalEstimator(loss, matrix, seed)
        ceiling = size * _PRODUCT_COST if size <= budget else math.inf
        converged, spent = estimate(estimator, rtol, budget, ceiling), estimator.passes()
        if converged or size > budget:
            stderr = estimator.variance.sqrt()
            return Diagonal(estimator.value, stderr, converged, estimator.route(), spent)
        del estimator  # with its vectors and its graphs
    value = exact_diagonal(product_with(loss, matrix), loss.x)
    if matrix == "gauss_newton":
        # Rounding must not leave a zero below zero, where its square root would be NaN.
        value.masked_fill_((value < 0) & (value > -resolution(value) * value.abs().max()), 0)
    return Diagonal(value, torch.zeros_like(value), True, "exact", spent + size)


def _over_draws(
    objective: ObjectiveSpec,
    x: Tensor,
    matrix: str,
    rtol: float,
    budget: int,
    seed: int,
    is_tiny: bool,
) -> Diagonal:
    """Where labels are sampled. Each group of draws has its own probes, so the scatter of the
    groups holds both kinds of error."""
    tally, spent = Tally(), 0
    own_rtol, own_budget = _SHARE * rtol * math.sqrt(GROUPS), max(budget // GROUPS, 1)
    for group in range(GROUPS):
        with objective.on_draws(group).at(x) as loss:
            found = _diagonal(loss, matrix, own_rtol, own_budget, mix(seed, group), is_tiny)
            route = "every diagonal entry" if found.route == "exact" else found.route
            route = ", ".join([route, *caveats(loss)])
            loss.release()
        tally.add(found.value)
        spent += found.probes
    stderr = tally.variance().mul_(widened_variance(1.0, GROUPS - 1)).sqrt_()
    converged = bool(stderr.norm() <= rtol * tally.mean.norm())
    return Diagonal(tally.mean, stderr, converged, route, spent)


class GaussNewtonSquares:
    """``diag G`` of one batch: from one probe, or in full from ``width`` passes."""

    def __init__(
        self, loss: PointLoss, batch: BatchLoss, roots: Sequence[Root], generator: torch.Generator
    ) -> None:
        self._split, self._x, examples = loss.state.split, loss.x, batch_size(batch.batch)
        self._passes = [
            (sign, ExampleSquares(batch, for_sampling(own, examples), loss.checks, generator))
            for sign, own in ((1, roots), (-1, concave_roots(batch, roots)))
            if own
        ]
        self.width = max(each.width for _, each in self._passes)
        self.is_pooled = examples > 1 and any(each.separation.pooled for _, each in self._passes)

    def sample(self) -> Tensor:
        total = torch.zeros_like(self._x)
        self.add_sample(total, 1.0)
        return total

    def add_sample(self, total: Tensor, weight: float) -> None:
        for sign, passes in self._passes:
            self._add(total, passes.sample(), sign * weight)

    def add_exact(self, total: Tensor, weight: float, bar: tqdm) -> None:
        for sign, passes in self._passes:
            for squares in passes.enumerated():
                self._add(total, squares, sign * weight)
                bar.update()

    def _add(self, total: Tensor, squares: dict[int, Tensor], weight: float) -> None:
        pieces = self._split(total)
        for place, each in squares.items():
            pieces[place].add_(each, alpha=weight)


def _remainder_sampler(
    batch: BatchLoss, roots: Sequence[Root], generator: torch.Generator
) -> Callable[[], Tensor] | None:
    """Draws ``v ∘ Rv``, with ``v`` on the curved parameters alone. ``None`` if there are none."""
    outputs, cotangents = remainder_terms(batch, roots, subtracts_concave=True)
    curved, leaves = curved_parameters(batch, roots), batch.leaves
    found = backward(outputs, [leaves[place] for place in curved], cotangents, create_graph=True)
    gradients = {
        place: gradient
        for place, gradient in zip(curved, found, strict=True)
        if gradient is not None and gradient.requires_grad
    }

    def sample() -> Tensor:
        probed = [leaves[place] for place in gradients]
        probes = [signs(leaf.shape, leaf, generator) for leaf in probed]
        images = backward(list(gradients.values()), probed, probes)
        pieces = {
            place: probe.mul_(image.to_dense())
            for place, probe, image in zip(gradients, probes, images, strict=True)
            if image is not None
        }
        return flattened([pieces.get(place) for place in range(len(leaves))], leaves)

    return sample if gradients else None


class _BatchSplit(NamedTuple):
    """``products`` samples the remainder, or all of ``H`` if there are no ``squares``."""

    weight: float
    squares: GaussNewtonSquares | None
    products: Callable[[], Tensor] | None


class _Entries(Part[_BatchSplit]):
    """A part of the diagonal. All batches and rounds add to the same two vectors, so that memory
    does not grow with the data. ``notes`` says what the batches of any rank have needed."""

    def __init__(self, name: str, cost: float, like: Tensor) -> None:
        super().__init__(name, cost, _PILOT)
        self._total, self._variances = torch.zeros_like(like), torch.zeros_like(like)
        self._more = 0  # the probes of this round
        self._probes = self._rounds = 0  # that the two vectors hold
        self.notes: set[str] = set()

    def feasible(self, count: int, budget: int) -> int:
        more = min(max(count - self.count, _SMALLEST_ROUND), budget - self.count)
        if self.width <= min(self.count + more, budget - self.count):
            return self.count + int(self.width)
        return self.count + more if more > 1 else self.count  # one probe would show no variance

    def start_round(self, count: int) -> None:
        self._more, self.count = count - self.count, count
        if self._more >= self.width:  # all is enumerated, so the samples are of no use
            self._total.zero_()
            self._variances.zero_()
            self._probes = self._rounds = 0
            self.notes.discard("sampled")
        self._probes += self._more
        self._rounds += 1

    def _add_samples(self, sample: Callable[[], Tensor], weight: float, bar: tqdm) -> None:
        tally = Tally()
        for _ in range(self._more):
            tally.add(sample())
            bar.update()
        self._total.add_(tally.mean, alpha=weight * self._more)
        self._variances.add_(tally.variance(), alpha=(weight * self._more) ** 2)
        self.notes.add("sampled")

    def summarise(self, loss: PointLoss, weight: float) -> tuple[Tensor, Tensor]:
        self.notes = self.notes.union(*loss.ranks.gather(self.notes))
        if not self.notes:
            return torch.zeros_like(self._total), torch.zeros_like(self._total)
        scale = 1 / (weight * self._probes)
        widening = widened_variance(1.0, max(self._probes - self._rounds, 1))
        mean = loss.ranks.sum(self._total) * scale
        variances = loss.ranks.sum(self._variances) * (widening * scale**2)
        if "sampled" in self.notes:
            self._widen_for_skew(mean, variances)
        self.variance = self.widened = variances.sum().item()
        if not math.isfinite(self.variance):
            raise NotFiniteDerivativeError
        if "sampled" in self.notes and self._probes < _FEWEST_FOR_AN_ERROR:
            self.variance = self.widened = math.inf
            variances.fill_(math.inf)
        return mean, variances

    def _widen_for_skew(self, mean: Tensor, variances: Tensor) -> None:
        pass

    def passes(self) -> int:
        if not self.notes:
            return 0
        return self.count if self.count > self.pilot else int(min(self.count, self.width))


class _Squares(_Entries):
    """``diag G``."""

    _widest = 0  # of this rank's batches

    def draw(self, split: _BatchSplit, bar: tqdm) -> None:
        if (squares := split.squares) is None:
            return
        self.notes.add("squares")
        if squares.is_pooled:
            self.notes.add("pooled")
        self._widest = max(self._widest, squares.width)
        if squares.width <= self._more:
            squares.add_exact(self._total, split.weight * self._more, bar)
        else:
            self._add_samples(squares.sample, split.weight, bar)

    def summarise(self, loss: PointLoss, weight: float) -> tuple[Tensor, Tensor]:
        self.width = max(loss.ranks.gather(self._widest))
        return super().summarise(loss, weight)

    def _widen_for_skew(self, mean: Tensor, variances: Tensor) -> None:
        """Squares that fall short also scatter less, so an error grows by its relative size."""
        share = variances.sqrt().div_(mean.abs()).nan_to_num_(0.0).clamp_max_(1)
        variances *= share.add_(1).square_()


class _Products(_Entries):
    """``diag R``, or ``diag H`` on a batch that is not split."""

    def draw(self, split: _BatchSplit, bar: tqdm) -> None:
        if split.products is not None:
            self.notes.add("whole" if split.squares is None else "remainder")
            self._add_samples(split.products, split.weight, bar)


class _DiagonalEstimator(Estimator[_BatchSplit]):
    title = "diagonal"
    margin = 1.1

    def __init__(self, loss: PointLoss, matrix: str, seed: int) -> None:
        self._squares = _Squares("squares", _SQUARES_COST, loss.x)
        self._products = _Products("products", _PRODUCT_COST, loss.x)
        super().__init__(loss, [self._squares, self._products])
        self._matrix, self._generator = matrix, generator_for(loss.x.device, seed, loss.ranks.index)

    def set_up(self, batch: BatchLoss) -> _BatchSplit:
        loss, generator, is_hessian = self.loss, self._generator, self._matrix == "hessian"
        if is_hessian and not can_split(loss, batch):
            whole = partial(hutchinson_probe, batch_hessian(loss, batch), loss.x, generator)
            return _BatchSplit(batch.weight, None, whole)
        roots = batch.roots() if is_hessian else gauss_newton_roots(loss, batch)
        squares = GaussNewtonSquares(loss, batch, roots, generator)
        remainder = _remainder_sampler(batch, roots, generator) if is_hessian else None
        return _BatchSplit(batch.weight, squares, remainder)

    def size_of(self, value: Tensor) -> Tensor:
        return value.square().sum().sqrt()

    def target(self, rtol: float) -> float:
        """Noise lengthens the estimate, so it is taken off, as far as it can be trusted. Otherwise
        the target would recede round by round."""
        noise = sum(part.variance for part in self.parts)
        return rtol**2 * max(self.size**2 - noise, self.size**2 / 10)

    def passes(self) -> int:
        return self._squares.passes() + self._products.passes()

    def route(self) -> str:
        return route_of(self._squares.notes | (self._products.notes - {"sampled"}), self._matrix)
