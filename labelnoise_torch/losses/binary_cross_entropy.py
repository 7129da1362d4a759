"""Binary cross-entropy, on logits or probabilities, with each label flipped on its own."""

import math
from functools import cached_property

import torch
import torch.nn.functional as F
from torch import Tensor

from .family import DiagonalRoot, LossCall, Root
from .laws import Bits, Law, Levels
from .masks import is_certain


class BinaryCrossEntropy(LossCall):
    functions = (F.binary_cross_entropy_with_logits, F.binary_cross_entropy)
    level_name = "flip"

    @cached_property
    def outputs(self) -> Tensor:
        logits = self.input
        if self.function is F.binary_cross_entropy:
            # With its own eps=, the second derivative of logit is NaN at 0 and 1.
            eps = torch.finfo(logits.dtype).eps
            logits = logits.clamp(eps, 1 - eps).logit()
        return torch.atleast_1d(logits)

    @property
    def is_canonical(self) -> bool:
        if self.function is not F.binary_cross_entropy:
            return True
        # A saturated probability has lost its logit, which matters where it is on the wrong side.
        saturated = (self.input - 0.5).abs() >= 0.5 - torch.finfo(self.input.dtype).eps
        return not (saturated & ((self.input - self.target).abs() > 0.5)).any()

    @cached_property
    def _expected_target(self) -> Tensor:
        return self._bits(self.target.detach().to(self.input.dtype), self.level).mean()

    def _bits(self, target: Tensor, flip: float) -> Bits:
        takes_logits = self.function is not F.binary_cross_entropy
        return Bits(target, flip, is_certain(self.input) if takes_logits else self.input == 0)

    def _option(self, name: str) -> Tensor | float:
        value = self.options.get(name)
        return 1.0 if value is None else value.detach()

    @cached_property
    def _masses(self) -> tuple[Tensor, Tensor]:
        """The weights of ``−log σ`` and of ``−log(1 − σ)`` in each term."""
        target, weight = torch.atleast_1d(self._expected_target), self._option("weight")
        return weight * self._option("pos_weight") * target, weight * (1 - target)

    def law(self, noise: Levels) -> Law:
        return self._bits(self.target, noise.flip or 0.0)

    def check(self, noise: Levels) -> None:
        """A target outside [0, 1] marks a term that the caller masks."""

    def expected(self) -> Tensor:
        return self.with_target(
            self._bits(self.target, self.level).mean() if self.level else self.target
        )

    def gradient(self, scale: Tensor) -> Tensor:
        (ones, zeros), logits = self._masses, self.outputs.detach()
        return scale * (zeros * logits.sigmoid() - ones * (-logits).sigmoid())

    def root(self, scale: Tensor, outputs: Tensor) -> Root:
        ones, zeros = self._masses
        return DiagonalRoot(scale * (ones + zeros) * outputs.sigmoid() * (-outputs).sigmoid())

    def ideal(self) -> Tensor:
        ones, zeros = self._masses
        return torch.where(ones + zeros > 0, ones.log() - zeros.log(), 0.0)

    def excess(self) -> Tensor:
        (ones, zeros), logits = self._masses, self.outputs.detach()
        total = (ones + zeros).clamp_min(torch.finfo(ones.dtype).tiny)
        floor = -torch.xlogy(ones, ones / total) - torch.xlogy(zeros, zeros / total)
        return ones * F.softplus(-logits) + zeros * F.softplus(logits) - floor

    def noise_ratio(self) -> Tensor:
        ideal, (ones, zeros) = self.ideal(), self._masses
        probability = ideal.sigmoid()
        slope = self._option("weight") * (
            probability + self._option("pos_weight") * (1 - probability)
        )
        variance = self.level * (1 - self.level) * (slope * (1 - 2 * self.target.detach())).square()
        curvature = (ones + zeros) * probability * (1 - probability)
        return torch.where(curvature > 0, variance / curvature, 0.0)

    def noise_skews(self) -> Tensor:
        """A flip is the rarer outcome, and it pulls the logit away from the label."""
        skewness = (1 - 2 * self.level) / math.sqrt(self.level * (1 - self.level))
        direction = (2 * self.target.detach() - 1).sign() * math.copysign(1, skewness)
        return (direction * abs(skewness) ** (1 / 3) * self.noise_ratio().sqrt())[..., None, None]
