"""The values inside nested tuples, lists, mappings and dataclasses, such as a batch."""

import copy
import dataclasses
import inspect
from collections.abc import Callable, Iterator, Mapping
from functools import cached_property
from typing import Any

from lightning_utilities.core.apply_func import apply_to_collection
from torch import Tensor

# Torch functions that read no values of their tensor.
METADATA = frozenset(["__get__", "__set__", "size", "dim", "numel", "is_floating_point"])


def leaves(value: Any, whole: type | tuple[type, ...] = Tensor) -> Iterator[Any]:
    """All that is no container, in order. A value of the kind ``whole`` is not opened."""
    if isinstance(value, whole) or not _is_container(value):
        yield value
        return
    if isinstance(value, Mapping):
        value = value.values()
    elif not isinstance(value, list | tuple):
        value = [getattr(value, field.name) for field in dataclasses.fields(value)]
    for item in value:
        yield from leaves(item, whole)


def _is_container(value: Any) -> bool:
    return isinstance(value, (list, tuple, Mapping)) or dataclasses.is_dataclass(type(value))


def tensors_in(value: Any) -> list[Tensor]:
    return [leaf for leaf in leaves(value) if isinstance(leaf, Tensor)]


def mapped(value: Any, kind: Any, function: Callable[[Any], Any]) -> Any:
    """A copy of the containers, with ``function`` applied to each value of this ``kind``."""

    def apply(each: Any) -> Any:
        if isinstance(each, kind):
            return function(each)
        # The library would leave the fields of a frozen dataclass as they are.
        copied = copy.copy(each)
        for name, _ in inspect.getmembers(type(each), lambda m: isinstance(m, cached_property)):
            vars(copied).pop(name, None)
        for field in dataclasses.fields(each):
            if field.init:
                new = mapped(getattr(each, field.name), kind, function)
                object.__setattr__(copied, field.name, new)
        return copied

    return apply_to_collection(value, (kind, _FROZEN), apply)


def kind_of(test: Callable[[Any], bool]) -> type:
    """For ``leaves`` and ``mapped``: a class whose instances are the values that pass ``test``."""
    meta = type("Meta", (type,), {"__instancecheck__": lambda _, value: test(value)})
    return meta("Kind", (), {})


def _is_frozen(value: Any) -> bool:
    return getattr(getattr(type(value), "__dataclass_params__", None), "frozen", False)


_FROZEN = kind_of(_is_frozen)


def value_sources(name: str, args: tuple, options: dict) -> list[Tensor]:
    """The arguments of a torch function whose values, and not only shapes, go into its result."""
    if name.endswith("_like") or name.startswith("new_"):
        return []
    is_cast = name.endswith("_as") or name == "to"
    return tensors_in(args[:1] if is_cast else (args, options))
