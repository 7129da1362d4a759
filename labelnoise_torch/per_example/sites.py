"""Find the operations at which parameters meet the data.

The rules read the autograd graph, not the modules. So they hold for any layer that is built from
these operations: attention, Hugging Face's ``Conv1D``, a norm or a class token written by hand.
"""

from collections.abc import Callable, Collection, Iterator
from dataclasses import dataclass
from functools import partial

import torch
from torch import Tensor
from torch.autograd.graph import GradientEdge

from ..support.graph import BATCH_NORMS, SELECTING, Graph, backward, kind, kinds, members
from ..support.internals import Node, output_shape, saved
from .convolution import Kernel
from .operands import Broadcast, Layout, Matrix, Operand, Table

Maker = Callable[[Layout], Operand]
Factor = Callable[[], Tensor | float]  # computed late, as not every site comes to be used

_LARGEST_DENSE_COPY = 2**24  # numbers, of a sparse input
_LOOKING_UP = kinds("Embedding Index IndexSelect")  # as in a table of positions
_PICKING = SELECTING | _LOOKING_UP


@dataclass(frozen=True)
class Option:
    """An input of a node that has a rule, and the output axes along which it is shared."""

    slot: int
    axes: Collection[int]
    make: Maker


def _broadcast(
    node: Node,
    slot: int,
    factor: Factor | None = None,
    by_channel: bool = False,
    variant: bool | None = None,
) -> Option:
    own, output = output_shape(*node.next_functions[slot]), output_shape(node)
    if by_channel:
        own += (1,) * (len(output) - 2)
    aligned = (1,) * (len(output) - len(own)) + own
    axes = [axis for axis, size in enumerate(aligned) if size == 1]
    return Option(
        slot, axes, lambda layout: Broadcast(node, slot, layout, aligned, factor, variant)
    )


def _matrix(node: Node, slot: int, name: str) -> Option:
    def make(layout: Layout) -> Operand:
        inputs = saved(node, name)
        if inputs.layout != torch.strided and inputs.numel() > _LARGEST_DENSE_COPY:
            raise NotImplementedError("A large sparse input has no rule.")
        return Matrix(node, slot, layout, inputs)

    return Option(slot, [0], make)


def _standardised(node: Node) -> Tensor:
    """The input of a norm, less its mean and over its deviation."""
    input, name = saved(node, "input"), kind(node)
    if name in BATCH_NORMS and not saved(node, "training"):
        mean = saved(node, "running_mean")
        eps = saved(node, "eps" if name.startswith("Native") else "epsilon")
        inverse = (saved(node, "running_var") + eps).rsqrt()
    else:
        mean, inverse = saved(node, "result1"), saved(node, "result2")
    if name in BATCH_NORMS:
        shape = (-1,) + (1,) * (input.dim() - 2)
        return (input - mean.view(shape)) * inverse.view(shape)
    if name == "NativeLayerNormBackward0":
        return (input - mean) * inverse
    grouped = input.reshape(*mean.shape, -1)
    return ((grouped - mean[..., None]) * inverse[..., None]).view(input.shape)


def _option(node: Node, slot: int) -> Option | None:
    name = kind(node)
    if name == "AddmmBackward0" and saved(node, "alpha") == saved(node, "beta") == 1 and slot != 1:
        return _matrix(node, slot, "mat1") if slot else _broadcast(node, slot)
    if name in ("MmBackward0", "MvBackward0") and slot == 1:
        return _matrix(node, slot, "self")
    if name == "ConvolutionBackward0" and slot:
        kernel = Option(slot, [0], partial(Kernel, node, slot))
        return kernel if slot == 1 else _broadcast(node, slot, by_channel=True)
    if name == "EmbeddingBackward0" and not saved(node, "scale_grad_by_freq"):
        return Option(slot, range(len(output_shape(node)) - 1), partial(Table, node, slot))
    if name in BATCH_NORMS or name in ("NativeLayerNormBackward0", "NativeGroupNormBackward0"):
        factor = partial(_standardised, node) if slot == 1 else None
        is_training = name in BATCH_NORMS and saved(node, "training")
        return _broadcast(node, slot, factor, "Layer" not in name, is_training) if slot else None
    if name in ("AddBackward0", "SubBackward0"):
        sign = -1 if name == "SubBackward0" else 1
        return _broadcast(node, slot, (lambda: sign * saved(node, "alpha")) if slot else None)
    if name == "MulBackward0":
        return _broadcast(node, slot, partial(saved, node, "self" if slot else "other"))
    if name == "ExpandBackward0":
        return _broadcast(node, slot)
    return None


def _layouts(shape: tuple[int, ...], axes: Collection[int], examples: int) -> Iterator[Layout]:
    """The places where the examples could be, likeliest first. A backward pass decides."""
    if 0 in axes and shape[0] % examples == 0:
        yield Layout(examples)
        if shape[0] > examples > 1:
            yield Layout(examples, interleaved=True)
    if 1 in axes and len(shape) > 2 and shape[1] == examples:
        yield Layout(examples, axis=1)


@dataclass(frozen=True)
class Site:
    node: Node
    options: list[Option]
    layouts: list[Layout]
    may_be_shared: bool  # no input is known to hold examples, so its output may hold none either


class Sites:
    """Where each parameter meets the examples, if ``rejected`` nodes are no such places.

    A node is *shared* if it is computed from parameters without meeting the examples. A parameter
    is *pooled* if some path from it to the outputs passes no site.
    """

    def __init__(self, graph: Graph, examples: int, rejected: Collection[Node] = ()) -> None:
        self.graph = graph
        self.sites: list[Site] = []
        shared: set[Node] = set()
        pooled = 0
        for node, inputs in graph.inputs.items():
            slots = [slot for slot, child in enumerate(inputs) if child in shared]
            is_plain = len(slots) == sum(child is not None for child in inputs)
            site = None
            if slots and node not in rejected:
                site = _site(node, slots, examples, is_plain)
            if site is not None:
                self.sites.append(site)
                slots = [s for s in slots if all(s != option.slot for option in site.options)]
            elif is_plain:
                shared.add(node)
                continue
            for slot in slots:
                pooled |= graph.below[inputs[slot]]
        for root in shared.intersection(graph.roots):
            pooled |= graph.below[root]
        self.pooled = set(members(pooled))

    def parameters_of(self, operand: Operand) -> list[int]:
        return members(self.graph.below[operand.source])

    def sole_parameter(self, operand: Operand) -> int | None:
        """The parameter whose entries this operand holds, each once, if that has no other use."""
        node, graph, may_repeat = operand.source, self.graph, False
        while graph.uses[node] == 1 and kind(node) in _PICKING:
            may_repeat |= kind(node) in _LOOKING_UP
            node = graph.inputs[node][0]
        if graph.uses[node] != 1 or node not in graph.parameter_at:
            return None
        if may_repeat:
            ones = node.variable.new_ones(operand.shape)
            source = GradientEdge(operand.source, operand.source_output)
            (counts,) = backward([source], [node.variable], [ones])
            if counts is None or (counts.to_dense() == 1).count_nonzero() != ones.numel():
                return None
        return graph.parameter_at[node]


def _site(node: Node, slots: list[int], examples: int, may_be_shared: bool) -> Site | None:
    candidates = [option for slot in slots if (option := _option(node, slot)) is not None]
    fitting = [
        (option, layouts)
        for option in candidates
        if (layouts := list(_layouts(output_shape(node), option.axes, examples)))
    ]
    if not fitting:
        return None
    layouts = fitting[0][1]
    options = [option for option, own in fitting if set(layouts) <= set(own)]
    return Site(node, options, layouts, may_be_shared)
