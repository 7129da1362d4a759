"""A Hessian in the outputs that is made of small blocks, and its root."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property

import torch
from torch import Tensor

from .family import Root

# An eigenvalue within this many roundings of its block's largest counts as zero.
_ROUNDINGS = 100


@dataclass(frozen=True)
class Blocks:
    """Which outputs interact: those along ``axis``; none; or, at 0, all those of an example."""

    shape: torch.Size
    axis: int | None

    @property
    def size(self) -> int:
        if self.axis is None:
            return 1
        return self.shape[self.axis] if self.axis else self.shape[1:].numel()

    def split(self, outputs: Tensor) -> Tensor:
        """With each block along the last axis."""
        if self.axis is None:
            return outputs[..., None]
        return outputs.movedim(self.axis, -1) if self.axis else outputs.flatten(1)

    def joined(self, blocks: Tensor) -> Tensor:
        return blocks.movedim(-1, self.axis) if self.axis else blocks.reshape(self.shape)

    def matrices(self, product: Callable[[Tensor], Tensor], like: Tensor) -> Tensor:
        """All blocks of a symmetric operator, from one product for each of their columns."""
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
    rounding = _ROUNDINGS * torch.finfo(values.dtype).eps * values.abs().amax(-1, keepdim=True)
    return torch.where(values.abs() > rounding, values, 0.0), axes


class BlockRoot:
    """The root of the positive part of the Hessian.

    It is the symmetric root, which scales with the Hessian whatever axes ``eigh`` chose.
    """

    def __init__(self, blocks: Blocks, matrices: Tensor, is_symmetric: bool = True) -> None:
        self._blocks, self._matrices = blocks, matrices
        values, axes = spectrum(matrices)
        self._lengths = values.clamp_min(0).sqrt()
        self._factor = axes * self._lengths[..., None, :]
        self._axes, self.shape = axes, values.shape
        self._factor = self._factor @ axes.mT if is_symmetric else self._factor
        self.weights = self._factor.square().sum(-2)
        self._values = values

    # These two wait for the device, and a training step asks for neither.
    @cached_property
    def is_whole(self) -> bool:
        matrices = self._matrices
        rounding = _ROUNDINGS * torch.finfo(matrices.dtype).eps * matrices.abs().sum()
        return bool((matrices - matrices.mT).abs().sum() <= rounding)

    @cached_property
    def concave(self) -> Root | None:
        return BlockRoot(self._blocks, -self._matrices) if (self._values < 0).any() else None

    def concentrated(self) -> Root:
        return BlockRoot(self._blocks, self._matrices, is_symmetric=False)

    def apply(self, vector: Tensor) -> Tensor:
        return self._blocks.joined(times(self._factor, vector))

    def transpose(self, outputs: Tensor) -> Tensor:
        return times(self._factor.mT, self._blocks.split(outputs))

    def solved(self, outputs: Tensor) -> Tensor:
        """``S⁺ outputs``."""
        along = times(self._axes.mT, self._blocks.split(outputs))
        return times(self._axes, torch.where(self._lengths > 0, along / self._lengths, 0.0))

    @property
    def projector(self) -> Tensor:
        """For each block, on the directions that have curvature."""
        return (self._axes * (self._lengths > 0)[..., None, :]) @ self._axes.mT
