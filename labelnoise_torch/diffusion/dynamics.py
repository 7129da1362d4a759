"""The coefficients of the limit: those of its noise, and the user's extra drift."""

import torch
from torch import Tensor

from ..manifold.frame import Frame
from .drift import Drift
from .noise_models import NoiseModel, UserFunction


class Dynamics:
    """``dY = P σ dW + drift dt``, for all the paths of a frame."""

    def __init__(self, noise: NoiseModel, extra_drift: UserFunction | None) -> None:
        self.noise, self._extra_drift = noise, extra_drift

    def _extra(self, frame: Frame) -> Tensor:
        if self._extra_drift is None:
            return torch.zeros_like(frame.x)
        extra = self._extra_drift(frame.x)
        if extra.shape != frame.x.shape:
            raise ValueError(
                f"extra_drift(x) must have the shape of x, {tuple(frame.x.shape[1:])}, "
                f"got {tuple(extra.shape[1:])}."
            )
        return frame.tangent(extra[:, None])[:, 0]

    def velocity(self, frame: Frame) -> Tensor:
        """The tangent drift. Returning to the manifold after each step supplies the rest."""
        mixed, regularization = self.noise.tangent_drifts(frame)
        return mixed + regularization + self._extra(frame)

    def drift(self, frame: Frame, dtype: torch.dtype) -> Drift:
        """At the first path."""
        terms = *self.noise.tangent_drifts(frame), self._extra(frame)
        normal, stderr = self.noise.compensation(frame)
        mixed, regularization, extra = (term[0].to(dtype) for term in terms)
        return Drift(normal[0].to(dtype), mixed, regularization, extra, stderr)
