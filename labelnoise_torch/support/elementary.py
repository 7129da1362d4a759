"""Norm layers and others, written out in elementary operations.

    norm(x) = weight · (x − mean x) / √(var x + eps) + bias

torch's fused kernels give a right gradient, but some give wrong second or third derivatives, and no
error. A mode swaps each such function for its twin here, whose derivatives are right to any order.
"""

from collections.abc import Callable, Sequence
from contextlib import nullcontext
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from .devices import without_cudnn
from .graph import kind
from .internals import OperationRunner, fused_weight_norm

_FEWEST_CHANNELS, _LARGE = 8, 2**18  # of an input that is pooled with its channels last


def _standardised(input: Tensor, dims: Sequence[int], eps: float) -> Tensor:
    centred = input - input.mean(tuple(dims), keepdim=True)
    return centred * (centred.square().mean(tuple(dims), keepdim=True) + eps).rsqrt()


def _affine(input: Tensor, weight: Tensor | None, bias: Tensor | None) -> Tensor:
    input = input if weight is None else input * weight
    return input if bias is None else input + bias


def _by_channel(input: Tensor, weight: Tensor | None, bias: Tensor | None) -> Tensor:
    shape = (-1,) + (1,) * (input.dim() - 2)
    return _affine(input, *(None if v is None else v.reshape(shape) for v in (weight, bias)))


def _layer_norm(
    input: Tensor,
    normalized_shape: Sequence[int],
    weight: Tensor | None = None,
    bias: Tensor | None = None,
    eps: float = 1e-5,
    cudnn_enable: bool = True,
) -> Tensor:
    return _affine(_standardised(input, range(-len(normalized_shape), 0), eps), weight, bias)


def _rms_norm(
    input: Tensor,
    normalized_shape: Sequence[int],
    weight: Tensor | None = None,
    eps: float | None = None,
) -> Tensor:
    power = input.square().mean(tuple(range(-len(normalized_shape), 0)), keepdim=True)
    eps = torch.finfo(input.dtype).eps if eps is None else eps
    return _affine(input * (power + eps).rsqrt(), weight, None)


def _group_norm(
    input: Tensor,
    num_groups: int,
    weight: Tensor | None = None,
    bias: Tensor | None = None,
    eps: float = 1e-5,
    cudnn_enabled: bool = True,
) -> Tensor:
    grouped = _standardised(input.reshape(len(input), num_groups, -1), [-1], eps)
    return _by_channel(grouped.reshape(input.shape), weight, bias)


def _batch_norm(input: Tensor, *statistics: Tensor | None, **options: Any) -> Tensor:
    if not options["training"]:
        return F.batch_norm(input, *statistics, **options)  # type: ignore[arg-type]
    standardised = _standardised(input, [0, *range(2, input.dim())], options["eps"])
    return _by_channel(standardised, options["weight"], options["bias"])


def _instance_norm(input: Tensor, **options: Any) -> Tensor:
    if not options["use_input_stats"]:
        return F.instance_norm(input, **options)
    standardised = _standardised(input, range(2, input.dim()), options["eps"])
    return _by_channel(standardised, options["weight"], options["bias"])


def _weight_norm(v: Tensor, g: Tensor, dim: int = 0) -> Tensor:
    others = [axis for axis in range(v.dim()) if dim == -1 or axis != dim % v.dim()]
    power = v.square().sum(others, keepdim=dim != -1) if others else v.square()
    return v * (g * power.rsqrt())


def _hardsigmoid(input: Tensor, inplace: bool = False) -> Tensor:
    result = F.relu6(input + 3) / 6
    return input.copy_(result) if inplace else result


def _max_pool(with_indices: Callable[..., Any], input: Tensor, *args: Any, **options: Any) -> Any:
    """On MPS only this form has a second derivative. Elsewhere it is the same kernel."""
    return with_indices(input, *args, **{**options, "return_indices": True})[0]


def _max_pool_2d(input: Tensor, *args: Any, **options: Any) -> Tensor:
    """On a CPU, pooling can be half of a small network's forward pass. With the channels last it
    takes under half of that time, copies included."""
    is_large = input.dim() == 4 and input.shape[1] >= _FEWEST_CHANNELS and input.numel() >= _LARGE
    is_slow = is_large and input.is_cpu and input.is_contiguous()
    with OperationRunner(_with_channels_last) if is_slow else nullcontext():
        return _max_pool(F.max_pool2d_with_indices, input, *args, **options)


def _with_channels_last(operation: Any, args: tuple, options: dict) -> Any:
    if operation is not torch.ops.aten.max_pool2d_with_indices.default:
        return operation(*args, **options)
    images, results = args[0], list[Tensor]()
    step = max(_LARGE // images[0].numel(), 1)  # so many stay in the cache
    for start in range(0, len(images), step):
        piece = images[start : start + step].contiguous(memory_format=torch.channels_last)
        found = operation(piece, *args[1:], **options)
        results = results or [each.new_empty(len(images), *each.shape[1:]) for each in found]
        for result, each in zip(results, found, strict=True):
            result[start : start + step] = each
    return tuple(results)


def _linear(input: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    """MPS has a kernel of its own, whose node no per-example rule can read."""
    if not input.is_mps:
        result = F.linear(input, weight, bias)
        if input.is_nested or kind(result.grad_fn) != "LinearBackward0":
            return result
    return _affine(input @ weight.t(), None, bias)


def _native_batch_norm(input: Tensor, *args: Any, **options: Any) -> Tensor:
    """One kernel on every device, so that the rules meet the node that they are tested on."""
    with without_cudnn() if input.is_cuda else nullcontext():
        return F.batch_norm(input, *args, **options)


def _cudnn_batch_norm(input: Tensor, *args: Any) -> Any:
    return *torch.native_batch_norm(input, *args), input.new_empty(0, dtype=torch.uint8)


def _dense(function: Callable[..., Tensor]) -> Callable[..., Tensor]:
    return lambda *args, **options: function(*args, **{**options, "sparse": False})


# Needed for a single second derivative by plain autograd.
WRITTEN_OUT: dict[Any, Callable[..., Tensor]] = {
    fused_weight_norm: _weight_norm,
    F.hardsigmoid: _hardsigmoid,
    F.rms_norm: _rms_norm,
    torch.rms_norm: _rms_norm,
    F.max_pool1d: partial(_max_pool, F.max_pool1d_with_indices),
    F.max_pool2d: partial(_max_pool, F.max_pool2d_with_indices),
}

# A measurement also wants dense gradients, and nodes that its rules know.
SECOND_ORDER: dict[Any, Callable[..., Tensor]] = {
    **WRITTEN_OUT,
    F.linear: _linear,
    F.max_pool2d: _max_pool_2d,
    F.batch_norm: _native_batch_norm,
    torch.cudnn_batch_norm: _cudnn_batch_norm,
    F.embedding: _dense(F.embedding),
    F.embedding_bag: _dense(F.embedding_bag),
}

# Needed for third derivatives, and for second ones under vmap.
HIGHER_ORDER: dict[Any, Callable[..., Tensor]] = {
    **SECOND_ORDER,
    F.layer_norm: _layer_norm,
    torch.layer_norm: _layer_norm,
    F.group_norm: _group_norm,
    torch.group_norm: _group_norm,
    F.batch_norm: _batch_norm,
    F.instance_norm: _instance_norm,
}
