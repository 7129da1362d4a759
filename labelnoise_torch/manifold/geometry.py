"""Get onto the manifold, and build the kind of frame that suits the size of the problem.

    known losses, M · D up to DENSE_JACOBIAN     DenseFrame
    known losses, larger                         MatrixFreeFrame
    any other loss, D up to DENSE_HESSIAN        HessianFrame

``M`` counts the outputs on all examples. Points have the shape ``(D,)``.
"""

import math
import warnings
from collections.abc import Callable
from contextlib import suppress
from functools import cached_property

from torch import Tensor

from .. import accelerators
from ..linalg.lanczos import largest_eigenpairs
from ..objective import ObjectiveSpec, hessian, merged
from ..support.memory import require
from ..support.randomness import generator_for
from ..support.rounding import SAME_VALUE, epsilon, rounding
from .assumptions import (
    EDGE_GAP,
    HALF_THE_DIGITS,
    AssumptionError,
    NoGapError,
    NoMinimiserError,
    saddle_error,
)
from .dense import DenseFrame, HessianFrame
from .derivatives import Derivatives
from .flow import gauss_newton_error, gradient_flow, has_faded_out, implicit_flow
from .frame import Frame, ResidualFrame
from .matrix_free import GramSolver, MatrixFreeFrame, has_room_for_gram
from .replayed import replayed_frames

DENSE_JACOBIAN = 2**21  # numbers, up to which A is formed
DENSE_HESSIAN = 5000  # parameters
# Of the solves behind a single answer: below the rounding of a float32 result.
SOLVE_RTOL = 1e-8
PROJECTION_RTOL = 1e-7
# Up to this share of the outputs' size, the gradient is Aᵀρ to the same share.
_NEAR = 0.01
# The end of Gauss-Newton is accepted with this share of the residual left, and a start at an edge
# with at most this share of the outputs' size.
_FITTED = 1e-3
# Gauss-Newton's error is of second order, so it is tried once the flow's steps are within this many
# times the root of the accuracy.
_WORTH_A_TRY = 10
_NEARBY_STEPS = 100  # of gradient flow: from nearby, a regular manifold is reached in a few
_REACH = 0.1  # a path is taken to move by this share of the size of its start
# A rough spectrum tells a saddle: a negative eigenvalue that is this share of the top one.
_SADDLE, _ROUGH_RTOL, _ROUGH_BUDGET = 1e-4, 1e-2, 60


def on_manifold_slack(x: Tensor) -> float:
    """How far off the manifold a point that a user gives may be, against ``1 + ‖x‖``. It may have
    been found in float32."""
    return max(SAME_VALUE, rounding(x))


class Geometry:
    """The manifold of one objective, near the point ``x``.

    It works in float64 where the model allows it, and ``start`` is ``x`` in that precision.
    ``rtol`` is the accuracy of its iterative solves. ``scales``, the ``S`` of its frames and of its
    gradient flow, may be set before the first of those is asked for.
    """

    def __init__(self, objective: ObjectiveSpec, x: Tensor, rtol: float = SOLVE_RTOL) -> None:
        objective, self._rtol, self._answer_dtype = objective.gathered(), rtol, x.dtype
        self.start = objective.widest(x)
        is_small = len(x) <= DENSE_HESSIAN
        self.derivatives = Derivatives(merged(objective, self.start), self.start, is_small)
        self.objective = self.derivatives.objective
        self.scales: Tensor | None = None

    @cached_property
    def _frames(self) -> Callable[[Tensor], ResidualFrame]:
        """From points of shape ``(1, D)`` to frames, which share what they learn on the way."""
        derivatives, scales = self.derivatives, self.scales
        if derivatives.outputs * derivatives.size > DENSE_JACOBIAN:
            has_room = has_room_for_gram(derivatives.outputs, self.start)
            solver = GramSolver(self._rtol, has_room, self._answer_dtype)
            return lambda points: MatrixFreeFrame(derivatives, points, scales, solver)
        if derivatives.is_small and accelerators.are_enabled():
            return replayed_frames(derivatives, scales)
        return lambda points: DenseFrame(derivatives, points, scales)

    def _frame(self, x: Tensor) -> Frame:
        self.derivatives.require_differentiable()
        if self.derivatives.outputs:
            return self._frames(x[None])
        fix = "Use a plain sum of known losses, such as mse_loss, with no penalty."
        fix = self.derivatives.irregularity or fix
        require(4 * len(x) ** 2, x, "The dense Hessian, which a loss of unknown form needs,", fix)
        if len(x) > DENSE_HESSIAN:
            raise MemoryError(
                f"A loss of unknown form needs its dense Hessian, for which the limit is "
                f"{DENSE_HESSIAN:,} parameters, and this one has {len(x):,}. {fix}"
            )
        return HessianFrame(self.derivatives, x[None], self.scales)

    def limit(self, rtol: float, max_steps: int) -> Tensor:
        """``Φ(start)``, to ``rtol`` of the distance moved."""
        x, frame = self._flow_to_a_frame(rtol, max_steps, 0.0)
        if frame is not None:
            frame, _ = implicit_flow(frame, self._tolerance(x, rtol, 0.0), max_steps, None)
            points, is_done = frame.retract(frame.x, rounding(x))
            if is_done and frame.fits(frame.residual(points), _FITTED):
                return points[0]
            x = frame.x[0]
        self._require_minimiser(x)
        return x

    def frame_at_limit(self, rtol: float, max_steps: int, slack: float) -> Frame:
        """The frame at ``Φ(start)``, from which a path is to move on. So ``rtol`` is against that
        path, and not against the way to the manifold, which may be very short. A start within
        ``slack`` of the manifold, against ``1 + ‖x‖``, needs no flow."""
        x, reach = self.start, _REACH * (1 + self.start.norm().item())
        with suppress(NoGapError):
            if settled := self._settle(x, slack):
                return settled
        frame = self._near_frame(x, rtol)
        if frame is None:
            x, frame = self._flow_to_a_frame(rtol, max_steps, reach)
        if frame is None:
            self._require_minimiser(x)
            return self.frame_on_manifold(x, slack, allows_edge=True)
        tolerance, misfit = self._tolerance(x, rtol, reach), min(rtol, _FITTED)
        frame, is_edge = implicit_flow(frame, tolerance, max_steps, misfit)
        if is_edge:
            return self._at_the_edge(frame, misfit)
        points, is_done = frame.retract(frame.x, epsilon(x, HALF_THE_DIGITS))
        return self.frame_on_manifold((points if is_done else frame.x)[0], slack, allows_edge=True)

    def _tolerance(self, x: Tensor, rtol: float, reach: float) -> float:
        """The error allowed at ``x``: ``rtol`` of the way there, or of ``reach`` if longer."""
        least = rounding(x) * (1 + x.norm().item())
        return rtol * max((x - self.start).norm().item(), reach) + least

    def _near_frame(self, x: Tensor, rtol: float) -> ResidualFrame | None:
        """A frame, if the outputs are so near their ideal that the loss is ``½ ‖ρ‖²``."""
        derivatives = self.derivatives
        if not (derivatives.outputs and derivatives.is_differentiable):
            return None
        misfit = derivatives.residuals(x[None]).norm().item() / derivatives.residual.scale
        return self._frames(x[None]) if misfit <= min(rtol**0.5, _NEAR) else None

    def _flow_to_a_frame(
        self, rtol: float, max_steps: int, reach: float
    ) -> tuple[Tensor, ResidualFrame | None]:
        """Follow gradient flow to its end, or to a frame that can finish it more quickly."""
        frame: ResidualFrame | None = None
        previous = self.start

        def is_close_enough(point: Tensor, is_stiff: bool) -> bool:
            nonlocal frame, previous
            tolerance = self._tolerance(point, rtol, reach)
            step, previous = (point - previous).norm().item(), point
            is_slow = step * rtol**0.5 <= _WORTH_A_TRY * tolerance
            near = self._near_frame(point, rtol) if is_stiff or is_slow else None
            if near and (is_stiff or gauss_newton_error(near, tolerance)[0] <= tolerance):
                frame = near
            return frame is not None

        end = gradient_flow(
            self.objective, self.start, math.inf, rtol, max_steps, is_close_enough, self.scales
        )
        if not end.is_finished:
            has_kinks = bool(self.derivatives.kinked_operations)
            kinks = " ReLU networks have no smooth flow." if has_kinks else ""
            raise AssumptionError(
                f"Gradient flow has not settled after {max_steps} steps: {end.description}. The "
                f"loss may have no finite minimiser, or no spectral gap.{kinks} Train for longer "
                "first, or raise max_steps."
            )
        return end.point, frame

    def _require_minimiser(self, x: Tensor) -> None:
        """For the end of gradient flow, which also stops at a saddle, or on an endless slope."""
        if has_faded_out(self.objective, self.start, x):
            raise NoMinimiserError
        options = x, 1, _ROUGH_RTOL, _ROUGH_BUDGET, generator_for(x.device, "saddle")
        with self.objective.at(x) as loss:
            product = hessian(loss)
            top = largest_eigenpairs(product, *options).values.item()
            lowest = -largest_eigenpairs(lambda v: -product(v), *options).values.item()
        if lowest < -max(_SADDLE, epsilon(x, HALF_THE_DIGITS)) * abs(top):
            raise saddle_error(lowest)

    def _settle(self, x: Tensor, slack: float) -> Frame | None:
        """The frame on the manifold next to ``x``, or ``None`` if that is further than ``slack``,
        which is relative to ``1 + ‖x‖``. Raises if what is found there is no regular manifold."""
        return self._frame(x).settled(slack * (1 + x.norm().item()))

    def frame_on_manifold(self, x: Tensor, slack: float, allows_edge: bool = False) -> Frame:
        """The frame on the manifold next to ``x``. Raises, and says why, if there is none within
        ``slack``. With ``allows_edge``, a point at an edge brings a warning instead."""
        failure: AssumptionError | None = None
        try:
            if frame := self._settle(x, slack):
                return frame
        except NoGapError as error:
            failure = error
        if allows_edge and self.derivatives.outputs:
            edge = self._frames(x[None])
            if edge.firm_rank(0):
                return self._at_the_edge(edge, 0)
        raise failure or self._why_unsettled(x, slack)

    def _at_the_edge(self, frame: ResidualFrame, misfit: float) -> ResidualFrame:
        """A frame from which a path can start at an edge of the manifold.

        Newton's method never settles there, as it divides by the eigenvalues that vanish. But the
        drift is continuous. So the targets are moved by the tiny misfit that is left, which puts
        the point on a regular manifold.
        """
        spectrum, firm = frame.spectrum, frame.firm_rank(misfit)
        assert spectrum is not None and firm is not None
        warnings.warn(
            f"The point is at an edge of the manifold, where the Hessian loses rank: {firm} "
            f"eigenvalues are {spectrum[firm - 1]:.2g} or more, and the rest {spectrum[firm]:.2g} "
            "or less. The limit keeps all examples fitted, but a real run does not feel "
            "eigenvalues far below its learning rate, and may move along their directions.",
            stacklevel=1,
        )
        # The firm directions can still be fitted.
        shift = max(spectrum[firm].item(), spectrum[firm - 1].item() / EDGE_GAP**0.5)
        x = frame.x - frame.least_norm(frame.residual(frame.x), shift, atol=self._rtol * misfit)
        x = x if frame.fits(frame.residual(x), 1.0) else frame.x
        self.derivatives.residual.offset = self.derivatives.residuals(x)[0]
        del self._frames  # what they have recorded has the old targets
        return self._frames(x).with_full_rank()

    def _why_unsettled(self, x: Tensor, slack: float) -> AssumptionError:
        """Near the manifold, a small gradient cannot tell a point that is a little off it from a
        minimum without a gap. So the advice to project is tried before it is given."""
        slope, size = self.objective.gradient(x).norm().item(), 1 + x.norm().item()
        is_near = slope <= _FITTED * size * self._frame(x).top_eigenvalue()
        if is_near and not self._settles_when_projected(x, slack):
            return NoGapError(
                f"‖∇L‖ is only {slope:.3g}, but the Hessian has no clear rank here: the minimum "
                "has no spectral gap, as at a matrix of low rank. Start from a minimiser of full "
                "rank, or use fewer examples."
            )
        return AssumptionError(
            f"The point is off the manifold: ‖∇L‖ is {slope:.3g}. "
            "Pass x=Manifold(objective.under(noise)).project()."
        )

    def _settles_when_projected(self, x: Tensor, slack: float) -> bool:
        other = Geometry(self.objective, x, self._rtol)
        with suppress(AssumptionError):
            return other._settle(other.limit(PROJECTION_RTOL, _NEARBY_STEPS), slack) is not None
        return False
