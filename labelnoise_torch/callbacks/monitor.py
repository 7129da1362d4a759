"""What all monitors share: when to measure, on what, and where the numbers go."""

import inspect
import math
import time
import warnings
from collections.abc import Callable
from typing import Any, ClassVar, Literal, TypeVar

import lightning.pytorch
import pytorch_lightning
import torch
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
from ..objective.loaders import as_batches
from ..objective.model_state import refuse_unmeasurable
from ..objective.objective import Objective
from ..objective.ranks import PeerFailedError, Ranks
from ..objective.training_step import refuse_unsafe_replay
from ..optim.trainer import noisy_runs
from ..support.checks import base_named, count
from .dashboard import layout, tensorboard_writers
from .source import Source

T = TypeVar("T")
NoiseChoice = LabelNoise | IsotropicNoise | CovarianceNoise | Literal["auto"] | None
LossFunction = Callable[[Any, Any], Tensor]

_STATE_VERSION = 1
_TIME_SHARE, _SHORTEST_INTERVAL = 0.04, 50
_SHARDING_STRATEGIES = ("FSDPStrategy", "ModelParallelStrategy", "DeepSpeedStrategy")

_SHARED_ARGUMENTS = """
    every_n_steps: The interval in optimizer steps. By default it adapts, to keep this monitor
        near 4% of the training time. It also measures at the start and at the end.
    data: What to measure on: a ``DataLoader``, a list of batches or one batch. By default, a
        fixed sample of the training data. With several processes, this is each one's share.
    loss_fn: ``loss_fn(module, batch)``. By default ``training_step``, replayed on a copy.
    noise: The noise over which the loss is averaged. By default that of the optimizer.
    prefix: Goes before every logged key.
    examples: The size of the sample. By default 512, and fewer for a large model.
"""


def with_shared_arguments(monitor: type[T]) -> type[T]:
    """Finish a monitor's docstring, which has to end in the list of its own arguments."""
    monitor.__doc__ = inspect.cleandoc(monitor.__doc__ or "") + _SHARED_ARGUMENTS
    return monitor


# Each of the two packages accepts only its own class of callback.
class Monitor(lightning.pytorch.Callback, pytorch_lightning.Callback):  # type: ignore[misc]
    """Measures at the start and the end of training, and in between."""

    keys: ClassVar[tuple[str, ...]]  # one that ends in a slash stands for all that begin so

    def __init__(
        self,
        every_n_steps: int | None = None,
        *,
        data: Any = None,
        loss_fn: LossFunction | None = None,
        noise: NoiseChoice = "auto",
        prefix: str = "",
        examples: int | None = None,
    ) -> None:
        if data is not None:
            as_batches(data, has_criterion=False)
        self._interval = None if every_n_steps is None else count("every_n_steps", every_n_steps)
        self._examples = None if examples is None else count("examples", examples)
        self._pinned = noise if noise == "auto" else check_noise(noise)
        self._data, self._loss_fn, self._prefix = data, loss_fn, prefix
        self._source: Source | None = None
        self._reset()

    def _reset(self) -> None:
        self.seconds = 0.0
        """The wall time spent on measuring."""
        self._measured_at, self._seen_step, self._due = -1, 0, 0
        self._latest: dict[str, float] = {}
        self._warned: set[str] = set()
        self._cost = self._idle_since = 0.0

    def _measure(self, trainer: Any, objective: Objective) -> dict[str, float]:
        raise NotImplementedError

    def _affordable(self, passes_each: int, least: int, most: int) -> int:
        """How many probes or iterations fit in one measurement, where the user has not said."""
        assert self._source is not None and self._source.passes is not None
        return min(max(int(self._source.passes / passes_each), least), most)

    def _ranks(self, trainer: Any) -> Ranks:
        return Ranks(trainer.strategy.root_device if trainer.world_size > 1 else None)

    def _make_source(self, trainer: Any) -> Source:
        return Source(trainer, self._data, self._loss_fn, self._examples, self._ranks(trainer))

    def _noise(self, trainer: Any) -> Noise | None:
        if self._pinned != "auto":
            return self._pinned
        noises = [run.noise for run in noisy_runs(trainer) if active(run.noise)]
        return next(filter(on_labels, noises), next(iter(noises), None))

    def _warn_once(self, kind: str, message: str) -> None:
        if kind not in self._warned:
            self._warned.add(kind)
            warnings.warn(f"{type(self).__name__}: {message}", stacklevel=2)

    def setup(self, trainer: Any, pl_module: Any, stage: str) -> None:
        if stage != "fit":
            return
        if base_named(trainer.strategy, *_SHARDING_STRATEGIES):
            raise ValueError(
                f"{type(self).__name__} cannot measure sharded parameters. Train with DDP, or "
                "load a checkpoint into an unsharded model and measure it with an Objective."
            )
        if self._loss_fn is None:
            refuse_unsafe_replay(pl_module)
        if trainer.global_step == 0:
            self._reset()

    def on_train_start(self, trainer: Any, pl_module: Any) -> None:
        refuse_unmeasurable(pl_module)
        with self._ranks(trainer).together():
            self._source = self._make_source(trainer)
        monitors = [callback for callback in trainer.callbacks if isinstance(callback, Monitor)]
        if self is monitors[0] and trainer.is_global_zero:
            # TensorBoard shows the last layout only, so one monitor writes it for all.
            keys: dict[str, set[str]] = {}
            for monitor in monitors:
                keys.setdefault(monitor._prefix, {"noise/slow_time"}).update(monitor.keys)
            for writer in tensorboard_writers(trainer.loggers):
                writer.add_custom_scalars(layout(keys))
        self._seen_step, self._idle_since = trainer.global_step, time.perf_counter()
        self._publish(trainer)
        self._run(trainer)

    def on_train_batch_end(self, trainer: Any, *_: Any, **__: Any) -> None:
        step, before = trainer.global_step, self._seen_step
        if step == before:
            return  # gradients are being accumulated
        self._seen_step = step
        intervals = [getattr(each, "_every_n_train_steps", 0) for each in self._watchers(trainer)]
        if any(n and step // n > before // n for n in (self._interval, *intervals)):
            self._run(trainer)
        elif self._interval is None and step >= self._due:
            self._run_if_affordable(trainer)

    def _run_if_affordable(self, trainer: Any) -> None:
        ranks, steps = self._ranks(trainer), trainer.global_step - self._measured_at
        idle = ranks.total(time.perf_counter() - self._idle_since)
        needed = ranks.total(self._cost) / _TIME_SHARE
        if idle >= needed:
            self._run(trainer)
        else:
            self._due = trainer.global_step + math.ceil(steps * min(needed / idle - 1, 1))

    def _watchers(self, trainer: Any) -> list[Any]:
        """The callbacks that act on our keys, and so need them for the weights of the moment."""
        starts = tuple(self._prefix + key for key in self.keys)
        return [c for c in trainer.callbacks if str(getattr(c, "monitor", "")).startswith(starts)]

    def on_train_epoch_end(self, trainer: Any, pl_module: Any) -> None:
        if self._source is not None and self._watchers(trainer):
            self._run(trainer)

    def on_validation_start(self, trainer: Any, pl_module: Any) -> None:
        self.on_train_epoch_end(trainer, pl_module)

    def on_train_end(self, trainer: Any, pl_module: Any) -> None:
        self._run(trainer)
        self._source = None

    def _run(self, trainer: Any) -> None:
        step, start = trainer.global_step, time.perf_counter()
        if step == self._measured_at or self._source is None:
            return
        self._measured_at, self._due = step, step + _SHORTEST_INTERVAL
        metrics = {}
        try:
            with self._ranks(trainer).together():
                metrics = self._measure(
                    trainer, self._source.objective().under(self._noise(trainer))
                )
        except Exception as error:
            metrics = {}
            if trainer.is_global_zero or not isinstance(error, PeerFailedError):
                cause = f"{type(error).__name__}: {error}"
                message = f"nothing was measured at step {step}, and training goes on. {cause}"
                self._warn_once(type(error).__name__, message)
        for run in noisy_runs(trainer)[:1]:
            if run.slow_time is not None:
                metrics["noise/slow_time"] = run.slow_time
        metrics = {self._prefix + key: value for key, value in metrics.items()}
        self._latest = metrics
        self._publish(trainer)
        # The module's own log() would drop values that miss log_every_n_steps.
        for logger in trainer.loggers if metrics else ():
            logger.log_metrics(metrics, step)
        self._idle_since = time.perf_counter()
        self._cost = self._idle_since - start
        self.seconds += self._cost

    def _publish(self, trainer: Any) -> None:
        """A watched key without a value gets the worst: its absence, or NaN, would end the run."""
        shared, starts = trainer.callback_metrics, tuple(self._prefix + key for key in self.keys)
        for key in [key for key in shared if key.startswith(starts)]:
            del shared[key]
        for watcher in self._watchers(trainer):
            sign = -1 if getattr(watcher, "mode", "min") == "max" else 1
            shared[watcher.monitor] = torch.tensor(sign * torch.finfo(torch.float32).max)
        shared.update({key: torch.tensor(value) for key, value in self._latest.items()})

    def __getstate__(self) -> dict[str, Any]:
        return {**vars(self), "_source": None}

    @property
    def state_key(self) -> str:
        return f"{type(self).__name__}[{self._prefix}]"

    def state_dict(self) -> dict[str, Any]:
        return {
            "version": _STATE_VERSION,
            "measured_at": self._measured_at,
            "due": self._due,
            "cost": self._cost,
            "latest": dict(self._latest),
        }

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        name = type(self).__name__
        if state_dict.get("version", 0) > _STATE_VERSION:
            raise ValueError(
                f"The state of {name} in this checkpoint has format {state_dict['version']}, and "
                f"this release reads up to format {_STATE_VERSION}. Upgrade labelnoise_torch."
            )
        if missing := self.state_dict().keys() - state_dict.keys():
            raise ValueError(
                f"The state of {name} in this checkpoint is damaged: it lacks {sorted(missing)}. "
                f"Use another checkpoint, or delete ['callbacks'][{self.state_key!r}] from it."
            )
        self._measured_at, self._due = state_dict["measured_at"], state_dict["due"]
        self._cost, self._latest = state_dict["cost"], dict(state_dict["latest"])
