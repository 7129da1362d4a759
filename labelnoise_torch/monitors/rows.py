"""Copy a batch that passes, and recognise its examples when they pass again."""

import copy
import dataclasses
import hashlib
from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np
import torch
from lightning_utilities.core.apply_func import apply_to_collection
from torch import Tensor

from ..objective import batch_size, map_tensors


class _OpaqueType(type):
    def __instancecheck__(cls, value: Any) -> bool:
        is_open = isinstance(value, Tensor | Mapping | list | tuple)
        has_state = hasattr(value, "__dict__") or isinstance(value, np.ndarray)
        return has_state and not is_open and not dataclasses.is_dataclass(value)


class _Opaque(metaclass=_OpaqueType):
    """A part of a batch whose tensors ``map_tensors`` does not reach."""


def with_own_objects(batch: Any) -> Any:
    """The batch with copies of its arrays and custom objects, which a step may change."""
    return apply_to_collection(batch, _Opaque, copy.deepcopy, allow_frozen=True)


def kept(batch: Any) -> Any:
    """A copy that nothing in the run can change, with its tensors off the accelerator."""

    def own(tensor: Tensor) -> Tensor:
        is_input = tensor.is_leaf and tensor.requires_grad
        return tensor.detach().to("cpu", copy=True).requires_grad_(is_input)

    return with_own_objects(map_tensors(batch, own))


def has_sorted_labels(batch: Any) -> bool:
    """Whether the batch has one whole number for each example, and these only rise or only fall."""
    tensors: list[Tensor] = []
    map_tensors(batch, tensors.append)
    size = batch_size(batch)
    labels = [t.long() for t in tensors if t.shape == (size,) and not t.is_floating_point()]
    # Indices or lengths in order say nothing of the examples. Classes repeat.
    labels = [each.diff() for each in labels if len(each.unique()) < size]
    return any((moves >= 0).all() or (moves <= 0).all() for moves in labels)


def fingerprints(batch: Any) -> list[bytes] | None:
    """One for each example, or ``None`` if a part of the batch cannot be read."""
    digests = [hashlib.blake2b(digest_size=8) for _ in range(batch_size(batch))]
    try:
        for rows in _columns(batch, len(digests)):
            for digest, row in zip(digests, rows, strict=True):
                digest.update(row)
    except (TypeError, RuntimeError):
        return None
    return [digest.digest() for digest in digests]


def _columns(value: Any, size: int) -> Iterator[Any]:
    """For each part of a batch, the bytes of each example."""
    if isinstance(value, Tensor):
        flat = value.detach().reshape(-1).contiguous().view(torch.uint8).numpy()
        yield flat.reshape(size, -1) if value.shape[:1] == (size,) and len(flat) else [flat] * size
    elif isinstance(value, Mapping) or dataclasses.is_dataclass(value):
        yield from _columns(
            [*(value if isinstance(value, Mapping) else vars(value)).values()], size
        )
    elif isinstance(value, list | tuple):
        if len(value) == size and all(isinstance(item, str | int | float) for item in value):
            yield [repr(item).encode() for item in value]
        else:
            for item in value:
                yield from _columns(item, size)
    elif isinstance(value, str | int | float | None):
        yield [repr(value).encode()] * size
    else:
        raise TypeError(type(value).__name__)
