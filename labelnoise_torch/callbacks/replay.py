"""Replay a module's ``training_step`` on a copy, so that nothing it does reaches the run."""

import copy
import inspect
from collections.abc import Callable
from typing import Any

import torch
from lightning.pytorch.loggers.logger import DummyLogger
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode
from torch.utils.data import DataLoader, Dataset

ASK_FOR_LOSS = "Pass loss_fn=lambda module, batch: ... to the monitor."


def refuse_unsafe_replay(module: Any) -> None:
    if not module.automatic_optimization:
        raise ValueError(
            f"Under manual optimisation, replaying training_step would take a step. {ASK_FOR_LOSS}"
        )
    if "dataloader_iter" in inspect.signature(type(module).training_step).parameters:
        raise ValueError(f"This training_step reads the data loader itself. {ASK_FOR_LOSS}")


class _QuietTrainer:
    """The Trainer, for reading. Writes stay here, and its loggers drop everything."""

    def __init__(self, trainer: Any) -> None:
        self._trainer = trainer
        self.logger = DummyLogger()
        self.loggers = [self.logger]

    def __getattr__(self, name: str) -> Any:
        return getattr(self._trainer, name)


class _CopyWithoutGraphs(TorchFunctionMode):
    """``deepcopy`` refuses a tensor that is part of a graph, as a stored output is."""

    def __torch_function__(
        self, func: Any, types: Any, args: tuple = (), kwargs: dict | None = None
    ) -> Any:
        if func is Tensor.__deepcopy__ and not args[0].is_leaf:
            return args[0].detach().clone()
        return func(*args, **(kwargs or {}))


def _mute(*args: Any, **kwargs: Any) -> None:
    """Stands in for the logging methods."""


def _refuse_collective(*args: Any, **kwargs: Any) -> None:
    raise RuntimeError(f"training_step calls all_gather, which a replay cannot. {ASK_FOR_LOSS}")


def replica_of(module: Any, trainer: Any) -> nn.Module:
    """A deep copy that shares the parameters, the buffers and the data."""
    shared: list[Any] = [trainer, *trainer.loggers, *module.parameters(), *module.buffers()]
    for child in module.modules():
        bulky = Dataset | DataLoader | torch.optim.Optimizer
        shared += [value for value in vars(child).values() if isinstance(value, bulky)]
    try:
        with _CopyWithoutGraphs():
            replica = copy.deepcopy(module, {id(value): value for value in shared})
    except Exception as error:
        raise RuntimeError(f"The module cannot be copied ({error}). {ASK_FOR_LOSS}") from error
    for child in replica.modules():
        # torch.compile leaves methods that are bound to the original.
        for name, value in list(vars(child).items()):
            if hasattr(value, "_torchdynamo_orig_callable") and hasattr(type(child), name):
                is_wrapper = hasattr(child, "_orig_mod")
                vars(child).update({name: child._orig_mod}) if is_wrapper else delattr(child, name)
        if hasattr(child, "log_dict"):
            vars(child).update(
                log=_mute, log_dict=_mute, print=_mute, all_gather=_refuse_collective
            )
    replica.trainer = _QuietTrainer(trainer)
    return replica


def training_step_loss(replica: Any) -> Callable[[Any], Tensor]:
    takes_index = len(inspect.signature(replica.training_step).parameters) > 1

    def batch_loss(batch: Any) -> Tensor:
        output = replica.training_step(*((batch, 0) if takes_index else (batch,)))
        return output["loss"] if isinstance(output, dict) else output

    return batch_loss
