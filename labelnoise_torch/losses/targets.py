"""The law of a bare target, where no loss function says what kind it is."""

import torch
from torch import Tensor

from .laws import PADDING, Bits, Classes, Law, Levels, Rows, real_law, widened
from .masks import is_certain, possible_classes

_SUM_TOLERANCE = 0.02  # probabilities in half precision add up to one within this

ONE_HOT = (
    "The target looks like one-hot rows of integers, whose entries would be flipped one by one. "
    "Pass target.float(), or the class indices, target.argmax(-1)."
)


def law_of(target: Tensor, classes: int | None, logits: Tensor | None, noise: Levels) -> Law:
    """For ``perturb(target, classes, logits=logits)``."""
    is_index = not target.is_floating_point() and target.dtype != torch.bool
    if classes is None and noise.std is not None and (noise.flip is None or not is_index):
        return real_law(target, noise, held=target == PADDING)
    if noise.flip is None:
        raise ValueError("std= is for regression. For class labels, use LabelNoise(flip=...).")
    if is_index:
        if classes is None:
            raise ValueError(
                "To flip class indices, call perturb(target, num_classes=K). One-hot rows and "
                "binary labels have to be floats."
            )
        return Classes(target, noise.flip, classes, possible=_possible(logits, target, classes))
    if classes is not None and target.dim() > 1:
        is_last = classes != 2 and target.shape[-1] == classes
        if target.shape[1] == classes or is_last:
            axis = class_axis(target, classes)
            possible = _possible(logits, target.select(axis, 0), classes)
            return Rows(target, noise.flip, axis, possible)
    if classes not in (None, 2):
        raise ValueError(
            f"num_classes={classes} needs integer labels, or probabilities of shape "
            f"(N, {classes}, ...), but the target is {target.dtype} of shape {tuple(target.shape)}."
        )
    return Bits(target, noise.flip, None if logits is None else is_certain(logits.view_as(target)))


def axis_of_classes(
    shape: torch.Size, labels: torch.Size, classes: int | None = None
) -> int | None:
    """Along which axis outputs of this shape have their classes: the second, or else the last."""
    for axis in (1, len(shape) - 1) if len(shape) > 1 else ():
        before, after = shape[:axis], shape[axis + 1 :]
        if classes in (None, shape[axis]) and labels in (before + after, (*before, 1, *after)):
            return axis
    return None


def _possible(logits: Tensor | None, labels: Tensor, classes: int) -> Tensor | None:
    if logits is None:
        return None
    if (axis := axis_of_classes(logits.shape, labels.shape, classes)) is None:
        raise ValueError(
            f"logits must have {classes} classes along their second or last axis, beside the "
            f"shape {tuple(labels.shape)} of the labels, and have the shape {tuple(logits.shape)}."
        )
    return possible_classes(logits.movedim(axis, -1))


def sums_to_one(rows: Tensor, axis: int) -> bool:
    """Rows of zeros count too, as they mark what is ignored."""
    totals = widened(rows.detach()).sum(axis)
    return bool((((totals - 1).abs() <= _SUM_TOLERANCE) | (totals == 0)).all())


def class_axis(rows: Tensor, classes: int | None = None) -> int:
    """Where the classes lie in probabilities: along the second axis, or else the last."""
    axes = [axis for axis in (1, -1) if rows.dim() > 2 and classes in (None, rows.shape[axis])]
    if len(axes) < 2:
        return axes[0] if axes else -1
    return -1 if sums_to_one(rows, -1) and not sums_to_one(rows, 1) else 1


def _are_bits(target: Tensor) -> bool:
    """Beside zeros and ones there may be one mark for the labels that the caller masks."""
    others = target[(target < 0) | (target > 1)].unique().tolist()
    return not others or (others in ([-1], [-100], [255]) and bool((target == 0).any()))


def check_values(law: Law) -> None:
    """Reading the labels waits for the device, so training does this on its first steps only."""
    target = law.target
    if isinstance(law, Bits) and not _are_bits(target):
        raise ValueError(
            "flip= is for class labels, but this target lies outside [0, 1]. Write binary labels "
            "as 0 and 1. For regression, use LabelNoise(std=...)."
        )
    if isinstance(law, Classes) and target.dim() > 1 and target.numel():
        axes = [axis for axis in (1, -1) if target.shape[axis] == law.classes]
        is_binary = bool(axes) and bool(((target == 0) | (target == 1)).all())
        if is_binary and any((target.sum(axis) == 1).all() for axis in axes):
            raise ValueError(f"{ONE_HOT} If these are class indices, flatten them.")
