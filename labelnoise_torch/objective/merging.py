"""Merge small batches, whose time goes on starting operations, where the loss stays the same."""

from typing import Any

import torch
from torch import Tensor

from ..support.randomness import generator_for, signs
from .batches import batch_size, joined
from .cost import Cost, cost_of_first_batch
from .hessian import hessian
from .loaders import known_length
from .spec import ObjectiveSpec

# The activations of a merged batch, in numbers.
_MERGED = {"cpu": 2**24}
_DEFAULT_MERGED = 2**27
# At a minimiser two gradients differ by the Hessian times the rounding of this many steps in x.
_GRADIENT_ROUNDINGS = 100


def batches_at_once(cost: Cost, device: torch.device) -> int:
    """How many batches of this cost may be merged."""
    return _MERGED.get(device.type, _DEFAULT_MERGED) // cost.numbers


def is_same_loss(objective: ObjectiveSpec, batches: list[Any], x: Tensor) -> bool:
    """A loss that sums over its batch, or compares its examples, changes with the batch's size.

    The gradient alone would not tell at a minimiser, nor the Hessian alone for a linear term.
    """
    v = signs(x.shape, x, generator_for(x.device, "merging"))

    def derivatives(candidate: ObjectiveSpec) -> tuple[Tensor, Tensor, int]:
        with candidate.at(x) as loss:
            examples = sum(batch_size(batch) for _, batch in loss.batches())
            return loss.gradient(), hessian(loss)(v), examples

    try:
        (slope, bend, examples), (new_slope, new_bend, new_examples) = map(
            derivatives, (objective, objective.on(batches))
        )
    except Exception:  # running out of memory too is a reason not to merge
        return False
    eps = torch.finfo(x.dtype).eps
    rounding = _GRADIENT_ROUNDINGS * eps * (1 + x.norm()) * bend.norm() / v.norm()
    tolerance = eps**0.5  # half of the digits: far above rounding, far below another loss
    return (
        examples == new_examples
        and bool((new_bend - bend).norm() < tolerance * bend.norm())
        and bool((new_slope - slope).norm() <= tolerance * slope.norm() + rounding)
    )


def merged(objective: ObjectiveSpec, x: Tensor) -> ObjectiveSpec:
    """The objective on one batch of all its data, if that is small and the same; or else itself."""
    length, checks = known_length(objective.batches), objective.checks
    if length in (None, 1) or objective.ranks.size > 1 or checks.may_merge is False:
        return objective
    with objective.at(x) as loss:
        if loss.state.statistics or batches_at_once(cost_of_first_batch(loss), x.device) < length:
            return objective
        batches = [batch for _, batch in loss.batches()]
    try:
        whole = [joined(batches)]
    except (RuntimeError, TypeError, ValueError, LookupError):
        return objective
    if checks.may_merge is None:
        checks.may_merge = is_same_loss(objective, whole, x)
    return objective.on(whole) if checks.may_merge else objective
