"""Carry predicted points through the steps that a real run has taken."""

from dataclasses import dataclass

import torch
from torch import Tensor

from ..diffusion.limit import LimitingDiffusion
from ..manifold.errors import AssumptionError
from ..manifold.geometry import Geometry
from ..noise import CovarianceNoise, LabelNoise, Noise
from ..objective.batch_loss import BatchLoss
from ..objective.batches import batch_size
from ..objective.objective import Objective
from ..optim.run import NoisyRun
from ..support.randomness import mix


@dataclass
class Stretch:
    """Steps with one noise and much the same weight decay for each unit of slow time."""

    noise: Noise | None
    decays: list[float]  # λ / η, for each parameter group
    time: float = 0.0
    time_per_example: float = 0.0  # Σ η² / B
    mean_decays: list[float] | None = None

    def admits(self, noise: Noise | None, decays: list[float]) -> bool:
        pairs = zip(self.decays, decays, strict=False)
        is_alike = len(decays) == len(self.decays) and all(abs(a - b) <= 0.1 * a for a, b in pairs)
        return noise == self.noise and is_alike

    def add(self, time: float, examples: int, decays: list[float]) -> None:
        self.time += time
        self.time_per_example += time / examples
        pairs = zip(self.mean_decays or decays, decays, strict=True)
        self.mean_decays = [mean + (new - mean) * time / self.time for mean, new in pairs]


def advance(
    objective: Objective,
    run: NoisyRun,
    points: Tensor,
    stretch: Stretch,
    paths: int,
    rtol: float,
    seed: int,
) -> Tensor:
    """The rows of ``points`` after ``stretch``. Tangent noise splits one point into ``paths``."""
    decays = _decays(objective, run, stretch, points)
    if stretch.noise is None and not decays.any():
        return points
    with objective._at(points[0]) as loss:
        share = loss.mean(lambda b: points.new_tensor(_rows_per_term(b)), points.new_zeros(()))
    diffusion = LimitingDiffusion(
        objective,
        stretch.noise,
        batch_size=round(stretch.time / stretch.time_per_example / share.item(), 4),
        extra_drift=(lambda x: -decays * x) if decays.any() else None,
    )
    is_flow = stretch.noise is None or isinstance(stretch.noise, LabelNoise)
    ends = []
    for place, point in enumerate(points):
        trajectory = diffusion.simulate(
            [stretch.time],
            point,
            paths=1 if is_flow or len(points) > 1 else paths,
            rtol=rtol if is_flow else None,
            seed=mix(seed, place),
        )
        if reason := next(filter(None, trajectory.exit_reason), None):
            raise AssumptionError(f"The prediction has ended: {reason}.")
        ends.append(trajectory.points[:, 0])
    return torch.cat(ends)


def require_predictable(objective: Objective, run: NoisyRun, noise: Noise | None) -> None:
    """Raise for a model or an optimizer that no amount of data would make predictable."""
    _require_same_parameters(objective, run, noise)
    Geometry(objective, objective.point()).derivatives.require_smooth()


def _rows_per_term(batch: BatchLoss) -> float:
    """A language model's batch size counts tokens."""
    return batch_size(batch.batch) / (batch.convex_calls[0].examples if batch.convex_calls else 1)


def _require_same_parameters(objective: Objective, run: NoisyRun, noise: Noise | None) -> None:
    parameters = objective._state.parameters
    if not set(map(id, parameters)) <= set(map(id, run.trainable())):
        raise AssumptionError("Some trainable parameters are not in the optimizer. Freeze them.")
    is_reordered = list(map(id, run.trainable())) != list(map(id, parameters))
    if is_reordered and isinstance(noise, CovarianceNoise):
        raise AssumptionError(
            "CovarianceNoise needs the optimizer's parameters in the order of parameters()."
        )


def _decays(objective: Objective, run: NoisyRun, stretch: Stretch, like: Tensor) -> Tensor:
    """``λ / η`` for each entry of a point."""
    _require_same_parameters(objective, run, stretch.noise)
    parameters = objective._state.parameters
    pairs = zip(run.inner.param_groups, stretch.mean_decays or stretch.decays, strict=False)
    decay_of = {id(p): decay for group, decay in pairs for p in group["params"]}
    return torch.cat([like.new_full((p.numel(),), decay_of[id(p)]) for p in parameters])
