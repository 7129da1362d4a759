"""What trials have shown about the user's code."""

from collections.abc import Callable, Hashable
from dataclasses import dataclass, field
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from .batch_loss import BatchLoss
    from .cost import Cost


@dataclass
class Findings:
    """For one loss, on its data, under one noise. Each is found once, when it is first needed."""

    calls_perturb: bool = False  # so losses on other targets stay clean
    perturbs_by_hand: bool = False  # what perturb() returns goes to no known loss
    differentiates: bool = False  # the loss itself takes derivatives
    weigh: "Callable[[BatchLoss], float] | None" = None
    depends_on_batching: bool = False  # no weights make it the loss of one large batch
    cost: "Cost | None" = None
    may_merge: bool | None = None
    # For each use of a per-example rule, whether it agreed with autograd.
    rules: dict[Hashable, bool] = field(default_factory=dict)
