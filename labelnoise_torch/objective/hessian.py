"""Hessian-vector products: by autograd where that is right, else by finite differences.

    H v = ∇(∇ℓ · v)                                   a second backward pass
    H v ≈ (a + 2 b) / 3h                              a = ∇ℓ(x + h v) − ∇ℓ(x)
                                                      b = 2 (∇ℓ(x) − ∇ℓ(x − h v / 2))

``x``, ``v`` and ``H v`` have the shape ``(D,)``. The step back is half as long as the step ahead.
Equal ones would take a jump of the gradient right at ``x``, as that of ``|x|`` at zero, for a large
curvature. ``a`` and ``b`` have to agree, or the loss is too rough for that ``h``.
"""

from collections.abc import Callable
from functools import cached_property, partial

import torch
from torch import Tensor

from ..linalg.vectors import Product
from ..support.failures import Attempt
from ..support.graph import backward, flattened, kind, members
from ..support.randomness import generator_for, normal
from ..support.rounding import rounding
from .batch_loss import REENTRANT, BatchLoss
from .batches import Pieces
from .checks import Check
from .point_loss import PointLoss

_SECOND_DERIVATIVE = Check[bool]("autograd's second derivative is right")
# Steps relative to the size of the weights, and how far the two one-sided differences may part.
# A small step is retried smaller, in case it crossed a kink; the last is for float32 kernels.
_STEPS = ((1e-6, 1e-3), (3e-8, 1e-3), (1e-9, 1e-3), (3e-3, 5e-2))
# The same for the slope of the loss against its gradient, in float64 and in float32.
_SLOPE_STEPS, _COARSE_SLOPE_STEPS = ((1e-6, 1e-4), (1e-3, 1e-3)), ((1e-3, 2e-2), (1e-4, 2e-2))
# Finite differences are good to this, and a wrong second derivative is off by far more.
_DIFFERENCES_RTOL = 1e-4

# Caveats, which the route of a result lists in this order.
LEFT_OUT = "without the terms outside the known losses"
WITH_BATCH_STATISTICS = "with batch statistics"
ON_THESE_BATCHES = "on these batches, as the loss depends on the batching"
DETACHED = "with detached values (stop-gradients) held fixed"
BY_DIFFERENCES = "by finite differences"
SURROGATE = "of a surrogate gradient (a straight-through estimator, say), which is not the loss's"
_CAVEATS = LEFT_OUT, WITH_BATCH_STATISTICS, ON_THESE_BATCHES, DETACHED, BY_DIFFERENCES, SURROGATE


class NotFiniteDerivativeError(FloatingPointError):
    """Autograd also gives NaN where the loss is smooth, as in the norm of a row that is always
    zero. So a measurement that meets this starts again with finite differences."""

    def __init__(self, *_: object) -> None:
        super().__init__(
            "A first or second derivative of the loss is not finite here, as that of a square "
            "root or of a norm is at zero. Add a small constant inside that operation."
        )


def hessian(loss: PointLoss) -> Product:
    """``H`` of all the data. One pass serves a vector ``(D,)``, or the rows of ``(k, D)``."""
    return operator(loss, partial(batch_hessian, loss))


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


def refuse_jumps(batch: BatchLoss) -> None:
    if batch.has_jumps:
        raise ValueError(
            "The slope of this loss jumps, as that of an absolute value does. Gaussian noise turns "
            "the jump into curvature, which autograd cannot see. Use torch's l1_loss, for which "
            'that is known, round the kink off, or use distribution="rademacher".'
        )


def batch_hessian(loss: PointLoss, batch: BatchLoss) -> Product:
    """``v ↦ H v`` for one batch."""
    refuse_jumps(batch)
    if has_second_derivative(loss, batch):
        return _double_backward(loss, batch)
    return _FiniteDifferences(loss, batch)


def _double_backward(loss: PointLoss, batch: BatchLoss) -> Product:
    """The graph of the gradient is built once for all products, which saves the forward pass that
    each product of ``torch.func`` would repeat."""
    split, leaves = loss.state.split, batch.leaves
    gradients = backward([batch.value], leaves, create_graph=True)

    def product(v: Tensor) -> Tensor:
        pairs = [(g, part) for g, part in zip(gradients, split(v), strict=True) if g is not None]
        products = backward([g for g, _ in pairs], leaves, [part for _, part in pairs])
        return flattened(products, leaves)

    return product


def has_second_derivative(loss: PointLoss, batch: BatchLoss) -> bool:
    """Whether autograd's second derivative exists, is right, and has been finite so far."""
    if loss.checks.autograd_gives_nan:
        loss.caveats.add(BY_DIFFERENCES)
        return False
    return is_twice_differentiable(loss, batch)


def is_twice_differentiable(loss: PointLoss, batch: BatchLoss) -> bool:
    """Whether autograd has a right rule for it. Each set of unfamiliar operations is checked."""
    if batch.has_jumps:
        return False
    if kinds := batch.graph.unvouched_kinds:
        check = partial(_check_second_derivative, loss, batch)
        if not loss.checks_here.verdict(_SECOND_DERIVATIVE, check, kinds):
            return False
    if batch.stops_gradients:
        loss.caveats.add(DETACHED)
    return True


def _check_second_derivative(loss: PointLoss, batch: BatchLoss) -> bool:
    """torch's own operations raise if they have none. A custom backward may be silently wrong."""
    differences = _FiniteDifferences(loss, batch)
    if loss.state.sketch:  # which has no room for a product to compare
        if not batch.graph.has_custom_backward and _has_second_pass(batch):
            return True
    elif REENTRANT not in batch.graph.kinds:
        v = normal(loss.x.shape, loss.x, generator_for(loss.x.device, "trial"))
        with Attempt(RuntimeError) as attempt:
            product = _double_backward(loss, batch)(v)
        if attempt.error is None:
            if not batch.graph.has_custom_backward:
                return True
            reference = differences(v)
            if (product - reference).norm() <= _DIFFERENCES_RTOL * reference.norm():
                return True
    loss.caveats.add(BY_DIFFERENCES)
    if not differences.has_true_gradient():
        loss.caveats.add(SURROGATE)
    return False


def has_true_gradient(loss: PointLoss, batch: BatchLoss) -> bool:
    """Whether the loss really changes along autograd's gradient as that gradient says."""
    return _FiniteDifferences(loss, batch).has_true_gradient()


def _has_second_pass(batch: BatchLoss) -> bool:
    """Whether one runs through every unfamiliar operation, to the smallest parameter below it."""
    graph, leaves = batch.graph, batch.leaves
    unfamiliar = (node for node in graph.inputs if kind(node) in graph.unvouched_kinds)
    masks = {graph.below[each] for node in unfamiliar for each in graph.inputs[node]} - {0}
    places = {min(members(mask), key=lambda place: leaves[place].numel()) for mask in masks}
    chosen = [leaves[place] for place in places]
    with Attempt(RuntimeError) as attempt:
        gradients = backward([batch.value], chosen, create_graph=True)
        backward([each.square().sum() for each in gradients if each is not None], chosen)
    return attempt.error is None


def differenced(
    gradient_at: Callable[[float], Tensor],
    centre: Tensor,
    reach: float,
    norm: Callable[[Tensor], Tensor] = Tensor.norm,
) -> Tensor | None:
    """The slope of ``gradient_at`` at 0, where it is ``centre``, or ``None`` if it is too rough. A
    step of ``reach`` is as long as the weights are."""
    slack = rounding(centre) * norm(centre)
    for size, tolerance in _STEPS if centre.dtype == torch.float64 else _STEPS[-1:]:
        step = size * reach
        ahead, behind = gradient_at(step).sub_(centre), gradient_at(-step / 2).sub_(centre).mul_(-2)
        # A step that float32 kernels round away changes nothing, which looks smooth too.
        has_moved = norm(ahead) or size == _STEPS[-1][0]
        # In place, as these vectors may be all that a rank has room for.
        gap, total = norm(ahead.sub_(behind)), norm(ahead.add_(behind, alpha=2))
        if has_moved and gap <= tolerance * total + slack:
            return ahead.add_(behind).div_(3 * step)
        del ahead, behind
    return None


class _FiniteDifferences:
    """``v ↦ H v`` for one batch from its gradients, in float64 if the model allows it."""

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
        """The point, in the widest dtype that works, and the gradient there."""
        x = self._loss.x
        with Attempt(RuntimeError, TypeError):
            return x.double(), self._gradient(x.double())
        return x, self._gradient(x)

    def __call__(self, v: Tensor) -> Tensor:
        x, centre = self._centre
        if not v.any():
            return torch.zeros_like(v)
        reach = (x.norm().item() or 1.0) / v.norm().item()
        found = differenced(lambda step: self._gradient(x + step * v.to(x.dtype)), centre, reach)
        if found is not None:
            return found.to(v.dtype)
        if self._loss.checks.autograd_gives_nan:
            raise NotFiniteDerivativeError
        raise RuntimeError(
            f"One of {self._operations} has no usable second derivative, and the gradient is too "
            "rough for finite differences. Write that operation in plain torch operations."
        )

    def has_true_gradient(self) -> bool:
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


def caveats(loss: PointLoss) -> list[str]:
    """In words, what the products so far mean where they are not plainly those of the Hessian."""
    found = set().union(*loss.ranks.gather(loss.caveats))
    if loss.state.statistics:
        found.add(WITH_BATCH_STATISTICS)
    elif loss.checks.depends_on_batching:
        found.add(ON_THESE_BATCHES)
    words = [each for each in _CAVEATS if each in found]
    if draws := loss.draws():
        words.append(f"over {draws} fixed draws of the labels")
    if isinstance(loss.data, Pieces):
        size = loss.data.size
        words.append(f"in pieces of {size} examples" if size > 1 else "in pieces of 1 example")
    return words
