"""The distance, against gradient flow and against least squares."""

import copy

import pytest
import torch
import torch.nn.functional as F
from sklearn.datasets import load_breast_cancer, load_wine
from torch import nn

import labelnoise_torch as ln

from ..reference import fit, fitted_regressor, flat, mlp, smoothing
from ..training import FLIP
from .test_manifold import layer_norm_classifier


def in_mid_run(sizes, activation, steps):
    model, x, y = mlp(*sizes, activation=activation), torch.randn(48, 20), torch.arange(48) % 3
    optimizer = ln.NoisyOptimizer(torch.optim.SGD(model.parameters(), lr=0.2), FLIP, seed=0)
    for batch in torch.randint(48, (steps, 8)):
        optimizer.zero_grad()
        with optimizer.noisy():
            F.cross_entropy(model(x[batch]), y[batch]).backward()
        optimizer.step()
    return model, x, y


def by_gradient_descent(model, x, y):
    follower = copy.deepcopy(model)
    optimizer = torch.optim.SGD(follower.parameters())
    for step in range(1500):
        optimizer.param_groups[0]["lr"] = 0.05 if step < 200 else 0.5
        optimizer.zero_grad()
        F.cross_entropy(follower(x), y, label_smoothing=smoothing(0.2, 3)).backward()
        optimizer.step()
    return (flat(follower.parameters()) - flat(model.parameters())).norm().item()


@pytest.mark.parametrize("activation", [nn.Tanh, nn.ReLU])
@pytest.mark.parametrize(
    "seed", [pytest.param(n, marks=[] if n in (0, 3) else pytest.mark.long) for n in range(10)]
)
def test_in_mid_run_it_is_that_of_gradient_flow(activation, seed):
    torch.manual_seed(seed)
    sizes = (20, 64, 3) if seed % 2 else (20, 32, 32, 3)
    model, x, y = in_mid_run(sizes, activation, steps=60 * seed)
    found = ln.Manifold(
        ln.Objective(model, (x, y), criterion=F.cross_entropy).under(FLIP)
    ).distance()
    assert found.converged and 0 <= found.excess_left <= 1e-3
    assert found.value == pytest.approx(by_gradient_descent(model, x, y), rel=0.1)


@pytest.mark.parametrize("method", ["descent", "linear"])
@pytest.mark.parametrize("targets", ["reachable", "unreachable", "few"])
@pytest.mark.parametrize("load", [load_wine, load_breast_cancer])
def test_on_unscaled_features_it_is_right_or_not_converged(load, targets, method):
    x, y = (torch.tensor(column).float() for column in load(return_X_y=True))
    y = x @ torch.randn(x.shape[1]) if targets == "reachable" else y
    x, y = (x[::20], y[::20]) if targets == "few" else (x, y)
    objective = ln.Objective(nn.Linear(x.shape[1], 1), (x, y[:, None]), criterion=F.mse_loss)
    rows = F.pad(x, (0, 1), value=1).double()
    truth = (torch.linalg.pinv(rows) @ (rows @ objective.point().double() - y)).norm().item()
    found = ln.Manifold(objective).distance(method=method)
    assert found.converged or load is load_breast_cancer  # whose condition number is 1e12
    assert not found.converged or found.value == pytest.approx(truth, rel=0.02)


def assert_distance_is(truth, manifold, model, x, methods):
    for dtype in (torch.float64, torch.float32):
        model.to(dtype)
        for method in methods:
            found = manifold.distance(x.to(dtype), method=method)
            assert found.converged and found.value == pytest.approx(truth, rel=0.01)
            assert str(found) == repr(found) == f"{found.value:.4g} (converged)"
            short = manifold.distance(x.to(dtype), max_iterations=2, method=method)
            assert not short.converged and short.iterations == 2 and "NOT converged" in str(short)
    model.double()


@pytest.mark.parametrize("case", ["regression", "classifier"])
def test_near_the_manifold_it_is_that_to_the_projection(float64, case):
    model, data = fitted_regressor(sizes=(3, 8, 2))
    objective = ln.Objective(model, data, criterion=F.mse_loss)
    if case == "classifier":
        model, objective = layer_norm_classifier()
    manifold, methods = ln.Manifold(objective), ["descent", "linear"]
    on = manifold.project()
    for method in methods:
        there = manifold.distance(on, method=method)
        assert there.converged and there.value < 1e-7
    x = on + 2e-3 * F.normalize(torch.randn_like(on), dim=0)
    truth = (x - manifold.project(x, rtol=1e-5)).norm().item()
    assert_distance_is(truth, manifold, model, x, methods)
    if case == "regression":  # other losses with the same minimisers
        root, unknown = (
            ln.Manifold(ln.Objective(model, data, criterion=criterion))
            for criterion in (
                lambda z, y: F.mse_loss(z, y).sqrt(),
                lambda z, y: (z - y).cosh().mean(),
            )
        )
        there = unknown.distance(on)
        assert there.converged and there.value < 1e-7
        for other in (root, unknown):
            assert_distance_is(truth, other, model, x, ["descent"])


def test_it_is_zero_at_a_minimiser_that_fits_nothing(float64):
    model, x, y = nn.Linear(2, 1), torch.randn(20, 2), torch.randn(20, 1)
    fit(model, lambda: F.mse_loss(model(x), y))
    manifold = ln.Manifold(ln.Objective(model, (x, y), criterion=F.mse_loss))
    found = manifold.distance()
    assert found.converged and found.value < 1e-7 and found.excess_left == pytest.approx(1)
    assert "cannot be fitted" in manifold.diagnose().problems[0]


def test_a_flat_direction_behind_a_steep_one_is_found(float64):
    valley = ln.Objective.from_function(lambda x: x[0] ** 2 + 1e-7 * x[1] ** 2, torch.ones(2))
    found = ln.Manifold(valley).distance()
    assert found.converged and found.value == pytest.approx(2**0.5, rel=0.01)


def test_a_large_loss_of_unknown_form_is_descended(float64):
    centre, scales = torch.randn(6000), 1 + 9 * torch.rand(6000)
    bowl = ln.Objective.from_function(lambda x: scales @ (x - centre).cosh(), torch.zeros(6000))
    found = ln.Manifold(bowl).distance()
    assert found.converged and found.excess_left is None
    assert found.value == pytest.approx(centre.norm().item())
    with pytest.raises(ln.AssumptionError, match='method="descent"'):
        ln.Manifold(bowl).distance(method="linear")
    with pytest.raises(ValueError, match="method must be one of"):
        ln.Manifold(bowl).distance(method="newton")


def by_hand(z, y):
    return -z.log_softmax(1).gather(1, y[:, None]).mean()


@pytest.mark.parametrize("width", [4, 700])
@pytest.mark.parametrize(
    ("criterion", "has_minimiser"),
    [
        (by_hand, False),
        (lambda z, y: F.mse_loss(z.sigmoid(), F.one_hot(y, 3).to(z)), False),
        (lambda z, y: F.multi_margin_loss(z, y, p=2), True),
    ],
)
def test_a_loss_that_falls_for_ever_does_not_converge(float64, criterion, has_minimiser, width):
    data = torch.randn(3, 4), torch.arange(3)
    found = ln.Manifold(ln.Objective(mlp(4, width, 3), data, criterion=criterion)).distance()
    assert found.converged == has_minimiser


def test_nor_does_it_have_a_projection(float64):
    objective = ln.Objective(mlp(4, 4, 3), (torch.randn(3, 4), torch.arange(3)), criterion=by_hand)
    with pytest.raises(ln.AssumptionError, match="no finite minimiser"):
        ln.Manifold(objective).project(rtol=1e-3)
