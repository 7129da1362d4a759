"""A run as it is at one step, to be measured now or later, and left exactly as it was."""

from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn

from ..objective.model_state import Recalled, may_follow_training
from ..objective.snapshot import Sink, Snapshot
from ..optim.gradients import is_sharded
from ..support.memory import usable_bytes
from ..support.patching import patch
from .run import Run

# A measurement holds the gathered weights, a working copy, and at least this many vectors.
_COPIES, _VECTORS = 2, 8
_SINGLE_BYTES = 4


@dataclass(frozen=True)
class Stage:
    """A moment while it is being revisited. ``rewind`` undoes what a replayed step has changed."""

    recalled: Recalled
    rewind: Callable[[], None]
    stale: list[Tensor]  # stand for tensors that were computed from the weights before the step
    shapes: frozenset[torch.Size]  # of the tensors that the step keeps, such as a carried state


def _slots(model: nn.Module) -> Iterator[tuple[tuple[nn.Module, str], Tensor]]:
    for module in model.modules():
        for name, tensor in (*module._parameters.items(), *module._buffers.items()):
            if tensor is not None:
                yield (module, name), tensor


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

    def __init__(self, run: Run, training: frozenset[nn.Module], keeps: bool) -> None:
        _reshard(run.model)
        self.step, self.position, self.training = run.step, run.position, training
        self.clock, self._run = run.clock(), run
        self.slow_time = next((each.slow_time for each in run.noisy_runs()), None)
        parameters = dict(run.model.named_parameters(remove_duplicate=False))
        self._trainable = {name for name, p in parameters.items() if p.requires_grad}
        self._copies = _copies(run.model) if keeps else {}
        self._earlier = Snapshot(self._roots(), isolating=True) if keeps else None

    @property
    def bytes(self) -> int:
        return sum(each.numel() * each.element_size() for each in self._copies.values())

    def _roots(self) -> list[Any]:
        run = self._run
        noisy = [part for each in run.noisy_runs() for part in (each, each.streams, each.labels)]
        groups = [optimizer.param_groups for optimizer in run.optimizers()]
        return [run.model, *run.criteria(), *run.reachable(), *noisy, *groups]

    def _recalled(self) -> Recalled:
        """All ranks call this together, as it gathers what is sharded."""
        model, values = self._run.model, {}
        for slot, tensor in _slots(model):
            if id(tensor) not in values:
                values[id(tensor)] = gathered(self._copies.get(slot, tensor).detach())
        named = model.named_parameters(remove_duplicate=False)
        trainable = frozenset(id(p) for name, p in named if name in self._trainable)
        return Recalled(values, trainable, self.training)

    @contextmanager
    def revisited(self, is_checked: bool) -> Iterator[Stage]:
        """Inside, the step can be replayed on the user's own objects. Nothing of it remains."""
        with ExitStack() as stack:
            stack.enter_context(torch.inference_mode(False))
            _reshard(self._run.model)
            stack.callback(Snapshot(self._roots(), beside=self._earlier).restore)
            if self._earlier is not None:
                self._earlier.restore()
            recalled = self._recalled()
            self._run.quieten(self.clock, is_checked, stack)
            _drop_distributed_hooks(self._run.model)
            # A barrier has no tensor, so no mode would see it.
            patch(torch.distributed, "barrier", Sink(), stack)
            working = Snapshot(self._roots(), isolating=True)
            working.restore()
            yield Stage(recalled, working.restore, working.stale, frozenset(working.shapes))


@contextmanager
def own_buffers(model: nn.Module, stage: Stage) -> Iterator[None]:
    """For the user's code outside an evaluation of the loss, which looks after them itself."""
    with ExitStack() as stack:
        for module in model.modules():
            own = {
                name: stage.recalled.values.get(id(buffer), buffer).to(buffer.device, copy=True)
                for name, buffer in module._buffers.items()
                if buffer is not None
            }
            patch(module, "_buffers", module._buffers | own, stack)
        yield


def _copies(model: nn.Module) -> dict[tuple[nn.Module, str], Tensor]:
    parameters = list(model.parameters())
    frozen = [p for p in parameters if not p.requires_grad]
    trainable = [p for p in parameters if p.requires_grad]
    skipped = set() if may_follow_training(frozen, trainable) else set(map(id, frozen))
    copies = {}
    for slot, tensor in _slots(model):
        if id(tensor) not in skipped:
            skipped.add(id(tensor))
            device = tensor.device if is_sharded(tensor) else "cpu"
            copies[slot] = tensor.detach().to(device, copy=True)
    return copies


def _drop_distributed_hooks(model: nn.Module) -> None:
    """Those that gather and scatter the parameters, which a measurement holds whole."""
    for module in model.modules():
        for hooks in (module._forward_pre_hooks, module._forward_hooks):
            for key, hook in list(hooks.items()):
                home = getattr(getattr(hook, "func", hook), "__module__", None) or ""
                if home.startswith("torch.distributed."):
                    del hooks[key]
