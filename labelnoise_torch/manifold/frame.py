"""The tangent and normal spaces of the manifold at some points, and the way back onto it."""

import math
from abc import ABC, abstractmethod
from typing import Self

import torch
from torch import Tensor

from .derivatives import Derivatives
from .errors import AssumptionError
from .precision import (
    BARELY_RESOLVED,
    HALF_THE_DIGITS,
    MINIMUM_GAP,
    NEWTON_ROUNDINGS,
    SETTLED_ROUNDINGS,
    epsilon,
)

_NEWTON_STEPS = 20
# Newton's steps with an old normal space have to shrink by this, or a new one is cheaper.
_GOOD_CONTRACTION = 0.2


class Frame(ABC):
    """``H = U diag(λ) Uᵀ`` at each row of ``x``, where ``U`` spans the normal space.

    Vectors come in stacks of shape ``(paths, j, D)``, and coordinates as ``(paths, j, rank)``.
    """

    # Whether a frame a little off the manifold is a smooth continuation of those on it.
    holds_off_manifold = True

    def __init__(self, derivatives: Derivatives, x: Tensor) -> None:
        self.derivatives, self.x = derivatives, x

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
    def moved(self, points: Tensor) -> Self:
        """The frame of the same rank at other points."""

    @abstractmethod
    def afresh(self, points: Tensor) -> Self:
        """The frame at one other point, with its rank found anew."""

    @abstractmethod
    def check(self) -> None:
        """For one point on the manifold: raise unless that is a manifold as the theory needs."""

    @property
    def paths_at_once(self) -> int:
        """How many points a frame of this kind can hold in the working memory."""
        return self.derivatives.chunk(self.derivatives.outputs or self.derivatives.size)

    @property
    def has_cheap_eigenvalues(self) -> bool:
        return True

    def is_regular(self) -> Tensor:
        """For each path, whether the normal space still stands apart from the tangent space."""
        return self.x.isfinite().all(1)

    def tangent(self, vectors: Tensor) -> Tensor:
        """``P v``."""
        return vectors - self.normal(self.coordinates(vectors))

    def retract(self, points: Tensor, tolerance: float) -> tuple[Tensor, Tensor]:
        """Newton's method from ``points``: where it ends, and which paths reach the manifold.

        It starts with this normal space, and takes a new one when progress slows.
        """
        frame, reach = self, 1 + points.norm(dim=1)
        previous, is_live = torch.full_like(reach, math.inf), reach.isfinite()
        is_done, is_fresh = torch.zeros_like(is_live), points is frame.x
        for _ in range(_NEWTON_STEPS):
            correction = frame.correction(points)
            lengths = correction.norm(dim=1)
            is_done = is_live & (lengths <= tolerance * reach)
            is_slow = ~(lengths < _GOOD_CONTRACTION * previous)
            if not is_fresh and (is_live & ~is_done & is_slow).any():
                frame = frame.moved(points)
                correction = frame.correction(points)
                lengths = correction.norm(dim=1)
            is_live &= lengths < reach
            points, is_fresh = torch.where(is_live[:, None], points - correction, points), False
            if (is_done | ~is_live).all():
                break
            previous = lengths
        return points, is_done

    def settled(self, allowed: float) -> Self | None:
        """For one point: the checked frame on the manifold, if that is within ``allowed``."""
        if not self.correction(self.x).norm() <= allowed:
            return None
        points, is_done = self.retract(self.x, SETTLED_ROUNDINGS * epsilon(self.x))
        shift = (points - self.x).norm()
        if not is_done or shift > 2 * allowed:
            return None
        has_moved = shift > NEWTON_ROUNDINGS * epsilon(self.x) * (1 + self.x.norm())
        frame = self.afresh(points) if has_moved or not self.holds_off_manifold else self
        frame.check()
        return frame


class ResidualFrame(Frame):
    """A frame from the Jacobian ``A`` of the residual, for a plain sum of known losses."""

    @property
    @abstractmethod
    def output_axes(self) -> Tensor:
        """The left singular vectors of ``A``, of shape ``(paths, rank, outputs)``."""

    @abstractmethod
    def residual(self, points: Tensor) -> Tensor:
        """``ρ`` at each row."""

    @abstractmethod
    def trace_slope(self) -> Tensor:
        """``P ∇ tr H`` for each path. On the manifold ``tr H = ‖A‖²``."""

    def fits(self, points: Tensor, reduction: float) -> bool:
        """Whether the residual at ``points`` is at most this share of the one here."""
        floor = epsilon(points, HALF_THE_DIGITS) * self.derivatives.residual.scale
        return bool(
            self.residual(points).norm() <= reduction * self.residual(self.x).norm() + floor
        )

    def check(self) -> None:
        misfit = self.residual(self.x).norm().item()
        if misfit > epsilon(self.x, BARELY_RESOLVED) * self.derivatives.residual.scale:
            raise AssumptionError(
                f"The data cannot be fitted: the loss stops about {misfit**2 / 2:.3g} above "
                "its floor. Equal inputs may have different targets, or the model may be too "
                "small. The limit needs every example to be fitted."
            )


def require_gap(rank: int, gap: float) -> None:
    if not (rank and gap >= MINIMUM_GAP):
        raise AssumptionError(
            "The Hessian has no spectral gap: its eigenvalues fade into rounding error, so the "
            "tangent space is not defined. Examples may be nearly equal, or the minimum flat."
        )
