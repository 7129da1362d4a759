"""What the trace, distance and spectrum monitors take together, at their defaults."""

import argparse
import logging
import tempfile
import time
import warnings
from collections.abc import Sequence

import common
import lightning as L
import networks
import torch
import torch.nn.functional as F
from lightning.pytorch.loggers import TensorBoardLogger
from matplotlib import pyplot
from torch import Tensor, nn
from torch.utils.data import DataLoader, TensorDataset

import labelnoise_torch as ln
from labelnoise_torch.demo import flattening, images
from labelnoise_torch.demo.training import History

KINDS = {
    "curvature/trace": ln.HessianTraceMonitor,
    "manifold/distance": ln.ManifoldDistanceMonitor,
    "curvature/top_eigenvalue": ln.SpectrumMonitor,
}
# name: (network, batch size, learning rate)
MODELS = {
    "demo": (lambda: flattening.sharp_network(64), flattening.BATCH_SIZE, flattening.LEARNING_RATE),
    "narrow-cnn": (lambda: networks.cnn(4, norm=nn.BatchNorm2d), 16, 0.02),
    "cnn": (lambda: networks.cnn(norm=nn.BatchNorm2d), 32, 0.02),
    "wide-cnn": (lambda: networks.cnn(32, norm=nn.BatchNorm2d), 64, 0.02),
    "resnet18": (networks.resnet18, 32, 0.02),
}
PILOT_SHARE = 0.05  # of the run: the time that is spent on finding its pace


class Classifier(L.LightningModule):
    def __init__(self, net: nn.Module, lr: float) -> None:
        super().__init__()
        self.net, self.lr = net, lr

    def training_step(self, batch: list[Tensor], batch_idx: int) -> Tensor:
        return F.cross_entropy(self.net(batch[0]), batch[1])

    def configure_optimizers(self) -> torch.optim.Optimizer:
        sgd = torch.optim.SGD(self.parameters(), lr=self.lr)
        return ln.NoisyOptimizer(sgd, ln.LabelNoise(flip=flattening.FLIP), module=self, seed=0)


def fit(
    args: argparse.Namespace, name: str, monitors: Sequence[L.Callback] = (), **length: object
) -> tuple[int, History]:
    build, batch_size, lr = MODELS[name]
    is_demo = name == "demo"
    data = images.load("digits", args.data_dir, 0).train if is_demo else common.images(args, 4096)
    torch.manual_seed(args.seed)
    loader, history = DataLoader(TensorDataset(*data), batch_size, shuffle=True), History()
    with tempfile.TemporaryDirectory() as folder:
        trainer = L.Trainer(
            accelerator=args.device,
            devices=1,
            logger=[TensorBoardLogger(folder), history],
            callbacks=list(monitors),
            max_epochs=-1,
            enable_checkpointing=False,
            enable_progress_bar=False,
            enable_model_summary=False,
            **length,
        )
        start = time.perf_counter()
        trainer.fit(Classifier(build(), lr), loader)
        history.seconds = time.perf_counter() - start
    return trainer.global_step, history


def measure(args: argparse.Namespace, name: str) -> dict:
    steps, pilot = fit(args, name, max_time={"seconds": PILOT_SHARE * args.seconds})
    steps = max(round(steps * args.seconds / pilot.seconds), 2)
    monitors = [kind(**args.options.get(key, {})) for key, kind in KINDS.items()]
    _, watched = fit(args, name, monitors, max_steps=steps)
    errors = watched.series["curvature/trace_stderr"]
    return {
        "steps": steps,
        "seconds": watched.seconds,
        "shares": [monitor.seconds / watched.seconds for monitor in monitors],
        "points": [len(watched.series[key]) for key in KINDS],
        "error": max(errors[step] / v for step, v in watched.series["curvature/trace"].items()),
        "converged": sum(watched.series["manifold/distance_converged"].values()),
        "trace": watched.curve("curvature/trace"),
    }


def main() -> None:
    options = common.parser(__doc__)
    common.add_data_options(options)
    options.add_argument("--models", nargs="+", choices=MODELS, default=list(MODELS))
    options.add_argument("--seconds", type=float, default=110, help="of training alone")
    args = common.parse(options, seconds=0.5, models=["demo"], generated=True)
    args.options = {"manifold/distance": {"max_iterations": 3}} if args.quick else {}
    logging.getLogger("lightning.pytorch").setLevel(logging.ERROR)
    logging.getLogger("pytorch_lightning").setLevel(logging.ERROR)
    warnings.filterwarnings("ignore", module="lightning")

    results = {name: measure(args, name) for name in args.models}
    header = ["", "Steps", "Seconds", "All monitors", "Trace", "Distance", "Spectrum"]
    common.print_table(
        [*header, "Worst error of the trace", "Distances converged"],
        [
            [
                *(name, row["steps"], row["seconds"], f"{sum(row['shares']):.1%}"),
                *(
                    f"{s:.1%}, {n} points"
                    for s, n in zip(row["shares"], row["points"], strict=True)
                ),
                *(f"{row['error']:.1%}", int(row["converged"])),
            ]
            for name, row in results.items()
        ],
    )
    figure, ax = pyplot.subplots(layout="constrained")
    for name, row in results.items():
        steps, traces = row["trace"]
        ax.semilogy([step / row["steps"] for step in steps], traces, marker=".", label=name)
    ax.set(xlabel="share of the run", ylabel="trace of the Hessian")
    ax.legend()
    common.save(args, "monitors", results, figure)


if __name__ == "__main__":
    main()
