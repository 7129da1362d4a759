"""Decide, by a test, for which parameters the examples' gradients can be told apart."""

import functools
from collections import defaultdict
from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass, field, replace
from itertools import chain
from typing import Any

import torch
from torch import Tensor
from torch.autograd.graph import GradientEdge

from ..objective import BatchLoss, batch_size, leading_shape
from ..support.graph import backward, members
from ..support.internals import Node
from ..support.memory import raise_if_out_of_memory
from ..support.randomness import generator_for, signs
from .operands import Layout, Operand, squared_norms
from .recall import Verdict, confirmed_deltas, scaled, signature, watching_gradients
from .sites import Sites
from .spot_check import rules_hold
from .tied import is_tied_table

_RETRIES = 2
# The factors by which examples are scaled span five decades, which magnifies any leak between them.
_OCTAVES = 16
# Independent examples pass the test to this accuracy in float32.
_RTOL = 1e-3
# If one example alone leaks, its length passes by chance in 1 run of 200. So its direction is
# compared too, along a few random axes, on which rounding shows more.
_PROJECTIONS, _PROJECTION_RTOL = 4, 1e-2

Deltas = dict[Node, Tensor | None]


@dataclass
class Separation:
    """The route of each parameter, by its place among the leaves.

    ``direct``: used once, so its norms come straight from its operand. ``tied``: a table with a
    few uses, whose norms come from pairs of them. ``gathered``: otherwise reused or transformed, so
    per-example gradients are formed from ``operands`` and added. ``pooled``: the examples cannot
    be told apart, so only the whole batch's gradient is used.
    """

    layout: Layout  # of the outputs
    direct: dict[int, Operand] = field(default_factory=dict)
    tied: dict[int, list[Operand]] = field(default_factory=dict)
    gathered: list[int] = field(default_factory=list)
    operands: list[Operand] = field(default_factory=list)
    pooled: list[int] = field(default_factory=list)

    @property
    def all_operands(self) -> list[Operand]:
        return list(chain(self.direct.values(), *self.tied.values(), self.operands))

    def operands_of(self, places: Sequence[int]) -> list[Operand]:
        own = [self.direct[place] for place in places if place in self.direct]
        own += [use for place in places for use in self.tied.get(place, ())]
        has_gathered = not set(places).isdisjoint(self.gathered)
        return list(dict.fromkeys(own + self.operands * has_gathered))

    @property
    def nodes(self) -> list[Node]:
        """Those at whose outputs the gradient is needed."""
        return list(dict.fromkeys(operand.node for operand in self.all_operands))


def separate(
    batch: BatchLoss,
    cotangents: Sequence[Tensor],
    verdicts: dict[Hashable, bool],
    generator: torch.Generator,
    earlier: dict[int, tuple[Hashable, Verdict]] | None = None,
) -> tuple[Separation, Deltas]:
    """Also returns the gradient at each site for ``cotangents``, which the test needed anyway.

    What it finds is kept in ``earlier``, for the next measurement on this batch. Nothing is drawn
    from ``generator``, so that the probes are the same whether or not the test runs.
    """

    def find() -> tuple[Separation, Deltas]:
        seed, form = generator.initial_seed(), signature(batch)
        known: dict[int, Any] = {} if earlier is None else earlier
        known_form, verdict = known.pop(batch.index, (None, None))
        found = _recalled(batch, cotangents, verdict, seed) if known_form == form else None
        if found is not None:
            (separation, deltas), is_lasting = found, True
        else:
            with watching_gradients(batch.output_graph) as flows:
                for_test = generator_for(generator.device, seed, "test")
                separation, deltas, verdict = _best(batch, cotangents, for_test)
            # A gate that is still at zero would have hidden whatever lies behind it.
            is_lasting = bool(flows and torch.stack(flows).all())
        if is_lasting:
            known[batch.index] = form, verdict
        if separation.pooled and batch_size(batch.batch) == 1:
            return _undivided(batch), {}
        return separation, deltas

    return _checked(batch, verdicts, find)


def undivided(batch: BatchLoss, verdicts: dict[Hashable, bool]) -> Separation:
    """With the whole batch as one example, which is right whatever the model does."""
    return _checked(batch, verdicts, lambda: (_undivided(batch), {}))[0]


def _checked(
    batch: BatchLoss, verdicts: dict[Hashable, bool], find: Callable[[], tuple[Separation, Deltas]]
) -> tuple[Separation, Deltas]:
    try:
        separation, deltas = find()
        if rules_hold(separation.all_operands, verdicts, batch.leaves[0]):
            return separation, deltas
    except Exception as error:
        # A field that torch has changed can fail in any way, and pooling reads none.
        raise_if_out_of_memory(error)
    return _all_pooled(batch), {}


def _all_pooled(batch: BatchLoss) -> Separation:
    return Separation(Layout(1), pooled=sorted(batch.output_graph.parameter_at.values()))


def _undivided(batch: BatchLoss) -> Separation:
    sites = Sites(batch.output_graph, 1)
    found = _routes(sites, Layout(1), {site.node: site.layouts[0] for site in sites.sites})
    # For one example, autograd is the quickest to form a gradient.
    return replace(found, gathered=[], operands=[], pooled=sorted(found.pooled + found.gathered))


def _recalled(
    batch: BatchLoss, cotangents: Sequence[Tensor], verdict: Verdict, seed: int
) -> tuple[Separation, Deltas] | None:
    rejected, layouts = verdict.on(batch.output_graph)
    if not layouts:
        return None  # which may have been an accident of that point
    sites = Sites(batch.output_graph, verdict.layout.examples, rejected)
    fitting = {site.node for site in sites.sites if layouts.get(site.node) in site.layouts}
    if fitting != layouts.keys():
        return None
    deltas = confirmed_deltas(batch, verdict.layout, layouts, cotangents, seed)
    return None if deltas is None else (_routes(sites, verdict.layout, layouts), deltas)


def _best(
    batch: BatchLoss, cotangents: Sequence[Tensor], generator: torch.Generator
) -> tuple[Separation, Deltas, Verdict]:
    leaves, graph, best = batch.leaves, batch.output_graph, _all_pooled(batch)
    deltas: Deltas = {}
    verdict = Verdict.of(graph, Layout(1), (), {})

    def pooled_size(separation: Separation) -> int:
        return sum(leaves[place].numel() for place in separation.pooled)

    for layout in _output_layouts(batch, cotangents):
        rejected: set[Node] = set()
        for _ in range(1 + _RETRIES):
            sites = Sites(graph, layout.examples, rejected)
            layouts, found = _test(batch, sites, layout, cotangents, generator)
            separation = _routes(sites, layout, layouts)
            if pooled_size(separation) < pooled_size(best):
                best, deltas = separation, found
                verdict = Verdict.of(graph, layout, rejected, layouts)
            # Such as a position table whose length happens to be a multiple of the batch size.
            mistaken = {s.node for s in sites.sites if s.may_be_shared and s.node not in layouts}
            if not mistaken:
                break
            rejected |= mistaken
        if 2 * pooled_size(best) < sum(leaf.numel() for leaf in leaves):
            break
    return best, deltas, verdict


def _output_layouts(batch: BatchLoss, outputs: Sequence[Tensor]) -> list[Layout]:
    first, second = (*leading_shape(batch.batch), 1, 1)[:2]
    guesses = [
        Layout(first),
        Layout(len(outputs[0])),
        Layout(second, interleaved=True),
        Layout(first, interleaved=True),
    ]
    fitting = [g for g in guesses if all(len(output) % g.examples == 0 for output in outputs)]
    # With one row each, blocks and turns are the same.
    plain = [Layout(g.examples) if g.examples == len(outputs[0]) else g for g in fitting]
    return [guess for guess in dict.fromkeys(plain) if guess.examples > 1]


def _test(
    batch: BatchLoss,
    sites: Sites,
    layout: Layout,
    cotangents: Sequence[Tensor],
    generator: torch.Generator,
) -> tuple[dict[Node, Layout], Deltas]:
    """Scale each example's cotangent by its own factor. Where examples do not meet, the gradient
    at a site scales by the same factors."""
    if not sites.sites:
        return {}, {}
    like, examples = cotangents[0], layout.examples
    order = torch.randperm(examples, generator=generator, device=like.device)
    factors = torch.exp2(order.to(like.dtype) * (_OCTAVES / (examples - 1)) - _OCTAVES / 2)
    outputs = batch.outputs
    edges = [GradientEdge(site.node, 0) for site in sites.sites]
    for_axes = generator_for(like.device, "axes")
    axes = functools.cache(lambda size: signs((_PROJECTIONS, size), like, for_axes))

    def marks(rows: Tensor) -> Tensor:
        rows = rows.reshape(examples, -1)
        return torch.cat([squared_norms(rows).sqrt()[None], axes(rows.shape[1]).to(rows) @ rows.T])

    def all_marks(deltas: Sequence[Tensor | None]) -> Tensor:
        """For each site and layout, the length of each example's gradient, and its projections."""
        rows = (
            torch.zeros_like(factors) if delta is None else guess.arrange(delta)
            for site, delta in zip(sites.sites, deltas, strict=True)
            for guess in site.layouts
        )
        return torch.stack([marks(each) for each in rows])

    found = (
        all_marks(backward(outputs, edges, [scaled(c, layout, factors) for c in cotangents]))
        / factors
    )
    deltas = backward(outputs, edges, cotangents)
    expected = all_marks(deltas)
    lengths = expected[:, :1]
    rtols = like.new_tensor([_RTOL, *[_PROJECTION_RTOL] * _PROJECTIONS])[:, None]
    slack = rtols * (lengths + _RTOL * lengths.amax(2, keepdim=True))
    verdicts = iter(((found - expected).abs() <= slack).all((1, 2)).tolist())
    layouts: dict[Node, Layout] = {}
    for site in sites.sites:
        for guess in site.layouts:
            if next(verdicts):
                layouts.setdefault(site.node, guess)
    return layouts, {site.node: delta for site, delta in zip(sites.sites, deltas, strict=True)}


def _routes(sites: Sites, layout: Layout, layouts: dict[Node, Layout]) -> Separation:
    graph, pooled, operands = sites.graph, set(sites.pooled), []
    for site in sites.sites:
        for option in site.options:
            if site.node in layouts:
                operands.append(option.make(layouts[site.node]))
            else:
                pooled.update(members(graph.below[graph.inputs[site.node][option.slot]]))
    separation, uses = Separation(layout, pooled=sorted(pooled)), defaultdict(list)
    for operand in operands:
        if (place := sites.sole_parameter(operand)) is not None:
            separation.direct[place] = operand
        else:
            for place in set(sites.parameters_of(operand)) - pooled:
                uses[place].append(operand)
    separation.tied = {place: own for place, own in uses.items() if is_tied_table(own, graph)}
    separation.gathered = sorted(uses.keys() - separation.tied.keys())
    separation.operands = list(dict.fromkeys(chain(*(uses[p] for p in separation.gathered))))
    return separation
