"""The one reader of an optimizer's settings: its effective rate, and the curvature that it bears.

SGD with rate ``η``, momentum ``β`` and dampening ``τ`` has the effective rate
``η (1 − τ) / (1 − β)``, whose squares add up to the slow time. A ``ZeroRedundancyOptimizer`` around
SGD counts as that SGD.

On a quadratic, a step with momentum ``β``, rate ``η`` and scales ``s`` is stable while the top
eigenvalue of ``√s (H + λ) √s`` is below ``2 (1 + β) / η``, where ``λ`` is the weight decay that is
added to the gradient. Adam's ``η`` counts as ``(1 − β₁) η``.
"""

import math
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from ..support.validation import base_named

Options = dict[str, Any]  # a parameter group
_SAME_RATE = 1e-9  # two groups' rates may come from one schedule by different arithmetic


def nested(optimizer: Any) -> Iterator[Any]:
    """The optimizer, and those that it holds at any depth."""
    seen, pending = set(), [optimizer]
    while pending:
        if id(each := pending.pop()) not in seen:
            seen.add(id(each))
            yield each
            held = getattr(each, "__dict__", {}).values()
            pending.extend(value for value in held if isinstance(value, torch.optim.Optimizer))


def _sgd_in(optimizer: Any) -> torch.optim.SGD | None:
    if base_named(optimizer, "ZeroRedundancyOptimizer"):
        optimizer = getattr(optimizer, "optim", None)
    return optimizer if isinstance(optimizer, torch.optim.SGD) else None


def is_sgd(optimizer: Any) -> bool:
    return _sgd_in(optimizer) is not None


def is_adaptive(optimizer: Any) -> bool:
    """Whether this is Adam, AdamW or RMSprop."""
    return isinstance(optimizer, torch.optim.Adam | torch.optim.RMSprop)


def options_of(optimizer: torch.optim.Optimizer) -> list[Options]:
    """The options of each parameter group. ZeRO may leave the defaults to the SGD inside it."""
    if (sgd := _sgd_in(optimizer)) is None or sgd is optimizer:
        return optimizer.param_groups
    return [sgd.defaults | group for group in optimizer.param_groups]


def _used(optimizer: torch.optim.Optimizer) -> list[Options]:
    return [group for group in options_of(optimizer) if group["params"]]


def effective_lr(optimizer: torch.optim.Optimizer) -> float | Tensor | None:
    """``η (1 − dampening) / (1 − momentum)``, or ``None`` unless this is SGD with one such rate.

    A learning rate that is a tensor stays one: reading it would wait for the device.
    """
    if not is_sgd(optimizer):
        return None
    rates = []
    for group in _used(optimizer):
        if group["momentum"] >= 1:
            return None
        rates.append(momentum_rate(group))
    first = rates[0]
    for other in rates[1:]:
        same = abs(other - first) <= _SAME_RATE * abs(first)
        if isinstance(same, Tensor):
            first = torch.where(same, first, torch.nan)
        elif not same:
            return None
    return first


def momentum_rate(group: Options) -> Any:
    """The effective rate of one group of SGD or RMSprop: a float, or a tensor if its rate is."""
    rate = group["lr"]
    # MPS has no float64, and a sum of squared rates needs it.
    rate = rate.detach().double() if isinstance(rate, Tensor) and not rate.is_mps else float(rate)
    # torch applies dampening only where there is momentum.
    if not group["momentum"]:
        return rate
    return rate * (1 - float(group.get("dampening", 0))) / (1 - float(group["momentum"]))


def momentum_of(group: Options) -> float:
    """``β``, which is Adam's ``β₁``."""
    return float(group["betas"][0] if "betas" in group else group["momentum"])


def _coupled_decay(group: Options) -> float:
    """The weight decay that is added to the gradient, and so to the Hessian."""
    return 0.0 if group.get("decoupled_weight_decay") else float(group["weight_decay"])


def group_limit(optimizer: torch.optim.Optimizer, group: Options) -> float:
    """The largest eigenvalue of ``√s (H + λ) √s`` at which this group converges."""
    rate, momentum = float(group["lr"]), momentum_of(group)
    room = 2 - rate * (float(group["weight_decay"]) - _coupled_decay(group))  # AdamW's takes a part
    if isinstance(optimizer, torch.optim.Adam):
        rate *= 1 - momentum
    elif momentum and is_sgd(optimizer):
        rate *= 1 + 2 * momentum if group["nesterov"] else 1 - float(group["dampening"])
    return room * (1 + momentum) / rate if rate else math.inf


def stability_limit(optimizer: torch.optim.Optimizer) -> float | None:
    """The limit on the Hessian's top eigenvalue, if this is SGD with one rate."""
    if not is_sgd(optimizer):
        return None
    groups = _used(optimizer)
    limits, decay = {group_limit(optimizer, g) for g in groups}, max(map(_coupled_decay, groups))
    return limits.pop() - decay if len(limits) == 1 and math.inf not in limits else None


@dataclass(frozen=True)
class Preconditioner:
    """The step is stable while the top eigenvalue of ``√s (H + λ) √s`` is below ``limit``.

    ``scales`` has ``s``, and ``decays`` has ``λ``, for each parameter that moves, by its ``id``.
    The limit is that of the fastest group, and the others are scaled down by how much slower they
    are. SGD's weight decay is taken off the limit instead.
    """

    scales: dict[int, Tensor]
    decays: dict[int, float]
    limit: float  # infinite at a learning rate of zero


def is_preconditioned(optimizer: torch.optim.Optimizer) -> bool:
    """Whether this is Adam, AdamW, RMSprop, or SGD with several rates."""
    if not is_sgd(optimizer):
        return is_adaptive(optimizer)
    groups = _used(optimizer)
    # A warm-up starts all groups at zero.
    first = {group["initial_lr"] for group in groups if "initial_lr" in group}
    return len({group_limit(optimizer, g) for g in groups}) > 1 or len(set(map(float, first))) > 1


def preconditioner_of(optimizer: torch.optim.Optimizer) -> Preconditioner | None:
    """``None`` for other optimizers, and before an adaptive one has stepped."""
    if not is_preconditioned(optimizer):
        return None
    groups, is_plain = _used(optimizer), is_sgd(optimizer)
    # A schedule may start or end at zero. The groups then keep the ratios that they began with.
    is_halted = not any(float(group["lr"]) for group in groups)
    if is_halted:
        groups = [{**group, "lr": group.get("initial_lr", 1.0)} for group in groups]
    limits = [group_limit(optimizer, g) - (_coupled_decay(g) if is_plain else 0) for g in groups]
    if not 0 < (lowest := min(limits)) < math.inf:
        return None
    scales, decays, one = {}, {}, torch.ones((), device="cpu")
    for group, limit in zip(groups, limits, strict=True):
        for parameter in group["params"]:
            scale = one if is_plain else _adaptive(optimizer.state.get(parameter), group)
            if scale is not None:
                scales[id(parameter)] = scale * (lowest / limit)
                decays[id(parameter)] = 0.0 if is_plain else _coupled_decay(group)
    return Preconditioner(scales, decays, math.inf if is_halted else lowest) if scales else None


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
