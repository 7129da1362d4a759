"""Frames for small problems: explicit matrices, and all paths at once."""

from functools import cached_property

import torch
from torch import Tensor
from torch.func import grad, vjp, vmap

from .frame import MINIMUM_GAP, Frame, numerical_rank
from .landscape import Landscape, each_row


class _ExplicitFrame(Frame):
    _basis: Tensor  # Uᵀ
    rank: int
    gap: float  # at the first path, where the rank was found and not given

    def coordinates(self, vectors: Tensor) -> Tensor:
        return vectors @ self._basis.mT

    def normal(self, coordinates: Tensor) -> Tensor:
        return coordinates @ self._basis


class HessianFrame(_ExplicitFrame):
    """From the eigenvectors of the Hessian, for a loss of unknown form."""

    def __init__(self, landscape: Landscape, x: Tensor, rank: int | None = None) -> None:
        super().__init__(landscape, x)
        identity, chunk = torch.eye(x.shape[1]).to(x), landscape.chunk(len(x))

        def derivatives(x: Tensor) -> tuple[Tensor, Tensor]:
            gradient, products = vjp(grad(landscape.value), x)  # type: ignore[misc]
            return gradient, vmap(products, chunk_size=chunk)(identity)[0]

        self._gradient, hessian = each_row(derivatives, x)
        self._is_finite = hessian.isfinite().all(2).all(1)
        values, vectors = torch.linalg.eigh(hessian.nan_to_num(0, 0, 0))
        self.spectrum = values.flip(1)
        if rank is None:
            # Off the manifold by d, the tangent eigenvalues are of the order of d.
            rank, self.gap = numerical_rank(self.spectrum[0], torch.finfo(x.dtype).eps ** 0.7)
        self.rank, self._basis = rank, vectors.flip(2).mT[:, :rank]

    @property
    def eigenvalues(self) -> Tensor:
        return self.spectrum[:, : self.rank]

    def moved(self, points: Tensor) -> Frame:
        return HessianFrame(self.landscape, points, self.rank)

    def gradient(self, points: Tensor) -> Tensor:
        return self._gradient if points is self.x else each_row(grad(self.landscape.value), points)

    def correction(self, points: Tensor) -> Tensor:
        coordinates = self.coordinates(self.gradient(points)[:, None])
        return self.normal(coordinates / self.eigenvalues[:, None])[:, 0]

    def is_regular(self) -> Tensor:
        rest = torch.nn.functional.pad(self.spectrum[:, self.rank :].abs(), (0, 1)).amax(1)
        return self._is_finite & (self.eigenvalues > MINIMUM_GAP * rest[:, None]).all(1)


def _singular_triples(matrix: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """Left vectors, values and right vectors, as rows. The Gram matrix is quicker, where the
    digits that it loses can be spared."""
    if matrix.shape[1] <= matrix.shape[2]:
        squares, left = torch.linalg.eigh(matrix @ matrix.mT)
        if (squares[:, 0] > torch.finfo(matrix.dtype).eps ** 0.3 * squares[:, -1]).all():
            left, values = left.flip(2).mT, squares.flip(1).sqrt()
            return left, values, left / values[..., None] @ matrix
    right, values, left = torch.linalg.svd(matrix.mT, full_matrices=False)
    return left, values, right.mT


class JacobianFrame(_ExplicitFrame):
    """From the singular vectors of ``A``, which needs first derivatives only."""

    def __init__(self, landscape: Landscape, x: Tensor, rank: int | None = None) -> None:
        super().__init__(landscape, x)
        identity, chunk = torch.eye(landscape.outputs).to(x), landscape.chunk(len(x))

        def pull_back(row: Tensor) -> Tensor:
            cotangent = row.expand_as(residual)
            return torch.autograd.grad(residual, self._leaf, cotangent, create_graph=True)[0]

        # The graph stays, so that ∇ tr H costs one more backward pass.
        with torch.enable_grad():
            self._leaf = x.detach().requires_grad_()
            residual = landscape.residuals(self._leaf)
            self._jacobian = vmap(pull_back, out_dims=1, chunk_size=chunk)(identity)
        self._residual, jacobian = residual.detach(), self._jacobian.detach()
        self._is_finite = jacobian.sum((1, 2)).isfinite()
        if not self._is_finite.all():
            jacobian = jacobian.nan_to_num(0, 0, 0)
        left, values, basis = _singular_triples(jacobian)
        if rank is None:
            rank, gap = numerical_rank(values[0], torch.finfo(x.dtype).eps ** 0.7)
            self.gap = gap**2
        self.rank, self._values = rank, values[:, :rank]
        self._basis, self.output_axes = basis[:, :rank], left[:, :rank]

    @cached_property
    def eigenvalues(self) -> Tensor:
        return self._values**2

    def moved(self, points: Tensor) -> Frame:
        return JacobianFrame(self.landscape, points, self.rank)

    def residual(self, points: Tensor) -> Tensor:
        return self._residual if points is self.x else self.landscape.residuals(points).detach()

    def correction(self, points: Tensor) -> Tensor:
        coordinates = self.residual(points)[:, None] @ self.output_axes.mT
        # At the edge of the manifold some directions lose their grip, and only bring rounding.
        grips = self._values > torch.finfo(points.dtype).eps ** 0.4 * self._values[:, :1]
        return self.normal(coordinates * torch.where(grips, 1 / self._values, 0)[:, None])[:, 0]

    def is_regular(self) -> Tensor:
        return self._is_finite

    def trace_gradient(self) -> Tensor:
        """On the manifold ``tr H = ‖A‖²``."""
        if not self._jacobian.requires_grad:
            return torch.zeros_like(self.x)
        cotangent = 2 * self._jacobian.detach()
        return torch.autograd.grad(
            self._jacobian, self._leaf, cotangent, retain_graph=True, materialize_grads=True
        )[0]
