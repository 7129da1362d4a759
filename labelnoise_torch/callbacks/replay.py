"""A copy of a running module, on which its ``training_step`` can be replayed."""

import copy
from typing import Any

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode
from torch.utils.data import DataLoader, Dataset

from ..objective.training_step import ASK_FOR_LOSS, silence


class _CopyWithoutGraphs(TorchFunctionMode):
    """``deepcopy`` refuses a tensor that is part of a graph, as a stored output is."""

    def __torch_function__(
        self, func: Any, types: Any, args: tuple = (), kwargs: dict | None = None
    ) -> Any:
        if func is Tensor.__deepcopy__ and not args[0].is_leaf:
            return args[0].detach().clone()
        return func(*args, **(kwargs or {}))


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
    replica.trainer = trainer
    silence(replica)
    return replica
