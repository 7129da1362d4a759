"""Each example's gradient of a weight, as a pair of factors.

A layer applies its weight at some positions ``t`` of each example: one in an MLP, every token of
a sequence, every patch of an image. With ``aₜ`` the layer's input there, and ``δₜ`` the gradient at
its output, the gradient of that example is

    Σₜ δₜ aₜᵀ        a: (examples, groups, positions, fan_in)
                     δ: (examples, groups, positions, fan_out)

The graph has saved ``a``, and one backward pass of the whole batch gives ``δ``. Only a grouped
convolution has more than one group. For a bias or a scale the product is entry by entry.
"""

import math
from abc import ABC, abstractmethod
from collections.abc import Callable, Hashable, Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.autograd.graph import GradientEdge

from ..support.internals import Node, output_shape, saved

# Numbers in a temporary: near the cache's size on a CPU, and enough to fill a GPU.
_CPU_CHUNK, _ACCELERATOR_CHUNK = 2**20, 2**27
# Repeated tokens make the matrix of overlaps singular, so its diagonal is raised by this share.
_JITTER = 1e-9
# Where a patch has this many times as many entries as there are patches, as late in a ResNet, signs
# for the patches are far quicker to draw and to apply than signs for the kernel.
_SMALL_GRID = 4

# The most numbers of a weight's inputs that are kept from one probe to the next: 64 MiB.
_MOST_KEPT = 2**24

ALL = slice(None)
Signs = Callable[[Sequence[int]], Tensor]  # draws ±1 in a given shape


def chunk_size(device: torch.device) -> int:
    """The numbers that one temporary may hold."""
    return _CPU_CHUNK if device.type == "cpu" else _ACCELERATOR_CHUNK


def chunks(count: int, size_each: int, device: torch.device) -> Iterator[slice]:
    """Slices of ``count`` items of ``size_each`` numbers, so that each fills one temporary."""
    step = max(1, chunk_size(device) // max(size_each, 1))
    return (slice(start, start + step) for start in range(0, count, step))


def squared_norms(tensor: Tensor) -> Tensor:
    """From ``(n, ...)`` to ``(n,)``."""
    if tensor.dim() == 1 or tensor.requires_grad:
        return tensor.square().reshape(len(tensor), -1).sum(1)
    return torch.linalg.vector_norm(tensor, dim=tuple(range(1, tensor.dim()))).square()


def dots(left: Tensor, right: Tensor, count: int | None = None) -> Tensor:
    """The inner product of each row, or of each of ``count`` blocks of rows, with no temporary."""
    count = count or len(left)
    return (left.reshape(count, 1, -1) @ right.reshape(count, 1, -1).mT).view(-1)


@dataclass(frozen=True)
class Layout:
    """Where a tensor keeps its examples: along ``axis``, in blocks (0 0 1 1) or interleaved
    (0 1 0 1)."""

    examples: int
    axis: int = 0
    interleaved: bool = False

    def arrange(self, tensor: Tensor) -> Tensor:
        """A view with the examples in a new first dimension."""
        if self.interleaved:
            return tensor.unflatten(self.axis, (-1, self.examples)).movedim(self.axis + 1, 0)
        return tensor.unflatten(self.axis, (self.examples, -1)).movedim(self.axis, 0)

    def restore(self, arranged: Tensor) -> Tensor:
        """Undo ``arrange``."""
        return arranged.movedim(0, self.axis + self.interleaved).flatten(self.axis, self.axis + 1)

    def scale(self, tensor: Tensor, factors: Tensor) -> Tensor:
        """``tensor`` with each example multiplied by its entry of ``factors``."""
        arranged = self.arrange(tensor)
        return self.restore(arranged * factors.view(-1, *[1] * (arranged.dim() - 1)))


class Use(ABC):
    """One use of a weight: it enters the operation ``node`` as input number ``slot``.

    The weight, of the given ``shape``, is a parameter or is computed from parameters alone.
    ``source`` is its place in the graph. In all methods, ``delta`` is the gradient at the
    operation's output, as autograd returns it.
    """

    variant: Hashable = None  # the options that change the rule, each of which is checked once
    probes_apart = True  # whether ``probe`` gives each example signs of its own

    def __init__(self, node: Node, slot: int, layout: Layout) -> None:
        self.node, self.slot, self.layout = node, slot, layout
        self.source = GradientEdge(*node.next_functions[slot])
        self.shape = output_shape(*node.next_functions[slot])

    @abstractmethod
    def gradients(self, delta: Tensor, examples: slice = ALL) -> Tensor:
        """The gradient of each example, written out: ``(examples, *shape)``."""

    @abstractmethod
    def probe(self, like: Tensor, signs: Signs) -> Tensor:
        """A random change of the output, with the covariance that ±1 on the weight would give
        within each example. It broadcasts to ``like``, the output as arranged by example."""


class Broadcast(Use):
    """``output += weight * a``, with the weight broadcast: biases, scales, tables of positions.

    ``aligned_shape`` is the weight's shape with as many dimensions as the output. ``find_input``
    gives ``a``, which is 1 without it.
    """

    def __init__(
        self,
        node: Node,
        slot: int,
        layout: Layout,
        aligned_shape: Sequence[int],
        find_input: Callable[[], Tensor | float] | None = None,
        variant: Hashable = None,
    ) -> None:
        super().__init__(node, slot, layout)
        self._aligned_shape, self._find_input = tuple(aligned_shape), find_input
        self.variant = variant

    @cached_property
    def _input(self) -> Tensor | float:
        return 1.0 if self._find_input is None else self._find_input()

    def gradients(self, delta: Tensor, examples: slice = ALL) -> Tensor:
        terms = self.layout.arrange(delta)[examples]
        if isinstance(self._input, Tensor):
            terms = terms * self.layout.arrange(self._input.expand_as(delta))[examples]
        summed = terms.sum_to_size(len(terms), *self._aligned_shape).reshape(-1, *self.shape)
        if isinstance(self._input, Tensor) or self._input == 1:
            return summed
        return summed * self._input

    def probe(self, like: Tensor, signs: Signs) -> Tensor:
        probe = signs((len(like), *self._aligned_shape))
        if isinstance(self._input, Tensor):
            return probe * self.layout.arrange(self._input.expand(output_shape(self.node)))
        return probe if self._input == 1 else probe * self._input


class Weight(Use):
    """A matrix that is applied at ``positions`` places in each example. ``inputs`` and ``deltas``
    are its pair of factors."""

    positions: int
    fan_in: int
    fan_out: int
    groups = 1
    _is_input_major = True  # its entries lie as (groups, fan_in, fan_out), and not transposed

    def __init__(self, node: Node, slot: int, layout: Layout) -> None:
        super().__init__(node, slot, layout)
        if 0 in output_shape(node):
            raise NotImplementedError("A layer that gets no rows, as an idle expert, has no rule.")
        self._kept: dict[Hashable, Tensor] = {}

    @abstractmethod
    def inputs(self, examples: slice = ALL) -> Tensor:
        """``a``, of shape ``(examples, groups, positions, fan_in)``."""

    def deltas(self, delta: Tensor, examples: slice = ALL) -> Tensor:
        """``δ``, of shape ``(examples, groups, positions, fan_out)``."""
        return self.layout.arrange(delta)[examples].reshape(-1, 1, self.positions, self.fan_out)

    def overlaps(self, examples: slice) -> Tensor:
        """``aₜ · aₛ`` within each example and group: ``positions²`` numbers for each."""
        inputs = self.inputs(examples)
        return squared_norms(inputs.flatten(0, 1)) if self.positions == 1 else inputs @ inputs.mT

    def kept_inputs(self, examples: slice) -> Tensor:
        """``inputs``, which later probes reuse if they are small enough."""
        return self._reused(self.inputs, examples, self.fan_in)

    def kept_overlaps(self, examples: slice) -> Tensor:
        """Likewise for the ``overlaps``."""
        return self._reused(self.overlaps, examples, self.positions)

    def _reused(self, find: Callable[[slice], Tensor], examples: slice, width: int) -> Tensor:
        if (key := (find.__name__, examples.start, examples.stop)) in self._kept:
            return self._kept[key]
        found = find(examples)
        if self.keeps(width):
            self._kept[key] = found
        return found

    def keeps(self, width: int) -> bool:
        """Whether so many numbers for each position are few enough to be kept."""
        return self.layout.examples * self.groups * self.positions * width <= _MOST_KEPT

    def as_matrices(self, tensor: Tensor) -> Tensor:
        """From ``shape`` to ``(groups, fan_out, fan_in)``."""
        if self._is_input_major:
            return tensor.reshape(self.groups, self.fan_in, self.fan_out).mT
        return tensor.reshape(self.groups, self.fan_out, self.fan_in)

    def from_matrices(self, matrices: Tensor) -> Tensor:
        """From ``(..., groups, fan_out, fan_in)`` to ``(..., *shape)``."""
        ordered = matrices.mT if self._is_input_major else matrices
        return ordered.reshape(*matrices.shape[:-3], *self.shape)

    def gradients(self, delta: Tensor, examples: slice = ALL) -> Tensor:
        return self.from_matrices(self.deltas(delta, examples).mT @ self.inputs(examples))

    @cached_property
    def _root_of_overlaps(self) -> Tensor | None:
        """``F`` with ``F Fᵀ = a aᵀ``, if it is smaller than ``a``, so that it needs fewer signs."""
        if self.positions >= self.fan_in:
            return None
        inputs = self.inputs().detach()
        if self.positions == 1:
            return torch.linalg.vector_norm(inputs, dim=3, keepdim=True)
        if inputs.device.type == "mps":  # which has no float64
            return None
        wide = inputs.double()
        overlaps = wide @ wide.mT
        overlaps.diagonal(0, 2, 3).mul_(1 + _JITTER).add_(torch.finfo(overlaps.dtype).tiny)
        return torch.linalg.cholesky_ex(overlaps).L.to(inputs.dtype).contiguous()

    def _probe_rows(self, signs: Signs) -> Tensor:
        """A probe in the shape of ``δ``."""
        root = self._root_of_overlaps
        mixer = self.inputs().detach() if root is None else root
        drawn = signs((*mixer.shape[:2], mixer.shape[3], self.fan_out))
        return drawn * mixer if mixer.shape[2:] == (1, 1) else mixer @ drawn


class Matrix(Weight):
    """``input @ weight``, as in a linear layer."""

    def __init__(self, node: Node, slot: int, layout: Layout, input: Tensor) -> None:
        super().__init__(node, slot, layout)
        self.input = input.to_dense()
        self.positions = len(input) // layout.examples
        self.fan_in, self.fan_out = self.shape[0], math.prod(self.shape[1:])

    def inputs(self, examples: slice = ALL) -> Tensor:
        return self.layout.arrange(self.input)[examples, None]

    def probe(self, like: Tensor, signs: Signs) -> Tensor:
        return self.as_output(self._probe_rows(signs), like)

    def as_output(self, rows: Tensor, like: Tensor) -> Tensor:
        """From the shape of ``δ`` to that of the output, as arranged by example."""
        return rows.reshape(like.shape)

    def spread_of_inputs(self) -> Tensor:
        """``Σ (a − mean a)²`` over the whole batch: ``(groups, 1, fan_in)``."""
        return (self.input.detach().var(0, correction=0) * len(self.input))[None, None]


class Table(Weight):
    """``weight[tokens]``, as in an embedding: ``a`` is one-hot, and is kept as its indices."""

    def __init__(self, node: Node, slot: int, layout: Layout) -> None:
        super().__init__(node, slot, layout)
        self.indices = saved(node, "indices").long()
        self.tokens = layout.arrange(self.indices).reshape(layout.examples, -1)
        # "No padding" is saved as −1, read without its sign.
        padding = saved(node, "padding_idx")
        self._padding = self.variant = padding if padding < 2**62 else -1
        self.positions, (self.fan_in, self.fan_out) = self.tokens.shape[1], self.shape

    def _without_padding(self, rows: Tensor, examples: slice = ALL) -> Tensor:
        if self._padding < 0:
            return rows
        return rows * (self.tokens[examples] != self._padding)[..., None]

    def inputs(self, examples: slice = ALL) -> Tensor:
        """The indices, of shape ``(examples, 1, positions, 1)``."""
        return self.tokens[examples, None, :, None]

    def deltas(self, delta: Tensor, examples: slice = ALL) -> Tensor:
        return self._without_padding(super().deltas(delta, examples)[:, 0], examples)[:, None]

    def overlaps(self, examples: slice) -> Tensor:
        indices = self.inputs(examples)
        return indices == indices.mT

    def gradients(self, delta: Tensor, examples: slice = ALL) -> Tensor:
        tokens, rows = self.tokens[examples], self.deltas(delta, examples)
        offsets = torch.arange(len(tokens), device=tokens.device)[:, None] * self.fan_in
        total = rows.new_zeros(len(tokens) * self.fan_in, self.fan_out)
        total.index_add_(0, (tokens + offsets).flatten(), rows.flatten(0, 2))
        return total.view(-1, *self.shape)

    def probe(self, like: Tensor, signs: Signs) -> Tensor:
        rows = signs((*self.tokens.shape, self.fan_out)).flatten(0, 1)[self.first_places]
        return self._without_padding(rows).view(like.shape)

    @cached_property
    def first_places(self) -> Tensor:
        """For each example and position, the flat place at which that token first occurs there."""
        ordered, order = self.tokens.sort(stable=True)
        starts = torch.searchsorted(ordered.contiguous(), self.tokens.contiguous())
        offsets = torch.arange(len(order), device=order.device)[:, None] * self.positions
        return order.gather(1, starts) + offsets


class Kernel(Weight):
    """A convolution of any dimension: ``a`` holds the patches of the input. In a transposed one
    the roles are swapped, and ``δ`` holds the patches of the output."""

    def __init__(self, node: Node, slot: int, layout: Layout) -> None:
        super().__init__(node, slot, layout)
        self._input, self.groups = saved(node, "input"), saved(node, "groups")
        self._is_transposed = self._is_input_major = bool(saved(node, "transposed"))
        # One number stands for all axes.
        self._geometry = [
            (tuple(saved(node, name)) * len(self.shape))[: len(self.shape) - 2]
            for name in ("stride", "padding", "dilation")
        ]
        self.variant = *self._geometry, self._is_transposed, self.groups > 1
        unpatched = self._input.shape if self._is_transposed else output_shape(node)
        self._grid = tuple(unpatched[2:])
        self.positions = len(self._input) // layout.examples * math.prod(self._grid)
        sides = math.prod(self.shape[1:]), self.shape[0] // self.groups
        self.fan_in, self.fan_out = sides[::-1] if self._is_transposed else sides
        self.probes_apart = not self._is_transposed

    def _by_position(self, tensor: Tensor, examples: slice, as_patches: bool) -> Tensor:
        images = self.layout.arrange(tensor)[examples]
        if as_patches:
            strides, paddings, dilations = self._geometry
            if any(paddings):
                images = F.pad(images, [side for pad in reversed(paddings) for side in (pad, pad)])
            axes = zip(self.shape[2:], strides, dilations, self._grid, strict=True)
            for axis, (size, stride, dilation, length) in enumerate(axes, 3):
                windows = images.unfold(axis, (size - 1) * dilation + 1, stride)
                images = windows.narrow(axis, 0, length)[..., ::dilation]
        grid = range(3, 3 + len(self._grid))
        order = (0, 2, *range(grid.stop, images.dim()), 1, *grid)
        positions = images.shape[1] * math.prod(self._grid)
        return images.permute(order).reshape(len(images), self.groups, -1, positions).mT

    def spread_of_inputs(self) -> Tensor:
        """As for a ``Matrix``, where the batch counts as one example. Images are summed before they
        are cut into patches: first their deviations from the mean image, and then that."""
        variance, mean = torch.var_mean(self._input.detach(), 0, correction=0, keepdim=True)
        within, means = (self._by_position(each, ALL, True)[0] for each in (variance, mean))
        between = (means - means.mean(1, keepdim=True)).square()
        return (within + between).sum(1, keepdim=True) * len(self._input)

    def inputs(self, examples: slice = ALL) -> Tensor:
        return self._by_position(self._input, examples, as_patches=not self._is_transposed)

    def deltas(self, delta: Tensor, examples: slice = ALL) -> Tensor:
        return self._by_position(delta, examples, as_patches=self._is_transposed)

    def probe(self, like: Tensor, signs: Signs) -> Tensor:
        has_few_patches = _SMALL_GRID * self.positions <= self.fan_in
        if self.probes_apart and (len(like) > 1 or has_few_patches):
            return self.as_output(self._probe_rows(signs), like)
        return self.convolved(signs(self.shape), like)

    def as_output(self, rows: Tensor, like: Tensor) -> Tensor:
        """From the shape of ``δ`` to that of the output, as arranged by example."""
        return rows.unflatten(2, (like.shape[1], -1)).permute(0, 2, 1, 4, 3).reshape(like.shape)

    def convolved(self, kernel: Tensor, like: Tensor) -> Tensor:
        """The output with another ``kernel``, which all examples share."""
        stride, padding, dilation = self._geometry
        axes = zip(like.shape[3:], self._grid, self.shape[2:], *self._geometry, strict=True)
        output_padding = [
            out - (length - 1) * step + 2 * pad - gap * (size - 1) - 1 if self._is_transposed else 0
            for out, length, size, step, pad, gap in axes
        ]
        image = torch.convolution(
            self._input.detach(),
            kernel,
            None,
            stride,
            padding,
            dilation,
            self._is_transposed,
            output_padding,
            self.groups,
        )
        return self.layout.arrange(image)
