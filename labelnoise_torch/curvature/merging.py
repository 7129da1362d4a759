"""Merge small batches, whose time goes on starting operations, where the loss stays the same."""

from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor

from ..support.randomness import generator_for, signs
from .batches import batch_size, known_length
from .cost import Cost, cost_of_first_batch
from .hessian import hessian
from .session import TrainingLoss

# The activations of a merged batch, in numbers.
_MERGED = {"cpu": 2**24}
_DEFAULT_MERGED = 2**27


def batches_at_once(cost: Cost, device: torch.device) -> int:
    """How many batches of this cost may be merged."""
    return _MERGED.get(device.type, _DEFAULT_MERGED) // cost.numbers


def is_same_loss(loss: TrainingLoss, batches: list[Any], x: Tensor) -> bool:
    """A loss that sums over its batch, or compares its examples, changes with the batch's size.

    The gradient alone would not tell at a minimiser, nor the Hessian alone for a linear term.
    """
    v = signs(x.shape, x, generator_for(x.device, "merging"))

    def derivatives(data: Any) -> tuple[Tensor, Tensor, int]:
        with loss.replace(batches=data).at(x) as session:
            examples = sum(batch_size(batch) for _, batch in session.batches())
            return session.mean(lambda batch: batch.gradient(), x), hessian(session)(v), examples

    try:
        (slope, bend, examples), (new_slope, new_bend, new_examples) = map(
            derivatives, (loss.batches, batches)
        )
    except Exception:
        return False
    eps = torch.finfo(x.dtype).eps
    rounding = 100 * eps * (1 + x.norm()) * bend.norm() / v.norm()
    return (
        examples == new_examples
        and bool((new_bend - bend).norm() < eps**0.5 * bend.norm())
        and bool((new_slope - slope).norm() <= eps**0.5 * slope.norm() + rounding)
    )


def merged(loss: TrainingLoss, x: Tensor) -> TrainingLoss:
    """The loss on one batch of all its data, if that is small and the same; otherwise as it is."""
    length = known_length(loss.batches)
    if length is None or length == 1 or loss.ranks.size > 1:
        return loss
    if batches_at_once(cost_of_first_batch(loss, x), x.device) < length:
        return loss
    with loss.at(x) as session:
        batches = [batch for _, batch in session.batches()]
    try:
        whole = [_concatenated(batches, [batch_size(batch) for batch in batches])]
    except (RuntimeError, TypeError, ValueError, LookupError):
        return loss
    return loss.replace(batches=whole) if is_same_loss(loss, whole, x) else loss


def _concatenated(batches: list[Any], sizes: list[int]) -> Any:
    first = batches[0]
    if isinstance(first, Tensor) and list(map(len, batches)) == sizes:
        return torch.cat(batches)
    if isinstance(first, Mapping):
        return {key: _concatenated([batch[key] for batch in batches], sizes) for key in first}
    if type(first) in (list, tuple):
        return type(first)(_concatenated([*each], sizes) for each in zip(*batches, strict=True))
    raise TypeError("Only tensors with one row for each example are concatenated.")
