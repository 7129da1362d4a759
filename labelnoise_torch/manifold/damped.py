"""Follow gradient flow to the manifold by damped Gauss-Newton steps:

    δ = −Aᵀ (A Aᵀ + I / τ)⁻¹ r

That is an implicit Euler step of length ``τ`` for the model of ``misfit.py``, solved outright. As
``τ`` grows geometrically, about a dozen steps do what takes L-BFGS hundreds of passes. The *shift*
is ``1 / τ``. Without it, ``δ`` is the *rest* of the way, however flat some directions are.
"""

import math
from collections.abc import Callable
from dataclasses import dataclass, replace

import torch
from torch import Tensor

from ..linalg.solvers import cholesky_solved, shifted_cholesky
from ..objective import (
    CheckCache,
    ObjectiveSpec,
    PointLoss,
)
from ..support.rounding import epsilon, resolution
from .damped_cost import misfit_if_steps_pay
from .flow import has_faded_out
from .misfit import Misfit

_MOST_STEPS = 60  # a search that needs more has no regular minimum ahead of it
_FIRST_STEP = 6.0  # against the time in which the gradient decays
# τ grows by the factor beside the first of these that the step's gain exceeds, as a share of the
# gain that the model promised. Where the model is poor, a long step strays from the flow.
_GOOD_GAIN, _POOR_GAIN = 0.75, 0.25
_GROWTHS = ((_GOOD_GAIN, 4.0), (_POOR_GAIN, 2.0), (0.0, 1.0))
# A step that adds less than this share of the way cannot stray far, so τ then grows by more.
_SHORT_STEP, _QUICK_GROWTH = 0.02, 16.0
# As the features change, so does the Jacobian, and a step that ignores this ends too far away. The
# *bend* is the share by which it has changed along the step. The next step is kept to the length
# that would give the first of these, and a step that has given the second is cut.
_BEND, _LARGEST_BEND = 0.4, 1.0
_SIDEWAYS = 0.3  # the weight of a change across the step, much of which is the noise of kinks
# The bend can be small by chance. So no step changes a parameter by more than this share of its
# size, unless the bend is so small that the model must be linear.
_LONGEST, _STRAIGHT = 0.35, 1e-4
_LEAST_SIZE = 0.15  # against a fresh initialisation, for a parameter that is still at zero
_SHORTEST = 0.1  # of the way so far. At a kink the bend comes at once, however short the step
_MOST_SOLVES = 4  # in the search for a step of that length
# A step that gains nothing is cut to this share, and so is τ, up to so many times in a row.
_CUT, _MOST_CUTS = 0.4, 4
# The rounding in the eigenvalues of the Gram matrix, in units of epsilon times its norm.
_ROUNDINGS = 2
# The rest is worth a solve of its own once a damped step would leave no more of the misfit.
_NEARLY_UNDAMPED = 0.5
# At a regular minimum the rest falls below this share of the last step. On a loss that falls for
# ever it does not, and nor does it where kinks keep the steps short.
_SHRINKING = 0.7
# After a step with a poor gain, the model is only good for the rough size of the rest.
_SLACK_AT_KINKS = 3


def is_short(rest: float, outwards: float, length: float, rtol: float) -> bool:
    """Whether the ``rest`` of a way changes its ``length`` by less than ``rtol``. ``outwards`` is
    the inner product of the way so far with the direction of the rest."""
    return length**2 + 2 * rest * abs(outwards) + rest**2 <= ((1 + rtol) * length) ** 2


@dataclass(frozen=True)
class _Step:
    """``move = Jᵀ cotangents``, by which the model would leave the share ``left`` of the misfit,
    and lower the loss by ``promise``."""

    move: Tensor
    cotangents: list[list[Tensor]]
    left: float
    promise: float


class DampedSearch:
    """At most ``budget`` steps from ``start``, each followed by a call of ``after_step``. A step
    that is cut counts again. They arrive only once ``excess_left`` is below ``low``.

    Attributes:
        length: Of the straight line from the start.
        excess_left: The share of the excess loss that is left.
        has_arrived: Whether the rest of the way was solved for and is short. ``length`` has it.
    """

    def __init__(
        self, start: Tensor, rtol: float, low: float, budget: int, after_step: Callable[[], None]
    ) -> None:
        self._start, self._rtol, self._low, self._after_step = start, rtol, low, after_step
        self._point, self._size = start, 1 + start.norm().item()
        self._budget, self._first_excess = min(budget, _MOST_STEPS), math.nan
        self._shift = self._last_step = self._gain = 0.0  # the gain is a share of the promise
        self._reach, self._is_linear = math.inf, False  # the reach is the longest next step
        self._may_have_faded = False
        # For the Gram matrix and its factor. Fresh memory would take longer to touch than to fill.
        self._memory = start.new_zeros(0)
        self.steps, self.length, self.excess_left, self.has_arrived = 0, 0.0, 1.0, False

    def start(self, loss: PointLoss) -> bool:
        """Take the steps if they apply and pay, and say whether they do. ``loss`` has a floor, and
        is held at a copy of the start, which this overwrites."""
        misfit = misfit_if_steps_pay(loss)
        if misfit is not None:
            self._advance(loss, misfit)
        return misfit is not None

    def _advance(self, loss: PointLoss, misfit: Misfit | None) -> None:
        """Step until the end, or until the budget or the precision runs out.

        Holding a model takes as long as a small forward pass, so ``loss.x`` is moved in place.
        """
        if misfit is not None and not self.length:
            self._first_excess = misfit.excess
        while misfit is not None and (step := self._plan(loss, misfit)) is not None:
            misfit = self._take(loss, step, misfit)

    def finish(self, objective: ObjectiveSpec) -> None:
        """Go on in float64 if that is needed, and check that the end is a minimiser."""
        if not self.has_arrived and self.steps < self._budget:
            wide = objective.widest(self._point)
            if wide.dtype != self._point.dtype:
                self._point, self._start = wide, self._start.to(wide)
                with objective.at(wide.clone()) as loss:
                    self._advance(loss, Misfit.of(loss))
        if self.has_arrived and self._may_have_faded:
            self.has_arrived = not has_faded_out(objective, self._start, self._point)

    def _plan(self, loss: PointLoss, misfit: Misfit) -> _Step | None:
        """The next step, or ``None`` at the end."""
        r = misfit.r
        if self._memory.dtype != r.dtype or self._memory.shape[1:] != (len(r), len(r)):
            self._memory = r.new_zeros(2, len(r), len(r))
        if (gram := misfit.gram(self._memory[0].zero_())) is None:
            return None
        if not self._shift:
            pushed = gram @ (r / r.norm())
            rate = (pushed @ pushed * r.norm() / (pushed @ r)).item()
            if not 0 < rate < math.inf:
                return None
            self._shift = rate / _FIRST_STEP
        floor = _rounding_of(gram)
        is_spent, self._shift = self._shift < floor, max(self._shift, floor)
        if (step := self._within_reach(loss, misfit, gram)) is None:
            return None
        if step.left <= _NEARLY_UNDAMPED and self._may_end_with(step.move):
            if (rest := _rest(misfit, gram, self._memory[1])) is None:
                return None
            if self._may_end_with(rest) and misfit.is_whole:
                self._may_have_faded = rest.norm().item() > _SHRINKING * self._last_step
                self.length = (self._point - self._start + rest).norm().item()
                self.has_arrived = True
                return None
        elif is_spent and step.left > _NEARLY_UNDAMPED:
            return None  # what is left lies in directions that are lost to rounding
        return step if resolution(r) * self._size < step.move.norm().item() < math.inf else None

    def _within_reach(self, loss: PointLoss, misfit: Misfit, gram: Tensor) -> _Step | None:
        """The step, for which the shift is raised until it is short enough."""
        sizes = [max(leaf.norm().item(), _LEAST_SIZE * _fresh_size(leaf)) for leaf in loss.leaves]
        whole, solves = misfit.r.norm().item(), 1
        while whole and (c := _solved(gram, self._shift, misfit.r, self._memory[1])) is not None:
            move = misfit.pulled_back(cotangents := misfit.cotangents(-c))
            lengths = [part.norm().item() for part in loss.state.split(move)]
            ratio = math.hypot(*lengths) / self._reach
            if not self._is_linear:
                pairs = zip(lengths, sizes, strict=True)
                ratio = max(ratio, *(length / (_LONGEST * size) for length, size in pairs if size))
            if solves == _MOST_SOLVES or not ratio > 1:
                left = self._shift * c.norm().item()
                return _Step(move, cotangents, left / whole, (whole**2 - left**2) / 2)
            self._shift, solves = self._shift * ratio * max(ratio, 2), solves + 1
        return None

    def _may_end_with(self, rest: Tensor) -> bool:
        size = rest.norm().item()
        outwards = ((self._point - self._start) @ rest).item() / (size or 1.0)
        # While the model is good, one more step shows whether the rest shrinks.
        is_due = size <= _SHRINKING * self._last_step or self._gain < _GOOD_GAIN
        is_low = self.excess_left <= self._low
        rtol = self._rtol * (_SLACK_AT_KINKS if self._gain < _POOR_GAIN else 1)
        return is_due and is_low and is_short(size, outwards, self.length, rtol)

    def _take(self, loss: PointLoss, step: _Step, before: Misfit) -> Misfit | None:
        """Move by the step, cut back until it is good enough. Gives the model at its end."""
        size, share = step.move.norm().item(), 1.0
        for _ in range(min(_MOST_CUTS + 1, self._budget - self.steps)):
            point = self._point + share * step.move
            loss.x.copy_(point)
            misfit = Misfit.of(replace(loss, checks_here=CheckCache()), is_checked=True)
            self.steps += 1
            self._after_step()
            if (
                misfit is not None
                and misfit.excess < before.excess
                and misfit.shapes == before.shapes
            ):
                bend = _bend(step.move, misfit.pulled_back(step.cotangents))
                if bend <= _LARGEST_BEND or share * size <= _SHORTEST * self.length:
                    self._point, self._last_step = point, share * size
                    self.length = (point - self._start).norm().item()
                    self.excess_left = misfit.excess / self._first_excess
                    gain = before.excess - misfit.excess
                    self._adapt(gain / step.promise if share == 1 and step.promise > 0 else 0, bend)
                    return misfit
            share, self._shift, misfit = _CUT * share, self._shift / _CUT, None
        return None

    def _adapt(self, gain: float, bend: float) -> None:
        self._reach, self._is_linear = math.inf, bend <= _STRAIGHT
        if not self._is_linear:
            self._reach = max(self._last_step * _BEND / bend, _SHORTEST * self.length)
        growth = next(factor for share, factor in _GROWTHS if gain >= share)
        if gain >= _GOOD_GAIN and self._last_step < _SHORT_STEP * self.length:
            growth = _QUICK_GROWTH
        self._gain, self._shift = gain, self._shift / growth


def _fresh_size(parameter: Tensor) -> float:
    """Its norm, were each entry ``1 / √fan_in``."""
    return math.sqrt(len(parameter)) if parameter.dim() else 1.0


def _bend(move: Tensor, again: Tensor) -> float:
    """From a move, and what its cotangents give with the Jacobian at its end."""
    size, change = move.norm(), again - move
    return max((change @ move).abs() / size, _SIDEWAYS * change.norm()).item() / size.item()


def _rounding_of(gram: Tensor) -> float:
    return _ROUNDINGS * epsilon(gram) * gram.norm().item()


def _solved(gram: Tensor, shift: float, r: Tensor, memory: Tensor) -> Tensor | None:
    """``(gram + shift · I)⁻¹ r``, if that matrix is positive definite."""
    factor = shifted_cholesky(gram, shift, memory)
    return None if factor is None else cholesky_solved(factor, r)


def _rest(misfit: Misfit, gram: Tensor, memory: Tensor) -> Tensor | None:
    """``−A⁺ r``, or ``None`` if float32 could hide a flat direction. It overwrites ``gram``."""
    # Rounding goes by the size of each row. An ignored label or a masked class has a zero row.
    lengths = gram.diagonal().sqrt()
    is_idle = (lengths == 0) & (misfit.r == 0)
    lengths = torch.where(lengths > 0, lengths, 1.0)
    gram.div_(lengths).div_(lengths[:, None]).diagonal().add_(is_idle)
    floor, r = _rounding_of(gram), misfit.r / lengths
    # A negative shift proves that no eigenvalue is lost to rounding, and errs on the long side.
    c = _solved(gram, -floor, r, memory)
    if c is None and gram.dtype == torch.float64:  # some rows repeat others
        c = _solved(gram, floor, r, memory)
    return None if c is None else misfit.pulled_back(misfit.cotangents(-c / lengths))
