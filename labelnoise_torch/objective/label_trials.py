"""One batch under label noise, and trials of how its loss depends on the labels."""

from collections.abc import Callable, Hashable
from functools import partial
from typing import Any, TypeVar

from torch import Tensor

from ..losses import REUSED, Smoothness, is_additive, is_affine, is_rounding, smoothness
from ..noise import LabelNoise
from ..support.memory import raise_if_out_of_memory
from .batch_loss import AveragedLoss, BatchLoss
from .checks import CheckCache
from .labels import AveragedInside, Distorted, Given, Labels, Parted
from .outcomes import Outcomes, Pace

L = TypeVar("L", bound=Labels)
T = TypeVar("T")
# Evaluates the batch with labels of this making.
Run = Callable[[Callable[[], L]], tuple[BatchLoss, L]]

# A real draw can be this many times a term's mean, or as far below it; more if flips are rare.
_REACH = 30.0


def or_else(default: T, trial: Callable[[], T]) -> T:
    """A trial hands the loss what it may reject, such as a mixture of two labels."""
    try:
        return trial()
    except Exception as error:
        raise_if_out_of_memory(error)
        return default


class LabelledBatch:
    """``inside`` is its loss when each known loss takes its own mean."""

    def __init__(self, run: Run[Any], noise: LabelNoise, checks: CheckCache) -> None:
        self._run, self.noise, self.checks = run, noise, checks
        self._reach = max(_REACH, 2 / (noise.flip or 1))
        found: tuple[BatchLoss, AveragedInside] = run(partial(AveragedInside, noise, checks))
        self.inside, self.labels = found

    @property
    def form(self) -> Hashable:
        return self.labels.form, self.is_plain

    @property
    def is_plain(self) -> bool:
        """Whether the loss is one call that has taken its own mean, and reads nothing else."""
        calls = self.inside.calls
        if not self.inside.is_one_call or not calls[0].noise or self.labels.by_hand:
            return False
        return not any(isinstance(option, Tensor) for option in calls[0].options.values())

    def can_be_tried(self) -> bool:
        return bool(self.inside.value.isfinite()) and any(law.can_move for law in self.labels.laws)

    def is_finite(self) -> bool:
        value = self.inside.value
        return value.requires_grad and bool((value + self.inside.gradient().norm()).isfinite())

    def gradient(self, value: Tensor) -> Tensor:
        return AveragedLoss(value, self.inside, False).gradient()

    def _given(self, *targets: Tensor) -> BatchLoss:
        return self._run(partial(Given, self.noise, self.checks, targets))[0]

    @property
    def has_mean(self) -> bool:
        return bool(self.labels.by_hand) and all(law.mean() is not None for law in self.labels.laws)

    def at_mean(self) -> BatchLoss:
        return self._given(*(law.mean() for law in self.labels.laws))  # type: ignore[arg-type]

    def outcomes(self, pace: Pace | None) -> Outcomes:
        return Outcomes(lambda *targets: self._given(*targets).value, self.labels.laws, pace)

    def _tried(self, kind: Callable[..., Any], *settings: float) -> tuple[BatchLoss, Any] | None:
        """``None`` if the loss then does something else, such as raise because it is too large."""
        make = partial(kind, self.noise, self.checks, *settings)
        found = or_else(None, partial(self._run, make))
        return (
            None if not found or found[0].is_skipped or found[1].form != self.labels.form else found
        )

    def is_linear_in_calls(self) -> bool:
        is_noisy = any(call.noise for call in self.inside.calls)
        return is_noisy and self.survives(self._reach) and self.survives(1 / self._reach)

    def survives(self, factor: float) -> bool:
        """Whether the total follows a distortion of the noisy calls as a straight line would.

        Raises if it also reads a target that it does not perturb.
        """
        inside = self.inside
        if (found := self._tried(Distorted, factor)) is None:
            return False
        loss, labels = found
        if any(node in loss.graph.inputs for node in labels.uses.outside()):
            raise ValueError(REUSED.format(labels.uses.names))
        predicted = inside.value.detach()
        slopes = zip(inside.calls, inside.sensitivities, loss.sensitivities, strict=True)
        for (call, before, after), change in zip(slopes, labels.changes, strict=True):
            if call.noise and (before is not None or after is not None):
                if before is None or after is None or before.shape != after.shape:
                    return False
                if not is_rounding((after - before).detach(), before.detach()):
                    return False
                predicted = predicted + (before.detach() * change)[before != 0].sum()
        size = predicted.abs() + inside.value.detach().abs()
        return is_rounding(loss.value.detach() - predicted, size)

    def is_affine(self, pace: Pace) -> tuple[bool, bool]:
        trial = partial(is_affine, self.outcomes(pace).losses, self.gradient, self.labels.laws)
        return or_else((False, False), trial)

    def smoothness(self, pace: Pace) -> Smoothness:
        trial = partial(smoothness, self.outcomes(pace).losses, self.labels.laws, pace.draws)
        return or_else(Smoothness(suits_quadrature=False), trial)

    def is_additive(self, pace: Pace) -> bool:
        losses = self.outcomes(pace).losses
        return self._has_separate_terms() and is_additive(losses, self.gradient, self.labels.laws)

    def _has_separate_terms(self) -> bool:
        """A few sets of labels may all lie on one side of a kink in the total. These do not."""
        if not any(call.noise for call in self.inside.calls):
            return True
        low = 1 / self._reach
        one, other = (self._tried(Parted, low, others) for others in (low, self._reach))
        if one is None or other is None:
            return False
        slopes = zip(one[0].calls, one[0].sensitivities, other[0].sensitivities, strict=True)
        for call, first, second in slopes:
            if call.noise and first is not None and second is not None:
                held = Parted.held(first) | (call.reduction != "none")
                if not is_rounding((second - first).detach()[held], first.detach()[held]):
                    return False
        return True
