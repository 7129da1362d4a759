"""An objective whose data is held in memory: its residual, and its derivatives up to the third.

Where the loss is a plain sum of known losses, the *residual* is the misfit of all ``M`` outputs,

    ρ(x) = Rᵀ (outputs(x) − ideal)            of shape (M,)

with ``R Rᵀ`` the Hessian of the loss in its outputs, at their ideal values. It is zero on the
manifold, and there the Hessian in the weights is ``H = Aᵀ A``, with ``A = ∂ρ`` of shape ``(M, D)``.
``T[u, v]`` is the third derivative of the loss along two directions, of shape ``(D,)``.
"""

import math
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from functools import cached_property, partial
from typing import TypeVar

import torch
from torch import Tensor
from torch.func import grad, vmap

from ..losses import Root
from ..objective import (
    EMPTY,
    BatchLoss,
    Check,
    Cost,
    ObjectiveSpec,
    PointLoss,
    batches_at_once,
    has_second_derivative,
)
from ..support.graph import NOT_SMOOTH
from ..support.internals import watching_operations
from .assumptions import AssumptionError, NoMinimiserError, has_kink

T = TypeVar("T")

_WORKING_NUMBERS = 2**25  # in the activations of all the passes that run at once
_SMALL_NUMBERS = 2**17  # below, an operation costs more to start than to run
_LINES_FOR_KINKS = 3  # one line through a small model may miss its kink

_SMOOTH = Check[bool]("is smooth")
_NO_CHECKPOINTING = "The geometry of the manifold needs activation checkpointing turned off."


def each_row(function: Callable[..., T], *tensors: Tensor) -> T:
    """``vmap``, without its cost where there is one row."""
    if len(tensors[0]) > 1:
        return vmap(function)(*tensors)
    result = function(*(tensor[0] for tensor in tensors))
    return tuple(r[None] for r in result) if isinstance(result, tuple) else result[None]  # type: ignore[return-value,index]


@dataclass(frozen=True)
class Segment:
    """The stretch of the residual that one loss call brings."""

    place: int  # among the calls of its batch
    ideal: Tensor
    root: Root  # R
    ruled_out: Tensor | None  # masked classes, whose outputs have no say

    def misfit(self, batch: BatchLoss) -> Tensor:
        gap = batch.calls[self.place].outputs - self.ideal
        if self.ruled_out is not None:
            gap = gap.masked_fill(self.ruled_out, 0)
        return self.root.transpose(gap).reshape(-1)


class Residual:
    """``ρ``, batch by batch. Its length is ``M``."""

    def __init__(self) -> None:
        self.by_batch: dict[int, list[Segment]] = {}
        self.rows: dict[int, slice] = {}  # of each batch
        self.offset: Tensor | None = None  # as if the targets had moved by this

    def add(self, batch: BatchLoss, share: float) -> None:
        """Append the outputs of a batch, which has this share of the loss."""
        segments = self.by_batch[batch.index] = []
        for call in batch.convex_calls:
            scale, ideal = call.scale * share, call.ideal()
            if not ideal.isfinite().all():
                raise NoMinimiserError
            place = batch.calls.index(call)
            segments.append(Segment(place, ideal, call.root(scale, ideal), call.ruled_out))
        start, size = len(self), sum(segment.root.shape.numel() for segment in segments)
        self.rows[batch.index] = slice(start, start + size)

    def __len__(self) -> int:
        return next(reversed(self.rows.values())).stop if self.rows else 0

    @cached_property
    def scale(self) -> float:
        """Its norm, were every output wrong by about its own size."""
        segments = [segment for own in self.by_batch.values() for segment in own]
        return math.hypot(*(s.root.transpose(1 + s.ideal.abs()).norm().item() for s in segments))

    def of(self, batch: BatchLoss) -> Tensor:
        """The rows of one batch."""
        whole = torch.cat([segment.misfit(batch) for segment in self.by_batch[batch.index]])
        return whole if self.offset is None else whole - self.offset[self.rows[batch.index]]


class Derivatives:
    """The derivatives of an objective at many points at once, by ``torch.func``.

    The objective is inspected once, at ``x``. Some known losses, such as ``huber_loss`` and
    ``kl_div``, often serve as penalties, which never reach their floor. So with one of them there
    is no residual if ``has_dense_hessian``: the Hessian is then small enough to be formed instead.

    Attributes:
        objective: The same, with its batches in a list.
        size: ``D``.
        outputs: ``M``. It is 0, and ``residual`` is empty, unless the loss is a plain sum of known
            losses that are regular at their minimum.
        irregularity: Why one of them is not, in words.
        shares: Each batch's share of the loss.
        used: The places of the parameters that get a gradient.
        flops: The work of a forward pass over all batches.
        holds_all_batches: Whether the graphs of all batches fit in memory together.
    """

    def __init__(
        self, objective: ObjectiveSpec, x: Tensor, has_dense_hessian: bool = False
    ) -> None:
        self.size, self.residual, self._start = len(x), Residual(), x
        self.irregularity: str | None = None
        self.is_differentiable = self._has_residual = True
        self._operations: set[str] = set()
        self.used: set[int] = set()
        with objective.at(x, higher_order=True) as loss:
            self.objective = objective.in_memory(loss)
            loss, cost, weights = loss.over(self.objective.batches), Cost(), dict[int, float]()
            with watching_operations(cost.add):
                loss.visit(lambda batch: weights.update({batch.index: batch.weight}))
            total = sum(weights.values())
            if not total:
                raise ValueError(EMPTY)
            self.shares = {index: weight / total for index, weight in weights.items()}
            self._activations, self.flops = cost.numbers, cost.flops
            loss.visit(partial(self._inspect, loss, has_dense_hessian and not loss.is_noisy))
            if self._has_residual and not self.irregularity:
                loss.visit(lambda batch: self.residual.add(batch, self.shares[batch.index]))
        self.outputs = len(self.residual)
        self.holds_all_batches = len(weights) == 1 or batches_at_once(cost, x.device) > 0

    def _inspect(self, loss: PointLoss, must_be_primary: bool, batch: BatchLoss) -> None:
        self.is_differentiable = self.is_differentiable and has_second_derivative(loss, batch)
        self._operations |= batch.graph.kinds
        self.used.update(batch.graph.parameter_at.values())
        if not batch.is_plain_sum:
            self._has_residual = False
            return
        for call in batch.convex_calls:
            self.irregularity = self.irregularity or call.irregularity
            if must_be_primary and not call.is_primary:
                self._has_residual = False

    @property
    def is_small(self) -> bool:
        """Whether the time goes on starting operations, and not on their work."""
        return self._activations + self.size <= _SMALL_NUMBERS

    @cached_property
    def kinked_operations(self) -> list[str]:
        """Those of the model that can make a kink, such as ``Relu``."""
        return sorted({kind.split("Backward")[0] for kind in NOT_SMOOTH & self._operations})

    def chunk(self, paths: int) -> int:
        """How many directions to differentiate in at once, for each of ``paths`` points."""
        return max(1, _WORKING_NUMBERS // (paths * (self._activations + self.size)))

    def require_differentiable(self) -> None:
        if not self.is_differentiable:
            raise AssumptionError(
                "The geometry of the manifold needs second derivatives, and this model has an "
                "operation without them. Write that operation in plain torch operations."
            )

    def require_smooth(self) -> None:
        """Raise if the loss has a kink. A model with ``kinked_operations`` is checked at every
        call, and any other only once."""
        checks, kinked = self.objective.checks, self.kinked_operations
        if checks.known(_SMOOTH):
            return
        if has_kink(self.objective, self._start, _LINES_FOR_KINKS if kinked else 1):
            cause = f", probably from {' or '.join(kinked)}" if kinked else ""
            raise AssumptionError(
                self.irregularity
                or f"The limit needs a smooth loss, and this one has kinks: its gradient jumps"
                f"{cause}. To predict SGD on a ReLU network, use labelnoise_torch.forecast. The "
                "trace and the distance still make sense."
            )
        checks.keep(_SMOOTH, not kinked)

    def each_batch(self, x: Tensor, skipped: int = 0) -> Iterator[tuple[PointLoss, BatchLoss]]:
        """The batches at ``x``, one at a time. The model is not held while one is handed out."""
        for index in list(self.shares)[skipped:]:
            with self.objective.alone_at(x, higher_order=True) as loss:
                (batch,) = _batch_losses(loss, [index])
            yield loss, batch

    def _over_batches(self, x: Tensor, use: Callable[[BatchLoss], T]) -> list[T]:
        """``x`` itself is differentiated, and may belong to a transform of ``torch.func``."""
        leaves = self.objective.state.split(x)
        if self.objective.checks.writes_weights:
            leaves = [leaf.clone() for leaf in leaves]
        with torch.enable_grad(), self.objective.holding(x, leaves, higher_order=True) as loss:
            return [use(batch) for batch in _batch_losses(loss, self.shares)]

    def value(self, x: Tensor) -> Tensor:
        """``L(x)``. ``x`` has to require a gradient, or be inside ``grad``."""
        terms = self._over_batches(x, lambda batch: self.shares[batch.index] * batch.value)
        return sum(terms[1:], terms[0])

    def _residual(self, x: Tensor) -> Tensor:
        return torch.cat(self._over_batches(x, self.residual.of))

    def residuals(self, points: Tensor) -> Tensor:
        """``ρ`` at each row: ``(paths, D)`` to ``(paths, M)``."""
        with torch.enable_grad():
            if len(points) > 1:
                # Under vmap alone, nothing would show which losses depend on the parameters.
                return vmap(lambda x: torch.func.vjp(self._residual, x)[0])(points)
            if points.requires_grad:
                return self._residual(points[0])[None]
        pieces = [self.residual.of(batch).detach() for _, batch in self.each_batch(points[0])]
        return torch.cat(pieces)[None]

    def third(self, x: Tensor, left: Tensor, right: Tensor) -> Tensor:
        """``Σⱼ T[leftⱼ, rightⱼ]`` at each row of ``x``, for directions ``(paths, j, D)``."""

        def at_point(x: Tensor, left: Tensor, right: Tensor) -> Tensor:
            def curvature(x: Tensor) -> Tensor:
                _, products = torch.func.vjp(grad(self.value), x)  # type: ignore[misc]
                return (vmap(products)(left)[0] * right).sum()

            return grad(curvature)(x)

        total, step = torch.zeros_like(x), self.chunk(len(x))
        for start in range(0, left.shape[1], step):
            block = slice(start, start + step)
            total += each_row(at_point, x, left[:, block], right[:, block])
        return total


def _batch_losses(loss: PointLoss, indices: Iterable[int]) -> list[BatchLoss]:
    """These graphs outlive the held model, when a recomputation would see other weights."""
    with torch.autograd.graph.disable_saved_tensors_hooks(_NO_CHECKPOINTING):
        return [loss.evaluate(loss.data[index], index) for index in indices]  # type: ignore[index]
