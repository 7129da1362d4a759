"""What trials have shown about the user's code."""

from collections.abc import Callable, Hashable
from dataclasses import dataclass, field, replace
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from .averaging import Route
    from .batch_loss import BatchLoss
    from .cost import Cost
    from .cutting import Cut


@dataclass
class CheckCache:
    """For one loss, on its data, under one noise. Each is found once, when it is first needed."""

    calls_perturb: bool = False  # so losses on other targets stay clean
    primary_levels: frozenset[str] = frozenset()  # those that go to a primary loss
    has_checked_level: bool = False  # against the number of classes
    differentiates: bool = False  # the loss itself takes derivatives
    writes_weights: bool = False  # as a layer does that clamps its own
    autograd_gives_nan: bool = False  # for a second derivative
    weigh: "Callable[[BatchLoss], float] | None" = None
    depends_on_batching: bool = False  # no weights make it the loss of one large batch
    cost: "Cost | None" = None
    is_smooth: bool = False  # a search found no kink, and no operation is known to have one
    may_merge: bool | None = None
    piece_size: int | None = None  # the examples that last fitted, if whole batches did not
    cut: "Cut | None" = None  # the trial of such pieces
    # For each use of a per-example rule, whether it agreed with autograd.
    rules: dict[Hashable, bool] = field(default_factory=dict)
    # For each batch, the form of its graph and which examples were independent in it.
    separations: dict[int, tuple[Hashable, Any]] = field(default_factory=dict)
    # For each form of the loss, how it is averaged over its labels.
    routes: "dict[Hashable, Route]" = field(default_factory=dict)
    # For each call within the loss, what it has found out about itself.
    memories: dict[Hashable, dict[Hashable, Any]] = field(default_factory=dict)

    @property
    def draws(self) -> int:
        """The draws of the labels on which the derivatives rest, or 0 if none do."""
        return max((route.draws for route in self.routes.values()), default=0)

    def at_a_later_step(self) -> "CheckCache":
        """A schedule may have changed how the loss depends on its labels. Sampling stays right."""
        lasting = {form: r for form, r in self.routes.items() if r.draws or r.is_plain}
        return replace(self, routes=lasting, memories={}, cut=None, autograd_gives_nan=False)
