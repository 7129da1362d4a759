"""The limit of Adam and RMSprop under label noise ``Σ = c H``, where ``S = 1 / (√v + ε)``.

``v``, the running mean of the squared gradients, relaxes to the diagonal of ``Σ``. It also moves
with the jitter ``δ`` of the iterate about the manifold, and with the gradient noise ``g`` itself,
which adds the terms ``w`` and ``s``. With the *shift* ``ρ = (1 − β₂) / η``:

    dv = (ρ/η) (diag Σ − v) dt
    dY = P (−(c/4) S T[S] + ρ ((c/4) w + s/2) / (√v (√v + ε))) dt
    w  = E[δ ∘ ∂(diag Σ)[δ]],   δ ~ N(0, J),   J = S Aᵀ (A S Aᵀ + ρ)⁻¹ A S
    s  = E[g ∘ g ∘ (S − J) g]

``v``, ``w`` and ``s`` have the shape ``(D,)``, and ``∘`` is the product entry by entry.
``AdamDynamics`` computes the drift, and ``AdamStepper`` follows it. The least accurate weights are
those into units that Adam switches off: their error is up to 50 times ``rtol``.
"""

import math
from typing import cast

import torch
from torch import Tensor
from tqdm import tqdm

from ..linalg.exponential import relaxation_weights
from ..linalg.stepping import BOGACKI_SHAMPINE
from ..manifold import AssumptionError, Frame, Geometry, Linearisation, ResidualFrame
from ..noise import LabelNoise
from ..support.memory import require
from ..support.randomness import generator_for, signs
from .drift import Dynamics, PointFunction
from .label_noise import LabelSkew, noise_constant
from .step_rule import StepRule, Training
from .steppers import FlowStepper

_GROUPS, _STEP_GROUPS = 4, 2  # of probes, whose scatter gives the error: of a drift, and of a step
_PROBE_RTOL = 0.1  # of the solve for a probe, by its last steps. What is left is far smaller
# With up to this many outputs for each probe, the means are sums, and have no error.
_OUTPUTS_PER_PROBE, _EXACT_NUMBERS = 8, 2**26
_OUTCOMES_PER_PROBE = 2
_RATE_PROBES = 8  # the rates are only compared with one another, by factors of 100

# A parameter is *fast* if it returns to its rest, where its drift is zero, at this many times the
# usual rate. Only a fast one may be *frozen* there, so that it does not force short steps.
_FAST = 100
# Together, the frozen may be this share of the tolerance from their rest. The distance of one that
# is frozen already is scaled by the second share, so that it does not go back and forth.
_FROM_REST, _ONCE_FROZEN = 0.3, 0.3
# Steps at the edge of stability keep a parameter a few of its tolerances from rest, so the fast
# ones get a tolerance that is this many times tighter.
_FAST_ERROR_WEIGHT = 20
_SHORTEST_PATH = 0.01  # against the size of the point, for that tolerance at the start
_CREEP = 0.01  # the rate of a frozen one, times the whole time. Zero would hide its drift
_FADED = 1e-4  # of the noise at the start
_MOST_SHORT_STEPS = 2000  # that are shorter than one step of the optimizer itself

_TOO_FAST = "the drift changed within single steps of the optimizer, so its rate is too large"


class AdamDynamics(Dynamics):
    """Adam's drift. It needs a frame from ``with_moments``, which also sets ``moments`` to that
    frame's ``v``.

    Where ``w`` and ``s`` are sampled, their probes come from ``seed``. A path takes a few fresh
    ones for each step, and holds their terms through it: the drift is then smooth within a step,
    and the errors of the steps average out.
    """

    def __init__(
        self,
        rule: StepRule,
        extra_drift: PointFunction | None,
        geometry: Geometry,
        training: Training,
        seed: int,
    ) -> None:
        super().__init__(rule, extra_drift)
        if not isinstance(training.noise, LabelNoise):
            raise AssumptionError(
                f"The limit of Adam and RMSprop is known only under LabelNoise, got "
                f"{training.noise}. Use label noise, or SGD."
            )
        constant, steps_per_epoch = noise_constant(geometry, training.batch_size)
        if constant is None:
            raise AssumptionError(
                "The limit of Adam and RMSprop needs label noise whose covariance is a multiple of "
                "the Hessian. Use one loss without class weights, smoothing or soft targets."
            )
        self._constant, self._skew = constant, LabelSkew(geometry, steps_per_epoch)
        self._given_moments, self._seed = training.moments, seed
        self._probes = _GROUPS * math.ceil(training.probes / _GROUPS)
        self._shape = _GROUPS, self._probes // _GROUPS  # of the next probes: groups, and in each
        self._draws = 0
        self._held: Tensor | None = None  # the sampled terms, before they are projected
        self._shifts = sorted({group.forgetting / rule.rate for group in rule.groups})

    def variances(self, jacobian: Linearisation) -> Tensor:
        """``diag Σ``."""
        return self._constant * jacobian.diagonal()

    def _first_moments(self, jacobian: Linearisation) -> Tensor:
        """The optimizer's ``v``, and where it has none the value at which that would settle."""
        settled = self.variances(jacobian)
        if self._given_moments is None:
            return settled
        given = self._given_moments.to(settled)
        # After training without noise v may be zero, but the first noisy step adds this much.
        least = settled * self.rule.flat(lambda group: group.forgetting)
        return torch.where(given.isnan(), settled, given.maximum(least))

    def first_scales(self, geometry: Geometry) -> Tensor | None:
        jacobian = Linearisation(geometry.derivatives, geometry.start)
        return self.rule.scales(self._first_moments(jacobian))

    def first_frame(self, frame: Frame) -> Frame:
        return self.with_moments(frame, self._first_moments(frame.linearisation))

    def with_moments(self, frame: Frame, moments: Tensor, slowing: Tensor | float = 1.0) -> Frame:
        """The frame at the same point with this ``v``. Parameters move at ``slowing`` times their
        speed in it."""
        self.moments, self._scales = moments, cast(Tensor, self.rule.scales(moments))
        return cast(ResidualFrame, frame).scaled(self._scales * slowing)

    def rates(self, frame: Frame) -> Tensor:
        """Roughly how fast each parameter, on its own, returns to where its drift is zero."""
        generator = generator_for(frame.x.device, "rates")
        stiffness = frame.linearisation.sensitivities(self._scales, _RATE_PROBES, generator)
        decay = self.rule.decay(torch.ones_like(stiffness), self._scales)
        return self._constant / 2 * self._scales * stiffness - decay

    def can_sum(self, frame: Frame) -> bool:
        """Whether the outputs are few enough for ``w`` and ``s`` to be summed, and not sampled."""
        size = max(frame.derivatives.outputs, len(self._skew) // 2)
        fits = size * frame.x.numel() <= _EXACT_NUMBERS
        return size <= (_OUTPUTS_PER_PROBE if fits else 1) * self._probes

    @property
    def longest_share(self) -> float:
        """Of a path, for one step. Held terms lag by half a step, which the step's error does not
        show. This makes the lag shrink as the error of the probes does."""
        return self._probes**-0.5

    def draw_anew(self, share: float) -> None:
        """For a step that covers this ``share`` of the path, and so gets that of the probes."""
        self._shape = _STEP_GROUPS, max(round(share * self._probes / _STEP_GROUPS), 1)
        self._draws, self._held = self._draws + 1, None

    def _summed(self, frame: ResidualFrame, shift: float) -> tuple[Tensor, Tensor]:
        """One group of vectors whose outer products add up to ``J``, and ``s``. Their shapes are
        ``(groups, j, D)`` and ``(groups, D)``."""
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
        x, root, (groups, each) = frame.x[0], cast(Tensor, frame.scales).sqrt(), self._shape
        require(2 * groups * each * len(x), x, "The probes of Adam's drift", "Lower probes=.")
        generator = generator_for(x.device, self._seed, "adaptive", self._draws)
        jitters, skews = x.new_empty(groups, each, len(x)), x.new_zeros(groups, len(x))
        for jitter in jitters.flatten(0, 1):
            # The covariance of this target is A S Aᵀ + shift, so that of the move is J.
            target = frame.image(root[None] * signs(x.shape, x, generator))
            target += math.sqrt(shift) * signs(target[0].shape, x, generator)
            jitter.copy_(frame.least_norm(target, shift, atol=0, rtol=_PROBE_RTOL)[0])
        count = _OUTCOMES_PER_PROBE * each
        outcomes = self._skew.sample(groups * count, generator) if len(self._skew) else ()
        for number, outcome in enumerate(outcomes):
            response = frame.least_norm(outcome[None], shift, atol=0, rtol=_PROBE_RTOL)
            skews[number // count] += frame.linearisation.transpose(outcome).square_() * response[0]
        return jitters.div_(math.sqrt(each)), skews.mul_(shift / count)

    def tangent_drifts(self, frame: Frame) -> tuple[Tensor, Tensor]:
        frame = cast(ResidualFrame, frame)
        if self._held is None:
            gradient, moves = self._slope_and_moves(frame)
            self._held = None if self.can_sum(frame) else moves.mean(0, keepdim=True)
        else:
            gradient, moves = frame.linearisation.trace_gradient(self._scales), self._held
        total = moves - self._constant / 4 * frame.push(gradient)
        estimates = frame.tangent(total[None], key="adam")[0]
        if len(estimates) > 1:
            self.stderr = (estimates.var(0).sum() / len(estimates)).sqrt().item()
        return torch.zeros_like(frame.x), estimates.mean(0, keepdim=True)

    def _slope_and_moves(self, frame: ResidualFrame) -> tuple[Tensor, Tensor]:
        """``T[S]``, and the terms of ``w`` and ``s`` from each group of probes."""
        rule, c, root = self.rule, self._constant, self.moments.sqrt()
        means = self._summed if self.can_sum(frame) else self._sampled
        gain = torch.where(root > 0, 1 / (root * (root + rule.eps)), 0)
        shifts, moves = rule.flat(lambda group: group.forgetting / rule.rate), []
        for shift in self._shifts:  # each serves the parameters that have it
            jitters, skews = means(frame, shift)
            gradient, sums = frame.linearisation.diagonal_slopes(self._scales, jitters)
            moves.append((c**2 / 4 * sums + skews / 2) * gain * shifts * (shifts == shift))
        return gradient, sum(moves[1:], moves[0])


class AdamStepper(FlowStepper):
    """The flow of Adam, which is stiff in two ways.

    The equation for ``v`` is stiff. It is linear, and its target ``diag Σ`` depends on the point
    alone, so it is integrated exactly through the targets at the stages so far.

    And Adam switches whole units off within a finite time. Their ``v`` then goes to zero, and the
    rate at which their weights are held at rest grows without bound. Once they have come to rest,
    to within the tolerance, they are frozen there: their speed is cut to almost nothing.
    """

    dynamics: AdamDynamics
    moments: Tensor

    def __init__(
        self, dynamics: AdamDynamics, frame: Frame, end: float, rtol: float, bar: tqdm
    ) -> None:
        dynamics.draw_anew(dynamics.longest_share)
        super().__init__(dynamics, frame, end, rtol, bar, BOGACKI_SHAMPINE)
        if not dynamics.can_sum(frame):
            self.longest = dynamics.longest_share * end
        self.moments, self._slowing = dynamics.moments, torch.ones_like(frame.x[0])
        self._first_targets = dynamics.variances(frame.linearisation)
        self._targets, self._short_steps = [self._first_targets], 0
        if end:
            self._freeze_at_rest()
            self.step = self._first_step()

    def _at_stage(self, frame: Frame, stage: int, step: float) -> Frame:
        rule, nodes = self.dynamics.rule, self._tableau.nodes[: stage + 1]
        self._targets[stage:] = [self.dynamics.variances(frame.linearisation)]
        weights = {
            forgetting: relaxation_weights(
                step * forgetting / rule.rate**2, nodes, self._tableau.stage_errors
            )
            for forgetting in {group.forgetting for group in rule.groups}
        }
        values, moments = [self.moments, *self._targets], torch.zeros_like(self.moments)
        for place, value in enumerate(values):
            moments += value * rule.flat(lambda g, place=place: weights[g.forgetting][place])  # type: ignore[misc]
        # A parabola through positive targets can dip below zero, which the true v never does.
        moments = moments.maximum(torch.stack(values).amin(0) / 2)
        return self.dynamics.with_moments(frame, moments, self._slowing)

    def accept(self, state: tuple[Frame, list[Tensor]], step: float) -> None:
        self.moments, self._targets = self.dynamics.moments, self._targets[-1:]
        super().accept(state, step)
        if self.time < self._end:
            self._freeze_at_rest()
        has_faded = (self.moments < _FADED * self._first_targets) | (self._slowing < 1)
        self.faded = int(has_faded.sum())
        if step < self.dynamics.rule.rate**2:
            self._short_steps += 1
        if self._short_steps > _MOST_SHORT_STEPS:
            self._exit(0, _TOO_FAST)

    def _freeze_at_rest(self) -> None:
        """Choose anew which fast parameters are frozen: those that are nearest to their rest. The
        next step gets its velocity from that, and from fresh probes."""
        rates, was_frozen = self.dynamics.rates(self.frame), self._slowing < 1
        # The usual rate is a mean of roots, weighted by the noise, so dying units have no say.
        weights = self._targets[0] * (rates > 0)
        usual = (rates**0.25 @ weights / weights.sum()).nan_to_num() ** 4
        is_fast = rates > (_FAST * usual).clamp_min(_FAST / self._end)
        to_rest = (
            self.velocity[0] / (self._slowing * rates) * torch.where(was_frozen, _ONCE_FROZEN, 1)
        )
        self._error_weights = torch.where(is_fast & ~was_frozen, _FAST_ERROR_WEIGHT, 1)
        places = is_fast.nonzero()[:, 0]
        squares, order = to_rest[places].square().sort()
        allowed = _FROM_REST * self._tolerance(_SHORTEST_PATH * self._scale)
        frozen = places[order[squares.cumsum(0) <= allowed**2]]
        if len(frozen) or was_frozen.any():
            self._slowing = torch.ones_like(rates)
            self._slowing[frozen] = _CREEP / self._end / rates[frozen]
            self.frame = self.dynamics.with_moments(self.frame, self.moments, self._slowing)
        if len(frozen) or was_frozen.any() or (self.time and not self.dynamics.can_sum(self.frame)):
            self.dynamics.draw_anew(self.choose_step(self._end - self.time) / self._end)
            self.velocity = self.dynamics.velocity(self.frame)
