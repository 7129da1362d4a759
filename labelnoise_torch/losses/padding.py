"""The values of a target that a user's loss takes for padding, and that noise must not move.

The candidates are the numbers that the function compares its target with, and the usual marks.
They cut the line into points and stretches, and one is padding if the loss has no gradient there.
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
_COMPARING = COMPARISONS | {"isin", "isclose"}
_MOST_MARKS = 8  # in one comparison; more are data


class _Comparisons(TorchFunctionMode):
    def __init__(self) -> None:
        super().__init__()
        self.numbers: set[float] = set()
        self.ignored: set[float] = set()

    def __torch_function__(
        self, func: Any, types: Any, args: tuple = (), kwargs: dict | None = None
    ) -> Any:
        if (ignored := (kwargs or {}).get("ignore_index")) is not None:
            self.ignored.add(ignored)
        is_comparison = getattr(func, "__name__", "").strip("_") in _COMPARING and len(args) > 1
        if is_comparison and not any(getattr(each, "requires_grad", False) for each in args):
            numbers = torch.as_tensor(args[1], device="cpu").unique()
            if len(numbers) <= _MOST_MARKS:
                self.numbers.update(filter(math.isfinite, numbers.tolist()))
        return func(*args, **(kwargs or {}))


@torch.enable_grad()
def padding_of(terms: Terms, outputs: Tensor, target: Tensor, classes: int | None) -> list[Stretch]:
    """With ``classes``, the target holds indices, and only those below that number are tried."""
    spread = torch.empty_like(outputs).uniform_(0.1, 0.9, generator=generator_for(outputs.device))
    with _Comparisons() as seen:
        terms(outputs.detach().requires_grad_(), target.clone())

    def has_slope(point: Tensor, value: float) -> bool | None:
        point = point.detach().requires_grad_()
        try:
            return bool(
                slope(terms(point, torch.full_like(target, value)), point).nan_to_num().any()
            )
        except (RuntimeError, ValueError, AssertionError) as error:  # outside the function's range
            raise_if_out_of_memory(error)
            return None

    def is_ignored(low: float, high: float) -> bool:
        value = high - 1 if low == -math.inf else min(low + 1, (low + high) / 2)
        if not target.is_floating_point() and (value := math.ceil(value)) == high != low:
            return False
        if classes is not None and not 0 <= value < classes:
            return False
        if any(has_slope(point, value) is not False for point in (outputs, spread)):
            return False
        # A one-sided loss is flat too, until the outputs pass the target.
        beyond = (spread + value + 1, value - 1 - spread) if classes is None else ()
        return not any(has_slope(point, value) for point in beyond)

    values, numbers = target.detach().cpu().flatten().double().nan_to_num(), sorted(seen.numbers)
    usual = [0, -1, *(f(values).item() for f in (torch.min, torch.max, _mode) if len(values))]
    between = pairwise([-math.inf, *numbers, math.inf]) if numbers else ()
    candidates = [*((n, n) for n in {*numbers, *usual} - seen.ignored), *between]
    found = [(n, n) for n in seen.ignored if classes is not None and 0 <= n < classes]
    return found + [each for each in candidates if is_ignored(*each)]


def _mode(values: Tensor) -> Tensor:
    return values.mode().values


def within(stretches: list[Stretch], values: Tensor) -> Tensor:
    found = torch.zeros_like(values, dtype=torch.bool)
    for low, high in stretches:
        found |= values == low if low == high else (values > low) & (values < high)
    return found
