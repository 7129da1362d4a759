"""The Kullback-Leibler divergence: cross-entropy on a soft target, less that target's entropy."""

from functools import cached_property

import torch
import torch.nn.functional as F
from torch import Tensor

from .cross_entropy import CrossEntropy
from .laws import Law, Levels, Rows
from .targets import ONE_HOT, sums_to_one


class KlDivergence(CrossEntropy):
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

    def check(self, noise: Levels) -> None:
        if not sums_to_one(self._probabilities, self._axis):
            raise ValueError(
                "flip= moves probability between classes, but the target of this kl_div does not "
                "add up to 1 over its second or last axis. Normalise it, or choose the labels "
                "that are noisy with optimizer.perturb(target)."
            )

    def law(self, noise: Levels) -> Law:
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
