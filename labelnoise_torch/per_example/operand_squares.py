"""An operand's squared per-example gradients, summed over the examples.

No more than a chunk of those gradients exists at a time.
"""

from collections.abc import Sequence

import torch
from torch import Tensor

from .convolution import Kernel
from .operands import Matrix, Operand, Table, Weight, chunks

# Up to here, a product for each pair of positions is quicker than writing the gradients out.
_FEW_POSITIONS = 4


def summed_squares(operand: Operand, delta: Tensor) -> Tensor:
    """In the shape of the operand, given the gradient ``delta`` at its operation's output."""
    if isinstance(operand, Table):
        return tied_squares([(operand, delta)])
    if isinstance(operand, Matrix):
        return _of_weight(operand, delta)[0].mT.reshape(operand.shape)
    if isinstance(operand, Kernel):
        squares = _of_weight(operand, delta)
        return (squares.mT if operand._is_transposed else squares).reshape(operand.shape)
    total = delta.new_zeros(operand.shape)
    count = operand.layout.examples
    for examples in chunks(count, max(delta.numel() // count, total.numel()), delta.device):
        total += operand.gradients(delta, examples).square().sum(0)
    return total


def _of_weight(weight: Weight, delta: Tensor) -> Tensor:
    """Of shape ``(groups, fan_out, fan_in)``."""
    total = delta.new_zeros(weight.groups, weight.fan_out, weight.fan_in)
    is_short = weight.positions <= _FEW_POSITIONS
    rows = weight.positions**2 if is_short else weight.positions
    size = weight.groups * rows * (weight.fan_in + weight.fan_out)
    # Each chunk reads and writes the total, so a smaller one than that would only add work.
    size = max(size * _room(delta) // max(total.numel(), _room(delta)), 1)
    for examples in chunks(weight.layout.examples, size, delta.device):
        add = _add_by_pairs if is_short else _add_by_blocks
        add(total, weight._inputs(examples), weight._deltas(delta, examples))
    return total.clamp_min_(0) if is_short and weight.positions > 1 else total


def _room(like: Tensor) -> int:
    """The numbers in a chunk."""
    return next(chunks(1, 1, like.device)).stop


def _add_by_pairs(total: Tensor, inputs: Tensor, deltas: Tensor) -> None:
    """``(Σₜ δₜ aₜ)² = Σₜₛ (δₜ δₛ)(aₜ aₛ)``. With one position that is ``(δ²)ᵀ a²``."""
    for gap in range(positions := inputs.shape[2]):
        left, right = (
            (each[:, :, gap:] * each[:, :, : positions - gap]).transpose(0, 1).flatten(1, 2)
            for each in (deltas, inputs)
        )
        total.baddbmm_(left.mT, right, alpha=2 if gap else 1)


def _add_by_blocks(total: Tensor, inputs: Tensor, deltas: Tensor) -> None:
    """A few rows of a few gradients at a time, which are squared while they are in the cache."""
    groups, fan_out, fan_in = total.shape
    for rows in chunks(fan_out, groups * fan_in, total.device):
        block = total[:, rows]
        for examples in chunks(len(inputs), block.numel(), total.device):
            gradients = deltas[examples, :, :, rows].mT @ inputs[examples]
            if len(gradients) == 1:
                block.addcmul_(gradients[0], gradients[0])
            else:
                block += gradients.square_().sum(0)


def tied_squares(uses: Sequence[tuple[Operand, Tensor]]) -> Tensor:
    """For look-ups in one table, and at most one product with its transpose, each with its delta.

    With ``E`` an example's gradient from the look-ups and ``M`` that from the product,
    ``(M + E)² = M² + E (E + 2 M)``, and ``E`` is zero outside the rows that were looked up.
    """
    tables = [(use, delta) for use, delta in uses if isinstance(use, Table)]
    head = next(((use, delta) for use, delta in uses if isinstance(use, Matrix)), None)
    first, like = uses[0]
    total = like.new_zeros(first.shape) if head is None else _of_weight(*head)[0]
    if not tables:
        return total
    factors = None if head is None else head[0].factors(head[1])
    width = total.shape[1] + (0 if head is None else head[0].positions)
    size = width * sum(table.positions for table, _ in tables)
    for examples in chunks(first.layout.examples, size, like.device):
        pairs = [table.factors(delta, examples) for table, delta in tables]
        indices, rows = _merged(*(torch.cat(each, 1) for each in zip(*pairs, strict=True)))
        other = rows
        if factors is not None:
            features, words = (each[examples] for each in factors)
            other = rows + 2 * words.take_along_dim(indices[:, None], 2).mT @ features
        total.index_add_(0, indices.flatten(), (rows * other).flatten(0, 1))
    return total if head is None else total.clamp_min_(0)


def _merged(indices: Tensor, rows: Tensor) -> tuple[Tensor, Tensor]:
    """Add up the rows of an example that have the same index. The spare places hold zeros.

    Unlike ``unique``, this keeps its shapes, so it does not wait for the device.
    """
    ascending, order = indices.sort(1)
    places = (ascending.diff(dim=1, prepend=ascending[:, :1]) != 0).cumsum(1)
    targets = torch.empty_like(places).scatter_(1, order, places)[..., None].expand_as(rows)
    merged = torch.zeros_like(rows).scatter_add_(1, targets, rows)
    return torch.zeros_like(indices).scatter_(1, places, ascending), merged
