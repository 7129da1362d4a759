"""The mode that sees calls to loss functions, wherever in the user's code they are made."""

from collections.abc import Callable
from contextvars import ContextVar
from typing import Any

import torch.nn.functional as F
from torch import Tensor
from torch.compiler import is_dynamo_compiling
from torch.overrides import TorchFunctionMode

from ..support.intrusions import argument_of_caller
from .family import LossCall
from .registry import FAMILY_OF
from .reuse import TargetUses

# Set while a loss is being measured: `NoisyOptimizer.perturb` then hands its arguments to this
# function, and draws nothing.
perturb_stand_in: ContextVar[Callable[..., Tensor] | None] = ContextVar(
    "perturb_stand_in", default=None
)


def as_call(function: Callable[..., Tensor], args: tuple, kwargs: dict) -> LossCall:
    return FAMILY_OF[function](function, args, kwargs)


def all_options(function: Any, kwargs: dict | None) -> dict:
    """torch leaves out the ``weight`` of ``l1_loss`` when it hands that call to a mode."""
    if function is F.l1_loss and (weight := argument_of_caller(function, "weight")) is not None:
        return {"weight": weight, **(kwargs or {})}
    return kwargs or {}


class LossInterceptor(TorchFunctionMode):
    """Sends calls of known losses to ``handle``. Every other torch call passes through here.

    While ``uses`` is set, it is told of them. One class does both, or compiled code would be
    compiled again.
    """

    uses: TargetUses | None = None

    def handle(self, function: Callable[..., Tensor], args: tuple, kwargs: dict) -> Tensor:
        raise NotImplementedError

    def untraced(self, function: Callable[..., Tensor], args: tuple, kwargs: dict) -> Tensor:
        """``handle``, for a call in compiled code."""
        raise NotImplementedError

    def before_backward(self, ends_pass: bool) -> None:
        raise NotImplementedError

    def __torch_function__(
        self, func: Any, types: Any, args: tuple = (), kwargs: dict | None = None
    ) -> Any:
        if func in FAMILY_OF:
            # Compiled code would take the draw counter for a constant, and recompile at every step.
            handle = self.untraced if is_dynamo_compiling() else self.handle
            return handle(func, args, kwargs or {})
        if is_dynamo_compiling() or self.uses is None:
            return func(*args, **kwargs) if kwargs else func(*args)
        return self.followed(func, args, kwargs or {})

    def followed(self, function: Any, args: tuple, kwargs: dict) -> Any:
        name = getattr(function, "__name__", "")
        if self.uses is not None and name in ("backward", "grad"):
            self.before_backward(ends_pass=name == "backward")
        result = function(*args, **kwargs)
        if self.uses is not None:
            self.uses.follow(function, args, kwargs, result)
        return result
