"""Progress bars that appear once the work has proved to be long, and only where someone looks."""

import sys
from typing import Any

from tqdm import tqdm

_QUIET_SECONDS = 3.0


def progress(description: str, total: float | None = None, unit: str = "it", **style: Any) -> tqdm:
    """A bar to use as a context manager. ``TQDM_DISABLE=1`` hides it."""
    # A notebook's stream is no terminal, yet it redraws a line as one does.
    is_notebook = type(sys.stderr).__module__.startswith("ipykernel")
    if not (is_notebook or (sys.stderr is not None and sys.stderr.isatty())):
        style["disable"] = True
    return tqdm(
        desc=description,
        total=total,
        unit=unit,
        unit_scale=isinstance(total, float),
        mininterval=0.5,
        **{"delay": _QUIET_SECONDS, "leave": False, **style},
    )
