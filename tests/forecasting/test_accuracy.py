"""The forecast against closed forms, the limit, and real SGD."""

import copy
from functools import partial

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.optim import SGD, lr_scheduler
from torch.utils.checkpoint import checkpoint

import labelnoise_torch as ln

from ..training import FLIP, blobs
from .small import Applied, ahead, classifier, flat, miss

OLM = ln.problems.OLM(8, 12, 1, distribution="rademacher", seed=0)


@pytest.mark.parametrize(
    ("options", "milestones", "clock"),
    [
        ({"lr": 0.001}, [], 200_000 * 0.001**2),
        ({"lr": 0.0002, "momentum": 0.9, "dampening": 0.5}, [], 200_000 * 0.001**2),
        # With ±1 data, weight decay λ acts as label noise with c = λ / 2η.
        ({"lr": 0.001, "weight_decay": 0.002}, [], 200_000 * (0.001**2 + 0.001 * 0.001)),
        ({"lr": 0.001}, [100], 100_000 * (0.001**2 + 0.0005**2)),
    ],
)
def test_the_sparse_model_follows_its_closed_form(options, milestones, clock):
    model = OLM.model()
    objective, sgd = OLM.objective(model), SGD(model.parameters(), **options)
    start, schedule = objective.point(), lr_scheduler.MultiStepLR(sgd, milestones, 0.5)
    options = {"scheduler": schedule, "scheduler_every": 1000, "rtol": 0.06, "seed": 0}
    found = ln.forecast(
        objective, ln.LabelNoise(2), [200_000], optimizer=sgd, batch_size=4, **options
    )
    exact = OLM.label_noise_flow(start, clock)  # c = 2² / 4
    assert miss(found.points[0], exact, OLM.project(start)) < 0.06
    assert found.trace.item() == pytest.approx(OLM.trace(exact).item(), rel=0.04)


def fitted(outputs, criterion, noise):
    model, x = nn.Sequential(nn.Linear(6, 12), nn.Tanh(), nn.Linear(12, outputs)), torch.randn(4, 6)
    y = torch.arange(4) % outputs if noise.flip else model(x).detach()
    objective = ln.Objective(model, (x, y), criterion=criterion)
    objective.load(ln.Manifold(objective.under(noise)).project(rtol=1e-2))
    return model, objective


def gap_to_the_limit(objective, noise, sgd, time, rtol):
    limit = ln.LimitingDiffusion(objective, noise, batch_size=2, optimizer=sgd)
    start, end = limit.simulate([0, time], rtol=1e-3).points[0]
    steps = [round(time / sgd.defaults["lr"] ** 2)]
    found = ln.forecast(objective, noise, steps, optimizer=sgd, batch_size=2, rtol=rtol, seed=0)
    return miss(found.points[0], end, start)


@pytest.mark.long
def test_it_approaches_the_limit_as_the_rate_halves():
    model, objective = fitted(3, F.cross_entropy, FLIP)
    rates = 0.08, 0.04, 0.02, 0.01
    gaps = [gap_to_the_limit(objective, FLIP, SGD(model.parameters(), r), 4, 0.03) for r in rates]
    assert gaps == sorted(gaps, reverse=True) and gaps[-1] < min(0.06, gaps[0] / 3)


HUBER = ln.CustomLoss(lambda z, y: F.huber_loss(z, y, reduction="none").mean(1), labels="real")


@pytest.mark.parametrize(
    ("outputs", "criterion", "noise"),
    [
        (3, F.cross_entropy, FLIP),
        (2, F.mse_loss, ln.LabelNoise(std=0.5)),
        (3, partial(F.cross_entropy, label_smoothing=0.3), FLIP),
        pytest.param(
            1, F.l1_loss, ln.LabelNoise(1, distribution="gaussian"), marks=pytest.mark.long
        ),
        pytest.param(2, HUBER, ln.LabelNoise(std=0.5), marks=pytest.mark.long),
    ],
)
def test_at_a_small_rate_it_is_the_limit_with_a_rate_for_each_layer(outputs, criterion, noise):
    model, objective = fitted(outputs, criterion, noise)
    groups = [{"params": model[0].parameters()}, {"params": model[2].parameters(), "lr": 0.002}]
    assert gap_to_the_limit(objective, noise, SGD(groups, 0.005), 2, 0.06) < 0.1


@pytest.mark.usefixtures("float64")
@pytest.mark.parametrize("nesterov", [False, True])
def test_without_any_noise_it_is_sgd_with_the_momentum_that_it_has(nesterov):
    model, (x, y) = classifier(nn.Tanh), blobs()
    model.unused = nn.Parameter(torch.ones(1))
    sgd = SGD(model.parameters(), 0.02, momentum=0.8, weight_decay=0.05, nesterov=nesterov)

    def loss_of(outputs, labels):
        return F.cross_entropy(outputs, labels) + 0.1 * model[0].weight.square().sum()

    def train(steps):
        for _ in range(steps):
            sgd.zero_grad()
            loss_of(model(x), y).backward()
            sgd.step()

    train(10)
    start = flat(model)
    found = ahead(model, (x, y), [10], None, criterion=loss_of, optimizer=sgd, batch_size=24)
    train(10)
    assert miss(found.points[0], flat(model), start) < (0.1 if nesterov else 1e-9)
    assert found.loss.item() == pytest.approx(loss_of(model(x), y).item(), rel=0.01)


def test_a_new_rate_applies_to_the_momentum_too():
    model, (x, y) = classifier(nn.Tanh), blobs()
    sgd, start = SGD(model.parameters(), 0.05, momentum=0.9), flat(model)
    schedule = lr_scheduler.MultiStepLR(sgd, [10], 0.1)
    found = ahead(model, steps=[30], noise=None, optimizer=sgd, scheduler=schedule, batch_size=24)
    for _ in range(30):
        sgd.zero_grad()
        F.cross_entropy(model(x), y).backward()
        sgd.step()
        schedule.step()
    assert miss(found.points[0], flat(model), start) < 1e-3


class OwnRelu(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        ctx.gates = x > 0
        return x * ctx.gates

    @staticmethod
    @torch.autograd.function.once_differentiable
    def backward(ctx, gradient):
        return gradient * ctx.gates


SPELLINGS = {
    "in place": torch.relu_,
    "clamp": lambda x: x.clamp(min=0),
    "mask": lambda x: x * (x > 0),
    "where": lambda x: torch.where(x > 0, x, 0),
    "abs": lambda x: (x + x.abs()) / 2,
    "maximum": lambda x: torch.maximum(x, torch.zeros(())),
    "function": OwnRelu.apply,
    "checkpoint": partial(checkpoint, F.relu, use_reentrant=False),
    "reentrant": partial(checkpoint, F.relu, use_reentrant=True),
}


@pytest.mark.usefixtures("float64")
@pytest.mark.parametrize("name", SPELLINGS)
def test_every_spelling_of_a_relu_gets_the_same_forecast(name):
    models = classifier(), classifier(lambda: Applied(SPELLINGS[name]))
    plain, other = (ahead(model, steps=[30]).points for model in models)
    torch.testing.assert_close(other, plain)


def mean_of_runs(model, data, steps, lr, size, std=0.0, dropout=0.0, runs=128):
    """Real SGD on the squared error of a ReLU network without biases, written out for many runs."""
    (x, y), first, second = data, *(p.detach().repeat(runs, 1, 1) for p in model.parameters())
    for _ in range(steps):
        rows = torch.rand(runs, len(x)).argsort(1)[:, :size]
        inputs, targets = x[rows], y[rows] + std * torch.randn(runs, size, 1).sign()
        gates = F.dropout((inputs @ first.mT > 0).float(), dropout)
        hidden = inputs @ first.mT * gates
        slopes = 2 * (hidden @ second.mT - targets) / size
        first, second = (
            first - lr * (slopes @ second * gates).mT @ inputs,
            second - lr * slopes.mT @ hidden,
        )
    points = torch.cat([first.flatten(1), second.flatten(1)], 1)
    return points.mean(0), points


def regressor(inputs, width, dropout=0.0):
    hidden = nn.Linear(inputs, width, bias=False), nn.ReLU(), nn.Dropout(dropout)
    return nn.Sequential(*hidden, nn.Linear(width, 1, bias=False))


def test_the_kinks_switch_units_off_as_in_real_runs():
    model, x = regressor(32, 64), torch.randn(8, 32)
    data, start = (x, model(x).detach()), flat(model)
    mean, points = mean_of_runs(model, data, 2500, 0.01, 4, std=1.5, runs=16)
    found = ahead(model, data, [2500], ln.LabelNoise(1.5), 0.01, F.mse_loss, rtol=0.05).points[0]

    def active(point):
        return (x @ point[: 32 * 64].view(64, 32).T > 0).float().mean().item()

    real = sum(map(active, points)) / len(points)
    assert real < active(start) - 0.1 and active(found) == pytest.approx(real, abs=0.04)
    assert (found - mean).norm() < (points - mean).norm(dim=1).mean()


@pytest.mark.parametrize("dropout", [0.0, 0.3])
def test_the_noise_of_minibatches_and_of_dropout_counts(dropout):
    """One unit cannot fit these targets. The noise alone then balances its two layers."""
    model, x = regressor(2, 1 + 3 * bool(dropout), dropout), 0.5 + torch.rand(64, 2)
    model[0].weight.data.fill_(2.0)
    model[3].weight.data.fill_(0.1)
    data = x, 0.4 * x.sum(1, keepdim=True) + torch.randn(64, 1)
    mean, _ = mean_of_runs(model, data, 2000, 0.005, 2, dropout=dropout)
    found = ahead(model, data, [2000], None, 0.005, F.mse_loss, batch_size=2, rtol=0.05)
    assert miss(found.points[0], mean, flat(model)) < 0.3


@pytest.mark.long
def test_batch_norm_is_followed_at_the_size_of_a_real_batch():
    model, data = classifier(lambda: nn.Sequential(nn.BatchNorm1d(12), nn.ReLU())), blobs()
    points = []
    for seed in range(8):
        own = copy.deepcopy(model)
        sgd = ln.NoisyOptimizer(SGD(own.parameters(), 0.02), FLIP, seed=seed)
        for rows in torch.rand(1500, 24).argsort(1)[:, :4]:
            sgd.zero_grad()
            with sgd.noisy():
                F.cross_entropy(own(data[0][rows]), data[1][rows]).backward()
            sgd.step()
        points.append(flat(own))
    points, found = torch.stack(points), ahead(model, data, [1500], lr=0.02, rtol=0.03).points[0]
    assert (found - points.mean(0)).norm() < (points - points.mean(0)).norm(dim=1).mean()
