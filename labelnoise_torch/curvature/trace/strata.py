"""Split each batch by how much its examples scatter.

In a trained network a few hard examples bring nearly all the variance of the remainder. Probing
them in a small batch of their own costs a fraction of probing everything.
"""

import math
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from ...objective.batch_loss import BatchLoss
from ...objective.batches import batch_size, take
from ...objective.point_loss import PointLoss
from ...per_example.operands import Layout
from ...per_example.separation import Separation
from ...support.internals import output_shape

# Shares of a batch, hardest examples first. Each stratum is several times the size of the last.
_BOUNDARIES = (1 / 24, 1 / 4)
_SMALLEST_BATCH = 24  # that leaves examples for every stratum
# Starting one layer's work costs as much as computing this many of its outputs.
_LAUNCH = {"cpu": 13_000}
_DEFAULT_LAUNCH = 2_000_000
# Evaluating the strata and piloting them costs about this many probes of the remainder.
_RESTART = 7


@dataclass(frozen=True)
class Profile:
    """The strata of one batch: their examples, variances, and costs in examples."""

    members: list[Tensor]
    variances: list[float]
    costs: list[float]
    whole_cost: float


def profile(batch: BatchLoss, separation: Separation, spread: Tensor | None) -> Profile | None:
    """``None`` unless the examples are known to be independent, and are enough to split."""
    size = batch_size(batch.batch)
    if separation.pooled or separation.layout != Layout(size) or size < _SMALLEST_BATCH:
        return None
    if spread is None or len(spread) != size:
        return None
    nodes = {operand.node for operand in separation.direct.values()}
    outputs = sum(math.prod(output_shape(node)) for node in nodes) / size
    overhead = _LAUNCH.get(spread.device.type, _DEFAULT_LAUNCH) * len(nodes) / outputs
    ordered, order = (spread.cpu() * batch.weight**2).sort(descending=True)
    cuts = [max(2, math.ceil(size * boundary)) for boundary in _BOUNDARIES]
    members = list(order.tensor_split(cuts))
    variances = [piece.sum().item() for piece in ordered.tensor_split(cuts)]
    return Profile(members, variances, [len(m) + overhead for m in members], size + overhead)


class _Stratum:
    def __init__(self, loss: PointLoss, members: dict[int, Tensor]) -> None:
        self._loss, self._members = loss, members

    def __iter__(self) -> Iterator[Any]:
        for index, batch in self._loss.batches():
            if index in self._members:
                yield take(batch, self._members[index])


def worthwhile_strata(
    loss: PointLoss, profiles: dict[int, Profile | None], target: float
) -> list[tuple[Iterable[Any], float]]:
    """The batches and relative cost of each stratum, or none if they would not pay.

    ``target`` is the variance to reach, in the units of a ``Summary``.
    """
    known = {index: each for index, each in profiles.items() if each is not None}
    if loss.ranks.total(len(known) < len(profiles)):
        return []
    count = len(_BOUNDARIES) + 1
    rows = [[*each.variances, *each.costs, each.whole_cost] for each in known.values()]
    totals = loss.ranks.sum(torch.tensor(rows).double().view(-1, 2 * count + 1).sum(0))
    variances, costs = totals[:count], totals[count:-1] / totals[-1]
    saving = variances.sum() - (variances * costs).sqrt().sum() ** 2
    if not saving > _RESTART * costs.sum() * target:
        return []
    strata = [
        _Stratum(loss, {index: each.members[level] for index, each in known.items()})
        for level in range(count)
    ]
    batches = [list(stratum) if loss.is_single else stratum for stratum in strata]
    return list(zip(batches, costs.tolist(), strict=True))
