"""The values of a target that a user's loss takes for padding, and that noise must not move.

The function names them itself: it compares its target with them, or passes an ``ignore_index``.
Those numbers cut the line into stretches, and one is padding if the loss has no gradient on it.
"""

import math
from collections.abc import Callable
from itertools import pairwise
from typing import Any

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from ..support.memory import raise_if_out_of_memory
from ..support.randomness import generator_for
from .autodiff import slope
from .reuse import COMPARISONS

Stretch = tuple[float, float]  # the values strictly between two, or one value given twice
Terms = Callable[[Tensor, Tensor], Tensor]


class _Comparisons(TorchFunctionMode):
    def __init__(self) -> None:
        super().__init__()
        self.numbers: set[float] = set()

    def __torch_function__(
        self, func: Any, types: Any, args: tuple = (), kwargs: dict | None = None
    ) -> Any:
        found = (kwargs or {}).get("ignore_index")
        is_comparison = getattr(func, "__name__", "").strip("_") in COMPARISONS and len(args) > 1
        if is_comparison and not getattr(args[0], "requires_grad", True):
            found = args[1].item() if isinstance(args[1], Tensor) and not args[1].dim() else args[1]
        if isinstance(found, int | float) and math.isfinite(found):
            self.numbers.add(found)
        return func(*args, **(kwargs or {}))


@torch.enable_grad()
def padding_of(terms: Terms, outputs: Tensor, target: Tensor, classes: int | None) -> list[Stretch]:
    """With ``classes``, the target holds indices, and only those below that number are tried."""
    spread = torch.empty_like(outputs).uniform_(0.1, 0.9, generator=generator_for(outputs.device))
    points = [each.detach().requires_grad_() for each in (outputs, spread)]
    with _Comparisons() as seen:
        terms(points[0], target.clone())

    def is_ignored(low: float, high: float) -> bool:
        value = high - 1 if low == -math.inf else min(low + 1, (low + high) / 2)
        if not target.is_floating_point() and (value := math.ceil(value)) == high != low:
            return False
        if classes is not None and not 0 <= value < classes:
            return False
        try:
            slopes = (
                slope(terms(point, torch.full_like(target, value)), point) for point in points
            )
            return not any(each.nan_to_num().any() for each in slopes)
        except (RuntimeError, ValueError, AssertionError) as error:  # it is no valid target
            raise_if_out_of_memory(error)
            return False

    numbers = sorted(seen.numbers)
    between = pairwise([-math.inf, *numbers, math.inf]) if numbers else ()
    return [each for each in (*((n, n) for n in numbers), *between) if is_ignored(*each)]


def within(stretches: list[Stretch], values: Tensor) -> Tensor:
    found = torch.zeros_like(values, dtype=torch.bool)
    for low, high in stretches:
        found |= values == low if low == high else (values > low) & (values < high)
    return found
