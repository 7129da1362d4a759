"""The drift of the limit, and its closed forms for particular noises."""

from dataclasses import dataclass

import torch
from torch import Tensor

from ..manifold import Frame, ResidualFrame, compensation, lyapunov_third, weighted_third
from ..support.memory import require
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
        regularization: From the noise across the manifold: the implicit regulariser. For Adam, it
            includes what the response of ``v`` to that noise adds.
        extra: The part of ``extra_drift`` and of the optimizer's weight decay along the manifold.
        stderr: The standard error of ``total``, in norm. It is zero unless a term is sampled:
            ``compensation`` for isotropic noise on more than 4,096 parameters, and
            ``regularization`` for Adam on many outputs.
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
    """``−¼ P S ∇ tr(S H)``: the drift for ``Σ = H``."""
    return -0.25 * frame.trace_slope()


def output_noise_drift(frame: ResidualFrame, factor: Tensor) -> Tensor:
    """The drift for ``Σ = Aᵀ W Wᵀ A``, with ``W`` the ``factor``. It has no tangent noise."""
    rows = frame.eigenvalues.sqrt()[..., None] * (frame.output_axes @ factor)
    return -0.5 * frame.tangent(lyapunov_third(frame, rows @ rows.mT)[:, None])[:, 0]


def isotropic_drifts(frame: Frame) -> tuple[Tensor, Tensor]:
    """The mixed and the regularization term for ``Σ = I``: none, and ``−¼ P ∇ ln pdet H``, unless
    the frame has scales, under which the noise is no longer the same in all directions."""
    paths, rank = frame.eigenvalues.shape
    axes = torch.eye(rank, device="cpu").to(frame.x).expand(paths, -1, -1)
    if frame.scales is None:
        slope = weighted_third(frame, axes, 1 / frame.eigenvalues)
        return torch.zeros_like(slope), -0.25 * frame.tangent(slope[:, None])[:, 0]
    fix = "Use fewer examples, or one learning rate."
    require(4 * rank * frame.x.numel(), frame.x, "Isotropic noise under several rates", fix)
    basis = frame.normal(axes)
    mixed = frame.third(basis / frame.eigenvalues[..., None], frame.tangent(frame.push(basis)))
    slope = lyapunov_third(frame, frame.coordinates(frame.push(basis)))
    mixed, regularization = frame.tangent(torch.stack([-mixed, -0.5 * slope], 1)).unbind(1)
    return mixed, regularization


def isotropic_compensation(frame: Frame) -> tuple[Tensor, float]:
    """``−½ H⁺ T[P]``, and its standard error."""
    x, size = frame.x, frame.x.shape[1]
    if size <= _EXACT_TANGENTS:
        return compensation(
            frame, frame.tangent(frame.push(torch.eye(size, device="cpu").to(x)[None]))
        ), 0.0
    generator = generator_for(x.device, "compensation")
    groups = (frame.push(signs((1, _PROBES_IN_GROUP, size), x, generator)) for _ in range(_GROUPS))
    samples = torch.stack([compensation(frame, frame.tangent(group)) for group in groups])
    samples /= _PROBES_IN_GROUP
    return samples.mean(0), (samples.var(0).sum() / _GROUPS).sqrt().item()
