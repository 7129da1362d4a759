"""The limit of Adam and RMSprop under label noise ``Σ = c H``, where ``S = 1 / (√v + ε)``.

``v`` relaxes to the diagonal of ``Σ``. It also moves with the jitter ``δ`` of the iterate, and with
the gradient noise ``g`` itself, which adds the terms ``w`` and ``s``. With ``ρ = (1 − β₂) / η``
and ``M = S Aᵀ (A S Aᵀ + ρ)⁻¹ A S``:

    dv = (ρ/η) (diag Σ − v) dt
    dY = P (−(c/4) S T[S] + ρ ((c/4) w + s/2) / (√v (√v + ε))) dt
    w  = E[δ ∘ ∂(diag Σ)[δ]],   δ ~ N(0, M)
    s  = E[g ∘ g ∘ (S − M) g]
"""

import math
from typing import cast

import torch
from torch import Tensor

from ..manifold import Frame, Linearisation, ResidualFrame
from ..support.memory import require
from ..support.randomness import generator_for, signs
from .label_skew import LabelSkew
from .noise_models import NoiseModel
from .step_rule import StepRule

_GROUPS = 4  # of probes, whose scatter gives the error
# With up to this many outputs for each probe, the means are sums, and have no error.
_OUTPUTS_PER_PROBE, _EXACT_NUMBERS = 8, 2**26
_OUTCOMES_PER_PROBE = 2
_RATE_PROBES = 8


class AdaptiveModel(NoiseModel):
    """Its drifts are for a frame from ``at``. The probes stay the same along a path, which keeps
    the drift smooth. ``rtol`` is the accuracy of its solves."""

    def __init__(
        self, constant: float, skew: LabelSkew, rule: StepRule, probes: int, rtol: float, seed: int
    ) -> None:
        self._constant, self._skew, self.rule = constant, skew, rule
        self._each, self._rtol, self._seed = -(-probes // _GROUPS), rtol, seed
        self._shifts = sorted({group.forgetting / rule.rate for group in rule.groups})

    def variances(self, jacobian: Linearisation) -> Tensor:
        """``diag Σ``."""
        return self._constant * jacobian.diagonal()

    def at(self, frame: Frame, moments: Tensor, slowing: Tensor | float = 1.0) -> Frame:
        """The frame at the same point with this ``v``, in which parameters may move more slowly."""
        self.moments, self._scales = moments, cast(Tensor, self.rule.scales(moments))
        return cast(ResidualFrame, frame).scaled(self._scales * slowing)

    def rates(self, frame: Frame) -> Tensor:
        """Roughly how fast each parameter, on its own, returns to where its drift is zero."""
        generator = generator_for(frame.x.device, "rates")
        bends = frame.linearisation.bends(self._scales, _RATE_PROBES, generator)
        decay = self.rule.decay(torch.ones_like(bends), self._scales)
        return self._constant / 2 * self._scales * bends - decay

    def _is_exact(self, frame: Frame) -> bool:
        size, probes = max(frame.derivatives.outputs, len(self._skew) // 2), _GROUPS * self._each
        fits = size * frame.x.numel() <= _EXACT_NUMBERS
        return size <= (_OUTPUTS_PER_PROBE if fits else 1) * probes

    def _summed(self, frame: ResidualFrame, shift: float) -> tuple[Tensor, Tensor]:
        """One group of vectors whose outer products add up to ``M``, and ``s``."""
        values = frame.eigenvalues
        jitters = frame.normal(torch.diag_embed((values / (values + shift)).sqrt()))
        if not len(self._skew):
            return jitters, torch.zeros_like(frame.x)
        coordinates = self._skew.all() @ frame.output_axes.mT * values.sqrt()
        gradients = frame.normal(coordinates) / cast(Tensor, frame.scales)
        responses = frame.normal(coordinates * shift / (values + shift))
        return jitters, (gradients.square() * responses).sum(1)

    def _sampled(self, frame: ResidualFrame, shift: float) -> tuple[Tensor, Tensor]:
        """The same for each of several groups, and right on average."""
        x, root = frame.x[0], cast(Tensor, frame.scales).sqrt()
        require(
            2 * _GROUPS * self._each * len(x), x, "The probes of Adam's drift", "Lower probes=."
        )
        generator = generator_for(x.device, self._seed, "adaptive")
        jitters, skews = x.new_empty(_GROUPS, self._each, len(x)), x.new_zeros(_GROUPS, len(x))
        for number, jitter in enumerate(jitters.flatten(0, 1)):
            target = frame.image(root * signs(x.shape, x, generator))
            target += math.sqrt(shift) * signs(target.shape, x, generator)
            goal = self._rtol * math.sqrt(len(target))
            jitter.copy_(frame.least_norm(target, goal, shift, like=("jitter", shift, number)))
        count = _OUTCOMES_PER_PROBE * self._each
        outcomes = self._skew.sample(_GROUPS * count, generator) if len(self._skew) else ()
        for number, outcome in enumerate(outcomes):
            goal = self._rtol * outcome.norm().item() / math.sqrt(shift)
            response = frame.least_norm(outcome, goal, shift, like=("skew", shift, number))
            skews[number // count] += frame.linearisation.transpose(outcome).square_() * response
        return jitters.div_(math.sqrt(self._each)), skews.mul_(shift / count)

    def tangent_drifts(self, frame: Frame) -> tuple[Tensor, Tensor]:
        frame, rule, c = cast(ResidualFrame, frame), self.rule, self._constant
        means, root = self._summed if self._is_exact(frame) else self._sampled, self.moments.sqrt()
        gain = torch.where(root > 0, 1 / (root * (root + rule.eps)), 0)
        shifts, moves = rule.flat(lambda group: group.forgetting / rule.rate), []
        for shift in self._shifts:
            jitters, skews = means(frame, shift)
            gradient, sums = frame.linearisation.diagonal_slopes(self._scales, jitters)
            moves.append((c**2 / 4 * sums + skews / 2) * gain * shifts * (shifts == shift))
        total = sum(moves, -c / 4 * frame.push(gradient))
        estimates = frame.tangent(total[None], like="adaptive")[0]
        if len(estimates) > 1:
            self.stderr = (estimates.var(0).sum() / len(estimates)).sqrt().item()
        return torch.zeros_like(frame.x), estimates.mean(0, keepdim=True)
