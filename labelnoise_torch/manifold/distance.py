"""The distance to the manifold, ``‖x − Φ(x)‖``, for a point of shape ``(D,)``.

    "descent"    descend from x much as gradient flow does, and measure the way
    "linear"     ‖G⁺ ∇L‖, one Gauss-Newton step, which agrees with it to first order

The descent takes Gauss-Newton steps (``damped.py``) where those pay, and otherwise runs L-BFGS.
The *excess* loss is the loss above its floor, which is known for a sum of known losses.
"""

import math
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial
from itertools import islice
from typing import cast

import torch
from torch import Tensor
from tqdm import tqdm

from ..curvature import gauss_newton
from ..linalg.lbfgs import Descent
from ..linalg.solvers import ConjugateGradients
from ..objective import BatchLoss, ObjectiveSpec, PointLoss, has_second_derivative, merged
from ..support.progress import progress
from ..support.rounding import epsilon, resolution
from .assumptions import AssumptionError, NoMinimiserError
from .damped import DampedSearch, is_short
from .damped_cost import TYPICAL_STEPS
from .flow import gradient_flow, has_faded_out
from .geometry import DENSE_HESSIAN
from .misfit import is_modelled

# A descent has not arrived while more than this share of the excess loss is left. Getting below it
# is not enough: the last thousandth lies in flat directions, and can hold a third of the distance.
_EXCESS_LEFT = 1e-3
# A steep direction can hide a flat one, so the end has to look near for this many moves in a row.
_MOVES_NEAR = 10
# A small residual proves a solve only up to some condition number. Unscaled features reach this.
_LARGEST_CONDITION = 1e12
_MUCH_FURTHER = 1.15  # two descents that follow the same flow differ by less
_MOST_GATHERED = 2500  # outputs. With more, the steps hardly ever pay
_FLOW_SHARE = 0.01  # of rtol, for each step of the flow, whose errors add up
# The iterations of a typical search, by its kind.
_TYPICAL_PASSES, _TYPICAL_FLOW_STEPS = 100, 30

# Called after each iteration, on all ranks, with the share of a typical search that one such
# iteration is. It may raise to end the search.
Watch = Callable[[float], None]


@dataclass(frozen=True)
class Distance:
    """An estimate of the distance to the manifold, ``‖x − Φ(x)‖``.

    Attributes:
        value: The estimate. If it has not ``converged``, the truth may lie on either side.
        converged: Whether the descent, or the linear solve, reached its end within the budget.
        iterations: The Gauss-Newton steps and passes over the data that were spent, or the steps
            of gradient flow.
        excess_left: The share of the excess loss (the loss above its floor) that was left at the
            end of the descent. ``None`` where the floor is unknown, and for ``method="linear"``.

    >>> import labelnoise_torch as ln
    >>> circle = ln.Objective.from_function(lambda x: (x @ x - 1) ** 2, torch.tensor([0.0, 1.5]))
    >>> ln.Manifold(circle).distance()
    0.5 (converged)
    """

    value: float
    converged: bool
    iterations: int
    excess_left: float | None = None

    def __float__(self) -> float:
        return self.value

    def __repr__(self) -> str:
        return f"{self.value:.4g} ({'converged' if self.converged else 'NOT converged'})"


def _has_known_floor(loss: PointLoss) -> bool:
    """Whether the least loss that any outputs give is known. Raises on every rank if only infinite
    outputs give it."""

    def flaws(batch: BatchLoss) -> Tensor:
        is_known = batch.has_floor
        is_endless = is_known and not all(c.ideal().isfinite().all() for c in batch.convex_calls)
        return loss.x.new_tensor([not is_known, is_endless])

    is_unknown, is_endless = loss.mean(flaws, loss.x.new_zeros(2)).tolist()
    if is_endless and not is_unknown:
        raise NoMinimiserError
    return not is_unknown


def _has_hessian(loss: PointLoss) -> bool:
    return loss.holds_everywhere(lambda batch: has_second_derivative(loss, batch))


def _is_curved(batch: BatchLoss) -> bool:
    return not any(call.irregularity for call in batch.convex_calls)


class _DistanceSearch:
    """A descent on an objective. It has arrived when the gradient is only rounding, or when for
    some moves in a row the excess is low and the rest of the way is estimated to be short."""

    def __init__(
        self, objective: ObjectiveSpec, start: Tensor, has_floor: bool, rtol: float, watch: Watch
    ) -> None:
        self._watch = watch
        self._objective, self._start, self._has_floor = objective, start, has_floor
        self._rtol, self._size, self._latest_excess = rtol, 1 + start.norm().item(), math.nan
        self._descent = Descent(self._evaluate, start)
        self._first_excess = self._excess = self._latest_excess
        self._length, self._near_for, self._passes = 0.0, 0, 0

    def _evaluate(self, x: Tensor) -> tuple[float, Tensor]:
        """The loss and its gradient. The same pass over the data gives the excess."""

        def on_batch(batch: BatchLoss) -> Tensor:
            excess = batch.excess() if self._has_floor else x.new_tensor(math.nan)
            return torch.cat([batch.gradient(), batch.value.detach()[None], excess[None]])

        with self._objective.at(x) as loss:
            found = loss.mean(on_batch, x.new_empty(len(x) + 2), must_be_finite=x is self._start)
        value, self._latest_excess = found[-2:].tolist()
        return value if found[:-1].sum().isfinite() else math.inf, found[:-2]

    def run(self, budget: int) -> Distance:
        with progress("distance", budget) as bar:
            has_arrived = self._advance(budget, bar)
            if not has_arrived and self._passes < budget:
                wide = self._objective.widest(self._descent.point)
                if wide.dtype != self._descent.point.dtype:  # go on in float64
                    self._descent.restart(wide)
                    self._excess, self._passes = self._latest_excess, self._passes + 1
                    self._watch(1 / _TYPICAL_PASSES)
                    if not self._length:
                        self._first_excess = self._excess
                    has_arrived = self._advance(budget, bar)
        if has_arrived and self._near_for < _MOVES_NEAR:
            end = self._descent.point
            has_arrived = not has_faded_out(self._objective, self._start.to(end), end)
        left = max(self._excess, 0) / self._first_excess if self._first_excess > 0 else 0.0
        return Distance(self._length, has_arrived, self._passes, left if self._has_floor else None)

    def _advance(self, budget: int, bar: tqdm) -> bool:
        """Descend until the budget or the precision runs out. Returns whether it has arrived."""
        descent = self._descent
        is_wide = descent.point.dtype == torch.float64
        level = resolution(descent.point) * self._size
        for has_moved in islice(descent, budget - self._passes):
            self._passes += 1
            bar.update()
            self._watch(1 / _TYPICAL_PASSES)
            if has_moved:
                self._note_move()
            # A level loss needs no floor, so this also serves a model that cannot fit its data.
            is_level = descent.gradient.norm() <= level * descent.sharpest
            if is_level or self._excess <= epsilon(descent.point) * abs(descent.value):
                return is_wide
            if self._near_for >= _MOVES_NEAR:
                return True
        return is_wide and not descent.gradient.any()

    def _note_move(self) -> None:
        descent, self._excess = self._descent, self._latest_excess
        displacement = descent.point - self._start
        self._length = length = displacement.norm().item()
        # On a parabola, the way that is left is twice the excess over the slope.
        slope = min(descent.slope, descent.gradient.norm().item())
        rest = 2 * max(self._excess, 0) / slope if slope > 0 else math.inf
        is_near = is_short(rest, (displacement @ descent.heading).item(), length, self._rtol)
        is_low = self._excess <= _EXCESS_LEFT * self._first_excess
        self._near_for = self._near_for + 1 if is_near and is_low else 0


def _after_steps(
    search: DampedSearch,
    objective: ObjectiveSpec,
    x: Tensor,
    rtol: float,
    budget: int,
    watch: Watch,
) -> Distance:
    """What Gauss-Newton steps found. If they did not arrive, L-BFGS starts again from ``x``."""
    steps = search.steps
    found = Distance(search.length, search.has_arrived, steps, search.excess_left)
    if found.converged or steps == budget:
        return found
    other = _DistanceSearch(objective, x, True, rtol, watch).run(budget - steps)
    # Steps that got lower and much further have found a flat direction that L-BFGS has missed.
    is_lower = search.excess_left < (other.excess_left or 0.0)
    if is_lower and (not other.converged or found.value > _MUCH_FURTHER * other.value):
        return replace(found, iterations=steps + other.iterations)
    return replace(other, iterations=steps + other.iterations)


def _is_worth_gathering(objective: ObjectiveSpec, x: Tensor) -> bool:
    """Whether the outputs on all ranks are few enough for Gauss-Newton steps, which need one."""
    outputs = list[int]()
    with objective.at(x) as loss:
        if not (_has_known_floor(loss) and loss.holds_everywhere(is_modelled)):
            return False
        loss.visit(lambda batch: outputs.extend(each.numel() for each in batch.outputs))
    return objective.ranks.total(sum(outputs)) <= _MOST_GATHERED


def _on_first_rank(
    objective: ObjectiveSpec, x: Tensor, rtol: float, budget: int, watch: Watch
) -> Distance:
    """The other ranks only ``watch``. Rank 0 sends them each share, and at last the distance."""
    ranks, whole = objective.ranks, objective.gathered()
    if ranks.index == 0:
        return ranks.first(
            descent_distance(whole, x, rtol, budget, lambda s: watch(ranks.first(s)))
        )
    while isinstance(sent := ranks.gather(None)[0], float):
        watch(sent)
    return cast(Distance, sent)


def descent_distance(
    objective: ObjectiveSpec, x: Tensor, rtol: float, budget: int, watch: Watch = lambda share: None
) -> Distance:
    """By a descent of at most ``budget`` passes over the data, or Gauss-Newton steps."""
    if objective.ranks.size > 1 and _is_worth_gathering(objective, x):
        return _on_first_rank(objective, x, rtol, budget, watch)

    def after_step() -> None:
        bar.update()
        watch(1 / TYPICAL_STEPS)

    objective, search = (
        merged(objective, x),
        DampedSearch(x, rtol, _EXCESS_LEFT, budget, after_step),
    )
    with progress("distance", unit=" steps") as bar:
        with objective.at(x.clone()) as loss:
            has_floor = _has_known_floor(loss)
            descends = has_floor or len(x) > DENSE_HESSIAN or not _has_hessian(loss)
            takes_steps = has_floor and search.start(loss)
        if takes_steps:
            search.finish(objective)
    if takes_steps:
        return _after_steps(search, objective, x, rtol, budget, watch)
    if descends:
        return _DistanceSearch(objective, x, has_floor, rtol, watch).run(budget)
    # Without a floor it is hard to tell when a descent has arrived. The flow can, at a price.
    objective = objective.gathered()
    x = objective.widest(x)
    report = partial(watch, 1 / _TYPICAL_FLOW_STEPS)
    end = gradient_flow(objective, x, math.inf, _FLOW_SHARE * rtol, budget, after_step=report)
    has_arrived = end.is_finished and not has_faded_out(objective, x, end.point)
    return Distance((end.point - x).norm().item(), has_arrived, end.steps)


def linear_distance(
    objective: ObjectiveSpec, x: Tensor, rtol: float, budget: int, watch: Watch = lambda share: None
) -> Distance:
    """``‖G⁺ ∇L‖``, in float64: in float32 the flat directions are lost to rounding."""
    x = objective.widest(x)
    with merged(objective, x).at(x) as loss, progress("distance", budget) as bar:
        if not (
            _has_known_floor(loss) and _has_hessian(loss) and loss.holds_everywhere(_is_curved)
        ):
            raise AssumptionError(
                'method="linear" needs a loss made of known losses alone, which are curved at '
                'their minimum, and a model with second derivatives. Use method="descent".'
            )
        solver, spent = ConjugateGradients(gauss_newton(loss), loss.gradient()), 0
        rounding = torch.finfo(torch.float64).eps * (1 + x.norm().item())

        def is_accurate() -> bool:
            share = max(rtol * solver.solution.norm() / _LARGEST_CONDITION, rounding)
            return bool(solver.residual.norm() <= share * solver.largest)

        for _ in islice(solver, budget):
            spent += 1
            bar.update()
            watch(1 / _TYPICAL_PASSES)
            if is_accurate():
                break
    return Distance(solver.solution.norm().item(), is_accurate(), spent)


DISTANCES = {"descent": descent_distance, "linear": linear_distance}
