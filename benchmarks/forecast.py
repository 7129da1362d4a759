"""The forecast against real runs: its error, its speed, its memory, and where it fails."""

import argparse
import math
from dataclasses import replace
from functools import partial
from unittest.mock import patch

import common
import networks
import torch
import torch.nn.functional as F
from forecast_cases import Case, real_runs, start_of, train
from matplotlib.figure import Figure
from torch import nn

import labelnoise_torch as ln
from labelnoise_torch.forecasting import validity

# For each network and start, the steps at the rates 0.01, 0.05 and 0.2.
_GRID = {
    ("demo", "fitted"): (100_000, 32_000, 12_000),
    ("mlp", "fitted"): (40_000, 32_000, 8000),
    ("mlp", "fresh"): (20_000, 8000, 8000),
    ("cnn", "fitted"): (80_000, 16_000, 4000),
    ("cnn", "fresh"): (12_000, 8000, 4000),
    ("batch-norm", "fitted"): (16_000, 8000, 4000),
    ("batch-norm", "fresh"): (8000, 4000, 4000),
    ("transformer", "fitted"): (16_000, 8000, 4000),
    ("transformer", "fresh"): (8000, 4000, 4000),
}
CASES = [
    *(
        Case(*key, rate, steps)
        for key, lengths in _GRID.items()
        for rate, steps in zip((0.01, 0.05, 0.2), lengths, strict=True)
    ),
    Case("transformer", "fitted", 0.002, 8000),
    Case("spread-transformer", "fitted", 0.05, 4000),
    Case("spread-transformer", "fresh", 0.05, 4000),
    Case("dropout", "fitted", 0.05, 8000),
    Case("dropout", "fresh", 0.05, 8000),
    Case("much-data", "fitted", 0.05, 16_000),
    Case("much-data", "fresh", 0.05, 16_000),
    Case("regression", "fitted", 0.005, 8000),
    Case("regression", "fresh", 0.02, 4000),
    Case("regression", "fitted", 0.01, 4000, batch_size=4),
    Case("mlp", "fresh", 0.02, 4000, has_recipe=True),
    Case("mlp", "fitted", 0.05, 4000, batch_size=4),
    Case("mlp", "fitted", 0.1, 4000, batch_size=4),
    Case("mlp", "fresh", 0.1, 4000, batch_size=2),
    Case("mlp", "fresh", 0.4, 2000),
    Case("resnet", "fresh", 0.01, 1200),
]
_TIMED_STEPS = 2000  # of a real run, whose steps all take the same time


def forecast_of(case: Case, model: nn.Module, data: tuple, seed: int) -> ln.Forecast:
    sgd, scheduler = case.optimizer(model)
    objective = ln.Objective(model, data, criterion=case.loss)
    options = {"optimizer": sgd, "batch_size": case.batch_size, "scheduler": scheduler}
    return ln.forecast(objective, case.noise, case.quarters, seed=seed, **options)


def accuracy(case: Case, args: argparse.Namespace) -> dict:
    """A case that is refused is run again without the limits, to show what they have prevented."""
    (model, data), runs, is_refused = start_of(case, args), real_runs(case, args), False
    try:
        ahead = forecast_of(case, model, data, args.seed)
    except ln.AssumptionError:
        limits = "MOST_FEEDBACK", "_MOST_JITTER", "_MOST_BENDING", "_MOST_UNSTABLE"
        with patch.multiple(validity, **dict.fromkeys(limits, math.inf)):
            ahead, is_refused = forecast_of(case, model, data, args.seed), True
    mean, traces = runs["points"].mean(0), runs["traces"].mean(0)
    moved = (mean - ahead.points[0]).norm(dim=1)
    return {
        "case": str(case),
        "steps": case.quarters,
        "is_refused": is_refused,
        "forecast": ahead.trace.tolist(),
        "runs": runs["traces"].tolist(),
        "trace_error": (ahead.trace[1:].cpu() / traces.cpu() - 1).tolist(),
        "runs_stderr": (runs["traces"].std(0) / traces / math.sqrt(args.runs)).tolist(),
        "weights_error": ((ahead.points[1:] - mean).norm(dim=1) / moved).tolist(),
        "one_run_error": ((runs["points"] - mean).norm(dim=2).mean(0) / moved).tolist(),
    }


def print_accuracy(rows: list[dict]) -> None:
    def cells(row: dict) -> list[str]:
        pairs = zip(row["weights_error"], row["one_run_error"], strict=True)
        return [
            row["case"],
            f"{row['forecast'][0]:.0f} → {torch.tensor(row['runs'])[:, -1].mean():.0f}",
            ", ".join(f"{100 * error:+.0f}" for error in row["trace_error"]),
            f"{100 * max(row['runs_stderr']):.0f}",
            f"{max(own / single for own, single in pairs):.2f}",
            "refused" if row["is_refused"] else "",
        ]

    header = "Case", "Real trace", "Error at each quarter, %", "± of the runs, %", "Weights", ""
    common.print_table(header, [*map(cells, rows)])


def speed(args: argparse.Namespace) -> list[list]:
    """The run and the forecast take turns, and the best time of each counts."""
    rows = []
    for network in ("demo", "mlp", "cnn"):
        part = Case(network, "fitted", 0.05, 40 if args.quick else _TIMED_STEPS)
        model, data = start_of(part, args)
        for rate, steps in ((0.05, 32_000), (0.01, 100_000), (0.01, 800_000)):
            case = replace(part, rate=rate, steps=40 if args.quick else steps)
            run, ahead = math.inf, math.inf
            for seed in range(1 if args.quick else 3):
                run = min(run, train(part, model, data, seed)[1] * case.steps / part.steps)
                ahead = min(ahead, common.timed(partial(forecast_of, case, model, data, seed))[1])
            rows.append([network, rate, f"{case.steps:,}", run, ahead, run / ahead])
    common.print_table(["Network", "η", "Steps", "Run, s", "Forecast, s", "Speed-up"], rows)
    return rows


def against_the_limit(args: argparse.Namespace) -> list[list]:
    torch.manual_seed(args.seed)
    model, noise = networks.mlp(6, 24, 3), ln.LabelNoise(flip=0.2)
    data = torch.randn(8, 6), torch.arange(8) % 3
    objective, time = ln.Objective(model, data, criterion=F.cross_entropy), 0.1 if args.quick else 4
    objective.load(ln.Manifold(objective.under(noise)).project(rtol=1e-4))
    limit = ln.LimitingDiffusion(objective, noise, batch_size=2).simulate([0, time]).points[0]
    rows = []
    for rate in (0.08, 0.04, 0.02, 0.01, 0.005)[: 2 if args.quick else None]:
        options = {"optimizer": torch.optim.SGD(model.parameters(), rate), "batch_size": 2}
        ahead = ln.forecast(objective, noise, [round(time / rate**2)], seed=args.seed, **options)
        gap = (ahead.points[0] - limit[1]).norm() / (limit[1] - limit[0]).norm()
        rows.append([rate, f"{gap:.1%}"])
    common.print_table(["η", "Gap to the limit"], rows)
    return rows


def memory(args: argparse.Namespace) -> list[list]:
    rows = []
    for side, size in [(28, 4)] if args.quick else [(28, 32), (112, 32)]:
        torch.manual_seed(args.seed)
        model, (x, y) = networks.resnet18().to(args.device), common.images(args, size)
        rows.append([side, size, *_peaks(model, (F.interpolate(x, side), y), args)])
    common.print_table(["Side", "Batch", "Step, MB", "Forecast", "With tr G"], rows)
    return rows


def _peaks(model: nn.Module, batch: tuple, args: argparse.Namespace) -> list[float]:
    """A training step's, and two forecasts' as multiples of it. All include the weights."""
    sgd, noise = torch.optim.SGD(model.parameters(), 1e-4), ln.LabelNoise(flip=0.18)
    optimizer = ln.NoisyOptimizer(sgd, noise, seed=args.seed)

    def step() -> None:
        with optimizer.noisy():
            F.cross_entropy(model(batch[0]), batch[1]).backward()
        optimizer.step()
        optimizer.zero_grad()

    def look_ahead(matrix: str) -> None:
        objective = ln.Objective(model, batch, criterion=F.cross_entropy)
        options = {"batch_size": len(batch[1]), "seed": args.seed, "matrix": matrix}
        ln.forecast(objective, noise, [3], optimizer=sgd, **options)

    weights = sum(p.numel() * p.element_size() for p in model.parameters()) / 1e6
    works = step, partial(look_ahead, "hessian"), partial(look_ahead, "gauss_newton")
    trained, *others = (weights + common.peak_megabytes(work, args.device) for work in works)
    return [trained, *(peak / trained for peak in others)]


def figure_of(rows: list[dict]) -> Figure:
    shown = [row for row in rows if "-fitted-0.05" in row["case"]][:4] or rows[:1]
    figure = Figure(figsize=(3 * max(len(shown), 1), 2.8), layout="constrained")
    for place, row in enumerate(shown):
        ax = figure.add_subplot(1, len(shown), place + 1)
        ax.plot(row["steps"][1:], torch.tensor(row["runs"]).T, ".", color="0.6")
        ax.plot(row["steps"], row["forecast"], marker="_")
        ax.set(title=row["case"].split("-fitted")[0], xlabel="steps", ylim=(0, None))
        ax.locator_params("x", nbins=4)
    if shown:
        figure.axes[0].set_ylabel("trace of the Hessian")
        figure.axes[0].legend(figure.axes[0].lines[-2:], ["real runs", "forecast"])
    return figure


def main() -> None:
    options = common.parser(__doc__)
    common.add_data_options(options)
    parts = {"speed": speed, "limit": against_the_limit, "memory": memory}
    everything = ["accuracy", *parts]
    options.add_argument("--parts", nargs="+", choices=everything, default=everything)
    options.add_argument("--only", nargs="+", default=[""], help="cases with one of these words")
    options.add_argument("--runs", type=int, default=6, help="real runs of each case")
    args = common.parse(options, generated=True, runs=2, only=["cnn-fitted-0.05", "recipe"])
    cases = [case for case in CASES if any(word in str(case) for word in args.only)]
    results = {name: part(args) for name, part in parts.items() if name in args.parts}
    if "accuracy" in args.parts:
        cases = [replace(case, steps=40) for case in cases] if args.quick else cases
        results["accuracy"] = [accuracy(case, args) for case in cases]
        print_accuracy(results["accuracy"])
    common.save(args, "forecast", results, figure_of(results.get("accuracy", [])))


if __name__ == "__main__":
    main()
