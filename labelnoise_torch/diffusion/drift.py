"""The drift of the limit, and its closed forms for particular noises."""

from dataclasses import dataclass

import torch
from torch import Tensor

from ..manifold.frame import Frame, ResidualFrame
from ..manifold.second_derivative import compensation, lyapunov_third, weighted_third
from ..support.randomness import generator_for, signs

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
        regularization: From the noise across the manifold: the implicit regulariser.
        extra: The part of ``extra_drift`` along the manifold.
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
        """The whole drift."""
        return self.compensation + self.mixed + self.regularization + self.extra


def label_drift(frame: ResidualFrame) -> Tensor:
    """``−¼ P ∇ tr H``: the drift for ``Σ = H``."""
    return -0.25 * frame.trace_slope()


def output_noise_drift(frame: ResidualFrame, factor: Tensor) -> Tensor:
    """The drift for ``Σ = Aᵀ W Wᵀ A``, with ``W`` the ``factor``. It has no tangent noise."""
    rows = frame.eigenvalues.sqrt()[..., None] * (frame.output_axes @ factor)
    return -0.5 * frame.tangent(lyapunov_third(frame, rows @ rows.mT)[:, None])[:, 0]


def isotropic_drift(frame: Frame) -> Tensor:
    """``−¼ P ∇ ln pdet H``: the regularization for ``Σ = I``."""
    paths, rank = frame.eigenvalues.shape
    axes = torch.eye(rank).to(frame.x).expand(paths, -1, -1)
    return -0.25 * frame.tangent(weighted_third(frame, axes, 1 / frame.eigenvalues)[:, None])[:, 0]


def isotropic_compensation(frame: Frame) -> tuple[Tensor, float]:
    """``−½ H⁺ T[P]``, and its standard error."""
    x, size = frame.x, frame.x.shape[1]
    if size <= _EXACT_TANGENTS:
        return compensation(frame, frame.tangent(torch.eye(size).to(x)[None])), 0.0
    generator = generator_for(x.device, "compensation")
    groups = (signs((1, _PROBES_IN_GROUP, size), x, generator) for _ in range(_GROUPS))
    samples = torch.stack([compensation(frame, frame.tangent(group)) for group in groups])
    samples /= _PROBES_IN_GROUP
    return samples.mean(0), (samples.var(0).sum() / _GROUPS).sqrt().item()
