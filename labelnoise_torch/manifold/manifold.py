"""The manifold of minimisers of an objective."""

import math
import re
from dataclasses import dataclass

import torch
from torch import Tensor

from ..curvature import top_eigenvalues
from ..objective import Objective, merged, objective_of, own_noise, plain_spec_of, spec_of
from ..support.rounding import SAME_VALUE
from ..support.validation import non_negative, one_of, tolerance, work_limit
from .assumptions import AssumptionError
from .distance import DISTANCES, Distance
from .flow import gradient_flow
from .frame import compensation, mixed_and_regularization
from .geometry import PROJECTION_RTOL, Geometry, on_manifold_slack

_ZERO_VARIANCE = 1e-14  # against the largest: the rounding of eigenvalues in float64
_STABILITY_RTOL = 1e-6  # of the top eigenvalue, behind max_stable_lr


@dataclass(frozen=True)
class Diagnosis:
    """Whether the theory's assumptions hold at a point. It is true if ``problems`` is empty.

    Attributes:
        problems: What was found to be wrong, in words.
        rank: The rank of the Hessian: the number of directions that lead off the manifold.
        spectral_gap: The smallest eigenvalue within that rank.
        max_stable_lr: ``2 / λmax``, for SGD without momentum.

    ``rank`` and ``spectral_gap`` are ``None`` off the manifold, and for very large problems.

    >>> circle = Objective.from_function(lambda x: (x @ x - 1) ** 2, torch.tensor([0.0, 1.0]))
    >>> Manifold(circle).diagnose()
    the assumptions hold: rank 1, spectral gap 8, stable below lr 0.25
    >>> Manifold(circle).diagnose(torch.tensor([0.0, 2.0]))
    the assumptions do NOT hold: The point is off the manifold (see .problems)
    """

    problems: tuple[str, ...]
    rank: int | None
    spectral_gap: float | None
    max_stable_lr: float

    def __bool__(self) -> bool:
        return not self.problems

    def __repr__(self) -> str:
        if self.problems:
            first = re.split(r"[:.] ", self.problems[0])[0]
            others = f", and {len(self.problems) - 1} more" if len(self.problems) > 1 else ""
            return f"the assumptions do NOT hold: {first}{others} (see .problems)"
        found = f"stable below lr {self.max_stable_lr:.4g}"
        if self.rank is not None:
            found = f"rank {self.rank}, spectral gap {self.spectral_gap:.4g}, {found}"
        return f"the assumptions hold: {found}"


class Manifold:
    """The minimisers of an objective, and the map ``Φ`` from a point to where gradient flow ends.

    The methods work in float64 where they need to, and answer in the dtype of the input.

    Args:
        objective: The loss. For a run with label noise, pass ``objective.under(noise)``.

    >>> circle = Objective.from_function(lambda x: (x @ x - 1) ** 2, torch.tensor([0.63, 0.84]))
    >>> manifold = Manifold(circle)
    >>> x = manifold.project(rtol=1e-3)
    >>> x
    tensor([0.6000, 0.8000])
    >>> manifold.tangent(torch.tensor([1.0, 0.0]), x)
    tensor([ 0.6400, -0.4800])
    >>> manifold.second_derivative(torch.eye(2), x)
    tensor([-0.6000, -0.8000])
    """

    def __init__(self, objective: Objective) -> None:
        plain_spec_of(objective)  # which refuses anything else
        self._objective = objective

    def flow(
        self, duration: float, x: Tensor | None = None, *, rtol: float = 1e-7, max_steps: int = 2000
    ) -> Tensor:
        """Where gradient flow, ``dx/dt = −∇L``, is after some time.

        Args:
            duration: The time, which for gradient descent is the sum of the learning rates.
            x: The start; by default the model's parameters.
            rtol: The error allowed in each step, against the distance moved.
            max_steps: The most steps of the integrator. Running out raises ``AssumptionError``.
        """
        objective = spec_of(self._objective)
        x, duration = objective.checked_point(x), non_negative("duration", duration)
        rtol, max_steps = tolerance("rtol", rtol), work_limit("max_steps", max_steps)
        objective = objective.gathered()
        wide = objective.widest(x)
        end = gradient_flow(merged(objective, wide), wide, duration, rtol, max_steps)
        if not end.is_finished:
            raise AssumptionError(
                f"Gradient flow took {max_steps} steps and is not there yet: {end.description}. "
                "Raise max_steps or rtol."
            )
        return end.point.to(x.dtype)

    @torch.inference_mode(False)
    def project(
        self, x: Tensor | None = None, *, rtol: float = PROJECTION_RTOL, max_steps: int = 2000
    ) -> Tensor:
        """``Φ(x)``: where gradient flow ends, which need not be the nearest minimiser.

        Args:
            x: The start; by default the model's parameters.
            rtol: The error allowed in each step, against the distance moved.
            max_steps: The most steps of the integrator. Running out raises ``AssumptionError``.
        """
        objective = spec_of(self._objective)
        x = objective.checked_point(x)
        rtol, max_steps = tolerance("rtol", rtol), work_limit("max_steps", max_steps)
        return Geometry(objective, x).limit(rtol, max_steps).to(x.dtype)

    def distance(
        self,
        x: Tensor | None = None,
        *,
        rtol: float = 0.01,
        max_iterations: int = 500,
        method: str = "descent",
    ) -> Distance:
        """An estimate of the distance to the manifold, ``‖x − Φ(x)‖``.

        Args:
            x: The point; by default the model's parameters.
            rtol: Stop once the rest of the way would change the value by less than this share.
                The descent also strays a little from gradient flow, mostly by a few percent.
            max_iterations: The most passes over the data, where a Gauss-Newton step counts as one.
                Running out gives ``converged=False``.
            method: ``"descent"`` minimises the loss from ``x``, and reports how far that went.
                ``"linear"`` gives the length of one Gauss-Newton step, which is right only very
                near the manifold. In mid-run it can be many times too large.
        """
        objective = spec_of(self._objective)
        x, measure = objective.checked_point(x), DISTANCES[one_of("method", method, DISTANCES)]
        rtol, budget = tolerance("rtol", rtol), work_limit("max_iterations", max_iterations)
        with objective.ranks.together():
            return measure(objective, x, rtol, budget)

    @torch.inference_mode(False)
    def tangent(self, v: Tensor, x: Tensor | None = None) -> Tensor:
        """``∂Φ(x) v``: the part of a vector that lies along the manifold.

        Args:
            v: The flat vector.
            x: A point on the manifold, as from ``project``; by default the model's parameters.
        """
        objective = spec_of(self._objective)
        x, v = objective.checked_point(x), objective.checked_vector("v", v)
        geometry = Geometry(objective, x)
        frame = geometry.frame_on_manifold(geometry.start, on_manifold_slack(x))
        return frame.tangent(v.to(frame.x)[None, None])[0, 0].to(x.dtype)

    @torch.inference_mode(False)
    def second_derivative(self, covariance: Tensor, x: Tensor | None = None) -> Tensor:
        """``∂²Φ(x)[Σ]``: twice the mean shift of ``Φ`` under small noise of covariance ``Σ``.

        Args:
            covariance: ``Σ``, a symmetric ``(D, D)`` matrix.
            x: A point on the manifold, as from ``project``; by default the model's parameters.
        """
        objective = spec_of(self._objective)
        x = objective.checked_point(x)
        _check_covariance(covariance, len(x))
        geometry = Geometry(objective, x)
        geometry.derivatives.require_smooth()
        frame = geometry.frame_on_manifold(geometry.start, on_manifold_slack(x))
        weights, axes = torch.linalg.eigh(covariance.detach().to(frame.x))
        kept = weights.abs() > _ZERO_VARIANCE * weights.abs().max()
        total = torch.zeros_like(frame.x)
        for sign in (1, -1):  # Σ is a difference of two sums of outer products
            chosen = kept & (sign * weights > 0)
            if chosen.any():
                rows = (axes[:, chosen] * weights[chosen].abs().sqrt()).T[None]
                normal = compensation(frame, frame.tangent(rows))
                total += sign * sum(mixed_and_regularization(frame, rows), normal)
        return 2 * total[0].to(x.dtype)

    @torch.inference_mode(False)
    def diagnose(self, x: Tensor | None = None) -> Diagnosis:
        """Whether the assumptions of the theory hold. Nothing is raised if they do not.

        Args:
            x: The point; by default the model's parameters.
        """
        objective = spec_of(self._objective)
        x, problems, rank, gap = objective.checked_point(x), [], None, None
        wide = objective.widest(x)
        top = top_eigenvalues(objective_of(objective), wide, rtol=_STABILITY_RTOL, seed=0)
        largest = top.values.item()
        try:
            geometry = Geometry(objective, wide)
            if noise := own_noise(geometry.objective, wide):
                problems.append(noise)
            try:
                geometry.derivatives.require_smooth()
            except AssumptionError as error:
                problems.append(str(error))
            frame = geometry.frame_on_manifold(wide, on_manifold_slack(x))
            if frame.has_cheap_eigenvalues:
                rank, gap = frame.eigenvalues.shape[1], frame.eigenvalues[0, -1].item()
        except (AssumptionError, MemoryError) as error:
            problems.append(str(error))
        return Diagnosis(tuple(problems), rank, gap, 2 / largest if largest > 0 else math.inf)


def _check_covariance(covariance: Tensor, size: int) -> None:
    if not isinstance(covariance, Tensor) or covariance.shape != (size, size):
        found = tuple(covariance.shape) if isinstance(covariance, Tensor) else type(covariance)
        raise ValueError(
            f"covariance must have the shape {(size, size)}, got {found}. For a factor σ, "
            "pass σ @ σ.T, or use LimitingDiffusion with CovarianceNoise."
        )
    asymmetry = (covariance - covariance.T).abs().max().item()
    if not asymmetry <= SAME_VALUE * covariance.abs().max().item():
        raise ValueError(
            f"covariance must be finite and symmetric, but differs from its transpose by "
            f"{asymmetry:.3g}. Pass (covariance + covariance.T) / 2."
        )
