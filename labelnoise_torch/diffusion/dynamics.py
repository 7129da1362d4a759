"""The coefficients of the limiting diffusion, for each kind of noise."""

from collections.abc import Callable
from dataclasses import dataclass

import torch
from torch import Tensor

from ..noise import CovarianceNoise, IsotropicNoise, LabelNoise, Noise, factor_at
from ..support.randomness import generator_for, normal, signs
from .dense import JacobianFrame
from .frame import Frame, is_negligible
from .label_covariance import LabelCovariance
from .landscape import Landscape
from .network import NetworkFrame

# Up to this many parameters, the isotropic compensation sums over every tangent direction.
_EXACT_TANGENTS = 4096
_TANGENT_PROBES = 256


@dataclass(frozen=True)
class Drift:
    """The drift of the limit, term by term.

    Attributes:
        compensation: Purely normal: it keeps the tangent noise on the manifold.
        mixed: From the correlation of tangent and normal noise.
        regularization: From normal noise: the implicit regulariser.
        extra: The tangent part of ``extra_drift``.
        stderr: The error of ``compensation``, in norm. It is zero but for isotropic noise on more
            than 4,096 parameters, where that term is sampled.
    """

    compensation: Tensor
    mixed: Tensor
    regularization: Tensor
    extra: Tensor
    stderr: float = 0.0

    @property
    def total(self) -> Tensor:
        return self.compensation + self.mixed + self.regularization + self.extra


class Dynamics:
    """``dY = P σ dW + drift dt``, for all the paths of a frame."""

    def __init__(
        self,
        noise: Noise | None,
        landscape: Landscape,
        x: Tensor,
        batch_size: float,
        extra_drift: Callable[[Tensor], Tensor] | None,
        user_dtype: torch.dtype,
    ) -> None:
        self._noise, self._extra_drift, self._user_dtype = noise, extra_drift, user_dtype
        self._can_vectorise = True
        self._rows: tuple[Frame, Tensor] | None = None
        if isinstance(noise, LabelNoise):
            self._labels = LabelCovariance(landscape, x, batch_size)

    def _for_each_path(self, function: Callable[[Tensor], Tensor], x: Tensor) -> Tensor:
        """Call a user's function in the dtype that it was written for, on all paths if it can."""
        points = x.to(self._user_dtype)
        with torch.enable_grad():
            if len(x) > 1 and self._can_vectorise:
                try:
                    return torch.func.vmap(function)(points).detach().to(x)
                except (RuntimeError, TypeError):
                    self._can_vectorise = False
            return torch.stack([function(point) for point in points]).detach().to(x)

    def _factor_rows(self, frame: Frame) -> Tensor:
        noise = self._noise
        assert isinstance(noise, CovarianceNoise)
        if self._rows is None or self._rows[0] is not frame:
            self._rows = frame, self._for_each_path(lambda x: factor_at(noise, x), frame.x).mT
        return self._rows[1]

    def _extra(self, frame: Frame) -> Tensor:
        if self._extra_drift is None:
            return torch.zeros_like(frame.x)
        extra = self._for_each_path(self._extra_drift, frame.x)
        if extra.shape != frame.x.shape:
            raise ValueError(
                f"extra_drift(x) must have the shape of x, {tuple(frame.x.shape[1:])}, "
                f"got {tuple(extra.shape[1:])}."
            )
        return frame.tangent(extra[:, None])[:, 0]

    def _mixed_and_regularization(self, frame: Frame) -> tuple[Tensor, Tensor]:
        noise, zero = self._noise, torch.zeros_like(frame.x)
        if isinstance(noise, CovarianceNoise):
            return frame.tangent_drifts(self._factor_rows(frame))
        if isinstance(noise, IsotropicNoise):
            return zero, noise.std**2 * frame.isotropic_drift()
        if noise is None:
            return zero, zero
        if self._labels.constant is not None:
            return zero, self._labels.constant * frame.label_drift()
        assert isinstance(frame, JacobianFrame | NetworkFrame)
        factor = frame.eigenvalues.sqrt()[..., None] * (frame.output_axes @ self._labels.factor)
        return zero, frame.normal_drift(factor @ factor.mT)

    def velocity(self, frame: Frame) -> Tensor:
        """The tangent drift. Returning to the manifold after each step supplies the rest."""
        mixed, regularization = self._mixed_and_regularization(frame)
        return mixed + regularization + self._extra(frame)

    def is_random(self, frame: Frame) -> bool:
        if not isinstance(self._noise, CovarianceNoise):
            return isinstance(self._noise, IsotropicNoise)
        rows = self._factor_rows(frame)
        # The user's factor has the rounding of the user's dtype.
        return not is_negligible(frame.tangent(rows).to(self._user_dtype), rows)

    def draw(self, frame: Frame, generator: torch.Generator) -> Tensor:
        is_correlated = isinstance(self._noise, CovarianceNoise)
        count = self._factor_rows(frame).shape[1] if is_correlated else frame.x.shape[1]
        return normal((len(frame.x), 1, count), frame.x, generator)

    def kick(self, frame: Frame, draw: Tensor) -> Tensor:
        """``P σ draw``."""
        if isinstance(self._noise, IsotropicNoise):
            return self._noise.std * frame.tangent(draw)[:, 0]
        return frame.tangent(draw @ self._factor_rows(frame))[:, 0]

    def drift(self, frame: Frame) -> Drift:
        compensation, stderr = torch.zeros_like(frame.x), 0.0
        terms = *self._mixed_and_regularization(frame), self._extra(frame)
        if isinstance(self._noise, CovarianceNoise):
            compensation = frame.compensation(frame.tangent(self._factor_rows(frame)))
        elif isinstance(self._noise, IsotropicNoise):
            compensation, stderr = _isotropic_compensation(frame)
            compensation, stderr = (self._noise.std**2 * v for v in (compensation, stderr))  # type: ignore[assignment]
        first, mixed, regularization, extra = (
            t[0].to(self._user_dtype) for t in (compensation, *terms)
        )
        return Drift(first, mixed, regularization, extra, stderr)


def _isotropic_compensation(frame: Frame) -> tuple[Tensor, float]:
    """``−½ H⁺ T[P]``, and its standard error."""
    x, size = frame.x, frame.x.shape[1]
    if size <= _EXACT_TANGENTS:
        return frame.compensation(frame.tangent(torch.eye(size).to(x)[None])), 0.0
    generator, group = generator_for(x.device, "compensation"), _TANGENT_PROBES // 16
    samples = torch.stack(
        [
            frame.compensation(frame.tangent(signs((1, group, size), x, generator))) / group
            for _ in range(16)
        ]
    )
    return samples.mean(0), (samples.var(0).sum() / len(samples)).sqrt().item()
