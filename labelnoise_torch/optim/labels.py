"""Label noise: perturb each loss call, and make sure that the noise reached the gradient."""

import warnings
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager

import torch
from torch import Tensor

from ..losses.interception import LossInterceptor, as_call
from ..losses.registry import KNOWN_LOSSES
from ..losses.targets import perturb_target, target_kind
from ..noise import LabelNoise
from ..support.internals import is_checkpointed
from .streams import Streams

_WAYS_TO_CONNECT = f"""Connect it in one of three ways:
  in Lightning:                    NoisyOptimizer(optimizer, noise, module=self)
  in a plain loop or Fabric:       with optimizer.noisy(): loss = ...
  for a loss written by hand:      target = optimizer.perturb(target, num_classes=...)
The first two need a call of {KNOWN_LOSSES}, or of their modules."""


class LabelChannel:
    """The path from one optimizer's label noise to its gradient."""

    def __init__(self, streams: Streams) -> None:
        self.streams = streams
        self.is_open = False
        self.perturbed_calls = 0
        self.chosen_by_hand = False
        self.reached = False
        self.has_ever_reached = False
        self.other_kind: tuple[str, str] | None = None

    def by_hand(self, target: Tensor, classes: int | None, noise: LabelNoise) -> Tensor:
        if self.is_open and self.perturbed_calls:
            raise RuntimeError(
                "perturb() chooses which labels are noisy, but an earlier loss of this step was "
                "already perturbed for you. Leave out module= (or noisy()) and use perturb() alone."
            )
        is_first_bits = not self.chosen_by_hand and target_kind(target, classes, noise) == "bits"
        if is_first_bits and ((target < 0) | (target > 1)).any():
            raise ValueError(
                "flip= is for class labels, but this target lies outside [0, 1]. "
                "For regression, use LabelNoise(std=...)."
            )
        self.chosen_by_hand = self.reached = True
        self.streams.agree_on_seed()
        return perturb_target(target, classes, noise, self.streams.for_labels(target.device))

    def mark_reached(self, _: Tensor) -> None:
        self.reached = True

    def confirm(self, noise: LabelNoise) -> None:
        """Called before the weights change. Only a first step is stopped: later ones may be
        meant to train on some other loss."""
        if self.reached:
            self.has_ever_reached = True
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


class _Perturber:
    """Perturbs each matching loss call once, on behalf of every channel."""

    def __init__(self, channels: Sequence[LabelChannel], noise: LabelNoise) -> None:
        self.channels = channels
        self.noise = noise

    def __call__(self, function: Callable[..., Tensor], args: tuple, kwargs: dict) -> Tensor:
        # Compiled code would take the draw counter for a constant, and recompile at every step.
        perturb = self._untraced if torch.compiler.is_compiling() else self._perturb
        return perturb(function, args, kwargs)

    def _perturb(self, function: Callable[..., Tensor], args: tuple, kwargs: dict) -> Tensor:
        call, lead = as_call(function, args, kwargs), self.channels[0]
        is_trained_on = torch.is_grad_enabled() and call.input.requires_grad
        if not is_trained_on or any(channel.chosen_by_hand for channel in self.channels):
            return function(*args, **kwargs)
        level = getattr(self.noise, call.level_name)
        if not level:
            for channel in self.channels:
                channel.other_kind = (function.__name__, call.level_name)
            return function(*args, **kwargs)
        if is_checkpointed():
            raise RuntimeError(
                "The loss is computed inside activation checkpointing, which would recompute it "
                "without noise. Call optimizer.perturb(target) before the checkpointed part."
            )
        loss = call.perturbed(self.noise, lead.streams.for_labels(call.target.device))
        for channel in self.channels:
            channel.perturbed_calls += 1
            if channel.has_ever_reached:
                channel.reached = True  # a hook at every step would cost more than the noise
            else:
                loss.register_hook(channel.mark_reached)
        return loss

    _untraced = torch.compiler.disable(_perturb)


@contextmanager
def perturbing(channels: Sequence[LabelChannel], noise: LabelNoise) -> Iterator[None]:
    """Perturb the labels of the losses computed inside. Nesting adds nothing."""
    channels = [channel for channel in channels if not channel.is_open]
    if not channels:
        yield
        return
    for channel in channels:
        channel.streams.agree_on_seed()
        channel.is_open, channel.perturbed_calls = True, 0
    try:
        with LossInterceptor(_Perturber(channels, noise)):
            yield
    finally:
        for channel in channels:
            channel.is_open = False
