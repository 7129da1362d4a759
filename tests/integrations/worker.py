"""One rank of ``test_processes.py``."""

import copy
import datetime
import sys
import time
import warnings
from pathlib import Path

import torch
import torch.distributed as dist
import torch.nn.functional as F
from lightning.pytorch.strategies import ModelParallelStrategy
from torch import nn
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor import DTensor, Shard, init_device_mesh
from torch.utils.data import DistributedSampler

import labelnoise_torch as ln
from labelnoise_torch.objective import Ranks

from .. import training
from ..language import language_trainer, logged
from ..loops import tracked, train
from ..monitors.small import WIDTH, Classifier, exact, parts
from ..training import FLIP, loader
from ..watching import watched
from ..worker import RANK, Sharded


def norm():
    return nn.BatchNorm1d(WIDTH)


def whole_state(module):
    pairs = module.state_dict().items()
    return {name: each.full_tensor() if isinstance(each, DTensor) else each for name, each in pairs}


def fit(module, *monitors, **options):
    runner = watched(module, *monitors, **{"devices": 2, "strategy": "ddp", **options})
    state = whole_state(module)
    last = {key: value.item() for key, value in runner.callback_metrics.items()}
    return {"state": state, "last": last, "said": runner.said, "series": dict(runner.series)}


class Waits(Classifier):
    def training_step(self, batch, batch_idx):
        self.trainer.strategy.barrier()
        dist.barrier()
        loss = super().training_step(batch, batch_idx)
        self.log("mean", self.trainer.strategy.reduce(loss.detach().clone()))
        return loss


class Gathers(Classifier):
    def training_step(self, batch, batch_idx):
        return super().training_step(batch, batch_idx) * self.all_gather(batch[0]).abs().max()


class Sums(Classifier):
    def training_step(self, batch, batch_idx):
        dist.all_reduce(torch.ones(()))
        return super().training_step(batch, batch_idx)


def fails_on_rank_one(module, batch):
    if RANK == 1 and module.global_step == 3:
        raise torch.OutOfMemoryError("out of memory")
    return F.cross_entropy(module.net(batch[0]), batch[1])


class ShardedAdam(Sharded, Classifier):
    def configure_optimizers(self):
        adam = torch.optim.Adam(self.parameters(), lr=0.01)
        return ln.NoisyOptimizer(adam, FLIP, module=self, seed=0)

    def validation_step(self, batch, batch_idx):
        self.net(batch[0])

    def val_dataloader(self):
        return loader(4)


class Adam(ShardedAdam):
    def configure_model(self):
        pass


def sharded(*monitors, **options):
    strategy = ModelParallelStrategy(data_parallel_size=2, tensor_parallel_size=1)
    return fit(ShardedAdam(), *monitors, strategy=strategy, **options)


def in_lightning():
    results = {"plain": fit(Classifier(middle=norm))}
    results["watched"] = fit(Classifier(middle=norm), exact(5), data=loader())
    for examples in (5, 1):  # shared unevenly, and leaving a rank with nothing
        monitors = (
            exact(9),
            ln.ManifoldDistanceMonitor(9),
            ln.SpectrumMonitor(9, rtol=1e-4),
        )
        results[examples] = fit(Classifier(), *monitors, data=loader(examples, 3), max_steps=2)
    large = {"data": loader(20_000, 250), "max_steps": 90}  # more than is held
    defaults = ln.HessianTraceMonitor(), ln.ManifoldDistanceMonitor(), ln.SpectrumMonitor()
    results["large"] = [fit(Classifier(lr=1), *each, **large) for each in ((), defaults)]
    for kind in (Waits, Gathers, Sums):
        results[kind.__name__] = fit(kind(), exact(9))
    results["failure"] = fit(Classifier(), exact(3, loss_fn=fails_on_rank_one))
    results["limit"] = fit(
        training.Classifier(), ln.LimitMonitor(9), data=loader(4, 1), max_steps=4
    )
    results["unsharded"] = fit(Adam(), ln.SpectrumMonitor(9, rtol=1e-4))
    results["sharded"] = sharded(exact(2), ln.SpectrumMonitor(9, rtol=1e-4))
    results["gathered"] = sharded(exact(9), ln.ManifoldDistanceMonitor(9), data=loader(4, 2))
    results["sharded, plain"] = sharded()
    return results


def too_large(monitor):
    """A sharded model of 10¹² weights, which all lie in one place in memory."""
    model, share = nn.Linear(1, 1, bias=False), torch.zeros(1, 1).expand(5 * 10**11, 1)
    mesh, shape = init_device_mesh("cpu", (2,)), {"shape": (10**12, 1), "stride": (1, 1)}
    model.weight = nn.Parameter(DTensor.from_local(share, mesh, [Shard(0)], **shape))
    try:
        tracked(model, None, monitor)
    except MemoryError as error:
        return str(error)


def in_a_loop(is_watched, is_sharded):
    net, optimizer = parts(nn.Dropout)
    if is_sharded:
        for layer in (net[0], net):
            fully_shard(layer)
        optimizer = ln.NoisyOptimizer(torch.optim.SGD(net.parameters(), 0.1), FLIP, seed=0)
    model = net if is_sharded else nn.parallel.DistributedDataParallel(net)
    tracker = tracked(model, optimizer, exact(6)) if is_watched else None
    data = loader(sampler=DistributedSampler(range(24)))
    last = train(model, optimizer, [*data, *data], tracker)[-1]
    return whole_state(net), last


def in_transformers(folder, monitors):
    options = {"gradient_accumulation_steps": 2, "per_device_train_batch_size": 1}
    runner = language_trainer(folder, ddp_backend="gloo", **options)
    ln.attach(runner, FLIP, monitors=monitors)
    runner.train()
    return copy.deepcopy(runner.model.state_dict()), logged(runner)


def outlasting_the_timeout():
    """Rank 0 works for longer than the others may wait."""
    ranks = Ranks(torch.device("cpu"))
    dist.barrier()
    dist.distributed_c10d._set_pg_timeout(datetime.timedelta(seconds=3))
    return ranks.on_first(lambda: time.sleep(4) or "done")


def main(folder, stage):
    torch.set_num_threads(1)
    results = in_lightning()
    with warnings.catch_warnings():
        warnings.filterwarnings("error", ".*Monitor: ")
        for name, is_sharded in {"loop": False, "sharded loop": True}.items():
            results[name] = [in_a_loop(is_watched, is_sharded) for is_watched in (False, True)]
        results["transformers"] = [in_transformers(folder, each) for each in ([], [exact(9)])]
    results["too large"] = [too_large(each) for each in (exact(), ln.ManifoldDistanceMonitor())]
    results["slow"] = outlasting_the_timeout()
    torch.save(results, folder / f"{stage}_{RANK}.pt")
    dist.destroy_process_group()


if __name__ == "__main__":
    main(Path(sys.argv[1]), sys.argv[2])
