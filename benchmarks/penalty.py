"""What a step with the trace penalty costs, beside a bare one and one of SAM.

A penalised step makes nine products for each convolution where a bare one makes three, so
``every=4`` cannot cost much less than 1.5 times as much. On large images, torch's second derivative
of batch norm is a further tenth of the step.
"""

import argparse
import math
import random
import statistics
from collections.abc import Callable
from contextlib import nullcontext
from functools import partial

import common
import networks
import torch
import torch.nn.functional as F
from matplotlib import pyplot
from pytorch_optimizer import SAM
from torch import Tensor, nn
from tqdm import tqdm

import labelnoise_torch as ln

STEPS = 4  # in a turn, so that each turn of every=4 has one penalised step
VARIANTS = ("bare", "every=4", "every=1", "SAM")
BY_HAND = "by hand, every=4"  # on the MLP alone
BASES = {"AdamW": (torch.optim.AdamW, {}), "SGD": (torch.optim.SGD, {"momentum": 0.9})}


def pictures(count: int, channels: int, side: int) -> tuple[Tensor, Tensor]:
    return torch.randn(count, channels, side, side), torch.randint(10, (count,))


# name: (network, a batch, turns)
MODELS = {
    "MLP": (
        partial(networks.mlp, 784, 256, 128, 10, activation=nn.ReLU),
        partial(pictures, 64, 1, 28),
        200,
    ),
    "ResNet-18": (partial(networks.resnet18, 3), partial(pictures, 32, 3, 32), 9),
    "ResNet-18, large images": (partial(networks.resnet18, 3), partial(pictures, 8, 3, 128), 5),
    "GPT-2": (
        networks.SmallGPT2,
        lambda: (torch.randint(128, (16, 32)), torch.randint(128, (16 * 32,))),
        40,
    ),
}


def loss_by_hand(net: nn.Sequential, x: Tensor, y: Tensor) -> Tensor:
    """An MLP's loss with the penalty, from the layers' factors and with no check."""
    inputs, outputs = [], []
    for layer in net:
        before, x = x, layer(x)
        if isinstance(layer, nn.Linear):
            inputs.append(before)
            outputs.append(x)
    p = x.detach().softmax(1)
    probe = (2 * torch.randint_like(p, 2) - 1) * (p / len(x)).sqrt()
    deltas = torch.autograd.grad(x, outputs, probe - p * probe.sum(1, True), create_graph=True)
    pairs = zip(inputs, deltas, strict=True)
    trace = sum((a.square().sum(1) + 1) @ delta.square().sum(1) for a, delta in pairs)
    return F.cross_entropy(x, y) + 4e-4 * trace


def turn_of(variant: str, base: str, net: nn.Module, batch: list[Tensor]) -> Callable[[], None]:
    kind, options = BASES[base]
    optimizer = (partial(SAM, base_optimizer=kind) if variant == "SAM" else kind)(
        net.parameters(), lr=1e-5, **options
    )
    context = nullcontext
    if variant.startswith("every"):
        penalty = ln.TracePenalty(1e-4, int(variant.removeprefix("every=")))
        optimizer = ln.NoisyOptimizer(optimizer, penalty=penalty, seed=0)
        context = optimizer.noisy

    def gradient(is_by_hand: bool = False) -> None:
        optimizer.zero_grad()
        with context():
            loss = (
                loss_by_hand(net, *batch)
                if is_by_hand
                else F.cross_entropy(net(batch[0]), batch[1])
            )
        loss.backward()

    def turn() -> None:
        for step in range(STEPS):
            gradient(variant == BY_HAND and not step)
            optimizer.step(gradient if variant == "SAM" else None)
        optimizer.zero_grad()

    turn()  # the first step runs checks, and makes the optimizer's state
    return turn


def compare(name: str, base: str, args: argparse.Namespace) -> dict:
    network, batch, count = MODELS[name]
    net, batch = network().to(args.device), [tensor.to(args.device) for tensor in batch()]
    variants = (*VARIANTS, BY_HAND) if name == "MLP" else VARIANTS
    turns = {variant: turn_of(variant, base, net, batch) for variant in variants}
    rounds = [
        {v: common.timed(turns[v])[1] for v in random.sample(variants, len(variants))}
        for _ in tqdm(range(args.turns or count), f"{name}, {base}", leave=False)
    ]
    result = {"bare, ms": 1e3 * statistics.median(each["bare"] for each in rounds) / STEPS}
    result |= {
        v: statistics.median(each[v] / each["bare"] for each in rounds) for v in variants[1:]
    }
    result.setdefault(BY_HAND, math.nan)
    bare, penalised = (common.peak_megabytes(turns[v], args.device) for v in VARIANTS[:2])
    return result | {"bare, MB": bare, "penalised, MB": penalised}


def main() -> None:
    options = common.parser(__doc__)
    options.add_argument("--device", default="cpu", help="cpu or cuda")
    options.add_argument("--turns", type=int, help="of each variant; by default the model's own")
    options.add_argument(
        "--models", nargs="+", default=list(MODELS), choices=list(MODELS), help="to time"
    )
    args = common.parse(options, turns=1, models=["MLP"])
    torch.manual_seed(args.seed)
    random.seed(args.seed)
    results = {f"{m}, {base}": compare(m, base, args) for m in args.models for base in BASES}
    rows = [[name, *result.values()] for name, result in results.items()]
    common.print_table(["", *next(iter(results.values()))], rows)
    figure, ax = pyplot.subplots(figsize=(7, 3.5), layout="constrained")
    for variant in VARIANTS[1:]:
        ax.plot([result[variant] for result in results.values()], list(results), "o", label=variant)
    ax.set(xlabel="time of a step, over that of a bare one", xlim=(1, None))
    ax.legend()
    common.save(args, "penalty", results, figure)


if __name__ == "__main__":
    main()
