"""One of the four ranks of ``test_sharded.py``."""

import logging
import os
import sys
import warnings
from pathlib import Path

import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import nn
from torch.distributed.fsdp import MixedPrecisionPolicy, fully_shard
from torch.distributed.tensor import init_device_mesh

import labelnoise_torch as ln

from .cases import CASES, QUICK, deep, many_examples, trained

RANK = int(os.environ.get("RANK", 0))
FLIP = ln.LabelNoise(flip=0.2)


def sharded(model, is_hybrid=False, dtype=torch.bfloat16):
    shape, names = ((2, 2), ("replicas", "shards")) if is_hybrid else ((4,), ("shards",))
    mesh = init_device_mesh("cpu", shape, mesh_dim_names=names)
    blocks = [m for m in model.children() if isinstance(m, nn.Linear | nn.TransformerEncoderLayer)]
    for module in (*blocks, model):
        fully_shard(module, mesh=mesh, mp_policy=MixedPrecisionPolicy(dtype))
    return model


def objective_of(case, model, criterion=None):
    share = case.batches()[RANK::3] if RANK < 3 else []
    return ln.Objective(model, share, criterion=criterion or case.criterion, distributed=True)


def shards_of(model):
    return [p.detach().to_local().clone() for p in model.parameters()]


def measured(name):
    case = CASES[name]
    model = sharded(case.model(), case.is_hybrid, None if name == "batch norm" else torch.bfloat16)
    before, objective = shards_of(model), objective_of(case, model)
    with torch.no_grad():  # which leaves the outermost module gathered
        model.eval()(case.batches()[0][0])
    model.train()
    found = {}
    for scale in (None,) if name in ("language", "by hand") else (None, "weights"):
        trace = ln.hessian_trace(objective, rtol=0, probes=case.probes, seed=0, scale=scale)
        found[scale] = trace.value, trace.stderr
    if name in ("tanh", "relu", "frozen base"):
        top = ln.top_eigenvalues(objective, rtol=0.01, seed=0)
        found["top"] = top.values.item(), top.converged, top.vectors.shape[1]
    return found | {"is_untouched": all(map(torch.equal, before, shards_of(model)))}


def in_training():
    case, found = CASES["relu"], {}
    x, y = (torch.cat(each)[RANK::4] for each in zip(*case.batches(), strict=True))
    for is_watched in (False, True):
        model = sharded(case.model(), dtype=None)
        found[is_watched] = trained(model, is_watched, [(x, y)]), shards_of(model)
    model, everything = sharded(case.model()), case.batches()
    monitors = [ln.HessianTraceMonitor(rtol=0, probes=12)]
    options = {"criterion": F.cross_entropy, "data": everything, "distributed": False}
    return found | {"alone": ln.Tracker(model, monitors, **options).measure()}


def refusals():
    case, said = CASES["relu"], {}
    model = sharded(case.model())
    objective = objective_of(case, model)

    def fails_on_rank_one(outputs, labels):
        if RANK == 1:
            raise KeyError("a fault of the user's")
        return F.cross_entropy(outputs, labels)

    def with_a_detached_target(outputs, labels):
        return F.mse_loss(outputs[1:], outputs[:-1].detach())

    calls = {
        "detached": lambda: ln.top_eigenvalues(objective_of(case, model, with_a_detached_target)),
        "alone": lambda: ln.Objective(model, case.batches(), criterion=F.cross_entropy),
        "diagonal": lambda: ln.hessian_diagonal(objective),
        "point": objective.point,
        "x": lambda: ln.hessian_trace(objective, torch.zeros(3)),
        "exact": lambda: ln.hessian_trace(objective, method="exact"),
        "by_example": lambda: ln.hessian_trace(objective, probes=2).by_example,
        "failure": lambda: ln.hessian_trace(objective_of(case, model, fails_on_rank_one)),
    }
    for name, call in calls.items():
        try:
            call()
        except (ValueError, KeyError, ln.PeerFailedError) as error:
            said[name] = str(error)
    return said


def most_held():
    """The most bytes that the trace of a deep model takes, with that trace."""
    model, data = deep()
    objective = ln.Objective(sharded(model), data, criterion=F.cross_entropy, distributed=True)
    with torch.profiler.profile(profile_memory=True) as profile:
        found = ln.hessian_trace(objective.under(FLIP), probes=2)
    events = [e for e in profile.profiler.kineto_results.events() if e.name() == "[memory]"]
    changes = [event.nbytes() for event in sorted(events, key=lambda e: e.start_ns())]
    return torch.tensor(changes).cumsum(0).max().item(), found.value, found.stderr


def drawn():
    """Each rank has a quarter of a large data set."""
    model, batches = many_examples()
    data = batches[RANK::4]
    objective = ln.Objective(sharded(model), data, criterion=F.cross_entropy, distributed=True)
    found = ln.hessian_trace(objective, rtol=0.02, seed=0)
    return found.value, found.stderr, found.route


def main(folder, stage):
    torch.set_num_threads(1)
    dist.init_process_group("gloo")
    logging.getLogger("labelnoise_torch").setLevel(logging.ERROR)
    warnings.filterwarnings("error", ".*(Monitor: |Reading the autograd graph)")
    results = {name: measured(name) for name in CASES if (name in QUICK) == (stage == "quick")}
    others = (refusals, most_held) if stage == "quick" else (in_training, drawn)
    results |= {each.__name__: each() for each in others}
    torch.save(results, folder / f"{stage}_{RANK}.pt")
    dist.destroy_process_group()


if __name__ == "__main__":
    main(Path(sys.argv[1]), sys.argv[2])
