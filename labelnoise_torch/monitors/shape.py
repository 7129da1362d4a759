"""Cut the batches of a sample to its size, and merge them, where that leaves the loss the same.

Both rest on a guess at the layout of a batch, so each is tried.
"""

import math
from dataclasses import dataclass
from typing import Any

import torch

from ..objective import ObjectiveSpec, batch_size, is_same_loss, joined, take
from .sample import Portion

# The loss of a batch and the mean over its two parts agree to this, unless examples interact.
_PARTS_RTOL = 1e-5


@dataclass(frozen=True)
class Shape:
    cuts: bool = False
    at_once: int = 1

    def of(self, portions: list[Portion]) -> list[Any]:
        items = [
            take(each.item, torch.tensor(each.rows, device="cpu"))
            if self.cuts and each.rows
            else each.item
            for each in portions
        ]
        if self.at_once == 1:
            return items
        # Companions are left out. Where they count, the trial has refused to merge.
        items = [(batch, index, {}) for batch, index, _ in items]
        starts = range(0, len(items), self.at_once)
        return [joined(items[start : start + self.at_once]) for start in starts]


def shape_for(objective: ObjectiveSpec, portions: list[Portion], at_once: int) -> Shape:
    """``at_once`` is the most batches that fit in memory together."""
    partial = next((portion for portion in portions if portion.rows), None)
    plain = Shape(cuts=partial is not None and _may_cut(objective, partial))
    merging = Shape(plain.cuts, min(at_once, len(portions)))
    if merging.at_once <= 1 or objective.state.statistics:
        return plain
    try:
        merged = merging.of(portions)
    except (RuntimeError, TypeError, ValueError, LookupError):
        return plain
    is_same = is_same_loss(objective.on(plain.of(portions)), merged, objective.point())
    return merging if is_same else plain


def _may_cut(objective: ObjectiveSpec, portion: Portion) -> bool:
    """Whether the loss of the batch is the mean over its parts. With batch statistics it is not."""
    rows = set(portion.rows or ())
    parts = sorted(rows), [row for row in range(batch_size(portion.batch)) if row not in rows]
    try:
        with objective.alone_at(objective.point()) as loss:
            x = loss.nearby_point()
        whole = objective.on([portion.item]).loss(x).item()
        pieces = [take(portion.item, torch.tensor(part, device="cpu")) for part in parts]
        return math.isclose(objective.on(pieces).loss(x).item(), whole, rel_tol=_PARTS_RTOL)
    except Exception:
        return False
