"""Per-example norms for an embedding that is also the output layer, without forming a gradient.

Each use brings a gradient ``Σₜ wordₜ featureₜᵀ``. So the inner product of two is
``Σₜₛ (wordₜ · wordₛ)(featureₜ · featureₛ)``, and where the words are one-hot that is a look-up.
"""

from collections.abc import Collection, Sequence
from itertools import combinations

from torch import Tensor

from ..support.graph import Graph, kind
from ..support.internals import Node
from .operands import Matrix, Operand, Table

_MOST_USES = 4  # the work grows with their square


def is_tied_table(uses: Sequence[Operand], graph: Graph) -> bool:
    """Whether these are look-ups in one parameter, and at most one product with its transpose."""
    tables = [use for use in uses if isinstance(use, Table) and use.source in graph.parameter_at]
    products = [
        use
        for use in uses
        if isinstance(use, Matrix)
        and kind(use.source) == "TBackward0"
        and graph.inputs[use.source][0] in graph.parameter_at
    ]
    is_covered = len(tables) + len(products) == len(uses) <= _MOST_USES
    return is_covered and bool(tables) and len(products) <= 1


def tied_norms(
    uses: Sequence[Operand],
    deltas: dict[Node, Tensor | None],
    zero: Tensor,
    known: Collection[Operand],
) -> Tensor:
    """Less the squared norms of the uses that are ``known``, whose cross terms stay."""
    live = [(use, delta) for use in uses if (delta := deltas[use.node]) is not None]
    live.sort(key=lambda pair: isinstance(pair[0], Matrix))
    total = sum((use.norms(delta) for use, delta in live if use not in known), zero)
    for (table, delta), (other, other_delta) in combinations(live, 2):
        assert isinstance(table, Table) and isinstance(other, Table | Matrix)
        indices, features = table.factors(delta)
        if isinstance(other, Table):
            other_indices, other_features = other.factors(other_delta)
            overlaps = other_indices[:, :, None] == indices[:, None]
        else:
            other_features, words = other.factors(other_delta)
            overlaps = words.gather(2, indices[:, None].expand(-1, words.shape[1], -1))
        total = total + 2 * (other_features @ features.mT * overlaps).sum((1, 2))
    return total
