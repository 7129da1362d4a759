"""The distance to the manifold in mid-run, against true gradient flow."""

import argparse
import copy
import itertools
from functools import partial

import common
import torch
import torch.nn.functional as F
from matplotlib import pyplot
from sklearn.datasets import load_digits
from torch import Tensor, nn
from tqdm import tqdm

import labelnoise_torch as ln

FLIP = 0.2
NETWORKS = {"shallow": (20, 64, 3), "deep": (10, 32, 32, 4), "digits": (64, 64, 10)}
ACTIVATIONS = {"tanh": nn.Tanh, "ReLU": nn.ReLU}
METHODS = ("descent", "linear")


def in_mid_run(network: str, activation: str, steps: int) -> tuple[nn.Module, Tensor, Tensor]:
    sizes = NETWORKS[network]
    x, y = torch.randn(48, sizes[0]), torch.arange(48) % sizes[-1]
    if network == "digits":
        images, labels = map(torch.as_tensor, load_digits(return_X_y=True))
        chosen = torch.randperm(len(images))[:100]
        x, y = images[chosen].float() / 16, labels[chosen]
    layers = [(nn.Linear(*pair), ACTIVATIONS[activation]()) for pair in itertools.pairwise(sizes)]
    model = nn.Sequential(*itertools.chain(*layers))[:-1]
    sgd = torch.optim.SGD(model.parameters(), lr=0.2)
    optimizer = ln.NoisyOptimizer(sgd, ln.LabelNoise(flip=FLIP), seed=0)
    for batch in torch.randint(len(x), (steps, 8)):
        optimizer.zero_grad()
        with optimizer.noisy():
            F.cross_entropy(model(x[batch]), y[batch]).backward()
        optimizer.step()
    return model, x, y


def by_gradient_descent(model: nn.Module, x: Tensor, y: Tensor, steps: int) -> tuple[float, float]:
    """The distance that plain gradient descent covers, and the share of the excess that is left."""
    follower, x, classes = copy.deepcopy(model).double(), x.double(), model[-1].out_features
    targets = torch.where(F.one_hot(y, classes) > 0, 1 - FLIP, x.new_tensor(FLIP / (classes - 1)))
    parameters, first = list(follower.parameters()), None
    start = nn.utils.parameters_to_vector(parameters).detach()
    for step in range(steps):
        excess = F.kl_div(follower(x).log_softmax(1), targets, reduction="batchmean")
        first = first or excess.item()
        if excess < 1e-6 * first:
            break
        gradients = torch.autograd.grad(excess, parameters)
        for parameter, gradient in zip(parameters, gradients, strict=True):
            parameter.data.sub_(gradient, alpha=0.02 if step < 1000 else 0.2)
    return (nn.utils.parameters_to_vector(parameters) - start).norm().item(), excess.item() / first


def measure(network: str, activation: str, seed: int, args: argparse.Namespace) -> dict:
    torch.manual_seed(seed)
    model, x, y = in_mid_run(network, activation, args.steps[seed % len(args.steps)])
    truth, left = by_gradient_descent(model, x, y, args.flow_steps)
    objective = ln.Objective(model, (x, y), criterion=F.cross_entropy)
    manifold, run = ln.Manifold(objective.under(ln.LabelNoise(flip=FLIP))), {"reference_left": left}
    for method in METHODS:
        found, seconds = common.timed(partial(manifold.distance, method=method))
        run[method] = {**vars(found), "ratio": found.value / truth, "seconds": seconds}
    return run


def span(runs: list[dict], method: str, key: str, style: str) -> str:
    values = [run[method][key] for run in runs]
    return f"{min(values):{style}} to {max(values):{style}}"


def main() -> None:
    options = common.parser(__doc__)
    options.add_argument("--networks", nargs="+", default=list(NETWORKS), help="what to run")
    options.add_argument("--seeds", type=int, default=10, help="runs of each network")
    options.add_argument("--steps", type=int, nargs="+", default=[100, 300, 2000], help="of SGD")
    options.add_argument("--flow-steps", type=int, default=100_000, help="most for a reference")
    args = common.parse(options, networks=["shallow"], seeds=1, flow_steps=100)
    seeds = range(args.seed, args.seed + args.seeds)
    results = {
        f"{network}, {activation}": [
            measure(network, activation, seed, args) for seed in tqdm(seeds, network, leave=False)
        ]
        for network, activation in itertools.product(args.networks, ACTIVATIONS)
    }
    rows = [
        [
            name,
            f"{sum(run['descent']['converged'] for run in runs)} of {len(runs)}",
            span(runs, "descent", "ratio", ".2f"),
            span(runs, "descent", "iterations", "d"),
            span(runs, "linear", "ratio", ".3g"),
            f"{max(run['reference_left'] for run in runs):.0e}",
        ]
        for name, runs in results.items()
    ]
    header = ["", "converged", "descent / flow", "passes", "linear / flow", "reference's excess"]
    common.print_table(header, rows)
    figure, ax = pyplot.subplots(figsize=(6, 3.4), layout="constrained")
    for method in METHODS:
        pairs = [(run[method]["ratio"], name) for name, runs in results.items() for run in runs]
        ax.plot(*zip(*pairs, strict=True), "o", alpha=0.6, label=method)
    ax.set(xscale="log", xlabel="distance, over that of gradient flow")
    ax.legend()
    common.save(args, "distance", results, figure)


if __name__ == "__main__":
    main()
