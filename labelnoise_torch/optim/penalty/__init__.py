"""The regulariser that label noise implies, applied directly."""

from dataclasses import dataclass

import torch

from ...support.randomness import mix
from ...support.validation import count, non_negative


@dataclass(frozen=True)
class TracePenalty:
    """Adds the gradient of ``strength · tr G`` to that of the loss, whose value stays as it is.

    ``G`` is the Gauss-Newton matrix, which equals the Hessian once the data is fitted.

    Args:
        strength: The weight of the trace. SGD at rate ``η`` under label noise of size ``c`` acts
            like a strength of ``η c / 4``.
        every: Penalise only one step in so many, at that many times the strength. Which one it is
            varies, so that batches in a fixed order are all penalised.

    >>> TracePenalty(0.002, every=4)
    TracePenalty(strength=0.002, every=4)
    """

    strength: float
    every: int = 1

    def __post_init__(self) -> None:
        object.__setattr__(self, "strength", non_negative("strength", self.strength))
        object.__setattr__(self, "every", count("every", self.every))


torch.serialization.add_safe_globals([TracePenalty])  # it may be among a module's hyperparameters


def is_penalised(step: int, every: int) -> bool:
    """One step of each ``every`` in a row. The very first is one, so that faults show at once."""
    turn, place = divmod(step, every)
    return place == (mix("penalty", turn) % every if turn and every > 1 else 0)


def check_penalty(penalty: object) -> TracePenalty | None:
    """Return ``penalty`` if it is a ``TracePenalty``, or ``None``."""
    if penalty is None or isinstance(penalty, TracePenalty):
        return penalty
    raise TypeError(
        f"penalty must be a TracePenalty or None, got {penalty!r}. "
        "For example: TracePenalty(0.002)."
    )
