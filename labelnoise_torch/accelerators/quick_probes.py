"""Quicker probes of the remainder ``R``. They draw the signs that ``ProbeSites`` draws, but

* their passes take the shortcuts of ``shortcuts.py``, and most of them stop half way;
* a table that is also the last layer is probed at its look-up, for each example on its own;
* a layer before a batch norm is probed after it (``normalised.py``);
* a probe can give a sample of ``tr G`` too (``shared_probe.py``).
"""

from collections.abc import Sequence
from dataclasses import replace
from itertools import islice
from typing import Any

import torch
from torch import Tensor
from torch.autograd.graph import GradientEdge

from ..objective import BatchLoss
from ..per_example import WATCHED_PROBES, Probe, ProbeSites, Scale, Separation, Signs, dots
from ..support.graph import backward, filled
from ..support.rounding import SAME_DERIVATIVE
from .last_layer import tied_heads
from .normalised import NormalisedLayers
from .shared_probe import SharedProbe
from .shortcuts import Ledger, Shortcuts

# Half passes give no shares of the parameters, so one pass in this many is full.
_FULL_EVERY = 8


class QuickSites(ProbeSites):
    """A sample from a half pass has only the totals of the columns: ``(columns,)``.

    With a ``shared`` probe, every sample is one of ``tr G + tr R``.

    The closed forms of ``normalised`` layers cost a few probes to set up, and hold for one scale.
    ``known`` is what they give and the probes leave out, in the shape of a sample.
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
        self._shortcuts, self._shared = shortcuts, shared
        self._normalised = normalised or NormalisedLayers()
        probed = {*places} - self._normalised.last | {*(shared.places if shared else ())}
        places = sorted(probed - self._normalised.biases)
        self._tied = {p: tied for p, tied in tied_heads(batch, separation).items() if p in places}
        direct = separation.direct | {place: tied.table for place, tied in self._tied.items()}
        separation = replace(separation, direct=direct | self._normalised.uses)
        in_probes = self._normalised.scale_for(scale)
        super().__init__(batch.leaves, batch.outputs, cotangents, places, separation, in_probes)
        shares = self._normalised.shares(self._after_norms, self.leaves, scale)
        self.known = shares.repeat(1, self.columns)

    @property
    def is_linear(self) -> bool:
        return super().is_linear and not (self._shared and self._shared.head)

    def first_pass(self, outputs: list[Tensor], cotangents: list[Tensor]) -> list[Tensor | None]:
        self._ledger = Ledger(self.columns)
        # Whether half passes give the right totals. The second full pass checks it.
        self.may_halve = None if self._shortcuts.are_used and not self.at_leaves else False
        if self._shared:
            outputs, cotangents = self._shared.starts(cotangents)
        elif self.may_halve is None:
            cotangents = [each.requires_grad_() for each in cotangents]
        self._handles = cotangents if self._shared else []
        products = [tied.product for tied in self._tied.values()]
        around = [edge for each in products for edge in (GradientEdge(each.node, 0), each.input)]
        groups = self.edges, around, self._normalised.edges
        wanted = [edge for group in groups for edge in group]
        found = iter(self._shortcuts.backward(outputs, wanted, cotangents, self._ledger))
        own, at_heads, self._after_norms = ([*islice(found, len(g))] for g in groups)
        self._overlaps: list[Tensor] = []
        self._before_heads: list[Tensor] = []  # the gradients at their inputs
        for tied, after, before in zip(
            self._tied.values(), at_heads[::2], at_heads[1::2], strict=True
        ):
            assert after is not None and before is not None
            self._overlaps.append(tied.overlaps(after))
            self._before_heads.append(before)
        return own

    def draw(self, signs: Signs, keeps_pieces: bool = True) -> Probe:
        probe = super().draw(signs, keeps_pieces)
        if self._shared and self._shared.head:
            probe.classes = self._shared.head.classes(signs)
        return probe

    def sample(self, signs: Signs, number: int) -> Tensor:
        if self.may_halve and number >= WATCHED_PROBES and number % _FULL_EVERY:
            return self.half_pass(signs)
        return self.full_pass(signs, number)

    @torch.no_grad()
    def full_pass(self, signs: Signs, number: int) -> Tensor:
        probe, is_checked = self.draw(signs), number > 0 and self.may_halve is None
        self._ledger.is_open = is_checked
        found = self.images(probe, self._wanted_for_totals() if is_checked else [])
        images, changes = found[: len(self.edges)], found[len(self.edges) :]
        self.watch(probe, images, number)
        shares = self.shares(probe, images)
        if is_checked:
            full, half = shares.sum(0), self._totals(probe, changes)
            self.may_halve = bool((half - full).norm() <= SAME_DERIVATIVE * full.norm())
        return shares

    def images(self, probe: Probe, others: Sequence[Any] = ()) -> list[Tensor | None]:
        """The product at the ``edges``, and then the derivatives in the ``others``."""
        starts: list[Any] = probe.gradients + [tied.product.input for tied in self._tied.values()]
        cotangents = [each.detach() for each in probe.cotangents + self._head_cotangents(probe)]
        run, shared = self._shortcuts.second_backward, self._shared
        if shared is None:
            return run(starts, [*self.edges, *others], cotangents)
        if shared.head:
            starts.append(shared.head.input)
            cotangents.append(torch.zeros_like(self._handles[0]))
            with shared.head.answering(probe.classes):
                return run(starts, [*self.edges, *others], cotangents)
        found = run(starts, [*shared.tied_edges, *self.edges, *others], cotangents)
        probe.terms = shared.tied_terms(found[: len(shared.tied)], probe)
        return found[len(shared.tied) :]

    @torch.no_grad()
    def half_pass(self, signs: Signs) -> Tensor:
        probe = self.draw(signs, keeps_pieces=False)
        self._ledger.is_open = self._ledger.is_half = True
        wanted, ends = self._wanted_for_totals(), [] if self._handles else self._ledger.ends
        found = backward(probe.gradients, [*wanted, *ends], probe.cotangents)
        return self._totals(probe, found[: len(wanted)])

    def _head_cotangents(self, probe: Probe) -> list[Tensor]:
        pairs = zip(self._tied.items(), self._overlaps, strict=True)
        return [tied.cotangent(overlaps, probe.pieces[place]) for (place, tied), overlaps in pairs]

    def _wanted_for_totals(self) -> list[Any]:
        return [*self._handles, *self._before_heads, *self._ledger.wanted]

    def _totals(self, probe: Probe, changes: list[Tensor | None]) -> Tensor:
        """The sample of each column: the terms of the loss, the tied heads and the ledger."""
        total, count = self.leaves[0].new_zeros(self.columns), len(self._handles)
        if self._shared:
            total += self._shared.norms(filled(changes[:count], self._handles), probe)
        pairs = zip(self._tied.values(), self._head_cotangents(probe), strict=True)
        for (tied, cotangent), change in zip(pairs, changes[count:], strict=False):
            if change is not None:
                arrange = tied.product.layout.arrange
                total += dots(arrange(cotangent), arrange(change)).sum_to_size(self.columns)
        return self._ledger.close(changes[count + len(self._tied) :], total)
