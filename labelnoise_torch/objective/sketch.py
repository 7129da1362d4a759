"""A short vector in the place of measured weights that no rank may hold whole.

The checks move the point and compare gradients, and need it on every rank. So a large parameter has
only a few entries in ``x``, whose change is repeated over all of it:

    weight = the model's own + tiled (x − x₀)        the gradient in x = the weight's, folded

That moves every weight, and is a linear function of ``x``, so the checks hold as they are. The
trace does not use ``x``: it reads the graph, whose leaves have the shapes of the parameters. The
eigenvalues take sharded vectors (``sharded_hessian.py``).
"""

import math
from collections.abc import Callable, Sequence
from functools import partial

import torch
from torch import Tensor

from .shards import Shards
from .stand_ins import is_stand_in, on_demand

Shift = Callable[[int, Tensor], object]  # changes a whole parameter in place, given its place
_TILE = 4093  # a prime, so that the rows of a matrix move differently
# Measured weights may be held whole if they are this few, or this share of one rank's shards, as
# those of an adapter are.
_FEW, _SMALL_SHARE = 2**16, 1 / 8
_FEW_WRITTEN_OUT = 2**20


def size_in_sketch(leaf: Tensor) -> int:
    return _TILE if is_stand_in(leaf) else leaf.numel()


def _tiles(tensor: Tensor, size: int) -> tuple[Tensor, Tensor]:
    """Its entries in rows of this size, and those that are left."""
    flat, end = tensor.reshape(-1), tensor.numel() - tensor.numel() % size
    return flat[:end].view(-1, size), flat[end:]


def add_folded(piece: Tensor, gradient: Tensor) -> None:
    """Add a parameter's gradient to that of its ``piece`` of the point."""
    rows, rest = _tiles(gradient, max(len(piece), 1))
    piece += rows.sum(0)
    piece[: len(rest)] += rest


class Sketch:
    """For these measured ``parameters``, of a model that has so many in ``total``."""

    def __init__(self, shards: Shards, parameters: Sequence[Tensor], total: int) -> None:
        self.shards, self.parameters = shards, parameters
        self.sizes = [min(p.numel(), _TILE) for p in parameters]
        self._room = _SMALL_SHARE * total / shards.ranks.size

    @classmethod
    def if_needed(cls, shards: Shards, parameters: Sequence[Tensor], total: int) -> "Sketch | None":
        sketch = cls(shards, parameters, total)
        return sketch if sum(p.numel() for p in parameters) > max(_FEW, sketch._room) else None

    def has_room_for(self, places: set[int]) -> bool:
        """Whether a rank may hold a few vectors of these parameters."""
        size = sum(self.parameters[place].numel() for place in places)
        return size <= max(_FEW_WRITTEN_OUT, self._room)

    def point(self, dtype: torch.dtype) -> Tensor:
        """``x₀``. A small parameter is in it as it is."""
        return torch.cat([self._piece(p, dtype) for p in self.parameters])

    def _piece(self, parameter: Tensor, dtype: torch.dtype) -> Tensor:
        if parameter.numel() <= _TILE:
            return self.shards.value(parameter).reshape(-1).to(dtype)
        return torch.full((_TILE,), _usual_size(parameter), dtype=dtype, device=self.shards.device)

    def leaves_at(self, x: Tensor, shift: Shift | None) -> list[Tensor]:
        leaves, key = [], object()
        for place, (piece, p) in enumerate(zip(x.split(self.sizes), self.parameters, strict=True)):
            if p.numel() <= _TILE:
                leaves.append(piece.view(p.shape).clone())
                if shift is not None:
                    shift(place, leaves[-1])
                continue
            change = piece - _usual_size(p)
            make = partial(self._whole, place, change if change.any() else None, shift, x.dtype)
            read = partial(self.shards.kept, (key, place), p, make)
            leaves.append(on_demand(read, p.shape, x.dtype, x.device))
        return [leaf.requires_grad_() for leaf in leaves]

    def _whole(
        self, place: int, change: Tensor | None, shift: Shift | None, dtype: torch.dtype
    ) -> Tensor:
        whole = self.shards.fetch(self.parameters[place]).to(dtype)
        if change is not None:
            rows, rest = _tiles(whole, _TILE)
            rows += change
            rest += change[: len(rest)]
        if shift is not None:
            shift(place, whole)
        return whole

    def own_part(self, values: Sequence[Tensor], dtype: torch.dtype) -> Tensor:
        """This rank's part of a vector. Each of the ``values`` is sharded as its parameter is, or
        is one number for all of it."""
        parts = map(self.shards.own_part, self.parameters, values)
        return torch.cat([part.reshape(-1).to(self.shards.device, dtype) for part in parts])


def _usual_size(parameter: Tensor) -> float:
    """That of an entry, as a power of two, which every dtype holds exactly."""
    return 2.0 ** -round(math.log2(math.prod(parameter.shape[1:]) or 1) / 2)
