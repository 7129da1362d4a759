"""Single probes of the trace, for a sample in which each batch is met only once.

A probe gives ``tr G + tr R`` for each *column*: each example where those can be told apart, and
else the batch. There are three ways to it, from the slowest to the quickest.

    in full     the parts of ``trace_parts.py``. Only this gives each parameter's share
    halved      the same, with a half pass for ``vᵀRv`` (``accelerators/shortcuts.py``)
    forwards    that half pass goes on to the outputs, where ``‖Sᵀ J v‖²`` is a sample of ``tr G``

The quicker ones are taken once the first has checked half passes on a graph of the same form. The
last is for batch norm and for language models. One example with a few classes has so few directions
that a backward probe of them scatters far less.

A second scale shares the graph and the backward probes. Only ``vᵀRv`` needs a ``v`` of its own.
"""

from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass
from functools import partial

import torch
from torch import Tensor

from .. import accelerators
from ..accelerators.last_layer import last_layer_norms
from ..accelerators.quick_probes import QuickSites
from ..accelerators.shared_probe import shared_probe
from ..accelerators.shortcuts import Shortcuts
from ..objective import BatchLoss, PointLoss, batch_size
from ..per_example import (
    WATCHED_PROBES,
    Layout,
    Outcome,
    Scale,
    for_sampling,
    form_of,
    scale_named,
    separate_alike,
    undivided,
)
from ..support.randomness import signs
from .batch_split import BatchSplit
from .data_errors import example_weights
from .gauss_newton import can_split, curved_parameters, is_network_alone, output_gradients
from .quick_trace import accelerate

ScaleNames = Sequence[str | None]


@dataclass(frozen=True)
class Probes:
    """``draw`` gives a sample in each scale, of shape ``(parameters or 1, columns)``. The first has
    a row for each parameter if it ``has_shares``. ``layout`` is that of the examples, unless a
    sample has one column."""

    draw: Callable[[], list[Tensor]]
    layout: Layout
    has_shares: bool

    def weights(self, batch: BatchLoss, columns: int) -> Tensor:
        return example_weights(batch, self.layout if columns > 1 else Layout(1))


@dataclass(frozen=True)
class _Checked:
    outcome: Outcome | None  # of the separation. ``None`` stands for examples that interact
    goes_forwards: bool


class Prober:
    """Prepares the batches of one point for their probes."""

    def __init__(self, loss: PointLoss, generator: torch.Generator) -> None:
        self._loss, self._generator = loss, generator
        self._checked: dict[Hashable, _Checked] = {}  # the forms on which half passes were right

    def prepare(self, batch: BatchLoss, scales: ScaleNames, needs_shares: bool) -> Probes:
        may_halve = not needs_shares and bool(self._checked) and can_split(self._loss, batch)
        checked = self._checked.get(form_of(batch)) if may_halve else None
        goes_forwards = checked and checked.goes_forwards
        if checked and goes_forwards and (found := self._forwards(batch, scales, checked.outcome)):
            return found
        return self._by_parts(batch, scales, halves=checked is not None)

    def _by_parts(self, batch: BatchLoss, scales: ScaleNames, halves: bool) -> Probes:
        split = BatchSplit(self._loss, batch, "hessian", True, scales, self._generator)
        if split.whole is not None:
            return Probes(lambda: [*map(split.whole_sample, scales)], Layout(1), True)
        if accelerators.are_enabled():
            accelerate(split)
        remainder = self._remainder(split, halves) if split.curved else None

        def draw() -> list[Tensor]:
            terms = [[*map(remainder, split.scales)]] if remainder else []
            for name, norms in split.norms.items():
                term = norms.known if norms.is_all_known else norms.known + norms.sample()
                terms.append([*(-term if name == "concave" else term)])
            return [_sum(each) for each in zip(*terms, strict=True)]

        return Probes(draw, split.norms["norms"].layout, has_shares=not halves)

    def _remainder(self, split: BatchSplit, halves: bool) -> Callable[[Scale], Tensor]:
        if not (accelerators.are_enabled() and split.is_network_alone):
            plain = split.remainder_sites()
            return lambda scale: plain.in_scale(scale).sample(split.signs, WATCHED_PROBES)
        batch, separation, first = split.batch, split.separation_for_remainder, split.scales[0]
        cotangents = output_gradients(batch)
        sites = QuickSites(batch, cotangents, split.curved, separation, first, split.shortcuts)

        def draw(scale: Scale) -> Tensor:
            if (halves and sites.may_halve is not False) or (
                scale is not first and sites.may_halve
            ):
                return sites.in_scale(scale).half_pass(split.signs)[None]
            found = sites.in_scale(scale).full_pass(split.signs, WATCHED_PROBES)
            if sites.may_halve:
                goes_forwards = bool(split.separation.pooled) or split.norms["norms"].is_wide
                self._checked[form_of(batch)] = _Checked(separation.outcome, goes_forwards)
            return found

        return draw

    def _forwards(
        self, batch: BatchLoss, names: ScaleNames, outcome: Outcome | None
    ) -> Probes | None:
        checks, like = self._loss.checks, batch.leaves[0]
        roots = for_sampling(batch.roots(), batch_size(batch.batch))
        if not is_network_alone(batch, roots) or any(root.concave for root in roots):
            return None
        if outcome is None:
            separation = undivided(batch, checks)
        else:
            separation = separate_alike(batch, outcome, checks)
        scales = [scale_named(name, batch.leaves) for name in names]
        curved = curved_parameters(batch, roots)
        known = last_layer_norms(batch, roots, separation, scales)
        known_norms = {use: norms for _, use, norms in known}
        shared = shared_probe(batch, roots, separation, known_norms.keys(), curved)
        if shared is None:
            return None
        shortcuts = Shortcuts(batch.output_graph, set(separation.nodes), checks)
        cotangents = output_gradients(batch)
        sites = QuickSites(batch, cotangents, curved, separation, scales[0], shortcuts, shared)
        if sites.may_halve is False:
            return None
        draw_signs = partial(signs, like=like, generator=self._generator)

        def draw() -> list[Tensor]:
            sampled = torch.stack([sites.in_scale(each).half_pass(draw_signs) for each in scales])
            return [*sum(known_norms.values(), sampled)[:, None]]

        return Probes(draw, separation.layout, has_shares=False)


def _sum(terms: Sequence[Tensor]) -> Tensor:
    """It has rows and columns only where every term has."""
    shape = [min(sizes) for sizes in zip(*(term.shape for term in terms), strict=True)]
    return torch.stack([term.sum_to_size(shape) for term in terms]).sum(0)
