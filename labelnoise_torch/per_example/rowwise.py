"""Linear layers whose rows each reach one row of the outputs, as the graph alone proves.

There an example has one position, so with ``a`` of shape ``(examples, fan_in)`` and ``δ`` of shape
``(examples, fan_out)``, the squared norm of its gradient is

    (‖aᵢ‖² + 1) ‖δᵢ‖²        or without the 1, if the layer has no bias

The trace penalty uses this. ``separation.py`` finds far more layers whose examples stay apart, but
its check costs two backward passes, which a training step cannot afford.
"""

from collections.abc import Collection
from dataclasses import dataclass

import torch
from torch import Tensor
from torch.autograd.graph import GradientEdge

from ..support.graph import Graph, kind, kinds
from ..support.internals import Node, UnreadableError, output_shape, saved

# These leave each entry at its place in row-major order. So do the next, unless they broadcast.
_KEEPING_PLACES = kinds(
    "Relu LeakyRelu Hardtanh Tanh Sigmoid Gelu Silu Elu Softplus NativeDropout ToCopy Clone "
    "View UnsafeView ReshapeAlias Squeeze Unsqueeze Alias"
)
_BROADCASTING = kinds("Add Sub Mul Div")
_CARRYING_A_WEIGHT = kinds("T ToCopy")
# The places of the bias, the input and the weight, and the name under which the input is kept.
_LINEAR = {"AddmmBackward0": (0, 1, 2, "mat1"), "MmBackward0": (None, 0, 1, "self")}


@dataclass(frozen=True)
class Layer:
    """``output = inputs @ weight``, plus a bias if there are two ``parameters``."""

    output: GradientEdge
    inputs: Tensor
    parameters: list[Tensor]

    def halved_slopes(self, delta: Tensor, other: Tensor) -> tuple[Tensor, Tensor]:
        """Half the slope of ``Σᵢ (‖inputsᵢ‖² + bias) ‖deltaᵢ‖²`` in ``delta`` and in ``inputs``,
        with ``other`` in the place of one ``delta``."""
        dtype = torch.promote_types(delta.dtype, torch.float32)
        inputs, other = self.inputs.to(dtype), other.to(dtype)
        lengths = torch.linalg.vecdot(inputs, inputs).add_(len(self.parameters) - 1)
        products = torch.linalg.vecdot(delta.to(dtype), other)
        return lengths[:, None] * other, products[:, None] * inputs


def rowwise_layers(graph: Graph, rows: int, trained: Collection[int]) -> list[Layer]:
    """Those whose parameters have no other use, and an ``id`` among the ``trained``."""
    layers, mixed = [], set[Node]()
    try:
        for node, inputs in reversed(graph.inputs.items()):
            passing = () if node in mixed or not inputs else _rowwise_slots(node, rows)
            mixed.update(child for slot, child in enumerate(inputs) if slot not in passing)
            if passing and kind(node) in _LINEAR and (layer := _layer(graph, node, trained)):
                layers.append(layer)
    except UnreadableError:
        return []
    return layers


def _rowwise_slots(node: Node, rows: int) -> Collection[int]:
    """The inputs of this node whose rows each go into the same row of its result."""
    name = kind(node)
    # DDP may add its node on the first step alone, which a resumed run has to repeat exactly.
    if name in _KEEPING_PLACES or (name == "_DDPSinkBackward" and len(node.next_functions) == 1):
        return (0,)
    if name in _BROADCASTING:
        edges, shape = enumerate(node.next_functions), output_shape(node)
        return [slot for slot, edge in edges if edge[0] and output_shape(*edge) == shape]
    if name in _LINEAR:
        is_rowwise, slot = output_shape(node)[0] == rows, _LINEAR[name][1]
    elif name == "NativeLayerNormBackward0":
        shape, slot = output_shape(node), 0
        is_rowwise = shape[0] == rows and len(saved(node, "normalized_shape")) < len(shape)
    elif name == "LogSoftmaxBackward0":
        shape, slot = output_shape(node), 0
        is_rowwise = len(shape) == 2 and shape[0] == rows and saved(node, "dim") % 2 == 1
    else:
        return ()
    return (slot,) if is_rowwise else ()


def _layer(graph: Graph, node: Node, trained: Collection[int]) -> Layer | None:
    bias_slot, _, weight_slot, name = _LINEAR[kind(node)]
    weight = _sole_parameter(graph, graph.inputs[node][weight_slot], trained)
    if weight is None or (bias_slot is not None and saved(node, "alpha") != 1):
        return None
    parameters, inputs = [weight], saved(node, name)
    if bias_slot is not None and saved(node, "beta") == 1:
        bias = _sole_parameter(graph, graph.inputs[node][bias_slot], trained)
        parameters += [bias] if bias is not None and bias.shape == output_shape(node)[1:] else []
    is_dense = inputs.layout == torch.strided
    return Layer(GradientEdge(node, 0), inputs, parameters) if is_dense else None


def _sole_parameter(graph: Graph, node: Node | None, trained: Collection[int]) -> Tensor | None:
    while graph.uses[node] == 1 and kind(node) in _CARRYING_A_WEIGHT:
        node = graph.inputs[node][0]
    parameter = getattr(node, "variable", None)
    return parameter if graph.uses[node] == 1 and id(parameter) in trained else None
