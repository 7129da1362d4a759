"""What one evaluation of a loss does with its labels."""

import warnings
from collections.abc import Hashable, Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from ..losses import KNOWN_LOSSES, STAYS_CLEAN, Law, LossCall, Signs, TargetUses, law_of, widened
from ..noise import LabelNoise
from ..support.internals import is_checkpointed, view_base
from .checks import CheckCache

# Its multiples spread evenly between whole numbers, however few are taken.
_GOLDEN = (5**0.5 - 1) / 2


class Labels:
    """Leaves them clean."""

    def perturb(self, target: Tensor, classes: int | None, logits: Tensor | None) -> Tensor:
        """Stands in for ``NoisyOptimizer.perturb``."""
        return target

    def loss(self, call: LossCall) -> Tensor:
        """Stands in for a known loss that is trained on."""
        result = call.expected()
        if call.reduction == "mean" and call.has_no_terms:
            return call.input.flatten()[:0].sum()  # and not 0 / 0: other terms may still count
        return result

    def follow(self, function: Any, args: tuple, options: dict, result: Any) -> None:
        """Is told of every other torch call."""

    def finish(self) -> bool:
        """Whether this evaluation stands. If not, the checks are corrected for the next."""
        return True


class _Noisy(Labels):
    def __init__(self, noise: LabelNoise, checks: CheckCache) -> None:
        self.noise, self._checks = noise, checks

    def _has_level(self, call: LossCall) -> bool:
        return bool(getattr(self.noise, call.level_name))

    def _is_intercepted(self, call: LossCall) -> bool:
        """Whether training would perturb this call unasked."""
        checks = self._checks
        is_auxiliary = not call.is_primary and call.level_name in checks.primary_levels
        return self._has_level(call) and not checks.calls_perturb and not is_auxiliary


class AveragedInside(_Noisy):
    """Each noisy call returns its own mean over the labels. ``laws`` are those of all the draws."""

    def __init__(self, noise: LabelNoise, checks: CheckCache) -> None:
        super().__init__(noise, checks)
        self.laws: list[Law] = []
        self.by_hand: list[Tensor] = []
        self.is_complete = True  # no call has had to stay clean for want of its mean
        self._calls: list[LossCall] = []
        self._users: dict[int, LossCall] = {}  # of each target from ``perturb``, the first

    @property
    def form(self) -> Hashable:
        """Batches of one form are taken to depend on their labels alike."""
        calls = tuple((call.name, call.reduction, bool(call.noise)) for call in self._calls)
        return calls, tuple((law.kind, min(law.shape.numel(), 2)) for law in self.laws)

    def perturb(self, target: Tensor, classes: int | None, logits: Tensor | None) -> Tensor:
        law = law_of(
            target.clone(memory_format=torch.contiguous_format), classes, logits, self.noise
        )
        if not law.level:
            return target
        self.laws.append(law)
        self.by_hand.append(self._handed_out(law).clone(memory_format=torch.contiguous_format))
        return self.by_hand[-1]

    def _handed_out(self, law: Law) -> Tensor:
        return widened(law.target) if isinstance(law, Signs) else law.target

    def _source(self, call: LossCall) -> int | None:
        """Which draw of ``perturb`` the target is, if the call would have drawn it the same."""
        base = view_base(call.target)
        place = next((i for i, each in enumerate(self.by_hand) if each is base), None)
        if place is None or not self._has_level(call):
            return None
        return place if call.law(self.noise).kind == self.laws[place].kind else None

    def loss(self, call: LossCall) -> Tensor:
        self._calls.append(call)
        if self._is_intercepted(call):
            self.laws.append(call.law(self.noise))
        elif (place := self._source(call)) is not None:
            call.shares_labels = self._users.setdefault(place, call) is not call
        else:
            return super().loss(call)
        if is_checkpointed():
            raise RuntimeError(
                "The loss is computed inside activation checkpointing, which would recompute "
                "it on the clean labels. Compute the loss outside the checkpointed part."
            )
        call.noise = self.noise
        if not call.can_average(self.noise):
            call.noise, self.is_complete = None, False
        self._checks.depends_on_batching |= call.depends_on_batching
        return super().loss(call)

    def finish(self) -> bool:
        checks = self._checks
        if not checks.has_checked_level:  # on the first batch, as the last may have few classes
            for law in self.laws:
                law.require_signal()
            checks.has_checked_level = True
        if self.by_hand and not checks.calls_perturb:
            checks.calls_perturb = True
            return len(self.laws) == len(self.by_hand)
        if not self.laws:
            found = ", ".join(sorted({call.name for call in self._calls}))
            raise ValueError(
                f"{self.noise} does not apply to this loss, which calls "
                f"{found or 'none of ' + KNOWN_LOSSES}. Use std= for regression and flip= for "
                "classes. Write any other loss as a CustomLoss, or call optimizer.perturb(target) "
                "in it."
            )
        calls = [] if self.by_hand else list(filter(self._has_level, self._calls))
        levels = {call.level_name for call in calls if call.is_primary} - checks.primary_levels
        checks.primary_levels |= levels
        auxiliary = [call for call in calls if not call.is_primary and call.level_name in levels]
        for call in auxiliary:
            warnings.warn(STAYS_CLEAN.format(call.name), stacklevel=1)
        return not auxiliary


class Distorted(AveragedInside):
    """A trial, which shows whether the total is a straight line in the results of the noisy calls,
    and uses the labels in no other way.

    Each result is scaled by about ``factor``. ``perturb`` hands out misleading labels, which the
    calls do not see. ``uses`` follows the targets that were not drawn by hand.
    """

    def __init__(self, noise: LabelNoise, checks: CheckCache, factor: float) -> None:
        super().__init__(noise, checks)
        self.uses, self._factor = TargetUses(), factor
        self.changes: list[Tensor] = []  # one for each call

    def _handed_out(self, law: Law) -> Tensor:
        return law.extreme() if self._factor > 1 else law.scrambled()

    def _source(self, call: LossCall) -> int | None:
        if (place := super()._source(call)) is not None:
            clean, view = super()._handed_out(self.laws[place]), call.target
            call.retarget(clean.as_strided(view.shape, view.stride(), view.storage_offset()))
        return place

    def loss(self, call: LossCall) -> Tensor:
        result = before = super().loss(call)
        if call.noise:
            # Each term by another amount, so that a maximum or a top-k picks others.
            start = sum(change.numel() for change in self.changes)
            steps = torch.arange(start, start + result.numel(), dtype=torch.float64, device="cpu")
            powers = (steps * _GOLDEN).frac().view(result.shape).to(result) + 0.5
            result = result * self._factor**powers
        if call.noise and not self.by_hand:
            self.uses.perturbed(call, self.laws[-1], result)
        else:
            self.follow(call.function, (*call.sources, call.target), call.options, result)
        self.changes.append((result - before).detach())
        return result

    def follow(self, function: Any, args: tuple, options: dict, result: Any) -> None:
        if not self._checks.calls_perturb:
            self.uses.follow(function, args, options, result)


class Parted(AveragedInside):
    """A trial, which shows whether the weight of one term depends on the others.

    The ``held`` terms of the noisy calls are scaled by ``own``, and the rest by ``others``.
    """

    def __init__(self, noise: LabelNoise, checks: CheckCache, own: float, others: float) -> None:
        super().__init__(noise, checks)
        self._own, self._others = own, others

    @staticmethod
    def held(result: Tensor) -> Tensor:
        """Every second term. A reduced result stands for many, so it is never held."""
        return (torch.arange(result.numel(), device=result.device) % 2 == 1).view(result.shape)

    def loss(self, call: LossCall) -> Tensor:
        result = super().loss(call)
        if not call.noise:
            return result
        return torch.where(self.held(result), self._own * result, self._others * result)


class Given(_Noisy):
    """A training step whose draws are these ``targets``."""

    def __init__(self, noise: LabelNoise, checks: CheckCache, targets: Sequence[Tensor]) -> None:
        super().__init__(noise, checks)
        self._targets = list(reversed(targets))

    def _next(self) -> Tensor:
        if not self._targets:
            raise RuntimeError(
                "Which targets the loss perturbs depends on the noisy labels themselves, so it "
                "cannot be averaged. Call perturb() on all of them first."
            )
        return self._targets.pop().clone()

    def perturb(self, target: Tensor, classes: int | None, logits: Tensor | None) -> Tensor:
        return self._next() if law_of(target, classes, logits, self.noise).level else target

    def loss(self, call: LossCall) -> Tensor:
        is_noisy = self._is_intercepted(call)
        target = self._next() if is_noisy else call.target
        if call.function is F.mse_loss:
            # Under vmap, its backward wants the input to be batched wherever the target is.
            call.input = call.input + torch.zeros_like(target).flatten()[:0].sum()
        return call.on_noisy(target) if is_noisy and not call.has_no_terms else super().loss(call)
