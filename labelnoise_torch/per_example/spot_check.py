"""Compare the rules with autograd, since they rest on fields that torch may change."""

import math
from collections.abc import Hashable, Iterable

import torch
from torch import Tensor

from ..objective.graph import kind
from ..support.internals import input_gradient, output_shape
from ..support.randomness import generator_for, signs
from .operands import Operand

# Two ways to the same sum agree far better than this in float32, and a wrong field far worse.
_RTOL = 1e-3


def rules_hold(operands: Iterable[Operand], verdicts: dict[Hashable, bool], like: Tensor) -> bool:
    """Each variant of a rule is tried once, where that is cheapest, and noted in ``verdicts``."""
    for operand in sorted(operands, key=_work):
        variant = kind(operand.node), operand.slot, operand.variant
        if variant not in verdicts:
            verdicts[variant] = _agrees(operand, like)
        if not verdicts[variant]:
            return False
    return True


def _work(operand: Operand) -> int:
    return math.prod(operand.shape)


@torch.no_grad()
def _agrees(operand: Operand, like: Tensor) -> bool:
    """With a gradient at one example alone, autograd gives that example's own."""
    delta = like.new_zeros(output_shape(operand.node))
    first = operand.layout.arrange(delta)[0]
    first.copy_(signs(first.shape, like, generator_for(like.device, "rules")))
    truth = input_gradient(operand.node, operand.slot, delta).to_dense().sum_to_size(operand.shape)
    miss = operand.gradients(delta, slice(0, 1))[0] - truth
    return bool(miss.norm() <= _RTOL * truth.norm())
