"""Remember the Python state that a user's step can reach, and put it back in place.

A deep copy would not do: closures, such as forward hooks, keep pointing at the original.
"""

import copy
import io
import sys
from argparse import Namespace
from collections import OrderedDict, UserDict, UserList, deque
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager, suppress
from functools import lru_cache, partial
from itertools import chain
from operator import is_
from types import CellType, FunctionType, MethodType, SimpleNamespace
from typing import Any

import numpy as np
from torch import Tensor, nn

from ..support.randomness import generator_rewinder

ASK_FOR_LOSS = "Pass loss_fn=lambda module, batch: ... in its place."

# ModelState looks after these. Of the hooks, those of the forward pass can hold a step's state.
_TORCH_ATTRIBUTES = frozenset(vars(nn.Module())) - {"_forward_hooks", "_forward_pre_hooks"}
# These belong to the framework or the data, and other threads may be at work in them.
_NOT_ENTERED = (
    *("Accelerator", "CallbackHandler", "DataLoader", "Dataset", "DeviceMesh", "Fabric"),
    *("FSDPState", "LightningOptimizer", "Logger", "Optimizer", "Strategy", "SummaryWriter"),
    *("Thread", "Trainer", "tqdm"),
)
_RECORDS = (Namespace, SimpleNamespace, UserDict, UserList)
# A longer container is data or a log. It is put back, but its items are not looked at.
_LONGEST = 1000
# A larger tensor is copied once, and not for each evaluation.
_LARGEST = 2**22
_DEEPEST = 8  # objects within objects; submodules do not count


class Sink:
    """Takes any call, and has any attribute. It stands in for loggers, files and barriers."""

    def __call__(self, *args: Any, **kwargs: Any) -> None:
        pass

    def __getattr__(self, name: str) -> "Sink":
        return self

    def __getitem__(self, key: Any) -> "Sink":
        return self


def _is_entered(kind: type) -> bool:
    package = str(kind.__module__).partition(".")[0]
    if issubclass(kind, (nn.Module, *_RECORDS)):
        return True
    if issubclass(kind, type | Tensor) or package == __name__.partition(".")[0]:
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
            return lru_cache(1)(value.clone) if value.numel() > _LARGEST else value.clone().clone
        if isinstance(value, np.ndarray):
            return None if value.size > _LARGEST else value.copy().copy
        if isinstance(value, io.IOBase):
            return Sink
        return _iterator_copier(value) if isinstance(value, Iterator) else None

    def restore(self) -> None:
        copies = {key: copier() for key, copier in self._copiers.items()}
        for holder, contents, is_loose in self._saved:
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
