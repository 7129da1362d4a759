"""Gradient flow, ``dx/dt = −S ∇L``, whose end is ``Φ(x)``. Points have the shape ``(D,)``.

The flow is stiff, and is followed in up to three stages:

1. ``gradient_flow`` takes exponential steps, which need only products with the Hessian.
2. ``implicit_flow`` takes over once the residual ``ρ`` is small, and the flow is ``−S Aᵀ ρ``. A
   fitted network may still be far from the manifold, in a valley that bends and is a billion times
   flatter than its walls. Implicit steps in the logarithm of time follow that.
3. One Gauss-Newton step agrees with the rest of the flow to first order.
"""

import math
from collections.abc import Callable
from dataclasses import dataclass
from itertools import islice

from torch import Tensor

from ..linalg.exponential import ExponentialStepper
from ..linalg.stepping import Stepper, adaptive_steps, backward_differences
from ..linalg.vectors import Product
from ..objective import ObjectiveSpec, hessian
from ..support.progress import progress
from ..support.rounding import epsilon
from .assumptions import AssumptionError
from .frame import ResidualFrame

ESCAPE = 1e6  # a path this many times further out than its start has diverged

_FIRST_STEP = 0.1  # against the time in which the stiffest direction of the gradient decays
_STIFF = 1e4  # times the decay time of the stiffest direction: the Krylov basis is then too short
_POINT_ROUNDINGS = 4  # a move of no more than this is no move
# A stiff direction comes to rest before a flat one has moved, which one long step cannot tell.
_QUIET_STEPS = 3
# A tenth of the way before its end, a parabola has a tenth of its first slope, and a quartic a
# thousandth. An exponential tail has far less.
_MARGIN, _FADED = 0.1, 1e-4

_IMPLICIT_ORDER = 4
_FIRST_IMPLICIT_STEP = 0.5  # in the logarithm of time
_NEWTON_STEPS = 4  # in an implicit step; if it needs more, a shorter step is cheaper
_SOLVE_SHARE = 0.1  # of the tolerance, for the error of a solve
_RETRY_RESIDUAL = 0.3  # Gauss-Newton is tried again once the residual has shrunk by this
_HANDOVER = 0.1  # the share of the residual that a Gauss-Newton step may leave
# At an edge, the curvature along the way that is left is this far below the firm eigenvalues.
_EDGE_CURVATURE = 0.01


@dataclass(frozen=True)
class FlowEnd:
    point: Tensor
    is_finished: bool  # or else it has run out of steps
    steps: int
    description: str  # of the last step's start, for a message


def gradient_flow(
    objective: ObjectiveSpec,
    start: Tensor,
    duration: float,
    rtol: float,
    max_steps: int,
    is_close_enough: Callable[[Tensor, bool], bool] | None = None,
    scales: Tensor | None = None,
    after_step: Callable[[], None] = lambda: None,
) -> FlowEnd:
    """Follow the flow for ``duration``, which may be infinite, or until ``is_close_enough``, which
    is given the point and whether the flow has turned stiff.

    ``rtol`` bounds the error of each step against the distance moved. All the data has to be on
    this rank, as a step that meets an infinite loss is retried.
    """
    # In the variables x / √S it is the plain gradient flow.
    root = 1.0 if scales is None else scales.sqrt()
    start = start / root
    stepper = ExponentialStepper(lambda y: root * objective.gradient(root * y), start)
    steps, scale = adaptive_steps(stepper, duration), 1 + start.norm().item()
    least_move, is_endless = _POINT_ROUNDINGS * epsilon(start) * scale, math.isinf(duration)
    description, last_move, quiet_steps = "", math.inf, 0
    with progress("gradient flow", 1.0) as bar:
        for count in range(max_steps):
            y, time = stepper.point, stepper.time
            with objective.at(root * y) as loss:
                product = _rescaled(hessian(loss), root)
                gradient = root * loss.gradient()
                slope = gradient.norm().item()
                description = f"at time {time:.3g}, ‖x‖ is {y.norm():.3g} and ‖∇L‖ is {slope:.3g}"
                if time >= duration or slope == 0:
                    return FlowEnd(root * y, True, count, description)
                if not count:
                    stiffness = max(product(gradient / slope).norm().item(), slope / scale)
                    stepper.step, first_slope = _FIRST_STEP / stiffness, slope
                if is_endless and slope <= least_move * stiffness:
                    return FlowEnd(root * y, True, count, description)
                tolerance = rtol * max((y - start).norm().item(), slope / stiffness) + least_move
                stepper.linearise(gradient, product, tolerance)
                step = next(steps, 0.0)
            if not stepper.point.norm() < ESCAPE * scale or stepper.time == time:
                raise AssumptionError(
                    f"Gradient flow diverges: {description}, and growing. "
                    "Check that the loss is bounded below, and start nearer to a minimiser."
                )
            bar.update(max(time / duration, _fallen(first_slope, slope, rtol), bar.n) - bar.n)
            after_step()
            # Quiet: a step as long as all before it has changed nothing, and the moves shrink.
            move = (stepper.point - y).norm().item()
            is_quiet = move <= min(tolerance, max(last_move, least_move)) and step >= time
            last_move, quiet_steps = move, quiet_steps + 1 if is_quiet else 0
            x, is_stiff = root * stepper.point, stepper.time * stiffness > _STIFF
            has_settled = is_endless and quiet_steps >= _QUIET_STEPS
            if has_settled or (is_close_enough and is_close_enough(x, is_stiff)):
                return FlowEnd(x, True, count + 1, description)
    return FlowEnd(root * stepper.point, stepper.time >= duration, max_steps, description)


def _fallen(first: float, now: float, share: float) -> float:
    """How far a value has come on its way down to this ``share`` of the first, from 0 to 1. Each
    digit takes about as long as the last."""
    return min(math.log(now / first) / math.log(share), 1.0) if now and share < 1 else 1.0


def _rescaled(product: Product, root: Tensor | float) -> Product:
    return lambda v: root * product(root * v)


def has_faded_out(objective: ObjectiveSpec, start: Tensor, end: Tensor) -> bool:
    """Whether a descent stopped only because its gradient faded, as on a loss that falls for ever.

    Short of a true minimiser there is still a slope, or else the loss rises again behind it.
    """
    margin = _MARGIN * (end - start)
    if not objective.gradient(end - margin).norm() < _FADED * objective.gradient(start).norm():
        return False
    there, beyond, first = (objective.loss(x) for x in (end, end + margin, start))
    return bool(beyond - there <= epsilon(end) * (first.abs() + there.abs()))


def gauss_newton_error(frame: ResidualFrame, tolerance: float) -> tuple[float, float]:
    """How far one Gauss-Newton step would end from ``Φ(x)``, and the length of that step.

    The error is its terms of second order, across the manifold and along it.
    """
    atol = frame.unscaled(_SOLVE_SHARE * tolerance)
    step = frame.least_norm(frame.residual(frame.x), atol=atol)
    length, there = step.norm().item(), frame.moved(frame.x - step)
    if not (there.is_regular() and frame.fits(there.residual(there.x), _HANDOVER)):
        return length, length
    across = there.correction(there.x, _SOLVE_SHARE * tolerance).norm().item()
    along = (step - there.least_norm(there.image(step), atol=atol)).norm().item()
    return math.hypot(across, along), length


class _ImplicitStepper(Stepper[tuple[ResidualFrame, Tensor]]):
    """``dx/ds = −eˢ S Aᵀ ρ``, where ``s`` is the logarithm of time, by the backward differentiation
    formulas. Each is solved by Gauss-Newton. ``frame`` lies within ``tolerance`` of the path."""

    growth, longest = 1.25, 2.0  # a formula of order 4 is unstable if its steps grow faster

    def __init__(self, frame: ResidualFrame, time: float, tolerance: float) -> None:
        super().__init__(time, _FIRST_IMPLICIT_STEP)
        self.frame, self._tolerance = frame, tolerance
        self._history, self.order = [(time, frame.x)], 1

    def attempt(self, step: float) -> tuple[float, tuple[ResidualFrame, Tensor] | None]:
        end, tolerance = self.time + step, self._tolerance
        base, rate, guess, gain = backward_differences(self._history, end)
        point = guess
        for _ in range(_NEWTON_STEPS):
            near = self.frame.moved(point, keeps_rank=False)
            target = near.residual(near.x) + near.image(base - point)
            if not (near.is_regular() and target.isfinite().all()):
                break
            atol = near.unscaled(_SOLVE_SHARE * tolerance)
            point = base - near.least_norm(target, rate * math.exp(-end), atol=atol)
            if (point - near.x).norm() <= tolerance:
                return gain * (point - guess).norm().item() / tolerance, (near, point)
        return math.inf, None

    def accept(self, state: tuple[ResidualFrame, Tensor], step: float) -> None:
        self.frame, point = state
        self._history = [(self.time, point), *self._history[:_IMPLICIT_ORDER]]
        self.order = len(self._history)


def implicit_flow(
    frame: ResidualFrame, tolerance: float, max_steps: int, edge_misfit: float | None
) -> tuple[ResidualFrame, bool]:
    """Follow the flow until one Gauss-Newton step would end within ``tolerance`` of ``Φ``, or until
    it has come to rest. Returns the frame there, and whether that is at an edge of the manifold.

    No such step reaches an edge. So if ``edge_misfit`` is given, the flow stops next to one once
    no more than that share of the outputs' size is left to fit.
    """

    def is_at_edge(frame: ResidualFrame, error: float, length: float) -> bool:
        if edge_misfit is None or not error > max(_HANDOVER * length, _SOLVE_SHARE * tolerance):
            return False
        firm = frame.firm_rank(edge_misfit)
        if firm is None or frame.spectrum is None:
            return False
        curvature = (frame.residual(frame.x).norm() / length) ** 2
        return bool(curvature < _EDGE_CURVATURE * frame.spectrum[firm - 1])

    error, length = gauss_newton_error(frame, tolerance)
    is_edge = is_at_edge(frame, error, length)
    if is_edge or error <= tolerance:
        return frame, is_edge
    # The end moves with the path only as far as the normal space turns on the way.
    allowed = tolerance * max(length / error, 1)
    misfit, top = frame.residual(frame.x).norm().item(), frame.top_eigenvalue()
    # Until the first time the flow has not moved by more than is allowed. After the last, only
    # rounding moves it.
    first, last = math.log(allowed / (misfit * math.sqrt(top))), -math.log(epsilon(frame.x) * top)
    stepper, count = _ImplicitStepper(frame, first, allowed), 0
    first_misfit, goal = misfit, tolerance / error
    with progress("end of the gradient flow", 1.0) as bar:
        for _ in islice(adaptive_steps(stepper), max_steps):
            frame, count = stepper.frame, count + 1
            if stepper.time > last:
                return frame, False
            left = frame.residual(frame.x).norm().item()
            bar.update(max(_fallen(first_misfit, left, goal), bar.n) - bar.n)
            if left < _RETRY_RESIDUAL * misfit:
                misfit = left
                error, length = gauss_newton_error(frame, tolerance)
                is_edge = is_at_edge(frame, error, length)
                if is_edge or error <= tolerance:
                    return frame, is_edge
    raise AssumptionError(
        f"Gradient flow has not settled after {count} steps: at time "
        f"{math.exp(stepper.time):.3g}, the loss is about {misfit**2 / 2:.3g} above its floor. "
        "The minimum may have no spectral gap. Train for longer first, or raise max_steps."
    )
