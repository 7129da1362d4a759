"""The error that comes from averaging a loss over some draws of its labels."""

from collections.abc import Callable

import torch
from torch import Tensor

from ..linalg.error_bars import widened_variance
from ..linalg.vectors import Product
from ..objective import GROUPS, ObjectiveSpec, hessian


def label_variance(objective: ObjectiveSpec, x: Tensor, of: Callable[[Product], Tensor]) -> Tensor:
    """The variance of what ``of`` finds in the Hessian, from its scatter over the groups."""
    found = []
    for group in range(GROUPS):
        with objective.on_draws(group).at(x) as loss:
            found.append(of(hessian(loss)))
    return torch.stack(found).var(0) * widened_variance(1 / GROUPS, GROUPS - 1)
