"""Copy, count, cut and join batches of any structure."""

import copy
import dataclasses
from collections.abc import Callable, Iterable, Iterator, Mapping, MutableMapping, Sequence
from typing import Any

import torch
from lightning_utilities.core.apply_func import apply_to_collection
from torch import Tensor
from torch.nn.utils.rnn import PackedSequence


class _MovableType(type):
    def __instancecheck__(cls, value: Any) -> bool:
        return callable(getattr(value, "to", None)) and not isinstance(value, Mapping)


class _Movable(metaclass=_MovableType):
    """A tensor, or a batch object with a ``to`` method of its own."""


class BatchIndex(int):
    """The place of a batch in its epoch. Batches that are joined take that of the first."""


def map_tensors(batch: Any, function: Callable[[Tensor], Any]) -> Any:
    """A copy of any nest of tuples, mappings and dataclasses, with its tensors transformed."""
    return apply_to_collection(batch, Tensor, function, allow_frozen=True)


def prepared(batch: Any, like: Tensor) -> Any:
    """A private copy of the batch, which a loss may change in place, on the device of ``like``."""
    return apply_to_collection(batch, _Movable, _private_copy, like, allow_frozen=True)


def _private_copy(value: Any, like: Tensor) -> Any:
    if not isinstance(value, Tensor):
        moved = value.to(like.device)
        is_packed = isinstance(value, PackedSequence)
        return moved._replace(data=_private_copy(value.data, like)) if is_packed else moved
    dtype = like.dtype if value.is_floating_point() else value.dtype
    own = value.detach().to(like.device, dtype, copy=True)
    # A loss may differentiate in its inputs.
    return with_gradient(own) if value.is_leaf and value.requires_grad else own


def with_gradient(tensor: Tensor) -> Tensor:
    """Inside ``torch.func``, only a factory can make a tensor require a gradient."""
    return tensor + torch.zeros_like(tensor, requires_grad=True)


def leading_shape(batch: Any) -> tuple[int, ...]:
    """The shape of the first tensor that has a dimension: it tells the batch size."""
    if isinstance(batch, Tensor):
        return tuple(batch.shape)
    if isinstance(batch, PackedSequence):
        return (int(batch.batch_sizes[0]),)
    if isinstance(batch, Mapping):
        batch = list(batch.values())
    elif dataclasses.is_dataclass(batch):
        batch = [getattr(batch, field.name) for field in dataclasses.fields(batch)]
    if isinstance(batch, list | tuple):
        return next(filter(None, map(leading_shape, batch)), ())
    return ()


def batch_size(batch: Any) -> int:
    return (leading_shape(batch) or (1,))[0]


def take(batch: Any, examples: Tensor) -> Any:
    """Some examples of a batch. This is a guess at its layout, so check what comes of it."""
    size = batch_size(batch)

    def cut(value: Any) -> Tensor:
        if not isinstance(value, Tensor):
            raise TypeError(f"A {type(value).__name__} cannot be cut.")
        if not value.dim() or len(value) % size:
            return value
        piece = value.detach().unflatten(0, (size, -1))[examples].flatten(0, 1)
        return piece.requires_grad_(value.is_leaf and value.requires_grad)

    return apply_to_collection(batch, _Movable, cut, allow_frozen=True)


@dataclasses.dataclass(frozen=True, eq=False)
class Pieces:
    """The batches of ``whole``, each cut evenly in pieces of at most ``size`` examples."""

    whole: Iterable[Any]
    size: int

    def of(self, batch: Any) -> Iterator[Any]:
        if (examples := batch_size(batch)) <= self.size:
            return iter([batch])
        parts = torch.arange(examples, device="cpu").tensor_split(-(-examples // self.size))
        return (take(batch, part) for part in parts)

    def __iter__(self) -> Iterator[Any]:
        return (piece for batch in self.whole for piece in self.of(batch))


def joined(batches: Sequence[Any]) -> Any:
    """One batch of the examples of several. This too is a guess, and it may raise."""
    return _joined(batches, [batch_size(batch) for batch in batches])


def _joined(values: Sequence[Any], sizes: list[int]) -> Any:
    first = values[0]
    if isinstance(first, BatchIndex):
        return first
    if isinstance(first, Tensor) and first.dim() and list(map(len, values)) == sizes:
        whole = torch.cat([value.detach() for value in values])
        return whole.requires_grad_(first.is_leaf and first.requires_grad)
    if isinstance(first, MutableMapping):
        mapping = copy.copy(first)
        mapping.update({key: _joined([value[key] for value in values], sizes) for key in first})
        return mapping
    if dataclasses.is_dataclass(first) and not isinstance(first, type):
        return dataclasses.replace(first, **_joined([vars(value) for value in values], sizes))
    if isinstance(first, list | tuple) and not isinstance(first, PackedSequence):
        if all(isinstance(item, str) for item in first):
            return [item for value in values for item in value]
        items = [_joined(column, sizes) for column in zip(*values, strict=True)]
        return type(first)(*items) if hasattr(first, "_fields") else type(first)(items)
    if isinstance(first, str | int | float | None) and all(value == first for value in values):
        return first
    raise TypeError("Only tensors with one row for each example are joined.")
