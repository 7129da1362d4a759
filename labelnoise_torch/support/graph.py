"""Read an autograd graph, and run backward passes over it.

The package reads the graph and not the modules, so one rule for a matrix product covers every layer
that is built from one. A node's "kind" is the name of its class, such as ``AddmmBackward0``.
"""

from collections import Counter
from collections.abc import Collection, Iterable, Sequence
from functools import cached_property, reduce
from operator import or_
from typing import Any

import torch
from torch import Tensor
from torch.autograd.function import BackwardCFunction
from torch.autograd.graph import get_gradient_edge

from .failures import users_code
from .internals import Node


def kinds(names: str) -> frozenset[str]:
    """``Add`` stands for ``AddBackward0`` and its variants, which no custom function is named."""
    return frozenset(f"{name}Backward{variant}" for name in names.split() for variant in range(5))


# Each output entry is one input entry, and each input entry is used once.
REARRANGING = kinds(
    "T Transpose Permute View UnsafeView Reshape ReshapeAlias Squeeze Unsqueeze Clone Alias"
)
# Likewise, but an input entry may go unused.
SELECTING = REARRANGING | kinds("Slice Select ToCopy")
LINEAR = REARRANGING | kinds(
    "Add Sub Rsub Neg Sum Mean Expand Repeat Cat Stack Select Slice Split SplitWithSizes Unbind "
    "Index IndexSelect Gather Embedding ConstantPadNd ReflectionPad1D ReflectionPad2D Roll Flip "
    "AvgPool2D AvgPool3D AdaptiveAvgPool2D AdaptiveAvgPool3D UpsampleNearest2D UpsampleBilinear2D "
    "AsStrided ToCopy MaskedFill Where Im2Col Unfold"
)
KINKED = kinds(
    "Relu LeakyRelu Threshold Hardtanh Abs Clamp ClampMin ClampMax Max Min Maximum Minimum Amax "
    "Amin MaxPool2DWithIndices MaxPool3DWithIndices AdaptiveMaxPool2D AdaptiveMaxPool3D"
)
NOT_SMOOTH = KINKED | kinds("PreluKernel Hardswish Hardsigmoid Softshrink RreluWithNoise Elu Where")
BATCH_NORMS = kinds("NativeBatchNorm CudnnBatchNorm")
# Linear in each of two inputs, given by their places.
BILINEAR = {
    **dict.fromkeys(kinds("Mul Mm Mv Bmm Dot Convolution") | BATCH_NORMS, (0, 1)),
    **dict.fromkeys(kinds("Addmm Baddbmm"), (1, 2)),
}
_TWICE_DIFFERENTIABLE = (
    LINEAR
    | KINKED
    | frozenset(BILINEAR)
    | {"AccumulateGrad"}
    | kinds(
        "Tanh Sigmoid Gelu Silu Elu Softplus Exp Log Sin Cos Pow Div Sqrt Rsqrt Softmax "
        "SafeSoftmax LogSoftmax NativeLayerNorm NativeGroupNorm MseLoss NllLoss NllLoss2D "
        "BinaryCrossEntropyWithLogits"
    )
)


def kind(node: Node) -> str:
    return type(node).__name__


def _is_unreliable(name: str) -> bool:
    """Fused norms get the derivative wrong that comes after the one they were written for."""
    return name == "WeightNormInterfaceBackward0" or "NormBackwardBackward" in name


class Graph:
    """The nodes below some roots, each after its inputs. The walk halts at ``stop``."""

    def __init__(
        self, roots: Iterable[Node], leaves: Sequence[Tensor], stop: Collection[Node] = ()
    ) -> None:
        self.inputs: dict[Node, tuple[Node | None, ...]] = {}
        self.roots = [root for root in roots if root is not None]
        pending: list[tuple[Node, tuple | None]] = [(root, None) for root in self.roots]
        seen = set(stop)
        while pending:
            node, inputs = pending.pop()
            if inputs is not None:
                self.inputs[node] = inputs
            elif node not in seen:
                seen.add(node)
                inputs = tuple(child for child, _ in node.next_functions)
                pending.append((node, inputs))
                pending.extend((child, None) for child in inputs if child is not None)
        places = {get_gradient_edge(leaf).node: place for place, leaf in enumerate(leaves)}
        self.parameter_at = {node: place for node, place in places.items() if node in self.inputs}

    @cached_property
    def kinds(self) -> frozenset[str]:
        return frozenset(map(kind, self.inputs))

    @cached_property
    def uses(self) -> Counter[Node]:
        return Counter([*self.roots, *(c for inputs in self.inputs.values() for c in inputs)])

    @cached_property
    def below(self) -> dict[Node | None, int]:
        """For each node, the parameters that it depends on: bit ``i`` stands for leaf ``i``."""
        masks: dict[Node | None, int] = {None: 0}
        for node, inputs in self.inputs.items():
            mask = 1 << self.parameter_at[node] if node in self.parameter_at else 0
            for child in inputs:
                mask |= masks[child]
            masks[node] = mask
        return masks

    @property
    def has_custom_backward(self) -> bool:
        """Whether some backward may not be differentiable, with no error to say so."""
        return any(map(_is_unreliable, self.kinds)) or any(
            isinstance(node, BackwardCFunction) for node in self.inputs
        )

    @property
    def unvouched_kinds(self) -> frozenset[str]:
        """The operations whose second derivative has to be tried before it is relied on."""
        return self.kinds - _TWICE_DIFFERENTIABLE

    def curved_parameters(self, has_batch_statistics: bool) -> set[int]:
        """The parameters in which the roots are not known to be piecewise linear."""
        return set(members(reduce(or_, self.curved_by_node(has_batch_statistics).values(), 0)))

    def curved_by_node(self, has_batch_statistics: bool) -> dict[Node, int]:
        """For each node that may be curved, the parameters in which it is, as in ``below``."""
        curved = {}
        for node, inputs in self.inputs.items():
            name = kind(node)
            if name in LINEAR or name in KINKED or not inputs:
                continue
            if name in BATCH_NORMS and has_batch_statistics:
                curved[node] = self.below[inputs[0]]
            elif name in BILINEAR:
                first, second = ((*inputs, None)[place] for place in BILINEAR[name])
                curved[node] = self.below[first] & self.below[second]
            elif name not in ("DivBackward0", "DivBackward1") or (*inputs, None)[1] is not None:
                curved[node] = self.below[node]
        return curved


def backward(
    outputs: Sequence[Any],
    inputs: Sequence[Any],
    cotangents: Sequence[Tensor] | None = None,
    create_graph: bool = False,
) -> list[Tensor | None]:
    """``autograd.grad`` that keeps the graph, and gives ``None`` where nothing flows."""
    live = [i for i, output in enumerate(outputs) if getattr(output, "requires_grad", True)]
    if not live or not inputs:
        return [None] * len(inputs)
    given = None if cotangents is None else [cotangents[i] for i in live]
    with users_code:
        gradients = torch.autograd.grad(
            [outputs[i] for i in live],
            inputs,
            given,
            retain_graph=True,
            create_graph=create_graph,
            allow_unused=True,
        )
    return list(gradients)


def filled(gradients: Sequence[Tensor | None], like: Sequence[Tensor]) -> list[Tensor]:
    """With zeros in place of each ``None``."""
    pairs = zip(gradients, like, strict=True)
    return [torch.zeros_like(other) if g is None else g for g, other in pairs]


def flattened(gradients: Sequence[Tensor | None], like: Sequence[Tensor]) -> Tensor:
    dense = (g if g.layout == torch.strided else g.to_dense() for g in filled(gradients, like))
    return torch.cat([g.reshape(-1) for g in dense])


def members(mask: int) -> list[int]:
    """The places of the bits that are set, as in ``Graph.below``."""
    return [place for place in range(mask.bit_length()) if mask >> place & 1]
