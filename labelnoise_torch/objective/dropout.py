"""Turn off the dropout that eval mode misses: ``F.dropout(h, 0.5)`` is on by default."""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch.nn.functional as F
from torch import Tensor

_FUNCTIONS = (
    *(F.dropout, F.dropout1d, F.dropout2d, F.dropout3d),
    *(F.alpha_dropout, F.feature_alpha_dropout),
)


def _in_eval_mode(function: Callable[..., Tensor], input: Tensor, **options: Any) -> Tensor:
    return function(input, **{**options, "training": False})


def _attention(*args: Any, **options: Any) -> Tensor:
    if len(args) > 4:
        args = (*args[:4], 0.0, *args[5:])
    else:
        options["dropout_p"] = 0.0
    return F.scaled_dot_product_attention(*args, **options)


def would_drop(args: tuple, options: dict[str, Any]) -> bool:
    """For a call of one of these functions."""
    if "training" in options:
        return bool(options["training"] and options["p"])
    return bool(args[4] if len(args) > 4 else options.get("dropout_p"))


WITHOUT_DROPOUT: dict[Any, Callable[..., Tensor]] = {
    **{function: partial(_in_eval_mode, function) for function in _FUNCTIONS},
    F.scaled_dot_product_attention: _attention,
}
