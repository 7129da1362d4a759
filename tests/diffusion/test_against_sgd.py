"""Ensembles of real SGD come closer to the simulated limit as the learning rate falls."""

import pytest
import torch
import torch.nn.functional as F
from scipy.stats import wasserstein_distance
from torch import vmap

import labelnoise_torch as ln

pytestmark = pytest.mark.usefixtures("float64")
LONG = pytest.mark.long


def ensemble(start, runs, loss, noise, rate, time, momentum=0.0, decay=0.0):
    """One row for each run. ``rate`` is the effective one, and ``decay`` is λ / η."""
    x = start.repeat(runs, 1).requires_grad_()
    sgd = torch.optim.SGD([x], rate * (1 - momentum), momentum, weight_decay=decay * rate)
    optimizer = ln.NoisyOptimizer(sgd, noise, seed=0)
    while optimizer.slow_time < time - 1e-9:
        optimizer.zero_grad()
        with optimizer.noisy():
            loss(x).backward()
        optimizer.step()
    return x.detach()


@pytest.mark.parametrize(
    ("momentum", "decay"),
    [(0.7, 1.0), *(pytest.param(*each, marks=LONG) for each in [(0, 0), (0.7, 0), (0, 1.0)])],
)
def test_label_noise(momentum, decay):
    problem, noise, runs = ln.problems.OLM(3, 5, 1, seed=1), ln.LabelNoise(std=1.5), 150
    diffusion = ln.LimitingDiffusion(
        problem.objective(), noise, batch_size=3, extra_drift=lambda x: -decay * x
    )
    start, end = diffusion.simulate([0, 0.2]).points[0]

    def loss(x):
        return (
            F.mse_loss(problem.weights(x) @ problem.inputs.T, problem.targets.expand(runs, -1))
            * runs
            / 2
        )

    def error(rate):
        points = ensemble(start, runs, loss, noise, rate, 0.2, momentum, decay)
        return (torch.stack([problem.project(p) for p in points]).mean(0) - end).norm() / (
            end - start
        ).norm()

    coarse, fine = error(0.04), error(0.01)
    assert fine < 0.5 * coarse and fine < 0.08


@pytest.mark.parametrize("kind", ["isotropic", pytest.param("correlated", marks=LONG)])
def test_gradient_noise(kind):
    circle, start = ln.problems.Circle(), torch.tensor([0.0, 1.0])
    runs, noise = 3000, ln.IsotropicNoise(1)
    joint = noise
    if kind == "correlated":
        runs, direction = 700, torch.tensor([[1.0], [0.8]])
        blocks = torch.block_diag(*[direction] * runs)
        noise, joint = ln.CovarianceNoise(lambda _: direction), ln.CovarianceNoise(lambda _: blocks)
    limit = (
        ln.LimitingDiffusion(circle.objective(), noise)
        .simulate([0.36], start, paths=3000, seed=0)
        .points
    )

    def error(rate):
        points = ensemble(start, runs, lambda x: vmap(circle.loss)(x).sum(), joint, rate, 0.36)
        return sum(wasserstein_distance(points[:, i], limit[:, 0, i]) for i in range(2))

    coarse, fine = error(0.12), error(0.015)
    assert fine < 0.6 * coarse and fine < 0.09
