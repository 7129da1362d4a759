"""A LightningModule's ``training_step`` as a loss, so that nothing it does reaches a run.

The module is changed in place, so all this belongs inside an ``Isolation``, which puts it back.
"""

import inspect
from collections.abc import Callable, Mapping
from functools import partial
from types import SimpleNamespace
from typing import Any

import torch
from lightning_utilities.core.overrides import is_overridden
from torch import Tensor, nn

from ..support.nested import mapped
from ..support.validation import base_named
from .batch_loss import SKIPPED
from .isolation import Sink

ASK_FOR_LOSS = "Pass loss_fn=lambda module, batch: ... in its place."
# What a module without a Trainer may read of one.
_NO_TRAINER = SimpleNamespace(
    global_step=0,
    current_epoch=0,
    global_rank=0,
    local_rank=0,
    world_size=1,
    is_global_zero=True,
    loggers=(),
    datamodule=None,
    training=True,
)
OnRead = dict[str, Callable[[], None]]  # what to call before an attribute of this name is read


class _Overlay:
    """An object for reading, with some attributes replaced. Writes stay here."""

    _original: Any
    _on_read: OnRead

    def __init__(self, original: Any, on_read: OnRead | None = None, **replaced: Any) -> None:
        vars(self).update(replaced, _original=original, _on_read=on_read or {})

    def __getattr__(self, name: str) -> Any:
        if self._original is _NO_TRAINER and not hasattr(_NO_TRAINER, name):
            raise RuntimeError(f"training_step reads trainer.{name}, and has none. {ASK_FOR_LOSS}")
        if name in self._on_read:
            self._on_read[name]()
        return getattr(self._original, name)


class _MutedLogger:
    """A logger whose kind, name and folders can be read, and which drops everything."""

    def __init__(self, logger: Any) -> None:
        self._logger = logger

    @property  # type: ignore[misc]
    def __class__(self) -> type:
        return type(self._logger)

    def __getattr__(self, name: str) -> Any:
        is_read = name != "experiment" and not callable(getattr(self._logger, name))
        return getattr(self._logger, name) if is_read else Sink()


def _refuse_collective(name: str, *args: Any, **kwargs: Any) -> None:
    raise RuntimeError(f"training_step calls {name}, which a replay cannot. {ASK_FOR_LOSS}")


def _collectives(ranks: int, is_checked: bool) -> dict[str, Callable[..., Any]]:
    """A replay runs on each rank alone. Acting as if all had its values is right where the result
    is only logged, which takes a check against a real step to tell."""

    def own(value: Any, *args: Any, **kwargs: Any) -> Any:
        return value

    def repeated(data: Any, *args: Any, **kwargs: Any) -> Any:
        return mapped(data, Tensor, lambda tensor: torch.stack([tensor] * ranks))

    stand_ins: dict[str, Callable[..., Any]] = {"all_gather": repeated}
    stand_ins |= dict.fromkeys(["reduce", "broadcast", "reduce_boolean_decision"], own)
    return stand_ins if is_checked else {n: partial(_refuse_collective, n) for n in stand_ins}


def refuse_unsafe_replay(module: Any) -> None:
    """Raise for a ``training_step`` that does more than compute a loss from its batch."""
    if not module.automatic_optimization:
        raise ValueError(
            f"Under manual optimisation, replaying training_step would take a step. {ASK_FOR_LOSS}"
        )
    if "dataloader_iter" in inspect.signature(type(module).training_step).parameters:
        raise ValueError(f"This training_step reads the data loader itself. {ASK_FOR_LOSS}")


def silence(
    module: nn.Module, is_checked: bool = False, on_read: OnRead | None = None, **clock: int
) -> None:
    """Cut a module, and the LightningModules within it, off from their Trainer and loggers.

    ``clock`` replaces attributes of the Trainer, such as ``global_step``, and ``on_read`` is told
    when others are read. ``is_checked`` says that a replay is compared with a real step.
    """
    sink = Sink()
    for child in module.modules():
        if hasattr(type(child), "log_dict"):
            trainer = vars(child).get("_trainer") or _NO_TRAINER
            loggers: list[Any] = [*map(_MutedLogger, trainer.loggers)] or [sink]
            quiet = {"logger": loggers[0], "loggers": loggers, "save_checkpoint": sink}
            if trainer.world_size > 1:
                collectives = _collectives(trainer.world_size, is_checked)
                quiet["strategy"] = _Overlay(trainer.strategy, None, barrier=sink, **collectives)
            overlay = _Overlay(trainer, on_read, **quiet, **clock)
            vars(child).update(log=sink, log_dict=sink, print=sink, _trainer=overlay)


def transfer_hook(name: str, module: Any, datamodule: Any) -> Callable[[Any, int], Any]:
    """The batch transfer hook of this name, as Lightning chooses it: the data module's, if that
    has one of its own."""
    base = base_named(datamodule, "LightningDataModule")
    return getattr(datamodule if base and is_overridden(name, datamodule, base) else module, name)


def loss_in(output: Any) -> Any:
    """The loss in what a ``training_step`` returned, or ``SKIPPED``."""
    output = output.get("loss") if isinstance(output, Mapping) else output
    return SKIPPED if output is None else output


def call_training_step(module: Any, batch: Any, index: int = 0) -> Any:
    """The loss of the step, which need not take the index of its batch."""
    arguments = inspect.signature(module.training_step).parameters.values()
    takes_index = len(arguments) > 1 or any(each.kind is each.VAR_POSITIONAL for each in arguments)
    return loss_in(module.training_step(*((batch, index) if takes_index else (batch,))))


def datamodule_of(module: Any) -> Any:
    trainer = vars(getattr(module, "_orig_mod", module)).get("_trainer")
    return getattr(trainer, "datamodule", None)


def training_step_loss(module: Any) -> Callable[[Any], Tensor]:
    """The loss of a batch as a loader gives it, for a module that is held in isolation."""
    refuse_unsafe_replay(module)

    def loss_of(batch: Any) -> Tensor:
        datamodule = datamodule_of(module)
        silence(module)
        for name in ("on_before_batch_transfer", "on_after_batch_transfer"):
            batch = transfer_hook(name, module, datamodule)(batch, 0)
        return call_training_step(module, batch)

    return loss_of
