"""Batches are merged for speed, and only where that leaves the loss as it is."""

import pytest
import torch
import torch.nn.functional as F

import labelnoise_torch as ln
from labelnoise_torch.objective import spec_of
from labelnoise_torch.objective.merging import merged

from ..reference import dense_hessian, mlp

pytestmark = pytest.mark.usefixtures("float64")

LOSSES = {
    "mean": (lambda z, y: F.mse_loss(z, y), 1),
    "divided_by_hand": (lambda z, y: F.mse_loss(z, y, reduction="sum") / len(y), 1),
    "sum": (lambda z, y: F.mse_loss(z, y, reduction="sum"), 3),
    "centred": (lambda z, y: F.mse_loss(z - z.mean(0), y - y.mean(0)), 3),
}


@pytest.mark.parametrize("name", LOSSES)
def test_at_an_exact_minimiser(name):
    (criterion, count), model, x = LOSSES[name], mlp(3, 5, 1), torch.randn(6, 3)
    batches = [{"x": part, "y": model(part).detach()} for part in x.split(2)]

    def loss_fn(model, batch):
        return criterion(model(batch["x"]), batch["y"])

    objective = ln.Objective(model, batches, loss_fn=loss_fn)
    assert len(merged(spec_of(objective), objective.point()).batches) == count
    values = torch.linalg.eigvalsh(
        dense_hessian(model, lambda: sum(loss_fn(model, batch) for batch in batches) / 3)
    )
    smallest = values[values > 1e-8][0].item()
    assert ln.Manifold(objective).diagnose().spectral_gap == pytest.approx(smallest, rel=1e-3)


def test_batches_of_different_shapes_stay_apart():
    batches = [(torch.randn(2, length, 3), torch.randn(2, length, 1)) for length in (2, 3)]
    objective = ln.Objective(mlp(3, 1), batches, criterion=F.mse_loss)
    assert len(merged(spec_of(objective), objective.point()).batches) == 2


def test_a_linear_term_that_sums_keeps_its_batches():
    batches = [(torch.randn(2, 3), torch.randn(2, 1)) for _ in range(3)]
    objective = ln.Objective(mlp(3, 1), batches, criterion=lambda z, y: F.mse_loss(z, y) + z.sum())
    assert len(merged(spec_of(objective), objective.point()).batches) == 3


def test_large_activations_keep_their_batches_also_in_frozen_layers():
    model = mlp(1, 2**16, 1)
    model[0].requires_grad_(False)
    batches = [(torch.randn(8, 1), torch.randn(8, 1))] * 20
    objective = ln.Objective(model, batches, criterion=F.mse_loss)
    assert len(merged(spec_of(objective), objective.point()).batches) == 20
