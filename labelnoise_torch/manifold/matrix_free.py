"""The frame for a large model, which forms no matrix with a side of length ``D``.

    P v = v − S Aᵀ (A S Aᵀ)⁺ A v

The solve is on vectors of length ``M``, by conjugate gradients. They are preconditioned with the
Gram matrix ``A S Aᵀ`` of an earlier point of the path, if there is room for it.
"""

import math
import warnings
from collections.abc import Hashable
from functools import cached_property, partial
from itertools import islice

import torch
from torch import Tensor

from ..linalg.lanczos import largest_eigenpairs
from ..linalg.solvers import (
    ConjugateGradients,
    cholesky_inverse,
    iterative_solve,
    shifted_cholesky,
    spectral_solve,
)
from ..linalg.vectors import Product
from ..support.memory import require, usable_bytes
from ..support.randomness import generator_for, normal
from ..support.rounding import epsilon
from .assumptions import (
    MINIMUM_GAP,
    SPECTRUM_NOISE,
    AssumptionError,
    NoGapError,
    numerical_rank,
    require_gap,
)
from .derivatives import Derivatives
from .frame import ResidualFrame
from .linearisation import Linearisation

# Outputs. Beyond the first the eigenvectors of the Gram matrix take minutes, and beyond the second
# its Cholesky factor does.
_LARGEST_SPECTRUM, LARGEST_GRAM = 8000, 16000
_GRAM_COPIES = 4  # in memory while it is decomposed
_MOST_ITERATIONS = 5000
_FEW_ITERATIONS = 12  # a preconditioner that needs no more is never renewed
# Passes may run in float32 for solves of this accuracy, which is that of a path with rtol=1e-3. It
# is the rounding of float32, times the root of a condition number of 10⁶.
_SINGLE_RTOL = 0.99e-4
_SHIFT_RATIO, _KEPT_SHIFTS = 8, 2  # a factor serves the shifts within this ratio
# An iteration, in flops of a large matrix product: for each flop of a forward pass, for each entry
# of the factor, and for starting the operations of one batch.
_PER_FLOP, _PER_ENTRY, _PER_BATCH = 6, 40, 5e7
_GAP_ITERATIONS, _GAP_ROUND = 1000, 10
_TOP_RTOL, _TOP_BUDGET = 0.05, 30  # the top eigenvalue only sets a scale, or a warning


def has_room_for_gram(outputs: int, like: Tensor) -> bool:
    fits = _GRAM_COPIES * outputs**2 * like.element_size() <= usable_bytes(like.device)
    return fits and outputs <= LARGEST_GRAM


def _eigenpairs(gram: Tensor) -> tuple[Tensor, Tensor]:
    """Those above rounding, largest first, with the vectors as rows."""
    values, axes = torch.linalg.eigh(gram)
    values = values.flip(0)
    rank, _ = numerical_rank(values, epsilon(values))
    return values[:rank], axes.flip(1).T[:rank]


class GramSolver:
    """Solves with ``A S Aᵀ + shift`` at the points of a path, which share its preconditioner.

    That is the Cholesky factor at an earlier point, in float32 unless it is too ill-conditioned.
    It is renewed once a solve costs more than the mean since the last renewal, with the renewal
    counted in. Costs are in iterations.

    Args:
        rtol: The accuracy of a projection.
        has_room: Whether the Gram matrix may be formed.
        answer_dtype: The dtype in which the user gets the answer.
    """

    def __init__(self, rtol: float, has_room: bool, answer_dtype: torch.dtype) -> None:
        self.rtol, self.has_room, self._answer_dtype = rtol, has_room, answer_dtype
        self.has_converged = True  # in the last solve
        self._dtype = torch.float32  # of the preconditioner
        self._gram: Tensor | None = None
        self._inverses: dict[float, Product] = {}  # by the shift, rounded
        self._renewal_cost = self._spent = 0.0
        self._solves, self._is_stale = 0, True
        self._solutions: dict[Hashable, Tensor] = {}  # the latest for each key

    @property
    def pass_dtype(self) -> torch.dtype | None:
        """float32, if passes through the model may run in it: the answer is asked in float32 and
        roughly, and a float32 factor has shown that the problem is well-conditioned."""
        is_rough = self.rtol >= _SINGLE_RTOL and self._gram is not None
        return self._dtype if is_rough and self._answer_dtype == self._dtype else None

    def _renew(self, jacobian: Linearisation, scales: Tensor | None) -> None:
        self._gram, self._inverses = None, {}  # so that two are never in memory
        self._gram, flops = jacobian.rough_gram(scales, self._dtype)
        derivatives = jacobian.derivatives
        size, batches = derivatives.outputs, len(derivatives.residual.by_batch)
        iteration = _PER_FLOP * derivatives.flops + _PER_ENTRY * size**2 + _PER_BATCH * batches
        self._renewal_cost = min(flops / iteration, size) + size**3 / 3 / iteration
        self._spent, self._solves, self._is_stale = self._renewal_cost, 0, False

    def _inverse(self, jacobian: Linearisation, scales: Tensor | None, shift: float) -> Product:
        """The preconditioner for this shift."""
        if self._is_stale:
            self._renew(jacobian, scales)
        assert self._gram is not None
        level = _SHIFT_RATIO ** round(math.log(shift, _SHIFT_RATIO)) if shift else 0.0
        if level in self._inverses:
            return self._inverses[level]
        inverse = cholesky_inverse(self._gram, shift)
        if inverse is None and self._gram.dtype != jacobian.x.dtype:
            self._dtype, self._is_stale = jacobian.x.dtype, True
            return self._inverse(jacobian.precise(), scales, shift)
        if len(self._inverses) == _KEPT_SHIFTS:
            del self._inverses[next(iter(self._inverses))]
        if inverse is None:  # outputs depend on each other, as those of repeated examples do
            inverse = partial(spectral_solve, *_eigenpairs(self._gram), shift=shift)
        self._inverses[level] = inverse
        return inverse

    def solve(
        self,
        jacobian: Linearisation,
        scales: Tensor | None,
        target: Tensor,
        shift: float,
        atol: float,
        rtol: float,
        key: Hashable,
    ) -> Tensor:
        """For a ``target`` of shape ``(M,)``. The rest is as in ``ResidualFrame.least_norm``."""
        gram = jacobian.gram_operator(scales)

        def iterate(start: Tensor | None, inverse: Product | None, most: int) -> tuple[Tensor, int]:
            return iterative_solve(
                lambda c: gram(c).add_(c, alpha=shift), target, start, inverse, atol, rtol, most
            )

        solution, self.has_converged = self._solutions.get(key), False
        if self.has_room:
            inverse = self._inverse(jacobian, scales, shift)
            usual = max(_FEW_ITERATIONS, self._spent / max(self._solves, 1))
            # An old preconditioner is given up once a new one would have been cheaper.
            budget = math.ceil(usual + self._renewal_cost) if self._solves else _MOST_ITERATIONS
            solution, steps = iterate(solution, inverse, budget)
            self._is_stale, self.has_converged = steps > usual, steps < budget
            self._spent, self._solves = self._spent + steps, self._solves + 1
        if solution is None or not self.has_converged:
            fresh = self._inverse(jacobian, scales, shift) if self.has_room else None
            solution, steps = iterate(solution, fresh, _MOST_ITERATIONS)
            self.has_converged = steps < _MOST_ITERATIONS
        if key is not None:
            self._solutions[key] = solution
        return solution


class MatrixFreeFrame(ResidualFrame):
    """For one path. Only isotropic and correlated noise need its eigenvalues and coordinates,
    which come from the eigenvectors of the Gram matrix."""

    def __init__(
        self, derivatives: Derivatives, x: Tensor, scales: Tensor | None, solver: GramSolver
    ) -> None:
        super().__init__(derivatives, x, scales)
        self._solver = solver
        self.has_cheap_eigenvalues = solver.has_room and derivatives.outputs <= _LARGEST_SPECTRUM

    @property
    def paths_at_once(self) -> int:
        return 1

    @cached_property
    def linearisation(self) -> Linearisation:
        return Linearisation(self.derivatives, self.x[0], self._solver.pass_dtype)

    def moved(self, points: Tensor, keeps_rank: bool = True) -> "MatrixFreeFrame":
        return MatrixFreeFrame(self.derivatives, points, self.scales, self._solver)

    def scaled(self, scales: Tensor) -> "MatrixFreeFrame":
        other = MatrixFreeFrame(self.derivatives, self.x, scales, self._solver)
        other.linearisation = self.linearisation
        return other

    @property
    def _own_residual(self) -> Tensor:
        return self.linearisation.residual[None]

    def image(self, moves: Tensor) -> Tensor:
        return self.linearisation.apply(moves[0])[None]

    def _pull_back(self, outputs: Tensor) -> Tensor:
        return self.linearisation.transpose(outputs[0])[None]

    def _solve_gram(
        self, outputs: Tensor, shift: float, atol: float, rtol: float, key: Hashable
    ) -> Tensor:
        self._solver.has_converged = True
        if not outputs.isfinite().all():  # conjugate gradients would stay at zero
            return outputs * torch.nan
        if "_eigenpairs" in vars(self):
            return spectral_solve(*self._eigenpairs, outputs, shift)
        jacobian = self.linearisation
        return self._solver.solve(jacobian, self.scales, outputs[0], shift, atol, rtol, key)[None]

    def tangent(self, vectors: Tensor, key: Hashable = None) -> Tensor:
        normals = []
        for place, v in enumerate(vectors.unbind(1)):
            atol = self._solver.rtol * self._shrunk(v).norm().item()
            if not atol < math.inf:
                return vectors * torch.nan
            own_key = None if key is None else (key, place)
            normals.append(self.least_norm(self.image(v), atol=atol, key=own_key))
            if not self._solver.has_converged:
                raise AssumptionError(
                    f"The projector did not converge in {_MOST_ITERATIONS} iterations: the Hessian "
                    "has no clear spectral gap. Use fewer examples, or a wider network."
                )
        return vectors - torch.stack(normals, 1)

    def trace_slope(self) -> Tensor:
        gradient = self.push(self.linearisation.trace_gradient(self.scales))
        return self.tangent(gradient[None, None], key="trace")[:, 0]

    @cached_property
    def _eigenpairs(self) -> tuple[Tensor, Tensor]:
        outputs = self.derivatives.outputs
        require(
            _GRAM_COPIES * outputs**2,
            self.x,
            f"The Gram matrix of {outputs:,} outputs, which this noise needs,",
            "Use fewer examples, or plain label noise, which needs no such matrix.",
        )
        return _eigenpairs(self.linearisation.exact_gram(self.scales))

    @property
    def eigenvalues(self) -> Tensor:
        return self._eigenpairs[0][None]

    @property
    def output_axes(self) -> Tensor:
        return self._eigenpairs[1][None]

    def coordinates(self, vectors: Tensor) -> Tensor:
        images = torch.stack([self.linearisation.apply(v) for v in vectors[0]])
        return images @ self.output_axes.mT / self.eigenvalues.sqrt()[:, None]

    def normal(self, coordinates: Tensor) -> Tensor:
        outputs = coordinates / self.eigenvalues.sqrt()[:, None] @ self.output_axes
        return self.push(torch.stack([self.linearisation.transpose(c) for c in outputs[0]])[None])

    @cached_property
    def spectrum(self) -> Tensor | None:
        if not self._solver.has_room:
            return None
        return torch.linalg.eigvalsh(self.linearisation.exact_gram(self.scales)).flip(0)

    def top_eigenvalue(self) -> float:
        like = self.x.new_empty(self.derivatives.outputs)
        generator = generator_for(self.x.device, "top")
        product = self.linearisation.gram_operator(self.scales)
        return largest_eigenpairs(product, like, 1, _TOP_RTOL, _TOP_BUDGET, generator).values.item()

    def is_regular(self) -> Tensor:
        return self.x.isfinite().all(1)

    def check(self) -> None:
        """The rank does not depend on the scales, so they are left out."""
        super().check()
        if not self._solver.has_room:
            _check_gap_by_iteration(self.linearisation)
            return
        gram = self.linearisation.exact_gram(None)
        # Mostly, a Cholesky factor shows that every eigenvalue stands clear of the rounding.
        if shifted_cholesky(gram, -MINIMUM_GAP * epsilon(gram) * gram.trace().item()) is None:
            require_gap(torch.linalg.eigvalsh(gram).flip(0), epsilon(gram))


def _check_gap_by_iteration(jacobian: Linearisation) -> None:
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
