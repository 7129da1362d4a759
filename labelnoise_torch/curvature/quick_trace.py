"""The parts of the trace, with the accelerators plugged in. The same sum takes less work:

* the last layer's norms are taken in closed form (``last_layer.py``);
* passes take shortcuts through the graph (``shortcuts.py``, ``quick_probes.py``);
* after the pilot, either the hard examples of the remainder become a part of their own
  (``hard_examples.py``), or its probes stand in for those of the norms, whichever pays.
"""

import math
from collections.abc import Iterator, Mapping

import torch
from torch import Tensor
from tqdm import tqdm

from ..accelerators.hard_examples import HardSites, Profile, hard_sites, profile, worthwhile_plan
from ..accelerators.last_layer import last_layer_norms
from ..accelerators.normalised import normalised_layers
from ..accelerators.quick_probes import QuickSites, shared_probe
from ..accelerators.shortcuts import Shortcuts
from ..losses import WideSoftmaxRoot
from ..objective import BatchLoss
from .gauss_newton import output_gradients
from .tally import FEW_COLUMNS, TRUSTED_COUNT, BatchTally
from .trace_parts import (
    BatchSplit,
    Norms,
    Remainder,
    TraceEstimator,
    TracePart,
    Whole,
)

_SHARING_COST = 0.2  # what a sample of the norms adds to a probe of the remainder, in passes
# One in so many of the passes that hard examples would need goes to find their main directions,
# but no more than a few.
_PASSES_PER_SKETCH, _LONGEST_SKETCH = 7, 4


def accelerate(split: BatchSplit) -> None:
    """Take the last layer out of the norms' probes, and find the shortcuts of the remainder."""
    if not split.norms:
        return
    batch, norms = split.batch, split.norms["norms"]
    norms.leave_out(list(last_layer_norms(batch, split.roots, split.separation, split.scales)))
    if split.curved and split.is_network_alone:
        kept = {*split.separation.nodes, *split.separation_for_remainder.nodes}
        split.shortcuts = Shortcuts(batch.output_graph, kept, split.loss.checks)
        norms.backward = split.shortcuts.backward


class _HardRemainder(Remainder):
    """The remainder of the hard examples. ``copies`` has their numbers for each batch."""

    def __init__(self) -> None:
        super().__init__("hard")
        self.copies: dict[int, Tensor] = {}

    def draw(self, split: BatchSplit, bar: tqdm) -> None:
        batch = split.batch
        if batch.index not in self.copies:
            return
        if self.name not in split.sites:
            layout, copies = split.separation.layout, self.copies[batch.index]
            cotangents, scale = output_gradients(batch), split.scale_names[0]
            sites = hard_sites(split.loss, batch, layout, cotangents, copies, scale)
            if sites is None and batch.index in self.tallies:
                raise RuntimeError("The model's outputs changed between two passes over one batch.")
            if sites is None:
                del self.copies[batch.index]  # so they stay with the others
                return
            split.sites[self.name] = sites
        super().draw(split, bar)

    def deflate(self, split: BatchSplit, passes: int, bar: tqdm) -> bool:
        """Take their main directions exactly, and start the samples afresh."""
        sites, index = split.sites.get(self.name), split.batch.index
        if not isinstance(sites, HardSites):
            return False
        exact, tally = sites.deflate(self.copies[index], passes, split.signs), self.tallies[index]
        if exact:
            self.tallies[index] = BatchTally(tally.weight, self.keeps_cells)
            self.tallies[index].set_up_passes = tally.passes + 2 * passes
            for each in exact:
                self.tallies[index].add_exact(each)
            bar.update(2 * passes)
        return bool(exact)

    def by_column(self, index: int) -> tuple[Tensor, Tensor]:
        """The columns of an example's copies are added up."""
        values, variances = super().by_column(index)
        if len(values) == 1:
            return values, variances
        return self._by_owner(index, values), self._by_owner(index, variances)

    def cells(self, index: int) -> Tensor:
        return self._by_owner(index, super().cells(index))

    def _by_owner(self, index: int, values: Tensor) -> Tensor:
        copies = self.copies[index]
        totals = values.new_zeros(*values.shape[:-1], len(copies))
        return totals.index_add_(-1, torch.repeat_interleave(copies), values)


class _QuickRemainder(Remainder):
    """The remainder of all examples but the ``hard`` ones.

    Attributes:
        profiles: For every batch, how much each example scattered in the pilot.
        sharing: For each batch whose probes can sample the norms too: the proportions in which
            those fall to the parameters, and a tally of the sum of both parts.
        adds_norms: Whether those tallies have taken the place of its own.
    """

    def __init__(self, norms: Norms, hard: _HardRemainder) -> None:
        super().__init__()
        self._norms, self._hard = norms, hard
        self.profiles: dict[int, Profile | None] = {}
        self.sharing: dict[int, tuple[Tensor, BatchTally]] = {}
        self.adds_norms = self.has_few_columns = False

    def draw(self, split: BatchSplit, bar: tqdm) -> None:
        batch = split.batch
        is_pilot = batch.index not in self.profiles
        self.profiles.setdefault(batch.index, None)
        if not split.curved or not split.is_network_alone:
            super().draw(split, bar)
            return
        if self.name not in split.sites:
            may_share = is_pilot or batch.index in self.sharing
            split.sites[self.name] = self._quick_sites(split, may_share)
        sites = split.sites[self.name]
        assert isinstance(sites, QuickSites)
        shares = self._norms.tallies[batch.index].rows.mean
        if is_pilot and sites.shared and shares.sum() > 0:
            proportions = (shares / shares.sum()).to(split.loss.x)
            self.sharing[batch.index] = proportions, BatchTally(batch.weight, self.keeps_cells)
        by_parameter, sums = self.sharing.get(batch.index, (None, None))
        sites.adds_norms = sums is not None and self.adds_norms
        # With few columns, two such sums would show nothing, and they are costly on a vocabulary.
        self.has_few_columns |= sites.columns <= FEW_COLUMNS
        is_summed = sites.adds_norms or sites.columns > FEW_COLUMNS
        sites.proportions = by_parameter if is_summed else None
        super().draw(split, bar)
        if self.tallies[batch.index].is_exact:
            self.sharing.pop(batch.index, None)
            return
        if is_pilot:
            self.profiles[batch.index] = profile(batch, split.separation, sites.variances)
        if is_pilot and sums is not None and sites.sums_with_norms:
            sums.add(sites.sums_with_norms)
            sums.expected = self.tallies[batch.index].expected
        elif is_pilot and sums is not None:  # as if of one column, which needs many samples
            sums.expected = sites.variances.sum(0, keepdim=True).cpu().double()

    def _quick_sites(self, split: BatchSplit, may_share: bool) -> QuickSites:
        batch, layout = split.batch, split.separation.layout
        cotangents = output_gradients(batch)
        if (copies := self._hard.copies.get(batch.index)) is not None:
            cotangents = [layout.scale(each, (copies == 0).to(each)) for each in cotangents]
        shared = None
        is_wide = all(isinstance(root, WideSoftmaxRoot) for root in split.roots)
        if may_share and is_wide:  # so nothing is enumerated
            known = split.norms["norms"].known_uses
            shared = shared_probe(batch, split.roots, split.separation, known, split.curved)
        separation, scale = split.separation_for_remainder, split.scales[0]
        normalised = normalised_layers(
            batch.output_graph, separation, split.curved, split.loss.checks
        )
        accelerated = split.shortcuts, shared, normalised
        return QuickSites(batch, cotangents, split.curved, separation, scale, *accelerated)

    def take_over_norms(self) -> None:
        """From here on its samples stand for the sum of both parts."""
        self.adds_norms, self.enumerates = True, 0
        self.count = 0 if self.has_few_columns else self.count
        for index, (_, sums) in self.sharing.items():
            self.tallies[index], sums.borrowed = sums, self._norms.tallies[index].row_variances()
            self._norms.tallies[index].discard_samples()
            self._norms.tallies[index].is_exact = True


class QuickTraceEstimator(TraceEstimator):
    """``revisions`` makes the choice after the pilot."""

    def _make_parts(self) -> list[TracePart]:
        self._norms, self._hard = Norms("norms"), _HardRemainder()
        self._remainder = _QuickRemainder(self._norms, self._hard)
        # The hard examples come first, as they go back to the others if they cannot be copied.
        return [self._norms, Norms("concave"), self._hard, self._remainder, Whole()]

    def set_up(self, batch: BatchLoss) -> BatchSplit:
        split = super().set_up(batch)
        accelerate(split)
        if split.norms and split.norms["norms"].known_uses:
            self._notes.add("last layer")
        return split

    def revisions(self, rtol: float, budgets: Mapping[str, int], bar: tqdm) -> Iterator[None]:
        if self.is_within(rtol):
            return
        is_stratified = self._stratify(rtol, budgets["remainder"])
        if is_stratified or not self._is_sharing_cheaper(rtol):
            self._remainder.sharing.clear()
        elif self.loss.ranks.total(len(self._remainder.sharing)):
            self._remainder.take_over_norms()
            self._notes.add("shared")
            yield
        if not is_stratified:
            return
        yield
        # A stream could not keep the main directions from one round to the next.
        if self.is_held and (passes := self._sketch_length(rtol, budgets["hard"])):
            if self.held is not None and self._hard.deflate(self.held, passes, bar):
                self._notes.add("deflated")
            self._hard.count = 0
            yield

    def _stratify(self, rtol: float, budget: int) -> bool:
        """Give the hard examples a part of their own, if a plan for that pays."""
        hard, remainder = self._hard, self._remainder
        if budget <= 2 * remainder.pilot:
            return False
        target = self.target(rtol) * self.weight**2
        found = worthwhile_plan(list(remainder.profiles.values()), target, self.loss.ranks)
        if found is None:
            return False
        plan, relative_cost = found
        hard.cost *= relative_cost
        hard.copies = {index: own.copies(plan) for index, own in remainder.profiles.items() if own}
        # The remainder starts afresh, as the samples that chose the hard examples would bias it.
        remainder.tallies.clear()
        hard.count = remainder.count = 0
        if self.held is not None:
            self.held.sites.clear()
        return True

    def _is_sharing_cheaper(self, rtol: float) -> bool:
        """Compares the work for a given variance: of both parts in one probe, and of Neyman's. Few
        columns do not show that of the norms yet. They share if the remainder needs many probes."""
        remainder = self._remainder
        remainder.has_few_columns = bool(self.loss.ranks.total(remainder.has_few_columns))
        if remainder.has_few_columns:
            return remainder.variance * remainder.count > TRUSTED_COUNT * self.target(rtol)
        both = self._norms, remainder
        together = sum(part.variance for part in both) * (self._remainder.cost + _SHARING_COST)
        return together < sum(math.sqrt(part.variance * part.cost) for part in both) ** 2

    def _sketch_length(self, rtol: float, budget: int) -> int:
        """The passes that are worth spending to find the main directions of the hard examples."""
        variance, target = self._hard.variance * self._hard.pilot, self.target(rtol)
        if not variance:
            return 0
        needed = variance / target if variance < budget * target else budget
        return min(int(needed / _PASSES_PER_SKETCH), _LONGEST_SKETCH)
