"""Lay a model's measured weights out as one flat vector, and run the model at any such vector.

    x = cat(p.flatten() for p in parameters)        of shape (D,)

While a model is held at ``x``, it has the slices of ``x`` in place of those parameters, and
stand-ins for all its other state. ``torch.func.functional_call`` would not do: it leaves a
submodule with two names holding plain tensors, and is wrong under activation checkpointing.
"""

import copy
import functools
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext
from contextvars import ContextVar
from fnmatch import fnmatchcase
from typing import Any

import torch
from torch import Tensor, nn

from ..support.devices import differentiable_kernels
from ..support.regions import Marked, regions_of
from .batches import with_gradient
from .isolation import Isolation, Reach
from .ranks import Ranks
from .shards import Shards, drop_distributed_hooks, reshard
from .sketch import Shift, Sketch
from .stand_ins import forget_writes, is_stand_in, stand_in

Modes = frozenset[nn.Module]  # the modules that are in train mode
# Frozen weights that outnumber the trainable ones by more than this are no moving average of them.
_AVERAGES = 4
_held: ContextVar[Isolation | None] = ContextVar("held", default=None)
_EXAMPLE = 'such as ["head.*"] or model.head.parameters()'


class ModelState:
    """A model, and the layout of the ``weights`` that are measured in one flat vector.

    ``criteria`` are the modules of the loss outside the model. ``earlier`` has values to use in
    place of the present ones, by the ``id`` of the user's own tensors. A sharded model's come from
    its ``shards``.

    Attributes:
        sketch: Set where no rank may hold all the measured weights. The flat vector then only
            stands for them, and the ``sizes`` are those of its pieces.
    """

    def __init__(
        self,
        model: nn.Module,
        criteria: Sequence[nn.Module],
        weights: Sequence[Tensor],
        reach: Reach,
        earlier: Mapping[int, Any] | None = None,
        shards: Shards | None = None,
    ) -> None:
        named = named_weights(model, criteria, weights)
        self.names, self.parameters = list(named), list(named.values())
        self.own_modules, self._reach = modules_of(model, *criteria), reach
        # With those that the loss reaches in other ways, as a teacher in a list.
        self.modules = list(dict.fromkeys([*self.own_modules, *reach.snapshot().modules]))
        self._slots = [dict(module._parameters) for module in self.own_modules]
        self._is_recurrent = any(isinstance(module, nn.RNNBase) for module in self.modules)
        self._values = dict(earlier or {})  # to use in place of the present ones
        self.training: Modes = frozenset()  # the modules that are measured in train mode
        self.statistics: Modes = frozenset()  # the norm layers among those
        self.has_dropout = False  # for a measurement it is off, in any mode
        refuse_unmeasurable(model, self.parameters)
        self.shards, self.sketch = shards, None
        if shards is not None:
            self._values |= shards.stand_ins()
            self.sketch = Sketch.if_needed(shards, self.parameters, self.total)
        self.sizes = self.sketch.sizes if self.sketch else [p.numel() for p in self.parameters]

    @property
    def in_train_mode(self) -> Modes:
        """The modules that the user has in train mode now."""
        return frozenset(module for module in self.modules if module.training)

    def in_modes(self, training: Modes, norms: Collection[nn.Module] = ()) -> "ModelState":
        """The same state, to be measured with these modules in train mode."""
        return self._replaced(training=training, statistics=training.intersection(norms))

    def as_in_training(self, training: Modes) -> "ModelState":
        """The same state, with these modules in train mode and all their dropout on."""
        return self._replaced(training=training, has_dropout=True)

    def with_values(self, values: Mapping[int, Tensor]) -> "ModelState":
        """The same state, with these values for the tensors that have such an ``id``."""
        return self._replaced(_values={**self._values, **values})

    def copied(self) -> "ModelState":
        """The same state, with the values that the modules' tensors have now, whatever follows."""
        slots = (slot for m in self.modules for slot in (m._parameters, m._buffers))
        tensors = [*self.parameters, *(t for slot in slots for t in slot.values() if t is not None)]
        return self.with_values({id(each): self.value_of(each).clone() for each in tensors})

    def _replaced(self, **attributes: Any) -> "ModelState":
        """Every derived state is made here. It shares the layout, whose search is slow."""
        other = copy.copy(self)
        vars(other).update(attributes)
        return other

    def value_of(self, tensor: Tensor) -> Tensor:
        """The value with which one of the user's tensors is measured."""
        return self._values.get(id(tensor), tensor).detach().to(self.device_of(tensor))

    @property
    def dtype(self) -> torch.dtype:
        """The precision of measurements: that of the parameters, and float32 at least."""
        dtypes = {p.dtype for p in self.parameters}
        return functools.reduce(torch.promote_types, dtypes, torch.float32)

    @property
    def count(self) -> int:
        """The number of measured weights."""
        return sum(p.numel() for p in self.parameters)

    @property
    def total(self) -> int:
        """The number of parameters, with the frozen ones."""
        return sum(p.numel() for p in self._all_parameters().values())

    def _all_parameters(self) -> dict[int, Tensor]:
        return {id(p): p for slots in self._slots for p in slots.values() if p is not None}

    @property
    def device(self) -> torch.device:
        return self.device_of(self.parameters[0])

    def device_of(self, tensor: Tensor) -> torch.device:
        """Where it is measured. Shards may be kept on the host between steps."""
        return self.shards.device if self.shards and tensor in self.shards else tensor.device

    def point(self) -> Tensor:
        """A copy of the measured weights, of shape ``(D,)``."""
        if self.sketch:
            return self.sketch.point(self.dtype)
        return torch.cat([self.value_of(p).reshape(-1) for p in self.parameters]).to(self.dtype)

    def leaves_at(self, x: Tensor, shift: Shift | None = None) -> list[Tensor]:
        """What the model gets in place of its parameters. Only a sketch takes a ``shift``."""
        if self.sketch:
            return self.sketch.leaves_at(x, shift)
        return [part.data.requires_grad_() for part in self.split(x)]

    def split(self, x: Tensor) -> list[Tensor]:
        """Views of a flat vector, one in the shape of each parameter."""
        pairs = zip(x.split_with_sizes(self.sizes), self.parameters, strict=True)
        return [part if p.dim() == 1 else part.view(p.shape) for part, p in pairs]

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
        if not value.isfinite().all():
            raise ValueError(f"{name} has entries that are NaN or infinite. Pass finite numbers.")
        dtype = torch.promote_types(value.dtype, self.dtype)
        return value.detach().to(self.device, dtype, copy=True)

    def with_buffers_of_first(self, ranks: Ranks) -> "ModelState":
        """The same state, with the values that rank 0 has in its floating-point buffers."""
        buffers = {
            id(buffer): buffer
            for module in self.own_modules
            for name, buffer in module.named_buffers(recurse=False)
            if buffer.is_floating_point() and name not in module._non_persistent_buffers_set
        }
        if not buffers:
            return self
        own = torch.cat([self.value_of(b).reshape(-1).to(self.device) for b in buffers.values()])
        shared = ranks.sum(own if ranks.index == 0 else torch.zeros_like(own))
        parts = shared.split([buffer.numel() for buffer in buffers.values()])
        pairs = zip(buffers.items(), parts, strict=True)
        return self.with_values({key: part.view(b.shape).to(b.device) for (key, b), part in pairs})

    @contextmanager
    def holding(self, leaves: Sequence[Tensor], is_functional: bool) -> Iterator["HeldModel"]:
        """Inside, the model has ``leaves`` for its measured weights, and stand-ins for the rest.

        ``is_functional`` says that this may be inside a transform of ``torch.func``.
        """
        if any(map(spans_ranks, self.training)):
            raise ValueError(
                "SyncBatchNorm takes its statistics over all ranks, and their derivatives cannot "
                "be measured. Measure in one process, on batches of the total size, or pass "
                "batch_statistics=False for the figure with running statistics."
            )
        with _released(), ExitStack() as undo:
            if self.shards:
                reshard(self.own_modules)
                undo.callback(self.shards.release)
            self._refuse_stale()
            held = HeldModel(self, leaves, is_functional)
            _held.set(held)
            with held, differentiable_kernels(self.device, self._is_recurrent):
                yield held

    def _refuse_stale(self) -> None:
        for module, slots in zip(self.own_modules, self._slots, strict=True):
            for name, value in module._parameters.items():
                if isinstance(value, nn.Parameter) and value is not slots.get(name):
                    raise RuntimeError(
                        f"The parameter {name!r} of a {type(module).__name__} was replaced after "
                        "the Objective was made. Make a new Objective."
                    )


class HeldModel(Isolation):
    """An ``Isolation`` in which the measured weights are the ``leaves``, the modules are in the
    modes of the ``state``, and all their tensors are widened to the ``dtype`` of the leaves."""

    def __init__(self, state: ModelState, leaves: Sequence[Tensor], is_functional: bool) -> None:
        super().__init__(state._reach, state._values)
        self._state, self._is_functional, self.dtype = state, is_functional, leaves[0].dtype
        self.has_dropout = state.has_dropout
        self._leaves = dict(zip(map(id, state.parameters), leaves, strict=True))
        self._fixed = {
            key: p for key, p in state._all_parameters().items() if key not in self._leaves
        }
        # A real copy is quicker to read, so only a large frozen base does without one.
        is_few = may_follow_training([*self._fixed.values()], state.parameters)
        self._copies_fixed = is_few and not state.shards
        slots = (s for m in self.snapshot.modules for s in (m._parameters, m._buffers))
        self._in_modules = {id(t): t for each in slots for t in each.values() if t is not None}
        self._unshared: list[tuple[Tensor, Tensor, Tensor]] = []  # leaf, start and own memory

    @functools.cached_property
    def _views(self) -> dict[int, tuple[Tensor, Tensor]]:
        """Each tensor that lies in the memory of a module's, as those of a kept ``state_dict`` do,
        with that owner. Its stand-in has to be a view of the owner's."""
        tensors = (value for value in self.snapshot.values.values() if isinstance(value, Tensor))
        loose = [tensor for tensor in tensors if id(tensor) not in self._in_modules]
        if not loose:
            return {}
        marked, views = Marked[Tensor](), {}
        for tensor in self._in_modules.values():
            marked.add(regions_of(tensor) if tensor.is_contiguous() else [], tensor)
        for tensor in loose:
            owners = marked.among(regions_of(tensor))
            if len(owners) == 1 and _lies_in(tensor, owners[0]):
                views[id(tensor)] = tensor, owners[0]
        return views

    def _make_stand_ins(self) -> None:
        super()._make_stand_ins()
        for key, (view, owner) in self._views.items():
            if id(owner) in self._leaves and not view.requires_grad:
                self.unshare()
            own = self.stand_ins[id(owner)]
            offset = view.storage_offset() - owner.storage_offset() + own.storage_offset()
            with torch.enable_grad():
                own = own if view.requires_grad else own.detach()
                self.stand_ins[key] = own.as_strided(view.shape, view.stride(), offset)

    def unshare(self) -> None:
        """The leaves are slices of the point, which a layer that writes to its weight must not
        change. Few do, so they get memory of their own only now."""
        if not self._unshared and all(leaf.is_leaf for leaf in self._leaves.values()):
            slices = (leaf for leaf in self._leaves.values() if not is_stand_in(leaf))
            self._unshared = [(p, p.data, p.data.clone()) for p in slices]
            for leaf, _, own in self._unshared:
                leaf.data = own

    def written_buffers(self) -> list[tuple[nn.Module, str]]:
        """The floating-point buffers that the last run of the user's code has changed."""
        slots = [(m, name) for m in self._state.modules for name in m._buffers]
        after = [None if (b := m._buffers[name]) is None else b.clone() for m, name in slots]
        self.rewind()
        return [
            (module, name)
            for (module, name), new in zip(slots, after, strict=True)
            if (old := module._buffers.get(name)) is not None
            and old.is_floating_point()
            and not (new is not None and torch.equal(old, new))
        ]

    def rewind(self) -> None:
        super().rewind()
        for leaf, start, own in self._unshared:
            leaf.data = own.copy_(start)
        for leaf in self._leaves.values() if self._state.sketch else ():
            forget_writes(leaf)

    def _isolate(self) -> None:
        self.stand_ins |= self._leaves
        super()._isolate()
        for module in self._state.modules:
            vars(module)["training"] = module in self._state.training
        if self._state.shards:
            drop_distributed_hooks(self._state.own_modules)

    def _tensor(self, original: Tensor, value: Tensor) -> Tensor:
        if (key := id(original)) in self._leaves:
            return self._leaves[key]
        is_fixed, is_widened = key in self._fixed, key in self._in_modules
        if not self._is_functional and not (is_fixed or (is_widened and original.is_leaf)):
            return super()._tensor(original, value)
        dtype = self.dtype if is_widened and value.is_floating_point() else value.dtype
        own = value.detach().to(self._state.device_of(original))
        is_copied = self._is_functional or (is_fixed and self._copies_fixed)
        own = own.to(dtype, copy=True) if is_copied else stand_in(own, dtype)
        if is_fixed or not original.requires_grad:
            return own
        return with_gradient(own) if self._is_functional else own.requires_grad_()


def may_follow_training(frozen: Sequence[Tensor], trainable: Sequence[Tensor]) -> bool:
    """Whether frozen weights are few enough to be a teacher's, which a step updates in place."""
    return sum(p.numel() for p in frozen) <= _AVERAGES * sum(p.numel() for p in trainable)


def is_held() -> bool:
    """Whether this runs inside a measurement."""
    return _held.get() is not None


@contextmanager
def _released() -> Iterator[None]:
    """Pause any measurement around this: the model and all that it reaches are as the user left
    them."""
    held: AbstractContextManager[None] = outer.lifted() if (outer := _held.get()) else nullcontext()
    token = _held.set(None)
    try:
        with held:
            yield
    finally:
        _held.reset(token)


def _lies_in(view: Tensor, owner: Tensor) -> bool:
    (inner,), (outer,) = regions_of(view), regions_of(owner)
    return view.dtype == owner.dtype and outer.offset <= inner.offset and inner.end <= outer.end


def spans_ranks(module: nn.Module) -> bool:
    """Whether in train mode it takes statistics over the batches of several ranks."""
    if not isinstance(module, nn.SyncBatchNorm) or not torch.distributed.is_initialized():
        return False
    return torch.distributed.get_world_size(module.process_group) > 1


def refuse_unmeasurable(model: nn.Module, weights: Sequence[Tensor]) -> None:
    """Raise for a model whose ``weights`` cannot be laid out in one real vector."""
    parameters = [*model.parameters(), *weights]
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
    devices = {str(p.device) for p in weights}
    if len(devices) > 1:
        raise ValueError(f"model is spread over {sorted(devices)}. Move it to one device.")


def modules_of(*roots: nn.Module) -> list[nn.Module]:
    """All the modules within these, each once."""
    return list(dict.fromkeys(module for root in roots for module in root.modules()))


def _named(model: nn.Module, criteria: Sequence[nn.Module]) -> list[tuple[str, Tensor]]:
    """A tied parameter comes under each of its names."""
    roots = [("", model), *(("criterion", each) for each in criteria)]
    return [
        (name.replace("_orig_mod.", ""), parameter)
        for prefix, root in roots
        for name, parameter in root.named_parameters(prefix, remove_duplicate=False)
    ]


def chosen_weights(model: nn.Module, criteria: Sequence[nn.Module], choice: Any) -> list[Tensor]:
    """The weights that the argument ``parameters`` of an ``Objective`` asks for."""
    if choice is None:
        return [p for p in model.parameters() if p.requires_grad]
    is_one = isinstance(choice, str | Tensor) or not isinstance(choice, Iterable)
    trainable = [(name, p) for name, p in _named(model, criteria) if p.requires_grad]
    weights = []
    for item in [choice] if is_one else choice:
        if isinstance(item, str):
            patterns = item, f"{item}.*"
            found = [p for name, p in trainable if any(fnmatchcase(name, e) for e in patterns)]
            if not found:
                names = ", ".join(name for name, _ in trainable[:3])
                raise ValueError(
                    f"parameters has {item!r}, which matches no trainable parameter. Their names "
                    f"are those of named_parameters(): {names}, ... To measure a frozen one, pass "
                    "the parameter itself."
                )
            weights += found
        elif isinstance(item, nn.Parameter) or (
            isinstance(item, Tensor) and item.is_leaf and item.requires_grad
        ):
            weights.append(item)
        else:
            raise TypeError(
                f"parameters must hold parameters or patterns of their names, {_EXAMPLE}, and "
                f"holds a {type(item).__name__}."
            )
    if not weights:
        raise ValueError(f"parameters is empty. Pass some, {_EXAMPLE}.")
    return weights


def named_weights(
    model: nn.Module, criteria: Sequence[nn.Module], weights: Sequence[Tensor]
) -> dict[str, Tensor]:
    """The ``weights`` by name, each once: in the order of the model, then of the criteria, and
    then as they are given."""
    if not weights:
        raise ValueError("model has no trainable parameters. Set requires_grad on some.")
    left = {id(weight): weight for weight in weights}
    named = {name: left.pop(id(p)) for name, p in _named(model, criteria) if id(p) in left}
    return named | {f"other_{place}": weight for place, weight in enumerate(left.values())}
