"""The Gram matrix ``A S Aᵀ``, of shape ``(M, M)``, from the factors of the layers.

``A`` has a row for each direction of each example, and ``S`` is a positive diagonal. A linear layer
with the inputs ``a`` and the output gradients ``δ`` adds ``(aᵢ · aⱼ)(δᵢ · δⱼ)``, so no row of ``A``
is ever formed.
"""

from collections.abc import Callable, Iterator, Sequence

import torch
from torch import Tensor

from ..per_example import ExampleJacobian, GramFactor

HELD_NUMBERS = 2**27  # in the factors that are held at once
_STRIP = 256  # rows of a matrix that stay in the cache


def factored_gram(
    zeros: Tensor,
    rows: Sequence[slice],
    jacobians: Callable[[int], Iterator[ExampleJacobian]],
    scales: Sequence[Tensor] | None = None,
) -> tuple[Tensor, int] | None:
    """The matrix, for which ``zeros`` is the memory, and the flops that it took. It is ``None`` if
    the examples interact, if the batches use different parameters, or if the factors are too large.

    ``jacobians(b)`` gives those of batch ``b`` and of all later ones, which bring the ``rows``.
    ``scales`` has a piece for each parameter. Each round holds the factors of as many batches as
    fit, and passes the later ones by them.
    """
    matrix, flops, orders = zeros, 0, list[Tensor]()
    while len(orders) < len(rows):
        held, numbers = list[tuple[slice, dict[int, GramFactor]]](), 0
        later = iter(rows[len(orders) :])
        for passes in jacobians(len(orders)):
            own = next(later)
            if not passes.is_separable or passes.numbers_in_rows() > HELD_NUMBERS:
                return None
            order, factors = passes.order + own.start, passes.factors(scales, matrix.dtype)
            del passes  # or two batches would be in memory while the next is built
            if numbers < HELD_NUMBERS:
                held.append((own, factors))
                orders.append(order)
                numbers += sum(factor.numbers for factor in factors.values())
            for columns, others in held:
                if factors.keys() != others.keys():
                    return None
                for place, factor in factors.items():
                    flops += factor.add_to(matrix[own, columns], others[place])
    _mirror(matrix)
    order = torch.cat(orders)
    if not torch.equal(order, order.sort().values):
        matrix = matrix[order.argsort()][:, order.argsort()]
    return matrix, flops


def _mirror(matrix: Tensor) -> None:
    """Copy the lower triangle to the upper."""
    for start in range(0, len(matrix), _STRIP):
        strip, corner = slice(start, start + _STRIP), matrix[start:, start:][:_STRIP, :_STRIP]
        corner.copy_(corner.tril() + corner.tril(-1).T)
        matrix[:start, strip] = matrix[strip, :start].T
