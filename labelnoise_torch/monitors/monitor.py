"""What all monitors share: their arguments, their warnings and their stored state."""

import inspect
import warnings
from collections.abc import Callable
from dataclasses import dataclass, field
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
from ..support.memory import is_out_of_memory
from ..support.validation import count, flag
from .given import checked_data
from .run import Run
from .subject import Prepared, Wish

T = TypeVar("T")
NoiseChoice = LabelNoise | IsotropicNoise | CovarianceNoise | Literal["auto"] | None
LossFunction = Callable[[Any, Any], Tensor]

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


@dataclass
class Occasion:
    """One measurement by one monitor. ``note`` is what that noted when the point was due."""

    run: Run
    step: int
    prepared: Prepared
    note: Any
    metrics: dict[str, float] = field(default_factory=dict)
    images: dict[str, np.ndarray] = field(default_factory=dict)


class Monitor:
    """Measures at the start and the end of training, and in between."""

    # Members with an underscore are for the rest of the package, and not for its users.

    keys: ClassVar[tuple[str, ...]]  # one that ends in a slash stands for all that begin so
    _time_share: ClassVar[float] = 0.04  # of the time that training takes
    _planned_points: ClassVar[int] = 3  # that the default budgets are sized to fit in that share
    _fewest_points: ClassVar[int] = 2  # for which it may exceed that share
    _follows_steps: ClassVar[bool] = False
    # It writes the oldest format that holds its state, so that older releases can read that.
    _newest_format: ClassVar[int] = 1
    _batch_statistics = True  # for a monitor that the first release pickled

    def __init__(
        self,
        every_n_steps: int | None = None,
        *,
        data: Any = None,
        loss_fn: LossFunction | None = None,
        noise: NoiseChoice = "auto",
        prefix: str = "",
        examples: int | None = None,
        batch_statistics: bool = True,
    ) -> None:
        self._interval = None if every_n_steps is None else count("every_n_steps", every_n_steps)
        self._examples = None if examples is None else count("examples", examples)
        self._pinned = noise if noise == "auto" else check_noise(noise)
        self._data, self._loss_fn = checked_data(data, self._examples), loss_fn
        if not isinstance(prefix, str):
            raise TypeError(f'prefix must be a string, such as "train/", got {prefix!r}.')
        if not (loss_fn is None or callable(loss_fn)):
            raise TypeError(f"loss_fn must be a function of (model, batch), got {loss_fn!r}.")
        self._prefix, self._batch_statistics = prefix, flag("batch_statistics", batch_statistics)
        self._reset()

    def _reset(self) -> None:
        self.seconds = 0.0
        """The wall time spent on measuring, with an equal part of what all monitors share."""
        self._measured_at, self._due, self._cost = -1, 0, 0.0
        self._latest: dict[str, float] = {}
        self._warned: set[str] = set()

    def _wish(self) -> Wish:
        return Wish(self._data, self._loss_fn, self._examples, self._batch_statistics, False)

    def _begin(self, run: Run) -> None:
        """Before the first step, with any state loaded. This alone may raise."""

    def _before_step(self, run: Run) -> None:
        """Called if it ``_follows_steps``, before each batch or once before the step."""

    def _after_step(self, run: Run, examples: int) -> None:
        """Likewise, once the step is taken."""

    def _note(self, run: Run) -> Any:
        """What the measurement needs of the optimizer, which may have moved on by then."""

    def _measure(self, occasion: Occasion, objective: ObjectiveSpec) -> dict[str, float]:
        raise NotImplementedError

    def _take(self, occasion: Occasion) -> None:
        objective = occasion.prepared.objective.under(self._noise(occasion.run))
        occasion.metrics = self._measure(occasion, objective)

    def _affordable(self, occasion: Occasion, passes_each: float, least: int, most: int) -> int:
        """How many probes or iterations fit in one measurement, where the user has not said."""
        passes = occasion.prepared.passes * self._time_share / self._planned_points
        return min(max(int(passes / passes_each), least), most)

    def _noise(self, run: Run) -> Noise | None:
        if self._pinned != "auto":
            return self._pinned
        noises = [each.noise for each in run.noisy_runs() if active(each.current_noise())]
        return next(filter(on_labels, noises), next(iter(noises), None))

    def _charted(self, run: Run) -> set[str]:
        """The keys that this run can be expected to log."""
        has_clock = any(each.slow_time is not None for each in run.noisy_runs())
        return {*self.keys, *["noise/slow_time"] * has_clock}

    def _logs(self, key: str) -> bool:
        """Whether this is one of its keys. Those of layers are known once it has measured."""
        own = [self._prefix + each for each in self.keys]
        families = tuple(each for each in own if each.endswith("/"))
        is_open = not any(each.startswith(families) for each in self._latest)
        return key in own or key in self._latest or (is_open and key.startswith(families))

    def _warn_once(self, kind: str, message: str) -> None:
        if kind not in self._warned:
            self._warned.add(kind)
            warnings.warn(f"{type(self).__name__}: {message}", stacklevel=2)

    def _report(self, error: Exception, what: str) -> None:
        cause = " ".join([f"{type(error).__name__}: {error}", *getattr(error, "__notes__", ())])
        if isinstance(error, MemoryError) or is_out_of_memory(error):
            cause += " Lower examples=, or pass data= in smaller batches."
        message = f"{what}, and training goes on. {cause}"
        self._warn_once(type(error).__name__, message)

    @property
    def state_key(self) -> str:
        return f"{type(self).__name__}[{self._prefix}]"

    def state_dict(self) -> dict[str, Any]:
        return {
            "version": 1,
            "measured_at": self._measured_at,
            "due": self._due,
            "cost": self._cost,
            "latest": dict(self._latest),
        }

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        name = type(self).__name__
        if state_dict.get("version", 0) > self._newest_format:
            raise ValueError(
                f"The state of {name} in this checkpoint has format {state_dict['version']}, and "
                f"this release reads up to format {self._newest_format}. Upgrade labelnoise_torch."
            )
        if missing := self.state_dict().keys() - state_dict.keys():
            raise ValueError(
                f"The state of {name} in this checkpoint is damaged: it lacks {sorted(missing)}. "
                f"Use another checkpoint, or delete ['callbacks'][{self.state_key!r}] from it."
            )
        self._measured_at, self._due = state_dict["measured_at"], state_dict["due"]
        self._cost, self._latest = state_dict["cost"], dict(state_dict["latest"])
