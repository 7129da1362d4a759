"""The mode that sees calls to loss functions, wherever in the user's code they are made."""

from collections.abc import Callable
from contextvars import ContextVar
from typing import Any

from torch import Tensor
from torch.overrides import TorchFunctionMode

from .family import LossCall
from .registry import FAMILY_OF

# Set while a loss is being measured: `NoisyOptimizer.perturb` then hands its arguments to this
# function, and draws nothing.
perturb_stand_in: ContextVar[Callable[[Tensor, int | None], Tensor] | None] = ContextVar(
    "perturb_stand_in", default=None
)

Handler = Callable[[Callable[..., Tensor], tuple, dict], Tensor]


def as_call(function: Callable[..., Tensor], args: tuple, kwargs: dict) -> LossCall:
    return FAMILY_OF[function](function, args, kwargs)


class LossInterceptor(TorchFunctionMode):
    """Sends calls of known losses to ``handler``. Every other torch call passes through here."""

    def __init__(self, handler: Handler) -> None:
        super().__init__()
        self.handler = handler

    def __torch_function__(
        self, func: Any, types: Any, args: tuple = (), kwargs: dict | None = None
    ) -> Any:
        if func in FAMILY_OF:
            return self.handler(func, args, kwargs or {})
        return func(*args, **kwargs) if kwargs else func(*args)
