"""Attributes that a hook sets on the model for each batch, such as mixup's second targets.

They belong to that batch, and are kept with it. A schedule is set in the same way, and belongs to
the present. The two are told apart by their values: a schedule is one number that moves one way.
"""

from collections import Counter
from numbers import Number
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from .rows import kept


def rebound(model: nn.Module, before: dict[str, Any]) -> dict[str, Any]:
    """The plain values among the model's attributes that are not those of ``before``."""
    return {
        name: value
        for name, value in vars(model).items()
        if value is not before.get(name) and name != "training"
        if isinstance(value, Tensor | np.ndarray | Number | list | tuple)
        if not getattr(value, "requires_grad", False)
    }


class Companions:
    def __init__(self, model: nn.Module) -> None:
        self._model, self._after_step = model, dict(vars(model))
        self._changes: Counter[str] = Counter()
        self._seen: list[dict[str, Any]] = []

    def before_batch(self) -> dict[str, Any]:
        """The candidates, of which ``names`` later tells those that count."""
        self._changes.update(rebound(self._model, self._after_step).keys())
        present = rebound(self._model, {})
        self._seen.append({name: kept(present[name]) for name in self._changes if name in present})
        return self._seen[-1]

    def after_batch(self) -> None:
        self._after_step = dict(vars(self._model))

    def names(self) -> set[str]:
        return {
            name
            for name, changes in self._changes.items()
            if 2 * changes > len(self._seen)
            if not _is_schedule([seen[name] for seen in self._seen if name in seen])
        }


def _is_schedule(values: list[Any]) -> bool:
    try:
        series = torch.stack([torch.as_tensor(value).double().flatten() for value in values])
    except (TypeError, ValueError, RuntimeError):
        return False
    moves = series.diff(dim=0)
    return (
        bool((moves >= 0).all() or (moves <= 0).all()) if series.shape[1] == 1 else not moves.any()
    )
