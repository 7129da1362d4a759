"""Argument checks whose errors name the argument and the fix."""

import math
from collections.abc import Collection, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from numbers import Integral
from typing import Any

import numpy as np

FINEST_RTOL, LARGEST_BUDGET, MOST_PATHS = 1e-14, 10**6, 10**5
_is_validating: ContextVar[bool] = ContextVar("is_validating", default=False)


def non_negative(name: str, value: Any) -> float:
    """Return ``value`` as a float, if it is a finite number of 0 or more."""
    if isinstance(value, bool) or not hasattr(value, "__float__"):
        raise TypeError(f"{name} must be a number, got {value!r}. Pass a float, such as 0.1.")
    number = float(value)
    if not math.isfinite(number) or number < 0:
        raise ValueError(f"{name} must be finite and not negative, got {number}. Pass 0 or more.")
    return number


def positive(name: str, value: Any) -> float:
    """Return ``value`` as a float, if it is a finite number above 0."""
    if non_negative(name, value) == 0:
        raise ValueError(f"{name} must be above 0. Pass a small number, such as 0.001.")
    return float(value)


def tolerance(name: str, value: Any, allows_zero: bool = False) -> float:
    """Return ``value`` as a float, if it is a relative accuracy that float64 can reach."""
    number = non_negative(name, value) if allows_zero else positive(name, value)
    if 0 < number < FINEST_RTOL:
        raise ValueError(
            f"{name}={number:g} is below the rounding of float64, so it would never be reached. "
            f"Pass {FINEST_RTOL:g} or more."
        )
    return number


def work_limit(name: str, value: Any, most: int = LARGEST_BUDGET) -> int:
    """Return ``value`` as an int, if it is a count of work that can come to an end."""
    if (number := count(name, value)) > most:
        raise ValueError(f"{name}={number:,} is above its limit of {most:,}. Pass that or less.")
    return number


def count(name: str, value: Any) -> int:
    """Return ``value`` as an int, if it is a whole number of 1 or more."""
    if isinstance(value, bool) or not isinstance(value, Integral) or value < 1:
        raise ValueError(f"{name} must be a whole number of 1 or more, got {value!r}.")
    return int(value)


def flag(name: str, value: Any) -> bool:
    """Return ``value`` as a bool. A string such as ``"no"`` would count as true."""
    if not isinstance(value, Integral | np.bool_) or value not in (0, 1):
        raise TypeError(f"{name} must be True or False, got {value!r}.")
    return bool(value)


def one_of(name: str, value: Any, choices: Collection[str]) -> str:
    """Return ``value``, if it is among the ``choices``."""
    if not isinstance(value, str) or value not in choices:
        raise ValueError(f"{name} must be one of {list(choices)}, got {value!r}.")
    return value


def base_named(value: object, *names: str) -> type | None:
    """The class of ``value`` with one of these names. Lightning's two packages each have one."""
    return next((base for base in type(value).__mro__ if base.__name__ in names), None)


@contextmanager
def validating() -> Iterator[None]:
    """Marks code whose branches change no result, so that a replay need not follow them."""
    token = _is_validating.set(True)
    try:
        yield
    finally:
        _is_validating.reset(token)


def is_validating() -> bool:
    return _is_validating.get()
