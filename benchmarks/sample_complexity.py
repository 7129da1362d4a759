"""How many examples sparse recovery needs, and the floor that the kernel regime cannot pass."""

import argparse
import itertools
import math

import common
import numpy as np
from matplotlib import pyplot
from tqdm import tqdm

import labelnoise_torch as ln

DISTRIBUTIONS = ("gaussian", "rademacher")


def problems(
    args: argparse.Namespace, count: int, *sizes: int, distribution: str = "gaussian"
) -> list:
    seeds = range(args.seed, args.seed + count)
    return [ln.problems.OLM(*sizes, distribution=distribution, seed=seed) for seed in seeds]


def error(problem: ln.problems.OLM, weights: object) -> float:
    return ((weights - problem.truth).norm() / problem.truth.norm()).item()


def recovery_curve(args: argparse.Namespace, d: int, sparsity: int, distribution: str) -> dict:
    """By the linear program, whose solution is the end point of the label-noise flow."""
    grid = np.linspace(0.3, 2.1, args.points) * sparsity * math.log(d)
    examples = sorted({min(max(round(n), 1), d - 1) for n in grid})
    rates = []
    for n in examples:
        batch = problems(args, args.trials, n, d, sparsity, distribution=distribution)
        rates.append(float(np.mean([error(p, p.sparse_solution()) < 0.05 for p in batch])))
    rising = np.maximum.accumulate(rates) + 1e-9 * np.arange(len(rates))
    threshold = float(np.interp(0.5, rising, examples))
    sizes = {"d": d, "sparsity": sparsity, "distribution": distribution, "solver": "linear program"}
    return {**sizes, "examples": examples, "recovered": rates, "threshold": threshold}


def solver_errors(args: argparse.Namespace, n: int, d: int, sparsity: int) -> dict[str, float]:
    """Mean squared relative errors, with the general solver doing the work."""
    found: dict[str, list[float]] = {"limiting flow": [], "linear program": [], "linearised": []}
    for problem in problems(args, args.flow_trials, n, d, sparsity):
        diffusion = ln.LimitingDiffusion(problem.objective(), ln.LabelNoise(std=1))
        end = diffusion.simulate([args.flow_time], rtol=1e-3).points[0, 0]
        found["limiting flow"].append(error(problem, problem.weights(end)))
        found["linear program"].append(error(problem, problem.sparse_solution()))
        model = problem.model(linearised=True)
        objective = problem.objective(model)
        objective.load(ln.Manifold(objective).project(rtol=1e-4))
        found["linearised"].append(error(problem, model.weights()))
    return {name: float(np.mean(np.square(errors))) for name, errors in found.items()}


def main() -> None:
    options = common.parser(__doc__)
    options.add_argument("--dimensions", type=int, nargs="+", default=[50, 150, 450], help="d")
    options.add_argument("--sparsities", type=int, nargs="+", default=[2, 4, 8], help="κ")
    options.add_argument("--trials", type=int, default=25, help="problems for each point")
    options.add_argument("--points", type=int, default=10, help="values of n on a curve")
    options.add_argument("--flow-trials", type=int, default=8, help="problems for each flow point")
    options.add_argument("--flow-time", type=float, default=6.0, help="slow time of a flow")
    args = common.parse(
        options,
        dimensions=[10],
        sparsities=[1, 2],
        trials=2,
        points=3,
        flow_trials=1,
        flow_time=0.2,
    )
    cases = list(itertools.product(args.dimensions, args.sparsities, DISTRIBUTIONS))
    curves = [recovery_curve(args, *case) for case in tqdm(cases, "linear programs", leave=False)]
    d, sparsity = args.dimensions[0], args.sparsities[len(args.sparsities) // 2]
    examples = [round(share * d) for share in np.linspace(0.1, 0.9, args.points // 2 + 1)]
    flows = {n: solver_errors(args, n, d, sparsity) for n in tqdm(examples, "flows", leave=False)}

    figure, (rates, thresholds, kernel) = pyplot.subplots(
        1, 3, figsize=(13, 3.8), layout="constrained"
    )
    slopes = {}
    for distribution, colour in zip(DISTRIBUTIONS, ("C0", "C1"), strict=True):
        own = [curve for curve in curves if curve["distribution"] == distribution]
        scales = np.array([curve["sparsity"] * math.log(curve["d"]) for curve in own])
        needed = np.array([curve["threshold"] for curve in own])
        for curve, scale in zip(own, scales, strict=True):
            rates.plot(np.array(curve["examples"]) / scale, curve["recovered"], colour, alpha=0.5)
        slope = scales @ needed / (scales @ scales)
        slopes[distribution] = slope, (needed / scales).min(), (needed / scales).max()
        thresholds.plot(
            scales, needed, "o", color=colour, label=f"{distribution}: {slope:.2f} κ ln d"
        )
        thresholds.plot([0, scales.max()], [0, slope * scales.max()], colour, linewidth=1)
    rates.set(xlabel="n / (κ ln d)", ylabel="share recovered", title="Linear program, each d and κ")
    thresholds.set(xlabel="κ ln d", ylabel="n for 50% recovery", title="Linear program: threshold")
    styles = {"limiting flow": "o-", "linear program": "x--", "linearised": "s"}
    for name, style in styles.items():
        kernel.plot(examples, [flows[n][name] for n in examples], style, label=name)
    kernel.plot(examples, [1 - n / d for n in examples], "k:", label="1 − n/d")
    kernel.set(xlabel="n", ylabel="squared relative error", title=f"d = {d}, κ = {sparsity}")
    thresholds.legend()
    kernel.legend()
    common.print_table(
        ["data", "threshold / (κ ln d)", "least", "most"], [[k, *v] for k, v in slopes.items()]
    )
    common.print_table(
        ["n", *styles, "1 − n/d"], [[n, *flows[n].values(), 1 - n / d] for n in examples]
    )
    common.save(
        args, "sample_complexity", {"curves": curves, "flows": flows, "slopes": slopes}, figure
    )


if __name__ == "__main__":
    main()
