"""Remember the Python state that a user's step can reach, and put it back in place.

A deep copy would not do: closures, such as forward hooks, keep pointing at the original.
"""

import copy
import io
import math
import sys
from argparse import Namespace
from collections import OrderedDict, UserDict, UserList, deque
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager, suppress
from functools import partial
from itertools import chain
from operator import is_
from types import CellType, FunctionType, MethodType, SimpleNamespace
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from ..support.memory import usable_bytes
from ..support.randomness import generator_rewinder

ASK_FOR_LOSS = "Pass loss_fn=lambda module, batch: ... in its place."

# ModelState looks after these. Of the hooks, those of the forward pass can hold a step's state.
_TORCH_ATTRIBUTES = frozenset(vars(nn.Module())) - {
    "_modules",
    "_forward_hooks",
    "_forward_pre_hooks",
}
# These belong to the framework, and other threads may be at work in them.
_NOT_ENTERED = (
    *("Accelerator", "CallbackHandler", "DataLoader", "DeviceMesh", "Fabric"),
    *("FSDPState", "LightningOptimizer", "Logger", "Optimizer", "Strategy", "SummaryWriter"),
    *("Thread", "Trainer", "tqdm"),
)
_RECORDS = (Namespace, SimpleNamespace, UserDict, UserList)
# A longer container is data or a log. Its items are not entered, and between two evaluations only
# its length is watched.
_LONGEST = 1000
# Up to this size a tensor or array is copied for each evaluation. A larger one is copied once, if
# so many evaluations have left it as it was.
_SMALL, _CHECKS = 2**16, 4
# A still larger tensor is not kept for a later measurement, and such an array is made read-only.
_LARGEST = 2**23
# A tensor above this share of usable memory is taken for data, and is not protected.
_DATA_SHARE = 0.05
_DEEPEST = 8  # objects within objects; submodules do not count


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


def _is_entered(kind: type) -> bool:
    package, *inherited = (str(base.__module__).partition(".")[0] for base in kind.__mro__)
    if issubclass(kind, (nn.Module, *_RECORDS)):
        return True
    if issubclass(kind, type | Tensor) or __name__.partition(".")[0] in (package, *inherited):
        return False
    is_standard = package in sys.stdlib_module_names
    return not is_standard and not any(base.__name__ in _NOT_ENTERED for base in kind.__mro__)


class Snapshot:
    """The containers, attributes and generators that can be reached from ``roots``.

    With ``isolating``, ``restore`` puts copies in the place of tensors, arrays and iterators, so
    that the originals cannot be written or advanced. Parameters and buffers are left alone.
    What the snapshot ``beside`` holds is included, even if the roots no longer reach it.
    """

    def __init__(
        self, roots: Iterable[Any], isolating: bool = False, beside: "Snapshot | None" = None
    ) -> None:
        self._reached: dict[int, Any] = {}
        self.stale: list[Tensor] = []  # leaves behind the copies of tensors that had a graph
        self.shapes: set[torch.Size] = set()
        self._isolating = isolating
        self._saved: list[tuple[Any, Any, bool]] = []
        self._rewinders: list[Callable[[], Any]] = []
        self._copiers: dict[int, Callable[[], Any]] = {}
        pending = deque((root, 0) for root in roots if root is not None)
        pending.extend((value, 1) for value in (beside._reached.values() if beside else ()))
        while pending:
            value, depth = pending.popleft()
            if id(value) not in self._reached and depth <= _DEEPEST:
                self._reached[id(value)] = value
                pending.extend(
                    (child, 1 if isinstance(child, nn.Module) else depth + 1)
                    for child in self._visit(value, is_root=not depth)
                    if not isinstance(child, str | int | float | None)
                )

    def _visit(self, value: Any, is_root: bool) -> Iterable[Any]:
        if rewinder := generator_rewinder(value):
            self._rewinders.append(rewinder)
            return ()
        if isinstance(value, FunctionType):
            return [*(value.__closure__ or ()), *(value.__defaults__ or ())]
        if isinstance(value, MethodType):
            return [value.__self__]
        if isinstance(value, partial):
            return [value.func, *value.args, *value.keywords.values()]
        if isinstance(value, tuple):
            return value[:_LONGEST]
        if isinstance(value, dict | list | set | deque | CellType):
            return self._save(value)
        if isinstance(value, nn.Module):
            return chain(self._save(value), value._modules.values())
        if not isinstance(value, Iterator) and (is_root or _is_entered(type(value))):
            with suppress(TypeError):  # an object without attributes of its own
                return self._save(vars(value))
        return ()

    def _save(self, holder: Any) -> Iterable[Any]:
        contents = _contents(holder)
        items = list(contents.values()) if isinstance(contents, dict) else contents
        items = items if len(items) <= _LONGEST else []
        is_loose = self._isolating and sum(map(self._prepare_copy, items)) > 0
        self._saved.append((holder, contents, is_loose))
        return items

    def _prepare_copy(self, value: Any) -> bool:
        if id(value) not in self._copiers and (copier := self._copier(value)):
            self._copiers[id(value)] = copier
        return id(value) in self._copiers

    def _copier(self, value: Any) -> Callable[[], Any] | None:
        if isinstance(value, Tensor):
            if value.is_leaf and (value.requires_grad or isinstance(value, nn.Parameter)):
                return None
            if value.requires_grad:
                self.stale.append(leaf := value.detach().requires_grad_())
                return leaf.clone
            self.shapes.add(value.shape)
            if value.numel() * value.element_size() > _DATA_SHARE * usable_bytes(value.device):
                return None
            return _Copier(value) if value.layout == torch.strided else value.clone().clone
        if isinstance(value, np.ndarray):
            return partial(_read_only, value) if value.size > _LARGEST else _Copier(value)
        if type(value) is tuple and len(value) <= _LONGEST and sum(map(self._prepare_copy, value)):
            parts = [self._copiers.get(id(item), partial(_same, item)) for item in value]
            return lambda: tuple(part() for part in parts)
        if isinstance(value, io.IOBase):
            return Sink
        return _iterator_copier(value) if isinstance(value, Iterator) else None

    def restore(self) -> None:
        copies = {key: copier() for key, copier in self._copiers.items()}
        for holder, contents, is_loose in self._saved:
            if self._isolating and _LONGEST < len(contents) == _length(holder):
                continue
            if is_loose and isinstance(contents, dict):
                contents = {key: copies.get(id(item), item) for key, item in contents.items()}
            elif is_loose:
                contents = [copies.get(id(item), item) for item in contents]
            _fill(holder, contents)
        for rewind in self._rewinders:
            rewind()


@contextmanager
def protected(roots: Iterable[Any]) -> Iterator[None]:
    """Nothing that happens inside to what ``roots`` reach outlasts the context."""
    roots = list(roots)
    present = Snapshot(roots)
    try:
        Snapshot(roots, isolating=True).restore()
        yield
    finally:
        present.restore()


def _same(value: Any) -> Any:
    return value


def _read_only(array: np.ndarray) -> np.ndarray:
    view = array.view()
    view.flags.writeable = False
    return view


class _Copier:
    """Gives a tensor or an array as it was, each time that it is asked."""

    def __init__(self, original: Any) -> None:
        self._size, self._own, self._checks = math.prod(original.shape), None, _CHECKS
        self._source = original if self._size > _LARGEST else _copied(original)

    def __call__(self) -> Any:
        if self._own is not None and self._size > _SMALL and self._checks:
            is_intact = self._checks > 0 and bool((self._own == self._source).all())
            self._checks = self._checks - 1 if is_intact else -1
        if self._own is None or self._size <= _SMALL or self._checks < 0:
            self._own = _copied(self._source)
        return self._own


def _copied(value: Any) -> Any:
    return value.clone() if isinstance(value, Tensor) else value.copy()


class _Replayed:
    """An iterator of the user's, from where it stood. It is copied only if it is really read."""

    def __init__(self, start: Iterator[Any] | None) -> None:
        self._start = start
        self._own: Iterator[Any] | None = None

    def __iter__(self) -> "_Replayed":
        return self

    def __next__(self) -> Any:
        if self._start is None:
            raise RuntimeError(
                f"The step reads an iterator, which a replay would advance. {ASK_FOR_LOSS}"
            )
        self._own = self._own or copy.deepcopy(self._start)
        return next(self._own)


def _iterator_copier(iterator: Iterator[Any]) -> Callable[[], Any]:
    try:
        return partial(_Replayed, copy.deepcopy(iterator))
    except Exception:
        return partial(_Replayed, None)


def _length(holder: Any) -> int:
    return -1 if isinstance(holder, nn.Module) else len(holder)


def _contents(holder: Any) -> Any:
    if isinstance(holder, nn.Module):
        return {name: v for name, v in vars(holder).items() if name not in _TORCH_ATTRIBUTES}
    if isinstance(holder, CellType):
        with suppress(ValueError):  # a variable that is not bound yet
            return [holder.cell_contents]
        return []
    return dict(holder.items()) if isinstance(holder, dict) else list(holder)


def _fill(holder: Any, contents: Any) -> None:
    now = _contents(holder)
    if len(now) == len(contents) and all(map(is_, now, contents)):  # noqa: SIM102
        if isinstance(now, list) or all(map(is_, now.values(), contents.values())):
            return
    if isinstance(holder, nn.Module):
        for name in now.keys() - contents.keys():
            del vars(holder)[name]
        vars(holder).update(contents)
    elif isinstance(holder, CellType):
        for value in contents:
            holder.cell_contents = value
    elif isinstance(holder, dict):
        # A subclass may forbid these, or give them another meaning.
        base: Any = OrderedDict if isinstance(holder, OrderedDict) else dict
        base.clear(holder)
        for key, value in contents.items():
            base.__setitem__(holder, key, value)
    else:
        holder.clear()
        holder.update(contents) if isinstance(holder, set) else holder.extend(contents)
