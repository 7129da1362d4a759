"""On every route, two standard errors cover the truth about as often as a 95% interval should."""

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import labelnoise_torch as ln

from ..reference import dense_hessian, mlp
from .layers import flat, language_model

pytestmark = pytest.mark.usefixtures("float64")
RUNS, COVERED = 500, 465


def classify(model, batch):
    return F.cross_entropy(model(batch[0]), batch[1])


def by_hand(model, batch):
    return -model(batch[0]).log_softmax(1).gather(1, batch[1][:, None]).mean()


def penalised(model, batch):
    return classify(model, batch) + 0.1 * model(batch[0]).square().mean().sqrt()


def trained(examples=48, activation=nn.Tanh, steps=60, size=48, loss=classify, classes=10):
    # The remainder of a last hidden layer needs no probes.
    hidden = [8, 6] if activation is nn.Tanh else [12]
    model, x = mlp(6, *hidden, classes, activation=activation), torch.randn(examples, 6)
    y = torch.randint(classes, (examples,))
    optimizer = torch.optim.Adam(model.parameters(), lr=0.05)
    for _ in range(steps):
        optimizer.zero_grad()
        classify(model, (x, y)).backward()
        optimizer.step()
    return model, list(zip(x.split(size), y.split(size), strict=True)), loss


def confident():
    model, batches, loss = trained(3, nn.ReLU, steps=0, classes=100)
    model[2].weight.data *= 20
    return model, batches, loss


def one_hard_example():
    """It holds most of the variance, and its probes take few values."""
    model, batches, loss = trained(activation=nn.ReLU, steps=150)
    hard = max(3 * torch.randn(50, 6), key=lambda x: -model(x).softmax(0).max())
    batches[0][0][0] = hard
    return model, batches, loss


def graph(nodes, classes=3):
    edges = torch.randint(nodes, (2, 2 * nodes))

    def loss(model, batch):
        messages = model[0](batch[0])[edges[0]]
        gathered = messages.new_zeros(nodes, 6).index_add(0, edges[1], messages)
        return F.cross_entropy(model[1:](gathered), batch[1])

    data = torch.randn(nodes, 3), torch.randint(classes, (nodes,))
    return mlp(3, 6, classes, activation=nn.ReLU), [data], loss


def with_batch_statistics(size=16):
    return trained(32, size=size, activation=lambda: nn.BatchNorm1d(12, track_running_stats=False))


def concave():
    model, x = mlp(6, 12, 8, activation=nn.ReLU), torch.randn(12, 6)
    cauchy = ln.CustomLoss(lambda z, y: (z - y).square().log1p().sum(1), labels="real")
    return model, [(x, torch.randn(12, 8))], lambda model, batch: cauchy(model(batch[0]), batch[1])


def sequences(examples=12):
    """With so many logits in each that none are enumerated."""
    tokens, model = torch.randint(45, (examples, 6)), language_model(True, vocabulary=45, width=6)
    optimizer = torch.optim.Adam(model.parameters(), lr=0.02)
    for _ in range(30):
        optimizer.zero_grad()
        flat(model(tokens), tokens.roll(1, 1)).backward()
        optimizer.step()
    return model, [(tokens, tokens.roll(1, 1))], lambda model, b: flat(model(b[0]), b[1])


# The problem, the options, and words of the route that it has to take.
CASES = {
    "norms": (lambda: trained(activation=nn.ReLU, classes=30), {"rtol": 0.05}, "sampled"),
    "one hard example": (one_hard_example, {"rtol": 0.01}, "sampled"),
    "remainder": (lambda: trained(12, steps=10, classes=3), {"rtol": 0.02}, "exact per-example"),
    "norms and remainder": (trained, {"rtol": 0.05}, "sampled"),
    "streamed": (lambda: trained(32, size=16), {"rtol": 0.04}, "remainder"),
    "untrained": (lambda: trained(steps=0), {"rtol": 0.05}, "remainder"),
    "a penalty": (lambda: trained(loss=penalised), {"rtol": 0.05}, "remainder"),
    "a spent budget": (lambda: trained(16, steps=5), {"rtol": 0, "probes": 3}, "sampled"),
    "many classes": (confident, {"rtol": 0.02}, "sampled"),
    "stratified": (lambda: trained(96, size=48), {"rtol": 0.004}, "stratified"),
    "deflated": (lambda: trained(32, size=32), {"rtol": 0.004}, "deflated"),
    "sequences": (sequences, {"rtol": 0.08}, "from the remainder"),
    "a few sequences": (lambda: sequences(3), {"rtol": 0.2}, "closed form"),
    "a small graph": (lambda: graph(6), {}, "whole-batch"),
    "a small graph, few probes": (lambda: graph(6), {"probes": 5}, "whole-batch"),
    "few examples": (lambda: trained(4, nn.ReLU, 5, classes=4), {"rtol": 0.1}, "per-example"),
    "a graph": (lambda: graph(20, 4), {"rtol": 0.1}, "whole-batch"),
    "batch statistics": (with_batch_statistics, {"rtol": 0.1}, "whole-batch"),
    "batch statistics, deflated": (
        lambda: with_batch_statistics(32),
        {"rtol": 0.02},
        "deflated",
    ),
    "a concave loss": (concave, {"rtol": 0.1}, "sampled"),
    "Hutchinson": (trained, {"rtol": 0.08, "method": "hutchinson"}, "Hutchinson"),
    "XTrace": (lambda: trained(loss=by_hand), {"rtol": 0.05}, "XTrace"),
}


def truth_of(model, batches, loss):
    hessian = dense_hessian(model, lambda: sum(loss(model, batch) for batch in batches))
    return hessian.trace().item() / len(batches)


@pytest.mark.long
@pytest.mark.parametrize("name", CASES)
def test_two_standard_errors_cover_the_truth(name):
    problem, options, route = CASES[name]
    model, batches, loss = problem()
    truth, objective = truth_of(model, batches, loss), ln.Objective(model, batches, loss_fn=loss)
    runs = [ln.hessian_trace(objective, seed=seed, **options) for seed in range(RUNS)]
    assert sum(route in run.route for run in runs) > RUNS / 2
    assert all(run.converged for run in runs) or "probes" in options
    misses = [abs(run.value - truth) / (run.stderr + 1e-6 * truth) for run in runs]
    assert sum(miss <= 2 for miss in misses) >= COVERED
    assert sum(miss > 4 for miss in misses) <= RUNS / 100
