"""The diagonal, and its error bars, against dense matrices."""

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

import labelnoise_torch as ln

from ..reference import dense_hessian, mlp
from .dense import dense_gauss_newton, focal, language_model, of_cross_entropy
from .zoo import DIFFERENCES, FAST, ZOO, build, cross_entropy

pytestmark = pytest.mark.usefixtures("float64")


def true_diagonal(model, loss):
    return dense_hessian(model, loss).diagonal()


def coverage(results, truth):
    """Among the entries that were sampled. The others have to be right."""
    errors = torch.stack([(each.value - truth).abs() for each in results])
    bars = torch.stack([2 * each.stderr for each in results])
    assert (errors[bars < 1e-12] < 1e-7).all()
    return (errors <= bars)[bars >= 1e-12].double().mean().item()


@pytest.mark.usefixtures("small_chunks")
@pytest.mark.parametrize("name", [name for name in ZOO if ZOO[name][2] != DIFFERENCES])
def test_gauss_newton_diagonal_of_every_model(name):
    model, batch = build(name)
    objective = ln.Objective(model, batch, loss_fn=cross_entropy)
    # With a larger budget these models would get a product with each unit vector.
    found = ln.hessian_diagonal(objective, matrix="gauss_newton", probes=16)
    torch.testing.assert_close(found.value, of_cross_entropy(model.eval(), batch).diagonal())
    assert found.converged and not found.stderr.any() and found.route.startswith("exact per-")
    assert ZOO[name][2] != FAST or (found.probes == 2 and "whole-batch" not in found.route)


@pytest.mark.parametrize("length", [2, 5])
def test_a_tied_table_is_enumerated_where_that_costs_less(length):
    model, batch = language_model(words=10, length=length)
    objective = ln.Objective(model, batch, loss_fn=cross_entropy)
    found = ln.hessian_diagonal(objective, matrix="gauss_newton", rtol=1e-3, seed=0)
    assert found.route == "exact per-example Gauss-Newton squares"
    assert found.probes == 16 + 9 * length and not found.stderr.any()
    torch.testing.assert_close(found.value, of_cross_entropy(model, batch).diagonal())


@pytest.mark.parametrize(
    ("name", "options", "route"),
    [
        ("tied", {}, "exact"),
        ("grouped_dilated", {"rtol": 1e-4}, "exact"),  # not tiny, but dearer to sample
        ("relu_cnn", {"probes": 16}, "exact per-example Gauss-Newton squares + no remainder"),
    ],
)
def test_exact_routes_of_the_hessian(name, options, route):
    model, batch = build(name)
    found = ln.hessian_diagonal(ln.Objective(model, batch, loss_fn=cross_entropy), **options)
    assert found.route == route and found.converged and not found.stderr.any()
    truth = true_diagonal(model, lambda: cross_entropy(model, batch))
    torch.testing.assert_close(found.value, truth, rtol=1e-5, atol=1e-7)


@pytest.mark.parametrize("matrix", ["hessian", "gauss_newton"])
def test_coverage_on_a_language_model(matrix):
    model, batch = language_model(width=4)
    objective = ln.Objective(model, batch, loss_fn=cross_entropy)
    truth = of_cross_entropy(model, batch).diagonal()
    if matrix == "hessian":
        truth = true_diagonal(model, lambda: cross_entropy(model, batch))
    results = [ln.hessian_diagonal(objective, matrix=matrix, probes=8, seed=s) for s in range(5)]
    assert 0.93 < coverage(results, truth) < 0.99
    assert not any(each.converged for each in results) and "NOT converged" in str(results[0])


LOSSES = {
    "decay": (lambda z, y: F.cross_entropy(z, y) + z.pow(4).mean(), "remainder"),
    "root": (lambda z, y: F.cross_entropy(z, y).sqrt(), "remainder"),
    "concave": (ln.CustomLoss(focal, labels="classes"), "remainder"),
    "unknown": (lambda z, y: z.logsumexp(1).square().mean(), "Hutchinson"),
}


@pytest.mark.parametrize("name", LOSSES)
def test_coverage_on_any_loss(name):
    (criterion, route), model = LOSSES[name], mlp(4, 10, 3)
    x, y = 3 * torch.randn(6, 4), torch.randint(3, (6,))
    objective = ln.Objective(model, (x, y), criterion=criterion)
    results = [ln.hessian_diagonal(objective, rtol=0, probes=20, seed=s) for s in range(5)]
    assert results[0].route.endswith(route)
    assert 0.92 < coverage(results, true_diagonal(model, lambda: criterion(model(x), y))) < 0.99


def test_the_concave_part_is_subtracted():
    model, x, y = mlp(4, 10, 3), 3 * torch.randn(6, 4), torch.randint(3, (6,))
    objective = ln.Objective(model, (x, y), criterion=ln.CustomLoss(focal, labels="classes"))
    found = ln.hessian_diagonal(objective, matrix="gauss_newton")
    dense = dense_gauss_newton(model, model(x), lambda z: focal(z, y).mean())
    assert found.probes == 3
    torch.testing.assert_close(found.value, dense.diagonal())


def test_a_shuffled_loader_stops_at_the_tolerance_and_leaves_the_random_state():
    model, x, y = mlp(2, 2, 70), torch.randn(7, 2), torch.randint(70, (7,))
    loader = DataLoader(TensorDataset(x, y), 4, shuffle=True)
    objective, state = ln.Objective(model, loader, criterion=F.cross_entropy), torch.get_rng_state()
    results = [ln.hessian_diagonal(objective, rtol=0.12, seed=s) for s in (0, 1, 0)]
    assert torch.equal(state, torch.get_rng_state())
    assert torch.equal(results[0].value, results[-1].value)
    for found in results:
        assert found.converged and found.probes > 32 and found.route.startswith("sampled")
        assert 0.06 < found.stderr.norm() / found.value.norm() <= 0.12
    truth = true_diagonal(model, lambda: F.cross_entropy(model(x), y))
    assert 0.92 < coverage(results, truth) < 0.99


def test_batch_statistics():
    model = nn.Sequential(nn.Linear(4, 8), nn.BatchNorm1d(8), nn.ReLU(), nn.Linear(8, 3))
    batch = torch.randn(12, 4), torch.randint(3, (12,))
    objective = ln.Objective(model, batch, loss_fn=cross_entropy, batch_statistics=True)
    results = [ln.hessian_diagonal(objective, probes=12, seed=s) for s in range(6)]
    assert "whole-batch" in results[0].route and "batch statistics" in results[0].route
    truth = true_diagonal(model, lambda: cross_entropy(model.train(), batch))
    assert 0.92 < coverage(results, truth) < 0.995


@pytest.mark.filterwarnings("ignore:This loss is averaged")
def test_the_error_includes_that_of_sampled_labels():
    def rooted(z, y):
        return F.cross_entropy(z, y).sqrt()

    model, x, y = mlp(2, 2, 3), torch.randn(4, 2), torch.randint(3, (4,))
    every = torch.cartesian_prod(*[torch.arange(3)] * 4)
    chances = torch.where(every == y, 0.7, 0.15).prod(1)

    def expected():
        return chances @ (-model(x).log_softmax(1)[torch.arange(4), every].mean(1)).sqrt()

    objective = ln.Objective(model, (x, y), criterion=rooted).under(ln.LabelNoise(flip=0.3))
    found = ln.hessian_diagonal(objective, rtol=1e-6)
    assert "fixed draws" in found.route and "exact" not in found.route and not found.converged
    assert coverage([found], true_diagonal(model, expected)) > 0.75  # the entries err together
    assert found.stderr.norm() < 0.05 * found.value.norm()


def test_too_few_probes_claim_no_error_and_float32_stays():
    model, batch = language_model()
    objective = ln.Objective(model.float(), batch, loss_fn=cross_entropy)
    found = ln.hessian_diagonal(objective, probes=2, rtol=10)
    assert found.value.dtype == found.stderr.dtype == torch.float32
    assert found.value.isfinite().all() and found.stderr.isinf().all() and not found.converged


def test_bad_input():
    objective = ln.Objective.from_function(lambda x: x.abs().sqrt().sum(), torch.zeros(100))
    with pytest.raises(FloatingPointError, match="not finite"):
        ln.hessian_diagonal(objective)
    for options in ({"probes": 0}, {"rtol": -1}):
        with pytest.raises(ValueError, match=next(iter(options))):
            ln.hessian_diagonal(objective, **options)
