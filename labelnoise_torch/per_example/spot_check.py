"""Compare the rules with autograd, since they rest on fields that torch may change."""

import math
from collections import defaultdict
from collections.abc import Hashable, Iterable

import torch
from torch import Tensor
from torch.autograd.graph import GradientEdge

from ..support.graph import backward, kind
from ..support.internals import output_shape
from ..support.randomness import generator_for, signs
from .operands import Operand

# Two ways to the same sum agree far better than this in float32, and a wrong field far worse.
_RTOL = 1e-3


def rules_hold(operands: Iterable[Operand], verdicts: dict[Hashable, bool], like: Tensor) -> bool:
    """Each variant of a rule is tried once, where that is cheapest, and noted in ``verdicts``."""
    by_node = defaultdict(list)
    for operand in operands:
        by_node[operand.node].append(operand)
    for own in sorted(by_node.values(), key=_work):
        variant = kind(own[0].node), *((operand.slot, operand.variant) for operand in own)
        if variant not in verdicts:
            verdicts[variant] = _agree(own, like)
        if not verdicts[variant]:
            return False
    return True


def _work(operands: list[Operand]) -> int:
    return sum(map(math.prod, [output_shape(operands[0].node), *(o.shape for o in operands)]))


@torch.no_grad()
def _agree(operands: list[Operand], like: Tensor) -> bool:
    """With a gradient at one example alone, autograd gives that example's own."""
    node, passed_back = operands[0].node, list[Tensor]()
    delta = like.new_zeros(output_shape(node))
    first = operands[0].layout.arrange(delta)[0]
    first.copy_(signs(first.shape, like, generator_for(like.device, "rules")))
    # The hook sees what this operation alone passes back, even if an operand has other uses.
    with node.register_hook(lambda gradients, _: passed_back.extend(gradients)):
        sources = [GradientEdge(operand.source, operand.source_output) for operand in operands]
        backward([GradientEdge(node, 0)], sources, [delta])
    for operand in operands:
        truth = passed_back[operand.slot].to_dense().sum_to_size(operand.shape)
        if not (operand.gradients(delta, slice(0, 1))[0] - truth).norm() <= _RTOL * truth.norm():
            return False
    return True
