"""The distance to the manifold in mid-run, against true gradient flow, and the time it takes."""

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
from labelnoise_torch.demo import flattening, images

FLIP = 0.2
NETWORKS = {"shallow": (20, 64, 3), "deep": (10, 32, 32, 4), "digits": (64, 64, 10)}
ACTIVATIONS = {"tanh": nn.Tanh, "ReLU": nn.ReLU}
METHODS = ("descent", "linear")
# After some plain steps, the reference has the momentum 1 − _FRICTION / steps. So much friction
# keeps it on the path of the flow, whose time then grows with the square of the steps.
_FRICTION, _PLAIN_STEPS = 30, 500


def in_mid_run(network: str, activation: str, steps: int) -> tuple[nn.Module, Tensor, Tensor]:
    sizes = NETWORKS[network]
    x, y = torch.randn(48, sizes[0]), torch.arange(48) % sizes[-1]
    if network == "digits":
        pixels, labels = map(torch.as_tensor, load_digits(return_X_y=True))
        chosen = torch.randperm(len(pixels))[:100]
        x, y = pixels[chosen].float() / 16, labels[chosen]
    layers = [(nn.Linear(*pair), ACTIVATIONS[activation]()) for pair in itertools.pairwise(sizes)]
    model = nn.Sequential(*itertools.chain(*layers))[:-1]
    train(model, x, y, steps, 8, FLIP)
    return model, x, y


def train(
    model: nn.Module,
    x: Tensor,
    y: Tensor,
    steps: int,
    size: int,
    flip: float,
    is_noisy: bool = True,
) -> None:
    """Under label noise, or on its expected loss."""
    sgd, classes = torch.optim.SGD(model.parameters(), lr=0.2), model[-1].out_features
    optimizer = ln.NoisyOptimizer(sgd, ln.LabelNoise(flip=flip if is_noisy else 0.0), seed=0)
    smoothing = 0.0 if is_noisy else flip * classes / (classes - 1)
    for batch in torch.randint(len(x), (steps, size)):
        optimizer.zero_grad()
        with optimizer.noisy():
            F.cross_entropy(model(x[batch]), y[batch], label_smoothing=smoothing).backward()
        optimizer.step()


def by_gradient_descent(
    model: nn.Module, x: Tensor, y: Tensor, steps: int, flip: float = FLIP, lr: float = 0.05
) -> tuple[float, float]:
    """The distance that small steps in float64 cover, and the share of the excess that is left."""
    follower, x, classes = copy.deepcopy(model).double(), x.double(), model[-1].out_features
    targets = torch.where(F.one_hot(y, classes) > 0, 1 - flip, x.new_tensor(flip / (classes - 1)))
    parameters, first = list(follower.parameters()), None
    start = nn.utils.parameters_to_vector(parameters).detach()
    velocities = [torch.zeros_like(parameter) for parameter in parameters]
    for step in range(steps):
        excess = F.kl_div(follower(x).log_softmax(1), targets, reduction="batchmean")
        first = first or excess.item()
        if excess < 1e-7 * first:
            break
        gradients = torch.autograd.grad(excess, parameters)
        momentum = max(0.0, 1 - _FRICTION / max(step - _PLAIN_STEPS, 1))
        rate = lr * min(1.0, (step + 1) / _PLAIN_STEPS)
        for parameter, velocity, gradient in zip(parameters, velocities, gradients, strict=True):
            parameter.data.sub_(velocity.mul_(momentum).add_(gradient), alpha=rate)
    return (nn.utils.parameters_to_vector(parameters) - start).norm().item(), excess.item() / first


def on_the_demo(args: argparse.Namespace) -> list[dict]:
    """The demo's network at its sharp start, once fitted, and in mid-run under label noise."""
    torch.manual_seed(args.seed)
    x, y = images.load("digits", args.out, args.seed).train
    model, flip, runs = flattening.sharp_network(x.shape[1]), flattening.FLIP, []

    def distance(count: int) -> ln.Distance:
        objective = ln.Objective(model, (x[:count], y[:count]), criterion=F.cross_entropy)
        return ln.Manifold(objective.under(ln.LabelNoise(flip=flip))).distance()

    for state in tqdm(("sharp start", "fitted", "mid-run"), "demo", leave=False):
        is_sharp = state == "sharp start"
        if not is_sharp:
            train(model, x, y, args.demo_steps, flattening.BATCH_SIZE, flip, state == "mid-run")
        for count in args.examples:
            data, lr = (x[:count], y[:count]), 0.005 if is_sharp else 0.05
            truth, left = by_gradient_descent(model, *data, args.flow_steps, flip, lr)
            timings = [common.timed(partial(distance, count)) for _ in range(args.repeats)]
            found, seconds = min(timings, key=lambda pair: pair[1])
            run = {"state": state, "examples": count, "seconds": seconds, "reference_left": left}
            runs.append({**run, **vars(found), "ratio": found.value / truth})
    return runs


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
    options.add_argument("--networks", nargs="*", default=list(NETWORKS), help="what to run")
    options.add_argument("--seeds", type=int, default=10, help="runs of each network")
    options.add_argument("--steps", type=int, nargs="+", default=[100, 300, 2000], help="of SGD")
    options.add_argument("--flow-steps", type=int, default=15_000, help="most for a reference")
    options.add_argument(
        "--examples", type=int, nargs="*", default=[32, 100, 300], help="of the demo"
    )
    options.add_argument("--demo-steps", type=int, default=3000, help="in each of its stages")
    options.add_argument("--repeats", type=int, default=3, help="of each of its timings")
    quick = {"examples": [8], "demo_steps": 10, "repeats": 1}
    args = common.parse(options, networks=["shallow"], seeds=1, flow_steps=100, **quick)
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
    header = [
        "",
        "converged",
        "descent / flow",
        "iterations",
        "linear / flow",
        "reference's excess",
    ]
    common.print_table(header, rows)
    demo = on_the_demo(args) if args.examples else []
    keys = ["state", "examples", "converged", "iterations", "seconds", "ratio", "reference_left"]
    header = ["demo", *keys[1:5], "descent / flow", "reference's excess"]
    common.print_table(header, [[run[key] for key in keys] for run in demo])
    figure, ax = pyplot.subplots(figsize=(6, 3.4), layout="constrained")
    for method in METHODS:
        pairs = [(run[method]["ratio"], name) for name, runs in results.items() for run in runs]
        ax.plot(*zip(*pairs, strict=True), "o", alpha=0.6, label=method)
    ax.set(xscale="log", xlabel="distance, over that of gradient flow")
    ax.legend()
    common.save(args, "distance", {**results, "demo": demo}, figure)


if __name__ == "__main__":
    main()
