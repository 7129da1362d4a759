"""Quicker probes of the remainder ``R``. They draw the signs that ``ProbeSites`` draws, but

* their passes take the shortcuts of ``shortcuts.py``, and most of them stop half way;
* a table that is also the last layer is probed at its look-up, for each example on its own;
* a layer before a batch norm is probed after it (``normalised.py``);
* a probe can give a sample of ``tr G`` too. It is carried to the outputs anyway, and
  ``‖Sᵀ J v‖²`` scatters no more than a probe of the norms does. With a large vocabulary it stops
  before the last layer (``sampled_head.py``).
"""

from collections.abc import Collection, Sequence
from dataclasses import dataclass, replace
from itertools import islice
from typing import Any

import torch
from torch import Tensor
from torch.autograd.graph import GradientEdge

from ..losses import Root
from ..objective import BatchLoss
from ..per_example import (
    WATCHED_PROBES,
    Layout,
    Probe,
    ProbeSites,
    Scale,
    Separation,
    Signs,
    Use,
    dots,
    squared_norms,
)
from ..support.graph import backward, filled
from ..support.rounding import SAME_DERIVATIVE
from .last_layer import TiedHead, tied_heads
from .normalised import NormalisedLayers
from .sampled_head import SampledHead
from .shortcuts import Ledger, Shortcuts

# Half passes give no shares of the parameters, so one pass in this many is full.
_FULL_EVERY = 8


@dataclass(frozen=True)
class SharedProbe:
    """Gets a sample of ``tr G`` from a probe of the remainder. On sequences, where both parts need
    many probes, that saves those of the norms.

    The parameters at ``places`` have to be probed for it. The others are known in closed form.
    """

    places: list[int]
    outputs: list[Tensor]
    roots: Sequence[Root]
    tied: dict[int, TiedHead]
    layout: Layout
    head: SampledHead | None

    def norms(self, changes: Sequence[Tensor], probe: Probe, signs: Signs) -> Tensor:
        """``‖Sᵀ J v‖²`` for each example, given the ``changes`` ``J v`` of the outputs, or that of
        the input of the ``head``."""
        if self.head:
            return self.layout.arrange(self.head.squares(changes[0], signs)).sum(1)
        whitened = [root.transpose(t) for root, t in zip(self.roots, changes, strict=True)]
        if not self.tied:
            return torch.stack([squared_norms(self.layout.arrange(w)) for w in whitened]).sum(0)
        images = [root.apply(w) for root, w in zip(self.roots, whitened, strict=True)]
        pairs = [(self.layout, image, t) for image, t in zip(images, changes, strict=True)]
        heads = [GradientEdge(tied.product.node, 0) for tied in self.tied.values()]
        deltas = backward(self.outputs, heads, images)
        for (place, tied), delta in zip(self.tied.items(), deltas, strict=True):
            assert delta is not None
            cotangent = tied.cotangent(tied.overlaps(delta), probe.pieces[place])
            pairs.append((tied.product.layout, cotangent, tied.product.input.detach()))
        return torch.stack([dots(own.arrange(a), own.arrange(b)) for own, a, b in pairs]).sum(0)


def shared_probe(
    batch: BatchLoss,
    roots: Sequence[Root],
    separation: Separation,
    known_uses: Collection[Use],
    curved: list[int],
) -> SharedProbe | None:
    """Only where each column has a probe of its own. The norms of ``known_uses`` are left out."""
    if separation.pooled or separation.gathered:
        return None
    tied = tied_heads(batch, separation)
    if len(tied) < len(separation.tied) or any(t.product not in known_uses for t in tied.values()):
        return None
    known = {place for place, use in separation.direct.items() if use in known_uses}
    if known.intersection(curved) or not all(u.probes_apart for u in separation.direct.values()):
        return None
    places = sorted({*separation.direct, *tied} - known)
    layout, head = separation.layout, None
    if len(roots) == 1 and not tied and layout == Layout(layout.examples):
        probed = {separation.direct[place].node for place in places}
        head = SampledHead.of(batch.outputs[0], roots[0], probed)
    return SharedProbe(places, batch.outputs, roots, tied, layout, head)


class QuickSites(ProbeSites):
    """A sample from a half pass has only the totals of the columns: ``(columns,)``.

    With a ``shared`` probe, setting ``proportions`` turns its samples of ``tr G`` on. They have no
    rows of their own, and are spread over the parameters in those proportions. If ``adds_norms``,
    every sample is the sum of both parts. Otherwise such sums collect in ``sums_with_norms``.

    The closed forms of ``normalised`` layers cost a few probes to set up, and hold for one scale.
    """

    def __init__(
        self,
        batch: BatchLoss,
        cotangents: list[Tensor],
        places: list[int],
        separation: Separation,
        scale: Scale,
        shortcuts: Shortcuts,
        shared: SharedProbe | None = None,
        normalised: NormalisedLayers | None = None,
    ) -> None:
        self._shortcuts, self.shared = shortcuts, shared
        self.proportions: Tensor | None = None
        self.adds_norms = False
        self.sums_with_norms: list[Tensor] = []
        self._normalised = normalised or NormalisedLayers()
        places = sorted({*places} - self._normalised.known | {*(shared.places if shared else ())})
        self._tied = {p: tied for p, tied in tied_heads(batch, separation).items() if p in places}
        direct = separation.direct | {place: tied.table for place, tied in self._tied.items()}
        separation = replace(separation, direct=direct | self._normalised.uses)
        in_probes = self._normalised.scale_for(scale)
        super().__init__(batch.leaves, batch.outputs, cotangents, places, separation, in_probes)
        self._known = self._normalised.shares(self.leaves, scale)  # which the probes leave out

    @property
    def is_linear(self) -> bool:
        """Enumerating would count what is known once for each sign."""
        return not self._normalised.uses and super().is_linear

    def shares(self, probe: Probe, images: list[Tensor | None]) -> Tensor:
        return super().shares(probe, images) + self._known

    def first_pass(self, outputs: list[Tensor], cotangents: list[Tensor]) -> list[Tensor | None]:
        self._ledger = Ledger(self.columns)
        # Whether half passes give the right totals. The second full pass checks it.
        self.may_halve = None if self._shortcuts.are_used and not self.at_leaves else False
        # The gradients are linear in the cotangents, so their derivative in those is J.
        needs_handles = self.shared or self.may_halve is None
        self._handles = [each.requires_grad_() for each in cotangents] if needs_handles else []
        products = [tied.product for tied in self._tied.values()]
        around = [edge for each in products for edge in (GradientEdge(each.node, 0), each.input)]
        head = [self.shared.head.input] if self.shared and self.shared.head else []
        groups = self.edges, around, self._normalised.edges, head
        wanted = [edge for group in groups for edge in group]
        found = iter(self._shortcuts.backward(outputs, wanted, cotangents, self._ledger))
        own, at_heads, self._normalised.deltas, at_input = (
            [*islice(found, len(g))] for g in groups
        )
        # The derivative in the gradient at a tensor is the change of that tensor.
        self._handles = filled(at_input, self._handles) if head else self._handles
        self._overlaps: list[Tensor] = []
        self._before_heads: list[Tensor] = []  # the gradients at their inputs
        for tied, after, before in zip(
            self._tied.values(), at_heads[::2], at_heads[1::2], strict=True
        ):
            assert after is not None and before is not None
            self._overlaps.append(tied.overlaps(after))
            self._before_heads.append(before)
        return own

    def sample(self, signs: Signs, number: int) -> Tensor:
        if self.may_halve and number >= WATCHED_PROBES and number % _FULL_EVERY:
            return self.half_pass(signs)
        return self.full_pass(signs, number)

    @torch.no_grad()
    def full_pass(self, signs: Signs, number: int) -> Tensor:
        handles = [] if self.proportions is None else self._handles
        probe, is_checked = self.draw(signs), number > 0 and self.may_halve is None
        self._ledger.is_open = is_checked
        found = self.images(probe, handles + (self._wanted_for_totals() if is_checked else []))
        images, changes = found[: len(self.edges)], found[len(self.edges) :]
        self.watch(images, number)
        shares = self.shares(probe, images)
        if is_checked:
            full, half = shares.sum(0), self._totals(probe, changes[len(handles) :])
            self.may_halve = bool((half - full).norm() <= SAME_DERIVATIVE * full.norm())
        if self.proportions is None:
            return shares
        norms = self._norms(probe, changes[: len(handles)], signs)
        both = shares + self.proportions[:, None] * norms
        if self.adds_norms:
            return both
        self.sums_with_norms.append(both)
        return shares

    def images(self, probe: Probe, others: Sequence[Any] = ()) -> list[Tensor | None]:
        """``Rv`` at the ``edges``, and then the derivatives in the ``others``."""
        starts = probe.gradients + [tied.product.input for tied in self._tied.values()]
        cotangents = [each.detach() for each in probe.cotangents + self._head_cotangents(probe)]
        return self._shortcuts.second_backward(starts, [*self.edges, *others], cotangents)

    @torch.no_grad()
    def half_pass(self, signs: Signs) -> Tensor:
        handles = self._handles if self.adds_norms else []
        probe = self.draw(signs, keeps_pieces=False)
        self._ledger.is_open = self._ledger.is_half = True
        wanted = [*handles, *self._wanted_for_totals(), *([] if handles else self._ledger.ends)]
        found = backward(probe.gradients, wanted, probe.cotangents)
        totals = self._totals(probe, found[len(handles) :])
        if not self.adds_norms:
            return totals
        return totals + self._norms(probe, found[: len(handles)], signs)

    def _head_cotangents(self, probe: Probe) -> list[Tensor]:
        pairs = zip(self._tied.items(), self._overlaps, strict=True)
        return [tied.cotangent(overlaps, probe.pieces[place]) for (place, tied), overlaps in pairs]

    def _wanted_for_totals(self) -> list[Any]:
        return [*self._before_heads, *self._ledger.wanted]

    def _totals(self, probe: Probe, changes: list[Tensor | None]) -> Tensor:
        """``vᵀRv`` for each column: the terms of the tied heads, and those of the ledger."""
        total = self._known.sum(0).repeat(self.columns)
        heads = zip(self._tied.values(), self._head_cotangents(probe), changes, strict=False)
        for tied, cotangent, change in heads:
            if change is not None:
                arrange = tied.product.layout.arrange
                total += dots(arrange(cotangent), arrange(change)).sum_to_size(self.columns)
        return self._ledger.close(changes[len(self._tied) :], total)

    def _norms(self, probe: Probe, changes: list[Tensor | None], signs: Signs) -> Tensor:
        assert self.shared is not None
        return self.shared.norms(filled(changes, self._handles), probe, signs)
