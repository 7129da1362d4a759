"""What all monitors share: their arguments, their hooks, their warnings and their stored state."""

import inspect
import warnings
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import KW_ONLY, dataclass, field, fields
from typing import Any, ClassVar, Literal, TypeVar

import numpy as np
from torch import Tensor

from ..noise import (
    CovarianceNoise,
    IsotropicNoise,
    LabelNoise,
    Noise,
    active,
    check_noise,
    on_labels,
)
from ..objective import ObjectiveSpec
from ..stored.monitors import PICKLE_KEY, upgraded_pickle
from ..support.validation import count, flag
from .budget import Account, Budget, TimeShare
from .run import Run
from .sample import SampleSpec, checked_data

T = TypeVar("T")

_PICKLE_FORMAT = 1
_GROUP_FORMAT = 1  # of the states of several monitors, with their step
# Lightning puts these methods of the module on each callback, at every fit.
_SET_BY_LIGHTNING = ("log", "log_dict")

_SHARED_ARGUMENTS = """
    every_n_steps: The interval in optimizer steps. By default it adapts, so that all monitors
        together take about a tenth of the run. It also measures at the start and the end.
    data: What to measure on: a ``DataLoader``, a list of batches or one batch. By default, copies
        of the first batches that training sees. With several processes, this is each one's share.
    loss_fn: ``loss_fn(model, batch)``. By default the run's own step, replayed.
    noise: The noise over which the loss is averaged. By default that of the optimizer.
    prefix: Goes before every logged key.
    examples: The size of the sample, or how much of ``data`` to take. By default 512, and fewer
        where the run is short for its model.
    batch_statistics: Whether norm layers use the statistics of each batch where training does.
        With ``False`` they use their running statistics.
"""


def with_shared_arguments(monitor: type[T]) -> type[T]:
    """Finish a monitor's docstring, which has to end in the list of its own arguments."""
    monitor.__doc__ = inspect.cleandoc(monitor.__doc__ or "") + _SHARED_ARGUMENTS
    return monitor


@dataclass(frozen=True)
class MeasureContext:
    """What a monitor gets for one point."""

    run: Run
    step: int  # of the point, which may be earlier than ``run.step``
    objective: ObjectiveSpec  # the loss at that step, on the sample, averaged over the noise
    budget: Budget
    examples: int
    has_all_data: bool
    note: Any = None  # what the monitor's ``_note`` returned at that step
    images: dict[str, np.ndarray] = field(default_factory=dict)  # to fill, (height, width, 3)


@dataclass(eq=False, repr=False)
class Monitor:
    """What to measure, when, and on which examples.

    A kind of monitor is a keyword-only dataclass that adds its own arguments to these, names its
    ``keys``, and implements ``_measure``. Members with an underscore are for ``MonitorRunner``.
    """

    every_n_steps: int | None = None
    _: KW_ONLY
    data: Any = None
    loss_fn: Callable[[Any, Any], Tensor] | None = None
    noise: LabelNoise | IsotropicNoise | CovarianceNoise | Literal["auto"] | None = "auto"
    prefix: str = ""
    examples: int | None = None
    batch_statistics: bool = True

    keys: ClassVar[tuple[str, ...]]  # one that ends in a slash stands for all that begin so
    follows_steps: ClassVar[bool] = False  # whether it has to be told of every step
    _share: ClassVar[TimeShare] = TimeShare()
    _needs_all_data: ClassVar[bool] = False
    _state_format: ClassVar[int] = 1
    _run_attributes: ClassVar[tuple[str, ...]] = ("_account", "_measured_at", "_latest", "_warned")

    def __post_init__(self) -> None:
        if self.every_n_steps is not None:
            self.every_n_steps = count("every_n_steps", self.every_n_steps)
        if self.examples is not None:
            self.examples = count("examples", self.examples)
        if self.noise != "auto":
            self.noise = check_noise(self.noise)
        self.data = checked_data(self.data, self.examples)
        if not isinstance(self.prefix, str):
            raise TypeError(f'prefix must be a string, such as "train/", got {self.prefix!r}.')
        if not (self.loss_fn is None or callable(self.loss_fn)):
            raise TypeError(f"loss_fn must be a function of (model, batch), got {self.loss_fn!r}.")
        self.batch_statistics = flag("batch_statistics", self.batch_statistics)
        self.reset_state()

    def reset_state(self) -> None:
        """Forget the run so far."""
        self._account = Account(self._share, self.every_n_steps)
        self._measured_at = -1
        self._latest: dict[str, float] = {}  # the metrics of the last point, with the prefix
        self._warned: set[str] = set()

    @property
    def seconds(self) -> float:
        """The wall time spent on measuring, with an equal part of what all monitors share."""
        return self._account.seconds

    @seconds.setter
    def seconds(self, value: float) -> None:
        self._account.seconds = value

    def logs_key(self, key: str) -> bool:
        """Whether this is one of its keys. Those of layers are known once it has measured."""
        own = [self.prefix + each for each in self.keys]
        families = tuple(each for each in own if each.endswith("/"))
        knows_families = any(each.startswith(families) for each in self._latest)
        may_be_in_family = key.startswith(families) and not knows_families
        return key in own or key in self._latest or may_be_in_family

    # Hooks, in the order in which they are called

    def _begin(self, run: Run) -> None:
        """Before the first step, with any state loaded. Only an error here stops training."""

    def _before_step(self, run: Run) -> None:
        """If it ``follows_steps``: before each batch, or once before the step."""

    def _after_step(self, run: Run, examples: int) -> None:
        """If it ``follows_steps``: once a step on so many examples is taken."""

    def _note(self, run: Run) -> Any:
        """When a point is due: what it needs of the optimizer, which may move on meanwhile."""

    def _measure(self, context: MeasureContext) -> dict[str, float]:
        """The metrics of one point, without the prefix. All ranks call this together."""
        raise NotImplementedError

    def _charted_keys(self, run: Run) -> set[str]:
        """The keys that this run can be expected to log, for the dashboard."""
        if any(each.slow_time is not None for each in run.noisy_runs()):
            return {*self.keys, "noise/slow_time"}
        return set(self.keys)

    # What follows from the arguments

    def _sample_spec(self) -> SampleSpec:
        return SampleSpec(
            self.data, self.loss_fn, self.examples, self.batch_statistics, self._needs_all_data
        )

    def _noise_in(self, run: Run) -> Noise | None:
        """The noise over which the loss is averaged. Of several, a label noise comes first."""
        if self.noise != "auto":
            return self.noise
        noises = [each.noise for each in run.noisy_runs() if active(each.current_noise())]
        return next(filter(on_labels, noises), next(iter(noises), None))

    def _is_first_warning(self, kind: str) -> bool:
        is_first = kind not in self._warned
        self._warned.add(kind)
        return is_first

    def _warn_once(self, kind: str, message: str) -> None:
        if self._is_first_warning(kind):
            warnings.warn(f"{type(self).__name__}: {message}", stacklevel=2)

    # Checkpoints and pickles

    @property
    def state_key(self) -> str:
        """The name of its state in a checkpoint."""
        return f"{type(self).__name__}[{self.prefix}]"

    def state_dict(self) -> dict[str, Any]:
        """Its schedule and its last values, as plain data. It holds no training data."""
        return self._state()

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        """Go on from what ``state_dict`` returned, in this release or an earlier one."""
        name = type(self).__name__
        if state_dict.get("version", 0) > self._state_format:
            raise ValueError(
                f"The state of {name} in this checkpoint has format {state_dict['version']}, and "
                f"this release reads up to format {self._state_format}. Upgrade labelnoise_torch."
            )
        state = self._upgraded(state_dict)
        if missing := self._state().keys() - state.keys():
            raise ValueError(
                f"The state of {name} in this checkpoint is damaged: it lacks {sorted(missing)}. "
                f"Use another checkpoint, or delete ['callbacks'][{self.state_key!r}] from it."
            )
        self._restore(state)

    def _state(self) -> dict[str, Any]:
        return {
            "version": self._state_format,
            "measured_at": self._measured_at,
            "due": self._account.due,
            "cost": self._account.point_seconds,
            "latest": dict(self._latest),
        }

    def _upgraded(self, state: dict[str, Any]) -> dict[str, Any]:
        """A state of any format, in the newest."""
        return state

    def _restore(self, state: dict[str, Any]) -> None:
        self._measured_at, self._latest = state["measured_at"], dict(state["latest"])
        self._account.due, self._account.point_seconds = state["due"], state["cost"]

    def __getstate__(self) -> dict[str, Any]:
        """Its arguments and its state, beside any attributes of a user's subclass."""
        dropped = (*self._run_attributes, *_SET_BY_LIGHTNING)
        own = {name: value for name, value in vars(self).items() if name not in dropped}
        arguments = {each.name: own.pop(each.name) for each in fields(self) if each.name in own}
        record = {"arguments": arguments, "state": self._state(), "seconds": self.seconds}
        return {**own, PICKLE_KEY: {"version": _PICKLE_FORMAT, **record}}

    def __setstate__(self, pickled: dict[str, Any]) -> None:
        own = upgraded_pickle(pickled, [each.name for each in fields(self)])
        record = own.pop(PICKLE_KEY, None)
        vars(self).update(own)
        if record is None:
            return  # a subclass has pickled all of its ``__dict__``
        if record["version"] > _PICKLE_FORMAT:
            raise ValueError(
                f"This pickled {type(self).__name__} has format {record['version']}, and this "
                f"release reads up to format {_PICKLE_FORMAT}. Upgrade labelnoise_torch."
            )
        vars(self).update(record["arguments"])
        self.reset_state()
        Monitor.load_state_dict(self, record["state"])  # a subclass has its own state back already
        self.seconds = record["seconds"]


def checked_monitors(monitors: Any) -> list[Monitor]:
    """A user's ``monitors=``, as a list."""
    found = list(monitors) if isinstance(monitors, Iterable) else [monitors]
    for monitor in found:
        if not isinstance(monitor, Monitor):
            raise TypeError(
                f"monitors must be a list such as [HessianTraceMonitor()], and holds {monitor!r}."
            )
    if len({monitor.state_key for monitor in found}) < len(found):
        raise ValueError("Two monitors would log the same keys. Give one of them a prefix=.")
    return found


def states_of(monitors: Sequence[Monitor], step: int) -> dict[str, Any]:
    """One state for several monitors, where no framework keeps them."""
    states = {monitor.state_key: monitor.state_dict() for monitor in monitors}
    return {"version": _GROUP_FORMAT, "step": step, "monitors": states}


def load_states(monitors: Sequence[Monitor], state: Any) -> int:
    """Load what ``states_of`` returned, or on an error nothing, and return its step.

    A monitor that was added since starts afresh.
    """
    if isinstance(state, Mapping) and state.get("version", 0) > _GROUP_FORMAT:
        raise ValueError(
            f"This state of the monitors has format {state['version']}, and this release reads up "
            f"to format {_GROUP_FORMAT}. Upgrade labelnoise_torch."
        )
    if not (isinstance(state, Mapping) and {"version", "step", "monitors"} <= state.keys()):
        raise ValueError(
            "This is no state of monitors: it needs the keys 'version', 'step' and 'monitors'. "
            "Pass what Tracker.state_dict() returned."
        )
    before = [dict(vars(monitor)) for monitor in monitors]
    try:
        for monitor in monitors:
            monitor.reset_state()
            if monitor.state_key in state["monitors"]:
                monitor.load_state_dict(state["monitors"][monitor.state_key])
    except Exception:
        for monitor, attributes in zip(monitors, before, strict=True):
            vars(monitor).update(attributes)
        raise
    return state["step"]
