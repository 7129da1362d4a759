"""Refuse an allocation that cannot succeed, before it is tried."""

import os

import torch

_ASSUMED_BYTES = 8 * 2**30


def usable_bytes(device: torch.device) -> int:
    """Half of the device's memory: the rest is left to the model, the data and temporaries."""
    if device.type == "cuda":
        return torch.cuda.get_device_properties(device).total_memory // 2
    try:
        return os.sysconf("SC_PAGE_SIZE") * os.sysconf("SC_PHYS_PAGES") // 2
    except (AttributeError, ValueError):
        return _ASSUMED_BYTES // 2


def require(elements: int, like: torch.Tensor, what: str, fix: str) -> None:
    """Raise ``MemoryError`` unless ``elements`` numbers of the kind of ``like`` fit."""
    needed, usable = elements * like.element_size(), usable_bytes(like.device)
    if needed > usable:
        raise MemoryError(
            f"{what} would take {needed / 2**30:,.1f} GiB, and the limit on {like.device} is "
            f"{usable / 2**30:,.1f} GiB (half of its memory). {fix}"
        )
