"""A LightningModule's ``training_step`` as a loss, so that nothing it does reaches a run."""

import copy
import inspect
from collections import deque
from collections.abc import Callable, Mapping
from types import SimpleNamespace
from typing import Any

from lightning_utilities.core.overrides import is_overridden
from torch import Tensor, nn

from ..support.checks import base_named
from .point_loss import SKIPPED

ASK_FOR_LOSS = "Pass loss_fn=lambda module, batch: ... in its place."
_TORCH_ATTRIBUTES = frozenset(vars(nn.Module()))
_NO_TRAINER = SimpleNamespace(
    global_step=0, current_epoch=0, global_rank=0, local_rank=0, world_size=1, is_global_zero=True
)


class _Sink:
    """Takes any call, and has any attribute. It stands in for loggers and logging methods."""

    def __call__(self, *args: Any, **kwargs: Any) -> None:
        pass

    def __getattr__(self, name: str) -> "_Sink":
        return self

    def __getitem__(self, key: Any) -> "_Sink":
        return self


class _QuietTrainer:
    """The Trainer, for reading. Writes stay here, and its loggers drop everything."""

    def __init__(self, trainer: Any) -> None:
        self._trainer, self.logger = trainer, _Sink()
        self.loggers = [self.logger]

    def __getattr__(self, name: str) -> Any:
        if self._trainer is _NO_TRAINER and not hasattr(_NO_TRAINER, name):
            raise RuntimeError(f"training_step reads trainer.{name}, and has none. {ASK_FOR_LOSS}")
        return getattr(self._trainer, name)


def _refuse_collective(*args: Any, **kwargs: Any) -> None:
    raise RuntimeError(f"training_step calls all_gather, which a replay cannot. {ASK_FOR_LOSS}")


def refuse_unsafe_replay(module: Any) -> None:
    if not module.automatic_optimization:
        raise ValueError(
            f"Under manual optimisation, replaying training_step would take a step. {ASK_FOR_LOSS}"
        )
    if "dataloader_iter" in inspect.signature(type(module).training_step).parameters:
        raise ValueError(f"This training_step reads the data loader itself. {ASK_FOR_LOSS}")


def silence(module: nn.Module) -> None:
    """Cut a module, and the LightningModules within it, off from their Trainer and loggers."""
    sink = _Sink()
    for child in module.modules():
        if hasattr(child, "log_dict"):
            trainer = _QuietTrainer(vars(child).get("_trainer") or _NO_TRAINER)
            vars(child).update(
                log=sink, log_dict=sink, print=sink, all_gather=_refuse_collective, _trainer=trainer
            )


def transfer_hook(name: str, module: Any, datamodule: Any) -> Callable[[Any, int], Any]:
    """As Lightning chooses it: the data module's, if that has one of its own."""
    base = base_named(datamodule, "LightningDataModule")
    return getattr(datamodule if base and is_overridden(name, datamodule, base) else module, name)


def call_training_step(module: Any, batch: Any) -> Any:
    takes_index = len(inspect.signature(module.training_step).parameters) > 1
    output = module.training_step(*((batch, 0) if takes_index else (batch,)))
    output = output["loss"] if isinstance(output, Mapping) else output
    return SKIPPED if output is None else output


def training_step_loss(module: Any) -> Callable[[Any], Tensor]:
    """The loss of a batch as a loader gives it. Each call finds the module as the first did."""
    refuse_unsafe_replay(module)

    def loss_of(batch: Any) -> Tensor:
        before = [(vars(child), dict(vars(child))) for child in module.modules()]
        try:
            for attributes, values in before:
                attributes.update(
                    {
                        name: _scratch(v)
                        for name, v in values.items()
                        if name not in _TORCH_ATTRIBUTES
                    }
                )
            datamodule = getattr(vars(module).get("_trainer"), "datamodule", None)
            silence(module)
            for name in ("on_before_batch_transfer", "on_after_batch_transfer"):
                batch = transfer_hook(name, module, datamodule)(batch, 0)
            return call_training_step(module, batch)
        finally:
            for attributes, values in before:
                attributes.clear()
                attributes.update(values)

    return loss_of


def _scratch(value: Any) -> Any:
    """A copy of what a step may write into: stored outputs, counters, the state of a metric."""
    if isinstance(value, Tensor):
        return value if value.requires_grad else value.clone()
    if isinstance(value, dict):
        own = copy.copy(value)
        for key, item in value.items():
            if (scratch := _scratch(item)) is not item:
                own[key] = scratch
        return own
    return copy.copy(value) if isinstance(value, list | set | deque) else value
