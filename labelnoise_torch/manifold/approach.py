"""The last stretch of gradient flow, where the residual ``ρ`` is small and the flow is ``−S Aᵀ ρ``.

A fitted network may still be far from the manifold along directions that are a billion times
flatter than the steepest, in a valley that bends. Implicit steps in the logarithm of time follow
it: the backward differentiation formulas, solved by Gauss-Newton in output space.
"""

import math
from dataclasses import dataclass

from torch import Tensor

from ..linalg.polynomials import combine, derivative_weights
from ..linalg.step_control import step_factor
from ..support.progress import progress
from .errors import AssumptionError
from .frame import ResidualFrame
from .precision import epsilon

ORDER = 4
# In the logarithm of time. A formula of this order is unstable if its steps grow faster.
_FIRST_STEP, _LONGEST_STEP, _GROWTH = 0.5, 2.0, 1.25
_NEWTON_STEPS = 4
_SOLVE_SHARE = 0.1  # of the tolerance
_RETRY_RESIDUAL = 0.3  # the leap is tried again once the residual has shrunk by this
_HANDOVER = 0.1  # the share of the residual that a leap may leave
_WELL_BELOW = 0.01


@dataclass(frozen=True)
class Leap:
    """One Gauss-Newton step to the manifold. It agrees with the flow to first order."""

    length: float
    error: float  # its terms of second order, across the manifold and along it


def leap(frame: ResidualFrame, tolerance: float) -> Leap:
    goal = frame.unscaled(_SOLVE_SHARE * tolerance)
    step = frame.least_norm(frame.residual(frame.x)[0], goal)
    length, there = step.norm().item(), frame.moved(frame.x - step)
    if not (there.is_regular() and frame.fits(there.residual(there.x), _HANDOVER)):
        return Leap(length, length)
    across = there.correction(there.x, _SOLVE_SHARE * tolerance).norm().item()
    along = (step - there.least_norm(there.image(step), goal)).norm().item()
    return Leap(length, math.hypot(across, along))


def implicit_step(
    frame: ResidualFrame, history: list[tuple[float, Tensor]], end: float, tolerance: float
) -> tuple[ResidualFrame, Tensor, float]:
    """From the points at some logarithms of time, latest first: the point at ``end``, a frame near
    it, and its estimated error, which is infinite where Newton's method has failed."""
    times, points = zip(*history, strict=True)
    guess = combine(derivative_weights(times, end, 0), points)
    order = max(len(history) - 1, 1)
    own, *others = derivative_weights((end, *times[:order]), end, 1)
    base, point = combine(others, points[:order]) / -own, guess
    for _ in range(_NEWTON_STEPS):
        near = frame.afresh(point[None])
        target = near.residual(near.x)[0] + near.image(base - point)
        if not (near.is_regular() and target.isfinite().all()):
            break
        move = near.least_norm(
            target, near.unscaled(_SOLVE_SHARE * tolerance), own * math.exp(-end)
        )
        point, change = base - move, (base - move - point).norm()
        if change <= tolerance:
            return near, point, (point - guess).norm().item() / (own * (end - times[-1]))
    return frame, point, math.inf


def approach(
    frame: ResidualFrame, tolerance: float, max_steps: int, edge_misfit: float | None
) -> tuple[ResidualFrame, bool]:
    """The frame at the first point of the flow from which a leap is within ``tolerance``, or where
    the flow has come to rest. No leap reaches an edge of the manifold. The second result says that
    it has stopped next to one, which it does once no more than ``edge_misfit`` is left."""

    def is_at_edge(frame: ResidualFrame, way: Leap) -> bool:
        is_chasing = way.error > max(_HANDOVER * way.length, _SOLVE_SHARE * tolerance)
        firm = frame.firm_rank(edge_misfit) if is_chasing and edge_misfit is not None else None
        if firm is None or frame.spectrum is None:
            return False
        # The curvature along the way that is left has to be well below the firm eigenvalues.
        curvature = (frame.residual(frame.x).norm() / way.length) ** 2
        return bool(curvature < _WELL_BELOW * frame.spectrum[firm - 1])

    first = leap(frame, tolerance)
    if (is_edge := is_at_edge(frame, first)) or first.error <= tolerance:
        return frame, is_edge
    # The end moves with the path only as far as the normal space turns on the way.
    allowed = tolerance * max(first.length / first.error, 1)
    misfit, top = frame.residual(frame.x).norm().item(), frame.top_eigenvalue()
    # Until this time the flow has not moved by more than is allowed.
    history = [(math.log(allowed / (misfit * math.sqrt(top))), frame.x[0])]
    step, last = _FIRST_STEP, -math.log(epsilon(frame.x) * top)
    with progress("gradient flow", unit=" steps") as bar:
        for _ in range(max_steps):
            end = history[0][0] + step
            near, point, error = implicit_step(frame, history, end, allowed)
            step = min(step * step_factor(error / allowed, len(history), _GROWTH), _LONGEST_STEP)
            bar.update()
            if error > allowed:
                continue
            frame, history = near, [(end, point), *history[:ORDER]]
            left = frame.residual(frame.x).norm().item()
            if end > last:
                return frame, False
            if left < _RETRY_RESIDUAL * misfit:
                way, misfit = leap(frame, tolerance), left
                if (is_edge := is_at_edge(frame, way)) or way.error <= tolerance:
                    return frame, is_edge
    raise AssumptionError(
        f"Gradient flow has not settled after {max_steps} steps: at time "
        f"{math.exp(history[0][0]):.3g}, the loss is about {misfit**2 / 2:.3g} above its floor. "
        "The minimum may have no spectral gap. Train for longer first, or raise max_steps."
    )
