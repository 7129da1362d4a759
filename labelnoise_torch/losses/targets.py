"""What a target holds, where no torch function says so: in ``perturb`` and in a ``CustomLoss``.

Its kind follows from its dtype and its shape: integers are class indices, floats with an axis of
``K`` classes are rows of probabilities, and other floats are binary labels or real values. Its
padding follows from the values that the user's function ignores.
"""

import math
from collections.abc import Callable
from itertools import pairwise
from typing import Any

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from ..noise import LabelNoise
from ..support.failures import Attempt
from ..support.randomness import generator_for
from .checks import slope
from .laws import (
    COMPARISONS,
    PADDING,
    Bits,
    Classes,
    Law,
    Rows,
    is_certain,
    possible_classes,
    real_law,
    widened,
)

_SUM_TOLERANCE = 0.02  # probabilities in half precision add up to one within this

ONE_HOT = (
    "The target looks like one-hot rows of integers, whose entries would be flipped one by one. "
    "Pass target.float(), or the class indices, target.argmax(-1)."
)

Interval = tuple[float, float]  # the values strictly between two, or one value given twice
Terms = Callable[[Tensor, Tensor], Tensor]
_COMPARING = COMPARISONS | {"isin", "isclose"}
_MOST_MARKS = 8  # in one comparison; more are data


def law_of(target: Tensor, classes: int | None, logits: Tensor | None, noise: LabelNoise) -> Law:
    """The law that ``optimizer.perturb(target, classes, logits=logits)`` draws from."""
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
    """Whether these are probabilities. Rows of zeros count too, as they mark what is ignored."""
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
    """Raise if the labels cannot be of the kind that the law takes them for.

    Reading them waits for the device, so training does this on its first steps only.
    """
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


class _Comparisons(TorchFunctionMode):
    """Collects the numbers that a function compares its data with, and each ``ignore_index``."""

    def __init__(self) -> None:
        super().__init__()
        self.numbers: set[float] = set()
        self.ignored: set[float] = set()

    def __torch_function__(
        self, func: Any, types: Any, args: tuple = (), kwargs: dict | None = None
    ) -> Any:
        if (ignored := (kwargs or {}).get("ignore_index")) is not None:
            self.ignored.add(ignored)
        is_comparison = getattr(func, "__name__", "").strip("_") in _COMPARING and len(args) > 1
        if is_comparison and not any(getattr(each, "requires_grad", False) for each in args):
            numbers = torch.as_tensor(args[1], device="cpu").unique()
            if len(numbers) <= _MOST_MARKS:
                self.numbers.update(filter(math.isfinite, numbers.tolist()))
        return func(*args, **(kwargs or {}))


@torch.enable_grad()
def padding_of(
    terms: Terms, outputs: Tensor, target: Tensor, classes: int | None
) -> list[Interval]:
    """The values of the target that ``terms(outputs, target)`` ignores, and noise must not move.

    The candidates are the numbers that the function compares its target with, the usual marks, and
    the intervals between them. One is padding if a target full of it gives no gradient. With
    ``classes``, the target holds indices, and only those below that number are tried.
    """
    spread = torch.empty_like(outputs).uniform_(0.1, 0.9, generator=generator_for(outputs.device))
    with _Comparisons() as seen:
        terms(outputs.detach().requires_grad_(), target.clone())

    def has_slope(point: Tensor, value: float) -> bool | None:
        point = point.detach().requires_grad_()
        # The value may overflow the target's dtype, or make the function drop its examples.
        with Attempt(RuntimeError, ValueError):
            losses = terms(point, torch.full_like(target, value))
            return bool(slope(losses, point).nan_to_num().any())
        return None  # outside the function's range

    def is_ignored(low: float, high: float) -> bool:
        value = high - 1 if low == -math.inf else min(low + 1, (low + high) / 2)
        if not target.is_floating_point():
            value = math.ceil(value)
            if value == high != low:
                return False  # no whole number lies in between
        if classes is not None and not 0 <= value < classes:
            return False
        if any(has_slope(point, value) is not False for point in (outputs, spread)):
            return False
        # A one-sided loss is flat too, until the outputs pass the target.
        beyond = (spread + value + 1, value - 1 - spread) if classes is None else ()
        return not any(has_slope(point, value) for point in beyond)

    values, numbers = target.detach().cpu().flatten().double().nan_to_num(), sorted(seen.numbers)
    usual: list[float] = [0, -1]
    if len(values):
        usual += [values.min().item(), values.max().item(), values.mode().values.item()]
    between = pairwise([-math.inf, *numbers, math.inf]) if numbers else ()
    candidates = [*((n, n) for n in {*numbers, *usual} - seen.ignored), *between]
    found = [(n, n) for n in seen.ignored if classes is not None and 0 <= n < classes]
    return found + [each for each in candidates if is_ignored(*each)]


def within(intervals: list[Interval], values: Tensor) -> Tensor:
    """A mask of the values that lie in any of the intervals."""
    found = torch.zeros_like(values, dtype=torch.bool)
    for low, high in intervals:
        found |= values == low if low == high else (values > low) & (values < high)
    return found
