"""A few numbers that stand for an objective's examples, its loss and its frozen base."""

import math
import zlib
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor, nn

from ..objective import BatchIndex, ObjectiveSpec, batch_size, within_memory
from ..support.failures import Attempt
from ..support.nested import leaves
from ..support.randomness import generator_for, normal

# The weights of a larger frozen base stay as they are, as a copy might not fit.
_LARGEST_COPY = 2**26


class Examples(NamedTuple):
    """Those of one rank. Their ``checksums`` do not depend on the batching or the float type."""

    sizes: list[int]  # of the batches
    checksums: list[int]


def examples_of(objective: ObjectiveSpec) -> Examples:
    sizes, checksums = [], defaultdict[int, int](int)
    with objective.alone_at(objective.point()) as loss:
        for _, batch in loss.batches():
            sizes.append(batch_size(batch))
            values = list(_contents(batch))
            text = "".join(
                f"{each}," for each in values if not isinstance(each, Tensor | np.ndarray)
            )
            arrays = (_bytes(each) for each in values if isinstance(each, Tensor | np.ndarray))
            for place, data in enumerate([text.encode(errors="replace"), *arrays]):
                checksums[place] = zlib.crc32(data, checksums[place])
    return Examples(sizes, sorted(checksums.values()))


def _contents(batch: Any) -> Iterator[Any]:
    for leaf in leaves(batch):
        if isinstance(leaf, np.ndarray) and leaf.dtype.kind not in "biufc":
            yield from _contents(leaf.tolist())
        elif isinstance(leaf, Tensor | np.ndarray | np.generic | str | bytes | int | float):
            yield from [] if isinstance(leaf, BatchIndex) else [leaf]
        elif hasattr(leaf, "to") and not isinstance(leaf, nn.Module):  # such as a batch of graphs
            yield from _contents(getattr(leaf, "__dict__", ()))


def _bytes(values: Tensor | np.ndarray) -> Any:
    tensor = (
        values.detach().cpu() if isinstance(values, Tensor) else torch.from_numpy(values.copy())
    )
    if tensor.layout != torch.strided:
        tensor = tensor.to_sparse_coo().coalesce().values()
    return (tensor.float() if tensor.is_floating_point() else tensor).contiguous().numpy()


def _tensors_of(objective: ObjectiveSpec) -> dict[str, Tensor]:
    saved = objective.state.own_modules[0].state_dict(keep_vars=True)
    return {name: each for name, each in saved.items() if isinstance(each, Tensor)}


def base_of(objective: ObjectiveSpec) -> int:
    """A checksum of all that the model saves and does not train."""
    checksum = 0
    for tensor in _tensors_of(objective).values():
        if not tensor.requires_grad:
            checksum = zlib.crc32(_bytes(tensor), checksum)
    return checksum


def loss_at_fixed_weights(objective: ObjectiveSpec) -> float:
    """On the first batch. It stands for the user's code, whatever weights the model has now."""
    state, values = objective.state, {}
    tensors = _tensors_of(objective)
    for name, tensor in tensors.items():
        is_kept = state.total > _LARGEST_COPY and not tensor.requires_grad
        if tensor.is_floating_point() and not (is_kept and isinstance(tensor, nn.Parameter)):
            values[id(tensor)] = _fixed(name, tensor)
    objective = replace(objective, state=state.with_values(values))
    x = objective.point()

    def measure(fitting: ObjectiveSpec) -> float:
        with fitting.at(x) as loss:
            return 0.0 if (first := loss.first()) is None else first.mean_value().item()

    with Attempt(FloatingPointError):  # the weights may have a range of their own
        return within_memory(objective, measure, x, order=0)
    return math.nan


def _fixed(name: str, like: Tensor) -> Tensor:
    """As in a new network, through which the input reaches the loss."""
    cpu = torch.zeros((), dtype=torch.float32, device="cpu")
    noise = normal(like.shape, cpu, generator_for(cpu.device, "fixed", name))
    if like.dim() > 1:
        return (noise * math.sqrt(2 / max(math.prod(like.shape[1:]), 1))).to(like)
    return (0.1 * noise + (not name.endswith(("bias", "mean")))).to(like)
