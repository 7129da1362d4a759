import copy
import math
import statistics

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import labelnoise_torch as ln

from ..reference import dense_hessian, mlp


def sample(count, seed=0):
    x = torch.randn(count, 6, generator=torch.Generator().manual_seed(seed))
    return x, (x[:, :3] + x[:, 3:].square()).argmax(1)


def trained(seed, steps=60, activation=nn.ReLU, classes=3):
    torch.manual_seed(seed)
    model, (x, y) = mlp(6, 16, classes, activation=activation), sample(200, 999)
    optimizer = torch.optim.Adam(model.parameters(), 0.03)
    for _ in range(steps):
        optimizer.zero_grad()
        F.cross_entropy(model(x), y).backward()
        optimizer.step()
    return model.eval()


def on(data, *models, **options):
    options = options or {"criterion": F.cross_entropy}
    return [ln.Objective(model, data, **options) for model in models]


def batched(data, size):
    return list(zip(*(each.split(size) for each in data), strict=True))


def exact_traces(model, x):
    """Of a ReLU network with one hidden layer, by example."""
    hidden = model[:2](x).detach()
    p, head = model[2](hidden).detach().softmax(1), model[2].weight.detach()
    below = (p @ head.square() - (p @ head).square()) * (hidden > 0)
    of_head = (1 - p.square().sum(1)) * (hidden.square().sum(1) + 1)
    return (of_head + below.sum(1) * (x.square().sum(1) + 1)).double().numpy()


@pytest.mark.parametrize("sizes", [(300, 300), (64, 100)])
def test_the_examples_are_paired(sizes):
    models, data = (trained(0), trained(0, 40)), sample(300)
    objectives = [on(batched(data, size), m)[0] for m, size in zip(models, sizes, strict=True)]
    found, (a, b) = ln.compare(*objectives, rtol=0), (exact_traces(m, data[0]) for m in models)
    assert (found.difference, found.ratio) == pytest.approx(
        ((a - b).mean(), a.sum() / b.sum()), 1e-4
    )
    assert found.stderr == pytest.approx((a - b).std() / 300**0.5, rel=0.08)
    assert found.stderr < 0.6 * math.hypot(a.std(), b.std()) / 300**0.5
    assert found.parts == {"probes": 0, "examples": found.stderr, "seeds": 0}
    assert found.examples == 300


def test_the_probes_are_paired():
    a = trained(0, 10, nn.Tanh, classes=40)
    (b := copy.deepcopy(a))[0].weight.data.mul_(1.01)
    objectives = on(batched(sample(60), 20), a, b)
    found, alone = ln.compare(*objectives, rtol=0.05), ln.hessian_trace(objectives[0], rtol=0.05)
    assert 0 < found.parts["probes"] < 0.2 * alone.stderr
    same = ln.compare(objectives[0], objectives[0], rtol=0.05)
    assert (same.difference, same.stderr) == (0, 0) and "Neither" in str(same)


def test_rescaling_fools_only_the_plain_trace():
    b = copy.deepcopy(a := trained(0))
    for parameter, factor in ((b[0].weight, 4), (b[0].bias, 4), (b[2].weight, 0.25)):
        parameter.data *= factor
    objectives = on(sample(200), a, b)
    assert str(ln.compare(*objectives)).startswith("A is flatter than B: the trace of the Hessian")
    relative = ln.compare(*objectives, scale="weights")
    assert relative.ratio == pytest.approx(1) and not relative.is_clear


def test_the_sentence():
    parts = {"probes": 0.3, "examples": 4, "seeds": 3.6}
    found = ln.Comparison(57.0, 1.56, 5.4, parts, (158, 160), (101, 103), 1500, True, "weights")
    assert str(found) == (
        "B is flatter than A: the relative trace is 159.0 for A and 102.0 for B, a ratio of 1.56 "
        "and a difference of 57.0 ± 5.4 (standard error over the probes, 1,500 paired examples and "
        "2 seeds of each)."
    )


def test_the_seeds_count():
    data = sample(100)
    a, b = on(data, *map(trained, range(3))), on(data, trained(3))
    found = ln.compare(a, b, rtol=0)
    values = [exact_traces(trained(seed), data[0]).mean().item() for seed in range(3)]
    assert found.a == pytest.approx(values, rel=1e-4)
    assert found.parts["seeds"] == pytest.approx(statistics.stdev(values) / 3**0.5 * 2.195, 0.01)
    assert "3 seeds of A; only for one seed of B" in str(found)
    with pytest.warns(UserWarning, match="share one model"):
        ln.compare([a[0], a[0]], b)


def by_hand(model, batch):
    return -model(batch[0]).log_softmax(1).gather(1, batch[1][:, None]).mean()


def test_a_loss_of_unknown_form_is_cut_to_pair_its_examples():
    models, data = (trained(0), trained(1)), sample(64)
    found = ln.compare(*on(data, *models, loss_fn=by_hand), rtol=0.1)
    a, b = (exact_traces(model, data[0]) for model in models)
    assert abs(found.difference - (a - b).mean()) <= 3 * found.parts["probes"] + 1e-4
    assert found.parts["examples"] == pytest.approx((a - b).std() / 8, rel=0.6)


@pytest.mark.usefixtures("float64")
def test_one_batch_with_its_statistics_has_no_error_from_the_examples():
    data = sample(24)
    norms = (nn.BatchNorm1d(5, track_running_stats=False) for _ in range(2))
    models = [nn.Sequential(nn.Linear(6, 5), norm, nn.Tanh(), nn.Linear(5, 3)) for norm in norms]
    a, b = (
        dense_hessian(m, lambda m=m: F.cross_entropy(m(data[0]), data[1])).trace() for m in models
    )
    found = ln.compare(*on(data, *models), rtol=0.05)
    assert abs(found.difference - (a - b)) <= 3 * found.stderr + 1e-6
    assert found.examples == 0 and "only for these examples" in str(found)


@pytest.mark.parametrize("other", [sample(20, 1), sample(19), [e.flip(0) for e in sample(20)]])
def test_other_examples_are_refused(other):
    with pytest.raises(ValueError, match="same examples"):
        ln.compare(on(sample(20), trained(0, 0)), on(tuple(other), trained(1, 0)))


def test_other_examples_in_arrays_are_refused():
    def loss_fn(model, batch):
        return F.cross_entropy(model(torch.tensor(batch[0])), torch.tensor(batch[1]))

    a, b, c = (
        on(tuple(each.numpy() for each in sample(20, seed)), trained(k, 0), loss_fn=loss_fn)
        for k, seed in enumerate((0, 0, 1))
    )
    assert ln.compare(a, b).examples == 20
    with pytest.raises(ValueError, match="same examples"):
        ln.compare(a, c)


def test_sums_over_batches_of_different_sizes_are_refused():
    summing = nn.CrossEntropyLoss(reduction="sum")
    sides = [on(batched(sample(32), size), trained(0, 0), criterion=summing) for size in (8, 32)]
    with pytest.raises(ValueError, match="grows with the batch size"):
        ln.compare(*sides)


def test_two_objectives_on_one_model_warn():
    with pytest.warns(UserWarning, match="a and b share one model"):
        ln.compare(*on(sample(8), *[trained(0, 0)] * 2))


def test_what_is_no_objective_is_refused():
    objective = on(sample(4), trained(0, 0))
    with pytest.raises(ValueError, match="b is empty"):
        ln.compare(objective, [])
    with pytest.raises(TypeError, match="must be an Objective"):
        ln.compare(objective, trained(0, 0))


@pytest.mark.long
@pytest.mark.parametrize("seeds", [1, 3])
def test_two_errors_cover_the_truth(seeds):
    """Each trial has new examples and probes and, with three seeds, new models."""
    pools = [[trained(100 * side + k, 60 + 30 * side) for k in range(30)] for side in range(2)]
    population = sample(100_000, 12345)[0]
    truths = torch.tensor([[exact_traces(m, population).mean() for m in pool] for pool in pools])
    covered = 0
    for trial in range(200):
        chosen, data = [torch.randperm(30)[:seeds] for _ in pools], sample(100, trial)
        sides = [on(data, *(p[k] for k in own)) for p, own in zip(pools, chosen, strict=True)]
        means = truths.mean(1) if seeds > 1 else truths[[0, 1], torch.cat(chosen)]
        found = ln.compare(*sides, rtol=0.1, seed=trial)
        covered += abs(found.difference - (means[0] - means[1])) <= 2 * found.stderr
    assert covered >= 184
