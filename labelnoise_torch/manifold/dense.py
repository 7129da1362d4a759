"""Frames for small problems: explicit matrices, and all paths at once."""

from typing import Self

import torch
from torch import Tensor
from torch.func import grad, vjp, vmap

from ..support.randomness import generator_for, normal
from .derivatives import Derivatives, each_row
from .errors import AssumptionError, saddle
from .frame import Frame, require_gap
from .precision import (
    HALF_THE_DIGITS,
    MINIMUM_GAP,
    SETTLED_ROUNDINGS,
    SPECTRUM_NOISE,
    epsilon,
    numerical_rank,
)

# A step d off the manifold, the tangent eigenvalues are up to this many times d, against the top.
_BLUR = 100
# Against the size of the point: far enough to feel a quartic wall, near enough to stay in a chart.
_WALK = 0.01


class ExplicitFrame(Frame):
    _basis: Tensor  # Uᵀ

    def coordinates(self, vectors: Tensor) -> Tensor:
        return (vectors if self.scales is None else vectors * self.scales.rsqrt()) @ self._basis.mT

    def normal(self, coordinates: Tensor) -> Tensor:
        return self._stretched(coordinates @ self._basis)

    def _stretched(self, rows: Tensor) -> Tensor:
        """Each times ``√S``."""
        return rows if self.scales is None else rows * self.scales.sqrt()


class HessianFrame(ExplicitFrame):
    """From the eigenvectors of the Hessian, for a loss of unknown form."""

    holds_off_manifold = False

    def __init__(
        self, derivatives: Derivatives, x: Tensor, scales: Tensor | None, rank: int | None = None
    ) -> None:
        super().__init__(derivatives, x, scales)
        identity, chunk = torch.eye(x.shape[1], device="cpu").to(x), derivatives.chunk(len(x))

        def two_derivatives(x: Tensor) -> tuple[Tensor, Tensor]:
            gradient, products = vjp(grad(derivatives.value), x)  # type: ignore[misc]
            return gradient, vmap(products, chunk_size=chunk)(identity)[0]

        self._gradient, hessian = each_row(two_derivatives, x)
        hessian = self._stretched(self._stretched(hessian).mT)
        self._is_finite = hessian.isfinite().all(2).all(1)
        values, vectors = torch.linalg.eigh(hessian.nan_to_num(0, 0, 0))
        self.spectrum = values.flip(1)
        if rank is None:
            rank, _ = numerical_rank(self.spectrum[0], epsilon(x, SPECTRUM_NOISE))
        self.rank, self._basis = rank, vectors.flip(2).mT[:, :rank]

    def moved(self, points: Tensor) -> Self:
        return type(self)(self.derivatives, points, self.scales, self.rank)

    def afresh(self, points: Tensor) -> Self:
        return type(self)(self.derivatives, points, self.scales)

    @property
    def eigenvalues(self) -> Tensor:
        return self.spectrum[:, : self.rank]

    def gradient(self, points: Tensor) -> Tensor:
        return (
            self._gradient if points is self.x else each_row(grad(self.derivatives.value), points)
        )

    def correction(self, points: Tensor, tolerance: float = 0.0) -> Tensor:
        coordinates = self.coordinates(self.push(self.gradient(points))[:, None])
        return self.normal(coordinates / self.eigenvalues[:, None])[:, 0]

    def is_regular(self) -> Tensor:
        rest = torch.nn.functional.pad(self.spectrum[:, self.rank :].abs(), (0, 1)).amax(1)
        return self._is_finite & (self.eigenvalues > MINIMUM_GAP * rest[:, None]).all(1)

    def settled(self, allowed: float) -> Self | None:
        spectrum, gradient = self.spectrum[0], self._stretched(self._gradient).norm().item()
        largest = spectrum.abs().max().item()
        if not gradient <= allowed * largest:
            return None
        blur = max(_BLUR * gradient / (largest or 1.0), epsilon(self.x, HALF_THE_DIGITS))
        if spectrum[-1] < -blur * largest:
            raise saddle(spectrum[-1].item())
        rank = int((spectrum > blur * spectrum[0]).sum())
        frame = self
        if rank != self.rank:
            frame = type(self)(self.derivatives, self.x, self.scales, rank)
        return Frame.settled(frame, allowed)

    def check(self) -> None:
        """Walk a little way along the null space, which has to be made of minimisers."""
        require_gap(self.spectrum[0], epsilon(self.x, SPECTRUM_NOISE))
        x = self.x
        if self.rank == x.shape[1]:
            return
        direction = self.tangent(normal(x[None].shape, x, generator_for(x.device, "walk")))[0]
        length = _WALK * (1 + x.norm().item())
        start = x + length * direction / direction.norm()
        points, is_done = self.retract(start, SETTLED_ROUNDINGS * epsilon(x))
        slope = self._stretched(self.gradient(points)).norm().item()
        if is_done and slope > epsilon(x, HALF_THE_DIGITS) * length * self.eigenvalues[0, 0]:
            raise AssumptionError(
                f"The Hessian has no spectral gap: it is zero in {x.shape[1] - self.rank} "
                f"direction(s), yet a step of {length:.2g} along them meets a gradient of "
                f"{slope:.2g}. The minimum is flat to second order, and is no manifold."
            )
