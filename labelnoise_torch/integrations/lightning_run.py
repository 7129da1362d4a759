"""The monitors in a Lightning Trainer."""

import math
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, ExitStack
from functools import cache
from typing import Any

import lightning.pytorch
import pytorch_lightning
import torch
from lightning.pytorch.trainer.states import RunningStage

from ..monitors import Census, Length, Monitor, Run, Watch, census_of
from ..objective import Isolation, Ranks, Reach, call_training_step, loss_in, silence, transfer_hook
from ..optim import noisy_context
from ..support.patching import patch, surround
from ..support.validation import base_named
from .lightning_readers import Readers


class LightningRun(Run):
    def __init__(self, trainer: Any) -> None:
        self.trainer, self.model = trainer, trainer.lightning_module
        self.ranks = Ranks(trainer.strategy.root_device if trainer.world_size > 1 else None)
        self.logged_step: int = trainer.fit_loop.epoch_loop._batches_that_stepped
        # A checkpoint from the middle of an epoch is saved before Lightning has counted its step.
        self.logged_step += int(
            self.model.automatic_optimization and self.step == self.logged_step + 1
        )

    @property
    def step(self) -> int:
        return self.trainer.global_step

    @property
    def position(self) -> int:
        return self.logged_step

    def optimizers(self) -> Sequence[torch.optim.Optimizer]:
        return self.trainer.optimizers

    def length(self) -> Length:
        trainer = self.trainer
        steps = trainer.estimated_stepping_batches
        timers = [each for each in trainer.callbacks if base_named(each, "Timer")]
        seconds = next((timer._duration for timer in timers if timer._duration), None)
        planned = int(steps) if 0 < steps < math.inf else None
        return Length(planned, seconds, trainer.accumulate_grad_batches)

    def census(self) -> Census:
        trainer = self.trainer
        return census_of(trainer.train_dataloader, trainer.num_training_batches, self.ranks.size)

    def loss(self, batch: Any, index: int) -> Any:
        return call_training_step(self.model, batch, index)

    def transfer(self, batch: Any) -> Any:
        trainer = self.trainer
        before = transfer_hook("on_before_batch_transfer", self.model, trainer.datamodule)
        batch = before(trainer.precision_plugin.convert_input(batch), 0)
        return trainer.strategy.batch_to_device(batch, dataloader_idx=0)

    def announce(self, batch: Any, index: int) -> None:
        self.trainer.lightning_module.on_train_batch_start(batch, index)

    def reachable(self) -> list[Any]:
        schedulers = [config.scheduler for config in self.trainer.lr_scheduler_configs]
        return [self.trainer.datamodule, self.trainer.callbacks, *schedulers]

    def clock(self) -> dict[str, Any]:
        return {"global_step": self.step, "current_epoch": self.trainer.current_epoch}

    def quieten(self, clock: dict[str, Any], is_checked: bool, undo: ExitStack) -> None:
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
        silence(self.model, is_checked, {"train_dataloader": protect_data}, **clock)

    def noisy(self) -> AbstractContextManager[None]:
        return noisy_context(self.trainer.strategy, penalises=False)

    @property
    def clips_gradients(self) -> bool:
        return bool(self.trainer.gradient_clip_val)

    @property
    def has_mixed_precision(self) -> bool:
        return not str(self.trainer.precision).startswith(("32", "64"))

    def write(self, metrics: dict[str, float], position: int) -> None:
        # The module's own log() would drop values that miss log_every_n_steps.
        for logger in self.trainer.loggers:
            logger.log_metrics(dict(metrics), position)
            logger.save()

    def boards(self) -> list[tuple[Any, str]]:
        return [
            (logger.experiment, logger._prefix and logger._prefix + logger.LOGGER_JOIN_CHAR)
            for logger in self.trainer.loggers
            if self.trainer.is_global_zero and base_named(logger, "TensorBoardLogger")
        ]


# Each of Lightning's two packages accepts only its own class of callback.
Callback: Any = type(
    "Callback", (lightning.pytorch.Callback, pytorch_lightning.Callback), {"__module__": __name__}
)


class _Tapped(Iterator):
    """The iterator of a ``training_step(dataloader_iter)``, which reports each batch it gives."""

    def __init__(self, batches: Any, report: Callable[[Any, int], None]) -> None:
        self._batches, self._report = batches, report

    def __next__(self) -> Any:
        drawn = next(self._batches)
        self._report(*drawn[:2])
        return drawn

    def __getattr__(self, name: str) -> Any:
        return getattr(self._batches, name)


class Driver(Callback):
    """For the length of a fit, this is the Trainer's first callback. So the others find fresh
    values whatever their order, and the last point is taken before any of them averages weights.
    """

    def __init__(self, trainer: Any, monitors: Sequence[Monitor]) -> None:
        self._trainer, self._run = trainer, LightningRun(trainer)
        self._watch = Watch(self._run, monitors)
        self._readers = Readers(trainer, self._watch)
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
        return Callback, ()  # a copy of the Trainer is not the run that is being watched

    def _uninstall(self) -> None:
        self._undo.close()
        self._trainer.callbacks = [each for each in self._trainer.callbacks if each is not self]

    def _training_step(self, training_step: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        index, self._index = self._index, None
        if index is None:  # a line search comes here again
            return training_step(*args, **kwargs)
        if base_named(args[0], "_DataFetcherWrapper"):
            self._watch.begin()
            args = (_Tapped(args[0], self._on_batch), *args[1:])
        else:
            self._on_batch(args[0], index)
        self._watch.before_step()
        output = training_step(*args, **kwargs)
        self._watch.after_batch(loss_in(output))
        return output

    def _on_batch(self, batch: Any, index: int) -> None:
        self._watch.before_batch(batch, index)
        self._watch.count_examples(batch)

    def _advance(self, advance: Callable[..., Any], *args: Any) -> Any:
        self._watch.between_batches()
        return advance(*args)

    def _validate(self, validate: Callable[[], Any]) -> Any:
        self._readers.before_validation()
        return validate()

    def on_train_epoch_start(self, trainer: Any, pl_module: Any) -> None:
        if trainer.fit_loop._combined_loader is not self._loader:
            self._loader = trainer.fit_loop._combined_loader
            self._watch.restart_samples()
            self._readers.publish()

    def on_train_batch_start(
        self, trainer: Any, pl_module: Any, batch: Any, batch_idx: int
    ) -> None:
        self._index = batch_idx

    def on_train_batch_end(
        self, trainer: Any, pl_module: Any, outputs: Any, batch: Any, batch_idx: int
    ) -> None:
        if self._index is not None and batch is not None:
            self._watch.before_batch(batch, batch_idx)
            self._watch.after_batch()
        self._index, loop = None, trainer.fit_loop.epoch_loop
        if not loop._should_accumulate():
            self._run.logged_step = loop._batches_that_stepped + 1
        step, ends_epoch = self._watch.seen_step, loop._num_ready_batches_reached()
        self._watch.after_step(ends_epoch)
        self._readers.after_batch(batch_idx)
        if ends_epoch or step != trainer.global_step:
            self._watch.preview(ends_epoch)
            self._readers.publish()

    def on_train_epoch_end(self, trainer: Any, pl_module: Any) -> None:
        self._readers.refresh_all()

    def on_train_end(self, trainer: Any, pl_module: Any) -> None:
        self._watch.measure(self._watch.monitors)
        self._readers.publish()
        self._uninstall()

    def on_exception(self, trainer: Any, pl_module: Any, exception: BaseException) -> None:
        self._uninstall()
