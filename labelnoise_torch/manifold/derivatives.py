"""Derivatives of an objective up to the third, at many points at once, with ``torch.func``."""

from collections.abc import Callable, Iterable, Iterator
from functools import cached_property, partial
from typing import TypeVar

import torch
from torch import Tensor
from torch.func import grad, vmap

from ..objective import (
    EMPTY,
    BatchLoss,
    Cost,
    ObjectiveSpec,
    PointLoss,
    batches_at_once,
    has_second_derivative,
)
from ..support.graph import NOT_SMOOTH
from ..support.internals import OperationWatcher
from .errors import AssumptionError
from .kinks import has_kink
from .residual import Residual

T = TypeVar("T")
_WORKING_NUMBERS, _SMALL_NUMBERS = 2**25, 2**17
_LINES_FOR_SUSPECTS = 3  # one line through a small model may miss its kink

_NO_CHECKPOINTING = "The geometry of the manifold needs activation checkpointing turned off."


def each_row(function: Callable[..., T], *tensors: Tensor, chunk: int | None = None) -> T:
    """``vmap``, without its cost where there is one row."""
    if len(tensors[0]) > 1:
        return vmap(function, chunk_size=chunk)(*tensors)
    result = function(*(tensor[0] for tensor in tensors))
    return tuple(r[None] for r in result) if isinstance(result, tuple) else result[None]  # type: ignore[return-value,index]


class Derivatives:
    """Of an objective whose data is held in memory.

    ``residual`` is empty, and ``outputs`` is 0, unless the loss is a plain sum of known losses
    that are regular at their minimum. ``irregularity`` says why one is not.
    """

    def __init__(
        self, objective: ObjectiveSpec, x: Tensor, has_dense_hessian: bool = False
    ) -> None:
        self.size, self.residual, self._start = len(x), Residual(), x
        self.irregularity: str | None = None
        self.is_differentiable = self._has_residual = True
        self._kinds: set[str] = set()
        self.used: set[int] = set()  # the places of the parameters that get a gradient
        with objective.at(x, higher_order=True) as loss:
            self.objective = objective.in_memory(loss)
            loss, cost, weights = loss.over(self.objective.batches), Cost(), dict[int, float]()
            with OperationWatcher(cost.add):
                loss.visit(lambda batch: weights.update({batch.index: batch.weight}))
            if not (total := sum(weights.values())):
                raise ValueError(EMPTY)
            self.shares = {index: weight / total for index, weight in weights.items()}
            self._activations, self.flops = cost.numbers, cost.flops
            # A term that is not primary may be a penalty, whose outputs never get to its ideal.
            loss.visit(partial(self._inspect, loss, has_dense_hessian and not loss.is_noisy))
            if self._has_residual and not self.irregularity:
                loss.visit(lambda batch: self.residual.add(batch, self.shares[batch.index]))
        self.outputs = len(self.residual)
        self.holds_all_batches = len(weights) == 1 or batches_at_once(cost, x.device) > 0

    def _inspect(self, loss: PointLoss, must_be_primary: bool, batch: BatchLoss) -> None:
        self.is_differentiable = self.is_differentiable and has_second_derivative(loss, batch)
        self._kinds |= batch.graph.kinds
        self.used.update(batch.graph.parameter_at.values())
        self._has_residual &= batch.is_plain_sum
        for call in batch.convex_calls if batch.is_plain_sum else ():
            self.irregularity = self.irregularity or call.irregularity
            self._has_residual &= call.is_primary or not must_be_primary

    @property
    def is_small(self) -> bool:
        """Whether the time goes on starting operations, and not on their work."""
        return self._activations + self.size <= _SMALL_NUMBERS

    @cached_property
    def suspects(self) -> list[str]:
        """The operations that can make a kink."""
        return sorted({kind.split("Backward")[0] for kind in NOT_SMOOTH & self._kinds})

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
        checks, suspects = self.objective.checks, self.suspects
        if checks.is_smooth:
            return
        if has_kink(self.objective, self._start, _LINES_FOR_SUSPECTS if suspects else 1):
            cause = f", probably from {' or '.join(suspects)}" if suspects else ""
            raise AssumptionError(
                self.irregularity
                or f"The limit needs a smooth loss, and this one has kinks: its gradient jumps"
                f"{cause}. ReLU networks are outside the theory. Use tanh, GELU or softplus, and "
                "average pooling. The trace and the distance still make sense."
            )
        checks.is_smooth = not suspects

    def each_batch(self, x: Tensor, skipped: int = 0) -> Iterator[tuple[PointLoss, BatchLoss]]:
        """One at a time. The model is no longer held when a batch is handed out."""
        for index in list(self.shares)[skipped:]:
            with self.objective.alone_at(x, higher_order=True) as loss:
                (batch,) = self._batch_losses(loss, [index])
            yield loss, batch

    def _over_batches(self, x: Tensor, use: Callable[[BatchLoss], T]) -> list[T]:
        leaves = self.objective.state.split(x)
        if self.objective.checks.writes_weights:
            leaves = [leaf.clone() for leaf in leaves]
        with torch.enable_grad(), self.objective.holding(x, leaves, higher_order=True) as loss:
            return [use(batch) for batch in self._batch_losses(loss, self.shares)]

    def value(self, x: Tensor) -> Tensor:
        """``L(x)``. ``x`` has to require a gradient, or be inside ``grad``."""
        terms = self._over_batches(x, lambda batch: self.shares[batch.index] * batch.value)
        return sum(terms[1:], terms[0])

    def _residual(self, x: Tensor) -> Tensor:
        return torch.cat(self._over_batches(x, self.residual.of))

    def residuals(self, points: Tensor) -> Tensor:
        """``ρ`` at each row."""
        with torch.enable_grad():
            if len(points) > 1:
                # Under vmap alone, nothing would show which losses depend on the parameters.
                return vmap(lambda x: torch.func.vjp(self._residual, x)[0])(points)
            if points.requires_grad:
                return self._residual(points[0])[None]
        pieces = [self.residual.of(batch).detach() for _, batch in self.each_batch(points[0])]
        return torch.cat(pieces)[None]

    def _batch_losses(self, loss: PointLoss, indices: Iterable[int]) -> list[BatchLoss]:
        """These graphs outlive the held model, when a recomputation would see other weights."""
        with torch.autograd.graph.disable_saved_tensors_hooks(_NO_CHECKPOINTING):
            return [loss.evaluate(loss.data[index], index) for index in indices]  # type: ignore[index]

    def third(self, x: Tensor, left: Tensor, right: Tensor) -> Tensor:
        """``Σⱼ T[leftⱼ, rightⱼ]`` at each point. Directions have the shape ``(paths, j, D)``."""

        def at_point(x: Tensor, left: Tensor, right: Tensor) -> Tensor:
            def curvature(x: Tensor) -> Tensor:
                _, products = torch.func.vjp(grad(self.value), x)  # type: ignore[misc]
                return (vmap(products)(left)[0] * right).sum()

            return grad(curvature)(x)

        total, step = torch.zeros_like(x), self.chunk(len(x))
        for start in range(0, left.shape[1], step):
            pairs = (directions[:, start : start + step] for directions in (left, right))
            total += each_row(at_point, x, *pairs)
        return total
