"""The losses that take ``flip``: with that probability, a label becomes one of the other classes.

    cross_entropy, nll_loss, kl_div   −Σₖ mₖ log pₖ, with p = softmax(z)
                                      Hessian: (Σₖ mₖ) (diag p − p pᵀ)
    binary cross-entropies            −m₁ log σ(z) − m₀ log σ(−z)
                                      Hessian: (m₁ + m₀) σ(z) σ(−z)

Both are linear in the masses ``m``, so their mean over the flips is the loss on the mean target:
label smoothing. The logits ``z`` of a cross-entropy are ``(..., K)`` here, with the classes last,
where torch has them second.
"""

import math
from collections.abc import Callable
from functools import cached_property
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from ..noise import LabelNoise
from ..support.randomness import signs
from ..support.rounding import rounding
from .call import LossCall
from .laws import Bits, Classes, Law, Rows, is_certain, widened, widest
from .roots import DiagonalRoot, Root, SoftmaxRoot
from .targets import ONE_HOT, sums_to_one

_HALF_ROUNDING = 0.05  # log-probabilities from half precision are normalised within this
_VANISHED = -1e3  # a logit whose probability is zero, even in float64
# For _inverse_divisors: equal steps in log t, out to where less than 1e-13 of the integral is left.
_NODES, _FIRST, _LAST = 160, 1e-13, 40.0


class CrossEntropy(LossCall):
    """The masses ``m`` of a term are its smoothed target times the class weights."""

    functions = (F.cross_entropy, F.nll_loss)
    level_name = "flip"

    def _classes_last(self, tensor: Tensor) -> Tensor:
        if tensor.dim() == 2:
            return tensor
        return tensor[None] if tensor.dim() == 1 else tensor.movedim(1, -1)

    @cached_property
    def outputs(self) -> Tensor:
        return self._classes_last(self.input)

    @property
    def term_shape(self) -> torch.Size:
        return self.input.shape[:1] + self.input.shape[2:] if self.input.dim() > 1 else torch.Size()

    @property
    def _classes(self) -> int:
        return self.input.shape[min(1, self.input.dim() - 1)]

    @property
    def _is_soft(self) -> bool:
        return self.target.is_floating_point()

    @property
    def _ignore_index(self) -> int:
        return self.options.get("ignore_index", -100)

    @property
    def _smoothing(self) -> float:
        return self.options.get("label_smoothing", 0.0)

    @cached_property
    def _counted(self) -> Tensor:
        if self._is_soft:
            return self.input.new_ones(self.outputs.shape[:-1], dtype=torch.bool)
        return torch.atleast_1d(self.target != self._ignore_index)

    @property
    def class_labels(self) -> int:
        return int(self._counted.sum())

    @property
    def has_no_terms(self) -> bool:
        try:
            return not self._counted.any()
        except RuntimeError:  # under vmap, labels that depend on the point cannot be read
            return False

    @property
    def is_canonical(self) -> bool:
        if self.function is F.cross_entropy:
            return True
        # On log-probabilities, and only there, nll_loss is cross-entropy.
        outputs = self.outputs.detach()
        return bool(outputs.logsumexp(-1).abs().max() < rounding(outputs))

    @property
    def _labels(self) -> Tensor:
        """As an index along the classes, with 0 for those that are ignored."""
        return (torch.atleast_1d(self.target) * self._counted).long()[..., None]

    def _rows(self) -> Tensor:
        """The clean target as rows of probabilities, zero where it is ignored."""
        if self._is_soft:
            return self._classes_last(self.target.detach()).to(self.input.dtype)
        rows = torch.zeros(self.outputs.shape, dtype=self.input.dtype, device=self.input.device)
        return rows.scatter_(-1, self._labels, self._counted[..., None].to(rows.dtype))

    @cached_property
    def _possible(self) -> Tensor | None:
        return self.possible_classes(self.outputs)

    @property
    def depends_on_batching(self) -> bool:  # type: ignore[override]
        """Whether the noise moves the divisor of its mean, as it does under class weights."""
        is_weighted = self.options.get("weight") is not None and not self._is_soft
        return is_weighted and bool(self.level) and self.reduction == "mean"

    @cached_property
    def _class_weights(self) -> tuple[Tensor, Tensor] | None:
        """The weights of the labels' classes, and those of the smoothing. If the divisor moves,
        they include its mean inverse, times the count of labels, which is the ``denominator``."""
        if (weight := self.options.get("weight")) is None:
            return None
        if not self.depends_on_batching:
            return weight.detach(), weight.detach()
        weight, labels, counts = weight.detach(), self._labels[..., 0], self._counted.flatten()
        if self._possible is None and self._classes < len(counts):  # equal labels are one group
            rows = torch.eye(self._classes, dtype=widened(self.input).dtype, device=labels.device)
            counts = labels.new_zeros(self._classes).index_add_(0, labels.flatten(), counts.long())
            own, shared = _inverse_divisors(Rows(rows, self.level, -1).mean(), counts, weight)
            own = own[labels]
        else:
            rows = widened(self._expected_rows())
            own, shared = _inverse_divisors(rows.flatten(0, -2), counts, weight)
            own = own.view(rows.shape)
        return own * (weight * counts.sum()), shared * (weight * counts.sum())

    def _weigh(self, rows: Tensor) -> Tensor:
        own, shared = self._class_weights or (None, 1.0)
        rows = rows if own is None else rows * own
        if not self._smoothing:
            return rows
        uniform = self._counted[..., None].to(rows.dtype) / self._classes
        return rows * (1 - self._smoothing) + self._smoothing * shared * uniform

    def _noisy_rows(self) -> Rows:
        return Rows(self._rows(), self.level, -1, self._possible)

    def _expected_rows(self) -> Tensor:
        return self._noisy_rows().mean() if self.level else self._rows()

    @cached_property
    def _masses(self) -> Tensor:
        return self._weigh(self._expected_rows())

    @property
    def denominator(self) -> Tensor | int:
        weight = self.options.get("weight")
        if weight is None or self._is_soft or self.depends_on_batching:
            return self._counted.sum()
        return (self._expected_rows() * weight.detach()).sum()

    def law(self, noise: LabelNoise) -> Law:
        target, flip = self.target, noise.flip or 0.0
        if self._is_soft:
            return Rows(target, flip, min(1, target.dim() - 1), self._possible)
        return Classes(target, flip, self._classes, self._ignore_index, self._possible)

    def _noisy(self, options: dict) -> dict:
        """The options for a drawn target. A label that is flipped onto the ignored class must
        still count, so ``Classes`` marks the ignored ones with −100 instead."""
        is_a_class = 0 <= self._ignore_index < self._classes and not self._is_soft
        return {**options, "ignore_index": -100} if is_a_class else options

    def on_noisy(self, target: Tensor) -> Tensor:
        return self.function(self.input, target, **self._noisy(self.options))

    def expected(self) -> Tensor:
        if not self.level:
            return self.with_target(self.target)
        if self._is_soft:
            axis = min(1, self.target.dim() - 1)
            return self.with_target(Rows(self.target, self.level, axis, self._possible).mean())
        is_logits = self.function is F.cross_entropy
        log_probabilities = self.outputs.log_softmax(-1) if is_logits else self.outputs
        if self._possible is not None:  # 0 · ∞ would be NaN
            log_probabilities = torch.where(self._masses > 0, log_probabilities, 0.0)
        return self.reduce(-(self._masses * log_probabilities).sum(-1))

    @property
    def _is_one_hot(self) -> bool:
        """If so, the ``_masses``, which are as large as the logits, need not be formed."""
        is_plain = not (self._is_soft or self._smoothing or self.level)
        return is_plain and self.options.get("weight") is None

    @property
    def term_weights(self) -> Tensor:
        if self._is_soft or self.options.get("weight") is not None:
            return self._masses.sum(-1)
        return self._counted.to(self.input.dtype)

    def gradient(self, scale: Tensor) -> Tensor:
        probabilities, total = self.outputs.detach().softmax(-1), self.term_weights[..., None]
        if not self._is_one_hot:
            return probabilities.mul_(total).sub_(self._masses).mul_(scale[..., None])
        probabilities.scatter_add_(-1, self._labels, -total)
        return probabilities.mul_(total * scale[..., None])

    def root(self, scale: Tensor, outputs: Tensor) -> Root:
        return SoftmaxRoot(outputs.softmax(-1), scale * self.term_weights)

    @property
    def lack_of_root(self) -> str | None:
        def are_normalised() -> bool:
            return not (widened(self.outputs.detach()).logsumexp(-1).abs() > _HALF_ROUNDING).any()

        if self.function is not F.cross_entropy and not self.remembered("logs", are_normalised):
            return f"The input of {self.name} is not log-probabilities. Use log_softmax."
        return super().lack_of_root

    def probes(self, generator: torch.Generator) -> tuple[Tensor, Tensor]:
        """``√p ε − p (√p · ε)``, which takes fewer passes over a vocabulary than the root does."""
        is_plain = not self._is_soft and self.options.get("weight") is None
        mass = self._counted if is_plain else widened(self._masses).sum(-1)
        probabilities = widened(self.outputs.detach()).softmax(-1)
        probe = signs(probabilities.shape, probabilities, generator).mul_(probabilities.sqrt())
        probe.addcmul_(probabilities, probe.sum(-1, keepdim=True), value=-1)
        probe.mul_(mass.to(probe.dtype).sqrt()[..., None])
        return probe, probe

    def ideal(self) -> Tensor:
        total = self._masses.sum(-1, keepdim=True)
        ideal = torch.where(total > 0, (self._masses / total).log(), 0.0)
        return ideal if self.ruled_out is None else ideal.masked_fill(self.ruled_out, _VANISHED)

    @property
    def ruled_out(self) -> Tensor | None:  # type: ignore[override]
        return None if self._possible is None else ~self._possible & (self._masses == 0)

    def excess(self) -> Tensor:
        gap = self.ideal() - self.outputs.detach().log_softmax(-1)
        return torch.where(self._masses > 0, self._masses * gap, 0.0).sum(-1)

    def noise_ratio(self) -> Tensor | None:
        if self._is_soft or self._smoothing or self.options.get("weight") is not None:
            return None
        return self._counted.to(self.input.dtype)

    def noise_blocks(self) -> Tensor:
        return self._noise_columns(2)

    def noise_skews(self) -> Tensor:
        return self._noise_columns(3)

    def _noise_columns(self, moment: int) -> Tensor:
        """One for each rotation of the label, weighted by that root of its probability."""
        law, ideal = self._noisy_rows(), self.ideal()
        probabilities, total = ideal.softmax(-1), self._masses.sum(-1, keepdim=True)
        root = self.root(total.new_ones(()), ideal)
        columns = []
        for outcome, chance in enumerate(law.chances.tolist()):
            masses = self._weigh(law.together(outcome))
            gradient = probabilities * masses.sum(-1, keepdim=True) - masses
            # The gradient sums to zero, so dividing by the masses inverts S Sᵀ on it.
            solved = torch.where(self._masses > 0, gradient / self._masses, 0.0)
            columns.append(chance ** (1 / moment) * root.transpose(solved))
        return torch.stack(columns, -1)


def _inverse_divisors(chances: Tensor, counts: Tensor, weight: Tensor) -> tuple[Tensor, Tensor]:
    """``E[1 / S | yᵢ = k]``, of shape ``(groups, K)``, and ``E[1 / S]``.

    Under class weights the mean loss is ``Σᵢ w(yᵢ) ℓᵢ / S``, whose divisor ``S = Σᵢ w(yᵢ)`` moves
    with the labels. As ``1 / S = ∫ exp(−t S) dt`` and the labels are independent,

        E[1 / S | yᵢ = k] = ∫ exp(−t wₖ) Π_{j ≠ i} φⱼ(t) dt,    with φⱼ(t) = E exp(−t w(yⱼ))

    ``counts[g]`` labels have the ``chances[g]`` of each class. Draws with ``S = 0`` count as zero.
    """
    dtype, wide = chances.dtype, widest(chances)
    chances, counts, weight = (each.to(wide) for each in (chances, counts, weight))
    low = (_FIRST / (counts.sum().clamp_min(1) * weight.max())).log()
    high = (_LAST / torch.where(weight > 0, weight, weight.max()).min()).log()
    step = (high - low) / (_NODES - 1)
    t = (low + step * torch.arange(_NODES, device=weight.device)).exp()
    decays = (-t[:, None] * weight).exp()
    logs = (chances @ decays.T).clamp_min(torch.finfo(wide).tiny).log()
    total = counts @ logs
    given = ((total - logs).clamp_max(0).exp() * (step * t)) @ decays
    return given.to(dtype), ((total.exp() - total[-1].exp()) @ (step * t)).to(dtype)


class LinearCrossEntropy(CrossEntropy):
    """Cross-entropy fused with the last linear layer, in the releases of torch that have it.

    Training keeps the fused kernel, which saves memory. A measurement forms the logits.
    """

    functions = tuple(filter(None, [getattr(F, "linear_cross_entropy", None)]))
    is_primary = False

    def __init__(self, function: Callable[..., Tensor], args: tuple, kwargs: dict) -> None:
        self._fused, (self._hidden, self._head, self.target) = function, args
        self._fused_options: dict[str, Any] = kwargs
        self.function, self.noise, self.memory = F.cross_entropy, None, {}
        shared = "weight", "reduction", "ignore_index", "label_smoothing"
        self.options = {key: kwargs[key] for key in shared if kwargs.get(key) is not None}

    @property
    def name(self) -> str:
        return self._fused.__name__

    @property
    def sources(self) -> list[Tensor]:
        bias = self._fused_options.get("linear_bias")
        return [self._hidden, self._head, *([] if bias is None else [bias])]

    @property
    def is_trained_on(self) -> bool:
        return torch.is_grad_enabled() and any(source.requires_grad for source in self.sources)

    @cached_property
    def input(self) -> Tensor:  # type: ignore[override]
        hidden, head, *bias = self.sources
        logits = F.linear(hidden, head.flatten(0, -2), *(each.flatten() for each in bias))
        return logits.unflatten(-1, head.shape[:-1]) if head.dim() > 2 else logits

    @property
    def _classes(self) -> int:
        return len(self._head)

    @cached_property
    def _possible(self) -> Tensor | None:
        """Only the bias can rule a class out."""
        bias = self._fused_options.get("linear_bias")
        possible = None if bias is None or bias.dim() > 1 else self.possible_classes(bias)
        return None if possible is None else possible.expand(*self._hidden.shape[:-1], -1)

    def on_noisy(self, target: Tensor) -> Tensor:
        return self._fused(self._hidden, self._head, target, **self._noisy(self._fused_options))


class KlDivergence(CrossEntropy):
    """Cross-entropy on a soft target, less that target's entropy."""

    functions = (F.kl_div,)  # type: ignore[assignment]
    is_primary = False
    _is_even = True  # whether the classes of a row weigh the same in the total

    @cached_property
    def _probabilities(self) -> Tensor:
        target = self.target.exp() if self.options["log_target"] else self.target
        return torch.atleast_1d(target.expand(self.term_shape))

    @cached_property
    def _axis(self) -> int:
        """The last axis, unless the target adds up to one along the second alone."""
        rows = self._probabilities
        is_last = rows.dim() <= 2 or self.remembered("is_last", lambda: sums_to_one(rows, -1))
        return -1 if is_last else 1

    @cached_property
    def outputs(self) -> Tensor:
        return torch.atleast_2d(self.input.expand(self.term_shape)).movedim(self._axis, -1)

    @property
    def term_shape(self) -> torch.Size:
        return torch.broadcast_shapes(self.input.shape, self.target.shape)

    @property
    def _classes(self) -> int:
        return self.outputs.shape[-1]

    @property
    def reduction(self) -> str:
        return super().reduction.replace("batchmean", "mean")

    @property
    def denominator(self) -> int:
        is_by_row = super().reduction == "batchmean" and self.input.dim()
        return len(self.input) if is_by_row else self.term_shape.numel()

    def _rows(self) -> Tensor:
        rows = self._probabilities.detach().movedim(self._axis, -1)
        return rows.reshape(self.outputs.shape).to(self.input.dtype)

    @cached_property
    def _possible(self) -> Tensor | None:
        """The target may be logarithms, which would not show the classes that it has."""
        possible = self.possible_classes(self.outputs)
        return None if possible is None else possible | (self._rows() > 0)

    def set_scale(self, sensitivity: Tensor) -> None:
        if self.reduction == "none":
            rows = torch.atleast_1d(sensitivity).movedim(self._axis, -1)
            self._is_even = rows.stride(-1) == 0 or bool((rows == rows[..., :1]).all())
            sensitivity = rows.mean(-1)
        super().set_scale(sensitivity)

    @property
    def is_canonical(self) -> bool:
        return self._is_even and super().is_canonical

    @property
    def lack_of_root(self) -> str | None:
        if self._is_even:
            return super().lack_of_root
        return "The classes of a kl_div have weights of their own. Write it as a CustomLoss."

    def check(self, noise: LabelNoise) -> None:
        if not sums_to_one(self._probabilities, self._axis):
            raise ValueError(
                "flip= moves probability between classes, but the target of this kl_div does not "
                "add up to 1 over its second or last axis. Normalise it, or choose the labels "
                "that are noisy with optimizer.perturb(target)."
            )

    def law(self, noise: LabelNoise) -> Law:
        if not self.target.is_floating_point():
            raise ValueError(ONE_HOT)
        target = torch.atleast_1d(self.target.expand(self.term_shape))
        return Rows(target, noise.flip or 0.0, self._axis, self._possible)

    def expected(self) -> Tensor:
        if not self.level:
            return self.with_target(self.target)
        options = {"reduction": "none", "log_target": self.options["log_target"]}
        own = F.kl_div(torch.zeros_like(self._probabilities), self.target, **options)
        own, mean = (
            Rows(rows, self.level, self._axis, self._possible).mean()
            for rows in (own, self._probabilities)
        )
        return self.reduce(own - mean * self.input)


class BinaryCrossEntropy(LossCall):
    """On logits or on probabilities. The ``outputs`` are logits in both cases."""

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

    def law(self, noise: LabelNoise) -> Law:
        return self._bits(self.target, noise.flip or 0.0)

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
