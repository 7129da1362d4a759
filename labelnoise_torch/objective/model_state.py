"""Run a model at other parameter values, and leave it exactly as it was."""

import copy
import functools
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass

import torch
from torch import Tensor, nn

from ..support.checks import base_named
from .frozen import stand_in
from .kernels import differentiable_kernels
from .ranks import Ranks

# Frozen weights that outnumber the trainable ones by more than this are no moving average of them.
_AVERAGES = 4


@dataclass(frozen=True)
class Recalled:
    """A model as it was in some step of a run. Tensors are given by the ``id`` of its own."""

    values: dict[int, Tensor]
    trainable: frozenset[int]
    training: frozenset[nn.Module]  # the modules to run in train mode


def may_follow_training(frozen: Sequence[Tensor], trainable: Sequence[Tensor]) -> bool:
    """Whether frozen weights are few enough to be a teacher's, which a step updates in place."""
    return sum(p.numel() for p in frozen) <= _AVERAGES * sum(p.numel() for p in trainable)


class ModelState:
    """A model and the layout of its trainable parameters in one flat vector.

    ``others`` are modules that the loss may reach too, and that get the same protection.
    """

    def __init__(
        self,
        model: nn.Module,
        others: Sequence[nn.Module] = (),
        batch_statistics: bool = False,
        recalled: Recalled | None = None,
    ) -> None:
        if not isinstance(model, nn.Module):
            raise TypeError(
                f"model must be a torch.nn.Module, got {type(model).__name__}. "
                "For a plain function, use Objective.from_function(f, x)."
            )
        trainable = {
            name: p
            for name, p in model.named_parameters()
            if (id(p) in recalled.trainable if recalled else p.requires_grad)
        }
        if not trainable:
            raise ValueError("model has no trainable parameters. Set requires_grad on some.")
        self.names = [name.replace("_orig_mod.", "") for name in trainable]
        self.parameters = list(trainable.values())
        self.sizes = [p.numel() for p in self.parameters]
        self._modules = list(dict.fromkeys(m for root in (model, *others) for m in root.modules()))
        self._slots = [dict(module._parameters) for module in self._modules]
        self._norms = list(filter(keeps_statistics, self._modules)) if batch_statistics else []
        self._training = None if recalled is None else recalled.training
        self._is_recurrent = any(isinstance(module, nn.RNNBase) for module in self._modules)
        # Earlier, gathered or rank 0's values, by the id of the model's own tensors.
        self._borrowed = {} if recalled is None else recalled.values
        if recalled is None:
            _refuse_sharded(model)
        refuse_unmeasurable(model)

    @property
    def statistics(self) -> list[nn.Module]:
        """The norm layers that are measured with the statistics of each batch."""
        if self._training is not None:
            return [module for module in self._norms if module in self._training]
        return [module for module in self._norms if module.training]

    @property
    def in_train_mode(self) -> frozenset[nn.Module]:
        return frozenset(module for module in self._modules if module.training)

    def in_modes(self, training: frozenset[nn.Module]) -> "ModelState":
        """The same state with these modules in train mode."""
        other = copy.copy(self)
        other._training = training
        return other

    def _value(self, tensor: Tensor) -> Tensor:
        return self._borrowed.get(id(tensor), tensor).detach().to(tensor.device)

    @property
    def dtype(self) -> torch.dtype:
        """The precision of measurements: that of the parameters, and float32 at least."""
        dtypes = {p.dtype for p in self.parameters}
        return functools.reduce(torch.promote_types, dtypes, torch.float32)

    @property
    def total(self) -> int:
        """The number of parameters, with the frozen ones."""
        return sum(p.numel() for p in self._held().values())

    def _held(self) -> dict[int, Tensor]:
        return {id(p): p for slots in self._slots for p in slots.values() if p is not None}

    @property
    def device(self) -> torch.device:
        return self.parameters[0].device

    def point(self) -> Tensor:
        return torch.cat([self._value(p).reshape(-1) for p in self.parameters]).to(self.dtype)

    def split(self, x: Tensor) -> list[Tensor]:
        pairs = zip(x.split_with_sizes(self.sizes), self.parameters, strict=True)
        return [piece if p.dim() == 1 else piece.view(p.shape) for piece, p in pairs]

    def named(self, shares: Tensor) -> dict[str, float]:
        """One number for each parameter, by its name."""
        return dict(zip(self.names, shares.tolist(), strict=True))

    def flat(self, name: str, value: Tensor) -> Tensor:
        """A copy of a user's flat tensor, in at least the precision of measurements."""
        size = sum(self.sizes)
        if not isinstance(value, Tensor) or value.shape != (size,):
            found = tuple(value.shape) if isinstance(value, Tensor) else type(value).__name__
            raise ValueError(
                f"{name} must be a flat tensor of the {size} trainable parameters, like "
                f"objective.point(), got {found}."
            )
        dtype = torch.promote_types(value.dtype, self.dtype)
        return value.detach().to(self.device, dtype, copy=True)

    def as_on_first_rank(self, ranks: Ranks) -> "ModelState":
        """Each rank has running statistics of its own. Those of rank 0 are the ones saved."""
        if ranks.size == 1:
            return self
        buffers = {
            id(buffer): buffer
            for module in self._modules
            for name, buffer in module.named_buffers(recurse=False)
            if buffer.is_floating_point() and name not in module._non_persistent_buffers_set
        }
        if not buffers:
            return self
        own = torch.cat([self._value(b).reshape(-1).to(self.device) for b in buffers.values()])
        shared = ranks.sum(own if ranks.index == 0 else torch.zeros_like(own))
        pieces = shared.split([buffer.numel() for buffer in buffers.values()])
        other = copy.copy(self)
        other._borrowed = self._borrowed | {
            key: piece.view(buffer.shape).to(buffer.device)
            for (key, buffer), piece in zip(buffers.items(), pieces, strict=True)
        }
        return other

    def rewinder(self, stand_ins: dict[int, Tensor]) -> Callable[[], None]:
        """For a held model: a function that undoes what a step in train mode writes into it."""
        modules = self.statistics if self._training is None else self._modules
        slots: list[dict] = [module._buffers for module in modules]
        if self._training is not None:
            held = [p for m in modules for p in m._parameters.values() if p is not None]
            if may_follow_training([p for p in held if not p.requires_grad], self.parameters):
                slots += [module._parameters for module in modules]
        starts = [
            (slot, name, value)
            for slot in slots
            for name, value in slot.items()
            if value is not None and not value.requires_grad
        ]

        values = {id(value): value for _, _, value in starts}
        originals = {key: id(value) for key, value in stand_ins.items() if id(value) in values}

        def rewind() -> None:
            copies = {key: value.clone() for key, value in values.items()}
            for slot, name, value in starts:
                slot[name] = copies[id(value)]
            stand_ins.update({key: copies[start] for key, start in originals.items()})

        return rewind

    @contextmanager
    def holding(self, values: Sequence[Tensor], shares: bool = True) -> Iterator[dict[int, Tensor]]:
        """Inside, the model has ``values`` for parameters and cloned buffers, and all but its
        ``statistics``, or those recalled in train mode, are in eval mode. Yields the replacement
        of each tensor by its ``id``. With ``shares``, a large frozen base is not copied.
        """
        stand_ins = {id(p): value for p, value in zip(self.parameters, values, strict=True)}
        dtype = values[0].dtype
        frozen = {key: p for key, p in self._held().items() if key not in stand_ins}
        shares = shares and not may_follow_training([*frozen.values()], self.parameters)

        def replacement(tensor: Tensor | None) -> Tensor | None:
            if tensor is None:
                return None
            if id(tensor) not in stand_ins:
                kind = dtype if tensor.is_floating_point() else tensor.dtype
                # Frozen weights are replaced too: a moving-average teacher is updated in place.
                value, is_shared = self._value(tensor), shares and id(tensor) in frozen
                own = stand_in(value, kind) if is_shared else value.to(kind, copy=True)
                stand_ins[id(tensor)] = own
            return stand_ins[id(tensor)]

        self._refuse_stale()
        training = set(self.statistics) if self._training is None else self._training
        if any(spans_ranks(module) for module in training):
            raise ValueError(
                "SyncBatchNorm takes its statistics over all ranks, and their derivatives cannot "
                "be measured. Measure in one process, on batches of the total size, or pass "
                "batch_statistics=False for the figure with running statistics."
            )
        # Layers also write plain attributes (weight_norm, recurrent layers), so all are restored.
        saved = [dict(vars(module)) for module in self._modules]
        try:
            for module, slots in zip(self._modules, self._slots, strict=True):
                vars(module).update(
                    training=module in training,
                    _parameters={name: replacement(p) for name, p in slots.items()},
                    _buffers={name: replacement(b) for name, b in module._buffers.items()},
                    _non_persistent_buffers_set=set(module._non_persistent_buffers_set),
                )
            with differentiable_kernels(self.device, self._is_recurrent):
                yield stand_ins
        finally:
            for module, attributes in zip(self._modules, saved, strict=True):
                vars(module).clear()
                vars(module).update(attributes)

    def _refuse_stale(self) -> None:
        for module, slots in zip(self._modules, self._slots, strict=True):
            for name, value in module._parameters.items():
                if isinstance(value, nn.Parameter) and value is not slots.get(name):
                    raise RuntimeError(
                        f"The parameter {name!r} of a {type(module).__name__} was replaced after "
                        "the Objective was made. Make a new Objective."
                    )


def keeps_statistics(module: nn.Module) -> bool:
    names = (name for name, _ in module.named_buffers(recurse=False))
    is_named_so = any(name.lstrip("_").startswith(("running_", "moving_")) for name in names)
    return is_named_so or base_named(module, "_NormBase") is not None


def spans_ranks(module: nn.Module) -> bool:
    if not isinstance(module, nn.SyncBatchNorm) or not torch.distributed.is_initialized():
        return False
    return torch.distributed.get_world_size(module.process_group) > 1


def _refuse_sharded(model: nn.Module) -> None:
    if any(hasattr(p, "device_mesh") for p in model.parameters()):
        raise ValueError(
            "An Objective cannot hold sharded parameters. Use a monitor, which gathers them, or "
            "load a checkpoint into an unsharded model and measure that."
        )


def refuse_unmeasurable(model: nn.Module) -> None:
    """Raise for a model whose parameters cannot be laid out in one real vector."""
    parameters = list(model.parameters())
    if any(hasattr(p, "_fsdp_flattened") or hasattr(p, "ds_id") for p in parameters):
        raise ValueError(
            "Curvature cannot be measured on parameters that FSDP1 or DeepSpeed has sharded. "
            "Train with DDP or FSDP2, or load a checkpoint into an unsharded model."
        )
    if any(isinstance(module, torch.jit.ScriptModule) for module in model.modules()):
        raise TypeError(
            "model holds TorchScript, which hides its operations. Pass the eager model."
        )
    if any(p.is_complex() for p in parameters):
        raise TypeError("model has complex parameters. Store them as pairs of reals.")
    devices = {str(p.device) for p in parameters if p.requires_grad}
    if len(devices) > 1:
        raise ValueError(f"model is spread over {sorted(devices)}. Move it to one device.")
