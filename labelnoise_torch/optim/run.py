"""The state of a noisy run: its settings, its counters, and what its checks have shown.

Lightning runs the wrapper's methods on a proxy, where attribute writes are lost. So the wrapper
holds nothing but a reference to a ``NoisyRun``, and everything that changes is kept here.
"""

import inspect
import math
import warnings
import weakref
from collections import defaultdict
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import torch
from torch import Tensor

from ..noise import LabelNoise, Noise, active, check_noise
from ..stored.optimizer import PICKLE_FORMAT, current_pickle
from ..support.intrusions import calling_optimizers
from .gradients import refuse_unservable
from .penalty import PenaltyState, TracePenalty, check_penalty, is_penalised, refuse_unpenalisable
from .record import Record, describe, is_storable, rebuild
from .settings import effective_lr, nested
from .streams import Streams

# What a pickle holds of a run and of its streams. It holds all of LabelState and PenaltyState.
# To rename one of those fields, raise PICKLE_FORMAT and add a migration.
_PICKLED_OF_RUN = (
    *("noise", "penalty", "initial_noise", "initial_penalty", "keeps_seed", "is_attached"),
    *("elapsed", "has_added_noise", "has_ascended"),
)
_PICKLED_OF_STREAMS = ("seed", "step", "label_draws", "probe_draws", "is_repeating", "moved_weight")
# The methods in which a wrapper around ours calls it, and what may be assigned on such a wrapper.
_DELEGATING = ("__init__", "step", "state_dict", "load_state_dict")
_ASSIGNABLE: dict[str, Any] = {"noise": Noise | None, "penalty": TracePenalty | None}


def is_power_of_two(count: int) -> bool:
    """Also true of zero. Checks that cost time are repeated at these steps, so ever more rarely."""
    return not count & (count - 1)


@dataclass(eq=False)
class LabelState:
    """What the steps so far have shown of the user's losses. A level is "std" or "flip"."""

    reached: bool = False  # noisy labels have reached the gradient of this step
    has_ever_reached: bool = False
    confirmed: LabelNoise | None = None  # the noise of the last step, which has passed its checks
    calls_perturb: bool = False  # the user chooses the noisy labels
    levels: frozenset[str] = frozenset()  # those that have gone to a loss
    primary_levels: frozenset[str] = frozenset()  # those that have gone to a primary loss
    # Reasons to refuse a step.
    hand_written: frozenset[str] = frozenset()  # the levels that would suit a term written by hand
    reused_beside: str | None = None  # a loss whose clean target has reached the gradient too
    other_kind: tuple[str, str] | None = None  # a loss, and its level, which the noise lacks


class NoisyRun:
    """All that a ``NoisyOptimizer`` can change. It starts without noise and without a penalty."""

    def __init__(self, inner: torch.optim.Optimizer, seed: int) -> None:
        self.inner = inner
        self.noise: Noise | None = None
        self.penalty: TracePenalty | None = None
        self.initial_noise, self.initial_penalty = describe(None), describe(None)
        self.keeps_seed = False  # the user chose it, so that of a checkpoint does not replace it
        self.is_attached = False  # to a Lightning Trainer
        self.is_recorded = True  # whether state_dict() includes this run
        self.is_new = True  # until it has taken a step in this process
        self.elapsed: float | Tensor = 0.0  # the slow time, or NaN once a step has had none
        self.has_added_noise = False  # to a gradient that the inner optimizer then stepped on
        self.has_ascended = False  # this step has had SAM's first half
        self.streams, self.labels, self.penalised = Streams(seed), LabelState(), PenaltyState()
        self.outers = _OuterWrappers()
        self._calls = 0  # of known losses, in this step
        self._memories: dict[tuple[int, str], dict] = defaultdict(dict)

    def trainable(self) -> list[Tensor]:
        return [p for group in self.inner.param_groups for p in group["params"] if p.requires_grad]

    def memory_for(self, name: str) -> dict:
        """What checks have shown of the next loss call, which is known by its place in the step.
        They wait for the device, so they are repeated only at each power of two."""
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

    @cached_property
    def is_torchs_own(self) -> bool:
        """torch's optimizers step on the gradient that they are given, and need no watching."""
        return type(self.inner).__module__.startswith("torch.optim.")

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
        """The penalty, which may just have been assigned on a wrapper around ours."""
        self.current_noise()  # which takes over both
        return self.penalty

    @property
    def active_penalty(self) -> TracePenalty | None:
        """The penalty, unless its strength is zero."""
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

    def advance(self) -> None:
        """A step has been taken."""
        rate = effective_lr(self.inner)
        self.elapsed = self.elapsed + (math.nan if rate is None else rate**2)
        self.streams.advance()
        self.penalised.advance()
        self._calls = 0
        self.labels.reached = self.is_new = self.has_ascended = False
        if is_power_of_two(self.streams.step):
            self.outers.find(self)
            self._memories.clear()

    def record(self) -> Record:
        """What a checkpoint holds of this run."""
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
        """Resume from a checkpoint. A noise or a penalty that a schedule had changed is restored
        only if this run was built with the one that the saved run began with. Otherwise the user
        has chosen another."""
        if not self.keeps_seed:
            self.streams.seed = record.seed
        self.streams.step, self.streams.label_draws = record.step, record.label_draws
        self.elapsed = math.nan if record.slow_time is None else record.slow_time
        self.streams.probe_draws, self.streams.first_pass = record.probe_draws, None
        if describe(self.current_penalty()) == record.initial_penalty:
            self.set_penalty(rebuild(record.penalty))
        is_set_up_alike = describe(self.current_noise()) == record.initial_noise
        if not is_set_up_alike or record.noise == record.initial_noise:
            return
        if is_storable(record.noise):
            self.set_noise(rebuild(record.noise))
        else:
            warnings.warn(
                "The saved run had switched to a CovarianceNoise, which a checkpoint cannot hold. "
                "Assign it to optimizer.noise again.",
                stacklevel=3,
            )

    def pickled(self) -> dict[str, Any]:
        """The run as plain data and public objects, so that a pickle names no private class."""
        return {
            "format": PICKLE_FORMAT,
            "optimizer": self.inner,
            "run": {name: getattr(self, name) for name in _PICKLED_OF_RUN},
            "streams": {name: getattr(self.streams, name) for name in _PICKLED_OF_STREAMS},
            "labels": dict(vars(self.labels)),
            "penalised": dict(vars(self.penalised)),
        }

    @classmethod
    def unpickled(cls, pickled: Any) -> "NoisyRun":
        """The inverse of ``pickled``, also for the pickles of earlier releases."""
        state = current_pickle(pickled)
        run = cls(state["optimizer"], state["streams"]["seed"])
        vars(run).update(state["run"])
        for part in ("streams", "labels", "penalised"):
            vars(getattr(run, part)).update(state[part])
        return run


def run_in(optimizer: Any) -> NoisyRun | None:
    """The run of the ``NoisyOptimizer`` that this is, stands for, or holds at any depth."""
    if isinstance(run := getattr(optimizer, "_run", None), NoisyRun):
        return run
    for each in nested(optimizer):
        if isinstance(run := getattr(each, "_run", None), NoisyRun):
            run.outers.add(optimizer, run)
            return run
    return None


class _OuterWrappers:
    """Wrappers around ours, such as Accelerate's. They keep an assignment to ``.noise`` or
    ``.penalty`` for themselves, so each is given those attributes, and a change is taken over."""

    def __init__(self) -> None:
        self.known: list[tuple[weakref.ref, str]] = []

    def _attributes(self) -> list[tuple[dict[str, Any], str]]:
        return [(vars(outer), name) for known, name in self.known if (outer := known()) is not None]

    def add(self, outer: Any, run: NoisyRun) -> None:
        """Give a wrapper the two attributes, and watch them from here on."""
        if any(known() is outer for known, _ in self.known):
            return
        for name, kind in _ASSIGNABLE.items():
            ours = getattr(run, name)
            if hasattr(type(outer), name):
                continue
            if not isinstance(vars(outer).setdefault(name, ours), kind):
                continue  # it has a use of its own for that name
            self.known.append((weakref.ref(outer), name))
            if vars(outer)[name] is not ours and (run.streams.label_draws or not run.is_new):
                warnings.warn(
                    f".{name} was assigned on {type(outer).__name__} before that was known to wrap "
                    "NoisyOptimizer, so it holds only from the next step on. Assign it on "
                    "NoisyOptimizer itself.",
                    stacklevel=1,
                )

    def find(self, run: NoisyRun) -> None:
        """No wrapper announces itself, so look at who is calling."""
        for caller in calling_optimizers(_DELEGATING):
            if any(vars(each).get("_run") is run for each in nested(caller)):
                self.add(caller, run)

    def take_over(self, run: NoisyRun) -> None:
        """Copy what was assigned on a wrapper to the run."""
        for attributes, name in self._attributes():
            if name in attributes and attributes[name] is not getattr(run, name):
                getattr(run, f"set_{name}")(attributes[name])

    def tell(self, name: str, value: Noise | TracePenalty | None) -> None:
        """Copy what was assigned on the run to the wrappers."""
        for attributes, own in self._attributes():
            if own == name:
                attributes[name] = value
