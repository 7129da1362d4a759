"""Square roots of the Hessian of a loss in the model's outputs.

If ``M = S Sᵀ`` is that Hessian and ``J`` the Jacobian of the outputs in the weights, the
Gauss-Newton matrix is ``G = Jᵀ M J``. So ``tr G = E ‖Jᵀ S ε‖²`` for random signs ``ε``, and one
backward pass from ``S ε`` gives a sample of it.

Outputs have the shape ``(N, ...)``, and no root mixes examples. ``S`` is never formed, only
applied: it is diagonal for squared error, a closed form for the softmax, and for any other loss
made of small dense blocks.
"""

from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property
from typing import Protocol

import torch
import torch.nn.functional as F
from torch import Tensor

from ..support.rounding import rounding


class Root(Protocol):
    """A matrix ``S`` for which ``S Sᵀ`` is the Hessian of a loss in its outputs.

    A Hessian with negative eigenvalues is ``S Sᵀ − C Cᵀ``, where ``C`` is the ``concave`` root.
    """

    @property
    def is_whole(self) -> bool:
        """False if the Hessian is not symmetric, as under a stop-gradient: no root gives it."""

    @property
    def concave(self) -> "Root | None":
        """The root of the negative part, if there is one."""

    @property
    def shape(self) -> torch.Size:
        """The shape of the vectors that ``S`` acts on. Its first axis is that of the outputs."""

    @property
    def weights(self) -> Tensor:
        """The squared length of each column, within a small factor. Of that ``shape``."""

    def concentrated(self) -> "Root":
        """A root of the same Hessian, with as much of it as possible in a few columns."""

    def apply(self, vector: Tensor) -> Tensor:
        """``S vector``, in the shape of the outputs."""

    def transpose(self, outputs: Tensor) -> Tensor:
        """``Sᵀ outputs``, of that ``shape``."""

    def solved(self, gradient: Tensor) -> Tensor:
        """``S⁺ gradient``, of that ``shape``, for a gradient that ``S`` can give."""


class DiagonalRoot:
    """``diag(√curvature)``, for a loss that treats every output on its own."""

    is_whole, concave = True, None

    def __init__(self, curvature: Tensor) -> None:
        self._root = curvature.sqrt()
        self.shape, self.weights = curvature.shape, curvature

    def concentrated(self) -> Root:
        return self

    def apply(self, vector: Tensor) -> Tensor:
        return self._root * vector

    transpose = apply

    def solved(self, gradient: Tensor) -> Tensor:
        return torch.where(self._root > 0, gradient / self._root, 0.0)


class SoftmaxRoot:
    """The Cholesky factor of ``mass · (diag p − p pᵀ)``, applied in time linear in the classes.

    ``probabilities`` is ``(..., K)`` and ``mass`` is ``(...)``. There are ``K − 1`` columns, and
    column ``k`` weighs class ``k + 1`` against all before it.
    """

    is_whole, concave = True, None

    def __init__(self, probabilities: Tensor, mass: Tensor) -> None:
        self._probabilities, self._mass = probabilities, mass
        self.shape = torch.Size((*probabilities.shape[:-1], probabilities.shape[-1] - 1))

    @cached_property
    def _factors(self) -> tuple[Tensor, Tensor]:
        """The probability of the classes before each column's own, and the column's length."""
        probabilities = self._probabilities
        totals = probabilities.cumsum(-1).clamp_min_(torch.finfo(probabilities.dtype).tiny)
        squares = (totals[..., :-1] / totals[..., 1:]).mul_(probabilities[..., 1:])
        return totals[..., :-1], squares.mul_(self._mass[..., None]).sqrt_()

    @property
    def weights(self) -> Tensor:
        return self._factors[1].square()

    def deviations(self) -> Tensor:
        """The root of the Hessian's diagonal."""
        variances = _complements(self._probabilities.clone()).mul_(self._probabilities)
        return variances.mul_(self._mass[..., None]).sqrt_()

    def concentrated(self) -> Root:
        return _SortedSoftmaxRoot(self._probabilities, self._mass)

    def wide(self) -> "WideSoftmaxRoot":
        return WideSoftmaxRoot(self._probabilities, self._mass)

    def apply(self, vector: Tensor) -> Tensor:
        before, length = self._factors
        own = length * vector
        later = (own / before).flip(-1).cumsum(-1).flip(-1)
        result = F.pad(own, (1, 0))
        result[..., :-1] -= self._probabilities[..., :-1] * later
        return result

    def transpose(self, outputs: Tensor) -> Tensor:
        before, length = self._factors
        mean_before = (self._probabilities * outputs)[..., :-1].cumsum(-1) / before
        return length * (outputs[..., 1:] - mean_before)

    def solved(self, gradient: Tensor) -> Tensor:
        # The gradient sums to zero, so dividing by the masses inverts S Sᵀ on it.
        masses = self._probabilities * self._mass[..., None]
        return SoftmaxRoot.transpose(self, torch.where(masses > 0, gradient / masses, 0.0))


class _SortedSoftmaxRoot(SoftmaxRoot):
    """With the likeliest classes last, each of them enters one column, and not all that follow."""

    def __init__(self, probabilities: Tensor, mass: Tensor) -> None:
        ascending, self._order = probabilities.sort(stable=True)
        super().__init__(ascending, mass)

    def concentrated(self) -> Root:
        return self

    def _unsorted(self, tensor: Tensor) -> Tensor:
        return torch.empty_like(tensor).scatter_(-1, self._order, tensor)

    def deviations(self) -> Tensor:
        return self._unsorted(super().deviations())

    def apply(self, vector: Tensor) -> Tensor:
        return self._unsorted(super().apply(vector))

    def transpose(self, outputs: Tensor) -> Tensor:
        return super().transpose(outputs.gather(-1, self._order))

    def solved(self, gradient: Tensor) -> Tensor:
        return super().solved(gradient.gather(-1, self._order))


class WideSoftmaxRoot:
    """``diag(√p) (I − √p √pᵀ)``, for a vocabulary: it keeps one copy of the logits, and no sort.

    It has one column more than it needs, so it suits sampling and not enumerating.
    """

    is_whole, concave = True, None

    def __init__(self, probabilities: Tensor, mass: Tensor) -> None:
        self.shape = probabilities.shape
        self._roots = (probabilities * mass[..., None]).sqrt_()
        self._inverse = torch.where(mass > 0, 1 / mass, 0.0)[..., None]

    @property
    def weights(self) -> Tensor:
        return self._roots.square()

    def deviations(self) -> Tensor:
        probabilities = self._roots.square().mul_(self._inverse)
        return _complements(probabilities).sqrt_().mul_(self._roots)

    def concentrated(self) -> Root:
        return self

    def _centred(self, vector: Tensor) -> Tensor:
        along = (self._roots[..., None, :] @ vector[..., None])[..., 0]
        return torch.addcmul(vector, self._roots, along * self._inverse, value=-1)

    def apply(self, vector: Tensor) -> Tensor:
        return self._centred(vector).mul_(self._roots)

    def transpose(self, outputs: Tensor) -> Tensor:
        return self._centred(self._roots * outputs)

    def solved(self, gradient: Tensor) -> Tensor:
        return torch.where(self._roots > 0, gradient / self._roots, 0.0)


def _complements(probabilities: Tensor) -> Tensor:
    """``1 − p``, in place. For the likeliest class that would round to 0, so the rest is added."""
    likeliest = probabilities.argmax(-1, keepdim=True)
    rest = probabilities.scatter_(-1, likeliest, 0).sum(-1, keepdim=True)
    return probabilities.neg_().add_(1).scatter_(-1, likeliest, rest)


@dataclass(frozen=True)
class Blocks:
    """How a block-diagonal Hessian groups outputs of this ``shape``.

    A block holds the outputs along ``axis``. With ``axis=None`` each output is alone, and with
    ``axis=0`` a block holds all outputs of one example.
    """

    shape: torch.Size
    axis: int | None

    @property
    def size(self) -> int:
        if self.axis is None:
            return 1
        return self.shape[self.axis] if self.axis else self.shape[1:].numel()

    def split(self, outputs: Tensor) -> Tensor:
        """The outputs as ``(..., size)``, with each block along the last axis."""
        if self.axis is None:
            return outputs[..., None]
        return outputs.movedim(self.axis, -1) if self.axis else outputs.flatten(1)

    def joined(self, blocks: Tensor) -> Tensor:
        """The inverse of ``split``."""
        return blocks.movedim(-1, self.axis) if self.axis else blocks.reshape(self.shape)

    def matrices(self, product: Callable[[Tensor], Tensor], like: Tensor) -> Tensor:
        """All blocks of an operator, ``(..., size, size)``, from one product for each column."""
        shape = self.split(like).shape
        units = torch.eye(self.size, dtype=like.dtype, device=like.device)
        return torch.stack([self.split(product(self.joined(e.expand(shape)))) for e in units], -1)


def times(matrices: Tensor, vectors: Tensor) -> Tensor:
    return (matrices @ vectors[..., None])[..., 0]


def spectrum(matrices: Tensor) -> tuple[Tensor, Tensor]:
    """The eigenvalues and eigenvectors of each block, with rounding error set to zero."""
    if matrices.shape[-1] == 1:
        return matrices[..., 0], torch.ones_like(matrices)
    values, axes = torch.linalg.eigh(matrices.nan_to_num(0.0, 0.0, 0.0))
    floor = rounding(values) * values.abs().amax(-1, keepdim=True)
    return torch.where(values.abs() > floor, values, 0.0), axes


class BlockRoot:
    """The root of the positive part of a block-diagonal Hessian, given as ``matrices``.

    It is the symmetric root, which scales with the Hessian whatever axes ``eigh`` chose.
    """

    def __init__(self, blocks: Blocks, matrices: Tensor, is_symmetric: bool = True) -> None:
        self._blocks, self._matrices = blocks, matrices
        values, axes = spectrum(matrices)
        self._lengths = values.clamp_min(0).sqrt()
        self._values, self._axes, self.shape = values, axes, values.shape
        self._factor = axes * self._lengths[..., None, :]
        if is_symmetric:
            self._factor = self._factor @ axes.mT
        self.weights = self._factor.square().sum(-2)

    # These two wait for the device, and a training step asks for neither.
    @cached_property
    def is_whole(self) -> bool:
        matrices = self._matrices
        asymmetry = (matrices - matrices.mT).abs().sum()
        return bool(asymmetry <= rounding(matrices) * matrices.abs().sum())

    @cached_property
    def concave(self) -> Root | None:
        return BlockRoot(self._blocks, -self._matrices) if (self._values < 0).any() else None

    def concentrated(self) -> Root:
        return BlockRoot(self._blocks, self._matrices, is_symmetric=False)

    def apply(self, vector: Tensor) -> Tensor:
        return self._blocks.joined(times(self._factor, vector))

    def transpose(self, outputs: Tensor) -> Tensor:
        return times(self._factor.mT, self._blocks.split(outputs))

    def solved(self, gradient: Tensor) -> Tensor:
        along = times(self._axes.mT, self._blocks.split(gradient))
        return times(self._axes, torch.where(self._lengths > 0, along / self._lengths, 0.0))

    @property
    def projector(self) -> Tensor:
        """For each block, on the directions that have curvature."""
        return (self._axes * (self._lengths > 0)[..., None, :]) @ self._axes.mT
