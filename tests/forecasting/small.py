"""Small problems, and a short way to forecast them."""

import torch
import torch.nn.functional as F
from torch import nn

import labelnoise_torch as ln

from ..training import FLIP, blobs


def classifier(middle=nn.ReLU):
    torch.manual_seed(0)
    return nn.Sequential(nn.Linear(4, 12), middle(), nn.Linear(12, 3))


def ahead(model, data=None, steps=(60,), noise=FLIP, lr=0.05, criterion=F.cross_entropy, **options):
    objective = ln.Objective(model, blobs() if data is None else data, criterion=criterion)
    sgd = torch.optim.SGD(model.parameters(), lr)
    options = {"optimizer": sgd, "batch_size": 4, "seed": 0, "rtol": 0.1, **options}
    return ln.forecast(objective, noise, steps, **options)


def flat(model):
    return nn.utils.parameters_to_vector(model.parameters()).detach()


def miss(found, expected, start):
    """As a share of the distance moved."""
    return ((found - expected).norm() / (expected - start).norm()).item()


class Applied(nn.Module):
    def __init__(self, function):
        super().__init__()
        self.function = function

    def forward(self, x):
        return self.function(x)
