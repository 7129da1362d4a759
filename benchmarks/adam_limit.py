"""The limit of Adam against real AdamW: the mean of many small runs, and a network of real size."""

import argparse
from functools import partial
from unittest import mock

import common
import torch
import torch.nn.functional as F
from limit import fitted_network
from matplotlib import pyplot
from torch import Tensor, nn
from tqdm import trange

import labelnoise_torch as ln
from labelnoise_torch.diffusion.label_noise import LabelSkew

WIDTH = 6
# The loss, the learning rate, β₂, the weight decay and the batch size.
SETTINGS = [
    ("squared error", 0.005, 0.999, 0, 4),
    ("squared error", 0.005, 0.99, 0, 4),
    ("squared error", 0.005, 0.99, 0.002, 4),
    ("cross-entropy", 0.005, 0.999, 0, 4),
    ("cross-entropy", 0.005, 0.99, 0, 4),
    ("cross-entropy", 0.0025, 0.995, 0, 4),
    ("cross-entropy", 0.005, 0.99, 0, 1),
    ("cross-entropy", 0.0025, 0.995, 0, 1),
]


def small_problem(loss: str, seed: int) -> tuple:
    """A tanh network without biases on four examples, at a minimiser."""
    torch.manual_seed(seed)
    outputs, inputs = 1 if loss == "squared error" else 3, torch.randn(4, 3).double()
    layers = nn.Linear(3, WIDTH, bias=False), nn.Tanh(), nn.Linear(WIDTH, outputs, bias=False)
    model = nn.Sequential(*layers).double()
    for parameter in model.parameters():  # far from zero, so that no unit dies in this time
        parameter.data = parameter.sign() * (0.6 + 0.6 * torch.rand_like(parameter))
    criterion, noise, targets = F.mse_loss, ln.LabelNoise(std=0.7), model(inputs).detach()
    if loss == "cross-entropy":
        criterion, noise, targets = F.cross_entropy, ln.LabelNoise(flip=0.2), torch.arange(4) % 3
    objective = ln.Objective(model, (inputs, targets), criterion=criterion).under(noise)
    objective.load(ln.Manifold(objective).project(rtol=1e-4))
    return model, (inputs, targets), criterion, noise, objective


def mean_of_runs(problem: tuple, settings: dict, size: int, args: argparse.Namespace) -> tuple:
    """Adam treats every entry on its own, so one tensor holds all the runs."""
    _, (inputs, targets), criterion, noise, objective = problem
    points = objective.point().repeat(args.runs, 1).requires_grad_()
    optimizer = ln.NoisyOptimizer(torch.optim.AdamW([points], **settings), noise, seed=0)
    for _ in trange(round(args.time / settings["lr"] ** 2), desc="AdamW", leave=False):
        is_full = size == len(inputs)
        rows = torch.arange(size) if is_full else torch.randint(len(inputs), (args.runs, size))
        rows = rows.expand(args.runs, -1)
        first, second = points.tensor_split([3 * WIDTH], 1)
        hidden = (inputs[rows] @ first.unflatten(1, (WIDTH, 3)).mT).tanh()
        outputs = hidden @ second.unflatten(1, (-1, WIDTH)).mT
        optimizer.zero_grad()
        with optimizer.noisy():
            loss = args.runs * criterion(outputs.flatten(0, 1), targets[rows].flatten(0, 1))
        loss.backward()
        optimizer.step()
    points = points.detach()
    return points.mean(0), (points.var(0).sum() / args.runs).sqrt().item()


def against_real_runs(args: argparse.Namespace) -> list:
    rows = []
    for loss, rate, memory, decay, size in SETTINGS[:: args.stride]:
        settings, errors = {"lr": rate, "betas": (0.9, memory), "weight_decay": decay}, []
        for seed in range(args.seed, args.seed + args.networks):
            model, _, _, noise, objective = problem = small_problem(loss, seed)
            optimizer = torch.optim.AdamW(model.parameters(), **settings)
            limit = ln.LimitingDiffusion(objective, noise, batch_size=size, optimizer=optimizer)
            mean, stderr = mean_of_runs(problem, settings, size, args)
            # The runs jitter about the manifold, so their mean is taken back to it.
            mean = limit.simulate([0], mean, rtol=1e-3).points[0, 0]
            end = limit.simulate([args.time], rtol=1e-3).points[0, 0]
            with mock.patch.object(LabelSkew, "__len__", lambda _: 0):
                unskewed = limit.simulate([args.time], rtol=1e-3).points[0, 0]
            moved = (end - objective.point()).norm().item()
            gaps = (mean - end).norm().item(), (mean - unskewed).norm().item(), stderr
            errors.append([100 * gap / moved for gap in gaps])
        columns = [", ".join(f"{e:.1f}" for e in each) for each in zip(*errors, strict=True)]
        rows.append([loss, rate, memory, decay, size, *columns])
    header = ["", "η", "β₂", "decay", "batch", "error, %", "without skewness", "standard error"]
    common.print_table(header, rows)
    return rows


def real_size(args: argparse.Namespace) -> dict:
    model, data, objective, noise, fitted = fitted_network(args)
    start, size, times = fitted(args.fitting), 16, torch.linspace(0, args.network_time, 5).tolist()

    def adamw() -> torch.optim.AdamW:
        return torch.optim.AdamW(model.parameters(), args.rate, weight_decay=0)

    def root_diagonal(x: Tensor) -> float:
        diagonal = ln.hessian_diagonal(objective, x, matrix="gauss_newton", seed=0).value
        return diagonal.clamp_min(0).sqrt().sum().item()

    limit = ln.LimitingDiffusion(objective, noise, batch_size=size, optimizer=adamw())
    path, seconds = common.timed(partial(limit.simulate, times, start, rtol=0.01, seed=0))
    results = {"limit": (seconds, [root_diagonal(x) for x in path.points[0]])}
    objective.load(start)
    optimizer, seconds, roots = ln.NoisyOptimizer(adamw(), noise, seed=0), 0.0, []

    def train(steps: int) -> None:
        for rows in torch.randint(len(data[0]), (steps, size), device=start.device):
            optimizer.zero_grad()
            with optimizer.noisy():
                loss = F.cross_entropy(model(data[0][rows]), data[1][rows])
            loss.backward()
            optimizer.step()

    for time in times:
        seconds += common.timed(partial(train, round(times[1] / args.rate**2) * bool(time)))[1]
        roots.append(root_diagonal(fitted(args.fitting // 8)))
    results["AdamW, returned"] = seconds, roots
    rows = [[name, seconds, *values] for name, (seconds, values) in results.items()]
    common.print_table(["Σ √Gᵢᵢ", "seconds", *(f"t={t:.3g}" for t in times)], rows)
    if path.stderr is not None:
        share = path.stderr[-1] / (path.points[0, -1] - path.points[0, 0]).norm()
        print(f"\nThe error from sampling is {share:.1%} of the distance moved.")
    return {"times": times, "runs": results}


def main() -> None:
    options = common.parser(__doc__)
    common.add_data_options(options)
    parts = {"small": against_real_runs, "network": real_size}
    options.add_argument(
        "--parts", nargs="+", default=list(parts), choices=list(parts), help="to run"
    )
    options.add_argument("--time", type=float, default=0.15, help="slow time of the small runs")
    options.add_argument("--runs", type=int, default=512, help="for each mean")
    options.add_argument("--networks", type=int, default=2, help="small ones, for each setting")
    options.add_argument("--stride", type=int, default=1, help="take every so-manyth setting")
    options.add_argument("--hidden", type=int, default=128, help="width of the large network")
    options.add_argument("--examples", type=int, default=256, help="images for the large network")
    options.add_argument("--fitting", type=int, default=1000, help="its LBFGS iterations")
    options.add_argument("--network-time", type=float, default=2e-4, help="its slow time")
    options.add_argument("--rate", type=float, default=1e-4, help="of its AdamW")
    quick = {"time": 0.001, "runs": 4, "networks": 1, "stride": 4, "network_time": 1e-6}
    args = common.parse(options, generated=True, hidden=10, examples=3, fitting=300, **quick)
    results = {name: parts[name](args) for name in parts if name in args.parts}
    figure, axes = pyplot.subplots(figsize=(5, 3.6), layout="constrained")
    for name, (_, values) in results.get("network", {}).get("runs", {}).items():
        axes.plot(results["network"]["times"], values, "-" if name == "limit" else "o", label=name)
        axes.legend()
    axes.set(xlabel="slow time", ylabel="Σ √Gᵢᵢ")
    common.save(args, "adam_limit", results, figure)


if __name__ == "__main__":
    main()
