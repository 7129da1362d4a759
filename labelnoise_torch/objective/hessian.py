"""Hessian-vector products: by autograd where that is right, else by finite differences."""

from collections.abc import Callable
from functools import cached_property

import torch
from torch import Tensor

from ..linalg.vectors import Product
from ..support.graph import backward, flattened
from ..support.memory import raise_if_out_of_memory
from ..support.randomness import generator_for, normal
from .batch_loss import BatchLoss
from .batches import Pieces
from .point_loss import PointLoss

# Steps relative to the size of the weights, and how far the two one-sided differences may part.
# A small step is retried smaller, in case it crossed a kink; the last is for float32 kernels.
_STEPS = ((1e-6, 1e-3), (3e-8, 1e-3), (1e-9, 1e-3), (3e-3, 5e-2))
# The same for the slope of the loss against its gradient, in float64 and in float32.
_SLOPE_STEPS, _COARSE_SLOPE_STEPS = ((1e-6, 1e-4), (1e-3, 1e-3)), ((1e-3, 2e-2), (1e-4, 2e-2))
_GRADIENT_ROUNDINGS = 100
# Finite differences are good to this, and a wrong second derivative is off by far more.
_TRIAL_RTOL = 1e-4

LEFT_OUT = "without the terms outside the known losses"
WITH_BATCH_STATISTICS = "with batch statistics"
ON_THESE_BATCHES = "on these batches, as the loss depends on the batching"
BY_DIFFERENCES = "by finite differences"
DETACHED = "with detached values (stop-gradients) held fixed"
SURROGATE = "of a surrogate gradient (a straight-through estimator, say), which is not the loss's"


class NotFiniteDerivativeError(FloatingPointError):
    """Autograd also gives NaN where the loss is smooth, as in the norm of a row that is always
    zero. So a measurement that meets this starts again with finite differences."""

    def __init__(self, *_: object) -> None:
        super().__init__(
            "A first or second derivative of the loss is not finite here, as that of a square "
            "root or of a norm is at zero. Add a small constant inside that operation."
        )


class DoubleBackward:
    """Reverse over reverse, on a gradient graph that is built once for all products."""

    def __init__(self, loss: PointLoss, batch: BatchLoss) -> None:
        self._split, self._leaves = loss.state.split, batch.leaves
        self._gradients = backward([batch.value], self._leaves, create_graph=True)

    def __call__(self, v: Tensor) -> Tensor:
        pairs = [
            (g, p) for g, p in zip(self._gradients, self._split(v), strict=True) if g is not None
        ]
        products = backward([g for g, _ in pairs], self._leaves, [piece for _, piece in pairs])
        return flattened(products, self._leaves)


class FiniteDifferences:
    """Differences of the gradient, in float64 if the model allows it.

    The step back is half as long as the step ahead. Equal ones would take the jump of a gradient
    right at the point, as that of ``|x|`` at zero, for a large curvature.
    """

    def __init__(self, loss: PointLoss, batch: BatchLoss) -> None:
        self._loss, self._batch, self._index = loss, batch.batch, batch.index
        self._operations = sorted(batch.graph.unvouched_kinds)

    def _gradient(self, x: Tensor) -> Tensor:
        with self._loss.moved(x) as there:
            return there.evaluate(self._batch, self._index).gradient()

    def _value(self, x: Tensor) -> float:
        with self._loss.moved(x) as there:
            return there.evaluate(self._batch, self._index).value.item()

    @cached_property
    def _centre(self) -> tuple[Tensor, Tensor]:
        x = self._loss.x
        try:
            return x.double(), self._gradient(x.double())
        except (RuntimeError, TypeError) as error:
            raise_if_out_of_memory(error)
            return x, self._gradient(x)

    def __call__(self, v: Tensor) -> Tensor:
        x, centre = self._centre
        if not v.any():
            return torch.zeros_like(v)
        reach = (x.norm().item() or 1.0) / v.norm().item()
        rounding = _GRADIENT_ROUNDINGS * torch.finfo(x.dtype).eps * centre.norm()
        for size, tolerance in _STEPS if x.dtype == torch.float64 else _STEPS[-1:]:
            step = size * reach * v.to(x.dtype)
            ahead = self._gradient(x + step) - centre
            behind = 2 * (centre - self._gradient(x - step / 2))
            is_smooth = (ahead - behind).norm() <= tolerance * (ahead + behind).norm() + rounding
            # A step that float32 kernels round away changes nothing, which looks smooth too.
            if is_smooth and (ahead.any() or size == _STEPS[-1][0]):
                return ((ahead + 2 * behind) / (3 * size * reach)).to(v.dtype)
        if self._loss.checks.autograd_gives_nan:
            raise NotFiniteDerivativeError
        raise RuntimeError(
            f"One of {self._operations} has no usable second derivative, and the gradient is too "
            "rough for finite differences. Write that operation in plain torch operations."
        )

    def has_true_gradient(self) -> bool:
        """Whether the loss really changes along autograd's gradient as that gradient says."""
        x = self._loss.nearby_point().to(self._centre[0].dtype)
        gradient = self._gradient(x)
        if not (slope := gradient.norm().item()) > 0:
            return True
        for size, tolerance in _SLOPE_STEPS if x.dtype == torch.float64 else _COARSE_SLOPE_STEPS:
            length = size * x.norm().item()
            step = gradient * (length / slope)
            change = self._value(x + step) - self._value(x - step)
            if abs(change / (2 * length) - slope) <= tolerance * slope:
                return True
        return False


def has_second_derivative(loss: PointLoss, batch: BatchLoss) -> bool:
    """Whether autograd's second derivative exists, is right, and has been finite so far."""
    if loss.checks.autograd_gives_nan:
        loss.caveats.add(BY_DIFFERENCES)
        return False
    return is_twice_differentiable(loss, batch)


def is_twice_differentiable(loss: PointLoss, batch: BatchLoss) -> bool:
    """Whether autograd has a right rule for it. Unfamiliar operations are tried."""
    if batch.has_jumps:
        return False
    kinds = batch.graph.unvouched_kinds
    if kinds and kinds not in loss.trusted_kinds:
        loss.trusted_kinds[kinds] = _passes_trial(loss, batch)
    is_trusted = not kinds or loss.trusted_kinds[kinds]
    if batch.stops_gradients and is_trusted:
        loss.caveats.add(DETACHED)
    return is_trusted


def _passes_trial(loss: PointLoss, batch: BatchLoss) -> bool:
    differences = FiniteDifferences(loss, batch)
    if "CheckpointFunctionBackward" not in batch.graph.kinds:
        v = normal(loss.x.shape, loss.x, generator_for(loss.x.device, "trial"))
        try:
            product = DoubleBackward(loss, batch)(v)
        except RuntimeError as error:
            raise_if_out_of_memory(error)
        else:
            if not batch.graph.has_custom_backward:
                return True
            reference = differences(v)
            if (product - reference).norm() <= _TRIAL_RTOL * reference.norm():
                return True
    loss.caveats.add(BY_DIFFERENCES)
    if not differences.has_true_gradient():
        loss.caveats.add(SURROGATE)
    return False


def caveats(loss: PointLoss) -> list[str]:
    """In words, what the products so far mean where they are not plainly those of the Hessian."""
    found = set().union(*loss.ranks.gather(loss.caveats))
    if loss.state.statistics:
        found.add(WITH_BATCH_STATISTICS)
    elif loss.checks.depends_on_batching:
        found.add(ON_THESE_BATCHES)
    order = LEFT_OUT, WITH_BATCH_STATISTICS, ON_THESE_BATCHES, DETACHED, BY_DIFFERENCES, SURROGATE
    draws = loss.draws()
    sampled = [f"over {draws} fixed draws of the labels"] if draws else []
    size = loss.data.size if isinstance(loss.data, Pieces) else 0
    cut = [f"in pieces of {size} example{'s' * (size > 1)}"] if size else []
    return [*(each for each in order if each in found), *sampled, *cut]


def batch_hessian(loss: PointLoss, batch: BatchLoss) -> Product:
    if batch.has_jumps:
        raise ValueError(
            "The slope of this loss jumps, as that of an absolute value does. Gaussian noise turns "
            "the jump into curvature, which autograd cannot see. Use torch's l1_loss, for which "
            'that is known, round the kink off, or use distribution="rademacher".'
        )
    is_safe = has_second_derivative(loss, batch)
    return (DoubleBackward if is_safe else FiniteDifferences)(loss, batch)


def hessian(loss: PointLoss) -> Product:
    """``H``, acting on a vector or on each row of a matrix in one pass over the data."""
    return operator(loss, lambda batch: batch_hessian(loss, batch))


def operator(loss: PointLoss, build: Callable[[BatchLoss], Product]) -> Product:
    """The mean over the data of the operators that ``build`` makes for each batch."""
    product_of = loss.reusing(build)

    def apply(v: Tensor) -> Tensor:
        def on_batch(batch: BatchLoss) -> Tensor:
            product = product_of(batch)
            return product(v) if v.dim() == 1 else torch.stack([product(row) for row in v])

        result = loss.mean(on_batch, v)
        if not result.sum().isfinite():
            raise NotFiniteDerivativeError
        return result

    return apply
