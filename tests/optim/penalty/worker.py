"""One rank of the penalty's multi-process tests."""

import os
import sys
from contextlib import nullcontext
from functools import partial
from itertools import cycle, product
from pathlib import Path

import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import nn
from torch.distributed.fsdp import fully_shard
from torch.nn.parallel import DistributedDataParallel

import labelnoise_torch as ln

from ...reference import flat, trainable
from ...training import loader
from ...worker import Sharded, run, sharded
from .oracle import PENALTY, Attention, balanced_probes, resting

RANK = int(os.environ.get("LOCAL_RANK", 0))


class Model(nn.Module):
    """Given labels, it computes its own loss, as the models of transformers do."""

    def __init__(self, checkpointed=False):
        super().__init__()
        self.first, self.middle, self.last = (
            nn.Linear(2, 2),
            Attention(checkpointed),
            nn.Linear(3, 3),
        )

    def forward(self, x, y=None):
        z = self.last(self.middle(self.first(x)))
        return z if y is None else F.cross_entropy(z, y)


def problem(checkpointed=False):
    torch.manual_seed(0)
    return Model(checkpointed), torch.randn(8, 2), torch.arange(8) % 3


def shard(model, **options):
    for module in (model.middle, model.last, model):
        fully_shard(module, **options)
    return model


def unsynchronised(model):
    if isinstance(model, DistributedDataParallel):
        return nullcontext() if model.static_graph else model.no_sync()
    return nullcontext(model.set_requires_gradient_sync(False))


WRAPPERS = {
    "ddp": DistributedDataParallel,
    "ddp_unused": partial(DistributedDataParallel, find_unused_parameters=True),
    "ddp_static": partial(DistributedDataParallel, static_graph=True),
    "fsdp": shard,
    "fsdp_resharding_root": partial(shard, reshard_after_forward=True),
    "fsdp_checkpointed": shard,
}
LOSSES = {
    "outside": lambda model, x, y: F.cross_entropy(model(x), y),
    "inside": lambda model, x, y: model(x, y),
    "weighted": lambda model, x, y: F.cross_entropy(model(x), y, reduction="none") @ (y + 0.5) / 2,
}
# Each wrapper with one loss, and each loss under both DDP and FSDP2. The long run has the rest.
CASES = {"quick": list(zip(WRAPPERS, cycle(LOSSES)))}
CASES["long"] = [case for case in product(WRAPPERS, LOSSES) if case not in CASES["quick"]]


def mean_gradient(wrapper, loss):
    """Each rank accumulates two batches of two examples."""
    model, x, y = problem(wrapper == "fsdp_checkpointed")
    model, total = WRAPPERS[wrapper](model), 0
    optimizer = resting(model)
    with balanced_probes(8, hold=2):
        for _ in range(8):
            optimizer.zero_grad()
            for is_last, part in enumerate(torch.arange(8).view(2, 2, 2)[RANK]):
                if is_last and "fsdp" in wrapper:
                    model.set_requires_gradient_sync(True)
                with nullcontext() if is_last else unsynchronised(model):
                    with optimizer.noisy():
                        value = LOSSES[loss](model, x[part], y[part]) / 2
                    value.backward()
            optimizer.step()
            parts = (getattr(p.grad, "full_tensor", p.grad.clone)() for p in trainable(model))
            total += flat(parts) / 8
    return total


class Penalised(Sharded):
    def configure_model(self):
        if self.trainer.strategy.__class__.__name__ == "ModelParallelStrategy":
            super().configure_model()

    def configure_optimizers(self):
        penalty = ln.TracePenalty(PENALTY.strength / 20, every=2)
        return ln.NoisyOptimizer(
            torch.optim.Adam(self.parameters()), penalty=penalty, module=self, seed=RANK
        )


def main(folder, stage):
    torch.set_num_threads(1)
    run(module := Penalised(), loader(), max_epochs=2)
    results = {"lightning": (module.state_dict(), sharded(Penalised(), max_epochs=2)[1])}
    torch.set_default_dtype(torch.float64)
    results |= {case: mean_gradient(*case) for case in CASES[stage]}
    model = nn.Linear(200, 1)
    with resting(model).noisy():
        x = torch.eye(200, requires_grad=True)
        F.mse_loss(z := model(x + 1).flip(0), z.detach()).backward()
    results["probe"] = x.grad[:, 0].sign()
    torch.save(results, folder / f"{stage}_{RANK}.pt")
    dist.destroy_process_group()


if __name__ == "__main__":
    main(Path(sys.argv[1]), sys.argv[2])
