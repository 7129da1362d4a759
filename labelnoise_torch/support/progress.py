"""Progress bars that appear only once the work has proved to be long."""

from tqdm import tqdm

_QUIET_SECONDS = 3.0


def progress(description: str, total: float | None = None, unit: str = "it") -> tqdm:
    """A bar to use as a context manager. ``TQDM_DISABLE=1`` hides it."""
    return tqdm(
        desc=description,
        total=total,
        unit=unit,
        unit_scale=isinstance(total, float),
        delay=_QUIET_SECONDS,
        mininterval=0.5,
        leave=False,
    )
