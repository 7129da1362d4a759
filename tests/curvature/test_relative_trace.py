"""``scale="weights"`` gives the dense ``Σ wᵢ² Hᵢᵢ``, and rescaling leaves it as it is."""

from contextlib import nullcontext

import pytest
import torch
import torch.nn.functional as F
from hypothesis import given
from hypothesis import strategies as st
from torch import nn

import labelnoise_torch as ln
from labelnoise_torch import accelerators

from ..reference import dense_hessian, flat, mlp, trainable
from .dense import language_model, of_cross_entropy
from .layers import diagonal_blocks, shares_of, with_hessian
from .test_coverage import CASES
from .zoo import DIFFERENCES, FAST, ZOO, Custom, build, cross_entropy

pytestmark = pytest.mark.usefixtures("float64")


def relative(objective, **options):
    return ln.hessian_trace(objective, scale="weights", **{"seed": 0, **options})


def dense_shares(model, matrix):
    return diagonal_blocks(model, matrix, "weights")


@pytest.mark.parametrize("name", ZOO)
def test_model(name):
    model, batch, hessian = with_hessian(name)
    objective = ln.Objective(model.eval(), batch, loss_fn=cross_entropy)
    found = relative(objective, rtol=0.03, probes=len(hessian) - 1)
    assert abs(found.value - dense_shares(model, hessian).sum()) <= 4 * found.stderr + 1e-6
    assert found.scale == "weights" and (ZOO[name][2] != FAST or "per-example" in found.route)


@pytest.mark.parametrize("name", [name for name in ZOO if ZOO[name][2] != DIFFERENCES])
def test_gauss_newton_share_of_every_parameter(name, small_chunks):
    model, batch = build(name)
    expected = dense_shares(model, of_cross_entropy(model.eval(), batch))
    objective = ln.Objective(model, batch, loss_fn=cross_entropy)
    for route in (nullcontext, accelerators.disabled):
        with route():
            found = relative(objective, matrix="gauss_newton", rtol=0)
        assert found.route.startswith("exact per-example")
        torch.testing.assert_close(shares_of(found), expected)


def test_a_table_that_is_also_the_last_layer():
    model, batch = language_model()
    objective = ln.Objective(model, batch, loss_fn=cross_entropy)
    found = relative(objective, matrix="gauss_newton", rtol=0)
    torch.testing.assert_close(
        shares_of(found), dense_shares(model, of_cross_entropy(model, batch))
    )


@pytest.mark.parametrize(
    "method", ["exact", "xtrace", pytest.param("hutchinson", marks=pytest.mark.long)]
)
def test_method_at_another_point(method):
    model, batch, hessian = with_hessian("tanh")
    objective, x = ln.Objective(model, batch, loss_fn=cross_entropy), flat(trainable(model))
    truth = dense_shares(model, hessian).sum()
    objective.load(torch.zeros_like(x))
    found = relative(objective, x=x, method=method, rtol=0.03)
    assert abs(found.value - truth) <= 4 * found.stderr + 1e-6 < 0.15 * truth


@pytest.mark.parametrize("kind", ["linear", "convolution"])
def test_wide_layers_on_a_few_positions(kind):
    """Their probes have a sign for each row and each column, and not for each entry."""
    layer = nn.Linear(20, 20) if kind == "linear" else nn.Conv1d(10, 20, 2)
    model = nn.Sequential(layer, Custom(lambda _, x: x * x), nn.Flatten(), nn.Linear(40, 2))
    model[3].weight.data[0] += 0.1  # so that the remainder is large
    batch = torch.randn(16, *((2, 20) if kind == "linear" else (10, 3))), torch.ones(16).long()
    hessian = dense_hessian(model, lambda: cross_entropy(model, batch))
    objective, truth = (
        ln.Objective(model, batch, loss_fn=cross_entropy),
        dense_shares(model, hessian),
    )
    found = relative(objective, rtol=0, probes=400)
    remainder = found.value - relative(objective, rtol=0, matrix="gauss_newton").value
    assert abs(found.value - truth.sum()) <= 4 * found.stderr < 0.1 * remainder


@given(st.lists(st.floats(0.05, 20), min_size=6, max_size=6))
def test_rescaling_relu_units(factors):
    torch.manual_seed(0)
    model, factors = mlp(4, 6, 3, activation=nn.ReLU).double(), torch.tensor(factors).double()
    batch = torch.randn(9, 4).double(), torch.arange(9) % 3
    objective = ln.Objective(model, batch, criterion=F.cross_entropy)
    before = relative(objective, rtol=0)
    with torch.no_grad():
        model[0].weight *= factors[:, None]
        model[0].bias *= factors
        model[2].weight /= factors
    assert relative(objective, rtol=0).by_parameter == pytest.approx(before.by_parameter)


def test_rescaling_a_low_rank_pair_moves_only_the_plain_trace():
    def forward(m, x):
        return m.head((m.base(x) + m.b(m.a(x))).tanh().mean(1))

    pair = {"a": nn.Linear(8, 2, bias=False), "b": nn.Linear(2, 8, bias=False)}
    frozen = {"base": nn.Linear(8, 8), "head": nn.Linear(8, 3)}
    model = Custom(forward, **pair, **{k: m.requires_grad_(False) for k, m in frozen.items()})
    objective = ln.Objective(
        model, (torch.randn(8, 5, 8), torch.arange(8) % 3), loss_fn=cross_entropy
    )
    options = {"rtol": 0, "probes": 20, "seed": 0}
    before = ln.hessian_trace(objective, **options), relative(objective, **options)
    model.a.weight.data *= 10
    model.b.weight.data /= 10
    assert ln.hessian_trace(objective, **options).value > 5 * before[0].value
    assert relative(objective, **options).value == pytest.approx(before[1].value)


def test_an_unknown_scale_is_refused():
    with pytest.raises(ValueError, match=r"scale must be one of.*weights"):
        ln.hessian_trace(ln.problems.Circle().objective(), scale="filter")


@pytest.mark.long
@pytest.mark.parametrize("name", CASES)
def test_two_standard_errors_cover_the_truth_and_its_shares(name):
    problem, options, _ = CASES[name]
    model, batches, loss = problem()
    hessian = dense_hessian(model, lambda: sum(loss(model, b) for b in batches) / len(batches))
    objective, truth = ln.Objective(model, batches, loss_fn=loss), dense_shares(model, hessian)
    runs = [relative(objective, seed=seed, **options) for seed in range(200)]
    slack = 1e-6 * truth.abs().sum()
    assert sum(abs(run.value - truth.sum()) <= 2 * run.stderr + slack for run in runs) >= 182
    errors = torch.tensor([[*run.by_parameter_stderr.values()] for run in runs])
    misses = (torch.stack([shares_of(run) for run in runs]) - truth).abs()
    assert (misses <= 2 * errors + slack).sum(0).min() >= 170
