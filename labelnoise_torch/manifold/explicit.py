"""The Jacobian ``A`` of a small problem as a matrix, at one point or at many."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial

import torch
from torch import Tensor
from torch.func import vmap

from ..per_example.jacobian import ExampleJacobian
from ..support.memory import raise_if_out_of_memory
from ..support.tape import OtherPathError, Tape
from .derivatives import Derivatives
from .linearisation import Linearisation
from .precision import SPECTRUM_NOISE, epsilon

_POINTS_BEFORE_TAPE = 4  # a recording and its trial cost about as much as these


@dataclass(frozen=True)
class Explicit:
    """Each has a row for each path. ``trace_gradient()`` is ``∇ tr(A S Aᵀ)``."""

    residual: Tensor
    matrix: Tensor
    trace_gradient: Callable[[], Tensor]


class ExplicitJacobians:
    """A path asks for the same operations at one point after another, so they are recorded once
    and replayed. ``scales`` are those of the trace."""

    def __init__(self, derivatives: Derivatives, scales: Tensor | None) -> None:
        self._derivatives, self._scales = derivatives, scales
        self._points = 0
        self._tape: Tape | None = None

    def at(self, x: Tensor) -> Explicit:
        self._points += len(x) == 1
        if len(x) == 1 and self._points == _POINTS_BEFORE_TAPE and self._derivatives.is_small:
            self._tape = self._tried_tape(x)
        if len(x) == 1 and self._tape is not None:
            try:
                residual, matrix, gradient = self._tape(x)
                return Explicit(residual, matrix, lambda: gradient)
            except OtherPathError:
                pass
        return self._by_rows(x)

    def _tried_tape(self, x: Tensor) -> Tape | None:
        """If it agrees with the model at a point far from its own."""
        with self._derivatives.objective._alone_at(x[0]) as loss:
            far = loss.distant_point(1.0)[None]
        try:
            tape = Tape(lambda point: _filled(self._by_examples(point) or self._by_rows(point)), x)
            pairs = zip(tape(far), _filled(self._by_rows(far)), strict=True)
            rtol = epsilon(x, SPECTRUM_NOISE)
            return tape if all((a - b).norm() <= rtol * b.norm() for a, b in pairs) else None
        except Exception as error:  # the model stays right, whatever a replay cannot do
            raise_if_out_of_memory(error)
            return None

    def _trace_gradient(self, matrix: Tensor, leaves: list[Tensor]) -> list[Tensor]:
        if not matrix.requires_grad:
            return [torch.zeros_like(leaf) for leaf in leaves]
        cotangent = matrix.detach() * (2 if self._scales is None else 2 * self._scales)
        found = torch.autograd.grad(matrix, leaves, cotangent, True, materialize_grads=True)
        return list(found)

    @torch.enable_grad()
    def _by_rows(self, x: Tensor) -> Explicit:
        """A backward pass for each output. The graph stays, for the trace."""
        derivatives, leaf = self._derivatives, x.detach().requires_grad_()
        residual = derivatives.residuals(leaf)

        def pull_back(row: Tensor) -> Tensor:
            cotangent = row.expand_as(residual)
            return torch.autograd.grad(residual, leaf, cotangent, create_graph=True)[0]

        parts = torch.eye(derivatives.outputs).to(x).split(derivatives.chunk(len(x)))
        rows = [vmap(pull_back, out_dims=1)(part) for part in parts]
        matrix = torch.cat(rows, 1) if len(rows) > 1 else rows[0]
        gradient = partial(self._trace_gradient, matrix, [leaf])
        return Explicit(residual.detach(), matrix.detach(), lambda: gradient()[0])

    @torch.enable_grad()
    def _by_examples(self, x: Tensor) -> Explicit | None:
        """One pass serves all examples. It takes more Python, so it pays only in a replay."""
        jacobian, matrices, gradients = Linearisation(self._derivatives, x[0]), [], []
        for block in jacobian.blocks():
            passes = jacobian.passes(ExampleJacobian, block)
            if not passes.is_separable or len(passes.order) > passes.layout.examples**2:
                return None
            matrices.append(passes.matrix())
            pieces = self._trace_gradient(matrices[-1], block.batch.leaves)
            gradients.append(torch.cat([piece.reshape(-1) for piece in pieces]))
        matrix = torch.cat(matrices) if len(matrices) > 1 else matrices[0]
        gradient = sum(gradients[1:], gradients[0])[None]
        return Explicit(jacobian.residual[None], matrix.detach()[None], lambda: gradient)


def _filled(explicit: Explicit) -> tuple[Tensor, Tensor, Tensor]:
    return explicit.residual, explicit.matrix, explicit.trace_gradient()
