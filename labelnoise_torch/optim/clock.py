"""What the settings of SGD mean for the theory: its effective rate."""

from typing import Any

import torch
from torch import Tensor


def effective_lr(optimizer: torch.optim.Optimizer) -> float | Tensor | None:
    """``η (1 − dampening) / (1 − momentum)``, or ``None`` unless this is SGD with one such rate.

    A learning rate that is a tensor stays one: reading it would wait for the device.
    """
    if not isinstance(optimizer, torch.optim.SGD):
        return None
    groups = [group for group in optimizer.param_groups if group["params"]]
    if any(group["momentum"] >= 1 for group in groups):
        return None
    first, *others = [_group_rate(group) for group in groups]
    for other in others:
        same = abs(other - first) <= 1e-9 * abs(first)
        if isinstance(same, Tensor):
            first = torch.where(same, first, torch.nan)
        elif not same:
            return None
    return first


def _group_rate(group: dict[str, Any]) -> Any:
    rate = group["lr"].detach().double() if isinstance(group["lr"], Tensor) else float(group["lr"])
    # torch applies dampening only where there is momentum.
    if not group["momentum"]:
        return rate
    return rate * (1 - float(group["dampening"])) / (1 - float(group["momentum"]))
