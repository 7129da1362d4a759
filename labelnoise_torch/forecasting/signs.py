"""Random signs for a series of probes, whose errors cancel.

The error of a probe comes from the products of its signs. Here each probe of a *cycle* has the same
random signs, times its own row of a Hadamard matrix. So over a cycle, the product of any two that
are less than a cycle apart adds up to zero. That takes away most of the error on a small problem,
and does no harm on a large one.
"""

import math
from collections.abc import Callable, Sequence
from functools import cache

import torch
from torch import Tensor

from ..support.randomness import generator_for, signs

_CYCLE = 256


def orthogonal_signs(seed: int, number: int, like: Tensor) -> Callable[[Sequence[int]], Tensor]:
    """A function that draws the next signs of this probe, in any shape."""
    cycle, turn = divmod(number, _CYCLE)
    generator, row = generator_for(like.device, seed, cycle), _hadamard(like.device)[turn]
    start = 0

    def draw(shape: Sequence[int]) -> Tensor:
        nonlocal start
        size = math.prod(shape)
        pattern = row.repeat((start + size) // _CYCLE + 1)[start : start + size]
        start = (start + size) % _CYCLE
        return signs(shape, like, generator).mul_(pattern.view(tuple(shape)))

    return draw


@cache
def _hadamard(device: torch.device) -> Tensor:
    matrix = block = torch.tensor([[1, 1], [1, -1]], dtype=torch.int8, device="cpu")
    while len(matrix) < _CYCLE:
        matrix = torch.kron(block, matrix)
    return matrix.to(device)
