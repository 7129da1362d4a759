"""The kinds of place in which Python keeps state, each read and written as a flat list."""

from collections import OrderedDict
from contextlib import suppress
from operator import is_
from types import CellType, FunctionType
from typing import Any

_MISSING = object()


class Holder:
    """A place for state, with the ``keys`` and ``items`` that it had when it was found."""

    def __init__(self, owner: Any, keys: Any = None) -> None:
        self.owner, self.keys = owner, keys
        self.items = self.read()
        self.is_loose: bool | None = None  # whether any item needs a stand-in, once that is known

    def read(self) -> list[Any]:
        return list(self.owner)

    def write(self, items: list[Any]) -> None:
        self.owner.clear()
        self.owner.update(items) if isinstance(self.owner, set) else self.owner.extend(items)

    def holds(self, items: list[Any]) -> bool:
        now = self.read()
        return len(now) == len(items) and all(map(is_, now, items))


class DictHolder(Holder):
    """Its keys are items too, as the state of an optimizer is kept by tensor."""

    def holds(self, items: list[Any]) -> bool:
        return super().holds(items) if items else not self.owner

    def read(self) -> list[Any]:
        if type(self.owner) is dict:
            return [*self.owner, *self.owner.values()]
        base: Any = OrderedDict if isinstance(self.owner, OrderedDict) else dict
        return [*base.keys(self.owner), *base.values(self.owner)]

    def write(self, items: list[Any]) -> None:
        # A subclass may forbid its own methods, or give them another meaning.
        base: Any = OrderedDict if isinstance(self.owner, OrderedDict) else dict
        base.clear(self.owner)
        pairs = zip(items, items[len(items) // 2 :], strict=False)
        if base is dict:
            dict.update(self.owner, pairs)
        for key, value in pairs:
            base.__setitem__(self.owner, key, value)


class GlobalsHolder(Holder):
    def read(self) -> list[Any]:
        return [self.owner.get(name, _MISSING) for name in self.keys]

    def write(self, items: list[Any]) -> None:
        for name, item in zip(self.keys, items, strict=True):
            self.owner.pop(name, None) if item is _MISSING else self.owner.update({name: item})


class ClassHolder(Holder):
    def read(self) -> list[Any]:
        own = {name: item for name, item in vars(self.owner).items() if not name.startswith("__")}
        return [*own, *own.values()]

    def write(self, items: list[Any]) -> None:
        now, then = (dict(zip(e, e[len(e) // 2 :], strict=False)) for e in (self.read(), items))
        for name in now.keys() - then.keys():
            type.__delattr__(self.owner, name)
        for name, item in then.items():
            if now.get(name, _MISSING) is not item:
                type.__setattr__(self.owner, name, item)


class SlotsHolder(Holder):
    """Its keys are descriptors, which also get past a frozen class."""

    def read(self) -> list[Any]:
        items = [_MISSING] * len(self.keys)
        for place, slot in enumerate(self.keys):
            with suppress(AttributeError, ValueError):  # a slot or a cell that is not set yet
                items[place] = slot.__get__(self.owner)
        return items

    def write(self, items: list[Any]) -> None:
        for slot, item, now in zip(self.keys, items, self.read(), strict=True):
            if item is not now:
                slot.__delete__(self.owner) if item is _MISSING else slot.__set__(self.owner, item)


class CacheHolder(Holder):
    """An ``lru_cache`` cannot be put back. If it has gained an entry, which may hold stand-ins for
    the weights, it is emptied."""

    def read(self) -> list[Any]:
        return [self.owner.cache_info().misses]

    def holds(self, items: list[Any]) -> bool:
        return self.read() == items or not self.owner.cache_info().currsize

    def write(self, items: list[Any]) -> None:
        self.owner.cache_clear()
        self.items = self.read()


CELL = (vars(CellType)["cell_contents"],)
DEFAULTS = tuple(vars(FunctionType)[name] for name in ("__defaults__", "__kwdefaults__"))
