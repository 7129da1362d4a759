"""Frames for small problems: explicit matrices, and all paths at once."""

from abc import abstractmethod
from functools import cached_property
from typing import Self

import torch
from torch import Tensor
from torch.func import grad, vjp, vmap

from ..support.randomness import generator_for, normal
from .derivatives import Derivatives, each_row
from .errors import AssumptionError, saddle
from .frame import Frame, ResidualFrame, require_gap
from .precision import (
    BARELY_RESOLVED,
    GRAM_CONDITION,
    HALF_THE_DIGITS,
    MINIMUM_GAP,
    SETTLED_ROUNDINGS,
    SPECTRUM_NOISE,
    epsilon,
    numerical_rank,
)

# A step d off the manifold, the tangent eigenvalues are up to this many times d, against the top.
_BLUR = 100
# Against the size of the point: far enough to feel a quartic wall, near enough to stay in a chart.
_WALK = 0.01


class _ExplicitFrame(Frame):
    _basis: Tensor  # Uᵀ
    rank: int
    gap: float  # at the first path, where the rank was found and not given

    @abstractmethod
    def __init__(self, derivatives: Derivatives, x: Tensor, rank: int | None = None) -> None:
        super().__init__(derivatives, x)

    def moved(self, points: Tensor) -> Self:
        return type(self)(self.derivatives, points, self.rank)

    def afresh(self, points: Tensor) -> Self:
        return type(self)(self.derivatives, points)

    def coordinates(self, vectors: Tensor) -> Tensor:
        return vectors @ self._basis.mT

    def normal(self, coordinates: Tensor) -> Tensor:
        return coordinates @ self._basis


class HessianFrame(_ExplicitFrame):
    """From the eigenvectors of the Hessian, for a loss of unknown form."""

    holds_off_manifold = False

    def __init__(self, derivatives: Derivatives, x: Tensor, rank: int | None = None) -> None:
        super().__init__(derivatives, x)
        identity, chunk = torch.eye(x.shape[1]).to(x), derivatives.chunk(len(x))

        def two_derivatives(x: Tensor) -> tuple[Tensor, Tensor]:
            gradient, products = vjp(grad(derivatives.value), x)  # type: ignore[misc]
            return gradient, vmap(products, chunk_size=chunk)(identity)[0]

        self._gradient, hessian = each_row(two_derivatives, x)
        self._is_finite = hessian.isfinite().all(2).all(1)
        values, vectors = torch.linalg.eigh(hessian.nan_to_num(0, 0, 0))
        self.spectrum = values.flip(1)
        if rank is None:
            rank, self.gap = numerical_rank(self.spectrum[0], epsilon(x, SPECTRUM_NOISE))
        self.rank, self._basis = rank, vectors.flip(2).mT[:, :rank]

    @property
    def eigenvalues(self) -> Tensor:
        return self.spectrum[:, : self.rank]

    def gradient(self, points: Tensor) -> Tensor:
        return (
            self._gradient if points is self.x else each_row(grad(self.derivatives.value), points)
        )

    def correction(self, points: Tensor) -> Tensor:
        coordinates = self.coordinates(self.gradient(points)[:, None])
        return self.normal(coordinates / self.eigenvalues[:, None])[:, 0]

    def is_regular(self) -> Tensor:
        rest = torch.nn.functional.pad(self.spectrum[:, self.rank :].abs(), (0, 1)).amax(1)
        return self._is_finite & (self.eigenvalues > MINIMUM_GAP * rest[:, None]).all(1)

    def settled(self, allowed: float) -> Self | None:
        spectrum, gradient = self.spectrum[0], self._gradient.norm().item()
        largest = spectrum.abs().max().item()
        if not gradient <= allowed * largest:
            return None
        blur = max(_BLUR * gradient / (largest or 1.0), epsilon(self.x, HALF_THE_DIGITS))
        if spectrum[-1] < -blur * largest:
            raise saddle(spectrum[-1].item())
        rank = int((spectrum > blur * spectrum[0]).sum())
        frame = self if rank == self.rank else type(self)(self.derivatives, self.x, rank)
        return Frame.settled(frame, allowed)

    def check(self) -> None:
        """Walk a little way along the null space, which has to be made of minimisers."""
        require_gap(self.rank, self.gap)
        x = self.x
        if self.rank == x.shape[1]:
            return
        direction = self.tangent(normal(x[None].shape, x, generator_for(x.device, "walk")))[0]
        length = _WALK * (1 + x.norm().item())
        start = x + length * direction / direction.norm()
        points, is_done = self.retract(start, SETTLED_ROUNDINGS * epsilon(x))
        slope = self.gradient(points).norm().item()
        if is_done and slope > epsilon(x, HALF_THE_DIGITS) * length * self.eigenvalues[0, 0]:
            raise AssumptionError(
                f"The Hessian has no spectral gap: it is zero in {x.shape[1] - self.rank} "
                f"direction(s), yet a step of {length:.2g} along them meets a gradient of "
                f"{slope:.2g}. The minimum is flat to second order, and is no manifold."
            )


def _singular_triples(matrix: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """Left vectors, values and right vectors, as rows. The Gram matrix is quicker, where the
    digits that it loses can be spared."""
    if matrix.shape[1] <= matrix.shape[2]:
        squares, left = torch.linalg.eigh(matrix @ matrix.mT)
        if (squares[:, 0] > epsilon(matrix, GRAM_CONDITION) * squares[:, -1]).all():
            left, values = left.flip(2).mT, squares.flip(1).sqrt()
            return left, values, left / values[..., None] @ matrix
    right, values, left = torch.linalg.svd(matrix.mT, full_matrices=False)
    return left, values, right.mT


class JacobianFrame(_ExplicitFrame, ResidualFrame):
    """From the singular vectors of ``A``, which needs first derivatives only."""

    def __init__(self, derivatives: Derivatives, x: Tensor, rank: int | None = None) -> None:
        super().__init__(derivatives, x)
        identity, chunk = torch.eye(derivatives.outputs).to(x), derivatives.chunk(len(x))

        def pull_back(row: Tensor) -> Tensor:
            cotangent = row.expand_as(residual)
            return torch.autograd.grad(residual, self._leaf, cotangent, create_graph=True)[0]

        # The graph stays, so that ∇ tr H costs one more backward pass.
        with torch.enable_grad():
            self._leaf = x.detach().requires_grad_()
            residual = derivatives.residuals(self._leaf)
            rows = [vmap(pull_back, out_dims=1)(part) for part in identity.split(chunk)]
            self._jacobian = torch.cat(rows, 1) if len(rows) > 1 else rows[0]
        self._residual, jacobian = residual.detach(), self._jacobian.detach()
        self._is_finite = jacobian.sum((1, 2)).isfinite()
        if not self._is_finite.all():
            jacobian = jacobian.nan_to_num(0, 0, 0)
        left, values, basis = _singular_triples(jacobian)
        if rank is None:
            rank, gap = numerical_rank(values[0], epsilon(x, SPECTRUM_NOISE))
            self.gap = gap**2
        self.rank, self._values = rank, values[:, :rank]
        self._basis, self._output_axes = basis[:, :rank], left[:, :rank]

    @cached_property
    def eigenvalues(self) -> Tensor:
        return self._values**2

    @property
    def output_axes(self) -> Tensor:
        return self._output_axes

    def check(self) -> None:
        super().check()
        require_gap(self.rank, self.gap)

    def residual(self, points: Tensor) -> Tensor:
        return self._residual if points is self.x else self.derivatives.residuals(points).detach()

    def correction(self, points: Tensor) -> Tensor:
        coordinates = self.residual(points)[:, None] @ self.output_axes.mT
        # At the edge of the manifold some directions lose their grip, and only bring rounding.
        grips = self._values > epsilon(points, BARELY_RESOLVED) * self._values[:, :1]
        return self.normal(coordinates * torch.where(grips, 1 / self._values, 0)[:, None])[:, 0]

    def is_regular(self) -> Tensor:
        return self._is_finite

    def trace_slope(self) -> Tensor:
        if not self._jacobian.requires_grad:
            return torch.zeros_like(self.x)
        cotangent = self._jacobian.detach()
        (gradient,) = torch.autograd.grad(
            self._jacobian, self._leaf, cotangent, retain_graph=True, materialize_grads=True
        )
        return 2 * self.tangent(gradient[:, None])[:, 0]
