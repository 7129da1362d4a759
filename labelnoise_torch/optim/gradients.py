"""Noise that is added to the gradient itself, once for each step.

    IsotropicNoise    gradient += std · ξ          ξ ~ N(0, I), of shape (D,)
    CovarianceNoise   gradient += factor(x) @ ξ    factor(x) of shape (D, m), and ξ of shape (m,)

``x`` has all ``D`` trainable parameters, in the order of the optimizer's groups. An optimizer that
would not step on that gradient is refused.
"""

from collections import defaultdict
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from ..noise import CovarianceNoise, IsotropicNoise, factor_at
from ..support.devices import is_sharded
from ..support.nested import METADATA, tensors_in
from ..support.randomness import normal
from ..support.validation import base_named
from .settings import nested
from .streams import Streams

# Draws are batched up to this many numbers: within the cache on a CPU, few launches on a GPU.
_BUCKET = {"cpu": 2**17}
_DEFAULT_BUCKET = 2**24
_USE_IT_INSIDE = (
    "Put NoisyOptimizer inside it, around the optimizer that takes the step, or use LabelNoise."
)
_OVERWRITING = frozenset(["copy_", "zero_", "_foreach_copy_", "_foreach_zero_"])


def is_fsdp1_shard(parameter: Tensor) -> bool:
    return getattr(parameter, "_fsdp_flattened", False) or hasattr(parameter, "_is_flat_param")


def refuse_steps_in_backward(optimizer: torch.optim.Optimizer, name: str) -> None:
    """As LOMO does, ZeRO when it overlaps with DDP, and the layerwise ones of transformers."""
    for each in nested(optimizer):
        is_fused = hasattr(each, "fused_backward") or getattr(each, "_overlap_with_ddp", False)
        if is_fused or base_named(each, "LayerWiseDummyOptimizer"):
            raise ValueError(
                f"{type(each).__name__} steps during the backward pass, out of {name}'s reach. "
                "Use an optimizer that steps afterwards and is not layerwise, or use LabelNoise."
            )


def refuse_unservable(
    noise: IsotropicNoise | CovarianceNoise,
    optimizer: torch.optim.Optimizer,
    parameters: list[Tensor],
) -> None:
    """Raise if this optimizer or these parameters cannot take noise on their gradient."""
    name = type(noise).__name__
    if any(isinstance(each, torch.optim.LBFGS) for each in nested(optimizer)):
        raise ValueError(
            f"LBFGS needs a gradient that belongs to its loss, and {name} gives it none. "
            "Use LabelNoise, or another optimizer."
        )
    for each in nested(optimizer):
        if base_named(each, "DPOptimizer"):
            raise ValueError(
                f"Opacus replaces the gradient in its step, so {name} would have no effect. "
                f"{_USE_IT_INSIDE}"
            )
    refuse_steps_in_backward(optimizer, name)
    if any(p.is_complex() for p in parameters):
        raise ValueError(f"{name} needs real parameters. Store complex ones as pairs of reals.")
    if any(map(is_fsdp1_shard, parameters)):
        raise ValueError(f"{name} cannot tell the shards of FSDP1 apart. Use FSDP2 (fully_shard).")
    if isinstance(noise, CovarianceNoise) and any(map(is_sharded, parameters)):
        raise ValueError(
            "CovarianceNoise needs all the parameters on one rank, and these are sharded. "
            "Use DDP, or IsotropicNoise or LabelNoise."
        )


def add_gradient_noise(
    noise: IsotropicNoise | CovarianceNoise,
    optimizer: torch.optim.Optimizer,
    parameters: list[Tensor],
    streams: Streams,
) -> None:
    """Add one draw to the gradient of every parameter, also of those that the loss left out."""
    sparse = []
    gradients = []
    for parameter in parameters:
        gradient = parameter.grad
        if gradient is None:
            gradient = parameter.grad = torch.zeros_like(parameter)
            if _expects_sparse(optimizer, parameter):
                sparse.append((parameter, gradient, 1))
        elif gradient.is_sparse:
            dimensions, gradient = gradient.sparse_dim(), gradient.to_dense()
            sparse.append((parameter, gradient, dimensions))
        gradients.append(gradient)
    if isinstance(noise, IsotropicNoise):
        _add_isotropic(noise.std, gradients, streams)
    else:
        _add_correlated(noise, parameters, gradients, streams)
    # The optimizer's state may have been built for sparse gradients.
    for parameter, gradient, dimensions in sparse:
        parameter.grad = gradient.to_sparse(dimensions)


def _expects_sparse(optimizer: torch.optim.Optimizer, parameter: Tensor) -> bool:
    state = getattr(optimizer, "state", {}).get(parameter, {})
    return any(getattr(each, "is_sparse", False) for each in state.values()) or any(
        isinstance(each, torch.optim.SparseAdam) for each in nested(optimizer)
    )


def local_part(tensor: Tensor) -> Tensor:
    """The values that this rank holds, as a dense tensor."""
    if is_sharded(tensor):
        return tensor.to_local()  # type: ignore[attr-defined]
    return tensor.coalesce().values() if tensor.is_sparse else tensor


def _shard_of(gradient: Tensor) -> tuple[Tensor, tuple[int, ...]]:
    """The local part of a gradient, and which shard that is."""
    if not is_sharded(gradient):
        return gradient, ()
    coordinates = gradient.device_mesh.get_coordinate()  # type: ignore[attr-defined]
    pairs = zip(coordinates, gradient.placements, strict=True)  # type: ignore[attr-defined]
    shard = tuple(-1 if placement.is_replicate() else place for place, placement in pairs)
    if any(placement.is_partial() for placement in gradient.placements):  # type: ignore[attr-defined]
        raise RuntimeError("IsotropicNoise needs gradients that are already summed over the ranks.")
    return gradient.to_local(), shard  # type: ignore[attr-defined]


def _add_isotropic(std: float, gradients: list[Tensor], streams: Streams) -> None:
    """One stream for each device, precision and shard, drawn from in buckets."""
    kinds: dict[tuple, list[Tensor]] = defaultdict(list)
    for gradient in gradients:
        local, shard = (gradient, ()) if type(gradient) is Tensor else _shard_of(gradient)
        kinds[local.device, local.dtype == torch.float64, shard].append(local)
    for index, ((device, is_double, shard), members) in enumerate(kinds.items()):
        generator = streams.for_gradients(device, index, shard)
        dtype = torch.float64 if is_double else torch.float32
        limit = _BUCKET.get(device.type, _DEFAULT_BUCKET)
        for bucket, size in _buckets(members, limit):
            layout = device, dtype, *[gradient.shape for gradient in bucket]
            if layout in streams.buffers:
                draw, pieces = streams.buffers[layout]
            else:
                draw = torch.empty(size, dtype=dtype, device=device)
                pieces = torch._utils._unflatten_dense_tensors(draw, bucket)
                # For a small model, cutting up the draw takes as long as adding it.
                if size < limit:
                    streams.buffers = {layout: (draw, pieces)}
            draw.normal_(generator=generator)
            torch._foreach_add_(bucket, pieces, alpha=std)


def _buckets(tensors: list[Tensor], limit: int) -> Iterator[tuple[list[Tensor], int]]:
    """Runs of tensors with about ``limit`` entries, each with its number of entries."""
    start = total = 0
    for end, tensor in enumerate(tensors, 1):
        total += tensor.numel()
        if total >= limit or end == len(tensors):
            yield tensors[start:end], total
            start, total = end, 0


@torch.no_grad()
def _add_correlated(
    noise: CovarianceNoise, parameters: list[Tensor], gradients: list[Tensor], streams: Streams
) -> None:
    x = torch.cat([parameter.reshape(-1) for parameter in parameters])
    factor = factor_at(noise, x.to(torch.promote_types(x.dtype, torch.float32)))
    draw = factor @ normal(factor.shape[1:], factor, streams.for_gradients(x.device))
    torch._foreach_add_(gradients, torch._utils._unflatten_dense_tensors(draw, gradients))


class OverwriteGuard(TorchFunctionMode):
    """Raises if a step reads a gradient that has replaced ours, without having read ours."""

    def __init__(self, parameters: list[Tensor], owner: str) -> None:
        super().__init__()
        self._parameters, self._owner = parameters, owner
        self._noisy = {id(p.grad): p.grad for p in parameters}
        self._was_read = False

    def __torch_function__(
        self, func: Any, types: Any, args: tuple = (), kwargs: dict | None = None
    ) -> Any:
        name = getattr(func, "__name__", "")
        if not self._was_read:
            self._follow(name, args, kwargs or {})
        return func(*args, **(kwargs or {}))

    def _follow(self, name: str, args: tuple, kwargs: dict) -> None:
        if name in _OVERWRITING:
            for tensor in tensors_in(args[0]):
                self._noisy.pop(id(tensor), None)
            args = args[1:]
        given = {id(tensor) for tensor in tensors_in([args, [*kwargs.values()]])}
        # What becomes of .data cannot be followed, so any attribute of ours counts as a read.
        self._was_read = not given.isdisjoint(self._noisy)
        if self._was_read or name in METADATA:
            return
        if any(id(p.grad) in given for p in self._parameters):
            raise ValueError(
                f"{self._owner} replaces the gradient before it steps, so gradient noise would "
                f"have no effect. No weight was changed. {_USE_IT_INSIDE}"
            )
