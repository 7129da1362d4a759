"""The monitor of the distance to the manifold."""

from typing import Any

import torch

from ..curvature.evaluation import Evaluation
from ..curvature.objective import Objective, unwrap
from ..diffusion.landscape import AssumptionError
from ..diffusion.manifold import Manifold
from ..support.checks import count, positive
from .monitor import Monitor


class ManifoldDistanceMonitor(Monitor):
    """Logs ``manifold/distance`` and ``manifold/excess_loss``, the loss above its floor.

    Where ``manifold/distance_converged`` is 0, the distance is a lower bound. ``rtol`` and
    ``max_iterations`` are those of ``Manifold.distance``. By default there are up to 100, and fewer
    for a large model. The other arguments, which all monitors share, are ``data``, ``loss_fn``,
    ``noise``, ``prefix`` and ``examples``.
    """

    keys = ("manifold/distance", "manifold/excess_loss")

    def __init__(
        self,
        every_n_steps: int | None = None,
        *,
        rtol: float = 0.01,
        max_iterations: int | None = None,
        **kwargs: Any,
    ) -> None:
        super().__init__(every_n_steps, **kwargs)
        self._rtol = positive("rtol", rtol)
        self._budget = None if max_iterations is None else count("max_iterations", max_iterations)

    def _measure(self, trainer: Any, objective: Objective) -> dict[str, float]:
        metrics, loss = {}, unwrap(objective)
        with loss.at(objective.point()) as session:
            if session.holds_everywhere(lambda batch: batch.is_plain_sum):
                excess = session.mean(_excess, session.x.new_zeros(()))
                metrics["manifold/excess_loss"] = excess.item()
        budget = self._budget or self._affordable(passes_each=1, least=10, most=100)
        try:
            distance = Manifold(objective).distance(rtol=self._rtol, max_iterations=budget)
        except AssumptionError as error:
            if loss.ranks.size > 1:
                raise  # another rank may not have met it
            self._warn_once(
                "undefined", f"the distance is undefined, and training goes on. {error}"
            )
            return metrics
        metrics["manifold/distance"] = distance.value
        return metrics | {"manifold/distance_converged": float(distance.converged)}


def _excess(batch: Evaluation) -> torch.Tensor:
    return torch.stack([(part.scale * part.call.excess()).sum() for part in batch.parts]).sum()
