"""The coefficients of the limit: those of its noise, weight decay, and the user's extra drift."""

import torch
from torch import Tensor

from ..manifold import AssumptionError, Frame
from .drift import Drift
from .noise_models import NoiseModel, UserFunction
from .step_rule import StepRule


class NotFiniteError(AssumptionError, FloatingPointError):
    """A coefficient is NaN or infinite."""


def require_finite(values: Tensor, what: str, fix: str) -> Tensor:
    if not values.sum().isfinite():
        raise NotFiniteError(f"{what} is NaN or infinite at a point on the manifold. {fix}")
    return values


class Dynamics:
    """``dY = P S σ dW + drift dt``, for all the paths of a frame."""

    def __init__(self, noise: NoiseModel, rule: StepRule, extra_drift: UserFunction | None) -> None:
        self.noise, self._rule, self._extra_drift = noise, rule, extra_drift

    def _given(self, x: Tensor) -> Tensor:
        assert self._extra_drift is not None
        extra = self._extra_drift(x)
        if extra.shape != x.shape:
            raise ValueError(
                f"extra_drift(x) must have the shape of x, {tuple(x.shape[1:])}, "
                f"got {tuple(extra.shape[1:])}."
            )
        return require_finite(extra, "extra_drift(x)", "Check it for a division by zero or a root.")

    def _extra(self, frame: Frame) -> list[Tensor]:
        terms = [self._rule.decay(frame.x, frame.scales)] if self._rule.has_decay else []
        terms += [] if self._extra_drift is None else [self._given(frame.x)]
        if not terms:
            return []
        return [frame.tangent(sum(terms[1:], terms[0])[:, None], like="extra")[:, 0]]

    def velocity(self, frame: Frame) -> Tensor:
        """The tangent drift. Returning to the manifold after each step supplies the rest."""
        mixed, regularization = self.noise.tangent_drifts(frame)
        return _checked(sum(self._extra(frame), mixed + regularization))

    def drift(self, frame: Frame, dtype: torch.dtype) -> Drift:
        """At the first path."""
        mixed, regularization = self.noise.tangent_drifts(frame)
        extra = sum(self._extra(frame), torch.zeros_like(mixed))
        terms = self.noise.compensation(frame), mixed, regularization, extra
        return Drift(*(_checked(term)[0].to(dtype) for term in terms), self.noise.stderr)  # type: ignore[call-arg,arg-type]


def _checked(drift: Tensor) -> Tensor:
    fix = (
        "Check the factor of a CovarianceNoise, and the model for a root or a norm at zero, whose "
        "derivatives are not finite."
    )
    return require_finite(drift, "The drift", fix)
