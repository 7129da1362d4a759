"""The public face of a training loss."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn

from ..noise import Noise, check_noise, on_labels
from .batches import as_batches
from .hessian import hessian
from .recorder import LabelRoute
from .sandbox import Sandbox
from .session import TrainingLoss


class Objective:
    """The training loss as a function of the trainable parameters, in eval mode.

    Args:
        model: Any module. Only ``load`` changes it.
        data: A ``DataLoader``, a list of batches, or one batch. Batches weigh by the number of
            terms that their loss averages.
        criterion: ``criterion(model(input), target)``, for ``(input, target)`` batches.
        loss_fn: ``loss_fn(model, batch)``, for anything else.

    ``x`` and ``v`` are flat tensors in the order of ``model.parameters()``; ``x=None`` means the
    model's current parameters.

    >>> model = nn.Linear(1, 1, bias=False)
    >>> data = torch.tensor([[1.0], [3.0]]), torch.zeros(2, 1)
    >>> Objective(model, data, criterion=nn.MSELoss()).hvp(torch.ones(1))
    tensor([10.])
    """

    def __init__(
        self,
        model: nn.Module,
        data: Any,
        *,
        criterion: Callable[[Any, Any], Tensor] | None = None,
        loss_fn: Callable[[Any, Any], Tensor] | None = None,
    ) -> None:
        if (criterion is None) == (loss_fn is None):
            raise ValueError(
                "Give exactly one of criterion(output, target) and loss_fn(model, batch)."
            )
        while isinstance(model, nn.parallel.DistributedDataParallel | nn.DataParallel):
            model = model.module

        def batch_loss(batch: Any) -> Tensor:
            if loss_fn is not None:
                return loss_fn(model, batch)
            assert criterion is not None
            if not isinstance(batch, tuple | list) or len(batch) != 2:
                raise ValueError(
                    "criterion needs batches of the form (input, target). "
                    "For other batches, pass loss_fn(model, batch)."
                )
            return criterion(model(batch[0]), batch[1])

        sandbox = Sandbox(model, [f for f in (criterion, loss_fn) if isinstance(f, nn.Module)])
        self._loss = TrainingLoss(sandbox, as_batches(data, criterion is not None), batch_loss)

    @classmethod
    def from_function(cls, f: Callable[[Tensor], Tensor], x: Tensor) -> "Objective":
        """A scalar function of one tensor, starting at ``x``. The form of the loss is unknown."""
        if not isinstance(x, Tensor) or not x.is_floating_point() or not x.numel():
            raise TypeError("x must be a floating-point tensor, such as torch.tensor([1.0, 0.0]).")
        holder = nn.ParameterDict({"x": nn.Parameter(x.detach().clone())})
        return wrap(TrainingLoss(Sandbox(holder), [()], lambda _: f(holder["x"]), is_opaque=True))

    def point(self) -> Tensor:
        """A copy of the model's trainable parameters."""
        return self._loss.sandbox.point()

    def load(self, x: Tensor) -> None:
        """Write ``x`` into the model."""
        sandbox = self._loss.sandbox
        pieces = sandbox.split(self._loss.vector("x", x))
        with torch.no_grad():
            for parameter, piece in zip(sandbox.parameters, pieces, strict=True):
                parameter.copy_(piece)

    def loss(self, x: Tensor | None = None) -> Tensor:
        """``L(x)``, as a scalar tensor."""
        with self._loss.at(self._loss.vector("x", x)) as session:
            return session.mean(lambda batch: batch.loss.detach(), session.x.new_zeros(()))

    def gradient(self, x: Tensor | None = None) -> Tensor:
        """``∇L(x)``."""
        with self._loss.at(self._loss.vector("x", x)) as session:
            return session.mean(lambda batch: batch.gradient(), session.x)

    def hvp(self, v: Tensor, x: Tensor | None = None) -> Tensor:
        """``∇²L(x) v``."""
        with self._loss.at(self._loss.vector("x", x)) as session:
            return hessian(session)(self._loss.vector("v", v).to(session.x.dtype))

    def under(self, noise: Noise | None) -> "Objective":
        """The loss averaged over ``noise``, which replaces any earlier noise.

        Only label noise changes the loss.
        """
        labels = on_labels(check_noise(noise))
        if labels is not None and self._loss.is_opaque:
            raise ValueError(
                "Label noise needs labels, and a plain function has none. Build the Objective "
                "from a model and data, or describe the noise with CovarianceNoise."
            )
        return wrap(self._loss.replace(noise=labels, route=LabelRoute()))

    def __repr__(self) -> str:
        return f"Objective({sum(self._loss.sandbox.sizes):,} parameters, noise={self._loss.noise})"


def wrap(loss: TrainingLoss) -> Objective:
    objective = Objective.__new__(Objective)
    objective._loss = loss
    return objective


def unwrap(objective: Objective) -> TrainingLoss:
    if not isinstance(objective, Objective):
        raise TypeError(
            f"objective must be an Objective, got {type(objective).__name__}. "
            "Make one with Objective(model, data, criterion=...)."
        )
    return objective._loss
