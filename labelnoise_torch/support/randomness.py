"""Random numbers that leave the global generators as they were."""

import hashlib
import math
import random
import secrets
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from functools import partial
from numbers import Integral
from typing import Any

import numpy as np
import torch
from torch import Tensor

from .devices import module_of, on_device
from .failures import despite_interrupt

_MINUS_ONE = torch.tensor(-1.0, device="cpu")  # a Python number would be converted at each use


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


_ONE_IN_EACH_BYTE = 0x0101010101010101


def signs(shape: Sequence[int], like: Tensor, generator: torch.Generator) -> Tensor:
    """Independent ±1 entries, of the dtype and on the device of ``like``."""
    size = math.prod(shape)
    if like.device.type != "cpu" or size < 4096:
        bits = like.new_empty(tuple(shape)).random_(2, generator=generator)
        return torch.add(_MINUS_ONE, bits, alpha=2, out=bits)
    # The CPU generator is slow and serial, so take 64 signs from each draw.
    words = torch.empty(-(-size // 64), dtype=torch.int64, device=like.device)
    words.random_(-(2**63), None, generator=generator)
    bits = (words >> torch.arange(8, device=like.device)[:, None]).bitwise_and_(_ONE_IN_EACH_BYTE)
    # A byte of 0 becomes 1, and one of 1 becomes 255, which is −1.
    drawn = bits.mul_(254).add_(_ONE_IN_EACH_BYTE).view(torch.int8)
    return drawn.view(-1)[:size].to(like.dtype).view(tuple(shape))


def normal(shape: Sequence[int], like: Tensor, generator: torch.Generator) -> Tensor:
    """Independent standard normal entries, of the dtype and on the device of ``like``."""
    return like.new_empty(tuple(shape)).normal_(generator=generator)


def _backend(device: torch.device) -> Any:
    """The module that keeps the global generator of an accelerator."""
    module = None if device.type == "cpu" else module_of(device)
    return module if hasattr(module, "get_rng_state") else None


def _torch_states(device: torch.device) -> list[Tensor]:
    backend = _backend(device)
    return [torch.get_rng_state(), *([backend.get_rng_state(device)] if backend else [])]


def global_mark(device: torch.device) -> int:
    """A number that changes whenever a global generator has been drawn from."""
    _, keys, place, *_ = np.random.get_state()
    states = [state.numpy().tobytes() for state in _torch_states(device)]
    return hash((random.getstate(), np.asarray(keys).tobytes(), place, *states))


def global_rewinder(device: torch.device) -> Callable[[], None]:
    """A function that puts the global generators back as they are now."""
    python, numpy, (cpu, *others) = random.getstate(), np.random.get_state(), _torch_states(device)

    def rewind() -> None:
        random.setstate(python)
        np.random.set_state(numpy)
        torch.set_rng_state(cpu)
        for state in others:
            _backend(device).set_rng_state(state, device)

    return rewind


@contextmanager
def borrowed_global_state(device: torch.device) -> Iterator[Callable[[int], None]]:
    """Let a user's code draw from the global generators, and put their state back afterwards.

    Yields a function that seeds them, which makes random augmentations and layers repeatable.
    """
    backend, rewind = _backend(device), global_rewinder(device)

    def seed(value: int) -> None:
        random.seed(value)
        np.random.seed(value)
        torch.default_generator.manual_seed(value)
        if backend:
            with on_device(device):
                backend.manual_seed(value)

    try:
        yield seed
    finally:
        despite_interrupt(rewind)


def generator_rewinder(value: Any) -> Callable[[], Any] | None:
    """For a random generator of any kind, a function that puts it back as it is now."""
    if isinstance(value, torch.Generator | np.random.RandomState):
        return partial(value.set_state, value.get_state())  # type: ignore[arg-type]
    if isinstance(value, np.random.Generator):
        return partial(setattr, value.bit_generator, "state", value.bit_generator.state)
    if isinstance(value, random.Random) and not isinstance(value, random.SystemRandom):
        return partial(value.setstate, value.getstate())
    return None


@contextmanager
def rewound_generators(owner: Any) -> Iterator[None]:
    """Put back the generators that a sampler or a data set keeps among its attributes."""
    with ExitStack() as stack:
        _rewind_on_exit(owner, stack, depth=5)
        yield


def _rewind_on_exit(value: Any, stack: ExitStack, depth: int) -> None:
    if rewind := generator_rewinder(value):
        stack.callback(rewind)
    elif depth and hasattr(value, "__self__"):
        _rewind_on_exit(value.__self__, stack, depth - 1)
    elif depth:
        # A short list may be a chain of transforms; a long one is the data.
        is_chain = isinstance(value, list | tuple) and len(value) <= 32
        for child in value if is_chain else list(getattr(value, "__dict__", {}).values()):
            if not isinstance(child, type | type(math) | Tensor | str):
                _rewind_on_exit(child, stack, depth - 1)
