"""What each kind of noise brings to the limit, for all the paths of a frame."""

from collections.abc import Callable
from typing import cast

import torch
from torch import Tensor

from ..manifold import (
    Derivatives,
    Frame,
    ResidualFrame,
    compensation,
    is_negligible,
    mixed_and_regularization,
)
from ..noise import CovarianceNoise, IsotropicNoise, LabelNoise, Noise, factor_at
from ..support.randomness import normal
from .drift import isotropic_compensation, isotropic_drifts, label_drift, output_noise_drift
from .label_covariance import LabelCovariance


class UserFunction:
    """A user's function of one point, called in the dtype that it was written for."""

    def __init__(self, function: Callable[[Tensor], Tensor], dtype: torch.dtype) -> None:
        self._function, self.dtype, self._can_vectorise = function, dtype, True

    def __call__(self, x: Tensor) -> Tensor:
        """At each row, and at all of them at once if the function allows it."""
        points = x.to(self.dtype)
        with torch.enable_grad():
            if len(x) > 1 and self._can_vectorise:
                try:
                    return torch.func.vmap(self._function)(points).detach().to(x)
                except (RuntimeError, TypeError):
                    self._can_vectorise = False
            return torch.stack([self._function(point) for point in points]).detach().to(x)


class NoiseModel:
    """No noise at all. Each kind overrides what it adds."""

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
        return normal((len(frame.x), 1, frame.x.shape[1]), frame.x, generator)

    def kick(self, frame: Frame, draw: Tensor) -> Tensor:
        """``P S σ draw``, where ``Σ = σ σᵀ``."""
        return torch.zeros_like(frame.x)


class LabelModel(NoiseModel):
    def __init__(self, covariance: LabelCovariance) -> None:
        self._covariance = covariance

    def tangent_drifts(self, frame: Frame) -> tuple[Tensor, Tensor]:
        frame = cast(ResidualFrame, frame)  # LabelCovariance has refused any other loss
        if self._covariance.constant is None:
            return torch.zeros_like(frame.x), output_noise_drift(frame, self._covariance.factor)
        return torch.zeros_like(frame.x), self._covariance.constant * label_drift(frame)


class IsotropicModel(NoiseModel):
    def __init__(self, std: float) -> None:
        self._std = std

    def tangent_drifts(self, frame: Frame) -> tuple[Tensor, Tensor]:
        mixed, regularization = isotropic_drifts(frame)
        return self._std**2 * mixed, self._std**2 * regularization

    def compensation(self, frame: Frame) -> Tensor:
        term, stderr = isotropic_compensation(frame)
        self.stderr = self._std**2 * stderr
        return self._std**2 * term

    def is_random(self, frame: Frame) -> bool:
        return True

    def kick(self, frame: Frame, draw: Tensor) -> Tensor:
        return self._std * frame.tangent(frame.push(draw))[:, 0]


class CovarianceModel(NoiseModel):
    may_turn_random = True

    def __init__(self, factor: UserFunction) -> None:
        self._factor = factor
        self._latest: tuple[Frame, Tensor] | None = None

    def _rows(self, frame: Frame) -> Tensor:
        if self._latest is None or self._latest[0] is not frame:
            self._latest = frame, frame.push(self._factor(frame.x).mT)
        return self._latest[1]

    def tangent_drifts(self, frame: Frame) -> tuple[Tensor, Tensor]:
        return mixed_and_regularization(frame, self._rows(frame))

    def compensation(self, frame: Frame) -> Tensor:
        return compensation(frame, frame.tangent(self._rows(frame)))

    def is_random(self, frame: Frame) -> bool:
        rows = self._rows(frame)
        # The user's factor has the rounding of the user's dtype.
        return not is_negligible(frame.tangent(rows).to(self._factor.dtype), rows)

    def draw(self, frame: Frame, generator: torch.Generator) -> Tensor:
        return normal((len(frame.x), 1, self._rows(frame).shape[1]), frame.x, generator)

    def kick(self, frame: Frame, draw: Tensor) -> Tensor:
        return frame.tangent(draw @ self._rows(frame))[:, 0]


def model_of(
    noise: Noise | None, derivatives: Derivatives, x: Tensor, batch_size: float, dtype: torch.dtype
) -> NoiseModel:
    match noise:
        case LabelNoise():
            return LabelModel(LabelCovariance(derivatives, x, batch_size))
        case IsotropicNoise():
            return IsotropicModel(noise.std)
        case CovarianceNoise():
            return CovarianceModel(UserFunction(lambda point: factor_at(noise, point), dtype))
    return NoiseModel()
