"""Find runs of elementwise operations on one tensor, such as a GELU that is written out."""

from collections import Counter
from collections.abc import Collection, Iterator
from contextlib import suppress
from dataclasses import dataclass

import torch
from torch import Tensor
from torch.autograd.graph import GradientEdge

from ...support.graph import Graph, backward, kind, kinds
from ...support.internals import Node, UnreadableError, output_shape, saved
from .second_order import Elementwise

_ELEMENTWISE = kinds(
    "Add Sub Rsub Neg Mul Div Reciprocal Pow Sqrt Rsqrt Exp Log Log1P Erf Sin Cos Tanh Sigmoid "
    "Gelu Silu Mish Elu Softplus Relu"
)
Edge = tuple[Node, int]


@dataclass(frozen=True)
class Chain:
    last: Node
    variant: tuple[str, ...]
    rule: Elementwise


def chains(graph: Graph, kept: Collection[Node]) -> Iterator[Chain]:
    """Only the last node of a chain is used elsewhere, or is among the ``kept``.

    Nor is its input among them: autograd may return that gradient before a hook has added to it.
    """
    origins: dict[Node, Edge] = {}
    for node in graph.inputs:
        if kind(node) in _ELEMENTWISE:
            edges = [edge for edge in node.next_functions if edge[0] is not None]
            sources = {origins.get(edge[0], edge) for edge in edges}
            if len(sources) == 1 and output_shape(*edges[0]) == output_shape(node):
                origins[node] = sources.pop()
    taken: set[Node] = set()
    for last in reversed(origins):
        if last in taken or output_shape(*origins[last]) != output_shape(last):
            continue
        uses = Counter[Node]()
        for node in (members := [last]):
            for child in filter(origins.__contains__, graph.inputs[node]):
                members += [child] * (child not in uses)
                uses[child] += 1
        is_closed = all(graph.uses[node] == n and node not in kept for node, n in uses.items())
        if (
            is_closed
            and origins[last][0] not in kept
            and (rule := _rule(last, members, origins[last]))
        ):
            taken.update(members)
            yield Chain(last, tuple(map(kind, members)), rule)


def _rule(last: Node, nodes: Collection[Node], origin: Edge) -> Elementwise | None:
    if (x := _input_tensor(nodes, origin)) is None or not x.is_floating_point():
        return None
    ones = x.new_ones(()).expand_as(x)
    (slope,) = backward([GradientEdge(last, 0)], [x], [ones], create_graph=True)
    if slope is None:
        return None
    (curvature,) = backward([slope], [x], [ones])
    return Elementwise(x, slope.detach(), torch.zeros_like(x) if curvature is None else curvature)


def _input_tensor(nodes: Collection[Node], origin: Edge) -> Tensor | None:
    for node in nodes:
        for edge, name in zip(node.next_functions, ("self", "other"), strict=False):
            if edge == origin:
                with suppress(UnreadableError):
                    found = saved(node, name)
                    if isinstance(found, Tensor) and (found.grad_fn, found.output_nr) == origin:
                        return found
    return None
