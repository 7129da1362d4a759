"""Run the user's code on stand-ins for all that it can write, so that nothing of it remains.

A ``Snapshot`` can put back which object lies where, but not what is written into a tensor or a
file. So meanwhile those are replaced:

    a small tensor, array or table      a copy
    a large tensor                      a ``_Shared``, which is copied only if it is written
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
import torch
from torch import Tensor

from ..support.failures import despite_interrupt
from ..support.internals import can_wrap_tensors, dress_as, without_storage, written_by
from ..support.nested import tensors_in
from ..support.validation import base_named
from .snapshot import LAZY, TABLE, Snapshot

# A larger array is made read-only, and nothing larger is kept for a point that is measured later.
LARGEST_COPY = 2**23
_aten = torch.ops.aten
# A smaller weight is quicker to copy once than to go through Python at each use.
_FEWEST_SHARED = 2**16
# The numbers of a matrix that are widened at once for a product.
_BLOCK = {"cpu": 2**22}
_DEFAULT_BLOCK = 2**26
# These return views, and their schemas do not say so.
_UNDECLARED_VIEWS = (_aten._unsafe_view, _aten.unsafe_split, _aten.unsafe_split_with_sizes)
# These pick some entries, so only those need widening.
_PICKING = (_aten.embedding, _aten.index_select, _aten.index)
# These hand the memory to code whose writes no operation would show.
_ESCAPING = frozenset(
    ["numpy", "tolist", "data_ptr", "__array__", "__dlpack__", "__deepcopy__", "__reduce_ex__"]
)
_SET_DATA = Tensor.data.__set__  # type: ignore[attr-defined]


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
            own = earlier if _is_unwritten(earlier) else self._tensor(original, value)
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


def stand_in(weight: Tensor, dtype: torch.dtype) -> Tensor:
    """What ``weight.to(dtype, copy=True)`` gives, without the copy where that pays."""
    is_dense = type(weight) is Tensor and weight.layout == torch.strided
    is_plain = is_dense and not weight.is_quantized and not weight.is_nested
    if is_plain and weight.numel() >= _FEWEST_SHARED and can_wrap_tensors():
        return _Shared.of(weight, dtype, is_private=False)
    return weight.to(dtype, copy=True)


def _is_unwritten(tensor: Any) -> bool:
    """Whether this is a stand-in that still reads the memory of its original."""
    return isinstance(tensor, _Shared) and not tensor.memory.is_private


def _span(tensor: Tensor) -> int:
    """The entries of its storage, from its first to its last."""
    steps = zip(tensor.shape, tensor.stride(), strict=True)
    return 1 + sum((size - 1) * stride for size, stride in steps) if tensor.numel() else 0


class _Memory:
    """The flat ``values`` behind a weight and all its views."""

    def __init__(self, values: Tensor, is_private: bool) -> None:
        self.values, self.is_private = values, is_private


class _Shared(Tensor):
    """A large tensor that acts as a private copy, perhaps in a wider dtype, and takes no memory.

    It is widened for each operation that reads it, and really copied only when one writes to it.
    That happens below autograd: the graph is the usual one, it saves the stand-in and not the
    widened values, and code that checkpointing runs again is covered too.
    """

    memory: _Memory

    @staticmethod
    def of(tensor: Tensor, dtype: torch.dtype, is_private: bool) -> "_Shared":
        memory = _Memory(tensor.detach().as_strided((_span(tensor),), (1,)), is_private)
        layout = torch.empty_strided(tensor.shape, tensor.stride(), dtype=dtype, device="meta")
        return _Shared.over(memory, layout)

    @staticmethod
    def over(memory: _Memory, layout: Tensor) -> "_Shared":
        """A view of this memory, with the shape, strides and dtype of ``layout``."""
        with torch.inference_mode(False):  # a view of a normal tensor is a normal tensor
            shared = without_storage(_Shared, layout, memory.values.device)
        shared.memory = memory
        return shared

    def read(self, widens: bool = True) -> Tensor:
        """Its values as a plain tensor, which must not be written."""
        start = int(self.storage_offset())
        values = self.memory.values[start : start + _span(self)]
        return (values.to(self.dtype) if widens else values).as_strided(self.shape, self.stride())

    def private(self) -> Tensor:
        """Its values, in memory that may be written."""
        if not self.memory.is_private:
            with torch.inference_mode(False):
                self.memory.values = self.memory.values.to(self.dtype, copy=True)
            self.memory.is_private = True
        return self.read()

    def become(self, tensor: Tensor) -> None:
        """``self.data = tensor``, which torch allows only between tensors of one kind."""
        _SET_DATA(self, other := _Shared.of(tensor, tensor.dtype, is_private=True))
        self.memory = other.memory

    def applied_to(self, rows: Tensor) -> Tensor:
        """``rows @ self``, without widening all of a large matrix, such as an output layer."""
        matrix, block = self.read(widens=False), _BLOCK.get(self.device.type, _DEFAULT_BLOCK)
        is_plain = type(rows) is Tensor and rows.layout == torch.strided
        if matrix.dtype == self.dtype or matrix.numel() <= block or not is_plain:
            return torch.mm(rows, self.read())
        count, (inner, outer) = -(-matrix.numel() // block), matrix.shape
        result = rows.new_zeros(len(rows), outer)
        if outer >= inner:
            pairs = zip(result.tensor_split(count, 1), matrix.tensor_split(count, 1), strict=True)
            for part, columns in pairs:
                part.addmm_(rows, columns.to(self.dtype))
        else:
            pairs = zip(rows.tensor_split(count, 1), matrix.tensor_split(count), strict=True)
            for part, lines in pairs:
                result.addmm_(part, lines.to(self.dtype))
        return result

    def viewed(self, func: Any, args: tuple, kwargs: dict) -> Any:
        """The views that ``func`` returns, worked out on a tensor without memory."""
        whole = torch.empty(len(self.memory.values), dtype=self.dtype, device="meta")
        layout = whole.as_strided(self.shape, self.stride(), self.storage_offset())
        views = func(layout, *args, **kwargs)
        if isinstance(views, Tensor):
            return _Shared.over(self.memory, views)
        return [_Shared.over(self.memory, view) for view in views]

    @classmethod
    def __torch_function__(
        cls, func: Any, types: Any, args: tuple = (), kwargs: dict | None = None
    ) -> Any:
        if getattr(func, "__name__", "") in _ESCAPING:
            args = (_mapped(args[0], _Shared.private), *args[1:])
        elif func is Tensor.__format__:
            args = (args[0].read(), *args[1:])
        elif func == _SET_DATA:
            args = (args[0], _mapped(args[1], _Shared.private))
            func = _Shared.become if isinstance(args[0], _Shared) else func
        # As a plain tensor would, so that results do not become of this class.
        return Tensor.__torch_function__(func, (), args, kwargs)

    @classmethod
    def __torch_dispatch__(  # type: ignore[override]
        cls, func: Any, types: Any, args: tuple = (), kwargs: dict | None = None
    ) -> Any:
        kwargs, family = kwargs or {}, func.overloadpacket
        # In inference mode, operations such as reshape arrive whole, and may or may not be views.
        if torch.is_inference_mode_enabled():
            parts = func.decompose(*args, **kwargs)
            if parts is not NotImplemented:
                return parts
        if args and isinstance(first := args[0], _Shared):
            if func is _aten.view.dtype:
                return func(first.private(), *args[1:], **kwargs)
            if func.is_view or family in _UNDECLARED_VIEWS:
                return first.viewed(func, args[1:], kwargs)
            if family in _PICKING and "out" not in kwargs:
                picked = func(first.read(widens=False), *_mapped(args[1:], _Shared.read), **kwargs)
                return picked.to(first.dtype)
        if func is _aten.mm.default and isinstance(args[1], _Shared):
            return args[1].applied_to(_mapped(args[0], _Shared.read))
        # Batch norm writes to its running statistics without declaring it.
        targets = args[1:] if "batch_norm" in func.__name__ else written_by(func, args, kwargs)
        written = [t for t in tensors_in(targets) if isinstance(t, _Shared)]
        own = {id(tensor): tensor.private() for tensor in written}

        def real(tensor: _Shared) -> Tensor:
            return own[id(tensor)] if id(tensor) in own else tensor.read()

        if family is _aten.set_:  # its subject becomes a view of the source
            args = (args[0], *_mapped(args[1:], _Shared.private))
        result = func(*_mapped(args, real), **{k: _mapped(v, real) for k, v in kwargs.items()})
        if torch.Tag.inplace_view in func.tags:
            for tensor in written:
                tensor.become(own[id(tensor)])
        return next((tensor for tensor in written if own[id(tensor)] is result), result)


def _mapped(value: Any, function: Any) -> Any:
    """For the arguments of an operation. It runs for each one, where ``mapped`` is too slow."""
    if isinstance(value, list | tuple):
        return type(value)([_mapped(item, function) for item in value])
    return function(value) if isinstance(value, _Shared) else value
