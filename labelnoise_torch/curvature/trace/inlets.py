"""Where a probe of the remainder enters the graph, and what comes back there.

A parameter with an operand is probed at the output of its operation. That skips the weight
gradients, and drops the terms that couple two layers' weights: they add variance and no trace.
If all have one, each example gets a probe of its own, and a column in the results.
"""

from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor
from torch.autograd.graph import GradientEdge

from ...objective import BatchLoss
from ...per_example import Operand, Separation, Signs
from ...support.internals import Node
from .ledger import dots
from .tied_head import tied_heads


@dataclass
class Probe:
    """Each parameter's part, and the ``cotangents`` that carry them all, from the ``gradients``.

    The tied ``heads`` add cotangents at their inputs, which flow only backwards.
    """

    parts: dict[int, Tensor] = field(default_factory=dict)
    gradients: list[Tensor] = field(default_factory=list)
    cotangents: list[Tensor] = field(default_factory=list)
    heads: list[Tensor] = field(default_factory=list)
    head_cotangents: list[Tensor] = field(default_factory=list)


class Inlets:
    """For the parameters at ``places``. Probes can be drawn once it has ``received`` the gradients
    at its ``edges`` and ``head_edges``."""

    def __init__(self, batch: BatchLoss, places: list[int], separation: Separation) -> None:
        self._leaves = batch.leaves
        self._tied = {p: tied for p, tied in tied_heads(batch, separation).items() if p in places}
        operands = separation.direct | {place: tied.table for place, tied in self._tied.items()}
        self.at_leaves = [place for place in places if place not in operands]
        self._at_nodes: dict[Node, dict[int, Operand]] = {}
        for place in filter(operands.__contains__, places):
            self._at_nodes.setdefault(operands[place].node, {})[place] = operands[place]
        self.edges: list[Any] = [GradientEdge(node, 0) for node in self._at_nodes]
        self.edges += [self._leaves[place] for place in self.at_leaves]
        products = [tied.product for tied in self._tied.values()]
        self.head_edges = [e for p in products for e in (GradientEdge(p.node, 0), p.inputs)]
        is_apart = all(o.probes_apart for own in self._at_nodes.values() for o in own.values())
        self._examples = separation.layout.examples
        self.columns = self._examples if is_apart and not self.at_leaves else 1

    def receive(self, found: list[Tensor | None]) -> None:
        self.gradients, around = found[: len(self.edges)], found[len(self.edges) :]
        self._overlaps: list[Tensor] = []
        self.before_heads: list[Tensor] = []  # the gradients at their inputs
        for tied, after, before in zip(self._tied.values(), around[::2], around[1::2], strict=True):
            assert after is not None and before is not None
            self._overlaps.append(tied.overlaps(after))
            self.before_heads.append(before)

    def draw(self, source: Signs, keeps_parts: bool = True) -> Probe:
        """Without ``keeps_parts``, those that share an operation may be added up in place."""
        probe = Probe()
        for own, gradient in zip(self._at_nodes.values(), self.gradients, strict=False):
            if gradient is not None:
                layout = next(iter(own.values())).layout
                like = layout.arrange(gradient)
                parts = {place: operand.probe(like, source) for place, operand in own.items()}
                total, *others = sorted(parts.values(), key=Tensor.numel, reverse=True)
                is_spare = not keeps_parts and total.shape == like.shape
                for other in others:
                    total = total.add_(other) if is_spare else total + other
                probe.parts |= parts
                probe.gradients.append(gradient)
                probe.cotangents.append(layout.restore(total.expand_as(like)))
        for place, gradient in self._of_leaves(self.gradients):
            probe.parts[place] = source(gradient.shape)
            probe.gradients.append(gradient)
            probe.cotangents.append(probe.parts[place])
        for (place, tied), overlaps in zip(self._tied.items(), self._overlaps, strict=True):
            probe.heads.append(tied.product.inputs)
            probe.head_cotangents.append(tied.cotangent(overlaps, probe.parts[place]))
        return probe

    def _of_leaves(self, found: list[Tensor | None]) -> list[tuple[int, Tensor]]:
        pairs = zip(self.at_leaves, found[len(self._at_nodes) :], strict=True)
        return [(place, each) for place, each in pairs if each is not None]

    def _of_operands(self, found: list[Tensor | None]) -> list[tuple[int, Operand, Tensor]]:
        pairs = zip(self._at_nodes.values(), found, strict=False)
        return [(*item, each) for own, each in pairs if each is not None for item in own.items()]

    def rows(self, probe: Probe, images: list[Tensor | None]) -> Tensor:
        """``v ∘ Rv``, summed for each parameter and column."""
        rows = [self._leaves[0].new_zeros(self.columns)] * len(self._leaves)
        for place, operand, image in self._of_operands(images):
            if (part := probe.parts.get(place)) is not None:
                row = dots(operand.layout.arrange(image).sum_to_size(part.shape), part)
                rows[place] = row.sum_to_size(self.columns)
        for place, image in self._of_leaves(images):
            if place in probe.parts:
                rows[place] = (image * probe.parts[place]).sum()[None]
        return torch.stack(rows)

    def head_terms(self, probe: Probe, changes: list[Tensor | None]) -> Tensor:
        """What the tied heads add to each column, given the ``changes`` of their inputs."""
        total = self._leaves[0].new_zeros(self.columns)
        heads = zip(self._tied.values(), probe.head_cotangents, changes, strict=True)
        for tied, cotangent, change in heads:
            if change is not None:
                arrange = tied.product.layout.arrange
                total += dots(arrange(cotangent), arrange(change)).sum_to_size(self.columns)
        return total

    def spread(self, images: list[Tensor | None]) -> Tensor:
        """For each example. A probe ``v`` of a matrix ``M`` has a variance of about ``2 ‖Mv‖²``."""
        total = self._leaves[0].new_zeros(self._examples)
        for _, operand, image in self._of_operands(images):
            total += operand.norms(image)
        for _, image in self._of_leaves(images):
            total += image.square().sum() / self._examples
        return 2 * total
