"""What differs between devices, and torch's settings during a measurement: full precision, and
kernels that have second derivatives."""

import sys
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext, suppress
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch.nn.attention import SDPBackend, sdpa_kernel

from .intrusions import without_autocast

_REDUCED_PRECISION = ("tf32", "bf16")


def on_device(device: torch.device) -> AbstractContextManager[Any]:
    """Make this the current device, which a plain loop may never have set. NCCL sends Python
    objects through that one, and ``manual_seed`` seeds it."""
    switch = None if device.type in ("cpu", "meta") else getattr(module_of(device), "device", None)
    return nullcontext() if switch is None else switch(device)


def module_of(device: torch.device) -> Any:
    """Such as ``torch.cuda`` or ``torch.mps``."""
    return getattr(torch, device.type, None)


@contextmanager
def without_cudnn() -> Iterator[None]:
    was_enabled, torch.backends.cudnn.enabled = torch.backends.cudnn.enabled, False
    try:
        yield
    finally:
        torch.backends.cudnn.enabled = was_enabled


plain_attention = partial(sdpa_kernel, SDPBackend.MATH)
# Set around the call itself: a model may choose its own attention, and convolutions keep cuDNN.
SETTING_FOR: dict[Any, Callable[[], AbstractContextManager[Any]]] = {
    F.scaled_dot_product_attention: plain_attention,
    F.multi_head_attention_forward: plain_attention,
    **dict.fromkeys((torch.lstm, torch.gru, torch.rnn_tanh, torch.rnn_relu), without_cudnn),
}


@contextmanager
def differentiable_kernels(device: torch.device, has_recurrent_layers: bool) -> Iterator[None]:
    """A mode would miss the blocks that checkpointing runs again during backward."""
    with ExitStack() as stack:
        stack.enter_context(plain_attention())
        if torch.is_autocast_enabled(device.type):
            stack.enter_context(torch.autocast(device.type, enabled=False))
        stack.enter_context(without_autocast())
        # These settings hold for this thread, and a GPU's backward pass would run on another.
        stack.enter_context(torch.autograd.set_multithreading_enabled(False))
        if "torch._dynamo" in sys.modules:
            stack.enter_context(torch.compiler.set_stance("force_eager"))
        if device.type == "cuda" and has_recurrent_layers:
            stack.enter_context(without_cudnn())
        _full_precision(device, stack)
        yield


def _full_precision(device: torch.device, undo: ExitStack) -> None:
    """torch has older and newer settings for TF32, and the older getters raise once the two
    disagree. So the older are set first, wherever they can still be read."""
    backends: Any = torch.backends
    cudnn, mkldnn = backends.cudnn, backends.mkldnn
    matmuls = [backends.cuda.matmul, mkldnn.matmul]
    own = [matmuls[1], mkldnn.conv, mkldnn.rnn]
    if device.type == "cuda":
        own = [matmuls[0], cudnn.conv, cudnn.rnn]
    if not any(level.fp32_precision in _REDUCED_PRECISION for level in own):
        return
    for level in (*matmuls, *own[1:]):
        undo.callback(_put_back, level, level.fp32_precision)
    with suppress(RuntimeError):
        if (precision := torch.get_float32_matmul_precision()) != "highest":
            undo.callback(torch.set_float32_matmul_precision, precision)
            torch.set_float32_matmul_precision("highest")
    with suppress(RuntimeError):
        if device.type == "cuda" and cudnn.allow_tf32:
            undo.callback(setattr, cudnn, "allow_tf32", True)
            cudnn.allow_tf32 = False
    for level in own:
        if level.fp32_precision in _REDUCED_PRECISION:
            level.fp32_precision = "ieee"


def _put_back(level: Any, precision: str) -> None:
    """A level reports what it inherits, and setting that would pin it."""
    for choice in ("none", precision):
        if level.fp32_precision != precision:
            level.fp32_precision = choice


def is_sharded(parameter: torch.Tensor) -> bool:
    """Whether this is a ``DTensor``, as under FSDP2."""
    return hasattr(parameter, "device_mesh")
