"""The trace and the top eigenvalue of a Llama under FSDP2, on several processes and on one.

Memory is the most that a rank's tensors take beyond what it held before, against the whole model
in float32. Traffic is what a rank receives, likewise. The rival gathers the model on each rank,
as the monitors do once one of them needs it whole.
"""

import argparse
import math
import tempfile
import warnings
from collections.abc import Callable
from functools import partial
from pathlib import Path
from unittest import mock

import common
import networks
import torch
import torch.distributed as dist
import torch.nn.functional as F
from matplotlib import pyplot
from torch import Tensor, nn
from torch.distributed.fsdp import MixedPrecisionPolicy, fully_shard
from torch.distributed.tensor import init_device_mesh
from trace_cases import manual

import labelnoise_torch as ln
from labelnoise_torch.objective import Shards

CONTEXT, EACH = 16, 2  # tokens in a sequence, and sequences on a rank


def problem(args: argparse.Namespace) -> tuple[nn.Module, list[tuple[Tensor, Tensor]]]:
    """A model of bytes, and a batch for each rank."""
    from transformers import LlamaConfig, LlamaForCausalLM

    torch.manual_seed(args.seed)
    sizes = {"hidden_size": args.width, "intermediate_size": 3 * args.width}
    sizes |= {"num_hidden_layers": args.layers, "num_attention_heads": 4, "vocab_size": 128}
    model = networks.LanguageModel(LlamaForCausalLM(LlamaConfig(**sizes)))
    text = torch.tensor(list(manual().encode("ascii", "ignore")))
    rows = text.unfold(0, CONTEXT + 1, 500)[: EACH * args.ranks]
    return model, [(each[:, :-1], each[:, 1:].flatten()) for each in rows.split(EACH)]


def measurements(objective: ln.Objective, args: argparse.Namespace) -> dict[str, Callable]:
    def trace(probes: int) -> tuple[float, float]:
        found = ln.hessian_trace(objective, rtol=0, probes=probes, seed=args.seed)
        return found.value, found.stderr

    def top(products: int) -> tuple[float, float]:
        found = ln.top_eigenvalues(objective, rtol=0.01, max_iterations=products, seed=args.seed)
        return found.values.item(), found.residuals.item()

    return {"trace": trace} if args.trace_only else {"trace": trace, "top eigenvalue": top}


def cost(work: Callable, size: int) -> dict:
    received = []

    def counted(self: Shards, what: int, tensor: Tensor, whole: Tensor) -> Tensor:
        received.append(whole.nbytes)
        return ask(self, what, tensor, whole)

    ask = Shards._ask
    with mock.patch.object(Shards, "_ask", counted):
        peak = common.peak_megabytes(work)
    return {"memory": peak * 1e6 / size, "traffic": sum(received) / size}


def on_a_rank(rank: int, args: argparse.Namespace, folder: str) -> None:
    torch.set_num_threads(args.threads)
    warnings.filterwarnings("ignore", "FSDP2-wrapped module")
    dist.init_process_group("gloo", f"file://{folder}/store", rank=rank, world_size=args.ranks)
    model, batches = problem(args)
    size, mesh = sum(p.nbytes for p in model.parameters()), init_device_mesh("cpu", (args.ranks,))
    for module in (*model.model.model.layers, model):
        fully_shard(module, mesh=mesh, mp_policy=MixedPrecisionPolicy(torch.bfloat16))
    x, y = batch = batches[rank]
    objective = ln.Objective(model, batch, criterion=F.cross_entropy, distributed=True)
    measure = measurements(objective, args)

    def step() -> None:
        F.cross_entropy(model(x).float(), y).backward()
        model.zero_grad()

    def monitored(*others: object) -> None:
        monitors = [ln.HessianTraceMonitor(probes=2, root_diagonal=False), *others]
        ln.Tracker(model, monitors, data=batch, criterion=F.cross_entropy).measure()

    def gathered() -> None:
        with mock.patch("labelnoise_torch.monitors.HessianTraceMonitor.needs_whole_model", True):
            monitored()

    works = {
        "a gradient under FSDP2": step,
        "trace, 4 probes": partial(measure["trace"], 4),
        "trace, 12 probes": partial(measure["trace"], 12),
        "trace monitor, 2 probes": monitored,
        "the same, gathered": gathered,
    }
    for products in () if args.trace_only else (1, 8):
        works[f"top eigenvalue, {products} products"] = partial(measure["top eigenvalue"], products)
    works = dict([*works.items()][:2]) if args.quick else works
    found: dict = {"costs": {}}
    for name, work in works.items():
        found["costs"][name], seconds = common.timed(partial(cost, work, size))
        if not rank:
            print(f"{name}: {found['costs'][name]}, {seconds:.0f} s", flush=True)
    found["values"] = {name: common.timed(partial(f, args.budget)) for name, f in measure.items()}
    torch.save(found, Path(folder, f"{rank}.pt"))
    dist.destroy_process_group()


def main() -> None:
    options = common.parser(__doc__)
    options.add_argument("--ranks", type=int, default=4, help="processes")
    options.add_argument("--width", type=int, default=512, help="of the model")
    options.add_argument("--layers", type=int, default=4, help="of the model")
    options.add_argument("--budget", type=int, default=12, help="of probes, and of products")
    options.add_argument("--trace-only", action="store_true", help="leave the eigenvalue out")
    args = common.parse(options, ranks=2, width=96, layers=1, budget=2)
    with tempfile.TemporaryDirectory() as folder:
        torch.multiprocessing.start_processes(
            on_a_rank, (args, folder), args.ranks, start_method="fork"
        )
        ranks = [torch.load(Path(folder, f"{rank}.pt")) for rank in range(args.ranks)]
    model, batches = problem(args)
    whole = tuple(map(torch.cat, zip(*batches, strict=True)))
    alone = measurements(ln.Objective(model, whole, criterion=F.cross_entropy), args)
    values = {
        name: [ranks[0]["values"][name], common.timed(partial(f, args.budget))]
        for name, f in alone.items()
    }
    print(f"{sum(p.numel() for p in model.parameters()):,} parameters")
    rows = [[n, *(f"{v:.5g} ± {e:.2g} in {s:.3g} s" for (v, e), s in b)] for n, b in values.items()]
    common.print_table(["", f"{args.ranks} processes", "one"], rows)
    costs = {
        name: {key: max(each["costs"][name][key] for each in ranks) or math.nan for key in own}
        for name, own in ranks[0]["costs"].items()
    }
    rows = [[name, *own.values()] for name, own in costs.items()]
    common.print_table(["in models, on the worst rank", "memory", "traffic"], rows)
    figure, ax = pyplot.subplots(figsize=(6, 3.4), layout="constrained")
    ax.barh(list(costs), [own["memory"] for own in costs.values()])
    ax.set(xlabel="growth of a rank's memory, in models")
    common.save(args, "sharded", {"values": values, "costs": costs}, figure)


if __name__ == "__main__":
    main()
