"""The largest eigenvalues of the Hessian, and the density of all of them."""

import math
from dataclasses import dataclass, field
from typing import TYPE_CHECKING

import torch
from torch import Tensor

from ..support.checks import count, positive
from ..support.memory import usable_bytes
from ..support.progress import progress
from ..support.randomness import generator_for, normal, resolve_seed, signs
from .hessian import Product, hessian
from .lanczos import Lanczos
from .objective import Objective, unwrap

if TYPE_CHECKING:
    from matplotlib.axes import Axes

_BASIS_SIZE, _SMALLEST_BASIS = 30, 4


@dataclass(frozen=True)
class Eigenpairs:
    """``values`` (largest first) and unit ``vectors`` of shape ``(k, D)``.

    A true eigenvalue lies within ``residuals`` of each value.
    """

    values: Tensor
    vectors: Tensor = field(repr=False)
    residuals: Tensor
    converged: bool


def largest_eigenpairs(
    product: Product, like: Tensor, k: int, rtol: float, budget: int, seed: int
) -> Eigenpairs:
    """One pair at a time, each from a fresh start, so that a repeated eigenvalue is found again."""
    generator = generator_for(like.device, seed)
    values, residuals, vectors = [], [], like.new_empty(0, len(like))
    floor, converged = 0.0, True
    # A large model gets a shorter basis, and more restarts.
    fitting = usable_bytes(like.device) // (2 * like.numel() * like.element_size())
    capacity = max(min(_BASIS_SIZE, fitting - k), _SMALLEST_BASIS)
    with progress("eigenvalues", unit=" products") as bar:
        for _ in range(k):
            start, spent, is_done = normal(like.shape, like, generator), 0, False
            while not is_done and spent < budget:
                krylov = Lanczos(product, start, min(capacity, budget - spent), vectors)
                while not is_done and krylov.size < krylov.capacity:
                    krylov.grow(1)
                    bar.update()
                    ritz, coordinates = krylov.ritz()
                    value, residual = ritz[-1].item(), krylov.residual * abs(coordinates[-1, -1])
                    floor = max(floor, 100 * torch.finfo(like.dtype).eps * ritz.abs().max().item())
                    # In a few steps, a large null space can pass for the top eigenvalue.
                    is_sharp = spent + krylov.size >= 5 and residual <= rtol * abs(value) + floor
                    is_done = krylov.is_invariant or bool(is_sharp)
                start, spent = krylov.lift(coordinates[:, -1]), spent + krylov.size
            converged &= is_done
            values.append(value)
            residuals.append(float(residual))
            vectors = torch.cat([vectors, start[None] / start.norm()])
    ordered, order = like.new_tensor(values).sort(descending=True)
    return Eigenpairs(ordered, vectors[order], like.new_tensor(residuals)[order], converged)


def top_eigenvalues(
    objective: Objective,
    x: Tensor | None = None,
    *,
    k: int = 1,
    rtol: float = 1e-3,
    max_iterations: int = 300,
    seed: int | None = None,
) -> Eigenpairs:
    """The ``k`` largest eigenvalues of the Hessian, by restarted Lanczos.

    ``rtol`` bounds ``‖Hv − λv‖ / |λ|``, and ``max_iterations`` the products for each eigenvalue.

    >>> bowl = Objective.from_function(lambda x: x[0] ** 2 + 3 * x[1] ** 2, torch.zeros(2))
    >>> top_eigenvalues(bowl, k=2, seed=0).values.round(decimals=3)
    tensor([6., 2.])
    """
    loss = unwrap(objective)
    x, rtol, budget = loss.vector("x", x), positive("rtol", rtol), max_iterations
    if count("k", k) > len(x):
        raise ValueError(f"k={k} is more than the {len(x)} trainable parameters. Lower k.")
    with loss.at(x) as session:
        budget, seed = count("max_iterations", budget), resolve_seed(seed)
        return largest_eigenpairs(hessian(session), session.x, k, rtol, budget, seed)


@dataclass(frozen=True)
class SpectralDensity:
    """The eigenvalues' ``density`` on a ``grid``, blurred by a Gaussian of deviation ``width``.

    ``stderr`` is its sampling error. ``nodes`` and ``weights``, one row for each probe, are the
    quadrature before blurring: ``(weights * f(nodes)).sum(1)`` estimates the mean of ``f(λ)``.
    """

    grid: Tensor = field(repr=False)
    density: Tensor = field(repr=False)
    stderr: Tensor = field(repr=False)
    nodes: Tensor = field(repr=False)
    weights: Tensor = field(repr=False)
    width: float

    def __repr__(self) -> str:
        return (
            f"SpectralDensity(from {self.nodes.min():.4g} to {self.nodes.max():.4g}, "
            f"width={self.width:.3g}, probes={len(self.nodes)})"
        )

    def plot(self, ax: "Axes | None" = None) -> "Axes":
        """Draw the density on a log scale, in a band of two standard errors."""
        if ax is None:
            from matplotlib import pyplot

            ax = pyplot.subplots()[1]
        grid, density, band = self.grid.cpu(), self.density.cpu(), 2 * self.stderr.cpu()
        lowest = self.weights[self.weights > 0].min().item() / (10 * self.width * len(self.nodes))
        lowest = max(lowest, 1e-10 * density.max().item())
        ax.fill_between(grid, (density - band).clamp_min(lowest), density + band, alpha=0.25)
        ax.plot(grid, density)
        ax.set(yscale="log", xlabel="eigenvalue of the Hessian", ylabel="density")
        ax.set_ylim(lowest, 3 * density.max().item())
        return ax


def spectral_density(
    objective: Objective,
    x: Tensor | None = None,
    *,
    probes: int = 4,
    steps: int = 40,
    seed: int | None = None,
) -> SpectralDensity:
    """The density of the Hessian's eigenvalues, by stochastic Lanczos quadrature.

    It takes ``probes × steps`` products, and memory for ``steps`` vectors.
    """
    loss = unwrap(objective)
    x, probes, steps = loss.vector("x", x), count("probes", probes), count("steps", steps)
    generator = generator_for(x.device, resolve_seed(seed))
    nodes, weights = torch.zeros(2, probes, steps, dtype=torch.float64)
    with loss.at(x) as session, progress("spectral density", probes * steps) as bar:
        product = hessian(session)
        for probe in range(probes):
            krylov = Lanczos(product, signs(x.shape, session.x, generator), steps)
            for _ in range(steps):
                krylov.grow(1)
                bar.update()
            ritz, coordinates = krylov.ritz()
            nodes[probe] = ritz[-1]
            nodes[probe, : len(ritz)], weights[probe, : len(ritz)] = ritz, coordinates[0] ** 2
    low, high = nodes.min().item(), nodes.max().item()
    width = (max(high - low, 0.01 * abs(high)) or 1.0) / 100
    grid = torch.linspace(low - 5 * width, high + 5 * width, 512, dtype=torch.float64)
    bumps = (-0.5 * ((grid - nodes[..., None]) / width) ** 2).exp() / (width * math.tau**0.5)
    curves = (weights[..., None] * bumps).sum(1)
    stderr = curves.std(0) / probes**0.5 if probes > 1 else torch.full_like(grid, math.inf)
    grid, density, stderr, nodes, weights = (
        tensor.to(x) for tensor in (grid, curves.mean(0), stderr, nodes, weights)
    )
    return SpectralDensity(grid, density, stderr, nodes, weights, width)
