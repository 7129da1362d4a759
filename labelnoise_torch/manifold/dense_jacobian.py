"""The frame for a small problem with known losses: ``A`` as a matrix, and all paths at once."""

from collections.abc import Hashable
from functools import cached_property
from typing import Self

import torch
from torch import Tensor
from torch.func import vmap

from .dense import ExplicitFrame
from .derivatives import Derivatives
from .errors import NoGapError
from .frame import ResidualFrame
from .precision import (
    BARELY_RESOLVED,
    DISPENSABLE,
    GRAM_CONDITION,
    MINIMUM_GAP,
    SPECTRUM_NOISE,
    epsilon,
    numerical_rank,
)
from .replay import Replays

_STRAY = 1e-3  # of the size of the outputs: more than the longest steps leave by their bend


class _Jacobian:
    """``A`` at each row of ``x``, from a backward pass for each output."""

    @torch.enable_grad()
    def __init__(self, derivatives: Derivatives, x: Tensor) -> None:
        self._leaf = leaf = x.detach().requires_grad_()
        residual = derivatives.residuals(leaf)

        def pull_back(row: Tensor) -> Tensor:
            cotangent = row.expand_as(residual)
            return torch.autograd.grad(residual, leaf, cotangent, create_graph=True)[0]

        parts = torch.eye(derivatives.outputs, device="cpu").to(x).split(derivatives.chunk(len(x)))
        rows = [vmap(pull_back, out_dims=1)(part) for part in parts]
        # The graph stays, so that ∇ tr H costs one more backward pass.
        self._graph = torch.cat(rows, 1) if len(rows) > 1 else rows[0]
        self.residual, self.matrix = residual.detach(), self._graph.detach()
        self.is_finite = self.matrix.sum((1, 2)).isfinite()
        if not self.is_finite.all():
            self.matrix = self.matrix.nan_to_num(0, 0, 0)

    def trace_gradient(self, scales: Tensor | None) -> Tensor:
        if not self._graph.requires_grad:
            return torch.zeros_like(self._leaf)
        cotangent = self.matrix * (2 if scales is None else 2 * scales)
        return torch.autograd.grad(
            self._graph, self._leaf, cotangent, True, materialize_grads=True
        )[0]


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


class JacobianFrame(ExplicitFrame, ResidualFrame):
    """From the singular vectors of ``A √S``, which needs first derivatives only.

    They are found when they are first needed. Along a flow, ``replays`` mostly does without them.
    """

    def __init__(
        self,
        derivatives: Derivatives,
        x: Tensor,
        scales: Tensor | None,
        replays: Replays | None,
        rank: int | None = None,
    ) -> None:
        super().__init__(derivatives, x, scales)
        self._replays, self._rank = replays if len(x) == 1 else None, rank

    @cached_property
    def _jacobian(self) -> _Jacobian:
        return _Jacobian(self.derivatives, self.x)

    @cached_property
    def _matrix(self) -> Tensor:
        return self._stretched(self._jacobian.matrix)

    @cached_property
    def _motion(self) -> list[Tensor] | None:
        return self._replays.motion(self.x) if self._replays else None

    def _plain(self, points: Tensor) -> Self:
        return type(self)(self.derivatives, points, self.scales, None)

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
        return type(self)(self.derivatives, points, self.scales, self._replays, self.rank)

    def afresh(self, points: Tensor) -> Self:
        return type(self)(self.derivatives, points, self.scales, self._replays)

    def _here(self, scales: Tensor | None, rank: int) -> Self:
        other = type(self)(self.derivatives, self.x, scales, None, rank)
        other._jacobian = self._jacobian
        return other

    def scaled(self, scales: Tensor) -> Self:
        other = self._here(scales, self.rank)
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
        if self._replays and (found := self._replays.motion(points)):
            return found[1][None]
        return self._least_norms(self.residual(points), 0.0)

    def tangent(self, vectors: Tensor, like: Hashable = None) -> Tensor:
        if self._replays and like is not None and vectors.shape[1] == 1:
            found = self._replays.tangent(
                torch.cat([self.x, vectors[0]]),
                lambda rows: [self._plain(rows[:1]).tangent(rows[None, 1:])[0, 0]],
            )
            if found:
                return found[0][None, None]
        return super().tangent(vectors)

    @property
    def spectrum(self) -> Tensor:
        return self._triples[1][0] ** 2

    @property
    def _spectrum_noise(self) -> float:
        return epsilon(self.x, 2 * SPECTRUM_NOISE)

    def unranked(self) -> Self:
        values = self._triples[1][0]
        rank = int((values > epsilon(values, SPECTRUM_NOISE) * values[0]).sum())
        return self._here(self.scales, rank)

    def has_gained_rank(self) -> bool:
        if self.rank == self.derivatives.outputs:
            return False
        residual, axes = self._jacobian.residual[0], self.output_axes[0]
        rest = (residual - axes @ residual @ axes).norm()
        return bool(rest > _STRAY * self.derivatives.residual.scale)

    def is_regular(self) -> Tensor:
        return self._motion[0].sum()[None].isfinite() if self._motion else self._jacobian.is_finite

    def trace_slope(self) -> Tensor:
        def truth(points: Tensor) -> list[Tensor]:
            plain = self._plain(points)
            return [plain.trace_slope()[0], plain.correction(plain.x)[0]]

        if found := self._motion or (self._replays and self._replays.motion(self.x, truth)):
            return found[0][None]
        return self.tangent(self.push(self._jacobian.trace_gradient(self.scales))[:, None])[:, 0]
