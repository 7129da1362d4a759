"""Attach label noise to a Lightning Trainer, without importing Lightning.

An optimizer never sees labels, and no official hook surrounds ``training_step`` in every set-up.
So this wraps ``trainer.strategy.training_step``; a test names the cause if Lightning moves it.
Under FSDP2 it wraps ``load_checkpoint`` too.
"""

from collections.abc import Callable
from contextlib import AbstractContextManager
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

from ..support.validation import base_named
from .label_noise import noisy
from .record import KEY
from .run import run_in

_UNSERVED_STRATEGIES = (
    "DeepSpeedStrategy",
    "XLAStrategy",
    "XLAFSDPStrategy",
    "SingleDeviceXLAStrategy",
)


def noisy_context(strategy: Any, penalises: bool) -> AbstractContextManager[None]:
    """In it, a ``training_step`` gets the label noise and the penalty of its optimizers."""
    runs = []
    for optimizer in strategy.optimizers:
        if (run := run_in(optimizer)) is None:
            continue
        if run.is_new:
            # Make known what self.optimizers() returns, on which a schedule may assign the noise.
            for proxy in strategy._lightning_optimizers:
                run_in(proxy)
        if run.is_attached:
            runs.append(run)
    return noisy(runs, penalises, not strategy.lightning_module.automatic_optimization)


@dataclass(eq=False, repr=False)
class _NoisyTrainingStep:
    """Looks the optimizers up at every step, so those of an earlier ``fit`` drop out. It stays on
    the strategy, so a pickled Trainer names this class and its fields."""

    strategy: Any
    training_step: Callable[..., Any]

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        with noisy_context(self.strategy, penalises=True):
            return self.training_step(*args, **kwargs)


def _load_checkpoint(
    strategy: Any, load: Callable[..., Any], /, checkpoint_path: Any, *args: Any, **kwargs: Any
) -> Any:
    """A distributed checkpoint must have every key of the optimizer's state, which is its template.
    So where a bare optimizer saved it, our key is hidden while it loads."""
    from torch.distributed.checkpoint import FileSystemReader

    runs = []
    if Path(checkpoint_path).is_dir():
        keys = FileSystemReader(checkpoint_path).read_metadata().state_dict_metadata
        if not any(key.endswith(f".{KEY}") for key in keys):
            runs = [run for optimizer in strategy.optimizers if (run := run_in(optimizer))]
    try:
        for run in runs:
            run.is_recorded = False
        return load(checkpoint_path, *args, **kwargs)
    finally:
        for run in runs:
            run.is_recorded = True


def attach(module: Any) -> None:
    """Have the Trainer of ``module`` perturb labels inside ``training_step``."""
    if not hasattr(type(module), "trainer"):
        raise TypeError(
            f"module= must be a LightningModule, got {type(module).__name__}. In a plain loop, "
            "leave it out and compute the loss inside `with optimizer.noisy():`."
        )
    try:
        strategy: Any = module.trainer.strategy
    except RuntimeError:
        strategy = None
    if not hasattr(strategy, "training_step"):
        # configure_optimizers was called by hand or under Fabric. The first step checks the noise.
        return
    if base_named(strategy, *_UNSERVED_STRATEGIES):
        raise ValueError(
            f"{type(strategy).__name__} takes the optimizer step out of our hands. "
            "Use DDP, or FSDP2 through ModelParallelStrategy."
        )
    if not isinstance(strategy.training_step, _NoisyTrainingStep):
        strategy.training_step = _NoisyTrainingStep(strategy, strategy.training_step)
        if base_named(strategy, "ModelParallelStrategy"):
            strategy.load_checkpoint = partial(_load_checkpoint, strategy, strategy.load_checkpoint)
