"""A layer's remainder in the batch norm that follows it, in closed form.

Batch norm is the only curved operation of a ReLU network, and the one right after a layer brings
most of the variance of that layer's probes. Take the entry of a weight that multiplies the inputs
``a``, at the ``n`` places of one channel. With ``x̂`` the standardised outputs, ``σ`` their
deviation, and ``δ`` and ``u`` the gradients after and before the norm, its diagonal entry is

    −(γ δ·x̂ (a·a − (Σa)² / n − (a·x̂)² / n) / σ + 2 (a·x̂) (a·u)) / (n σ)

Its probe then enters after the norm, where it meets only the curvature further on. The layer's
bias changes nothing, and needs no probe.

After the last batch norm the examples no longer interact. So the layer before it has per-example
gradients after all, whose factors are ``δ γ / σ`` and ``a − Σa / n − x̂ (a·x̂) / n``.
"""

from collections.abc import Collection, Iterator
from dataclasses import dataclass, field
from functools import cached_property, partial
from typing import Any

import torch
from torch import Tensor
from torch.autograd.graph import GradientEdge

from ..objective import Check, CheckCache
from ..per_example import ALL, Kernel, Matrix, Scale, Separation, Signs, Use, falling_back
from ..support.failures import our_code
from ..support.graph import BATCH_NORMS, Graph, backward, filled, kind
from ..support.internals import Node, output_shape, saved
from ..support.randomness import generator_for, signs
from ..support.rounding import SAME_DERIVATIVE

_DIAGONAL = Check[bool]("the diagonal before a batch norm agrees with autograd")
_GRADIENTS = Check[bool]("an example's gradient before a batch norm agrees with autograd")


class _SymmetricBackward(torch.autograd.Function):
    """The backward of a ``node`` in its first input, which is its own transpose."""

    @staticmethod
    def forward(ctx: Any, change: Tensor, node: Node) -> Tensor:
        ctx.node = node
        below = GradientEdge(*node.next_functions[0])
        return filled(backward([GradientEdge(node, 0)], [below], [change.detach()]), [change])[0]

    @staticmethod
    @our_code
    def backward(ctx: Any, change: Tensor) -> tuple[Tensor, None]:
        return _SymmetricBackward.apply(change, ctx.node), None


class Normalised(Use):
    """The ``inner`` use of a weight, as seen from the output of the batch norm ``node``."""

    def __init__(self, inner: Kernel | Matrix, node: Node) -> None:
        self.inner, self.node, self.layout = inner, node, inner.layout
        self.source, self.shape, x = inner.source, inner.shape, saved(node, "input").detach()
        self._axes, by_channel = (0, *range(2, x.dim())), (1, -1) + (1,) * (x.dim() - 2)
        self._inverse = saved(node, "result2").view(by_channel)
        self._standard = (x - saved(node, "result1").view(by_channel)).mul_(self._inverse)
        gamma = saved(node, "weight")
        self._gain = self._inverse * (1 if gamma is None else gamma.detach().view(by_channel))

    def gradients(self, delta: Tensor, examples: slice = ALL) -> Tensor:
        return self.inner.gradients(self.passed_on(delta), examples)

    def probe(self, like: Tensor, signs: Signs) -> Tensor:
        return self.passed_on(self.inner.probe(like, signs)[0])[None]

    def passed_on(self, change: Tensor) -> Tensor:
        """The norm's derivative, which is symmetric, times a ``change`` in its shape."""
        return _SymmetricBackward.apply(change, self.node)

    @torch.no_grad()
    def diagonal(self, delta: Tensor) -> Tensor:
        """For the gradient ``delta`` after the norm, in the shape of the weight."""
        use, count = self.inner, delta.numel() / delta.shape[1]

        def with_inputs(outputs: Tensor) -> Tensor:
            (found,) = backward([GradientEdge(use.node, 0)], [use.source], [outputs])
            assert found is not None
            return use.as_matrices(found)

        def by_row(by_channel: Tensor) -> Tensor:
            return by_channel.reshape(use.groups, use.fan_out, 1)

        stretch, pull = with_inputs(self._standard), with_inputs(self.passed_on(delta))
        along = by_row((delta * self._standard).sum(self._axes, keepdim=True) * self._gain)
        spread = use.spread_of_inputs() - stretch.square() / count
        found = (along * spread + 2 * stretch * pull) * by_row(self._inverse / -count)
        return use.from_matrices(found)


class NormalisedByExample(Normalised):
    """A convolution before a norm whose ``δ`` has the examples apart, as the ``inner`` layout has
    them. It gives their gradients alone, and takes no probe."""

    @cached_property
    def _means(self) -> tuple[Tensor, Tensor]:
        """Those of ``a`` and of ``x̂ a`` over the batch, in the shape of the weight's matrices."""
        inputs, standard = self.inner.kept_inputs(ALL), self.inner.deltas(self._standard)
        return inputs.mean((0, 2))[:, None], (standard.mT @ inputs).mean(0) / self.inner.positions

    def gradients(self, delta: Tensor, examples: slice = ALL) -> Tensor:
        use, (mean, stretch) = self.inner, self._means
        deltas = use.deltas(delta * self._gain, examples)
        along = (deltas * use.deltas(self._standard, examples)).sum(2)
        found = (use.kept_inputs(ALL)[examples].mT @ deltas).mT
        found.addcmul_(deltas.sum(2)[..., None], mean, value=-1)
        return use.from_matrices(found.addcmul_(along[..., None], stretch, value=-1))


@dataclass
class _AfterNorms(Scale):
    """The ``plain`` scale, which also knows ``Normalised`` uses."""

    plain: Scale

    def times(self, place: int, tensor: Tensor) -> Tensor:
        return self.plain.times(place, tensor)

    def probe(self, place: int, use: Use, like: Tensor, signs: Signs) -> Tensor:
        if not isinstance(use, Normalised):
            return self.plain.probe(place, use, like, signs)
        return use.passed_on(self.plain.probe(place, use.inner, like, signs)[0])[None]

    def probes_linearly(self, use: Use) -> bool:
        return self.plain.probes_linearly(use.inner if isinstance(use, Normalised) else use)

    def rough_norms(self, place: int, use: Use, delta: Tensor) -> Tensor:
        if not isinstance(use, Normalised):
            return self.plain.rough_norms(place, use, delta)
        return self.plain.rough_norms(place, use.inner, use.passed_on(delta))


@dataclass
class NormalisedLayers:
    """Those of one batch.

    Attributes:
        uses: Their weights, by place.
        last: The places of those that meet no more curvature, whose remainder needs no probe.
        biases: The places of their biases, which change nothing.
    """

    uses: dict[int, Normalised] = field(default_factory=dict)
    last: set[int] = field(default_factory=set)
    biases: set[int] = field(default_factory=set)

    @property
    def edges(self) -> list[Any]:
        return [GradientEdge(use.node, 0) for use in self.uses.values()]

    def by_example(self, separation: Separation, checks: CheckCache) -> dict[int, Use]:
        """Uses for the ``last`` whose norm has a ``δ`` that the ``separation`` tells apart, if
        writing their gradients out costs no more than the layer's output."""
        layouts, found = {use.node: use.layout for use in separation.uses}, dict[int, Use]()
        for place in self.last:
            use = self.uses[place]
            if isinstance(use.inner, Kernel) and layouts.get(use.node) == separation.layout:
                inner = Kernel(use.inner.node, use.inner.slot, separation.layout)
                if inner.fan_in <= inner.positions and inner.keeps(inner.fan_in):
                    own = NormalisedByExample(inner, use.node)
                    if checks.verdict(_GRADIENTS, partial(_has_own_gradient, own), inner.variant):
                        found[place] = own
        return found

    def scale_for(self, scale: Scale) -> Scale:
        return _AfterNorms(scale) if self.uses else scale

    def shares(self, deltas: list[Tensor | None], leaves: list[Tensor], scale: Scale) -> Tensor:
        """Of shape ``(parameters, 1)``, given the gradients at the ``edges``."""
        found = leaves[0].new_zeros(len(leaves), 1)
        for (place, use), delta in zip(self.uses.items(), deltas, strict=True):
            if delta is not None:
                leaf, diagonal = leaves[place], use.diagonal(delta.detach())
                (placed,) = filled(backward([use.source], [leaf], [diagonal]), [leaf])
                found[place] = scale.times(place, scale.times(place, placed)).sum()
        return found


def normalised_layers(
    graph: Graph, separation: Separation, places: Collection[int], checks: CheckCache
) -> NormalisedLayers:
    """Among the parameters at ``places``, if the batch counts as one example."""
    if separation.layout.examples > 1 or not graph.kinds & BATCH_NORMS:
        return NormalisedLayers()
    direct = {place: separation.direct[place] for place in places if place in separation.direct}
    with falling_back():
        uses = dict(_before_norms(graph, direct, checks))
        curved = graph.curved_by_node(has_batch_statistics=True)
        last = {
            place
            for place, use in uses.items()
            if not any(mask >> place & 1 for node, mask in curved.items() if node is not use.node)
        }
        channels = {use.inner.node: output_shape(use.node)[1] for use in uses.values()}
        biases = {place for place, use in direct.items() if use.shape == (channels.get(use.node),)}
        return NormalisedLayers(uses, last, biases)
    return NormalisedLayers()


def _before_norms(
    graph: Graph, direct: dict[int, Use], checks: CheckCache
) -> Iterator[tuple[int, Normalised]]:
    norms = (n for n in graph.inputs if kind(n) in BATCH_NORMS and saved(n, "training"))
    after = {graph.inputs[n][0]: n for n in norms if graph.uses[graph.inputs[n][0]] == 1}
    for place, use in direct.items():
        if isinstance(use, Kernel | Matrix) and use.probes_apart and use.node in after:
            found, variant = Normalised(use, after[use.node]), (kind(use.node), use.variant)
            if checks.verdict(_DIAGONAL, partial(_agrees_with_autograd, found), variant):
                yield place, found


def _agrees_with_autograd(use: Normalised) -> bool:
    """On the largest entry of the diagonal, for a random gradient."""
    like = saved(use.node, "input")
    delta = signs(like.shape, like, generator_for(like.device, "rules"))
    diagonal = use.diagonal(delta)
    unit = (diagonal.abs() == diagonal.abs().max()).flatten()
    unit = (unit & (unit.cumsum(0) == 1)).view(diagonal.shape).to(diagonal.dtype)
    (gradient,) = backward([GradientEdge(use.node, 0)], [use.source], [delta], create_graph=True)
    (column,) = backward([gradient], [use.source], [unit])
    if column is None:
        return False
    found, expected = (diagonal * unit).sum(), (column * unit).sum()
    return bool((found - expected).abs() <= SAME_DERIVATIVE * expected.abs())


@torch.no_grad()
def _has_own_gradient(use: NormalisedByExample) -> bool:
    """With a gradient at one example alone, autograd gives that example's own."""
    delta = torch.zeros_like(saved(use.node, "input"))
    first = use.layout.arrange(delta)[0]
    first.copy_(signs(first.shape, delta, generator_for(delta.device, "rules")))
    (expected,) = backward([GradientEdge(use.node, 0)], [use.source], [delta])
    if expected is None:
        return False
    miss = use.gradients(delta, slice(0, 1))[0] - expected
    return bool(miss.norm() <= SAME_DERIVATIVE * expected.norm())
