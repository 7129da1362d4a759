"""The limit is right, or says what stands in its way."""

import math
from contextlib import suppress

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import labelnoise_torch as ln

from ..reference import fit, fitted_regressor, mlp

pytestmark = pytest.mark.usefixtures("float64")
UNIT = ln.LabelNoise(std=1)


class Apply(nn.Module):
    def __init__(self, function):
        super().__init__()
        self.function = function

    def forward(self, x):
        return self.function(self, x) if self.function.__name__ == "in_mode" else self.function(x)


def fitted(middle, criterion=F.mse_loss):
    torch.manual_seed(0)
    middle = middle if isinstance(middle, nn.Module) else Apply(middle)
    model, x = nn.Sequential(nn.Linear(3, 8), middle, nn.Linear(8, 3)), torch.randn(4, 3)
    model.double().eval()
    with torch.no_grad():
        return model, ln.Objective(model, (x, model(x)), criterion=criterion)


@pytest.mark.parametrize(
    "shaped", [torch.flatten, torch.t, lambda z: z[None], lambda z: z.reshape(-1, 1)]
)
def test_the_drift_does_not_depend_on_the_shape_of_the_outputs(shaped):
    first, second = (
        ln.LimitingDiffusion(fitted(nn.Tanh(), criterion)[1], UNIT, batch_size=2).drift().total
        for criterion in (F.mse_loss, lambda z, y: F.mse_loss(shaped(z), shaped(y)))
    )
    torch.testing.assert_close(first, second)


def test_a_loss_that_fails_on_another_batch_size_is_counted_by_its_outputs():
    first, second = (
        ln.LimitingDiffusion(fitted(nn.Tanh(), criterion)[1], UNIT).drift().total
        for criterion in (F.mse_loss, lambda z, y: F.mse_loss(z.view(2, 6), y.view(2, 6)))
    )
    torch.testing.assert_close(first, 2 * second)


def test_a_sum_that_fails_on_another_batch_size_needs_batches_of_the_runs_size():
    def summed(z, y):
        return F.mse_loss(z.view(4, 3), y, reduction="sum") / 12

    objective = fitted(nn.Tanh(), summed)[1]
    with pytest.raises(ln.AssumptionError, match=r"could not be checked.*batch_size=2\."):
        ln.LimitingDiffusion(objective, UNIT, batch_size=2).drift()
    first, second = (
        ln.LimitingDiffusion(each, UNIT, batch_size=4).drift().total
        for each in (objective, fitted(nn.Tanh())[1])
    )
    torch.testing.assert_close(first, second)


def test_data_that_the_batch_does_not_hold_is_counted_by_its_outputs():
    model, x = mlp(3, 8, 3), torch.randn(4, 3)
    y = model(x).detach()
    objective = ln.Objective(model, (x, y), criterion=F.mse_loss)
    closed = ln.Objective(model, (torch.zeros(2),), loss_fn=lambda m, _: F.mse_loss(m(x), y))
    first, second = (ln.LimitingDiffusion(each, UNIT).drift().total for each in (objective, closed))
    torch.testing.assert_close(first, second)


@pytest.mark.parametrize(
    ("size", "variance"),
    [
        (lambda x: x - 100, 2 * math.e - 5),
        (lambda x: 0.01 * ((x > 100.4) & (x < 100.7)), 0.3e-4),
    ],
)
def test_noise_that_is_zero_at_the_start_is_not_skipped(size, variance):
    """``dX = dt + size(X) dW`` from 100, until time 1."""
    objective = ln.Objective.from_function(lambda x: x[1] ** 2 / 2, torch.tensor([100.0, 0.0]))
    noise = ln.CovarianceNoise(lambda x: torch.stack([size(x[0]), 0 * x[0]])[:, None])
    limit = ln.LimitingDiffusion(objective, noise, extra_drift=lambda x: torch.eye(2)[0] + 0 * x)
    ends = limit.simulate([1.0], paths=2000, seed=0).points[:, 0, 0]
    assert ends.var().item() == pytest.approx(variance, rel=0.2)


KINKED = {
    "selu": nn.SELU(),
    "where": lambda x: torch.where(x > 0, x, 0.0),
    "mask": lambda x: x * (x > 0),
    "root of a square": lambda x: x.square().sqrt(),
    "sorted": lambda x: x.tanh().sort().values,
    "slight": lambda x: x.tanh() + 1e-3 * x.relu(),
    "steps": lambda x: x.tanh() + 0.1 * x.sign(),
}
SMOOTH = {
    "normalize": lambda x: F.normalize(x.tanh()),
    "softplus by hand": lambda x: x.relu() + (-x.abs()).exp().log1p(),
    "sharp softplus": nn.Softplus(100),
    "softmax by hand": lambda x: (x - x.amax(1, keepdim=True)).softmax(1),
    "far clamp": lambda x: x.clamp(-1e3, 1e3).tanh(),
    "elu": nn.ELU(),
}


@pytest.mark.parametrize("name", KINKED | SMOOTH)
def test_kinks_are_found_and_smooth_models_pass(name):
    problems = ln.Manifold(fitted((KINKED | SMOOTH)[name])[1]).diagnose().problems
    assert ["kinks" in problem for problem in problems] == [True] * (name in KINKED)


def test_a_pole_or_the_end_of_a_domain_is_no_kink():
    for loss in (lambda x: (x[0] / x[1] - 1) ** 2, lambda x: (x[0].log() - x[1].log()) ** 2):
        assert ln.Manifold(ln.Objective.from_function(loss, torch.full((2,), 0.1))).diagnose()


def in_mode(module, x):
    return F.dropout(x.tanh(), 0.5, module.training)


@pytest.mark.parametrize(
    ("middle", "words"),
    [
        (nn.Sequential(nn.Tanh(), nn.Dropout(0.1)), "dropout"),
        (in_mode, "dropout"),
        (nn.TransformerEncoderLayer(8, 2, 8, activation="gelu"), "dropout"),
        (nn.Sequential(nn.BatchNorm1d(8), nn.Tanh()), "batch norm"),
        (nn.Sequential(nn.Tanh(), nn.Dropout(0.0), nn.LayerNorm(8)), None),
    ],
)
def test_a_noise_of_the_model_is_reported(middle, words):
    model, objective = fitted(middle)
    assert ln.Manifold(objective).diagnose()
    model.train()
    problems = ln.Manifold(objective).diagnose().problems
    assert [words in problem for problem in problems[:1]] == [True] * bool(words)
    if words:  # with the statistics of its batch, the model is no longer fitted
        with pytest.warns(UserWarning, match=words), suppress(ln.AssumptionError):
            ln.LimitingDiffusion(objective, UNIT).drift()


def test_a_random_layer_of_the_user_is_reported():
    def in_mode(module, x):
        return x.tanh() + module.training * torch.randn_like(x)

    model, objective = fitted(in_mode)
    model.train()
    assert "random layer" in ln.Manifold(objective).diagnose().problems[0]


@pytest.mark.parametrize("route", ["dense", "Gram matrix", "iteration"])
def test_the_spectral_gap_is_checked_at_every_size(route, as_if_large):
    if route != "dense":
        as_if_large(has_gram=route == "Gram matrix")
    model, apart = mlp(3, 30, 1), torch.randn(6, 3)
    line = torch.randn(1, 3) + 3 * torch.linspace(0, 1, 20)[:, None] * torch.randn(1, 3)
    for x, is_regular in ((apart, True), (apart[[0, 1, 2, 2, 0]], True), (line, False)):
        objective = ln.Objective(model, (x, model(x).detach()), criterion=F.mse_loss)
        problems = ln.Manifold(objective).diagnose().problems
        assert ["spectral gap" in each for each in problems] == [True] * (not is_regular)
    with pytest.raises(ValueError, match="spectral gap"):
        ln.LimitingDiffusion(objective, UNIT).simulate([1])


class Factored(nn.Module):
    def __init__(self, size):
        super().__init__()
        self.factor = nn.Parameter(torch.eye(size) + 0.1 * torch.randn(size, size))

    def forward(self, sensors):
        return (sensors * (self.factor @ self.factor.T)).sum((1, 2))


@pytest.mark.long
def test_matrix_sensing_simulates_from_a_matrix_of_low_rank(as_if_large):
    u, sensors = F.normalize(torch.randn(4, 1), dim=0), torch.randn(9, 4, 4)
    data = sensors, (sensors * (u @ u.T)).sum((1, 2))
    objective = ln.Objective(Factored(4), data, criterion=F.mse_loss)
    start = ln.Manifold(objective).project(rtol=1e-4)

    def check():
        path = ln.LimitingDiffusion(objective, UNIT).simulate([0, 1], start, rtol=1e-3)
        end = path.points[0, 1].view(4, 4)
        assert path.exit_time.isinf() and (end @ end.T - u @ u.T).norm() < 1e-4
        problems = ln.Manifold(objective).diagnose(start).problems
        assert all("rank" in problem and "project()" not in problem for problem in problems)

    with pytest.warns(UserWarning, match="edge.* 4 eigenvalues"):
        check()
    as_if_large()  # the Gram matrix cannot resolve the eigenvalues that vanish, so it sees no edge
    check()


@pytest.mark.parametrize("distance", [1e-4, 1e-2])
def test_the_advice_to_project_is_given_where_it_works(distance):
    model, data = fitted_regressor()
    manifold = ln.Manifold(objective := ln.Objective(model, data, criterion=F.mse_loss))
    x = objective.point() + distance * torch.randn_like(objective.point())
    (problem,) = manifold.diagnose(x).problems
    assert "project()" in problem and manifold.diagnose(manifold.project(x))


def test_a_fitted_network_with_saturated_units_starts_in_a_few_steps():
    model, data = mlp(200, 8, 10), (torch.randn(8, 200) + 1, torch.tensor([9, 0, 0, 3, 0, 2, 7, 2]))
    model[0].weight.data *= 6
    fit(model, lambda: F.cross_entropy(model(data[0]), data[1], label_smoothing=0.2), 150)
    objective = ln.Objective(model, data, criterion=F.cross_entropy)
    limit = ln.LimitingDiffusion(objective, noise := ln.LabelNoise(flip=0.18), batch_size=16)
    with pytest.warns(UserWarning, match="edge of the manifold"):
        path = limit.simulate([0, 0.1], max_steps=60)
    first, last = (ln.hessian_trace(objective.under(noise), x).value for x in path.points[0])
    assert path.exit_time.isinf() and last < first
    with pytest.raises(ValueError, match="raise max_steps"):
        limit.simulate([0], max_steps=1)


def test_a_drift_that_is_not_finite_raises():
    circle, calls = ln.problems.Circle().objective(), []

    def limit(noise=None, extra=None):
        return ln.LimitingDiffusion(circle, noise, extra_drift=extra)

    broken = limit(extra=lambda x: calls.append(1) or x * torch.nan)
    for action in (broken.drift, lambda: broken.simulate([1])):
        with pytest.raises(FloatingPointError, match="extra_drift"):
            action()
    assert len(calls) == 2
    with pytest.raises(ValueError, match="finite"):
        limit(ln.CovarianceNoise(lambda x: (x - 5).sqrt()[:, None])).simulate([1])
    line = ln.Objective.from_function(lambda x: x[1] ** 2, torch.zeros(2))
    later = ln.LimitingDiffusion(line, None, extra_drift=lambda x: 1 + 0 * (0.5 - x).sqrt())
    with pytest.raises(ValueError, match=r"At slow time 0\.5"):
        later.simulate([1])
