"""The mean of a batch's loss over its noisy labels, ``E_ỹ ℓ(x; ỹ)``, by the quickest right route.

With ``c_j`` for the result of the ``j``-th loss call, the routes are, in the order they are tried:

1. ``ℓ`` is a straight line in the ``c_j``: each call returns its own mean, in closed form.
2. ``∇ℓ`` is a straight line in the targets: one evaluation at the mean target ``E ỹ``.
3. ``ℓ`` is a sum of terms with few outcomes each: ``Σ_k p_k ℓ(x; ỹ_k)``, where all the labels take
   their ``k``-th outcome together.
4. Otherwise: the mean over fixed draws of the labels.

A route is checked once for each form of the loss, at this point and at a far one. A *stack* has the
shape ``(sets, *target.shape)``, and holds one target for each set of labels.
"""

import math
import warnings
from collections.abc import Callable, Hashable, Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass
from functools import partial
from typing import Any, TypeVar

import torch
from torch import Tensor

from ..losses import (
    REUSED,
    Law,
    LossCall,
    Smoothness,
    TargetUses,
    check_values,
    is_additive,
    is_affine,
    smoothness,
)
from ..noise import LabelNoise
from ..support.failures import Attempt
from ..support.internals import watching_operations
from ..support.randomness import generator_for
from ..support.rounding import is_rounding, rounding
from .batch_loss import WEIGHTS, AveragedLoss, BatchLoss, Cost
from .checks import Check, CheckCache
from .recorder import AveragedLabels, Evaluation, GivenLabels, Labels

L = TypeVar("L", bound=Labels)
T = TypeVar("T")
# Evaluates one batch under a policy for its labels.
Run = Callable[[Callable[[Evaluation], L]], tuple[BatchLoss, L]]
# Holds the model at a far point, and gives the ``Run`` there.
FarAway = Callable[[], AbstractContextManager[Run[Any]]]

GROUPS = 8  # of draws, which are independent: their scatter gives the error
# The numbers in the graph of one batch's average, if it is sampled, and if it is enumerated.
_SAMPLED_NUMBERS, _ENUMERATED_NUMBERS = 2**23, 2**26
# Sets of labels. Without vmap each is a forward pass, so there are fewer.
_FEWEST, _MOST_SAMPLED, _MOST_ENUMERATED, _MOST_ONE_BY_ONE = 2 * GROUPS, 1024, 4096, 128
# A real draw can be this many times a term's mean, or as far below it; more if flips are rare.
_REACH = 30.0
# Its multiples spread evenly between whole numbers, however few are taken.
_GOLDEN = (5**0.5 - 1) / 2


@dataclass(frozen=True)
class _Pace:
    """Whether ``vmap`` can run the loss, and how many sets of labels it can afford."""

    is_vectorised: bool
    draws: int  # for route 4
    outcomes: int  # for route 3


@dataclass(frozen=True)
class _Route:
    """The default is route 1."""

    is_plain: bool = False  # the loss is one call, or that over a count: no schedule can change it
    at_mean: bool = False  # route 2, for the derivatives
    pace: _Pace | None = None  # route 3 or 4; together with ``at_mean``, for the value alone
    is_sampled: bool = False  # route 4
    has_jumps: bool = False  # in the slope of the loss

    @property
    def is_first(self) -> bool:
        return not self.at_mean and self.pace is None

    @property
    def draws(self) -> int:
        """The draws of the labels on which the derivatives rest, or 0 if none do."""
        return self.pace.draws if self.pace and self.is_sampled and not self.at_mean else 0


# A schedule may change how the loss depends on its labels. Sampling stays right whatever it does.
_AVERAGING = Check[_Route]("mean over labels", lasts=lambda r: r.is_plain or r.draws > 0)


def average(
    run: Run[Any], far_away: FarAway, noise: LabelNoise, checks: CheckCache, group: int | None
) -> BatchLoss:
    """The loss of a batch under this noise. With a ``group``, route 4 takes only those draws."""
    batch = _NoisyBatch(run, noise)
    loss = batch.loss
    if loss.is_skipped or not loss.value.requires_grad:
        return loss
    route = checks.known(_AVERAGING, batch.form)
    if checks.known(WEIGHTS) is None:  # their check needs a loss that has no sampling error
        loss.awaits_average = not batch.is_plain and not (route and route.is_first)
        return loss
    if route is None:
        if not loss.value.isfinite() or not any(law.can_move for law in batch.laws):
            return loss  # such a batch could show nothing about the others
        route = checks.verdict(_AVERAGING, partial(_find_route, batch, far_away), batch.form)
        checks.draws = max(checks.draws, route.draws)
    if route.at_mean:
        loss = batch.on_labels(*(law.mean() for law in batch.laws))  # type: ignore[arg-type]
        loss.find_mean = None if route.pace is None else partial(_mean, batch, route, None)
        return loss
    if route.pace is None:
        return loss
    return AveragedLoss(_mean(batch, route, group), loss, route.has_jumps)


class _NoisyBatch:
    """One batch at one point. ``loss`` is its loss by route 1, which found the ``laws``."""

    def __init__(self, run: Run[Any], noise: LabelNoise) -> None:
        self._run, self.noise = run, noise
        found: tuple[BatchLoss, AveragedLabels] = run(partial(AveragedLabels, noise=noise))
        self.loss, self.labels = found
        self.laws = self.labels.laws

    @property
    def form(self) -> Hashable:
        return self.labels.form, self.is_plain, self.is_counted

    @property
    def is_counted(self) -> bool:
        """Whether the loss is one sum over a whole number, as a Hugging Face Trainer has it. A
        weight that followed the loss would be no such number."""
        loss = self.loss
        if len(loss.calls) != 1 or loss.calls[0].reduction != "sum" or self.labels.by_hand:
            return False
        count = loss.divisors[0] if len(loss.divisors) == 1 and loss.is_plain_sum else math.nan
        return count > 1 and math.isclose(count, round(count), rel_tol=rounding(loss.value))

    @property
    def is_plain(self) -> bool:
        """Whether the loss is one call that has taken its own mean, and reads nothing else."""
        calls = self.loss.calls
        if not self.loss.is_one_call or not calls[0].noise or self.labels.by_hand:
            return False
        return not any(isinstance(option, Tensor) for option in calls[0].options.values())

    @property
    def has_noisy_calls(self) -> bool:
        return any(call.noise for call in self.loss.calls)

    @property
    def reach(self) -> float:
        """The factor by which a term of a real draw may lie above or below its mean."""
        return max(_REACH, 2 / (self.noise.flip or 1))

    def is_finite(self) -> bool:
        value = self.loss.value
        return value.requires_grad and bool((value + self.loss.gradient().norm()).isfinite())

    def gradient(self, value: Tensor) -> Tensor:
        """The gradient of any scalar that was computed from the weights at this point."""
        return AveragedLoss(value, self.loss, False).gradient()

    def on_labels(self, *targets: Tensor) -> BatchLoss:
        """The loss of a training step that has drawn these targets, one for each law."""
        return self._run(partial(GivenLabels, noise=self.noise, targets=targets))[0]

    def altered(
        self, policy: Callable[..., Any], **settings: float
    ) -> tuple[BatchLoss, Any] | None:
        """The loss under a policy that distorts it; or ``None`` if the user's code then does
        something else, such as raise because the loss is too large."""
        found = _or_else(None, partial(self._run, partial(policy, noise=self.noise, **settings)))
        if found is None or found[0].is_skipped or found[1].form != self.labels.form:
            return None
        return found

    def losses(self, pace: _Pace, stacks: list[Tensor]) -> Tensor:
        """The loss on each set of labels, of shape ``(sets,)``. There is one stack for each law."""
        found = self.vectorised(stacks) if pace.is_vectorised else None
        return self.one_by_one(stacks) if found is None else found

    def one_by_one(self, stacks: list[Tensor]) -> Tensor:
        return torch.stack([self.on_labels(*each).value for each in zip(*stacks, strict=True)])

    def vectorised(self, stacks: list[Tensor]) -> Tensor | None:
        """The model runs once, and only what depends on the labels is repeated. ``None`` if
        ``vmap`` fails, as it does if the loss reads its labels or has a custom backward."""
        losses = torch.func.vmap(lambda *each: self.on_labels(*each).value, randomness="same")
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", "There is a performance drop")
            return _or_else(None, partial(losses, *stacks))


def _or_else(default: T, check: Callable[[], T]) -> T:
    """``check()``, or ``default`` if the loss or torch rejects what the check hands it, such as a
    mixture of two labels."""
    with Attempt(ValueError, RuntimeError):
        return check()
    return default


def _mean(batch: _NoisyBatch, route: _Route, group: int | None) -> Tensor:
    """The mean of the loss over its labels, by route 3 or 4."""
    assert route.pace is not None
    if route.is_sampled:
        groups = range(GROUPS) if group is None else [group]
        stacks = _drawn(batch.laws, route.pace.draws // GROUPS, batch.loss.index, groups)
        return batch.losses(route.pace, stacks).mean()
    edges, stacks = _edges(batch.laws), []
    for law in batch.laws:
        index = torch.bucketize(edges[:-1], law.chances.cumsum(0)[:-1], right=True)
        index = index.to(law.target.device).view(-1, *[1] * len(law.shape))
        stacks.append(law.outcome(index.expand(-1, *law.shape)))
    values = batch.losses(route.pace, stacks)
    return values @ edges.diff().to(values)


def _edges(laws: Sequence[Law]) -> Tensor:
    """The quantiles, from 0 to 1, at which some law goes on to its next outcome."""
    edges = [law.chances.cumsum(0)[:-1] for law in laws]
    return torch.cat([*edges, torch.tensor([0.0, 1.0], device="cpu")]).unique()


def _drawn(laws: Sequence[Law], count: int, index: int, groups: Sequence[int]) -> list[Tensor]:
    """Stacks of ``count`` fixed draws for each group. Within a group they are a Latin hypercube:
    the draws of each label cover its law evenly."""
    stacks = []
    for place, law in enumerate(laws):
        quantiles = []
        for group in groups:
            generator = generator_for(torch.device("cpu"), "labels", index, place, group)
            shape = 2, count, *law.shape
            ranks, within = torch.rand(
                shape, generator=generator, dtype=torch.float64, device="cpu"
            )
            quantiles.append((ranks.argsort(0) + within) / count)
        stacks.append(law.at(torch.cat(quantiles)))
    return stacks


def _find_route(batch: _NoisyBatch, far_away: FarAway) -> _Route:
    """The check that chooses among the four routes."""
    by_hand, holds = bool(batch.labels.by_hand), partial(_holds_here_and_far_away, batch, far_away)
    _check_targets(batch)
    if batch.is_plain:
        _follows_distortion(batch, 1.0)  # which raises if the labels also go into the logits
        return _Route(is_plain=True)
    # Scaling the results shows as much here as anywhere. Misleading labels may show nothing here.
    is_linear = holds(_is_linear_in_calls) if by_hand else _is_linear_in_calls(batch)
    if is_linear and batch.labels.is_complete:
        return _Route(is_plain=batch.is_counted)

    pace, outcomes, at_mean = _find_pace(batch), len(_edges(batch.laws)) - 1, False
    has_mean = by_hand and all(law.mean() is not None for law in batch.laws)
    # Two outcomes cost as little as the mean target, unless that keeps the known losses in view.
    if has_mean and (outcomes > 2 or batch.loss.calls):
        if holds(lambda each: _is_affine(each, pace)[0]):
            return _Route(at_mean=True)
        at_mean = holds(lambda each: _is_affine(each, pace)[1])

    follow_slope = partial(smoothness, partial(batch.losses, pace), batch.laws, pace.draws)
    smooth = _or_else(Smoothness(suits_quadrature=False), follow_slope)
    is_sum = outcomes <= pace.outcomes and holds(lambda each: _is_sum_over_labels(each, pace))
    is_sampled = not (is_sum and smooth.suits_quadrature)
    if is_sampled:
        warnings.warn(
            f"This loss is averaged over {pace.draws} fixed draws of its labels, as it is no "
            "smooth sum of terms that have a few outcomes each. The error bars of the trace and "
            "of the top eigenvalues include that. Other results do not show it.",
            stacklevel=1,
        )
    return _Route(at_mean=at_mean, pace=pace, is_sampled=is_sampled, has_jumps=smooth.has_jumps)


def _check_targets(batch: _NoisyBatch) -> None:
    """Raise if the values of a target do not suit the noise."""
    if batch.labels.by_hand:
        for law in batch.laws:
            check_values(law)
        return
    for call in batch.loss.calls:
        if call.noise:
            call.check(batch.noise)


def _holds_here_and_far_away(
    batch: _NoisyBatch, far_away: FarAway, check: Callable[[_NoisyBatch], bool]
) -> bool:
    """Whether the ``check`` passes here, and at a far point if the loss can be evaluated there.
    Both are needed, as a route is kept for other points."""
    if not check(batch):
        return False
    with far_away() as run:
        far = _or_else(None, partial(_NoisyBatch, run, batch.noise))
        return far is None or far.form != batch.form or not far.is_finite() or check(far)


def _find_pace(batch: _NoisyBatch) -> _Pace:
    """``vmap`` is used only if it gives the values and the gradient that plain passes give."""
    stacks = [torch.stack([law.scrambled(), law.extreme()]) for law in batch.laws]
    plain, both, one = Cost(), Cost(), Cost()
    with watching_operations(plain.add_numbers):
        truth = batch.one_by_one(stacks)
    with watching_operations(both.add_numbers):
        found = batch.vectorised(stacks)
    slow = _pace(False, plain.numbers // 2 + 1)
    if found is None or not is_rounding((found - truth).detach(), truth.detach()):
        return slow
    slope = _or_else(None, partial(batch.gradient, found[0]))
    if slope is None or not is_rounding(slope - batch.gradient(truth[0]), slope):
        return slow
    with watching_operations(one.add_numbers):
        batch.vectorised([stack[:1] for stack in stacks])
    return _pace(True, max(both.numbers - one.numbers, 1))


def _pace(is_vectorised: bool, numbers: int) -> _Pace:
    """How many sets of labels are affordable, if each adds so many ``numbers`` to the graph."""

    def affordable(budget: int, most: int) -> int:
        return max(min(budget // numbers, most if is_vectorised else _MOST_ONE_BY_ONE), _FEWEST)

    draws = affordable(_SAMPLED_NUMBERS, _MOST_SAMPLED) // GROUPS * GROUPS
    return _Pace(is_vectorised, draws, affordable(_ENUMERATED_NUMBERS, _MOST_ENUMERATED))


def _is_linear_in_calls(batch: _NoisyBatch) -> bool:
    """For route 1: whether the total follows the calls' results when they are scaled far up and
    far down. Its curvature alone would miss a ``max``, a clamp or a detached weight."""
    factors = batch.reach, 1 / batch.reach
    return batch.has_noisy_calls and all(_follows_distortion(batch, each) for each in factors)


def _follows_distortion(batch: _NoisyBatch, factor: float) -> bool:
    """Whether the total follows a scaling of the noisy calls' results as a straight line would.

    Raises if it also reads a target outside the call that perturbs it.
    """
    if (found := batch.altered(_Distorted, factor=factor)) is None:
        return False
    loss, (distorted, labels) = batch.loss, found
    reuses = () if labels.uses is None else labels.uses.outside()
    if any(node in distorted.graph.inputs for node in reuses):
        raise ValueError(REUSED.format(labels.uses.names))
    predicted = loss.value.detach()
    slopes = zip(loss.calls, loss.sensitivities, distorted.sensitivities, strict=True)
    for (call, before, after), change in zip(slopes, labels.changes, strict=True):
        if not call.noise or (before is None and after is None):
            continue
        if before is None or after is None or before.shape != after.shape:
            return False
        if not is_rounding((after - before).detach(), before.detach()):
            return False
        predicted = predicted + (before.detach() * change)[before != 0].sum()
    size = predicted.abs() + loss.value.detach().abs()
    return is_rounding(distorted.value.detach() - predicted, size)


class _Distorted(AveragedLabels):
    """Scales the result of each noisy call by about ``factor``, and notes the ``changes``.

    To reveal any other use of the labels, ``perturb`` hands out misleading ones, which the calls do
    not see; and without ``perturb``, ``uses`` follows the targets.
    """

    def __init__(self, evaluation: Evaluation, noise: LabelNoise, factor: float) -> None:
        super().__init__(evaluation, noise)
        self.uses = None if evaluation.checks.calls_perturb else TargetUses()
        self.changes: list[Tensor] = []  # one for each call
        self._factor = factor

    def handed_out(self, law: Law) -> Tensor:
        return law.extreme() if self._factor > 1 else law.scrambled()

    def draw_of(self, call: LossCall) -> int | None:
        if (place := super().draw_of(call)) is not None:
            clean, view = super().handed_out(self.laws[place]), call.target
            call.retarget(clean.as_strided(view.shape, view.stride(), view.storage_offset()))
        return place

    def altered(self, call: LossCall, result: Tensor) -> Tensor:
        before = result
        if call.noise:
            # Each term by another amount, so that a maximum or a top-k picks others.
            start = sum(change.numel() for change in self.changes)
            steps = torch.arange(start, start + result.numel(), dtype=torch.float64, device="cpu")
            powers = (steps * _GOLDEN).frac().view(result.shape).to(result) + 0.5
            result = result * self._factor**powers
        if self.uses is not None and call.noise and not self.by_hand:
            self.uses.perturbed(call, self.laws[-1], result)
        elif self.uses is not None:
            self.uses.follow(call.function, (*call.sources, call.target), call.options, result)
        self.changes.append((result - before).detach())
        return result


def _is_affine(batch: _NoisyBatch, pace: _Pace) -> tuple[bool, bool]:
    """For route 2: whether the loss is a straight line in its targets, and whether ``∇ℓ`` is."""
    check = partial(is_affine, partial(batch.losses, pace), batch.gradient, batch.laws)
    return _or_else((False, False), check)


def _is_sum_over_labels(batch: _NoisyBatch, pace: _Pace) -> bool:
    """For route 3: whether the loss is a sum of terms that each depend on one label."""
    losses = partial(batch.losses, pace)
    return _has_separate_terms(batch) and is_additive(losses, batch.gradient, batch.laws)


def _has_separate_terms(batch: _NoisyBatch) -> bool:
    """Whether the weight of some terms stays the same while the others go from tiny to huge. A few
    sets of labels may all lie on one side of a kink in the total, and these do not."""
    if not batch.has_noisy_calls:
        return True
    low = 1 / batch.reach
    one, other = (
        batch.altered(_ScaledByHalves, held=low, others=each) for each in (low, batch.reach)
    )
    if one is None or other is None:
        return False
    slopes = zip(one[0].calls, one[0].sensitivities, other[0].sensitivities, strict=True)
    for call, first, second in slopes:
        if call.noise and first is not None and second is not None:
            held = _every_second(first) | (call.reduction != "none")
            if not is_rounding((second - first).detach()[held], first.detach()[held]):
                return False
    return True


class _ScaledByHalves(AveragedLabels):
    """Scales every second term of the noisy calls by ``held``, and the rest by ``others``."""

    def __init__(
        self, evaluation: Evaluation, noise: LabelNoise, held: float, others: float
    ) -> None:
        super().__init__(evaluation, noise)
        self._held, self._others = held, others

    def altered(self, call: LossCall, result: Tensor) -> Tensor:
        if not call.noise:
            return result
        return torch.where(_every_second(result), self._held * result, self._others * result)


def _every_second(terms: Tensor) -> Tensor:
    """A mask of their shape. It leaves out a scalar, which stands for many terms."""
    return (torch.arange(terms.numel(), device=terms.device) % 2 == 1).view(terms.shape)
