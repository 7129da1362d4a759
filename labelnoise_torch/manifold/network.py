"""The frame for networks: solves in output space, and no matrix with a side of length ``D``."""

import warnings
from collections.abc import Hashable
from functools import cached_property
from itertools import islice
from typing import Self

import torch
from torch import Tensor

from ..linalg.cholesky import shifted_cholesky
from ..linalg.conjugate_gradients import ConjugateGradients
from ..linalg.lanczos import largest_eigenpairs
from ..support.memory import require, usable_bytes
from ..support.randomness import generator_for, normal
from .derivatives import Derivatives
from .errors import AssumptionError, NoGapError
from .frame import ResidualFrame, require_gap
from .gram import exact_gram
from .linearisation import Linearisation
from .precision import MINIMUM_GAP, SPECTRUM_NOISE, epsilon, numerical_rank
from .solver import MOST_ITERATIONS, Solver

# Outputs. Beyond the first the eigenvectors of the Gram matrix take minutes, and beyond the second
# its Cholesky factor does.
_LARGEST_SPECTRUM, _LARGEST_GRAM = 8000, 16000
_GRAM_COPIES = 4
_NEWTON_SHARE = 0.05  # the error of a step of Newton's method, which is repeated anyway
_GAP_ITERATIONS, _GAP_ROUND = 1000, 10
_TOP_RTOL, _TOP_BUDGET = 0.05, 30


def has_room_for_gram(outputs: int, like: Tensor) -> bool:
    fits = _GRAM_COPIES * outputs**2 * like.element_size() <= usable_bytes(like.device)
    return fits and outputs <= _LARGEST_GRAM


class NetworkFrame(ResidualFrame):
    """At one point. The projector ``P v = v − S Aᵀ (A S Aᵀ)⁺ A v`` comes from conjugate gradients.

    Only isotropic and correlated noise need the eigenvectors of the Gram matrix at every point.
    """

    def __init__(
        self, derivatives: Derivatives, x: Tensor, scales: Tensor | None, solver: Solver
    ) -> None:
        super().__init__(derivatives, x, scales)
        self._solver = solver

    @cached_property
    def linearisation(self) -> Linearisation:
        return Linearisation(self.derivatives, self.x[0], self._solver.dtype)

    @property
    def _precise(self) -> Linearisation:
        is_precise = self.linearisation.dtype == self.x.dtype
        return self.linearisation if is_precise else Linearisation(self.derivatives, self.x[0])

    def moved(self, points: Tensor) -> Self:
        return type(self)(self.derivatives, points, self.scales, self._solver)

    def afresh(self, points: Tensor) -> Self:
        return self.moved(points)

    def scaled(self, scales: Tensor) -> Self:
        other = type(self)(self.derivatives, self.x, scales, self._solver)
        other.linearisation = self.linearisation
        return other

    @property
    def paths_at_once(self) -> int:
        return 1

    @property
    def has_cheap_eigenvalues(self) -> bool:
        return self._solver.has_room and self.derivatives.outputs <= _LARGEST_SPECTRUM

    @cached_property
    def _decomposition(self) -> tuple[Tensor, Tensor]:
        outputs = self.derivatives.outputs
        require(
            _GRAM_COPIES * outputs**2,
            self.x,
            f"The Gram matrix of {outputs:,} outputs, which this noise needs,",
            "Use fewer examples, or plain label noise, which needs no such matrix.",
        )
        values, axes = torch.linalg.eigh(exact_gram(self._precise, self.scales).matrix)
        values, axes = values.flip(0), axes.flip(1).T
        rank, _ = numerical_rank(values, epsilon(values))
        return values[:rank], axes[:rank]

    @property
    def eigenvalues(self) -> Tensor:
        return self._decomposition[0][None]

    @property
    def output_axes(self) -> Tensor:
        return self._decomposition[1][None]

    def top_eigenvalue(self) -> float:
        like = self.x.new_empty(self.derivatives.outputs)
        generator = generator_for(self.x.device, "top")
        product = self.linearisation.gram_operator(self.scales)
        found = largest_eigenpairs(product, like, 1, _TOP_RTOL, _TOP_BUDGET, generator)
        return found.values.item()

    def image(self, v: Tensor) -> Tensor:
        return self.linearisation.apply(v)

    def coordinates(self, vectors: Tensor) -> Tensor:
        images = torch.stack([self.image(v) for v in vectors[0]])
        return images @ self.output_axes.mT / self.eigenvalues.sqrt()[:, None]

    def normal(self, coordinates: Tensor) -> Tensor:
        outputs = coordinates / self.eigenvalues.sqrt()[:, None] @ self.output_axes
        return self.push(torch.stack([self.linearisation.transpose(c) for c in outputs[0]])[None])

    def _solved(
        self,
        outputs: Tensor,
        goal: float,
        shift: float = 0.0,
        like: Hashable = None,
        share: float = 0.0,
    ) -> tuple[Tensor, bool]:
        jacobian = self.linearisation
        if "_decomposition" in vars(self):
            values, axes = self._decomposition
            solution, converged = axes @ outputs / (values + shift) @ axes, True
        else:
            solve = self._solver.solve
            solution, converged = solve(jacobian, self.scales, outputs, goal, shift, like, share)
        return self.push(jacobian.transpose(solution)), converged

    def least_norm(
        self, outputs: Tensor, goal: float, shift: float = 0.0, like: Hashable = None
    ) -> Tensor:
        return self._solved(outputs, goal, shift, like)[0]

    def tangent(self, vectors: Tensor, like: Hashable = None) -> Tensor:
        normals = []
        for place, v in enumerate(vectors[0]):
            length = (v if self.scales is None else v * self.scales.rsqrt()).norm().item()
            if not length < torch.inf:
                return vectors * torch.nan
            key = None if like is None else (like, place)
            part, converged = self._solved(self.image(v), self._solver.rtol * length, like=key)
            if not converged:
                raise AssumptionError(
                    f"The projector did not converge in {MOST_ITERATIONS} iterations: the Hessian "
                    "has no clear spectral gap. Use fewer examples, or a wider network."
                )
            normals.append(part)
        return vectors - torch.stack(normals)

    def residual(self, points: Tensor) -> Tensor:
        if points is self.x:
            return self.linearisation.residual[None]
        return self.derivatives.residuals(points).detach()

    def correction(self, points: Tensor, tolerance: float = 0.0) -> Tensor:
        residual = self.residual(points)[0]
        if not residual.isfinite().all():
            return points * torch.nan
        return self._solved(residual, self.unscaled(tolerance), share=_NEWTON_SHARE)[0][None]

    def trace_slope(self) -> Tensor:
        gradient = self.push(self.linearisation.trace_gradient(self.scales))
        return self.tangent(gradient[None, None], like="trace")[:, 0]

    @cached_property
    def spectrum(self) -> Tensor | None:
        if not self._solver.has_room:
            return None
        return torch.linalg.eigvalsh(exact_gram(self._precise, self.scales).matrix).flip(0)

    def check(self) -> None:
        """The rank does not depend on the scales, so they are left out."""
        super().check()
        if not self._solver.has_room:
            _check_by_iteration(self.linearisation)
            return
        gram = exact_gram(self._precise, None).matrix
        # Mostly, a Cholesky factor shows that every eigenvalue stands clear of the rounding.
        if shifted_cholesky(gram, -MINIMUM_GAP * epsilon(gram) * gram.trace().item()) is None:
            require_gap(torch.linalg.eigvalsh(gram).flip(0), epsilon(gram))


def _check_by_iteration(jacobian: Linearisation) -> None:
    """Where the spectrum fades out, conjugate gradients meet directions without curvature while
    some of a random vector's normal part is still left."""
    x = jacobian.x
    target = jacobian.apply(normal(x.shape, x, generator_for(x.device, "gap")))
    solver = ConjugateGradients(jacobian.gram_operator(None), target, at_once=_GAP_ROUND)
    floor, steps = epsilon(x, SPECTRUM_NOISE) * target.norm(), 0
    for steps, _ in enumerate(islice(solver, _GAP_ITERATIONS), 1):
        if not steps % _GAP_ROUND and solver.residual.norm() <= floor:
            return
    if steps == _GAP_ITERATIONS:
        warnings.warn(
            f"The spectral gap could not be confirmed: {len(target):,} outputs are too many for "
            "their Gram matrix, and iterating did not decide. Use fewer examples to check it.",
            stacklevel=1,
        )
    elif solver.residual.norm() > floor:
        raise NoGapError
