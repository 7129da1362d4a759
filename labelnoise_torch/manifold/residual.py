"""The misfit of a model's outputs, scaled so that its Jacobian is a root of the Hessian."""

import math
from dataclasses import dataclass
from functools import cached_property

import torch
from torch import Tensor

from ..losses import Root
from ..objective import BatchLoss
from .errors import NO_MINIMISER, AssumptionError


@dataclass(frozen=True)
class Segment:
    """The stretch of the residual that one loss call brings, frozen at its ideal outputs."""

    place: int  # among the calls of its batch
    ideal: Tensor
    root: Root
    ruled_out: Tensor | None

    def misfit(self, outputs: Tensor) -> Tensor:
        gap = outputs - self.ideal
        return self.root.transpose(
            gap if self.ruled_out is None else gap.masked_fill(self.ruled_out, 0)
        )


class Residual:
    """``ρ = Sᵀ (outputs − ideal)``, for a loss that is a plain sum of known losses.

    It is zero on the manifold, and there ``H = Aᵀ A`` with ``A = ∂ρ``.
    """

    def __init__(self) -> None:
        self.by_batch: dict[int, list[Segment]] = {}
        self.rows: dict[int, slice] = {}  # of each batch
        self._length = 0
        self.offset: Tensor | None = None  # as if the targets had moved by this

    def add(self, batch: BatchLoss, share: float) -> None:
        segments = self.by_batch[batch.index] = []
        for call in batch.convex_calls:
            scale, ideal = call.scale * share, call.ideal()
            if not ideal.isfinite().all():
                raise AssumptionError(NO_MINIMISER)
            place = batch.calls.index(call)
            segments.append(Segment(place, ideal, call.root(scale, ideal), call.ruled_out))
        start = self._length
        self._length += sum(segment.root.shape.numel() for segment in segments)
        self.rows[batch.index] = slice(start, self._length)

    @property
    def segments(self) -> list[Segment]:
        return [segment for own in self.by_batch.values() for segment in own]

    def __len__(self) -> int:
        return self._length

    @cached_property
    def scale(self) -> float:
        """Its length, were every output wrong by about its own size."""
        lengths = (s.root.transpose(1 + s.ideal.abs()).norm().item() for s in self.segments)
        return math.hypot(*lengths)

    def of(self, batch: BatchLoss) -> Tensor:
        pieces = [
            s.misfit(batch.calls[s.place].outputs).reshape(-1) for s in self.by_batch[batch.index]
        ]
        whole = torch.cat(pieces)
        return whole if self.offset is None else whole - self.offset[self.rows[batch.index]]
