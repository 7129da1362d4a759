"""The monitor of the distance to the manifold.

The distance grows with the sample, and a descent that is cut short says nothing of it. So the first
point looks for the largest sample on which the descent arrives in time, and that one is kept.
"""

import math
from dataclasses import dataclass
from typing import Any, NamedTuple

from ..manifold import DISTANCES, AssumptionError, Distance, NoMinimiserError
from ..objective import BatchLoss, ObjectiveSpec
from ..stored.monitors import upgraded_distance_state
from ..support.validation import one_of, tolerance, work_limit
from .monitor import MeasureContext, Monitor
from .pool import Subset
from .schedule import Grant, OutOfTimeError, Watch

_KEY, _CONVERGED = "manifold/distance", "manifold/distance_converged"
# The sizes between which the sample is chosen. On more, a descent is far slower and strays further.
_MOST_EXAMPLES, _FEWEST_EXAMPLES, _FEWEST_ON_A_RANK = 128, 8, 4
_MOST_ITERATIONS = 2000  # the clock ends most searches long before
_USUAL_PASSES = 100
_MARGIN = 1.5  # a later descent may take this many times as long as the first


class _Outcome(NamedTuple):
    metrics: dict[str, float]
    seconds: float  # that the descent took, or would have


@dataclass(eq=False, repr=False, kw_only=True)
class ManifoldDistanceMonitor(Monitor):
    """Logs ``manifold/distance``, and ``manifold/excess_loss``: the loss above its floor.

    The distance is how far the weights move when the loss on a fixed sample is minimised from where
    they are. It grows with that sample, whose size is ``manifold/examples``. A descent that has not
    arrived logs no distance, and 0 for ``manifold/distance_converged``.

    >>> import torch, labelnoise_torch as ln
    >>> model, data = torch.nn.Linear(1, 1, bias=False), (torch.ones(2, 1), torch.ones(2, 1))
    >>> _ = torch.nn.init.constant_(model.weight, 3.0)  # the minimiser is at 1
    >>> monitor = ln.ManifoldDistanceMonitor()
    >>> tracker = ln.Tracker(model, [monitor], data=data, criterion=torch.nn.MSELoss())
    >>> round(tracker.measure()["manifold/distance"], 1)
    2.0

    Args:
        rtol: Stop once the rest of the way would change the distance by less than this share.
        max_iterations: The most steps of the descent, however long they take. By default the clock
            limits it.
        method: ``"descent"``, or ``"linear"`` for the length of one Gauss-Newton step, which is
            right only very near the manifold.
    """

    rtol: float = 0.01
    max_iterations: int | None = None
    method: str = "descent"

    keys = (
        _KEY,
        _CONVERGED,
        "manifold/distance_excess_left",
        "manifold/examples",
        "manifold/excess_loss",
    )
    time_share, fewest_points, least_steps = 0.035, 3, 12
    costlier, state_format = "max_iterations=", 2

    def __post_init__(self) -> None:
        super().__post_init__()
        self.rtol = tolerance("rtol", self.rtol)
        self.method = one_of("method", self.method, DISTANCES)
        if self.max_iterations is not None:
            self.max_iterations = work_limit("max_iterations", self.max_iterations)

    def reset_state(self) -> None:
        super().reset_state()
        self._size: int | None = None  # of the sample, once a distance has been logged on it
        self._size_to_try: int | None = None

    def measure(self, context: MeasureContext) -> dict[str, float]:
        pool, grant = context.pool, context.grant()
        if pool.is_given:
            subset = pool.whole()
            if self.max_iterations or self.can_try(context, subset, _USUAL_PASSES):
                return self._try(context, subset, self._limit(grant.utmost), grant).metrics
            return {}
        fewest = max(_FEWEST_EXAMPLES, _FEWEST_ON_A_RANK * pool.ranks.size)
        largest = min(pool.affordable_examples, _MOST_EXAMPLES, pool.examples)
        size = self.examples or self._size or self._size_to_try or largest
        is_fixed = bool(self.examples or self._size or self.max_iterations)
        while True:
            subset = pool.subset(size, may_split=not self.examples)
            is_uncut = subset.examples > size + pool.ranks.size
            is_final, start = is_fixed or size <= fewest or is_uncut, grant.spent()
            # A sample is chosen so that each of the fewest points can afford it, with a margin.
            limit = (
                grant.utmost if is_final else min(start + grant.stretched / _MARGIN, grant.utmost)
            )
            metrics, seconds = self._try(context, subset, self._limit(limit), grant, is_final)
            if is_final or metrics.get(_CONVERGED, True):
                break
            # The time grows at least as fast as the sample.
            fitting = min(size * (limit - start) / max(seconds, 1e-9), size - 1)
            size = self._size_to_try = max(2 ** int(math.log2(max(fitting, 1))), fewest)
        if _KEY in metrics and (pool.may_keep or size < pool.examples):
            self._size = size
        return metrics

    def _limit(self, seconds: float) -> float:
        return math.inf if self.max_iterations else seconds

    def _try(
        self,
        context: MeasureContext,
        subset: Subset,
        limit: float,
        grant: Grant,
        is_final: bool = True,
    ) -> _Outcome:
        """One descent, which has to end by the time that the ``grant`` has spent ``limit``."""
        objective, start = subset.objective, grant.spent()
        metrics = {"manifold/examples": float(subset.examples), **_excess(objective)}
        x, iterations = objective.checked_point(None), self.max_iterations or _MOST_ITERATIONS
        try:
            found = DISTANCES[self.method](objective, x, self.rtol, iterations, Watch(grant, limit))
        except AssumptionError as error:
            self._say_undefined(context, error)
            found = None
        except OutOfTimeError as error:
            self.account.needed = error.seconds
            if is_final:
                reason = f"the descent on {subset.examples} examples has no time to arrive"
                self.leave_out(context.run, context.step, _KEY, error.seconds, reason)
            return _Outcome(metrics | {_CONVERGED: 0.0}, error.seconds)
        seconds = self.account.needed = grant.spent() - start
        if found is not None:
            metrics[_CONVERGED] = float(found.converged)
            if found.excess_left is not None:
                metrics["manifold/distance_excess_left"] = found.excess_left
            if found.converged:
                metrics[_KEY] = found.value
            elif is_final:
                self._say_unconverged(context, subset, found)
        return _Outcome(metrics, seconds)

    def _say_undefined(self, context: MeasureContext, error: AssumptionError) -> None:
        cause = str(error)
        if isinstance(error, NoMinimiserError):
            cause = (
                "The loss has no finite minimiser: cross-entropy on hard labels falls for ever as "
                f"the logits grow. For a distance, {context.run.advice_for_a_minimiser}."
            )
        self.warn_once("undefined", f"the distance is undefined, and training goes on. {cause}")

    def _say_unconverged(self, context: MeasureContext, subset: Subset, found: Distance) -> None:
        if self.is_first_warning("unconverged"):
            context.run.notify(
                f"{self.prefix}{_KEY} is left out at step {context.step}, and wherever this "
                f"recurs: the descent on {subset.examples} examples has not arrived after "
                f"{found.iterations} iterations. Raise max_iterations=, or lower examples=."
            )

    def state_dict(self) -> dict[str, Any]:
        return {**super().state_dict(), "examples": self._size}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        state = upgraded_distance_state(state)
        super().load_state_dict(state)
        self._size = state["examples"]


def _excess(objective: ObjectiveSpec) -> dict[str, float]:
    with objective.at(objective.point()) as loss:
        if not loss.holds_everywhere(lambda batch: batch.is_plain_sum and batch.has_floor):
            return {}
        return {"manifold/excess_loss": loss.mean(BatchLoss.excess, loss.x.new_zeros(())).item()}
