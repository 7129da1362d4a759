"""The Lanczos process, and what it tells of a spectrum: its top, and its density.

``m`` products with a symmetric ``(D, D)`` matrix ``M`` give an orthonormal basis ``Q`` of
``v, Mv, M²v, ...``, of shape ``(m, D)``, and the tridiagonal ``(m, m)`` matrix ``T = Q M Qᵀ``. The
eigenvalues ``θ`` of ``T``, its Ritz values, approach the extreme ones of ``M``. With ``w`` the
first entries of its eigenvectors, ``Σ w² f(θ)`` approximates ``vᵀ f(M) v`` for a unit ``v``.
"""

from dataclasses import dataclass

import torch
from torch import Tensor

from ..support.memory import require, usable_bytes
from ..support.progress import progress
from ..support.randomness import normal, signs
from ..support.rounding import resolution, rounding
from .vectors import WHOLE, Product, Space

# Vectors that are held before a restart, and the fewest with which restarts still make progress.
_BASIS_SIZE, _SMALLEST_BASIS = 30, 4
_SHARDED_BASIS = 8  # as a model is sharded only where memory is short
# In fewer steps, a large null space can pass for the top eigenvalue.
_FEWEST_STEPS = 5
_PRINTED = 4  # eigenvalues that fit one short line


class Lanczos:
    """An orthonormal Krylov basis of a symmetric operator, and the operator within it.

    Every vector is orthogonalised against all others, so no eigenvalue appears twice by rounding.
    The basis also stays orthogonal to the rows of ``outside``.
    """

    def __init__(
        self,
        product: Product,
        start: Tensor,
        capacity: int,
        outside: Tensor | None = None,
        space: Space = WHOLE,
    ) -> None:
        self._product, self._space, self._length = product, space, space.size or len(start)
        self._skipped = 0 if outside is None else len(outside)
        self.capacity = min(capacity, self._length - self._skipped)
        rows = self._skipped + self.capacity
        fix = "Ask for fewer steps or eigenvalues, or freeze some layers."
        require(rows * len(start), start, f"A basis of {rows} vectors", fix)
        self._vectors = start.new_empty(rows, len(start))
        if outside is not None:
            self._vectors[: self._skipped] = outside
        self._matrix = torch.zeros(
            self.capacity + 1, self.capacity + 1, dtype=torch.float64, device="cpu"
        )
        self.size = 0
        self._next = self._orthogonalised(start)
        self.residual = self._space.norm(self._next).item()
        self._scale = 0.0

    @property
    def basis(self) -> Tensor:
        return self._vectors[self._skipped : self._skipped + self.size]

    @property
    def is_invariant(self) -> bool:
        """Whether the basis has closed on itself, which makes all results exact."""
        is_whole = self._skipped + self.size == self._length
        return is_whole or self.residual <= resolution(self._next) * self._scale

    def _orthogonalised(self, vector: Tensor) -> Tensor:
        known = self._vectors[: self._skipped + self.size]
        for _ in range(2):
            length = self._space.norm(vector)
            vector = vector - self._space.total(known @ vector) @ known
            if self._space.norm(vector) > length / 2:
                break
        return vector

    def grow(self, steps: int) -> None:
        """Add so many vectors, at one product each, as far as they fit and bring anything new."""
        for _ in range(min(steps, self.capacity - self.size)):
            if self.is_invariant:
                return
            place, vector = self.size, self._next / self.residual
            self._vectors[self._skipped + place] = vector
            self.size += 1
            image = self._product(vector)
            diagonal = self._space.total(vector @ image).item()
            # Removing the two large components first leaves one cheap pass for the rest.
            image = image - diagonal * vector
            if place:
                image -= self._matrix[place, place - 1].item() * self.basis[-2]
            self._next = self._orthogonalised(image)
            self.residual = self._space.norm(self._next).item()
            self._scale = max(self._scale, abs(diagonal), self.residual)
            self._matrix[place, place] = diagonal
            self._matrix[place + 1, place] = self.residual

    def ritz(self) -> tuple[Tensor, Tensor]:
        """Eigenvalues (ascending) and eigenvectors of the small matrix, in float64 on the CPU."""
        return torch.linalg.eigh(self._matrix[: self.size, : self.size], UPLO="L")

    def lift(self, coordinates: Tensor) -> Tensor:
        """From ``(..., m)`` in the basis to ``(..., D)``."""
        return coordinates.to(self.basis) @ self.basis


@dataclass(frozen=True)
class Eigenpairs:
    """The largest eigenvalues of a matrix, with their eigenvectors.

    Attributes:
        values: The eigenvalues, largest first.
        vectors: Unit eigenvectors, as the rows of a ``(k, D)`` tensor. Where they are sharded,
            each rank has some of the columns.
        residuals: ``‖Hv − λv‖`` for each pair. A true eigenvalue lies that close to its value.
            Where labels are sampled, two standard errors of that are added.
        converged: Whether every pair reached ``rtol`` within the budget.

    >>> Eigenpairs(torch.tensor([6.0, 2.0]), torch.eye(2), torch.tensor([0.001, 0.5]), False)
    6 ± 0.001, 2 ± 0.5 (NOT converged)
    """

    values: Tensor
    vectors: Tensor
    residuals: Tensor
    converged: bool

    def __repr__(self) -> str:
        pairs = zip(self.values.tolist(), self.residuals.tolist(), strict=True)
        words = [f"{value:.6g} ± {residual:.2g}" for value, residual in pairs]
        if len(words) > _PRINTED:
            words[_PRINTED - 1 : -1] = ["..."]
        return ", ".join(words) + ("" if self.converged else " (NOT converged)")


def require_room_for_eigenpairs(k: int, like: Tensor) -> None:
    # The vectors are held three times: as found, inside a basis, and in order.
    numbers = (3 * k + _SMALLEST_BASIS) * len(like)
    require(numbers, like, f"k={k} eigenvectors", "Lower k, or freeze some layers.")


def largest_eigenpairs(
    product: Product,
    like: Tensor,
    k: int,
    rtol: float,
    budget: int,
    generator: torch.Generator,
    space: Space = WHOLE,
) -> Eigenpairs:
    """One pair at a time, each from a fresh start, so that a repeated eigenvalue is found again."""
    values, residuals, vectors = [], [], like.new_empty(0, len(like))
    floor, converged = 0.0, True
    # A large model gets a shorter basis, and more restarts.
    own = [usable_bytes(like.device), 2 * like.numel() * like.element_size()]
    usable, each = space.total(torch.tensor(own, device="cpu")).tolist()
    most = _SHARDED_BASIS if space.size else _BASIS_SIZE
    capacity = max(min(most, usable // each - k), _SMALLEST_BASIS)
    with progress("eigenvalues", unit=" products") as bar:
        for _ in range(k):
            start, spent, is_done = normal(like.shape, like, generator), 0, False
            while not is_done and spent < budget:
                krylov = Lanczos(product, start, min(capacity, budget - spent), vectors, space)
                while not is_done and krylov.size < krylov.capacity:
                    krylov.grow(1)
                    bar.update()
                    ritz, coordinates = krylov.ritz()
                    value, residual = ritz[-1].item(), krylov.residual * abs(coordinates[-1, -1])
                    floor = max(floor, rounding(like) * ritz.abs().max().item())
                    is_sharp = bool(residual <= rtol * abs(value) + floor)
                    has_grown = spent + krylov.size >= _FEWEST_STEPS
                    is_done = krylov.is_invariant or (is_sharp and has_grown)
                start, spent = krylov.lift(coordinates[:, -1]), spent + krylov.size
            converged &= is_done
            values.append(value)
            residuals.append(float(residual))
            vectors = torch.cat([vectors, start[None] / space.norm(start)])
    ordered, order = like.new_tensor(values).sort(descending=True)
    return Eigenpairs(ordered, vectors[order], like.new_tensor(residuals)[order], converged)


def quadrature(
    product: Product,
    like: Tensor,
    probes: int,
    steps: int,
    generator: torch.Generator,
    space: Space = WHOLE,
) -> tuple[Tensor, Tensor]:
    """Nodes and weights that integrate over the eigenvalues, each ``(probes, steps)``."""
    nodes, weights = torch.zeros(2, probes, steps, dtype=torch.float64, device="cpu")
    with progress("spectral density", probes * steps) as bar:
        for probe in range(probes):
            krylov = Lanczos(product, signs(like.shape, like, generator), steps, space=space)
            for _ in range(steps):
                krylov.grow(1)
                bar.update()
            ritz, coordinates = krylov.ritz()
            nodes[probe] = ritz[-1]
            nodes[probe, : len(ritz)], weights[probe, : len(ritz)] = ritz, coordinates[0] ** 2
    return nodes, weights
