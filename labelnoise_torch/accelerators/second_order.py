"""Second derivatives of common layers, with all that does not depend on the probe worked out once.

For a layer ``y = f(x)`` with the gradient ``δ`` at ``y``, a probe arrives as a change ``t`` of
``x``, and the second pass needs

    f′ t          the change of y, in its shape
    (δ · f″) t    the curvature that flows back, in the shape of x

Autograd finds both anew for each probe, in many more operations. There are closed forms here for
the softmax, for layer and batch norm, for a convolution, and for any run of elementwise operations.
"""

from collections import Counter
from collections.abc import Callable, Collection, Hashable, Iterator
from contextlib import suppress
from typing import NamedTuple

import torch
from torch import Tensor
from torch.autograd.graph import GradientEdge

from ..support.graph import BATCH_NORMS, Graph, backward, kind, kinds
from ..support.internals import Node, UnreadableError, output_shape, saved

_SOFTMAXES = kinds("Softmax SafeSoftmax")
_ELEMENTWISE = kinds(
    "Add Sub Rsub Neg Mul Div Reciprocal Pow Sqrt Rsqrt Exp Log Log1P Erf Sin Cos Tanh Sigmoid "
    "Gelu Silu Mish Elu Softplus Relu"
)
Edge = tuple[Node, int]


class Derivatives(NamedTuple):
    """Two functions of ``t``, for one ``δ``. A linear layer gives ``f′ t`` alone."""

    # f′ t and (δ · f″) t.
    full: Callable[[Tensor], tuple[Tensor, Tensor | None]]
    # f′ t, and two tensors whose inner product is δ · f″(t, t).
    half: Callable[[Tensor], tuple[Tensor, ...]]


class ClosedForm(NamedTuple):
    anchor: Tensor  # the tensor of the forward graph into which the curvature flows
    variant: Hashable  # the options that change the formula, each of which is checked once
    at: Callable[[Tensor, Tensor], Derivatives]  # given δ, and the gradient that it causes at x


def closed_form(node: Node) -> ClosedForm | None:
    name = kind(node)
    if name in _SOFTMAXES:
        return _softmax(node)
    if name == "NativeLayerNormBackward0" or (name in BATCH_NORMS and saved(node, "training")):
        return _norm(node)
    if name == "ConvolutionBackward0":
        return _convolution(node)
    return None


def _convolution(node: Node) -> ClosedForm:
    """``f′ t = f(t)``. Autograd also forms a gradient of the kernel, which takes as long."""
    kernel = saved(node, "weight").detach()
    names = "stride", "padding", "dilation", "transposed", "output_padding", "groups"
    options = tuple(saved(node, name) for name in names)

    def change(t: Tensor) -> Tensor:
        return torch.convolution(t, kernel, None, *options)

    derivatives = Derivatives(lambda t: (change(t), None), lambda t: (change(t),))
    return ClosedForm(saved(node, "input"), options, lambda *_: derivatives)


def _softmax(node: Node) -> ClosedForm:
    """With ``c = t − y·t``: ``f′ t = y c``, and the curvature at ``y`` is ``(δ − y·δ) c``."""
    anchor = saved(node, "result")
    y = anchor.detach()
    axis = (saved(node, "dim") + 2**63) % 2**64 - 2**63  # a negative one is saved without its sign

    def at(delta: Tensor, gradient: Tensor) -> Derivatives:
        centred = delta - (y * delta).sum(axis, keepdim=True)

        def full(t: Tensor) -> tuple[Tensor, Tensor]:
            change = y * t
            t = t - change.sum(axis, keepdim=True)
            return torch.mul(y, t, out=change), t.mul_(centred)

        def half(t: Tensor) -> tuple[Tensor, Tensor, Tensor]:
            change, curvature = full(t)
            return change, change, curvature

        return Derivatives(full, half)

    return ClosedForm(anchor, axis, at)


def _norm(node: Node) -> ClosedForm:
    """Layer norm, or batch norm with the statistics of the batch, as a function of its input.

    With ``x̂`` the standardised input, ``s`` its change, ``γ`` the weight and ``u`` the gradient at
    ``x``: ``f′ t = γ s`` and ``(δ · f″) t = −(s mean(γ δ x̂) + u mean(x̂ t) + x̂ mean(u t)) / σ``.
    """
    x = saved(node, "input")
    mean, inverse, weight = (saved(node, name) for name in ("result1", "result2", "weight"))
    if kind(node) in BATCH_NORMS:
        axes, shape = (0, *range(2, x.dim())), (1, -1) + (1,) * (x.dim() - 2)
        mean, inverse = mean.view(shape), inverse.view(shape)
        weight = None if weight is None else weight.view(shape)
    else:
        axes = tuple(range(-len(saved(node, "normalized_shape")), 0))
    mean, inverse = mean.detach(), inverse.detach()
    gamma = x.new_ones(()) if weight is None else weight.detach()

    def summed(tensor: Tensor) -> Tensor:
        return tensor.sum(axes, keepdim=True)

    def at(delta: Tensor, u: Tensor) -> Derivatives:
        standard, share = (x.detach() - mean).mul_(inverse), inverse.numel() / delta.numel()
        across = inverse * -share
        along = summed((delta * gamma).mul_(standard)).mul_(across)

        def common(t: Tensor) -> tuple[Tensor, Tensor, Tensor, Tensor]:
            """``s``, the sums of ``x̂ t`` and of ``u t``, and a spare tensor like ``t``."""
            spare = standard * t
            stretch, pull = summed(spare), summed(torch.mul(u, t, out=spare))
            s = torch.sub(t, summed(t), alpha=share)
            s.addcmul_(standard, stretch, value=-share).mul_(inverse)
            return s, stretch, pull, spare

        def full(t: Tensor) -> tuple[Tensor, Tensor]:
            s, stretch, pull, curvature = common(t)
            torch.mul(s, along, out=curvature).addcmul_(u, stretch * across)
            return s.mul_(gamma), curvature.addcmul_(standard, pull * across)

        def half(t: Tensor) -> tuple[Tensor, Tensor, Tensor]:
            s, stretch, pull, spare = common(t)
            values = summed(torch.mul(s, t, out=spare)).mul_(along)
            values.addcmul_(stretch.mul_(pull), across, value=2)
            return s.mul_(gamma), values, torch.ones_like(values)

        return Derivatives(full, half)

    return ClosedForm(x, (len(axes), weight is None), at)


@torch.enable_grad()
def weighted_curvature(node: Node, delta: Tensor) -> Tensor:
    """``δ f″`` of an elementwise operation."""
    source = [GradientEdge(*edge) for edge in node.next_functions if edge[0]][:1]
    (gradient,) = backward([GradientEdge(node, 0)], source, [delta], create_graph=True)
    (curvature,) = backward([gradient], source, [torch.ones_like(delta)])
    return torch.zeros_like(delta) if curvature is None else curvature


class Chain(NamedTuple):
    """A run of elementwise operations on one tensor, such as a GELU that is written out. It leads
    from the anchor of its ``form`` to the node ``last``, and ``slope`` is its ``f′``."""

    last: Node
    slope: Tensor
    form: ClosedForm


def find_chains(graph: Graph, kept: Collection[Node]) -> Iterator[Chain]:
    """Only the last node of a chain is used elsewhere, or is among the ``kept``.

    Nor is its input among them: autograd may return that gradient before a hook has added to it.
    """
    origins: dict[Node, Edge] = {}  # the one tensor from which an elementwise node is computed
    for node in graph.inputs:
        if kind(node) in _ELEMENTWISE:
            edges = [edge for edge in node.next_functions if edge[0] is not None]
            sources = {origins.get(edge[0], edge) for edge in edges}
            if len(sources) == 1 and output_shape(*edges[0]) == output_shape(node):
                origins[node] = sources.pop()
    taken: set[Node] = set()
    for last, origin in reversed(origins.items()):
        if last in taken or output_shape(*origin) != output_shape(last):
            continue
        members, uses = [last], Counter[Node]()
        for node in members:  # which grows meanwhile
            for child in graph.inputs[node]:
                if child in origins:
                    if child not in uses:
                        members.append(child)
                    uses[child] += 1
        is_closed = all(graph.uses[node] == n and node not in kept for node, n in uses.items())
        if is_closed and origin[0] not in kept and (chain := _chain(members, origin)):
            taken.update(members)
            yield chain


def _chain(nodes: list[Node], origin: Edge) -> Chain | None:
    """Autograd gives ``f′`` and ``f″`` of the whole run once, entry by entry."""
    x = _input_tensor(nodes, origin)
    if x is None or not x.is_floating_point():
        return None
    ones = x.new_ones(()).expand_as(x)
    (first,) = backward([GradientEdge(nodes[0], 0)], [x], [ones], create_graph=True)
    if first is None:
        return None
    (second,) = backward([first], [x], [ones])
    slope, curvature = first.detach(), torch.zeros_like(x) if second is None else second

    def at(delta: Tensor, gradient: Tensor) -> Derivatives:
        weighted = delta * curvature
        return Derivatives(
            lambda t: (t * slope, t * weighted), lambda t: (t * slope, t * weighted, t)
        )

    return Chain(nodes[0], slope, ClosedForm(x, tuple(map(kind, nodes)), at))


def _input_tensor(nodes: list[Node], origin: Edge) -> Tensor | None:
    """The tensor at ``origin``, if one of the nodes has saved it."""
    for node in nodes:
        for edge, name in zip(node.next_functions, ("self", "other"), strict=False):
            if edge == origin:
                with suppress(UnreadableError):
                    found = saved(node, name)
                    if isinstance(found, Tensor) and (found.grad_fn, found.output_nr) == origin:
                        return found
    return None
