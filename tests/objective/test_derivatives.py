"""Losses that differentiate, cast or cut their own graph."""

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.checkpoint import checkpoint

import labelnoise_torch as ln

from ..reference import dense_hessian, mlp
from ..training import blobs

NORMS = {
    "layer": lambda: nn.LayerNorm(4),
    "group": lambda: nn.GroupNorm(1, 4),
    "rms": lambda: nn.RMSNorm(4),
    "batch": lambda: nn.BatchNorm1d(4, track_running_stats=False),
    "weight": lambda: nn.utils.parametrizations.weight_norm(nn.Linear(4, 4)),
}


def by_autograd(model, x):
    x = x.clone().requires_grad_()
    return torch.autograd.grad(model(x).tanh().sum(), x, create_graph=True)[0]


def by_func(model, x):
    return torch.func.grad(lambda x: model(x).tanh().sum())(x)


def second_differences(model, loss, v, step=1e-4):
    """``vᵀ H v`` from values alone, as torch's own higher derivatives of these layers are wrong."""
    x, values = nn.utils.parameters_to_vector(model.parameters()).detach(), []
    for shift in (step, -step, 0):
        nn.utils.vector_to_parameters(x + shift * v, model.parameters())
        values.append(loss().item())
    return (values[0] + values[1] - 2 * values[2]) / step**2


@pytest.mark.parametrize(
    ("norm", "force"),
    [
        *((norm, by_autograd) for norm in NORMS),
        *(pytest.param(n, by_func, marks=() if n == "layer" else pytest.mark.long) for n in NORMS),
    ],
)
def test_a_loss_on_the_gradient_in_the_inputs(float64, norm, force):
    model, x = nn.Sequential(nn.Linear(4, 4), NORMS[norm](), nn.Linear(4, 1)), blobs(6)[0]

    def loss(model, batch):
        return F.mse_loss(force(model, batch), -batch)

    objective = ln.Objective(model, x, loss_fn=loss)
    axes = torch.eye(len(objective.point()))
    truth = sum(second_differences(model, lambda: loss(model, x), axis) for axis in axes)
    assert ln.hessian_trace(objective, method="exact").value == pytest.approx(truth, 1e-4, 1e-5)
    sampled = ln.hessian_trace(objective, rtol=0, probes=len(axes) - 1, seed=0)
    assert abs(sampled.value - truth) <= 4 * sampled.stderr + 1e-4 * abs(truth)


def test_a_laplacian_of_inputs_that_require_a_gradient(float64):
    model = nn.Sequential(nn.Linear(1, 4), nn.LayerNorm(4), nn.Tanh(), nn.Linear(4, 1))
    x = torch.linspace(-1, 1, 5)[:, None].requires_grad_()

    def loss(model, x):
        (slope,) = torch.autograd.grad(model(x).sum(), x, create_graph=True)
        return (torch.autograd.grad(slope.sum(), x, create_graph=True)[0] - x.sin()).square().mean()

    objective = ln.Objective(model, x, loss_fn=loss)
    v = F.normalize(torch.randn(len(objective.point())), dim=0)
    truth = second_differences(model, lambda: loss(model, x), v)
    assert (v @ objective.hvp(v)).item() == pytest.approx(truth, rel=1e-4)
    assert x.grad is None


def in_a_block(model, x):
    with torch.autocast("cpu"):
        return model(x)


@pytest.mark.parametrize(
    "forward",
    [
        in_a_block,
        torch.autocast("cpu", torch.float16)(lambda model, x: model(x)),
        lambda model, x: checkpoint(in_a_block, model, x, use_reentrant=False),
    ],
)
def test_the_users_own_autocast_is_turned_off(forward):
    model, (x, y) = mlp(4, 5, 3), blobs()
    plain = ln.Objective(model, (x, y), criterion=F.cross_entropy)
    cast = ln.Objective(model, (x, y), loss_fn=lambda m, b: F.cross_entropy(forward(m, b[0]), b[1]))
    v = torch.randn(len(plain.point()))
    torch.testing.assert_close(cast.hvp(v), plain.hvp(v))
    assert forward(model, x).element_size() == 2


def test_an_inherited_precision_stays_inherited():
    before = torch.backends.fp32_precision
    try:
        torch.backends.fp32_precision = "tf32"
        ln.Objective(mlp(4, 3), blobs(), criterion=F.cross_entropy).loss()
        assert torch.backends.mkldnn.matmul.fp32_precision == "tf32"
        torch.backends.fp32_precision = "ieee"
        assert torch.backends.mkldnn.matmul.fp32_precision == "ieee"
    finally:
        torch.backends.fp32_precision = before


def route(forward):
    def loss(model, batch):
        return F.cross_entropy(forward(model, batch[0]), batch[1])

    return ln.hessian_trace(ln.Objective(mlp(4, 5, 3), blobs(), loss_fn=loss), probes=2).route


def without_gradient(model, x):
    with torch.no_grad():
        teacher = model(x)
    return model(x) - teacher / 2


def logging_only(model, x):
    z = model(x)
    print(z.detach().mean(), z.detach().argmax(1))
    return z + torch.zeros_like(z.detach())


def test_the_route_names_stop_gradients():
    assert "stop-gradients" in route(lambda m, x: m(x) + (m(x).round() - m(x)).detach())
    assert "stop-gradients" in route(without_gradient)
    assert "stop-gradients" in route(lambda m, x: m(x) * m(x).detach_())
    assert "stop-gradients" in route(lambda m, x: F.gumbel_softmax(m(x), hard=True))
    assert "stop-gradients" not in route(logging_only)


def test_a_detached_value_is_held_fixed(float64):
    model, (x, y) = mlp(4, 5, 3), blobs()
    fixed = model(x).detach()
    truth = dense_hessian(model, lambda: F.cross_entropy(model(x) * fixed, y)).trace().item()
    objective = ln.Objective(model, (x, y), criterion=lambda z, y: F.cross_entropy(z * z.data, y))
    assert ln.hessian_trace(objective, method="exact").value == pytest.approx(truth)


class Halved(torch.autograd.Function):
    """A backward that is not the derivative of its forward."""

    @staticmethod
    def forward(ctx, x):
        return x.clone()

    @staticmethod
    @torch.autograd.function.once_differentiable
    def backward(ctx, gradient):
        return gradient / 2


def test_a_surrogate_gradient_is_named():
    assert "surrogate" in route(lambda m, x: m[1:](Halved.apply(m[0](x))))
    objective = ln.Objective(
        mlp(4, 5, 3), blobs(), criterion=lambda z, y: F.cross_entropy(Halved.apply(z), y)
    )
    with pytest.warns(UserWarning, match="surrogate"):
        assert not ln.top_eigenvalues(objective).converged


@pytest.mark.parametrize(
    "layer",
    [
        lambda h, p: F.dropout(h, p),
        lambda h, p: F.dropout1d(h, p),
        lambda h, p: F.scaled_dot_product_attention(h[None], h[None], h[None], dropout_p=p)[0],
        lambda h, p: F.scaled_dot_product_attention(h[None], h[None], h[None], None, p)[0],
    ],
)
def test_dropout_is_off_even_if_it_ignores_eval_mode(layer):
    model, (x, y) = mlp(4, 5, 3), blobs()
    objective = ln.Objective(
        model, (x, y), criterion=lambda z, y: F.cross_entropy(layer(z, 0.5), y)
    )
    torch.testing.assert_close(objective.loss(), F.cross_entropy(layer(model(x), 0.0), y).detach())
