"""Progress bars that appear once the work has proved to be long, and only where someone looks."""

import sys
from typing import Any

from tqdm import tqdm

_QUIET_SECONDS = 3.0


def progress(
    description: str,
    total: float | None = None,
    unit: str = "it",
    is_logged: bool = False,
    **style: Any,
) -> tqdm:
    """A bar to use as a context manager. ``TQDM_DISABLE=1`` hides it. If it ``is_logged``, it also
    goes to a file now and then, for work that is often left to a batch job."""
    # A notebook's stream is no terminal, yet it redraws a line as one does.
    is_notebook = type(sys.stderr).__module__.startswith("ipykernel")
    is_watched = is_notebook or (sys.stderr is not None and sys.stderr.isatty())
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
