"""A network with batch norm, whose running statistics matter."""

import torch
import torch.nn.functional as F
from torch import nn

import labelnoise_torch as ln

from ..training import blobs


def network(seed=0, width=6):
    torch.manual_seed(seed)
    model = nn.Sequential(
        nn.Linear(4, width), nn.BatchNorm1d(width), nn.ReLU(), nn.Linear(width, 3)
    )
    model(3 * torch.randn(20, 4) + 1)
    return model.eval()


def objective_of(model, **options):
    return ln.Objective(model, blobs(), criterion=F.cross_entropy, **options)


def trace_of(objective):
    return ln.hessian_trace(objective, rtol=0, probes=8, seed=0).value
