"""The path from an optimizer's label noise to its gradient, and the check that it was taken."""

import warnings
from typing import Any

from ..losses import KNOWN_LOSSES, REUSED
from ..noise import LabelNoise
from .streams import Streams

_WAYS_TO_CONNECT = f"""Connect it in one of three ways:
  in Lightning:                    NoisyOptimizer(optimizer, noise, module=self)
  in a plain loop or Fabric:       with optimizer.noisy(): loss = ...
  for any other loss, as timm's:   target = optimizer.perturb(target, num_classes=...)
The first two need a call of {KNOWN_LOSSES}, or of their modules.
A loss inside nn.DataParallel runs in other threads, out of reach: use DistributedDataParallel."""

_MISSED = (
    "{0}= reached no known loss, so a term that is written by hand stays clean. Write it with "
    "torch's loss functions or as a CustomLoss, or call optimizer.perturb(target) for each target. "
    "If it is meant to stay clean, leave {0}= out."
)
_PATIENCE = 100  # steps


class LabelChannel:
    """What the steps so far have shown of the user's losses."""

    primary_levels = frozenset[str]()  # those that have gone to a primary loss
    reused_beside: str | None = None  # a loss whose clean target has reached the gradient too
    confirmed: LabelNoise | None = None  # the noise of the last step, which has passed its checks
    levels = frozenset[str]()  # those that have gone to a loss
    hand_written = frozenset[str]()  # those that would suit a term written by hand, on a first step

    def __init__(self, streams: Streams) -> None:
        self.streams = streams
        self.calls_perturb = False
        self.reached = False
        self.has_ever_reached = False
        self.other_kind: tuple[str, str] | None = None

    @property
    def is_watched(self) -> bool:
        """Checks that cost time run until a step has passed them, and then ever more rarely."""
        step = self.streams.step
        return not self.has_ever_reached or not step & (step - 1)

    def mark_reached(self, _: Any) -> None:
        self.reached = True

    def mark_by_hand(self, level: str, _: Any) -> None:
        self.hand_written |= {level}

    def _require_each_level(self, noise: LabelNoise) -> None:
        """A level that meets no loss at first may meet one in a batch of another task."""
        hand_written, self.hand_written = self.hand_written, frozenset()
        for name in ("std", "flip") if self.levels else ():
            is_unused = bool(getattr(noise, name)) and name not in self.levels
            if is_unused and name in hand_written:
                self.reached = False
                raise ValueError(f"{_MISSED.format(name)} No weight was changed.")
            if is_unused and self.streams.step == _PATIENCE:
                warnings.warn(_MISSED.format(name), stacklevel=1)

    def confirm(self, noise: LabelNoise) -> None:
        """Called before the weights change. Only a first step is stopped: later ones may be
        meant to train on some other loss."""
        reused_beside, self.reused_beside = self.reused_beside, None
        if reused_beside is not None and self.reached:
            message = REUSED.format(reused_beside)
            if not self.has_ever_reached:
                self.reached = False
                raise RuntimeError(f"{message} No weight was changed.")
            warnings.warn(message, stacklevel=1)
        if self.reached:
            if noise.std and noise.flip:
                self._require_each_level(noise)
            self.has_ever_reached, self.confirmed = True, noise
        elif self.has_ever_reached:
            warnings.warn(f"A step was taken without label noise. {_WAYS_TO_CONNECT}", stacklevel=1)
        elif self.other_kind:
            loss, level_name = self.other_kind
            given = "flip" if level_name == "std" else "std"
            raise ValueError(
                f"LabelNoise({given}=...) does not apply to {loss}, the loss of this step. "
                f"Use LabelNoise({level_name}=...)."
            )
        else:
            raise RuntimeError(
                f"{noise} never reached the gradient, so no weight was changed. {_WAYS_TO_CONNECT}"
            )
