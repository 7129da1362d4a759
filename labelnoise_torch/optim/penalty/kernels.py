"""Torch's settings on a penalised step, whose graph is differentiated twice."""

from contextlib import ExitStack
from typing import Any

import torch
from torch.overrides import TorchFunctionMode

from ...losses import all_options
from ...support.elementary import WRITTEN_OUT
from ...support.internals import after_this_backward, is_checkpointed
from ...support.kernels import SETTING_FOR, plain_attention
from .reversal import Reversals

# What a backward pass has set. It is closed at the end of that pass, or by a context if that fails.
_during_backward = ExitStack()


def _plain_kernels(stack: ExitStack) -> None:
    stack.enter_context(plain_attention())
    stack.enter_context(torch.compiler.set_stance("force_eager"))


class Kernels(TorchFunctionMode):
    """Plain attention, no compiled code, and no fused layer whose second derivative is wrong."""

    def __init__(self) -> None:
        super().__init__()
        self.runs_again, self.reversals = False, Reversals()

    def enter(self, stack: ExitStack) -> None:
        _during_backward.close()
        _plain_kernels(stack)
        stack.callback(_during_backward.close)
        stack.enter_context(self)

    def __torch_function__(
        self, func: Any, types: Any, args: tuple = (), kwargs: dict | None = None
    ) -> Any:
        # Checkpointing runs its part again where no mode is active, and must find the same.
        if is_checkpointed():
            self.runs_again = True
        elif func in WRITTEN_OUT:
            func = WRITTEN_OUT[func]
        elif func in SETTING_FOR:
            with SETTING_FOR[func]():
                return func(*args, **(kwargs or {}))
        return self.reversals.call(func, args, all_options(func, kwargs))

    def resume(self) -> None:
        """For the rest of this backward pass, if checkpointing will run the model again in it."""
        if self.runs_again:
            _plain_kernels(_during_backward)
            after_this_backward(_during_backward.close)
