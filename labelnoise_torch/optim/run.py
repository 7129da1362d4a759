"""The state of a noisy run, and the step that advances it."""

import inspect
import math
import warnings
from collections import defaultdict
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, nullcontext
from functools import cached_property
from typing import Any

import torch
from torch import Tensor

from ..noise import LabelNoise, Noise, active, check_noise, on_labels
from .gradients import add_gradient_noise, is_sharded, local_part, refuse_unservable
from .labels import LabelChannel
from .nesting import Outers
from .overwriting import OverwriteGuard
from .passes import ASCENTS, FirstPass, gradient_marks
from .penalty import TracePenalty, check_penalty, is_penalised
from .penalty.channel import PenaltyChannel, refuse_unpenalisable
from .record import Description, Record, describe, is_storable, rebuild
from .settings import effective_lr
from .streams import Streams

_STEPPED_BEHIND_OUR_BACK = (
    "A step was taken on an optimizer inside NoisyOptimizer, or on a gradient that this computed "
    "itself, so its noise was missing or out of step. Call second_step() or step(closure) on the "
    "wrapper."
)


class NoisyRun:
    """All that the wrapper can change.

    Lightning runs the wrapper's methods on a proxy, where attribute writes are lost, so the
    wrapper itself holds nothing but a reference to this.
    """

    keeps_seed = False  # the user chose it, so that of a checkpoint does not replace it
    is_new = True  # until it has taken a step in this process
    _has_added_noise = _has_ascended = False
    _first_pass: FirstPass | None = None  # until it is repeated
    _is_repeating = False
    _calls = 0  # of known losses, in this step
    _witness: Tensor | None = None  # a weight that the last step moved, which stands for all

    penalty: TracePenalty | None = None
    initial_penalty: Description = None

    def __init__(
        self,
        inner: torch.optim.Optimizer,
        noise: Noise | None,
        penalty: TracePenalty | None,
        seed: int,
    ) -> None:
        self.inner = inner
        self.streams = Streams(seed)
        self.labels = LabelChannel(self.streams)
        self.penalised = PenaltyChannel()
        self.outers = Outers()
        self._memories: dict[tuple[int, str], dict] = defaultdict(dict)
        self.is_attached = False
        self.is_recorded = True  # whether state_dict() includes this run
        self.elapsed: float | Tensor = 0.0  # NaN once a step has had no slow time
        self.noise: Noise | None = None
        self.set_noise(noise)
        self.set_penalty(penalty)
        self.initial_noise, self.initial_penalty = describe(noise), describe(penalty)

    def __getstate__(self) -> dict[str, Any]:
        return {**self.__dict__, "is_new": True, "_first_pass": None, "_memories": None}

    def __setstate__(self, state: dict[str, Any]) -> None:
        self.__dict__.update({"outers": Outers(), "penalised": PenaltyChannel(), **state})
        self._memories = defaultdict(dict)
        if "outers" not in state:  # an earlier release, whose first step did not rank the losses
            self.labels.has_ever_reached = False

    def trainable(self) -> list[Tensor]:
        return [p for group in self.inner.param_groups for p in group["params"] if p.requires_grad]

    def memory_for(self, name: str) -> dict:
        """What trials have shown of the loss call at this place in a step. They wait for the
        device, so they are repeated only at each power of two."""
        self._calls += 1
        return self._memories[self._calls, name]

    def agree_on_seed(self) -> None:
        self.streams.agree_on_seed(self.inner.param_groups)

    @cached_property
    def takes_set_to_none(self) -> bool:
        arguments = inspect.signature(self.inner.zero_grad).parameters.values()
        return any(
            each.name == "set_to_none" or each.kind is each.VAR_KEYWORD for each in arguments
        )

    def set_noise(self, noise: Noise | None) -> None:
        effective = active(check_noise(noise))
        if effective is not None and not isinstance(effective, LabelNoise):
            refuse_unservable(effective, self.inner, self.trainable())
        self.noise = noise
        self.outers.tell("noise", noise)

    def set_penalty(self, penalty: TracePenalty | None) -> None:
        is_first = self.active_penalty is None
        penalty = check_penalty(penalty)
        if penalty is not None and penalty.strength and is_first:
            refuse_unpenalisable(self.inner)
        self.penalty = penalty
        self.outers.tell("penalty", penalty)

    def current_penalty(self) -> TracePenalty | None:
        self.current_noise()  # which takes over both
        return self.penalty

    @property
    def active_penalty(self) -> TracePenalty | None:
        return self.penalty if self.penalty is not None and self.penalty.strength else None

    @property
    def due_penalty(self) -> TracePenalty | None:
        """The penalty, if this step is one of those that get it."""
        penalty = self.active_penalty
        return penalty if penalty and is_penalised(self.streams.step, penalty.every) else None

    def current_noise(self) -> Noise | None:
        """The noise, which may just have been assigned on a wrapper around ours."""
        if self.is_new:
            self.outers.find(self)
        if self.outers.known:
            self.outers.take_over(self)
        return self.noise

    @property
    def slow_time(self) -> float | None:
        rate, elapsed = effective_lr(self.inner), float(self.elapsed)
        return None if rate is None or math.isnan(elapsed + float(rate)) else elapsed

    def label_noise(self) -> LabelNoise | None:
        noise = self.current_noise()
        return noise if isinstance(noise, LabelNoise) and (noise.flip or noise.std) else None

    def generator_for(self, target: Tensor) -> torch.Generator:
        """For one draw of labels."""
        if self.streams.label_draws:
            if self._first_pass is not None and self._first_pass.is_repeated_on(target):
                self._repeat_pass()
        elif not self._is_repeating:
            weights = self.trainable() if self._witness is None else [self._witness]
            self._first_pass = FirstPass.on(target, weights)
        return self.streams.for_labels(target.device)

    def _repeat_pass(self) -> None:
        """Once in a step, so that weights which move behind our back cannot freeze the labels."""
        self.streams.label_draws, self._first_pass, self._is_repeating = 0, None, True

    def ascend(self, method: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        """The first half of a step of SAM."""
        if (noise := self.label_noise()) and self._last_with_gradient() is not None:
            self.labels.confirm(noise)
        self._confirm_penalty()
        if self._has_ascended and method.__name__ in ASCENTS and active(self.noise):
            warnings.warn(_STEPPED_BEHIND_OUR_BACK, stacklevel=1)
            self._advance()  # or every second pass would get the same labels
        self._has_ascended = True
        self._repeat_pass()
        return method(*args, **kwargs)

    def descend(self, method: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        """A step on the gradient that is there."""
        if self._is_torchs_own:
            self._finish_gradient(None)
            result = method(*args, **kwargs)
            self._advance()
            return result
        with ExitStack() as until_stepped:
            self._finish_gradient(until_stepped)
            was_skipped = active(self.noise) and self._last_with_gradient() is None
            result = method(*args, **kwargs)
        if was_skipped and self._last_with_gradient() is not None:
            warnings.warn(_STEPPED_BEHIND_OUR_BACK, stacklevel=1)
        self._advance()
        return result

    def step(self, closure: Callable[[], Any] | None, **kwargs: Any) -> Any:
        # GSAM keeps a closure of its own.
        closure = closure or getattr(self.inner, "forward_backward_func", None)
        if closure is None:
            if not self.labels.reached and self._is_state_probe():
                return self.inner.step(**kwargs)
            return self.descend(self.inner.step, **kwargs)
        start, first_probe = self.streams.label_draws, self.streams.probe_draws
        gradients = gradient_marks(self.trainable()) if start else None

        def noisy_closure() -> Any:
            nonlocal start, gradients
            if gradients is not None and gradients != gradient_marks(self.trainable()):
                self._repeat_pass()
                start = 0
            # A line search calls this again, and must see the same labels.
            self.streams.label_draws, self._first_pass, gradients = start, None, None
            self.streams.probe_draws = first_probe
            loss = closure()
            self._finish_gradient(until_stepped)
            return loss

        with nullcontext() if self._is_torchs_own else ExitStack() as until_stepped:
            if until_stepped and self._is_unproven and hasattr(self.inner, "first_step"):
                until_stepped.enter_context(_undone_on_error(self.trainable()))
            loss = self.inner.step(noisy_closure, **kwargs)
        self._advance()
        return loss

    @property
    def _is_unproven(self) -> bool:
        """Whether this step may yet be refused, as what it asks for has never been seen to work."""
        if self.due_penalty and not self.penalised.has_ever_reached:
            return True
        return bool(on_labels(self.noise)) and not self.labels.has_ever_reached

    def _confirm_penalty(self) -> None:
        if (penalty := self.due_penalty) and self._last_with_gradient() is not None:
            self.penalised.confirm(penalty)

    @cached_property
    def _is_torchs_own(self) -> bool:
        """Those step on the gradient that they are given, so no check has to last the step."""
        return type(self.inner).__module__.startswith("torch.optim.")

    def _advance(self) -> None:
        rate = effective_lr(self.inner)
        self.elapsed = self.elapsed + (math.nan if rate is None else rate**2)
        self.streams.advance()
        self.penalised.advance()
        self._first_pass, self._calls = None, 0
        self.labels.reached = self.is_new = self._is_repeating = self._has_ascended = False
        FirstPass.all_steps[0] += 1
        if not self.streams.step & (self.streams.step - 1):
            self.outers.find(self)
            self._memories.clear()

    def _is_state_probe(self) -> bool:
        """``torch.distributed.checkpoint`` makes an empty state exist by a step at rate zero, on
        gradients of zero. The first step of a warm-up has real ones."""
        groups = self.inner.param_groups
        if self.penalised.reached or getattr(self.inner, "state", None):
            return False
        rates = [group.get("lr", 1.0) for group in groups]
        would_wait = any(isinstance(rate, Tensor) and not rate.is_cpu for rate in rates)
        if (would_wait and not is_sharded(groups[0]["params"][0])) or any(rates):
            return False
        gradients = [p.grad for p in self.trainable() if p.grad is not None]
        return not any(local_part(gradient).any() for gradient in gradients)

    def _last_with_gradient(self) -> Tensor | None:
        for group in reversed(self.inner.param_groups):
            for parameter in reversed(group["params"]):
                if parameter.grad is not None:
                    return parameter
        return None

    def _finish_gradient(self, until_stepped: ExitStack | None) -> None:
        noise = self.current_noise()
        if self.penalty is not None:
            self._confirm_penalty()
        if noise is None or not active(noise) or (weight := self._last_with_gradient()) is None:
            return  # without a gradient, the batch was skipped
        self._witness = weight
        if isinstance(noise, LabelNoise):
            self.labels.confirm(noise)
            return
        self.agree_on_seed()
        add_gradient_noise(noise, self.inner, self.trainable(), self.streams)
        if until_stepped is not None and not self._has_added_noise:
            until_stepped.enter_context(OverwriteGuard(self.trainable(), type(self.inner).__name__))
            until_stepped.push(self._note_success)

    def _note_success(self, error: type[BaseException] | None, *_: Any) -> None:
        self._has_added_noise = error is None

    def record(self) -> Record:
        self.outers.find(self)
        streams, elapsed = self.streams, float(self.elapsed)
        return Record(
            seed=streams.seed,
            step=streams.step,
            label_draws=streams.label_draws,
            slow_time=None if math.isnan(elapsed) else elapsed,
            initial_noise=self.initial_noise,
            noise=describe(self.current_noise()),
            probe_draws=streams.probe_draws,
            initial_penalty=self.initial_penalty,
            penalty=describe(self.penalty),
        )

    def restore(self, record: Record) -> None:
        """Take up a run. Its noise returns only if this one was set up as that one began, and
        likewise its penalty."""
        if not self.keeps_seed:
            self.streams.seed = record.seed
        self.streams.step, self.streams.label_draws = record.step, record.label_draws
        self.elapsed = math.nan if record.slow_time is None else record.slow_time
        self.streams.probe_draws, self._first_pass = record.probe_draws, None
        if describe(self.current_penalty()) == record.initial_penalty:
            self.set_penalty(rebuild(record.penalty))
        if not describe(self.current_noise()) == record.initial_noise != record.noise:
            return
        if is_storable(record.noise):
            self.set_noise(rebuild(record.noise))
        else:
            warnings.warn(
                "The saved run had switched to a CovarianceNoise, which a checkpoint cannot hold. "
                "Assign it to optimizer.noise again.",
                stacklevel=3,
            )


@contextmanager
def _undone_on_error(parameters: list[Tensor]) -> Iterator[None]:
    """SAM has moved the weights by the time that its closure shows the noise to be missing."""
    copies = {p: p.detach().to("cpu", copy=True) for p in parameters if not is_sharded(p)}
    try:
        yield
    except Exception:
        for parameter, copy in copies.items():
            parameter.data.copy_(copy)
        raise
