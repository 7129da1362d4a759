"""Whether the gradient of a loss jumps, found by closing in on its roughest place along a line.

A list of operations cannot tell: ``x * (x > 0)`` has a kink, and the clamp in ``F.normalize`` is
never reached.
"""

import math
from collections.abc import Callable

import torch
from torch import Tensor

from ..objective import ObjectiveSpec, PointLoss
from ..support.memory import raise_if_out_of_memory
from ..support.randomness import generator_for, normal

_FOURTH_DIFFERENCE = (1, -4, 6, -4, 1)
# Against the slope itself. A smaller jump, such as softplus has at its threshold, does not matter.
_SMALLEST_JUMP, _ROUNDINGS = 1e-6, 300
# When the interval is halved, the roughness of a jump stays, and that of a crowd of jumps falls by
# √2. It falls by 2 where only the curvature jumps, by 16 where all is smooth, and grows at a pole.
_HALVINGS, _FALL_OF_A_JUMP = 16, (2**-0.5, 2**0.75)
_MOST_HALVINGS = 40
# The line is cut to these shares of its length, until the loss is defined on all of it.
_REACHES = (1.0, 0.1, 0.01)


def has_kink(objective: ObjectiveSpec, x: Tensor, lines: int) -> bool:
    """On its first batch, along lines through ``x`` on which each signal moves by its own size."""
    with objective.alone_at(x) as loss:
        index, batch = next(loss.batches())
        spread, generator = loss.spread(), generator_for(x.device, "kinks")

    def slope(loss: PointLoss, direction: Tensor) -> float:
        return (loss.evaluate(batch, index).gradient() @ direction).item()

    def along(direction: Tensor) -> Callable[[float], float]:
        def at(position: float) -> float:
            try:
                with objective.alone_at(x + position * direction) as there:
                    return slope(there, direction)
            except (ValueError, RuntimeError, ArithmeticError) as error:  # outside its domain
                raise_if_out_of_memory(error)
                return math.nan

        return at

    floor = max(_SMALLEST_JUMP, _ROUNDINGS * torch.finfo(x.dtype).eps)
    for _ in range(lines):
        direction = spread * normal(x.shape, x, generator)
        verdicts = (_jumps(along(reach * direction), floor) for reach in _REACHES)
        if next((verdict for verdict in verdicts if verdict is not None), False):
            return True
    return False


def _roughness(values: list[float]) -> float:
    return abs(math.fsum(a * b for a, b in zip(_FOURTH_DIFFERENCE, values, strict=True)))


def _jumps(function: Callable[[float], float], floor: float) -> bool | None:
    """Between −1 and 1. ``None`` if the function is not finite there."""
    start, spacing = -1.0, 0.5
    values = [function(start + place * spacing) for place in range(5)]
    size, history = max(map(abs, values)), list[float]()
    for _ in range(_MOST_HALVINGS):
        spacing /= 2
        finer = [
            function(start + place * spacing) if place % 2 else values[place // 2]
            for place in range(9)
        ]
        if not all(map(math.isfinite, finer)):
            return None
        roughness, first = max((_roughness(finer[i : i + 5]), i) for i in range(5))
        start, values = start + first * spacing, finer[first : first + 5]
        history.append(roughness)
        if roughness <= floor * size:
            return False
        if len(history) > _HALVINGS:
            fall = (history[-1 - _HALVINGS] / roughness) ** (1 / _HALVINGS)
            if _FALL_OF_A_JUMP[0] < fall < _FALL_OF_A_JUMP[1]:
                return True
    return False
