"""The user's data as batches: copy, count, cut and join them, and read a loader repeatably.

A batch is any nest of tuples, mappings and dataclasses. Its examples are taken to lie along the
first dimension of its tensors. That is a guess, which ``rebatching.py`` checks.
"""

import copy
import dataclasses
import itertools
import warnings
from collections.abc import Iterable, Iterator, Mapping, MutableMapping, Sequence, Sized
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor
from torch.nn.utils.rnn import PackedSequence
from torch.utils.data import (
    BatchSampler,
    DataLoader,
    Dataset,
    DistributedSampler,
    IterableDataset,
    RandomSampler,
    SequentialSampler,
)

from ..support.failures import Attempt, users_code
from ..support.nested import kind_of, leaves, mapped
from ..support.randomness import borrowed_global_state, generator_for
from ..support.validation import base_named

EMPTY = "data is empty, or all its labels are ignored. Pass at least one labelled example."
# Two shuffles of a few examples can agree by chance.
_EPOCHS_WATCHED, _DRAWS_WATCHED = 12, 3
_COUNTS_OF_RANKS = ("num_replicas", "num_processes")  # as torch and Accelerate name it
# A tensor, or a batch object with a ``to`` method of its own.
_MOVABLE = kind_of(lambda v: callable(getattr(v, "to", None)) and not isinstance(v, Mapping))


class BatchIndex(int):
    """The place of a batch in its epoch. Batches that are joined take that of the first."""


def prepared(batch: Any, like: Tensor) -> Any:
    """A private copy of the batch, which a loss may change in place, on the device of ``like``."""
    with users_code:
        return mapped(batch, _MOVABLE, lambda value: _private_copy(value, like))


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
    """A copy that requires a gradient. Inside ``torch.func``, only a factory can ask for one."""
    return tensor + torch.zeros_like(tensor, requires_grad=True)


def leading_shape(batch: Any) -> tuple[int, ...]:
    """The shape of the first tensor that has a dimension: it tells the batch size."""
    for value in leaves(batch, whole=(Tensor, PackedSequence)):
        if isinstance(value, PackedSequence):
            return (int(value.batch_sizes[0]),)
        if isinstance(value, Tensor) and value.dim():
            return tuple(value.shape)
    return ()


def batch_size(batch: Any) -> int:
    """The number of examples, or 1 for a batch without tensors."""
    return (leading_shape(batch) or (1,))[0]


def take(batch: Any, examples: Tensor) -> Any:
    """The batch with only these ``examples``, a vector of indices that may repeat.

    A tensor with several rows for each example keeps them together, and one whose length is no
    multiple of the batch size stays whole. An ``Attempt`` catches what this raises.
    """
    size = batch_size(batch)

    def cut(value: Any) -> Tensor:
        if not isinstance(value, Tensor):
            raise TypeError(f"A {type(value).__name__} cannot be cut.")
        if not value.dim() or len(value) % size:
            return value
        piece = value.detach().unflatten(0, (size, -1))[examples].flatten(0, 1)
        return piece.requires_grad_(value.is_leaf and value.requires_grad)

    with users_code:
        return mapped(batch, _MOVABLE, cut)


@contextmanager
def on_guessed_batches(*expected: type[Exception]) -> Iterator[Attempt]:
    """An ``Attempt`` to run the loss on batches from ``take`` or ``joined``, which it may reject.

    torch's warning about targets of another size is dropped, as those batches are not the user's.
    """
    with warnings.catch_warnings(), Attempt(ValueError, *expected) as attempt:
        warnings.filterwarnings("ignore", "Using a target size")
        yield attempt


@dataclasses.dataclass(frozen=True, eq=False)
class Pieces:
    """The batches of ``whole``, each cut evenly in pieces of at most ``size`` examples."""

    whole: Iterable[Any]
    size: int

    def of(self, batch: Any) -> Iterator[Any]:
        """The pieces of one batch."""
        if (examples := batch_size(batch)) <= self.size:
            return iter([batch])
        parts = torch.arange(examples, device="cpu").tensor_split(-(-examples // self.size))
        return (take(batch, part) for part in parts)

    def __iter__(self) -> Iterator[Any]:
        return (piece for batch in self.whole for piece in self.of(batch))


def joined(batches: Sequence[Any]) -> Any:
    """One batch of the examples of several. An ``Attempt`` catches what this raises."""
    sizes = [batch_size(batch) for batch in batches]
    with users_code:
        return _joined(batches, sizes)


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


def as_batches(
    data: Any, has_criterion: bool, batch_statistics: bool = False, is_share: bool = False
) -> Iterable[Any]:
    """A loader, a list of batches or one batch, as something that gives the same at every pass.

    With ``batch_statistics``, a shuffling loader gives full batches in one fixed random order.
    ``is_share`` says that other ranks hold the rest of the data.
    """
    if isinstance(data, Dataset):
        raise TypeError("data is a Dataset. Wrap it: DataLoader(dataset, batch_size=256).")
    if base_named(data, "LightningDataModule"):
        raise TypeError("data is a LightningDataModule. Pass its train_dataloader().")
    members = data.values() if isinstance(data, Mapping) else data if isinstance(data, list) else ()
    if base_named(data, "CombinedLoader") or any(isinstance(m, DataLoader) for m in members):
        raise TypeError(
            "data holds several loaders. Pass a list of the batches that your loss gets, such as "
            "[{'a': a, 'b': b} for a, b in zip(loader_a, loader_b)]."
        )
    if isinstance(data, Iterator):
        raise TypeError("data is an iterator, and is needed more than once. Pass list(data).")
    if isinstance(data, DataLoader):
        if not is_share and is_one_share(data) and not _can_take_all(data):
            raise ValueError(
                "data gives this process only its share of the examples. Pass distributed=True on "
                "every rank, or pass a plain DataLoader of the whole data set."
            )
        data = _repeatable(data, batch_statistics, is_share)
    elif _is_one_batch(data, has_criterion):
        data = [data]
    if isinstance(data, list):
        data = [batch for batch in data if batch is not None and batch_size(batch)]
    if known_length(data) == 0 and not is_share:
        raise ValueError(EMPTY)
    return data


def known_length(batches: Iterable[Any]) -> int | None:
    """The number of batches, where it can be trusted without a pass."""
    if isinstance(getattr(batches, "dataset", None), IterableDataset):
        return None
    is_sized = isinstance(batches, Sized) and not isinstance(batches, Iterator)
    return len(batches) if is_sized else None  # type: ignore[arg-type]


def some_batches(batches: Iterable[Any], indices: list[int]) -> Iterable[Any] | None:
    """These of what ``as_batches`` gave, or ``None`` if the others would have to be read too."""
    if isinstance(batches, Sequence):
        return [batches[index] for index in indices]
    if isinstance(batches, _RepeatableLoader) and isinstance(order := batches.batch_sampler, list):
        some = copy.copy(batches)
        vars(some).update(batch_sampler=[order[index] for index in indices])
        return some
    return None


def size_with_rest(batches: Iterable[Any]) -> int | None:
    """For what ``as_batches`` made of a loader that keeps a short last batch: its batch size."""
    loader = getattr(batches, "given", batches)
    if not isinstance(loader, DataLoader):
        return None
    owner = loader if isinstance(loader.batch_sampler, list | None) else loader.batch_sampler
    return None if getattr(owner, "drop_last", True) else getattr(owner, "batch_size", None)


def is_one_share(data: Any) -> bool:
    """Whether this is a loader that gives each of several ranks a part of its data set."""
    if not isinstance(data, DataLoader):
        return False
    parts = _index_sampler(data), data.batch_sampler, data.dataset
    counts = (getattr(part, name, 1) for part in parts for name in _COUNTS_OF_RANKS)
    return any(isinstance(count, int) and count > 1 for count in counts)


def _can_take_all(loader: DataLoader) -> bool:
    """Whether only torch's own sampler makes it a share, which ``_order`` can undo."""
    is_plain = _iterates_as(loader, DataLoader) and type(loader.batch_sampler) is BatchSampler
    return is_plain and _iterates_as(_index_sampler(loader), DistributedSampler)


def _is_one_batch(data: Any, has_criterion: bool) -> bool:
    if not isinstance(data, list):
        is_record = isinstance(data, tuple | Mapping) or hasattr(data, "to")
        return is_record or not isinstance(data, Iterable)
    if not any(isinstance(item, Tensor) for item in data):
        return False
    # A loader yields (input, target) as a list. Batches that are bare tensors look alike.
    kinds = {(item.dtype, item.shape[1:]) if isinstance(item, Tensor) else None for item in data}
    return has_criterion or len(kinds) > 1


def may_be_one_batch(data: Any) -> bool:
    """Whether this list of batches could as well be the tensors of one, as a loader yields them."""
    if not (isinstance(data, list) and all(isinstance(item, Tensor) for item in data)):
        return False
    return len({item.shape[:1] for item in data}) == 1


def _copied(sampler: Any, dataset: Any) -> Any:
    """A sampler may keep state, so only a copy of it is run. The data set is not copied."""
    return copy.deepcopy(sampler, {id(dataset): dataset})


def _epoch(sampler: Any, dataset: Any, number: int) -> list[Any]:
    """What a sampler yields in the epoch of this ``number``. It may never end by itself."""
    try:
        limit = len(sampler)
    except TypeError:
        limit = len(dataset)
    for owner in (sampler, getattr(sampler, "sampler", None)):
        if number and hasattr(owner, "set_epoch"):
            owner.set_epoch(number)  # type: ignore[union-attr]
    with borrowed_global_state(torch.device("cpu")) as seed:
        seed(number)
        return list(itertools.islice(sampler, limit))


def _shuffles(sampler: Any, dataset: Any) -> bool:
    """Whether its order changes from one epoch to another."""
    own = _copied(sampler, dataset)
    epochs = (list(map(str, _epoch(own, dataset, number))) for number in range(_EPOCHS_WATCHED))
    first = next(epochs)
    return any(epoch != first for epoch in epochs)


def _warn_of_draws(sampler: Any, dataset: Any, order: list[Any]) -> None:
    own, drawn = _copied(sampler, dataset), sorted(map(str, order))
    if any(sorted(map(str, _epoch(own, dataset, n))) != drawn for n in range(_DRAWS_WATCHED)):
        warnings.warn(
            f"The loader's sampler draws other examples in each epoch, and one fixed draw of "
            f"{len(order):,} is measured. Error bars do not cover that choice. Pass list(loader) "
            "to accept one draw, or a loader without the sampler to measure every example.",
            stacklevel=2,
        )


def _top_sampler(loader: DataLoader) -> Any:
    """The sampler that yields what each batch is fetched with."""
    return loader.sampler if loader.batch_sampler is None else loader.batch_sampler


def _index_sampler(loader: DataLoader) -> Any:
    """The sampler that yields single examples."""
    return getattr(_top_sampler(loader), "sampler", loader.sampler)


def _order(loader: DataLoader, batch_statistics: bool, is_share: bool) -> list[Any]:
    """The indices of each batch. They cover what training sees over many epochs, not in one."""
    dataset: Any = loader.dataset
    top, indices = _top_sampler(loader), _index_sampler(loader)
    drops = getattr(top, "drop_last", False) is True and top is not indices
    if type(top) is not BatchSampler:
        top = _copied(top, dataset)
        if drops and _shuffles(top, dataset):
            top.drop_last = False
        return _epoch(top, dataset, 0)

    if _iterates_as(indices, RandomSampler) and len(indices) >= len(indices.data_source):
        shuffles, order = True, _everything(indices.data_source, batch_statistics)
    elif _iterates_as(indices, SequentialSampler):
        shuffles, order = False, list(indices)
    elif _iterates_as(indices, DistributedSampler):
        # The sampler itself would repeat or drop examples, to make the shares equal.
        shuffles = indices.shuffle
        order = _everything(indices.dataset, shuffles and batch_statistics)
        order = order if shuffles else order[: indices.total_size]
        order = order[indices.rank :: indices.num_replicas] if is_share else order
    else:
        shuffles = drops and _shuffles(indices, dataset)
        order = _epoch(_copied(indices, dataset), dataset, 0)
        _warn_of_draws(indices, dataset, order)
    if drops and shuffles and batch_statistics:
        # The statistics of a short batch are unlike any that training meets, so it is filled.
        order += order[: -len(order) % top.batch_size]
    return list(BatchSampler(order, top.batch_size, drop_last=drops and not shuffles))


def _iterates_as(value: Any, base: type[Iterable[Any]]) -> bool:
    """Whether this is a ``base``, or a subclass that has no ``__iter__`` of its own."""
    return isinstance(value, base) and type(value).__iter__ is base.__iter__


def _everything(dataset: Sized, shuffled: bool) -> list[int]:
    """All indices. Batch statistics need them ``shuffled``, as data may be sorted by class."""
    if not shuffled:
        return list(range(len(dataset)))
    generator = generator_for(torch.device("cpu"), 0)
    return torch.randperm(len(dataset), generator=generator, device="cpu").tolist()


class _RepeatableLoader(DataLoader):
    """Its workers get the same seeds at every pass."""

    given: DataLoader  # by the user

    def __iter__(self) -> Any:
        assert self.generator is not None
        self.generator.manual_seed(0)
        return super().__iter__()


def _repeatable(loader: DataLoader, batch_statistics: bool, is_share: bool) -> DataLoader:
    """A copy with a fixed order and workers of its own, so a running epoch is not disturbed."""
    is_stream = isinstance(loader.dataset, IterableDataset)
    if not _iterates_as(loader, DataLoader):
        # A subclass does more than we could rebuild, so at most its order is replaced.
        is_padded = is_share and vars(loader).get("batch_size") and is_one_share(loader)
        if not is_stream and (vars(loader).get("drop_last") or is_padded):
            order, loader = _order(loader, batch_statistics, is_share), copy.copy(loader)
            vars(loader).update(batch_sampler=order, persistent_workers=False)
        return loader
    options: dict[str, Any]
    if is_stream:
        options = {"batch_size": loader.batch_size, "drop_last": loader.drop_last}
    elif loader.batch_sampler is None:
        options = {"sampler": _order(loader, batch_statistics, is_share), "batch_size": None}
    else:
        options = {"batch_sampler": _order(loader, batch_statistics, is_share)}
    repeatable = _RepeatableLoader(
        loader.dataset,
        collate_fn=loader.collate_fn,
        num_workers=loader.num_workers,
        worker_init_fn=loader.worker_init_fn,
        multiprocessing_context=loader.multiprocessing_context,
        generator=torch.Generator(),
        **options,
    )
    repeatable.given = loader
    return repeatable
