"""What noise adds to a Lightning step, against the bare optimizer and noise written by hand."""

import argparse
import gc
import logging
import os
import random
import statistics
import time
import warnings
from collections.abc import Callable
from contextlib import nullcontext
from functools import partial
from queue import SimpleQueue
from threading import Thread
from typing import Any

import common
import lightning as L
import networks
import torch
import torch.nn.functional as F
from matplotlib import pyplot
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode
from tqdm import tqdm

import labelnoise_torch as ln

FLIP, STD = 0.18, 1e-3
VARIANTS = (
    "bare",
    "noise off",
    "label noise",
    "labels by hand",
    "empty mode",
    "isotropic",
    "isotropic by hand",
)
# name: (network, the shape of an input, batch size, steps in a turn, turns)
MODELS = {
    "demo network": (lambda: networks.mlp(64, 128, 128, 10, activation=nn.ReLU), (64,), 16, 9, 400),
    "ResNet-18": (lambda: networks.resnet18(3), (3, 32, 32), 32, 1, 100),
}


class EmptyMode(TorchFunctionMode):
    """The least that it costs to intercept the loss."""

    def __torch_function__(
        self, func: Any, types: Any, args: tuple = (), kwargs: Any = None
    ) -> Any:
        return func(*args, **kwargs) if kwargs else func(*args)


class Classifier(L.LightningModule):
    def __init__(self, net: nn.Module, variant: str, after_step: Callable[[], None]) -> None:
        super().__init__()
        self.net, self.variant, self.after_step = net, variant, after_step

    def training_step(self, batch: tuple[Tensor, Tensor], batch_idx: int) -> Tensor:
        x, y = batch
        if self.variant == "labels by hand":
            flipped = torch.rand(y.shape, device=y.device) < FLIP
            y = torch.where(flipped, (y + torch.randint_like(y, 1, 10)) % 10, y)
        with EmptyMode() if self.variant == "empty mode" else nullcontext():
            return F.cross_entropy(self.net(x), y)

    def on_before_optimizer_step(self, optimizer: torch.optim.Optimizer) -> None:
        if self.variant == "isotropic by hand":
            for parameter in self.parameters():
                parameter.grad.add_(torch.randn_like(parameter), alpha=STD)

    def on_train_batch_end(self, *_: object) -> None:
        if self.device.type == "cuda":
            torch.cuda.synchronize()
        self.after_step()

    def configure_optimizers(self) -> torch.optim.Optimizer:
        sgd = torch.optim.SGD(self.parameters(), lr=1e-3)
        noises = {
            "noise off": None,
            "label noise": ln.LabelNoise(flip=FLIP),
            "isotropic": ln.IsotropicNoise(STD),
        }
        return (
            ln.NoisyOptimizer(sgd, noises[self.variant], module=self)
            if self.variant in noises
            else sgd
        )


def fit(module: Classifier, batch: tuple, steps: int, device: str) -> None:
    """The data is in memory and nothing is logged, so the step is all there is."""
    quiet = dict.fromkeys(
        ["logger", "enable_checkpointing", "enable_progress_bar", "enable_model_summary"], False
    )
    loader = torch.utils.data.DataLoader([batch] * steps, batch_size=None)
    L.Trainer(accelerator=device, devices=1, max_epochs=1, **quiet).fit(module, loader)


class PausedFit:
    """A ``fit`` in a thread of its own, which takes a step only when it is asked to.

    So the variants can take turns every few milliseconds, and a slow spell hits all alike.
    """

    def __init__(self, net: nn.Module, variant: str, batch: tuple, steps: int, device: str) -> None:
        self._turns: SimpleQueue[int] = SimpleQueue()
        self._results: SimpleQueue[float] = SimpleQueue()
        self._left, self._start, self._times = 1, time.perf_counter(), []
        module = Classifier(net, variant, self._after_step)
        Thread(target=fit, args=(module, batch, steps + 2, device), daemon=True).start()
        self._results.get(timeout=600)

    def _after_step(self) -> None:
        self._times.append(time.perf_counter() - self._start)
        if len(self._times) == self._left:
            self._results.put(statistics.median(self._times))
            self._left, self._times = self._turns.get(), []
        self._start = time.perf_counter()

    def step_seconds(self, steps: int) -> float:
        self._turns.put(steps)
        return self._results.get(timeout=600)


def compare(name: str, args: argparse.Namespace) -> dict:
    network, shape, size, steps, turns = MODELS[name]
    steps, turns = steps if args.device == "cpu" else 5, args.turns or turns
    net, batch = network(), (torch.randn(size, *shape), torch.randint(10, (size,)))
    batch = tuple(tensor.to(args.device) for tensor in batch)
    fits = {v: PausedFit(net, v, batch, steps * turns, args.device) for v in VARIANTS}
    rounds = [
        {v: fits[v].step_seconds(steps) for v in random.sample(VARIANTS, len(VARIANTS))}
        for _ in tqdm(range(turns), name, leave=False)
    ]
    results = {}
    for variant in VARIANTS:
        ratios = torch.tensor([100 * (each[variant] / each["bare"] - 1) for each in rounds])
        resampled = ratios[torch.randint(turns, (1000, turns))].quantile(0.5, dim=1)
        net.zero_grad()
        gc.collect()
        one_fit = partial(fit, Classifier(net, variant, lambda: None), batch, 2, args.device)
        results[variant] = {
            "ms": 1e3 * statistics.median(each[variant] for each in rounds),
            "extra, %": ratios.quantile(0.5).item(),
            "its standard error": resampled.std().item(),
            "peak MB": common.peak_megabytes(one_fit, args.device),
        }
    common.print_table([name, *results["bare"]], [[v, *row.values()] for v, row in results.items()])
    return results


def main() -> None:
    options = common.parser(__doc__)
    options.add_argument("--device", default="cpu", help="cpu or cuda")
    options.add_argument("--turns", type=int, help="of each variant; by default the model's own")
    options.add_argument(
        "--models", nargs="+", default=list(MODELS), choices=list(MODELS), help="to time"
    )
    args = common.parse(options, turns=2, models=["demo network"])
    if hasattr(os, "sched_setaffinity") and args.threads == 1:
        # Or each variant's thread would settle on a core of its own speed.
        os.sched_setaffinity(0, {max(os.sched_getaffinity(0))})
    logging.disable(logging.INFO)
    warnings.simplefilter("ignore")
    torch.manual_seed(args.seed)
    random.seed(args.seed)
    results = {name: compare(name, args) for name in args.models}
    figure, axes = pyplot.subplots(
        1, len(results), figsize=(9, 2.8), sharey=True, squeeze=False, layout="constrained"
    )
    for ax, (name, rows) in zip(axes[0], results.items(), strict=True):
        extra, error = (
            [row[key] for row in rows.values()] for key in ("extra, %", "its standard error")
        )
        ax.barh(VARIANTS, extra, xerr=error)
        ax.set(title=name, xlabel="extra time for a step, %")
    common.save(args, "overhead", results, figure)


if __name__ == "__main__":
    main()
