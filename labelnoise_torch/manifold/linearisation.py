"""The Jacobian ``A`` of the residual at one point, as products and passes over the batches."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property
from itertools import islice
from typing import Any, TypeVar

import torch
from torch import Tensor

from ..curvature import WhitenedJacobian
from ..linalg.vectors import Product
from ..losses import Root
from ..objective import BatchLoss
from ..per_example import ExampleNorms, ExamplePasses, ExampleSquares
from ..support.graph import backward, flattened
from ..support.randomness import generator_for, signs
from .derivatives import Derivatives

P = TypeVar("P", bound=ExamplePasses[Any])


class _CastRoot:
    """A root of a higher precision, for a pass in ``dtype``."""

    is_whole, concave = True, None

    def __init__(self, root: Root, dtype: torch.dtype) -> None:
        self._root, self._dtype = root, dtype
        self.shape, self.weights = root.shape, root.weights

    def concentrated(self) -> Root:
        return self

    def apply(self, vector: Tensor) -> Tensor:
        return self._root.apply(vector.to(self.weights.dtype)).to(self._dtype)

    def transpose(self, outputs: Tensor) -> Tensor:
        return self._root.transpose(outputs.to(self.weights.dtype))


@dataclass(frozen=True)
class Block:
    """The rows of ``A`` that one batch brings."""

    batch: BatchLoss
    roots: Sequence[Root]
    jacobian: WhitenedJacobian
    rows: slice


class Linearisation:
    """The graphs of the batches are kept if they are small, and otherwise built for each pass.

    The passes run in ``dtype``. What goes in and comes out has the precision of ``x``.
    """

    def __init__(
        self, derivatives: Derivatives, x: Tensor, dtype: torch.dtype | None = None
    ) -> None:
        self.derivatives, self.x, self.dtype = derivatives, x, dtype or x.dtype
        self._held = list(self._fresh(0)) if derivatives.holds_all_batches else None

    def _fresh(self, skipped: int) -> Iterator[Block]:
        residual = self.derivatives.residual
        for loss, batch in self.derivatives.each_batch(self.x.to(self.dtype), skipped):
            roots = [_CastRoot(s.root, self.dtype) for s in residual.by_batch[batch.index]]
            jacobian = WhitenedJacobian(loss, batch, roots)
            yield Block(batch, roots, jacobian, residual.rows[batch.index])

    def blocks(self, skipped: int = 0) -> Iterator[Block]:
        return self._fresh(skipped) if self._held is None else iter(self._held[skipped:])

    def passes(self, kind: type[P], block: Block) -> P:
        generator = generator_for(self.x.device, "separation")
        return kind(block.batch, block.roots, self.derivatives.objective.checks, generator)

    @cached_property
    def residual(self) -> Tensor:
        if self.dtype != self.x.dtype:
            return self.derivatives.residuals(self.x[None])[0]
        of = self.derivatives.residual.of
        return torch.cat([of(block.batch).detach() for block in self.blocks()])

    def apply(self, v: Tensor) -> Tensor:
        v = v.to(self.dtype)
        return torch.cat([block.jacobian.apply(v) for block in self.blocks()]).to(self.x.dtype)

    def _pulled_back(self, c: Tensor) -> Tensor:
        terms = (block.jacobian.transpose(c[block.rows]) for block in self.blocks())
        total = next(terms)
        for term in terms:
            total += term
        return total

    def transpose(self, c: Tensor) -> Tensor:
        return self._pulled_back(c).to(self.x.dtype)

    def gram_operator(self, scales: Tensor | None) -> Product:
        """``A S Aᵀ``."""
        if scales is None:
            return lambda c: self.apply(self._pulled_back(c))
        own = scales.to(self.dtype)
        return lambda c: self.apply(self._pulled_back(c).mul_(own))

    @torch.enable_grad()
    def trace_gradient(self, scales: Tensor | None) -> Tensor:
        """``∇ tr(A S Aᵀ)`` with ``S`` held fixed: a sum of per-example norms."""
        weights = None
        if scales is not None:
            pieces = self.derivatives.objective.state.split(scales)
            lowest, weights = torch.stack([torch.stack(p.aminmax()) for p in pieces]).T
            if not torch.equal(lowest, weights):
                return self.diagonal_slopes(scales, scales.new_empty(0, 0, len(scales)))[0]
        total = torch.zeros_like(self.x)
        for block in self.blocks():
            norms = self.passes(ExampleNorms, block).enumerated(create_graph=True)
            # Directions share the way back through the forward pass, as far as memory allows.
            while group := list(islice(norms, self.derivatives.chunk(1))):
                sums = torch.stack(group).sum((0, 2))
                value, leaves = (
                    sums.sum() if weights is None else sums @ weights.to(sums),
                    block.batch.leaves,
                )
                total += flattened(backward([value], leaves), leaves)
        return total

    def _squares(self, block: Block, create_graph: bool) -> Iterator[Tensor]:
        leaves = block.batch.leaves
        for squares in self.passes(ExampleSquares, block).enumerated(create_graph=create_graph):
            yield flattened([squares.get(place) for place in range(len(leaves))], leaves)

    def diagonal(self) -> Tensor:
        """That of ``Aᵀ A``."""
        total = torch.zeros_like(self.x)
        for block in self.blocks():
            for squares in self._squares(block, create_graph=False):
                total += squares
        return total

    @torch.enable_grad()
    def diagonal_slopes(self, scales: Tensor, groups: Tensor) -> tuple[Tensor, Tensor]:
        """With ``d`` the diagonal of ``Aᵀ A``: ``∇(scales · d)``, and ``Σ δ ∘ ∂d[δ]`` over the
        vectors ``δ`` in each of the ``groups``."""
        gradient, sums = torch.zeros_like(self.x), groups.new_zeros(len(groups), len(self.x))
        for block in self.blocks():
            leaves = block.batch.leaves
            for squares in self._squares(block, create_graph=True):
                # The gradient is linear in the scales, and its derivative in them is ∂d.
                handle = scales.detach().to(self.dtype).requires_grad_()
                slope = flattened(backward([squares], leaves, [handle], bool(len(groups))), leaves)
                gradient += slope.detach()
                for total, group in zip(sums, groups, strict=True):
                    total += self._along_themselves(slope, handle, group.to(self.dtype))
        return gradient, sums

    @torch.enable_grad()
    def bends(self, scales: Tensor, probes: int, generator: torch.Generator) -> Tensor:
        """For each parameter, an estimate of ``‖∂A √S‖²`` with ``∂`` along that parameter."""
        total, root = torch.zeros_like(self.x), scales.sqrt().to(self.dtype)
        for block in self.blocks():
            leaves, outputs = block.batch.leaves, block.batch.outputs
            for _ in range(probes):
                mixes = [each.apply(signs(each.shape, root, generator)) for each in block.roots]
                pulled = flattened(backward(outputs, leaves, mixes, create_graph=True), leaves)
                change = backward([pulled], leaves, [root * signs(root.shape, root, generator)])
                total += flattened(change, leaves).square()
        return total / probes

    def _along_themselves(self, slope: Tensor, handle: Tensor, vectors: Tensor) -> Tensor:
        def term(vector: Tensor) -> Tensor:
            (change,) = backward([slope], [handle], [vector])
            return vector * (0 if change is None else change)

        size = self.derivatives.chunk(1) if self.derivatives.is_small else 1
        if size == 1:
            return sum(map(term, vectors[1:]), term(vectors[0]))
        return torch.func.vmap(term, chunk_size=size)(vectors).sum(0)
