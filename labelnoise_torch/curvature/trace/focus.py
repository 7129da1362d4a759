"""Probe the hard examples of each batch in a small batch of their own, in several copies.

In a trained network a few examples bring nearly all the variance of the remainder. Each copy gets
its own probe, so one pass gives an example as many probes as it has copies.
"""

import math
from dataclasses import dataclass

import torch
from torch import Tensor

from ...objective import BatchLoss, Ranks, batch_size
from ...per_example import Layout, Separation
from ...support.internals import output_shape

# The plans that are compared: the size of the new batch, and the examples in it, against the batch.
_PLANS = [
    (size, size * part) for size in (1 / 8, 1 / 4, 1 / 2, 1) for part in (1 / 8, 1 / 4, 1 / 2)
]
_SMALLEST_BATCH = 16
# Starting one layer's work costs as much as computing this many of its outputs.
_LAUNCH = {"cpu": 13_000}
_DEFAULT_LAUNCH = 2_000_000
# In probes: to set a batch up, and to pilot it.
_SET_UP, _PILOT = 3.0, 2.0


@dataclass(frozen=True)
class Profile:
    """The variance of one probe for each example of a batch, and the fixed cost of a pass, in
    examples."""

    variances: Tensor
    overhead: float

    def copies(self, plan: int) -> Tensor:
        """Of each example. Neyman's allocation makes them proportional to its deviation."""
        size, hard = (math.ceil(share * len(self.variances)) for share in _PLANS[plan])
        deviations, places = self.variances.sqrt().topk(hard)
        counts = (size * deviations / deviations.sum()).nan_to_num().round().clamp_min(1)
        return torch.zeros(len(self.variances), dtype=torch.long, device="cpu").index_put_(
            (places,), counts.long()
        )

    def forecast(self, plan: int) -> list[float]:
        """The variance and the cost of one probe of the hard examples, and of the others."""
        copies = self.copies(plan)
        hard = (self.variances / copies)[copies > 0].sum().item()
        costs = copies.sum().item() + self.overhead, len(copies) + self.overhead
        return [hard, self.variances[copies == 0].sum().item(), *costs]


def profile(batch: BatchLoss, separation: Separation, spread: Tensor) -> Profile | None:
    """``None`` unless the examples are known to be independent, and are enough to choose from."""
    size = batch_size(batch.batch)
    if separation.pooled or separation.layout != Layout(size) or size < _SMALLEST_BATCH:
        return None
    nodes = {operand.node for operand in separation.direct.values()}
    if not nodes or len(spread) != size:
        return None
    outputs = sum(math.prod(output_shape(node)) for node in nodes) / size
    overhead = _LAUNCH.get(spread.device.type, _DEFAULT_LAUNCH) * len(nodes) / outputs
    return Profile(spread.cpu().double() * batch.weight**2, overhead)


@dataclass(frozen=True)
class Plan:
    """One of the plans, with the ``cost`` of its pass against a whole one."""

    number: int
    cost: float


def worthwhile_plan(
    profiles: dict[int, Profile | None], target: float, ranks: Ranks
) -> Plan | None:
    """The best plan, or ``None`` if none would pay.

    ``target`` is the variance to reach, in the units of a ``Summary``.
    """
    known = [each for each in profiles.values() if each is not None]
    if ranks.total(len(known) < len(profiles)):
        return None
    rows = [[each.forecast(plan) for plan in range(len(_PLANS))] for each in known]
    totals = ranks.sum(torch.tensor(rows, device="cpu").double().view(-1, len(_PLANS), 4).sum(0))
    hard, easy, cost = totals[:, 0], totals[:, 1], totals[:, 2] / totals[:, 3]
    whole = ranks.total(sum(each.variances.sum().item() for each in known))
    target = max(target, 1e-6 * whole)  # beyond that the budget ends the work
    effort = (hard * cost).sqrt() + easy.sqrt()
    passes = [(effort * v.sqrt() / target).clamp_min(_PILOT) for v in (hard / cost, easy)]
    work, plan = (cost * (_SET_UP + passes[0]) + 1 + passes[1]).min(0)
    best = Plan(int(plan), cost[plan].item())
    return best if work < whole / target - _PILOT else None
