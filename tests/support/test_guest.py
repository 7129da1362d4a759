"""A measurement leaves the rest of the process alone."""

import os
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
import torch.nn.functional as F

import labelnoise_torch as ln

from ..loops import parts, tracked, train
from ..reference import mlp
from ..spy import Spy
from ..training import blobs, loader


def dtype_under_autocast():
    with torch.autocast("cpu", torch.bfloat16):
        return (torch.ones(1, 1) @ torch.ones(1, 1)).dtype


def test_autocast_is_off_in_the_measuring_thread_alone():
    seen = Spy()

    def loss_fn(model, batch):
        with ThreadPoolExecutor(1) as pool:
            seen((dtype_under_autocast(), pool.submit(dtype_under_autocast).result()))
        return F.cross_entropy(model(batch[0]), batch[1])

    ln.Objective(mlp(4, 5, 3), blobs(), loss_fn=loss_fn).gradient()
    assert set(seen.items) == {(torch.float32, torch.bfloat16)}


@pytest.mark.filterwarnings("error:.*Monitor. ")
def test_a_monitored_run_leaves_torch_and_the_environment_as_they_were():
    def marks():
        owners = torch.autocast, torch.distributed, torch.Tensor, F
        return [dict(vars(owner)) for owner in owners], dict(os.environ)

    net, optimizer = parts()
    before, tracker = marks(), tracked(net, optimizer, ln.HessianTraceMonitor(2, probes=2))
    train(net, optimizer, loader(), tracker)
    assert "curvature/trace" in tracker.measure()
    assert marks() == before
