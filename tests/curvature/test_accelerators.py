"""The accelerators give the numbers of the plain route, and both give those of a dense Hessian."""

from contextlib import nullcontext

import pytest
import torch
from torch import nn

import labelnoise_torch as ln
from labelnoise_torch import accelerators

from .layers import FROM_THE_ZOO, LAYERS, build_layers, flat, repeated, shares_of
from .test_coverage import CASES, truth_of
from .zoo import cross_entropy

pytestmark = pytest.mark.usefixtures("float64")
# Whether passes stop half way. They may not where a curved layer has no closed form.
IS_HALVED = {
    **dict.fromkeys(["layer_norm", "attention", "rms_norm", "batch_statistics"], True),
    "written-out GELU": True,
    **dict.fromkeys(["group_norm_silu", "attention_time_major"], False),
}


@pytest.mark.parametrize("name", dict.fromkeys([*LAYERS, *FROM_THE_ZOO, *IS_HALVED]))
def test_the_shortcuts_change_no_sample(name):
    model, batch = build_layers(name)
    # Behind a frozen layer nothing is known in closed form, so both routes draw the same probes.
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


@pytest.mark.parametrize("name", ["stratified", "deflated", "sequences"])
def test_both_routes_agree_with_a_dense_hessian(name):
    problem, options, words = CASES[name]
    model, batches, loss = problem()
    truth, objective = truth_of(model, batches, loss), ln.Objective(model, batches, loss_fn=loss)
    for route in (nullcontext, accelerators.disabled):
        with route():
            found = ln.hessian_trace(objective, seed=1, probes=200, **options)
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
