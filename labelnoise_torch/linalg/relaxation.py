"""Weights that integrate ``v' = k (d − v)`` over a step, however stiff ``k`` makes it."""

import math
from collections.abc import Sequence

import torch
from torch import Tensor

_SERIES_TERMS = 18


def phi(order: int, z: Tensor) -> Tensor:
    """``φₖ(z) = Σⱼ zʲ / (j + k)!``."""
    value = z.exp()
    for k in range(order):
        value = (value - 1 / math.factorial(k)) / z
    powers = torch.arange(_SERIES_TERMS, dtype=z.dtype, device="cpu")
    series = (z[:, None].clamp(-1, 1) ** powers / (powers + order + 1).lgamma().exp()).sum(1)
    return torch.where(z.abs() < 1, series, value)


def relaxation_weights(
    stiffness: float, nodes: Sequence[float], errors: Sequence[float]
) -> list[float]:
    """For ``v`` at the last of up to four ``nodes``, which are shares of a step from 0: the weight
    of the first ``v``, and then that of ``d`` at each node. ``stiffness`` is ``k`` times the step.

    They are exact for a ``d`` that is a parabola, or with two nodes a line. A fourth node serves
    to cancel an error in ``d`` that is in proportion to ``errors``.
    """
    end, powers = nodes[-1], range(min(len(nodes), 3))
    z = torch.tensor([-stiffness * end], dtype=torch.float64, device="cpu")
    rows = [[node**power for node in nodes] for power in powers]
    moments = [
        math.factorial(power) * stiffness * end ** (power + 1) * phi(power + 1, z).item()
        for power in powers
    ]
    if len(nodes) > len(rows):
        rows, moments = [*rows, list(errors)], [*moments, 0.0]
    return [z.exp().item(), *torch.linalg.solve(z.new_tensor(rows), z.new_tensor(moments)).tolist()]
