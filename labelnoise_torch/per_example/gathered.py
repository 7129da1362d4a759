"""Per-example gradients of parameters that are reused or transformed before they meet the data."""

import math
from collections import defaultdict
from collections.abc import Iterator, Sequence
from functools import reduce

import torch
from torch import Tensor
from torch.autograd.graph import GradientEdge

from ..support.graph import backward, filled
from .operands import Operand, chunks
from .separation import Deltas, Separation


def gathered_gradients(
    separation: Separation,
    leaves: Sequence[Tensor],
    deltas: Deltas,
    places: Sequence[int] | None = None,
) -> Iterator[list[Tensor]]:
    """For a chunk of the examples at a time, those of the parameters at ``places``, which by
    default are the ``gathered`` ones."""
    places = separation.gathered if places is None else places
    users: dict[GradientEdge, list[tuple[Operand, Tensor]]] = defaultdict(list)
    for operand in separation.operands_of(places):
        if (delta := deltas[operand.node]) is not None:
            users[GradientEdge(operand.source, operand.source_output)].append((operand, delta))
    if not users:
        return
    own_leaves = [leaves[place] for place in places]
    create_graph = torch.is_grad_enabled()

    def carry_back(*gradients: Tensor) -> list[Tensor]:
        return filled(backward(list(users), own_leaves, gradients, create_graph), own_leaves)

    # An operand can be far larger than its parameters, as a product of thin matrices is.
    size = sum(leaf.numel() for leaf in own_leaves)
    size += sum(math.prod(own[0][0].shape) for own in users.values())
    for examples in chunks(separation.layout.examples, size, leaves[0].device):
        gradients = [
            reduce(torch.add, (operand.gradients(delta, examples) for operand, delta in own))
            for own in users.values()
        ]
        yield torch.func.vmap(carry_back)(*gradients)
