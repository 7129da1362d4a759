"""Decide, by a test, for which parameters the examples' gradients can be told apart."""

import functools
from collections import defaultdict
from collections.abc import Hashable, Sequence
from dataclasses import dataclass, field
from itertools import chain

import torch
from torch import Tensor
from torch.autograd.graph import GradientEdge

from ..objective.batch_loss import BatchLoss
from ..objective.batches import leading_shape
from ..objective.graph import backward, members
from ..support.internals import Node
from ..support.randomness import generator_for, signs
from .operands import Layout, Operand, squared_norms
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

    @property
    def nodes(self) -> list[Node]:
        """Those at whose outputs the gradient is needed."""
        return list(dict.fromkeys(operand.node for operand in self.all_operands))


def separate(
    batch: BatchLoss,
    cotangents: Sequence[Tensor],
    verdicts: dict[Hashable, bool],
    generator: torch.Generator,
) -> tuple[Separation, dict[Node, Tensor | None]]:
    """Also returns the gradient at each site for ``cotangents``, which the test needed anyway."""
    try:
        separation, deltas = _best(batch, cotangents, generator)
        if rules_hold(separation.all_operands, verdicts, batch.leaves[0]):
            return separation, deltas
    except torch.OutOfMemoryError:
        raise
    except Exception:
        pass  # a field that torch has changed can fail in any way, and pooling reads none
    return _all_pooled(batch), {}


def _all_pooled(batch: BatchLoss) -> Separation:
    return Separation(Layout(1), pooled=sorted(batch.output_graph.parameter_at.values()))


def _best(
    batch: BatchLoss, cotangents: Sequence[Tensor], generator: torch.Generator
) -> tuple[Separation, dict[Node, Tensor | None]]:
    leaves, graph, best = batch.leaves, batch.output_graph, _all_pooled(batch)
    deltas: dict[Node, Tensor | None] = {}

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
            # Such as a position table whose length happens to be a multiple of the batch size.
            mistaken = {s.node for s in sites.sites if s.may_be_shared and s.node not in layouts}
            if not mistaken:
                break
            rejected |= mistaken
        if 2 * pooled_size(best) < sum(leaf.numel() for leaf in leaves):
            break
    return best, deltas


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
) -> tuple[dict[Node, Layout], dict[Node, Tensor | None]]:
    """Scale each example's cotangent by its own factor. Where examples do not meet, the gradient
    at a site scales by the same factors."""
    if not sites.sites:
        return {}, {}
    like, examples = cotangents[0], layout.examples
    order = torch.randperm(examples, generator=generator, device=like.device)
    factors = torch.exp2(order.to(like.dtype) * (_OCTAVES / (examples - 1)) - _OCTAVES / 2)
    scaled = [cotangent.clone() for cotangent in cotangents]
    for cotangent in scaled:
        arranged = layout.arrange(cotangent)
        arranged.mul_(factors.view(-1, *[1] * (arranged.dim() - 1)))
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

    found = all_marks(backward(outputs, edges, scaled)) / factors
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
