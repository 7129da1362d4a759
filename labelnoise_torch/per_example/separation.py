"""Check for which parameters the examples' gradients can be told apart.

The factors of ``factors.py`` are an example's own only if no other example adds to its ``δ``, as
one does under batch norm. So the cotangent of each example is scaled by a factor of its own: at a
site that the examples reach independently, ``δ`` scales by the same factors. A parameter whose site
fails is *pooled*, which is slower to sample and right for any model.
"""

import functools
from collections import defaultdict
from collections.abc import Callable, Hashable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field, replace
from itertools import chain

import torch
from torch import Tensor
from torch.autograd.graph import GradientEdge

from ..objective import BatchLoss, Check, CheckCache, batch_size, leading_shape
from ..support.failures import our_code
from ..support.graph import Graph, backward, kind, members
from ..support.internals import Node
from ..support.randomness import generator_for, signs
from ..support.rounding import SAME_DERIVATIVE
from .factors import Layout, Matrix, Table, Use, squared_norms
from .sites import Site, check_rules, falling_back, find_sites, sole_parameter

# For each form of graph: which examples were independent in it.
_SEPARATION = Check["Outcome"]("the examples do not interact")
# A site that proves to hold no examples uncovers the next, which then needs the check too.
_ATTEMPTS = 3
# The factors by which examples are scaled span five decades, which magnifies any leak between them.
_OCTAVES = 16
# If one example alone leaks, its length passes by chance in 1 run of 200. So its direction is
# compared too, along a few random axes, on which rounding shows more.
_PROJECTIONS, _PROJECTION_RTOL = 4, 10 * SAME_DERIVATIVE
# In the short check, half of the examples get this factor. A power of two divides out exactly.
_LARGE_FACTOR = 2.0**50
# With no leak, the two halves then have gradients whose sizes differ by less than this.
_LARGEST_RATIO = 2.0**10
# The norms of a tied table go by pairs of its uses, so their cost grows with the square.
_MOST_TIED_USES = 4

Deltas = dict[Node, Tensor | None]  # the gradient at the output of each site


@dataclass
class Separation:
    """How each parameter, by its place among the leaves, gets its per-example gradients.

    Attributes:
        layout: That of the examples in the model's outputs.
        direct: Used once, so the factors of that use are all there is to it.
        tied: A table that is looked up a few times, or is also the output layer.
        gathered: Otherwise reused or transformed. Their gradients are written out and added.
        gathered_uses: The uses of all of those.
        pooled: The examples cannot be told apart, so the whole batch's gradient stands for them.
        outcome: Of the check, if one was made.
    """

    layout: Layout
    direct: dict[int, Use] = field(default_factory=dict)
    tied: dict[int, list[Use]] = field(default_factory=dict)
    gathered: list[int] = field(default_factory=list)
    gathered_uses: list[Use] = field(default_factory=list)
    pooled: list[int] = field(default_factory=list)
    outcome: "Outcome | None" = None

    @property
    def uses(self) -> list[Use]:
        return list(chain(self.direct.values(), *self.tied.values(), self.gathered_uses))

    def uses_of(self, places: Sequence[int]) -> list[Use]:
        found = [self.direct[place] for place in places if place in self.direct]
        found += [use for place in places for use in self.tied.get(place, ())]
        if not set(places).isdisjoint(self.gathered):
            found += self.gathered_uses
        return list(dict.fromkeys(found))

    @property
    def nodes(self) -> list[Node]:
        """Those at whose outputs ``δ`` is needed."""
        return list(dict.fromkeys(use.node for use in self.uses))


@dataclass(frozen=True)
class Outcome:
    """What the check found, for a later graph of the same form. Nodes are given by their numbers:
    the ``rejected`` hold no examples, and those with ``layouts`` have passed."""

    layout: Layout
    rejected: list[int]
    layouts: dict[int, Layout]

    def resized(self, examples: int) -> "Outcome":
        """For a graph with the same wiring and another number of examples."""
        layouts = {number: replace(own, examples=examples) for number, own in self.layouts.items()}
        return Outcome(replace(self.layout, examples=examples), self.rejected, layouts)


def separate(
    batch: BatchLoss,
    cotangents: Sequence[Tensor],
    checks: CheckCache,
    generator: torch.Generator,
) -> tuple[Separation, Deltas]:
    """The separation, and the ``δ`` of the ``cotangents``, which the check needed anyway.

    The full check costs two backward passes. The next graph of the same form gets only a short
    one. Nothing is drawn from ``generator``, so that the probes are the same whichever check runs.
    """

    def find() -> tuple[Separation, Deltas]:
        seed, form = generator.initial_seed(), form_of(batch)
        outcome = checks.known(_SEPARATION, form)
        checks.forget(_SEPARATION, form)
        found = None if outcome is None else _short_check(batch, cotangents, outcome, seed)
        if found is not None:
            (separation, deltas), is_lasting = found, True
        else:
            with _watching_gradients(batch.output_graph) as flows:
                own_generator = generator_for(generator.device, seed, "test")
                separation, deltas, outcome = _full_check(batch, cotangents, own_generator)
            # A gate that is still at zero would have hidden whatever lies behind it.
            is_lasting = bool(flows and torch.stack(flows).all())
        if is_lasting and outcome is not None:
            checks.keep(_SEPARATION, outcome, form)
        if separation.pooled and batch_size(batch.batch) == 1:
            return _undivided(batch), {}
        return replace(separation, outcome=outcome), deltas

    return _or_all_pooled(batch, checks, find)


def lasting_outcome(batch: BatchLoss, checks: CheckCache) -> Outcome | None:
    """That of the last check of this form, unless a gate at zero may have hidden a part."""
    return checks.known(_SEPARATION, form_of(batch))


def separate_alike(batch: BatchLoss, outcome: Outcome, checks: CheckCache) -> Separation:
    """With no pass, from the check of a graph of the same form in the same measurement."""

    def find() -> tuple[Separation, Deltas]:
        found = _carried_over(batch, outcome)
        return _all_pooled(batch) if found is None else found[0], {}

    return _or_all_pooled(batch, checks, find)[0]


def undivided(batch: BatchLoss, checks: CheckCache) -> Separation:
    """With the whole batch as one example, which is right whatever the model does."""
    return _or_all_pooled(batch, checks, lambda: (_undivided(batch), {}))[0]


def _or_all_pooled(
    batch: BatchLoss, checks: CheckCache, find: Callable[[], tuple[Separation, Deltas]]
) -> tuple[Separation, Deltas]:
    """What ``find`` gives, if its rules can be read and agree with autograd."""
    with falling_back():
        separation, deltas = find()
        if check_rules(separation.uses, checks, batch.leaves[0]):
            return separation, deltas
    return _all_pooled(batch), {}


def _all_pooled(batch: BatchLoss) -> Separation:
    return Separation(Layout(1), pooled=sorted(batch.output_graph.parameter_at.values()))


def _undivided(batch: BatchLoss) -> Separation:
    sites, pooled = find_sites(batch.output_graph, 1)
    layouts = {site.node: site.layouts[0] for site in sites}
    found = _classified(batch.output_graph, sites, pooled, Layout(1), layouts)
    # For one example, autograd is the quickest to form a gradient.
    all_pooled = sorted(found.pooled + found.gathered)
    return replace(found, gathered=[], gathered_uses=[], pooled=all_pooled)


def _classified(
    graph: Graph, sites: list[Site], pooled: set[int], layout: Layout, layouts: dict[Node, Layout]
) -> Separation:
    """Sort the parameters, given the ``layouts`` of the sites that have passed."""
    pooled, uses = set(pooled), []
    for site in sites:
        for rule in site.rules:
            if site.node in layouts:
                uses.append(rule.make(layouts[site.node]))
            else:
                pooled.update(members(graph.below[graph.inputs[site.node][rule.slot]]))
    direct, others = {}, defaultdict(list)
    for use in uses:
        if (place := sole_parameter(graph, use)) is not None:
            direct[place] = use
        else:
            for place in set(members(graph.below[use.source.node])) - pooled:
                others[place].append(use)
    tied = {place: own for place, own in others.items() if _is_tied_table(own, graph)}
    gathered = sorted(others.keys() - tied.keys())
    gathered_uses = list(dict.fromkeys(use for place in gathered for use in others[place]))
    return Separation(layout, direct, tied, gathered, gathered_uses, sorted(pooled))


def _is_tied_table(uses: Sequence[Use], graph: Graph) -> bool:
    """Whether these are look-ups in one parameter, and at most one product with its transpose."""
    tables = products = 0
    for use in uses:
        source = use.source.node
        if isinstance(use, Table) and source in graph.parameter_at:
            tables += 1
        elif isinstance(use, Matrix) and kind(source) == "TBackward0":
            products += graph.inputs[source][0] in graph.parameter_at
    return tables + products == len(uses) <= _MOST_TIED_USES and tables > 0 and products <= 1


# The full check: two backward passes for each guess of where the examples lie


def _full_check(
    batch: BatchLoss, cotangents: Sequence[Tensor], generator: torch.Generator
) -> tuple[Separation, Deltas, Outcome]:
    """The guess that pools the fewest entries wins. One that pools under half ends the search."""
    leaves, graph = batch.leaves, batch.output_graph
    best, deltas, outcome = _all_pooled(batch), Deltas(), Outcome(Layout(1), [], {})
    numbers = {node: number for number, node in enumerate(graph.inputs)}

    def pooled_size(separation: Separation) -> int:
        return sum(leaves[place].numel() for place in separation.pooled)

    for layout in _output_layouts(batch, cotangents):
        rejected: set[Node] = set()
        for _ in range(_ATTEMPTS):
            sites, pooled = find_sites(graph, layout.examples, rejected)
            layouts, found = _passing_sites(batch, sites, layout, cotangents, generator)
            separation = _classified(graph, sites, pooled, layout, layouts)
            if pooled_size(separation) < pooled_size(best):
                best, deltas = separation, found
                by_number = {numbers[node]: own for node, own in layouts.items()}
                outcome = Outcome(layout, [numbers[node] for node in rejected], by_number)
            # Such as a position table whose length happens to be a multiple of the batch size.
            mistaken = {s.node for s in sites if s.may_be_shared and s.node not in layouts}
            if not mistaken:
                break
            rejected |= mistaken
        if 2 * pooled_size(best) < sum(leaf.numel() for leaf in leaves):
            break
    return best, deltas, outcome


def _output_layouts(batch: BatchLoss, outputs: Sequence[Tensor]) -> list[Layout]:
    first, second = (*leading_shape(batch.batch), 1, 1)[:2]
    guesses = [
        Layout(first),
        Layout(len(outputs[0])),
        Layout(second, interleaved=True),
        Layout(first, interleaved=True),
    ]
    guesses = [guess for guess in guesses if guess.examples > 1]
    fitting = [g for g in guesses if all(len(output) % g.examples == 0 for output in outputs)]
    # With one row for each example, blocks and interleaving are the same.
    plain = [Layout(g.examples) if g.examples == len(outputs[0]) else g for g in fitting]
    return list(dict.fromkeys(plain))


def _passing_sites(
    batch: BatchLoss,
    sites: list[Site],
    layout: Layout,
    cotangents: Sequence[Tensor],
    generator: torch.Generator,
) -> tuple[dict[Node, Layout], Deltas]:
    """The layout in which each site's ``δ`` scales by example, if there is one, and all ``δ``."""
    if not sites:
        return {}, {}
    like, examples = cotangents[0], layout.examples
    order = torch.randperm(examples, generator=generator, device=like.device)
    factors = torch.exp2(order.to(like.dtype) * (_OCTAVES / (examples - 1)) - _OCTAVES / 2)
    edges = [GradientEdge(site.node, 0) for site in sites]
    for_axes = generator_for(like.device, "axes")
    axes = functools.cache(lambda size: signs((_PROJECTIONS, size), like, for_axes))

    def sketch(rows: Tensor) -> Tensor:
        rows = rows.reshape(examples, -1)
        return torch.cat([squared_norms(rows).sqrt()[None], axes(rows.shape[1]).to(rows) @ rows.T])

    def sketches(deltas: Sequence[Tensor | None]) -> Tensor:
        """Lengths and projections: ``(sites and their layouts, 1 + projections, examples)``."""
        rows = (
            torch.zeros_like(factors) if delta is None else guess.arrange(delta)
            for site, delta in zip(sites, deltas, strict=True)
            for guess in site.layouts
        )
        return torch.stack([sketch(each) for each in rows])

    found = sketches(backward(batch.outputs, edges, [layout.scale(c, factors) for c in cotangents]))
    deltas = backward(batch.outputs, edges, cotangents)
    expected = sketches(deltas)
    lengths = expected[:, :1]
    rtols = like.new_tensor([SAME_DERIVATIVE, *[_PROJECTION_RTOL] * _PROJECTIONS])[:, None]
    slack = rtols * (lengths + SAME_DERIVATIVE * lengths.amax(2, keepdim=True))
    passed = iter(((found / factors - expected).abs() <= slack).all((1, 2)).tolist())
    layouts: dict[Node, Layout] = {}
    for site in sites:
        for guess in site.layouts:
            if next(passed):
                layouts.setdefault(site.node, guess)
    return layouts, {site.node: delta for site, delta in zip(sites, deltas, strict=True)}


@contextmanager
def _watching_gradients(graph: Graph) -> Iterator[list[Tensor]]:
    """Yields, for each gradient that passes inside, whether it has an entry that is not zero."""
    flows: list[Tensor] = []

    @our_code
    def note(gradients: Sequence[Tensor | None]) -> None:
        flows.extend(g.any() for g in gradients if g is not None and g.layout == torch.strided)

    with ExitStack() as stack:
        for node in graph.inputs:
            stack.enter_context(node.register_prehook(note))
        yield flows


# The short check: within the pass that the first probe needs anyway


def form_of(batch: BatchLoss) -> Hashable:
    """The same for batches of one shape, unless the model takes another path for one."""
    return wiring_of(batch), *(outputs.shape for outputs in batch.outputs)


def wiring_of(batch: BatchLoss) -> int:
    """A hash of its operations and how they are connected, whatever their shapes."""
    inputs = batch.output_graph.inputs
    numbers: dict[Node, int] = {node: number for number, node in enumerate(inputs)}
    return hash(tuple((kind(node), *map(numbers.get, own)) for node, own in inputs.items()))


def _carried_over(
    batch: BatchLoss, outcome: Outcome
) -> tuple[Separation, dict[Node, Layout]] | None:
    """The outcome in this batch's graph, with the layout of each site, if it has those sites."""
    graph, layout = batch.output_graph, outcome.layout
    nodes = list(graph.inputs)
    layouts = {nodes[number]: own for number, own in outcome.layouts.items()}
    if not layouts:
        return None  # which may have been an accident of that point
    sites, pooled = find_sites(graph, layout.examples, {nodes[n] for n in outcome.rejected})
    if {site.node for site in sites if layouts.get(site.node) in site.layouts} != layouts.keys():
        return None
    return _classified(graph, sites, pooled, layout, layouts), layouts


def _short_check(
    batch: BatchLoss, cotangents: Sequence[Tensor], outcome: Outcome, seed: int
) -> tuple[Separation, Deltas] | None:
    """The earlier outcome, or ``None`` if two random halves of the batch have begun to interact."""
    if (carried := _carried_over(batch, outcome)) is None:
        return None
    (separation, layouts), layout, like = carried, outcome.layout, cotangents[0]
    generator = generator_for(like.device, seed, "halves")
    is_scaled = torch.randperm(layout.examples, generator=generator, device=like.device) % 2 == 0
    factors = torch.where(is_scaled, _LARGE_FACTOR, 1.0).to(like.dtype)
    edges = [GradientEdge(node, 0) for node in layouts]
    found = backward(batch.outputs, edges, [layout.scale(c, factors) for c in cotangents])
    deltas, sizes = Deltas(), [torch.zeros_like(factors)]
    for node, own in layouts.items():
        if (delta := found.pop(0)) is not None:  # popped, so that only one is ever held twice
            delta = own.scale(delta, 1 / factors)
            sizes.append(squared_norms(own.arrange(delta)))
        deltas[node] = delta
    scaled, others = ((torch.stack(sizes) * half).amax(1) for half in (is_scaled, ~is_scaled))
    if not (others <= _LARGEST_RATIO**2 * scaled).all():
        return None
    return separation, deltas
