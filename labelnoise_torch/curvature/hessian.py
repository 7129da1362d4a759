"""Hessian-vector products: by autograd where that is right, else by finite differences."""

from collections.abc import Callable
from functools import cached_property

import torch
from torch import Tensor

from ..support.randomness import generator_for, normal
from .evaluation import Evaluation, backward, flattened
from .session import Session, Sweep

Product = Callable[[Tensor], Tensor]

# Steps relative to the size of the weights, and how far the two one-sided differences may part.
# A small step is retried smaller, in case it crossed a kink; the last is for float32 kernels.
_STEPS = ((1e-6, 1e-3), (3e-8, 1e-3), (1e-9, 1e-3), (3e-3, 5e-2))


class DoubleBackward:
    """Reverse over reverse, on a gradient graph that is built once for all products."""

    def __init__(self, session: Session, evaluation: Evaluation) -> None:
        self._split, self._leaves = session.loss.sandbox.split, evaluation.leaves
        self._gradients = backward([evaluation.loss], self._leaves, create_graph=True)

    def __call__(self, v: Tensor) -> Tensor:
        pairs = [
            (g, p) for g, p in zip(self._gradients, self._split(v), strict=True) if g is not None
        ]
        products = backward([g for g, _ in pairs], self._leaves, [piece for _, piece in pairs])
        return flattened(products, self._leaves)


class FiniteDifferences:
    """Central differences of the gradient, in float64 if the model allows it."""

    def __init__(self, session: Session, evaluation: Evaluation) -> None:
        self._loss, self._x = session.loss, session.x
        self._batch, self._index = evaluation.batch, evaluation.index
        self._operations = sorted(evaluation.graph.unvouched_kinds)

    def _gradient(self, x: Tensor) -> Tensor:
        with self._loss.at(x) as session:
            return session.evaluate(self._batch, self._index).gradient()

    @cached_property
    def _centre(self) -> tuple[Tensor, Tensor]:
        try:
            return self._x.double(), self._gradient(self._x.double())
        except (RuntimeError, TypeError):
            return self._x, self._gradient(self._x)

    def __call__(self, v: Tensor) -> Tensor:
        x, centre = self._centre
        if not v.any():
            return torch.zeros_like(v)
        reach = (x.norm().item() or 1.0) / v.norm().item()
        rounding = 100 * torch.finfo(x.dtype).eps * centre.norm()
        for size, tolerance in _STEPS if x.dtype == torch.float64 else _STEPS[-1:]:
            step = size * reach * v.to(x.dtype)
            ahead, behind = self._gradient(x + step) - centre, centre - self._gradient(x - step)
            is_smooth = (ahead - behind).norm() <= tolerance * (ahead + behind).norm() + rounding
            # A step that float32 kernels round away changes nothing, which looks smooth too.
            if is_smooth and (ahead.any() or size == _STEPS[-1][0]):
                return ((ahead + behind) / (2 * size * reach)).to(v.dtype)
        raise RuntimeError(
            f"One of {self._operations} has no usable second derivative, and the gradient is too "
            "rough for finite differences. Write that operation in plain torch operations."
        )


def has_second_derivative(session: Session, evaluation: Evaluation) -> bool:
    """Whether autograd's second derivative exists and is right. Unfamiliar operations are tried."""
    kinds = evaluation.graph.unvouched_kinds
    if kinds and kinds not in session.trusted_kinds:
        session.trusted_kinds[kinds] = _passes_trial(session, evaluation)
    return not kinds or session.trusted_kinds[kinds]


def _passes_trial(session: Session, evaluation: Evaluation) -> bool:
    if "CheckpointFunctionBackward" in evaluation.graph.kinds:
        return False
    v = normal(session.x.shape, session.x, generator_for(session.x.device, "trial"))
    try:
        product = DoubleBackward(session, evaluation)(v)
    except torch.OutOfMemoryError:
        raise
    except RuntimeError:
        return False
    if not evaluation.graph.has_custom_backward:
        return True
    reference = FiniteDifferences(session, evaluation)(v)
    return bool((product - reference).norm() <= 1e-4 * reference.norm())


def batch_hessian(session: Session, evaluation: Evaluation) -> Product:
    is_safe = has_second_derivative(session, evaluation)
    return (DoubleBackward if is_safe else FiniteDifferences)(session, evaluation)


def hessian(session: Session) -> Product:
    """``H``, acting on a vector or on each row of a matrix in one pass over the data."""
    return operator(session, lambda evaluation: batch_hessian(session, evaluation))


def operator(session: Session, build: Callable[[Evaluation], Product]) -> Product:
    """The mean over the data of the operators that ``build`` makes for each batch."""
    sweep = Sweep(session, build)

    def apply(v: Tensor) -> Tensor:
        if v.dim() == 1:
            result = sweep.mean(lambda product: product(v), v)
        else:
            result = sweep.mean(lambda product: torch.stack([product(row) for row in v]), v)
        if not result.sum().isfinite():
            raise FloatingPointError(
                "A second derivative of the loss is not finite here, as that of a square root or "
                "of a norm is at zero. Add a small constant inside that operation."
            )
        return result

    return apply


def used_finite_differences(session: Session) -> bool:
    return not all(session.trusted_kinds.values())
