"""The manifold of minimisers of an objective."""

import math

import torch
from torch import Tensor

from ..curvature.evaluation import Evaluation
from ..curvature.gauss_newton import gauss_newton
from ..curvature.hessian import has_second_derivative, hessian
from ..curvature.merging import merged
from ..curvature.objective import Objective, unwrap
from ..curvature.session import Session
from ..curvature.spectrum import largest_eigenpairs
from ..support.checks import count, non_negative, positive
from .flow import gradient_flow
from .frame import Frame
from .geometry import Diagnosis, Geometry
from .krylov import Distance, step_length
from .landscape import NO_MINIMISER, AssumptionError, widest
from .network import NetworkFrame

SOLVE_RTOL = 1e-8
_DIAGNOSED_OUTPUTS = 8000


def on_manifold_slack(x: Tensor) -> float:
    """How far off the manifold a given point may be, against ``1 + ‖x‖``."""
    return max(1e-5, 100 * torch.finfo(x.dtype).eps)


class Manifold:
    """The minimisers ``Γ`` of an objective, and the map ``Φ`` that gradient flow takes to them.

    All but ``distance`` work in float64 where they can, and answer in the dtype of the input.

    >>> circle = Objective.from_function(lambda x: (x @ x - 1) ** 2, torch.tensor([3.0, 4.0]))
    >>> Manifold(circle).project()
    tensor([0.6000, 0.8000])
    """

    def __init__(self, objective: Objective) -> None:
        self._loss = unwrap(objective)

    def flow(
        self, duration: float, x: Tensor | None = None, *, rtol: float = 1e-7, max_steps: int = 2000
    ) -> Tensor:
        """``φ(x, duration)``: gradient flow, on its own clock."""
        x, duration = self._loss.vector("x", x), non_negative("duration", duration)
        rtol, max_steps = positive("rtol", rtol), count("max_steps", max_steps)
        wide = widest(self._loss, x)
        end = gradient_flow(merged(self._loss, wide), wide, duration, rtol, max_steps)
        if not end.is_finished:
            raise AssumptionError(
                f"Gradient flow took {max_steps} steps and is not there yet: {end.description}. "
                "Raise max_steps or rtol."
            )
        return end.point.to(x.dtype)

    def project(
        self, x: Tensor | None = None, *, rtol: float = 1e-7, max_steps: int = 2000
    ) -> Tensor:
        """``Φ(x)``: the limit of gradient flow, which is not the nearest minimiser."""
        x = self._loss.vector("x", x)
        rtol, max_steps = positive("rtol", rtol), count("max_steps", max_steps)
        wide = widest(self._loss, x)
        return Geometry(self._loss, wide, SOLVE_RTOL).limit(wide, rtol, max_steps).to(x.dtype)

    def distance(
        self, x: Tensor | None = None, *, rtol: float = 0.01, max_iterations: int = 500
    ) -> Distance:
        """The distance to the manifold, to first order: the Gauss-Newton step ``‖G⁺ ∇L‖``.

        For a loss of unknown form it is ``‖x − Φ(x)‖``, which costs far more.
        """
        x = self._loss.vector("x", x)
        rtol, budget = positive("rtol", rtol), count("max_iterations", max_iterations)
        with self._loss.at(x) as session:
            if session.holds_everywhere(lambda batch: _has_gauss_newton(session, batch)):
                gradient = session.mean(_gradient_towards_a_minimiser, session.x)
                return step_length(gauss_newton(session), gradient, rtol, budget)
        x = widest(self._loss, x)
        end = gradient_flow(merged(self._loss, x), x, math.inf, rtol / 100, budget)
        return Distance((end.point - x).norm().item(), end.is_finished, end.steps)

    def _frame(self, x: Tensor, must_be_smooth: bool) -> Frame:
        wide = widest(self._loss, x)
        geometry = Geometry(self._loss, wide, SOLVE_RTOL)
        if must_be_smooth:
            geometry.landscape.require_smooth()
        return geometry.frame_on_manifold(wide, on_manifold_slack(x))

    def tangent(self, v: Tensor, x: Tensor | None = None) -> Tensor:
        """``∂Φ(x) v``: the part of ``v`` along the manifold, at a point ``x`` on it."""
        x, v = self._loss.vector("x", x), self._loss.vector("v", v)
        frame = self._frame(x, must_be_smooth=False)
        return frame.tangent(v.to(frame.x)[None, None])[0, 0].to(x.dtype)

    def second_derivative(self, covariance: Tensor, x: Tensor | None = None) -> Tensor:
        """``∂²Φ(x)[Σ]``, for a symmetric ``(D, D)`` matrix, at a point ``x`` on the manifold."""
        x = self._loss.vector("x", x)
        if not isinstance(covariance, Tensor) or covariance.shape != (len(x), len(x)):
            found = tuple(covariance.shape) if isinstance(covariance, Tensor) else type(covariance)
            raise ValueError(
                f"covariance must have the shape {(len(x), len(x))}, got {found}. For a factor σ, "
                "pass σ @ σ.T, or use LimitingDiffusion with CovarianceNoise."
            )
        asymmetry = (covariance - covariance.T).abs().max().item()
        if not asymmetry <= 1e-5 * covariance.abs().max().item():
            raise ValueError(
                f"covariance must be finite and symmetric, but differs from its transpose by "
                f"{asymmetry:.3g}. Pass (covariance + covariance.T) / 2."
            )
        frame = self._frame(x, must_be_smooth=True)
        weights, axes = torch.linalg.eigh(covariance.detach().to(frame.x))
        kept = weights.abs() > 1e-14 * weights.abs().max()
        total = torch.zeros_like(frame.x)
        for sign in (1, -1):
            chosen = kept & (sign * weights > 0)
            if chosen.any():
                rows = (axes[:, chosen] * weights[chosen].abs().sqrt()).T[None]
                total += sign * sum(
                    frame.tangent_drifts(rows), frame.compensation(frame.tangent(rows))
                )
        return 2 * total[0].to(x.dtype)

    def diagnose(self, x: Tensor | None = None) -> Diagnosis:
        """Whether the assumptions of the theory hold at ``x``. Nothing is raised if they do not."""
        x = self._loss.vector("x", x)
        wide, problems, rank, gap = widest(self._loss, x), [], None, None
        with self._loss.at(wide) as session:
            top = largest_eigenpairs(hessian(session), wide, 1, 1e-6, 300, 0).values.item()
        try:
            geometry = Geometry(self._loss, wide, SOLVE_RTOL)
            try:
                geometry.landscape.require_smooth()
            except AssumptionError as error:
                problems.append(str(error))
            frame = geometry.frame_on_manifold(wide, on_manifold_slack(x))
            if (
                not isinstance(frame, NetworkFrame)
                or geometry.landscape.outputs <= _DIAGNOSED_OUTPUTS
            ):
                rank, gap = frame.eigenvalues.shape[1], frame.eigenvalues[0, -1].item()
        except (AssumptionError, MemoryError) as error:
            problems.append(str(error))
        return Diagnosis(tuple(problems), rank, gap, 2 / top if top > 0 else math.inf)


def _has_gauss_newton(session: Session, batch: Evaluation) -> bool:
    return batch.has_known_form and has_second_derivative(session, batch)


def _gradient_towards_a_minimiser(batch: Evaluation) -> Tensor:
    if not all(part.call.ideal().isfinite().all() for part in batch.parts):
        raise AssumptionError(NO_MINIMISER)
    return batch.gradient()
