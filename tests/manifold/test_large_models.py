"""The routes of large models: the Gram matrix from the layers' factors, and the solves with it."""

import gc
import weakref

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import labelnoise_torch as ln
from labelnoise_torch.manifold import Derivatives, Linearisation
from labelnoise_torch.objective import spec_of

from ..reference import flat, gradient, mlp
from ..spy import Spy

pytestmark = pytest.mark.usefixtures("float64")
UNIT = ln.LabelNoise(std=1)


class Language(nn.Module):
    def __init__(self, is_tied):
        super().__init__()
        self.table, self.places = (
            nn.Embedding(5, 4, padding_idx=None if is_tied else 1),
            nn.Embedding(9, 4),
        )
        self.layer = nn.TransformerEncoderLayer(4, 2, 40, 0, "gelu", batch_first=True)
        self.head = nn.Linear(4, 5)
        if is_tied:
            self.head.weight = self.table.weight

    def forward(self, tokens):
        places = self.places(torch.arange(tokens.shape[1], device=tokens.device))
        return self.head(self.layer(self.table(tokens) + places)).flatten(0, 1)


def convolutions():
    layers = nn.Conv2d(2, 4, 2, groups=2), nn.GroupNorm(2, 4), nn.ConvTranspose2d(4, 2, 2)
    return nn.Sequential(*layers, nn.Tanh(), nn.Conv2d(2, 2, 3), nn.Flatten())


def images(size):
    return torch.randn(size, 2, 3, 3)


def tokens(size):
    return torch.randint(5, (size, 6 - size))


def vectors(size):
    return torch.randn(size, 3)


MODELS = {
    "mlp": (lambda: mlp(3, 30, 2), vectors),
    "positions": (lambda: mlp(3, 30, 30, 2), lambda size: torch.randn(size, 2, 3)),
    "convolutions": (convolutions, images),
    "transformer": (lambda: Language(False), tokens),
    "tied": (lambda: Language(True), tokens),
    "reused": (lambda: nn.Sequential(*[nn.Linear(3, 3), nn.Tanh()] * 2), vectors),
    "batch norm": (lambda: nn.Sequential(mlp(3, 5, 4), nn.BatchNorm1d(4)), vectors),
}


def problem(name, sizes=(3, 4, 3)):
    make, inputs = MODELS[name]
    model, batches = make(), list(map(inputs, sizes))
    data = [(x, model(x).detach()) for x in batches]
    return model, data, ln.Objective(model, data, criterion=F.mse_loss, batch_statistics=True)


def jacobians(name, sizes):
    """Ours, and the matrix from one gradient for each output. A wrong Gram matrix would only slow
    a simulation down, so it is looked at itself."""
    model, data, objective = problem(name, sizes)
    places = [(x, place) for x, y in data for place in range(y.numel())]
    rows = torch.stack([gradient(model, lambda x=x, i=i: model(x).flatten()[i]) for x, i in places])
    x = objective.point()
    return (
        model,
        Linearisation(Derivatives(spec_of(objective), x), x),
        rows * (2 / len(rows)) ** 0.5,
    )


@pytest.mark.parametrize("name", MODELS)
def test_the_gram_matrix_is_that_of_the_gradients(name, as_if_large):
    model, jacobian, rows = jacobians(name, (3, 4, 3))
    by_layer = flat(torch.full_like(p, 1 + n) for n, p in enumerate(model.parameters()))
    for scales in (None, by_layer):
        found, flops = jacobian.rough_gram(scales, rows.dtype)
        torch.testing.assert_close(found, rows * (1 if scales is None else scales) @ rows.T)
        assert (flops == torch.inf) == (name == "batch norm")
    scales = 1 + torch.rand(rows.shape[1])
    torch.testing.assert_close(jacobian.exact_gram(scales), rows * scales @ rows.T)
    as_if_large(in_rounds=True)
    found, _ = jacobian.rough_gram(by_layer, rows.dtype)
    torch.testing.assert_close(found, rows * by_layer @ rows.T)


@pytest.mark.parametrize("name", MODELS)
def test_the_diagonal_and_its_slopes_are_those_of_the_gradients(name):
    _, jacobian, rows = jacobians(name, (4, 4))
    x, scales = jacobian.x, 1 + torch.rand(rows.shape[1])
    torch.testing.assert_close(jacobian.diagonal(), rows.square().sum(0))
    direction = F.normalize(torch.randn(len(x)) * rows.any(0), dim=0)  # padding has no gradient
    ahead, behind = (
        Linearisation(jacobian.derivatives, x + step * direction).diagonal()
        for step in (1e-6, -1e-6)
    )
    slope, sums = jacobian.diagonal_slopes(scales, direction.expand(1, 2, -1))
    change = (ahead - behind) / 2e-6
    assert (slope @ direction).item() == pytest.approx((scales @ change).item(), rel=1e-4)
    assert (sums[0] - 2 * direction * change).norm() < 1e-4 * sums.norm()


def test_the_drift_of_a_model_that_really_is_large():
    """Its Jacobian has 2.2 million entries. On the manifold the drift is ``−(c/4) P ∇ tr H``."""
    model, x = mlp(100, 340, 1), torch.randn(64, 100)
    objective = ln.Objective(model, (x, model(x).detach()), criterion=F.mse_loss)
    hidden = model[:2](x)
    slopes, inputs = model[2].weight * (1 - hidden**2), x[:, None]
    pieces = (slopes[..., None] * inputs).flatten(1), slopes, hidden, torch.ones(64, 1)
    rows = torch.cat(pieces, 1)
    slope, rows = gradient(model, lambda: 2 / 64 * rows.square().sum()), rows.detach()
    tangent = slope - torch.linalg.solve(rows @ rows.T, rows @ slope) @ rows
    torch.testing.assert_close(ln.LimitingDiffusion(objective, UNIT).drift().total, -tangent / 2)


def test_graphs_of_large_batches_are_held_one_at_a_time(as_if_large):
    model, data, objective = problem("mlp", [2] * 6)
    expected = ln.LimitingDiffusion(objective, UNIT).simulate([0.05], rtol=1e-3).points
    as_if_large()
    limit = ln.LimitingDiffusion(ln.Objective(model, data, criterion=F.mse_loss), UNIT)
    alive, most = weakref.WeakSet(), Spy()

    class Mark:
        pass

    def mark(module, inputs, output):
        alive.add(output.grad_fn.metadata.setdefault("mark", Mark()))
        most(len(alive))
        output.new_empty(2**22)  # a large activation, which costs nothing while it is untouched

    model[1].register_forward_hook(mark)
    gc.disable()
    try:
        found = limit.simulate([0.05], rtol=1e-3).points
    finally:
        gc.enable()
    assert max(most.items) <= 3
    torch.testing.assert_close(found, expected, rtol=0, atol=1e-4)


def test_a_float32_path_shares_a_few_float32_factors(as_if_large, monkeypatch):
    model, x = mlp(20, 40, 3).float(), torch.randn(12, 20).float()
    objective = ln.Objective(model, (x, model(x).detach()), criterion=F.mse_loss)
    limit, start = ln.LimitingDiffusion(objective, UNIT), objective.point()
    truth = limit.simulate([3]).points
    as_if_large()
    factors, passes, factorise = [], Spy(), torch.linalg.cholesky_ex
    monkeypatch.setattr(
        torch.linalg, "cholesky_ex", lambda gram: factors.append(gram.dtype) or factorise(gram)
    )
    model.register_forward_hook(lambda module, inputs, output: passes(output.dtype))
    found = limit.simulate([3], rtol=1e-3).points
    assert found.dtype == torch.float32 and (found - truth).norm() < 3e-3 * (truth - start).norm()
    # One factor in float64 checks the spectral gap.
    assert factors.count(torch.float64) == 1
    assert 0 < 5 * factors.count(torch.float32) < passes.items.count(torch.float32)
