"""Replace an attribute of a framework's object for a while."""

from contextlib import ExitStack
from typing import Any


def patch(owner: Any, name: str, value: Any, undo: ExitStack) -> None:
    """Closing ``undo`` leaves ``owner`` as it was, also where the name came from its class."""
    if name in vars(owner):
        undo.callback(setattr, owner, name, vars(owner)[name])
    else:
        undo.callback(vars(owner).pop, name, None)
    setattr(owner, name, value)
