"""Replace an attribute of a framework's object for a while."""

from collections.abc import Callable
from contextlib import ExitStack
from functools import partial
from typing import Any


def patch(owner: Any, name: str, value: Any, undo: ExitStack) -> None:
    """Closing ``undo`` leaves ``owner`` as it was, also where the name came from its class."""
    if name in vars(owner):
        undo.callback(setattr, owner, name, vars(owner)[name])
    else:
        undo.callback(vars(owner).pop, name, None)
    setattr(owner, name, value)


class _Around(partial):
    """A copy or a pickle of its owner gets the plain method."""

    def __reduce__(self) -> Any:
        return partial, self.args


def surround(owner: Any, name: str, around: Callable[..., Any], undo: ExitStack) -> None:
    """Have calls of a method go to ``around(method, ...)``."""
    patch(owner, name, _Around(around, getattr(owner, name)), undo)
