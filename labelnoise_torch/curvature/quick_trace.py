"""The parts of the trace, with the accelerators plugged in. The same sum takes less work:

* some layers' shares are taken in closed form (``last_layer.py``, ``activated.py``);
* passes take shortcuts through the graph (``shortcuts.py``, ``quick_probes.py``);
* on sequences and where examples interact, the probes of the remainder give the norms too
  (``shared_probe.py``);
* after the pilot, the hard examples of the remainder may become a part of their own
  (``hard_examples.py``), and its main directions may be taken exactly (``deflation.py``).
"""

from collections.abc import Iterator, Mapping

import torch
from torch import Tensor
from tqdm import tqdm

from ..accelerators.activated import last_hidden_shares
from ..accelerators.deflation import DeflatingSites
from ..accelerators.hard_examples import Profile, hard_sites, profile, worthwhile_plan
from ..accelerators.last_layer import last_layer_norms
from ..accelerators.normalised import normalised_layers
from ..accelerators.shared_probe import shared_probe
from ..accelerators.shortcuts import Shortcuts
from ..objective import BatchLoss
from ..per_example import ProbeSites
from .batch_split import BatchSplit
from .gauss_newton import output_gradients
from .tally import BatchTally
from .trace_parts import Norms, Remainder, TraceEstimator, TracePart, Whole

# The remainder starts afresh to find its main directions if it would need so many probes.
_PROBES_TO_DEFLATE = 32
_BUDGET_FOR_A_DIRECTION, _MOST_DIRECTIONS = 7, 32
_HARD_SHARE = 0.6  # of the variance that is allowed, which the hard examples usually get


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


def _share_probes(split: BatchSplit) -> None:
    """Hand the norms that would need many backward probes over to those of the remainder."""
    batch, norms, pooled = split.batch, split.norms["norms"], split.separation.pooled
    separation = split.separation_for_remainder
    split.normalised = normalised_layers(
        batch.output_graph, separation, split.curved, split.loss.checks
    )
    if norms.is_wide:
        apart, curved, others = {}, {*split.curved}, None
    elif pooled:
        apart = split.normalised.by_example(split.separation, split.loss.checks)
        curved, others = {*split.curved} - {*apart}, {*pooled} - {*apart}
    else:
        return
    split.shared = shared_probe(batch, split.roots, separation, norms.known_uses, curved, others)
    if split.shared:
        norms.hand_over(split.shared.places, apart)


class _DeflatingRemainder(Remainder):
    """With a ``deflation``, a new tally starts by taking the main directions. It holds the variance
    that is allowed in the weighted sum of this rank, and the most passes to spend."""

    deflation: tuple[float, int] | None = None
    deflation_passes, can_deflate = 0, False

    def begin(self, split: BatchSplit, sites: ProbeSites, tally: BatchTally, bar: tqdm) -> None:
        if not isinstance(sites, DeflatingSites):
            return
        self.can_deflate = sites.can_deflate
        if self.deflation and self.can_deflate:
            allowed, most = self.deflation[0] / tally.weight**2, self.deflation[1]
            self.seed_signs(split)
            copies = self.copies_in(split, sites)
            self.deflation_passes += sites.deflate(copies, allowed, most, split.signs, bar)
        tally.add_exact(sites.known)
        tally.set_up_passes, tally.least = self.deflation_passes, sites.least_variance

    def copies_in(self, split: BatchSplit, sites: ProbeSites) -> Tensor:
        return torch.ones(sites.columns, dtype=torch.long, device="cpu")

    def start_afresh(self) -> None:
        self.tallies.clear()
        self.count = 0


class _HardRemainder(_DeflatingRemainder):
    """The remainder of the hard examples. ``copies`` has their numbers for each batch."""

    def __init__(self) -> None:
        super().__init__("hard")
        self.copies: dict[int, Tensor] = {}

    def sites_of(self, split: BatchSplit) -> ProbeSites | None:
        batch = split.batch
        if batch.index not in self.copies:
            return None
        copies, scale = self.copies[batch.index], split.scale_names[0]
        cotangents = output_gradients(batch)
        sites = hard_sites(split.loss, batch, split.separation, cotangents, copies, scale)
        if sites is None and batch.index in self.tallies:
            raise RuntimeError("The model's outputs changed between two passes over one batch.")
        if sites is None:
            del self.copies[batch.index]  # so they stay with the others
        return sites

    def copies_in(self, split: BatchSplit, sites: ProbeSites) -> Tensor:
        return self.copies[split.batch.index]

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


class _QuickRemainder(_DeflatingRemainder):
    """The remainder of all examples but the ``hard`` ones. ``profiles`` has, for every batch, how
    much each example scattered in the pilot."""

    def __init__(self, hard: _HardRemainder) -> None:
        super().__init__()
        self._hard = hard
        self.profiles: dict[int, Profile | None] = {}

    def draw(self, split: BatchSplit, bar: tqdm) -> None:
        super().draw(split, bar)
        batch, sites = split.batch, split.sites.get(self.name)
        if batch.index in self.profiles:
            return
        self.profiles[batch.index] = None
        is_sampled = isinstance(sites, DeflatingSites) and not self.tallies[batch.index].is_exact
        if sites and is_sampled and not split.shared:
            self.profiles[batch.index] = profile(batch, split.separation, sites.variances)

    def sites_of(self, split: BatchSplit) -> ProbeSites | None:
        if not split.is_network_alone:
            return super().sites_of(split)
        batch, layout = split.batch, split.separation.layout
        cotangents = output_gradients(batch)
        if (copies := self._hard.copies.get(batch.index)) is not None:
            cotangents = [layout.scale(each, (copies == 0).to(each)) for each in cotangents]
        separation, scale = split.separation_for_remainder, split.scales[0]
        unshared = [] if split.shared else split.curved
        known = last_hidden_shares(batch, cotangents, separation, unshared, scale)
        places = [place for place in split.curved if place not in known]
        accelerated = split.shortcuts, split.shared, split.normalised
        sites = DeflatingSites(batch, cotangents, places, separation, scale, *accelerated)
        for place, shares in known.items():
            sites.known[place] = shares.sum_to_size(sites.columns)
        return sites


class QuickTraceEstimator(TraceEstimator):
    """``revisions`` makes the choices after the pilot."""

    def _make_parts(self) -> list[TracePart]:
        self._hard = _HardRemainder()
        self._remainder = _QuickRemainder(self._hard)
        # The hard examples come first, as they go back to the others if they cannot be copied.
        return [Norms("norms"), Norms("concave"), self._hard, self._remainder, Whole()]

    def set_up(self, batch: BatchLoss) -> BatchSplit:
        split = super().set_up(batch)
        accelerate(split)
        if split.curved and split.is_network_alone:
            _share_probes(split)
        if split.norms and split.norms["norms"].known_uses:
            self._notes.add("last layer")
        if split.shared:
            self._notes.add("shared")
        return split

    def after_round(self) -> None:
        if max(self._hard.deflation_passes, self._remainder.deflation_passes) > 1:
            self._notes.add("deflated")

    def revisions(self, rtol: float, budgets: Mapping[str, int], bar: tqdm) -> Iterator[None]:
        if self.is_within(rtol):
            return
        remainder, ranks = self._remainder, self.loss.ranks
        most = min(budgets["remainder"] // _BUDGET_FOR_A_DIRECTION, _MOST_DIRECTIONS)
        allowed = self.target(rtol) * self.weight**2 / ranks.size
        # A stream could not keep the main directions from one round to the next, and they would
        # outgrow the shards of a sharded model.
        may_deflate = self.is_held and not self.loss.state.sketch and most > 1
        if self._stratify(rtol, budgets["remainder"]):
            self._hard.deflation = (_HARD_SHARE * allowed, most) if may_deflate else None
            yield
            return
        # A second turn is for a start that has missed a main direction. Two passes show none.
        for turn in range(2 if may_deflate else 0):
            is_slow = remainder.variance * remainder.count > _PROBES_TO_DEFLATE * self.target(rtol)
            is_promising = 2 < remainder.deflation_passes < most if turn else remainder.can_deflate
            if not (is_slow and ranks.total(is_promising)):
                return
            remainder.deflation = allowed, most - remainder.deflation_passes
            remainder.start_afresh()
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
        hard.start_afresh()
        remainder.start_afresh()  # as the samples that chose the hard examples would bias it
        if self.held is not None:
            self.held.sites.clear()
        return True
