"""Frames for small problems: explicit matrices, and all paths at once."""

from collections.abc import Hashable
from functools import cached_property
from typing import Self

import torch
from torch import Tensor
from torch.func import grad, vjp, vmap

from ..support.randomness import generator_for, normal
from .derivatives import Derivatives, each_row
from .errors import AssumptionError, NoGapError, saddle
from .explicit import Explicit, ExplicitJacobians
from .frame import Frame, ResidualFrame, require_gap
from .precision import (
    BARELY_RESOLVED,
    DISPENSABLE,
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
_STRAY = 1e-3  # of the size of the outputs: more than the longest steps leave by their bend


class _ExplicitFrame(Frame):
    _basis: Tensor  # Uᵀ

    def coordinates(self, vectors: Tensor) -> Tensor:
        return (vectors if self.scales is None else vectors * self.scales.rsqrt()) @ self._basis.mT

    def normal(self, coordinates: Tensor) -> Tensor:
        return self._stretched(coordinates @ self._basis)

    def _stretched(self, rows: Tensor) -> Tensor:
        """Each times ``√S``."""
        return rows if self.scales is None else rows * self.scales.sqrt()


class HessianFrame(_ExplicitFrame):
    """From the eigenvectors of the Hessian, for a loss of unknown form."""

    holds_off_manifold = False

    def __init__(
        self, derivatives: Derivatives, x: Tensor, scales: Tensor | None, rank: int | None = None
    ) -> None:
        super().__init__(derivatives, x, scales)
        identity, chunk = torch.eye(x.shape[1]).to(x), derivatives.chunk(len(x))

        def two_derivatives(x: Tensor) -> tuple[Tensor, Tensor]:
            gradient, products = vjp(grad(derivatives.value), x)  # type: ignore[misc]
            return gradient, vmap(products, chunk_size=chunk)(identity)[0]

        self._gradient, hessian = each_row(two_derivatives, x)
        hessian = self._stretched(self._stretched(hessian).mT)
        self._is_finite = hessian.isfinite().all(2).all(1)
        values, vectors = torch.linalg.eigh(hessian.nan_to_num(0, 0, 0))
        self.spectrum = values.flip(1)
        if rank is None:
            rank, _ = numerical_rank(self.spectrum[0], epsilon(x, SPECTRUM_NOISE))
        self.rank, self._basis = rank, vectors.flip(2).mT[:, :rank]

    def moved(self, points: Tensor) -> Self:
        return type(self)(self.derivatives, points, self.scales, self.rank)

    def afresh(self, points: Tensor) -> Self:
        return type(self)(self.derivatives, points, self.scales)

    @property
    def eigenvalues(self) -> Tensor:
        return self.spectrum[:, : self.rank]

    def gradient(self, points: Tensor) -> Tensor:
        return (
            self._gradient if points is self.x else each_row(grad(self.derivatives.value), points)
        )

    def correction(self, points: Tensor, tolerance: float = 0.0) -> Tensor:
        coordinates = self.coordinates(self.push(self.gradient(points))[:, None])
        return self.normal(coordinates / self.eigenvalues[:, None])[:, 0]

    def is_regular(self) -> Tensor:
        rest = torch.nn.functional.pad(self.spectrum[:, self.rank :].abs(), (0, 1)).amax(1)
        return self._is_finite & (self.eigenvalues > MINIMUM_GAP * rest[:, None]).all(1)

    def settled(self, allowed: float) -> Self | None:
        spectrum, gradient = self.spectrum[0], self._stretched(self._gradient).norm().item()
        largest = spectrum.abs().max().item()
        if not gradient <= allowed * largest:
            return None
        blur = max(_BLUR * gradient / (largest or 1.0), epsilon(self.x, HALF_THE_DIGITS))
        if spectrum[-1] < -blur * largest:
            raise saddle(spectrum[-1].item())
        rank = int((spectrum > blur * spectrum[0]).sum())
        frame = self
        if rank != self.rank:
            frame = type(self)(self.derivatives, self.x, self.scales, rank)
        return Frame.settled(frame, allowed)

    def check(self) -> None:
        """Walk a little way along the null space, which has to be made of minimisers."""
        require_gap(self.spectrum[0], epsilon(self.x, SPECTRUM_NOISE))
        x = self.x
        if self.rank == x.shape[1]:
            return
        direction = self.tangent(normal(x[None].shape, x, generator_for(x.device, "walk")))[0]
        length = _WALK * (1 + x.norm().item())
        start = x + length * direction / direction.norm()
        points, is_done = self.retract(start, SETTLED_ROUNDINGS * epsilon(x))
        slope = self._stretched(self.gradient(points)).norm().item()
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
    """From the singular vectors of ``A √S``, which needs first derivatives only."""

    def __init__(
        self,
        derivatives: Derivatives,
        x: Tensor,
        scales: Tensor | None,
        source: ExplicitJacobians,
        rank: int | None = None,
        jacobian: Explicit | None = None,
    ) -> None:
        super().__init__(derivatives, x, scales)
        self._source, self._jacobian = source, jacobian or source.at(x)
        self._rank, matrix = rank, self._jacobian.matrix
        self._is_finite = matrix.sum((1, 2)).isfinite()
        self._matrix = self._stretched(
            matrix if self._is_finite.all() else matrix.nan_to_num(0, 0, 0)
        )

    @cached_property
    def _triples(self) -> tuple[Tensor, Tensor, Tensor]:
        return _singular_triples(self._matrix)

    @cached_property
    def rank(self) -> int:
        if self._rank is not None:
            return self._rank
        return numerical_rank(self._triples[1][0], epsilon(self.x, SPECTRUM_NOISE))[0]

    @cached_property
    def _basis(self) -> Tensor:  # type: ignore[override]
        return self._triples[2][:, : self.rank]

    @cached_property
    def _values(self) -> Tensor:
        return self._triples[1][:, : self.rank]

    def moved(self, points: Tensor) -> Self:
        return type(self)(self.derivatives, points, self.scales, self._source, self.rank)

    def afresh(self, points: Tensor) -> Self:
        return type(self)(self.derivatives, points, self.scales, self._source)

    def scaled(self, scales: Tensor) -> Self:
        other = type(self)(
            self.derivatives, self.x, scales, self._source, self.rank, self._jacobian
        )
        other.linearisation = self.linearisation
        return other

    @cached_property
    def eigenvalues(self) -> Tensor:
        return self._values**2

    @property
    def output_axes(self) -> Tensor:
        return self._triples[0][:, : self.rank]

    def check(self) -> None:
        super().check()
        rank, gap = numerical_rank(self._triples[1][0], epsilon(self.x, SPECTRUM_NOISE))
        if not (rank and gap**2 >= MINIMUM_GAP):
            raise NoGapError

    def residual(self, points: Tensor) -> Tensor:
        if points is self.x:
            return self._jacobian.residual
        return self.derivatives.residuals(points).detach()

    def image(self, v: Tensor) -> Tensor:
        return self._jacobian.matrix[0] @ v

    def _least_norms(self, outputs: Tensor, shift: float) -> Tensor:
        coordinates, values = outputs[:, None] @ self.output_axes.mT, self._values
        # At the edge of the manifold some directions lose their grip, and only bring rounding.
        grips = values**2 + shift > (epsilon(values, BARELY_RESOLVED) * values[:, :1]) ** 2
        gains = torch.where(grips, values / (values**2 + shift), 0)
        return self.normal(coordinates * gains[:, None])[:, 0]

    def least_norm(
        self, outputs: Tensor, goal: float, shift: float = 0.0, like: Hashable = None
    ) -> Tensor:
        matrix = self._matrix[0]
        # A shift that hides the rounding of the Gram matrix saves finding the singular vectors.
        is_wide = len(matrix) <= matrix.shape[1] and "_triples" not in vars(self)
        if is_wide and shift > epsilon(matrix, DISPENSABLE) * matrix.norm() ** 2:
            gram = matrix @ matrix.T
            gram.diagonal().add_(shift)
            return self._stretched(torch.linalg.solve(gram, outputs) @ matrix)
        return self._least_norms(outputs[None], shift)[0]

    def correction(self, points: Tensor, tolerance: float = 0.0) -> Tensor:
        return self._least_norms(self.residual(points), 0.0)

    @property
    def spectrum(self) -> Tensor:
        return self._triples[1][0] ** 2

    @property
    def _spectrum_noise(self) -> float:
        return epsilon(self.x, 2 * SPECTRUM_NOISE)

    def unranked(self) -> Self:
        values = self._triples[1][0]
        rank = int((values > epsilon(values, SPECTRUM_NOISE) * values[0]).sum())
        return type(self)(self.derivatives, self.x, self.scales, self._source, rank, self._jacobian)

    def has_gained_rank(self) -> bool:
        if self.rank == self.derivatives.outputs:
            return False
        residual, axes = self._jacobian.residual[0], self.output_axes[0]
        rest = (residual - axes @ residual @ axes).norm()
        return bool(rest > _STRAY * self.derivatives.residual.scale)

    def is_regular(self) -> Tensor:
        return self._is_finite

    def trace_slope(self) -> Tensor:
        return self.tangent(self.push(self._jacobian.trace_gradient())[:, None])[:, 0]
