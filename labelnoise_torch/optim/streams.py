"""Random streams that are a function of the seed and the step, so that they resume exactly.

    generator's seed = hash(seed, purpose, rank, number of the draw in its step) + step · stride

So a checkpoint needs a few integers and no generator's state, and that of rank 0 serves any number
of ranks. A second pass of SAM over a batch starts the count again, and gets the same labels.
"""

from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass
from functools import lru_cache
from operator import is_
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from ..support.devices import on_device
from ..support.internals import marks_of_last_seeding, version
from ..support.randomness import mix

_STRIDE = 0x9E3779B97F4A7C15  # odd, as the CPU generator reads only the lowest 32 bits
_HAS_DISTRIBUTED = dist.is_available()
_stream_seed = lru_cache(maxsize=256)(mix)
_seeding: list[object] = []  # the marks of the last torch.manual_seed
_given = Counter[int]()  # how often each default seed has come up since then
_steps_of_all = 0  # wrappers in this process: another one that shares weights moves them too


def is_distributed() -> bool:
    return _HAS_DISTRIBUTED and dist.is_initialized()


def default_seed(parameters: list[Tensor]) -> int:
    """A seed from the state of torch's global generator, which is only read. So it repeats after
    ``torch.manual_seed``. The first weights tell apart two optimizers of one model."""
    first = parameters[0].detach()
    first = first.to_local() if hasattr(first, "to_local") else first
    weights = [] if first.is_meta else first.flatten()[:8].tolist()
    seed = mix(torch.get_rng_state().numpy().tobytes(), weights)
    # Where those are equal too, the order does, counted from the last manual_seed.
    marks = marks_of_last_seeding()
    if not _seeding or not all(map(is_, marks, _seeding)):
        _seeding[:] = marks
        _given.clear()
    _given[seed] += 1
    return seed if _given[seed] == 1 else mix(seed, _given[seed])


@dataclass(slots=True)
class _FirstPass:
    """The state at the first draw of labels in a step. A few ``weights`` may stand for all."""

    target: Tensor
    weights: list[Tensor]
    versions: list[object]
    steps_of_all: int

    def is_repeated_on(self, target: Tensor) -> bool:
        """Only SAM moves the weights, clears the gradient, and comes back with the same target."""
        moved = sum(version(p) != old for p, old in zip(self.weights, self.versions, strict=True))
        # A forward pass may move a few, as an embedding with max_norm does.
        if self.steps_of_all != _steps_of_all or 2 * moved <= len(self.weights):
            return False
        if any(p.grad is not None and p.grad.any() for p in self.weights):
            return False
        return target.device == self.target.device and target.equal(self.target)


class Streams:
    """The generators of one run, and the counters that they are seeded from."""

    def __init__(self, seed: int) -> None:
        self.seed, self.step = seed, 0
        self.label_draws = self.probe_draws = 0  # in this step
        self.first_pass: _FirstPass | None = None  # until it is repeated
        self.is_repeating = False
        self.moved_weight: Tensor | None = None  # one that the last step moved; it stands for all
        self.buffers: dict[tuple, tuple[Tensor, list[Tensor]]] = {}  # to draw gradient noise into
        self._rank: int | None = None
        self._generators: dict[torch.device, torch.Generator] = {}

    def agree_on_seed(self, groups: list[dict[str, Any]]) -> None:
        """Adopt the seed of rank 0, which is the one that a checkpoint keeps."""
        if self._rank is None and is_distributed():
            seeds = [self.seed]
            with on_device(next(p for group in groups for p in group["params"]).device):
                dist.broadcast_object_list(seeds, src=0)
            self.seed, self._rank = seeds[0], dist.get_rank()

    def for_labels(self, target: Tensor, trainable: Callable[[], list[Tensor]]) -> torch.Generator:
        """For one draw of labels. It differs between ranks, which hold different examples."""
        if self.label_draws:
            if self.first_pass is not None and self.first_pass.is_repeated_on(target):
                self.repeat_pass()
        elif not self.is_repeating:
            weights = trainable() if self.moved_weight is None else [self.moved_weight]
            self.first_pass = _FirstPass(target, weights, [*map(version, weights)], _steps_of_all)
        self.label_draws += 1
        return self._seeded(target.device, "labels", self._rank or 0, self.label_draws)

    def repeat_pass(self) -> None:
        """Draw this step's labels again. A repeat is recognised only once in a step, so that
        weights which move behind our back cannot freeze the labels."""
        self.label_draws, self.first_pass, self.is_repeating = 0, None, True

    def for_probes(self, device: torch.device) -> torch.Generator:
        """The penalty's. A stream of its own leaves the labels as they are without it."""
        self.probe_draws += 1
        return self._seeded(device, "probes", self._rank or 0, self.probe_draws)

    def for_gradients(self, device: torch.device, *shard: object) -> torch.Generator:
        """Equal on all ranks that hold the same shard, or the replicas would drift apart."""
        return self._seeded(device, "gradients", *shard)

    def advance(self) -> None:
        """Go on to the next step."""
        global _steps_of_all
        _steps_of_all += 1
        self.step += 1
        self.first_pass, self.is_repeating = None, False
        self.label_draws = self.probe_draws = 0

    def _seeded(self, device: torch.device, *keys: object) -> torch.Generator:
        """A stream counts up from its own seed, so no two of its steps can collide."""
        generator = self._generators.get(device)
        if generator is None:
            generator = self._generators[device] = torch.Generator(device)
        start = _stream_seed(self.seed, *keys)
        return generator.manual_seed((start + self.step * _STRIDE) % 2**63)
