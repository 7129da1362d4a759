"""Batches are merged for speed, and only where that leaves the loss as it is."""

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import labelnoise_torch as ln

from ..reference import dense_hessian, mlp
from ..spy import Spy

pytestmark = pytest.mark.usefixtures("float64")

# name: the loss, and the examples in a batch as it is measured
LOSSES = {
    "mean": (lambda z, y: F.mse_loss(z, y), 6),
    "divided_by_hand": (lambda z, y: F.mse_loss(z, y, reduction="sum") / len(y), 6),
    "sum": (lambda z, y: F.mse_loss(z, y, reduction="sum"), 2),
    "centred": (lambda z, y: F.mse_loss(z - z.mean(0), y - y.mean(0)), 2),
}


@pytest.mark.parametrize("name", LOSSES)
def test_at_an_exact_minimiser(name):
    (criterion, size), model, x, sizes = LOSSES[name], mlp(3, 2, 1), torch.randn(6, 3), Spy()
    batches = [{"x": part, "y": model(part).detach()} for part in x.split(2)]

    def loss_fn(model, batch):
        sizes(len(batch["x"]))
        return criterion(model(batch["x"]), batch["y"])

    values = torch.linalg.eigvalsh(
        dense_hessian(model, lambda: sum(loss_fn(model, batch) for batch in batches) / 3)
    )
    found = ln.Manifold(ln.Objective(model, batches, loss_fn=loss_fn)).diagnose()
    assert found.spectral_gap == pytest.approx(values[values > 1e-8][0].item(), rel=1e-3)
    assert sizes.items[-1] == size


def measured_size(model, batches, criterion=F.mse_loss):
    """The examples in the last batch on which a distance has evaluated the loss."""
    sizes = Spy()

    def watched(outputs, target):
        sizes(len(target))
        return criterion(outputs, target)

    ln.Manifold(ln.Objective(model, batches, criterion=watched)).distance(max_iterations=1)
    return sizes.items[-1]


@pytest.mark.parametrize(("lengths", "size"), [((3, 3), 4), ((2, 3), 2)])
def test_batches_of_different_shapes_stay_apart(lengths, size):
    batches = [(torch.randn(2, length, 3), torch.randn(2, length, 1)) for length in lengths]
    assert measured_size(mlp(3, 1), batches) == size


def test_a_linear_term_that_sums_keeps_its_batches():
    batches = [(torch.randn(2, 3), torch.randn(2, 1)) for _ in range(3)]
    assert measured_size(mlp(3, 1), batches, lambda z, y: F.mse_loss(z, y) + z.sum()) == 2


class Roomy(nn.Module):
    """A frozen layer that takes room for so many numbers, and never fills it."""

    def __init__(self, numbers):
        super().__init__()
        self.numbers = numbers

    def forward(self, x):
        x.new_empty(self.numbers)
        return x


@pytest.mark.parametrize(("numbers", "size"), [(2**20, 6), (2**23, 2)])
def test_large_activations_keep_their_batches_also_in_frozen_layers(numbers, size):
    batches = [(torch.randn(2, 3), torch.randn(2, 1)) for _ in range(3)]
    assert measured_size(nn.Sequential(Roomy(numbers), nn.Linear(3, 1)), batches) == size
