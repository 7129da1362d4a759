"""What the settings of SGD mean for the theory: its effective rate."""

from typing import Any

import torch
from torch import Tensor


def effective_lr(optimizer: torch.optim.Optimizer) -> float | Tensor | None:
    """``η (1 − dampening) / (1 − momentum)``, or ``None`` unless this is SGD with one such rate.

    A learning rate that is a tensor stays one: reading it would wait for the device.
    """
    if not is_sgd(optimizer):
        return None
    rates = []
    for group in optimizer.param_groups:
        if group["params"]:
            if group["momentum"] >= 1:
                return None
            rates.append(momentum_rate(group))
    first = rates[0]
    for other in rates[1:]:
        same = abs(other - first) <= 1e-9 * abs(first)
        if isinstance(same, Tensor):
            first = torch.where(same, first, torch.nan)
        elif not same:
            return None
    return first


def is_sgd(optimizer: Any) -> bool:
    is_zero = type(optimizer).__name__ == "ZeroRedundancyOptimizer"
    return isinstance(getattr(optimizer, "optim", None) if is_zero else optimizer, torch.optim.SGD)


def momentum_rate(group: dict[str, Any]) -> Any:
    """For SGD and RMSprop."""
    rate = group["lr"].detach().double() if isinstance(group["lr"], Tensor) else float(group["lr"])
    # torch applies dampening only where there is momentum.
    if not group["momentum"]:
        return rate
    return rate * (1 - float(group.get("dampening", 0))) / (1 - float(group["momentum"]))
