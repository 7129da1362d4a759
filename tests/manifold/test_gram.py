"""The Gram matrix from the layers' factors, the solves that it serves, and replayed Jacobians."""

import gc
import weakref

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import labelnoise_torch as ln
from labelnoise_torch.accelerators.tape import OtherPathError, Tape
from labelnoise_torch.linalg.conjugate_gradients import ConjugateGradients
from labelnoise_torch.manifold import geometry, gram, replay, solver
from labelnoise_torch.manifold.derivatives import Derivatives
from labelnoise_torch.manifold.linearisation import Linearisation
from labelnoise_torch.objective import merging, spec_of
from labelnoise_torch.support.internals import OperationWatcher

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


@pytest.mark.parametrize("held", [2**27, 2000])
@pytest.mark.parametrize("name", MODELS)
def test_the_gram_matrix_is_that_of_the_gradients(name, held, monkeypatch):
    model, data, objective = problem(name)
    places = [(x, place) for x, y in data for place in range(y.numel())]
    rows = torch.stack([gradient(model, lambda x=x, i=i: model(x).flatten()[i]) for x, i in places])
    rows *= (2 / len(rows)) ** 0.5
    monkeypatch.setattr(gram, "_HELD_NUMBERS", held)
    jacobian = Linearisation(Derivatives(spec_of(objective), x := objective.point()), x)
    by_layer = flat(torch.full_like(p, 1 + n) for n, p in enumerate(model.parameters()))
    for scales in (None, by_layer):
        found = gram.rough_gram(jacobian, scales, x.dtype)
        torch.testing.assert_close(found.matrix, rows * (1 if scales is None else scales) @ rows.T)
        assert held < 2**27 or (found.flops == torch.inf) == (name == "batch norm")
    scales = 1 + torch.rand(len(x))
    torch.testing.assert_close(gram.exact_gram(jacobian, scales).matrix, rows * scales @ rows.T)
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


def test_graphs_of_large_batches_are_held_one_at_a_time(monkeypatch):
    model, _, objective = problem("mlp", [2] * 6)
    limit = ln.LimitingDiffusion(objective, UNIT)
    expected = limit.simulate([0.05], rtol=1e-3).points
    monkeypatch.setattr(geometry, "DENSE_JACOBIAN", 0)
    monkeypatch.setitem(merging._MERGED, "cpu", 1)
    alive, most = weakref.WeakSet(), Spy()

    class Mark:
        pass

    def mark(module, inputs, output):
        alive.add(output.grad_fn.metadata.setdefault("mark", Mark()))
        most(len(alive))

    model[1].register_forward_hook(mark)
    gc.disable()
    try:
        found = limit.simulate([0.05], rtol=1e-3).points
    finally:
        gc.enable()
    assert max(most.items) <= 3
    torch.testing.assert_close(found, expected, rtol=0, atol=1e-4)


def test_a_float32_path_shares_a_few_float32_factors(monkeypatch):
    model, x = mlp(20, 40, 3).float(), torch.randn(12, 20).float()
    objective = ln.Objective(model, (x, model(x).detach()), criterion=F.mse_loss)
    limit, start = ln.LimitingDiffusion(objective, UNIT), objective.point()
    truth = limit.simulate([3]).points
    monkeypatch.setattr(geometry, "DENSE_JACOBIAN", 0)
    factors, solves, build, solve = [], [], solver.rough_gram, solver.Solver.solve
    monkeypatch.setattr(solver, "rough_gram", lambda *a: factors.append(a[2]) or build(*a))
    monkeypatch.setattr(solver.Solver, "solve", lambda *a: solves.append(a[1].dtype) or solve(*a))
    found = limit.simulate([3], rtol=1e-3).points
    assert found.dtype == torch.float32 and (found - truth).norm() < 3e-3 * (truth - start).norm()
    assert set(factors) == {torch.float32} == {solves[-1]} and 5 * len(factors) < len(solves)


def test_conjugate_gradients_wait_for_the_device_once_in_a_round():
    rows, reads = torch.randn(40, 40), []
    method = ConjugateGradients(lambda v: rows @ (v @ rows), torch.randn(40), at_once=10)
    with OperationWatcher(lambda operation, *_: reads.append("_local_scalar" in str(operation))):
        steps = [step for step, _ in zip(method, range(30), strict=False)]
    assert len(steps) == 30 and sum(reads) == 1


def path_and_replays(objective, monkeypatch, **options):
    """The path with replays, and without, and how many there were."""
    limit, calls, call = ln.LimitingDiffusion(objective, UNIT, **options), [], Tape.__call__
    monkeypatch.setattr(Tape, "__call__", lambda *a: calls.append(1) or call(*a))
    found = limit.simulate([0.02], rtol=1e-4).points
    monkeypatch.setattr(replay, "_CALLS_BEFORE_TAPE", -1)
    return found, limit.simulate([0.02], rtol=1e-4).points, len(calls)


@pytest.mark.parametrize("name", ["mlp", "positions", "convolutions", "reused"])
def test_a_replayed_path_is_that_of_the_model(name, monkeypatch):
    torch.manual_seed(1)
    model, _, objective = problem(name, [2])
    first, *others = model.parameters()
    sgd = torch.optim.SGD([{"params": first, "lr": 1e-4}, {"params": others}], weight_decay=1e-3)
    found, expected, replays = path_and_replays(objective, monkeypatch, optimizer=sgd)
    assert (found - expected).norm() < 1e-4 * (expected - objective.point()).norm()
    assert replays > 10


@pytest.mark.parametrize("read", [torch.Tensor.item, torch.Tensor.tolist])
def test_a_model_that_reads_its_weights_is_not_replayed(read, monkeypatch):
    class Reading(nn.Linear):
        def forward(self, x):
            return (super().forward(x) * (1 + 1e-3 * read(self.weight.detach().norm()))).tanh()

    model, x = Reading(3, 2), vectors(2)
    objective = ln.Objective(model, (x, model(x).detach()), criterion=F.mse_loss)
    found, expected, replays = path_and_replays(objective, monkeypatch)
    assert torch.equal(found, expected) and replays == 1


def test_a_tape_renews_what_is_changed_in_place_and_notices_another_branch():
    def function(x):
        total = torch.zeros(3)
        total[1:] += x[:2].exp()
        return [total if x[0] > 0 else -total]

    tape = Tape(function, torch.ones(3))
    for x in torch.rand(3, 3):
        torch.testing.assert_close(tape(x), function(x))
    with pytest.raises(OtherPathError):
        tape(-torch.ones(3))
