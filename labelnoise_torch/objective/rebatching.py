"""Join batches or cut them, where a check shows that the loss stays the same.

A batch ``B`` and its parts ``Bᵢ``, of weights ``wᵢ``, stand for the same loss if

    f(B) = Σ wᵢ f(Bᵢ) / Σ wᵢ        or, for a loss that sums,        f(B) = Σ wᵢ f(Bᵢ).

That fails if examples interact, if the loss is random, or if ``take`` or ``joined`` has guessed the
layout of a batch wrongly. Where the derivatives are affordable, ``f`` is the gradient ``(D,)`` and
a Hessian product ``(D,)``. Elsewhere it is the value, at the measured point and at a second one.

- ``is_same_loss`` checks any other batching of the same examples.
- ``merged`` joins small batches, whose time goes on starting operations.
- ``within_memory`` cuts large batches, and starts again, when a measurement runs out of memory.
"""

import gc
import math
from collections import defaultdict
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager, nullcontext, suppress
from contextvars import ContextVar
from dataclasses import dataclass, replace
from functools import cache, partial
from typing import Any, NoReturn, TypeVar

import torch
from torch import Tensor

from ..support.failures import Attempt
from ..support.memory import is_out_of_memory
from ..support.progress import progress
from ..support.randomness import generator_for, signs
from ..support.rounding import SAME_VALUE, epsilon, rounding
from .batch_loss import WEIGHTS, BatchLoss, Cost, Weigh, WouldNotFitError, estimating_memory
from .batches import Pieces, batch_size, joined, known_length, leading_shape, on_guessed_batches
from .checks import Check, CheckCache
from .hessian import NotFiniteDerivativeError, hessian
from .point_loss import PointLoss, cost_of_first_batch
from .ranks import PeerFailedError
from .spec import ObjectiveSpec
from .weights import equal_weights, find_weights, given_weight

T = TypeVar("T")
_is_inside: ContextVar[bool] = ContextVar("is_inside", default=False)
_MERGING = Check[bool]("may be merged")
# The activations of a merged batch, in numbers. Beyond that, starting operations costs little.
_MERGED = {"cpu": 2**24}
_DEFAULT_MERGED = 2**27
# Of the second point, in units of ``spread``. A head of zeros, or a loss of zero, hides how
# examples interact. Much further off, a deep network magnifies rounding.
_DISTANCE = 0.3
# The share of the digits that have to agree. Batches of other sizes round otherwise in every
# layer, and a derivative passes through each layer again.
_DIGITS_OF_VALUES, _DIGITS_OF_DERIVATIVES = 2 / 3, 1 / 2
_DIFFERS = (
    "the loss of a batch is neither the mean nor the sum of the losses of its pieces. Its examples "
    "interact, or it is random, or it adds up terms that are divided by different counts"
)
# The values of whole batches, by the name of the point and the index of the batch.
_WholeValues = dict[tuple[str, int], Tensor | None]
_Messages = dict[int, str]  # of the errors that have one cause, by rank


@dataclass(frozen=True)
class _Sides:
    """The two sides of the formula at one point. ``f`` is ``None`` where training skips a batch."""

    whole: Tensor | None
    parts: Sequence[Tensor | None]
    weights: Sequence[float] = (1.0,)

    def agree(self, slack: float, is_sum: bool = False) -> bool:
        """The check itself: whether they differ by no more than ``slack``."""
        parts = [part for part in self.parts if part is not None]
        if self.whole is None or len(parts) < len(self.parts):
            return self.whole is None and not parts
        terms = [weight * part for weight, part in zip(self.weights, parts, strict=True) if weight]
        if not terms:  # the batch has no labels, so its loss is 0 / 0, or at most a penalty
            return not self.whole.isfinite().all() or bool((self.whole - parts[0]).norm() <= slack)
        combined = sum(terms[1:], terms[0]) / (1 if is_sum else sum(self.weights))
        if not self.whole.isfinite().all():
            return not combined.isfinite().all()
        return bool((self.whole - combined).norm() <= slack)


def _values_agree(points: Sequence[_Sides], rtol: float, is_sum: bool = False) -> bool:
    """Near a minimiser the loss is mostly rounding, so the largest value sets the scale."""
    values = (value for sides in points for value in (sides.whole, *sides.parts))
    sizes = (abs(value.item()) for value in values if value is not None)
    slack = rtol * max(filter(math.isfinite, sizes), default=0.0)
    return all(sides.agree(slack, is_sum) for sides in points)


def _at_second_point(
    loss: PointLoss, compare: Callable[[Tensor, str], list[_Sides]]
) -> list[_Sides]:
    """``compare(point, name)`` far from ``loss.x``, or near it if the loss fails there, as it does
    where the parameters have a range of their own."""
    with Attempt(ValueError, RuntimeError, FloatingPointError):
        found = compare(loss.distant_point(_DISTANCE), "distant")
        if all(each.whole is None or each.whole.isfinite() for each in found if any(each.weights)):
            return found
    return compare(loss.nearby_point(), "nearby")


def is_same_loss(spec: ObjectiveSpec, batches: list[Any], x: Tensor, order: int = 2) -> bool:
    """Whether ``batches``, which hold the examples of ``spec``, give the same loss near ``x``.

    With ``order=0`` it compares values, for batches whose derivatives would cost too much. The
    answer is also no if the loss fails on them, or runs out of memory. ``spec`` spans one rank.
    """
    compare = _have_same_derivatives if order and not spec.state.sketch else _have_same_values
    with on_guessed_batches(RuntimeError, FloatingPointError, MemoryError):
        return compare(spec, spec.on(batches), x)
    return False


def _have_same_values(spec: ObjectiveSpec, other: ObjectiveSpec, x: Tensor) -> bool:
    def compare(point: Tensor, _: str) -> list[_Sides]:
        return [_Sides(spec.loss(point), [other.loss(point)])]

    with spec.alone_at(x) as loss:
        points = compare(x, "here") + _at_second_point(loss, compare)
    return _values_agree(points, min(epsilon(x, _DIGITS_OF_VALUES), SAME_VALUE))


def _have_same_derivatives(spec: ObjectiveSpec, other: ObjectiveSpec, x: Tensor) -> bool:
    """The gradient alone would not tell at a minimiser, nor the Hessian alone for a linear term."""
    v = signs(x.shape, x, generator_for(x.device, "merging"))

    def derivatives(candidate: ObjectiveSpec) -> tuple[Tensor, Tensor, int]:
        with candidate.at(x) as loss:
            examples = sum(batch_size(batch) for _, batch in loss.batches())
            return loss.gradient(), hessian(loss)(v), examples

    gradient, product, examples = derivatives(spec)
    new_gradient, new_product, new_examples = derivatives(other)
    slope, curvature = gradient.norm().item(), product.norm().item()
    if examples != new_examples or not curvature or not math.isfinite(slope + curvature):
        return False
    rtol = epsilon(x, _DIGITS_OF_DERIVATIVES)
    # At a minimiser two gradients differ by the Hessian times the rounding of x.
    from_rounding = rounding(x) * (1 + x.norm().item()) * curvature / v.norm().item()
    gradients, products = _Sides(gradient, [new_gradient]), _Sides(product, [new_product])
    return products.agree(rtol * curvature) and gradients.agree(rtol * slope + from_rounding)


def merged_numbers(device: torch.device) -> int:
    """The activations that a merged batch may have."""
    return _MERGED.get(device.type, _DEFAULT_MERGED)


def batches_at_once(cost: Cost, device: torch.device) -> int:
    """How many batches of this cost may be merged."""
    return merged_numbers(device) // cost.numbers


def merged(spec: ObjectiveSpec, x: Tensor) -> ObjectiveSpec:
    """The objective on one batch of all its data, if that is small and the same; or else itself."""
    length = known_length(spec.batches)
    if length in (None, 1) or spec.ranks.size > 1 or spec.checks.known(_MERGING) is False:
        return spec
    with spec.at(x) as loss:
        if loss.state.statistics or batches_at_once(cost_of_first_batch(loss), x.device) < length:
            return spec
        batches = [batch for _, batch in loss.batches()]
    with Attempt(MemoryError) as attempt:
        whole = [joined(batches)]
    if attempt.error or not spec.checks.verdict(_MERGING, partial(is_same_loss, spec, whole, x)):
        return spec
    return spec.on(whole)


class UncuttableError(Exception):
    """Pieces would not give the loss of the whole batches. The message says why."""


@dataclass(frozen=True)
class _Cut:
    """Pieces of at most ``size`` examples, with their own ``checks``. Their loss is multiplied by
    ``scale``, as a mean over the sums of pieces falls short of that over the sums of batches."""

    size: int
    scale: float
    checks: CheckCache

    def of(self, spec: ObjectiveSpec) -> ObjectiveSpec:
        """The same loss, on the pieces of the batches of ``spec``."""

        def scaled(batch: Any) -> Any:
            value = spec.loss_of(batch)
            return self.scale * value if isinstance(value, Tensor) else value

        return replace(
            spec,
            batches=Pieces(spec.batches, self.size),
            loss_of=spec.loss_of if self.scale == 1 else scaled,
            # No default: under another noise, the pieces have not been checked.
            checks_by_noise={spec.noise: self.checks},
        )


# A schedule may change how the loss is reduced, so a monitor checks its pieces at every point.
_CUTTING = Check[_Cut]("may be cut", lasts=lambda _: False)


def _checked_cut(spec: ObjectiveSpec, x: Tensor, size: int, wholes: _WholeValues) -> _Cut:
    """Pieces of ``size`` examples that give the same loss on every batch, near ``x``.

    Raises ``UncuttableError``, or runs out of memory if the pieces are still too large. ``wholes``
    is filled, and serves the next size too. All ranks call this together.
    """
    if spec.state.statistics:
        raise UncuttableError("norm layers take their statistics over the whole batch")
    with on_guessed_batches() as attempt:
        return spec.checks.verdict(_CUTTING, partial(_find_cut, spec, x, size, wholes), size)
    cause = f"{type(attempt.error).__name__}: {attempt.error}"
    raise UncuttableError(f"the loss fails on a part of a batch ({cause})")


def in_pieces(spec: ObjectiveSpec, x: Tensor, size: int) -> ObjectiveSpec:
    """The same loss on pieces of at most ``size`` examples. Raises ``UncuttableError``."""
    with spec.ranks.together():
        return _checked_cut(spec, x, size, {}).of(spec)


def _find_cut(spec: ObjectiveSpec, x: Tensor, size: int, wholes: _WholeValues) -> _Cut:
    """Check the pieces under the user's weights, if there are any, and then under their own."""
    checks, weight_fn = CheckCache(), spec.weight_fn
    checks.keep(_MERGING, False)
    with _Cut(size, 1.0, checks).of(spec.as_on_first_rank()).alone_at(x) as loss:
        if weight_fn is not None:
            # The user's weights may be the count that the loss divides by, and may not.
            given: Weigh = partial(_given_weight_or_zero, weight_fn)
            checks.keep(WEIGHTS, given)
            if (scale := _scale_of_pieces(loss, weight_fn, wholes)) is not None:
                return _Cut(size, scale, checks)
            checks.forget(WEIGHTS)
        checks.keep(WEIGHTS, find_weights(loss))
        scale = None if checks.depends_on_batching else _scale_of_pieces(loss, weight_fn, wholes)
        if loss.draws():
            raise UncuttableError("the loss is averaged over draws of the labels of each batch")
    if scale is None:
        raise UncuttableError(_DIFFERS)
    return _Cut(size, scale, checks)


def _given_weight_or_zero(weight_fn: Callable[[Any], Any], piece: BatchLoss) -> float:
    """A ``weight_fn`` need not accept a piece. The check then fails."""
    with Attempt(ValueError):
        return given_weight(weight_fn, piece.batch, piece.index)
    return 0.0


def _scale_of_pieces(
    loss: PointLoss, weight_fn: Callable[[Any], Any] | None, wholes: _WholeValues
) -> float | None:
    """The factor for the loss of the pieces, or ``None`` if under their present weights they fail
    the check. With a ``weight_fn``, the pieces of each batch are made to share its weight."""
    loss.release()
    weigh, ranks = loss.checks.known(WEIGHTS), loss.ranks
    assert weigh is not None

    def compare(point: Tensor, name: str) -> list[_Sides]:
        with loss.moved(point) as moved:
            return _compare_pieces(moved, name, wholes)

    here, there = _compare_pieces(loss, "here", wholes), _at_second_point(loss, compare)
    is_sum, rtol = weigh is equal_weights, epsilon(loss.x, _DIGITS_OF_VALUES)
    agree = all(_values_agree(pair, rtol, is_sum) for pair in zip(here, there, strict=True))
    if ranks.total(not agree) or not ranks.total(any(sides.whole for sides in there)):
        return None
    if weight_fn is None:  # sums weigh equally, and the counts of a mean add up by themselves
        shares = [float(any(sides.weights)) for sides in here]
    else:
        shares = [
            0.0 if sides.whole is None else given_weight(weight_fn, batch, index)
            for sides, (index, batch) in zip(here, _uncut(loss).batches(), strict=True)
        ]
    batches = list(zip(shares, here, strict=True))
    if ranks.total(any(share and not any(sides.weights) for share, sides in batches)):
        return None
    factors = [
        share if is_sum else share / (sum(sides.weights) or 1)
        for share, sides in batches
        for _ in sides.weights
    ]
    if weight_fn is not None:
        rescaled: Weigh = partial(_rescaled, weigh, factors)
        loss.checks.keep(WEIGHTS, rescaled)
    return ranks.total(sum(factors)) / (ranks.total(sum(shares)) or 1) if is_sum else 1.0


def _rescaled(weigh: Weigh, factors: list[float], piece: BatchLoss) -> float:
    return factors[piece.index] * weigh(piece)


def _compare_pieces(loss: PointLoss, point: str, wholes: _WholeValues) -> list[_Sides]:
    """For each whole batch, its value and those of its pieces."""
    assert isinstance(loss.data, Pieces)
    found, place, uncut = [], 0, _uncut(loss)
    with progress("pieces of the batches") as bar:
        for index, batch in uncut.batches():
            values, weights = [], []
            for piece in loss.data.of(batch):
                piece_loss = loss.evaluate(piece, place)
                values.append(_value(piece_loss))
                weights.append(piece_loss.weight)
                place += 1
                del piece_loss
            if (point, index) not in wholes:
                wholes[point, index] = _whole_value(uncut, batch, index)
            found.append(_Sides(wholes[point, index], values, weights))
            bar.update()
    return found


def _uncut(loss: PointLoss) -> PointLoss:
    """From the loss on pieces, that on the whole batches."""
    assert isinstance(loss.data, Pieces)
    return loss.over(loss.data.whole)


def _value(loss: BatchLoss) -> Tensor | None:
    return None if loss.is_skipped else loss.mean_value().cpu().double()


def _refuse_to_unpack(_: None) -> Tensor:
    """An activation is needed after all. No check takes an error of this type for a verdict."""
    raise WouldNotFitError


def _whole_value(loss: PointLoss, batch: Any, index: int) -> Tensor | None:
    """The value of a batch whose graph does not fit, by the leanest way that works.

    Only a loss with a graph gets label noise, and one that takes derivatives itself also needs the
    activations.
    """

    def value(way: AbstractContextManager[Any]) -> Tensor | None:
        with estimating_memory(None), way:
            return _value(replace(loss, checks=loss.checks.scratch()).evaluate(batch, index))

    no_activations = torch.autograd.graph.saved_tensors_hooks(lambda _: None, _refuse_to_unpack)
    lean_ways: list[Any] = [no_activations] if loss.is_noisy else [torch.no_grad(), no_activations]
    try:
        for way in lean_ways:
            with suppress(WouldNotFitError), Attempt(ValueError, RuntimeError):
                found = value(way)
                if found is None or found.isfinite():
                    return found
        return value(nullcontext())
    except (RuntimeError, MemoryError) as error:
        if not is_out_of_memory(error):
            raise
    raise UncuttableError(
        "even the forward pass of a whole batch does not fit, so they cannot be checked against it"
    )


class OutOfMemoryError(torch.OutOfMemoryError, MemoryError):
    """A measurement does not fit, and smaller pieces are no help."""


def within_memory(
    spec: ObjectiveSpec, work: Callable[[ObjectiveSpec], T], x: Tensor | None = None, order: int = 2
) -> T:
    """``work(spec)``, or if that does not fit, ``work`` on the same loss in smaller batches.

    ``work`` is a whole measurement at ``x``, with derivatives up to this ``order``. It may run
    several times, so it has to make its own generators. It also runs again, by finite differences,
    if autograd gives NaN. All ranks call this together.
    """
    if _is_inside.get():  # the measurement that this is a part of starts again
        return work(spec)
    token = _is_inside.set(True)
    try:
        with spec.ranks.together():
            return _until_it_fits(spec, work, x, order)
    finally:
        _is_inside.reset(token)


def _until_it_fits(
    spec: ObjectiveSpec, work: Callable[[ObjectiveSpec], T], x: Tensor | None, order: int
) -> T:
    """Every decision rests on the failures of all ranks, so each rank makes the same."""
    checks, largest_batch = spec.checks, cache(partial(_largest_batch, spec))
    size = checks.piece_size  # None stands for whole batches
    trusts_estimate = spec.state.device.type == "cpu"
    cut: _Cut | None = None  # the smallest pieces that have passed their check
    wholes: _WholeValues = {}
    shortages: _Messages = {}  # from the last time that memory really ran out
    while True:
        estimate = estimating_memory(order if trusts_estimate and size != 1 else None)
        try:
            with spec.ranks.together(anew=True), estimate:
                fitting = spec
                if size:
                    cut = _checked_cut(spec, spec.point() if x is None else x, size, wholes)
                    cut.checks.autograd_gives_nan = checks.autograd_gives_nan
                    fitting = cut.of(spec)
                result = work(fitting)
            checks.piece_size = size
            return result
        except (RuntimeError, MemoryError, UncuttableError, NotFiniteDerivativeError) as error:
            if (cause := _curable_cause(error, checks)) is None:
                raise  # which the other ranks learn of as they gather
            own = cause, str(error) or type(error).__name__  # the error would keep graphs alive
        _free_memory(spec.state.device)
        failures: dict[str, _Messages] = defaultdict(dict)
        for rank, (cause, message) in enumerate(spec.ranks.gather(own)):
            failures[cause][rank] = message
        if failures["nan"]:
            checks.autograd_gives_nan = True
            continue
        refusal = next(iter(failures["uncuttable"].values()), None)
        if refusal is None:
            shortages = failures["out of memory"] or shortages
            if (tried := size or largest_batch()[0]) > 1:
                size = -(-tried // 2)
                continue
        if shortages:
            _give_up(spec, largest_batch(), shortages, size, refusal)
        # Only an estimate, or an earlier measurement, has spoken against larger batches.
        trusts_estimate, size = False, cut.size if cut else None


def _curable_cause(error: Exception, checks: CheckCache) -> str | None:
    """Why an attempt ended on this rank, or ``None`` if another attempt would be no help."""
    if isinstance(error, PeerFailedError):
        return "another rank"
    if isinstance(error, NotFiniteDerivativeError):
        return None if checks.autograd_gives_nan else "nan"
    if isinstance(error, UncuttableError):
        return "uncuttable"
    if isinstance(error, WouldNotFitError):
        return "estimate"
    return "out of memory" if is_out_of_memory(error) else None


def _free_memory(device: torch.device) -> None:
    gc.collect()  # graphs hang in cycles, such as those of a traceback
    if device.type == "cuda":
        torch.cuda.empty_cache()


def _largest_batch(spec: ObjectiveSpec) -> tuple[int, ...]:
    """The shape of the batch with the most examples, on any rank."""
    with spec.alone_at(spec.point()) as loss:
        own = max((leading_shape(batch) for _, batch in loss.batches()), default=())
    return max(spec.ranks.gather(own)) or (1,)


def _give_up(
    spec: ObjectiveSpec,
    shape: tuple[int, ...],
    shortages: _Messages,
    size: int | None,
    refusal: str | None,
) -> NoReturn:
    """Raise the error that the user sees, on the ranks that have run out of memory."""
    state, last_error = spec.state, shortages.get(spec.ranks.index)
    if last_error is None:
        spec.ranks.total(0)  # which raises PeerFailedError, as another rank gives up
    if refusal is None:
        outcome = "Even one example at a time does not fit."
        fix = "Use shorter or smaller examples, train fewer parameters, or use a larger device."
    else:
        outcome = f"Pieces of {size} examples were refused, as {refusal}."
        fix = "Pass data in smaller batches, and the result is that of those batches."
    raise OutOfMemoryError(
        f"The measurement ran out of memory on {state.device}, with {state.count:,} "
        f"trainable parameters of {state.total:,}, and batches of shape {shape}. {outcome} "
        f"{fix} The last error was: {last_error}"
    )
