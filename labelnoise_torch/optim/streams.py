"""Random streams that are a function of the seed and the step, so that they resume exactly."""

from collections import Counter
from functools import lru_cache
from operator import is_
from typing import Any

import torch
import torch.distributed as dist

from ..support.devices import on_device
from ..support.internals import marks_of_last_seeding
from ..support.randomness import mix

_STRIDE = 0x9E3779B97F4A7C15  # odd, as the CPU generator reads only the lowest 32 bits
_HAS_DISTRIBUTED = dist.is_available()
_stream_seed = lru_cache(maxsize=256)(mix)
_seeding: list[object] = []
_given = Counter[int]()  # how often each default seed has come up since then


def is_distributed() -> bool:
    return _HAS_DISTRIBUTED and dist.is_initialized()


def default_seed(parameters: list[torch.Tensor]) -> int:
    """From the state of torch's global generator, which is only read. So it repeats after
    ``torch.manual_seed``. The weights tell apart two optimizers of one model."""
    first = parameters[0].detach()
    first = first.to_local() if hasattr(first, "to_local") else first
    weights = [] if first.is_meta else first.flatten()[:8].tolist()
    seed = mix(torch.get_rng_state().numpy().tobytes(), weights)
    # Where those are equal too, the order does, counted from the last manual_seed.
    if not all(map(is_, marks := marks_of_last_seeding(), _seeding)) or not _seeding:
        _seeding[:] = marks
        _given.clear()
    _given[seed] += 1
    return seed if _given[seed] == 1 else mix(seed, _given[seed])


class Streams:
    """Each draw gets a generator seeded from the step, its place in the step, and its owner."""

    probe_draws = 0

    def __init__(self, seed: int) -> None:
        self.seed = seed
        self.step = 0
        self.label_draws = 0
        self.buffers: dict[tuple, tuple[torch.Tensor, list[torch.Tensor]]] = {}  # to draw into
        self._rank: int | None = None
        self._generators: dict[torch.device, torch.Generator] = {}

    def __getstate__(self) -> dict:
        return {**self.__dict__, "buffers": {}, "_rank": None, "_generators": {}}

    def agree_on_seed(self, groups: list[dict[str, Any]]) -> None:
        """Adopt the seed of rank 0, which is the one that a checkpoint keeps."""
        if self._rank is None and is_distributed():
            seeds = [self.seed]
            with on_device(next(p for group in groups for p in group["params"]).device):
                dist.broadcast_object_list(seeds, src=0)
            self.seed, self._rank = seeds[0], dist.get_rank()

    def for_labels(self, device: torch.device) -> torch.Generator:
        """Differs between ranks, which hold different examples."""
        self.label_draws += 1
        return self._seeded(device, "labels", self._rank or 0, self.label_draws)

    def for_probes(self, device: torch.device) -> torch.Generator:
        """The penalty's. A stream of its own leaves the labels as they are without it."""
        self.probe_draws += 1
        return self._seeded(device, "probes", self._rank or 0, self.probe_draws)

    def for_gradients(self, device: torch.device, *shard: object) -> torch.Generator:
        """Equal on all ranks that hold the same shard, or the replicas would drift apart."""
        return self._seeded(device, "gradients", *shard)

    def advance(self) -> None:
        self.step += 1
        self.label_draws = self.probe_draws = 0

    def _seeded(self, device: torch.device, *keys: object) -> torch.Generator:
        """A stream counts up from its own seed, so no two of its steps can collide."""
        generator = self._generators.get(device)
        if generator is None:
            generator = self._generators[device] = torch.Generator(device)
        start = _stream_seed(self.seed, *keys)
        return generator.manual_seed((start + self.step * _STRIDE) % 2**63)
