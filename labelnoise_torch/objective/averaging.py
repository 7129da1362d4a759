"""The mean of a batch's loss over its noisy labels, by the quickest route that trials allow."""

import warnings
from collections.abc import Callable
from contextlib import AbstractContextManager
from dataclasses import dataclass
from functools import partial
from typing import Any

from torch import Tensor

from ..losses import check_values
from .batch_loss import AveragedLoss, BatchLoss
from .label_trials import LabelledBatch, Run, or_else
from .outcomes import GROUPS, Pace

Elsewhere = Callable[[], AbstractContextManager[Run[Any]]]


@dataclass(frozen=True)
class Route:
    """By default, each known loss takes its own mean."""

    is_plain: bool = False  # the loss is one call, so no schedule can make this route wrong
    at_mean: bool = False  # the gradient is a straight line in the target, so its mean will do
    pace: Pace | None = None  # if the whole loss has to be run on many sets of labels
    is_sampled: bool = False
    has_jumps: bool = False

    @property
    def draws(self) -> int:
        """The draws of the labels on which the derivatives rest, or 0 if none do."""
        return self.pace.draws if self.pace and self.is_sampled and not self.at_mean else 0


def average(batch: LabelledBatch, group: int | None, elsewhere: Elsewhere) -> BatchLoss:
    """With a ``group``, a sampled mean rests on those draws alone. ``elsewhere`` is for trials."""
    inside, checks = batch.inside, batch.checks
    if inside.is_skipped or not inside.value.requires_grad:
        return inside
    route = checks.routes.get(batch.form)
    if checks.weigh is None:  # their trials need a loss that has no sampling error
        inside.awaits_average = not batch.is_plain and route != Route()
        return inside
    if route is None:
        if not batch.can_be_tried():
            return inside
        route = checks.routes[batch.form] = _find_route(batch, elsewhere)
    if route.at_mean:
        loss = batch.at_mean()
        loss.find_mean = None if route.pace is None else partial(_mean, batch, route, None)
        return loss
    if route.pace is None:
        return inside
    return AveragedLoss(_mean(batch, route, group), inside, route.has_jumps)


def _mean(batch: LabelledBatch, route: Route, group: int | None) -> Tensor:
    outcomes = batch.outcomes(route.pace)
    if not route.is_sampled:
        return outcomes.enumerated()
    return outcomes.sampled(batch.inside.index, range(GROUPS) if group is None else [group])


def _holds(batch: LabelledBatch, elsewhere: Elsewhere, trial: Callable[[Any], bool]) -> bool:
    """A route is kept for other points, so it has to pass at a far one too, if the loss can be
    evaluated there."""
    if not trial(batch):
        return False
    with elsewhere() as run:
        far = or_else(None, partial(LabelledBatch, run, batch.noise, batch.checks))
        return far is None or far.form != batch.form or not far.is_finite() or trial(far)


def _find_route(batch: LabelledBatch, elsewhere: Elsewhere) -> Route:
    labels, holds = batch.labels, partial(_holds, batch, elsewhere)
    for law in labels.laws if labels.by_hand else ():
        check_values(law)
    for call in () if labels.by_hand else batch.inside.calls:
        if call.noise:
            call.check(batch.noise)
    if batch.is_plain:
        batch.survives(1.0)  # which raises if the labels also go into the logits
        return Route(is_plain=True)
    # Scaling the results shows as much here as anywhere. Misleading labels may show nothing here.
    is_linear = LabelledBatch.is_linear_in_calls
    if (holds(is_linear) if labels.by_hand else is_linear(batch)) and labels.is_complete:
        return Route()
    outcomes = batch.outcomes(None)
    outcomes.find_pace(batch.gradient)
    pace, at_mean = outcomes.pace, False
    # Two outcomes cost as little as the mean target, unless that keeps the known losses in view.
    if batch.has_mean and (outcomes.count > 2 or batch.inside.calls):
        if holds(lambda each: each.is_affine(pace)[0]):
            return Route(at_mean=True)
        at_mean = holds(lambda each: each.is_affine(pace)[1])
    smooth = batch.smoothness(pace)
    is_exact = outcomes.count <= pace.outcomes and holds(lambda each: each.is_additive(pace))
    if not (is_exact := is_exact and smooth.suits_quadrature):
        warnings.warn(
            f"This loss is averaged over {pace.draws} fixed draws of its labels, as it is no "
            "smooth sum of terms that have a few outcomes each. The error bars of the trace and "
            "of the top eigenvalues include that. Other results do not show it.",
            stacklevel=1,
        )
    return Route(False, at_mean, pace, not is_exact, smooth.has_jumps)
