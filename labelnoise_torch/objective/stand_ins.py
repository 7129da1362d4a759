"""Tensors that act as private copies of large weights, and take no memory of their own.

One reads its values only while an operation needs them: from the user's tensor, or from the ranks
that hold its shards.
"""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from ..support.internals import can_wrap_tensors, without_storage, written_by
from ..support.nested import tensors_in

_aten = torch.ops.aten
# A smaller weight is quicker to copy once than to go through Python at each use.
FEWEST_SHARED = 2**16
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
# These take only the dtype and the device of their subject.
_MAKING = (_aten.new_empty, _aten.new_zeros, _aten.new_ones, _aten.new_full)


def stand_in(weight: Tensor, dtype: torch.dtype) -> Tensor:
    """What ``weight.to(dtype, copy=True)`` gives, without the copy where that pays."""
    if isinstance(weight, _Shared) and is_unwritten(weight) and weight.numel() >= FEWEST_SHARED:
        return _Shared.over(weight.memory.renewed(), weight.layout_in(dtype))
    is_dense = type(weight) is Tensor and weight.layout == torch.strided
    is_plain = is_dense and not weight.is_quantized and not weight.is_nested
    if is_plain and weight.numel() >= FEWEST_SHARED and can_wrap_tensors():
        return _Shared.of(weight, dtype, is_private=False)
    return weight.to(dtype, copy=True)


def on_demand(
    read: Callable[[], Tensor], shape: Sequence[int], dtype: torch.dtype, device: torch.device
) -> Tensor:
    """A stand-in whose values ``read`` gives, in one block, for each operation."""
    layout = torch.empty(tuple(shape), dtype=dtype, device="meta")
    return _Shared.over(_Memory(lambda: read().view(-1), layout.numel(), device), layout)


def is_stand_in(tensor: Tensor) -> bool:
    return isinstance(tensor, _Shared)


def forget_writes(tensor: Tensor) -> None:
    """Let a stand-in read its original again."""
    if isinstance(tensor, _Shared):
        tensor.memory.own = None


def is_unwritten(tensor: Any) -> bool:
    """Whether this is a stand-in that still reads the memory of its original."""
    return isinstance(tensor, _Shared) and tensor.memory.own is None


def _span(tensor: Tensor) -> int:
    """The entries of its storage, from its first to its last."""
    steps = zip(tensor.shape, tensor.stride(), strict=True)
    return 1 + sum((size - 1) * stride for size, stride in steps) if tensor.numel() else 0


class _Memory:
    """The flat ``values`` behind a weight and all its views: what ``read`` gives, until it has its
    ``own``."""

    def __init__(self, read: Callable[[], Tensor], size: int, device: torch.device) -> None:
        self._read, self.size, self.device = read, size, device
        self.own: Tensor | None = None

    @property
    def values(self) -> Tensor:
        return self._read() if self.own is None else self.own

    def renewed(self) -> "_Memory":
        return _Memory(self._read, self.size, self.device)


class _Shared(Tensor):
    """A large tensor that acts as a private copy, perhaps in a wider dtype, and takes no memory.

    It is widened for each operation that reads it, and really copied only when one writes to it.
    That happens below autograd: the graph is the usual one, it saves the stand-in and not the
    widened values, and code that checkpointing runs again is covered too.
    """

    memory: _Memory

    @staticmethod
    def of(tensor: Tensor, dtype: torch.dtype, is_private: bool) -> "_Shared":
        values = tensor.detach().as_strided((_span(tensor),), (1,))
        memory = _Memory(lambda: values, len(values), values.device)
        memory.own = values if is_private else None
        layout = torch.empty_strided(tensor.shape, tensor.stride(), dtype=dtype, device="meta")
        return _Shared.over(memory, layout)

    @staticmethod
    def over(memory: _Memory, layout: Tensor) -> "_Shared":
        """A view of this memory, with the shape, strides and dtype of ``layout``."""
        with torch.inference_mode(False):  # a view of a normal tensor is a normal tensor
            shared = without_storage(_Shared, layout, memory.device)
        shared.memory = memory
        return shared

    def read(self, widens: bool = True) -> Tensor:
        """Its values as a plain tensor, which must not be written."""
        start = int(self.storage_offset())
        values = self.memory.values[start : start + _span(self)]
        return (values.to(self.dtype) if widens else values).as_strided(self.shape, self.stride())

    def private(self) -> Tensor:
        """Its values, in memory that may be written."""
        if self.memory.own is None:
            with torch.inference_mode(False):
                self.memory.own = self.memory.values.to(self.dtype, copy=True)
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

    def layout_in(self, dtype: torch.dtype) -> Tensor:
        whole = torch.empty(self.memory.size, dtype=dtype, device="meta")
        return whole.as_strided(self.shape, self.stride(), self.storage_offset())

    def viewed(self, func: Any, args: tuple, kwargs: dict) -> Any:
        """The views that ``func`` returns, worked out on a tensor without memory."""
        views = func(self.layout_in(self.dtype), *args, **kwargs)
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
            if family in _MAKING:
                return func(
                    torch.empty(0, dtype=first.dtype, device=first.device), *args[1:], **kwargs
                )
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
