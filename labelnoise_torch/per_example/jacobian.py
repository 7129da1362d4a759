"""One batch's ``A = Sᵀ J`` in factors, from a backward pass for each output of an example."""

from collections.abc import Iterator, Sequence

import torch
from torch import Tensor
from torch.autograd.graph import GradientEdge

from ..support.graph import backward
from ..support.internals import output_shape
from .factors import Factor, RowFactor, WeightFactor
from .gathered import gathered_gradients
from .operands import Operand, Weight
from .passes import ExamplePasses
from .separation import Deltas


class ExampleJacobian(ExamplePasses[Deltas]):
    """Only for a batch that ``is_separable``. Rows are by example, and ``order`` has the place of
    each among the columns of the roots."""

    _concentrates = False

    @property
    def is_separable(self) -> bool:
        return not self.separation.pooled

    @property
    def order(self) -> Tensor:
        return self.directions.by_example(self.layout).flatten()

    def _squared(self, deltas: Deltas, pooled: dict[int, Tensor]) -> Deltas:
        return deltas

    def _gradients(self, deltas: Deltas, places: Sequence[int]) -> Tensor:
        """Of shape ``(examples, entries of those parameters)``."""
        chunks = gathered_gradients(self.separation, self._leaves, deltas, places)
        rows = [torch.cat([g.reshape(len(g), -1) for g in each], 1) for each in chunks]
        if not rows:
            size = sum(self._leaves[place].numel() for place in places)
            return self._leaves[0].new_zeros(self.layout.examples, size)
        return torch.cat(rows)

    def factors(self, scales: Sequence[Tensor] | None, dtype: torch.dtype) -> dict[int, Factor]:
        """Those of ``A diag(scales) Aᵀ``: one for each weight matrix, by its place, and one for all
        other parameters. ``scales`` has a piece for each parameter."""
        direct = self.separation.direct
        weights = {place: own for place, own in direct.items() if isinstance(own, Weight)}
        rest = [place for place in range(len(self._leaves)) if place not in weights]
        columns: dict[int, list[Tensor]] = {place: [] for place in weights}
        rows = []
        with torch.no_grad():
            for deltas in self.enumerated():
                for place, weight in weights.items():
                    if (delta := deltas[weight.node]) is None:
                        delta = self._leaves[0].new_zeros(output_shape(weight.node))
                    columns[place].append(weight.output_rows(delta).to(dtype))
                rows.append(self._gradients(deltas, rest).to(dtype))
        found: dict[int, Factor] = dict(self._of_weights(weights, columns, scales))
        if rest:
            others = torch.stack(rows, 1)
            if scales is not None:
                others *= torch.cat([scales[place].flatten() for place in rest]).sqrt().to(dtype)
            found[-1] = RowFactor(others)
        return found

    def numbers_in_rows(self) -> int:
        """The size of the factor that has a column for each entry of its parameters."""
        direct = self.separation.direct
        sizes = (
            leaf.numel()
            for place, leaf in enumerate(self._leaves)
            if not isinstance(direct.get(place), Weight)
        )
        return len(self.order) * sum(sizes)

    def _of_weights(
        self,
        weights: dict[int, Weight],
        columns: dict[int, list[Tensor]],
        scales: Sequence[Tensor] | None,
    ) -> Iterator[tuple[int, Factor]]:
        for place, weight in weights.items():
            deltas, own = torch.stack(columns.pop(place), 1), None
            if scales is not None:
                own = weight.as_matrices(self._picked(weight, place, scales[place])).to(deltas)
            yield place, WeightFactor(weight, deltas, own)

    def _picked(self, operand: Operand, place: int, values: Tensor) -> Tensor:
        """The operand, were its parameter to hold ``values``: the transpose of a backward pass."""
        source = GradientEdge(operand.source, operand.source_output)
        with torch.enable_grad():
            handle = values.new_zeros(operand.shape).requires_grad_()
            placed = backward([source], [self._leaves[place]], [handle], create_graph=True)
            return backward(placed, [handle], [values])[0]  # type: ignore[return-value]
