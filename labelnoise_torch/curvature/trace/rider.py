"""A sample of ``tr G`` that comes with each probe of the remainder.

That probe ``v`` is carried to the outputs anyway, and ``‖Sᵀ J v‖²`` scatters as much as a probe of
the norms does. On sequences, where both parts need many probes, this saves those of the norms.
"""

from collections.abc import Sequence
from dataclasses import dataclass

import torch
from torch import Tensor
from torch.autograd.graph import GradientEdge

from ...losses import Root, WideSoftmaxRoot
from ...objective import BatchLoss
from ...per_example import ExampleNorms, Layout
from ...support.graph import backward
from ..gauss_newton import output_hessian_product
from .ledger import dots
from .tally import FEW_COLUMNS, Tally
from .tied_head import TiedHead, tied_heads


@dataclass
class Ride:
    """It has no rows of its own, so it is shared out in the ``proportions`` that the norms found.

    Until it is ``taken``, the sum of both parts goes to ``tally``, in case it will be.
    """

    proportions: Tensor
    tally: Tally
    is_taken: bool = False


@dataclass(frozen=True)
class Rider:
    """The parameters at ``places`` have to be probed. The others are known in closed form."""

    places: list[int]
    outputs: list[Tensor]
    roots: Sequence[Root]
    tied: dict[int, TiedHead]
    layout: Layout

    def sample(self, changes: Sequence[Tensor], probes: dict[int, Tensor]) -> Tensor:
        """For each example, given the ``changes`` of the outputs that the ``probes`` cause."""
        images = list(map(output_hessian_product, self.roots, changes))
        pairs = [(self.layout, image, t) for image, t in zip(images, changes, strict=True)]
        heads = [GradientEdge(tied.product.node, 0) for tied in self.tied.values()]
        deltas = backward(self.outputs, heads, images)
        for (place, tied), delta in zip(self.tied.items(), deltas, strict=True):
            assert delta is not None
            cotangent = tied.cotangent(tied.overlaps(delta), probes[place])
            pairs.append((tied.product.layout, cotangent, tied.product.inputs.detach()))
        return torch.stack([dots(own.arrange(a), own.arrange(b)) for own, a, b in pairs]).sum(0)


def rider_for(
    batch: BatchLoss, roots: Sequence[Root], norms: ExampleNorms, curved: list[int]
) -> Rider | None:
    """Only where no directions are enumerated, and many examples each have a probe of their own."""
    separation = norms.separation
    if not all(isinstance(root, WideSoftmaxRoot) for root in roots):
        return None
    if separation.pooled or separation.gathered or separation.layout.examples <= FEW_COLUMNS:
        return None
    tied = tied_heads(batch, separation)
    known = {place for place, operand in separation.direct.items() if operand in norms.exact}
    if len(tied) < len(separation.tied) or any(t.product not in norms.exact for t in tied.values()):
        return None
    if known.intersection(curved) or not all(o.probes_apart for o in separation.direct.values()):
        return None
    places = sorted({*separation.direct, *tied} - known)
    return Rider(places, batch.outputs, roots, tied, separation.layout)
