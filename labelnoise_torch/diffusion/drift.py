"""The coefficients of the limit, for gradient noise of covariance ``Σ = σ σᵀ``:

    dY = P S σ dW + (compensation + mixed + regularization + extra) dt

The first three terms are ``½ ∂²Φ[Σ]``, whose formulas are in ``manifold/frame.py``. ``S`` holds the
optimizer's scales, and ``extra`` is the tangent part of weight decay and of the user's own drift.
Each is found for all the paths of a frame, and has the shape ``(paths, D)``.
"""

from collections.abc import Callable
from dataclasses import dataclass, field

import torch
from torch import Tensor

from ..manifold import (
    AssumptionError,
    Frame,
    Geometry,
    compensation,
    is_negligible,
    lyapunov_third,
    mixed_and_regularization,
    weighted_third,
)
from ..support.failures import users_code
from ..support.memory import require
from ..support.randomness import generator_for, normal, signs
from .step_rule import StepRule

PointFunction = Callable[[Tensor], Tensor]

# Up to this many parameters, the isotropic compensation sums over every tangent direction.
_EXACT_TANGENTS = 4096
# Beyond, it is sampled in groups, whose scatter gives its error.
_GROUPS, _PROBES_IN_GROUP = 16, 16


@dataclass(frozen=True)
class Drift:
    """The drift of the limit, term by term. Each is a flat tensor, and ``total`` is their sum.

    Attributes:
        compensation: At right angles to the manifold: it keeps the path on it where it curves.
        mixed: From the correlation between the noise along the manifold and the noise across it.
        regularization: From the noise across the manifold: the implicit regulariser. For Adam, it
            includes what the response of ``v`` to that noise adds.
        extra: The part of ``extra_drift`` and of the optimizer's weight decay along the manifold.
        stderr: The standard error of ``total``, in norm. It is zero unless a term is sampled:
            ``compensation`` for isotropic noise on more than 4,096 parameters, and
            ``regularization`` for Adam on many outputs.

    >>> import labelnoise_torch as ln
    >>> circle = ln.Objective.from_function(lambda x: (x @ x - 1) ** 2, torch.tensor([0.6, 0.8]))
    >>> drift = ln.LimitingDiffusion(circle, ln.IsotropicNoise(1)).drift()
    >>> drift
    drift of norm 0.5 ± 0
    >>> drift.compensation
    tensor([-0.3000, -0.4000])
    """

    compensation: Tensor
    mixed: Tensor
    regularization: Tensor
    extra: Tensor
    stderr: float = 0.0

    @property
    def total(self) -> Tensor:
        """The whole drift."""
        return self.compensation + self.mixed + self.regularization + self.extra

    def __repr__(self) -> str:
        return f"drift of norm {self.total.norm():.4g} ± {self.stderr:.2g}"


class NotFiniteError(AssumptionError, FloatingPointError):
    """A coefficient is NaN or infinite."""


def _finite(values: Tensor, what: str, fix: str) -> Tensor:
    if not values.sum().isfinite():
        raise NotFiniteError(f"{what} is NaN or infinite at a point on the manifold. {fix}")
    return values


def _finite_drift(drift: Tensor) -> Tensor:
    fix = (
        "Check the factor of a CovarianceNoise, and the model for a root or a norm at zero, whose "
        "derivatives are not finite."
    )
    return _finite(drift, "The drift", fix)


def at_each_row(function: PointFunction, dtype: torch.dtype) -> PointFunction:
    """A user's function of one point, for ``(paths, D)``. It is called in the ``dtype`` that it was
    written for, and on all rows at once if it allows that."""
    can_vectorise = True

    @torch.enable_grad()
    def on_rows(x: Tensor) -> Tensor:
        nonlocal can_vectorise
        points = x.to(dtype)
        with users_code:
            if len(x) > 1 and can_vectorise:
                try:
                    return torch.func.vmap(function)(points).detach().to(x)
                except (RuntimeError, TypeError):
                    can_vectorise = False
            return torch.stack([function(point) for point in points]).detach().to(x)

    return on_rows


@dataclass(eq=False)
class Dynamics:
    """The limit without noise, where only ``extra`` moves. Each noise overrides what it adds."""

    rule: StepRule
    extra_drift: PointFunction | None  # of all the rows of a frame

    stderr = 0.0  # of the terms that were sampled last, in norm
    may_turn_random = False  # whether ``is_random`` depends on the point

    def tangent_drifts(self, frame: Frame) -> tuple[Tensor, Tensor]:
        """The mixed and the regularization term."""
        return torch.zeros_like(frame.x), torch.zeros_like(frame.x)

    def compensation(self, frame: Frame) -> Tensor:
        """The normal term."""
        return torch.zeros_like(frame.x)

    def is_random(self, frame: Frame) -> bool:
        """Whether the noise has a part along the manifold."""
        return False

    def draw(self, frame: Frame, generator: torch.Generator) -> Tensor:
        """Standard normal numbers for the ``m`` columns of ``σ``, of shape ``(paths, 1, m)``."""
        return normal((len(frame.x), 1, frame.x.shape[1]), frame.x, generator)

    def tangent_noise(self, frame: Frame, draw: Tensor) -> Tensor:
        """``P S σ draw``."""
        return torch.zeros_like(frame.x)

    def first_scales(self, geometry: Geometry) -> Tensor | None:
        """``S`` on the way to the manifold."""
        return self.rule.scales()

    def first_frame(self, frame: Frame) -> Frame:
        """The frame in which a path starts, given that in which the way to the manifold ends."""
        return frame

    def _extra(self, frame: Frame) -> Tensor | None:
        total = self.rule.decay(frame.x, frame.scales) if self.rule.has_decay else None
        if self.extra_drift is not None:
            given = self.extra_drift(frame.x)
            if given.shape != frame.x.shape:
                raise ValueError(
                    f"extra_drift(x) must have the shape of x, {tuple(frame.x.shape[1:])}, "
                    f"got {tuple(given.shape[1:])}."
                )
            _finite(given, "extra_drift(x)", "Check it for a division by zero or a root.")
            total = given if total is None else total + given
        return None if total is None else frame.tangent(total[:, None], key="extra")[:, 0]

    def velocity(self, frame: Frame) -> Tensor:
        """The tangent drift. Returning to the manifold after each step supplies the rest."""
        mixed, regularization = self.tangent_drifts(frame)
        total, extra = mixed + regularization, self._extra(frame)
        return _finite_drift(total if extra is None else total + extra)

    def drift(self, frame: Frame, dtype: torch.dtype) -> Drift:
        """At the first path."""
        mixed, regularization = self.tangent_drifts(frame)
        extra = self._extra(frame)
        terms = {
            "compensation": self.compensation(frame),
            "mixed": mixed,
            "regularization": regularization,
            "extra": torch.zeros_like(mixed) if extra is None else extra,
        }
        firsts = {name: _finite_drift(term)[0].to(dtype) for name, term in terms.items()}
        return Drift(**firsts, stderr=self.stderr)


@dataclass(eq=False)
class IsotropicDynamics(Dynamics):
    """``Σ = std² I``. Without scales nothing is mixed, and the regularization is
    ``−(std² / 4) P ∇ ln pdet H``, where ``pdet`` is the product of the eigenvalues that are not
    zero. Under scales, the noise is not the same in all directions."""

    std: float

    def tangent_drifts(self, frame: Frame) -> tuple[Tensor, Tensor]:
        paths, rank = frame.eigenvalues.shape
        axes = torch.eye(rank, device="cpu").to(frame.x).expand(paths, -1, -1)
        if frame.scales is None:
            slope = frame.tangent(weighted_third(frame, axes, 1 / frame.eigenvalues)[:, None])[:, 0]
            return torch.zeros_like(slope), -0.25 * self.std**2 * slope
        fix = "Use fewer examples, or one learning rate."
        require(4 * rank * frame.x.numel(), frame.x, "Isotropic noise under several rates", fix)
        basis = frame.normal(axes)
        mixed = frame.third(basis / frame.eigenvalues[..., None], frame.tangent(frame.push(basis)))
        slope = lyapunov_third(frame, frame.coordinates(frame.push(basis)))
        terms = self.std**2 * frame.tangent(torch.stack([-mixed, -0.5 * slope], 1))
        return terms[:, 0], terms[:, 1]

    def compensation(self, frame: Frame) -> Tensor:
        x, size = frame.x, frame.x.shape[1]

        def along(directions: Tensor) -> Tensor:
            return self.std**2 * compensation(frame, frame.tangent(frame.push(directions)))

        if size <= _EXACT_TANGENTS:
            return along(torch.eye(size, device="cpu").to(x)[None])
        generator, shape = generator_for(x.device, "compensation"), (1, _PROBES_IN_GROUP, size)
        samples = torch.stack([along(signs(shape, x, generator)) for _ in range(_GROUPS)])
        samples /= _PROBES_IN_GROUP
        self.stderr = (samples.var(0).sum() / _GROUPS).sqrt().item()
        return samples.mean(0)

    def is_random(self, frame: Frame) -> bool:
        return True

    def tangent_noise(self, frame: Frame, draw: Tensor) -> Tensor:
        return self.std * frame.tangent(frame.push(draw))[:, 0]


@dataclass(eq=False)
class CovarianceDynamics(Dynamics):
    """``Σ = σ σᵀ`` for the user's own factor ``σ(x)``."""

    factor: PointFunction  # from (paths, D) to (paths, D, m)
    dtype: torch.dtype  # in which the user computes it
    _latest: tuple[Frame, Tensor] | None = field(default=None, init=False)

    may_turn_random = True

    def _rows(self, frame: Frame) -> Tensor:
        """``(S σ)ᵀ``, of shape ``(paths, m, D)``."""
        if self._latest is None or self._latest[0] is not frame:
            self._latest = frame, frame.push(self.factor(frame.x).mT)
        return self._latest[1]

    def tangent_drifts(self, frame: Frame) -> tuple[Tensor, Tensor]:
        return mixed_and_regularization(frame, self._rows(frame))

    def compensation(self, frame: Frame) -> Tensor:
        return compensation(frame, frame.tangent(self._rows(frame)))

    def is_random(self, frame: Frame) -> bool:
        rows = self._rows(frame)
        # The user's factor has the rounding of the user's dtype.
        return not is_negligible(frame.tangent(rows).to(self.dtype), rows)

    def draw(self, frame: Frame, generator: torch.Generator) -> Tensor:
        return normal((len(frame.x), 1, self._rows(frame).shape[1]), frame.x, generator)

    def tangent_noise(self, frame: Frame, draw: Tensor) -> Tensor:
        return frame.tangent(draw @ self._rows(frame))[:, 0]
