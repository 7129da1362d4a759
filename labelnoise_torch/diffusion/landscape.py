"""The loss as a pure function of the flat parameters, for ``torch.func``."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property
from typing import TypeVar

import torch
from torch import Tensor
from torch.func import grad, vmap

from ..curvature.evaluation import Evaluation, Part
from ..curvature.graph import NOT_SMOOTH
from ..curvature.hessian import has_second_derivative
from ..curvature.session import Session, TrainingLoss, divided
from ..losses.family import Root

T = TypeVar("T")
_WORKING_NUMBERS = 2**25

_NO_CHECKPOINTING = "The geometry of the manifold needs activation checkpointing turned off."
NO_MINIMISER = (
    "The loss has no finite minimiser: cross-entropy on hard labels falls for ever as the logits "
    "grow, so there is no manifold. Use objective.under(LabelNoise(flip=...)) or label smoothing."
)


class AssumptionError(ValueError):
    """An assumption of the theory does not hold here."""


def widest(loss: TrainingLoss, x: Tensor) -> Tensor:
    """``x`` in float64 if the model and its device allow it. The geometry is ill-conditioned."""
    if x.dtype == torch.float64:
        return x
    try:
        with loss.at(x.double()) as session:
            session.first()
    except (RuntimeError, TypeError):
        return x
    return x.double()


def each_row(function: Callable[..., T], *tensors: Tensor, chunk: int | None = None) -> T:
    """``vmap``, without its cost where there is one row."""
    if len(tensors[0]) > 1:
        return vmap(function, chunk_size=chunk)(*tensors)
    result = function(*(tensor[0] for tensor in tensors))
    return tuple(r[None] for r in result) if isinstance(result, tuple) else result[None]  # type: ignore[return-value,index]


@dataclass(frozen=True)
class Target:
    """A known loss on one batch, frozen at the outputs that minimise it."""

    part: Part
    scale: Tensor  # of each term, in the loss over all the data
    ideal: Tensor
    root: Root


class Landscape:
    """The loss over data held in memory.

    Where it is a plain sum of known losses, it has a *residual* ``ρ = Sᵀ (outputs − ideal)``.
    That is zero on the manifold, and there ``H = Aᵀ A`` with ``A = ∂ρ``.
    """

    def __init__(self, loss: TrainingLoss, x: Tensor) -> None:
        self.kinks: set[str] = set()
        self.has_residual = self.is_differentiable = True
        self.size = len(x)
        weights: dict[int, float] = {}
        parts: dict[int, list[Part]] = {}
        self._activations = 0

        def inspect(batch: Evaluation) -> None:
            weights[batch.index], parts[batch.index] = batch.weight, batch.parts
            self.has_residual &= batch.is_plain_sum
            self.is_differentiable &= has_second_derivative(session, batch)
            self.kinks |= {kind.split("Backward")[0] for kind in batch.graph.kinds & NOT_SMOOTH}
            self._activations += batch.graph.numbers

        with loss.at(x, higher_order=True) as session:
            self.loss = loss.replace(batches=[batch for _, batch in session.batches()])
            session.over(self.loss.batches).visit(inspect)
            total = sum(weights.values())
            divided(x[:0], total)
            self.shares = {index: weight / total for index, weight in weights.items()}
            self.targets: dict[int, list[Target]] = {}
            if self.has_residual:
                self.targets = {i: [self._target(i, p) for p in own] for i, own in parts.items()}

    def _target(self, index: int, part: Part) -> Target:
        scale, ideal = part.scale * self.shares[index], part.call.ideal()
        if not ideal.isfinite().all():
            raise AssumptionError(NO_MINIMISER)
        return Target(part, scale, ideal, part.call.root(scale, ideal))

    @cached_property
    def outputs(self) -> int:
        """The length of the residual."""
        return sum(t.root.shape.numel() for own in self.targets.values() for t in own)

    def chunk(self, paths: int) -> int:
        """How many directions to differentiate in at once, for each of ``paths`` points."""
        return max(1, _WORKING_NUMBERS // (paths * (self._activations + self.size)))

    @property
    def paths_at_once(self) -> int:
        """How many dense frames fit in the working memory together."""
        return max(1, self.chunk(self.outputs or self.size))

    def require_differentiable(self) -> None:
        if not self.is_differentiable:
            raise AssumptionError(
                "The geometry of the manifold needs second derivatives, and this model has an "
                "operation without them. Write that operation in plain torch operations."
            )

    def require_smooth(self) -> None:
        if self.kinks:
            raise AssumptionError(
                f"The limit needs a smooth loss, and this one has kinks: {sorted(self.kinks)}. "
                "ReLU networks are outside the theory. Use tanh, GELU or softplus, and average "
                "pooling. The trace and the distance still make sense."
            )

    def _over_batches(self, x: Tensor, use: Callable[[Evaluation], T]) -> list[T]:
        leaves = self.loss.sandbox.split(x)
        with torch.enable_grad(), self.loss.holding(x, leaves, higher_order=True) as session:
            return [use(batch) for batch in self.evaluations(session)]

    def value(self, x: Tensor) -> Tensor:
        """``L(x)``. ``x`` has to require a gradient, or be inside ``grad``."""
        terms = self._over_batches(x, lambda batch: self.shares[batch.index] * batch.loss)
        return sum(terms[1:], terms[0])

    def _residual(self, x: Tensor) -> Tensor:
        return torch.cat(self._over_batches(x, self.batch_residual))

    def residuals(self, points: Tensor) -> Tensor:
        """``ρ`` at each row."""
        with torch.enable_grad():
            if len(points) > 1:
                # Under vmap alone, nothing would show which losses depend on the parameters.
                return vmap(lambda x: torch.func.vjp(self._residual, x)[0])(points)
            x = points[0] if points.requires_grad else points[0].detach().requires_grad_()
            return self._residual(x)[None]

    def batch_residual(self, batch: Evaluation) -> Tensor:
        pieces = [
            t.root.transpose(batch.recorded[t.part.place].call.outputs - t.ideal).reshape(-1)
            for t in self.targets[batch.index]
        ]
        return torch.cat(pieces)

    def evaluations(self, session: Session) -> list[Evaluation]:
        """These graphs outlive the session, when a recomputation would see other weights."""
        with torch.autograd.graph.disable_saved_tensors_hooks(_NO_CHECKPOINTING):
            return [session.evaluate(b, i) for i, b in session.batches() if i in self.shares]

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
