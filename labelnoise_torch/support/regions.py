"""Recognise a tensor, or any view of a part of it, by where it lies in memory.

A loss gets ``labels[:, 1:].reshape(-1)`` and not ``labels``, so ``id`` would not tell that both
hold the same targets.
"""

from collections import defaultdict
from dataclasses import dataclass
from typing import Any, Generic, TypeVar

import torch
from torch.multiprocessing.reductions import StorageWeakRef

from .nested import tensors_in

T = TypeVar("T")


@dataclass(frozen=True)
class Region:
    """Where a tensor lies in memory. Views show as such, and nothing is kept alive."""

    storage: StorageWeakRef
    offset: int
    shape: tuple[int, ...]
    strides: tuple[int, ...]

    @property
    def size(self) -> int:
        return torch.Size(self.shape).numel()

    @property
    def end(self) -> int:
        return self.offset + sum((n - 1) * s for n, s in zip(self.shape, self.strides, strict=True))

    def overlaps(self, other: "Region") -> bool:
        if self == other or self.end < other.offset or other.end < self.offset:
            return self == other
        start = min(self.offset, other.offset)
        marks = torch.zeros(max(self.end, other.end) - start + 1, dtype=torch.bool, device="cpu")
        mine, theirs = (
            marks.as_strided(r.shape, r.strides, r.offset - start) for r in (self, other)
        )
        mine.fill_(True)
        return bool(theirs.any())


def regions_of(tensors: Any) -> list[Region]:
    found = []
    for tensor in tensors_in(tensors):
        try:
            place = tensor.storage_offset(), tuple(tensor.shape), tensor.stride()
            if tensor.numel():
                found.append(Region(StorageWeakRef(tensor.untyped_storage()), *place))  # type: ignore[arg-type]
        except RuntimeError:
            pass  # a sparse, nested or wrapped tensor has no such place
    return found


class Marked(Generic[T]):
    """Regions, each with a mark."""

    def __init__(self) -> None:
        self._by_storage: dict[StorageWeakRef, dict[Region, T]] = defaultdict(dict)

    def add(self, regions: list[Region], mark: T) -> None:
        for region in regions:
            self._by_storage[region.storage][region] = mark

    def among(self, regions: list[Region]) -> list[T]:
        return [
            mark
            for region in regions
            for other, mark in self._by_storage.get(region.storage, {}).items()
            if region.overlaps(other)
        ]
