"""Recognise a call of one of torch's dropout functions, and make it with nothing dropped.

Eval mode is not enough for these: ``F.dropout(h, 0.5)`` is on by default, and a module may have to
stay in train mode for something else that it does there.
"""

from collections.abc import Callable
from contextlib import ContextDecorator
from typing import Any

import torch.nn.functional as F
from torch import Tensor
from torch.overrides import TorchFunctionMode

from ..losses import all_options

_DROPPING = frozenset(
    [
        *(F.dropout, F.dropout1d, F.dropout2d, F.dropout3d),
        *(F.alpha_dropout, F.feature_alpha_dropout, F.scaled_dot_product_attention),
    ]
)
_RATE = 4  # the place of dropout_p among the arguments of attention


def would_drop(function: Any, args: tuple, options: dict[str, Any]) -> bool:
    """Whether a call, as a mode receives it, is one of dropout that is on."""
    if function not in _DROPPING:
        return False
    if "training" in options:
        return bool(options["training"] and options["p"])
    return bool(args[_RATE] if len(args) > _RATE else options.get("dropout_p"))


def without_dropout(function: Callable[..., Tensor], *args: Any, **options: Any) -> Tensor:
    """The result of a call that ``would_drop``, with its dropout off."""
    if function is not F.scaled_dot_product_attention:
        options["training"] = False
    elif len(args) > _RATE:
        args = (*args[:_RATE], 0.0, *args[_RATE + 1 :])
    else:
        options["dropout_p"] = 0.0
    return function(*args, **options)


class NoDropout(TorchFunctionMode, ContextDecorator):
    """Turns dropout off inside activation checkpointing too. That is right for values alone, as a
    backward pass would run the checkpointed part again with its dropout on."""

    def __torch_function__(
        self, func: Any, types: Any, args: tuple = (), kwargs: dict | None = None
    ) -> Any:
        options = all_options(func, kwargs)
        if would_drop(func, args, options):
            return without_dropout(func, *args, **options)
        return func(*args, **options)
