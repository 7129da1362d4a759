"""A shortcut for one path of a small model: a ``DenseFrame`` that answers from a recording.

What is recorded is a ``MatrixFreeFrame`` with a direct solve. That does less arithmetic than
forming ``A``, and takes more Python, which a replay does not pay for.
"""

from collections.abc import Callable, Hashable
from functools import cached_property, partial

import torch
from torch import Tensor

from ..accelerators.tape import Replay, ReplayError
from ..support.validation import validating
from .dense import DenseFrame
from .derivatives import Derivatives
from .frame import ResidualFrame
from .matrix_free import GramSolver, MatrixFreeFrame

_LEAST_PIVOT = 1e-3  # against the largest: the Gram matrix then gives some nine digits
_DISTANCE = 0.1  # of the size of the weights, to where a recording is checked

# Given a frame and some rows, of which the first is its point.
_Quantities = Callable[[ResidualFrame, Tensor], list[Tensor]]


def _slope_and_correction(frame: ResidualFrame, rows: Tensor) -> list[Tensor]:
    return [frame.trace_slope(), frame.correction(frame.x)]


def _tangent(frame: ResidualFrame, rows: Tensor) -> list[Tensor]:
    return [frame.tangent(rows[None, 1:])]


class _DirectSolver(GramSolver):
    factor: Tensor

    def solve(self, jacobian: object, scales: object, target: Tensor, *_: object) -> Tensor:  # type: ignore[override]
        return torch.cholesky_solve(target[:, None], self.factor)[:, 0]


def _replay(quantities: _Quantities, derivatives: Derivatives, scales: Tensor | None) -> Replay:
    def recordable(rows: Tensor) -> list[Tensor]:
        solver = _DirectSolver(rtol=0.0, has_room=True, asked=rows.dtype)
        frame = MatrixFreeFrame(derivatives, rows[:1], scales, solver)
        jacobian = frame.linearisation
        with validating():  # the model's own branches are all in its forward pass
            gram = jacobian.factored_gram(scales, rows.dtype)
            if gram is None:
                raise ReplayError
            solver.factor, failure = torch.linalg.cholesky_ex(gram[0])
            least, most = solver.factor.diagonal().aminmax()
            return [(failure == 0) & (least > _LEAST_PIVOT * most), *quantities(frame, rows)]

    def plain(rows: Tensor) -> list[Tensor]:
        return quantities(DenseFrame(derivatives, rows[:1], scales), rows)

    def distant(rows: Tensor) -> Tensor:
        with derivatives.objective.alone_at(rows[0]) as loss:
            return torch.cat([loss.distant_point(_DISTANCE)[None], rows[1:]])

    return Replay(recordable, plain, distant)


def replayed_frames(
    derivatives: Derivatives, scales: Tensor | None
) -> Callable[[Tensor], DenseFrame]:
    """A function from points to frames, which share their recordings."""
    motion, tangent = (_replay(f, derivatives, scales) for f in (_slope_and_correction, _tangent))
    return partial(_ReplayedFrame, derivatives, scales=scales, motion=motion, tangent=tangent)


class _ReplayedFrame(DenseFrame):
    def __init__(
        self,
        derivatives: Derivatives,
        x: Tensor,
        scales: Tensor | None,
        motion: Replay,
        tangent: Replay,
        rank: int | None = None,
    ) -> None:
        super().__init__(derivatives, x, scales, rank)
        self._motion, self._tangent = motion, tangent

    def moved(self, points: Tensor, keeps_rank: bool = True) -> DenseFrame:
        if len(points) > 1:
            return super().moved(points, keeps_rank)
        replays, rank = (self._motion, self._tangent), self.rank if keeps_rank else None
        return _ReplayedFrame(self.derivatives, points, self.scales, *replays, rank)

    @cached_property
    def _own_motion(self) -> list[Tensor] | None:
        return self._motion(self.x)

    def is_regular(self) -> Tensor:
        found = self._own_motion
        return found[0].sum(1).isfinite() if found else super().is_regular()

    def trace_slope(self) -> Tensor:
        found = self._own_motion
        if not found:
            self._motion.note_use(self.x)
            found = self._motion(self.x)
        return found[0] if found else super().trace_slope()

    def correction(self, points: Tensor, tolerance: float = 0.0) -> Tensor:
        found = self._motion(points)
        return found[1] if found else super().correction(points, tolerance)

    def tangent(self, vectors: Tensor, key: Hashable = None) -> Tensor:
        if key is None or vectors.shape[1] > 1:
            return super().tangent(vectors)
        rows = torch.cat([self.x, vectors[0]])
        self._tangent.note_use(rows)
        found = self._tangent(rows)
        return found[0] if found else super().tangent(vectors)
