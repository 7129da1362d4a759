"""The networks of ``forecast.py``, their starts, and the real runs that it compares with."""

import argparse
import copy
import time
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from itertools import pairwise

import networks
import torch
import torch.nn.functional as F
from common import images
from torch import Tensor, nn
from torch.optim import SGD
from torch.optim.lr_scheduler import CosineAnnealingLR
from torchvision.models.resnet import BasicBlock
from tqdm import tqdm

import labelnoise_torch as ln
from labelnoise_torch.demo import flattening
from labelnoise_torch.demo import images as demo_images

BATCH_SIZE = 16
_SMOOTHING = 0.2  # makes the clean cross-entropy the mean of the noisy one
_FITTING_STEPS = 3000


def _small_cnn(norm: Callable[[int], nn.Module] = nn.Identity) -> nn.Module:
    def block(inputs: int, outputs: int) -> list[nn.Module]:
        return [nn.Conv2d(inputs, outputs, 3, padding=1), norm(outputs), nn.ReLU(), nn.MaxPool2d(2)]

    return nn.Sequential(*block(1, 8), *block(8, 16), nn.Flatten(), nn.Linear(16 * 9, 10))


def _narrow_resnet() -> nn.Module:
    """ResNet-18 at an eighth of its width."""
    layers = [nn.Conv2d(1, 8, 3, 1, 1, bias=False), nn.BatchNorm2d(8), nn.ReLU(), nn.MaxPool2d(2)]
    for inputs, outputs in pairwise([8, 8, 8, 16, 16, 32, 32, 64, 64]):
        shortcut = nn.Sequential(nn.Conv2d(inputs, outputs, 1, 2), nn.BatchNorm2d(outputs))
        halving = (2, shortcut) if outputs > inputs else ()
        layers.append(BasicBlock(inputs, outputs, *halving))
    return nn.Sequential(*layers, nn.Flatten(), nn.Linear(64, 10))


def _transformer(spread: float = 0.0) -> nn.Module:
    """With a ``spread``, its position embeddings start that large, so that layer norm meets no
    vector near zero."""
    model = networks.VisionTransformer(side=14, depth=1)
    if spread:
        nn.init.normal_(model.positions, std=spread)
    return model


def _mlp(dropout: float = 0.0, outputs: int = 10) -> nn.Module:
    hidden = nn.Linear(196, 64), nn.ReLU(), nn.Dropout(dropout)
    return nn.Sequential(nn.Flatten(), *hidden, nn.Linear(64, outputs))


# name: (network, training examples, rate at which it is fitted)
NETWORKS = {
    "demo": (partial(flattening.sharp_network, 64), 300, 0.2),
    "mlp": (_mlp, 200, 0.05),
    "cnn": (_small_cnn, 100, 0.05),
    "batch-norm": (partial(_small_cnn, nn.BatchNorm2d), 100, 0.05),
    "transformer": (_transformer, 100, 0.05),
    "spread-transformer": (partial(_transformer, 1.0), 100, 0.05),
    "resnet": (_narrow_resnet, 100, 0.05),
    "dropout": (partial(_mlp, 0.2), 200, 0.05),
    "regression": (partial(_mlp, outputs=1), 200, 0.005),
    "much-data": (_mlp, 10_000, 0.05),
}


@dataclass(frozen=True)
class Case:
    network: str
    start: str  # "fitted" or "fresh"
    rate: float
    steps: int
    batch_size: int = BATCH_SIZE
    has_recipe: bool = False  # momentum 0.9, weight decay 0.0005 and a cosine schedule

    def __str__(self) -> str:
        size = "" if self.batch_size == BATCH_SIZE else f"-batch{self.batch_size}"
        return f"{self.network}-{self.start}-{self.rate}-{self.steps}{size}" + (
            "-recipe" if self.has_recipe else ""
        )

    @property
    def noise(self) -> ln.LabelNoise:
        return ln.LabelNoise(std=0.5) if self.network == "regression" else ln.LabelNoise(flip=0.18)

    def loss(self, outputs: Tensor, targets: Tensor, smoothing: float = 0.0) -> Tensor:
        if self.network == "regression":
            return F.mse_loss(outputs, targets)
        return F.cross_entropy(outputs, targets, label_smoothing=smoothing)

    def optimizer(self, model: nn.Module) -> tuple[SGD, CosineAnnealingLR | None]:
        if not self.has_recipe:
            return SGD(model.parameters(), self.rate), None
        sgd = SGD(model.parameters(), self.rate, momentum=0.9, weight_decay=0.0005)
        return sgd, CosineAnnealingLR(sgd, self.steps)

    @property
    def quarters(self) -> list[int]:
        return [self.steps * quarter // 4 for quarter in range(5)]


def _data(network: str, args: argparse.Namespace) -> tuple[Tensor, Tensor]:
    if network == "demo":
        x, y = demo_images.load("digits", args.data_dir, args.seed).train
        return x.to(args.device), y.to(args.device)
    x, y = images(args, NETWORKS[network][1])
    return F.avg_pool2d(x, 2), (y[:, None] - 4.5) / 3 if network == "regression" else y


def _batches(data: tuple[Tensor, Tensor], steps: int, size: int, seed: int):
    """Shuffled epochs, joined so that every batch is full."""
    (x, y), generator = data, torch.Generator().manual_seed(seed)
    epochs = range(-(-steps * size // len(x)))
    order = torch.cat([torch.randperm(len(x), generator=generator) for _ in epochs])
    return ((x[rows], y[rows]) for rows in order.split(size)[:steps])


def _cached(name: str, args: argparse.Namespace, compute: Callable[[], object]):
    source = "generated" if args.generated else "real"
    if not (path := args.out / f"{name}-{source}-{args.seed}.pt").exists():
        torch.save(compute(), path)
    return torch.load(path, map_location=args.device)


def start_of(case: Case, args: argparse.Namespace) -> tuple[nn.Module, tuple[Tensor, Tensor]]:
    """The model before the run, and its training data."""
    build, _, rate = NETWORKS[case.network]
    data = _data(case.network, args)
    torch.manual_seed(args.seed)
    model = build().to(args.device)

    def fitted() -> dict[str, Tensor]:
        optimizer = SGD(model.parameters(), rate)
        for x, y in _batches(data, 30 if args.quick else _FITTING_STEPS, BATCH_SIZE, args.seed):
            optimizer.zero_grad()
            case.loss(model(x), y, _SMOOTHING).backward()
            optimizer.step()
        return model.state_dict()

    if case.start == "fitted":
        model.load_state_dict(_cached(f"fitted-{case.network}", args, fitted))
    return model, data


def train(case: Case, model: nn.Module, data: tuple[Tensor, Tensor], seed: int):
    """One real run in a plain loop: its weights at each quarter, and its seconds."""
    model = copy.deepcopy(model)
    torch.manual_seed(seed)
    sgd, scheduler = case.optimizer(model)
    optimizer, points = ln.NoisyOptimizer(sgd, case.noise, seed=seed), []
    began, quarters = time.perf_counter(), set(case.quarters[1:])
    for step, (x, y) in enumerate(_batches(data, case.steps, case.batch_size, seed), 1):
        optimizer.zero_grad()
        with optimizer.noisy():
            loss = case.loss(model(x), y)
        loss.backward()
        optimizer.step()
        if scheduler:
            scheduler.step()
        if step in quarters:
            points.append(nn.utils.parameters_to_vector(model.parameters()).detach())
    return torch.stack(points), time.perf_counter() - began


def real_runs(case: Case, args: argparse.Namespace) -> dict[str, Tensor]:
    """``points`` and ``traces`` for each run and quarter, and ``seconds``. Kept in ``--out``."""

    def compute() -> dict[str, Tensor]:
        model, data = start_of(case, args)
        objective = ln.Objective(model, data, criterion=case.loss).under(case.noise)
        seeds = tqdm(range(args.seed + 1, args.seed + 1 + args.runs), str(case), leave=False)
        points, seconds = zip(*(train(case, model, data, seed) for seed in seeds), strict=True)

        def trace(point: Tensor) -> float:
            is_finite = point.isfinite().all()
            return (
                ln.hessian_trace(objective, point, probes=100, seed=0).value
                if is_finite
                else torch.nan
            )

        traces = torch.tensor([[trace(point) for point in run] for run in points])
        return {"points": torch.stack(points), "traces": traces, "seconds": torch.tensor(seconds)}

    return _cached(f"runs-{case}-{args.runs}", args, compute)
