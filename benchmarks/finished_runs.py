"""What the tools for finished runs cost, and whether the error of a comparison holds.

relative    the relative trace against the plain one, on the models of ``trace.py``
examples    ``by_example`` against one exact trace, and against an Objective for each example
series      ``measure_checkpoints`` against a loop that only loads and measures
compare     how often two errors cover the difference on 60,000 images
"""

import argparse
import gc
import statistics
import tempfile
from collections.abc import Callable
from functools import partial
from itertools import product
from pathlib import Path
from typing import Any

import common
import networks
import psutil
import torch
import torch.nn.functional as F
import trace_cases
import trace_large
from matplotlib import pyplot
from torch import Tensor, nn
from tqdm import tqdm, trange

import labelnoise_torch as ln

SCALES = {"plain": None, "relative": "weights"}


def medians(repeats: int, *works: Callable[[int], Any]) -> list[float]:
    """The seconds of each. They take turns, so that a slow spell falls on all."""
    rounds = [[common.timed(partial(work, seed))[1] for work in works] for seed in range(repeats)]
    return [statistics.median(own) for own in zip(*rounds, strict=True)]


def objective_of(model: nn.Module, data: Any) -> ln.Objective:
    return ln.Objective(model, data, criterion=F.cross_entropy)


def relative(args: argparse.Namespace) -> list[list]:
    rows = []
    for name in tqdm(args.models, "relative"):
        if name in trace_cases.MODELS:
            (model, batches), budget = trace_cases.trained(name, args), None
            objective = objective_of(model, batches[0])
        else:
            budget = 12 if name == "distilgpt2-lora" else trace_large.MODELS[name].probes
            objective = objective_of(*trace_large.trained(trace_large.MODELS[name], args))

        def trace(scale: str | None, seed: int, o: Any = objective, **options: Any) -> ln.Estimate:
            return ln.hessian_trace(o, scale=scale, seed=seed, **options)

        budget = 2 if args.quick else budget
        found = [trace(scale, 0, probes=budget) for scale in SCALES.values()]
        row: list[Any] = [name, *map(str, found)]
        for options in ({"probes": budget}, {"rtol": 0, "probes": 2 if args.quick else 8}):
            works = (partial(trace, scale, **options) for scale in SCALES.values())
            plain, weighted = medians(args.repeats, *works)
            row += [plain, weighted / plain]
        rows.append(row)
    header = ["", *SCALES, "seconds to 1%", "relative over plain", "for 8 probes", "likewise"]
    return [header, *rows]


def relu_network(seed: int, data: tuple[Tensor, Tensor], lr: float, steps: int) -> nn.Module:
    torch.manual_seed(seed)
    model = networks.mlp(784, 128, 64, 10, activation=nn.ReLU).to(data[0].device)
    optimizer = torch.optim.SGD(model.parameters(), lr)
    for batch in torch.randint(len(data[0]), (steps, 64)):
        optimizer.zero_grad()
        F.cross_entropy(model(data[0][batch]), data[1][batch]).backward()
        optimizer.step()
    return model.eval()


def examples(args: argparse.Namespace) -> list[list]:
    rows = [["", "by_example, seconds", "over an exact tr G", "an Objective each, over it"]]
    for name in args.models[:2]:
        model, ((x, y), *_) = trace_cases.trained(name, args)
        objective = objective_of(model, (x, y))
        estimates = [ln.hessian_trace(objective, seed=seed) for seed in range(args.repeats)]
        ours, exact = medians(
            args.repeats,
            lambda seed, found=estimates: found[seed].by_example,
            lambda _, o=objective: ln.hessian_trace(o, rtol=0, matrix="gauss_newton"),
        )
        singles = [objective_of(model, one) for one in zip(x.split(1), y.split(1), strict=True)]
        _, apart = common.timed(lambda each=singles[:32]: [ln.hessian_trace(o) for o in each])
        rows.append([name, ours, ours / exact, apart * len(x) / min(len(x), 32) / ours])
    return rows


def series(args: argparse.Namespace) -> list[list]:
    rows = [["", "checkpoints", "seconds, bare", "ours over bare", "MB gained"]]
    data = common.images(args, 4 * args.examples)
    builds = {"mlp": partial(networks.mlp, 784, 256, 256, 10), "cnn": networks.cnn}
    for (name, build), count in product(builds.items(), args.checkpoints):
        model = build().to(args.device).eval()
        objective = objective_of(model, list(zip(*(t.split(256) for t in data), strict=True)))
        with tempfile.TemporaryDirectory() as folder:
            paths = [Path(folder, f"{k}.pt") for k in range(count)]
            adam = torch.optim.Adam(model.parameters(), 0.003)
            for path in paths:
                for batch in torch.randint(len(data[0]), (20, 64)):
                    adam.zero_grad()
                    F.cross_entropy(model(data[0][batch]), data[1][batch]).backward()
                    adam.step()
                torch.save({"model": model.state_dict(), "optimizer": adam.state_dict()}, path)

            def bare(_: int, model: Any = model, paths: Any = paths, o: Any = objective) -> None:
                for path in paths:
                    model.load_state_dict(torch.load(path)["model"])
                    ln.hessian_trace(o, seed=0)

            def ours(number: int, folder: str = folder, o: Any = objective) -> None:
                ln.measure_checkpoints(o, folder, seed=0, out=f"{folder}/out_{number}")

            if count == args.checkpoints[0]:
                ours(-1)  # which imports and warms up
            before = resident_megabytes()
            seconds = medians(min(args.repeats, 3) if count <= 10 else 1, bare, ours)
            gained = resident_megabytes() - before
        rows.append([name, count, seconds[0], seconds[1] / seconds[0], gained])
    return rows


def resident_megabytes() -> float:
    gc.collect()
    return psutil.Process().memory_info().rss / 1e6


def compare(args: argparse.Namespace) -> list[list]:
    """Two learning rates. A trial draws its examples, and its seeds from a pool."""
    x, y = common.images(args, args.population)
    training, batches = (
        (x[:10_000], y[:10_000]),
        list(zip(x.split(2000), y.split(2000), strict=True)),
    )
    pools = [
        [relu_network(100 * side + k, training, lr, args.steps) for k in trange(args.pool)]
        for side, lr in enumerate((0.05, 0.1))
    ]
    rows = [["", "seeds", "difference", "covered, %", "stated error", "real error", "unpaired"]]
    for title, scale in SCALES.items():
        exact = partial(ln.hessian_trace, scale=scale, rtol=0.002)
        truths = torch.tensor([[exact(objective_of(m, batches)).value for m in p] for p in pools])
        for seeds in (1, 3):
            misses, errors, unpaired = [], [], []
            for trial in trange(args.trials, desc=f"{title}, {seeds}"):
                chosen = [torch.randperm(args.pool)[:seeds] for _ in pools]
                drawn = torch.randint(len(x), (min(500, len(x)),))
                a, b = (
                    [objective_of(pool[k], (x[drawn], y[drawn])) for k in own]
                    for pool, own in zip(pools, chosen, strict=True)
                )
                found = ln.compare(a, b, scale=scale, seed=trial)
                means = truths.mean(1) if seeds > 1 else truths[[0, 1], torch.cat(chosen)]
                misses.append(found.difference - (means[0] - means[1]).item())
                errors.append(found.stderr)
                if seeds == 1:
                    alone = [ln.hessian_trace(each, scale=scale, seed=trial) for each in a + b]
                    unpaired.append(sum(e.stderr**2 + e.sample_stderr**2 for e in alone) ** 0.5)
            covered = statistics.fmean(abs(m) <= 2 * e for m, e in zip(misses, errors, strict=True))
            real = statistics.fmean(miss**2 for miss in misses) ** 0.5
            difference = (truths[0].mean() - truths[1].mean()).item()
            others = statistics.median(unpaired) if unpaired else ""
            rows.append(
                [title, seeds, difference, 100 * covered, statistics.median(errors), real, others]
            )
    return rows


PARTS = {part.__name__: part for part in (relative, examples, series, compare)}


def main() -> None:
    options = common.parser(__doc__)
    options.formatter_class = argparse.RawDescriptionHelpFormatter
    common.add_data_options(options)
    add, models = options.add_argument, [*trace_cases.MODELS, *trace_large.ON_ANY_DEVICE]
    add("--parts", nargs="+", default=list(PARTS), choices=list(PARTS), help="to run")
    add("--models", nargs="+", default=models, choices=models, help="for the relative trace")
    add("--examples", type=int, default=256, help="in a measured batch")
    add("--repeats", type=int, default=5, help="of each timing")
    add("--checkpoints", nargs="+", type=int, default=[10, 100], help="in a series")
    add("--population", type=int, default=60_000, help="images behind the true difference")
    add("--pool", type=int, default=20, help="trained models on each side")
    add("--steps", type=int, default=2000, help="of their training")
    add("--trials", type=int, default=200, help="of each comparison")
    quick = {"models": ["mlp"], "examples": 4, "repeats": 1, "checkpoints": [2], "trials": 2}
    args = common.parse(options, generated=True, population=8, pool=3, steps=2, **quick)

    results = {}
    for name in args.parts:
        results[name] = header, *rows = PARTS[name](args)
        common.print_table(header, rows)
    figure, ax = pyplot.subplots(layout="constrained")
    rows = results.get("relative", [[]])[1:]
    ax.barh([row[0] for row in rows], [row[4] for row in rows])
    ax.set(xlabel="seconds of the relative trace over those of the plain one")
    common.save(args, "finished_runs", results, figure)


if __name__ == "__main__":
    main()
