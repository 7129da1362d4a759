"""Solves with the Gram matrix along a path, which share one preconditioner while it is good."""

import math
from collections.abc import Hashable
from itertools import islice

import torch
from torch import Tensor

from ..linalg.cholesky import shifted_cholesky
from ..linalg.conjugate_gradients import ConjugateGradients
from ..linalg.vectors import Product
from .gram import rough_gram
from .linearisation import Linearisation
from .precision import DISPENSABLE, epsilon, numerical_rank

MOST_ITERATIONS = 5000
_FEW_ITERATIONS = 12  # a preconditioner that needs no more is never renewed
# The error of a solve is judged by its last third, and by no fewer steps than these. Without a
# preconditioner it can rest for a few steps before it goes on.
_PRECONDITIONED_WINDOW, _PLAIN_WINDOW = 2, 10
_SINGLE_RTOL = 0.99e-4  # the rounding of float32, times the root of a condition number of 10⁶
_SHIFT_RATIO, _KEPT_SHIFTS = 8, 2  # a factor serves the shifts within this ratio
# An iteration, in flops of a large matrix product: for each flop of a forward pass, for each entry
# of the factor, and for starting the operations of one batch.
_PER_FLOP, _PER_ENTRY, _PER_BATCH = 6, 40, 5e7


class Solver:
    """Conjugate gradients on ``A S Aᵀ + shift``. ``rtol`` is the accuracy of a projection.

    The preconditioner is the Cholesky factor at an earlier point, in float32 unless that is too
    ill-conditioned. It is renewed once a solve costs more than the mean since the last renewal,
    with the renewal counted in.
    """

    def __init__(self, rtol: float, has_room: bool, asked: torch.dtype) -> None:
        self.rtol, self.has_room, self._asked = rtol, has_room, asked
        self._dtype = torch.float32
        self._gram: Tensor | None = None
        self._inverses: dict[float, Product] = {}
        self._price = self._spent = 0.0
        self._solves, self._is_stale = 0, True
        self._earlier: dict[Hashable, Tensor] = {}

    @property
    def dtype(self) -> torch.dtype | None:
        """float32, if the answer is ``asked`` in that, and its passes are accurate enough. The
        float32 factor has then shown that the problem is well-conditioned."""
        is_rough = self.rtol >= _SINGLE_RTOL and self._gram is not None
        return self._dtype if is_rough and self._asked == self._dtype else None

    def _renew(self, jacobian: Linearisation, scales: Tensor | None) -> None:
        self._gram, self._inverses = None, {}
        gram, derivatives = rough_gram(jacobian, scales, self._dtype), jacobian.derivatives
        size, batches = derivatives.outputs, len(derivatives.residual.by_batch)
        iteration = _PER_FLOP * derivatives.flops + _PER_ENTRY * size**2 + _PER_BATCH * batches
        self._price = min(gram.flops / iteration, size) + size**3 / 3 / iteration
        self._gram, self._spent, self._solves, self._is_stale = gram.matrix, self._price, 0, False

    def _inverse(self, jacobian: Linearisation, scales: Tensor | None, shift: float) -> Product:
        if self._is_stale:
            self._renew(jacobian, scales)
        assert self._gram is not None
        level = _SHIFT_RATIO ** round(math.log(shift, _SHIFT_RATIO)) if shift else 0.0
        if level not in self._inverses:
            inverse = _cholesky_inverse(self._gram, shift)
            if inverse is None and self._gram.dtype != jacobian.x.dtype:
                self._dtype, self._is_stale = jacobian.x.dtype, True
                return self._inverse(Linearisation(jacobian.derivatives, jacobian.x), scales, shift)
            self._inverses = dict([*self._inverses.items()][1 - _KEPT_SHIFTS :])
            self._inverses[level] = inverse or _pseudo_inverse(self._gram, shift)
        return self._inverses[level]

    def solve(
        self,
        jacobian: Linearisation,
        scales: Tensor | None,
        target: Tensor,
        goal: float,
        shift: float = 0.0,
        like: Hashable = None,
        share: float = 0.0,
    ) -> tuple[Tensor, bool]:
        """The solution, and whether its image under ``√S Aᵀ`` is within about ``goal``, or that
        ``share`` of its length. It starts from the last one that was ``like`` it."""
        gram = jacobian.gram_operator(scales)

        def product(c: Tensor) -> Tensor:
            return gram(c).add_(c, alpha=shift)

        solution, converged = self._earlier.get(like), False
        if self.has_room:
            inverse = self._inverse(jacobian, scales, shift)
            usual = max(_FEW_ITERATIONS, self._spent / max(self._solves, 1))
            budget = math.ceil(usual + self._price) if self._solves else MOST_ITERATIONS
            solution, steps = _iterate(product, target, solution, inverse, (goal, share), budget)
            self._is_stale, converged = steps > usual, steps < budget
            self._spent, self._solves = self._spent + steps, self._solves + 1
        if solution is None or not converged:
            fresh = self._inverse(jacobian, scales, shift) if self.has_room else None
            solution, steps = _iterate(
                product, target, solution, fresh, (goal, share), MOST_ITERATIONS
            )
            converged = steps < MOST_ITERATIONS
        if like is not None:
            self._earlier[like] = solution
        return solution, converged


def _iterate(
    product: Product,
    target: Tensor,
    start: Tensor | None,
    inverse: Product | None,
    accuracy: tuple[float, float],
    budget: int,
) -> tuple[Tensor, int]:
    fewest, steps = _PLAIN_WINDOW if inverse is None else _PRECONDITIONED_WINDOW, list[float]()
    solver = ConjugateGradients(product, target, start, inverse, at_once=fewest)
    for step in islice(solver, budget):
        steps.append(step)
        window = max(fewest, len(steps) // 3)
        allowed = max(accuracy[0] ** 2, accuracy[1] ** 2 * sum(steps))
        if len(steps) >= window and sum(steps[-window:]) <= allowed:
            break
    return solver.solution, len(steps)


def _cholesky_inverse(gram: Tensor, shift: float) -> Product | None:
    """``None`` where a pivot is only rounding."""
    factor = shifted_cholesky(gram, shift)
    floor = epsilon(gram, DISPENSABLE) * gram.diagonal().max()
    if factor is None or not factor.diagonal().min() ** 2 > floor:
        return None

    def inverse(c: Tensor) -> Tensor:
        length = c.norm().clamp_min(torch.finfo(c.dtype).tiny)  # float32 has little range
        half = torch.linalg.solve_triangular(factor, (c / length).to(factor)[:, None], upper=False)
        return torch.linalg.solve_triangular(factor.T, half, upper=True)[:, 0].to(c) * length

    return inverse


def _pseudo_inverse(gram: Tensor, shift: float) -> Product:
    """For outputs that depend on each other, as those of repeated examples do."""
    values, axes = torch.linalg.eigh(gram)
    rank, _ = numerical_rank(values.flip(0), epsilon(values))
    values, axes = values[len(values) - rank :], axes[:, len(values) - rank :]
    return lambda c: axes @ (c @ axes / (values + shift))
