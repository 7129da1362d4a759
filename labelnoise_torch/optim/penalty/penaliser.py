"""The penalty's part of one ``noisy()`` context."""

from contextlib import ExitStack

import torch
from torch import Tensor

from ...losses import LossCall
from ...support.internals import is_checkpointed
from ..run import NoisyRun
from ..streams import is_distributed
from .channel import refuse_unpenalisable
from .kernels import Kernels
from .parallel import Parallel
from .term import Term


class Penaliser:
    """Serves these ``runs`` and those of the ``outer`` context, while it is open."""

    def __init__(self, runs: list[NoisyRun], outer: "Penaliser | None") -> None:
        self.runs: list[NoisyRun] = list(dict.fromkeys([*(outer.runs if outer else ()), *runs]))
        for run in runs:
            run.agree_on_seed()
            if not run.penalised.has_ever_reached:
                refuse_unpenalisable(run.inner)
        self._kernels, self._parallel, self._stack = Kernels(), Parallel(), ExitStack()

    @torch.compiler.disable
    def open(self) -> None:
        self._kernels.enter(self._stack)
        if is_distributed():
            self._parallel.enter(self._stack)

    @torch.compiler.disable
    def close(self) -> None:
        self._stack.close()

    def joined(self, call: LossCall, loss: Tensor) -> Tensor:
        """Each run penalises the trace in its own parameters."""
        for run in self.runs:
            if (penalty := run.due_penalty) is None:
                continue  # the context has stayed open over a step
            if is_checkpointed():
                raise RuntimeError(
                    "The loss is computed inside activation checkpointing, which would recompute "
                    "it without its penalty. Compute the loss outside the checkpointed part."
                )
            # Checks that cost time run until a step has passed them, and then ever more rarely.
            turn, channel = run.streams.step // penalty.every, run.penalised
            is_watched = not channel.has_ever_reached or not turn & (turn - 1)
            term = Term(penalty.strength * penalty.every, self._kernels, self._parallel, channel)
            generator = run.streams.for_probes(loss.device)
            loss = term.joined(call, loss, run.trainable(), generator, is_watched)
        return loss
