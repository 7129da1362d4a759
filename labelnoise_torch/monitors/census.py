"""What a training loader's settings tell about an epoch. No example is read."""

import math
from collections.abc import Sized
from dataclasses import dataclass
from typing import Any

from torch.utils.data import DistributedSampler, RandomSampler, SequentialSampler


@dataclass(frozen=True)
class Census:
    """``examples`` is the size of the training set, where each is trained on equally often."""

    examples: int | None = None
    batch_size: int | None = None
    batches: int | None = None  # in an epoch, on each rank
    is_ordered: bool = False
    draws_with_replacement: bool = False


def census_of(loader: Any, batches: float, ranks: int) -> Census:
    """``batches`` is the length of an epoch, which the framework may have limited."""
    length = int(batches) if math.isfinite(batches) else None
    # Accelerate wraps the batch sampler in one of its own.
    grouper = getattr(loader, "batch_sampler", None)
    grouper = getattr(grouper, "batch_sampler", grouper)
    sampler, size = getattr(grouper, "sampler", None), getattr(grouper, "batch_size", None)
    # Lightning wraps a sampler of the user's in a distributed one.
    own = getattr(getattr(sampler, "dataset", None), "_sampler", sampler)
    if getattr(own, "replacement", False):
        return Census(batches=length, draws_with_replacement=True)
    dataset = getattr(loader, "dataset", None)
    is_plain = isinstance(own, SequentialSampler | RandomSampler | DistributedSampler)
    if not (is_plain and size and isinstance(dataset, Sized)):
        return Census(batches=length)
    is_ordered = isinstance(own, SequentialSampler) or getattr(own, "shuffle", None) is False
    examples = len(dataset)
    if is_ordered and length is not None:
        examples = min(examples, length * size * ranks)
    return Census(examples, size, length, is_ordered)
