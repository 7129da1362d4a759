"""Run the user's code on stand-ins for all that it can write, so that nothing of it remains.

A ``Snapshot`` can put back which object lies where, but not what is written into a tensor or a
file. So meanwhile those are replaced:

    a small tensor, array or table      a copy
    a large tensor                      a stand-in that is copied only if it is written
    a large array                       a read-only view
    an iterator                         a copy, made when it is first read
    a long list or dictionary           a copy whose items are isolated as they are read
    a file, logger or progress bar      a ``Sink``
"""

import copy
import io
from collections import defaultdict
from collections.abc import Callable, Collection, Iterator, Mapping
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from typing import Any

import numpy as np
from torch import Tensor

from ..support.failures import despite_interrupt
from ..support.internals import dress_as
from ..support.validation import base_named
from .snapshot import LAZY, TABLE, Snapshot
from .stand_ins import is_unwritten, stand_in

# A larger array is made read-only, and nothing larger is kept for a point that is measured later.
LARGEST_COPY = 2**23


class Sink:
    """Takes any call, and has any attribute. It stands in for loggers, files and barriers."""

    def __call__(self, *args: Any, **kwargs: Any) -> None:
        pass

    def __getattr__(self, name: str) -> "Sink":
        return self

    def __getitem__(self, key: Any) -> "Sink":
        return self

    def __setitem__(self, key: Any, value: Any) -> None:
        pass

    def __iter__(self) -> Iterator[Any]:
        return iter(())


@dataclass(frozen=True)
class Reach:
    """Where the search for a step's state starts, and what it does not enter."""

    roots: Callable[[], list[Any]]
    apart: Collection[Any] = ()

    def snapshot(self, is_kept: bool = False) -> Snapshot:
        return Snapshot(self.roots(), self.apart, is_kept)


class Isolation:
    """A context in which each holder has stand-ins for its tensors, arrays, iterators and files.

    ``stand_ins`` has them by the ``id`` of the original, and is kept up to date. ``earlier`` has,
    likewise, values to start from in place of the present ones.
    """

    def __init__(self, reach: Reach, earlier: Mapping[int, Any] | None = None) -> None:
        self._reach, self._earlier = reach, earlier or {}
        self.snapshot = reach.snapshot()
        self.stand_ins: dict[int, Any] = {}
        # For each tensor that had a graph from an earlier step, the leaf behind its stand-in.
        self.stale: dict[int, Tensor] = {}
        self._is_on = self._is_fresh = False

    def __enter__(self) -> "Isolation":
        try:
            self._isolate()
        except BaseException:
            self.__exit__()
            raise
        return self

    def __exit__(self, *error: Any) -> None:
        self._is_on = False
        despite_interrupt(self.snapshot.restore)

    def rewind(self) -> None:
        """Before each run of the user's code: undo what the last one did."""
        if not self._is_fresh:
            self._isolate()
        self._is_fresh = False

    @contextmanager
    def lifted(self) -> Iterator[None]:
        """Pause it, for code whose changes have to last, such as a streaming data set."""
        if not self._is_on:
            yield
            return
        self.__exit__()
        try:
            yield
        finally:
            if not self.snapshot.renew():
                self.snapshot = self._reach.snapshot()
                self.stand_ins.clear()
            self._isolate()

    def _isolate(self) -> None:
        for key in self.snapshot.drop_extensions():
            self.stand_ins.pop(key, None)
        self._make_stand_ins()
        self.snapshot.restore(self.stand_ins)
        self._is_on = self._is_fresh = True

    def _make_stand_ins(self) -> None:
        self.stand_ins |= {key: self._made(value) for key, value in self.snapshot.values.items()}

    def _made(self, original: Any) -> Any:
        """A fresh stand-in, or the last one if the user's code has not written to it."""
        value = self._earlier.get(id(original), original)
        earlier: Any = self.stand_ins.get(id(original))
        if isinstance(original, Tensor):
            own = earlier if is_unwritten(earlier) else self._tensor(original, value)
            dress_as(own, original)
            return own
        if isinstance(value, np.ndarray):
            return value.copy("K") if value.size <= LARGEST_COPY else _read_only(value)
        if base_named(value, TABLE):
            return value.copy(deep=value.size <= LARGEST_COPY)
        if isinstance(value, Iterator) and not isinstance(value, io.IOBase):
            return _Replayed(value)
        if type(value) not in LAZY:
            return Sink()
        if earlier is not None and not earlier.is_written and len(earlier) == len(value):
            return earlier
        return (_LongDict if isinstance(value, dict) else _LongList)(value, self._entered)

    def _tensor(self, original: Tensor, value: Tensor) -> Tensor:
        """The stand-in for a tensor, which starts with this ``value``."""
        own = stand_in(value.detach().to(original.device), value.dtype)
        if not original.requires_grad:
            return own
        if original.is_leaf:
            return own.requires_grad_()
        return self.stale.setdefault(id(original), own.requires_grad_()).clone()

    def _entered(self, item: Any) -> Any:
        """An item of a long container, which is isolated as it is read."""
        if not self._is_on:
            return item
        self.snapshot.extend(item, self._made, self.stand_ins)
        return self.snapshot.swapped([item], self.stand_ins)[0]


class _Long:
    """A copy of a long container. It is kept until it is written."""

    is_written = False

    def __setitem__(self, key: Any, value: Any) -> None:
        self.is_written = True
        super().__setitem__(key, value)  # type: ignore[misc]


class _LongList(_Long, list):
    def __init__(self, items: Any, entered: Callable[[Any], Any]) -> None:
        super().__init__(items)
        self._entered, self._originals = entered, items

    def __getitem__(self, index: Any) -> Any:
        if isinstance(index, slice):
            return [self[place] for place in range(len(self))[index]]
        item = super().__getitem__(index)
        is_original = index < len(self._originals) and item is self._originals[index]
        return self._entered(item) if is_original else item

    def __iter__(self) -> Iterator[Any]:
        return (self[place] for place in range(len(self)))


class _LongDict(_Long, defaultdict):
    def __init__(self, items: Any, entered: Callable[[Any], Any]) -> None:
        super().__init__(getattr(items, "default_factory", None), items)
        self._entered, self._originals = entered, items

    def __getitem__(self, key: Any) -> Any:
        item = super().__getitem__(key)
        return self._entered(item) if item is self._originals.get(key) else item

    def get(self, key: Any, default: Any = None) -> Any:
        return self[key] if key in self else default  # noqa: SIM401

    def setdefault(self, key: Any, default: Any = None) -> Any:
        super().setdefault(key, default)
        return self[key]

    def values(self) -> Any:
        return [self[key] for key in self]

    def items(self) -> Any:
        return [(key, self[key]) for key in self]


def _read_only(array: np.ndarray) -> np.ndarray:
    view = array.view()
    view.flags.writeable = False
    return view


def copied_iterator(iterator: Iterator[Any]) -> Iterator[Any] | None:
    """``None`` for one that cannot be copied, such as a generator."""
    with suppress(TypeError, NotImplementedError, RuntimeError, ValueError):
        return copy.deepcopy(iterator)
    return None


class _Replayed:
    """An iterator of the user's, from where it stood. It is copied only if it is really read."""

    def __init__(self, start: Iterator[Any]) -> None:
        self._start = start
        self._own: Iterator[Any] | None = None

    def __iter__(self) -> "_Replayed":
        return self

    def __next__(self) -> Any:
        self._own = self._own or copied_iterator(self._start)
        if self._own is None:
            raise RuntimeError(
                "The loss reads an iterator, which a measurement would advance. Put what it gives "
                "into the batches, or measure a loss_fn= that does without it."
            )
        return next(self._own)
