"""Find the Python state that a user's step can reach, remember it, and put it back in place.

State lies in *holders*: containers, attributes, slots, the cells of closures, the user's classes,
and the globals that the user's code names. A deep copy would not do, as closures such as forward
hooks keep pointing at the original. Globals are followed only where the user's own code names them,
so a notebook's other variables cost nothing.
"""

import copy
import dis
import gc
import io
import sys
import threading
from argparse import Namespace
from collections import OrderedDict, UserDict, UserList, defaultdict, deque
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping
from contextlib import suppress
from functools import lru_cache, partial
from itertools import chain, islice
from operator import is_
from types import (
    BuiltinMethodType,
    CellType,
    CodeType,
    FunctionType,
    MemberDescriptorType,
    MethodType,
    ModuleType,
    SimpleNamespace,
)
from typing import Any

import numpy as np
from torch import Tensor, nn
from torch.utils.data import DataLoader, Dataset

from ..support.randomness import generator_rewinder

# A longer container is mostly data or a log, so its items are entered only when they are read.
_LONGEST = 1000
_DEEPEST = 4  # objects of libraries within one another; modules and the user's own do not count
_ATOMS = frozenset([str, int, float, bool, bytes, type(None)])
_MODULE_DICTS = {"_parameters", "_buffers", "_modules"} | {
    f"_{way}_{kind}" for way in ("forward", "backward") for kind in ("hooks", "pre_hooks")
}
# No step reads or writes a module's other hooks.
_MODULE_HOOKS = frozenset(name for name in vars(nn.Module()) if "hook" in name)
# These belong to the framework, and other threads may be at work in them.
_NOT_ENTERED = (
    *("Accelerator", "CallbackHandler", "DeviceMesh", "Fabric", "FSDPState", "LightningOptimizer"),
    *("Strategy", "Thread", "Trainer"),
)
# By the name of a base class: where output goes, and the tables of pandas.
_OUTLETS, TABLE = ("IOBase", "Logger", "SummaryWriter", "tqdm"), "NDFrame"
LAZY = (list, tuple, dict, defaultdict)  # the long containers that get a stand-in
_CACHE, _MISSING = type(lru_cache(print)), object()
# The descriptors through which the cell of a closure, and the defaults of a function, are written.
_CELL = (vars(CellType)["cell_contents"],)
_DEFAULTS = tuple(vars(FunctionType)[name] for name in ("__defaults__", "__kwdefaults__"))
_SHARED_WITH_THREADS = (type(threading.Lock()), type(threading.RLock()), threading.Thread)
_RECORDS = (nn.Module, Namespace, SimpleNamespace, UserDict, UserList)
_OURS = __name__.partition(".")[0]
# An installed package that defines the model or the loss is the user's own, unless it is one of:
_LIBRARIES = frozenset(
    ["torch", "torchvision", "transformers", "peft", "timm", "lightning", "pytorch_lightning"]
) | {_OURS, *sys.stdlib_module_names}


def _package(module_name: Any) -> str:
    return str(module_name).partition(".")[0]


@lru_cache(maxsize=1024)
def _is_local(package: str) -> bool:
    """Whether this is a script, a notebook, or a package that is not installed."""
    file = getattr(sys.modules.get(package), "__file__", None) or ""
    is_installed = "site-packages" in file or "dist-packages" in file
    return package == "__main__" or not (package in _LIBRARIES or is_installed)


@lru_cache(maxsize=1024)
def _is_entered(kind: type) -> bool:
    """Whether the attributes of such an object may be the state of a step."""
    packages = [_package(base.__module__) for base in kind.__mro__]
    if issubclass(kind, _RECORDS):
        return True
    if _OURS in packages or packages[0] in sys.stdlib_module_names:
        return False
    return not any(base.__name__ in _NOT_ENTERED for base in kind.__mro__)


@lru_cache(maxsize=1024)
def _slots_of(kind: type) -> tuple[Any, ...]:
    owners = (vars(base) for base in kind.__mro__ if "__slots__" in vars(base))
    return tuple(v for own in owners for v in own.values() if type(v) is MemberDescriptorType)


@lru_cache(maxsize=1024)
def _is_value(kind: type) -> bool:
    """Whether such an object belongs in ``Snapshot.values``."""
    is_named = any(base.__name__ in (*_OUTLETS, TABLE) for base in kind.__mro__)
    return is_named or issubclass(kind, Tensor | np.ndarray | io.IOBase)


@lru_cache(maxsize=4096)
def _names_in(code: CodeType, operation: str) -> tuple[str, ...]:
    """The names that this code mentions, in instructions such as ``LOAD_GLOBAL`` for "GLOBAL"."""
    own = [step.argval for step in dis.get_instructions(code) if operation in step.opname]
    inner = (_names_in(each, operation) for each in code.co_consts if type(each) is CodeType)
    return tuple(dict.fromkeys(name for name in chain(own, *inner) if isinstance(name, str)))


def _is_long(value: Any) -> bool:
    return type(value) in LAZY and len(value) > _LONGEST


class _Holder:
    """A place for state, of one of the ``_KINDS``, with the ``items`` that it had when found."""

    def __init__(self, kind: str, owner: Any, keys: Any = None) -> None:
        self.kind, self.owner, self.keys = kind, owner, keys
        self._read, self._write = _KINDS[kind]
        self.items = self._read(self)
        self.has_stand_ins: bool | None = None  # for any of its items, once that is known

    def holds(self, items: list[Any]) -> bool:
        """Whether it has these very objects now."""
        if not items and self.kind == "dict":  # most are the empty hooks of modules
            return not self.owner
        now = self._read(self)
        return len(now) == len(items) and all(map(is_, now, items))

    def write(self, items: list[Any]) -> None:
        self._write(self, items)


class Snapshot:
    """The holders and the generators that can be reached from ``roots``, but not through ``apart``.

    ``values`` has, by ``id``, what can change without its holder changing: tensors, arrays,
    tables, iterators, files, loggers and long containers. Their contents are not kept here,
    but for the long containers of a snapshot that ``is_kept`` while training goes on.
    """

    def __init__(
        self, roots: Iterable[Any], apart: Collection[Any] = (), is_kept: bool = False
    ) -> None:
        self._is_kept = is_kept
        self.values: dict[int, Any] = {}
        self.modules: list[nn.Module] = []
        self.reached: dict[int, Any] = {id(each): each for each in apart}
        self._holders: list[_Holder] = []
        self._generators: list[tuple[Any, Callable[[], Any]]] = []
        self._tuples: set[int] = set()
        self._foreign_names: set[tuple[int, str]] = set()
        roots = [root for root in roots if root is not None]
        self._packages = {_package(getattr(root, "__module__", None)) for root in roots}
        self._packages -= _LIBRARIES
        self._roots = set(map(id, roots))
        self._leave_to_other_threads(roots)
        self._walk(roots)
        self._sizes = [len(part) for part in self._parts()]

    def _leave_to_other_threads(self, roots: list[Any]) -> None:
        """What the user's own threads reach may change meanwhile, and must not be put back."""
        starts = []
        for thread in threading.enumerate():
            target = getattr(thread, "_target", None)
            is_users = self._is_own(getattr(target, "__module__", "sys"))
            if is_users and thread is not threading.current_thread():
                starts.append((target, getattr(thread, "_args", ())))
        if not starts:
            return
        theirs = copy.copy(self)
        theirs.values, theirs.modules, theirs._holders, theirs._generators = {}, [], [], []
        theirs.reached = {id(root): root for root in roots}
        theirs._walk(starts)
        if theirs.modules:  # then they may reach the step's own state, which has to be put back
            return
        for holder in theirs._holders:
            if holder.kind == "globals":
                pairs = zip(holder.keys, holder.items, strict=True)
                names = (name for name, item in pairs if type(item) in _ATOMS)
                self._foreign_names.update((id(holder.owner), name) for name in names)
            elif isinstance(holder.owner, dict | list | set | deque):
                self.reached[id(holder.owner)] = holder.owner

    def _parts(self) -> tuple[Any, ...]:
        """The lists and dictionaries to which a walk adds."""
        return self._holders, self._generators, self.modules, self.values, self.reached

    def _walk(self, starts: Iterable[Any]) -> None:
        pending = deque((start, 0) for start in starts)
        while pending:
            value, depth = pending.popleft()
            if id(value) not in self.reached:
                self.reached[id(value)] = value
                children, depth = self._visit(value, depth)
                pending.extend((child, depth) for child in children if type(child) not in _ATOMS)

    def _is_own(self, module_name: Any) -> bool:
        """Whether this module is the user's code, and no library."""
        return (package := _package(module_name)) in self._packages or _is_local(package)

    def _hold(self, kind: str, owner: Any, keys: Any = None) -> list[Any]:
        holder = _Holder(kind, owner, keys)
        self._holders.append(holder)
        return holder.items

    def _visit(self, value: Any, depth: int) -> tuple[Iterable[Any], int]:
        """What the value leads to, and at which depth."""
        kind: Any = type(value)
        if _is_value(kind):
            self.values[id(value)] = value
            return (), depth
        if issubclass(kind, dict | list | set | deque | tuple | frozenset):
            return self._container(value), depth
        if issubclass(kind, nn.Module):
            return self._module(value), 0
        if issubclass(kind, DataLoader) and id(value) not in self._roots:
            return [getattr(each, "generator", None) for each in (value, value.sampler)], depth
        if rewind := generator_rewinder(value):
            self._generators.append((value, rewind))
            return (), depth
        if (children := self._code(value)) is not None:
            return children, depth
        is_own = self._is_own(kind.__module__)
        if issubclass(kind, Iterator) and not is_own:
            self.values[id(value)] = value
            return (), depth
        if id(value) in self._roots or (is_own and _is_entered(kind)):
            return self._object(value), 0
        attributes = getattr(value, "__dict__", {}).values() if _is_entered(kind) else None
        if attributes is None or any(isinstance(each, _SHARED_WITH_THREADS) for each in attributes):
            return (), depth
        return self._object(value) if depth < _DEEPEST else (), depth + 1

    def _container(self, value: Any) -> Iterable[Any]:
        if _is_long(value) and not self._is_kept:
            self.values[id(value)] = value
            return ()
        others = [] if type(value) in (dict, list, tuple, OrderedDict) else self._object(value)
        if isinstance(value, tuple | frozenset):
            self._tuples.add(id(value))
            items = list(value)
        else:
            items = self._hold("dict" if isinstance(value, dict) else "collection", value)
        items = [item for item in items if type(item) not in _ATOMS]
        return () if _is_long(value) and _is_long(items) else items + others

    def _module(self, module: nn.Module) -> Iterable[Any]:
        self.modules.append(module)
        attributes = vars(module)
        self._hold("dict", attributes)
        children = [type(module)]
        for name, value in attributes.items():
            if name in _MODULE_DICTS and isinstance(value, dict):
                children += self._hold("dict", value)  # of any length
            elif name not in _MODULE_HOOKS:
                children.append(value)
        return children

    def _object(self, value: Any) -> list[Any]:
        kind: Any = type(value)
        children = [kind, getattr(value, "__dict__", None)]
        if issubclass(kind, Dataset):  # whose long lists are the data
            own = getattr(value, "__dict__", {}).values()
            self.reached.update((id(each), each) for each in own if _is_long(each))
        if slots := _slots_of(kind):
            children += self._hold("slots", value, slots)
        return children

    def _code(self, value: Any) -> Iterable[Any] | None:
        """For functions and classes in all their forms; ``None`` for anything else."""
        kind = type(value)
        if kind is FunctionType:
            children = [*(value.__closure__ or ()), *self._hold("slots", value, _DEFAULTS)]
            if self._is_own(value.__globals__.get("__name__")):
                children += [vars(value), *self._named(value)]
            return children
        if kind is _CACHE:
            self._hold("cache", value)
            held = gc.get_referents(value)
            return [e for each in held for e in (each.values() if type(each) is dict else [each])]
        if kind is CellType:
            return self._hold("slots", value, _CELL)
        if issubclass(kind, type):
            if not self._is_own(value.__module__):
                return [base for base in value.__mro__ if self._is_own(base.__module__)]
            special = [each for each in vars(value).values() if callable(each)]
            return [*self._hold("class", value), *special, *value.__bases__]
        if kind in (MethodType, BuiltinMethodType, staticmethod, classmethod, property):
            return [getattr(value, name, None) for name in ("__self__", "__func__", "fget", "fset")]
        if issubclass(kind, partial):
            return [value.func, value.args, value.keywords]
        return () if issubclass(kind, ModuleType) else None

    def _named(self, function: FunctionType) -> list[Any]:
        """The globals that it names, also as attributes of the user's other files."""
        code = function.__code__
        # A constructor mostly names the data, which no step writes.
        names = _names_in(code, "STORE_GLOBAL" if code.co_name == "__init__" else "GLOBAL")
        found = self._globals(function.__globals__, names)
        found += map(sys.modules.get, _names_in(code, "IMPORT_NAME"))
        seen = set()
        for each in found:  # which grows meanwhile
            if type(each) is ModuleType and each not in seen and self._is_own(each.__name__):
                seen.add(each)
                parts = (_names_in(code, way) for way in ("ATTR", "METHOD", "IMPORT_FROM"))
                found += self._globals(vars(each), chain(*parts))
        return found

    def _globals(self, namespace: dict[str, Any], names: Iterable[str]) -> list[Any]:
        own = [name for name in names if (id(namespace), name) not in self._foreign_names]
        return list(self._hold("globals", namespace, own)) if own else []

    def dicts(self) -> list[dict]:
        """All the dictionaries that were reached, with those behind the attributes of objects."""
        return [holder.owner for holder in self._holders if holder.kind == "dict"]

    def as_it_is_now(self) -> "Snapshot":
        """The same holders, even those that the roots no longer reach."""
        other = copy.copy(self)
        other._holders = [
            _Holder(holder.kind, holder.owner, holder.keys) for holder in self._holders
        ]
        other.renew()
        return other

    def renew(self) -> bool:
        """Take the generators as they are now. Returns whether the rest is still as it was."""
        self._generators = [(g, generator_rewinder(g) or old) for g, old in self._generators]
        return all(h.holds(h.items) for h in self._holders)

    def restore(self, stand_ins: Mapping[int, Any] | None = None) -> None:
        """Put everything back, or in its place the stand-in that goes by its ``id``."""
        self._fill(self._holders, stand_ins)
        for _, rewind in self._generators:
            rewind()

    def _fill(self, holders: list[_Holder], stand_ins: Mapping[int, Any] | None) -> None:
        for holder in holders:
            items = holder.items
            if stand_ins and holder.has_stand_ins is not False:
                items = self.swapped(items, stand_ins)
                holder.has_stand_ins = holder.has_stand_ins or not all(
                    map(is_, items, holder.items)
                )
            if not holder.holds(items):
                holder.write(items)

    def extend(self, item: Any, make: Callable[[Any], Any], stand_ins: dict[int, Any]) -> None:
        """Take in what an item of a long container reaches, and put stand-ins into it."""
        holders, values = len(self._holders), len(self.values)
        self._walk([item])
        for key in list(islice(reversed(self.values), len(self.values) - values)):
            stand_ins[key] = make(self.values[key])
        self._fill(self._holders[holders:], stand_ins)

    def drop_extensions(self) -> list[int]:
        """Put back and forget what ``extend`` has added. Returns the ``id`` of each value."""
        if len(self.reached) == self._sizes[-1]:
            return []
        self.restore()
        dropped = list(self.values)[self._sizes[-2] :]
        for part, size in zip(self._parts(), self._sizes, strict=True):
            while len(part) > size:
                part.popitem() if isinstance(part, dict) else part.pop()
        return dropped

    def swapped(self, items: Iterable[Any], stand_ins: Mapping[int, Any]) -> list[Any]:
        """The items with stand-ins in their place, also inside tuples."""
        return [
            stand_ins.get(id(item), item)
            if type(item) is not int and id(item) not in self._tuples
            else self._rebuilt(item, stand_ins)
            for item in items
        ]

    def _rebuilt(self, item: Any, stand_ins: Mapping[int, Any]) -> Any:
        if type(item) is int:  # code may know its weights by their id
            return id(stand_ins[item]) if item in stand_ins else item
        parts = self.swapped(item, stand_ins)
        if all(map(is_, parts, item)):
            return item
        return item._make(parts) if hasattr(item, "_make") else type(item)(parts)


# The kinds of holder. Each is read as a flat list of items, and written from one.


def _read_collection(holder: _Holder) -> list[Any]:
    return list(holder.owner)


def _write_collection(holder: _Holder, items: list[Any]) -> None:
    holder.owner.clear()
    if isinstance(holder.owner, set):
        holder.owner.update(items)
    else:
        holder.owner.extend(items)


def _read_dict(holder: _Holder) -> list[Any]:
    """Its keys are items too, as the state of an optimizer is kept by tensor."""
    if type(owner := holder.owner) is dict:
        return [*owner, *owner.values()]
    base: Any = OrderedDict if isinstance(owner, OrderedDict) else dict
    return [*base.keys(owner), *base.values(owner)]


def _write_dict(holder: _Holder, items: list[Any]) -> None:
    """A subclass may forbid its own methods, or give them another meaning."""
    if isinstance(owner := holder.owner, OrderedDict):
        OrderedDict.clear(owner)
        for key, value in _pairs(items):
            OrderedDict.__setitem__(owner, key, value)
    else:
        dict.clear(owner)
        dict.update(owner, _pairs(items))


def _read_globals(holder: _Holder) -> list[Any]:
    """Only those that are named in its keys."""
    return [holder.owner.get(name, _MISSING) for name in holder.keys]


def _write_globals(holder: _Holder, items: list[Any]) -> None:
    for name, item in zip(holder.keys, items, strict=True):
        if item is _MISSING:
            holder.owner.pop(name, None)
        else:
            holder.owner[name] = item


def _read_class(holder: _Holder) -> list[Any]:
    own = {name: item for name, item in vars(holder.owner).items() if not name.startswith("__")}
    return [*own, *own.values()]


def _write_class(holder: _Holder, items: list[Any]) -> None:
    now, then = dict(_pairs(_read_class(holder))), dict(_pairs(items))
    for name in now.keys() - then.keys():
        type.__delattr__(holder.owner, name)
    for name, item in then.items():
        if now.get(name, _MISSING) is not item:
            type.__setattr__(holder.owner, name, item)


def _read_slots(holder: _Holder) -> list[Any]:
    """Its keys are descriptors, which also get past a frozen class."""
    items = [_MISSING] * len(holder.keys)
    for place, slot in enumerate(holder.keys):
        with suppress(AttributeError, ValueError):  # a slot or a cell that is not set yet
            items[place] = slot.__get__(holder.owner)
    return items


def _write_slots(holder: _Holder, items: list[Any]) -> None:
    for slot, item, now in zip(holder.keys, items, _read_slots(holder), strict=True):
        if item is now:
            continue
        if item is _MISSING:
            slot.__delete__(holder.owner)
        else:
            slot.__set__(holder.owner, item)


def _read_cache(holder: _Holder) -> list[Any]:
    """For an ``lru_cache``, its count of misses; interned, as items are compared by identity."""
    info = holder.owner.cache_info()
    return [sys.intern(str(info.misses))] if info.currsize else []


def _write_cache(holder: _Holder, items: list[Any]) -> None:
    """It cannot be put back. A new entry may hold stand-ins for the weights, so it is emptied."""
    holder.owner.cache_clear()
    holder.items = []


def _pairs(items: list[Any]) -> Iterator[tuple[Any, Any]]:
    """From all the keys, followed by all the values."""
    return zip(items, items[len(items) // 2 :], strict=False)


_KINDS = {
    "collection": (_read_collection, _write_collection),
    "dict": (_read_dict, _write_dict),
    "globals": (_read_globals, _write_globals),
    "class": (_read_class, _write_class),
    "slots": (_read_slots, _write_slots),
    "cache": (_read_cache, _write_cache),
}
