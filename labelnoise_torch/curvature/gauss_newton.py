"""The Gauss-Newton matrix ``G = Aᵀ A``, where ``A`` is the Jacobian of the whitened outputs."""

from collections.abc import Sequence
from functools import cached_property

import torch
from torch import Tensor

from ..linalg.vectors import Product
from ..losses.family import Root
from ..objective.batch_loss import BatchLoss
from ..objective.graph import backward, filled, flattened
from ..objective.hessian import operator
from ..objective.point_loss import PointLoss


class WhitenedJacobian:
    """``A = Sᵀ J`` for one batch. Output-space vectors are flat."""

    def __init__(self, loss: PointLoss, batch: BatchLoss, roots: Sequence[Root]) -> None:
        self._split, self._leaves, self._roots = loss.state.split, loss.leaves, roots
        self._outputs = batch.outputs
        self.sizes = [root.shape.numel() for root in roots]

    @cached_property
    def _transposed(self) -> tuple[list[Tensor], list[Tensor | None]]:
        """``Jᵀ c`` is linear in ``c``, so its derivative is ``J``: no forward mode is needed."""
        handles = [torch.zeros_like(output).requires_grad_() for output in self._outputs]
        return handles, backward(self._outputs, self._leaves, handles, create_graph=True)

    def apply(self, v: Tensor) -> Tensor:
        handles, gradients = self._transposed
        pairs = [(g, p) for g, p in zip(gradients, self._split(v), strict=True) if g is not None]
        changes = filled(backward([g for g, _ in pairs], handles, [p for _, p in pairs]), handles)
        whitened = (root.transpose(c) for root, c in zip(self._roots, changes, strict=True))
        return torch.cat([piece.reshape(-1) for piece in whitened])

    def transpose(self, c: Tensor) -> Tensor:
        pieces = zip(self._roots, c.split(self.sizes), strict=True)
        cotangents = [root.apply(piece.view(root.shape)) for root, piece in pieces]
        return flattened(backward(self._outputs, self._leaves, cotangents), self._leaves)


def gauss_newton(loss: PointLoss) -> Product:
    def build(batch: BatchLoss) -> Product:
        jacobian = WhitenedJacobian(loss, batch, batch.roots())
        return lambda v: jacobian.transpose(jacobian.apply(v))

    return operator(loss, build)
