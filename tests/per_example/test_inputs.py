"""Inputs and layers in less usual forms, against their dense, plain twins."""

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.nn.utils.rnn import pack_sequence

import labelnoise_torch as ln

from ..curvature.zoo import Custom
from ..reference import dense_hessian, mlp
from ..spy import Spy

pytestmark = pytest.mark.usefixtures("float64")


def assert_right(model, batches, loss, twin_loss):
    truth = dense_hessian(model, twin_loss).trace().item()
    objective = ln.Objective(model, batches, loss_fn=loss)
    found = ln.hessian_trace(objective, rtol=0, probes=len(objective.point()) - 1, seed=0)
    assert abs(found.value - truth) <= 4 * found.stderr + 1e-6
    return found


def classify(model, batch):
    return F.cross_entropy(model(batch[0]), batch[1])


@pytest.mark.parametrize("layer", [nn.GRU, nn.RNN])
@pytest.mark.parametrize("cuts", [[slice(5)], [slice(2), slice(2, 5)]])
def test_packed_sequences(layer, cuts):
    model, y = layer(2, 3), torch.arange(5) % 3
    sequences = [torch.randn(length, 2) for length in (2, 4, 1, 3, 3)]
    assert_right(
        model,
        [(pack_sequence(sequences[cut], enforce_sorted=False), y[cut]) for cut in cuts],
        lambda m, batch: F.cross_entropy(m(batch[0])[1][0], batch[1]),
        lambda: F.cross_entropy(torch.cat([model(each)[1] for each in sequences]), y),
    )


@pytest.mark.filterwarnings("ignore:Sparse")
@pytest.mark.parametrize("layout", [torch.sparse_coo, torch.sparse_csr])
@pytest.mark.parametrize("size", [30, 12])
def test_sparse_inputs(layout, size):
    model, x, y = mlp(4, 5, 3), torch.randn(30, 4).relu(), torch.arange(30) % 3
    pairs = zip(x.split(size), y.split(size), strict=True)
    batches = [(inputs.to_sparse(layout=layout), labels) for inputs, labels in pairs]
    assert_right(model, batches, classify, lambda: classify(model, (x, y)))


def test_a_sparse_adjacency_matrix():
    model, x, y = mlp(4, 5, 3), torch.randn(6, 4), torch.arange(6) % 3
    edges = torch.randn(6, 6).relu()

    def loss(model, batch):
        return F.cross_entropy(model[2](torch.mm(batch[2], model[:2](batch[0]))), batch[1])

    assert_right(model, [(x, y, edges.to_sparse())], loss, lambda: loss(model, (x, y, edges)))


@pytest.mark.parametrize("layer", [nn.Conv2d, nn.ConvTranspose2d])
@pytest.mark.parametrize("option", [{"stride": (2,)}, {"padding": (1,)}, {"dilation": (2,)}])
def test_one_number_for_every_axis_of_a_convolution(layer, option):
    convolution = layer(1, 3, 2)
    vars(convolution).update(option)
    model = nn.Sequential(convolution, nn.Tanh(), nn.AdaptiveAvgPool2d(1), nn.Flatten())
    model.append(nn.Linear(3, 3))
    data = torch.randn(4, 1, 4, 5), torch.arange(4) % 3
    found = assert_right(model, data, classify, lambda: classify(model, data))
    assert "whole-batch" not in found.route


def test_an_expert_that_gets_no_examples():
    def routed(m, x):
        hidden = m.first(x).tanh()
        return m.head(torch.cat([m.busy(hidden), m.idle(hidden[:0])]).tanh())

    layers = {name: nn.Linear(8, 8) for name in ("busy", "idle")}
    model = Custom(routed, first=nn.Linear(2, 8), head=nn.Linear(8, 3), **layers)
    data = torch.randn(6, 2), torch.arange(6) % 3
    assert_right(model, data, classify, lambda: classify(model, data))


def test_a_batch_that_starts_with_a_tensor_without_columns():
    model, data = mlp(4, 5, 3), (torch.randn(6, 4), torch.arange(6) % 3)
    batch, loss = (torch.zeros(6, 0), *data), lambda model, batch: classify(model, batch[1:])
    assert "whole-batch" not in assert_right(model, batch, loss, lambda: loss(model, batch)).route


def test_a_layer_that_runs_in_a_higher_precision():
    def in_float64(m, x):
        hidden = F.linear(x.double(), m.first.weight.double(), m.first.bias.double())
        return m.head(hidden.tanh().mean(1).to(x.dtype))

    model = Custom(in_float64, first=nn.Linear(4, 5), head=nn.Linear(5, 3))
    x, y = torch.randn(6, 2, 4), torch.arange(6) % 3
    truth = dense_hessian(model, lambda: classify(model, (x, y))).trace().item()
    objective = ln.Objective(model.float(), (x.float(), y), loss_fn=classify)
    found = ln.hessian_trace(objective, rtol=0, probes=40, seed=0)
    assert abs(found.value - truth) <= 4 * found.stderr < 0.2 * truth


def test_a_backward_pass_that_the_users_code_refuses_falls_back_in_silence():
    """Such as a guard against exploding gradients, which the check's large factors set off."""

    def guard(gradient):
        assert gradient is None or gradient.abs().max() < 5

    def guarded(module, x):
        x.register_hook(guard)
        return x.tanh()

    model = nn.Sequential(nn.Linear(4, 5), Custom(guarded), nn.Linear(5, 3))
    data = torch.randn(6, 4), torch.arange(6) % 3
    objective = ln.Objective(model, data, loss_fn=classify)
    assert "whole-batch" in ln.hessian_trace(objective, rtol=0, probes=4, seed=0).route


def test_a_large_sparse_input_falls_back_in_silence():
    diagonal = torch.arange(300).expand(2, -1)
    x = torch.sparse_coo_tensor(diagonal, torch.ones(300), (300, 60_000), check_invariants=True)
    objective = ln.Objective(nn.Linear(60_000, 2), (x, torch.arange(300) % 2), loss_fn=classify)
    assert "whole-batch" in ln.hessian_trace(objective, rtol=0, probes=2, seed=0).route


def test_a_leak_between_examples_that_keeps_the_length_of_a_gradient_is_seen():
    """The leak is at right angles to an example's own gradient. Magnified 65,536 times by the
    check, it turns that gradient by 3%, and lengthens it by less than rounding may."""

    def leaking(model, batch):
        own, other = model(batch[0]).chunk(2, 1)
        return F.mse_loss(own + 0.03 / 65_536 * other.flip(0), batch[1])

    objective = ln.Objective(
        nn.Linear(4, 12), (torch.randn(2, 4), torch.randn(2, 6)), loss_fn=leaking
    )
    assert "whole-batch" in ln.hessian_trace(objective, rtol=0.1, seed=0).route


def test_independence_is_checked_again_only_if_in_doubt():
    """A gate at zero hides what lies behind it, so there the full check costs a pass every time."""

    def passes_of_a_second_trace(opening):
        passes = Spy()

        def gated(module, x):
            x.register_hook(lambda _: passes(1))
            return x + module.opening * x.mean(0)

        gate = Custom(gated, opening=opening)
        model = nn.Sequential(*mlp(3, 6, 6), gate, nn.ReLU(), nn.Linear(6, 3))
        objective = ln.Objective(model, (torch.randn(6, 3), torch.arange(6) % 3), loss_fn=classify)
        first = ln.hessian_trace(objective, rtol=0, probes=2, seed=0)
        passes.items.clear()
        second = ln.hessian_trace(objective, rtol=0, probes=2, seed=0)
        count = len(passes.items)
        assert second.value == pytest.approx(first.value) and "whole-batch" not in first.route
        gate.opening = 0.01
        assert "whole-batch" in ln.hessian_trace(objective, rtol=0.1, seed=0).route
        return count

    assert passes_of_a_second_trace(0.0) == passes_of_a_second_trace(1e-30) + 1
