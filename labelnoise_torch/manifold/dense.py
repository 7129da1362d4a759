"""Frames for small problems, from explicit matrices and for all paths at once.

DenseFrame      A √S = V diag(σ) Uᵀ, of shape (paths, M, D), with λ = σ², for known losses
HessianFrame    √S H √S = U diag(λ) Uᵀ, of shape (paths, D, D), for a loss of unknown form
"""

from collections.abc import Hashable
from functools import cached_property

import torch
from torch import Tensor
from torch.func import grad, vjp, vmap

from ..linalg.solvers import cholesky_inverse, spectral_solve
from ..support.failures import users_code
from ..support.randomness import generator_for, normal
from ..support.rounding import epsilon
from .assumptions import (
    BARELY_RESOLVED,
    DISPENSABLE,
    HALF_THE_DIGITS,
    MINIMUM_GAP,
    SPECTRUM_NOISE,
    AssumptionError,
    NoGapError,
    numerical_rank,
    require_gap,
    saddle_error,
)
from .derivatives import Derivatives, each_row
from .frame import SETTLED_ROUNDINGS, Frame, ResidualFrame

# A power of the machine epsilon, 2e-5 in float64: the least ratio of eigenvalues at which a Gram
# matrix still gives eleven digits.
_GRAM_CONDITION = 0.3
# A misfit beside the normal space, against the size of the outputs, shows that the rank has grown.
# This is more than the longest steps leave by their bend.
_STRAY_MISFIT = 1e-3
# A step d off the manifold, the tangent eigenvalues are up to this many times d, against the top.
_BLUR = 100
# Against the size of the point: far enough to feel a quartic wall, near enough to stay in a chart.
_WALK = 0.01


class _Jacobian:
    """``ρ`` and ``A`` at each row of ``x``, from a backward pass for each output."""

    @torch.enable_grad()
    def __init__(self, derivatives: Derivatives, x: Tensor) -> None:
        self._leaf = leaf = x.detach().requires_grad_()
        residual = derivatives.residuals(leaf)

        def pull_back(row: Tensor) -> Tensor:
            cotangent = row.expand_as(residual)
            return torch.autograd.grad(residual, leaf, cotangent, create_graph=True)[0]

        parts = torch.eye(derivatives.outputs, device="cpu").to(x).split(derivatives.chunk(len(x)))
        with users_code:
            rows = [vmap(pull_back, out_dims=1)(part) for part in parts]
        # The graph stays, so that ∇ tr H costs one more backward pass.
        self._graph = torch.cat(rows, 1) if len(rows) > 1 else rows[0]
        self.residual, self.matrix = residual.detach(), self._graph.detach()
        self.is_finite = self.matrix.sum((1, 2)).isfinite()
        if not self.is_finite.all():
            self.matrix = self.matrix.nan_to_num(0, 0, 0)

    def trace_gradient(self, scales: Tensor | None) -> Tensor:
        """``∇ tr(A S Aᵀ)``."""
        if not self._graph.requires_grad:
            return torch.zeros_like(self._leaf)
        cotangent = self.matrix * (2 if scales is None else 2 * scales)
        with users_code:
            return torch.autograd.grad(
                self._graph, self._leaf, cotangent, retain_graph=True, materialize_grads=True
            )[0]


def _svd(matrix: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """``Vᵀ``, ``σ`` and ``Uᵀ``. The Gram matrix is quicker, where the digits that it loses can be
    spared."""
    if matrix.shape[1] <= matrix.shape[2]:
        squares, left = torch.linalg.eigh(matrix @ matrix.mT)
        if (squares[:, 0] > epsilon(matrix, _GRAM_CONDITION) * squares[:, -1]).all():
            left, values = left.flip(2).mT, squares.flip(1).sqrt()
            return left, values, left / values[..., None] @ matrix
    right, values, left = torch.linalg.svd(matrix.mT, full_matrices=False)
    return left, values, right.mT


class DenseFrame(ResidualFrame):
    """From the singular vectors of ``A √S``, which needs first derivatives only.

    Each part is computed when it is first needed. Unless ``rank`` is given, it is that of the
    first path.
    """

    def __init__(
        self, derivatives: Derivatives, x: Tensor, scales: Tensor | None, rank: int | None = None
    ) -> None:
        super().__init__(derivatives, x, scales)
        self._given_rank = rank

    @cached_property
    def _jacobian(self) -> _Jacobian:
        return _Jacobian(self.derivatives, self.x)

    @cached_property
    def _matrix(self) -> Tensor:
        return self._stretched(self._jacobian.matrix)

    @cached_property
    def _svd(self) -> tuple[Tensor, Tensor, Tensor]:
        return _svd(self._matrix)

    def _rank_and_gap(self) -> tuple[int, float]:
        return numerical_rank(self._svd[1][0], epsilon(self.x, SPECTRUM_NOISE))

    @cached_property
    def rank(self) -> int:
        return self._rank_and_gap()[0] if self._given_rank is None else self._given_rank

    @property
    def output_axes(self) -> Tensor:
        return self._svd[0][:, : self.rank]

    @cached_property
    def eigenvalues(self) -> Tensor:
        return self._svd[1][:, : self.rank] ** 2

    @cached_property
    def _basis(self) -> Tensor:  # type: ignore[override]
        return self._svd[2][:, : self.rank]

    @property
    def spectrum(self) -> Tensor:
        return self._svd[1][0] ** 2

    @property
    def _spectrum_noise(self) -> float:
        return epsilon(self.x, 2 * SPECTRUM_NOISE)

    def moved(self, points: Tensor, keeps_rank: bool = True) -> "DenseFrame":
        return DenseFrame(self.derivatives, points, self.scales, self.rank if keeps_rank else None)

    def _here(self, scales: Tensor | None, rank: int) -> "DenseFrame":
        other = DenseFrame(self.derivatives, self.x, scales, rank)
        other._jacobian = self._jacobian
        return other

    def scaled(self, scales: Tensor) -> "DenseFrame":
        other = self._here(scales, self.rank)
        other.linearisation = self.linearisation
        return other

    def with_full_rank(self) -> "DenseFrame":
        values = self._svd[1][0]
        rank = int((values > epsilon(values, SPECTRUM_NOISE) * values[0]).sum())
        return self._here(self.scales, rank)

    @property
    def _own_residual(self) -> Tensor:
        return self._jacobian.residual

    def image(self, moves: Tensor) -> Tensor:
        return (self._jacobian.matrix @ moves[..., None])[..., 0]

    def _pull_back(self, outputs: Tensor) -> Tensor:
        return (outputs[:, None] @ self._jacobian.matrix)[:, 0]

    def _solve_gram(
        self, outputs: Tensor, shift: float, atol: float, rtol: float, key: Hashable
    ) -> Tensor:
        # A shift that hides the rounding of the Gram matrix saves finding the singular vectors.
        if shift and "_svd" not in vars(self):
            matrix = self._matrix[0]
            is_wide = len(matrix) <= matrix.shape[1]
            if is_wide and shift > epsilon(matrix, DISPENSABLE) * matrix.norm() ** 2:
                inverse = cholesky_inverse(matrix @ matrix.T, shift)
                if inverse is not None:
                    return inverse(outputs[0])[None]
        # At an edge of the manifold some eigenvalues vanish, and would only magnify rounding.
        floor = epsilon(outputs, 2 * BARELY_RESOLVED) * self.eigenvalues[:, :1]
        return spectral_solve(self.eigenvalues, self.output_axes, outputs, shift, floor)

    def trace_slope(self) -> Tensor:
        return self.tangent(self.push(self._jacobian.trace_gradient(self.scales))[:, None])[:, 0]

    def is_regular(self) -> Tensor:
        return self._jacobian.is_finite

    def has_gained_rank(self) -> bool:
        if self.rank == self.derivatives.outputs:
            return False
        residual, axes = self._jacobian.residual[0], self.output_axes[0]
        rest = (residual - axes @ residual @ axes).norm()
        return bool(rest > _STRAY_MISFIT * self.derivatives.residual.scale)

    def check(self) -> None:
        super().check()
        rank, gap = self._rank_and_gap()
        if not (rank and gap**2 >= MINIMUM_GAP):
            raise NoGapError


class HessianFrame(Frame):
    """From the eigenvectors of the Hessian. Unless ``rank`` is given, it is the first path's."""

    holds_off_manifold = False  # where the tangent eigenvalues are not zero

    def __init__(
        self, derivatives: Derivatives, x: Tensor, scales: Tensor | None, rank: int | None = None
    ) -> None:
        super().__init__(derivatives, x, scales)
        identity, chunk = torch.eye(x.shape[1], device="cpu").to(x), derivatives.chunk(len(x))

        def two_derivatives(x: Tensor) -> tuple[Tensor, Tensor]:
            gradient, products = vjp(grad(derivatives.value), x)  # type: ignore[misc]
            return gradient, vmap(products, chunk_size=chunk)(identity)[0]

        self._own_gradient, hessian = each_row(two_derivatives, x)
        hessian = self._stretched(self._stretched(hessian).mT)
        self._is_finite = hessian.isfinite().all(2).all(1)
        values, vectors = torch.linalg.eigh(hessian.nan_to_num(0, 0, 0))
        self._spectra = values.flip(1)
        if rank is None:
            rank, _ = numerical_rank(self._spectra[0], epsilon(x, SPECTRUM_NOISE))
        self.rank, self._basis = rank, vectors.flip(2).mT[:, :rank]

    @property
    def eigenvalues(self) -> Tensor:
        return self._spectra[:, : self.rank]

    def moved(self, points: Tensor, keeps_rank: bool = True) -> "HessianFrame":
        rank = self.rank if keeps_rank else None
        return HessianFrame(self.derivatives, points, self.scales, rank)

    def _gradient(self, points: Tensor) -> Tensor:
        if points is self.x:
            return self._own_gradient
        return each_row(grad(self.derivatives.value), points)

    def correction(self, points: Tensor, tolerance: float = 0.0) -> Tensor:
        return self.inverse_hessian(self.push(self._gradient(points)))

    def is_regular(self) -> Tensor:
        rest = torch.nn.functional.pad(self._spectra[:, self.rank :].abs(), (0, 1)).amax(1)
        return self._is_finite & (self.eigenvalues > MINIMUM_GAP * rest[:, None]).all(1)

    def settled(self, allowed: float) -> Frame | None:
        """Off the manifold the tangent eigenvalues are not zero, but grow with the distance. So
        those that are small enough for that count as tangent."""
        spectrum, slope = self._spectra[0], self._stretched(self._own_gradient).norm().item()
        largest = spectrum.abs().max().item()
        if not slope <= allowed * largest:
            return None
        blur = max(_BLUR * slope / (largest or 1.0), epsilon(self.x, HALF_THE_DIGITS))
        if spectrum[-1] < -blur * largest:
            raise saddle_error(spectrum[-1].item())
        rank, frame = int((spectrum > blur * spectrum[0]).sum()), self
        if rank != self.rank:
            frame = HessianFrame(self.derivatives, self.x, self.scales, rank)
        return Frame.settled(frame, allowed)

    def check(self) -> None:
        """Also walk a little way along the null space, which has to be made of minimisers."""
        x = self.x
        require_gap(self._spectra[0], epsilon(x, SPECTRUM_NOISE))
        if self.rank == x.shape[1]:
            return
        direction = self.tangent(normal(x[None].shape, x, generator_for(x.device, "walk")))[0]
        length = _WALK * (1 + x.norm().item())
        start = x + length * direction / direction.norm()
        points, is_done = self.retract(start, SETTLED_ROUNDINGS * epsilon(x))
        slope = self._stretched(self._gradient(points)).norm().item()
        if is_done and slope > epsilon(x, HALF_THE_DIGITS) * length * self.eigenvalues[0, 0]:
            raise AssumptionError(
                f"The Hessian has no spectral gap: it is zero in {x.shape[1] - self.rank} "
                f"direction(s), yet a step of {length:.2g} along them meets a gradient of "
                f"{slope:.2g}. The minimum is flat to second order, and is no manifold."
            )
