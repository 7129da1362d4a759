"""The Cholesky factor of a large matrix, or the news that it has none."""

import torch
from torch import Tensor

_PANEL = 384  # columns


def shifted_cholesky(matrix: Tensor, shift: float) -> Tensor | None:
    """The lower factor of ``matrix + shift · I``, if that is positive definite.

    It goes by panels, so that nearly all the work is matrix products. On a CPU, one call of
    ``cholesky_ex`` takes up to twice as long, and needs a shifted copy.
    """
    factor = torch.zeros_like(matrix)
    for start in range(0, len(matrix), _PANEL):
        own, later = slice(start, start + _PANEL), slice(start + _PANEL, None)
        done = factor[start:, :start]
        panel = torch.addmm(matrix[start:, own], done, done[:_PANEL].T, alpha=-1)
        panel.diagonal().add_(shift)
        corner, failure = torch.linalg.cholesky_ex(panel[:_PANEL])
        if failure:
            return None
        factor[own, own] = corner
        factor[later, own] = torch.linalg.solve_triangular(
            corner.T, panel[_PANEL:], upper=True, left=False
        )
    return factor
