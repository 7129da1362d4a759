"""The distance by Gauss-Newton steps, against least squares and real gradient descent."""

import copy

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.checkpoint import checkpoint

import labelnoise_torch as ln
from labelnoise_torch.manifold import DISTANCES, NoMinimiserError
from labelnoise_torch.objective import spec_of

from ..reference import flat, mlp

FEW = 25  # iterations: L-BFGS needs more on all the problems here


def smoothed(z, y):
    return F.cross_entropy(z, y, label_smoothing=0.2)


def distance(model, data, criterion, **options):
    return ln.Manifold(ln.Objective(model, data, criterion=criterion)).distance(**options)


def by_least_squares(model, x, y):
    x = x.double()
    return (torch.linalg.pinv(x) @ (x @ model.weight.double().T - y)).norm().item()


def by_gradient_descent(model, loss, lr=0.05, steps=700):
    """The momentum rises so slowly that the path stays that of gradient flow."""
    follower = copy.deepcopy(model).double()
    optimizer = torch.optim.SGD(follower.parameters(), lr=lr)
    for step in range(steps):
        optimizer.param_groups[0]["momentum"] = step / (step + 20)
        optimizer.zero_grad()
        loss(follower).backward()
        optimizer.step()
    return (flat(follower.parameters()) - flat(model.parameters())).norm().item()


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64, torch.bfloat16])
@pytest.mark.parametrize("decades", [0, 4, 8])
def test_stiff_directions_hide_no_flat_ones(decades, dtype):
    model = nn.Linear(200, 1, bias=False, dtype=dtype)
    x = (torch.randn(128, 200) * torch.logspace(0, -decades, 200)).to(dtype)
    y = torch.randn(128, 1).to(dtype)
    found = distance(model, (x, y), F.mse_loss)
    assert found.converged and found.iterations < FEW
    assert found.value == pytest.approx(by_least_squares(model, x, y), rel=0.01)


@pytest.mark.parametrize("flatness", [1e-2, 1e-3, 1e-4, 1e-6])
def test_one_flat_direction_is_found_though_it_holds_next_to_no_loss(flatness):
    model, axes = nn.Linear(40, 1, bias=False), torch.linalg.qr(torch.randn(40, 40))[0][:10]
    x = torch.linalg.qr(torch.randn(10, 10))[0] * torch.tensor([1.0] * 9 + [flatness]) @ axes
    y = model(x).detach() + x @ (axes[0] + 2 * axes[-1])[:, None]
    found = distance(model, (x, y), F.mse_loss)
    assert found.converged
    assert found.value == pytest.approx(by_least_squares(model, x, y), rel=0.01)


@pytest.mark.parametrize("case", ["same targets", "other targets", "more outputs than weights"])
def test_a_singular_gram_matrix_gives_least_squares(case):
    inputs = 5 if case == "more outputs than weights" else 60
    model, x, y = nn.Linear(inputs, 2, bias=False), torch.randn(20, inputs), torch.randn(20, 2)
    x[10:] = x[:10]
    y[10:] = y[:10] if case == "same targets" else y[10:]
    found = distance(model, (x, y), F.mse_loss)
    assert found.converged and (found.iterations < FEW or case != "same targets")
    assert found.value == pytest.approx(by_least_squares(model, x, y), rel=0.01)


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
def test_on_the_manifold_it_is_zero(dtype):
    model, x = mlp(5, 30, 2).to(dtype), torch.randn(8, 5, dtype=dtype)
    found = distance(model, (x, model(x).detach()), F.mse_loss)
    assert found.converged and found.value < 1e-5


class Masked(nn.Module):
    def forward(self, z):
        return z.masked_fill(torch.arange(z.shape[1]) % 3 == 0, -torch.inf)


class Checkpointed(nn.Sequential):
    def forward(self, x):
        return self[2](checkpoint(nn.Sequential(self[0], self[1]), x, use_reentrant=False))


class Reentrant(nn.Sequential):
    def forward(self, x):
        return self[2](
            checkpoint(
                nn.Sequential(self[0], self[1]), x.clone().requires_grad_(), use_reentrant=True
            )
        )


class Attention(nn.Module):
    def __init__(self):
        super().__init__()
        # The table holds most of the weights' norm, and the head makes most of the way.
        self.embed, self.head = nn.Embedding(200, 16), nn.Linear(16, 5)
        self.block = nn.TransformerEncoderLayer(16, 2, 32, 0.0, "gelu", batch_first=True)

    def forward(self, x):
        return self.head(self.block(self.embed((4 * x).long() % 200)).mean(1))


def small_cnn(*norm):
    layers = nn.Conv2d(1, 8, 2), *norm, nn.Tanh(), nn.Flatten(), nn.Linear(32, 5)
    return nn.Sequential(nn.Unflatten(1, (1, 3, 3)), *layers)


def with_a_hook():
    """Which reads a gradient, as vmap does not allow."""

    def note(module, inputs, output):
        if output.requires_grad:
            output.register_hook(lambda gradient: gradient * float(gradient.sum().isfinite()))

    model = mlp(9, 40, 5)
    model[1].register_forward_hook(note)
    return model


MODELS = {
    "mlp": lambda: mlp(9, 40, 5),
    "cnn": small_cnn,
    "transformer": Attention,
    "checkpointed": lambda: Checkpointed(*mlp(9, 40, 5)),
    "reentrant": lambda: Reentrant(*mlp(9, 40, 5)),
    "hook": with_a_hook,
    "batch norm": lambda: small_cnn(nn.BatchNorm2d(8)),
}


@pytest.mark.parametrize("name", MODELS)
def test_it_is_that_of_gradient_descent(name):
    model, x, y = MODELS[name](), torch.randn(8, 9), torch.arange(8) % 5
    found = distance(model, (x, y), smoothed)
    assert found.converged and (found.iterations < FEW or name in ("batch norm", "reentrant"))
    truth = by_gradient_descent(model, lambda net: smoothed(net(x.double()), y))
    assert found.value == pytest.approx(truth, rel=0.1)


@pytest.mark.parametrize("case", ["ignored labels", "binary", "ragged batches"])
def test_so_it_is_with_other_labels_and_batches(case):
    model, x, y = mlp(9, 40, 5), torch.randn(10, 9), torch.arange(10) % 5
    criterion, data = smoothed, (x, y)
    if case == "ignored labels":
        y[::3] = -100
    elif case == "binary":
        y = 0.1 + 0.8 * torch.rand(10, 5)
        criterion, data = F.binary_cross_entropy_with_logits, (x, y)
    else:  # whose shapes differ, so that they cannot be joined
        model.insert(0, nn.Flatten())
        data = [(x[:7], y[:7]), (x[7:].view(3, 3, 3), y[7:])]
    found, y = distance(model, data, criterion), y.double() if case == "binary" else y
    assert found.converged and found.iterations < FEW
    truth = by_gradient_descent(model, lambda net: criterion(net(x.double()), y), lr=0.2)
    assert found.value == pytest.approx(truth, rel=0.05)


def test_masked_classes_have_no_say():
    model, x, y = mlp(9, 40, 5).append(Masked()), torch.randn(9, 9), torch.arange(9) % 3
    possible = torch.tensor([1, 2, 4])
    objective = ln.Objective(model, (x, possible[y]), criterion=F.cross_entropy)
    found = ln.Manifold(objective.under(ln.LabelNoise(flip=0.2 * 2 / 3))).distance()
    assert found.converged and found.iterations < FEW
    truth = by_gradient_descent(model, lambda net: smoothed(net(x.double())[:, possible], y))
    assert found.value == pytest.approx(truth, rel=0.05)


@pytest.mark.parametrize("rtol", [0.01, 0.3])
@pytest.mark.parametrize("activation", [nn.Tanh, nn.ReLU])
def test_outputs_that_saturate_for_ever_do_not_converge(activation, rtol):
    model = mlp(4, 50, 3, activation=activation).append(nn.Sigmoid())
    assert not distance(model, (torch.randn(3, 4), torch.eye(3)), F.mse_loss, rtol=rtol).converged


class StopError(Exception):
    pass


@pytest.mark.parametrize("route", ["steps", "L-BFGS", "flow", "linear"])
def test_a_watcher_sees_each_iteration_and_can_end_the_search(route):
    model = mlp(3, 4 if route == "L-BFGS" else 20, 2)
    criterion = (lambda z, y: (z - y).cosh().mean()) if route == "flow" else F.mse_loss
    data = torch.randn(20 if route == "L-BFGS" else 4, 3)
    spec = spec_of(ln.Objective(model, (data, data[:, :2].sin()), criterion=criterion))
    measure, shares, x = DISTANCES["linear" if route == "linear" else "descent"], [], spec.point()
    found = measure(spec, x, 0.01, 30, shares.append)
    assert len(shares) == found.iterations > 0 and all(0 < share < 0.2 for share in shares)

    def stop(share):
        raise StopError

    parameters = list(model.parameters())
    with pytest.raises(StopError):
        measure(spec, x, 0.01, 30, stop)
    assert all(a is b for a, b in zip(parameters, model.parameters(), strict=True))
    assert torch.equal(x, spec.point()) and measure(spec, x, 0.01, 30) == found


def test_hard_labels_have_an_error_of_their_own():
    with pytest.raises(NoMinimiserError, match="no finite minimiser"):
        distance(mlp(4, 20, 3), (torch.randn(3, 4), torch.arange(3)), F.cross_entropy)
