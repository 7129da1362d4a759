"""The curvature at which an optimizer, with its present settings, stops being stable."""

import math
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor


def group_limit(optimizer: torch.optim.Optimizer, group: dict[str, Any]) -> float:
    """The largest eigenvalue at which this group converges on a quadratic."""
    rate = float(group["lr"])
    if isinstance(optimizer, torch.optim.Adam):
        momentum = float(group["betas"][0])
        rate *= 1 - momentum
    else:
        momentum = float(group["momentum"])
    if momentum and isinstance(optimizer, torch.optim.SGD):
        rate *= 1 + 2 * momentum if group["nesterov"] else 1 - float(group["dampening"])
    return 2 * (1 + momentum) / rate if rate else math.inf


def stability_limit(optimizer: torch.optim.Optimizer) -> float | None:
    """The limit on the Hessian's top eigenvalue, if this is SGD with one rate."""
    if not isinstance(optimizer, torch.optim.SGD):
        return None
    groups = [group for group in optimizer.param_groups if group["params"]]
    limits = {group_limit(optimizer, group) for group in groups}
    decay = max(float(group["weight_decay"]) for group in groups)
    return limits.pop() - decay if len(limits) == 1 and math.inf not in limits else None


@dataclass(frozen=True)
class Preconditioner:
    """The step is stable while the top eigenvalue of ``√s H √s`` is below ``limit``.

    ``scales`` has ``s`` for each parameter that moves, by its ``id``. The limit is that of the
    fastest group, and the other groups are scaled down by how much slower they are.
    """

    scales: dict[int, Tensor]
    limit: float  # infinite at a learning rate of zero


def is_preconditioned(optimizer: torch.optim.Optimizer) -> bool:
    """Whether this is Adam, AdamW, RMSprop, or SGD with several rates."""
    if not isinstance(optimizer, torch.optim.SGD):
        return isinstance(optimizer, torch.optim.Adam | torch.optim.RMSprop)
    groups = [group for group in optimizer.param_groups if group["params"]]
    # A warm-up starts all groups at zero.
    first = {group["initial_lr"] for group in groups if "initial_lr" in group}
    return len({group_limit(optimizer, g) for g in groups}) > 1 or len(set(map(float, first))) > 1


def preconditioner_of(optimizer: torch.optim.Optimizer) -> Preconditioner | None:
    """``None`` for other optimizers, and before an adaptive one has stepped."""
    if not is_preconditioned(optimizer):
        return None
    is_sgd = isinstance(optimizer, torch.optim.SGD)
    groups = [group for group in optimizer.param_groups if group["params"]]
    # A schedule may start or end at zero. The groups then keep the ratios that they began with.
    if is_halted := not any(float(group["lr"]) for group in groups):
        groups = [{**group, "lr": group.get("initial_lr", 1.0)} for group in groups]
    limits = [group_limit(optimizer, g) - is_sgd * float(g["weight_decay"]) for g in groups]
    if not 0 < (lowest := min(limits)) < math.inf:
        return None
    scales = {}
    for group, limit in zip(groups, limits, strict=True):
        for parameter in group["params"]:
            scale = torch.ones(()) if is_sgd else _adaptive(optimizer.state.get(parameter), group)
            if scale is not None:
                scales[id(parameter)] = scale * (lowest / limit)
    return Preconditioner(scales, math.inf if is_halted else lowest) if scales else None


def _adaptive(state: dict[str, Any] | None, group: dict[str, Any]) -> Tensor | None:
    v = second_moment(state, group)
    return None if v is None else 1 / (v.sqrt() + float(group["eps"]))


def second_moment(state: dict[str, Any] | None, group: dict[str, Any]) -> Tensor | None:
    """The ``v`` by whose root the optimizer's own step divides, once it has stepped."""
    if not state or not (step := float(state["step"])):
        return None
    if "square_avg" in state:
        v = state["square_avg"] - (state["grad_avg"].square() if group["centered"] else 0)
    else:
        v = state["max_exp_avg_sq" if group["amsgrad"] else "exp_avg_sq"]
        v = v / (1 - float(group["betas"][1]) ** step)
    return v.to(torch.promote_types(v.dtype, torch.float32)).clamp_min(0)
