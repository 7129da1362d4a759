"""The path from an optimizer's penalty to its gradient, and the check that it was taken."""

import warnings

import torch

from ...losses import KNOWN_LOSSES
from ...support.validation import base_named
from ..gradients import refuse_steps_in_backward
from ..nesting import nested
from . import TracePenalty

_WAYS_TO_CONNECT = f"""Connect it in one of two ways:
  in Lightning:               NoisyOptimizer(optimizer, penalty=..., module=self)
  in a plain loop or Fabric:  with optimizer.noisy(): loss = ..., anew for each batch
A loss inside nn.DataParallel runs in other threads, out of reach: use DistributedDataParallel.
The loss has to be minimised, with a weight above 0, and to call {KNOWN_LOSSES}, or one of their \
modules. Write any other loss as a CustomLoss."""


class PenaltyChannel:
    """What this step, and those before it, have shown of the penalty."""

    def __init__(self) -> None:
        self.has_ever_reached = False
        self.advance()

    def advance(self) -> None:
        self.reached = False
        self.was_off = False  # when a loss of this step began, so it holds from the next on
        self.left_out: str | None = None  # why a loss call got no penalty

    def confirm(self, penalty: TracePenalty) -> None:
        """Called before the weights change. Only a first step is stopped: later ones may be
        meant to train on some other loss."""
        if self.reached:
            self.has_ever_reached = True
            if self.left_out:
                warnings.warn(f"Part of the loss gets no penalty. {self.left_out}", stacklevel=1)
        elif not self.was_off:
            advice = self.left_out or _WAYS_TO_CONNECT
            if not self.has_ever_reached:
                raise RuntimeError(
                    f"{penalty} never reached the gradient, so no weight was changed. {advice}"
                )
            warnings.warn(f"A step was taken without its penalty. {advice}", stacklevel=1)


def refuse_unpenalisable(optimizer: torch.optim.Optimizer) -> None:
    parameters = [p for group in optimizer.param_groups for p in group["params"]]
    refuse_steps_in_backward(optimizer, "TracePenalty")
    for each in nested(optimizer):
        if isinstance(each, torch.optim.LBFGS) and each.defaults["line_search_fn"]:
            raise ValueError(
                "A line search needs a gradient that belongs to its loss, and TracePenalty is in "
                "the gradient alone. Use line_search_fn=None, or another optimizer."
            )
    # Opacus marks the parameters, which shows also where its optimizer is around ours.
    if base_named(optimizer, "DPOptimizer") or any(hasattr(p, "grad_sample") for p in parameters):
        raise ValueError(
            "Opacus rebuilds the gradient from those of single examples, which TracePenalty has "
            "no part in. Use LabelNoise."
        )
    if any(p.is_complex() for p in parameters):
        raise ValueError(
            "TracePenalty needs real parameters. Store complex ones as pairs of reals."
        )
    if any(
        getattr(p, "_fsdp_flattened", False) or hasattr(p, "_is_flat_param") for p in parameters
    ):
        raise ValueError("TracePenalty cannot gather the shards of FSDP1. Use FSDP2 (fully_shard).")
