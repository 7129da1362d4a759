"""How much memory there is, whether it has run out, and refusing what cannot fit."""

import math
import os
import re
from contextlib import suppress
from functools import cache
from pathlib import Path

import torch

_ASSUMED_BYTES = 8 * 2**30
# What allocators and libraries say in a plain RuntimeError.
_NO_MEMORY = re.compile(
    "out of memory|can't allocate memory|not enough memory|bad_alloc|_ALLOC_FAILED", re.IGNORECASE
)
_SYSTEM, _MEMBERSHIP, _CGROUPS = map(Path, ("/proc/meminfo", "/proc/self/cgroup", "/sys/fs/cgroup"))
# For each version of cgroups, by its folder: the limit, the use, and the part that is only a cache.
_FILES = {
    "": ("memory.max", "memory.current", "inactive_file"),
    "memory": ("memory.limit_in_bytes", "memory.usage_in_bytes", "total_inactive_file"),
}


class TooLargeError(MemoryError):
    """A request was refused before it was tried. Smaller batches would not help."""


def is_out_of_memory(error: BaseException) -> bool:
    """Whether an allocation has failed, on any device."""
    if isinstance(error, torch.OutOfMemoryError | MemoryError):
        return not isinstance(error, TooLargeError)
    return isinstance(error, RuntimeError) and bool(_NO_MEMORY.search(str(error)))


def raise_if_out_of_memory(error: BaseException) -> None:
    """For a fall-back: a trial that ran out of memory has shown nothing about the loss."""
    if is_out_of_memory(error):
        raise error


def usable_bytes(device: torch.device) -> int:
    """Half of the device's memory: the rest is left to the model, the data and temporaries."""
    if device.type == "cuda":
        return torch.cuda.get_device_properties(device).total_memory // 2
    try:
        physical = os.sysconf("SC_PAGE_SIZE") * os.sysconf("SC_PHYS_PAGES")
    except (AttributeError, ValueError):
        physical = _ASSUMED_BYTES
    return min([physical, *(limit for limit, *_ in _limits(_MEMBERSHIP, _CGROUPS))]) // 2


@cache
def _limits(membership: Path, root: Path) -> list[tuple[int, Path, str]]:
    """Each limit with its folder and version. Slurm and systemd set theirs in a nested cgroup, and
    every ancestor's holds too."""
    own = dict.fromkeys(_FILES, "/")
    with suppress(OSError, ValueError):
        for _, controllers, path in (line.split(":", 2) for line in membership.read_text().split()):
            own |= dict.fromkeys(_FILES.keys() & controllers.split(","), path)
    found = []
    for version, path in own.items():
        group = Path(path.lstrip("/"))
        for folder in (root / version / each for each in (group, *group.parents)):
            with suppress(OSError, ValueError):  # no limit reads "max"
                found.append((int((folder / _FILES[version][0]).read_text()), folder, version))
    return found


def available_bytes() -> float:
    """What this process may still take before Linux kills it. Infinite where that is unknown."""
    found = [math.inf]
    with suppress(OSError, ValueError):
        found.append(1024 * _entry(_SYSTEM, "MemAvailable:"))
    for limit, folder, version in _limits(_MEMBERSHIP, _CGROUPS):
        _, used, cached = _FILES[version]
        with suppress(OSError, ValueError):
            taken = int((folder / used).read_text()) - _entry(folder / "memory.stat", cached)
            found.append(limit - taken)
    return min(found)


def _entry(path: Path, name: str) -> int:
    words = path.read_text().split()
    return int(words[words.index(name) + 1])


def require(elements: int, like: torch.Tensor, what: str, fix: str) -> None:
    """Raise ``MemoryError`` unless ``elements`` numbers of the kind of ``like`` fit."""
    needed, usable = elements * like.element_size(), usable_bytes(like.device)
    if needed > usable:
        raise TooLargeError(
            f"{what} would take {needed / 2**30:,.1f} GiB, and the limit on {like.device} is "
            f"{usable / 2**30:,.1f} GiB (half of its memory). {fix}"
        )
