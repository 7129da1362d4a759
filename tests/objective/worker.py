"""One rank of ``test_ranks.py``."""

import gc
import os
import sys
from functools import cache
from pathlib import Path

import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch.utils.data import DataLoader, DistributedSampler, TensorDataset

import labelnoise_torch as ln

from ..reference import fit, flat, mlp
from ..training import FLIP, blobs
from .small_device import by_token, in_batches, network
from .test_loaders import OwnLoader


class OwnSampler(DistributedSampler):
    pass


def classifier():
    torch.manual_seed(0)
    return mlp(4, 6, 3).double()


def weighted(model, batch):
    weights = 1 + batch[0].argmax(1).double()
    return weights @ F.cross_entropy(model(batch[0]), batch[1], reduction="none") / weights.sum()


def largest(model, batch):
    return F.cross_entropy(model(batch[0]), batch[1], reduction="none").max()


def logged(model, data, loss_fn, **options):
    """What a monitor of the exact trace logs, on all ranks together if there are any."""
    monitor = ln.HessianTraceMonitor(rtol=0, probes=128)
    return ln.Tracker(model, [monitor], data=data, loss_fn=loss_fn, **options).measure()


def sampled(rows, distributed=False, **options):
    """The remainder of two hidden layers needs probes."""
    torch.manual_seed(0)
    model, batch = mlp(4, 6, 5, 3).double(), [each[rows] for each in blobs(5)]
    objective = ln.Objective(model, [batch], loss_fn=weighted, distributed=distributed)
    found = ln.hessian_trace(objective, rtol=0.005, **options)
    return value_and_error(found) | {"route": found.route}


def value_and_error(result):
    return {"value": result.value, "stderr": result.stderr}


@cache
def near_the_manifold():
    model, (x, y) = classifier(), blobs(5)
    fit(model, lambda: F.cross_entropy(model(x.double()), y, label_smoothing=0.3), iterations=100)
    return flat(model.parameters()) + 0.003


def results_of(objective):
    manifold = ln.Manifold(objective.under(FLIP))
    return {
        "loss": objective.loss(),
        "hvp": objective.hvp(objective.point()),
        "trace": ln.hessian_trace(objective, method="exact").value,
        "top": ln.top_eigenvalues(objective, rtol=1e-6).values,
        "density": ln.spectral_density(objective, steps=5, seed=0).nodes,
        "diagonal": ln.hessian_diagonal(objective, matrix="gauss_newton").value,
        "distance": manifold.distance().value,
        "linear": manifold.distance(method="linear").value,
        "projection": manifold.project(near_the_manifold(), rtol=1e-5),
    }


def error_of(action):
    try:
        action()
    except Exception as error:
        return f"{type(error).__name__}: {error}"


def summed(model, batch):
    return by_token(model, batch, reduction="sum")


def with_little_memory(rank):
    """Only rank 1 runs out."""
    share, found = in_batches(7, 12, 5)[rank : 2 * rank + 1], {}

    def cramped(limit):
        return network(limit if rank else None, "backward")

    for loss_fn in (by_token, summed):
        objective = ln.Objective(cramped(6), share, loss_fn=loss_fn, distributed=True)
        found[loss_fn.__name__] = objective.hvp(objective.point())
    found["monitor"] = logged(cramped(6), share, by_token)["curvature/trace"]
    hopeless = ln.Objective(cramped(0), share, loss_fn=by_token, distributed=True)
    return found | {"error": error_of(hopeless.gradient)}


def main(folder, stage):
    rank = int(os.environ["LOCAL_RANK"])
    torch.set_num_threads(1)
    gc.freeze()
    dist.init_process_group("gloo", rank=rank, world_size=2)
    model, dataset = classifier(), TensorDataset(*blobs(5))
    loader = DataLoader(dataset, 2, sampler=DistributedSampler(dataset))
    in_order = DistributedSampler(dataset, shuffle=False, drop_last=True)

    drawn = [] if rank else [blobs(5)]

    def measured(data, loss_fn=weighted):
        return ln.Objective(model, data, loss_fn=loss_fn, distributed=True)

    def rooted_on_one_rank(model, batch):
        return weighted(model, batch).sqrt() if rank else weighted(model, batch)

    found = {
        "roots": logged(model, loader, weighted),
        "no roots": logged(model, loader, rooted_on_one_rank),
        "sampled diagonal": value_and_error(ln.hessian_diagonal(measured(loader), probes=30)),
        "sampler": results_of(measured(loader)),
        "subclasses": measured(OwnLoader(dataset, 2, sampler=OwnSampler(dataset))).loss(),
        "cut": measured(DataLoader(dataset, 2, sampler=in_order)).loss(),
        "an empty rank": results_of(measured([] if rank else [blobs(5)])),
        "sampled": sampled(slice(2, 5) if rank else slice(2), distributed=True),
        "drawn": value_and_error(
            ln.hessian_trace(measured(drawn, largest).under(FLIP), method="exact")
        ),
        "pieces": with_little_memory(rank),
        "failure": error_of(measured(loader, lambda m, b: weighted(m, b) * (1 / (1 - rank))).loss),
        "other points": error_of(lambda: measured(loader).loss(measured(loader).point() + rank)),
    }
    found["alone"] = ln.Objective(model, loader, loss_fn=weighted).loss()
    found["together"] = measured(loader).loss()
    torch.save(found, folder / f"{stage}_{rank}.pt")
    dist.destroy_process_group()


if __name__ == "__main__":
    main(Path(sys.argv[1]), sys.argv[2])
