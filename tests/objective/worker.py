"""One rank of ``test_ranks.py``."""

import gc
import os
import sys
from pathlib import Path

import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch.utils.data import DataLoader, DistributedSampler, TensorDataset

import labelnoise_torch as ln
from labelnoise_torch.curvature.root_diagonal import root_diagonal
from labelnoise_torch.objective import spec_of

from ..training import FLIP, Classifier, blobs
from .small_device import by_token, in_batches, network
from .test_loaders import OwnLoader


class OwnSampler(DistributedSampler):
    pass


def weighted(model, batch):
    weights = 1 + batch[0].argmax(1).double()
    return weights @ F.cross_entropy(model(batch[0]), batch[1], reduction="none") / weights.sum()


def largest(model, batch):
    return F.cross_entropy(model(batch[0]), batch[1], reduction="none").max()


def results_of(objective):
    manifold = ln.Manifold(objective.under(FLIP))
    return {
        "loss": objective.loss(),
        "hvp": objective.hvp(objective.point()),
        "trace": ln.hessian_trace(objective, method="exact").value,
        "top": ln.top_eigenvalues(objective, rtol=1e-6).values,
        "density": ln.spectral_density(objective, steps=5, seed=0).nodes,
        "diagonal": ln.hessian_diagonal(objective, matrix="gauss_newton").value,
        "roots": root_diagonal(spec_of(objective), objective.point(), 4, 0).value,
        "distance": manifold.distance().value,
        "linear": manifold.distance(method="linear").value,
        "projection": manifold.project(rtol=1e-5),
    }


def error_of(action):
    try:
        action()
    except Exception as error:
        return f"{type(error).__name__}: {error}"


def summed(model, batch):
    return by_token(model, batch, reduction="sum")


def with_little_memory(rank):
    """Only rank 1 runs out. Monitors make their calls inside one ``together``."""
    share, found = in_batches(7, 12, 5)[rank : 2 * rank + 1], {}

    def measured(limit, loss_fn):
        model = network(limit if rank else None, "backward")
        return ln.Objective(model, share, loss_fn=loss_fn, distributed=True)

    for loss_fn in (by_token, summed):
        with (objective := measured(6, loss_fn))._ranks.together():
            found[loss_fn.__name__] = objective.hvp(objective.point())
    return found | {"error": error_of(measured(0, by_token).gradient)}


def main(folder, stage):
    rank = int(os.environ["LOCAL_RANK"])
    torch.set_num_threads(1)
    gc.freeze()
    dist.init_process_group("gloo", rank=rank, world_size=2)
    model, dataset = Classifier().net.double(), TensorDataset(*blobs(5))
    loader = DataLoader(dataset, 2, sampler=DistributedSampler(dataset))
    in_order = DistributedSampler(dataset, shuffle=False, drop_last=True)

    drawn = [] if rank else [blobs(5)]

    def measured(data, loss_fn=weighted):
        return ln.Objective(model, data, loss_fn=loss_fn, distributed=True)

    def rooted_on_one_rank(model, batch):
        return weighted(model, batch).sqrt() if rank else weighted(model, batch)

    uneven = ln.Objective(
        model, loader, loss_fn=rooted_on_one_rank, weight_fn=len, distributed=True
    )
    found = {
        "no roots": error_of(lambda: root_diagonal(spec_of(uneven), uneven.point(), 4, 0)),
        "sampled diagonal": vars(ln.hessian_diagonal(measured(loader), probes=30)),
        "sampler": results_of(measured(loader)),
        "subclasses": measured(OwnLoader(dataset, 2, sampler=OwnSampler(dataset))).loss(),
        "cut": measured(DataLoader(dataset, 2, sampler=in_order)).loss(),
        "an empty rank": results_of(measured([] if rank else [blobs(5)])),
        "sampled": vars(ln.hessian_trace(measured(loader), rtol=0.05, probes=50)),
        "drawn": vars(ln.hessian_trace(measured(drawn, largest).under(FLIP), method="exact")),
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
