"""Steps along the manifold for Adam, which is stiff in two ways.

Its ``v`` follows a stiff equation. That is linear, and its target depends on the point alone, so it
is integrated exactly through the targets at the stages so far.

And it switches whole units off within a finite time. Their ``v`` then goes to zero, and the rate at
which their weights are held at rest grows without bound. Once they have come to rest, to within
the tolerance, they are left there.
"""

from typing import cast

import torch
from torch import Tensor
from tqdm import tqdm

from ..linalg.relaxation import relaxation_weights
from ..manifold import Frame
from .adaptive import AdaptiveModel
from .dynamics import Dynamics
from .flow_stepper import FlowStepper
from .tableaux import BOGACKI_SHAMPINE

_EXCEPTIONAL = 100  # times the usual rate: no slower parameter is left at rest
# Together, those that are left may be this share of the tolerance from rest. One that is left
# already counts for the second share, so that it does not go back and forth.
_FROM_REST, _ONCE_LEFT = 0.3, 0.3
# Steps at the edge of stability keep a parameter a few of its tolerances from rest, so the fast
# ones get a tolerance that is this many times tighter.
_EMPHASIS = 20
_SHORTEST_PATH = 0.01  # against the size of the point, for that tolerance at the start
_CREEP = 0.01  # the rate of one that is left, times the whole time. Zero would hide its drift
_FADED = 1e-4  # of the noise at the start
_MOST_SHORT_STEPS = 2000  # that are shorter than one step of the optimizer itself

_TOO_FAST = "the drift changed within single steps of the optimizer, so its rate is too large"


class AdaptiveStepper(FlowStepper):
    moments: Tensor
    _tableau = BOGACKI_SHAMPINE  # type: ignore[assignment]

    def __init__(
        self, dynamics: Dynamics, frame: Frame, end: float, rtol: float, bar: tqdm
    ) -> None:
        super().__init__(dynamics, frame, end, rtol, bar)
        self._model = cast(AdaptiveModel, dynamics.noise)
        self.moments, self._slowing = self._model.moments, torch.ones_like(frame.x[0])
        self._first_targets = self._model.variances(frame.linearisation)
        self._targets, self._short_steps = [self._first_targets], 0
        if end:
            self._leave_at_rest()
            self._step = self._first_step()

    def _at_stage(self, frame: Frame, stage: int, step: float) -> Frame:
        rule, tableau = self._model.rule, self._tableau
        self._targets[stage:] = [self._model.variances(frame.linearisation)]
        weights = {
            forgetting: relaxation_weights(
                step * forgetting / rule.rate**2, tableau.nodes[: stage + 1], tableau.stage_errors
            )
            for forgetting in {group.forgetting for group in rule.groups}
        }
        values, moments = [self.moments, *self._targets], torch.zeros_like(self.moments)
        for place, value in enumerate(values):
            moments += value * rule.flat(lambda g, place=place: weights[g.forgetting][place])  # type: ignore[misc]
        # A parabola through positive targets can dip below zero, which the true v never does.
        moments = moments.maximum(torch.stack(values).amin(0) / 2)
        return self._model.at(frame, moments, self._slowing)

    def _accept(self, frame: Frame, slopes: list[Tensor], step: float) -> None:
        self.moments, self._targets = self._model.moments, self._targets[-1:]
        super()._accept(frame, slopes, step)
        if self.time < self._end:
            self._leave_at_rest()
        has_faded = (self.moments < _FADED * self._first_targets) | (self._slowing < 1)
        self.faded = int(has_faded.sum())
        self._short_steps += step < self._model.rule.rate**2
        if self._short_steps > _MOST_SHORT_STEPS:
            self._exit(0, _TOO_FAST)

    def _leave_at_rest(self) -> None:
        rates, was_left = self._model.rates(self.frame), self._slowing < 1
        # A mean of roots, weighted by the noise, in which the dying have no say.
        weights = self._targets[0] * (rates > 0)
        usual = (rates**0.25 @ weights / weights.sum()).nan_to_num() ** 4
        is_fast = rates > (_EXCEPTIONAL * usual).clamp_min(_EXCEPTIONAL / self._end)
        ways = self.velocity[0] / (self._slowing * rates) * torch.where(was_left, _ONCE_LEFT, 1)
        self._emphasis = torch.where(is_fast & ~was_left, _EMPHASIS, 1)
        places = is_fast.nonzero()[:, 0]
        squares, order = ways[places].square().sort()
        allowed = _FROM_REST * self._tolerance(_SHORTEST_PATH * self._scale)
        left = places[order[squares.cumsum(0) <= allowed**2]]
        if len(left) or was_left.any():
            self._slowing = torch.ones_like(rates).index_put_(
                (left,), _CREEP / self._end / rates[left]
            )
            self.frame = self._model.at(self.frame, self.moments, self._slowing)
            self.velocity = self.dynamics.velocity(self.frame)
