"""Keep autograd's ``0 / 0`` and ``0 · ∞`` out of the penalty's gradient.

They arise in the second derivative of a norm of a row that is always zero, as in Swin V2's padded
windows, and of a saturated ``logaddexp`` or Mish. Such an entry cannot move the loss, so its part
of the gradient is zero.
"""

from collections.abc import Sequence

import torch
from torch import Tensor

from ...support.graph import BILINEAR, KINKED, LINEAR, Graph, kind, kinds
from ...support.internals import Node

# These give finite results from finite numbers. Every other node is watched.
_COMMON = kinds(
    "Sigmoid Tanh ThresholdBackward TanhBackward SigmoidBackward GeluBackward SoftmaxBackwardData "
    "NativeLayerNormBackward NativeBatchNormBackward ConvolutionBackward NativeDropoutBackward "
    "MaxPool2DWithIndicesBackward AvgPool2DBackward SliceBackward SelectBackward "
    "EmbeddingDenseBackward"
)
_SAFE = LINEAR | KINKED | frozenset(BILINEAR) | {"AccumulateGrad"}
_MASKING = kinds("NanToNum Where MaskedFill IndexPut")
_PRODUCTS = kinds("Mul")
_PASSING_ON = _PRODUCTS | kinds("Add Sub Rsub Neg")


def drop_undefined_slopes(parts: Sequence[Tensor], forward: Graph) -> None:
    """In the nodes that the first backward pass over ``forward`` has made for these ``parts``."""
    made = Graph([part.grad_fn for part in parts], [], stop=forward.inputs)
    unsafe: set[Node] = set()
    # A forward pass with masks may hold a NaN itself, as the softmax of a masked row does.
    safe = _SAFE if forward.kinds & _MASKING else _SAFE | _COMMON
    for node, inputs in made.inputs.items():
        name = kind(node)
        # A product may have kept a NaN that a mask removes further on.
        if name not in safe or (name in _PASSING_ON and not unsafe.isdisjoint(inputs)):
            unsafe.add(node)
            if name not in safe or name in _PRODUCTS:
                node.register_hook(_defined)


def _defined(results: tuple[Tensor | None, ...], given: tuple[Tensor | None, ...]) -> tuple:
    """What arrives infinite stays so, as does an overflow of float16: ``GradScaler`` needs both."""
    sums = [each.sum(dtype=torch.float32) for each in given if each is not None]
    if not sums:
        return results
    is_sound = torch.stack(sums).isfinite().all()

    def defined(result: Tensor) -> Tensor:
        infinities = (torch.inf, -torch.inf) if result.dtype == torch.float16 else (0.0, 0.0)
        return torch.where(is_sound, result.nan_to_num(0.0, *infinities), result)

    return tuple(r if r is None or r.layout != torch.strided else defined(r) for r in results)
