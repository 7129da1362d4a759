"""What noise adds to a Lightning step, against the bare optimizer and noise written by hand."""

import argparse
import logging
import statistics
import time
import warnings

import common
import lightning as L
import networks
import torch
import torch.nn.functional as F
from matplotlib import pyplot
from torch import Tensor, nn
from tqdm import tqdm

import labelnoise_torch as ln

FLIP, STD = 0.18, 1e-3
VARIANTS = ("bare", "noise off", "label noise", "labels by hand", "isotropic", "isotropic by hand")
# name: (network, the shape of an input, batch size, timed steps in a round)
MODELS = {
    "demo network": (lambda: networks.mlp(64, 128, 128, 10, activation=nn.ReLU), (64,), 16, 200),
    "ResNet-18": (lambda: networks.resnet18(3), (3, 32, 32), 32, 2),
}


class Classifier(L.LightningModule):
    def __init__(self, net: nn.Module, variant: str) -> None:
        super().__init__()
        self.net, self.variant, self.clock = net, variant, []

    def training_step(self, batch: tuple[Tensor, Tensor], batch_idx: int) -> Tensor:
        x, y = batch
        if self.variant == "labels by hand":
            flipped = torch.rand(y.shape, device=y.device) < FLIP
            y = torch.where(flipped, (y + torch.randint_like(y, 1, 10)) % 10, y)
        return F.cross_entropy(self.net(x), y)

    def on_before_optimizer_step(self, optimizer: torch.optim.Optimizer) -> None:
        if self.variant == "isotropic by hand":
            for parameter in self.parameters():
                parameter.grad.add_(torch.randn_like(parameter), alpha=STD)

    def on_train_batch_end(self, *_: object) -> None:
        if self.device.type == "cuda":
            torch.cuda.synchronize()
        self.clock.append(time.perf_counter())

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


def step_seconds(net: nn.Module, variant: str, batch: tuple, steps: int, device: str) -> float:
    """The median over one short ``fit``. The data is in memory, so the step is all there is."""
    module = Classifier(net, variant)
    quiet = dict.fromkeys(
        ["logger", "enable_checkpointing", "enable_progress_bar", "enable_model_summary"], False
    )
    loader = torch.utils.data.DataLoader([batch] * (steps + 1), batch_size=None)
    L.Trainer(accelerator=device, devices=1, max_epochs=1, **quiet).fit(module, loader)
    return torch.tensor(module.clock, dtype=torch.float64).diff().quantile(0.5).item()


def compare(name: str, args: argparse.Namespace) -> dict:
    network, shape, size, steps = MODELS[name]
    steps = 2 if args.quick else steps if args.device == "cpu" else max(steps, 30)
    net, batch = network(), (torch.randn(size, *shape), torch.randint(10, (size,)))
    batch = tuple(tensor.to(args.device) for tensor in batch)
    # The variants take turns, so that a slow spell of the machine hits all alike.
    rounds = [
        {variant: step_seconds(net, variant, batch, steps, args.device) for variant in VARIANTS}
        for _ in tqdm(range(args.rounds), name, leave=False)
    ]
    results = {}
    for variant in VARIANTS:
        ratios = torch.tensor([each[variant] / each["bare"] - 1 for each in rounds])
        net.zero_grad()
        results[variant] = {
            "ms": 1e3 * statistics.median(each[variant] for each in rounds),
            "extra, %": 100 * ratios.quantile(0.5).item(),
            "its standard error": 125 * ratios.std().item() / len(rounds) ** 0.5,
            "peak MB": common.peak_megabytes(
                lambda v=variant: step_seconds(net, v, batch, 1, args.device), args.device
            ),
        }
    common.print_table([name, *results["bare"]], [[v, *row.values()] for v, row in results.items()])
    return results


def main() -> None:
    options = common.parser(__doc__)
    options.add_argument("--device", default="cpu", help="cpu or cuda")
    options.add_argument("--rounds", type=int, default=15, help="turns of each variant")
    options.add_argument(
        "--models", nargs="+", default=list(MODELS), choices=list(MODELS), help="to time"
    )
    args = common.parse(options, rounds=2, models=["demo network"])
    logging.disable(logging.INFO)
    warnings.simplefilter("ignore")
    torch.manual_seed(args.seed)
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
