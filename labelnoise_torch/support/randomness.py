"""Random numbers that leave the global generators as they were."""

import hashlib
import math
import random
import secrets
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from numbers import Integral
from typing import Any

import numpy as np
import torch
from torch import Tensor


def mix(*keys: object) -> int:
    """Hash keys to a 63-bit seed, so that neighbouring keys give unrelated streams."""
    return int.from_bytes(hashlib.blake2b(repr(keys).encode(), digest_size=8).digest()) >> 1


def resolve_seed(seed: int | None) -> int:
    """The seed as given, or a fresh one from the operating system."""
    if seed is None:
        return secrets.randbits(63)
    if isinstance(seed, bool) or not isinstance(seed, Integral):
        raise TypeError(f"seed must be a whole number or None, got {seed!r}.")
    return int(seed)


def generator_for(device: torch.device, *keys: object) -> torch.Generator:
    """A private generator whose stream is fixed by ``keys``."""
    return torch.Generator(device).manual_seed(mix(*keys))


_BYTE_TO_SIGNS = (torch.arange(256)[:, None] >> torch.arange(8) & 1) * 2 - 1


def signs(shape: Sequence[int], like: Tensor, generator: torch.Generator) -> Tensor:
    """Independent ±1 entries, of the dtype and on the device of ``like``."""
    size = math.prod(shape)
    if like.device.type != "cpu" or size < 4096:
        return like.new_empty(tuple(shape)).random_(2, generator=generator).mul_(2).sub_(1)
    # The CPU generator is slow and serial, so take eight signs from each draw.
    draws = torch.randint(256, (-(-size // 8),), generator=generator)
    return _BYTE_TO_SIGNS.to(like.dtype).index_select(0, draws).view(-1)[:size].view(tuple(shape))


def normal(shape: Sequence[int], like: Tensor, generator: torch.Generator) -> Tensor:
    """Independent standard normal entries, of the dtype and on the device of ``like``."""
    return like.new_empty(tuple(shape)).normal_(generator=generator)


@contextmanager
def borrowed_global_state(device: torch.device) -> Iterator[Callable[[int], None]]:
    """Let a user's code draw from the global generators, and put their state back afterwards.

    Yields a function that seeds them, which makes random augmentations and layers repeatable.
    """
    generators = [torch.default_generator]
    if device.type == "cuda":
        generators.append(torch.cuda.default_generators[device.index or 0])

    def seed(value: int) -> None:
        random.seed(value)
        np.random.seed(value)
        for generator in generators:
            generator.manual_seed(value)

    with ExitStack() as stack:
        stack.callback(random.setstate, random.getstate())
        stack.callback(np.random.set_state, np.random.get_state())
        for generator in generators:
            stack.callback(generator.set_state, generator.get_state())
        yield seed


@contextmanager
def rewound_generators(owner: Any) -> Iterator[None]:
    """Put back the generators that a sampler or a data set keeps among its attributes."""
    with ExitStack() as stack:
        _rewind_on_exit(owner, stack, depth=5)
        yield


def _rewind_on_exit(value: Any, stack: ExitStack, depth: int) -> None:
    if isinstance(value, torch.Generator | np.random.RandomState):
        stack.callback(value.set_state, value.get_state())  # type: ignore[arg-type]
    elif isinstance(value, np.random.Generator):
        stack.callback(setattr, value.bit_generator, "state", value.bit_generator.state)
    elif isinstance(value, random.Random) and not isinstance(value, random.SystemRandom):
        stack.callback(value.setstate, value.getstate())
    elif depth and hasattr(value, "__self__"):
        _rewind_on_exit(value.__self__, stack, depth - 1)
    elif depth:
        # A short list may be a chain of transforms; a long one is the data.
        is_chain = isinstance(value, list | tuple) and len(value) <= 32
        for child in value if is_chain else list(getattr(value, "__dict__", {}).values()):
            if not isinstance(child, type | type(math) | Tensor | str):
                _rewind_on_exit(child, stack, depth - 1)
