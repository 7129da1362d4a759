"""Noise for a bare target, where there is no loss call to say what kind it is."""

import torch
from torch import Tensor

from .binary_cross_entropy import expected_bits, flip_bits
from .cross_entropy import expected_rows, flip_classes, flip_rows
from .family import LabelLaw
from .squared_error import add_noise


def target_kind(target: Tensor, classes: int | None, noise: LabelLaw) -> str:
    """``"values"``, ``"classes"``, ``"rows"`` (of class probabilities) or ``"bits"``."""
    is_index = not target.is_floating_point() and target.dtype != torch.bool
    if classes is None and noise.std is not None and (noise.flip is None or not is_index):
        return "values"
    if noise.flip is None:
        raise ValueError("std= is for regression. For class labels, use LabelNoise(flip=...).")
    if is_index:
        if classes is None:
            raise ValueError("To flip class indices, call perturb(target, num_classes=K).")
        return "classes"
    if classes is not None and target.dim() > 1 and target.shape[1] == classes:
        return "rows"
    if classes not in (None, 2):
        raise ValueError(
            f"num_classes={classes} needs integer labels, or probabilities of shape "
            f"(N, {classes}, ...), but the target is {target.dtype} of shape {tuple(target.shape)}."
        )
    return "bits"


def perturb_target(
    target: Tensor, classes: int | None, noise: LabelLaw, generator: torch.Generator
) -> Tensor:
    kind = target_kind(target, classes, noise)
    if kind == "values":
        return add_noise(target, noise, generator)
    if not noise.flip:
        return target
    if kind == "classes":
        assert classes is not None
        return flip_classes(target, noise.flip, classes, generator)
    return (flip_rows if kind == "rows" else flip_bits)(target, noise.flip, generator)


def expected_target(target: Tensor, classes: int | None, noise: LabelLaw) -> Tensor:
    """The mean of ``perturb_target``, for a loss that is not one of the known ones."""
    kind, flip = target_kind(target, classes, noise), noise.flip or 0.0
    if kind == "classes":
        raise ValueError(
            "The expected value of a hand-written loss on flipped class indices is not known. "
            "Pass loss_fn= with that loss written for smoothed labels, and noise=None."
        )
    if kind == "values":
        return target
    return expected_rows(target, flip, 1) if kind == "rows" else expected_bits(target, flip)
