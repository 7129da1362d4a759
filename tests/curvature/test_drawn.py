"""The trace of a large data set, from the examples that a forward pass has marked out."""

from functools import cache

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.data import DataLoader, IterableDataset, TensorDataset

import labelnoise_torch as ln
from labelnoise_torch import accelerators

from ..reference import mlp

DRAWN, SIZE = "drawn by importance", 6000


@cache
def classifier(activation=nn.ReLU):
    """Trained until most examples are easy, and a few hold most of the trace."""
    torch.manual_seed(0)
    y = torch.randint(3, (SIZE,))
    x, model = (
        1.5 * torch.randn(3, 4)[y] + torch.randn(SIZE, 4),
        mlp(4, 6, 3, activation=activation),
    )
    optimizer = torch.optim.Adam(model.parameters(), 0.05)
    for _ in range(60):
        optimizer.zero_grad()
        F.cross_entropy(model(x), y).backward()
        optimizer.step()
    return model, x, y


def batches(x, y, size=1000):
    return list(zip(x.split(size), y.split(size), strict=True))


def true_shares(model, loss):
    """The diagonal of a dense Hessian, summed over each parameter."""
    names, values = zip(*model.named_parameters(), strict=True)

    def of(*weights):
        return loss(
            lambda x: torch.func.functional_call(model, dict(zip(names, weights, strict=True)), x)
        )

    blocks = torch.autograd.functional.hessian(of, values)
    return {
        name: blocks[n][n].reshape(values[n].numel(), -1).trace().item()
        for n, name in enumerate(names)
    }


def true_trace(model, x, y, criterion=F.cross_entropy):
    return sum(true_shares(model, lambda net: criterion(net(x), y)).values())


def agrees(found, truth, rtol):
    return found.stderr <= rtol * abs(found.value) and abs(found.value - truth) < 4 * found.stderr


def test_few_examples_get_a_backward_pass():
    model, x, y = classifier()
    objective = ln.Objective(model, batches(x, y), criterion=F.cross_entropy)
    with torch.profiler.profile(record_shapes=True) as profile:
        found = ln.hessian_trace(objective, rtol=0.02)
    passes = [each for each in profile.events() if each.name == "aten::threshold_backward"]
    rows = sum(each.input_shapes[0][0] for each in passes)  # that went back through the ReLU
    assert agrees(found, true_trace(model, x, y), 0.02) and found.converged
    assert 0 < rows < SIZE and f"of 6,000 examples, {DRAWN}" in found.route
    assert sum(found.by_parameter.values()) == pytest.approx(found.value)


@pytest.mark.parametrize("activation", [nn.ReLU, nn.Tanh])
@pytest.mark.parametrize("runs", [12, pytest.param(300, marks=pytest.mark.long)])
def test_the_errors_cover_the_draw(activation, runs):
    model, x, y = classifier(activation)
    objective = ln.Objective(model, batches(x, y, 3000), criterion=F.cross_entropy)
    shares = true_shares(model, lambda net: F.cross_entropy(net(x), y))
    found = [ln.hessian_trace(objective, rtol=0.04, seed=seed) for seed in range(runs)]
    assert all(DRAWN in each.route for each in found)
    misses = torch.tensor([(each.value - sum(shares.values())) / each.stderr for each in found])
    least = 0.93 if runs > 100 else 0.8
    assert (misses.abs() < 2).float().mean() >= least and misses.std() > 0.4
    for name, share in shares.items():
        is_near = [
            abs(e.by_parameter[name] - share) < 2 * e.by_parameter_stderr[name] for e in found
        ]
        assert sum(is_near) >= (least - 0.03) * runs


def test_the_error_from_the_choice_of_examples_is_that_of_all():
    model, x, y = classifier()
    objective = ln.Objective(model, batches(x, y), criterion=F.cross_entropy)
    found = ln.hessian_trace(objective, rtol=0.02)
    assert DRAWN in found.route and len(found.by_example) == SIZE
    assert found.sample_stderr == pytest.approx(found.by_example.std().item() / SIZE**0.5, rel=0.15)


class Stream(IterableDataset):
    def __init__(self, batches):
        self.batches = batches

    def __iter__(self):
        return iter(self.batches)


LAYOUTS = {
    "one batch": lambda x, y: (x, y),
    "sorted by class": lambda x, y: batches(x[y.argsort()], y.sort().values, 700),
    "shuffled": lambda x, y: DataLoader(TensorDataset(x, y), 900, shuffle=True),
    "stream": lambda x, y: DataLoader(Stream(batches(x, y)), batch_size=None),
}


@pytest.mark.parametrize("layout", LAYOUTS)
def test_any_batching_gives_the_trace(layout):
    model, x, y = classifier()
    objective = ln.Objective(model, LAYOUTS[layout](x, y), criterion=F.cross_entropy)
    found = ln.hessian_trace(objective, rtol=0.03)
    assert DRAWN in found.route and agrees(found, true_trace(model, x, y), 0.03)


def test_a_loader_that_is_too_large_to_keep_is_read_again(monkeypatch):
    model, x, y = classifier()
    objective = ln.Objective(model, LAYOUTS["shuffled"](x, y), criterion=F.cross_entropy)
    kept = ln.hessian_trace(objective, rtol=0.03, seed=0)
    monkeypatch.setattr("labelnoise_torch.curvature.screening._KEPT_BYTES", 50_000)
    assert ln.hessian_trace(objective, rtol=0.03, seed=0) == kept


def test_a_loader_may_refill_one_tensor():
    model, x, y = classifier()

    class Refilled(Stream):
        def __iter__(self):
            buffers = [each.clone() for each in self.batches[0]]
            for batch in self.batches:
                yield tuple(map(torch.Tensor.copy_, buffers, batch))

    data = DataLoader(Refilled(batches(x, y)), batch_size=None)
    found = ln.hessian_trace(ln.Objective(model, data, criterion=F.cross_entropy), rtol=0.03)
    assert DRAWN in found.route and agrees(found, true_trace(model, x, y), 0.03)


def one_hot(labels):
    return F.one_hot(labels, 3).float()


LOSSES = {
    "class weights": lambda z, y: F.cross_entropy(z, y, torch.tensor([0.2, 1.0, 5.0])),
    "ignored labels": lambda z, y: F.cross_entropy(z, y, ignore_index=1),
    "scaled terms": lambda z, y: 3 * F.cross_entropy(z, y, reduction="none").mean(),
    "binary": lambda z, y: F.binary_cross_entropy_with_logits(z, one_hot(y)),
    "divergence": lambda z, y: F.kl_div(z.log_softmax(1), one_hot(y), reduction="batchmean"),
    "two terms": lambda z, y: F.cross_entropy(z, y) + 0.01 * F.mse_loss(z, one_hot(y)),
}


@pytest.mark.parametrize("name", LOSSES)
def test_each_example_keeps_its_weight_in_the_loss(name):
    model, x, y = classifier()
    found = ln.hessian_trace(ln.Objective(model, batches(x, y), criterion=LOSSES[name]), rtol=0.03)
    assert DRAWN in found.route and agrees(found, true_trace(model, x, y, LOSSES[name]), 0.03)


def test_label_noise_and_the_relative_trace():
    model, x, y = classifier()
    objective = ln.Objective(model, batches(x, y), criterion=F.cross_entropy)
    objective = objective.under(ln.LabelNoise(flip=0.2))
    found = ln.hessian_trace(objective, rtol=0.03, scale="weights")
    truth = ln.hessian_trace(objective, method="exact", scale="weights")
    assert DRAWN in found.route and agrees(found, truth.value, 0.03)
    assert DRAWN not in truth.route and truth.stderr == 0


@pytest.mark.parametrize("activation", [nn.ReLU, nn.Tanh])
def test_one_input_that_is_far_too_large_is_not_missed(activation):
    model, x, y = mlp(4, 6, 1, activation=activation), torch.randn(SIZE, 4), torch.randn(SIZE, 1)
    x[4321] = 300 * torch.linalg.svd(model[0].weight.detach()[:3]).Vh[-1]  # saturates few units
    objective = ln.Objective(model, batches(x, y), criterion=F.mse_loss)
    found = ln.hessian_trace(objective, rtol=0.03, matrix="gauss_newton", seed=0)
    truth = ln.hessian_trace(objective, method="exact", matrix="gauss_newton").value
    without = ln.Objective(model, (x[:4000], y[:4000]), criterion=F.mse_loss)
    assert truth > 1.5 * ln.hessian_trace(without, matrix="gauss_newton").value
    assert DRAWN in found.route and agrees(found, truth, 0.03)


def test_sequences_of_several_lengths():
    model, lengths = nn.Sequential(nn.Embedding(5, 3), nn.Tanh(), nn.Linear(3, 5)), (3, 2, 5, 3)
    data = [(torch.randint(5, (1200, n)), torch.randint(5, (1200 * n,))) for n in lengths]

    def criterion(logits, labels):
        return F.cross_entropy(logits.flatten(0, -2), labels)

    x, y = (torch.cat([each.flatten() for each in own]) for own in zip(*data, strict=True))
    found = ln.hessian_trace(ln.Objective(model, data, criterion=criterion), rtol=0.03)
    assert DRAWN in found.route and agrees(found, true_trace(model, x, y), 0.03)


def test_a_batch_that_the_loss_skips_for_its_size_is_not_lost():
    model, x, y = classifier()
    options = {"criterion": F.cross_entropy, "weight_fn": lambda batch: len(batch[0]) == 1000}
    found = ln.hessian_trace(ln.Objective(model, batches(x, y), **options), rtol=0.03)
    assert abs(found.value - true_trace(model, x, y)) < 4 * found.stderr + 1e-4


def refuses_small_batches(model, batch):
    assert len(batch[0]) == 1000
    return F.cross_entropy(model(batch[0]), batch[1])


BY_BATCH = {
    "centred inputs": lambda m, b: F.cross_entropy(m(b[0] - b[0].mean(0)), b[1]),
    "augmented": lambda m, b: F.cross_entropy(m(b[0] + torch.randn_like(b[0])), b[1]),
    "mixed examples": lambda m, b: F.cross_entropy(m[1:](m[0](b[0]).cumsum(0) / 30), b[1]),
    "fixed size": refuses_small_batches,
    "weight decay": lambda m, b: F.cross_entropy(m(b[0]), b[1]) + m[0].weight.square().sum(),
}


@pytest.mark.parametrize("name", BY_BATCH)
def test_an_example_without_a_loss_of_its_own_is_not_drawn(name):
    model, x, y = classifier()
    objective = ln.Objective(model, batches(x, y), loss_fn=BY_BATCH[name])
    found = ln.hessian_trace(objective, rtol=0.1)
    with accelerators.disabled():
        plain = ln.hessian_trace(objective, rtol=0.1)
    assert DRAWN not in found.route
    assert abs(found.value - plain.value) <= 4 * (found.stderr + plain.stderr) + 1e-5
