"""The Lanczos process, on the device of its vectors."""

import torch
from torch import Tensor

from ..support.memory import require
from .hessian import Product


class Lanczos:
    """An orthonormal Krylov basis of a symmetric operator, and the operator within it.

    Every vector is orthogonalised against all others, so no eigenvalue appears twice by rounding.
    The basis also stays orthogonal to the rows of ``outside``.
    """

    def __init__(
        self, product: Product, start: Tensor, capacity: int, outside: Tensor | None = None
    ) -> None:
        self._product = product
        self._skipped = 0 if outside is None else len(outside)
        self.capacity = min(capacity, len(start) - self._skipped)
        rows = self._skipped + self.capacity
        fix = "Ask for fewer steps or eigenvalues, or freeze some layers."
        require(rows * len(start), start, f"A basis of {rows} vectors", fix)
        self._vectors = start.new_empty(rows, len(start))
        if outside is not None:
            self._vectors[: self._skipped] = outside
        self._matrix = torch.zeros(self.capacity + 1, self.capacity + 1, dtype=torch.float64)
        self.size = 0
        self._next = self._orthogonalised(start)
        self.residual = self._next.norm().item()
        self._scale = 0.0

    @property
    def basis(self) -> Tensor:
        return self._vectors[self._skipped : self._skipped + self.size]

    @property
    def is_invariant(self) -> bool:
        """Whether the basis has closed on itself, which makes all results exact."""
        is_whole = self._skipped + self.size == len(self._next)
        return is_whole or self.residual <= 10 * torch.finfo(self._next.dtype).eps * self._scale

    def _orthogonalised(self, vector: Tensor) -> Tensor:
        known = self._vectors[: self._skipped + self.size]
        for _ in range(2):
            length = vector.norm()
            vector = vector - (known @ vector) @ known
            if vector.norm() > length / 2:
                break
        return vector

    def grow(self, steps: int) -> None:
        for _ in range(min(steps, self.capacity - self.size)):
            if self.is_invariant:
                return
            place, vector = self.size, self._next / self.residual
            self._vectors[self._skipped + place] = vector
            self.size += 1
            image = self._product(vector)
            diagonal = (vector @ image).item()
            # Removing the two large components first leaves one cheap pass for the rest.
            image = image - diagonal * vector
            if place:
                image -= self._matrix[place, place - 1].item() * self.basis[-2]
            self._next = self._orthogonalised(image)
            self.residual = self._next.norm().item()
            self._scale = max(self._scale, abs(diagonal), self.residual)
            self._matrix[place, place] = diagonal
            self._matrix[place + 1, place] = self.residual

    def ritz(self) -> tuple[Tensor, Tensor]:
        """Eigenvalues (ascending) and eigenvectors of the small matrix, in float64 on the CPU."""
        return torch.linalg.eigh(self._matrix[: self.size, : self.size], UPLO="L")

    def lift(self, coordinates: Tensor) -> Tensor:
        return coordinates.to(self.basis) @ self.basis
