"""What the benchmarks share: options, data, clocks, memory, and saving results."""

import argparse
import json
import os
import platform
import sys
import time
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import matplotlib
import torch
import torchvision
from matplotlib.figure import Figure
from torch import Tensor

matplotlib.use("Agg")


def parser(description: str | None, threads: int = 1) -> argparse.ArgumentParser:
    options = argparse.ArgumentParser(
        description=description, formatter_class=argparse.ArgumentDefaultsHelpFormatter
    )
    options.add_argument("--quick", action="store_true", help="tiny sizes, to check that it runs")
    options.add_argument("--seed", type=int, default=0, help="the first seed")
    options.add_argument("--threads", type=int, default=threads, help="torch threads")
    options.add_argument("--out", type=Path, default=Path("results"), help="folder for results")
    return options


def add_data_options(options: argparse.ArgumentParser) -> None:
    options.add_argument("--data-dir", type=Path, default=Path("data"), help="for torchvision")
    options.add_argument("--generated", action="store_true", help="use generated images")
    options.add_argument("--device", default="cpu", help="cpu or cuda")


def parse(options: argparse.ArgumentParser, **quick: Any) -> argparse.Namespace:
    """``quick`` holds the defaults of quick mode. Options that are given still win."""
    if options.parse_args().quick:
        options.set_defaults(**quick)
    args = options.parse_args()
    torch.set_num_threads(args.threads)
    args.out.mkdir(parents=True, exist_ok=True)
    return args


def images(
    args: argparse.Namespace, count: int, train: bool = True, name: str = "fashion-mnist"
) -> tuple[Tensor, Tensor]:
    """The first ``count`` images, standardised, and their labels."""
    if args.generated:
        shape = (3, 32, 32) if name == "cifar-10" else (1, 28, 28)
        patterns = torch.randn(10, *shape, generator=torch.Generator().manual_seed(0))
        generator = torch.Generator().manual_seed(1 + train)
        y = torch.randint(10, (count,), generator=generator)
        x = 0.3 * patterns[y] + torch.randn(count, *shape, generator=generator)
    elif name == "cifar-10":
        data = torchvision.datasets.CIFAR10(args.data_dir, train, download=True)
        x = (
            torch.as_tensor(data.data[:count]).permute(0, 3, 1, 2).contiguous() / 255 - 0.473
        ) / 0.252
        y = torch.as_tensor(data.targets[:count])
    else:
        data = torchvision.datasets.FashionMNIST(args.data_dir, train, download=True)
        x, y = (data.data[:count, None] / 255 - 0.286) / 0.353, data.targets[:count]
    return x.to(args.device), y.to(args.device)


def timed(work: Callable[[], Any]) -> tuple[Any, float]:
    """The result of ``work``, and its wall time with any GPU work finished."""
    wait = torch.cuda.synchronize if torch.cuda.is_initialized() else lambda: None
    wait()
    start = time.perf_counter()
    result = work()
    wait()
    return result, time.perf_counter() - start


def peak_megabytes(work: Callable[[], Any], device: str = "cpu") -> float:
    """The most tensor memory that ``work`` holds at once, beyond what was there before."""
    if device != "cpu":
        torch.cuda.reset_peak_memory_stats()
        before = torch.cuda.memory_allocated()
        work()
        return (torch.cuda.max_memory_allocated() - before) / 1e6
    os.environ.setdefault("KINETO_LOG_LEVEL", "6")  # or it announces each start and stop
    activities = [torch.profiler.ProfilerActivity.CPU]
    with torch.profiler.profile(activities=activities, profile_memory=True) as profile:
        work()
    events = [e for e in profile.profiler.kineto_results.events() if e.name() == "[memory]"]
    changes = [0] + [event.nbytes() for event in sorted(events, key=lambda e: e.start_ns())]
    return torch.tensor(changes).cumsum(0).max().item() / 1e6


def hardware(args: argparse.Namespace) -> str:
    processor = platform.processor() or platform.machine()
    if (info := Path("/proc/cpuinfo")).exists():
        names = [line for line in info.read_text().splitlines() if line.startswith("model name")]
        processor = names[0].split(": ")[1] if names else processor
    card = f"{torch.cuda.get_device_name()}, " if getattr(args, "device", "cpu") != "cpu" else ""
    return f"{card}{processor}, {args.threads} thread(s), torch {torch.__version__}"


def save(args: argparse.Namespace, name: str, results: Any, figure: Figure) -> None:
    record = {"command": sys.argv, "hardware": hardware(args), "results": results}
    (args.out / f"{name}.json").write_text(json.dumps(record, indent=1))
    figure.savefig(args.out / f"{name}.png", dpi=110)
    print(f"\n{record['hardware']}\nSaved {args.out / name}.json and .png")


def print_table(header: Sequence[str], rows: Sequence[Sequence[Any]]) -> None:
    def cell(value: Any) -> str:
        if not isinstance(value, float):
            return str(value)
        return f"{value:,.0f}" if abs(value) >= 100 else f"{value:.3g}"

    print()
    for row in (header, ["---"] * len(header), *rows):
        print("| " + " | ".join(map(cell, row)) + " |", flush=True)
