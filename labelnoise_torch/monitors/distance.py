"""The monitor of the distance to the manifold."""

from typing import Any

from ..linalg.lbfgs import memory_size
from ..manifold import DISTANCES, AssumptionError, Manifold
from ..objective import BatchLoss, ObjectiveSpec, objective_of
from ..support.validation import one_of, tolerance, work_limit
from .monitor import LossFunction, Monitor, NoiseChoice, Occasion, with_shared_arguments

# What an iteration of the descent spends on each step that it remembers.
_VECTORS_FOR_EACH_STEP = 0.6
# In a run that is worth no more gradients of the sample than this, the trace needs all the time
# for its fewest points. Of what a run has beyond that, one distance may take this share.
_TIGHT_RUN, _SPARE_SHARE = 2500, 0.03


@with_shared_arguments
class ManifoldDistanceMonitor(Monitor):
    """Logs ``manifold/distance``, and ``manifold/excess_loss``: the loss above its floor.

    The distance is how far the weights move when the loss is minimised from where they are. Where
    ``manifold/distance_converged`` is 0, the budget ran out on the way, and
    ``manifold/distance_excess_left`` is the share of the excess loss that was left.

    Args:
        rtol: Stop once the rest of the way would change the distance by less than this share.
        max_iterations: The most passes over the sample. By default 500, or fewer where the run
            is short for its model.
        method: ``"descent"``, or ``"linear"`` for the length of one Gauss-Newton step, which is
            right only very near the manifold.
    """

    keys = (
        *(f"manifold/distance{end}" for end in ("", "_converged", "_excess_left")),
        "manifold/excess_loss",
    )
    _method = "descent"  # for a monitor that the first release pickled

    def __init__(
        self,
        every_n_steps: int | None = None,
        *,
        rtol: float = 0.01,
        max_iterations: int | None = None,
        method: str = "descent",
        data: Any = None,
        loss_fn: LossFunction | None = None,
        noise: NoiseChoice = "auto",
        prefix: str = "",
        examples: int | None = None,
        batch_statistics: bool = True,
    ) -> None:
        super().__init__(
            every_n_steps,
            data=data,
            loss_fn=loss_fn,
            noise=noise,
            prefix=prefix,
            examples=examples,
            batch_statistics=batch_statistics,
        )
        self._rtol, self._method = tolerance("rtol", rtol), one_of("method", method, DISTANCES)
        self._budget = (
            None if max_iterations is None else work_limit("max_iterations", max_iterations)
        )

    def _measure(self, occasion: Occasion, objective: ObjectiveSpec) -> dict[str, float]:
        metrics = {}
        with objective.at(objective.point()) as loss:
            if loss.holds_everywhere(lambda batch: batch.is_plain_sum and batch.has_floor):
                excess = loss.mean(BatchLoss.excess, loss.x.new_zeros(()))
                metrics["manifold/excess_loss"] = excess.item()
        prepared, remembered = occasion.prepared, memory_size(len(loss.x))
        each = 1 + _VECTORS_FOR_EACH_STEP * remembered * prepared.passes / prepared.vectors
        spare = _SPARE_SHARE * (prepared.passes - _TIGHT_RUN) / each
        affordable = min(self._affordable(occasion, each, 10, 500), max(int(spare), 10))
        budget = self._budget or affordable
        try:
            distance = Manifold(objective_of(objective)).distance(
                rtol=self._rtol, max_iterations=budget, method=self._method
            )
        except AssumptionError as error:
            self._warn_once(
                "undefined", f"the distance is undefined, and training goes on. {error}"
            )
            return metrics
        metrics["manifold/distance"] = distance.value
        if distance.excess_left is not None:
            metrics["manifold/distance_excess_left"] = distance.excess_left
        return metrics | {"manifold/distance_converged": float(distance.converged)}
