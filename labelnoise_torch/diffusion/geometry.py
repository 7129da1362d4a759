"""Get onto the manifold, stay on it, and check that it is the kind that the theory needs."""

import math
from dataclasses import dataclass

import torch
from torch import Tensor

from ..curvature.hessian import hessian
from ..curvature.merging import merged
from ..curvature.session import TrainingLoss
from ..curvature.spectrum import largest_eigenpairs
from ..support.memory import require
from ..support.randomness import generator_for, normal
from .dense import HessianFrame, JacobianFrame
from .flow import gradient_flow
from .frame import MINIMUM_GAP, Frame
from .landscape import AssumptionError, Landscape
from .network import NetworkFrame

DENSE_JACOBIAN = 2**21  # numbers, up to which A is formed
_DENSE_HESSIAN = 5000  # parameters
_NEWTON_STEPS = 20


def retract(frame: Frame, points: Tensor, tolerance: float) -> tuple[Tensor, Tensor]:
    """Newton's method from ``points``: where it ends, and for which paths that is on the manifold.

    It starts with the normal space of ``frame``, and takes a new one when progress slows.
    """
    reach = 1 + points.norm(dim=1)
    previous, is_live = torch.full_like(reach, math.inf), reach.isfinite()
    is_done, is_fresh = torch.zeros_like(is_live), points is frame.x
    for _ in range(_NEWTON_STEPS):
        correction = frame.correction(points)
        lengths = correction.norm(dim=1)
        is_done = is_live & (lengths <= tolerance * reach)
        if not is_fresh and (is_live & ~is_done & ~(lengths < 0.2 * previous)).any():
            frame = frame.moved(points)
            correction = frame.correction(points)
            lengths = correction.norm(dim=1)
        is_live &= lengths < reach
        points, is_fresh = torch.where(is_live[:, None], points - correction, points), False
        if (is_done | ~is_live).all():
            break
        previous = lengths
    return points, is_done


@dataclass(frozen=True)
class Diagnosis:
    """Whether the theory's assumptions hold at a point. It is true if ``problems`` is empty.

    Attributes:
        problems: What was found to be wrong, in words.
        rank: The rank of the Hessian, which is the codimension of the manifold.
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


class Geometry:
    """The manifold of one loss. ``rtol`` is the accuracy of its iterative solves."""

    def __init__(self, loss: TrainingLoss, x: Tensor, rtol: float) -> None:
        self.landscape = Landscape(merged(loss, x), x)
        self.loss, self.rtol = self.landscape.loss, rtol
        self.precision = torch.finfo(x.dtype).eps
        self.is_network = self.landscape.outputs * len(x) > DENSE_JACOBIAN

    def frame(self, x: Tensor) -> Frame:
        """The frame at one point, of whichever kind suits the size of the problem."""
        landscape = self.landscape
        landscape.require_differentiable()
        if self.is_network:
            return NetworkFrame(landscape, x[None], self.rtol)
        if landscape.has_residual:
            return JacobianFrame(landscape, x[None])
        fix = "Use a plain sum of mse_loss or the cross-entropies, with no penalty."
        require(4 * len(x) ** 2, x, "The dense Hessian, which a loss of unknown form needs,", fix)
        if len(x) > _DENSE_HESSIAN:
            raise MemoryError(
                f"A loss of unknown form needs its dense Hessian, for which the limit is "
                f"{_DENSE_HESSIAN:,} parameters, and this one has {len(x):,}. {fix}"
            )
        return HessianFrame(landscape, x[None])

    def limit(self, x: Tensor, rtol: float, max_steps: int) -> Tensor:
        """``Φ(x)``, to ``rtol`` of the distance moved."""
        frame: Frame | None = None
        previous = x

        def is_close_enough(point: Tensor) -> bool:
            # Gauss-Newton agrees with the flow to first order, so it can take over near the end.
            nonlocal frame, previous
            moved = (point - x).norm().item()
            step, previous = (point - previous).norm().item(), point
            if step > 10 * rtol**0.5 * moved:
                return False
            frame = (
                self.frame(point)
                if frame is None or not self.is_network
                else frame.moved(point[None])
            )
            rest = frame.correction(frame.x)
            miss = frame.correction(frame.x - rest).norm().item()
            return miss <= rtol * moved and self._fits(frame, frame.x - rest, 0.1)

        can_finish = self.landscape.has_residual and self.landscape.is_differentiable
        finish = is_close_enough if can_finish else None
        end = gradient_flow(self.loss, x, math.inf, rtol, max_steps, finish)
        if not end.is_finished:
            kinks = " ReLU networks have no smooth flow." if self.landscape.kinks else ""
            raise AssumptionError(
                f"Gradient flow has not settled after {max_steps} steps: {end.description}. The "
                f"loss may have no finite minimiser, or no spectral gap.{kinks} Train for longer "
                "first, or raise max_steps."
            )
        if can_finish and frame is not None:
            points, is_done = retract(frame, end.point[None], 100 * self.precision)
            if is_done and self._fits(frame, points, 1e-3):
                return points[0]
        self._refuse_saddle(end.point)
        return end.point

    def _fits(self, frame: Frame, points: Tensor, reduction: float) -> bool:
        assert isinstance(frame, JacobianFrame | NetworkFrame)
        floor = self.precision**0.5 * self._output_scale
        return bool(
            frame.residual(points).norm() <= reduction * frame.residual(frame.x).norm() + floor
        )

    @property
    def _output_scale(self) -> float:
        targets = [t for own in self.landscape.targets.values() for t in own]
        return math.hypot(*(t.root.transpose(1 + t.ideal.abs()).norm().item() for t in targets))

    def _refuse_saddle(self, x: Tensor) -> None:
        with self.loss.at(x) as session:
            product = hessian(session)
            top = largest_eigenpairs(product, x, 1, 1e-2, 30, 0).values.item()
            lowest = -largest_eigenpairs(lambda v: -product(v), x, 1, 1e-2, 60, 0).values.item()
        if lowest < -max(1e-4, self.precision**0.5) * abs(top):
            raise AssumptionError(_saddle(lowest))

    def settle(self, x: Tensor, slack: float) -> Frame | None:
        """The frame on the manifold next to ``x``, or ``None`` if that is further than ``slack``,
        which is relative to ``1 + ‖x‖``. Raises if what is found there is no regular manifold."""
        frame, allowed = self.frame(x), slack * (1 + x.norm().item())
        if isinstance(frame, HessianFrame):
            # A step d off the manifold, the tangent eigenvalues are of the order of d.
            spectrum, gradient = frame.spectrum[0], frame.gradient(frame.x).norm().item()
            if not gradient <= allowed * spectrum.abs().max().item():
                return None
            blur = 100 * gradient / (spectrum.abs().max().item() or 1.0)
            if spectrum[-1] < -max(blur, self.precision**0.5) * spectrum.abs().max():
                raise AssumptionError(_saddle(spectrum[-1].item()))
            if frame.rank != (
                rank := int((spectrum > max(blur, self.precision**0.5) * spectrum[0]).sum())
            ):
                frame = HessianFrame(self.landscape, frame.x, rank)
        if not frame.correction(frame.x).norm() <= allowed:
            return None
        points, is_done = retract(frame, frame.x, 1e4 * self.precision)
        if not is_done or (points - x).norm() > 2 * allowed:
            return None
        if (points - x).norm() > 100 * self.precision * (1 + x.norm()) or isinstance(
            frame, HessianFrame
        ):
            frame = frame.moved(points) if self.is_network else self.frame(points[0])
        self._check(frame)
        return frame

    def _check(self, frame: Frame) -> None:
        if isinstance(frame, JacobianFrame | NetworkFrame):
            misfit = frame.residual(frame.x).norm().item()
            if misfit > self.precision**0.4 * self._output_scale:
                raise AssumptionError(
                    f"The data cannot be fitted: the loss stops about {misfit**2 / 2:.3g} above "
                    "its floor. Equal inputs may have different targets, or the model may be too "
                    "small. The limit needs every example to be fitted."
                )
        if isinstance(frame, JacobianFrame | HessianFrame) and not (
            frame.rank and frame.gap >= MINIMUM_GAP
        ):
            raise AssumptionError(
                "The Hessian has no spectral gap: its eigenvalues fade into rounding error, so the "
                "tangent space is not defined. Examples may be nearly equal, or the minimum flat."
            )
        if isinstance(frame, HessianFrame) and frame.rank < frame.x.shape[1]:
            self._check_dimension(frame)

    def _check_dimension(self, frame: HessianFrame) -> None:
        """Walk a little way along the null space, which has to be made of minimisers."""
        x = frame.x
        direction = frame.tangent(normal(x[None].shape, x, generator_for(x.device, "walk")))[0]
        length = 0.01 * (1 + x.norm().item())
        points, is_done = retract(
            frame, x + length * direction / direction.norm(), 1e4 * self.precision
        )
        slope = frame.gradient(points).norm().item()
        if is_done and slope > self.precision**0.5 * length * frame.eigenvalues[0, 0]:
            raise AssumptionError(
                f"The Hessian has no spectral gap: it is zero in {x.shape[1] - frame.rank} "
                f"direction(s), yet a step of {length:.2g} along them meets a gradient of "
                f"{slope:.2g}. The minimum is flat to second order, and is no manifold."
            )

    def frame_on_manifold(self, x: Tensor, slack: float) -> Frame:
        frame = self.settle(x, slack)
        if frame is None:
            with self.loss.at(x) as session:
                slope = session.mean(lambda batch: batch.gradient(), x).norm().item()
            raise AssumptionError(
                f"The point is off the manifold, or the minimum has no spectral gap: ‖∇L‖ is "
                f"{slope:.3g}. Pass x=Manifold(objective.under(noise)).project()."
            )
        return frame


def _saddle(eigenvalue: float) -> str:
    return (
        f"The point is a saddle, not a minimiser: the Hessian has the eigenvalue {eigenvalue:.3g}. "
        "Move the start a little, for example away from all-zero weights."
    )
