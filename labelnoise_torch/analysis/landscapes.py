"""The loss on a line or a plane through a point.

    losses[i, j] = L(x + offsets[i] · directions[0] + offsets[j] · directions[1])

A random direction is scaled filter by filter to the size of the weights, so that rescaling a layer
does not change the picture (Li, Xu, Taylor, Studer and Goldstein, arXiv 1712.09913).
"""

import math
import os
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from itertools import product
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor

from ..checkpoints import Source
from ..curvature import top_eigenvalues
from ..objective import BatchLoss, Objective, ObjectiveSpec, checkpoint_for, spec_of, within_memory
from ..support.plots import axes_or_new
from ..support.progress import progress
from ..support.randomness import generator_for, normal
from ..support.validation import count, positive, work_limit

if TYPE_CHECKING:
    from matplotlib.axes import Axes

_MOST_POINTS = 1001  # along one direction
# Around the way to a checkpoint. With 21 points, both ends of that way are among them.
_BEYOND_THE_ENDS = (-0.5, 1.5)
_LEVELS = 14
_AXIS_LABELS = {
    "random": "random direction {}, in sizes of the weights",
    "top": "distance along eigenvector {}",
    "checkpoint": "share of the way to the checkpoint",
    "given": "offset along direction {}",
}

# A tensor of the model, with its value at the start and at the end of the way to a checkpoint.
_Moving = list[tuple[Tensor, Tensor, Tensor]]


@dataclass(frozen=True)
class Landscape:
    """The loss on a line or a plane.

    Attributes:
        offsets: The multiples of each direction, of shape ``(points,)``.
        losses: ``losses[i, j]`` is the loss at ``x + offsets[i] * directions[0] + offsets[j] *
            directions[1]``. A line has only ``losses[i]``.
        directions: One or two flat vectors, as rows.
        kind: Whether those are ``"random"``, ``"top"``, ``"given"`` or lead to a ``"checkpoint"``.

    >>> bowl = Objective.from_function(lambda x: x @ x, torch.zeros(2))
    >>> landscape(bowl, directions=torch.eye(2), points=3)
    3 × 3 losses from 0 to 2, at offsets from -1 to 1
    """

    offsets: Tensor
    losses: Tensor
    directions: Tensor
    kind: str = "given"

    def __repr__(self) -> str:
        finite = self.losses[self.losses.isfinite()]
        span = f"from {finite.min():.4g} to {finite.max():.4g}" if len(finite) else "not finite"
        return (
            f"{' × '.join(map(str, self.losses.shape))} losses {span}, at offsets from "
            f"{self.offsets[0]:.3g} to {self.offsets[-1]:.3g}"
        )

    def plot(self, ax: "Axes | None" = None) -> "Axes":
        """Draw a line, or the contours of a plane. The point itself is marked.

        Args:
            ax: Where to draw; by default a new figure.
        """
        ax, label = axes_or_new(ax), _AXIS_LABELS[self.kind]
        offsets, losses = self.offsets.cpu().double(), self.losses.cpu().double()
        losses = losses.where(losses.isfinite(), math.nan)
        if losses.dim() == 1:
            ax.plot(offsets, losses, marker=".")
            for end in (0, 1) if self.kind == "checkpoint" else (0,):
                ax.axvline(end, color="0.7", linewidth=0.8, zorder=0)
            ax.set(xlabel=label.format(1), ylabel="loss")
            return ax
        finite = losses[losses.isfinite()]
        if len(finite) and (low := finite.min().item()) < (high := finite.max().item()):
            _draw_contours(ax, offsets, losses, low, high)
        ax.plot(0, 0, "x", color="crimson")
        ax.set(xlabel=label.format(1), ylabel=label.format(2), aspect="equal")
        return ax


def _draw_contours(ax: "Axes", offsets: Tensor, losses: Tensor, low: float, high: float) -> None:
    """The levels crowd near the lowest loss, so that a steep rim does not hide the basin."""
    from matplotlib.colors import BoundaryNorm

    levels = low + (high - low) * torch.linspace(0, 1, _LEVELS, device="cpu").double() ** 2.5
    filled = ax.contourf(offsets, offsets, losses.T, levels, norm=BoundaryNorm(levels, 256))
    ax.contour(filled, colors="white", linewidths=0.4)
    ax.figure.colorbar(filled, ax=ax, label="loss", format="%.3g")


def landscape(
    objective: Objective,
    x: Tensor | None = None,
    *,
    directions: Tensor | Sequence[Tensor] | Source = "random",
    radius: float | tuple[float, float] | None = None,
    points: int = 21,
    seed: int | None = None,
    dimensions: int = 2,
    key: str | None = None,
) -> Landscape:
    """The loss on a line or a plane through a point. Each entry takes a pass over the data.

    Args:
        objective: The loss.
        x: The point; by default the model's parameters.
        directions: ``"random"`` draws them, and scales each filter or row to that of the weights;
            biases and norm layers stay. ``"top"`` takes the Hessian's top eigenvectors. Or give
            one or two flat vectors. Or give a checkpoint, as to ``Objective.load``, for the line
            that reaches it at the offset 1. Running statistics then move along too.
        radius: The largest offset, or the first and the last as a pair. By default it is 1. For
            ``"top"``, it is where the curvature alone would double the loss, or add 1 if that is
            more. For a checkpoint it is ``(-0.5, 1.5)``.
        points: The offsets along each direction.
        seed: Fixes random directions. Without one they are fresh at every call.
        dimensions: 1 or 2 directions, for ``"random"`` and ``"top"``.
        key: Which weights to take from a checkpoint that has several.

    >>> bowl = Objective.from_function(lambda x: x @ x, torch.zeros(2))
    >>> landscape(bowl, directions=torch.ones(2), points=5).losses
    tensor([2.0000, 0.5000, 0.0000, 0.5000, 2.0000])
    """
    spec = spec_of(objective)
    x, seed, span = spec.checked_point(x), spec.shared_seed(seed), _checked_span(radius)
    if work_limit("points", points, _MOST_POINTS) < 2:
        raise ValueError("points must be 2 or more. For one loss, call objective.loss(x).")
    if count("dimensions", dimensions) > 2:
        raise ValueError(f"dimensions must be 1 or 2, got {dimensions}.")
    kind, moving, dimensions = _kind_of(directions), _Moving(), min(dimensions, len(x))
    if kind == "random":
        vectors = torch.stack([_random(spec, x, seed, number) for number in range(dimensions)])
    elif kind == "top":
        vectors, reach = _top(objective, x, dimensions, seed)
        span = span or (-reach, reach)
    elif kind == "checkpoint":
        end, moving = _at_checkpoint(objective, directions, key)  # type: ignore[arg-type]
        vectors, span = (end - x)[None], span or _BEYOND_THE_ENDS
    else:
        vectors = _given(spec, directions).to(x)
    low, high = span or (-1.0, 1.0)
    # Unlike linspace, this has an exact zero in the middle.
    steps = [(low * (points - 1 - k) + high * k) / (points - 1) for k in range(points)]
    offsets, losses = x.new_tensor(steps), []
    with progress("landscape", points ** len(vectors), unit=" losses") as bar:
        for place in product(offsets.tolist(), repeat=len(vectors)):
            point = x + x.new_tensor(place) @ vectors
            losses.append(_loss(_moved(spec, moving, place[0]), point))
            bar.update()
    return Landscape(offsets, torch.stack(losses).view([points] * len(vectors)), vectors, kind)


def _checked_span(radius: Any) -> tuple[float, float] | None:
    if not isinstance(radius, tuple | list):
        return None if radius is None else (-positive("radius", radius), float(radius))
    if len(radius) != 2 or not -math.inf < radius[0] < radius[1] < math.inf:
        raise ValueError(f"radius must be a number, or a rising pair such as (0, 1), got {radius}.")
    return float(radius[0]), float(radius[1])


def _kind_of(directions: Any) -> str:
    if isinstance(directions, str) and directions in ("random", "top"):
        return directions
    if isinstance(directions, str) and not os.path.exists(os.path.expanduser(directions)):
        raise ValueError(
            'directions must be "random", "top", one or two flat vectors, or a checkpoint, and '
            f"there is none at {directions!r}."
        )
    return "checkpoint" if isinstance(directions, str | os.PathLike | Mapping) else "given"


def _given(spec: ObjectiveSpec, directions: Any) -> Tensor:
    is_several = isinstance(directions, list | tuple) or getattr(directions, "ndim", 0) == 2
    vectors = list(directions) if is_several else [directions]
    if len(vectors) not in (1, 2):
        raise ValueError(f"directions has {len(vectors)} vectors. Pass one or two flat vectors.")
    return torch.stack([spec.checked_vector("directions", vector) for vector in vectors])


def _random(spec: ObjectiveSpec, x: Tensor, seed: int, number: int) -> Tensor:
    direction = normal(x.shape, x, generator_for(x.device, seed, "landscape", number))
    has_filters = any(each.dim() > 1 for each in spec.state.parameters)
    for own, weight in zip(spec.state.split(direction), spec.state.split(x), strict=True):
        if weight.dim() > 1:
            axes = tuple(range(1, weight.dim()))
            own *= torch.linalg.vector_norm(weight, dim=axes, keepdim=True) / (
                torch.linalg.vector_norm(own, dim=axes, keepdim=True)
            )
        elif has_filters:
            own.zero_()
        else:
            own *= (weight.norm() if x.any() else 1) / own.norm()
    return direction


def _top(objective: Objective, x: Tensor, dimensions: int, seed: int) -> tuple[Tensor, float]:
    """The eigenvectors, and the default radius."""
    pairs = top_eigenvalues(objective, x, k=dimensions, seed=seed)
    curvature, rise = abs(pairs.values[0].item()), max(abs(objective.loss(x).item()), 1.0)
    return pairs.vectors, math.sqrt(2 * rise / curvature) if curvature else 1.0


def _at_checkpoint(objective: Objective, source: Source, key: str | None) -> tuple[Tensor, _Moving]:
    """Its point, and the model's other tensors that it would change."""
    checkpoint, measured = checkpoint_for(objective, source, key), spec_of(objective).state
    own, skipped = checkpoint.model.state_dict(keep_vars=True), set(map(id, measured.parameters))
    moving = [
        (tensor, tensor.detach(), value.detach().to(tensor, copy=True))
        for name, value in checkpoint.values.items()
        if isinstance(tensor := own[name], Tensor) and id(tensor) not in skipped
    ]
    with checkpoint.written():
        end = objective.point()
    return end, [each for each in moving if not torch.equal(*each[1:])]


def _moved(spec: ObjectiveSpec, moving: _Moving, offset: float) -> ObjectiveSpec:
    """Buffers stop at the ends of the way, as a variance must not fall below zero."""
    values = {}
    for tensor, start, end in moving:
        share = offset if isinstance(tensor, torch.nn.Parameter) else min(max(offset, 0.0), 1.0)
        nearest = start if offset < 0.5 else end
        values[id(tensor)] = start.lerp(end, share) if start.is_floating_point() else nearest
    return replace(spec, state=spec.state.with_values(values)) if values else spec


def _loss(spec: ObjectiveSpec, x: Tensor) -> Tensor:
    """Far from the point it may overflow, which leaves a gap in the picture."""

    def measure(fitting: ObjectiveSpec) -> Tensor:
        with fitting.at(x) as loss:
            return loss.mean(BatchLoss.mean_value, x.new_zeros(()), must_be_finite=False)

    return within_memory(spec, measure, x, order=0)
