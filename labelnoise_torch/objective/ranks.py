"""Sums over processes, in which a failure on one rank ends the work on all.

Ranks have to reach the same sums in the same order. So a decision inside a measurement must rest
only on values that have been summed or gathered.
"""

import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Any, TypeVar

import torch
import torch.distributed as dist
from torch import Tensor

from ..support.devices import on_device

T = TypeVar("T")
Request = tuple[int, int]  # what is asked for, and of which tensor
_WAITS, _ASKS, _HAS_FAILED = range(3)
# Replicas agree but for rounding, and one that has taken another step differs by far more.
_SAME_RTOL = 1e-6
_HEARTBEAT_SECONDS = 0.2
_are_together: ContextVar[bool] = ContextVar("are_together", default=False)


class PeerFailedError(RuntimeError):
    """A distributed measurement failed on another rank, whose own error names the cause.

    Catch it to leave the report to that rank:

    >>> import labelnoise_torch as ln
    >>> def trace_or_none(objective):
    ...     try:
    ...         return ln.hessian_trace(objective)
    ...     except ln.PeerFailedError:
    ...         return None
    >>> trace_or_none(ln.Objective.from_function(lambda x: x @ x, torch.ones(2))).value
    4.0
    """


class Ranks:
    """The processes that share a measurement. Without a ``device``, this one alone.

    Before each sum the ranks exchange a flag. A rank that fails sets that flag in place of
    joining the sum, so the others stop too, wherever they are.

    In place of a flag, a rank may ``ask`` for something that others hold. All then call ``serve``
    with every rank's request, also those that only wait for a sum. So between two sums each rank
    can work at its own pace, on its own number of batches.
    """

    def __init__(self, device: torch.device | None = None) -> None:
        if device and not (dist.is_available() and dist.is_initialized()):
            raise RuntimeError(
                "distributed=True needs a process group. Call "
                "torch.distributed.init_process_group first, or pass distributed=False."
            )
        self._device = device
        self.index = dist.get_rank() if device else 0
        self.size = dist.get_world_size() if device else 1
        self.serve: Callable[[list[Request | None]], None] | None = None

    def ask(self, request: Request) -> None:
        """Returns once it has been served."""
        self._exchange(_ASKS, request)

    def sum(self, tensor: Tensor) -> Tensor:
        """The sum of each rank's tensor, which is left as it is."""
        if self.size == 1:
            return tensor
        self._exchange_flag(failed=False)
        total = tensor.to(self._device, copy=True, memory_format=torch.contiguous_format)
        dist.all_reduce(total)
        return total.to(tensor.device)

    def total(self, number: float) -> float:
        """The sum of each rank's number. For a ``bool``, it is true if any rank's is."""
        if self.size == 1:
            return number
        return self.sum(torch.tensor(number, dtype=torch.float64, device="cpu")).item()

    def gather(self, value: T) -> list[T]:
        """The value of each rank, which has to be picklable."""
        if self.size == 1:
            return [value]
        self._exchange_flag(failed=False)
        values: list[Any] = [None] * self.size
        assert self._device is not None
        with on_device(self._device):
            dist.all_gather_object(values, value)
        return values

    def first(self, value: T) -> T:
        """The value of rank 0."""
        return self.gather(value if self.index == 0 else None)[0]  # type: ignore[return-value]

    def on_first(self, work: Callable[[], T]) -> T:
        """The result of ``work`` on rank 0. Meanwhile a thread of that rank keeps up a sum with
        the others, so that none of them waits long enough to time out."""
        if self.size == 1:
            return work()
        is_done = threading.Event()

        def beat() -> None:
            while not self.total(self.index == 0 and is_done.wait(_HEARTBEAT_SECONDS)):
                pass

        if self.index:
            beat()
            return self.gather(None)[0]  # type: ignore[return-value]
        heart = threading.Thread(target=beat, daemon=True)
        heart.start()
        try:
            result = work()
        finally:
            is_done.set()
            heart.join()
        return self.first(result)

    def require_same(self, name: str, vector: Tensor) -> None:
        """Raise unless all ranks have this vector. Three numbers of each stand for it."""
        if self.size == 1:
            return
        ramp = torch.linspace(-1, 1, len(vector), dtype=vector.dtype, device=vector.device)
        marks = torch.stack([vector.norm(), vector.mean(), vector @ ramp / ramp.norm()])
        found = torch.tensor(
            self.gather(marks.nan_to_num().tolist()), dtype=torch.float64, device="cpu"
        )
        if ((found - found[0]).abs() > _SAME_RTOL * found[0, 0]).any():
            raise ValueError(
                f"{name} differs between the ranks, so they have no result in common. Use "
                "DistributedDataParallel, or broadcast it from rank 0."
            )

    @contextmanager
    def together(self, anew: bool = False) -> Iterator[None]:
        """Surrounds a measurement: it ends with an error on every rank or on none.

        Within another, that holds only with ``anew``, for an attempt whose error is then caught.
        """
        if self.size == 1 or (_are_together.get() and not anew):
            yield
            return
        token = _are_together.set(True)
        try:
            yield
        except PeerFailedError:
            raise
        except Exception:
            self._exchange_flag(failed=True)
            raise
        finally:
            _are_together.reset(token)
        self._exchange_flag(failed=False)

    def _exchange_flag(self, failed: bool) -> None:
        """Tell the others whether this rank has failed, and raise if only another one has."""
        while _ASKS in (states := self._exchange(_HAS_FAILED if failed else _WAITS)):
            pass
        if _HAS_FAILED in states and not failed:
            raise PeerFailedError(f"the measurement failed on rank {states.index(_HAS_FAILED)}")

    def _exchange(self, state: int, request: Request = (0, 0)) -> list[int]:
        """The state of each rank, after one round of serving."""
        rows = [[state, *request]]
        if self.size > 1:
            own = torch.tensor(rows, device=self._device)
            everyones = [torch.empty_like(own) for _ in range(self.size)]
            dist.all_gather(everyones, own)
            rows = torch.cat(everyones).tolist()
        requests = [(what, which) if each == _ASKS else None for each, what, which in rows]
        if any(requests):
            assert self.serve is not None
            self.serve(requests)
        return [each for each, *_ in rows]
