"""One probe for both parts of the trace.

A probe ``v`` of the remainder is carried towards the outputs anyway, and there ``‖Sᵀ J v‖²`` is a
sample of ``tr G``. On sequences and where examples interact, it scatters about as a backward
probe of the norms does, so it saves those. With a large vocabulary it stops before the last layer
(``sampled_head.py``).
"""

from collections.abc import Collection, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from torch.autograd.graph import GradientEdge

from ..losses import Root
from ..objective import BatchLoss
from ..per_example import Layout, Probe, Separation, Use, dots, squared_norms
from ..support.failures import our_code
from ..support.graph import backward
from .last_layer import TiedHead, tied_heads
from .sampled_head import SampledHead


class _GradientOfLoss(torch.autograd.Function):
    """``∂ℓ/∂z`` as a function of the outputs ``z``, with the derivative ``S Sᵀ``."""

    @staticmethod
    def forward(ctx: Any, outputs: Tensor, known: tuple[Tensor, Root]) -> Tensor:
        gradient, ctx.root = known
        return gradient.detach()

    @staticmethod
    @our_code
    def backward(ctx: Any, change: Tensor) -> tuple[Tensor, None]:
        return ctx.root.apply(ctx.root.transpose(change)), None


@dataclass(frozen=True)
class SharedProbe:
    """It gives the norms of the parameters at ``places``, which all have to be probed for it."""

    places: list[int]
    outputs: list[Tensor]
    roots: Sequence[Root]
    tied: dict[int, TiedHead]
    layout: Layout
    head: SampledHead | None

    def starts(self, gradients: Sequence[Tensor]) -> tuple[list[Any], list[Tensor]]:
        """Where the first pass starts, and with what, given the ``gradients`` at the outputs. A
        second pass then gives ``(G + R) v``. The derivatives in those cotangents are the
        ``changes`` that ``norms`` takes."""
        if self.head:
            (found,) = backward(self.outputs, [self.head.input], gradients)
            assert found is not None
            return [self.head.input], [self.head.following_the_input(self.outputs[0], found)]
        triples = zip(self.outputs, gradients, self.roots, strict=True)
        return self.outputs, [_GradientOfLoss.apply(z, (g, root)) for z, g, root in triples]

    def norms(self, changes: Sequence[Tensor], probe: Probe) -> Tensor:
        """``‖Sᵀ J v‖²`` for each example."""
        if self.head:
            return self.layout.arrange(self.head.squares(changes[0], probe.classes)).sum(1)
        whitened = [root.transpose(t) for root, t in zip(self.roots, changes, strict=True)]
        terms = [squared_norms(self.layout.arrange(each)) for each in whitened]
        if self.tied:
            images = [root.apply(each) for root, each in zip(self.roots, whitened, strict=True)]
            deltas = backward(self.outputs, self.tied_edges, images)
            terms += self.tied_terms(deltas, probe).values()
        return torch.stack(terms).sum(0)

    @property
    def tied_edges(self) -> list[GradientEdge]:
        return [GradientEdge(tied.product.node, 0) for tied in self.tied.values()]

    def tied_terms(self, deltas: Sequence[Tensor | None], probe: Probe) -> dict[int, Tensor]:
        """Those between the two uses of each tied table, given ``S Sᵀ J v`` at ``tied_edges``."""
        found = {}
        for (place, tied), delta in zip(self.tied.items(), deltas, strict=True):
            assert delta is not None
            cotangent = tied.cotangent(tied.overlaps(delta), probe.pieces[place].detach())
            arrange = tied.product.layout.arrange
            found[place] = dots(arrange(cotangent), arrange(tied.product.input.detach()))
        return found


def shared_probe(
    batch: BatchLoss,
    roots: Sequence[Root],
    separation: Separation,
    known_uses: Collection[Use],
    curved: Collection[int],
    others: Collection[int] | None = None,
) -> SharedProbe | None:
    """For the ``curved`` parameters and these ``others``, by default all, less the ``known_uses``.
    Only where each column has a probe of its own."""
    sources, direct = {use.source.node for use in known_uses}, separation.direct
    known = {place for place, use in direct.items() if use.source.node in sources}
    wanted = batch.output_graph.parameter_at.values() if others is None else others
    places = {*curved, *wanted} - known
    tied = {place: own for place, own in tied_heads(batch, separation).items() if place in places}
    if not known.isdisjoint(curved) or not places <= {*direct, *tied}:
        return None
    if any(own.product.source.node not in sources for own in tied.values()):
        return None
    layout, head, uses = separation.layout, None, [direct[p] for p in places if p in direct]
    if layout.examples > 1 and not all(use.probes_apart for use in uses):
        return None
    if len(roots) == 1 and not tied and layout == Layout(layout.examples):
        head = SampledHead.of(batch.output_graph, batch.outputs[0], roots[0], places)
    return SharedProbe(sorted(places), batch.outputs, roots, tied, layout, head)
