"""Probe a table that is also the output layer, with no tensor of the table's size.

The outputs are linear in that second use. So it adds only cross terms with the look-up, to which
the rows of an example's own tokens alone contribute.
"""

from dataclasses import dataclass

import torch
from torch import Tensor

from ...objective import BatchLoss
from ...per_example import Matrix, Separation, Table, find_head, matrix_products


@dataclass(frozen=True)
class TiedHead:
    table: Table
    product: Matrix

    def overlaps(self, delta: Tensor) -> Tensor:
        """For each two positions, twice the gradient at one in the logit of the other's token."""
        tokens, places = self.table.tokens, self.table.first_places
        is_first = places.flatten() == torch.arange(places.numel(), device=places.device)
        logits = self.product.factors(delta.detach())[1]
        picked = logits.gather(2, tokens[:, None].expand(-1, logits.shape[1], -1))
        return picked.mul_(2 * is_first.view_as(tokens)[:, None])

    def cotangent(self, overlaps: Tensor, probe: Tensor) -> Tensor:
        """What the ``probe`` of the look-up, as a change of the head, sends back to its input."""
        return self.product.layout.restore(overlaps @ probe.reshape(*self.table.tokens.shape, -1))


def tied_heads(batch: BatchLoss, separation: Separation) -> dict[int, TiedHead]:
    if not separation.tied:
        return {}
    products, graph = matrix_products(separation), batch.output_graph
    heads = (find_head(outputs, graph, products) for outputs in batch.outputs)
    linear = {head.node for head in heads if head is not None and head.is_linear}
    found = {}
    for place, uses in separation.tied.items():
        match uses:
            case [Table() as table, Matrix() as product] if product.node in linear:
                if product.inputs.requires_grad:
                    found[place] = TiedHead(table, product)
    return found
