"""What can be wrong with a checkpoint."""

from collections.abc import Sequence

_NAMES_SHOWN = 3


class CheckpointError(ValueError):
    """It cannot be read, or does not fit the model. Messages go on from the name of the file."""


class NoWeightsError(CheckpointError):
    """It is sound, and holds something else, such as an optimizer's state or another model."""


def some_of(names: Sequence[str]) -> str:
    """The first few, for a message."""
    more = f" and {len(names) - _NAMES_SHOWN} more" if len(names) > _NAMES_SHOWN else ""
    return ", ".join(names[:_NAMES_SHOWN]) + more
