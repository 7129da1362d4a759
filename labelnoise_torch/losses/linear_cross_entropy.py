"""Cross-entropy that is fused with the last linear layer, in the releases of torch that have it."""

from collections.abc import Callable
from functools import cached_property
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from .cross_entropy import CrossEntropy

_SHARED = ("weight", "reduction", "ignore_index", "label_smoothing")


class LinearCrossEntropy(CrossEntropy):
    """Training keeps the fused kernel, which saves memory. A measurement forms the logits."""

    functions = tuple(filter(None, [getattr(F, "linear_cross_entropy", None)]))
    is_primary = False

    def __init__(self, function: Callable[..., Tensor], args: tuple, kwargs: dict) -> None:
        self._fused, (self._hidden, self._head, self.target) = function, args
        self._fused_options: dict[str, Any] = kwargs
        self.function, self.noise, self.memory = F.cross_entropy, None, {}
        self.options = {key: kwargs[key] for key in _SHARED if kwargs.get(key) is not None}

    @property
    def name(self) -> str:
        return self._fused.__name__

    @property
    def sources(self) -> list[Tensor]:
        bias = self._fused_options.get("linear_bias")
        return [self._hidden, self._head, *([] if bias is None else [bias])]

    @property
    def is_trained_on(self) -> bool:
        return torch.is_grad_enabled() and any(source.requires_grad for source in self.sources)

    @cached_property
    def input(self) -> Tensor:  # type: ignore[override]
        hidden, head, *bias = self.sources
        logits = F.linear(hidden, head.flatten(0, -2), *(each.flatten() for each in bias))
        return logits.unflatten(-1, head.shape[:-1]) if head.dim() > 2 else logits

    @property
    def _classes(self) -> int:
        return len(self._head)

    @cached_property
    def _possible(self) -> Tensor | None:
        """Only the bias can rule a class out."""
        bias = self._fused_options.get("linear_bias")
        possible = None if bias is None or bias.dim() > 1 else self.possible_classes(bias)
        return None if possible is None else possible.expand(*self._hidden.shape[:-1], -1)

    def on_noisy(self, target: Tensor) -> Tensor:
        return self._fused(self._hidden, self._head, target, **self._noisy(self._fused_options))
