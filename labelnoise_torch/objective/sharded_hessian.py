"""The Hessian of sharded weights, from differences of gradients (``hessian.py``).

A second backward pass would hold a gradient of every weight at once. A first pass hands over one
at a time, and the step is added to a weight as it is fetched, so the user's own are never written.
Both are in float64: a step that float32 resolves would cross the kinks of a ReLU.
"""

import math
from collections.abc import Callable
from functools import cached_property, partial

import torch
from torch import Tensor

from ..linalg.vectors import Space
from ..support.failures import Attempt
from ..support.randomness import generator_for, signs
from .batch_loss import BatchLoss
from .batches import EMPTY
from .checks import Check
from .hessian import (
    BY_DIFFERENCES,
    NotFiniteDerivativeError,
    differenced,
    has_second_derivative,
    has_true_gradient,
    refuse_jumps,
)
from .point_loss import PointLoss

_RUNS_IN_FLOAT64 = Check[bool]("runs in float64")
_DETACHES_IDLY = Check[bool]("its detached values have no gradient anyway", lasts=lambda _: False)
_WAYS_OUT = (
    "Load a checkpoint into an unsharded model, or add a ManifoldDistanceMonitor, with which the "
    "monitors gather it."
)


def _check(loss: PointLoss, batch: BatchLoss) -> None:
    """Raise where differences would not give the Hessian that one process gets."""

    def runs_in_float64() -> bool:
        with Attempt(RuntimeError, TypeError) as attempt, loss.moved(loss.x.double()) as there:
            there.evaluate(batch.batch, batch.index)
        return attempt.error is None

    refuse_jumps(batch)
    if not loss.checks.verdict(_RUNS_IN_FLOAT64, runs_in_float64):
        raise ValueError(f"This sharded model would have to run in float64, and fails. {_WAYS_OUT}")
    is_idle = partial(has_true_gradient, loss, batch)  # as the maximum in a softmax is
    if batch.stops_gradients and not loss.checks.verdict(_DETACHES_IDLY, is_idle):
        raise ValueError(
            "The loss stops some gradients. The finite differences of a sharded model cannot hold "
            f"those values fixed. {_WAYS_OUT}"
        )


def _note_caveats(loss: PointLoss, batch: BatchLoss) -> None:
    has_second_derivative(loss, batch)  # whose check finds a surrogate gradient
    loss.caveats.add(BY_DIFFERENCES)


def _checked(slope: Tensor | None, centre_size: Tensor) -> Tensor:
    if not centre_size.isfinite():
        raise NotFiniteDerivativeError
    if slope is None:
        raise RuntimeError(
            "The gradient of this sharded model is too rough for finite differences. Measure fewer "
            f"examples. Or: {_WAYS_OUT}"
        )
    return slope


def sharded_probe(
    loss: PointLoss, batch: BatchLoss
) -> Callable[[str | None, torch.Generator], Tensor]:
    """For one batch of this rank: a function that draws signs ``v``, in a scale, and sums
    ``v ∘ Hv`` over each parameter. No ``v`` is kept, as each piece is drawn anew from its seed."""
    _check(loss, batch)
    _note_caveats(loss, batch)
    x = loss.x.double()
    data, index, size = batch.batch, batch.index, (loss.x.square().mean().sqrt().item() or 1.0)

    def probe(scale: str | None, generator: torch.Generator) -> Tensor:
        seed = int(torch.randint(2**62, (), generator=generator, device=generator.device))

        def piece(place: int) -> Tensor:
            leaf = loss.leaves[place].detach()
            drawn = signs(leaf.shape, loss.x, generator_for(x.device, seed, place))
            return drawn if scale is None else drawn.mul_(leaf)

        def slopes(step: float) -> Tensor:
            found = x.new_zeros(len(loss.leaves))

            def shift(place: int, whole: Tensor) -> None:
                whole.add_(piece(place), alpha=step)

            def add(place: int, gradient: Tensor) -> None:
                found[place] += (gradient * piece(place)).sum()

            with loss.moved(x, shift=shift if step else None) as there:
                there.evaluate(data, index).each_gradient(add)
            return found

        centre = slopes(0.0)
        slope = differenced(slopes, centre, size if scale is None else 1.0)
        return _checked(slope, centre.norm()).to(loss.x.dtype)

    return probe


class ShardedHessian:
    """``v ↦ H v`` on the data of all ranks, for vectors of which each has the entries that it owns.
    All ranks make it and call it together.

    Attributes:
        like: A tensor with the shape, dtype and device of such a part, and no memory.
        space: Their inner products.
    """

    def __init__(self, loss: PointLoss) -> None:
        assert loss.state.sketch is not None
        self._shards, self._parameters = loss.state.sketch.shards, loss.state.parameters
        self._loss, self._x = loss, loss.x.double()
        if (first := loss.first()) is not None:
            _check(loss, first)
            _note_caveats(loss, first)
        loss.release()
        parts = [self._shards.own_part(p) for p in self._parameters]
        self._sizes = [part.numel() for part in parts]
        self.like = loss.x.new_zeros(()).expand(sum(self._sizes))
        self.space = Space(loss.ranks.sum, loss.state.count)
        squares = sum(part.float().norm().item() ** 2 for part in parts)
        self._length = math.sqrt(loss.ranks.total(squares)) or 1.0

    def __call__(self, v: Tensor) -> Tensor:
        if not (length := self.space.norm(v).item()):
            return torch.zeros_like(v)
        gradient_at, norm = partial(self._gradient, v), self.space.norm
        slope = differenced(gradient_at, self._centre, self._length / length, norm)
        return _checked(slope, norm(self._centre)).to(v.dtype)

    @cached_property
    def _centre(self) -> Tensor:
        return self._gradient(self.like, 0.0)

    def _gradient(self, v: Tensor, step: float) -> Tensor:
        """This rank's part of the gradient at the weights plus ``step · v``."""
        shards, parameters, ranks = self._shards, self._parameters, self._loss.ranks
        total, weights = self._x.new_zeros(len(v)), list[float]()
        shards.direction, shards.sums = (
            dict(zip(map(id, parameters), each.split(self._sizes), strict=True))
            for each in (v, total)
        )

        def shift(place: int, whole: Tensor) -> None:
            whole.add_(shards.fetch_direction(parameters[place]), alpha=step)

        def add(batch: BatchLoss) -> None:
            if not step:
                _check(self._loss, batch)
            weights.append(batch.weight)
            batch.each_gradient(
                lambda n, gradient: shards.add(parameters[n], weights[-1] * gradient)
            )

        # No rank may ask before all have set their parts, or go on before all have finished.
        ranks.total(0)
        with self._loss.moved(self._x, shift=shift if step else None) as there:
            there.visit(add)
        weight = ranks.total(sum(weights))
        shards.direction, shards.sums = {}, {}
        if not weight:
            raise ValueError(EMPTY)
        return total.div_(weight)
