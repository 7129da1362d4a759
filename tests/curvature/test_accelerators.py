"""The accelerators give the numbers of the plain route, and both give those of a dense Hessian."""

from contextlib import nullcontext

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import labelnoise_torch as ln
from labelnoise_torch import accelerators
from labelnoise_torch.curvature import quick_trace

from ..reference import dense_hessian
from .layers import FROM_THE_ZOO, LAYERS, build_layers, diagonal_blocks, flat, repeated, shares_of
from .test_coverage import CASES, truth_of
from .test_drawn import true_shares
from .zoo import cross_entropy

pytestmark = pytest.mark.usefixtures("float64")
# Whether passes stop half way. They may not where a curved layer has no closed form.
IS_HALVED = {
    **dict.fromkeys(["layer_norm", "attention", "rms_norm", "batch_statistics"], True),
    "written-out GELU": True,
    **dict.fromkeys(["group_norm_silu", "attention_time_major"], False),
}


@pytest.fixture
def unshared(monkeypatch):
    """The norms keep probes of their own, as on the plain route."""
    monkeypatch.setattr(quick_trace, "shared_probe", lambda *_: None)


@pytest.mark.parametrize("name", dict.fromkeys([*LAYERS, *FROM_THE_ZOO, *IS_HALVED]))
def test_the_shortcuts_change_no_sample(name, unshared):
    model, batch = build_layers(name)
    for layer in model.modules():
        if isinstance(layer, nn.BatchNorm1d | nn.BatchNorm2d | nn.Tanh | nn.GELU):
            layer.register_forward_pre_hook(lambda _, inputs: inputs[0].clone())  # see below
    # Behind a copy or a frozen layer nothing has a closed form, so both draw the same probes.
    model = nn.Sequential(model, nn.Linear(3, 3).requires_grad_(False))
    objective = ln.Objective(model, repeated(batch), loss_fn=cross_entropy)

    def both_routes(probes):
        quick = ln.hessian_trace(objective, rtol=0, probes=probes, seed=0)
        with accelerators.disabled():
            return quick, ln.hessian_trace(objective, rtol=0, probes=probes, seed=0)

    torch.testing.assert_close(*map(shares_of, both_routes(2)))
    quick, plain = both_routes(4)  # of which the last two may be half passes, without shares
    assert (quick.value, quick.stderr) == pytest.approx((plain.value, plain.stderr), rel=1e-8)
    assert sum(quick.by_parameter.values()) == pytest.approx(quick.value)
    if name in IS_HALVED:
        assert shares_of(quick).allclose(shares_of(plain)) != IS_HALVED[name]


@pytest.mark.parametrize(
    "name", ["stratified", "deflated", "sequences", "batch statistics, deflated"]
)
def test_both_routes_agree_with_a_dense_hessian(name):
    problem, options, words = CASES[name]
    model, batches, loss = problem()
    truth, objective = truth_of(model, batches, loss), ln.Objective(model, batches, loss_fn=loss)
    for route in (nullcontext, accelerators.disabled):
        with route():
            found = ln.hessian_trace(objective, seed=1, probes=150, **options)
        assert abs(found.value - truth) <= 4 * found.stderr < 0.8 * truth
        assert (words in found.route) == (route is nullcontext)


def test_the_last_layer_of_a_very_sure_model_does_not_round_to_zero():
    model, x = nn.Linear(3, 4, dtype=torch.float32), torch.randn(20, 2, 3, dtype=torch.float32)
    model.bias.data[0] += 25
    objective = ln.Objective(model, (x, torch.zeros(20, 2).long()), criterion=flat)
    others = model(x).double().softmax(-1)[..., 1:].sum(-1)
    truth = (2 * others * (x.square().sum(-1) + 1)).mean().item()
    found = ln.hessian_trace(objective, probes=5)
    assert found.value == pytest.approx(truth, rel=1e-4, abs=0) and found.stderr == 0


@pytest.mark.parametrize("activation", [nn.Tanh, nn.Sigmoid, nn.GELU, nn.SiLU, nn.ELU, nn.Softplus])
@pytest.mark.parametrize("scale", [None, "weights"])
def test_the_last_hidden_layer_needs_no_probe(activation, scale):
    """Each example has two rows, and a ReLU layer follows."""
    layers = nn.Linear(3, 5), activation(), nn.Linear(5, 4), nn.ReLU(), nn.Linear(4, 3)
    model, x, y = (
        nn.Sequential(nn.Flatten(0, 1), *layers),
        torch.randn(5, 2, 3),
        torch.arange(5) % 3,
    )

    def loss(model, batch):
        return F.cross_entropy(model(batch[0]).view(-1, 2, 3).sum(1), batch[1])

    objective = ln.Objective(model, (x, y), loss_fn=loss)
    found = ln.hessian_trace(objective, rtol=0, probes=8, scale=scale)
    assert "the remainder in closed form" in found.route and found.stderr == 0
    truth = diagonal_blocks(model, dense_hessian(model, lambda: loss(model, (x, y))), scale)
    torch.testing.assert_close(shares_of(found), truth, atol=1e-6, rtol=1e-5)


def normalised(*layers, shape):
    """Each norm takes the statistics of the batch, and has weights other than 1."""
    model = nn.Sequential(*layers, nn.Flatten(), nn.LazyLinear(3))
    x, y = torch.randn(12, *shape) + 1, torch.arange(12) % 3
    model(x)
    for norm in model:
        if isinstance(norm, nn.BatchNorm1d | nn.BatchNorm2d):
            norm.running_mean = norm.running_var = None
            for parameter in norm.parameters():
                nn.init.uniform_(parameter, 0.5, 2)
    return model, x, y


BEFORE_A_NORM = {
    "linear": lambda: normalised(nn.Linear(4, 5), nn.BatchNorm1d(5, eps=0.1), nn.ReLU(), shape=[4]),
    "grouped": lambda: normalised(
        nn.Conv2d(4, 6, 2, 2, 1, groups=2), nn.BatchNorm2d(6), nn.ReLU(), shape=[4, 3, 4]
    ),
    "dilated": lambda: normalised(
        nn.Conv1d(2, 3, 2, dilation=2), nn.BatchNorm1d(3, affine=False), nn.ReLU(), shape=[2, 6]
    ),
}


@pytest.mark.parametrize("name", BEFORE_A_NORM)
@pytest.mark.parametrize("scale", [None, "weights"])
def test_the_remainder_before_a_batch_norm_is_exact(name, scale, unshared):
    model, x, y = BEFORE_A_NORM[name]()
    objective = ln.Objective(model, (x, y), criterion=F.cross_entropy, parameters="0.weight")
    blocks = ln.hessian_trace(objective, method="exact", scale=scale).value
    of_norms = ln.hessian_trace(objective, method="exact", scale=scale, matrix="gauss_newton").value
    whole = ln.Objective(model, (x, y), criterion=F.cross_entropy)
    # One seed gives both the same probes of the norms.
    found, less = (
        ln.hessian_trace(whole, rtol=0, probes=3, seed=0, scale=scale, matrix=matrix).by_parameter
        for matrix in ("hessian", "gauss_newton")
    )
    assert found["0.weight"] - less["0.weight"] == pytest.approx(blocks - of_norms, rel=1e-6)
    assert found["0.bias"] == pytest.approx(0, abs=1e-9)


@pytest.mark.parametrize("scale", [None, "weights"])
def test_a_convolution_before_the_last_batch_norm_has_its_examples_apart(scale):
    """Two classes of each example then give all of it. Pooled, there would be 24 directions."""
    layers = nn.Conv2d(4, 6, 2, 2, 1, groups=2), nn.BatchNorm2d(6), nn.ReLU()
    model, x, y = normalised(*layers, shape=[4, 5, 4])
    objective = ln.Objective(model, (x, y), criterion=F.cross_entropy)
    found = ln.hessian_trace(objective, rtol=0, probes=4, scale=scale)
    expected = ln.hessian_trace(objective, method="exact", scale=scale)
    assert found.stderr == 0
    torch.testing.assert_close(shares_of(found), shares_of(expected))


def test_taking_the_main_directions_saves_probes():
    model, batches, loss = CASES["batch statistics, deflated"][0]()
    objective = ln.Objective(model, batches, loss_fn=loss)
    truth = truth_of(model, batches, loss)
    runs = [ln.hessian_trace(objective, rtol=0.02, seed=seed) for seed in range(3)]
    assert all(abs(run.value - truth) <= 3 * run.stderr for run in runs)
    assert all("deflated" in run.route and run.probes < 80 for run in runs)


def test_a_layer_before_a_batch_norm_is_still_probed_for_the_curvature_further_on():
    blocks = [nn.Conv1d(2, 4, 2), nn.BatchNorm1d(4), nn.Tanh(), nn.Conv1d(4, 3, 2)]
    model, x, y = normalised(*blocks, nn.BatchNorm1d(3), nn.ReLU(), shape=[2, 5])
    objective = ln.Objective(model, (x, y), criterion=F.cross_entropy)
    found = ln.hessian_trace(objective, rtol=0, probes=77, seed=0)
    for name, share in true_shares(model, lambda net: F.cross_entropy(net(x), y)).items():
        assert abs(found.by_parameter[name] - share) <= 3 * found.by_parameter_stderr[name] + 1e-9
    assert "Hutchinson on the remainder" in found.route and found.stderr < 0.1 * abs(found.value)


@pytest.mark.parametrize("runs", [3, pytest.param(150, marks=pytest.mark.long)])
def test_an_adapter_under_a_large_vocabulary(runs):
    """Two sequences, whose remainder needs many probes. Those give the norms too, from a few rows
    of the frozen last layer."""
    model = nn.Sequential(nn.Linear(3, 6), nn.Tanh(), nn.Linear(6, 3100))
    nn.init.normal_(model[2].weight)
    x, y = torch.randn(2, 4, 3), torch.randint(3100, (2, 4))
    shares = true_shares(model[0], lambda first: flat(model[1:](first(x)), y))
    objective = ln.Objective(model, (x, y), criterion=flat, parameters="0")
    found = [ln.hessian_trace(objective, rtol=0.1, seed=seed) for seed in range(runs)]
    assert any("from the remainder's probes" in each.route for each in found)
    misses = torch.tensor([(each.value - sum(shares.values())) / each.stderr for each in found])
    assert (misses.abs() < 2).sum() >= 0.92 * len(found) - 1
    assert misses.mean().abs() < 0.1 + 3 / runs**0.5


def test_the_bias_of_a_frozen_last_layer_keeps_its_share():
    model = nn.Sequential(nn.Linear(3, 6), nn.Tanh(), nn.Linear(6, 3100))
    nn.init.normal_(model[2].weight)
    x, y = torch.randn(2, 4, 3), torch.randint(3100, (2, 4))
    first = true_shares(model[0], lambda first: flat(model[1:](first(x)), y))["bias"]
    last = (1 - model(x).softmax(-1).square().sum(-1)).mean().item()
    objective = ln.Objective(model, (x, y), criterion=flat, parameters="*.bias")
    found = ln.hessian_trace(objective, rtol=0, probes=600, seed=0)
    assert "from the remainder's probes" in found.route
    assert abs(found.value - first - last) < 3 * found.stderr < last


def test_pooling_with_the_channels_last_changes_nothing():
    model = nn.Sequential(nn.Conv2d(1, 8, 1), nn.ReLU(), nn.MaxPool2d(3, 2, 1), nn.Conv2d(8, 2, 16))
    x, y = torch.randn(40, 1, 32, 32).round(), torch.arange(40) % 2  # with many ties

    def loss(model, batch):
        return F.cross_entropy(model(batch[0]).view(-1, 2), batch[1])

    expected = torch.autograd.grad(loss(model, (x, y)), list(model.parameters()))
    found = ln.Objective(model, (x, y), loss_fn=loss).gradient()
    assert found.equal(torch.cat([each.flatten() for each in expected]))


@pytest.mark.parametrize("options", [{"rtol": 0.1}, {"probes": 8}])
def test_a_very_sure_model_under_a_large_vocabulary(options):
    """Classes that are drawn by their probabilities would all be the likeliest."""
    model = nn.Sequential(nn.Linear(40, 6), nn.Tanh(), nn.Linear(6, 3100))
    x, y = torch.randn(4, 4, 40), torch.zeros(4, 4).long()
    nn.init.normal_(model[2].weight)
    model[2].bias.data[0] += 25
    truth = sum(true_shares(model[0], lambda first: flat(model[1:](first(x)), y)).values())
    objective = ln.Objective(model, (x, y), criterion=flat, parameters="0")
    for seed in range(4):
        found = ln.hessian_trace(objective, seed=seed, **options)
        assert "from the remainder's probes" in found.route
        assert abs(found.value - truth) <= 3 * found.stderr < 3 * truth
