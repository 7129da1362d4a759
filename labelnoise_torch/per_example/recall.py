"""Keep what the test of independence found, and confirm it within a pass that is needed anyway."""

from collections.abc import Collection, Hashable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass

import torch
from torch import Tensor
from torch.autograd.graph import GradientEdge

from ..objective import BatchLoss
from ..support.graph import Graph, backward, kind
from ..support.internals import Node
from ..support.randomness import generator_for
from .operands import Layout, squared_norms

# Half of the examples get this factor, which a power of two lets us take out again without error.
_LOUD = 2.0**50
# With no leak, the two halves then have gradients of about one size.
_SUSPICIOUS = 2.0**10


@dataclass(frozen=True)
class Verdict:
    """The outcome of the test, with nodes given by their places in the graph."""

    layout: Layout
    rejected: frozenset[int]
    layouts: dict[int, Layout]

    @classmethod
    def of(
        cls, graph: Graph, layout: Layout, rejected: Collection[Node], layouts: dict[Node, Layout]
    ) -> "Verdict":
        places = {node: place for place, node in enumerate(graph.inputs)}
        by_place = {places[node]: own for node, own in layouts.items()}
        return cls(layout, frozenset(places[node] for node in rejected), by_place)

    def on(self, graph: Graph) -> tuple[set[Node], dict[Node, Layout]]:
        nodes = list(graph.inputs)
        layouts = {nodes[place]: own for place, own in self.layouts.items()}
        return {nodes[place] for place in self.rejected}, layouts


def signature(batch: BatchLoss) -> Hashable:
    """The same for one batch at two points, unless the model then takes another path."""
    graph = batch.output_graph
    places: dict[Node, int] = {node: place for place, node in enumerate(graph.inputs)}
    wiring = tuple((kind(node), *map(places.get, inputs)) for node, inputs in graph.inputs.items())
    return hash(wiring), *(outputs.shape for outputs in batch.outputs)


@contextmanager
def watching_gradients(graph: Graph) -> Iterator[list[Tensor]]:
    """Yields, for each gradient that passes inside, whether it has an entry that is not zero."""
    flows: list[Tensor] = []

    def note(gradients: Sequence[Tensor | None]) -> None:
        flows.extend(g.any() for g in gradients if g is not None and g.layout == torch.strided)

    with ExitStack() as stack:
        for node in graph.inputs:
            stack.enter_context(node.register_prehook(note))
        yield flows


def confirmed_deltas(
    batch: BatchLoss,
    layout: Layout,
    layouts: dict[Node, Layout],
    cotangents: Sequence[Tensor],
    seed: int,
) -> dict[Node, Tensor | None] | None:
    """The gradient at each site, or ``None`` if examples have begun to interact."""
    like = cotangents[0]
    generator = generator_for(like.device, seed, "halves")
    is_loud = torch.randperm(layout.examples, generator=generator, device=like.device) % 2 == 0
    factors = torch.where(is_loud, _LOUD, 1.0).to(like.dtype)
    edges = [GradientEdge(node, 0) for node in layouts]
    found = backward(batch.outputs, edges, [scaled(c, layout, factors) for c in cotangents])
    deltas: dict[Node, Tensor | None] = {}
    sizes = [torch.zeros_like(factors)]
    for node, own in layouts.items():
        if (delta := found.pop(0)) is not None:
            delta = scaled(delta, own, 1 / factors)
            sizes.append(squared_norms(own.arrange(delta)))
        deltas[node] = delta
    loud, quiet = ((torch.stack(sizes) * half).amax(1) for half in (is_loud, ~is_loud))
    return deltas if (quiet <= _SUSPICIOUS**2 * loud).all() else None


def scaled(tensor: Tensor, layout: Layout, factors: Tensor) -> Tensor:
    """With each example times its factor."""
    arranged = layout.arrange(tensor)
    return layout.restore(arranged * factors.view(-1, *[1] * (arranged.dim() - 1)))
