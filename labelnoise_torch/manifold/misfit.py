"""The Gauss-Newton model of a plain sum of known losses, at one point:

    L(x + δ) ≈ L(x) + (‖r + A δ‖² − ‖r‖²) / 2        with A = Sᵀ J and Aᵀ r = ∇L

``J`` is the Jacobian of the outputs, and ``S Sᵀ`` the Hessian of the loss in them, at their present
values. ``A`` has the shape ``(M, D)``, and the *misfit* ``r`` has the shape ``(M,)``.
"""

import math
from functools import cached_property
from itertools import accumulate, pairwise

import torch
from torch import Tensor

from ..objective import BatchLoss, PointLoss
from ..per_example import ExampleJacobian, lasting_outcome
from ..support.graph import backward, flattened
from ..support.randomness import generator_for
from ..support.rounding import SAME_DERIVATIVE, rounding
from .gram import HELD_NUMBERS, factored_gram

# Against the rounding of the loss. A smaller excess has lost its digits, and ‖r‖² / 2 has not.
_RESOLVED_EXCESS = 10


class _BatchMisfit:
    """The rows of one batch, which has this ``share`` of the loss."""

    def __init__(self, batch: BatchLoss, share: float) -> None:
        calls = batch.convex_calls
        self.batch, self.share = batch, share
        self.roots = [call.root(share * call.scale, call.outputs.detach()) for call in calls]
        self._slopes = [call.gradient(share * call.scale) for call in calls]
        self.pieces = [root.solved(g) for root, g in zip(self.roots, self._slopes, strict=True)]
        self.size = sum(piece.numel() for piece in self.pieces)

    def cotangents(self, c: Tensor) -> list[Tensor]:
        pairs = zip(self.roots, c.split([piece.numel() for piece in self.pieces]), strict=True)
        return [root.apply(piece.view(root.shape)) for root, piece in pairs]

    def is_whole(self, slack: float) -> bool:
        """Whether ``S r`` is all of the slope. It is not where the loss falls without curvature."""
        return all(
            (root.apply(piece) - slope).norm() <= SAME_DERIVATIVE * slope.norm() + slack
            for root, piece, slope in zip(self.roots, self.pieces, self._slopes, strict=True)
        )


class Misfit:
    """The model, while ``loss`` is held. It keeps the graphs of all batches, on one rank.

    ``is_checked`` says that an earlier step of this search has found the examples to be apart.

    Attributes:
        r: The misfit.
        excess: The loss above its floor.
    """

    def __init__(self, loss: PointLoss, batches: list[BatchLoss], is_checked: bool = False) -> None:
        self._is_checked = is_checked
        self._loss, total = loss, sum(batch.weight for batch in batches)
        self._parts = [_BatchMisfit(batch, batch.weight / total) for batch in batches]
        ends = accumulate((part.size for part in self._parts), initial=0)
        self._rows = [slice(*pair) for pair in pairwise(ends)]
        self.r = torch.cat([piece.reshape(-1) for part in self._parts for piece in part.pieces])
        value = sum(part.share * part.batch.value.item() for part in self._parts)
        self.excess = sum(part.share * part.batch.excess().item() for part in self._parts)
        if not math.isfinite(value + self.excess):
            self.excess = math.inf
        elif self.excess < _RESOLVED_EXCESS * rounding(self.r) * abs(value):
            self.excess = (self.r @ self.r).item() / 2

    @classmethod
    def of(cls, loss: PointLoss, is_checked: bool = False) -> "Misfit | None":
        """``None`` if the loss has another form at this point."""
        batches: list[BatchLoss] = []
        loss.visit(batches.append, must_be_finite=False)
        return (
            cls(loss, batches, is_checked) if batches and all(map(is_modelled, batches)) else None
        )

    @property
    def is_whole(self) -> bool:
        """Whether ``Aᵀ r`` is the gradient."""
        return all(part.is_whole(rounding(self.r) / part.size) for part in self._parts)

    @property
    def curved_rows(self) -> int:
        """How many rows are not those of an ignored label or a masked class."""
        return sum(int(root.weights.count_nonzero()) for part in self._parts for root in part.roots)

    @property
    def has_room(self) -> bool:
        """Whether the factors of all batches can be held at once."""
        return sum(each.numbers_in_factors() for each in self.jacobians) <= HELD_NUMBERS

    @cached_property
    def jacobians(self) -> list[ExampleJacobian]:
        """``A``, batch by batch."""
        checks, generator = self._loss.checks, generator_for(self.r.device, "separation")
        found = []
        for part in self._parts:
            outcome = lasting_outcome(part.batch, checks) if self._is_checked else None
            found.append(ExampleJacobian(part.batch, part.roots, checks, generator, outcome))
        return found

    def gram(self, zeros: Tensor) -> Tensor | None:
        """``A Aᵀ`` in these ``zeros``, or ``None`` if the factors of the layers do not give it."""
        found = factored_gram(zeros, self._rows, lambda skipped: iter(self.jacobians[skipped:]))
        return None if found is None else found[0]

    def cotangents(self, c: Tensor) -> list[list[Tensor]]:
        """``S c``, for each of the outputs of each batch."""
        return [
            part.cotangents(c[rows]) for part, rows in zip(self._parts, self._rows, strict=True)
        ]

    def pulled_back(self, cotangents: list[list[Tensor]]) -> Tensor:
        """``Jᵀ`` times the ``cotangents``, which may be those of another point."""
        leaves = self._loss.leaves
        terms = [
            flattened(backward(part.batch.outputs, leaves, own), leaves)
            for part, own in zip(self._parts, cotangents, strict=True)
        ]
        return sum(terms[1:], terms[0])

    @property
    def shapes(self) -> list[list[torch.Size]]:
        """Those of the outputs of each batch."""
        return [[outputs.shape for outputs in part.batch.outputs] for part in self._parts]


def is_modelled(batch: BatchLoss) -> bool:
    """Whether its loss is a plain sum of known losses with a curved minimum, in full precision."""
    calls, dtype = batch.convex_calls, batch.leaves[0].dtype
    return (
        batch.is_plain_sum
        and not (batch.stops_gradients or batch.has_batch_statistics)
        # Reentrant checkpointing is one such, and hides its parameters from the graph.
        and not batch.output_graph.has_custom_backward
        and all(not call.irregularity and call.outputs.dtype == dtype for call in calls)
    )
