"""Quicker ways to the same numbers. A second derivative that is written out here is compared
with autograd's before it is used. Nothing here has to be read to follow the plain route."""

from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar

_are_enabled: ContextVar[bool] = ContextVar("are_enabled", default=True)


def are_enabled() -> bool:
    return _are_enabled.get()


@contextmanager
def disabled() -> Iterator[None]:
    """Take the plain route, as a test or a search for a fault may want to."""
    token = _are_enabled.set(False)
    try:
        yield
    finally:
        _are_enabled.reset(token)
