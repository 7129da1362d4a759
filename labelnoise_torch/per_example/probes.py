"""Hutchinson probes of a network's own curvature, with a probe for each example.

``R`` is the Hessian of ``cotangents · outputs`` in the parameters. For ``v`` of random signs,
``E vᵀRv = tr R``, and ``Rv`` is a second backward pass, through the graph of the gradient.

A weight that is used once is probed at the output of its operation, by the change that ``v`` would
cause there. That skips the gradients of the weights, and drops terms that couple two layers'
weights, which add variance and no trace. If all are probed so, each example gets signs of its own.
Samples have the shape ``(parameters, columns)``: a column for each example then, and else one.
"""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any, Self

import torch
from torch import Tensor
from torch.autograd.graph import GradientEdge

from ..support.graph import backward
from ..support.internals import Node
from .factors import Matrix, Signs, Use, dots
from .scales import Scale
from .separation import Separation

# The first probes also measure how much each example scatters, which costs half a probe more.
WATCHED_PROBES = 2


@dataclass
class Probe:
    """One ``v``. ``pieces`` has each parameter's part, by its place. The ``cotangents`` of the
    ``gradients`` carry them all into the second pass. An accelerator may add ``terms`` of some
    shares that no image shows, and the ``classes`` that stand for a vocabulary."""

    pieces: dict[int, Tensor] = field(default_factory=dict)
    gradients: list[Tensor] = field(default_factory=list)
    cotangents: list[Tensor] = field(default_factory=list)
    terms: dict[int, Tensor] = field(default_factory=dict)
    classes: Tensor = field(init=False)


def _cast(signs: Signs, dtype: torch.dtype) -> Signs:
    """For a layer that runs in another precision than the parameters have."""
    return lambda shape: signs(shape).to(dtype)


def dealt_out(vectors: Tensor) -> Signs:
    """A source of signs that hands out these columns, from left to right."""
    end = 0

    def source(shape: Sequence[int]) -> Tensor:
        nonlocal end
        start, end = end, end + math.prod(shape) // len(vectors)
        return vectors[:, start:end].reshape(tuple(shape))

    return source


class ProbeSites:
    """The ``edges`` of the graph where probes of the parameters at ``places`` enter, and the
    ``gradients`` there. Parameters without a direct use are probed ``at_leaves``.

    If it ``is_linear``, a probe is a linear function of its signs.
    """

    def __init__(
        self,
        leaves: list[Tensor],
        outputs: list[Tensor],
        cotangents: list[Tensor],
        places: list[int],
        separation: Separation,
        scale: Scale,
    ) -> None:
        self.leaves, self._examples, self._scale = leaves, separation.layout.examples, scale
        uses = {place: separation.direct[place] for place in places if place in separation.direct}
        self.at_leaves = [place for place in places if place not in uses]
        self._at_nodes: dict[Node, dict[int, Use]] = {}
        for place, use in uses.items():
            self._at_nodes.setdefault(use.node, {})[place] = use
        self.edges: list[Any] = [GradientEdge(node, 0) for node in self._at_nodes]
        self.edges += [leaves[place] for place in self.at_leaves]
        is_apart = not self.at_leaves and all(use.probes_apart for use in uses.values())
        self.columns = self._examples if is_apart else 1
        self.gradients = self.first_pass(outputs, cotangents)
        self._variances: dict[int, Tensor] = {}
        self._diagonals: dict[int, Tensor] = {}  # as the first probe shows them

    def in_scale(self, scale: Scale) -> Self:
        """Change the scale of the probes that follow."""
        self._scale = scale
        return self

    @property
    def is_linear(self) -> bool:
        uses = (use for own in self._at_nodes.values() for use in own.values())
        return all(map(self._scale.probes_linearly, uses))

    def first_pass(self, outputs: list[Tensor], cotangents: list[Tensor]) -> list[Tensor | None]:
        """The gradients at the ``edges``, with the graph through which every probe then passes."""
        return backward(outputs, self.edges, cotangents, create_graph=True)

    @torch.no_grad()
    def sample(self, signs: Signs, number: int) -> Tensor:
        """``v ∘ Rv``, summed for each parameter and column. ``number`` counts earlier samples."""
        probe = self.draw(signs)
        images = self.images(probe)
        self.watch(probe, images, number)
        return self.shares(probe, images)

    @torch.no_grad()
    def width(self) -> int:
        """The signs that one column has in a probe."""
        sizes = []

        def counted(shape: Sequence[int]) -> Tensor:
            sizes.append(math.prod(shape) // self.columns)
            return self.leaves[0].new_zeros(tuple(shape))

        self.draw(counted)
        return sum(sizes)

    @torch.no_grad()
    def enumerated(self) -> Iterator[Tensor]:
        """If it ``is_linear``, a result for each of those signs alone. Their sum is exact."""
        for number in range(width := self.width()):
            unit = self.leaves[0].new_zeros(self.columns, width)
            unit[:, number] = 1
            probe = self.draw(dealt_out(unit))
            yield self.shares(probe, self.images(probe))

    def draw(self, signs: Signs, keeps_pieces: bool = True) -> Probe:
        """Without ``keeps_pieces``, those that share an operation may be added up in place."""
        probe = Probe()
        for uses, gradient in zip(self._at_nodes.values(), self.gradients, strict=False):
            if gradient is not None:
                layout = next(iter(uses.values())).layout
                like = layout.arrange(gradient)
                own = signs if like.dtype == self.leaves[0].dtype else _cast(signs, like.dtype)
                pieces = {p: self._scale.probe(p, use, like, own) for p, use in uses.items()}
                total, *others = sorted(pieces.values(), key=Tensor.numel, reverse=True)
                is_spare = not keeps_pieces and total.shape == like.shape
                for other in others:
                    total = total.add_(other) if is_spare else total + other
                probe.pieces |= pieces
                probe.gradients.append(gradient)
                probe.cotangents.append(layout.restore(total.expand_as(like)))
        for place, gradient in self._by_leaf(self.gradients):
            probe.pieces[place] = self._scale.times(place, signs(gradient.shape))
            probe.gradients.append(gradient)
            probe.cotangents.append(probe.pieces[place])
        return probe

    def images(self, probe: Probe) -> list[Tensor | None]:
        """``Rv``, at each of the ``edges``."""
        return backward(probe.gradients, self.edges, probe.cotangents)

    def shares(self, probe: Probe, images: list[Tensor | None]) -> Tensor:
        """``v ∘ Rv``, summed for each parameter and column."""
        rows = [self.leaves[0].new_zeros(self.columns)] * len(self.leaves)
        for place, use, image in self._by_use(images):
            if (piece := probe.pieces.get(place)) is not None:
                row = dots(use.layout.arrange(image).sum_to_size(piece.shape), piece)
                rows[place] = (row + probe.terms.get(place, 0)).sum_to_size(self.columns)
        for place, image in self._by_leaf(images):
            if place in probe.pieces:
                rows[place] = (image * probe.pieces[place]).sum()[None]
        return torch.stack(rows)

    @property
    def variances(self) -> Tensor:
        """What each example adds to the variance of one sample, roughly: ``(examples,)``."""
        return torch.stack(list(self._variances.values())).mean(0).clamp_min_(0)

    def watch(self, probe: Probe, images: list[Tensor | None], number: int) -> None:
        """Note the ``variances`` of the first samples. That of ``vᵀRv`` is about ``2 ‖Rv‖²``, less
        the part of the diagonal. That is large only where each output has a sign of its own."""
        if number >= WATCHED_PROBES:
            return
        total = self.leaves[0].new_zeros(self._examples)
        for place, use, image in self._by_use(images):
            total += self._scale.rough_norms(place, use, image)
            if isinstance(use, Matrix) and use.positions == 1 and place in probe.pieces:
                diagonal = use.layout.arrange(image) * probe.pieces[place]
                if not number:
                    self._diagonals[place] = diagonal
                elif place in self._diagonals:
                    total -= WATCHED_PROBES * dots(self._diagonals.pop(place), diagonal)
        for place, image in self._by_leaf(images):
            total += self._scale.times(place, image).square().sum() / self._examples
        self._variances[number] = 2 * total

    def _by_use(self, found: list[Tensor | None]) -> list[tuple[int, Use, Tensor]]:
        pairs = zip(self._at_nodes.values(), found, strict=False)
        return [(*item, each) for uses, each in pairs if each is not None for item in uses.items()]

    def _by_leaf(self, found: list[Tensor | None]) -> list[tuple[int, Tensor]]:
        pairs = zip(self.at_leaves, found[len(self._at_nodes) :], strict=True)
        return [(place, each) for place, each in pairs if each is not None]
