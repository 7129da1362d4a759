"""Sums over processes, in which a failure on one rank ends the work on all."""

from collections.abc import Iterator
from contextlib import contextmanager

import torch
import torch.distributed as dist
from torch import Tensor


class PeerFailedError(RuntimeError):
    """Raised on the ranks where nothing went wrong."""


class Ranks:
    """The processes that share a measurement. Without a ``device``, this one alone.

    Before each sum the ranks exchange a flag. A rank that fails sets that flag in place of
    joining the sum, so the others stop too, wherever they are.
    """

    def __init__(self, device: torch.device | None = None) -> None:
        self._device = device
        self.index = dist.get_rank() if device else 0
        self.size = dist.get_world_size() if device else 1

    def sum(self, tensor: Tensor) -> Tensor:
        if self.size == 1:
            return tensor
        self._exchange_flag(failed=False)
        total = tensor.to(self._device, copy=True, memory_format=torch.contiguous_format)
        dist.all_reduce(total)
        return total.to(tensor.device)

    def total(self, number: float) -> float:
        return number if self.size == 1 else self.sum(torch.tensor(number).double()).item()

    @contextmanager
    def together(self) -> Iterator[None]:
        """Surrounds a measurement: it ends with an error on every rank or on none."""
        try:
            yield
        except PeerFailedError:
            raise
        except Exception:
            self._exchange_flag(failed=True)
            raise
        self._exchange_flag(failed=False)

    def _exchange_flag(self, failed: bool) -> None:
        if self.size == 1:
            return
        flag = torch.tensor(self.index if failed else -1, device=self._device)
        dist.all_reduce(flag, op=dist.ReduceOp.MAX)
        if flag >= 0 and not failed:
            raise PeerFailedError(f"the measurement failed on rank {int(flag)}")
