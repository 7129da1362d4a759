"""The tangent and normal spaces of the manifold at some points, and the way back onto it."""

import math
from abc import ABC, abstractmethod
from collections.abc import Hashable
from functools import cached_property
from typing import Self

import torch
from torch import Tensor

from .derivatives import Derivatives
from .errors import AssumptionError, NoGapError
from .linearisation import Linearisation
from .precision import (
    BARELY_RESOLVED,
    HALF_THE_DIGITS,
    MINIMUM_GAP,
    NEWTON_ROUNDINGS,
    SETTLED_ROUNDINGS,
    epsilon,
    firm_rank,
    numerical_rank,
)

_NEWTON_STEPS = 20
# Newton's steps with an old normal space have to shrink by this, or a new one is cheaper.
_GOOD_CONTRACTION = 0.2
_SOLVE_SHARE = 0.3  # of the tolerance


class Frame(ABC):
    """``H = U diag(λ) Uᵀ`` at each row of ``x``, where ``U`` spans the normal space.

    Vectors come in stacks of shape ``(paths, j, D)``, and coordinates as ``(paths, j, rank)``.

    With ``scales``, a positive diagonal ``S``, all is as for plain SGD in the variables
    ``x / √S``: the eigenvalues are those of ``√S H √S``, and the projector is oblique. Vectors are
    still moves of ``x`` itself, and ``push`` makes such a move of a gradient.
    """

    # Whether a frame a little off the manifold is a smooth continuation of those on it.
    holds_off_manifold = True

    def __init__(self, derivatives: Derivatives, x: Tensor, scales: Tensor | None) -> None:
        self.derivatives, self.x, self.scales = derivatives, x, scales

    @cached_property
    def linearisation(self) -> Linearisation:
        """At the first path, for a loss that has a residual."""
        return Linearisation(self.derivatives, self.x[0])

    def push(self, gradients: Tensor) -> Tensor:
        """``S g``."""
        return gradients if self.scales is None else gradients * self.scales

    @cached_property
    def _stretch(self) -> float:
        return 1.0 if self.scales is None else self.scales.median().sqrt().item()

    def unscaled(self, length: float) -> float:
        """About how long a move of ``x`` is in the variables ``x / √S``."""
        return length / self._stretch

    def third(self, left: Tensor, right: Tensor) -> Tensor:
        """``S Σⱼ T[leftⱼ, rightⱼ]``."""
        return self.push(self.derivatives.third(self.x, left, right))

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
    def correction(self, points: Tensor, tolerance: float = 0.0) -> Tensor:
        """Newton's step from nearby ``points`` back to the manifold, along this normal space.
        An iterative solve may be off by ``tolerance``."""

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

    def top_eigenvalue(self) -> float:
        """At the first path, and perhaps only roughly."""
        return self.eigenvalues[0, :1].sum().item()

    def has_gained_rank(self) -> bool:
        """For one point that Newton's method has returned: whether a misfit is left beside the
        normal space."""
        return False

    def is_regular(self) -> Tensor:
        """For each path, whether the normal space still stands apart from the tangent space."""
        return self.x.isfinite().all(1)

    def tangent(self, vectors: Tensor, like: Hashable = None) -> Tensor:
        """``P v``. An iterative solve starts from the last one along the path that was ``like``."""
        return vectors - self.normal(self.coordinates(vectors))

    def retract(
        self, points: Tensor, tolerance: float, radius: float = math.inf
    ) -> tuple[Tensor, Tensor]:
        """Newton's method from ``points``: where it ends, and which paths reach the manifold.

        It starts with this normal space, and takes a new one when progress slows. A path
        that has gone further than ``radius`` is given up.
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

    def settled(self, allowed: float) -> Self | None:
        """For one point: the checked frame on the manifold, if that is within ``allowed``."""
        if not self.correction(self.x).norm() <= allowed:
            return None
        points, is_done = self.retract(self.x, SETTLED_ROUNDINGS * epsilon(self.x), 2 * allowed)
        if not is_done:
            return None
        shift = (points - self.x).norm()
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
    def scaled(self, scales: Tensor) -> Self:
        """The frame at the same point under other scales."""

    @abstractmethod
    def image(self, v: Tensor) -> Tensor:
        """``A v`` at the first path."""

    @abstractmethod
    def least_norm(
        self, outputs: Tensor, goal: float, shift: float = 0.0, like: Hashable = None
    ) -> Tensor:
        """``S Aᵀ (A S Aᵀ + shift)⁺ outputs`` at the first path. An iterative solve gets within
        about ``goal``, as a length in ``x / √S``."""

    @abstractmethod
    def trace_slope(self) -> Tensor:
        """``P S ∇ tr(S H)`` for each path. On the manifold ``H = Aᵀ A``."""

    def fits(self, residual: Tensor, reduction: float) -> bool:
        """Whether this residual is at most that share of the one here."""
        floor = epsilon(residual, HALF_THE_DIGITS) * self.derivatives.residual.scale
        return bool(residual.norm() <= reduction * self.residual(self.x).norm() + floor)

    @property
    @abstractmethod
    def spectrum(self) -> Tensor | None:
        """For one point, every eigenvalue of ``A S Aᵀ``, descending, if they can be had."""

    def firm_rank(self, misfit: float) -> int | None:
        """At an edge of the manifold, with no more than this ``misfit``: how many eigenvalues stay
        clear of zero."""
        if not self.is_fitted(misfit) or self.spectrum is None:
            return None
        return firm_rank(self.spectrum, self._spectrum_noise)

    @property
    def _spectrum_noise(self) -> float:
        return epsilon(self.x)

    def unranked(self) -> Self:
        """The frame here in which every direction that is resolved at all counts as normal."""
        return self

    def is_fitted(self, misfit: float = 0.0) -> bool:
        """To this share of the size of the outputs, or as well as can be told."""
        share = max(misfit, epsilon(self.x, BARELY_RESOLVED))
        return bool(self.residual(self.x).norm() <= share * self.derivatives.residual.scale)

    def check(self) -> None:
        if not self.is_fitted():
            misfit = self.residual(self.x).norm().item()
            raise AssumptionError(
                f"The data cannot be fitted: the loss stops about {misfit**2 / 2:.3g} above "
                "its floor. Equal inputs may have different targets, or the model may be too "
                "small. The limit needs every example to be fitted."
            )


def require_gap(eigenvalues: Tensor, noise: float) -> None:
    """For descending ``eigenvalues``, whose rounding is ``noise`` times the largest."""
    rank, gap = numerical_rank(eigenvalues, noise)
    if not (rank and gap >= MINIMUM_GAP):
        raise NoGapError
