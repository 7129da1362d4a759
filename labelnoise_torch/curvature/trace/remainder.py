"""Hutchinson probes of ``R = H − G``, the curvature of the network itself."""

import itertools
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from tqdm import tqdm

from ...losses import Root
from ...objective import BatchLoss
from ...per_example import Layout, Separation, Signs
from ...support.graph import backward, filled
from ...support.randomness import signs
from .inlets import Inlets, Probe
from .ledger import Ledger
from .probes import Probes, draw
from .rider import Ride, Rider
from .shortcuts import Shortcuts
from .tally import Tally

# The first probes also tell how much each example scatters, which costs half a probe more.
_WATCHED = 2
# Half passes give no shares of the parameters, so one in this many is full.
_FULL_EVERY = 8
_HALF_RTOL = 1e-3


def is_network_alone(batch: BatchLoss, roots: Sequence[Root]) -> bool:
    """Whether the roots hold all the curvature of the loss in the outputs."""
    return batch.is_plain_sum and all(root.is_whole for root in roots)


def curved_parameters(batch: BatchLoss, roots: Sequence[Root]) -> list[int]:
    """The parameters whose block of ``R`` is not zero by the very shape of the graph."""
    if is_network_alone(batch, roots):
        return sorted(batch.output_graph.curved_parameters(batch.has_batch_statistics))
    return sorted(batch.graph.parameter_at.values())


class RemainderProbes(Probes):
    """Probes of the diagonal blocks of the Hessian of ``cotangents · outputs``."""

    def __init__(
        self,
        batch: BatchLoss,
        outputs: list[Tensor],
        cotangents: list[Tensor],
        curved: list[int],
        separation: Separation,
        shortcuts: Shortcuts,
        generator: torch.Generator,
        rider: Rider | None = None,
    ) -> None:
        self._like, self._generator = batch.leaves[0], generator
        self._shortcuts, self._rider = shortcuts, rider
        self.ride: Ride | None = None
        places = sorted({*curved, *(rider.places if rider else ())})
        self.inlets = inlets = Inlets(batch, places, separation)
        self._ledger = Ledger(inlets.columns)
        # Whether half passes give the right totals. The second full one decides.
        self._may_halve = None if shortcuts.are_used and not inlets.at_leaves else False
        # The gradients are linear in the cotangents, so their derivative in those is J.
        has_handles = rider or self._may_halve is None
        self._handles = [each.requires_grad_() for each in cotangents] if has_handles else []
        edges = inlets.edges + inlets.head_edges
        inlets.receive(shortcuts.first(outputs, edges, cotangents, self._ledger))
        self._spreads: list[Tensor] = []

    @property
    def spread(self) -> Tensor:
        """The variance that each example brings to one probe, roughly."""
        return torch.stack(self._spreads).mean(0)

    def top_up(self, tally: Tally, passes: int, bar: tqdm) -> None:
        ride, with_ride = self.ride, list[Tensor]()
        proportions = 0 if ride is None else ride.proportions.to(self._like.detach())[:, None]
        numbers = itertools.count(tally.count)

        def sample() -> Tensor:
            number = next(numbers)
            if self._may_halve and number >= _WATCHED and number % _FULL_EVERY:
                return self.half_pass(self._signs())
            is_trial = number > 0 and self._may_halve is None
            rows, norms = self.full_pass(self._signs(), tally.expected is None, is_trial)
            if ride is None or norms is None:
                return rows
            if ride.is_taken:
                return rows + proportions * norms
            with_ride.append(rows + proportions * norms)
            return rows

        draw(sample, tally, passes, bar)
        if tally.expected is None and self._spreads:
            tally.expected = self.spread.view(self.inlets.columns, -1).sum(1).cpu().double()
        if ride is not None and with_ride:
            ride.tally.add(with_ride)
            ride.tally.expected = tally.expected

    def _signs(self) -> Signs:
        """The source of one probe."""
        return lambda shape: signs(shape, self._like, self._generator)

    def _images(self, probe: Probe, others: Sequence[Any] = ()) -> list[Tensor | None]:
        """``Rv`` at the inlets, and then the derivatives in the ``others``."""
        cotangents = [each.detach() for each in probe.cotangents + probe.head_cotangents]
        starts = probe.gradients + probe.heads
        return self._shortcuts.second(starts, [*self.inlets.edges, *others], cotangents)

    @torch.no_grad()
    def full_pass(
        self, source: Signs, is_watched: bool = False, is_trial: bool = False
    ) -> tuple[Tensor, Tensor | None]:
        """The rows, and with a ride each example's sample of ``tr G``."""
        probe, handles = self.inlets.draw(source), self._handles if self.ride else []
        self._ledger.is_open = is_trial
        found = self._images(probe, handles + (self._for_total() if is_trial else []))
        images, changes = found[: len(self.inlets.edges)], found[len(self.inlets.edges) :]
        if is_watched and len(self._spreads) < _WATCHED:
            self._spreads.append(self.inlets.spread(images))
        rows = self.inlets.rows(probe, images)
        if is_trial:
            totals, half = rows.sum(0), self._total(probe, changes[len(handles) :])
            self._may_halve = bool((half - totals).norm() <= _HALF_RTOL * totals.norm())
        return rows, self._norms(probe, changes[: len(handles)])

    @torch.no_grad()
    def half_pass(self, source: Signs) -> Tensor:
        """The sum of the rows, and of the sample of ``tr G`` if that rides along."""
        probe = self.inlets.draw(source, keeps_parts=False)
        handles = self._handles if self.ride else []
        self._ledger.is_open = self._ledger.is_half = True
        wanted = [*handles, *self._for_total(), *([] if handles else self._ledger.ends)]
        found = backward(probe.gradients, wanted, probe.cotangents)
        total = self._total(probe, found[len(handles) :])
        norms = self._norms(probe, found[: len(handles)])
        return total if norms is None else total + norms

    def _for_total(self) -> list[Any]:
        return [*self.inlets.before_heads, *self._ledger.wanted]

    def _total(self, probe: Probe, changes: list[Tensor | None]) -> Tensor:
        heads = len(probe.heads)
        return self._ledger.close(changes[heads:], self.inlets.head_terms(probe, changes[:heads]))

    def _norms(self, probe: Probe, changes: list[Tensor | None]) -> Tensor | None:
        if self._rider is None or not changes:
            return None
        return self._rider.sample(filled(changes, self._handles), probe.parts)


def of_the_whole_loss(
    batch: BatchLoss, roots: Sequence[Root], generator: torch.Generator
) -> RemainderProbes:
    """Anything may be in the total, so take all of it, and subtract ``G``: the cotangents of the
    outputs are zero here, and their derivative is ``−S Sᵀ J``."""
    pairs = zip(roots, batch.outputs, strict=True)
    cotangents = [-root.apply(root.transpose(z - z.detach())) for root, z in pairs]
    return RemainderProbes(
        batch,
        [*batch.outputs, batch.value],
        [*cotangents, torch.ones_like(batch.value)],
        curved_parameters(batch, roots),
        Separation(Layout(1)),
        Shortcuts(None, (), {}),
        generator,
    )
