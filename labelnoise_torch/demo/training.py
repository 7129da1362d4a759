"""One Lightning run of a demo."""

import time
from collections import defaultdict
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import lightning as L
import torch
from lightning.pytorch.loggers import Logger, TensorBoardLogger
from torch import Tensor, nn
from torch.utils.data import DataLoader, RandomSampler, TensorDataset
from tqdm import tqdm

from ..noise import Noise
from ..optim import NoisyOptimizer, TracePenalty
from ..support.progress import progress
from ..support.randomness import borrowed_global_state, generator_for, mix


@dataclass(frozen=True)
class Setting:
    folder: Path
    seed: int
    accelerator: str


@dataclass(frozen=True)
class Stage:
    steps: int
    lr: float
    noise: Noise | None


class Learner(L.LightningModule):
    """An optimizer of this ``kind`` through some stages, each with its learning rate and noise."""

    def __init__(
        self,
        net: nn.Module,
        criterion: Callable[..., Tensor],
        stages: Sequence[Stage],
        seed: int,
        kind: Callable[..., torch.optim.Optimizer] = torch.optim.SGD,
        penalty: TracePenalty | None = None,
    ) -> None:
        super().__init__()
        self.kind, self.penalty = kind, penalty
        self.net, self.criterion, self.stages, self.seed = net, criterion, stages, seed

    def training_step(self, batch: list[Tensor], batch_idx: int) -> Tensor:
        return self.criterion(self.net(batch[0]), batch[1])

    def configure_optimizers(self) -> NoisyOptimizer:
        inner, noise = self.kind(self.parameters(), lr=self.stages[0].lr), self.stages[0].noise
        return NoisyOptimizer(inner, noise, penalty=self.penalty, module=self, seed=self.seed)

    def on_train_batch_end(self, outputs: Any, batch: Any, batch_idx: int) -> None:
        start = 0
        for stage in self.stages:
            if start == self.global_step:
                optimizer: Any = self.optimizers()
                optimizer.noise, optimizer.param_groups[0]["lr"] = stage.noise, stage.lr
            start += stage.steps


class History(Logger):
    """Keeps what is logged, as ``series[key][step]``."""

    def __init__(self) -> None:
        self.series: dict[str, dict[int, float]] = defaultdict(dict)
        self.seconds = 0.0

    @property
    def name(self) -> str:
        return "history"

    @property
    def version(self) -> int:
        return 0

    def log_hyperparams(self, *args: Any, **kwargs: Any) -> None:
        """There are none."""

    def log_metrics(self, metrics: dict[str, float], step: int | None = None) -> None:
        for key, value in metrics.items():
            self.series[key][step or 0] = value

    def curve(self, key: str) -> tuple[list[int], list[float]]:
        return list(self.series[key]), list(self.series[key].values())

    def last(self, key: str) -> float:
        return self.curve(key)[1][-1] if self.series[key] else float("nan")


class _Progress(L.Callback):
    """Lightning's own bar would take longer than a step of these networks."""

    def __init__(self, bar: tqdm) -> None:
        self._bar = bar

    def on_train_batch_end(self, *args: Any, **kwargs: Any) -> None:
        self._bar.update()


def train(
    setting: Setting,
    name: str,
    learner: Learner,
    data: tuple[Tensor, Tensor],
    batch_size: int,
    monitors: Sequence[L.Callback] = (),
) -> History:
    """With monitors, the run is logged under ``name``."""
    steps, dataset, history = sum(s.steps for s in learner.stages), TensorDataset(*data), History()
    generator = generator_for(torch.device("cpu"), setting.seed, "order")
    sampler = RandomSampler(dataset, num_samples=steps * batch_size, generator=generator)
    board = TensorBoardLogger(setting.folder, name="", version=name, default_hp_metric=False)
    with progress(name, steps, "step", delay=0, leave=True) as bar:
        trainer = L.Trainer(
            accelerator=setting.accelerator,
            devices=1,
            max_epochs=1,
            logger=[board, history] if monitors else False,
            callbacks=[*monitors, _Progress(bar)],
            enable_checkpointing=False,
            enable_progress_bar=False,
            enable_model_summary=False,
        )
        start = time.perf_counter()
        try:
            trainer.fit(
                learner, DataLoader(dataset, batch_size, sampler=sampler, generator=generator)
            )
        except SystemExit:
            # Lightning has flushed the logs, and would end the process without a word.
            if trainer.interrupted:
                raise KeyboardInterrupt from None
            raise
        history.seconds = time.perf_counter() - start
    return history


def seeded(build: Callable[[], nn.Module], seed: int) -> nn.Module:
    """Layers draw their first weights from the global generator."""
    with borrowed_global_state(torch.device("cpu")) as set_seed:
        set_seed(mix(seed) % 2**32)
        return build()
