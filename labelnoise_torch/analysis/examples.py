"""Tell whether two objectives hold the same examples, without keeping any."""

import zlib
from collections import defaultdict
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ..objective import ObjectiveSpec, batch_size
from ..support.nested import leaves


class Examples(NamedTuple):
    """Those of one rank. Their ``checksums`` do not depend on the batching or the float type."""

    sizes: list[int]  # of the batches
    checksums: list[int]


def examples_of(objective: ObjectiveSpec) -> Examples:
    sizes, checksums = [], defaultdict[int, int](int)
    with objective.alone_at(objective.point()) as loss:
        for _, batch in loss.batches():
            sizes.append(batch_size(batch))
            tensors = (leaf for leaf in leaves(batch) if isinstance(leaf, Tensor))
            texts = (leaf.encode() for leaf in leaves(batch) if isinstance(leaf, str))
            for place, data in enumerate([b"".join(texts), *map(_numbers, tensors)]):
                checksums[place] = zlib.crc32(data, checksums[place])
    return Examples(sizes, sorted(checksums.values()))


def _numbers(tensor: Tensor) -> Any:
    tensor = tensor.detach().cpu()
    if tensor.layout != torch.strided:
        tensor = tensor.to_sparse_coo().coalesce().values()
    return (tensor.float() if tensor.is_floating_point() else tensor).contiguous().numpy()
