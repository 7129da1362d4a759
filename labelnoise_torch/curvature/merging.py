"""Merge small batches, whose time goes on starting operations, where the loss stays the same."""

from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor

from ..support.randomness import generator_for, signs
from .batches import batch_size, known_length
from .hessian import hessian
from .session import Session, TrainingLoss

# The activations of a merged batch, in numbers.
_MERGED = {"cpu": 2**24}
_DEFAULT_MERGED = 2**27


def batches_at_once(session: Session) -> int:
    """How many batches like the first may be merged."""
    first = session.first()
    activations = max(first.graph.numbers - 2 * len(session.x), 1) if first else 1
    return _MERGED.get(session.x.device.type, _DEFAULT_MERGED) // activations


def has_same_curvature(loss: TrainingLoss, batches: list[Any], x: Tensor) -> bool:
    """A loss that sums over its batch, or compares its examples, changes with the batch's size.

    The gradient would not tell, as it is zero at a minimiser.
    """
    v = signs(x.shape, x, generator_for(x.device, "merging"))
    with loss.at(x) as session:
        before = hessian(session)(v)
        examples = sum(batch_size(batch) for _, batch in session.batches())
        try:
            after = hessian(session.over(batches))(v)
        except Exception:
            return False
    is_close = (after - before).norm() < torch.finfo(x.dtype).eps ** 0.5 * before.norm()
    return bool(is_close) and sum(map(batch_size, batches)) == examples


def merged(loss: TrainingLoss, x: Tensor) -> TrainingLoss:
    """The loss on one batch of all its data, if that is small and the same; otherwise as it is."""
    length = known_length(loss.batches)
    if length is None or length == 1 or loss.ranks.size > 1:
        return loss
    with loss.at(x) as session:
        if batches_at_once(session) < length:
            return loss
        batches = [batch for _, batch in session.batches()]
    try:
        whole = [_concatenated(batches)]
    except (RuntimeError, TypeError, ValueError, KeyError):
        return loss
    return loss.replace(batches=whole) if has_same_curvature(loss, whole, x) else loss


def _concatenated(batches: list[Any]) -> Any:
    first = batches[0]
    if isinstance(first, Tensor):
        return torch.cat(batches)
    if isinstance(first, Mapping):
        return {key: _concatenated([batch[key] for batch in batches]) for key in first}
    if type(first) in (list, tuple):
        return type(first)(_concatenated(list(each)) for each in zip(*batches, strict=True))
    raise TypeError(f"A {type(first).__name__} cannot be concatenated.")
