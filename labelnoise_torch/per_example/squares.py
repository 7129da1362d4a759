"""The diagonal of one batch's ``G``, as a sum of squared per-example gradients."""

import torch
from torch import Tensor
from torch.autograd.graph import GradientEdge

from ..support.graph import backward, filled
from .gathered import gathered_gradients
from .operand_squares import summed_squares, tied_squares
from .passes import ExamplePasses
from .separation import Deltas

Squares = dict[int, Tensor]  # by the place of each parameter that has any, and in its shape


class ExampleSquares(ExamplePasses[Squares]):
    """``Σᵢ (Jᵢᵀ Sᵢ εᵢ)²`` over the examples ``i``, entry by entry, from one backward pass.

    Its mean over ±1 vectors ``ε`` is the diagonal of ``G``, and so is its sum over the basis
    vectors, of which there are ``width``.
    """

    @property
    def width(self) -> int:
        return self.directions.left(self.layout, None)

    def _squared(self, deltas: Deltas, pooled: dict[int, Tensor]) -> Squares:
        squares = self._direct(deltas) | self._gathered(deltas)
        squares |= {place: gradient.square() for place, gradient in pooled.items()}
        for place, uses in self.separation.tied.items():
            if live := [(use, delta) for use in uses if (delta := deltas[use.node]) is not None]:
                squares[place] = tied_squares(live)
        return squares

    def _direct(self, deltas: Deltas) -> Squares:
        """These operands only pick entries of their parameters, so autograd puts squares back."""
        places, sources, squares = [], [], []
        for place, operand in self.separation.direct.items():
            if (delta := deltas[operand.node]) is not None:
                places.append(place)
                sources.append(GradientEdge(operand.source, operand.source_output))
                squares.append(summed_squares(operand, delta))
        leaves = [self._leaves[place] for place in places]
        placed = backward(sources, leaves, squares, create_graph=torch.is_grad_enabled())
        return dict(zip(places, filled(placed, leaves), strict=True))

    def _gathered(self, deltas: Deltas) -> Squares:
        totals: Squares = {}
        for gradients in gathered_gradients(self.separation, self._leaves, deltas):
            for place, each in zip(self.separation.gathered, gradients, strict=True):
                totals[place] = each.square().sum(0) + totals.get(place, 0)
        return totals
