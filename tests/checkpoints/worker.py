"""One rank of a run under FSDP2, which saves a distributed checkpoint."""

import sys
from pathlib import Path

import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
import torch.nn.functional as F
from torch.distributed.checkpoint.state_dict import get_state_dict
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard

import labelnoise_torch as ln

from ..training import blobs
from .models import network

if __name__ == "__main__":
    folder, stage = Path(sys.argv[1]), sys.argv[2]
    dist.init_process_group("gloo")
    model = fully_shard(network(1), mesh=init_device_mesh("cpu", (2,)))
    optimizer = torch.optim.Adam(model.parameters())
    weights, moments = get_state_dict(model, optimizer)
    dcp.save(
        {"model": weights, "optimizer": moments, "step": 700}, checkpoint_id=folder / "run/step_3"
    )

    share = tuple(each[dist.get_rank() :: 2] for each in blobs())
    a, b = (
        ln.Objective(network(seed), share, criterion=F.cross_entropy, distributed=True)
        for seed in (0, 1)
    )
    found = ln.compare(a, b, rtol=0)
    result = {
        "rows": [ln.measure_checkpoints(a, folder / "run", out=folder / "out") for _ in range(2)],
        "comparison": (found.difference, found.stderr, found.examples),
        "by_example": ln.hessian_trace(b).by_example,
        "losses": ln.landscape(b, points=3, seed=0).losses,
    }
    torch.save(result, folder / f"{stage}_{dist.get_rank()}.pt")
    dist.destroy_process_group()
