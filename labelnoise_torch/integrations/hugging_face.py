"""Noise and monitors for a ``transformers.Trainer``, which is never imported here."""

from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from ..losses import perturb_stand_in
from ..monitors import Monitor, checked_monitors
from ..noise import Noise, check_noise, on_labels
from ..optim import NoisyOptimizer, TracePenalty, check_penalty, noisy, run_in
from ..support.randomness import resolve_seed
from ..support.validation import base_named
from .unwrapping import bare_optimizer

_MARK = "_labelnoise_attached"
_STEP_IN_BACKWARD = ("lomo", "adalomo")


def attach(
    trainer: Any,
    noise: Noise | None = None,
    *,
    monitors: Sequence[Monitor] = (),
    penalty: TracePenalty | None = None,
    seed: int | None = None,
) -> None:
    """Add noise, a penalty and monitors to a ``transformers.Trainer``, once, before ``train()``.

    The metrics go to ``trainer.state.log_history`` and to whatever the Trainer reports to. If that
    is nothing, they go to TensorBoard, under ``output_dir``. The noise, the penalty and the
    monitors are saved with each checkpoint, and resume with it.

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
    _refuse_unserved(trainer, wraps)
    setattr(trainer, _MARK, True)
    if wraps:
        wrap = partial(NoisyOptimizer, noise=noise, penalty=penalty)
        trainer.create_optimizer = partial(_noisy, trainer, trainer.create_optimizer, wrap, seed)
    trainer.training_step = partial(_noisy_step, trainer, trainer.training_step)
    if trainer.label_smoother is not None:
        trainer.label_smoother = _VisibleSmoother(trainer, trainer.label_smoother)
    if monitors:
        from .hugging_face_run import Driver

        Driver(trainer, monitors, partial(_noisy_context, trainer, False)).install()


def _refuse_unserved(trainer: Any, wraps: bool) -> None:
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


def _noisy(
    trainer: Any, create: Callable, wrap: Callable, seed: int | None, *args: Any, **kw: Any
) -> Any:
    create(*args, **kw)
    if run_in(trainer.optimizer) is None:
        first = trainer.args.seed if seed is None else seed
        trainer.optimizer = wrap(bare_optimizer(trainer.optimizer), seed=first)
        trainer.optimizer._run.keeps_seed = seed is not None
    return trainer.optimizer


def _noisy_context(trainer: Any, penalises: bool) -> AbstractContextManager[None]:
    run = run_in(trainer.optimizer)
    return noisy([] if run is None else [run], penalises)


def _noisy_step(trainer: Any, training_step: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    with _noisy_context(trainer, True):
        return training_step(*args, **kwargs)


class _VisibleSmoother:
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
