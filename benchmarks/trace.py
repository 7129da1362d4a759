"""The wall time to a 1% standard error on the Hessian trace, for us and for other tools."""

import argparse
import math
import statistics
import warnings
from contextlib import nullcontext
from functools import partial
from unittest import mock

import common
import networks
import torch
import torch.nn.functional as F
import trace_cases
import trace_large
from matplotlib import pyplot
from torch.nn.attention import SDPBackend, sdpa_kernel
from tqdm import tqdm
from trace_cases import Case
from trace_large import TARGET
from trace_methods import BACKPACK, METHODS, OURS, PLAIN, Method, Run

import labelnoise_torch as ln
from labelnoise_torch.curvature import quick_trace

# The error of a sketch need not fall as 1 / budget. Where the race is close, it gets the time to
# come near the target, so that little is left to that law.
_SECONDS, _LONGER = 6.0, {"vit": 40.0, "gpt2": 40.0}


def for_model(name: str, args: argparse.Namespace) -> argparse.Namespace:
    seconds = _LONGER.get(name, _SECONDS) if args.seconds is None else args.seconds
    return argparse.Namespace(**vars(args) | {"seconds": seconds})


def repeat(run: Run, budget: int, case: Case, seconds: float, least: int) -> dict:
    """Errors against the reference, over as many runs as the time allows."""
    errors, times = [], []
    while len(times) < least or (sum(times) < seconds and len(times) < 300):
        value, elapsed = common.timed(partial(run, budget))
        errors.append(value / case.trace - 1)
        times.append(elapsed)
    bias, scatter = statistics.fmean(errors), statistics.stdev(errors)
    doubt = math.hypot(scatter / len(errors) ** 0.5, case.trace_stderr / case.trace)
    return {
        "budget": budget,
        "runs": len(errors),
        "seconds": statistics.median(times),
        "error": math.hypot(*errors) / len(errors) ** 0.5,
        "bias": bias if abs(bias) > max(4 * doubt, TARGET) and len(errors) >= 8 else None,
    }


def time_to_target(method: Method, case: Case, args: argparse.Namespace) -> dict:
    def set_up() -> Run:
        return method.set_up(case.model, case.batches[0])

    first = {"exact": 0, "fixed": 0, "average": 1, "sketch": 6}[method.law]
    set_up()(first)
    run, setting_up = common.timed(set_up)
    if method.law == "sketch":
        rungs = [repeat(run, first, case, args.seconds / 8, args.runs // 4)]
        while rungs[-1]["error"] > TARGET and rungs[-1]["seconds"] < args.seconds / 4:
            rung = partial(repeat, run, 2 * rungs[-1]["budget"], case, args.seconds / 4)
            rungs.append(rung(args.runs // 4))
            if rungs[-1]["error"] <= TARGET:  # so few runs can agree by luck
                rungs[-1] = rung(args.runs // 4)
        # The error of a sketch falls like 1 / budget. Two rungs steady the estimate.
        last = rungs[-1]
        factor = statistics.geometric_mean(r["error"] * r["budget"] for r in rungs[-2:])
        factor /= TARGET * last["budget"]
        if last["error"] <= TARGET:
            factor = min(max(factor, 0.5), 1) if len(rungs) > 1 else 1
    else:
        # A tool that rebuilds its graph at every call may share it among the products of one.
        budget = first * (4 if case_is_light(run, first, args) else 1)
        rungs = [repeat(run, budget, case, args.seconds, 3 if method.law == "exact" else args.runs)]
        last = rungs[0]
        factor = (last["error"] / TARGET) ** 2 if first else max((last["error"] / TARGET) ** 2, 1)
    memory_budget = last["budget"] if method.law != "sketch" else min(last["budget"], 24)
    return {
        "seconds": setting_up + factor * last["seconds"],
        "extrapolated": factor > 1,
        "megabytes": common.peak_megabytes(lambda: set_up()(memory_budget), args.device),
        "bias": last["bias"],
        "rungs": rungs,
    }


def case_is_light(run: Run, budget: int, args: argparse.Namespace) -> bool:
    return bool(budget) and common.timed(partial(run, budget))[1] * 8 * args.runs < args.seconds


def compare(name: str, case: Case, args: argparse.Namespace) -> dict:
    (x, y), parameters = case.batches[0], list(case.model.parameters())

    def gradient() -> None:
        torch.autograd.grad(F.cross_entropy(case.model(x), y), parameters)

    results: dict = {
        "parameters": sum(p.numel() for p in parameters),
        "examples": len(x),
        "reference": (case.trace, case.trace_stderr),
        "gradient_seconds": statistics.median(common.timed(gradient)[1] for _ in range(9)),
        "methods": {},
    }
    for label, method in tqdm(METHODS.items(), name, leave=False):
        # Fused attention has no second derivative, and only we turn it off unasked.
        with nullcontext() if label == OURS else sdpa_kernel(SDPBackend.MATH):
            try:
                results["methods"][label] = time_to_target(method, case, args)
            except Exception as error:
                if label == OURS:
                    raise
                results["methods"][label] = {"failure": f"{type(error).__name__}: {error}"[:200]}
    return results


def data_scaling(case: Case, args: argparse.Namespace) -> dict:
    return {
        count: cost(ln.Objective(case.model, case.batches[:count], criterion=F.cross_entropy), args)
        for count in (1, 10)
    }


def cost(objective: ln.Objective, args: argparse.Namespace) -> dict:
    work = partial(ln.hessian_trace, objective)
    seconds = statistics.median(common.timed(work)[1] for _ in range(5))
    return {"seconds": seconds, "megabytes": common.peak_megabytes(work, args.device)}


def stratification(case: Case) -> dict:
    """The median time with the hard examples probed apart, and without. The two take turns."""
    objective = ln.Objective(case.model, case.batches[:1], criterion=F.cross_entropy)
    times: dict[str, list[float]] = {"with": [], "without": []}
    for seed in range(7):
        work = partial(ln.hessian_trace, objective, seed=seed)
        times["with"].append(common.timed(work)[1])
        with mock.patch.object(quick_trace, "worthwhile_plan", return_value=None):
            times["without"].append(common.timed(work)[1])
    return {key: statistics.median(values) for key, values in times.items()}


def parameter_scaling(args: argparse.Namespace) -> dict:
    batch, costs = common.images(args, args.examples), {}
    for width in args.widths:
        model = networks.mlp(784, width, width, 10).to(args.device)
        size = sum(p.numel() for p in model.parameters())
        costs[size] = cost(ln.Objective(model, batch, criterion=F.cross_entropy), args)
    return costs


def usable_seconds(entry: dict) -> float:
    return math.inf if "failure" in entry or entry["bias"] else entry["seconds"]


def describe(entry: dict) -> str:
    if "failure" in entry:
        return "fails"
    if entry["bias"]:
        return f"biased by {entry['bias']:+.1%}"
    return f"{'~' * entry['extrapolated']}{entry['seconds']:.3g} s, {entry['megabytes']:.0f} MB"


def report(results: dict) -> None:
    cases = results["models"]
    rows = [[label, *(describe(c["methods"][label]) for c in cases.values())] for label in METHODS]
    figures = {}
    for case in cases.values():
        seconds = {label: usable_seconds(entry) for label, entry in case["methods"].items()}
        best = min(seconds[label] for label, method in METHODS.items() if method.is_peer)
        for label, value in {
            "our error against the reference, %": 100 * case["methods"][OURS]["rungs"][0]["error"],
            "our time in gradients": seconds[OURS] / case["gradient_seconds"],
            "speed-up over the best estimator": best / seconds[OURS],
            "speed-up over the best peer": min(best, seconds[BACKPACK]) / seconds[OURS],
            "speed-up over plain Hutchinson": seconds[PLAIN] / seconds[OURS],
            "speed-up over BackPACK": seconds[BACKPACK] / seconds[OURS],
        }.items():
            figures.setdefault(label, []).append(value)
    common.print_table(["", *cases], rows + [[label, *values] for label, values in figures.items()])
    labels = "speed-up over the best peer", "speed-up over the best estimator"
    results["geometric_means"] = {key: statistics.geometric_mean(figures[key]) for key in labels}
    common.print_table(["geometric mean", ""], list(results["geometric_means"].items()))


def report_scaling(results: dict) -> None:
    rows = [
        [name, *(costs[10][key] / costs[1][key] for key in ("seconds", "megabytes"))]
        for name, costs in results["data_scaling"].items()
    ]
    common.print_table(["at ten times the data", "time", "memory"], rows)
    rows = [[f"{size:,}", *cost.values()] for size, cost in results["parameter_scaling"].items()]
    common.print_table(["parameters", "seconds", "MB"], rows)


def plot(cases: dict) -> pyplot.Figure:
    figure, axes = pyplot.subplots(
        1,
        len(cases),
        figsize=(2 + 2.3 * len(cases), 3.4),
        sharex=True,
        sharey=True,
        squeeze=False,
        layout="constrained",
    )
    for ax, (name, case) in zip(axes[0], cases.items(), strict=True):
        for place, (label, entry) in enumerate(case["methods"].items()):
            if math.isinf(usable_seconds(entry)):
                ax.text(
                    0.03, place, describe(entry), va="center", transform=ax.get_yaxis_transform()
                )
            else:
                ax.barh(place, entry["seconds"], color="C1" if label == OURS else "C0")
        ax.set(xscale="log", title=name, xlabel="seconds to 1%", ylim=(len(METHODS) - 0.5, -0.5))
        ax.set_yticks(range(len(METHODS)), METHODS)
    return figure


def plot_scaling(results: dict) -> pyplot.Figure:
    figure, ax = pyplot.subplots(figsize=(5, 3.4), layout="constrained")
    for name, costs in results["data_scaling"].items():
        ax.loglog(list(costs), [cost["seconds"] for cost in costs.values()], "o-", label=name)
    ax.set(xlabel="batches", ylabel="seconds to 1%")
    ax.legend()
    return figure


def main() -> None:
    options = common.parser(__doc__)
    common.add_data_options(options)
    names = [*trace_cases.MODELS, *trace_large.MODELS]
    options.add_argument("--models", nargs="+", choices=names, help="if not all for the device")
    parts = ["speed", "scaling"]
    options.add_argument("--parts", nargs="+", default=parts, choices=parts, help="what to measure")
    options.add_argument("--examples", type=int, default=256, help="images in the measured batch")
    options.add_argument(
        "--seconds", type=float, help="rough time for each method, if not by model"
    )
    options.add_argument(
        "--runs", type=int, default=20, help="fewest runs (a quarter for sketches)"
    )
    options.add_argument("--large-runs", type=int, default=5, help="on a model without peers")
    options.add_argument("--widths", type=int, nargs="+", default=[256, 1024, 4096], help="of MLPs")
    quick = {"examples": 8, "seconds": 0.0, "runs": 8, "large_runs": 2, "widths": [8]}
    args = common.parse(options, models=["cnn", "batch-norm-cnn"], generated=True, **quick)
    models = args.models or [
        n for n in names if args.device != "cpu" or n not in trace_large.ON_A_GPU
    ]
    warnings.simplefilter("ignore")
    torch.backends.cudnn.allow_tf32 = False
    results: dict = {"models": {}, "data_scaling": {}, "stratification": {}, "large": {}}
    for name in filter(trace_cases.MODELS.__contains__, models):
        case = trace_cases.load(name, args)
        if "speed" in args.parts:
            found = results["models"][name] = compare(name, case, for_model(name, args))
            print(name, {label: describe(e) for label, e in found["methods"].items()}, flush=True)
        if "scaling" in args.parts:
            results["data_scaling"][name] = data_scaling(case, args)
            found = results["stratification"][name] = stratification(case)
            print(name, "seconds, with strata and without:", found, flush=True)
    for name in filter(trace_large.MODELS.__contains__, models) if "speed" in args.parts else ():
        results["large"][name] = trace_large.measure(name, for_model(name, args))
    if results["models"]:
        report(results)
    if results["large"]:
        trace_large.report(results["large"])
    if "scaling" in args.parts:
        results["parameter_scaling"] = parameter_scaling(args)
        report_scaling(results)
    if results["models"]:
        figure = plot(results["models"])
    else:
        figure = trace_large.plot(results["large"]) if results["large"] else plot_scaling(results)
    common.save(args, "trace", results, figure)


if __name__ == "__main__":
    main()
