"""The frame for networks: solves in output space, and no matrix with a side of length ``D``."""

from dataclasses import dataclass
from functools import cached_property
from itertools import islice
from typing import Self

import torch
from torch import Tensor

from ..curvature.gauss_newton import WhitenedJacobian
from ..linalg.conjugate_gradients import ConjugateGradients
from ..objective.graph import backward, flattened
from ..per_example.norms import ExampleNorms
from ..support.memory import require, usable_bytes
from ..support.progress import progress
from ..support.randomness import generator_for
from .derivatives import Derivatives
from .errors import AssumptionError
from .frame import ResidualFrame
from .precision import epsilon, numerical_rank

_LARGEST_GRAM = 8000  # outputs; beyond them its eigenvectors take minutes
_MOST_ITERATIONS = 5000
# The error of a solve is judged by its last third, and by no fewer steps than these. Without a
# preconditioner it can rest for a few steps before it goes on.
_PRECONDITIONED_WINDOW, _PLAIN_WINDOW = 2, 10
# Newton's method is repeated, so each of its steps needs only two digits.
_NEWTON_RTOL = 0.01


@dataclass
class Memory:
    """What one point's solves pass on to the next."""

    rtol: float
    inverse: Tensor | None = None  # of the Gram matrix at an earlier point
    spent: int = 0  # products since that was formed
    solution: Tensor | None = None


class NetworkFrame(ResidualFrame):
    """At one point. The projector ``P v = v − Aᵀ (A Aᵀ)⁺ A v`` comes from conjugate gradients.

    Once they have cost as much as the Gram matrix ``A Aᵀ`` would, that is formed, and serves the
    next points as a preconditioner. Only isotropic and correlated noise need it afresh.
    """

    def __init__(self, derivatives: Derivatives, x: Tensor, memory: Memory) -> None:
        super().__init__(derivatives, x)
        self._memory, self.is_accurate, residual = memory, True, derivatives.residual
        with derivatives.objective._alone_at(x[0], higher_order=True) as loss:
            self._batches, self._findings = derivatives.batch_losses(loss), loss.findings
            self._roots = [[s.root for s in residual.by_batch[b.index]] for b in self._batches]
            pairs = zip(self._batches, self._roots, strict=True)
            self._blocks = [WhitenedJacobian(loss, batch, roots) for batch, roots in pairs]
            self._residual = torch.cat([residual.of(batch).detach() for batch in self._batches])

    def moved(self, points: Tensor) -> Self:
        return type(self)(self.derivatives, points, self._memory)

    def afresh(self, points: Tensor) -> Self:
        return self.moved(points)

    @property
    def paths_at_once(self) -> int:
        return 1

    @property
    def has_cheap_eigenvalues(self) -> bool:
        outputs = self.derivatives.outputs
        fits = 4 * outputs**2 * self.x.element_size() <= usable_bytes(self.x.device)
        return fits and outputs <= _LARGEST_GRAM

    def _apply(self, v: Tensor) -> Tensor:
        return torch.cat([block.apply(v) for block in self._blocks])

    def _transpose(self, c: Tensor) -> Tensor:
        pieces = c.split([sum(block.sizes) for block in self._blocks])
        terms = [block.transpose(piece) for block, piece in zip(self._blocks, pieces, strict=True)]
        return sum(terms[1:], terms[0])

    @cached_property
    def _decomposition(self) -> tuple[Tensor, Tensor]:
        outputs = self.derivatives.outputs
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
        rank, _ = numerical_rank(values, epsilon(values))
        values, axes = values[:rank], axes[:rank]
        self._memory.inverse, self._memory.spent = axes.T @ (axes / values[:, None]), 0
        return values, axes

    @property
    def eigenvalues(self) -> Tensor:
        return self._decomposition[0][None]

    @property
    def output_axes(self) -> Tensor:
        return self._decomposition[1][None]

    def coordinates(self, vectors: Tensor) -> Tensor:
        images = torch.stack([self._apply(v) for v in vectors[0]])
        return images @ self.output_axes.mT / self.eigenvalues.sqrt()[:, None]

    def normal(self, coordinates: Tensor) -> Tensor:
        outputs = coordinates / self.eigenvalues.sqrt()[:, None] @ self.output_axes
        return torch.stack([self._transpose(c) for c in outputs[0]])[None]

    def _solve(
        self, outputs: Tensor, start: Tensor | None, goal: float | None, budget: int
    ) -> tuple[Tensor, bool]:
        """``(A Aᵀ)⁺ outputs``, and whether its image under ``Aᵀ`` is within about ``goal``."""
        inverse, steps = self._memory.inverse, list[float]()
        solver = ConjugateGradients(
            lambda c: self._apply(self._transpose(c)), outputs, start, inverse
        )
        fewest = _PLAIN_WINDOW if inverse is None else _PRECONDITIONED_WINDOW
        for step in islice(solver, budget):
            steps.append(step)
            self._memory.spent += 1
            window = max(fewest, len(steps) // 3)
            allowed = _NEWTON_RTOL**2 * sum(steps) if goal is None else goal**2
            if len(steps) >= window and sum(steps[-window:]) <= allowed:
                return solver.solution, True
        return solver.solution, len(steps) < budget

    def _least_norm(self, outputs: Tensor, goal: float | None, is_warm: bool = False) -> Tensor:
        """``A⁺ outputs``, to within about ``goal``, or else as a step of Newton's method needs."""
        memory, converged = self._memory, False
        solution = memory.solution if is_warm else None
        if self.has_cheap_eigenvalues and "_decomposition" not in vars(self):
            budget = max(self.derivatives.outputs - memory.spent, 0)
            solution, converged = self._solve(outputs, solution, goal, budget)
            if not converged:
                self._decomposition  # noqa: B018
        if solution is None or not converged:
            solution, converged = self._solve(outputs, solution, goal, _MOST_ITERATIONS)
        self.is_accurate &= converged
        if is_warm:
            memory.solution = solution
        return self._transpose(solution)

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

    def residual(self, points: Tensor) -> Tensor:
        return (
            self._residual[None]
            if points is self.x
            else self.derivatives.residuals(points).detach()
        )

    def correction(self, points: Tensor) -> Tensor:
        residual = self.residual(points)[0]
        return (
            self._least_norm(residual, None)[None]
            if residual.isfinite().all()
            else points * torch.nan
        )

    def trace_slope(self) -> Tensor:
        """``‖A‖²`` is a sum of per-example norms."""
        total, generator = torch.zeros_like(self.x[0]), generator_for(self.x.device, "separation")
        for batch, roots in zip(self._batches, self._roots, strict=True):
            norms = ExampleNorms(batch, roots, self._findings, generator)
            for direction in norms.enumerated(create_graph=True):
                with torch.enable_grad():
                    total += flattened(backward([direction.sum()], batch.leaves), batch.leaves)
        return self.tangent(total[None, None], is_warm=True)[:, 0]
