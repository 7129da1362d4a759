"""Noise, a penalty and monitors in a ``transformers.Trainer``.

transformers is optional, so it is imported only once there is a Trainer.
"""

import copy
import math
from collections.abc import Callable, Sequence, Sized
from contextlib import AbstractContextManager, ExitStack
from functools import partial
from pathlib import Path
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from ..losses import perturb_stand_in
from ..monitors import (
    LoaderInfo,
    MonitorRunner,
    PublicMonitor,
    Run,
    RunLength,
    bare_model,
    bare_optimizer,
    checked_monitors,
    describe_loader,
    load_states,
    monitor_of,
    states_of,
)
from ..noise import Noise, check_noise, on_labels
from ..objective import Ranks, Sink
from ..optim import NoisyOptimizer, TracePenalty, check_penalty, noisy, run_in
from ..support.intrusions import patch
from ..support.randomness import resolve_seed
from ..support.validation import base_named

_MARK = "_labelnoise_attached"
_STEP_IN_BACKWARD = ("lomo", "adalomo")
_STATE_FILE = "labelnoise_monitors.pt"
_TENSORBOARD = "TensorBoardCallback"
# These would print a line with the share of every layer.
_PRINTERS = ("ProgressCallback", "PrinterCallback", "NotebookProgressCallback")
_SUMMARY_KEY = "train_runtime"  # in what the Trainer logs once training is over


def attach(
    trainer: Any,
    noise: Noise | None = None,
    *,
    monitors: Sequence[PublicMonitor] = (),
    penalty: TracePenalty | None = None,
    seed: int | None = None,
) -> None:
    """Add noise, a penalty and monitors to a ``transformers.Trainer``, once, before ``train()``.

    The metrics go to ``trainer.state.log_history`` and to whatever the Trainer reports to. If that
    is nothing, they go to TensorBoard, under ``output_dir``. The noise, the penalty and the
    monitors are saved with each checkpoint, and resume with it.

    The monitors measure the Trainer's ``compute_loss``. For GPT-2 its count of tokens includes the
    first of each text, which is never predicted. So the monitored loss and trace are a little
    below those of the model's own mean.

    >>> import tempfile, transformers as hf, labelnoise_torch as ln
    >>> config = hf.GPT2Config(vocab_size=5, n_positions=3, n_embd=4, n_layer=1, n_head=1)
    >>> texts = [{"input_ids": [1, 2, 3], "labels": [1, 2, 3]}]
    >>> with tempfile.TemporaryDirectory() as folder:
    ...     args = hf.TrainingArguments(folder, max_steps=1, use_cpu=True, disable_tqdm=True)
    ...     trainer = hf.Trainer(hf.GPT2LMHeadModel(config), args, train_dataset=texts)
    ...     trainer.remove_callback(hf.PrinterCallback)
    ...     monitors = [ln.HessianTraceMonitor(probes=8)]
    ...     ln.attach(trainer, ln.LabelNoise(flip=0.02), monitors=monitors)
    ...     _ = trainer.train()
    >>> [row["step"] for row in trainer.state.log_history if "curvature/trace" in row]
    [0, 1]

    Args:
        trainer: The Trainer, or one of its subclasses.
        noise: ``LabelNoise``, ``IsotropicNoise`` or ``CovarianceNoise``, or ``None``.
        monitors: Such as ``[HessianTraceMonitor(), SpectrumMonitor()]``.
        penalty: A ``TracePenalty``. Without it and without noise, the run is only watched.
        seed: Fixes the noise and the penalty's probes. By default it follows the seed in the
            training arguments, or that of the checkpoint. Another one forks a run that resumes.
    """
    if not (base_named(trainer, "Trainer") and hasattr(trainer, "compute_loss")):
        raise TypeError(
            f"trainer must be a transformers.Trainer, got {type(trainer).__name__}. In Lightning, "
            "pass the monitors as callbacks, and wrap the optimizer in NoisyOptimizer."
        )
    noise, monitors = check_noise(noise), checked_monitors(monitors)
    seed = None if seed is None else resolve_seed(seed)
    wraps = check_penalty(penalty) is not None or noise is not None
    _refuse_unsupported(trainer, wraps)
    setattr(trainer, _MARK, True)
    if wraps:
        wrap = partial(NoisyOptimizer, noise=noise, penalty=penalty)
        create = trainer.create_optimizer
        trainer.create_optimizer = partial(_create_noisy_optimizer, trainer, create, wrap, seed)
    trainer.training_step = partial(_noisy_step, trainer, trainer.training_step)
    if trainer.label_smoother is not None:
        trainer.label_smoother = _CrossEntropySmoother(trainer, trainer.label_smoother)
    if monitors:
        _Driver(trainer, monitors).install()


def _refuse_unsupported(trainer: Any, wraps: bool) -> None:
    if hasattr(trainer, _MARK) or getattr(trainer, "is_in_train", False):
        raise RuntimeError(
            "attach was already called on this Trainer, or it is training. Give the noise and all "
            "monitors in one call before train(), or make a new Trainer."
        )
    if trainer.is_deepspeed_enabled or trainer.args.optim in _STEP_IN_BACKWARD:
        raise ValueError(
            "DeepSpeed and LOMO take the optimizer step out of our hands. Use DDP or FSDP2, and an "
            "optimizer such as optim='adamw_torch'."
        )
    if wraps and run_in(trainer.optimizer) is not None:
        raise ValueError(
            "The Trainer's optimizer has a noise already, or a penalty. Leave both out here, and "
            "give them to that NoisyOptimizer."
        )


def _create_noisy_optimizer(
    trainer: Any, create: Callable, wrap: Callable, seed: int | None, *args: Any, **kw: Any
) -> Any:
    create(*args, **kw)
    if run_in(trainer.optimizer) is None:
        first = trainer.args.seed if seed is None else seed
        trainer.optimizer = wrap(bare_optimizer(trainer.optimizer), seed=first)
        run = run_in(trainer.optimizer)
        assert run is not None
        run.keeps_seed = seed is not None  # the Trainer's own seed gives way to a checkpoint's
    return trainer.optimizer


def _noisy_context(trainer: Any, penalises: bool) -> AbstractContextManager[None]:
    run = run_in(trainer.optimizer)
    return noisy([] if run is None else [run], penalises)


def _noisy_step(trainer: Any, training_step: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    with _noisy_context(trainer, penalises=True):
        return training_step(*args, **kwargs)


class _CrossEntropySmoother:
    """The Trainer's label smoothing is written by hand, so no noise, penalty or measurement
    would see it. For those, this is the same loss as a call of ``cross_entropy``."""

    def __init__(self, trainer: Any, original: Any) -> None:
        self._trainer, self._original = trainer, original

    def __getattr__(self, name: str) -> Any:
        return getattr(vars(self).get("_original"), name)

    def __call__(self, output: Any, labels: Tensor, shift_labels: bool = False, **kw: Any) -> Any:
        run, original = run_in(self._trainer.optimizer), self._original
        is_noisy = run and torch.is_grad_enabled() and (on_labels(run.noise) or run.due_penalty)
        is_measured = perturb_stand_in.get() is not None
        if type(original).__name__ != "LabelSmoother" or not (is_noisy or is_measured):
            return original(output, labels, shift_labels, **kw)
        logits = output["logits"] if isinstance(output, dict) else output[0]
        labels = labels.reshape(logits.shape[:-1])
        if shift_labels:
            labels = F.pad(labels[..., 1:], (0, 1), value=original.ignore_index)
        count = kw.get("num_items_in_batch")
        loss = F.cross_entropy(
            logits.flatten(0, -2).to(torch.promote_types(logits.dtype, torch.float32)),
            labels.flatten(),
            ignore_index=original.ignore_index,
            label_smoothing=original.epsilon,
            reduction="mean" if count is None else "sum",
        )
        return loss if count is None else loss / count


class _TrainerRun(Run):
    """One call of ``train()``. Its loss is the Trainer's ``compute_loss``."""

    advice_for_a_minimiser = (
        "pass LabelNoise(flip=0.02) to attach, or label_smoothing_factor= to TrainingArguments"
    )

    def __init__(self, trainer: Any) -> None:
        self._trainer, self.model = trainer, bare_model(trainer.model)
        self.ranks = Ranks(trainer.args.device if trainer.args.world_size > 1 else None)
        self.items_in_step: Any = None  # the count that the real step's loss is divided by
        self.replicas = 1  # under DataParallel, the real step's loss is the mean of theirs

    @property
    def step(self) -> int:
        return self._trainer.state.global_step

    def optimizers(self) -> Sequence[torch.optim.Optimizer]:
        return [bare_optimizer(self._trainer.optimizer)]

    def length(self) -> RunLength:
        accumulation = self._trainer.args.gradient_accumulation_steps
        return RunLength(self._trainer.state.max_steps, None, accumulation)

    def loader_info(self) -> LoaderInfo:
        loader = self._trainer.callback_handler.train_dataloader
        is_sized = isinstance(getattr(loader, "dataset", None), Sized)
        return describe_loader(loader, len(loader) if is_sized else math.inf, self.ranks.size)

    def _computed(self, batch: Any, items: Any) -> Any:
        inputs = self._trainer._prepare_inputs(batch)
        return self._trainer.compute_loss(self.model, inputs, num_items_in_batch=items)

    def loss(self, batch: Any, index: int) -> Any:
        device = self._trainer.args.device
        return self._computed(batch, self._trainer.get_batch_samples(iter([batch]), 1, device)[1])

    def real_loss(self, batch: Any, index: int, progress: dict[str, Any]) -> Any:
        """Scaled as ``Trainer.training_step`` does it, for accumulation, ranks and replicas."""
        trainer, items = self._trainer, progress["items"]
        if progress["gpus"] > 1 and torch.is_tensor(items):
            items = items.flatten()[0]  # it is repeated for each replica
        loss = self._computed(batch, items)
        is_counted = trainer.model_accepts_loss_kwargs or trainer.compute_loss_func is not None
        if items is not None and is_counted:
            loss = loss * (max(self.ranks.size, progress["gpus"]) if progress["spans_ranks"] else 1)
            loss = loss / self.replicas
        is_scaled = getattr(trainer, "loss_is_scaled_for_ga", None)
        if is_scaled is None:
            is_scaled = (items is not None and is_counted) or trainer.compute_loss_func is not None
        return loss if is_scaled else loss / trainer.current_gradient_accumulation_steps

    def reachable(self) -> list[Any]:
        return [self._trainer]

    def progress(self) -> dict[str, Any]:
        args = self._trainer.args
        spans_ranks = args.average_tokens_across_devices
        return {"items": self.items_in_step, "spans_ranks": spans_ranks, "gpus": args.n_gpu}

    def mute(self, progress: dict[str, Any], is_checked: bool, undo: ExitStack) -> None:
        args = self._trainer.args
        patch(self._trainer, "log", Sink(), undo)
        patch(args, "average_tokens_across_devices", False, undo)
        patch(args, "_n_gpu", min(args.n_gpu, 1), undo)  # a replay runs without DataParallel

    def noisy(self) -> AbstractContextManager[None]:
        return _noisy_context(self._trainer, penalises=False)

    @property
    def clips_gradients(self) -> bool:
        return bool(self._trainer.args.max_grad_norm)

    @property
    def has_mixed_precision(self) -> bool:
        return self._trainer.accelerator.mixed_precision != "no"

    def write(self, metrics: dict[str, float], logged_step: int) -> None:
        """``Trainer.log`` has no step of its own, and would cancel the line of the loss."""
        trainer = self._trainer
        history, state = trainer.state.log_history, copy.copy(trainer.state)
        # A point that has waited goes to its own step, and the summary stays last.
        place = len(history)
        while place and (
            history[place - 1].get("step", 0) > logged_step or _SUMMARY_KEY in history[place - 1]
        ):
            place -= 1
        history.insert(place, {**metrics, "step": logged_step})
        self.write_to_boards(metrics, logged_step)
        handler, state.global_step = copy.copy(trainer.callback_handler), logged_step
        served = (*_PRINTERS, _TENSORBOARD)
        handler.callbacks = [each for each in handler.callbacks if not base_named(each, *served)]
        control = handler.call_event("on_log", trainer.args, state, trainer.control, logs=metrics)
        trainer.control = control

    def boards(self) -> list[tuple[Any, str]]:
        return [
            (callback.tb_writer, "")
            for callback in self._trainer.callback_handler.callbacks
            if base_named(callback, _TENSORBOARD) and callback.tb_writer is not None
        ]


class _Driver:
    """The callback that passes the events of training to the ``MonitorRunner``.

    It comes right after the Trainer's own flow, so that other callbacks find fresh values.
    """

    def __init__(self, trainer: Any, monitors: Sequence[PublicMonitor]) -> None:
        self._trainer, self._public = trainer, monitors
        self._monitors = list(map(monitor_of, monitors))
        self._runner: MonitorRunner | None = None
        self._saved: Path | None = None
        self._index = self._epoch_length = 0

    def __getattr__(self, name: str) -> Any:
        """Other events are ignored, as by ``TrainerCallback``, which would need the import."""
        if not name.startswith("on_"):
            raise AttributeError(name)
        return lambda *args, **kwargs: None

    def install(self) -> None:
        from transformers.integrations import TensorBoardCallback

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
            state = states_of(self._public, self._trainer.state.global_step)
            torch.save(state, Path(output_dir, _STATE_FILE))

    def _load(self, load: Callable[[str | None], None], checkpoint: str | None) -> None:
        load(checkpoint)
        self._saved = None if checkpoint is None else Path(checkpoint, _STATE_FILE)

    def on_train_begin(self, args: Any, state: Any, control: Any, **kwargs: Any) -> None:
        saved, self._saved = self._saved, None
        for monitor in self._monitors:
            monitor.reset_state()
        if saved is not None and saved.exists():
            load_states(self._public, torch.load(saved, "cpu", weights_only=True))
        self._run = _TrainerRun(self._trainer)
        self._runner = MonitorRunner(self._run, self._monitors)
        self._epoch_length = self._run.loader_info().batches or 0

    def on_epoch_begin(self, args: Any, state: Any, control: Any, **kwargs: Any) -> None:
        self._index = 0

    def _training_step(
        self, step: Callable[..., Any], model: Any, inputs: Any, *args: Any, **kwargs: Any
    ) -> Any:
        if self._runner is None:
            return step(model, inputs, *args, **kwargs)
        self._run.items_in_step = args[0] if args else kwargs.get("num_items_in_batch")
        self._runner.before_batch(inputs, self._index)
        self._runner.before_step()
        self._runner.count_examples(inputs)
        self._index += 1
        loss = step(model, inputs, *args, **kwargs)
        if isinstance(model, torch.nn.DataParallel):
            self._run.replicas = len(model.device_ids) or 1
        self._runner.after_batch(loss)
        return loss

    def on_step_end(self, args: Any, state: Any, control: Any, **kwargs: Any) -> None:
        if self._runner is not None:
            self._runner.after_step(ends_epoch=self._index == self._epoch_length)
            if control.should_training_stop:
                self._runner.measure(self._monitors, "last")

    def on_epoch_end(self, args: Any, state: Any, control: Any, **kwargs: Any) -> None:
        if self._runner is not None and self._index != self._epoch_length:
            self._runner.after_step(ends_epoch=not control.should_training_stop)

    def _best_metric(self) -> tuple[str, dict[str, float] | None]:
        """The key of ``metric_for_best_model`` and, if it is ours, this step's values."""
        key = (self._trainer.args.metric_for_best_model or "").removeprefix("eval_")
        monitors = [monitor for monitor in self._monitors if monitor.logs_key(key)]
        if self._runner is None or not monitors:
            return key, None
        return key, self._runner.measure(monitors, "asked")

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
        if self._runner is not None and _SUMMARY_KEY in kwargs["logs"]:
            runner, self._runner = self._runner, None
            runner.measure(self._monitors, "last")
