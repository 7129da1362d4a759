"""A frame: the tangent and normal spaces of the manifold at a point, and what follows from them.

On the manifold the Hessian is ``H = U diag(λ) Uᵀ``. ``U`` spans the normal space, and
``P = I − U Uᵀ`` projects on the tangent space. With ``T`` the third derivative of the loss, the map
``Φ`` to the end of gradient flow has the derivatives

    ∂Φ = P
    ½ ∂²Φ[Σ] = −½ H⁺ T[PΣP] − P T[H⁺ΣP] − ½ P T[X],      H X + X H = U Uᵀ Σ U Uᵀ

whose three terms are called compensation, mixed and regularization (Li, Wang and Arora, arXiv
2110.06914). A frame serves several paths at once, each at its own point:

    points (paths, D)     vectors (paths, j, D)     coordinates (paths, j, rank)

With ``scales``, a positive diagonal ``S``, all is as for plain SGD in the variables ``x / √S``: the
eigenvalues are those of ``√S H √S``, and the projector is oblique. Vectors are still moves of ``x``
itself, and ``push`` makes such a move of a gradient.
"""

import math
from abc import ABC, abstractmethod
from collections.abc import Hashable
from functools import cached_property

import torch
from torch import Tensor

from ..support.progress import progress
from ..support.rounding import epsilon, rounding
from .assumptions import (
    BARELY_RESOLVED,
    DISPENSABLE,
    HALF_THE_DIGITS,
    AssumptionError,
    firm_rank,
    is_negligible,
)
from .derivatives import Derivatives
from .linearisation import Linearisation

# How near Newton's method gets to an ill-conditioned manifold, in roundings of the point.
SETTLED_ROUNDINGS = 1e4
_NEWTON_STEPS = 20
# Newton's steps with an old normal space have to shrink by this, or a new one is cheaper.
_GOOD_CONTRACTION = 0.2
_SOLVE_SHARE = 0.3  # of Newton's tolerance, for the error of a solve
_NEWTON_RTOL = 0.05  # the error of one of Newton's steps, which is repeated anyway
_DIRECTION_NUMBERS = 2**24  # in the directions that are held at once


class Frame(ABC):
    """The tangent and normal spaces at each row of ``x``."""

    # Whether a frame a little off the manifold is a smooth continuation of those on it.
    holds_off_manifold = True
    has_cheap_eigenvalues = True
    _basis: Tensor  # Uᵀ, of shape (paths, rank, D), where it is formed

    def __init__(self, derivatives: Derivatives, x: Tensor, scales: Tensor | None) -> None:
        self.derivatives, self.x, self.scales = derivatives, x, scales

    @property
    @abstractmethod
    def eigenvalues(self) -> Tensor:
        """``λ``, largest first, of shape ``(paths, rank)``."""

    @abstractmethod
    def moved(self, points: Tensor, keeps_rank: bool = True) -> "Frame":
        """The frame at other points. At a single one, the rank may be found anew."""

    @abstractmethod
    def correction(self, points: Tensor, tolerance: float = 0.0) -> Tensor:
        """Newton's step along this normal space: nearby ``points``, less this, lie closer to the
        manifold. An iterative solve may be off by ``tolerance``."""

    @abstractmethod
    def check(self) -> None:
        """For one point on the manifold: raise unless that is a manifold as the theory needs."""

    @abstractmethod
    def is_regular(self) -> Tensor:
        """For each path, whether the normal space still stands apart from the tangent space."""

    def has_gained_rank(self) -> bool:
        """For one point that Newton's method has returned: whether a misfit is left beside the
        normal space."""
        return False

    def top_eigenvalue(self) -> float:
        """At the first path, and perhaps only roughly."""
        return self.eigenvalues[0, :1].sum().item()

    @property
    def paths_at_once(self) -> int:
        """How many points a frame of this kind can hold in the working memory."""
        return self.derivatives.chunk(self.derivatives.outputs or self.derivatives.size)

    @cached_property
    def linearisation(self) -> Linearisation:
        """At the first path, for a loss that has a residual."""
        return Linearisation(self.derivatives, self.x[0])

    def push(self, gradients: Tensor) -> Tensor:
        """``S g``."""
        return gradients if self.scales is None else gradients * self.scales

    def _stretched(self, vectors: Tensor) -> Tensor:
        """``√S v``."""
        return vectors if self.scales is None else vectors * self.scales.sqrt()

    def _shrunk(self, vectors: Tensor) -> Tensor:
        """``v / √S``."""
        return vectors if self.scales is None else vectors * self.scales.rsqrt()

    def coordinates(self, vectors: Tensor) -> Tensor:
        """``Uᵀ v``."""
        return self._shrunk(vectors) @ self._basis.mT

    def normal(self, coordinates: Tensor) -> Tensor:
        """``U c``."""
        return self._stretched(coordinates @ self._basis)

    def tangent(self, vectors: Tensor, key: Hashable = None) -> Tensor:
        """``P v``. A ``key`` names a vector that recurs along a path, whose work can be reused."""
        return vectors - self.normal(self.coordinates(vectors))

    def inverse_hessian(self, moves: Tensor) -> Tensor:
        """``H⁺ v`` for one vector on each path, of shape ``(paths, D)``."""
        return self.normal(self.coordinates(moves[:, None]) / self.eigenvalues[:, None])[:, 0]

    def third(self, left: Tensor, right: Tensor) -> Tensor:
        """``S Σⱼ T[leftⱼ, rightⱼ]``, of shape ``(paths, D)``."""
        return self.push(self.derivatives.third(self.x, left, right))

    def retract(
        self, points: Tensor, tolerance: float, radius: float = math.inf
    ) -> tuple[Tensor, Tensor]:
        """Newton's method from ``points``: where it ends, and which paths reach the manifold.

        ``tolerance`` is against ``1 + ‖x‖``. It starts with this normal space, and takes a new one
        when progress slows. A path that has gone further than ``radius`` is given up.
        """
        frame, reach = self, 1 + points.norm(dim=1)
        previous, is_live = torch.full_like(reach, math.inf), reach.isfinite()
        is_done, is_fresh = torch.zeros_like(is_live), points is frame.x
        slack, gone = _SOLVE_SHARE * tolerance * reach[0].item(), torch.zeros_like(reach)
        for _ in range(_NEWTON_STEPS):
            correction = frame.correction(points, slack)
            lengths = correction.norm(dim=1)
            is_done = is_live & (lengths <= tolerance * reach)
            is_slow = ~(lengths < _GOOD_CONTRACTION * previous)
            if not is_fresh and (is_live & ~is_done & is_slow).any():
                frame = frame.moved(points)
                correction = frame.correction(points, slack)
                lengths = correction.norm(dim=1)
            gone += lengths
            is_live &= (lengths < reach) & (gone <= radius)
            points, is_fresh = torch.where(is_live[:, None], points - correction, points), False
            if (is_done | ~is_live).all():
                break
            previous = lengths
        return points, is_done

    def settled(self, allowed: float) -> "Frame | None":
        """For one point: go to the manifold by Newton's method, and return the frame there, after
        its ``check``. It is ``None`` if the manifold is further away than ``allowed``."""
        if not self.correction(self.x).norm() <= allowed:
            return None
        points, is_done = self.retract(self.x, SETTLED_ROUNDINGS * epsilon(self.x), 2 * allowed)
        if not is_done:
            return None
        frame = self
        has_moved = (points - self.x).norm() > rounding(self.x) * (1 + self.x.norm())
        if has_moved or not self.holds_off_manifold:
            frame = self.moved(points, keeps_rank=False)
        frame.check()
        return frame


class ResidualFrame(Frame):
    """A frame from the Jacobian ``A`` of the residual ``ρ``, for a plain sum of known losses.

    The normal space is spanned by the rows of ``A``. Every solve is ``least_norm``, and the kinds
    of frame differ only in how they apply ``A`` and invert the Gram matrix ``A S Aᵀ``. Values of
    the outputs have the shape ``(paths, M)``.
    """

    @abstractmethod
    def moved(self, points: Tensor, keeps_rank: bool = True) -> "ResidualFrame": ...

    @abstractmethod
    def scaled(self, scales: Tensor) -> "ResidualFrame":
        """The frame at the same point under other scales."""

    @property
    @abstractmethod
    def _own_residual(self) -> Tensor:
        """``ρ`` at ``x``, from the forward pass that ``A`` needs anyway."""

    @abstractmethod
    def image(self, moves: Tensor) -> Tensor:
        """``A v`` for one vector on each path."""

    @abstractmethod
    def _pull_back(self, outputs: Tensor) -> Tensor:
        """``Aᵀ c``."""

    @abstractmethod
    def _solve_gram(
        self, outputs: Tensor, shift: float, atol: float, rtol: float, key: Hashable
    ) -> Tensor:
        """``(A S Aᵀ + shift)⁺ outputs``."""

    @abstractmethod
    def trace_slope(self) -> Tensor:
        """``P S ∇ tr(S H)``, of shape ``(paths, D)``."""

    @property
    @abstractmethod
    def output_axes(self) -> Tensor:
        """The eigenvectors of ``A S Aᵀ``, of shape ``(paths, rank, M)``."""

    @property
    @abstractmethod
    def spectrum(self) -> Tensor | None:
        """For one point, every eigenvalue of ``A S Aᵀ``, descending, if they can be had."""

    @property
    def _spectrum_noise(self) -> float:
        """The rounding of ``spectrum``, against its largest value."""
        return epsilon(self.x)

    def residual(self, points: Tensor) -> Tensor:
        """``ρ`` at each row."""
        if points is self.x:
            return self._own_residual
        return self.derivatives.residuals(points).detach()

    def least_norm(
        self,
        outputs: Tensor,
        shift: float = 0.0,
        *,
        atol: float,
        rtol: float = 0.0,
        key: Hashable = None,
    ) -> Tensor:
        """``S Aᵀ (A S Aᵀ + shift)⁺ outputs``: the shortest move that changes ``ρ`` by ``outputs``.

        A ``shift`` damps it, and is for one path. An iterative solve gets within ``atol``, as a
        length in ``x / √S``, or within ``rtol`` of the move. It starts from the last solution that
        had the same ``key``.
        """
        return self.push(self._pull_back(self._solve_gram(outputs, shift, atol, rtol, key)))

    def correction(self, points: Tensor, tolerance: float = 0.0) -> Tensor:
        residual = self.residual(points)
        return self.least_norm(residual, atol=self.unscaled(tolerance), rtol=_NEWTON_RTOL)

    @cached_property
    def _typical_stretch(self) -> float:
        return 1.0 if self.scales is None else self.scales.median().sqrt().item()

    def unscaled(self, length: float) -> float:
        """About how long a move of ``x`` is in the variables ``x / √S``."""
        return length / self._typical_stretch

    def fits(self, residual: Tensor, reduction: float) -> bool:
        """Whether this residual is at most that share of the one here."""
        floor = epsilon(residual, HALF_THE_DIGITS) * self.derivatives.residual.scale
        return bool(residual.norm() <= reduction * self.residual(self.x).norm() + floor)

    def is_fitted(self, misfit: float = 0.0) -> bool:
        """Whether ``‖ρ‖`` is within this share of the size of the outputs, or within rounding."""
        share = max(misfit, epsilon(self.x, BARELY_RESOLVED))
        return bool(self.residual(self.x).norm() <= share * self.derivatives.residual.scale)

    def firm_rank(self, misfit: float) -> int | None:
        """At an edge of the manifold, with no more than this ``misfit``: how many eigenvalues stay
        clear of zero. Elsewhere it is ``None``."""
        if not self.is_fitted(misfit) or self.spectrum is None:
            return None
        return firm_rank(self.spectrum, self._spectrum_noise)

    def with_full_rank(self) -> "ResidualFrame":
        """The frame here in which every direction that is resolved at all counts as normal."""
        return self

    def check(self) -> None:
        if not self.is_fitted():
            misfit = self.residual(self.x).norm().item()
            raise AssumptionError(
                f"The data cannot be fitted: the loss stops about {misfit**2 / 2:.3g} above "
                "its floor. Equal inputs may have different targets, or the model may be too "
                "small. The limit needs every example to be fitted."
            )


def compensation(frame: Frame, tangents: Tensor) -> Tensor:
    """``−½ H⁺ T[PΣP]``, where ``PΣP`` is the sum of the outer products of the ``tangents``."""
    return -0.5 * frame.inverse_hessian(frame.third(tangents, tangents))


def mixed_and_regularization(frame: Frame, rows: Tensor) -> tuple[Tensor, Tensor]:
    """The two tangent terms, for the moves ``rows`` whose outer products add up to ``S Σ S``."""
    coordinates = frame.coordinates(rows)
    tangents, mixed = rows - frame.normal(coordinates), torch.zeros_like(frame.x)
    if not is_negligible(tangents, rows):
        inverted = frame.normal(coordinates / frame.eigenvalues[:, None])
        mixed = frame.third(inverted, tangents)
    terms = torch.stack([-mixed, -0.5 * lyapunov_third(frame, coordinates.mT @ coordinates)], 1)
    mixed, regularization = frame.tangent(terms).unbind(1)
    return mixed, regularization


def lyapunov_third(frame: Frame, covariance: Tensor) -> Tensor:
    """``T[X]``, where ``HX + XH`` is a covariance in coordinates, ``(paths, rank, rank)``."""
    solution = covariance / (frame.eigenvalues[:, :, None] + frame.eigenvalues[:, None])
    weights, axes = torch.linalg.eigh(solution.nan_to_num())
    # Noise of low rank gives a solution of low numerical rank, and so few derivatives.
    floor = epsilon(weights, DISPENSABLE) * weights.abs().sum(1, keepdim=True)
    kept = (weights.abs() > floor).any(0)
    return weighted_third(frame, axes.mT[:, kept], weights[:, kept])


def weighted_third(frame: Frame, axes: Tensor, weights: Tensor) -> Tensor:
    """``Σⱼ weightⱼ T[uⱼ, uⱼ]``, for normal vectors ``u`` whose coordinates are the ``axes``."""
    total, count = torch.zeros_like(frame.x), axes.shape[1]
    step = max(1, _DIRECTION_NUMBERS // frame.x.numel())
    with progress("third derivatives", count) as bar:
        for start in range(0, count, step):
            block = slice(start, start + step)
            directions = frame.normal(axes[:, block])
            total += frame.third(directions, directions * weights[:, block, None])
            bar.update(directions.shape[1])
    return total
