"""The manifold of minimisers of an objective."""

import math
from dataclasses import dataclass

import torch
from torch import Tensor

from ..curvature import top_eigenvalues
from ..objective import (
    Objective,
    ObjectiveSpec,
    merged,
    own_noise,
    plain_spec_of,
    spec_of,
)
from ..support.validation import non_negative, one_of, tolerance, work_limit
from .distance import DISTANCES, Distance
from .errors import AssumptionError
from .flow import gradient_flow
from .frame import Frame
from .geometry import PROJECTION_RTOL, Geometry, on_manifold_slack
from .second_derivative import compensation, mixed_and_regularization

_ASYMMETRY = 1e-5  # what rounding leaves in a product σ σᵀ that was formed in float32
_ZERO_VARIANCE = 1e-14  # against the largest: the rounding of eigenvalues in float64
_STABILITY_RTOL = 1e-6


@dataclass(frozen=True)
class Diagnosis:
    """Whether the theory's assumptions hold at a point. It is true if ``problems`` is empty.

    Attributes:
        problems: What was found to be wrong, in words.
        rank: The rank of the Hessian: the number of directions that lead off the manifold.
        spectral_gap: The smallest eigenvalue within that rank.
        max_stable_lr: ``2 / λmax``, for SGD without momentum.

    ``rank`` and ``spectral_gap`` are ``None`` off the manifold, and for very large problems.
    """

    problems: tuple[str, ...]
    rank: int | None
    spectral_gap: float | None
    max_stable_lr: float

    def __bool__(self) -> bool:
        return not self.problems


class Manifold:
    """The minimisers of an objective, and the map ``Φ`` from a point to where gradient flow ends.

    The methods work in float64 where they need to, and answer in the dtype of the input.

    Args:
        objective: The loss. For a run with label noise, pass ``objective.under(noise)``.

    >>> circle = Objective.from_function(lambda x: (x @ x - 1) ** 2, torch.tensor([3.0, 4.0]))
    >>> Manifold(circle).project()
    tensor([0.6000, 0.8000])
    """

    @property
    def _objective(self) -> ObjectiveSpec:
        return spec_of(self._public)

    def __init__(self, objective: Objective) -> None:
        plain_spec_of(objective)
        self._public = objective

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
        x, duration = self._objective.checked_point(x), non_negative("duration", duration)
        rtol, max_steps = tolerance("rtol", rtol), work_limit("max_steps", max_steps)
        objective = self._objective.gathered()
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
        x = self._objective.checked_point(x)
        rtol, max_steps = tolerance("rtol", rtol), work_limit("max_steps", max_steps)
        return Geometry(self._objective, x).limit(rtol, max_steps).to(x.dtype)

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
            max_iterations: The most passes over the data. Running out gives ``converged=False``.
            method: ``"descent"`` minimises the loss from ``x``, and reports how far that went.
                ``"linear"`` gives the length of one Gauss-Newton step, which is right only very
                near the manifold. In mid-run it can be many times too large.
        """
        x, measure = (
            self._objective.checked_point(x),
            DISTANCES[one_of("method", method, DISTANCES)],
        )
        rtol, budget = tolerance("rtol", rtol), work_limit("max_iterations", max_iterations)
        with self._objective.ranks.together():
            return measure(self._objective, x, rtol, budget)

    def _frame(self, x: Tensor, must_be_smooth: bool) -> Frame:
        geometry = Geometry(self._objective, x)
        if must_be_smooth:
            geometry.derivatives.require_smooth()
        return geometry.frame_on_manifold(geometry.start, on_manifold_slack(x))

    @torch.inference_mode(False)
    def tangent(self, v: Tensor, x: Tensor | None = None) -> Tensor:
        """``∂Φ(x) v``: the part of a vector that lies along the manifold.

        Args:
            v: The flat vector.
            x: A point on the manifold, as from ``project``; by default the model's parameters.
        """
        x, v = self._objective.checked_point(x), self._objective.checked_vector("v", v)
        frame = self._frame(x, must_be_smooth=False)
        return frame.tangent(v.to(frame.x)[None, None])[0, 0].to(x.dtype)

    @torch.inference_mode(False)
    def second_derivative(self, covariance: Tensor, x: Tensor | None = None) -> Tensor:
        """``∂²Φ(x)[Σ]``: twice the mean shift of ``Φ`` under small noise of covariance ``Σ``.

        Args:
            covariance: ``Σ``, a symmetric ``(D, D)`` matrix.
            x: A point on the manifold, as from ``project``; by default the model's parameters.
        """
        x = self._objective.checked_point(x)
        if not isinstance(covariance, Tensor) or covariance.shape != (len(x), len(x)):
            found = tuple(covariance.shape) if isinstance(covariance, Tensor) else type(covariance)
            raise ValueError(
                f"covariance must have the shape {(len(x), len(x))}, got {found}. For a factor σ, "
                "pass σ @ σ.T, or use LimitingDiffusion with CovarianceNoise."
            )
        asymmetry = (covariance - covariance.T).abs().max().item()
        if not asymmetry <= _ASYMMETRY * covariance.abs().max().item():
            raise ValueError(
                f"covariance must be finite and symmetric, but differs from its transpose by "
                f"{asymmetry:.3g}. Pass (covariance + covariance.T) / 2."
            )
        frame = self._frame(x, must_be_smooth=True)
        weights, axes = torch.linalg.eigh(covariance.detach().to(frame.x))
        kept = weights.abs() > _ZERO_VARIANCE * weights.abs().max()
        total = torch.zeros_like(frame.x)
        for sign in (1, -1):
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
        x, problems, rank, gap = self._objective.checked_point(x), [], None, None
        wide = self._objective.widest(x)
        top = top_eigenvalues(self._public, wide, rtol=_STABILITY_RTOL, seed=0).values.item()
        try:
            geometry = Geometry(self._objective, wide)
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
        return Diagnosis(tuple(problems), rank, gap, 2 / top if top > 0 else math.inf)
