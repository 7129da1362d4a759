"""``sample_stderr`` covers the trace of a whole data set, from random subsets of it."""

import math

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import labelnoise_torch as ln

from ..reference import dense_hessian, mlp
from .layers import language_model

pytestmark = pytest.mark.usefixtures("float64")
POPULATION, SUBSETS = 3000, 150


def classifier():
    model, x = mlp(4, 8, 3), torch.randn(POPULATION, 4)
    y = (x[:, :3] + torch.randn(POPULATION, 3) / 3).argmax(1)
    optimizer = torch.optim.Adam(model.parameters(), lr=0.05)
    for _ in range(40):
        optimizer.zero_grad()
        F.cross_entropy(model(x), y).backward()
        optimizer.step()
    return model, x, y, F.cross_entropy


def padded_text():
    tokens, lengths = torch.randint(5, (POPULATION, 6)), torch.randint(1, 7, (POPULATION, 1))
    labels = tokens.masked_fill(torch.arange(6) >= lengths, -100)
    return language_model(True, width=8), tokens, labels, lambda z, y: F.cross_entropy(z.mT, y)


def unknown_loss():
    x = torch.randn(POPULATION, 3)
    return nn.Linear(3, 1), x, x[:, :1], lambda z, y: (z - y).cosh().log().mean()


@pytest.mark.long
@pytest.mark.parametrize(
    ("problem", "size", "batch_size"),
    [(classifier, 64, 64), (padded_text, 48, 48), (unknown_loss, 64, 8)],
)
def test_two_errors_cover_the_trace_of_all_the_data(problem, size, batch_size):
    model, x, y, criterion = problem()
    truth = dense_hessian(model, lambda: criterion(model(x), y)).trace().item()
    runs = []
    for seed in range(SUBSETS):
        batches = [(x[i], y[i]) for i in torch.randperm(POPULATION)[:size].split(batch_size)]
        objective = ln.Objective(model, batches, criterion=criterion)
        runs.append(ln.hessian_trace(objective, rtol=0.1, probes=4, seed=seed))
    errors = torch.tensor([run.value - truth for run in runs])
    claimed = torch.tensor([math.hypot(run.stderr, run.sample_stderr) for run in runs])
    assert (errors.abs() <= 2 * claimed).double().mean() >= 0.92
    assert claimed.median() < 1.5 * errors.std()
    assert (errors.abs() <= 2 * torch.tensor([run.stderr for run in runs])).double().mean() < 0.9


@pytest.mark.parametrize("method", ["auto", "exact", "xtrace"])
def test_it_is_the_standard_error_of_a_mean(method):
    x = torch.randn(400, 5)
    objective = ln.Objective(nn.Linear(5, 1), (x, x[:, :1]), criterion=F.mse_loss)
    expected = (2 * x.square().sum(1)).std().item() / 20
    found = ln.hessian_trace(objective, method=method, seed=0)
    assert found.sample_stderr == pytest.approx(expected, rel=0.03)


def test_an_unknown_loss_has_that_of_its_batches():
    x = torch.rand(120, 2, 2)
    objective = ln.Objective(
        nn.Linear(2, 1), [(each, each) for each in x], criterion=lambda z, y: z.square().mean()
    )
    expected = (2 * x.square().sum(2).mean(1)).std().item() / 120**0.5
    assert ln.hessian_trace(objective).sample_stderr == pytest.approx(expected, rel=0.05)


@pytest.mark.parametrize("is_ratio", [True, False])
@pytest.mark.parametrize("reduction", ["mean", "sum", "none"])
def test_padding_adds_scatter_only_where_the_divisor_is_constant(reduction, is_ratio):
    """Every token has the same trace here, so only the lengths of the sequences differ."""
    lengths = torch.randint(1, 7, (200, 1))
    labels = torch.zeros(200, 6).long().masked_fill(torch.arange(6) >= lengths, -100)

    def criterion(z, y):
        if reduction == "mean" and is_ratio:
            return F.cross_entropy(z.mT, y) / 2
        terms = F.cross_entropy(z.mT, y, reduction=reduction.replace("mean", "none"))
        return (
            terms.mean()
            if reduction == "mean"
            else terms.sum() / ((y == 0).sum() if is_ratio else 7)
        )

    objective = ln.Objective(nn.Linear(8, 3), (torch.ones(200, 6, 8), labels), criterion=criterion)
    found = ln.hessian_trace(objective, seed=0)
    expected = (
        0 if is_ratio else (lengths.double().std() / lengths.double().mean()).item() / 200**0.5
    )
    assert found.sample_stderr / found.value == pytest.approx(expected, rel=0.05, abs=1e-9)


def test_one_batch_whose_examples_interact_has_none():
    model = mlp(4, 8, 3, activation=lambda: nn.BatchNorm1d(8))
    batches = [(torch.randn(8, 4), torch.arange(8) % 3) for _ in range(3)]
    one, three = (
        ln.hessian_trace(
            ln.Objective(model, data, criterion=F.cross_entropy, batch_statistics=True), rtol=0.2
        )
        for data in (batches[:1], batches)
    )
    assert math.isnan(one.sample_stderr) and three.sample_stderr > 0
