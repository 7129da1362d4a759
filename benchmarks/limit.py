"""The limit against real SGD: time to an accuracy, cost by size, and a network of real size."""

import argparse
import copy
import resource
import statistics
import sys
from collections.abc import Iterator
from functools import partial

import common
import networks
import torch
import torch.nn.functional as F
from matplotlib import pyplot
from torch import Tensor, nn
from tqdm import trange

import labelnoise_torch as ln

UNIT_NOISE = ln.LabelNoise(std=1)  # with half the squared error and batches of 1, c = 1


def half_squared_error(output: Tensor, target: Tensor) -> Tensor:
    return F.mse_loss(output, target) / 2


def sgd(
    model: nn.Module,
    data: tuple,
    criterion: object,
    noise: object,
    lr: float,
    size: int,
    times: list,
) -> Iterator[None]:
    """Trains the model in place, and pauses at each of the slow times."""
    optimizer = ln.NoisyOptimizer(torch.optim.SGD(model.parameters(), lr=lr), noise, seed=0)
    (x, y), done = data, 0
    for time in times:
        steps = round(time / lr**2) - done
        batches = torch.randint(len(x), (steps, size), device=x.device)
        for step in trange(steps, desc=f"SGD, η={lr}", leave=False, mininterval=1):
            optimizer.zero_grad()
            with optimizer.noisy():
                loss = criterion(model(x[batches[step]]), y[batches[step]])
            loss.backward()
            optimizer.step()
        done += steps
        yield


def fit(model: nn.Module, loss: object, iterations: int) -> None:
    optimizer = torch.optim.LBFGS(
        model.parameters(), 1, iterations, None, 0, 0, 30, line_search_fn="strong_wolfe"
    )

    def closure() -> Tensor:
        optimizer.zero_grad()
        value = loss()
        value.backward()
        return value

    optimizer.step(closure)


def regression(inputs: int, width: int, examples: int, seed: int) -> tuple:
    torch.manual_seed(seed)
    model = networks.mlp(inputs, width, 1).double()
    data = torch.randn(examples, inputs).double(), torch.randn(examples, 1).double()
    fit(model, lambda: half_squared_error(model(data[0]), data[1]), 400)
    objective = ln.Objective(model, data, criterion=half_squared_error)
    objective.load(ln.Manifold(objective).project(rtol=1e-3))
    return model, data, objective


def time_to_accuracy(args: argparse.Namespace) -> dict:
    model, data, objective = regression(16, 64, 32, args.seed)
    start, diffusion = objective.point(), ln.LimitingDiffusion(objective, UNIT_NOISE)
    truth = diffusion.simulate([args.time], rtol=1e-8).points[0, 0]

    def error(point: Tensor) -> float:
        return ((point - truth).norm() / (truth - start).norm()).item()

    results: dict = {"limit": {}, "SGD": {}}
    for rtol in (5e-2, 1e-2, 1e-3, 1e-5):
        runs = [common.timed(partial(diffusion.simulate, [args.time], rtol=rtol)) for _ in range(7)]
        results["limit"][rtol] = (
            statistics.median(s for _, s in runs),
            error(runs[0][0].points[0, 0]),
        )
    for lr in (0.02, 0.01, 0.005):
        objective.load(start)
        run = sgd(model, data, half_squared_error, UNIT_NOISE, lr, 1, [args.time])
        seconds = common.timed(partial(next, run))[1]
        results["SGD"][lr] = seconds, error(ln.Manifold(objective).project(rtol=1e-4))
    rows = [[f"limit, rtol={key:g}", *value] for key, value in results["limit"].items()]
    rows += [[f"SGD, η={key:g}", *value] for key, value in results["SGD"].items()]
    slowest = results["SGD"][0.005][0]
    common.print_table(
        ["", "seconds", "error", "speed-up"], [[*row, slowest / row[1]] for row in rows]
    )
    return results


def cost_by_size(args: argparse.Namespace) -> list:
    sizes = [(width, args.counts[0]) for width in args.widths]
    rows = []
    for width, examples in sizes + [(args.widths[1], count) for count in args.counts[1:]]:
        objective = regression(64, width, examples, args.seed)[2]
        work = ln.LimitingDiffusion(objective, UNIT_NOISE).drift
        seconds = statistics.median(common.timed(work)[1] for _ in range(3))
        rows.append([len(objective.point()), examples, seconds])
    common.print_table(["parameters", "examples", "seconds for one drift, from cold"], rows)
    return rows


def fitted_network(args: argparse.Namespace) -> tuple:
    torch.manual_seed(args.seed)
    model, data = (
        networks.mlp(784, args.hidden, 10).to(args.device),
        common.images(args, args.examples),
    )
    model[1].weight.data *= 3
    noise = ln.LabelNoise(flip=0.18)

    def fitted(iterations: int) -> Tensor:
        """The weights at a minimiser near the model's."""
        twin, x = copy.deepcopy(model).double(), data[0].double()
        fit(twin, lambda: F.cross_entropy(twin(x), data[1], label_smoothing=0.2), iterations)
        return nn.utils.parameters_to_vector(twin.parameters()).detach().float()

    objective = ln.Objective(model, data, criterion=F.cross_entropy).under(noise)
    return model, data, objective, noise, fitted


def real_size(args: argparse.Namespace) -> dict:
    model, data, objective, noise, fitted = fitted_network(args)
    start, size, times = fitted(args.fitting), 16, torch.linspace(0, args.network_time, 5).tolist()

    def trace(x: Tensor | None = None) -> float:
        return ln.hessian_trace(objective, x, rtol=0.002, seed=0).value

    diffusion = ln.LimitingDiffusion(objective, noise, batch_size=size)
    path, seconds = common.timed(
        partial(diffusion.simulate, times, start, rtol=0.01, observe=trace)
    )
    # Linux counts kilobytes and macOS bytes.
    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / (
        1e9 if sys.platform == "darwin" else 1e6
    )
    predicted = path.points[0].tolist()
    results = {"times": times, "gigabytes": peak, "runs": {"limit": (seconds, predicted)}}
    starting = common.timed(partial(diffusion.simulate, [0], start, rtol=0.01))[1]
    print(f"\nOf the limit's time, {starting:.2g} s go on its checks and on finding its start.")
    for lr in args.rates:
        objective.load(start)
        run = sgd(model, data, F.cross_entropy, noise, lr, size, times)
        # The iterate jitters about the manifold, so its trace is also taken back on it.
        pauses = [
            (common.timed(partial(next, run))[1], trace(), trace(fitted(args.fitting // 8)))
            for _ in times
        ]
        seconds, raw, settled = zip(*pauses, strict=True)
        results["runs"][f"SGD, η={lr:g}, returned"] = sum(seconds), settled
        results["runs"][f"SGD, η={lr:g}, as it is"] = sum(seconds), raw
    rows = [
        [
            name,
            seconds,
            *traces,
            max(abs(a / b - 1) for a, b in zip(traces, predicted, strict=True)),
        ]
        for name, (seconds, traces) in results["runs"].items()
    ]
    common.print_table(["", "seconds", *(f"t={t:.3g}" for t in times), "largest gap"], rows)
    print(f"\n{len(start):,} parameters; peak memory of the process {peak:.2f} GB")
    return results


def main() -> None:
    options = common.parser(__doc__)
    common.add_data_options(options)
    parts = {"network": real_size, "accuracy": time_to_accuracy, "size": cost_by_size}
    options.add_argument(
        "--parts", nargs="+", default=list(parts), choices=list(parts), help="to run"
    )
    options.add_argument("--time", type=float, default=2.0, help="slow time of the small network")
    options.add_argument(
        "--widths", type=int, nargs="+", default=[32, 256, 2048], help="for the costs"
    )
    options.add_argument(
        "--counts", type=int, nargs="+", default=[32, 128, 512], help="for the costs"
    )
    options.add_argument("--hidden", type=int, default=128, help="width of the large network")
    options.add_argument("--examples", type=int, default=256, help="images for the large network")
    options.add_argument("--fitting", type=int, default=1000, help="its LBFGS iterations")
    options.add_argument("--network-time", type=float, default=36.0, help="its slow time")
    options.add_argument(
        "--rates", type=float, nargs="+", default=[0.04, 0.02, 0.01], help="of its SGD"
    )
    args = common.parse(
        options,
        generated=True,
        time=0.005,
        widths=[4, 8],
        counts=[3, 4],
        hidden=10,
        examples=3,
        fitting=300,
        network_time=0.01,
    )
    results = {name: parts[name](args) for name in parts if name in args.parts}
    figure, (accuracy, network) = pyplot.subplots(1, 2, figsize=(10, 3.6), layout="constrained")
    for name, points in results.get("accuracy", {}).items():
        accuracy.loglog(*zip(*points.values(), strict=True), "o-", label=name)
        accuracy.legend()
    accuracy.set(title="16-64-1 tanh network", xlabel="seconds", ylabel="error / distance moved")
    for name, (_, traces) in results.get("network", {}).get("runs", {}).items():
        network.plot(
            results["network"]["times"], traces, "-" if name == "limit" else "o", label=name
        )
        network.legend()
    network.set(title=f"784-{args.hidden}-10 tanh network", xlabel="slow time", ylabel="trace")
    common.save(args, "limit", results, figure)


if __name__ == "__main__":
    main()
