"""A run as it is at one step, to be measured now or later, and left exactly as it was."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from ..objective import (
    LARGEST_COPY,
    ModelState,
    Modes,
    Reach,
    Snapshot,
    copied_iterator,
    may_follow_training,
)
from ..optim import is_sharded, nested
from ..support.intrusions import without_barriers
from ..support.memory import usable_bytes
from .run import Run

# A measurement holds the gathered weights, a working copy, and at least this many vectors.
_COPIES, _VECTORS = 2, 8
_SINGLE_BYTES = 4


@dataclass(frozen=True)
class Stage:
    """A moment while it is being revisited."""

    run: Run
    weights: list[Tensor]
    training: Modes
    reach: Reach
    values: dict[int, Any]  # as they were then, by the ``id`` of the user's own
    shapes: frozenset[torch.Size]  # of the tensors that the step keeps, such as a carried state

    def state(self) -> ModelState:
        """In the modes of training, with dropout still on."""
        run = self.run
        state = ModelState(run.model, run.criteria(), self.weights, self.reach, self.values)
        others = state.in_train_mode.difference(state.own_modules)
        return state.in_modes(self.training | others)


def _reshard(model: nn.Module) -> None:
    """After a forward pass alone, FSDP2 leaves other tensors in the place of the parameters."""
    for module in model.modules():
        if hasattr(type(module), "reshard") and hasattr(type(module), "unshard"):
            module.reshard()  # type: ignore[operator]


def gathered(tensor: Tensor) -> Tensor:
    return tensor.full_tensor() if is_sharded(tensor) else tensor  # type: ignore[attr-defined]


def require_room_to_gather(model: nn.Module) -> None:
    """Raise unless a sharded model can be measured whole on each rank."""
    _reshard(model)
    parameters = list(model.parameters())
    if not any(map(is_sharded, parameters)):
        return
    total = sum(p.numel() for p in parameters)
    trainable = sum(p.numel() for p in parameters if p.requires_grad)
    needed = _SINGLE_BYTES * (_COPIES * total + _VECTORS * trainable)
    if needed > (usable := usable_bytes(device := parameters[0].device)):
        raise MemoryError(
            f"The monitors gather a sharded model on each rank. This one has {total:,} parameters "
            f"({trainable:,} trainable) and would take {needed / 2**30:,.1f} GiB, and the limit on "
            f"{device} is {usable / 2**30:,.1f} GiB (half of its memory). Remove the monitors, or "
            "freeze more of the model."
        )


class Moment:
    """With ``keeps``, it holds copies of the weights, and so stays valid while training goes on."""

    def __init__(self, run: Run, training: Modes, keeps: bool) -> None:
        _reshard(run.model)
        self.step, self.position, self.training = run.step, run.position, training
        self.clock, self._run, self._weights = run.clock(), run, run.weights()
        self.slow_time = next((each.slow_time for each in run.noisy_runs()), None)
        optimizers = [part for each in run.optimizers() for part in nested(each)]
        self._reach = Reach(self._roots, apart=optimizers)
        self._earlier = self._reach.snapshot(is_kept=True) if keeps else None
        self._copies = {} if self._earlier is None else _copies(self._earlier, self._weights)

    @property
    def bytes(self) -> int:
        return sum(getattr(each, "nbytes", 0) for each in self._copies.values())

    def _roots(self) -> list[Any]:
        run = self._run
        noisy = [part for each in run.noisy_runs() for part in (each, each.streams, each.labels)]
        groups = [optimizer.param_groups for optimizer in run.optimizers()]
        return [run.model, *run.criteria(), *run.reachable(), *run.losses, *noisy, *groups]

    @contextmanager
    def revisited(self, is_checked: bool) -> Iterator[Stage]:
        """Inside, the step can be replayed on the user's own objects. Nothing of it remains.

        All ranks enter this together, as it gathers what is sharded.
        """
        run = self._run
        with ExitStack() as stack:
            stack.enter_context(torch.inference_mode(False))
            _reshard(run.model)
            stack.callback((snapshot := self._reach.snapshot()).restore)
            if self._earlier is not None:
                stack.callback((snapshot := self._earlier).as_it_is_now().restore)
                self._earlier.restore()
            values = dict(self._copies)
            for tensor in filter(is_sharded, [*run.model.parameters(), *run.model.buffers()]):
                values[id(tensor)] = gathered(values.get(id(tensor), tensor).detach())
            run.quieten(self.clock, is_checked, stack)
            _drop_distributed_hooks(run.model)
            stack.enter_context(without_barriers())
            tensors = (each for each in snapshot.values.values() if isinstance(each, Tensor))
            shapes = frozenset(each.shape for each in tensors if not each.requires_grad)
            yield Stage(run, self._weights, self.training, self._reach, values, shapes)


def _copies(snapshot: Snapshot, weights: list[Tensor]) -> dict[int, Any]:
    """Of all that training may change in place. A large frozen base and the data are left out."""
    modules, trained = snapshot.modules, set(map(id, weights))
    parameters = {id(p): p for m in modules for p in m._parameters.values() if p is not None}
    fixed = [p for key, p in parameters.items() if key not in trained and not p.requires_grad]
    skipped = set() if may_follow_training(fixed, weights) else set(map(id, fixed))
    in_modules = {*parameters, *(id(b) for m in modules for b in m._buffers.values()), *trained}
    copies: dict[int, Any] = {}
    for key, value in snapshot.values.items():
        if isinstance(value, Tensor) and key not in skipped:
            if key in in_modules or value.numel() <= LARGEST_COPY:
                device = value.device if is_sharded(value) else "cpu"
                copies[key] = value.detach().to(device, copy=True)
        elif isinstance(value, np.ndarray) and value.size <= LARGEST_COPY:
            copies[key] = value.copy("K")
        elif isinstance(value, Iterator) and (own := copied_iterator(value)) is not None:
            copies[key] = own
    return copies


def _drop_distributed_hooks(model: nn.Module) -> None:
    """Those that gather and scatter the parameters, which a measurement holds whole."""
    for module in model.modules():
        for hooks in (module._forward_pre_hooks, module._forward_hooks):
            for key, hook in list(hooks.items()):
                home = getattr(getattr(hook, "func", hook), "__module__", None) or ""
                if home.startswith("torch.distributed."):
                    del hooks[key]
