"""Solve ``(M + shift · I) c = target`` for a symmetric, positive semi-definite ``M``.

``M`` has the shape ``(n, n)`` and ``target`` the shape ``(n,)``. It is given by its eigenvectors,
as a matrix, or as a product. Where it is singular, the solution is the one of least norm.
"""

from collections.abc import Iterator
from functools import partial
from itertools import islice

import torch
from torch import Tensor

from ..support.rounding import epsilon, resolution
from .vectors import Product

_PANEL = 384  # columns of a Cholesky factor that are found at once
# A squared pivot is only rounding below this power of the machine epsilon, against the diagonal.
_LEAST_PIVOT = 0.75
# The error of a solve is judged by its last third, and by no fewer steps than these. Without a
# preconditioner it can rest for a few steps before it goes on.
_PRECONDITIONED_WINDOW, _PLAIN_WINDOW = 2, 10


def spectral_solve(
    values: Tensor, axes: Tensor, target: Tensor, shift: float, floor: Tensor | float = 0.0
) -> Tensor:
    """From eigenvalues ``(..., rank)`` and eigenvectors ``(..., rank, n)``, for a batch of systems
    with targets ``(..., n)``. Directions whose shifted eigenvalue is at most ``floor`` are left
    out."""
    shifted = values + shift
    gains = torch.where(shifted > floor, 1 / shifted, 0).unsqueeze(-2)
    return (target.unsqueeze(-2) @ axes.mT * gains @ axes).squeeze(-2)


def shifted_cholesky(matrix: Tensor, shift: float, factor: Tensor | None = None) -> Tensor | None:
    """The lower factor of ``matrix + shift · I``, if that is positive definite.

    It goes by panels, so that nearly all the work is matrix products. On a CPU, one call of
    ``cholesky_ex`` takes up to twice as long, and needs a shifted copy. An earlier ``factor`` of
    this size is written over.
    """
    factor = torch.zeros_like(matrix) if factor is None else factor
    for start in range(0, len(matrix), _PANEL):
        own, later = slice(start, start + _PANEL), slice(start + _PANEL, None)
        done = factor[start:, :start]
        panel = torch.addmm(matrix[start:, own], done, done[:_PANEL].T, alpha=-1)
        panel.diagonal().add_(shift)
        corner, failure = torch.linalg.cholesky_ex(panel[:_PANEL])
        if failure:
            return None
        factor[own, own] = corner
        factor[later, own] = torch.linalg.solve_triangular(
            corner.T, panel[_PANEL:], upper=True, left=False
        )
    return factor


def cholesky_inverse(matrix: Tensor, shift: float) -> Product | None:
    """The solve, as a function of a target of any precision. ``None`` if a pivot is rounding."""
    factor = shifted_cholesky(matrix, shift)
    floor = epsilon(matrix, _LEAST_PIVOT) * matrix.diagonal().max()
    if factor is None or not factor.diagonal().min() ** 2 > floor:
        return None
    return partial(cholesky_solved, factor)


def cholesky_solved(factor: Tensor, c: Tensor) -> Tensor:
    """``(factor factorᵀ)⁻¹ c``, in the precision of ``c``."""
    length = c.norm().clamp_min(torch.finfo(c.dtype).tiny)  # float32 has little range
    half = torch.linalg.solve_triangular(factor, (c / length).to(factor)[:, None], upper=False)
    return torch.linalg.solve_triangular(factor.T, half, upper=True)[:, 0].to(c) * length


class ConjugateGradients:
    """Solves ``M solution = target`` for a positive semi-definite ``M``, one step at a time.

    Iterating takes steps, and the caller decides when the ``solution`` is good enough. Each step
    yields its squared length under ``M``. The steps are orthogonal under ``M``, so the recent ones
    measure the error that is left. They end when only rounding is left of the ``residual``, or
    when what is left lies where ``M`` is zero.

    The steps are taken ``at_once``, and the device is waited for only after each such round.
    """

    def __init__(
        self,
        product: Product,
        target: Tensor,
        start: Tensor | None = None,
        preconditioner: Product | None = None,
        at_once: int = 1,
    ) -> None:
        self._product, self._preconditioner, self._at_once = product, preconditioner, at_once
        self._rounding = resolution(target) * target.norm()
        self.solution = torch.zeros_like(target) if start is None else start.clone()
        self.residual = target.clone() if start is None else target - product(start)
        self.largest = target.new_zeros(())  # eigenvalue, as far as the steps have shown it
        self._direction, self._alignment = torch.zeros_like(target), target.new_ones(())
        self._is_live = self.residual.norm() > self._rounding

    def _step(self) -> Tensor:
        """After the end it changes nothing, and has the length zero."""
        residual, direction = self.residual, self._direction
        smoothed = residual if self._preconditioner is None else self._preconditioner(residual)
        alignment = residual @ smoothed
        self._is_live &= alignment > 0
        # In place, as a fresh vector of a large model costs more to allocate than to compute.
        direction.mul_(torch.where(self._is_live, alignment / self._alignment, 0)).add_(smoothed)
        image, self._alignment = self._product(direction), alignment
        curvature, length = direction @ image, direction @ direction
        self.largest = self.largest.fmax(curvature / length)
        self._is_live &= curvature > resolution(residual) * self.largest * length
        size = torch.where(self._is_live, alignment / curvature, 0)
        self.solution.addcmul_(direction, size)
        residual.addcmul_(image, size, value=-1)
        self._is_live &= residual.norm() > self._rounding
        return size * alignment

    def __iter__(self) -> Iterator[float]:
        is_live = bool(self._is_live)
        while is_live:
            lengths = [self._step() for _ in range(self._at_once)]
            *steps, is_live = torch.stack([*lengths, self._is_live.to(lengths[0])]).tolist()
            yield from (step for step in steps if step > 0)


def iterative_solve(
    product: Product,
    target: Tensor,
    start: Tensor | None,
    preconditioner: Product | None,
    atol: float,
    rtol: float,
    budget: int,
) -> tuple[Tensor, int]:
    """Conjugate gradients, to an error of about ``atol``, or ``rtol`` of the way from ``start``.

    Both are lengths under ``M``. Returns the solution and the number of steps, which is below the
    ``budget`` if it has converged.
    """
    fewest = _PLAIN_WINDOW if preconditioner is None else _PRECONDITIONED_WINDOW
    solver = ConjugateGradients(product, target, start, preconditioner, at_once=fewest)
    squares: list[float] = []
    for square in islice(solver, budget):
        squares.append(square)
        window = max(fewest, len(squares) // 3)
        allowed = max(atol**2, rtol**2 * sum(squares))
        if len(squares) >= window and sum(squares[-window:]) <= allowed:
            break
    return solver.solution, len(squares)
