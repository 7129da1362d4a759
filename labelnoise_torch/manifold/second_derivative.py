"""The three terms of ``½ ∂²Φ[Σ]`` on the manifold. ``T`` is the third derivative of the loss."""

from collections.abc import Iterator

import torch
from torch import Tensor

from ..support.progress import progress
from .frame import Frame
from .precision import DISPENSABLE, epsilon, is_negligible

_DIRECTION_NUMBERS = 2**24


def compensation(frame: Frame, tangents: Tensor) -> Tensor:
    """``−½ H⁺ T[Σ t tᵀ]``, for tangent vectors ``t``."""
    bent = frame.coordinates(frame.third(tangents, tangents)[:, None])
    return -0.5 * frame.normal(bent / frame.eigenvalues[:, None])[:, 0]


def mixed_and_regularization(frame: Frame, rows: Tensor) -> tuple[Tensor, Tensor]:
    """The two tangent terms, for the moves ``rows`` whose outer products add up to ``S Σ S``."""
    coordinates = frame.coordinates(rows)
    tangents, mixed = rows - frame.normal(coordinates), torch.zeros_like(frame.x)
    if not is_negligible(tangents, rows):
        inverted = frame.normal(coordinates / frame.eigenvalues[:, None])
        mixed = frame.third(inverted, tangents)
    terms = torch.stack([-mixed, -0.5 * lyapunov_third(frame, coordinates.mT @ coordinates)], 1)
    mixed, regularization = frame.tangent(terms).unbind(1)
    return mixed, regularization


def lyapunov_third(frame: Frame, covariance: Tensor) -> Tensor:
    """``T[X]``, where ``HX + XH`` is a covariance in the normal space, given in coordinates."""
    solution = covariance / (frame.eigenvalues[:, :, None] + frame.eigenvalues[:, None])
    weights, axes = torch.linalg.eigh(solution.nan_to_num())
    # Noise of low rank gives a solution of low numerical rank, and so few derivatives.
    floor = epsilon(weights, DISPENSABLE) * weights.abs().sum(1, keepdim=True)
    kept = (weights.abs() > floor).any(0)
    return weighted_third(frame, axes.mT[:, kept], weights[:, kept])


def weighted_third(frame: Frame, axes: Tensor, weights: Tensor) -> Tensor:
    """``Σⱼ weightⱼ T[uⱼ, uⱼ]``, for normal vectors ``u`` whose coordinates are the ``axes``."""
    total = torch.zeros_like(frame.x)
    for block in _blocks(axes.shape[1], max(1, _DIRECTION_NUMBERS // frame.x.numel())):
        directions = frame.normal(axes[:, block])
        total += frame.third(directions, directions * weights[:, block, None])
    return total


def _blocks(count: int, step: int) -> Iterator[slice]:
    if count <= step:
        yield from [slice(0, count)] * bool(count)
        return
    with progress("third derivatives", count) as bar:
        for start in range(0, count, step):
            yield slice(start, min(start + step, count))
            bar.update(min(step, count - start))
