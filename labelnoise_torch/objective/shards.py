"""Fetch the tensors of a sharded model one at a time, from the ranks that hold their parts.

FSDP2 gathers each layer for a forward and a backward pass, in step on all ranks. A measurement
needs more: second passes, float32 whatever the model trains in, and ranks that take their own ways
through the checks. So FSDP2's hooks are set aside, and each tensor has a stand-in that fetches it
while an operation reads it. The user's shards are only read.

Each entry of a tensor has one *owner* among the ranks that hold it. A sharded vector has on each
rank the entries that it owns.
"""

import math
from collections import OrderedDict, defaultdict
from collections.abc import Callable, Hashable, Iterable, Mapping, Sequence
from functools import partial
from typing import Any, NamedTuple

import torch
import torch.distributed as dist
from torch import Tensor, nn

from ..support.devices import is_sharded
from ..support.internals import place_of_shard
from .ranks import Ranks, Request
from .stand_ins import FEWEST_SHARED, on_demand

# What a rank may ask: for a tensor, for its piece of the ``direction``, or to add to the ``sums``.
_VALUE, _DIRECTION, _ADD = range(3)
# Tensors that have been fetched stay while they are no more than this share of one rank's shards,
# or than this many numbers.
_KEPT_SHARE, _FEW = 1 / 8, 2**17


class _Box(NamedTuple):
    """A block of a tensor."""

    start: tuple[int, ...]
    shape: tuple[int, ...]

    def of(self, tensor: Tensor) -> Tensor:
        return tensor[tuple(slice(a, a + n) for a, n in zip(self.start, self.shape, strict=True))]

    def part(self, number: int, count: int) -> "_Box":
        """One of so many blocks of its rows. A scalar has none, and is the first one's."""
        if not self.shape:
            return self
        first, last = (self.shape[0] * each // count for each in (number, number + 1))
        return _Box((self.start[0] + first, *self.start[1:]), (last - first, *self.shape[1:]))


def _held_box(tensor: Tensor) -> _Box:
    if is_sharded(tensor):
        return _Box(*place_of_shard(tensor))
    return _Box((0,) * tensor.dim(), tuple(tensor.shape))


def _owned_boxes(held: Sequence[_Box]) -> dict[int, _Box]:
    """By rank, for those that own any entry. Ranks that hold the same block share its rows."""
    holders = defaultdict[_Box, list[int]](list)
    for rank, box in enumerate(held):
        holders[box].append(rank)
    parts = {
        rank: box.part(number, len(ranks))
        for box, ranks in holders.items()
        for number, rank in enumerate(ranks if box.shape else ranks[:1])
    }
    return {rank: box for rank, box in parts.items() if math.prod(box.shape)}


class Shards:
    """The sharded ones among some ``tensors``, and the ``measured`` ones. All ranks make it
    together, and from then on it serves the requests of its ``ranks``.

    ``earlier`` has this rank's parts to use in place of the present ones, by ``id``.

    Attributes:
        direction: This rank's part of a vector, by ``id``, which ``fetch_direction`` reads.
        sums: Likewise for the vector to which ``add`` adds.
    """

    def __init__(
        self,
        tensors: Iterable[Tensor],
        measured: Iterable[Tensor],
        earlier: Mapping[int, Any] | None = None,
        ranks: Ranks | None = None,
    ) -> None:
        own = {id(each): each for each in [*filter(is_sharded, tensors), *measured]}
        self._tensors, self._places = [*own.values()], {key: n for n, key in enumerate(own)}
        mesh = next(filter(is_sharded, self._tensors)).device_mesh  # type: ignore[attr-defined]
        self.device = torch.empty(0, device=mesh.device_type).device
        self.ranks, self._earlier = ranks or Ranks(self.device), earlier or {}
        self._held = [_held_box(each) for each in self._tensors]
        by_rank = self.ranks.gather(
            [(t.shape, b) for t, b in zip(own.values(), self._held, strict=True)]
        )
        if len({tuple(shape for shape, _ in each) for each in by_rank}) > 1:
            raise ValueError(
                "The ranks hold different layers, as under pipeline parallelism. Load a checkpoint "
                "into an unsharded model, and measure that."
            )
        self._owned = [_owned_boxes([b for _, b in each]) for each in zip(*by_rank, strict=True)]
        for tensor, boxes in zip(self._tensors, self._owned, strict=True):
            if sum(math.prod(box.shape) for box in boxes.values()) != tensor.numel():
                raise ValueError(
                    f"The shards of a tensor of shape {tuple(tensor.shape)} do not tile it. Load a "
                    "checkpoint into an unsharded model, and measure that."
                )
        self.direction: dict[int, Tensor] = {}
        self.sums: dict[int, Tensor] = {}
        self._room = max(_KEPT_SHARE * sum(t.numel() for t in own.values()) / self.ranks.size, _FEW)
        self._kept, self._small = OrderedDict[Hashable, Tensor](), dict[int, Tensor]()
        self._asked = torch.empty(0, device=self.device)  # that this rank's request fills or sends
        self.ranks.serve = self._serve

    def __contains__(self, tensor: Tensor) -> bool:
        return id(tensor) in self._places

    def stand_ins(self) -> dict[int, Tensor]:
        """For the sharded tensors, by ``id``."""
        return {
            id(each): on_demand(partial(self.value, each), each.shape, each.dtype, self.device)
            for each in filter(is_sharded, self._tensors)
        }

    def value(self, tensor: Tensor) -> Tensor:
        """The whole of it, which must not be written. Small ones are fetched only once: they are
        copied whenever the model is put in place, also after the other ranks have given up."""
        if tensor.numel() >= FEWEST_SHARED:
            return self.kept(id(tensor), tensor, partial(self.fetch, tensor))
        if id(tensor) not in self._small:
            self._small[id(tensor)] = self.fetch(tensor)
        return self._small[id(tensor)]

    def kept(self, key: Hashable, like: Tensor, make: Callable[[], Tensor]) -> Tensor:
        """What ``make`` gives, which is as large as ``like``. The latest few are kept."""
        if key not in self._kept:
            while self._kept and sum(t.numel() for t in (like, *self._kept.values())) > self._room:
                self._kept.popitem(last=False)
            self._kept[key] = make()
        self._kept.move_to_end(key)
        return self._kept[key]

    def release(self) -> None:
        """Let go of what is ``kept``."""
        self._kept.clear()

    def forget(self) -> None:
        """All that has been fetched, as the weights may have changed."""
        self.release()
        self._small.clear()

    def own_part(self, tensor: Tensor, like: Tensor | None = None) -> Tensor:
        """The entries of ``tensor`` that this rank owns, or those of one that is sharded alike."""
        place = self._places[id(tensor)]
        if like is None:
            like = self._earlier.get(id(tensor), tensor)
        held = self._held[place]
        local = like.detach().to_local() if is_sharded(like) else like.detach()  # type: ignore[union-attr]
        if (box := self._owned[place].get(self.ranks.index)) is None:
            return local.new_zeros(0)
        start = tuple(a - b for a, b in zip(box.start, held.start, strict=True))
        return _Box(start, box.shape).of(local.expand(held.shape))

    # What one rank may do at any time, while the others measure or wait for a sum.

    def fetch(self, tensor: Tensor) -> Tensor:
        """The whole of it."""
        return self._ask(_VALUE, tensor, self._empty(tensor, tensor.dtype))

    def fetch_direction(self, tensor: Tensor) -> Tensor:
        """The whole of its piece of the ``direction``."""
        return self._ask(_DIRECTION, tensor, self._empty(tensor, self.direction[id(tensor)].dtype))

    def add(self, tensor: Tensor, term: Tensor) -> None:
        """Add a whole ``term`` to its piece of the ``sums``."""
        self._ask(_ADD, tensor, term.to(self.sums[id(tensor)].dtype))

    def _empty(self, like: Tensor, dtype: torch.dtype) -> Tensor:
        with torch.inference_mode(False):
            return torch.empty(like.shape, dtype=dtype, device=self.device)

    def _ask(self, what: int, tensor: Tensor, whole: Tensor) -> Tensor:
        self._asked = whole
        try:
            self.ranks.ask((what, self._places[id(tensor)]))
        finally:
            self._asked = whole.new_empty(0)
        return whole

    @torch.no_grad()
    def _serve(self, requests: list[Request | None]) -> None:
        """Owners talk to each asking rank directly, so it costs no more if they ask for different
        tensors. Both ends of a pair list their messages in the order of the asking ranks."""
        me, messages, arrivals = self.ranks.index, [], list[Callable[[], object]]()
        for asker, request in enumerate(requests):
            if request is None:
                continue
            what, place = request
            owners = self._owned[place]
            for owner, box in owners.items():
                if me not in (asker, owner):
                    continue
                here = box.of(self._asked) if me == asker else None
                there = self._piece(what, place).reshape(box.shape) if me == owner else None
                source, target = (here, there) if what == _ADD else (there, here)
                peer = owner if me == asker else asker
                if target is None:
                    assert source is not None
                    messages.append(
                        dist.P2POp(dist.isend, source.to(self.device).contiguous(), peer)
                    )
                    continue
                if source is None:
                    is_direct = what != _ADD and target.is_contiguous()
                    source = target if is_direct else target.new_empty(box.shape)
                    messages.append(dist.P2POp(dist.irecv, source, peer))
                if source is not target:
                    arrivals.append(partial(target.add_ if what == _ADD else target.copy_, source))
        for work in dist.batch_isend_irecv(messages) if messages else ():
            work.wait()
        for arrival in arrivals:
            arrival()

    def _piece(self, what: int, place: int) -> Tensor:
        tensor = self._tensors[place]
        if what == _VALUE:
            return self.own_part(tensor)
        return (self.direction if what == _DIRECTION else self.sums)[id(tensor)]


def reshard(modules: Iterable[nn.Module]) -> None:
    """After a forward pass alone, FSDP2 leaves other tensors in the place of the parameters."""
    for module in modules:
        if hasattr(type(module), "reshard") and hasattr(type(module), "unshard"):
            module.reshard()  # type: ignore[operator]


def drop_distributed_hooks(modules: Iterable[nn.Module]) -> None:
    """Those that gather and scatter the parameters. A ``Snapshot`` puts them back."""
    for module in modules:
        for hooks in (module._forward_pre_hooks, module._forward_hooks):
            for key, hook in list(hooks.items()):
                home = getattr(getattr(hook, "func", hook), "__module__", None) or ""
                if home.startswith("torch.distributed."):
                    del hooks[key]
