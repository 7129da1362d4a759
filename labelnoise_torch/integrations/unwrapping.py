"""The user's own model and optimizer, inside the wrappers that frameworks put around them."""

from typing import Any

import torch
from torch import nn

from ..support.validation import base_named

_MODEL_WRAPPERS = {
    "DistributedDataParallel": "module",
    "DataParallel": "module",
    "_FabricModule": "module",
    "OptimizedModule": "_orig_mod",
}
_OPTIMIZER_WRAPPERS = ("AcceleratedOptimizer", "_FabricOptimizer", "LightningOptimizer")


def bare_model(model: Any) -> nn.Module:
    if not isinstance(model, nn.Module):
        raise TypeError(f"model must be a torch.nn.Module, got {type(model).__name__}.")
    while wrapper := base_named(model, *_MODEL_WRAPPERS):
        model = getattr(model, _MODEL_WRAPPERS[wrapper.__name__])
    return model


def bare_optimizer(optimizer: Any) -> torch.optim.Optimizer:
    """A ``NoisyOptimizer`` stays as it is."""
    if not isinstance(optimizer, torch.optim.Optimizer):
        raise TypeError(f"optimizer must be a torch optimizer, got {type(optimizer).__name__}.")
    while base_named(optimizer, *_OPTIMIZER_WRAPPERS):
        optimizer = optimizer.optimizer  # type: ignore[attr-defined]
    return optimizer
