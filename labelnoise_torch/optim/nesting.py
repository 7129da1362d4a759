"""Optimizers inside one another: ours around someone else's, and theirs around ours."""

import warnings
import weakref
from collections.abc import Iterator
from typing import TYPE_CHECKING, Any

import torch

from ..noise import Noise
from ..support.intrusions import callers
from .penalty import TracePenalty
from .record import with_record, without_record

if TYPE_CHECKING:
    from .run import NoisyRun

_DELEGATING = ("__init__", "step", "state_dict", "load_state_dict")
_ASSIGNABLE: dict[str, Any] = {"noise": Noise | None, "penalty": TracePenalty | None}


def nested(optimizer: Any) -> Iterator[Any]:
    """The optimizer, and those that it holds at any depth."""
    seen, pending = set(), [optimizer]
    while pending:
        if id(each := pending.pop()) not in seen:
            seen.add(id(each))
            yield each
            held = getattr(each, "__dict__", {}).values()
            pending.extend(value for value in held if isinstance(value, torch.optim.Optimizer))


def run_in(optimizer: Any) -> "NoisyRun | None":
    """That of the ``NoisyOptimizer`` which this is, or holds."""
    if hasattr(optimizer, "_run"):
        return optimizer._run
    run = next((each._run for each in nested(optimizer) if hasattr(each, "_run")), None)
    if run is not None:
        run.outers.add(optimizer, run)
    return run


def join_checkpoints_of_maker(run: "NoisyRun") -> None:
    """SAM and ZeRO build the optimizer inside them, and save their state without asking it."""
    selves = (
        frame.f_locals.get("self") for frame in callers() if frame.f_code.co_name == "__init__"
    )
    makers = (each for each in selves if isinstance(each, torch.optim.Optimizer))
    maker = next((each for each in makers if "defaults" in vars(each)), None)
    if maker is None:
        return

    def load(_: Any, saved: dict[str, Any]) -> dict[str, Any]:
        state, record = without_record(saved)
        if record is not None:
            run.restore(record)
        return state

    maker.register_state_dict_post_hook(lambda _, state: with_record(state, run.record()))
    maker.register_load_state_dict_pre_hook(load)


class Outers:
    """Wrappers around ours, such as Accelerate's. They keep an assignment to ``.noise`` or
    ``.penalty`` for themselves, so each is given those attributes, and a change is taken over."""

    def __init__(self) -> None:
        self.known: list[tuple[weakref.ref, str]] = []

    def __reduce__(self) -> Any:
        return Outers, ()

    def _attributes(self) -> list[tuple[dict[str, Any], str]]:
        return [(vars(outer), name) for known, name in self.known if (outer := known()) is not None]

    def add(self, outer: Any, run: "NoisyRun") -> None:
        if any(known() is outer for known, _ in self.known):
            return
        for name, kind in _ASSIGNABLE.items():
            ours = getattr(run, name)
            if hasattr(type(outer), name) or not isinstance(
                vars(outer).setdefault(name, ours), kind
            ):
                continue
            self.known.append((weakref.ref(outer), name))
            if vars(outer)[name] is not ours and (run.streams.label_draws or not run.is_new):
                warnings.warn(
                    f".{name} was assigned on {type(outer).__name__} before that was known to wrap "
                    "NoisyOptimizer, so it holds only from the next step on. Assign it on "
                    "NoisyOptimizer itself.",
                    stacklevel=1,
                )

    def find(self, run: "NoisyRun") -> None:
        """No wrapper announces itself, so look at who is calling."""
        for frame in callers():
            if frame.f_code.co_name in _DELEGATING:
                caller = frame.f_locals.get("self")
                if isinstance(caller, torch.optim.Optimizer) and any(
                    vars(each).get("_run") is run for each in nested(caller)
                ):
                    self.add(caller, run)

    def take_over(self, run: "NoisyRun") -> None:
        for attributes, name in self._attributes():
            if name in attributes and attributes[name] is not getattr(run, name):
                getattr(run, f"set_{name}")(attributes[name])

    def tell(self, name: str, value: Noise | TracePenalty | None) -> None:
        for attributes, own in self._attributes():
            if own == name:
                attributes[name] = value
