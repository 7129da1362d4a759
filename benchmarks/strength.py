"""Which strength of the penalty to try first: a fixed one, or ``0.1 / trace`` of a plain run.

All runs of a model have the same steps and learning rate, so only the strength differs.
"""

import argparse
import math
import statistics
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from itertools import product
from typing import Any

import common
import networks
import torch
import torch.nn.functional as F
from matplotlib import pyplot
from torch import Tensor, nn
from tqdm import tqdm

import labelnoise_torch as ln

SMOOTHING, EVERY, BY_TRACE = 0.1, 4, "0.1 / trace"


class AdaptedDino(nn.Module):
    """Pretrained DINOv2 with a LoRA adapter and a new head."""

    def __init__(self) -> None:
        from peft import LoraConfig, get_peft_model
        from transformers import AutoModel

        super().__init__()
        body = AutoModel.from_pretrained("facebook/dinov2-small")
        self.head = nn.Linear(body.config.hidden_size, 10)
        self.body = get_peft_model(body, LoraConfig(r=8, target_modules="all-linear"))

    def forward(self, x: Tensor) -> Tensor:
        return self.head(self.body(x.expand(-1, 3, -1, -1)).pooler_output)


@dataclass(frozen=True)
class Setup:
    build: Callable[[], nn.Module]
    optimizer: Callable[[Any], torch.optim.Optimizer]
    batch_size: int
    steps: int


SGD = partial(torch.optim.SGD, lr=0.03, momentum=0.9)
ADAMW = partial(torch.optim.AdamW, lr=0.001)
SETUPS = {
    "mlp": Setup(lambda: networks.mlp(784, 256, 128, 10, activation=nn.ReLU), SGD, 64, 2000),
    "cnn": Setup(lambda: networks.cnn(12, norm=nn.BatchNorm2d), SGD, 64, 1200),
    "transformer": Setup(lambda: networks.VisionTransformer(48), ADAMW, 64, 1500),
    "lora": Setup(AdaptedDino, ADAMW, 16, 250),
}


def loss_of(outputs: Tensor, labels: Tensor) -> Tensor:
    return F.cross_entropy(outputs, labels, label_smoothing=SMOOTHING)


def trained(setup: Setup, steps: int, data: tuple, strength: float, seed: int) -> nn.Module:
    torch.manual_seed(seed)
    (x, y), model = data, setup.build().to(data[0].device).train()
    inner = setup.optimizer([p for p in model.parameters() if p.requires_grad])
    penalty = ln.TracePenalty(strength, EVERY) if strength else None
    optimizer = ln.NoisyOptimizer(inner, penalty=penalty, seed=seed)
    schedule = torch.optim.lr_scheduler.LambdaLR(
        optimizer, lambda k: min(1, 0.01 + 20 * k / steps) * (1 + math.cos(math.pi * k / steps)) / 2
    )
    for batch in torch.randint(len(x), (steps, setup.batch_size), device=x.device):
        optimizer.zero_grad()
        with optimizer.noisy():
            loss = loss_of(model(x[batch]), y[batch])
        loss.backward()
        optimizer.step()
        schedule.step()
    return model


def runs_of_a_seed(args: argparse.Namespace, setup: Setup, corrupted: float, seed: int) -> dict:
    """The test accuracy at each strength, and the trace without the penalty."""
    (x, y), test = common.images(args, args.examples), common.images(args, args.tested, train=False)
    generator = torch.Generator().manual_seed(seed)
    chosen = torch.randperm(len(y), generator=generator)[: round(corrupted * len(y))]
    y = y.clone()
    y[chosen] = torch.randint(10, chosen.shape, generator=generator).to(y.device)

    def run(strength: float) -> nn.Module:
        return trained(setup, args.steps or setup.steps, (x, y), strength, seed)

    @torch.no_grad()
    def accuracy(model: nn.Module) -> float:
        predicted = torch.cat([model.eval()(part) for part in test[0].split(250)]).argmax(1)
        return 100 * (predicted == test[1]).float().mean().item()

    plain = run(0)
    batches = list(
        zip(x[:256].split(setup.batch_size), y[:256].split(setup.batch_size), strict=True)
    )
    objective = ln.Objective(plain, batches, criterion=loss_of)
    trace = ln.hessian_trace(objective, rtol=0.05, matrix="gauss_newton", seed=0).value
    found = {"trace": trace, "0": accuracy(plain), BY_TRACE: accuracy(run(0.1 / trace))}
    return found | {f"{strength:g}": accuracy(run(strength)) for strength in args.strengths}


def main() -> None:
    options = common.parser(__doc__)
    common.add_data_options(options)
    add = options.add_argument
    add("--models", nargs="+", default=list(SETUPS), choices=list(SETUPS), help="to train")
    add("--strengths", nargs="+", type=float, default=[0.0005, 0.001, 0.002, 0.005], help="to try")
    add("--corrupted", nargs="+", type=float, default=[0.3, 0.0], help="shares of redrawn labels")
    add("--seeds", type=int, default=3, help="runs at each strength")
    add("--examples", type=int, default=2000, help="training images")
    add("--tested", type=int, default=3000, help="test images")
    add("--steps", type=int, help="in the place of each model's own")
    quick = {"models": ["mlp"], "corrupted": [0.3], "seeds": 2, "examples": 8, "tested": 8}
    args = common.parse(options, generated=True, steps=2, **quick)

    columns, results, rows = ["0", *(f"{s:g}" for s in args.strengths), BY_TRACE], {}, []
    figure, ax = pyplot.subplots(layout="constrained")
    for name, corrupted in product(args.models, args.corrupted):
        title, seeds = f"{name}, {corrupted:.0%} redrawn", range(args.seed, args.seed + args.seeds)
        runs = [runs_of_a_seed(args, SETUPS[name], corrupted, s) for s in tqdm(seeds, title)]
        scores = {column: [run[column] for run in runs] for column in columns}
        cells = [f"{statistics.mean(s):.1f} ± {statistics.stdev(s):.1f}" for s in scores.values()]
        results[title] = runs
        rows.append([title, statistics.mean(run["trace"] for run in runs), *cells])
        tqdm.write(" | ".join(map(str, rows[-1])))
        means = [statistics.mean(scores[column]) for column in columns[:-1]]
        ax.plot(args.strengths, [mean - means[0] for mean in means[1:]], "o-", label=title)
    common.print_table(["", "trace", *columns], rows)
    ax.set(xscale="log", xlabel="strength", ylabel="test accuracy over no penalty, points")
    ax.legend()
    common.save(args, "strength", results, figure)


if __name__ == "__main__":
    main()
