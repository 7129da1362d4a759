"""Tell a failure of the user's code, which a check may take for an answer, from a bug of ours.

A check runs the user's code on input that it may not accept, such as half a batch, and that code
can raise anything. So errors are marked where they leave it, and ``Attempt`` catches only those.
"""

from collections.abc import Callable
from contextlib import ContextDecorator
from types import TracebackType
from typing import Self

from .memory import is_out_of_memory

_MARK = "_is_from_users_code"


class _Origin(ContextDecorator):
    """Marks whose code an error has left. The innermost mark counts."""

    def __init__(self, is_users: bool) -> None:
        self._is_users = is_users

    def __enter__(self) -> None:
        pass

    def __exit__(self, kind: object, error: BaseException | None, traceback: object) -> None:
        if isinstance(error, Exception):
            vars(error).setdefault(_MARK, self._is_users)


# Goes around a call of the user's code, or a backward pass through it. Errors keep their type.
users_code = _Origin(is_users=True)
# Goes around a hook of ours that runs within such a backward pass.
our_code = _Origin(is_users=False)


def despite_interrupt(undo: Callable[[], None]) -> None:
    """Run what puts the user's state back. If Ctrl-C cuts that short, it runs once more first."""
    try:
        undo()
    except KeyboardInterrupt:
        undo()
        raise


class Attempt:
    """A block that may fail in the user's code, or with one of the ``expected`` errors.

    Running out of memory shows nothing about the code, so it is raised, unless ``MemoryError`` is
    among the expected.

    >>> with Attempt() as attempt, users_code:
    ...     1 / 0
    >>> attempt.error
    ZeroDivisionError('division by zero')
    >>> with Attempt(), users_code, our_code:
    ...     1 / 0
    Traceback (most recent call last):
    ZeroDivisionError: division by zero
    """

    def __init__(self, *expected: type[Exception]) -> None:
        self._expected = expected
        self.error: Exception | None = None

    def __enter__(self) -> Self:
        return self

    def __exit__(
        self, kind: object, error: BaseException | None, traceback: TracebackType | None
    ) -> bool:
        if not isinstance(error, Exception):
            return False
        if is_out_of_memory(error):
            is_caught = MemoryError in self._expected
        else:
            is_caught = isinstance(error, self._expected) or vars(error).get(_MARK, False)
        if is_caught:
            self.error = error.with_traceback(None)  # which would keep the graphs alive
        return is_caught
