"""Descriptions of noise. One description drives both the real run and its prediction.

They hold no state and draw nothing: ``optim`` samples them, and ``diffusion`` finds their limit.
"""

from collections.abc import Callable
from dataclasses import dataclass

import torch
from torch import Tensor

from .support.validation import non_negative

_DISTRIBUTIONS = ("rademacher", "gaussian")


class _Description:
    """Without a plain base class, LightningCLI ignores the ``class_path`` of a dataclass in a
    union, and would build the first kind of noise that has a ``std``."""


@dataclass(frozen=True)
class LabelNoise(_Description):
    """Labels that are redrawn at every step.

    Args:
        std: For squared error: each target moves by ``± std``.
        flip: For classification: the probability that a label becomes one of the other classes.
        distribution: ``"gaussian"`` draws the noise of ``std`` from a normal law.

    With both levels, each applies to the losses of its kind.

    >>> LabelNoise(flip=0.2)
    LabelNoise(std=None, flip=0.2, distribution='rademacher')
    """

    std: float | None = None
    flip: float | None = None
    distribution: str = "rademacher"

    def __post_init__(self) -> None:
        if self.std is None and self.flip is None:
            raise ValueError("LabelNoise needs std= (for regression) or flip= (for classes).")
        for name in ("std", "flip"):
            if getattr(self, name) is not None:
                object.__setattr__(self, name, non_negative(name, getattr(self, name)))
        if self.flip is not None and self.flip >= 1:
            raise ValueError(
                f"flip is a probability, got {self.flip}. "
                "Pass a value below (K - 1) / K for K classes, such as 0.1."
            )
        if self.distribution not in _DISTRIBUTIONS:
            raise ValueError(
                f"distribution must be one of {_DISTRIBUTIONS}, got {self.distribution!r}."
            )
        if self.distribution == "gaussian" and self.std is None:
            raise ValueError("distribution applies to std= only. Leave it out with flip=.")


@dataclass(frozen=True)
class IsotropicNoise(_Description):
    """``gradient += std · N(0, I)``, once for each optimizer step.

    Args:
        std: The standard deviation of the noise on each entry of the gradient.

    >>> IsotropicNoise(0.01)
    IsotropicNoise(std=0.01)
    """

    std: float

    def __post_init__(self) -> None:
        object.__setattr__(self, "std", non_negative("std", self.std))


@dataclass(frozen=True)
class CovarianceNoise(_Description):
    """``gradient += factor(x) @ N(0, I)``, once for each optimizer step.

    Args:
        factor: Takes the flat parameters, of length ``D``, and returns a ``(D, m)`` tensor. The
            covariance of the noise is that tensor times its transpose.

    >>> along_the_weights = CovarianceNoise(lambda x: 0.1 * x[:, None])
    >>> along_the_weights.factor(torch.ones(3)).shape
    torch.Size([3, 1])
    """

    factor: Callable[[Tensor], Tensor]

    def __post_init__(self) -> None:
        if not callable(self.factor):
            raise TypeError(
                f"factor must be a function of the parameters, got {type(self.factor).__name__}. "
                "For a constant matrix, pass `lambda x: matrix`."
            )


Noise = LabelNoise | IsotropicNoise | CovarianceNoise
# They may be among a module's hyperparameters, and so in a checkpoint that loads weights only.
torch.serialization.add_safe_globals([LabelNoise, IsotropicNoise])


def check_noise(noise: object) -> Noise | None:
    """Return ``noise`` if it is a description of noise, or ``None``."""
    if noise is None or isinstance(noise, Noise):
        return noise
    raise TypeError(
        f"noise must be LabelNoise, IsotropicNoise, CovarianceNoise or None, got {noise!r}. "
        "For example: LabelNoise(flip=0.1). A TracePenalty goes in penalty=."
    )


def active(noise: Noise | None) -> Noise | None:
    """The noise, or ``None`` if its level is zero."""
    if isinstance(noise, LabelNoise):
        return noise if noise.std or noise.flip else None
    return None if isinstance(noise, IsotropicNoise) and not noise.std else noise


def on_labels(noise: Noise | None) -> LabelNoise | None:
    """The noise, if it changes labels."""
    return noise if isinstance(noise, LabelNoise) and (noise.std or noise.flip) else None


def factor_at(noise: CovarianceNoise, x: Tensor) -> Tensor:
    """``noise.factor(x)``, checked, with the dtype and device of ``x``."""
    factor = noise.factor(x)
    if not isinstance(factor, torch.Tensor) or factor.dim() != 2 or len(factor) != len(x):
        found = tuple(factor.shape) if isinstance(factor, torch.Tensor) else type(factor).__name__
        raise ValueError(
            f"factor(x) must return a tensor of shape ({len(x)}, m), with one row for each "
            f"trainable parameter, but returned {found}. For one direction, return v[:, None]."
        )
    return factor.to(x)
