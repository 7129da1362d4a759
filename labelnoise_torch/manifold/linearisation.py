"""The Jacobian ``A = ∂ρ`` of the residual at one point, without forming it.

``A`` has the shape ``(M, D)``, and ``S`` is a positive diagonal of ``scales``, of shape ``(D,)``.
Passes over the batches give the products with ``A`` and ``Aᵀ``, the diagonal of ``Aᵀ A`` with its
derivatives, and the Gram matrix ``A S Aᵀ`` of shape ``(M, M)``.
"""

import math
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
from ..per_example import ExampleJacobian, ExampleNorms, ExamplePasses, ExampleSquares
from ..support.devices import differentiable_kernels
from ..support.graph import backward, flattened
from ..support.progress import progress
from ..support.randomness import generator_for, normal, signs
from ..support.rounding import epsilon
from .assumptions import SPECTRUM_NOISE
from .derivatives import Derivatives
from .gram import factored_gram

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

    def solved(self, gradient: Tensor) -> Tensor:
        return self._root.solved(gradient.to(self.weights.dtype))


@dataclass(frozen=True)
class _Block:
    """The rows of ``A`` that one batch brings."""

    batch: BatchLoss
    roots: Sequence[Root]
    jacobian: WhitenedJacobian
    rows: slice


class Linearisation:
    """``A`` at the point ``x``, of shape ``(D,)``.

    The graphs of the batches are kept if they are small, and otherwise built for each pass. The
    passes run in ``dtype``. What goes in and comes out has the precision of ``x``.
    """

    def __init__(
        self, derivatives: Derivatives, x: Tensor, dtype: torch.dtype | None = None
    ) -> None:
        self.derivatives, self.x, self.dtype = derivatives, x, dtype or x.dtype
        self._held = list(self._fresh(0)) if derivatives.holds_all_batches else None

    def _fresh(self, skipped: int) -> Iterator[_Block]:
        residual = self.derivatives.residual
        for loss, batch in self.derivatives.each_batch(self.x.to(self.dtype), skipped):
            roots = [_CastRoot(s.root, self.dtype) for s in residual.by_batch[batch.index]]
            jacobian = WhitenedJacobian(loss, batch, roots)
            yield _Block(batch, roots, jacobian, residual.rows[batch.index])

    def _blocks(self, skipped: int = 0) -> Iterator[_Block]:
        return self._fresh(skipped) if self._held is None else iter(self._held[skipped:])

    def _passes(self, kind: type[P], block: _Block) -> P:
        generator = generator_for(self.x.device, "separation")
        return kind(block.batch, block.roots, self.derivatives.objective.checks, generator)

    def precise(self) -> "Linearisation":
        """With its passes in the precision of ``x``."""
        return self if self.dtype == self.x.dtype else Linearisation(self.derivatives, self.x)

    @cached_property
    def residual(self) -> Tensor:
        """``ρ``, which is a small difference, and so never computed in a lower precision."""
        if self.dtype != self.x.dtype:
            return self.derivatives.residuals(self.x[None])[0]
        of = self.derivatives.residual.of
        return torch.cat([of(block.batch).detach() for block in self._blocks()])

    def apply(self, v: Tensor) -> Tensor:
        """``A v``."""
        v = v.to(self.dtype)
        return torch.cat([block.jacobian.apply(v) for block in self._blocks()]).to(self.x.dtype)

    def _pulled_back(self, c: Tensor) -> Tensor:
        terms = (block.jacobian.transpose(c[block.rows]) for block in self._blocks())
        total = next(terms)
        for term in terms:
            total += term
        return total

    def transpose(self, c: Tensor) -> Tensor:
        """``Aᵀ c``."""
        return self._pulled_back(c).to(self.x.dtype)

    def gram_operator(self, scales: Tensor | None) -> Product:
        """The product with ``A S Aᵀ``."""
        if scales is None:
            return lambda c: self.apply(self._pulled_back(c))
        own = scales.to(self.dtype)
        return lambda c: self.apply(self._pulled_back(c).mul_(own))

    def exact_gram(self, scales: Tensor | None) -> Tensor:
        """``A S Aᵀ``, checked against one product."""
        x, precise = self.x, self.precise()
        gram, _ = precise.rough_gram(scales, x.dtype)
        probe = normal(gram.shape[:1], x, generator_for(x.device, "gram"))
        truth = precise.gram_operator(scales)(probe)
        if (gram @ probe - truth).norm() <= epsilon(x, SPECTRUM_NOISE) * truth.norm():
            return gram
        return precise._gram_by_columns(scales)

    def rough_gram(self, scales: Tensor | None, dtype: torch.dtype) -> tuple[Tensor, float]:
        """``A S Aᵀ`` for a preconditioner, and the flops that it took. Scales that vary within a
        weight matrix are only approximated."""
        with differentiable_kernels(self.x.device, False):
            factored = self.factored_gram(scales, dtype)
        return factored or (self._gram_by_columns(scales), math.inf)

    def _gram_by_columns(self, scales: Tensor | None) -> Tensor:
        outputs, product = self.derivatives.outputs, self.gram_operator(scales)
        matrix = self.x.new_zeros(outputs, outputs).fill_diagonal_(1)
        with progress("Gram matrix", outputs) as bar:
            for row in matrix:
                row.copy_(product(row))
                bar.update()
        return matrix

    def factored_gram(
        self, scales: Tensor | None, dtype: torch.dtype
    ) -> tuple[Tensor, float] | None:
        """``rough_gram`` from the factors of the layers, or ``None`` if they do not give it."""
        derivatives, split = self.derivatives, self.derivatives.objective.state.split
        return factored_gram(
            self.x.new_zeros(derivatives.outputs, derivatives.outputs, dtype=dtype),
            list(derivatives.residual.rows.values()),
            lambda skipped: (self._passes(ExampleJacobian, b) for b in self._blocks(skipped)),
            None if scales is None else split(scales.to(self.dtype)),
        )

    @torch.enable_grad()
    def trace_gradient(self, scales: Tensor | None) -> Tensor:
        """``∇ tr(A S Aᵀ)`` with ``S`` held fixed: that of a sum of per-example norms."""
        weights = None
        if scales is not None:
            pieces = self.derivatives.objective.state.split(scales)
            lowest, weights = torch.stack([torch.stack(p.aminmax()) for p in pieces]).T
            if not torch.equal(lowest, weights):  # norms need one scale for each parameter
                return self.diagonal_slopes(scales, scales.new_empty(0, 0, len(scales)))[0]
        total = torch.zeros_like(self.x)
        for block in self._blocks():
            norms = self._passes(ExampleNorms, block).enumerated(create_graph=True)
            # Directions share the way back through the forward pass, as far as memory allows.
            while group := list(islice(norms, self.derivatives.chunk(1))):
                sums = torch.stack(group).sum((0, 1, 3))
                trace = sums.sum() if weights is None else sums @ weights.to(sums)
                total += flattened(backward([trace], block.batch.leaves), block.batch.leaves)
        return total

    def _squares(self, block: _Block, create_graph: bool) -> Iterator[Tensor]:
        """Flat terms that add up to the block's part of the diagonal."""
        leaves = block.batch.leaves
        for squares in self._passes(ExampleSquares, block).enumerated(create_graph=create_graph):
            yield flattened([squares.get(place) for place in range(len(leaves))], leaves)

    def diagonal(self) -> Tensor:
        """The diagonal of ``Aᵀ A``."""
        total = torch.zeros_like(self.x)
        for block in self._blocks():
            for squares in self._squares(block, create_graph=False):
                total += squares
        return total

    @torch.enable_grad()
    def diagonal_slopes(self, scales: Tensor, groups: Tensor) -> tuple[Tensor, Tensor]:
        """Two derivatives of ``d``, the diagonal of ``Aᵀ A``, which Adam's drift needs.

        The first is ``∇(scales · d)``. The second, of shape ``(g, D)``, is ``Σ δ ∘ ∂d[δ]`` over
        the vectors ``δ`` in each of the ``groups``, which have the shape ``(g, j, D)``.
        """
        gradient, sums = torch.zeros_like(self.x), groups.new_zeros(len(groups), len(self.x))
        for block in self._blocks():
            leaves = block.batch.leaves
            for squares in self._squares(block, create_graph=True):
                # The gradient is linear in the scales, and its derivative in them is ∂d.
                handle = scales.detach().to(self.dtype).requires_grad_()
                slope = flattened(backward([squares], leaves, [handle], bool(len(groups))), leaves)
                gradient += slope.detach()
                for total, group in zip(sums, groups, strict=True):
                    total += self._along_themselves(slope, handle, group.to(self.dtype))
        return gradient, sums

    def _along_themselves(self, slope: Tensor, handle: Tensor, vectors: Tensor) -> Tensor:
        """``Σ δ ∘ ∂d[δ]`` over the rows ``δ`` of ``vectors``."""

        def term(vector: Tensor) -> Tensor:
            (change,) = backward([slope], [handle], [vector])
            return vector * (0 if change is None else change)

        size = self.derivatives.chunk(1) if self.derivatives.is_small else 1
        if size == 1:
            return sum(map(term, vectors[1:]), term(vectors[0]))
        return torch.func.vmap(term, chunk_size=size)(vectors).sum(0)

    @torch.enable_grad()
    def sensitivities(self, scales: Tensor, probes: int, generator: torch.Generator) -> Tensor:
        """How much ``A`` changes with each weight: an estimate of ``‖(∂A/∂xᵢ) √S‖²``."""
        total, root = torch.zeros_like(self.x), scales.sqrt().to(self.dtype)
        for block in self._blocks():
            leaves, outputs = block.batch.leaves, block.batch.outputs
            for _ in range(probes):
                mixes = [each.apply(signs(each.shape, root, generator)) for each in block.roots]
                pulled = flattened(backward(outputs, leaves, mixes, create_graph=True), leaves)
                change = backward([pulled], leaves, [root * signs(root.shape, root, generator)])
                total += flattened(change, leaves).square()
        return total / probes
