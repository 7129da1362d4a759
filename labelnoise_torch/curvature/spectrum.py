"""The largest eigenvalues of the Hessian, and the density of all of them.

Both come from Lanczos (``linalg/lanczos.py``) on products with ``(D,)`` vectors. Each random start
gives some eigenvalues ``θ`` with weights ``w`` that add up to 1, and the density is

    ρ(λ) = mean over the probes of Σ w · N(λ; θ, width²)
"""

import math
import warnings
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING

import torch
from torch import Tensor

from ..linalg.hutchinson import widened_variance
from ..linalg.lanczos import (
    Eigenpairs,
    largest_eigenpairs,
    quadrature,
    require_room_for_eigenpairs,
)
from ..linalg.vectors import WHOLE, Product, Space
from ..objective import (
    SURROGATE,
    Objective,
    ObjectiveSpec,
    PointLoss,
    ShardedHessian,
    caveats,
    spec_of,
    within_memory,
)
from ..support.memory import require
from ..support.plots import axes_or_new
from ..support.randomness import generator_for
from ..support.validation import count, one_of, tolerance, work_limit
from .data_errors import label_variance
from .gauss_newton import MATRICES, product_with

if TYPE_CHECKING:
    from matplotlib.axes import Axes

_BUDGET = 300  # products for each eigenvalue: ten restarts
_GRID_POINTS = 512  # about one for each pixel of a plot
# The blur, as a share of the spectrum's span: five points of the grid.
_WIDTH = 0.01
# Steps beyond the number of parameters add nothing. A few are harmless, and are padded.
_HARMLESS_STEPS = 10_000


def _has_a_spectrum(loss: PointLoss) -> bool:
    """Warns, and is false, if the matrix need not be symmetric."""
    if is_surrogate := SURROGATE in caveats(loss):
        warnings.warn(
            "The gradient of this loss is a surrogate, as with a straight-through estimator. Its "
            "derivative need not be symmetric, so these eigenvalues may be wrong. Measure the "
            "model with that operation turned off.",
            stacklevel=1,
        )
    return not is_surrogate


def _operator(
    loss: PointLoss, matrix: str, seed: int
) -> tuple[Product, Tensor, Space, torch.Generator]:
    """The product, a vector like those that it takes, their space, and a source of them."""
    if not loss.state.sketch:
        return product_with(loss, matrix), loss.x, WHOLE, generator_for(loss.x.device, seed)
    if matrix != "hessian":
        raise ValueError(
            'The eigenvalues of a sharded model need matrix="hessian". For others, load a '
            "checkpoint into an unsharded model."
        )
    product = ShardedHessian(loss)
    generator = generator_for(loss.x.device, seed, loss.ranks.index)
    return product, product.like, product.space, generator


def _root_of_preconditioner(objective: ObjectiveSpec, preconditioner: Tensor) -> Tensor:
    scales = objective.checked_vector("preconditioner", preconditioner)
    if not (scales > 0).all():
        raise ValueError(
            "preconditioner must be positive and finite in every entry. For Adam, pass "
            "1 / (v.sqrt() + eps)."
        )
    return scales.sqrt()


def top_eigenvalues(
    objective: Objective,
    x: Tensor | None = None,
    *,
    k: int = 1,
    rtol: float = 1e-3,
    max_iterations: int = _BUDGET,
    seed: int | None = None,
    preconditioner: Tensor | None = None,
    matrix: str = "hessian",
) -> Eigenpairs:
    """The ``k`` largest eigenvalues of the Hessian, by restarted Lanczos.

    Args:
        objective: The loss.
        x: The point; by default the model's parameters.
        k: How many eigenvalues to find. The result holds ``k`` vectors of the model's size.
        rtol: Stop once ``‖Hv − λv‖ ≤ rtol · |λ|``.
        max_iterations: The most Hessian-vector products for each eigenvalue. Running out gives
            ``converged=False``.
        seed: Fixes the starting vectors. Without one they are fresh at every call.
        preconditioner: A flat, positive ``s``, such as Adam's ``1 / (√v + ε)``. The eigenvalues
            and eigenvectors are then those of ``√s H √s``.
        matrix: ``"hessian"``, or ``"gauss_newton"`` for ``Jᵀ (∇²ℓ) J``, where ``J`` is the Jacobian
            of the outputs and ``∇²ℓ`` the Hessian of the known losses in them.

    >>> bowl = Objective.from_function(lambda x: x[0] ** 2 + 3 * x[1] ** 2, torch.zeros(2))
    >>> top_eigenvalues(bowl, k=2, seed=0).values.round(decimals=3)
    tensor([6., 2.])
    """
    spec = spec_of(objective, may_be_sharded=x is None and preconditioner is None)
    x = spec.checked_point(x)
    rtol, budget = tolerance("rtol", rtol), work_limit("max_iterations", max_iterations)
    one_of("matrix", matrix, MATRICES)
    if count("k", k) > len(x):
        raise ValueError(f"k={k} is more than the {len(x)} trainable parameters. Lower k.")
    require_room_for_eigenpairs(k, x)
    root = None if preconditioner is None else _root_of_preconditioner(spec, preconditioner).to(x)
    return top_eigenpairs(spec, x, rtol, spec.shared_seed(seed), root, 0.0, k, budget, matrix)


def top_eigenpairs(
    objective: ObjectiveSpec,
    x: Tensor,
    rtol: float,
    seed: int,
    root: Tensor | None,
    decay: Tensor | float,
    k: int = 1,
    budget: int = _BUDGET,
    matrix: str = "hessian",
    watch: Callable[[], None] = lambda: None,
) -> Eigenpairs:
    """Those of ``root (H + decay) root``, where both are diagonal; without a root, of ``H``.

    ``watch`` is called before each product, and may raise to end the search.
    """

    def measure(fitting: ObjectiveSpec) -> Eigenpairs:
        with fitting.at(x) as loss:
            plain, like, space, generator = _operator(loss, matrix, seed)

            def product(v: Tensor) -> Tensor:
                watch()
                return plain(v) if root is None else root * (plain(root * v) + decay * root * v)

            pairs = largest_eigenpairs(product, like, k, rtol, budget, generator, space)
            pairs = pairs if _has_a_spectrum(loss) else replace(pairs, converged=False)
            if not loss.draws():
                return pairs
        # To first order, other labels change an eigenvalue by the change along its own vector.
        vectors = pairs.vectors if root is None else root * pairs.vectors

        def along_vectors(loss: PointLoss) -> Tensor:
            product = _operator(loss, "hessian", seed)[0]
            return space.total(torch.stack([product(vector) @ vector for vector in vectors]))

        variances = label_variance(fitting, x, along_vectors)
        residuals = pairs.residuals + 2 * variances.sqrt()
        is_close = bool((residuals <= rtol * pairs.values.abs()).all())
        return replace(pairs, residuals=residuals, converged=pairs.converged and is_close)

    return within_memory(objective, measure, x)


@dataclass(frozen=True)
class SpectralDensity:
    """How the Hessian's eigenvalues are spread.

    Attributes:
        grid: The eigenvalues at which the density is given.
        density: The density, blurred by a Gaussian. It integrates to 1.
        stderr: Its sampling error at each point of the grid.
        nodes: The eigenvalues that each probe found, with one row for each probe.
        weights: Their weights: ``(weights * f(nodes)).sum(1)`` estimates the mean of ``f(λ)``.
        width: The standard deviation of the blur.
        matrix: Whose eigenvalues these are: ``"hessian"`` or ``"gauss_newton"``.

    >>> bowl = Objective.from_function(lambda x: x[0] ** 2 + 3 * x[1] ** 2, torch.zeros(2))
    >>> found = spectral_density(bowl, seed=0)
    >>> round(torch.trapezoid(found.density, found.grid).item(), 2)
    1.0
    """

    grid: Tensor
    density: Tensor
    stderr: Tensor
    nodes: Tensor
    weights: Tensor
    width: float
    matrix: str = "hessian"

    def __repr__(self) -> str:
        means, probes = (self.weights * self.nodes).sum(1), len(self.nodes)
        variance = means.var().item() / probes if probes > 1 else math.inf
        return (
            f"eigenvalues from {self.nodes.min():.4g} to {self.nodes.max():.4g}, with a mean of "
            f"{means.mean():.4g} ± {math.sqrt(widened_variance(variance, probes - 1)):.2g}"
        )

    def plot(self, ax: "Axes | None" = None) -> "Axes":
        """Draw the density on a log scale, in a band of two standard errors.

        Args:
            ax: Where to draw; by default a new figure.

        >>> from matplotlib.figure import Figure
        >>> bowl = Objective.from_function(lambda x: x[0] ** 2 + 3 * x[1] ** 2, torch.zeros(2))
        >>> spectral_density(bowl, seed=0).plot(Figure().subplots()).get_xlabel()
        'eigenvalue of the Hessian'
        """
        ax = axes_or_new(ax)
        grid, density, band = self.grid.cpu(), self.density.cpu(), 2 * self.stderr.cpu()
        lowest = self.weights[self.weights > 0].min().item() / (10 * self.width * len(self.nodes))
        lowest = max(lowest, 1e-10 * density.max().item())
        ax.fill_between(grid, (density - band).clamp_min(lowest), density + band, alpha=0.25)
        ax.plot(grid, density)
        name = "Hessian" if self.matrix == "hessian" else "Gauss-Newton matrix"
        ax.set(yscale="log", xlabel=f"eigenvalue of the {name}", ylabel="density")
        ax.set_ylim(lowest, 3 * density.max().item())
        return ax


def spectral_density(
    objective: Objective,
    x: Tensor | None = None,
    *,
    probes: int = 4,
    steps: int = 40,
    seed: int | None = None,
    matrix: str = "hessian",
) -> SpectralDensity:
    """The density of the Hessian's eigenvalues, by stochastic Lanczos quadrature.

    It takes ``probes × steps`` Hessian-vector products, and memory for ``steps`` vectors.

    Args:
        objective: The loss.
        x: The point; by default the model's parameters.
        probes: The number of random vectors. More give a smaller ``stderr``.
        steps: The Lanczos steps for each probe. More resolve finer detail.
        seed: Fixes the probes. Without one they are fresh at every call.
        matrix: ``"hessian"``, or ``"gauss_newton"`` for ``Jᵀ (∇²ℓ) J``, where ``J`` is the Jacobian
            of the outputs and ``∇²ℓ`` the Hessian of the known losses in them.

    >>> bowl = Objective.from_function(lambda x: x[0] ** 2 + 3 * x[1] ** 2, torch.zeros(2))
    >>> spectral_density(bowl, probes=1, seed=0)
    eigenvalues from 2 to 6, with a mean of 4 ± inf
    """
    spec = spec_of(objective, may_be_sharded=x is None)
    x = spec.checked_point(x)
    probes, steps = work_limit("probes", probes), count("steps", steps)
    one_of("matrix", matrix, MATRICES)
    if steps > max(len(x), _HARMLESS_STEPS):
        raise ValueError(f"steps={steps} is more than the {len(x)} parameters. Lower steps.")
    # The basis, the small matrix with its eigenvectors, and a curve for each node.
    depth = min(steps, len(x))
    numbers = depth * (len(x) + 6 * depth) + 4 * probes * steps * _GRID_POINTS
    require(numbers, x, f"probes={probes} with steps={steps}", "Lower steps or probes.")
    seed = spec.shared_seed(seed)

    def measure(fitting: ObjectiveSpec) -> tuple[Tensor, Tensor]:
        with fitting.at(x) as loss:
            product, like, space, generator = _operator(loss, matrix, seed)
            found = quadrature(product, like, probes, steps, generator, space)
            _has_a_spectrum(loss)
        return found

    nodes, weights = within_memory(spec, measure, x)
    low, high = nodes.min().item(), nodes.max().item()
    width = _WIDTH * (max(high - low, _WIDTH * abs(high)) or 1.0)
    grid = torch.linspace(
        low - 5 * width, high + 5 * width, _GRID_POINTS, dtype=torch.float64, device="cpu"
    )
    bumps = (-0.5 * ((grid - nodes[..., None]) / width) ** 2).exp() / (width * math.tau**0.5)
    curves = (weights[..., None] * bumps).sum(1)
    stderr = curves.std(0) / probes**0.5 if probes > 1 else torch.full_like(grid, math.inf)
    grid, density, stderr, nodes, weights = (
        tensor.to(x) for tensor in (grid, curves.mean(0), stderr, nodes, weights)
    )
    return SpectralDensity(grid, density, stderr, nodes, weights, width, matrix)
