"""How fast real SGD approaches the limit as the learning rate falls."""

import argparse
import math

import common
import numpy as np
import torch
from ensembles import final, olm_loss
from matplotlib import pyplot
from scipy.stats import wasserstein_distance
from torch import Tensor, vmap

import labelnoise_torch as ln


def rates(first: float, args: argparse.Namespace) -> list[float]:
    return [first / 2**halvings for halvings in range(args.rates)]


def angles(points: Tensor) -> Tensor:
    return points[..., 1].atan2(points[..., 0])


def label_noise(args: argparse.Namespace) -> dict:
    """The ensemble's mean after projection, against the flow, over the distance that it moved."""
    problem, time = ln.problems.OLM(5, 10, 2, seed=args.seed), 0.1 * args.time
    diffusion = ln.LimitingDiffusion(problem.objective(), ln.LabelNoise(std=1))
    start, end = diffusion.simulate([0, time]).points[0]
    runs, errors = args.runs // 10, {}
    for lr in rates(0.012, args):
        stages = [(round(time / lr**2), lr, ln.LabelNoise(std=1))]
        loss = olm_loss([problem] * runs, args.seed)
        points = final(start.repeat(runs, 1), loss, stages, args.seed, f"label noise, η={lr}")
        points = torch.stack([problem.project(point) for point in points])
        errors[lr] = ((points.mean(0) - end).norm() / (end - start).norm()).item()
    floor = (points.var(0).sum() / runs).sqrt() / (end - start).norm()
    return {"errors": errors, "floor": floor.item()}


def circle_sgd(args: argparse.Namespace, lr: float, time: float, runs: int) -> Tensor:
    circle = ln.problems.Circle()
    start = torch.tensor([0.0, 1.0], dtype=torch.float64).repeat(runs, 1)
    stages = [(round(time / lr**2), lr, ln.IsotropicNoise(1))]
    return final(start, lambda x: vmap(circle.loss)(x).sum(), stages, args.seed, f"circle, η={lr}")


def isotropic_noise(args: argparse.Namespace) -> dict:
    """The Wasserstein distance between the ensembles, in the first coordinate, as SGD leaves it."""
    diffusion = ln.LimitingDiffusion(ln.problems.Circle().objective(), ln.IsotropicNoise(1))
    start = torch.tensor([0.0, 1.0], dtype=torch.float64)
    limit = diffusion.simulate([args.time], start, paths=2 * args.runs, seed=args.seed).points[
        :, 0, 0
    ]
    errors = {
        lr: wasserstein_distance(
            circle_sgd(args, lr, args.time, args.runs)[:, 0].numpy(), limit.numpy()
        )
        for lr in rates(0.1, args)
    }
    return {"errors": errors, "floor": wasserstein_distance(*limit.view(2, -1).numpy())}


def motor(args: argparse.Namespace) -> dict:
    """Each run's angle against that of the flow."""
    problem, runs, time = ln.problems.Motor(4), max(args.runs // 100, 2), 2 * args.time
    flow = ln.LimitingDiffusion(problem.objective(), problem.noise).simulate([time]).points[0, 0]
    blocks = torch.zeros(runs, 6, runs, 4, dtype=torch.float64)

    def factor(x: Tensor) -> Tensor:
        blocks.diagonal(0, 0, 2).copy_(vmap(problem.noise.factor, out_dims=2)(x.view(runs, 6)))
        return blocks.view(6 * runs, 4 * runs)

    errors, start = {}, problem.objective().point().repeat(runs, 1)
    for lr in rates(0.16, args):
        stages = [(round(time / lr**2), lr, ln.CovarianceNoise(factor))]
        points = final(
            start, lambda x: vmap(problem.loss)(x).sum(), stages, args.seed, f"motor, η={lr}"
        )
        errors[lr] = (angles(points) - angles(flow)).square().mean().sqrt().item()
    return {"errors": errors, "floor": 0.0, "mean rate": angles(points).mean().item() / time}


def main() -> None:
    options = common.parser(__doc__)
    options.add_argument(
        "--runs", type=int, default=10_000, help="a tenth for the OLM, 1% for the motor"
    )
    options.add_argument("--rates", type=int, default=4, help="learning rates, each half the last")
    options.add_argument("--time", type=float, default=1.0, help="scales the slow time")
    args = common.parse(options, runs=40, rates=2, time=0.05)
    results = {
        "label noise: error of the mean": label_noise(args),
        "isotropic noise: Wasserstein": isotropic_noise(args),
        "motor: RMS error of the angle": motor(args),
    }
    figure, axes = pyplot.subplots(1, 4, figsize=(14, 3.4), layout="constrained")
    rows = []
    for ax, (name, result) in zip(axes, results.items(), strict=False):
        lrs, errors = np.array(list(result["errors"].items())).T
        result["order"], offset = np.polyfit(np.log(lrs), np.log(errors), 1)
        ax.loglog(lrs, errors, "o")
        ax.loglog(
            lrs, np.exp(offset) * lrs ** result["order"], label=f"order {result['order']:.2f}"
        )
        if result["floor"]:
            ax.axhline(result["floor"], color="0.5", linestyle=":", label="sampling error")
        ax.set(title=name, xlabel="η")
        ax.set_xticks(lrs, [f"{lr:g}" for lr in lrs])
        ax.set_xticks([], minor=True)
        ax.legend()
        rows.append([name, lrs[0], *errors, result["floor"], result["order"]])

    grid, means = torch.linspace(-math.pi, math.pi, 200), {}
    for lr in rates(0.08, args):
        settled = angles(circle_sgd(args, lr, 10 * args.time, args.runs // 4))
        means[lr] = settled.cos().mean().item(), settled.cos().std().item() / len(settled) ** 0.5
    axes[3].hist(settled.numpy(), 24, density=True, alpha=0.5, label=f"SGD, η = {lr}")
    axes[3].plot(grid, ln.problems.Circle().stationary_density(grid), label="limit")
    axes[3].set(title="circle: stationary density", xlabel="angle")
    axes[3].legend()
    halvings = [f"η / {2**k}" for k in range(args.rates)]
    common.print_table(["", "η", *halvings, "sampling error", "order"], rows)
    header = ["η", "stationary mean of x₁ (the limit: −0.268)", "standard error"]
    common.print_table(header, [[lr, *mean] for lr, mean in means.items()])
    print(
        f"\nMotor's mean rate: {results['motor: RMS error of the angle']['mean rate']:.3f} of 0.5"
    )
    common.save(args, "convergence", {**results, "stationary mean": means}, figure)


if __name__ == "__main__":
    main()
