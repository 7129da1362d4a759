"""What differs between kinds of device."""

from contextlib import AbstractContextManager, nullcontext
from typing import Any

import torch


def on_device(device: torch.device) -> AbstractContextManager[Any]:
    """Make this the current device, which a plain loop may never have set. NCCL sends Python
    objects through that one, and ``manual_seed`` seeds it."""
    switch = None if device.type in ("cpu", "meta") else getattr(module_of(device), "device", None)
    return nullcontext() if switch is None else switch(device)


def module_of(device: torch.device) -> Any:
    """Such as ``torch.cuda`` or ``torch.mps``."""
    return getattr(torch, device.type, None)
