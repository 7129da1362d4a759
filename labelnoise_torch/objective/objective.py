"""The training loss as a function of the parameters."""

import copy
import warnings
from collections.abc import Callable, Hashable, Iterable
from dataclasses import replace
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils.data import DataLoader

from ..noise import Noise
from ..support.failures import Attempt
from ..support.validation import base_named, flag
from .hessian import hessian
from .isolation import Reach
from .loaders import as_batches, may_be_one_batch
from .model_state import ModelState, is_held
from .modes import as_trained
from .ranks import Ranks
from .selection import chosen_weights
from .spec import ObjectiveSpec
from .training_step import datamodule_of, training_step_loss


class Objective:
    """The training loss as a function of the trainable parameters.

    Each module is measured in the mode that it is in, except that dropout is off.

    Points ``x`` and directions ``v`` are flat tensors in the order of ``model.parameters()``.

    Args:
        model: Any module. Only ``load`` changes it. For a ``LightningModule`` with neither
            ``criterion`` nor ``loss_fn``, the loss is its ``training_step``.
        data: A ``DataLoader``, a list of batches, or one batch.
        criterion: ``criterion(model(input), target)``, for ``(input, target)`` batches.
        loss_fn: ``loss_fn(model, batch)``, for anything else.
        parameters: The weights to measure: parameters, or patterns of their names such as
            ``"head.*"``. The rest are held fixed. By default, all that the model trains.
        batch_statistics: Whether norm layers that are in train mode use the statistics of each
            batch, as they do in training. With ``False`` they use their running statistics.
        weight_fn: ``weight_fn(batch)`` gives the weight of a batch in the mean over the data. By
            default it is the count that the loss divides by, which is found by a trial.
        distributed: Whether ``data`` is this rank's share of the data. Every rank then has to make
            the same calls, and gets the result for the data of all.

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
        parameters: Iterable[Tensor | str] | Tensor | str | None = None,
        batch_statistics: bool = True,
        weight_fn: Callable[[Any], float | Tensor] | None = None,
        distributed: bool = False,
    ) -> None:
        while isinstance(model, nn.parallel.DistributedDataParallel | nn.DataParallel):
            model = model.module
        if not isinstance(model, nn.Module):
            raise TypeError(
                f"model must be a torch.nn.Module, got {type(model).__name__}. "
                "For a plain function, use Objective.from_function(f, x)."
            )
        if weight_fn is not None and not callable(weight_fn):
            raise TypeError("weight_fn must be a function of a batch, such as lambda b: len(b[0]).")
        loss_of = loss_of_a_batch(model, criterion, loss_fn)
        criteria = [f for f in (criterion, loss_fn) if isinstance(f, nn.Module)]
        reach = Reach(lambda: [model, criterion, loss_fn, datamodule_of(model)])
        state = ModelState(model, criteria, chosen_weights(model, criteria, parameters), reach)
        ranks = Ranks(state.device if flag("distributed", distributed) else None)
        batched = partial(as_batches, data, criterion is not None, is_share=ranks.size > 1)
        spec = ObjectiveSpec(state, batched(), loss_of, ranks, weight_fn)
        if isinstance(data, list) and may_be_one_batch(spec.batches) and _accepts(spec, data):
            warnings.warn(
                "data is a list of tensors that the loss accepts as one batch, so it is measured "
                "as one. Pass tuple(data) to say so, or DataLoader(data, batch_size=None) if they "
                "are several batches.",
                stacklevel=2,
            )
            spec = spec.on([data])
        self._plain = spec  # with every module in eval mode
        self._uses_statistics = flag("batch_statistics", batch_statistics)
        self._mixed = partial(batched, True) if isinstance(data, DataLoader) else None
        self._by_modes: dict[Hashable, ObjectiveSpec] | None = {}

    @classmethod
    def from_function(cls, f: Callable[[Tensor], Tensor], x: Tensor) -> "Objective":
        """The objective of a plain function. The form of its loss counts as unknown.

        Args:
            f: A scalar function of one tensor.
            x: The starting point, of the shape that ``f`` takes.
        """
        if not isinstance(x, Tensor) or not x.is_floating_point() or not x.numel():
            raise TypeError("x must be a floating-point tensor, such as torch.tensor([1.0, 0.0]).")
        holder = nn.ParameterDict({"x": nn.Parameter(x.detach().clone())}).eval()
        objective = cls(holder, [()], loss_fn=lambda model, _: f(model["x"]))
        objective._plain = replace(objective._plain, is_opaque=True)
        return objective

    def point(self) -> Tensor:
        """A copy of the model's trainable parameters, as one flat tensor."""
        return self._plain.state.point()

    def load(self, x: Tensor) -> None:
        """Write a point into the model.

        Args:
            x: The new trainable parameters, flat.
        """
        pieces = self._plain.state.split(
            self._plain.state.point() if x is None else self._plain.state.flat("x", x)
        )
        with torch.no_grad():
            for parameter, piece in zip(self._plain.state.parameters, pieces, strict=True):
                parameter.copy_(piece)

    def loss(self, x: Tensor | None = None) -> Tensor:
        """The loss ``L(x)``, as a scalar tensor.

        Args:
            x: The point; by default the model's parameters.
        """
        spec = spec_of(self)
        return spec.loss(spec.checked_point(x))

    def gradient(self, x: Tensor | None = None) -> Tensor:
        """The gradient ``∇L(x)``, flat.

        Args:
            x: The point; by default the model's parameters.
        """
        spec = spec_of(self)
        return spec.gradient(spec.checked_point(x))

    def hvp(self, v: Tensor, x: Tensor | None = None) -> Tensor:
        """The Hessian-vector product ``∇²L(x) v``.

        Args:
            v: The flat vector to multiply.
            x: The point; by default the model's parameters.
        """
        v = self._plain.checked_vector("v", v)
        spec = spec_of(self)
        return spec.measured(
            spec.checked_point(x), 2, lambda loss: hessian(loss)(v.to(loss.x.dtype))
        )

    def under(self, noise: Noise | None) -> "Objective":
        """The same objective with its loss averaged over a noise. Only label noise changes it.

        Args:
            noise: The noise of the run, or ``None``. It replaces any earlier one.
        """
        other = copy.copy(self)
        other._plain = self._plain.under(noise)
        return other

    def __repr__(self) -> str:
        spec = self._plain
        return f"Objective({sum(spec.state.sizes):,} parameters, noise={spec.noise})"

    def _in_present_modes(self) -> ObjectiveSpec:
        """Each set of modes is tried once, and the last two are kept."""
        plain = self._plain
        if self._by_modes is None:
            return plain
        if is_held():  # the modes are then those of a measurement
            return next(reversed(self._by_modes.values()), plain).under(plain.noise)
        if not (training := plain.state.in_train_mode):
            return plain
        # A schedule may raise a rate of dropping from zero.
        rates = (v for m in plain.state.modules for v in vars(m).values() if type(v) is float)
        if (key := (training, *rates)) not in self._by_modes:
            for old in [*self._by_modes][:-1]:
                del self._by_modes[old]
            state = as_trained(plain, training, self._uses_statistics)
            batches = self._mixed() if state.statistics and self._mixed else plain.batches
            self._by_modes[key] = replace(plain.on(batches), state=state)
        return self._by_modes[key].under(plain.noise)


def spec_of(objective: Objective) -> ObjectiveSpec:
    """The loss in the modes that the model is in now. Every measurement starts here, on all ranks
    together."""
    with plain_spec_of(objective).ranks.together():
        return objective._in_present_modes()


def plain_spec_of(objective: Objective) -> ObjectiveSpec:
    """The loss in eval mode, for which nothing has to be run."""
    if not isinstance(objective, Objective):
        raise TypeError(
            f"objective must be an Objective, got {type(objective).__name__}. "
            "Make one with Objective(model, data, criterion=...)."
        )
    return objective._plain


def objective_of(spec: ObjectiveSpec) -> Objective:
    """For the public functions. It stays in the modes of ``spec``."""
    objective = Objective.__new__(Objective)
    objective._plain, objective._by_modes = spec, None
    return objective


def _accepts(spec: ObjectiveSpec, batch: Any) -> bool:
    with Attempt(ValueError) as attempt, spec.on([batch]).alone_at(spec.point()) as loss:
        loss.evaluate(batch, 0)
    return attempt.error is None


def loss_of_a_batch(
    model: Any, criterion: Callable[..., Tensor] | None, loss_fn: Callable[..., Tensor] | None
) -> Callable[[Any], Tensor]:
    if criterion is None and loss_fn is not None:
        return lambda batch: loss_fn(model, batch)
    uncompiled = getattr(model, "_orig_mod", model)
    if criterion is None and base_named(uncompiled, "LightningModule"):
        return training_step_loss(uncompiled)
    if criterion is None or loss_fn is not None:
        raise ValueError("Give exactly one of criterion(output, target) and loss_fn(model, batch).")

    def loss_of(batch: Any) -> Tensor:
        if not isinstance(batch, tuple | list) or len(batch) != 2:
            raise ValueError(
                "criterion needs batches of the form (input, target). "
                "For other batches, pass loss_fn(model, batch)."
            )
        return criterion(model(batch[0]), batch[1])

    return loss_of
