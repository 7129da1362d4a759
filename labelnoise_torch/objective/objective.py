"""The training loss as a function of the parameters.

``Objective`` checks the user's arguments, and builds an ``ObjectiveSpec`` from them for the modes
that the model is in. Every measurement starts with ``spec_of(objective)``, and works on that.
"""

import warnings
from collections.abc import Callable, Hashable, Iterable
from contextlib import nullcontext
from dataclasses import replace
from functools import cached_property, partial
from typing import Any, Self

import torch
from torch import Tensor, nn
from torch.utils.data import DataLoader

from ..checkpoints import Checkpoint, Source, read_checkpoint
from ..noise import Noise
from ..support.devices import is_sharded
from ..support.failures import Attempt
from ..support.validation import base_named, flag
from .batches import as_batches, may_be_one_batch
from .hessian import hessian
from .isolation import Reach
from .model_state import ModelState, Modes, chosen_weights, is_held
from .modes import as_trained
from .ranks import Ranks
from .rebatching import within_memory
from .shards import Shards, reshard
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
            default it is the count that the loss divides by, which is found and checked.
        distributed: Whether ``data`` is this rank's share of the data. Every rank then has to make
            the same calls, and gets the result for the data of all. A sharded model needs this.

    >>> model = nn.Linear(1, 1, bias=False)
    >>> data = torch.tensor([[1.0], [3.0]]), torch.zeros(2, 1)
    >>> objective = Objective(model, data, criterion=nn.MSELoss())
    >>> objective.loss(torch.ones(1)), objective.hvp(torch.ones(1))
    (tensor(5.), tensor([10.]))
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
        reshard(model.modules())
        weights = chosen_weights(model, _modules_among(criterion, loss_fn), parameters)
        self._arguments: dict[str, Any] = {
            "model": model,
            "data": data,
            "criterion": criterion,
            "loss_fn": loss_fn,
            "parameters": weights,
            "batch_statistics": flag("batch_statistics", batch_statistics),
            "weight_fn": weight_fn,
            "distributed": flag("distributed", distributed),
        }
        self._noise: Noise | None = None
        self._specs = _specs_for(**self._arguments)

    @classmethod
    def from_function(cls, f: Callable[[Tensor], Tensor], x: Tensor) -> "Objective":
        """The objective of a plain function. The form of its loss counts as unknown.

        Args:
            f: A scalar function of one tensor.
            x: The starting point, of the shape that ``f`` takes.

        >>> Objective.from_function(lambda x: x.square().sum(), torch.tensor([3.0, 4.0])).loss()
        tensor(25.)
        """
        if not isinstance(x, Tensor) or not x.is_floating_point() or not x.numel():
            raise TypeError("x must be a floating-point tensor, such as torch.tensor([1.0, 0.0]).")
        holder = nn.ParameterDict({"x": nn.Parameter(x.detach().clone())}).eval()
        return cls(holder, [()], loss_fn=partial(_of_parameter, f))

    def point(self) -> Tensor:
        """A copy of the model's trainable parameters, as one flat tensor.

        >>> data = torch.ones(4, 3), torch.ones(4, 2)
        >>> Objective(nn.Linear(3, 2), data, criterion=nn.MSELoss()).point().shape
        torch.Size([8])
        """
        return plain_spec_of(self).point()

    def load(self, source: Tensor | Source, *, key: str | None = None) -> None:
        """Write a checkpoint or a point into the model. On an error, the model is left as it was.

        Args:
            source: A state dict, or the path of a file of ``torch.save``, Lightning or safetensors,
                or of a folder of transformers, PEFT or ``torch.distributed.checkpoint``. Buffers
                are loaded too, and no pickled code is run. Or the measured parameters, flat.
            key: Which weights to take where a checkpoint has several, such as ``"ema"``.

        >>> model = nn.Linear(1, 1)
        >>> objective = Objective(model, (torch.ones(1), torch.ones(1)), criterion=nn.MSELoss())
        >>> objective.load(torch.tensor([2.0, 3.0]))
        >>> model.weight.item(), model.bias.item()
        (2.0, 3.0)
        >>> saved = {"module.weight": torch.ones(1, 1), "module.bias": torch.zeros(1)}
        >>> objective.load({"epoch": 3, "model": saved})
        >>> objective.point()
        tensor([1., 0.])
        """
        if not isinstance(source, Tensor):
            checkpoint_for(self, source, key).write()
            return
        state = plain_spec_of(self).state
        parts = state.split(state.flat("source", source))
        with torch.no_grad():
            for parameter, part in zip(state.parameters, parts, strict=True):
                parameter.copy_(part)

    def loss(self, x: Tensor | None = None) -> Tensor:
        """The loss ``L(x)``, as a scalar tensor.

        Args:
            x: The point; by default the model's parameters.

        >>> objective = Objective.from_function(lambda x: x.square().sum(), torch.ones(2))
        >>> objective.loss(), objective.loss(torch.zeros(2))
        (tensor(2.), tensor(0.))
        """
        return self._measured(ObjectiveSpec.loss, x, order=0)

    def gradient(self, x: Tensor | None = None) -> Tensor:
        """The gradient ``∇L(x)``, flat.

        Args:
            x: The point; by default the model's parameters.

        >>> Objective.from_function(lambda x: x.prod(), torch.tensor([3.0, 4.0])).gradient()
        tensor([4., 3.])
        """
        return self._measured(ObjectiveSpec.gradient, x, order=1)

    def hvp(self, v: Tensor, x: Tensor | None = None) -> Tensor:
        """The Hessian-vector product ``∇²L(x) v``, flat.

        Args:
            v: The flat vector to multiply.
            x: The point; by default the model's parameters.

        >>> objective = Objective.from_function(lambda x: x[0] * x[1], torch.ones(2))
        >>> objective.hvp(torch.tensor([1.0, 2.0]))
        tensor([2., 1.])
        """
        v = plain_spec_of(self).checked_vector("v", v)

        def product(spec: ObjectiveSpec, point: Tensor) -> Tensor:
            with spec.at(point) as loss:
                return hessian(loss)(v.to(point.dtype))

        return self._measured(product, x, order=2)

    def under(self, noise: Noise | None) -> "Objective":
        """The same objective with its loss averaged over a noise. Only label noise changes it.

        Args:
            noise: The noise of the run, or ``None``. It replaces any earlier one.

        Noise on the targets adds its variance to a squared error:

        >>> from labelnoise_torch import LabelNoise
        >>> data = torch.ones(4, 1), torch.zeros(4, 1)
        >>> objective = Objective(nn.Linear(1, 1), data, criterion=nn.MSELoss())
        >>> objective.under(LabelNoise(std=0.5)).loss(torch.zeros(2))
        tensor(0.2500)
        """
        other = self.__copy__()
        other._noise = self._specs.plain.under(noise).noise
        return other

    def __repr__(self) -> str:
        return f"Objective({self._specs.plain.state.count:,} parameters, noise={self._noise})"

    def __copy__(self) -> Self:
        """A copy shares what the checks have found."""
        other = object.__new__(type(self))
        vars(other).update(vars(self), _specs=self._specs)
        return other

    def __getstate__(self) -> dict[str, Any]:
        """It is pickled, and deeply copied, as its arguments and its noise."""
        has_arguments = "_arguments" in vars(self)
        return {
            key: each for key, each in vars(self).items() if key != "_specs" or not has_arguments
        }

    @cached_property
    def _specs(self) -> "_SpecsByModes":
        """After unpickling they are built at their first use, when the model is surely whole."""
        return _specs_for(**self._arguments)

    def _measured(
        self, measure: Callable[[ObjectiveSpec, Tensor], Tensor], x: Tensor | None, order: int
    ) -> Tensor:
        """``measure(spec, x)``, which takes derivatives up to this ``order``."""
        spec = spec_of(self)
        point = spec.checked_point(x)
        return within_memory(spec, lambda fitting: measure(fitting, point), point, order)


def spec_of(objective: Objective, may_be_sharded: bool = False) -> ObjectiveSpec:
    """The loss in the modes that the model is in now. All ranks call this together."""
    plain = plain_spec_of(objective, may_be_sharded)
    if plain.state.shards:
        plain.state.shards.forget()
    with plain.ranks.together():
        return objective._specs.present().under(objective._noise)


def plain_spec_of(objective: Objective, may_be_sharded: bool = False) -> ObjectiveSpec:
    """The loss with every module in eval mode, for which nothing has to be run."""
    if not isinstance(objective, Objective):
        raise TypeError(
            f"objective must be an Objective, got {type(objective).__name__}. "
            "Make one with Objective(model, data, criterion=...)."
        )
    if objective._specs.plain.state.shards and not may_be_sharded:
        raise ValueError(
            "Of a sharded model, hessian_trace, top_eigenvalues and spectral_density can be taken "
            "at its present weights, with no vector as an argument. For anything else, load a "
            "checkpoint into an unsharded model."
        )
    return objective._specs.plain.under(objective._noise)


def checkpoint_for(objective: Objective, source: Source, key: str | None) -> Checkpoint:
    """What ``load`` would write into the model."""
    measured = plain_spec_of(objective).state.parameters
    return read_checkpoint(source, objective._arguments["model"], measured, key)


def objective_of(spec: ObjectiveSpec) -> Objective:
    """A spec as the public functions take it. It stays in the modes of ``spec``."""
    objective = object.__new__(Objective)
    objective._specs, objective._noise = _SpecsByModes(spec, in_modes=None), spec.noise
    return objective


class _SpecsByModes:
    """The spec for each set of modes that the model has lately been in, with its own checks.

    ``plain`` is that for eval mode, and ``in_modes`` makes those for others.
    """

    def __init__(
        self, plain: ObjectiveSpec, in_modes: Callable[[Modes], ObjectiveSpec] | None
    ) -> None:
        self.plain = self._last = plain
        self._in_modes = in_modes
        self._kept: dict[Hashable, ObjectiveSpec] = {}

    def present(self) -> ObjectiveSpec:
        """The spec for the modes that the model is in now."""
        if self._in_modes is None or is_held():  # inside a measurement, the modes are its own
            return self._last
        state = self.plain.state
        if not (training := state.in_train_mode):
            self._last = self.plain
            return self._last
        # A schedule may raise a dropout rate from zero, so the modules' numbers are in the key.
        rates = (v for m in state.modules for v in vars(m).values() if type(v) is float)
        if (key := (training, *rates)) not in self._kept:
            self._kept = dict([*self._kept.items()][-1:])  # so at most two are kept
            self._kept[key] = self._in_modes(training)
        self._last = self._kept[key]
        return self._last


def _specs_for(
    model: nn.Module,
    data: Any,
    criterion: Callable[[Any, Any], Tensor] | None,
    loss_fn: Callable[[Any, Any], Tensor] | None,
    parameters: list[Tensor],
    batch_statistics: bool,
    weight_fn: Callable[[Any], Any] | None,
    distributed: bool,
) -> _SpecsByModes:
    """Build the specs from the arguments of an ``Objective``."""
    loss_of = loss_of_a_batch(model, criterion, loss_fn)
    reach = Reach(lambda: [model, criterion, loss_fn, datamodule_of(model)])
    shards = None
    if any(map(is_sharded, model.parameters())):
        if not distributed:
            raise ValueError(
                "model is sharded, so its ranks have to measure it together. Pass distributed=True "
                "on every rank, each with its share of the data."
            )
        shards = Shards([*model.parameters(), *model.buffers()], parameters)
    state = ModelState(model, _modules_among(criterion, loss_fn), parameters, reach, None, shards)
    ranks = shards.ranks if shards else Ranks(state.device if distributed else None)
    batched = partial(as_batches, data, criterion is not None, is_share=ranks.size > 1)
    is_opaque = isinstance(loss_fn, partial) and loss_fn.func is _of_parameter
    plain = ObjectiveSpec(state, batched(), loss_of, ranks, weight_fn, is_opaque)
    with ranks.together() if shards else nullcontext():
        is_one = (
            isinstance(data, list) and may_be_one_batch(plain.batches) and _accepts(plain, data)
        )
    if is_one:
        warnings.warn(
            "data is a list of tensors that the loss accepts as one batch, so it is measured "
            "as one. Pass tuple(data) to say so, or DataLoader(data, batch_size=None) if they "
            "are several batches.",
            stacklevel=3,
        )
        plain = plain.on([data])

    def in_modes(training: Modes) -> ObjectiveSpec:
        trained = as_trained(plain, training, batch_statistics)
        is_mixed = trained.statistics and isinstance(data, DataLoader)
        batches = batched(batch_statistics=True) if is_mixed else plain.batches
        return replace(plain.on(batches), state=trained)

    return _SpecsByModes(plain, in_modes)


def _of_parameter(f: Callable[[Tensor], Tensor], holder: nn.ParameterDict, batch: Any) -> Tensor:
    """The ``loss_fn`` of a plain function."""
    return f(holder["x"])


def _modules_among(*losses: Any) -> list[nn.Module]:
    return [loss for loss in losses if isinstance(loss, nn.Module)]


def _accepts(spec: ObjectiveSpec, batch: Any) -> bool:
    """Whether the loss runs on this batch."""
    with Attempt(ValueError) as attempt, spec.on([batch]).alone_at(spec.point()) as loss:
        loss.evaluate(batch, 0)
    return attempt.error is None


def loss_of_a_batch(
    model: Any, criterion: Callable[..., Tensor] | None, loss_fn: Callable[..., Tensor] | None
) -> Callable[[Any], Tensor]:
    """``batch ↦ loss``, from whichever way the user has given the loss."""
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
