"""Cross-entropy and ``nll_loss``, with each label flipped to one of the other classes."""

from functools import cached_property

import torch
import torch.nn.functional as F
from torch import Tensor

from ..support.randomness import signs
from .class_weights import inverse_divisors
from .family import LossCall, Root
from .laws import Classes, Law, Levels, Rows, widened
from .softmax_root import SoftmaxRoot

_HALF_ROUNDING = 0.05  # log-probabilities from half precision are normalised within this
_VANISHED = -1e3  # a logit whose probability is zero, even in float64


class CrossEntropy(LossCall):
    """Each term is ``−Σₖ mₖ log pₖ``, with ``m`` the smoothed target times the class weights."""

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
        return bool(outputs.logsumexp(-1).abs().max() < 100 * torch.finfo(outputs.dtype).eps)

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
        """Those of the labels, and those of the smoothing. Where the divisor moves, they hold its
        mean inverse, times the count that stands for it as the ``denominator``."""
        if (weight := self.options.get("weight")) is None or not self.depends_on_batching:
            return None if weight is None else (weight.detach(), weight.detach())
        weight, labels, counts = weight.detach(), self._labels[..., 0], self._counted.flatten()
        if self._possible is None and self._classes < len(counts):  # equal labels are one group
            rows = torch.eye(self._classes, dtype=widened(self.input).dtype, device=labels.device)
            counts = labels.new_zeros(self._classes).index_add_(0, labels.flatten(), counts.long())
            own, shared = inverse_divisors(Rows(rows, self.level, -1).mean(), counts, weight)
            own = own[labels]
        else:
            rows = widened(self._expected_rows())
            own, shared = inverse_divisors(rows.flatten(0, -2), counts, weight)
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

    def law(self, noise: Levels) -> Law:
        target, flip = self.target, noise.flip or 0.0
        if self._is_soft:
            return Rows(target, flip, min(1, target.dim() - 1), self._possible)
        return Classes(target, flip, self._classes, self._ignore_index, self._possible)

    def check(self, noise: Levels) -> None:
        """torch itself tells rows from indices, by their shape."""

    def _noisy(self, options: dict) -> dict:
        """A label that is flipped onto the ignored class must still count."""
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
        """Then the ``_masses``, which are as large as the logits, need not be formed."""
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
