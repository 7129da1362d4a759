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
    refuse_jumps,
)
from .point_loss import PointLoss

_RUNS_IN_FLOAT64 = Check[bool]("runs in float64")


def _prepare(loss: PointLoss, batch: BatchLoss) -> bool:
    """Note the caveats of this batch, and say whether it can be evaluated in float64."""

    def check() -> bool:
        with Attempt(RuntimeError, TypeError) as attempt, loss.moved(loss.x.double()) as there:
            there.evaluate(batch.batch, batch.index)
        return attempt.error is None

    refuse_jumps(batch)
    has_second_derivative(loss, batch)
    loss.caveats.add(BY_DIFFERENCES)
    return loss.checks.verdict(_RUNS_IN_FLOAT64, check)


def _checked(slope: Tensor | None, centre_size: Tensor) -> Tensor:
    if not centre_size.isfinite():
        raise NotFiniteDerivativeError
    if slope is None:
        raise RuntimeError(
            "The gradient of this sharded model is too rough for finite differences. Measure fewer "
            "examples, or load a checkpoint into an unsharded model."
        )
    return slope


def sharded_probe(
    loss: PointLoss, batch: BatchLoss
) -> Callable[[str | None, torch.Generator], Tensor]:
    """For one batch of this rank: a function that draws signs ``v``, in a scale, and sums
    ``v ∘ Hv`` over each parameter. No ``v`` is kept, as each piece is drawn anew from its seed."""
    x = loss.x.double() if _prepare(loss, batch) else loss.x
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
        self._loss, is_narrow = loss, list[bool]()
        loss.visit(lambda batch: is_narrow.append(not _prepare(loss, batch)))
        loss.release()
        self._x = loss.x if loss.ranks.total(any(is_narrow)) else loss.x.double()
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
