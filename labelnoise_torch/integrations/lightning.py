"""The monitors in a Lightning Trainer, from either of its two packages.

The public monitors are defined here, as callbacks. When a fit starts, the first of them installs
one ``_Driver``, which does the work of all and leaves with the fit.
"""

import math
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import AbstractContextManager, ExitStack
from functools import cache, partial
from typing import Any

import lightning.pytorch
import pytorch_lightning
import torch
from lightning.pytorch.trainer.states import RunningStage

from .. import monitors as plain
from ..monitors import (
    LoaderInfo,
    Monitor,
    MonitorRunner,
    PublicMonitor,
    Run,
    RunLength,
    constructor_of,
    describe_loader,
    monitor_of,
)
from ..objective import (
    Isolation,
    Ranks,
    Reach,
    call_training_step,
    loss_in,
    refuse_unsafe_replay,
    silence,
    transfer_hook,
)
from ..optim import noisy_context
from ..support.intrusions import patch, surround
from ..support.validation import base_named

_UNGATHERED_STRATEGIES = ("FSDPStrategy", "DeepSpeedStrategy", "XLAFSDPStrategy")
# With these settings a reader passes over a missing key, which would otherwise end the run.
_SKIP_MISSING_KEY = {"strict": False, "save_top_k": 0}

# Each of Lightning's two packages accepts only its own class of callback.
_Callback: Any = type(
    "Callback", (lightning.pytorch.Callback, pytorch_lightning.Callback), {"__module__": __name__}
)


class _MonitorCallback(PublicMonitor, _Callback):
    def setup(self, trainer: Any, pl_module: Any, stage: str) -> None:
        if stage != "fit":
            return
        if strategy := base_named(trainer.strategy, *_UNGATHERED_STRATEGIES):
            raise ValueError(
                f"{type(self).__name__} cannot gather the parameters that {strategy.__name__} has "
                "sharded. Train with DDP, or with FSDP2 through ModelParallelStrategy."
            )
        if monitor_of(self).loss_fn is None:
            refuse_unsafe_replay(pl_module)
        if trainer.global_step == 0:
            monitor_of(self).reset_state()

    def on_train_start(self, trainer: Any, pl_module: Any) -> None:
        monitors = [each for each in trainer.callbacks if isinstance(each, PublicMonitor)]
        if self is monitors[0]:
            _Driver(trainer, list(map(monitor_of, monitors))).install()


class HessianTraceMonitor(_MonitorCallback, holds=plain.HessianTraceMonitor):
    __init__ = constructor_of(plain.HessianTraceMonitor)


class ManifoldDistanceMonitor(_MonitorCallback, holds=plain.ManifoldDistanceMonitor):
    __init__ = constructor_of(plain.ManifoldDistanceMonitor)


class SpectrumMonitor(_MonitorCallback, holds=plain.SpectrumMonitor):
    __init__ = constructor_of(plain.SpectrumMonitor)


class LimitMonitor(_MonitorCallback, holds=plain.LimitMonitor):
    __init__ = constructor_of(plain.LimitMonitor)


class _LightningRun(Run):
    """A fit of a Trainer. Its logs count the batches that stepped, and not the optimizer steps."""

    has_batch_hooks = passes_index = True
    advice_for_a_minimiser = (
        "return NoisyOptimizer(optimizer, LabelNoise(flip=0.1), module=self) from "
        "configure_optimizers, or pass label_smoothing= to the loss in training_step"
    )

    def __init__(self, trainer: Any) -> None:
        self.trainer, self.model = trainer, trainer.lightning_module
        self.ranks = Ranks(trainer.strategy.root_device if trainer.world_size > 1 else None)
        self.stepped_batches: int = trainer.fit_loop.epoch_loop._batches_that_stepped
        # A checkpoint from the middle of an epoch is saved before Lightning has counted its step.
        if self.model.automatic_optimization and self.step == self.stepped_batches + 1:
            self.stepped_batches += 1

    @property
    def step(self) -> int:
        return self.trainer.global_step

    @property
    def logged_step(self) -> int:
        return self.stepped_batches

    def optimizers(self) -> Sequence[torch.optim.Optimizer]:
        return self.trainer.optimizers

    def length(self) -> RunLength:
        trainer = self.trainer
        steps = trainer.estimated_stepping_batches
        timers = [each for each in trainer.callbacks if base_named(each, "Timer")]
        seconds = next((timer._duration for timer in timers if timer._duration), None)
        planned = int(steps) if 0 < steps < math.inf else None
        return RunLength(planned, seconds, trainer.accumulate_grad_batches)

    def loader_info(self) -> LoaderInfo:
        trainer = self.trainer
        return describe_loader(
            trainer.train_dataloader, trainer.num_training_batches, self.ranks.size
        )

    def loss(self, batch: Any, index: int) -> Any:
        return call_training_step(self.model, batch, index)

    def transfer(self, batch: Any) -> Any:
        trainer = self.trainer
        before = transfer_hook("on_before_batch_transfer", self.model, trainer.datamodule)
        batch = before(trainer.precision_plugin.convert_input(batch), 0)
        return trainer.strategy.batch_to_device(batch, dataloader_idx=0)

    def on_batch_start(self, batch: Any, index: int) -> None:
        self.trainer.lightning_module.on_train_batch_start(batch, index)

    def reachable(self) -> list[Any]:
        schedulers = [config.scheduler for config in self.trainer.lr_scheduler_configs]
        return [self.trainer.datamodule, self.trainer.callbacks, *schedulers]

    def progress(self) -> dict[str, Any]:
        return {"global_step": self.step, "current_epoch": self.trainer.current_epoch}

    def mute(self, progress: dict[str, Any], is_checked: bool, undo: ExitStack) -> None:
        @cache
        def protect_data() -> None:
            loaders = self.trainer.fit_loop._combined_loader.flattened
            datasets = [getattr(each, "dataset", None) for each in loaders]
            undo.enter_context(Isolation(Reach(lambda: datasets)))

        # A point may be taken around validation, and the step may ask which of the two is running.
        patch(self.trainer.state, "stage", RunningStage.TRAINING, undo)
        if self.trainer.precision == "64-true":
            undo.enter_context(self.trainer.precision_plugin.train_step_context())
        # Few steps look at their data set, and protecting it may mean copying it.
        silence(self.model, is_checked, {"train_dataloader": protect_data}, **progress)

    def noisy(self) -> AbstractContextManager[None]:
        return noisy_context(self.trainer.strategy, penalises=False)

    @property
    def clips_gradients(self) -> bool:
        return bool(self.trainer.gradient_clip_val)

    @property
    def has_mixed_precision(self) -> bool:
        return not str(self.trainer.precision).startswith(("32", "64"))

    def write(self, metrics: dict[str, float], logged_step: int) -> None:
        # The module's own log() would drop values that miss log_every_n_steps.
        for logger in self.trainer.loggers:
            logger.log_metrics(dict(metrics), logged_step)
            logger.save()

    def boards(self) -> list[tuple[Any, str]]:
        return [
            (logger.experiment, logger._prefix and logger._prefix + logger.LOGGER_JOIN_CHAR)
            for logger in self.trainer.loggers
            if self.trainer.is_global_zero and base_named(logger, "TensorBoardLogger")
        ]


class _Driver(_Callback):
    """Passes the events of a fit to the ``MonitorRunner``.

    For the length of the fit, this is the Trainer's first callback. So the others find fresh values
    whatever their order, and the last point is taken before any of them averages the weights.
    """

    def __init__(self, trainer: Any, monitors: Sequence[Monitor]) -> None:
        self._trainer, self._run = trainer, _LightningRun(trainer)
        self._runner = MonitorRunner(self._run, monitors)
        self._readers = _MetricReaders(trainer, self._runner)
        self._undo, self._loader = ExitStack(), trainer.fit_loop._combined_loader
        self._index: int | None = None  # of the batch whose step is still to come

    def install(self) -> None:
        trainer = self._trainer
        # A new list, as the Trainer is going through the old.
        trainer.callbacks = [self, *trainer.callbacks]
        # No hook sees the batch as training_step does: the module's own hook comes after ours.
        surround(trainer.strategy, "training_step", self._training_step, self._undo)
        # Before any hook of validation, which may swap the weights for their average.
        surround(trainer.fit_loop.epoch_loop.val_loop, "run", self._validate, self._undo)
        surround(trainer.fit_loop.epoch_loop, "advance", self._advance, self._undo)
        self._readers.install(self._undo)

    def __reduce__(self) -> Any:
        """A copy of the Trainer is not the run that is monitored, so it gets an idle callback."""
        is_standalone = isinstance(self._trainer, pytorch_lightning.Trainer)
        return (pytorch_lightning if is_standalone else lightning.pytorch).Callback, ()

    def _uninstall(self) -> None:
        self._undo.close()
        self._trainer.callbacks = [each for each in self._trainer.callbacks if each is not self]

    def _training_step(self, training_step: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        index, self._index = self._index, None
        if index is None:  # a line search comes here again
            return training_step(*args, **kwargs)
        if base_named(args[0], "_DataFetcherWrapper"):
            self._runner.begin()
            args = (_ReportingIterator(args[0], self._on_batch), *args[1:])
        else:
            self._on_batch(args[0], index)
        self._runner.before_step()
        output = training_step(*args, **kwargs)
        self._runner.after_batch(loss_in(output))
        return output

    def _on_batch(self, batch: Any, index: int) -> None:
        self._runner.before_batch(batch, index)
        self._runner.count_examples(batch)

    def _advance(self, advance: Callable[..., Any], *args: Any) -> Any:
        self._runner.between_batches()
        return advance(*args)

    def _validate(self, validate: Callable[[], Any]) -> Any:
        self._readers.before_validation()
        return validate()

    def on_train_epoch_start(self, trainer: Any, pl_module: Any) -> None:
        if trainer.fit_loop._combined_loader is not self._loader:
            old, self._loader = self._loader, trainer.fit_loop._combined_loader
            self._runner.restart_samples(_has_same_data(old, self._loader))
            self._readers.publish()

    def on_train_batch_start(
        self, trainer: Any, pl_module: Any, batch: Any, batch_idx: int
    ) -> None:
        self._index = batch_idx

    def on_train_batch_end(
        self, trainer: Any, pl_module: Any, outputs: Any, batch: Any, batch_idx: int
    ) -> None:
        if self._index is not None and batch is not None:  # training_step was not reached
            self._runner.before_batch(batch, batch_idx)
            self._runner.after_batch()
        self._index, loop = None, trainer.fit_loop.epoch_loop
        if not loop._should_accumulate():
            self._run.stepped_batches = loop._batches_that_stepped + 1
        step, ends_epoch = self._runner.seen_step, loop._num_ready_batches_reached()
        self._runner.after_step(ends_epoch)
        self._readers.after_batch(batch_idx)
        if ends_epoch or step != trainer.global_step:
            self._runner.preview(ends_epoch)
            self._readers.publish()

    def on_train_epoch_end(self, trainer: Any, pl_module: Any) -> None:
        self._readers.refresh_all()

    def on_train_end(self, trainer: Any, pl_module: Any) -> None:
        self._runner.measure(self._runner.monitors, "last")
        self._readers.publish()
        self._uninstall()

    def on_exception(self, trainer: Any, pl_module: Any, exception: BaseException) -> None:
        self._uninstall()


class _ReportingIterator(Iterator):
    """The iterator of a ``training_step(dataloader_iter)``, which reports each batch it gives."""

    def __init__(self, batches: Any, report: Callable[[Any, int], None]) -> None:
        self._batches, self._report = batches, report

    def __next__(self) -> Any:
        drawn = next(self._batches)
        self._report(*drawn[:2])
        return drawn

    def __getattr__(self, name: str) -> Any:
        return getattr(self._batches, name)


class _MetricReaders:
    """Gives fresh values to what acts on our keys: early stopping, checkpoints and schedulers.

    A reader is a callback or a scheduler's configuration, with the key in its ``monitor``.
    """

    def __init__(self, trainer: Any, runner: MonitorRunner) -> None:
        self._trainer, self._runner = trainer, runner
        self._published: dict[str, float] | None = None
        self._skipping = ExitStack()

    def install(self, undo: ExitStack) -> None:
        # A checkpoint may be due by the clock, so only its own look at the metrics tells when.
        for saver in self._trainer.checkpoint_callbacks:
            if hasattr(saver, "_monitor_candidates"):
                surround(saver, "_monitor_candidates", partial(self._before_saving, saver), undo)
        undo.push(self._skipping)
        self.publish()

    def _before_saving(self, saver: Any, look: Callable[..., Any], *args: Any) -> Any:
        self._refresh([saver])
        return look(*args)

    def _readers(self) -> list[Any]:
        return [*self._trainer.callbacks, *self._trainer.lr_scheduler_configs]

    def _refresh(self, readers: Iterable[Any]) -> None:
        if monitors := self._runner.monitors_of(*filter(None, map(_key_of, readers))):
            self._runner.measure(monitors, "asked")
        self.publish()

    def refresh_all(self) -> None:
        """At the end of an epoch, where most readers decide."""
        self._refresh(each for each in self._readers() if not hasattr(each, "_monitor_candidates"))

    def before_validation(self) -> None:
        """A checkpoint that is due after it would find the weights as validation has them."""
        epoch, due = self._trainer.current_epoch + 1, []
        for saver in self._trainer.checkpoint_callbacks:
            interval = getattr(saver, "every_n_epochs", 0)
            if interval and epoch % interval == 0:
                due.append(saver)
        self._refresh(due)
        self.refresh_all()

    def after_batch(self, index: int) -> None:
        self._refresh(
            config
            for config in self._trainer.lr_scheduler_configs
            if config.interval == "step" and (index + 1) % config.frequency == 0
        )

    def publish(self) -> None:
        """Bring ``callback_metrics`` up to date. The readers of an undefined value skip it."""
        latest, metrics = self._runner.latest(), self._trainer.callback_metrics
        if latest == self._published:
            return
        self._published = latest
        for key in list(filter(self._runner.monitors_of, metrics)):
            del metrics[key]
        metrics.update({key: torch.tensor(value, device="cpu") for key, value in latest.items()})
        self._skipping.close()
        for reader in self._readers():
            key = _key_of(reader)
            if key and key not in metrics and self._runner.monitors_of(key):
                for name in _SKIP_MISSING_KEY.keys() & vars(reader).keys():
                    patch(reader, name, _SKIP_MISSING_KEY[name], self._skipping)


def _has_same_data(old: Any, new: Any) -> bool:
    """Whether two of Lightning's combined loaders take all of the same data sets."""

    def contents(combined: Any) -> list[tuple[int, LoaderInfo]]:
        return [
            (id(getattr(each, "dataset", each)), describe_loader(each, math.inf, 1))
            for each in combined.flattened
        ]

    return contents(old) == contents(new) and all(info.examples for _, info in contents(new))


def _key_of(reader: Any) -> str | None:
    key = getattr(reader, "monitor", None)
    return key if isinstance(key, str) else None
