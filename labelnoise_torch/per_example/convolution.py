"""The rule for the kernel of a convolution."""

import math

import torch
import torch.nn.functional as F
from torch import Tensor

from ..support.internals import Node, output_shape, saved
from .operands import Layout, Signs, Weight


class Kernel(Weight):
    """A convolution of any dimension: a matrix applied to patches."""

    def __init__(self, node: Node, slot: int, layout: Layout) -> None:
        super().__init__(node, slot, layout)
        self._input, self.groups = saved(node, "input"), saved(node, "groups")
        self._is_transposed = bool(saved(node, "transposed"))
        # One number stands for all axes.
        self._geometry = [
            (tuple(saved(node, name)) * len(self.shape))[: len(self.shape) - 2]
            for name in ("stride", "padding", "dilation")
        ]
        self.variant = *self._geometry, self._is_transposed, self.groups > 1
        # Transposed, the patches come from the output and the single positions from the input.
        narrow = self._input.shape if self._is_transposed else output_shape(node)
        self._grid = tuple(narrow[2:])
        self.positions = len(self._input) // layout.examples * math.prod(self._grid)
        sides = math.prod(self.shape[1:]), self.shape[0] // self.groups
        self.fan_in, self.fan_out = sides[::-1] if self._is_transposed else sides
        self.probes_apart = not self._is_transposed

    def _columns(self, tensor: Tensor, examples: slice, as_patches: bool) -> Tensor:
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
        return images.permute(order).reshape(len(images), self.groups, -1, self.positions).mT

    def _inputs(self, examples: slice) -> Tensor:
        return self._columns(self._input, examples, not self._is_transposed)

    def _deltas(self, delta: Tensor, examples: slice) -> Tensor:
        return self._columns(delta, examples, self._is_transposed)

    def as_matrices(self, tensor: Tensor) -> Tensor:
        if self._is_transposed:
            return tensor.reshape(self.groups, self.fan_in, self.fan_out).mT
        return tensor.reshape(self.groups, self.fan_out, self.fan_in)

    def gradients(self, delta: Tensor, examples: slice) -> Tensor:
        product = self._deltas(delta, examples).mT @ self._inputs(examples)
        return (product.mT if self._is_transposed else product).reshape(-1, *self.shape)

    def probe(self, like: Tensor, signs: Signs) -> Tensor:
        if self.probes_apart and len(like) > 1:
            rows = self._probe_rows(signs).unflatten(2, (like.shape[1], -1))
            return rows.permute(0, 2, 1, 4, 3).reshape(like.shape)
        kernel, (stride, padding, dilation) = signs(self.shape), self._geometry
        axes = zip(like.shape[3:], self._grid, self.shape[2:], *self._geometry, strict=True)
        # What a transposed convolution adds on one side.
        extra = [
            (out - (length - 1) * step + 2 * pad - gap * (size - 1) - 1) * self._is_transposed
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
            extra,
            self.groups,
        )
        return self.layout.arrange(image)
