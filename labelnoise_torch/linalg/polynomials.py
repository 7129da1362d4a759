"""Weights that give the value or the slope of the polynomial through some points."""

from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor


def derivative_weights(nodes: Sequence[float], at: float, order: int) -> list[float]:
    """For the value (``order`` 0) or the slope (1) at one place, from the values at ``nodes``."""
    powers = np.vander(np.subtract(nodes, at), increasing=True).T
    return np.linalg.solve(powers, np.eye(len(nodes))[order]).tolist()


def combine(weights: Sequence[float], vectors: Sequence[Tensor]) -> Tensor:
    total = torch.zeros_like(vectors[0])
    for weight, vector in zip(weights, vectors, strict=True):
        total.add_(vector, alpha=weight)
    return total
