"""A fixed sample of the training data, drawn without touching the running loader."""

import copy
import itertools
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

import torch
from torch.utils.data import (
    BatchSampler,
    DataLoader,
    DistributedSampler,
    IterableDataset,
    RandomSampler,
    SequentialSampler,
)

from ..objective.loaders import sampled_order
from ..objective.ranks import Ranks
from ..support.randomness import generator_for, rewound_generators

_ASK_FOR_DATA = "Pass data= to the monitor: a DataLoader, a list of batches or one batch."


@dataclass(frozen=True)
class Sample:
    """This rank's share. ``batches(k)`` gives it in batches ``k`` times the size of training's."""

    batches: Callable[[int], list[Any]]
    can_merge: bool
    is_whole: bool


def draw_sample(loaders: Any, examples: int, ranks: Ranks) -> Sample:
    """From a loader, or from a mapping or list of loaders, whose batches training sees together."""
    if isinstance(loaders, DataLoader):
        return _from_loader(loaders, examples, ranks)
    loaders = getattr(loaders, "iterables", loaders)
    members = list(loaders.values()) if isinstance(loaders, Mapping) else loaders
    if not isinstance(members, list | tuple):
        raise TypeError(
            f"A sample cannot be drawn from a {type(loaders).__name__}. {_ASK_FOR_DATA}"
        )
    samples = [draw_sample(member, examples, ranks) for member in members]

    def batches(_: int) -> list[Any]:
        rows = zip(*(sample.batches(1) for sample in samples), strict=False)
        is_mapping = isinstance(loaders, Mapping)
        return [dict(zip(loaders, row, strict=True)) if is_mapping else list(row) for row in rows]

    return Sample(batches, can_merge=False, is_whole=False)


def _from_loader(loader: DataLoader, examples: int, ranks: Ranks) -> Sample:
    dataset: Any = loader.dataset
    share, size = -(-examples // ranks.size), loader.batch_size
    if isinstance(dataset, IterableDataset):
        try:
            stream = iter(copy.deepcopy(dataset))
        except Exception as error:
            raise TypeError(f"The training stream cannot be copied. {_ASK_FOR_DATA}") from error
        items = list(itertools.islice(stream, share + 1 if size else 8))
        is_whole = ranks.size == 1 and len(items) <= (share if size else 7)
        return _regrouped(loader, items[:share], size, is_whole)

    generator = generator_for(torch.device("cpu"), "sample")
    if loader.batch_sampler is not None and type(loader.batch_sampler) is not BatchSampler:
        # The batches may be built with care, by length or by class, so they are kept whole.
        groups = sampled_order(loader.batch_sampler, dataset)
        count = max(1, share // len(groups[0])) if groups else 0
        chosen = [groups[i] for i in torch.randperm(len(groups), generator=generator)[:count]]
        batches = [_collate(loader, _fetch(dataset, group)) for group in chosen]
        return Sample(lambda _: batches, False, ranks.size == 1 and count >= len(groups))

    sampler = loader.sampler if loader.batch_sampler is None else loader.batch_sampler.sampler  # type: ignore[attr-defined]
    size = getattr(loader.batch_sampler, "batch_size", None)
    is_global = type(sampler) is DistributedSampler
    is_plain = is_global or type(sampler) in (RandomSampler, SequentialSampler)
    population = range(len(dataset)) if is_plain else sampled_order(sampler, dataset)
    count = 8 if size is None else examples if is_global else share
    places = torch.randperm(len(population), generator=generator)[:count].tolist()
    is_whole = count >= len(population) and (is_global or not torch.distributed.is_initialized())
    # One draw with replacement leaves examples out, and so is not the whole.
    is_whole = is_whole and (is_plain or not getattr(sampler, "replacement", False))
    places = places[ranks.index :: ranks.size] if is_global else places
    return _regrouped(loader, _fetch(dataset, [population[i] for i in places]), size, is_whole)


def _fetch(dataset: Any, indices: list[Any]) -> list[Any]:
    with rewound_generators(dataset):
        return [dataset[index] for index in indices]


def _collate(loader: DataLoader, items: Any) -> Any:
    with rewound_generators(loader.collate_fn):
        return loader.collate_fn(items)


def _regrouped(loader: DataLoader, items: list[Any], size: int | None, is_whole: bool) -> Sample:
    def batches(factor: int) -> list[Any]:
        if size is None:
            return [_collate(loader, item) for item in items]
        starts = range(0, len(items), size * factor)
        return [_collate(loader, items[start : start + size * factor]) for start in starts]

    return Sample(batches, can_merge=size is not None, is_whole=is_whole)
