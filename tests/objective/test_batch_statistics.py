"""With ``batch_statistics``, every measurement is of the loss that SGD sees."""

import copy

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

import labelnoise_torch as ln

from ..reference import dense_hessian, fit
from ..spy import Spy
from ..training import FLIP, blobs, same_state

pytestmark = pytest.mark.usefixtures("float64")


class ByHand(nn.Module):
    """Batch norm in elementary operations, whatever the mode."""

    def __init__(self, norm):
        super().__init__()
        self.weight, self.bias = norm.weight, norm.bias

    def forward(self, x):
        return (x - x.mean(0)) / (x.var(0, correction=0) + 1e-5).sqrt() * self.weight + self.bias


def models(activation=nn.Tanh, width=5):
    layers = nn.Linear(4, width), nn.BatchNorm1d(width), activation(), nn.Dropout(0.5)
    model = nn.Sequential(*layers, nn.Linear(width, 3))
    return model, nn.Sequential(model[0], ByHand(model[1]), model[2], model[4])


@pytest.mark.parametrize("activation", [nn.Tanh, nn.ReLU])
@pytest.mark.parametrize("size", [12, 6])
def test_curvature(activation, size):
    (model, twin), (x, y) = models(activation), blobs(12)
    batches, before = list(zip(x.split(size), y.split(size), strict=True)), copy.deepcopy(model)
    hessian = dense_hessian(
        twin, lambda: sum(F.cross_entropy(twin(a), b) for a, b in batches) / len(batches)
    )
    objective = ln.Objective(
        model.train(), batches, criterion=F.cross_entropy, batch_statistics=True
    )
    v = torch.randn(len(hessian))
    torch.testing.assert_close(objective.hvp(v), hessian @ v, rtol=1e-5, atol=1e-6)
    trace = ln.hessian_trace(objective, rtol=0, probes=len(v) - 1, seed=0)
    assert abs(trace.value - hessian.trace()) <= 4 * trace.stderr + 1e-6
    assert "with batch statistics" in trace.route and "no remainder" not in trace.route
    top = ln.top_eigenvalues(objective, seed=0).values.item()
    assert top == pytest.approx(torch.linalg.eigvalsh(hessian)[-1].item(), rel=1e-3)
    assert same_state(model, before) and all(module.training for module in model.modules())


def fitted():
    """The objectives of a model with batch norm and of its twin, at a minimiser."""
    (model, twin), (x, y) = models(width=8), blobs(6)
    batches = list(zip(x.split(3), y.split(3), strict=True))
    fit(twin, lambda: sum(F.cross_entropy(twin(a), b, label_smoothing=0.3) for a, b in batches))
    ours = ln.Objective(model, batches, criterion=F.cross_entropy, batch_statistics=True)
    return ours, ln.Objective(twin, batches, criterion=F.cross_entropy)


@pytest.mark.filterwarnings("ignore:In train mode")
def test_the_distance_and_the_drift():
    ours, theirs = fitted()
    point = ours.point() + 0.02 * torch.randn(len(ours.point()))
    results = [
        (
            ln.Manifold(objective.under(FLIP)).distance(point, method="linear").value,
            ln.LimitingDiffusion(objective, FLIP, batch_size=3).drift().total,
        )
        for objective in (ours, theirs)
    ]
    torch.testing.assert_close(*results, rtol=1e-3, atol=1e-4)


@pytest.mark.long
def test_the_manifold_and_the_limit():
    ours, theirs = fitted()
    point = ours.point() + 0.02 * torch.randn(len(ours.point()))
    results = [
        (
            ln.Manifold(objective.under(FLIP)).distance(point).value,
            ln.LimitingDiffusion(objective, FLIP, batch_size=3).simulate([0.3], point).points,
        )
        for objective in (ours, theirs)
    ]
    torch.testing.assert_close(*results, rtol=1e-3, atol=1e-4)


def test_a_frozen_norm_keeps_its_running_statistics():
    (model, _), data = models(), blobs(12)
    model[1].eval()
    found = ln.Objective(model, data, criterion=F.cross_entropy, batch_statistics=True).loss()
    torch.testing.assert_close(found, F.cross_entropy(model.eval()(data[0]), data[1]).detach())


def test_a_shuffling_loader_gives_mixed_and_full_batches():
    seen = Spy()

    def loss(model, batch):
        seen(batch[2].tolist())
        return F.cross_entropy(model(batch[0]), batch[1])

    data = DataLoader(TensorDataset(*blobs(13), torch.arange(13)), 6, True, drop_last=True)
    (objective := ln.Objective(models()[0], data, loss_fn=loss)).loss()
    seen.items.clear()
    objective.loss()
    seen = seen.items
    assert set(map(len, seen)) == {6} and set().union(*seen) == set(range(13))
    assert seen[0] != list(range(6))
