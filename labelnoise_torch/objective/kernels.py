"""Torch's settings during a measurement: full precision, and kernels with second derivatives."""

import sys
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from contextvars import ContextVar
from typing import Any

import torch
from torch.nn.attention import SDPBackend, sdpa_kernel

_REDUCED_PRECISION = ("tf32", "bf16")
_enter_autocast = torch.autocast.__enter__
# Set once the user's code has asked for a lower precision, and has not got it.
has_refused_autocast: ContextVar[bool] = ContextVar("has_refused_autocast", default=False)


def _enter_without_casting(block: torch.autocast) -> Any:
    """The user's own autocast block. On exit it puts back the state that it found, as ever."""
    entered = _enter_autocast(block)
    if torch.is_autocast_enabled(block.device):
        has_refused_autocast.set(True)
    torch.set_autocast_enabled(block.device, False)
    return entered


@contextmanager
def differentiable_kernels(device: torch.device, has_recurrent_layers: bool) -> Iterator[None]:
    backends: Any = torch.backends
    with ExitStack() as stack:

        def override(owner: Any, name: str, value: Any) -> None:
            stack.callback(setattr, owner, name, getattr(owner, name))
            setattr(owner, name, value)

        stack.enter_context(sdpa_kernel(SDPBackend.MATH))
        if torch.is_autocast_enabled(device.type):
            stack.enter_context(torch.autocast(device.type, enabled=False))
        # A mode would miss the blocks that checkpointing runs again during backward.
        override(torch.autocast, "__enter__", _enter_without_casting)
        if "torch._dynamo" in sys.modules:
            stack.enter_context(torch.compiler.set_stance("force_eager"))
        levels = [backends.mkldnn.matmul, backends.mkldnn.conv, backends.mkldnn.rnn]
        if device.type == "cuda":
            levels = [backends.cudnn, backends.cuda.matmul, backends.cudnn.conv]
            if has_recurrent_layers:
                override(backends.cudnn, "enabled", False)
        # A level reports what it inherits, and putting that back would pin it. So parents go
        # first, and a level that is still reduced after them has a setting of its own.
        if any(level.fp32_precision in _REDUCED_PRECISION for level in levels):
            override(backends, "fp32_precision", "ieee")
        for level in levels:
            if level.fp32_precision in _REDUCED_PRECISION:
                override(level, "fp32_precision", "ieee")
        yield
