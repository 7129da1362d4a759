"""How much each entry of the weights counts in a trace.

With a scale ``sᵢ`` for each entry, the trace is ``Σ sᵢ² Hᵢᵢ``. So a gradient is multiplied by ``s``
before its norm is taken, and a probe is ``s`` times random signs. The plain trace has ``s = 1``.

The *relative* trace has ``s = w``, the weights themselves. Multiplying a weight by ``c`` in a way
that leaves the outputs alone divides its ``Hᵢᵢ`` by ``c²``, so that sum stays as it is. For a
linear layer with one position, a norm still comes from the two factors of ``factors.py``:

    ‖W ∘ δaᵀ‖² = δ² · (W² a²)        squares go entry by entry

``W² a²`` serves every probe. A few positions have such a term for each pair of them, and with more
the gradients are written out.
"""

from collections.abc import Collection, Sequence

import torch
from torch import Tensor

from ..support.graph import backward, filled, kind
from .factors import Kernel, Matrix, Signs, Table, Use, Weight, chunks, dots, squared_norms
from .reductions import FEW_POSITIONS, TiedUses, cross_terms, norms

SCALES = (None, "weights")
# A sign for each entry of a matrix is drawn if that is at most this many times the size of its
# factors.
_SIGNS_FOR_A_FACTOR = 4


class Scale:
    """That of the plain trace. ``place`` is always that of the parameter behind ``use``."""

    def times(self, place: int, tensor: Tensor) -> Tensor:
        """A ``tensor`` that ends in the shape of the parameter, times the scale."""
        return tensor

    def norms(self, place: int, use: Use, delta: Tensor) -> Tensor:
        """The squared norm of each example's scaled gradient."""
        return norms(use, delta)

    def rough_norms(self, place: int, use: Use, delta: Tensor) -> Tensor:
        """A guess of those, which costs no more than the plain ones."""
        return norms(use, delta)

    def row_norms(self, place: int, use: Use, delta: Tensor) -> Tensor:
        """For a linear layer's weight or bias, those of each row, as if it were an example."""
        lengths = squared_norms(use.input.detach()) if isinstance(use, Matrix) else 1
        return squared_norms(delta) * lengths

    def tied_norms(self, place: int, uses: TiedUses, known: Collection[Use]) -> Tensor:
        """Those of a table with several ``uses``, less the own norms of the ``known`` ones."""
        own = [self.norms(place, use, delta) for use, delta in uses if use not in known]
        terms = own + cross_terms(uses, lambda table, rows: self._on_rows(place, table, rows))
        return sum(terms, uses[0][1].new_zeros(uses[0][0].layout.examples))

    def _on_rows(self, place: int, table: Table, rows: Tensor) -> Tensor:
        return rows

    def probe(self, place: int, use: Use, like: Tensor, signs: Signs) -> Tensor:
        """As ``Use.probe``, for signs that are multiplied by the scale."""
        return use.probe(like, signs)

    def probes_linearly(self, use: Use) -> bool:
        """Whether its probe is a linear function of the signs."""
        return True


class ByWeights(Scale):
    """That of the relative trace, on the graph of one batch."""

    def __init__(self, leaves: Sequence[Tensor]) -> None:
        self._leaves = leaves
        self._weights: dict[Use, Tensor] = {}
        self._pairs: dict[Use, list[Tensor]] = {}

    def _weight(self, place: int, use: Use) -> Tensor:
        if use not in self._weights:
            self._weights[use] = as_used(use, self._leaves[place], self._leaves[place].detach())
        return self._weights[use]

    def times(self, place: int, tensor: Tensor) -> Tensor:
        return tensor * self._leaves[place].detach()

    def norms(self, place: int, use: Use, delta: Tensor) -> Tensor:
        weight = self._weight(place, use)
        if isinstance(use, Table):
            return norms(use, delta * weight[use.indices])
        if not isinstance(use, Weight):
            return squared_norms(use.gradients(delta) * weight)
        if use.positions > FEW_POSITIONS:
            return _by_gradients(use, delta, use.as_matrices(weight))
        deltas = use.deltas(delta)
        terms = [
            dots(_pairs_of(deltas, gap), inputs) * (2 if gap else 1)
            for gap, inputs in enumerate(self._weighted_pairs(place, use))
        ]
        return sum(terms[1:], terms[0])

    def _weighted_pairs(self, place: int, use: Weight) -> list[Tensor]:
        """For each gap, ``W² (aₜ ∘ aₜ₊gap)``: ``(examples, groups, positions − gap, fan_out)``."""
        if use not in self._pairs:
            inputs, squares = use.inputs().detach(), self._matrices(place, use).square()
            pairs = [_pairs_of(inputs, gap) for gap in range(use.positions)]
            products = _applied(squares, pairs[0] if len(pairs) == 1 else torch.cat(pairs, 2))
            self._pairs[use] = list(products.split([each.shape[2] for each in pairs], 2))
        return self._pairs[use]

    def _matrices(self, place: int, use: Weight) -> Tensor:
        return use.as_matrices(self._weight(place, use))

    def rough_norms(self, place: int, use: Use, delta: Tensor) -> Tensor:
        if not isinstance(use, Weight) or use.positions == 1:
            return self.norms(place, use, delta)
        weight = self._weight(place, use)
        return norms(use, delta) * (weight.norm().square() / weight.numel())

    def row_norms(self, place: int, use: Use, delta: Tensor) -> Tensor:
        if not isinstance(use, Matrix):
            return squared_norms(delta * self._weight(place, use).flatten())
        matrix, inputs = self._matrices(place, use)[0], use.input.detach().square()
        total = torch.zeros_like(inputs)
        for rows in chunks(use.fan_out, use.fan_in, inputs.device):  # a vocabulary is large
            total.addmm_(delta[:, rows].square(), matrix[rows].square())
        return dots(total, inputs)

    def _on_rows(self, place: int, table: Table, rows: Tensor) -> Tensor:
        return rows * self._weight(place, table)[table.tokens].square()

    def probe(self, place: int, use: Use, like: Tensor, signs: Signs) -> Tensor:
        weight = self._weight(place, use)
        if isinstance(use, Table):
            return use.probe(like, signs) * weight[use.tokens].view(like.shape)
        if not isinstance(use, Weight):
            return use.probe(like, lambda shape: signs(shape) * weight.reshape(shape[1:]))
        if isinstance(use, Kernel) and (len(like) == 1 or not use.probes_apart):
            return use.convolved(signs(use.shape) * weight, like)
        assert isinstance(use, Kernel | Matrix)
        return use.as_output(self._probe_rows(place, use, signs), like)

    def _probe_rows(self, place: int, use: Weight, signs: Signs) -> Tensor:
        start, matrices = (use.layout.examples, use.groups), self._matrices(place, use)
        if use.positions == 1:
            return signs((*start, 1, use.fan_out)) * self._weighted_pairs(place, use)[0].sqrt()
        inputs = use.inputs().detach()
        if self.probes_linearly(use):
            return inputs @ (signs((*start, use.fan_in, use.fan_out)) * matrices.mT)
        # The products of a sign for each row and one for each column are uncorrelated too, and
        # need no matrix for each example (Wen et al., Flipout, arXiv 1803.04386).
        rows = _applied(matrices, inputs * signs((*start, 1, use.fan_in)))
        return rows.mul_(signs((*start, 1, use.fan_out)))

    def probes_linearly(self, use: Use) -> bool:
        if not isinstance(use, Matrix | Kernel) or use.positions == 1:
            return True
        factors = use.positions * (use.fan_in + use.fan_out)
        return use.fan_in * use.fan_out <= _SIGNS_FOR_A_FACTOR * factors


def scale_named(name: str | None, leaves: Sequence[Tensor]) -> Scale:
    """One of the ``SCALES``."""
    return Scale() if name is None else ByWeights(leaves)


def as_used(use: Use, leaf: Tensor, values: Tensor) -> Tensor:
    """The weight of a direct ``use``, were its parameter ``leaf`` to hold ``values``."""
    node = use.source.node
    if kind(node) == "AccumulateGrad":
        return values
    if kind(node) == "TBackward0" and kind(node.next_functions[0][0]) == "AccumulateGrad":
        return values.t()
    # Autograd only maps the other way, so this is the transpose of a backward pass.
    with torch.enable_grad():
        handle = values.new_zeros(use.shape).requires_grad_()
        placed = backward([use.source], [leaf], [handle], create_graph=True)
        return filled(backward(placed, [handle], [values]), [handle])[0]


def _pairs_of(factor: Tensor, gap: int) -> Tensor:
    """The products of the positions that are so far apart."""
    return factor[:, :, gap:] * factor[:, :, : factor.shape[2] - gap] if gap else factor.square()


def _applied(matrices: Tensor, inputs: Tensor) -> Tensor:
    """From the shape of ``a`` to that of ``δ``."""
    return torch.einsum("ngti,goi->ngto", inputs, matrices.to(inputs.dtype))


def _by_gradients(use: Weight, delta: Tensor, matrices: Tensor) -> Tensor:
    found = []
    for examples in chunks(use.layout.examples, matrices.numel(), delta.device):
        inputs, deltas = use.kept_inputs(examples), use.deltas(delta, examples)
        # The product is formed in the order in which the weight lies in memory.
        if matrices.is_contiguous():
            found.append(squared_norms((deltas.mT @ inputs).mul_(matrices)))
        else:
            found.append(squared_norms((inputs.mT @ deltas).mul_(matrices.mT)))
    return torch.cat(found)
