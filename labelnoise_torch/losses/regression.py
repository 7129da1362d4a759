"""The losses that take ``std``: their target ``y`` becomes ``y + std · ε``.

    mse_loss                     (z − y)²                           mean: the same, plus std²
    huber_loss, smooth_l1_loss   (z − y)² / 2b up to |z − y| = b,   mean: over ε = ±1, or in closed
    and l1_loss, where b = 0     and |z − y| − b / 2 beyond         form for Gaussian noise
    gaussian_nll_loss            (log v + (z − y)² / v) / 2         mean: (z − y)² grows by std²

There is one term for each entry of the outputs ``z``, broadcast against the target.
"""

import math
from collections.abc import Callable
from functools import cached_property

import torch
import torch.nn.functional as F
from torch import Tensor

from ..noise import LabelNoise
from .autodiff import AutodiffCall
from .call import LossCall
from .laws import Gaussian, Law, real_law, widened
from .roots import Blocks, DiagonalRoot, Root


class _Regression(LossCall):
    """A loss on real targets, whose minimum lies at the target."""

    level_name = "std"

    def law(self, noise: LabelNoise) -> Law:
        return real_law(self.target, noise)

    def on_noisy(self, target: Tensor) -> Tensor:
        return self.function(widened(self.input), target, **self.options)

    def ideal(self) -> Tensor:
        return self.target.detach().to(self.input.dtype).expand(self.outputs.shape)


class SquaredError(_Regression):
    """``weight · (z − y)²``, in closed form."""

    functions = (F.mse_loss,)

    @cached_property
    def outputs(self) -> Tensor:
        same = self.input.shape == self.target.shape
        return torch.atleast_1d(self.input if same else self.input.expand(self.term_shape))

    @cached_property
    def _weight(self) -> Tensor:
        weight = self.options.get("weight")
        weight = self.input.new_ones(()) if weight is None else weight.detach()
        return weight.expand(self.outputs.shape)

    @property
    def denominator(self) -> Tensor | int:
        return self.outputs.numel() if self.options.get("weight") is None else self._weight.sum()

    def expected(self) -> Tensor:
        clean = self.with_target(self.target)
        return clean + self.reduce(self.level**2 * self._weight) if self.level else clean

    def gradient(self, scale: Tensor) -> Tensor:
        return 2 * scale * self._weight * (self.outputs.detach() - self.ideal())

    def root(self, scale: Tensor, outputs: Tensor) -> Root:
        return DiagonalRoot(2 * scale * self._weight)

    def excess(self) -> Tensor:
        return self._weight * (self.outputs.detach() - self.ideal()).square()

    def noise_ratio(self) -> Tensor:
        return 2 * self.level**2 * self._weight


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


class Huber(_Regression, AutodiffCall):
    """Huber's loss, smooth L1 and L1: a parabola up to a bend, and straight lines beyond."""

    functions = (F.huber_loss, F.smooth_l1_loss, F.l1_loss)
    is_primary = False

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


class GaussianNll(_Regression, AutodiffCall):
    """With a variance that is learnt, the outputs are ``(..., 2)``: each mean and its variance."""

    functions = (F.gaussian_nll_loss,)
    is_primary = False

    def __init__(self, function: Callable[..., Tensor], args: tuple, kwargs: dict) -> None:
        super().__init__(function, args, {**kwargs, "var": args[2]})

    @cached_property
    def _variance(self) -> Tensor:
        variance = self.options["var"]
        if not isinstance(variance, Tensor):
            variance = self.input.new_tensor(variance)
        if variance.shape != self.input.shape and variance.shape == self.input.shape[:-1]:
            variance = variance[..., None]
        return torch.atleast_1d(variance.expand(self.term_shape))

    @property
    def _is_learnt(self) -> bool:
        return getattr(self.options["var"], "requires_grad", False)

    @property
    def has_other_inputs(self) -> bool:
        return self.target.requires_grad

    @cached_property
    def outputs(self) -> Tensor:
        means = torch.atleast_1d(self.input.expand(self.term_shape))
        return torch.stack([means, self._variance], -1) if self._is_learnt else means

    @property
    def blocks(self) -> Blocks:
        return Blocks(self.outputs.shape, -1 if self._is_learnt else None)

    @property
    def denominator(self) -> int:
        return self.term_shape.numel()

    def terms(self, outputs: Tensor, target: Tensor, spread: float = 0.0) -> Tensor:
        means, variance = outputs.unbind(-1) if self._is_learnt else (outputs, self._variance)
        # torch clamps the value, and lets the gradient through.
        variance = variance.detach().clamp_min(self.options["eps"]) + (variance - variance.detach())
        constant = math.log(2 * math.pi) if self.options["full"] else 0.0
        return (variance.log() + ((means - target).square() + spread**2) / variance + constant) / 2

    def expected_terms(self, outputs: Tensor) -> Tensor:
        return self.terms(outputs, self.target, self.level)

    def ideal(self) -> Tensor:
        means = self.target.detach().to(self.input.dtype).expand(self._variance.shape)
        variance = math.nan if self.irregularity else self.level**2
        return torch.stack([means, means * 0 + variance], -1) if self._is_learnt else means

    @property
    def irregularity(self) -> str | None:
        if not self._is_learnt or self.level**2 > self.options["eps"]:
            return None
        return f"{self.name} falls for ever as its variance shrinks. Use LabelNoise(std=...)."
