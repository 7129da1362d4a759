"""Turn what a user calls data into batches that are the same at every pass."""

import copy
import itertools
import warnings
from collections.abc import Iterable, Iterator, Mapping, Sized
from typing import Any

import torch
from torch import Tensor
from torch.utils.data import (
    BatchSampler,
    DataLoader,
    Dataset,
    DistributedSampler,
    IterableDataset,
    RandomSampler,
    SequentialSampler,
)

from ..support.randomness import borrowed_global_state, generator_for
from ..support.validation import base_named
from .batches import batch_size

EMPTY = "data is empty, or all its labels are ignored. Pass at least one labelled example."
# Two shuffles of a few examples can agree by chance.
_EPOCHS_WATCHED, _DRAWS_WATCHED = 12, 3
_COUNTS_OF_RANKS = ("num_replicas", "num_processes")  # as torch and Accelerate name it


def as_batches(
    data: Any, has_criterion: bool, batch_statistics: bool = False, is_share: bool = False
) -> Iterable[Any]:
    """A loader, a list of batches or one batch, as something to iterate over many times.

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


def is_one_share(data: Any) -> bool:
    """Whether this is a loader that gives each of several ranks a part of its data set."""
    if not isinstance(data, DataLoader):
        return False
    parts = _index_sampler(data), data.batch_sampler, data.dataset
    counts = (getattr(part, name, 1) for part in parts for name in _COUNTS_OF_RANKS)
    return any(isinstance(count, int) and count > 1 for count in counts)


def _can_take_all(loader: DataLoader) -> bool:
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


def sampled_order(sampler: Iterable[Any], dataset: Any) -> list[Any]:
    """One pass over a copy of a sampler, which may keep state, and may never end."""
    return _epoch(_copied(sampler, dataset), dataset, 0)


def _copied(sampler: Any, dataset: Any) -> Any:
    return copy.deepcopy(sampler, {id(dataset): dataset})


def _epoch(sampler: Any, dataset: Any, number: int) -> list[Any]:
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
        shuffles, order = drops and _shuffles(indices, dataset), sampled_order(indices, dataset)
        _warn_of_draws(indices, dataset, order)
    if drops and shuffles and batch_statistics:
        # The statistics of a short batch are unlike any that training meets, so it is filled.
        order += order[: -len(order) % top.batch_size]
    return list(BatchSampler(order, top.batch_size, drop_last=drops and not shuffles))


def _iterates_as(value: Any, base: type[Iterable[Any]]) -> bool:
    return isinstance(value, base) and type(value).__iter__ is base.__iter__


def _everything(dataset: Sized, shuffled: bool) -> list[int]:
    """Batch statistics need mixed batches: a data set may be sorted by class."""
    if not shuffled:
        return list(range(len(dataset)))
    return torch.randperm(
        len(dataset), generator=generator_for(torch.device("cpu"), 0), device="cpu"
    ).tolist()


class _RepeatableLoader(DataLoader):
    def __iter__(self) -> Any:
        assert self.generator is not None
        self.generator.manual_seed(0)
        return super().__iter__()


def _repeatable(loader: DataLoader, batch_statistics: bool, is_share: bool) -> DataLoader:
    """A twin with a fixed order and workers of its own, so a running epoch is not disturbed."""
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
    return _RepeatableLoader(
        loader.dataset,
        collate_fn=loader.collate_fn,
        num_workers=loader.num_workers,
        worker_init_fn=loader.worker_init_fn,
        multiprocessing_context=loader.multiprocessing_context,
        generator=torch.Generator(),
        **options,
    )
