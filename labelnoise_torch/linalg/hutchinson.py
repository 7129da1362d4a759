"""The diagonal of a matrix from its products: sampled, or entry by entry."""

import torch
from torch import Tensor

from ..support.progress import progress
from ..support.randomness import signs
from .vectors import Product

_ROWS_PER_PASS = 128


def hutchinson_probe(product: Product, like: Tensor, generator: torch.Generator) -> Tensor:
    """``v ∘ Mv`` for random signs ``v``. Its mean is the diagonal of ``M``."""
    v = signs(like.shape, like, generator)
    return v * product(v)


def exact_diagonal(product: Product, like: Tensor) -> Tensor:
    """One product for each entry. ``product`` has to take rows."""
    diagonal = torch.empty_like(like)
    with progress("exact diagonal", len(like)) as bar:
        for start in range(0, len(like), _ROWS_PER_PASS):
            rows = like.new_zeros(min(_ROWS_PER_PASS, len(like) - start), len(like))
            rows.diagonal(start).fill_(1)
            diagonal[start : start + len(rows)] = product(rows).diagonal(start)
            bar.update(len(rows))
    return diagonal
