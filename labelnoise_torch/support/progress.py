"""Progress bars that appear once the work has proved to be long.

``progress`` is for one loop, and shows only where someone looks. ``announced`` is for a prediction,
which has several stages and can take minutes: it keeps one line alive from the first second, in a
log file too, and shows there the loops that run inside it.
"""

import math
import sys
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Any

from tqdm import tqdm

_QUIET_SECONDS = 3.0
_FIRST_LINE_SECONDS = 1.0
_LOGGED_GROWTH, _MOST_LOGGED_SECONDS = 1.5, 30.0  # of the time between two lines in a file
_UNCOUNTED = "{desc} [{elapsed}{postfix}]"
_COUNTED = "{desc} {percentage:3.0f}% [{elapsed}, about {remaining} left{postfix}]"
_task: ContextVar["Task | None"] = ContextVar("task", default=None)


def _is_watched() -> bool:
    # A notebook's stream is no terminal, yet it redraws a line as one does.
    is_notebook = type(sys.stderr).__module__.startswith("ipykernel")
    return is_notebook or (sys.stderr is not None and sys.stderr.isatty())


def progress(
    description: str,
    total: float | None = None,
    unit: str = "it",
    is_logged: bool = False,
    **style: Any,
) -> tqdm:
    """A bar to use as a context manager. ``TQDM_DISABLE=1`` hides it. If it ``is_logged``, it also
    goes to a file now and then, for work that is often left to a batch job."""
    if (task := _task.get()) is not None and not task.disable:
        task.loops.append(loop := tqdm(desc=description, total=total, unit=unit, delay=math.inf))
        return loop
    is_watched = _is_watched()
    if not (is_watched or (is_logged and sys.stderr is not None)):
        style["disable"] = True
    return tqdm(
        desc=description,
        total=total,
        unit=unit,
        unit_scale=isinstance(total, float),
        mininterval=0.5 if is_watched else _QUIET_SECONDS,
        **{"delay": _QUIET_SECONDS, "leave": False, **style},
    )


class Task(tqdm):
    """The one bar of a prediction, which goes through its stages."""

    def __init__(self, name: str, is_shown: bool) -> None:
        self._name, self.loops = name, list[tqdm]()
        style: dict[str, Any] = {} if is_shown else {"disable": True}
        # Only ``beat`` draws it.
        super().__init__(desc=name, delay=math.inf, mininterval=math.inf, leave=False, **style)

    def stage(self, description: str, total: float | None = None) -> None:
        """Its time left is shown once it has a ``total``, from here or from ``expect``."""
        self.desc, self.total, self.n = f"{self._name}: {description}", total, 0
        self.start_t = time.time()

    def expect(self, left: float) -> None:
        """Set the total from what is left."""
        self.total = self.n + left

    def beat(self) -> None:
        """Draw the bar, with the outermost loop that runs inside it."""
        self.loops = [loop for loop in self.loops if not loop.disable]  # as closing does
        self.bar_format = _COUNTED if self.total and self.n else _UNCOUNTED
        self.postfix = _summary(self.loops[0]) if self.loops else None
        self.delay = 0  # so that closing clears it
        self.refresh()


def _summary(loop: tqdm) -> str:
    if not (loop.total and loop.n):
        return f"{loop.desc}: {loop.n:.0f}{loop.unit}" if loop.n else loop.desc
    share = min(loop.n / loop.total, 0.99)
    left = loop.format_dict["elapsed"] * (1 / share - 1)
    return f"{loop.desc}: {share:.0%}, about {tqdm.format_interval(left)} left"


@contextmanager
def announced(name: str, is_logged: bool = True) -> Iterator[Task]:
    """A thread draws the bar, as a single step of the work may take longer than a user waits."""
    is_watched, is_done = _is_watched(), threading.Event()

    def keep_alive() -> None:
        pause = _FIRST_LINE_SECONDS
        while not is_done.wait(pause):
            task.beat()
            pause = pause if is_watched else min(_LOGGED_GROWTH * pause, _MOST_LOGGED_SECONDS)

    with Task(name, is_watched or (is_logged and sys.stderr is not None)) as task:
        token, thread = _task.set(task), threading.Thread(target=keep_alive, daemon=True)
        if task.disable:
            is_done.set()
        thread.start()
        try:
            yield task
        finally:
            is_done.set()
            thread.join()
            _task.reset(token)
