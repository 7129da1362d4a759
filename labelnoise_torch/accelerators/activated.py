"""The remainder of a network's last hidden layer, in closed form.

If the activation ``f`` right after a linear layer is the only curved operation that its weights
meet, their share of ``tr R`` is ``Σ δ f″ ‖a‖²`` over its outputs, with ``a`` the layer's input. So
it needs no probe. In a smooth MLP, the products of that probe with those of the earlier layers
would bring most of the variance.
"""

from collections.abc import Collection, Sequence

from torch import Tensor
from torch.autograd.graph import GradientEdge

from ..objective import BatchLoss
from ..per_example import Scale, Separation, falling_back
from ..support.graph import backward, kind, kinds
from ..support.internals import output_shape
from .second_order import weighted_curvature

_ACTIVATIONS = kinds("Tanh Sigmoid Gelu Silu Elu Softplus")
_LINEAR_LAYERS = kinds("Addmm Mm")


def last_hidden_shares(
    batch: BatchLoss,
    cotangents: Sequence[Tensor],
    separation: Separation,
    places: Collection[int],
    scale: Scale,
) -> dict[int, Tensor]:
    """Those of each example, for each of the parameters at ``places`` that belongs to such a layer.
    The ``cotangents`` are the gradients at the outputs."""
    graph, found = batch.output_graph, {}
    curved = graph.curved_by_node(batch.has_batch_statistics)
    with falling_back():
        for node in (node for node in curved if kind(node) in _ACTIVATIONS):
            layer = graph.inputs[node][0]
            if layer is None or kind(layer) not in _LINEAR_LAYERS or graph.uses[layer] > 1:
                continue
            uses = {
                place: use
                for place, use in separation.direct.items()
                if use.node is layer and place in places
                if use.slot or use.shape == output_shape(layer)[1:]  # a weight, or a plain bias
                if not any(mask >> place & 1 for other, mask in curved.items() if other is not node)
            }
            deltas = backward(batch.outputs, [GradientEdge(node, 0)] if uses else [], cotangents)
            if not uses or deltas[0] is None:
                continue
            curvature = weighted_curvature(node, deltas[0])
            roots = [each.clamp_min(0).sqrt() for each in (curvature, -curvature)]
            for place, use in uses.items():
                convex, concave = (scale.row_norms(place, use, root) for root in roots)
                found[place] = use.layout.arrange(convex - concave).sum(1)
    return found
