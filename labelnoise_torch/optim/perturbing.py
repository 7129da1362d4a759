"""The context that intercepts the loss calls of training, and labels drawn by hand."""

import warnings
from collections.abc import Callable, Sequence
from contextvars import ContextVar, Token
from functools import partial
from typing import Any
from weakref import WeakValueDictionary

import torch
from torch import Tensor

from ..losses import (
    STAYS_CLEAN,
    UNCHECKED,
    LabelPolicy,
    LossCall,
    LossInterceptor,
    TargetUses,
    check_values,
    gets_noise,
    law_of,
    perturb_stand_in,
    rank_losses,
)
from ..noise import LabelNoise
from ..support.internals import view_base
from .labels import LabelChannel
from .penalty.penaliser import Penaliser
from .run import NoisyRun

Member = tuple[NoisyRun, LabelNoise]
# What a context has found on entry, and puts back.
_Entry = tuple["_Perturber", list[Member], Penaliser | None, Token | None]
_open: ContextVar["_Perturber | None"] = ContextVar("open_perturber", default=None)


class _Perturber(LabelPolicy):
    """Perturbs each matching loss call once for all its members, and hands it to the penaliser."""

    checkpointing_advice = "Call optimizer.perturb(target) before the checkpointed part."
    by_hand: WeakValueDictionary[int, Tensor] | None = None  # what perturb() has returned
    penaliser: Penaliser | None = None

    def __init__(self) -> None:
        super().__init__()
        self.members: list[Member] = []
        self.served: set[LabelChannel] = set()
        self._provisional: dict[LossCall, _Provisional] = {}

    def loss(self, call: LossCall) -> Tensor:
        if not call.is_trained_on and not (torch.is_grad_enabled() and call.target.requires_grad):
            return self.clean_loss(call)
        if runs := [run for run, _ in self.members] or getattr(self.penaliser, "runs", None):
            call.memory, call.is_training_step = runs[0].memory_for(call.name), True
        loss = super().loss(call)
        if self.penaliser is None:
            return loss
        joined = self.penaliser.joined(call, loss)
        if self.uses is not None and joined is not loss:
            self.uses.follow(Tensor.clone, (loss,), {}, joined)
        return joined

    def noise_for(self, call: LossCall) -> LabelNoise | None:
        if self.by_hand and id(view_base(call.target)) in self.by_hand:
            for run, _ in self.members:
                run.labels.reached = True  # they share the draw of whichever made it
            return None
        if any(run.labels.calls_perturb for run, _ in self.members):
            return None
        for run, noise in self.members:
            if gets_noise(call, noise, run.labels):
                return noise
            if getattr(noise, call.level_name):
                warnings.warn(STAYS_CLEAN.format(call.name), stacklevel=1)
                return None
        for run, _ in self.members:
            run.labels.other_kind = call.name, call.level_name
        return None

    def noisy_loss(self, call: LossCall, noise: LabelNoise) -> Tensor:
        runs = [run for run, own in self.members if getattr(own, call.level_name)]
        lead = runs[0]
        if call.is_primary and call.level_name not in lead.labels.primary_levels:
            for earlier in rank_losses([*self._provisional, call], lead.labels):
                self._provisional[earlier].is_clean = True
                lead.streams.label_draws -= 1
                assert self.uses is not None
                self.uses.withdraw(earlier.name)
            for run in runs:
                run.labels.primary_levels |= {call.level_name}
        law = call.law(noise)
        if noise != lead.labels.confirmed:
            law.require_signal()
        is_provisional = not call.is_primary and not lead.labels.has_ever_reached
        if self.uses is not None and not is_provisional:
            call.check(noise)
        loss = call.on_noisy(drawn := law.drawn(lead.generator_for(call.target)))
        for run in runs:
            self.served.add(channel := run.labels)
            channel.levels |= {call.level_name}
            if channel.has_ever_reached:
                channel.reached = True  # a hook at every step would cost more than the noise
            else:
                loss.register_hook(channel.mark_reached)
        if is_provisional:
            function, args, kwargs = call.original
            self._provisional[call] = _Provisional(call, noise)
            loss = self._provisional[call].either(loss, function(*args, **kwargs))
        if self.uses is not None:
            self.uses.perturbed(call, law, loss)
        if self.penaliser is not None:
            call.take_noise(noise, drawn)
        return loss

    def after_compiled_call(self) -> None:
        if any(not channel.has_ever_reached for channel in self.served):
            warnings.warn(UNCHECKED, stacklevel=1)

    def before_backward(self, ends_pass: bool) -> None:
        assert self.uses is not None
        for node in self.uses.outside():
            node.register_prehook(partial(_note_reuse, list(self.served), self.uses.names))
        for channel in (each for each in self.served if not each.has_ever_reached):
            for level, node in self.uses.other_terms():
                node.register_prehook(partial(channel.mark_by_hand, level))
        if ends_pass:  # a context may stay open for a whole run
            is_watched, settled = (
                any(r.labels.is_watched for r, _ in self.members),
                self._provisional,
            )
            self.uses, self._provisional = TargetUses() if is_watched else None, {}
            for each in settled.values():
                each.settle()


def _note_reuse(channels: list[LabelChannel], names: str, _: Any) -> None:
    for channel in channels:
        channel.reused_beside = names


class _Provisional:
    """On a first step, a primary loss may still follow. Until then both gradients are kept."""

    def __init__(self, call: LossCall, noise: LabelNoise) -> None:
        self.name, self.level_name, self.is_clean = call.name, call.level_name, False
        self.check: Callable[[], None] | None = partial(call.check, noise)

    def settle(self) -> None:
        """No primary loss follows. This lets go of the call, which the hooks would keep alive."""
        check, self.check = self.check, None
        if check is not None and not self.is_clean:
            check()

    def either(self, noisy: Tensor, clean: Tensor) -> Tensor:
        noisy.register_hook(lambda gradient: gradient * (not self.is_clean))
        clean.register_hook(lambda gradient: gradient * self.is_clean)
        return noisy + (clean - clean.detach()).to(noisy.dtype)


class noisy:
    """Gives the losses computed inside their label noise, and if ``penalises`` their penalty.

    Nested contexts share one draw. One that ``spans_steps`` is ready for a penalty that falls due
    while it is open.
    """

    def __init__(
        self, runs: Sequence[NoisyRun], penalises: bool = True, spans_steps: bool = False
    ) -> None:
        self._runs, self._penalises, self._spans_steps = runs, penalises, spans_steps
        self._entries: list[_Entry | None] = []

    def __enter__(self) -> None:
        if perturb_stand_in.get() is not None:
            return self._entries.append(None)
        outer = _open.get()
        before = [] if outer is None else outer.members
        members, is_watched, due = before, False, []
        for run in self._runs:
            is_open = members and any(other is run for other, _ in members)
            if not is_open and (noise := run.label_noise()) is not None:
                if members:
                    _refuse_other_noise(noise, members)
                run.agree_on_seed()
                members = [*members, (run, noise)]
                is_watched |= run.labels.is_watched
            if not self._penalises:
                continue
            if run.penalty and (run.active_penalty if self._spans_steps else run.due_penalty):
                due.append(run)
            else:
                run.penalised.was_off = True
        if members is before and not due:
            return self._entries.append(None)
        perturber = outer or _Perturber()
        earlier = perturber.penaliser
        if due:
            perturber.penaliser = Penaliser(due, earlier)
        perturber.members = members
        if is_watched and perturber.uses is None:
            perturber.uses = TargetUses()
        self._entries.append((perturber, before, earlier, None if outer else _open.set(perturber)))
        if outer is None:
            self._mode = LossInterceptor(perturber)
            self._mode.__enter__()
        if due and perturber.penaliser is not None:
            perturber.penaliser.open()  # last, so that its mode is off while a loss is handled
        return None

    def __exit__(self, *error: Any) -> None:
        if (entry := self._entries.pop()) is None:
            return
        penaliser = entry[0].penaliser
        perturber, perturber.members, perturber.penaliser, token = entry  # type: ignore[has-type]
        if penaliser is not None and penaliser is not perturber.penaliser:
            penaliser.close()
        if token is not None:
            self._mode.__exit__(*error)
            _open.reset(token)
            if perturber.uses is not None and error[0] is None:
                perturber.before_backward(ends_pass=True)


def _refuse_other_noise(noise: LabelNoise, members: list[Member]) -> None:
    for _, other in members:
        stds = {(each.std, each.distribution) for each in (noise, other) if each.std}
        if len(stds) > 1 or len({each.flip for each in (noise, other) if each.flip}) > 1:
            raise ValueError(
                "Several optimizers ask for different label noise on one loss. Give them the same "
                "noise, or leave out module= and noisy(), and call each one's perturb()."
            )


def by_hand(run: NoisyRun, target: Tensor, classes: int | None, logits: Tensor | None) -> Tensor:
    noise, channel, perturber = run.label_noise(), run.labels, _open.get()
    if noise is None:
        return target
    if perturber is not None and channel in perturber.served:
        raise RuntimeError(
            "perturb() chooses which labels are noisy, but an earlier loss of this step was "
            "already perturbed for you. Leave out module= (or noisy()) and use perturb() alone."
        )
    law = law_of(target, classes, logits, noise)
    if noise != channel.confirmed:
        law.require_signal()
    if not channel.has_ever_reached:
        check_values(law)
    channel.calls_perturb = channel.reached = True
    run.agree_on_seed()
    generator = run.generator_for(target)
    drawn = law.drawn(generator) if law.level or law.kind == "values" else target
    if perturber is not None:
        perturber.by_hand = perturber.by_hand or WeakValueDictionary()
        perturber.by_hand[id(view_base(drawn))] = view_base(drawn)
    return drawn
