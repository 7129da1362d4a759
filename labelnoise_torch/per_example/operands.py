"""Per-example gradients of one operand of one operation, from the gradient at its output.

An operand is a parameter, or something computed from parameters alone.
"""

import math
from abc import ABC, abstractmethod
from collections.abc import Callable, Hashable, Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property

import torch
from torch import Tensor

from ..support.internals import Node, output_shape, saved

# Numbers in a temporary: near the cache's size on a CPU, and enough to fill a GPU.
_CHUNK = {"cpu": 2**20}
_DEFAULT_CHUNK = 2**27
_KEPT_PATCHES = 2**24
_JITTER = 1e-9  # repeated tokens make a Gram matrix singular

Signs = Callable[[Sequence[int]], Tensor]  # draws ±1 in a given shape


def chunks(examples: int, size_each: int, device: torch.device) -> Iterator[slice]:
    step = max(1, _CHUNK.get(device.type, _DEFAULT_CHUNK) // max(size_each, 1))
    return (slice(start, start + step) for start in range(0, examples, step))


def squared_norms(tensor: Tensor) -> Tensor:
    """One for each index of the first dimension."""
    if tensor.dim() == 1 or tensor.requires_grad:
        return tensor.square().reshape(len(tensor), -1).sum(1)
    return torch.linalg.vector_norm(tensor, dim=tuple(range(1, tensor.dim()))).square()


@dataclass(frozen=True)
class Layout:
    """Where a tensor keeps its examples: along ``axis``, in blocks or taking turns."""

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


class Operand(ABC):
    """The operand that enters ``node`` as its input number ``slot``."""

    variant: Hashable = None  # what else decides how the rule computes
    probes_apart = True  # whether each example gets a probe of its own

    def __init__(self, node: Node, slot: int, layout: Layout) -> None:
        self.node, self.slot, self.layout = node, slot, layout
        self.source, self.source_output = node.next_functions[slot]
        self.shape = output_shape(self.source, self.source_output)

    @abstractmethod
    def gradients(self, delta: Tensor, examples: slice) -> Tensor:
        """The gradient of each example, given the gradient ``delta`` at the output."""

    @abstractmethod
    def probe(self, like: Tensor, signs: Signs) -> Tensor:
        """A random change of the output. Within an example, it has the covariance that ±1 on the
        operand gives. It broadcasts to ``like``, which is the output as arranged by example."""

    def norms(self, delta: Tensor) -> Tensor:
        return squared_norms(self.gradients(delta, slice(None)))


class Broadcast(Operand):
    """Added to the output, perhaps times a factor: biases, scales, tokens, position tables."""

    def __init__(
        self,
        node: Node,
        slot: int,
        layout: Layout,
        aligned_shape: Sequence[int],
        factor: Callable[[], Tensor | float] | None = None,
        variant: Hashable = None,
    ) -> None:
        super().__init__(node, slot, layout)
        self._aligned_shape, self._make_factor, self.variant = tuple(aligned_shape), factor, variant

    @cached_property
    def _factor(self) -> Tensor | float:
        return 1.0 if self._make_factor is None else self._make_factor()

    def gradients(self, delta: Tensor, examples: slice) -> Tensor:
        picked = self.layout.arrange(delta)[examples]
        if isinstance(self._factor, Tensor):
            picked = picked * self.layout.arrange(self._factor.expand_as(delta))[examples]
        summed = picked.sum_to_size(len(picked), *self._aligned_shape).reshape(-1, *self.shape)
        return (
            summed
            if isinstance(self._factor, Tensor) or self._factor == 1
            else summed * self._factor
        )

    def probe(self, like: Tensor, signs: Signs) -> Tensor:
        probe = signs((len(like), *self._aligned_shape))
        if not isinstance(self._factor, Tensor):
            return probe if self._factor == 1 else probe * self._factor
        return probe * self.layout.arrange(self._factor.expand(output_shape(self.node)))


class Weight(Operand):
    """A matrix applied at ``positions`` places in each example.

    Its gradient is ``Σₜ aₜ δₜᵀ``, whose squared norm is also ``Σₜₛ (aₜ·aₛ)(δₜ·δₛ)``. With few
    positions the second form is cheaper, and no gradient is ever formed.
    """

    positions: int
    fan_in: int
    fan_out: int
    groups = 1

    def __init__(self, node: Node, slot: int, layout: Layout) -> None:
        super().__init__(node, slot, layout)
        self._kept: dict[int, Tensor] = {}

    @abstractmethod
    def _inputs(self, examples: slice) -> Tensor:
        """``a``, of shape ``(examples, groups, positions, fan_in)``."""

    def _deltas(self, delta: Tensor, examples: slice) -> Tensor:
        return self.layout.arrange(delta)[examples].reshape(-1, 1, self.positions, self.fan_out)

    def output_rows(self, delta: Tensor) -> Tensor:
        """``δ``, of shape ``(examples, groups, positions, fan_out)``."""
        return self._deltas(delta, slice(None))

    def as_matrices(self, tensor: Tensor) -> Tensor:
        """From the shape of the operand to ``(groups, fan_out, fan_in)``."""
        return tensor.reshape(1, self.fan_in, self.fan_out).mT

    def _gram(self, examples: slice) -> Tensor:
        inputs = self._inputs(examples)
        return squared_norms(inputs.flatten(0, 1)) if self.positions == 1 else inputs @ inputs.mT

    @property
    def _uses_gram(self) -> bool:
        # The inputs' Gram matrix is reused by every probe, so it counts for less.
        return self.positions * (self.fan_out + self.fan_in / 3) < self.fan_in * self.fan_out

    def norms(self, delta: Tensor) -> Tensor:
        count, positions, uses_gram = self.layout.examples, self.positions, self._uses_gram
        made = positions**2 if uses_gram else self.fan_in * self.fan_out
        kept_size = count * self.groups * positions * (positions if uses_gram else self.fan_in)
        results = []
        for examples in chunks(count, self.groups * made, delta.device):
            left = self._kept.get(examples.start)
            if left is None:
                left = self._gram(examples) if uses_gram else self._inputs(examples)
            if kept_size <= _KEPT_PATCHES:
                self._kept[examples.start] = left
            right = self._deltas(delta, examples)
            if not uses_gram:
                # On patches, the transpose of this product takes up to three times as long.
                results.append(squared_norms(left.mT @ right))
            elif positions == 1:
                own = squared_norms(right.flatten(0, 1))
                results.append((left.flatten() * own).view(len(right), -1).sum(1))
            else:
                results.append((right @ right.mT * left).sum((1, 2, 3)))
        return results[0] if len(results) == 1 else torch.cat(results)

    @cached_property
    def _gram_root(self) -> Tensor | None:
        """``F`` with ``F Fᵀ = a aᵀ``, if it is the smaller, so that a probe takes fewer signs."""
        if self.positions >= self.fan_in:
            return None
        inputs = self._inputs(slice(None)).detach()
        if self.positions == 1:
            return torch.linalg.vector_norm(inputs, dim=3, keepdim=True)
        if inputs.device.type == "mps":  # which has no float64
            return None
        wide = inputs.double()
        gram = wide @ wide.mT
        gram.diagonal(0, 2, 3).mul_(1 + _JITTER).add_(torch.finfo(gram.dtype).tiny)
        return torch.linalg.cholesky_ex(gram).L.to(inputs.dtype).contiguous()

    def _probe_rows(self, signs: Signs) -> Tensor:
        """In the shape of ``_deltas``."""
        mixer = self._inputs(slice(None)).detach() if self._gram_root is None else self._gram_root
        drawn = signs((*mixer.shape[:2], mixer.shape[3], self.fan_out))
        return drawn * mixer if mixer.shape[2:] == (1, 1) else mixer @ drawn


class Matrix(Weight):
    """``inputs @ operand``."""

    def __init__(self, node: Node, slot: int, layout: Layout, inputs: Tensor) -> None:
        super().__init__(node, slot, layout)
        self.inputs = inputs.to_dense()
        self.positions = len(inputs) // layout.examples
        self.fan_in, self.fan_out = self.shape[0], math.prod(self.shape[1:])

    def _inputs(self, examples: slice) -> Tensor:
        return self.layout.arrange(self.inputs)[examples, None]

    def factors(self, delta: Tensor) -> tuple[Tensor, Tensor]:
        """``a`` and ``δ``, for each example and position."""
        return self._inputs(slice(None))[:, 0], self._deltas(delta, slice(None))[:, 0]

    def gradients(self, delta: Tensor, examples: slice) -> Tensor:
        # Formed transposed, which is how a Linear stores it.
        transposed = self._deltas(delta, examples).mT @ self._inputs(examples)
        return transposed.mT.reshape(-1, *self.shape)

    def probe(self, like: Tensor, signs: Signs) -> Tensor:
        return self._probe_rows(signs).reshape(like.shape)


class Table(Weight):
    """``operand[indices]``: a matrix applied to one-hot rows."""

    def __init__(self, node: Node, slot: int, layout: Layout) -> None:
        super().__init__(node, slot, layout)
        self._indices = saved(node, "indices").long()
        self.tokens = layout.arrange(self._indices).reshape(layout.examples, -1)
        # "No padding" is saved as −1, read without its sign.
        padding = saved(node, "padding_idx")
        self._padding = self.variant = padding if padding < 2**62 else -1
        self.positions, (self.fan_in, self.fan_out) = self.tokens.shape[1], self.shape

    def _inputs(self, examples: slice) -> Tensor:
        """The indices, which stand for the one-hot rows."""
        return self.tokens[examples, None, :, None]

    def _gram(self, examples: slice) -> Tensor:
        indices = self._inputs(examples)
        return (indices == indices.mT) & (indices != self._padding)

    def norms(self, delta: Tensor) -> Tensor:
        if self._uses_gram:
            return super().norms(delta)
        slices = chunks(self.layout.examples, self.fan_in * self.fan_out, delta.device)
        return torch.cat([squared_norms(self.gradients(delta, each)) for each in slices])

    @property
    def _uses_gram(self) -> bool:
        return self.positions**2 < 16 * self.fan_in

    def factors(self, delta: Tensor, examples: slice = slice(None)) -> tuple[Tensor, Tensor]:
        """The index and the gradient of that row, for each example and position."""
        indices = self.tokens[examples]
        return indices, self._deltas(delta, examples)[:, 0] * (indices != self._padding)[..., None]

    def output_rows(self, delta: Tensor) -> Tensor:
        return self.factors(delta)[1][:, None]

    def gradients(self, delta: Tensor, examples: slice) -> Tensor:
        indices, rows = self.factors(delta, examples)
        offsets = torch.arange(len(indices), device=indices.device)[:, None] * self.fan_in
        total = rows.new_zeros(len(indices) * self.fan_in, self.fan_out)
        total.index_add_(0, (indices + offsets).flatten(), rows.flatten(0, 1))
        return total.view(-1, *self.shape)

    def probe(self, like: Tensor, signs: Signs) -> Tensor:
        rows = signs((*self.tokens.shape, self.fan_out)).flatten(0, 1)[self.first_places]
        return (rows * (self.tokens != self._padding)[..., None]).view(like.shape)

    @cached_property
    def first_places(self) -> Tensor:
        """For each example and position, the flat place at which that token first occurs there."""
        ordered, order = self.tokens.sort(stable=True)
        starts = torch.searchsorted(ordered.contiguous(), self.tokens.contiguous())
        offsets = torch.arange(len(order), device=order.device)[:, None] * self.positions
        return order.gather(1, starts) + offsets
