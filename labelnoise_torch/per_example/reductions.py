"""Three reductions of the per-example gradients ``gₙ = Σₜ δₙₜ aₙₜᵀ`` of one weight.

    norms         ‖gₙ‖²   = Σₜₛ (aₙₜ·aₙₛ)(δₙₜ·δₙₛ)          (examples,)         for the trace
    squares       Σₙ gₙ²  = Σₙ Σₜₛ (δₙₜ δₙₛ)(aₙₜ aₙₛ)ᵀ       the weight's shape  for the diagonal
    Gram blocks   gₙ · gₘ = Σₜₛ (aₙₜ·aₘₛ)(δₙₜ·δₘₛ)          (rows, rows)        for the manifold

The right-hand sides go by pairs of positions, and never form a gradient. With one position, as in
an MLP, a norm is just ``‖a‖² ‖δ‖²``. With many positions it is cheaper to form the gradients, and
then only a chunk of them exists at a time. ``factors.py`` has the shapes of ``a`` and ``δ``.
"""

from collections.abc import Callable, Sequence
from itertools import combinations

import torch
import torch.nn.functional as F
from torch import Tensor

from .factors import Matrix, Table, Use, Weight, chunk_size, chunks, squared_norms

# Up to so many positions, squares by pairs are quicker than writing the gradients out.
FEW_POSITIONS = 4
# A pair of positions is also weighted and summed, which costs as much as this many products.
_COST_OF_A_PAIR = 16
# The numbers of gradients that a Gram block writes out at a time: 64 MiB.
_GRADIENT_NUMBERS = 2**24
# A Gram block is built in strips, as thin ones leave out more of the upper triangle.
_STRIPS_IN_A_CHUNK = 8

# The uses of a table that is looked up, and may also be the output layer, each with its delta.
TiedUses = Sequence[tuple[Use, Tensor]]


# Norms


def norms(use: Use, delta: Tensor) -> Tensor:
    """The squared norm of each example's gradient."""
    if not isinstance(use, Weight):
        return squared_norms(use.gradients(delta))
    if isinstance(use, Table):
        by_pairs = use.positions**2 < _COST_OF_A_PAIR * use.fan_in
    else:  # the overlaps of the inputs serve every probe, so they count for a third
        by_pairs = use.positions * (use.fan_out + use.fan_in / 3) < use.fan_in * use.fan_out
    size = use.groups * (use.positions**2 if by_pairs else use.fan_in * use.fan_out)
    slices = chunks(use.layout.examples, size, delta.device)
    results = [_norms_of_chunk(use, delta, examples, by_pairs) for examples in slices]
    return results[0] if len(results) == 1 else torch.cat(results)


def _norms_of_chunk(weight: Weight, delta: Tensor, examples: slice, by_pairs: bool) -> Tensor:
    if isinstance(weight, Table) and not by_pairs:
        return squared_norms(weight.gradients(delta, examples))
    left = weight.kept_overlaps(examples) if by_pairs else weight.kept_inputs(examples)
    deltas = weight.deltas(delta, examples)
    if not by_pairs:
        # On patches, the transpose of this product takes up to three times as long.
        return squared_norms(left.mT @ deltas)
    if weight.positions == 1:
        return (left.flatten() * squared_norms(deltas.flatten(0, 1))).view(len(deltas), -1).sum(1)
    return (deltas @ deltas.mT * left).sum((1, 2, 3))


def cross_terms(uses: TiedUses, weigh: Callable[[Table, Tensor], Tensor]) -> list[Tensor]:
    """What the norms of a tied table have beyond those of its uses: twice the inner product of each
    two. ``weigh`` gives the rows that a look-up sends back their weights in that product.

    Every use brings ``Σₜ wordₜ featureₜᵀ``. In a look-up the word is one-hot, so its overlap with
    another word is a single entry of that one.
    """
    uses, terms = sorted(uses, key=lambda pair: isinstance(pair[0], Matrix)), []
    for (table, delta), (other, other_delta) in combinations(uses, 2):
        assert isinstance(table, Table) and isinstance(other, Weight)
        if isinstance(other, Table):
            features = other.deltas(other_delta)[:, 0]
            overlaps = other.tokens[:, :, None] == table.tokens[:, None]
        else:
            features, words = other.inputs()[:, 0], other.deltas(other_delta)[:, 0]
            overlaps = words.gather(2, table.tokens[:, None].expand(-1, words.shape[1], -1))
        rows = weigh(table, table.deltas(delta)[:, 0])
        terms.append(2 * (features @ rows.mT * overlaps).sum((1, 2)))
    return terms


# Squares


def squares(use: Use, delta: Tensor) -> Tensor:
    """The squared gradients, summed over the examples."""
    if isinstance(use, Table):
        return tied_squares([(use, delta)])
    if isinstance(use, Weight):
        return use.from_matrices(_squares_as_matrices(use, delta))
    total, count = delta.new_zeros(use.shape), use.layout.examples
    for examples in chunks(count, max(delta.numel() // count, total.numel()), delta.device):
        total += use.gradients(delta, examples).square().sum(0)
    return total


def _squares_as_matrices(weight: Weight, delta: Tensor) -> Tensor:
    """Of shape ``(groups, fan_out, fan_in)``."""
    total = delta.new_zeros(weight.groups, weight.fan_out, weight.fan_in)
    by_pairs = weight.positions <= FEW_POSITIONS
    rows = weight.positions**2 if by_pairs else weight.positions
    size, room = weight.groups * rows * (weight.fan_in + weight.fan_out), chunk_size(delta.device)
    # Each chunk reads and writes the total, so a chunk smaller than that would only add work.
    size = max(size * room // max(total.numel(), room), 1)
    add = _add_squares_by_pairs if by_pairs else _add_squares_by_gradients
    for examples in chunks(weight.layout.examples, size, delta.device):
        add(total, weight.inputs(examples), weight.deltas(delta, examples))
    # Pairs have both signs, so rounding can leave their sum below zero.
    return total.clamp_min_(0) if by_pairs and weight.positions > 1 else total


def _add_squares_by_pairs(total: Tensor, inputs: Tensor, deltas: Tensor) -> None:
    positions = inputs.shape[2]
    for gap in range(positions):
        left, right = (
            (each[:, :, gap:] * each[:, :, : positions - gap]).transpose(0, 1).flatten(1, 2)
            for each in (deltas, inputs)
        )
        total.baddbmm_(left.mT, right, alpha=2 if gap else 1)


def _add_squares_by_gradients(total: Tensor, inputs: Tensor, deltas: Tensor) -> None:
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


def tied_squares(uses: TiedUses) -> Tensor:
    """The squares of a tied table, in its shape.

    With ``E`` an example's gradient from the look-ups and ``M`` that from the output layer,
    ``(M + E)² = M² + E (E + 2 M)``, and ``E`` is zero outside the rows that were looked up.
    """
    tables = [(use, delta) for use, delta in uses if isinstance(use, Table)]
    head = next(((use, delta) for use, delta in uses if isinstance(use, Matrix)), None)
    first, like = uses[0]
    total = like.new_zeros(first.shape) if head is None else _squares_as_matrices(*head)[0]
    if not tables:
        return total
    width = total.shape[1] + (0 if head is None else head[0].positions)
    size = width * sum(table.positions for table, _ in tables)
    for examples in chunks(first.layout.examples, size, like.device):
        tokens, rows = _merged_by_token(
            torch.cat([table.tokens[examples] for table, _ in tables], 1),
            torch.cat([table.deltas(delta, examples)[:, 0] for table, delta in tables], 1),
        )
        other = rows
        if head is not None:
            product, delta = head
            features, words = product.inputs(examples)[:, 0], product.deltas(delta, examples)[:, 0]
            other = rows + 2 * words.take_along_dim(tokens[:, None], 2).mT @ features
        total.index_add_(0, tokens.flatten(), (rows * other).flatten(0, 1))
    return total if head is None else total.clamp_min_(0)


def _merged_by_token(tokens: Tensor, rows: Tensor) -> tuple[Tensor, Tensor]:
    """Add up the rows of an example that have the same token. The spare places hold zeros.

    Unlike ``unique``, this keeps its shapes, so it does not wait for the device.
    """
    ascending, order = tokens.sort(1)
    places = (ascending.diff(dim=1, prepend=ascending[:, :1]) != 0).cumsum(1)
    targets = torch.empty_like(places).scatter_(1, order, places)[..., None].expand_as(rows)
    merged = torch.zeros_like(rows).scatter_add_(1, targets, rows)
    return torch.zeros_like(tokens).scatter_(1, places, ascending), merged


# Gram blocks


def gram_flops(weight: Weight) -> int:
    """What this weight costs in each entry of a Gram matrix, by the cheaper way. Only half of the
    entries are computed, with two flops for each product."""
    by_pairs = weight.positions**2 * (weight.fan_out + _COST_OF_A_PAIR)
    by_gradients = weight.groups * weight.fan_in * weight.fan_out
    if isinstance(weight, Table):
        return by_pairs
    return min(by_pairs, by_gradients) if weight.groups == 1 else by_gradients


class GramFactor:
    """Some columns of a batch's Jacobian, kept to be multiplied with those of another batch.

    The Jacobian has a row for each output of each example, so ``deltas`` has the shape
    ``(examples, outputs, groups, positions, fan_out)``. Without a ``weight`` it holds the gradients
    themselves: ``(examples, outputs, entries)``. ``numbers`` is the memory that it holds.

    ``scales``, of shape ``(groups, fan_out, fan_in)``, weigh the entries in the inner product.
    Going by pairs needs scales of rank one, and takes the nearest such. With ``has_bias`` the
    columns include the layer's bias, which is the weight of one more input that is always 1.
    """

    def __init__(
        self,
        deltas: Tensor,
        weight: Weight | None = None,
        scales: Tensor | None = None,
        has_bias: bool = False,
    ) -> None:
        self._deltas, self._scales = deltas, scales
        self._is_written_out, self._is_table = weight is None, isinstance(weight, Table)
        inputs = deltas.new_empty(0) if weight is None else weight.inputs().detach()
        inputs = F.pad(inputs, (0, 1), value=1.0) if has_bias else inputs
        self._inputs = inputs if self._is_table else inputs.to(deltas.dtype)
        self.numbers = inputs.numel() + deltas.numel()

    def add_to(self, block: Tensor, other: "GramFactor") -> int:
        """Add the inner products of its rows with the other's to ``block``, and return the flops.

        Where the other is itself, only the lower triangle has to be right.
        """
        if self._is_written_out:
            left, right = self._deltas.flatten(0, 1), other._deltas.flatten(0, 1)
            return _add_products(block, left, right, other is self)
        groups, positions, fan_out = self._deltas.shape[2:]
        cost_by_pairs = positions * other._deltas.shape[3] * (fan_out + _COST_OF_A_PAIR)
        if self._is_table or (groups == 1 and cost_by_pairs < self._inputs.shape[3] * fan_out):
            return self._add_by_pairs(block, other)
        return self._add_by_gradients(block, other)

    def _overlaps(self, other: "GramFactor", scales: Tensor | None) -> Tensor:
        """``aₜ·aₛ``, of shape ``(examples, positions, examples, positions)``."""
        left, right = self._inputs.flatten(0, 2), other._inputs.flatten(0, 2)
        if self._is_table:
            overlaps = (left == right.T) * (1 if scales is None else scales[left])
        else:
            overlaps = (left if scales is None else left * scales) @ right.T
        return overlaps.view(len(self._inputs), -1, *other._inputs.shape[::2])

    def _add_by_pairs(self, block: Tensor, other: "GramFactor") -> int:
        left, right, input_scales = self._deltas[:, :, 0], other._deltas[:, :, 0], None
        if self._scales is not None:
            # Fitted in the logarithm, as the scales of Adam span many decades.
            logarithms = self._scales[0].log()
            input_scales = (logarithms.mean(0) - logarithms.mean()).exp()
            left = left * logarithms.mean(1).exp()
        overlaps, outputs, flops = self._overlaps(other, input_scales), left.shape[1], 0
        size = left.shape[1:3].numel() * right.shape[:3].numel()
        for rows in chunks(len(left), _STRIPS_IN_A_CHUNK * size, left.device):
            columns = slice(rows.stop if other is self else None)
            own, theirs = left[rows], right[columns]
            products = own.flatten(0, 2) @ theirs.flatten(0, 2).T
            target = block[rows.start * outputs :][: len(own) * outputs, : theirs.shape[:2].numel()]
            if own.shape[2] * theirs.shape[2] == 1:  # with long rows, in one operation
                along = overlaps[rows, :, columns, 0].repeat_interleave(theirs.shape[1], 2)
                shape = len(own), outputs
                target.unflatten(0, shape).addcmul_(products.unflatten(0, shape), along)
            else:
                products = products.view(*own.shape[:3], *theirs.shape[:3])
                products *= overlaps[rows, None, :, columns, None]
                target += products.sum((2, 5)).view(target.shape)
            flops += 2 * products.numel() * (own.shape[3] + _COST_OF_A_PAIR)
        return flops

    def _gradients(self, rows: slice) -> Tensor:
        """Some rows of the weight's gradient, for each output of each example."""
        gradients = torch.einsum("nkgto,ngti->nkgoi", self._deltas[..., rows], self._inputs)
        if self._scales is not None:
            gradients *= self._scales[:, rows].sqrt()
        return gradients.reshape(self._deltas.shape[:2].numel(), -1)

    def _add_by_gradients(self, block: Tensor, other: "GramFactor") -> int:
        groups, positions, fan_out = self._deltas.shape[2:]
        step, flops = max(1, _GRADIENT_NUMBERS // (len(block) * groups * self._inputs.shape[3])), 0
        for start in range(0, fan_out, step):
            rows = slice(start, start + step)
            left = self._gradients(rows)
            right = left if other is self else other._gradients(rows)
            flops += _add_products(block, left, right, other is self) + 2 * positions * left.numel()
        return flops


def _add_products(block: Tensor, left: Tensor, right: Tensor, is_symmetric: bool) -> int:
    """``block += left @ right.T``, or its lower triangle. Returns the flops."""
    for rows in chunks(len(left), len(right), block.device):
        columns = slice(rows.stop if is_symmetric else None)
        block[rows, columns].addmm_(left[rows], right[columns].T)
    return (1 if is_symmetric else 2) * block.numel() * left.shape[1]
