"""The limit of Adam and RMSprop under label noise ``Σ = c H``, where ``S = 1 / (√v + ε)``.

``v`` relaxes to the diagonal of ``Σ``. It also moves with the jitter of the iterate, which adds
the term ``w``, with ``ρ = (1 − β₂) / η``:

    dv = (ρ/η) (diag Σ − v) dt
    dY = −(c/4) P S T[S] dt + (c/4) ρ P w dt
    w  = E[δ ∘ ∂(diag Σ)[δ]] / (√v (√v + ε)),   δ ~ N(0, S Aᵀ (A S Aᵀ + ρ)⁻¹ A S)
"""

import math
from collections.abc import Iterator
from typing import cast

import torch
from torch import Tensor

from ..manifold.frame import Frame, ResidualFrame
from ..manifold.linearisation import Linearisation
from ..support.memory import require
from ..support.randomness import generator_for, signs
from .noise_models import NoiseModel
from .step_rule import StepRule

GROUPS = 4  # of probes, whose scatter gives the error
# With up to this many outputs for each probe, the mean is a sum over the normal directions.
_OUTPUTS_PER_PROBE, _EXACT_NUMBERS = 4, 2**26


class AdaptiveModel(NoiseModel):
    """Its drifts are for a frame from ``at``. The probes stay the same along a path, which keeps
    the drift smooth."""

    def __init__(
        self, constant: float, rule: StepRule, probes: int, rtol: float, seed: int
    ) -> None:
        self._constant, self.rule, self._rtol, self._seed = constant, rule, rtol, seed
        self._each = -(-probes // GROUPS)
        self._shifts = sorted({group.forgetting / rule.rate for group in rule.groups})

    def variances(self, jacobian: Linearisation) -> Tensor:
        """``diag Σ``."""
        return self._constant * jacobian.diagonal()

    def at(self, frame: Frame, moments: Tensor) -> Frame:
        """The frame at the same point, with this ``v``."""
        self.moments = moments
        return cast(ResidualFrame, frame).scaled(cast(Tensor, self.rule.scales(moments)))

    def _is_exact(self, frame: Frame) -> bool:
        outputs, probes = frame.derivatives.outputs, GROUPS * self._each
        fits = outputs * frame.x.numel() <= _EXACT_NUMBERS
        return outputs <= (_OUTPUTS_PER_PROBE if fits else 1) * probes

    def _axes(self, frame: Frame, shift: float) -> Tensor:
        """One group of vectors whose outer products add up to the covariance of ``δ``."""
        lengths = (frame.eigenvalues / (frame.eigenvalues + shift)).sqrt()
        return frame.normal(torch.diag_embed(lengths))

    def _probes(self, frame: ResidualFrame, shift: float) -> Tensor:
        """In each group, they add up to it on average."""
        x, outputs, root = frame.x[0], frame.derivatives.outputs, cast(Tensor, frame.scales).sqrt()
        require(2 * GROUPS * self._each * len(x), x, "The probes of Adam's term", "Lower probes=.")
        probes = x.new_empty(GROUPS, self._each, len(x))
        for number, probe in enumerate(probes.flatten(0, 1)):
            generator = generator_for(x.device, self._seed, "jitter", number)
            target = frame.image(root * signs(x.shape, x, generator))
            target += math.sqrt(shift) * signs(target.shape, x, generator)
            goal = self._rtol * math.sqrt(outputs)
            probe.copy_(frame.least_norm(target, goal, shift, like=("jitter", shift, number)))
        return probes.div_(math.sqrt(self._each))

    def _terms(self, frame: ResidualFrame) -> Iterator[tuple[Tensor, Tensor]]:
        """For each value of ``ρ``: ``T[S]``, and each group's estimate of its part of ``ρ w``."""
        vectors, rule = self._axes if self._is_exact(frame) else self._probes, self.rule
        root = self.moments.sqrt()
        gain = torch.where(root > 0, self._constant / (root * (root + rule.eps)), 0)
        shifts = rule.flat(lambda group: group.forgetting / rule.rate)
        for shift in self._shifts:
            slopes = frame.linearisation.diagonal_slopes
            gradient, sums = slopes(cast(Tensor, frame.scales), vectors(frame, shift))
            yield gradient, sums * gain * torch.where(shifts == shift, shifts, 0)

    def tangent_drifts(self, frame: Frame) -> tuple[Tensor, Tensor]:
        gradients, terms = zip(*self._terms(cast(ResidualFrame, frame)), strict=True)
        moves = self._constant / 4 * (sum(terms) - frame.push(gradients[0]))
        estimates = frame.tangent(moves[None], like="adaptive")[0]
        if len(estimates) > 1:
            self.stderr = (estimates.var(0).sum() / len(estimates)).sqrt().item()
        return torch.zeros_like(frame.x), estimates.mean(0, keepdim=True)
