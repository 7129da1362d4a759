"""Turn what a user calls data into batches that are the same at every pass."""

import copy
import dataclasses
import itertools
from collections.abc import Callable, Iterable, Iterator, Mapping, Sized
from typing import Any

import torch
from lightning_utilities.core.apply_func import apply_to_collection
from torch import Tensor
from torch.nn.utils.rnn import PackedSequence
from torch.utils.data import BatchSampler, DataLoader, Dataset, IterableDataset, RandomSampler

from ..support.randomness import borrowed_global_state

EMPTY = "data is empty, or all its labels are ignored. Pass at least one labelled example."


class _MovableType(type):
    def __instancecheck__(cls, value: Any) -> bool:
        return callable(getattr(value, "to", None)) and not isinstance(value, Mapping)


class _Movable(metaclass=_MovableType):
    """A tensor, or a batch object with a ``to`` method of its own."""


def map_tensors(batch: Any, function: Callable[[Tensor], Any]) -> Any:
    """A copy of any nest of tuples, mappings and dataclasses, with its tensors transformed."""
    return apply_to_collection(batch, Tensor, function, allow_frozen=True)


def prepared(batch: Any, like: Tensor) -> Any:
    """A private copy of the batch, which a loss may change in place, on the device of ``like``."""

    def convert(value: Any) -> Any:
        if not isinstance(value, Tensor | PackedSequence):
            return value.to(like.device)
        data = value if isinstance(value, Tensor) else value.data
        dtype = like.dtype if data.is_floating_point() else data.dtype
        value = value.detach() if isinstance(value, Tensor) else value
        return value.to(like.device, dtype, copy=True)

    return apply_to_collection(batch, _Movable, convert, allow_frozen=True)


def leading_shape(batch: Any) -> tuple[int, ...]:
    """The shape of the first tensor that has a dimension: it tells the batch size."""
    if isinstance(batch, Tensor):
        return tuple(batch.shape)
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

    def cut(tensor: Tensor) -> Tensor:
        if not tensor.dim() or len(tensor) % size:
            return tensor
        return tensor.unflatten(0, (size, -1))[examples].flatten(0, 1)

    return map_tensors(batch, cut)


def as_batches(data: Any, has_criterion: bool) -> Iterable[Any]:
    """A loader, a list of batches or one batch, as something to iterate over many times."""
    if isinstance(data, Dataset):
        raise TypeError("data is a Dataset. Wrap it: DataLoader(dataset, batch_size=256).")
    if isinstance(data, Iterator):
        raise TypeError("data is an iterator, and is needed more than once. Pass list(data).")
    if isinstance(data, DataLoader):
        data = _repeatable(data)
    elif _is_one_batch(data, has_criterion):
        data = [data]
    if isinstance(data, list):
        data = [batch for batch in data if batch is not None and batch_size(batch)]
    if known_length(data) == 0:
        raise ValueError(EMPTY)
    return data


def known_length(batches: Iterable[Any]) -> int | None:
    """The number of batches, where it can be trusted without a pass."""
    if isinstance(getattr(batches, "dataset", None), IterableDataset):
        return None
    return len(batches) if isinstance(batches, Sized) else None


def _is_one_batch(data: Any, has_criterion: bool) -> bool:
    if not isinstance(data, list):
        is_record = isinstance(data, tuple | Mapping) or hasattr(data, "to")
        return is_record or not isinstance(data, Iterable)
    if not any(isinstance(item, Tensor) for item in data):
        return False
    # A loader yields (input, target) as a list. Batches that are bare tensors look alike.
    kinds = {(item.dtype, item.shape[1:]) if isinstance(item, Tensor) else None for item in data}
    return has_criterion or len(kinds) > 1


def sampled_order(sampler: Iterable[Any], dataset: Any) -> list[Any]:
    """One pass over a copy of a sampler, which may keep state, and may never end."""
    try:
        limit = len(sampler)  # type: ignore[arg-type]
    except TypeError:
        limit = len(dataset)
    with borrowed_global_state(torch.device("cpu")) as seed:
        seed(0)
        return list(itertools.islice(copy.deepcopy(sampler, {id(dataset): dataset}), limit))


class _RepeatableLoader(DataLoader):
    def __iter__(self) -> Any:
        assert self.generator is not None
        self.generator.manual_seed(0)
        return super().__iter__()


def _repeatable(loader: DataLoader) -> DataLoader:
    """A twin with a fixed order and workers of its own, so a running epoch is not disturbed."""
    if type(loader).__iter__ is not DataLoader.__iter__:
        return loader  # a subclass that does more than we could rebuild
    order: dict[str, Any]
    if isinstance(loader.dataset, IterableDataset):
        order = {"batch_size": loader.batch_size, "drop_last": loader.drop_last}
    elif loader.batch_sampler is None:
        order = {"sampler": sampled_order(loader.sampler, loader.dataset), "batch_size": None}
    elif type(loader.batch_sampler) is BatchSampler and _is_plain_shuffle(loader):
        order = {"batch_size": loader.batch_size, "drop_last": loader.drop_last}
    else:
        order = {"batch_sampler": sampled_order(loader.batch_sampler, loader.dataset)}
    return _RepeatableLoader(
        loader.dataset,
        collate_fn=loader.collate_fn,
        num_workers=loader.num_workers,
        worker_init_fn=loader.worker_init_fn,
        multiprocessing_context=loader.multiprocessing_context,
        generator=torch.Generator(),
        **order,
    )


def _is_plain_shuffle(loader: DataLoader) -> bool:
    sampler = loader.sampler
    if type(sampler) is not RandomSampler or sampler.replacement:
        return False
    return len(sampler) == len(loader.dataset)  # type: ignore[arg-type]
