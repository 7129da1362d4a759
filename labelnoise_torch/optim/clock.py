"""What the settings of SGD mean for the theory: its effective rate, and its stability."""

import math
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


def stability_limit(optimizer: torch.optim.Optimizer) -> float | None:
    """The largest eigenvalue of the loss at which SGD converges on a quadratic, if this is SGD."""
    if not isinstance(optimizer, torch.optim.SGD):
        return None
    limits = set()
    for group in optimizer.param_groups:
        rate, momentum = float(group["lr"]), float(group["momentum"])
        if momentum:
            rate *= 1 + 2 * momentum if group["nesterov"] else 1 - float(group["dampening"])
        limits.add(2 * (1 + momentum) / rate if rate else math.inf)
    decay = max(float(group["weight_decay"]) for group in optimizer.param_groups)
    return limits.pop() - decay if len(limits) == 1 and math.inf not in limits else None
