"""A shortcut for one path of a small model: a ``DenseFrame`` that answers from a recording.

Two things are recorded: the *motion*, which is the drift's ``P S ∇ tr(S H)`` with Newton's step,
and the projection ``P v``. Both are built from products with ``A`` and a Cholesky factor of
``A S Aᵀ``. That does less arithmetic than forming ``A``, and takes more Python, which a replay does
not pay for. A recording takes rows of the shape ``(D,)``: the point, and then ``v`` if it has one.
"""

from collections.abc import Callable, Hashable
from functools import cached_property, partial

import torch
from torch import Tensor

from ..accelerators.tape import Replay, ReplayError
from ..support.validation import validating
from .dense import DenseFrame
from .derivatives import Derivatives
from .linearisation import Linearisation

_LEAST_PIVOT = 1e-3  # against the largest: the Gram matrix then gives some nine digits
_DISTANCE = 0.1  # of the size of the weights, to where a recording is checked


def _recordable(derivatives: Derivatives, scales: Tensor | None, rows: Tensor) -> list[Tensor]:
    """The motion for one row, and ``P v`` for two."""
    jacobian = Linearisation(derivatives, rows[0])

    def push(gradient: Tensor) -> Tensor:
        return gradient if scales is None else gradient * scales

    def least_norm(outputs: Tensor) -> Tensor:
        return push(jacobian.transpose(torch.cholesky_solve(outputs[:, None], factor)[:, 0]))

    with validating():  # the model's own branches are all in its forward pass
        gram = jacobian.factored_gram(scales, rows.dtype)
        if gram is None:
            raise ReplayError
        factor, failure = torch.linalg.cholesky_ex(gram[0])
        v = rows[1] if len(rows) > 1 else push(jacobian.trace_gradient(scales))
        tangent = v - least_norm(jacobian.apply(v))
        if len(rows) > 1:
            results = [tangent[None, None]]
        else:
            results = [tangent[None], least_norm(jacobian.residual)[None]]
    # This branch is recorded, so every replay checks that the Gram matrix is well-conditioned.
    pivots = factor.diagonal()
    if failure or not pivots.amin() > _LEAST_PIVOT * pivots.amax():
        raise ReplayError
    return results


def _plain(derivatives: Derivatives, scales: Tensor | None, rows: Tensor) -> list[Tensor]:
    """The same by the plain route."""
    frame = DenseFrame(derivatives, rows[:1], scales)
    if len(rows) > 1:
        return [frame.tangent(rows[None, 1:])]
    return [frame.trace_slope(), frame.correction(frame.x)]


def replayed_frames(
    derivatives: Derivatives, scales: Tensor | None
) -> Callable[[Tensor], DenseFrame]:
    """A function from points to frames, which share their recordings."""

    def distant(rows: Tensor) -> Tensor:
        with derivatives.objective.alone_at(rows[0]) as loss:
            return torch.cat([loss.distant_point(_DISTANCE)[None], rows[1:]])

    routes = partial(_recordable, derivatives, scales), partial(_plain, derivatives, scales)
    motion, tangent = Replay(*routes, distant), Replay(*routes, distant)
    return partial(_ReplayedFrame, derivatives, scales=scales, motion=motion, tangent=tangent)


class _ReplayedFrame(DenseFrame):
    """Each method asks a recording first. If that has no answer, it takes the plain route."""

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
        if key is None or vectors.shape[1] != 1:
            return super().tangent(vectors)
        rows = torch.cat([self.x, vectors[0]])
        self._tangent.note_use(rows)
        found = self._tangent(rows)
        return found[0] if found else super().tangent(vectors)
