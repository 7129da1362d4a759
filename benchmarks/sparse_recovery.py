"""Sparse recovery on the OLM from a large start: which method finds the sparse vector?"""

import common
import torch
from ensembles import descend, olm_loss
from matplotlib import pyplot
from torch import Tensor
from tqdm import tqdm

import labelnoise_torch as ln

# The share of the steps, the learning rate and the noise. Lowering the noise removes its bias.
STAGES = ((2 / 11, 0.001, 8.0), (6 / 11, 0.002, 2.0), (2 / 11, 0.002, 0.5), (1 / 11, 0.002, 0.0))


def main() -> None:
    options = common.parser(__doc__)
    options.add_argument("--seeds", type=int, default=5, help="number of problems")
    options.add_argument("--examples", type=int, default=40, help="n")
    options.add_argument("--dimensions", type=int, default=100, help="d")
    options.add_argument("--sparsity", type=int, default=5, help="non-zero entries")
    options.add_argument("--steps", type=int, default=220_000, help="of each noisy run")
    args = common.parse(options, seeds=2, examples=6, dimensions=10, sparsity=1, steps=440)
    sizes = args.examples, args.dimensions, args.sparsity
    seeds = range(args.seed, args.seed + args.seeds)
    problems = [ln.problems.OLM(*sizes, distribution="rademacher", seed=seed) for seed in seeds]
    truths = torch.stack([problem.truth for problem in problems])
    start = torch.ones(args.seeds, 2 * args.dimensions, dtype=torch.float64)
    schedule = [(round(share * args.steps), lr, std) for share, lr, std in STAGES]
    every, olm = max(args.steps // 55, 1), ln.problems.OLM.weights

    def errors(weights: Tensor) -> list[float]:
        return ((weights - truths).norm(dim=1) / truths.norm(dim=1)).tolist()

    def linearised(x: Tensor) -> Tensor:
        return 2 * torch.sub(*x.chunk(2, -1))

    labels = [(steps, lr, ln.LabelNoise(std)) for steps, lr, std in schedule]
    # At the full level, isotropic noise would push the weights past the stability limit.
    isotropic = [(steps, lr, ln.IsotropicNoise(std / 4)) for steps, lr, std in schedule]
    curves = {}
    for name, stages, weights, full_batch in [
        ("label-noise SGD", labels, olm, False),
        ("isotropic noise", isotropic, olm, False),
        ("gradient descent", [(args.steps // 10, 0.002, None)], olm, True),
        ("linearised model, label noise", labels, linearised, False),
    ]:
        loss = olm_loss(problems, args.seed, weights, full_batch)
        run = descend(start, loss, stages, args.seed, name, every)
        curves[name] = {step: errors(weights(x)) for step, x in run}
    curves["gradient descent"][args.steps] = list(curves["gradient descent"].values())[-1]

    # The flow depends on the noise only through c t = Σ η² δ².
    clock = torch.cat(
        [torch.zeros(1)] + [torch.full((n,), (lr * std) ** 2) for n, lr, std in schedule]
    )
    steps = list(curves["label-noise SGD"])
    times = clock.double().cumsum(0)[steps]
    flows = [
        ln.LimitingDiffusion(problem.objective(), ln.LabelNoise(std=1)).simulate(times).points[0]
        for problem in tqdm(problems, "limiting flow", leave=False)
    ]
    points = torch.stack(flows, 1)
    curves["limiting flow"] = {step: errors(olm(x)) for step, x in zip(steps, points, strict=True)}
    solved = errors(torch.stack([problem.sparse_solution() for problem in problems]))
    curves["linear program"] = {0: solved, args.steps: solved}

    figure, ax = pyplot.subplots(figsize=(8, 4), layout="constrained")
    for name, curve in curves.items():
        values = torch.tensor(list(curve.values())).clamp_min(1e-4)
        ax.plot(list(curve), values.median(1).values, label=name)
        ax.fill_between(list(curve), values.amin(1), values.amax(1), alpha=0.15)
    ax.set(xlabel="step", ylabel="relative error (cut off at 0.0001)", yscale="log")
    ax.set_title(f"n, d, κ = {sizes}: median and range of {args.seeds} seeds")
    figure.legend(loc="outside right center")
    rows = [[name, *(f"{e:.2%}" for e in list(c.values())[-1])] for name, c in curves.items()]
    common.print_table(["relative error", *(f"seed {seed}" for seed in seeds)], rows)
    common.save(args, "sparse_recovery", curves, figure)


if __name__ == "__main__":
    main()
