"""Argument checks whose errors name the argument and the fix."""

import math
from collections.abc import Collection
from numbers import Integral
from typing import Any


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


def count(name: str, value: Any) -> int:
    """Return ``value`` as an int, if it is a whole number of 1 or more."""
    if isinstance(value, bool) or not isinstance(value, Integral) or value < 1:
        raise ValueError(f"{name} must be a whole number of 1 or more, got {value!r}.")
    return int(value)


def one_of(name: str, value: Any, choices: Collection[str]) -> str:
    """Return ``value``, if it is among the ``choices``."""
    if not isinstance(value, str) or value not in choices:
        raise ValueError(f"{name} must be one of {list(choices)}, got {value!r}.")
    return value


def base_named(value: object, *names: str) -> type | None:
    """The class of ``value`` with one of these names. Lightning's two packages each have one."""
    return next((base for base in type(value).__mro__ if base.__name__ in names), None)


def flip_below_chance(flip: float, classes: int) -> None:
    """At ``(K − 1) / K`` the noisy label says nothing of the true one."""
    if flip and flip >= (classes - 1) / classes:
        raise ValueError(
            f"flip={flip} leaves no trace of the true label among {classes} classes. "
            f"Pass a flip below (K - 1) / K = {(classes - 1) / classes:.4g}."
        )
