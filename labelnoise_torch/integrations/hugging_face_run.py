"""The monitors in a ``transformers.Trainer``."""

import copy
import math
from collections.abc import Callable, Sequence, Sized
from contextlib import AbstractContextManager, ExitStack
from functools import partial
from pathlib import Path
from typing import Any

import torch
from transformers import TrainerCallback
from transformers.integrations import TensorBoardCallback

from ..monitors import Census, Length, Monitor, Run, Watch, census_of, load_states, states_of
from ..objective import Ranks, Sink
from ..support.patching import patch
from ..support.validation import base_named
from .unwrapping import bare_model, bare_optimizer

_STATE_FILE = "labelnoise_monitors.pt"
# These would print a line with the share of every layer.
_PRINTERS = ("ProgressCallback", "PrinterCallback", "NotebookProgressCallback")
_SUMMARY_KEY = "train_runtime"  # in what the Trainer logs once training is over

Noisy = Callable[[], AbstractContextManager[None]]


class _TrainerRun(Run):
    def __init__(self, trainer: Any, noisy: Noisy) -> None:
        self._trainer, self._noisy, self.model = trainer, noisy, bare_model(trainer.model)
        self.ranks = Ranks(trainer.args.device if trainer.args.world_size > 1 else None)
        self.items_in_step: Any = None  # the count that the real step's loss is divided by
        self.replicas = 1  # under DataParallel, the real step's loss is the mean of theirs

    @property
    def step(self) -> int:
        return self._trainer.state.global_step

    def optimizers(self) -> Sequence[torch.optim.Optimizer]:
        return [bare_optimizer(self._trainer.optimizer)]

    def length(self) -> Length:
        accumulation = self._trainer.args.gradient_accumulation_steps
        return Length(self._trainer.state.max_steps, None, accumulation)

    def census(self) -> Census:
        loader = self._trainer.callback_handler.train_dataloader
        is_sized = isinstance(getattr(loader, "dataset", None), Sized)
        return census_of(loader, len(loader) if is_sized else math.inf, self.ranks.size)

    def _computed(self, batch: Any, items: Any) -> Any:
        inputs = self._trainer._prepare_inputs(batch)
        return self._trainer.compute_loss(self.model, inputs, num_items_in_batch=items)

    def loss(self, batch: Any, index: int) -> Any:
        device = self._trainer.args.device
        return self._computed(batch, self._trainer.get_batch_samples(iter([batch]), 1, device)[1])

    def real_loss(self, batch: Any, index: int, clock: dict[str, Any]) -> Any:
        trainer, items = self._trainer, clock["items"]
        if clock["gpus"] > 1 and torch.is_tensor(items):
            items = items.flatten()[0]  # it is repeated for each replica
        loss = self._computed(batch, items)
        is_counted = trainer.model_accepts_loss_kwargs or trainer.compute_loss_func is not None
        if items is not None and is_counted:
            loss = loss * (max(self.ranks.size, clock["gpus"]) if clock["spans_ranks"] else 1)
            loss = loss / self.replicas
        is_scaled = getattr(trainer, "loss_is_scaled_for_ga", None)
        if is_scaled is None:
            is_scaled = (items is not None and is_counted) or trainer.compute_loss_func is not None
        return loss if is_scaled else loss / trainer.current_gradient_accumulation_steps

    def reachable(self) -> list[Any]:
        return [self._trainer]

    def clock(self) -> dict[str, Any]:
        args = self._trainer.args
        spans_ranks = args.average_tokens_across_devices
        return {"items": self.items_in_step, "spans_ranks": spans_ranks, "gpus": args.n_gpu}

    def quieten(self, clock: dict[str, Any], is_checked: bool, undo: ExitStack) -> None:
        args = self._trainer.args
        patch(self._trainer, "log", Sink(), undo)
        patch(args, "average_tokens_across_devices", False, undo)
        patch(args, "_n_gpu", min(args.n_gpu, 1), undo)  # a replay runs without DataParallel

    def noisy(self) -> AbstractContextManager[None]:
        return self._noisy()

    @property
    def clips_gradients(self) -> bool:
        return bool(self._trainer.args.max_grad_norm)

    @property
    def has_mixed_precision(self) -> bool:
        return self._trainer.accelerator.mixed_precision != "no"

    def write(self, metrics: dict[str, float], position: int) -> None:
        """``Trainer.log`` has no step of its own, and would cancel the line of the loss."""
        trainer = self._trainer
        history, state = trainer.state.log_history, copy.copy(trainer.state)
        place = len(history)
        while place and (
            history[place - 1].get("step", 0) > position or _SUMMARY_KEY in history[place - 1]
        ):
            place -= 1
        history.insert(place, {**metrics, "step": position})
        self.write_to_boards(metrics, position)
        handler, state.global_step = copy.copy(trainer.callback_handler), position
        served = (*_PRINTERS, "TensorBoardCallback")
        handler.callbacks = [each for each in handler.callbacks if not base_named(each, *served)]
        control = handler.call_event("on_log", trainer.args, state, trainer.control, logs=metrics)
        trainer.control = control

    def boards(self) -> list[tuple[Any, str]]:
        return [
            (callback.tb_writer, "")
            for callback in self._trainer.callback_handler.callbacks
            if isinstance(callback, TensorBoardCallback) and callback.tb_writer is not None
        ]


class Driver(TrainerCallback):
    """Comes right after the Trainer's own flow, so that other callbacks find fresh values."""

    def __init__(self, trainer: Any, monitors: Sequence[Monitor], noisy: Noisy) -> None:
        self._trainer, self._monitors, self._noisy = trainer, monitors, noisy
        self._watch: Watch | None = None
        self._saved: Path | None = None
        self._index = self._epoch_length = 0

    def install(self) -> None:
        trainer, callbacks = self._trainer, self._trainer.callback_handler.callbacks
        has_board = any(isinstance(callback, TensorBoardCallback) for callback in callbacks)
        if not trainer.args.report_to and not has_board:
            trainer.add_callback(TensorBoardCallback())
        callbacks.insert(1, self)
        trainer.training_step = partial(self._training_step, trainer.training_step)
        trainer.evaluate = partial(self._evaluate, trainer.evaluate)
        # Callbacks are not told the folder of a checkpoint. Our state goes with the optimizer's.
        trainer._save_optimizer_and_scheduler = partial(
            self._save, trainer._save_optimizer_and_scheduler
        )
        trainer._load_optimizer_and_scheduler = partial(
            self._load, trainer._load_optimizer_and_scheduler
        )

    def _save(self, save: Callable[[str], None], output_dir: str) -> None:
        save(output_dir)
        if self._trainer.args.should_save:
            state = states_of(self._monitors, self._trainer.state.global_step)
            torch.save(state, Path(output_dir, _STATE_FILE))

    def _load(self, load: Callable[[str | None], None], checkpoint: str | None) -> None:
        load(checkpoint)
        self._saved = None if checkpoint is None else Path(checkpoint, _STATE_FILE)

    def on_train_begin(self, args: Any, state: Any, control: Any, **kwargs: Any) -> None:
        saved, self._saved = self._saved, None
        for monitor in self._monitors:
            monitor._reset()
        if saved is not None and saved.exists():
            load_states(self._monitors, torch.load(saved, "cpu", weights_only=True))
        self._run = _TrainerRun(self._trainer, self._noisy)
        self._watch = Watch(self._run, self._monitors)
        self._epoch_length = self._run.census().batches or 0

    def on_epoch_begin(self, args: Any, state: Any, control: Any, **kwargs: Any) -> None:
        self._index = 0

    def _training_step(
        self, step: Callable[..., Any], model: Any, inputs: Any, *args: Any, **kwargs: Any
    ) -> Any:
        if self._watch is None:
            return step(model, inputs, *args, **kwargs)
        self._run.items_in_step = args[0] if args else kwargs.get("num_items_in_batch")
        self._watch.before_batch(inputs, self._index)
        self._watch.before_step()
        self._watch.count_examples(inputs)
        self._index += 1
        loss = step(model, inputs, *args, **kwargs)
        if isinstance(model, torch.nn.DataParallel):
            self._run.replicas = len(model.device_ids) or 1
        self._watch.after_batch(loss)
        return loss

    def on_step_end(self, args: Any, state: Any, control: Any, **kwargs: Any) -> None:
        if self._watch is not None:
            self._watch.after_step(ends_epoch=self._index == self._epoch_length)
            if control.should_training_stop:
                self._watch.measure(self._monitors)

    def on_epoch_end(self, args: Any, state: Any, control: Any, **kwargs: Any) -> None:
        if self._watch is not None and self._index != self._epoch_length:
            self._watch.after_step(ends_epoch=not control.should_training_stop)

    def _best_metric(self) -> tuple[str, dict[str, float] | None]:
        """The key of ``metric_for_best_model`` and, if it is ours, this step's values."""
        key = (self._trainer.args.metric_for_best_model or "").removeprefix("eval_")
        monitors = [monitor for monitor in self._monitors if monitor._logs(key)]
        return key, self._watch.measure(monitors) if self._watch and monitors else None

    def _evaluate(self, evaluate: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        self._best_metric()  # now, as evaluation gives a schedule-free run other weights
        return evaluate(*args, **kwargs)

    def on_evaluate(self, args: Any, state: Any, control: Any, **kwargs: Any) -> None:
        """Serve ``metric_for_best_model``. NaN is never the best, and here costs no patience."""
        key, found = self._best_metric()
        if found is not None:
            kwargs["metrics"][f"eval_{key}"] = found.get(key, math.nan)
            for callback in self._trainer.callback_handler.callbacks:
                if key not in found and hasattr(callback, "early_stopping_patience_counter"):
                    callback.early_stopping_patience_counter -= 1

    def on_log(self, args: Any, state: Any, control: Any, **kwargs: Any) -> None:
        """The last chance before the Trainer may load its best checkpoint."""
        if self._watch is not None and _SUMMARY_KEY in kwargs["logs"]:
            watch, self._watch = self._watch, None
            watch.measure(self._monitors)
