"""Probe the hard examples of a batch in a small batch of their own, in several copies.

In a trained network a few examples bring nearly all the variance of the remainder. Each copy gets
its own probe, so one pass gives an example as many probes as it has copies: stratified sampling.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from ..objective import BatchLoss, PointLoss, Ranks, batch_size
from ..per_example import (
    WATCHED_PROBES,
    Layout,
    Separation,
    scale_named,
    separate_alike,
    wiring_of,
)
from ..support.internals import output_shape
from ..support.rounding import SAME_VALUE
from .deflation import DeflatingSites
from .shortcuts import Shortcuts

# The plans that are compared: the rows of the new batch and its examples, as shares of the batch.
_PLANS = [
    (size, size * part) for size in (1 / 8, 1 / 4, 1 / 2, 1) for part in (1 / 8, 1 / 4, 1 / 2)
]
_SMALLEST_BATCH = 16  # of fewer examples, an eighth is nothing to choose from
# Starting one layer's work costs as much as computing this many of its outputs.
_CPU_LAUNCH, _ACCELERATOR_LAUNCH = 13_000, 2_000_000
_SET_UP = 8.0  # the cost of building a stratum and of its first full passes, in its probes
# A target below this share of one probe's variance is out of any budget's reach.
_LOWEST_TARGET = 1e-6
# A batch of another size runs other kernels, whose rounding adds up over the layers.
_COPY_RTOL = 10 * SAME_VALUE


@dataclass(frozen=True)
class Profile:
    """The ``variances`` of one probe for each example of a batch, and the fixed cost of a pass over
    it, in examples."""

    variances: Tensor
    overhead: float

    def copies(self, plan: int) -> Tensor:
        """Of each example, and 0 for those that stay. They are in proportion to its deviation."""
        size, hard = (math.ceil(share * len(self.variances)) for share in _PLANS[plan])
        deviations, places = self.variances.sqrt().topk(hard)
        copies = torch.zeros(len(self.variances), dtype=torch.long, device="cpu")
        counts = (size * deviations / deviations.sum()).nan_to_num().round().clamp_min(1)
        copies[places] = counts.long()
        return copies

    def forecast(self, plan: int) -> list[float]:
        """The variance of one probe of the hard examples and of the others, then their costs."""
        copies = self.copies(plan)
        hard = (self.variances / copies)[copies > 0].sum().item()
        costs = copies.sum().item() + self.overhead, len(copies) + self.overhead
        return [hard, self.variances[copies == 0].sum().item(), *costs]


def profile(batch: BatchLoss, separation: Separation, variances: Tensor) -> Profile | None:
    """``None`` unless the examples are known to be independent, and are enough to choose from."""
    size = batch_size(batch.batch)
    if separation.pooled or separation.layout != Layout(size) or size < _SMALLEST_BATCH:
        return None
    nodes = {use.node for use in separation.direct.values()}
    if not nodes or len(variances) != size:
        return None
    outputs = sum(math.prod(output_shape(node)) for node in nodes) / size
    launch = _CPU_LAUNCH if variances.device.type == "cpu" else _ACCELERATOR_LAUNCH
    return Profile(variances.cpu().double() * batch.weight**2, launch * len(nodes) / outputs)


def worthwhile_plan(
    profiles: Sequence[Profile | None], target: float, ranks: Ranks
) -> tuple[int, float] | None:
    """The best plan, with the cost of its pass against a whole one, or ``None`` if none would pay.

    ``target`` is the variance to reach in the weighted sum over all batches.
    """
    known = [each for each in profiles if each is not None]
    if ranks.total(len(known) < len(profiles)):
        return None
    rows = [[each.forecast(plan) for plan in range(len(_PLANS))] for each in known]
    totals = ranks.sum(torch.tensor(rows, device="cpu").double().view(-1, len(_PLANS), 4).sum(0))
    hard, easy, cost = totals[:, 0], totals[:, 1], totals[:, 2] / totals[:, 3]
    whole = ranks.total(sum(each.variances.sum().item() for each in known))
    target = max(target, _LOWEST_TARGET * whole)
    # Neyman's allocation between the two strata, for each plan. Each needs a pilot of its own.
    effort = (hard * cost).sqrt() + easy.sqrt()
    passes = [(effort * v.sqrt() / target).clamp_min(WATCHED_PROBES) for v in (hard / cost, easy)]
    work, plan = (cost * (_SET_UP + passes[0]) + _SET_UP + passes[1]).min(0)
    return (int(plan), cost[plan].item()) if work < whole / target - WATCHED_PROBES else None


def hard_sites(
    loss: PointLoss,
    batch: BatchLoss,
    original: Separation,
    cotangents: list[Tensor],
    copies: Tensor,
    scale: str | None,
) -> DeflatingSites | None:
    """On a batch of the ``copies``, or ``None`` unless it gives their examples' outputs in the same
    way. ``original`` is the separation of ``batch``, and ``cotangents`` belong to its outputs."""
    members, layout = torch.repeat_interleave(copies), original.layout

    def picked(tensor: Tensor) -> Tensor:
        return layout.arrange(tensor.detach())[members].flatten(0, 1)

    copied = loss.on_examples(batch, members)
    if copied is None or len(copied.outputs) != len(batch.outputs):
        return None
    for found, expected in zip(copied.outputs, map(picked, batch.outputs), strict=True):
        if found.shape != expected.shape:
            return None
        if not (found - expected).norm() <= _COPY_RTOL * expected.norm():
            return None
    if original.outcome is None or wiring_of(copied) != wiring_of(batch):
        return None
    separation = separate_alike(copied, original.outcome.resized(len(members)), loss.checks)
    if separation.pooled or separation.layout != Layout(len(members)):
        return None
    shares = 1 / copies[members].to(loss.x)
    cotangents = [separation.layout.scale(picked(each), shares) for each in cotangents]
    shortcuts = Shortcuts(copied.output_graph, separation.nodes, loss.checks)
    curved = sorted(copied.output_graph.curved_parameters(copied.has_batch_statistics))
    return DeflatingSites(
        copied, cotangents, curved, separation, scale_named(scale, copied.leaves), shortcuts
    )
