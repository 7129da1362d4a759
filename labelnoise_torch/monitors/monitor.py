"""What all monitors share: their arguments, their hooks, their warnings and their state."""

import warnings
from collections.abc import Callable, Hashable
from dataclasses import KW_ONLY, dataclass, field, fields
from typing import Any, ClassVar, Literal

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
from ..support.validation import count, flag
from .given import checked_data
from .held import MOST_EXAMPLES
from .pool import Pool, Subset
from .run import Run
from .schedule import Account, Grant


@dataclass(frozen=True)
class MeasureContext:
    """What a monitor gets for one point."""

    run: Run
    step: int  # of the point, which may be earlier than ``run.step``
    pool: Pool  # the examples, with the loss at that step, averaged over the noise
    grant: Callable[[], Grant]  # gives the time for the rest of the point, from then on
    note: Any = None  # what the monitor's ``note`` returned at that step
    images: dict[str, np.ndarray] = field(default_factory=dict)  # to fill, (height, width, 3)


@dataclass(eq=False, repr=False)
class Monitor:
    """What to measure, when, and on which examples.

    A kind of monitor is a keyword-only dataclass that adds its own arguments to these, names its
    ``keys``, and implements ``measure``. Users hold it inside a ``PublicMonitor``.

    Args:
        every_n_steps: The interval in optimizer steps. By default it adapts, so that all monitors
            together take at most 12% of the run, or 10 seconds. It also measures at the start and
            the end.
        data: What to measure on: a ``DataLoader``, a list of batches or one batch. By default,
            copies of the batches that training sees. With several processes, this is each one's
            share.
        loss_fn: ``loss_fn(model, batch)``. By default the run's own step, replayed.
        noise: The noise over which the loss is averaged. By default that of the optimizer.
        prefix: Goes before every logged key.
        examples: How many to measure at each point: drawn evenly from training, or the first of
            ``data``. By default, what the budget allows.
        batch_statistics: Whether norm layers use the statistics of each batch where training does.
            With ``False`` they use their running statistics.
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
    needs_all_data: ClassVar[bool] = False  # on every rank
    needs_whole_model: ClassVar[bool] = True  # likewise, where it is sharded
    keeps_its_examples: ClassVar[bool] = True  # from its first point to its last
    usual_sample_size: ClassVar[int] = MOST_EXAMPLES
    time_share: ClassVar[float] = 0.04  # for these three, see ``Account``
    fewest_points: ClassVar[int] = 2
    least_steps: ClassVar[float] = 0
    costlier: ClassVar[str] = "every_n_steps="  # the arguments that take it beyond the budget
    state_format: ClassVar[int] = 1

    name = ""  # of the user's class, for warnings and checkpoints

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
        self.account = Account(
            self.time_share, self.fewest_points, self.least_steps, self.every_n_steps
        )
        self.measured_at = -1
        self.latest: dict[str, float] = {}  # the metrics of the last point, with the prefix
        self._warned: set[str] = set()

    def logs_key(self, key: str) -> bool:
        """Whether this is one of its keys. Those of layers are known once it has measured."""
        own = [self.prefix + each for each in self.keys]
        families = tuple(each for each in own if each.endswith("/"))
        knows_families = any(each.startswith(families) for each in self.latest)
        may_be_in_family = key.startswith(families) and not knows_families
        return key in own or key in self.latest or may_be_in_family

    # Hooks, in the order in which they are called

    def begin(self, run: Run) -> None:
        """Before the first step, with any state loaded. Only an error here stops training."""

    def before_step(self, run: Run) -> None:
        """If it ``follows_steps``: before each batch, or once before the step."""

    def after_step(self, run: Run, examples: int) -> None:
        """If it ``follows_steps``: once a step on so many examples is taken."""

    def note(self, run: Run) -> Any:
        """When a point is due: what it needs of the optimizer, which may move on meanwhile."""

    def measure(self, context: MeasureContext) -> dict[str, float]:
        """The metrics of one point, without the prefix. All ranks call this together."""
        raise NotImplementedError

    def is_point(self, metrics: dict[str, float]) -> bool:
        """Whether these have what the monitor is for, and so count towards ``fewest_points``."""
        return self.keys[0] in metrics

    def charted_keys(self, run: Run) -> set[str]:
        """The keys that this run can be expected to log, for the dashboard."""
        if any(each.slow_time is not None for each in run.noisy_runs()):
            return {*self.keys, "noise/slow_time"}
        return set(self.keys)

    # What follows from the arguments

    def arguments(self) -> dict[str, Any]:
        return {each.name: getattr(self, each.name) for each in fields(self)}

    @property
    def sample_size(self) -> int:
        """The most examples to hold in memory."""
        if self.needs_all_data:
            return self.examples or self.usual_sample_size
        return max(self.examples or 0, self.usual_sample_size)

    def sample_key(self, run: Run) -> Hashable:
        """Monitors with equal keys measure the same loss on the same data, and share both."""
        defines_data = self.needs_all_data or self.data is not None or run.data is not None
        options = defines_data and self.examples, self.batch_statistics, self.needs_all_data
        return id(self.data), id(self.loss_fn), options

    def noise_in(self, run: Run) -> Noise | None:
        """The noise over which the loss is averaged. Of several, a label noise comes first."""
        if self.noise != "auto":
            return self.noise
        noises = [each.noise for each in run.noisy_runs() if active(each.current_noise())]
        return next(filter(on_labels, noises), next(iter(noises), None))

    # Warnings

    def is_first_warning(self, kind: str) -> bool:
        is_first = kind not in self._warned
        self._warned.add(kind)
        return is_first

    def warn_once(self, kind: str, message: str) -> None:
        if self.is_first_warning(kind):
            warnings.warn(f"{self.name}: {message}", stacklevel=2)

    def leave_out(
        self, run: Run, step: int, key: str, seconds: float, reason: str | None = None
    ) -> None:
        """Say once that a point is beyond the budget, and what it would cost."""
        if self.is_first_warning("left out"):
            run.notify(
                f"{self.prefix}{key} is left out at step {step}, and wherever this recurs: "
                f"{reason or 'the budget is too small for it'}. A point would take about "
                f"{float(f'{seconds:.2g}'):,g} seconds. Pass {self.costlier} to spend more."
            )

    def can_try(self, context: MeasureContext, subset: Subset, passes: float) -> bool:
        """Whether to start on all of the user's data, where one pass may outlast the budget."""
        if self.every_n_steps or not subset.budget.is_hopeless:
            return True
        seconds = passes * subset.budget.real_seconds
        reason = f"{subset.examples:,} examples are too many for the budget, so lower examples="
        self.leave_out(context.run, context.step, self.keys[0], seconds, reason)
        return False

    # Checkpoints

    @property
    def state_key(self) -> str:
        return f"{self.name}[{self.prefix}]"

    def state_dict(self) -> dict[str, Any]:
        return {
            "version": self.state_format,
            "measured_at": self.measured_at,
            "due": self.account.due,
            "cost": self.account.point_seconds,
            "latest": dict(self.latest),
        }

    def load_state_dict(self, state: dict[str, Any]) -> None:
        if state.get("version", 0) > self.state_format:
            raise ValueError(
                f"The state of {self.name} in this checkpoint has format {state['version']}, and "
                f"this release reads up to format {self.state_format}. Upgrade labelnoise_torch."
            )
        if missing := self.state_dict().keys() - state.keys():
            raise ValueError(
                f"The state of {self.name} in this checkpoint is damaged: it lacks "
                f"{sorted(missing)}. Use another checkpoint, or delete "
                f"['callbacks'][{self.state_key!r}] from it."
            )
        self.measured_at, self.latest = state["measured_at"], dict(state["latest"])
        self.account.due, self.account.point_seconds = state["due"], state["cost"]
