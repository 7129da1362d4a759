"""The frame for networks: solves in output space, and no matrix with a side of length ``D``."""

from dataclasses import dataclass
from functools import cached_property

import torch
from torch import Tensor

from ..curvature.evaluation import backward, flattened
from ..curvature.gauss_newton import WhitenedJacobian
from ..curvature.trace.example_norms import ExampleNorms
from ..support.memory import require, usable_bytes
from ..support.progress import progress
from ..support.randomness import generator_for
from .frame import Frame, numerical_rank
from .krylov import conjugate_gradients
from .landscape import AssumptionError, Landscape

_LARGEST_GRAM = 8000
_MOST_ITERATIONS = 5000


@dataclass
class _Memory:
    """What one point's solves pass on to the next."""

    rtol: float
    inverse: Tensor | None = None  # of the Gram matrix at an earlier point
    spent: int = 0  # products since that was formed
    solution: Tensor | None = None


class NetworkFrame(Frame):
    """At one point. The projector ``P v = v − Aᵀ (A Aᵀ)⁺ A v`` comes from conjugate gradients.

    Once they have cost as much as the Gram matrix ``A Aᵀ`` would, that is formed, and serves the
    next points as a preconditioner. Only isotropic and correlated noise need it afresh.
    """

    def __init__(self, landscape: Landscape, x: Tensor, memory: _Memory | float) -> None:
        super().__init__(landscape, x)
        self._memory = memory if isinstance(memory, _Memory) else _Memory(memory)
        self.is_accurate = True
        with landscape.loss.at(x[0], higher_order=True) as session:
            self._batches = landscape.evaluations(session)
            self._roots = [[t.root for t in landscape.targets[b.index]] for b in self._batches]
            pairs = zip(self._batches, self._roots, strict=True)
            self._blocks = [WhitenedJacobian(session, batch, roots) for batch, roots in pairs]
            self._residual = torch.cat(
                [landscape.batch_residual(b).detach() for b in self._batches]
            )

    def moved(self, points: Tensor) -> Frame:
        return NetworkFrame(self.landscape, points, self._memory)

    def _apply(self, v: Tensor) -> Tensor:
        return torch.cat([block.apply(v) for block in self._blocks])

    def _transpose(self, c: Tensor) -> Tensor:
        pieces = c.split([sum(block.sizes) for block in self._blocks])
        terms = [block.transpose(piece) for block, piece in zip(self._blocks, pieces, strict=True)]
        return sum(terms[1:], terms[0])

    @property
    def gram_fits(self) -> bool:
        outputs = self.landscape.outputs
        return 4 * outputs**2 * self.x.element_size() <= usable_bytes(self.x.device)

    @cached_property
    def _decomposition(self) -> tuple[Tensor, Tensor, float]:
        outputs = self.landscape.outputs
        require(
            4 * outputs**2,
            self.x,
            f"The Gram matrix of {outputs:,} outputs, which this noise needs,",
            "Use fewer examples, or plain label noise, which needs no such matrix.",
        )
        gram, start = self.x.new_empty(outputs, outputs), 0
        with progress("Gram matrix", outputs) as bar:
            for block in self._blocks:
                for column in torch.eye(sum(block.sizes)).to(self.x):
                    gram[start] = self._apply(block.transpose(column))
                    start += 1
                    bar.update()
        values, axes = torch.linalg.eigh(gram)
        values, axes = values.flip(0), axes.flip(1).T
        rank, gap = numerical_rank(values, torch.finfo(values.dtype).eps)
        values, axes = values[:rank], axes[:rank]
        self._memory.inverse, self._memory.spent = axes.T @ (axes / values[:, None]), 0
        return values, axes, gap

    @property
    def eigenvalues(self) -> Tensor:
        return self._decomposition[0][None]

    @property
    def output_axes(self) -> Tensor:
        return self._decomposition[1][None]

    @property
    def gap(self) -> float:
        return self._decomposition[2]

    def coordinates(self, vectors: Tensor) -> Tensor:
        images = torch.stack([self._apply(v) for v in vectors[0]])
        return images @ self.output_axes.mT / self.eigenvalues.sqrt()[:, None]

    def normal(self, coordinates: Tensor) -> Tensor:
        outputs = coordinates / self.eigenvalues.sqrt()[:, None] @ self.output_axes
        return torch.stack([self._transpose(c) for c in outputs[0]])[None]

    def _least_norm(self, outputs: Tensor, goal: float | None, is_warm: bool = False) -> Tensor:
        """``A⁺ outputs``, to within about ``goal``, or else to a hundredth."""
        memory, size = self._memory, self.landscape.outputs
        solution = memory.solution if is_warm else None
        may_form = size <= _LARGEST_GRAM and self.gram_fits
        while True:
            is_fresh = "_decomposition" in vars(self)
            budget = max(size - memory.spent, 0) if may_form and not is_fresh else _MOST_ITERATIONS
            solution, result, spent, converged = conjugate_gradients(
                self._transpose, self._apply, outputs, solution, memory.inverse, goal, budget
            )
            memory.spent += spent
            if converged or is_fresh or not may_form:
                break
            self._decomposition  # noqa: B018
        self.is_accurate &= converged
        if is_warm:
            memory.solution = solution
        return result

    def tangent(self, vectors: Tensor, is_warm: bool = False) -> Tensor:
        normals = [
            self._least_norm(self._apply(v), self._memory.rtol * v.norm().item(), is_warm)
            for v in vectors[0]
        ]
        if not self.is_accurate:
            raise AssumptionError(
                f"The projector did not converge in {_MOST_ITERATIONS} iterations: the Hessian "
                "has no clear spectral gap. Use fewer examples, or a wider network."
            )
        return vectors - torch.stack(normals)

    def label_drift(self) -> Tensor:
        return -0.25 * self.tangent(self.trace_gradient()[:, None], is_warm=True)[:, 0]

    def residual(self, points: Tensor) -> Tensor:
        return (
            self._residual[None] if points is self.x else self.landscape.residuals(points).detach()
        )

    def correction(self, points: Tensor) -> Tensor:
        residual = self.residual(points)[0]
        return (
            self._least_norm(residual, None)[None]
            if residual.isfinite().all()
            else points * torch.nan
        )

    def trace_gradient(self) -> Tensor:
        """On the manifold ``tr H = ‖A‖²``, a sum of per-example norms."""
        total, generator = torch.zeros_like(self.x[0]), generator_for(self.x.device, "separation")
        for batch, roots in zip(self._batches, self._roots, strict=True):
            for norms in ExampleNorms(batch, roots, generator).enumerated(create_graph=True):
                with torch.enable_grad():
                    total += flattened(backward([norms.sum()], batch.leaves), batch.leaves)
        return total[None]
