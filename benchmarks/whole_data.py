"""The trace of a trained CNN on a whole data set, beside the gradient of that data set.

The truth is exact, and owes nothing to our code. The network is piecewise linear, so its trace is
that of the Gauss-Newton matrix, of which BackPACK gives the diagonal.
"""

import argparse
import copy
import dataclasses
import statistics
import warnings
from functools import partial
from unittest import mock

import common
import networks
import torch
import torch.nn.functional as F
from matplotlib import pyplot
from torch import Tensor, nn
from tqdm import tqdm

import labelnoise_torch as ln
from labelnoise_torch.curvature import drawn, screening, trace_methods
from labelnoise_torch.objective import PointLoss

Batches = list[tuple[Tensor, Tensor]]


def in_batches(x: Tensor, y: Tensor, size: int) -> Batches:
    return list(zip(x.split(size), y.split(size), strict=True))


def exact(model: nn.Module, batches: Batches) -> float:
    from backpack import backpack, extend, extensions

    model, criterion = extend(copy.deepcopy(model)), extend(nn.CrossEntropyLoss(reduction="sum"))
    total = 0.0
    for x, y in tqdm(batches, "exact trace", leave=False):
        with backpack(extensions.DiagGGNExact()):
            criterion(model(x), y).backward()
        total += sum(p.diag_ggn_exact.sum() for p in model.parameters()).item()
    return total / sum(len(x) for x, _ in batches)


def trained(x: Tensor, y: Tensor, args: argparse.Namespace) -> tuple[nn.Module, float, float]:
    """With its true trace and the seconds that this took. All are kept in ``--out``."""
    torch.manual_seed(args.seed)
    model = networks.cnn().to(args.device)
    cache = args.out / f"whole-{len(x)}-{args.epochs}-{args.seed}-{args.generated}.pt"
    if not cache.exists():
        optimizer = torch.optim.Adam(model.parameters(), 3e-3)
        for _ in tqdm(range(args.epochs), "training", leave=False):
            for rows in torch.randperm(len(x)).split(64):
                optimizer.zero_grad()
                F.cross_entropy(model(x[rows]), y[rows]).backward()
                optimizer.step()
        found = common.timed(partial(exact, model, in_batches(x, y, 256)))
        torch.save((model.state_dict(), *found), cache)
    weights, truth, seconds = torch.load(cache, map_location=args.device)
    model.load_state_dict(weights)
    return model.eval(), truth, seconds


def speed(model: nn.Module, batches: Batches, args: argparse.Namespace) -> dict:
    """Medians of runs that take turns. Each has a new ``Objective``, and so all its checks."""

    def gradient() -> None:
        model.zero_grad()
        for x, y in batches:
            F.cross_entropy(model(x), y).backward()

    def trace() -> None:
        ln.hessian_trace(ln.Objective(model, batches, criterion=F.cross_entropy))

    def on_all() -> None:
        with mock.patch.object(trace_methods, "drawn_estimate", return_value=None):
            trace()

    turns = [[common.timed(f)[1] for f in (gradient, trace, on_all)] for _ in range(args.turns)]
    seconds = [statistics.median(each) for each in zip(*turns, strict=True)]
    return {
        "gradient, s": seconds[0],
        "trace, s": seconds[1],
        "in gradients": seconds[1] / seconds[0],
        "with every example probed": seconds[2] / seconds[0],
    }


def traces(model: nn.Module, batches: Batches, args: argparse.Namespace) -> list[ln.Estimate]:
    """With one seed after another. The forward pass depends on none, so it is made once."""
    objective, kept = ln.Objective(model, batches, criterion=F.cross_entropy), []

    def once(loss: PointLoss) -> screening.Screened:
        kept[:] = kept or [screening.screened(loss), loss.checksums()]
        loss.checksums = lambda: kept[1]
        return dataclasses.replace(kept[0], source=loss)

    seeds = tqdm(range(args.seed, args.seed + args.runs), "coverage", leave=False)
    with mock.patch.object(drawn, "screened", once):
        return [copy.copy(ln.hessian_trace(objective, seed=seed)) for seed in seeds]


def main() -> None:
    options = common.parser(__doc__)
    common.add_data_options(options)
    options.add_argument("--examples", type=int, default=60_000, help="images")
    options.add_argument("--epochs", type=int, default=5, help="of training")
    options.add_argument("--sizes", type=int, nargs="*", default=[64, 256], help="of timed batches")
    options.add_argument("--turns", type=int, default=3, help="of each timing")
    options.add_argument("--runs", type=int, default=200, help="that are compared with the truth")
    args = common.parse(options, generated=True, examples=128, epochs=1, turns=1, runs=2)
    warnings.simplefilter("ignore")
    x, y = common.images(args, args.examples)
    model, truth, seconds = trained(x, y, args)
    print(f"The exact trace is {truth:.5g}, which took BackPACK {seconds:.3g} s.")
    times = {size: speed(model, in_batches(x, y, size), args) for size in args.sizes}
    if times:
        header = ["batch", *next(iter(times.values()))]
        common.print_table(header, [[size, *row.values()] for size, row in times.items()])
    found = traces(model, in_batches(x, y, 256), args)
    misses = [each.value / truth - 1 for each in found]
    figure, ax = pyplot.subplots(figsize=(5, 3.4), layout="constrained")
    if found:
        accuracy = {
            "runs": len(found),
            "covered by two errors": sum(abs(e.value - truth) <= 2 * e.stderr for e in found),
            "stated error, %": 100 * statistics.fmean(e.stderr for e in found) / truth,
            "real error, %": 100 * statistics.fmean(miss**2 for miss in misses) ** 0.5,
            "mean miss, %": 100 * statistics.fmean(misses),
        }
        common.print_table([*accuracy], [[*accuracy.values()]])
        print(f"\n{found[0].route}")
        errors = [2 * each.stderr for each in found]
        ax.errorbar(range(len(found)), [each.value for each in found], errors, fmt=".")
    ax.axhline(truth, color="black")
    ax.set(xlabel="run", ylabel="trace, ± 2 standard errors")
    common.save(args, "whole_data", {"truth": truth, "times": times, "misses": misses}, figure)


if __name__ == "__main__":
    main()
