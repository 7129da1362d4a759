"""At ``strength = η c / 4``, SGD with the penalty goes where label noise would take it."""

import copy

import pytest
import torch
import torch.nn.functional as F

import labelnoise_torch as ln

from ...reference import fit, flat, mlp, smoothing
from .oracle import gradients

BATCH = 4
# The loss with the penalty, the one that the noise perturbs, that noise, and its size c.
KINDS = {
    "mse": (F.mse_loss, F.mse_loss, ln.LabelNoise(std=1.0), 2 / (BATCH * 3)),
    "cross_entropy": (
        torch.nn.CrossEntropyLoss(label_smoothing=smoothing(0.3, 3)),
        F.cross_entropy,
        ln.LabelNoise(flip=0.3),
        1 / BATCH,
    ),
}


@pytest.mark.parametrize("kind", ["mse", pytest.param("cross_entropy", marks=pytest.mark.long)])
def test_the_error_falls_with_the_learning_rate(kind, float64):
    expected, clean, noise, c = KINDS[kind]
    x, y = (
        torch.randn(BATCH, 3),
        torch.randn(BATCH, 3) / 2 if kind == "mse" else torch.arange(4) % 3,
    )
    fitted = mlp(3, 8, 3)
    fit(fitted, lambda: expected(fitted(x), y))
    limit = ln.LimitingDiffusion(ln.Objective(fitted, (x, y), criterion=clean), noise, batch_size=4)
    start, end = limit.simulate([0, 2]).points[0]

    def error(rate):
        model = copy.deepcopy(fitted)
        sgd = torch.optim.SGD(model.parameters(), rate)
        optimizer = ln.NoisyOptimizer(sgd, penalty=ln.TracePenalty(rate * c / 4), seed=0)
        gradients(model, optimizer, lambda: expected(model(x), y), round(2 / rate**2))
        return (flat(model.parameters()) - end).norm() / (end - start).norm()

    coarse, middle, fine = map(error, (0.2, 0.1, 0.05))
    assert fine < 0.75 * middle < 0.75**2 * coarse and fine < 0.16
