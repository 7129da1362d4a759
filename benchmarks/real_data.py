"""Is label noise worth turning on? Five methods on real images, with equal tuning and equal work.

All but plain SGD share one expected loss, the smoothed one, so their traces can be compared.
"""

import argparse
import itertools
import math
import multiprocessing
import statistics
from concurrent.futures import ProcessPoolExecutor
from functools import partial

import common
import networks
import torch
from matplotlib import pyplot
from torch import Tensor, nn
from tqdm import tqdm

import labelnoise_torch as ln

FLIP, SMOOTHING = 0.18, 0.2
STARTS = {"ordinary": 1, "sharp": 6}
# name: (network, gradient evaluations, the largest learning rate tried)
MODELS = {
    "mlp": (
        lambda channels, side: networks.mlp(channels * side**2, 96, 96, 10, activation=nn.ReLU),
        1500,
        0.1,
    ),
    "cnn": (lambda *_: networks.cnn(6), 1500, 0.1),
    "resnet18": (lambda channels, _: networks.resnet18(channels), 20_000, 0.2),
}
# Up to four tries each, as (share of the largest learning rate, level).
_RATES = [(1, 0), (1 / 2, 0), (1 / 4, 0), (1 / 8, 0)]
GRIDS = {
    "plain SGD": _RATES,
    "label smoothing": _RATES,
    "label noise": _RATES,
    "isotropic noise": list(itertools.product((1 / 2, 1 / 8), (0.003, 0.02))),
    "SAM": list(itertools.product((1 / 2, 1 / 8), (0.05, 0.2))),
}
_data: dict[str, tuple[Tensor, Tensor]] = {}


def load_data(args: argparse.Namespace) -> None:
    torch.set_num_threads(args.threads)
    x, y = common.images(args, args.examples + args.held_out, name=args.dataset)
    _data["train"] = x[: args.examples], y[: args.examples]
    _data["validation"] = x[args.examples :], y[args.examples :]
    _data["test"] = common.images(args, 5 * args.held_out, train=False, name=args.dataset)


def build(name: str, start: str, seed: int) -> nn.Module:
    torch.manual_seed(seed)
    x = _data["train"][0]
    model = MODELS[name][0](x.shape[1], x.shape[2])
    for layer in [m for m in model.modules() if isinstance(m, nn.Linear | nn.Conv2d)][:-1]:
        layer.weight.data *= STARTS[start]
    return model.to(x.device)


def train(args: argparse.Namespace, job: tuple) -> tuple[nn.Module, nn.Module]:
    (name, start, method), (share, level), seed = job
    model, (x, y) = build(name, start, seed), _data["train"]
    lr, steps = share * MODELS[name][2], args.steps or MODELS[name][1]
    expected = nn.CrossEntropyLoss(label_smoothing=0 if method == "plain SGD" else SMOOTHING)
    criterion = nn.CrossEntropyLoss() if method == "label noise" else expected
    if method == "SAM":
        from pytorch_optimizer import SAM

        inner, steps = SAM(model.parameters(), torch.optim.SGD, rho=level, lr=lr), steps // 2
    else:
        inner = torch.optim.SGD(model.parameters(), lr=lr)
    noises = {"label noise": ln.LabelNoise(flip=FLIP), "isotropic noise": ln.IsotropicNoise(level)}
    optimizer = ln.NoisyOptimizer(inner, noises.get(method), seed=seed)

    def gradient(batch: Tensor) -> None:
        optimizer.zero_grad()
        with optimizer.noisy():
            loss = criterion(model(x[batch]), y[batch])
        loss.backward()

    for step, batch in enumerate(torch.randint(len(x), (steps, args.batch_size)).to(x.device)):
        # A short warm-up for the sharp start, and a decay over the last fifth.
        optimizer.param_groups[0]["lr"] = lr * min(
            1, 20 * (step + 1) / steps, 5 * (1 - step / steps)
        )
        gradient(batch)
        optimizer.step(partial(gradient, batch) if method == "SAM" else None)
    return model.eval(), expected


@torch.no_grad()
def accuracy(model: nn.Module, split: str) -> float:
    x, y = _data[split]
    return (
        100
        * (torch.cat([model(part) for part in x.split(250)]).argmax(1) == y).float().mean().item()
    )


def validate(args: argparse.Namespace, job: tuple) -> float:
    return accuracy(train(args, job)[0], "validation")


def measure(args: argparse.Namespace, job: tuple) -> dict[str, float]:
    model, expected = train(args, job)
    result = {"test accuracy": accuracy(model, "test"), "train accuracy": accuracy(model, "train")}
    sample = tuple(tensor[: args.measured] for tensor in _data["train"])
    objective = ln.Objective(model, sample, criterion=expected)
    try:
        result["trace"] = ln.hessian_trace(objective, seed=0).value
        result["top eigenvalue"] = ln.top_eigenvalues(objective, rtol=0.02, seed=0).values.item()
    except FloatingPointError:  # the run diverged
        result["trace"] = result["top eigenvalue"] = math.nan
    return result


def spread(runs: list[dict], key: str) -> tuple[float, float]:
    values = torch.tensor([run[key] for run in runs])
    return statistics.fmean(values.tolist()), values.std().item()


def main() -> None:
    options = common.parser(__doc__)
    common.add_data_options(options)
    options.add_argument(
        "--dataset",
        default="fashion-mnist",
        choices=["fashion-mnist", "cifar-10"],
        help="the images",
    )
    options.add_argument(
        "--models", nargs="+", default=["mlp", "cnn"], choices=list(MODELS), help="to train"
    )
    options.add_argument(
        "--starts", nargs="+", default=list(STARTS), choices=list(STARTS), help="to try"
    )
    options.add_argument("--seeds", type=int, default=5, help="runs of each tuned method")
    options.add_argument("--tries", type=int, default=2, help="settings tried, at most 4")
    options.add_argument("--examples", type=int, default=1000, help="training images")
    options.add_argument(
        "--held-out", type=int, default=1000, help="to validate; 5 times as many test"
    )
    options.add_argument("--measured", type=int, default=256, help="images for the curvature")
    options.add_argument("--batch-size", type=int, default=16, help="images in a step")
    options.add_argument(
        "--steps", type=int, help="gradient evaluations; by default the model's own"
    )
    options.add_argument("--workers", type=int, default=2, help="processes")
    args = common.parse(
        options,
        generated=True,
        starts=["sharp"],
        seeds=2,
        tries=1,
        examples=16,
        held_out=4,
        measured=4,
        batch_size=4,
        steps=4,
        workers=1,
    )
    if args.dataset == "cifar-10" and "cnn" in args.models:
        options.error("the small CNN is for Fashion-MNIST. With CIFAR-10, pass --models resnet18.")
    load_data(args)  # any download happens once, here
    cases = list(itertools.product(args.models, args.starts, GRIDS))
    context = multiprocessing.get_context("spawn")
    with ProcessPoolExecutor(args.workers, context, load_data, (args,)) as pool:

        def run_all(work: object, jobs: list) -> dict:
            results = tqdm(pool.map(partial(work, args), jobs), work.__name__, len(jobs))
            return dict(zip(jobs, results, strict=True))

        tries = {
            case: [(case, each, args.seed) for each in GRIDS[case[2]][: args.tries]]
            for case in cases
        }
        scores = run_all(validate, [job for jobs in tries.values() for job in jobs])
        chosen = {case: max(jobs, key=scores.get)[1] for case, jobs in tries.items()}
        seeds = range(args.seed + 1, args.seed + 1 + args.seeds)
        found = run_all(measure, [(case, chosen[case], seed) for case in cases for seed in seeds])
    runs = {case: [found[case, chosen[case], seed] for seed in seeds] for case in cases}

    keys = ["trace", "top eigenvalue", "train accuracy", "test accuracy"]
    rows = [
        [*case, chosen[case][0] * MODELS[case[0]][2], chosen[case][1] or ""]
        + ["{:.1f} ± {:.1f}".format(*spread(runs[case], key)) for key in keys]
        for case in cases
    ]
    common.print_table(["model", "start", "method", "lr", "level", *keys], rows)
    settings = list(itertools.product(args.models, args.starts))
    figure, axes = pyplot.subplots(
        1, len(settings), figsize=(2 + 3 * len(settings), 3.2), squeeze=False, layout="constrained"
    )
    for ax, setting in zip(axes[0], settings, strict=True):
        for method in GRIDS:
            own = runs[*setting, method]
            ax.plot([r["trace"] for r in own], [r["test accuracy"] for r in own], "o", label=method)
        ax.set(
            title="{}, {} start".format(*setting),
            xlabel="trace",
            ylabel="test accuracy, %",
            xscale="log",
        )
        ax.tick_params("x", which="minor", labelbottom=False)
    figure.legend(*ax.get_legend_handles_labels(), loc="outside right center")
    results = [
        {
            "case": case,
            "setting": chosen[case],
            "validation": [scores[job] for job in tries[case]],
            "runs": runs[case],
        }
        for case in cases
    ]
    common.save(args, f"real_data_{args.dataset}", results, figure)


if __name__ == "__main__":
    main()
