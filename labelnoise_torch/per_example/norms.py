"""``tr G`` of one batch, as a sum of squared per-example gradient norms."""

from collections.abc import Sequence

import torch
from torch import Tensor

from ..losses import Root
from ..objective import BatchLoss, CheckCache
from .gathered import gathered_gradients
from .head import exact_norms
from .operands import squared_norms
from .passes import ExamplePasses
from .separation import Deltas
from .tied import tied_norms


class ExampleNorms(ExamplePasses[Tensor]):
    """``‖Jᵢᵀ Sᵢ εᵢ‖²`` for every example ``i``, from one backward pass.

    Its mean over ±1 vectors ``ε`` is the example's share of ``tr G``, and so is its sum over the
    basis vectors. Results have one row for each parameter and one column for each example.

    With ``exact_head``, results leave out what is ``known`` of the last layer in closed form.
    """

    def __init__(
        self,
        batch: BatchLoss,
        roots: Sequence[Root],
        checks: CheckCache,
        generator: torch.Generator,
        exact_head: bool = False,
    ) -> None:
        super().__init__(batch, roots, checks, generator)
        exact = list(exact_norms(batch, roots, self.separation)) if exact_head else []
        self.exact = {operand for _, operand, _ in exact}
        self.known = self._stacked({place: norms for place, _, norms in exact})

    @property
    def is_all_known(self) -> bool:
        return not self.separation.pooled and self.exact >= set(self.separation.all_operands)

    def _squared(self, deltas: Deltas, pooled: dict[int, Tensor]) -> Tensor:
        separation = self.separation
        rows = {
            place: operand.norms(delta)
            for place, operand in separation.direct.items()
            if (delta := deltas[operand.node]) is not None and operand not in self.exact
        }
        zero = self._leaves[0].new_zeros(separation.layout.examples)
        for place, uses in separation.tied.items():
            rows[place] = tied_norms(uses, deltas, zero, self.exact)
        rows |= self._gathered(deltas)
        rows |= {place: squared_norms(gradient[None]) for place, gradient in pooled.items()}
        return self._stacked(rows)

    def _stacked(self, rows: dict[int, Tensor]) -> Tensor:
        if self.separation.pooled:
            rows = {place: row.sum(0, keepdim=True) for place, row in rows.items()}
        zero = self._leaves[0].new_zeros(self.layout.examples)
        return torch.stack([rows.get(place, zero) for place in range(len(self._leaves))])

    def _gathered(self, deltas: Deltas) -> dict[int, Tensor]:
        chunks = gathered_gradients(self.separation, self._leaves, deltas)
        pieces = [[squared_norms(each) for each in gradients] for gradients in chunks]
        columns = map(torch.cat, zip(*pieces, strict=True))
        return dict(zip(self.separation.gathered, columns, strict=False))
