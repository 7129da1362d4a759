"""The labels of a training step: drawn where the loss is computed, and confirmed before the step.

``with optimizer.noisy(): F.cross_entropy(logits, y).backward()`` and ``optimizer.step()`` come to

    with LossInterceptor(_DrawnLabels()):   # noisy.__enter__; each known loss becomes a ``call``
        law = call.law(noise)               # noisy_loss; Classes(y, flip, K) of losses/laws.py
        drawn = law.drawn(generator)        # y with some labels flipped, seeded from the step
        call.on_noisy(drawn).backward()     # F.cross_entropy(logits, drawn)
    confirm_labels(run, noise)              # in step(), before the inner optimizer steps

A ``run`` is the state of one ``NoisyOptimizer``. Its ``labels.reached`` says that noisy labels are
in this step's gradient, and ``labels.has_ever_reached`` that an earlier step was confirmed.

The rest of this file serves other cases: several optimizers on one loss, a penalty, labels that the
user draws with ``perturb``, and the checks of a first step, which is refused if the noise has not
reached its gradient, or if the clean labels have reached it too.
"""

import warnings
from collections.abc import Callable, Sequence
from contextvars import ContextVar, Token
from functools import partial
from typing import Any
from weakref import WeakValueDictionary

import torch
from torch import Tensor

from ..losses import (
    KNOWN_LOSSES,
    REUSED,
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
from ..noise import LabelNoise, on_labels
from ..support.internals import view_base
from .penalty import PenaltyMode, PenaltyTerm, refuse_unpenalisable
from .run import LabelState, NoisyRun, is_power_of_two

_WAYS_TO_CONNECT = f"""Connect it in one of three ways:
  in Lightning:                    NoisyOptimizer(optimizer, noise, module=self)
  in a plain loop or Fabric:       with optimizer.noisy(): loss = ...
  for any other loss, as timm's:   target = optimizer.perturb(target, num_classes=...)
The first two need a call of {KNOWN_LOSSES}, or of their modules.
A loss inside nn.DataParallel runs in other threads, out of reach: use DistributedDataParallel."""

_MISSED = (
    "{0}= reached no known loss, so a term that is written by hand stays clean. Write it with "
    "torch's loss functions or as a CustomLoss, or call optimizer.perturb(target) for each target. "
    "If it is meant to stay clean, leave {0}= out."
)
# With both std and flip, one that has met no loss after so many steps brings a warning.
_PATIENCE = 100

_Noises = dict[NoisyRun, LabelNoise]
_open_policy: ContextVar["_DrawnLabels | None"] = ContextVar("open_policy", default=None)


class noisy:
    """A context in which known losses get the label noise of these ``runs``, and, if it
    ``penalises``, their penalty.

    Nested contexts join the outermost, so that a loss gets one draw. One that ``spans_steps`` is
    ready for a penalty that falls due while it is open.
    """

    def __init__(
        self, runs: Sequence[NoisyRun], penalises: bool = True, spans_steps: bool = False
    ) -> None:
        self._runs, self._penalises, self._spans_steps = runs, penalises, spans_steps
        # One for each time that it is open. Only the outermost context has a mode and a token.
        self._entries: list[tuple[_DrawnLabels, LossInterceptor | None, Token | None] | None] = []

    def __enter__(self) -> None:
        outer = _open_policy.get()
        noises, due = self._requests({} if outer is None else outer.noises)
        if not noises and not due:
            self._entries.append(None)
            return
        policy, mode, token = outer, None, None
        if policy is None:
            policy = _DrawnLabels()
            mode, token = LossInterceptor(policy), _open_policy.set(policy)
            mode.__enter__()
        self._entries.append((policy, mode, token))
        try:
            policy.join(noises, due)
        except BaseException as error:
            self.__exit__(type(error), error, error.__traceback__)
            raise

    def __exit__(self, *error: Any) -> None:
        if (entry := self._entries.pop()) is None:
            return
        policy, mode, token = entry
        try:
            policy.leave()
        finally:
            if mode is not None and token is not None:
                mode.__exit__(*error)
                _open_policy.reset(token)
        if mode is not None and policy.uses is not None and error[0] is None:
            policy.before_backward(ends_pass=True)

    def _requests(self, outer: _Noises) -> tuple[_Noises, list[NoisyRun]]:
        """The label noises that the ``outer`` contexts lack, and the runs whose penalty is due."""
        noises: _Noises = {}
        due: list[NoisyRun] = []
        if perturb_stand_in.get() is not None:  # a measurement has a policy of its own
            return noises, due
        for run in self._runs:
            if run not in outer and (noise := on_labels(run.current_noise())) is not None:
                if outer or noises:
                    _refuse_other_noise(noise, outer | noises)
                run.agree_on_seed()
                noises[run] = noise
            if not self._penalises:
                continue
            if run.penalty and (run.active_penalty if self._spans_steps else run.due_penalty):
                run.agree_on_seed()
                if not run.penalised.has_ever_reached:
                    refuse_unpenalisable(run.inner)
                due.append(run)
            else:
                run.penalised.was_off = True
        return noises, due


def _is_checked(run: NoisyRun) -> bool:
    """Checks that cost time run until a step has passed them, and then ever more rarely."""
    return not run.labels.has_ever_reached or is_power_of_two(run.streams.step)


def _refuse_other_noise(noise: LabelNoise, others: _Noises) -> None:
    for other in others.values():
        stds = {(each.std, each.distribution) for each in (noise, other) if each.std}
        if len(stds) > 1 or len({each.flip for each in (noise, other) if each.flip}) > 1:
            raise ValueError(
                "Several optimizers ask for different label noise on one loss. Give them the same "
                "noise, or leave out module= and noisy(), and call each one's perturb()."
            )


class _DrawnLabels(LabelPolicy):
    """The policy of training. One draw for a loss call serves all the runs of the open contexts."""

    checkpointing_advice = "Call optimizer.perturb(target) before the checkpointed part."

    def __init__(self) -> None:
        super().__init__()
        self.noises: _Noises = {}
        self.penalised: list[NoisyRun] = []
        self.penalty_mode: PenaltyMode | None = None
        self._outer: list[tuple] = []  # those three, as each open context has found them
        self.served: set[LabelState] = set()  # of the runs whose noise a call has had
        self.by_hand: WeakValueDictionary[int, Tensor] | None = None  # what perturb() has returned
        # Calls of a first step that are noisy unless a primary loss follows them. Each has its
        # noise, whose check waits until that is known, and the function that makes it clean.
        self._provisional: dict[LossCall, tuple[LabelNoise, Callable[[], None]]] = {}

    def join(self, noises: _Noises, due: list[NoisyRun]) -> None:
        """A context opens, and adds these label noises, and the penalties of these runs."""
        self._outer.append((self.noises, self.penalised, self.penalty_mode))
        self.noises = self.noises | noises
        if self.uses is None and any(map(_is_checked, noises)):
            self.uses = TargetUses()
        if due:
            self.penalised = [*dict.fromkeys([*self.penalised, *due])]
            self.penalty_mode = PenaltyMode()
            self.penalty_mode.open()  # inside the interceptor, so it is off while a loss is handled

    def leave(self) -> None:
        """The innermost context closes."""
        opened = self.penalty_mode
        self.noises, self.penalised, self.penalty_mode = self._outer.pop()
        if opened is not None and opened is not self.penalty_mode:
            opened.close()

    def loss(self, call: LossCall) -> Tensor:
        """The interceptor calls this for each known loss, and the user gets its result."""
        # A loss with the model's output as its target gets no noise, but the penalty reports it.
        if not call.is_trained_on and not (torch.is_grad_enabled() and call.target.requires_grad):
            return self.clean_loss(call)
        first = next(iter(self.noises or self.penalised))
        call.memory, call.is_training_step = first.memory_for(call.name), True
        loss = super().loss(call)  # noisy_loss if noise_for gives a noise, and else the clean loss
        return loss if self.penalty_mode is None else self._with_penalties(call, loss)

    def noise_for(self, call: LossCall) -> LabelNoise | None:
        """The noise of the first run that has a ``std`` or a ``flip`` for this call, unless the
        user draws the labels, or the call is an auxiliary term."""
        if self.by_hand and id(view_base(call.target)) in self.by_hand:
            for run in self.noises:
                run.labels.reached = True  # they share the draw of whichever made it
            return None
        for run in self.noises:
            if run.labels.calls_perturb:
                return None
        for run, noise in self.noises.items():
            if gets_noise(call, noise, run.labels):
                return noise
            if getattr(noise, call.level_name):
                warnings.warn(STAYS_CLEAN.format(call.name), stacklevel=1)
                return None
        for run in self.noises:
            run.labels.other_kind = call.name, call.level_name
        return None

    def noisy_loss(self, call: LossCall, noise: LabelNoise) -> Tensor:
        """Draw the labels, and compute the loss on them. ``uses`` is set on checked steps only."""
        level = call.level_name  # "flip" for a classification, and "std" for a regression
        runs = [run for run, own in self.noises.items() if getattr(own, level)]
        lead = runs[0]  # whose random stream the labels come from
        if call.is_primary and level not in lead.labels.primary_levels:
            self._make_primary(call, runs)
        is_provisional = not call.is_primary and not lead.labels.has_ever_reached
        law = call.law(noise)
        if noise is not lead.labels.confirmed and noise != lead.labels.confirmed:
            law.require_signal()
        if self.uses is not None and not is_provisional:
            call.check(noise)

        generator = lead.streams.for_labels(call.target, lead.trainable)
        drawn = law.drawn(generator)
        loss = call.on_noisy(drawn)

        for run in runs:
            state = run.labels
            self.served.add(state)
            state.levels |= {level}
            if state.has_ever_reached:
                state.reached = True  # a hook at every step would cost more than the noise
            else:
                loss.register_hook(partial(_note_reached, state))
        if is_provisional:
            function, args, kwargs = call.original
            loss, make_clean = _with_both_gradients(loss, function(*args, **kwargs))
            self._provisional[call] = noise, make_clean
        if self.uses is not None:
            self.uses.perturbed(call, law, loss)
        if self.penalty_mode is not None:
            call.take_noise(noise, drawn)
        return loss

    def _make_primary(self, call: LossCall, runs: list[NoisyRun]) -> None:
        """The first primary loss has come, so earlier calls of this step give their noise back."""
        for earlier in rank_losses([*self._provisional, call], runs[0].labels):
            assert self.uses is not None
            _, make_clean = self._provisional.pop(earlier)
            make_clean()
            self.uses.withdraw(earlier.name)
            runs[0].streams.label_draws -= 1
        for run in runs:
            run.labels.primary_levels |= {call.level_name}

    def _with_penalties(self, call: LossCall, loss: Tensor) -> Tensor:
        """Each run penalises the trace in its own parameters."""
        assert self.penalty_mode is not None
        joined = loss
        for run in self.penalised:
            if (penalty := run.due_penalty) is None:
                continue  # the context has stayed open over a step
            turn = run.streams.step // penalty.every
            is_checked = not run.penalised.has_ever_reached or is_power_of_two(turn)
            term = PenaltyTerm(penalty.strength * penalty.every, self.penalty_mode, run.penalised)
            generator = run.streams.for_probes(loss.device)
            joined = term.joined(call, joined, run.trainable(), generator, is_checked)
        if self.uses is not None and joined is not loss:
            self.uses.follow(Tensor.clone, (loss,), {}, joined)
        return joined

    def after_compiled_call(self) -> None:
        if any(not state.has_ever_reached for state in self.served):
            warnings.warn(UNCHECKED, stacklevel=1)

    def before_backward(self, ends_pass: bool) -> None:
        """Hook the nodes that have read a clean target. Such a use counts only if the backward
        pass reaches it, so a metric does not."""
        assert self.uses is not None
        for node in self.uses.outside():
            node.register_prehook(partial(_note_reuse, list(self.served), self.uses.names))
        for state in self.served:
            if not state.has_ever_reached:
                for level, node in self.uses.other_terms():
                    node.register_prehook(partial(_note_hand_written, state, level))
        if ends_pass:  # a context may stay open for a whole run
            self.uses = TargetUses() if any(map(_is_checked, self.noises)) else None
            settled, self._provisional = self._provisional, {}
            for call, (noise, _) in settled.items():  # no primary loss has followed these
                call.check(noise)


def _note_reached(state: LabelState, _: Any) -> None:
    state.reached = True


def _note_reuse(states: list[LabelState], names: str, _: Any) -> None:
    for state in states:
        state.reused_beside = names


def _note_hand_written(state: LabelState, level: str, _: Any) -> None:
    state.hand_written |= {level}


def _with_both_gradients(noisy: Tensor, clean: Tensor) -> tuple[Tensor, Callable[[], None]]:
    """The noisy loss, and a function after whose call that has the gradient of the clean one."""
    is_clean = False

    def make_clean() -> None:
        nonlocal is_clean
        is_clean = True

    noisy.register_hook(lambda gradient: gradient * (0 if is_clean else 1))
    clean.register_hook(lambda gradient: gradient * (1 if is_clean else 0))
    return noisy + (clean - clean.detach()).to(noisy.dtype), make_clean


def perturb(run: NoisyRun, target: Tensor, classes: int | None, logits: Tensor | None) -> Tensor:
    """``NoisyOptimizer.perturb`` in training: the labels that ``noisy`` would have drawn."""
    noise, state, policy = on_labels(run.current_noise()), run.labels, _open_policy.get()
    if noise is None:
        return target
    if policy is not None and state in policy.served:
        raise RuntimeError(
            "perturb() chooses which labels are noisy, but an earlier loss of this step was "
            "already perturbed for you. Leave out module= (or noisy()) and use perturb() alone."
        )
    law = law_of(target, classes, logits, noise)
    if noise != state.confirmed:
        law.require_signal()
    if not state.has_ever_reached:
        check_values(law)
    state.calls_perturb = state.reached = True
    run.agree_on_seed()
    generator = run.streams.for_labels(target, run.trainable)
    drawn = law.drawn(generator) if law.level or law.kind == "values" else target
    if policy is not None:
        policy.by_hand = policy.by_hand or WeakValueDictionary()
        policy.by_hand[id(view_base(drawn))] = view_base(drawn)
    return drawn


def confirm_labels(run: NoisyRun, noise: LabelNoise) -> None:
    """Check that the noise is in the gradient, before the weights change.

    Only a first step is stopped. A later one gets a warning, as it may be meant to train on some
    other loss.
    """
    state = run.labels
    reused_beside, state.reused_beside = state.reused_beside, None
    if reused_beside is not None and state.reached:
        message = REUSED.format(reused_beside)
        if not state.has_ever_reached:
            state.reached = False
            raise RuntimeError(f"{message} No weight was changed.")
        warnings.warn(message, stacklevel=1)
    if state.reached:
        if noise.std and noise.flip:
            _require_each_level(run)
        state.has_ever_reached, state.confirmed = True, noise
    elif state.has_ever_reached:
        warnings.warn(f"A step was taken without label noise. {_WAYS_TO_CONNECT}", stacklevel=1)
    elif state.other_kind:
        loss, level_name = state.other_kind
        given = "flip" if level_name == "std" else "std"
        raise ValueError(
            f"LabelNoise({given}=...) does not apply to {loss}, the loss of this step. "
            f"Use LabelNoise({level_name}=...)."
        )
    else:
        raise RuntimeError(
            f"{noise} never reached the gradient, so no weight was changed. {_WAYS_TO_CONNECT}"
        )


def _require_each_level(run: NoisyRun) -> None:
    """With both ``std`` and ``flip``, one that meets no loss at first may meet one in a batch of
    another task. So it is refused only if it misses a term that is written by hand."""
    state = run.labels
    hand_written, state.hand_written = state.hand_written, frozenset()
    if not state.levels:
        return  # all labels come from perturb()
    for name in ("std", "flip"):
        if name in state.levels:
            continue
        if name in hand_written:
            state.reached = False
            raise ValueError(f"{_MISSED.format(name)} No weight was changed.")
        if run.streams.step == _PATIENCE:
            warnings.warn(_MISSED.format(name), stacklevel=1)
