"""Huber's loss, smooth L1 and L1: a parabola up to a bend, and straight lines beyond."""

import math
from functools import cached_property

import torch
import torch.nn.functional as F
from torch import Tensor

from .autodiff import AutodiffCall
from .laws import Gaussian, Law, Levels, real_law, widened


def _density(deviations: Tensor) -> Tensor:
    return (-deviations.square() / 2).exp() / math.sqrt(2 * math.pi)


def _gaussian_mean(errors: Tensor, std: float, bend: float) -> Tensor:
    """The mean of the unit-slope loss of ``errors + std · N(0, 1)``.

    Quadrature would miss the curvature at the bends, which for L1 is all there is.
    """
    r = errors if errors.is_mps else errors.double()  # a narrow bend cancels many digits
    low, high = (-bend - r) / std, (bend - r) / std
    below, above = torch.special.ndtr(low), torch.special.ndtr(-high)
    at_low, at_high = std * _density(low), std * _density(high)
    mean = (r - bend / 2) * above - (r + bend / 2) * below + at_low + at_high
    if bend:
        squares = (r.square() + std**2) * (1 - below - above)
        mean = mean + (squares + (r - bend) * at_low - (r + bend) * at_high) / (2 * bend)
    return mean.to(errors.dtype)


class Huber(AutodiffCall):
    functions = (F.huber_loss, F.smooth_l1_loss, F.l1_loss)
    level_name, is_primary = "std", False

    @cached_property
    def outputs(self) -> Tensor:
        return torch.atleast_1d(self.input.expand(self.term_shape))

    @property
    def _bend(self) -> float:
        return self.options.get("delta", self.options.get("beta", 0.0))

    @property
    def _slope(self) -> Tensor | float:
        weight, slope = self.options.get("weight"), self.options.get("delta", 1.0)
        return slope if weight is None else weight * slope

    @property
    def denominator(self) -> Tensor | int:
        weight = self.options.get("weight") if self.function is F.l1_loss else None
        return self.outputs.numel() if weight is None else weight.sum()

    def law(self, noise: Levels) -> Law:
        return real_law(self.target, noise)

    def on_noisy(self, target: Tensor) -> Tensor:
        return self.function(widened(self.input), target, **self.options)

    def terms(self, outputs: Tensor, target: Tensor) -> Tensor:
        errors, bend = outputs - target, self._bend
        if not bend:
            return self._slope * errors.abs()
        # Right on the bend, each side counts half, as it does in a finite difference.
        inside = (1 + (bend - errors.detach().abs()).sign()) / 2
        line = errors * errors.detach().sign() - bend / 2
        return self._slope * (inside * errors * errors / (2 * bend) + (1 - inside) * line)

    @property
    def _is_gaussian(self) -> bool:
        return self.noise is not None and isinstance(self.law(self.noise), Gaussian)

    def expected_terms(self, outputs: Tensor) -> Tensor:
        if not self._is_gaussian:
            return super().expected_terms(outputs)
        return self._slope * _gaussian_mean(outputs - self.target, self.level, self._bend)

    def ideal(self) -> Tensor:
        return self.target.detach().to(self.input.dtype).expand(self.outputs.shape)

    @property
    def irregularity(self) -> str | None:
        if self._is_gaussian or self.level < self._bend:
            return None
        return (
            f"{self.name} has no curvature at its minimum unless std is below its bend, which is "
            f'at {self._bend:g}. Lower std, or use distribution="gaussian".'
        )

    def noise_ratio(self) -> Tensor:
        """The mean square of the slope, over the mean curvature."""
        std, bend = self.level, self._bend
        if not self._is_gaussian:
            ratio = std**2 / bend
        elif not bend:
            ratio = std * math.sqrt(math.pi / 2)
        else:
            reach = bend / std
            inside = math.erf(reach / math.sqrt(2))
            edges = reach * math.exp(-(reach**2) / 2) * math.sqrt(2 / math.pi)
            ratio = bend * ((inside - edges) / reach**2 + 1 - inside) / inside
        return ratio * self._slope * torch.ones_like(self.ideal())

    def noise_blocks(self) -> Tensor:
        return self.noise_ratio().sqrt()[..., None, None]

    def noise_skews(self) -> None:
        return None
