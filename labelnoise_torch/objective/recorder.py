"""Run the user's loss once, under a mode that sees every torch call.

The ``Recorder`` keeps the derivatives right: it swaps in the stand-ins for the weights, computes in
the precision of the measurement, and turns dropout off. It hands each known loss to a policy:

- ``Labels`` records the calls, and leaves their labels clean;
- ``AveragedLabels`` has each noisy call return its own mean over the labels;
- ``GivenLabels`` repeats a training step whose draws of the labels are given.
"""

from collections.abc import Hashable, Sequence
from contextlib import nullcontext
from dataclasses import dataclass, field
from functools import partial
from typing import Any
from weakref import WeakValueDictionary

import torch
import torch.nn.functional as F
from torch import Tensor

from ..losses import (
    KNOWN_LOSSES,
    LabelPolicy,
    Law,
    LossCall,
    LossInterceptor,
    Signs,
    all_options,
    law_of,
    rank_losses,
    widened,
)
from ..noise import LabelNoise
from ..support.devices import SETTING_FOR
from ..support.elementary import HIGHER_ORDER, SECOND_ORDER
from ..support.graph import Graph
from ..support.internals import is_checkpointed, view_base
from ..support.nested import tensors_in, value_sources
from .batch_loss import REENTRANT, activation_bytes, memory_guard
from .checks import CheckCache
from .dropout import without_dropout, would_drop
from .model_state import HeldModel

DROPOUT, BATCH_NORM = "dropout", "batch norm"

# By name, as autograd.functional and torch.func reach these too. The last starts forward mode.
_DIFFERENTIATING = frozenset(["grad", "backward", "_make_dual"])
_CASTS = (Tensor.float, Tensor.half, Tensor.bfloat16)
# These act on their first argument itself, as do all whose name ends in one underscore.
_NEED_SUBJECT = frozenset(
    ["__get__", "__set__", "__setitem__", "__iadd__", "__isub__", "__imul__", "__itruediv__"]
)
_NO_WRITES = frozenset(["__get__", "__set__", "requires_grad_", "detach_", "share_memory_"])
_DETACHING = frozenset([Tensor.detach, torch.detach, Tensor.data.__get__])  # type: ignore[attr-defined]
_DETACHING_IN_PLACE = frozenset([Tensor.detach_, torch.detach_])
# Through these, code can write to a weight behind autograd's back.
_UNTRACKING = _DETACHING | {Tensor.data.__set__}  # type: ignore[attr-defined]


@dataclass(eq=False)
class Evaluation:
    """What one run of the loss shares with the function of each ``CustomLoss`` in it.

    Each loss call keeps this. So it must not lead back to the calls, or only the garbage collector
    would free their graphs.
    """

    model: HeldModel
    checks: CheckCache
    index: int  # of the batch
    widens: bool  # tensors of lower precision, such as a closure's constants, are cast up
    higher_order: bool  # derivatives beyond one plain second derivative will be taken
    stops_gradients: bool = False  # a detached value has entered an operation that autograd follows
    _detached: WeakValueDictionary[int, Tensor] = field(default_factory=WeakValueDictionary)

    def follow_detached(self, func: Any, args: tuple, options: dict, result: Any) -> None:
        """Update ``stops_gradients`` after one torch call. A detached value that is only logged
        is no stop-gradient, nor is an index or a mask made from one."""
        if func in _DETACHING_IN_PLACE:
            self._detached[id(result)] = result
        elif func is F.gumbel_softmax and options["hard"] and result.requires_grad:
            self.stops_gradients = True  # it detaches inside, where no mode sees it
        detaches = func in _DETACHING or not torch.is_grad_enabled()
        if self.stops_gradients or not (detaches or self._detached):
            return
        name = getattr(func, "__name__", "")
        if any(
            detaches if source.requires_grad else self._detached.get(id(source)) is source
            for source in value_sources(name, args, options)
        ):
            for output in tensors_in(args[0] if name == "__setitem__" else result):
                if output.requires_grad:
                    self.stops_gradients |= not detaches
                elif output.is_floating_point():
                    self._detached[id(output)] = output


class Recorder(LossInterceptor):
    """The mode under which a loss is evaluated for a measurement."""

    def __init__(self, policy: LabelPolicy, evaluation: Evaluation) -> None:
        super().__init__(policy)
        self.own_noises: set[str] = set()  # the layers that would add noise to training
        self.has_batch_statistics = self.keeps_dropout = False
        self._evaluation, self._checks = evaluation, evaluation.checks
        self._stand_ins, self._dtype = evaluation.model.stand_ins, evaluation.model.dtype
        needs_third = evaluation.higher_order or self._checks.differentiates
        self._rewrites = HIGHER_ORDER if needs_third else SECOND_ORDER
        self._differentiates = self._has_removed_untracked_dropout = False
        self._memory_guard, self._bytes = memory_guard.get(), 0

    def __torch_function__(
        self, func: Any, types: Any, args: tuple = (), kwargs: dict | None = None
    ) -> Any:
        name, evaluation = getattr(func, "__name__", ""), self._evaluation
        if getattr(func, "__module__", None) == "torch.distributed.distributed_c10d":
            raise RuntimeError(
                f"The loss calls {name}, but ranks evaluate it at different times. "
                "Pass a loss_fn that uses its own batch alone."
            )
        # A derivative in a widened copy would be one in a tensor that the graph has never seen.
        widen = evaluation.widens and name not in _DIFFERENTIATING
        # Casting the subject of a write or of an attribute would act on a copy.
        keeps_subject = (name.endswith("_") and not name.endswith("__")) or name in _NEED_SUBJECT
        if func is not Tensor.view:
            args = tuple(
                self._substitute(value, widen and not (keeps_subject and place == 0))
                for place, value in enumerate(args)
            )
        elif args:
            args = (self._substitute(args[0], False), *args[1:])
        options = {
            key: self._substitute(value, widen and key != "out")
            for key, value in all_options(func, kwargs).items()
        }
        is_untracked = not torch.is_grad_enabled()
        may_write = is_untracked or func in _UNTRACKING or options.get("max_norm") is not None
        if may_write and any(map(_is_weight, tensors_in(args))):
            evaluation.model.unshare()
            if is_untracked and keeps_subject and name not in _NO_WRITES and _is_weight(args[0]):
                # As a layer does that clamps its weight. Other graphs of this point stay valid.
                self._checks.writes_weights = True
                func(args[0].data, *args[1:], **options)
                return None if name == "__setitem__" else args[0]
        if name in _DIFFERENTIATING:
            self._differentiates = True
        elif "batch_norm" in name or "instance_norm" in name:
            self.has_batch_statistics |= func is not F.batch_norm or options["training"]
            if func is F.batch_norm and options["training"]:
                self.own_noises.add(BATCH_NORM)
        result = self.dispatch(func, args, options)
        if self._memory_guard and isinstance(result, Tensor) and result.requires_grad:
            added = activation_bytes(func, args, result)
            if added:
                self._bytes += added
                self._memory_guard(self._bytes)
        if not evaluation.higher_order:
            evaluation.follow_detached(func, args, options, result)
        return result

    def run(self, function: Any, args: tuple, kwargs: dict) -> Any:
        """A torch call that is no known loss, in a form whose derivatives are right. Checkpointing
        runs its part again without this mode, so there the form has to stay as it is."""
        if function in _CASTS:
            return args[0].to(self._dtype)
        rewrite = self._rewrites.get(function)
        if would_drop(function, args, kwargs) and not self._evaluation.model.has_dropout:
            self.own_noises.add(DROPOUT)
            if self._may_remove_dropout():
                rewrite = partial(without_dropout, function)
            else:
                self.keeps_dropout = True
        if (rewrite is None and function not in SETTING_FOR) or is_checkpointed():
            return function(*args, **kwargs)
        with SETTING_FOR.get(function, nullcontext)():
            return (rewrite or function)(*args, **kwargs)

    def _may_remove_dropout(self) -> bool:
        """Under checkpointing it has to stay, so that ``modes.py`` finds its module and puts that
        in eval mode. The reentrant kind runs without a graph, and shows itself only at the end."""
        if torch.is_grad_enabled():
            return not is_checkpointed()
        self._has_removed_untracked_dropout |= not self._checks.checkpoints_dropout
        return not self._checks.checkpoints_dropout

    def _substitute(self, value: Any, widen: bool) -> Any:
        """An argument, with stand-ins for its tensors however the code has reached them."""
        if isinstance(value, Tensor):
            value = self._stand_ins.get(id(value), value)
            return value.to(self._dtype) if widen and value.is_floating_point() else value
        if type(value) is tuple or isinstance(value, list):
            items = [self._substitute(item, widen) for item in value]
            return tuple(items) if type(value) is tuple else items
        if isinstance(value, torch.dtype) and value.is_floating_point:
            return torch.promote_types(value, self._dtype)
        return value

    def finish(self, value: Any) -> bool:
        """Whether this evaluation stands. If not, the checks are corrected for the next."""
        root = getattr(value, "grad_fn", None) if self._has_removed_untracked_dropout else None
        if root is not None and REENTRANT in Graph([root], []).kinds:
            self._checks.checkpoints_dropout = True
            return False
        if self._differentiates and self._rewrites is SECOND_ORDER:
            # The Hessian of such a loss holds third derivatives of the model.
            self._checks.differentiates = True
            return False
        return True


def _is_weight(value: Any) -> bool:
    return isinstance(value, Tensor) and value.requires_grad and value.is_leaf


class Labels(LabelPolicy):
    """Records the ``calls`` that are trained on. Without a noise, their labels stay clean."""

    def __init__(self, evaluation: Evaluation, noise: LabelNoise | None = None) -> None:
        super().__init__(noise, evaluation.checks)
        self.calls: list[LossCall] = []
        self._evaluation, self._checks = evaluation, evaluation.checks

    def loss(self, call: LossCall) -> Tensor:
        call.memory = self._checks.memories.setdefault((len(self.calls), call.name), {})
        call.batch_index = self._evaluation.index
        # The function of a CustomLoss is the user's code too, and may be run again later.
        call.context = partial(Recorder, LabelPolicy(), self._evaluation)
        if not call.is_trained_on:
            return call.expected()
        result = self.altered(call, super().loss(call))
        call.record(result)
        self.calls.append(call)
        return result

    def clean_loss(self, call: LossCall) -> Tensor:
        result = call.expected()
        if call.reduction == "mean" and call.has_no_terms:
            return call.input.flatten()[:0].sum()  # and not 0 / 0: other terms may still count
        return result

    def altered(self, call: LossCall, result: Tensor) -> Tensor:
        """What the user's code gets in place of a result. A check may distort it."""
        return result

    def finish(self) -> bool:
        """Whether this evaluation stands. If not, the checks are corrected for the next."""
        return True


class AveragedLabels(Labels):
    """Each noisy call returns its own mean over the labels.

    ``laws`` has the law of every draw that training would make. Where the user calls ``perturb``,
    it returns the clean labels, kept in ``by_hand``, and a call that gets those counts as noisy.
    """

    noise: LabelNoise

    def __init__(self, evaluation: Evaluation, noise: LabelNoise) -> None:
        super().__init__(evaluation, noise)
        self.laws: list[Law] = []
        self.by_hand: list[Tensor] = []
        self.is_complete = True  # no call has had to stay clean because its mean is unknown
        self._first_users: dict[int, LossCall] = {}  # of each target in ``by_hand``

    @property
    def form(self) -> Hashable:
        """Batches of one form are taken to depend on their labels alike."""
        calls = tuple((call.name, call.reduction, bool(call.noise)) for call in self.calls)
        return calls, tuple((law.kind, min(law.shape.numel(), 2)) for law in self.laws)

    def perturb(self, target: Tensor, classes: int | None, logits: Tensor | None) -> Tensor:
        clean = target.clone(memory_format=torch.contiguous_format)
        law = law_of(clean, classes, logits, self.noise)
        if not law.level:
            return target
        self.laws.append(law)
        self.by_hand.append(self.handed_out(law).clone(memory_format=torch.contiguous_format))
        return self.by_hand[-1]

    def handed_out(self, law: Law) -> Tensor:
        """The labels that ``perturb`` returns: the clean ones, in the dtype of a draw."""
        return widened(law.target) if isinstance(law, Signs) else law.target

    def noise_for(self, call: LossCall) -> LabelNoise | None:
        """The noise that the call gets, or ``None``. A draw of its own is added to ``laws``."""
        if super().noise_for(call) is not None:
            self.laws.append(call.law(self.noise))
        elif (place := self.draw_of(call)) is not None:
            call.shares_labels = self._first_users.setdefault(place, call) is not call
        else:
            return None
        return self.noise

    def draw_of(self, call: LossCall) -> int | None:
        """The place of the call's target in ``by_hand``, if the call would draw it the same way."""
        base = view_base(call.target)
        place = next((i for i, each in enumerate(self.by_hand) if each is base), None)
        if place is None or not self._has_level(call):
            return None
        return place if call.law(self.noise).kind == self.laws[place].kind else None

    def _has_level(self, call: LossCall) -> bool:
        return bool(getattr(self.noise, call.level_name))

    def noisy_loss(self, call: LossCall, noise: LabelNoise) -> Tensor:
        call.noise = noise
        if not call.can_average(noise):
            call.noise, self.is_complete = None, False
        self._checks.depends_on_batching |= call.depends_on_batching
        return self.clean_loss(call)  # which is the mean under ``call.noise``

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
            found = ", ".join(sorted({call.name for call in self.calls}))
            raise ValueError(
                f"{self.noise} does not apply to this loss, which calls "
                f"{found or 'none of ' + KNOWN_LOSSES}. Use std= for regression and flip= for "
                "classes. Write any other loss as a CustomLoss, or call optimizer.perturb(target) "
                "in it."
            )
        if self.by_hand:
            return True
        return not rank_losses([call for call in self.calls if self._has_level(call)], checks)


class GivenLabels(Labels):
    """A training step whose draws of the labels are these ``targets``, in their order."""

    noise: LabelNoise

    def __init__(
        self, evaluation: Evaluation, noise: LabelNoise, targets: Sequence[Tensor]
    ) -> None:
        super().__init__(evaluation, noise)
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

    def noisy_loss(self, call: LossCall, noise: LabelNoise) -> Tensor:
        target = self._next()
        _batch_like(call, target)
        return super().clean_loss(call) if call.has_no_terms else call.on_noisy(target)

    def clean_loss(self, call: LossCall) -> Tensor:
        _batch_like(call, call.target)  # which may have come from ``perturb``
        return super().clean_loss(call)


def _batch_like(call: LossCall, target: Tensor) -> None:
    """Under vmap, the backward of ``mse_loss`` wants its input batched wherever its target is."""
    if call.function is F.mse_loss:
        call.input = call.input + torch.zeros_like(target).flatten()[:0].sum()
