"""The geometry of the manifold at some points, and the drift terms that follow from it."""

from abc import ABC, abstractmethod
from collections.abc import Iterator

import torch
from torch import Tensor

from ..support.progress import progress
from .landscape import Landscape

# The smallest ratio between the last normal eigenvalue and the first tangent one.
MINIMUM_GAP = 1e3
_DIRECTION_NUMBERS = 2**24


class Frame(ABC):
    """``H = U diag(λ) Uᵀ`` at each row of ``x``, where ``U`` spans the normal space.

    Vectors come in stacks of shape ``(paths, j, D)``, and coordinates as ``(paths, j, rank)``.
    """

    def __init__(self, landscape: Landscape, x: Tensor) -> None:
        self.landscape, self.x = landscape, x

    @property
    @abstractmethod
    def eigenvalues(self) -> Tensor:
        """``λ``, largest first, of shape ``(paths, rank)``."""

    @abstractmethod
    def coordinates(self, vectors: Tensor) -> Tensor:
        """``Uᵀ v``."""

    @abstractmethod
    def normal(self, coordinates: Tensor) -> Tensor:
        """``U c``."""

    @abstractmethod
    def correction(self, points: Tensor) -> Tensor:
        """Newton's step from nearby ``points`` back to the manifold, along this normal space."""

    @abstractmethod
    def moved(self, points: Tensor) -> "Frame":
        """The frame of the same rank at other points."""

    def is_regular(self) -> Tensor:
        """For each path, whether the normal space still stands apart from the tangent space."""
        return self.x.isfinite().all(1)

    def tangent(self, vectors: Tensor) -> Tensor:
        """``P v``."""
        return vectors - self.normal(self.coordinates(vectors))

    def trace_gradient(self) -> Tensor:
        """A vector for each path whose tangent part is that of ``∇ tr H``."""
        return self._spectral_third(torch.ones_like(self.eigenvalues))

    def label_drift(self) -> Tensor:
        """``−¼ P ∇ tr H``: the drift for ``Σ = H``."""
        return -0.25 * self.tangent(self.trace_gradient()[:, None])[:, 0]

    def isotropic_drift(self) -> Tensor:
        """``−¼ P ∇ ln pdet H``: the regularization for ``Σ = I``."""
        return -0.25 * self.tangent(self._spectral_third(1 / self.eigenvalues)[:, None])[:, 0]

    def compensation(self, tangents: Tensor) -> Tensor:
        """``−½ H⁺ T[Σ t tᵀ]``, for tangent vectors ``t``."""
        bent = self.coordinates(self.landscape.third(self.x, tangents, tangents)[:, None])
        return -0.5 * self.normal(bent / self.eigenvalues[:, None])[:, 0]

    def tangent_drifts(self, rows: Tensor) -> tuple[Tensor, Tensor]:
        """The mixed and the regularization term, for ``Σ = Σⱼ rowⱼ rowⱼᵀ``."""
        coordinates = self.coordinates(rows)
        tangents, mixed = rows - self.normal(coordinates), torch.zeros_like(self.x)
        if not is_negligible(tangents, rows):
            inverted = self.normal(coordinates / self.eigenvalues[:, None])
            mixed = self.landscape.third(self.x, inverted, tangents)
        terms = torch.stack([-mixed, -0.5 * self._lyapunov_third(coordinates.mT @ coordinates)], 1)
        mixed, regularization = self.tangent(terms).unbind(1)
        return mixed, regularization

    def normal_drift(self, covariance: Tensor) -> Tensor:
        """``−½ P T[Lyap⁻¹(Σ)]``, for noise within the normal space, given in coordinates."""
        return -0.5 * self.tangent(self._lyapunov_third(covariance)[:, None])[:, 0]

    def _lyapunov_third(self, covariance: Tensor) -> Tensor:
        solution = covariance / (self.eigenvalues[:, :, None] + self.eigenvalues[:, None])
        weights, axes = torch.linalg.eigh(solution.nan_to_num())
        # Noise of low rank gives a solution of low numerical rank, and so few derivatives.
        floor = torch.finfo(weights.dtype).eps ** 0.75 * weights.abs().sum(1, keepdim=True)
        kept = (weights.abs() > floor).any(0)
        return self._weighted_third(axes.mT[:, kept], weights[:, kept])

    def _spectral_third(self, weights: Tensor) -> Tensor:
        paths, rank = weights.shape
        return self._weighted_third(torch.eye(rank).to(weights).expand(paths, -1, -1), weights)

    def _weighted_third(self, axes: Tensor, weights: Tensor) -> Tensor:
        total = torch.zeros_like(self.x)
        for block in self.blocks(axes.shape[1], "third derivatives"):
            directions = self.normal(axes[:, block])
            total += self.landscape.third(self.x, directions, directions * weights[:, block, None])
        return total

    def blocks(self, count: int, description: str) -> Iterator[slice]:
        """Slices of ``count`` directions, each small enough to hold as vectors."""
        step = max(1, _DIRECTION_NUMBERS // self.x.numel())
        if count <= step:
            yield from [slice(0, count)] * bool(count)
            return
        with progress(description, count) as bar:
            for start in range(0, count, step):
                yield slice(start, min(start + step, count))
                bar.update(min(step, count - start))


def is_negligible(part: Tensor, whole: Tensor) -> bool:
    return bool(part.norm() <= torch.finfo(part.dtype).eps ** 0.5 * whole.norm())


def numerical_rank(values: Tensor, noise: float) -> tuple[int, float]:
    """How many of the descending ``values`` stand above their rounding ``noise``, and the ratio
    between the last of those and the first of the rest, which counts as no less than the noise."""
    floor = noise * values.abs().max().item()
    rank = int((values > MINIMUM_GAP * floor).sum())
    if rank in (0, len(values)):
        return rank, float("inf")
    return rank, values[rank - 1].item() / max(values[rank:].abs().max().item(), floor)
