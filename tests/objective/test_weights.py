"""The loss on many batches is that of all their examples together."""

import pytest
import torch
import torch.nn.functional as F
from hypothesis import given
from hypothesis import strategies as st
from torch import nn

import labelnoise_torch as ln

from ..reference import gradient, mlp

pytestmark = pytest.mark.usefixtures("float64")


def terms(model, batch):
    return F.cross_entropy(model(batch[0]), batch[1], reduction="none")


def by_hand(model, batch):
    return -model(batch[0]).log_softmax(1).gather(1, batch[1][:, None])[:, 0]


def mask(batch):
    return batch[2] > 0.6


def penalty(model):
    return 0.1 * sum(p.square().sum() for p in model.parameters())


def ignoring(model, batch, **options):
    return F.cross_entropy(model(batch[0]), batch[1].where(mask(batch), -100), **options)


MEANS = {
    "weighted, over examples": lambda m, b: (b[2] * terms(m, b)).mean(),
    "weighted, over weights": lambda m, b: (b[2] * terms(m, b)).sum() / b[2].sum(),
    "weights normalised first": lambda m, b: (b[2] / b[2].sum() * terms(m, b)).sum(),
    "a dot product": lambda m, b: b[2] @ terms(m, b) / b[2].sum(),
    "masked, over the mask": lambda m, b: (mask(b) * terms(m, b)).sum() / mask(b).sum().clamp(1),
    "masked, over examples": lambda m, b: (mask(b) * terms(m, b)).mean(),
    "a sum over ignored labels": lambda m, b: ignoring(m, b, reduction="sum") / len(b[0]),
    "ignored labels, scaled": lambda m, b: 3 * ignoring(m, b),
    "class weights": lambda m, b: F.cross_entropy(m(b[0]), b[1], torch.tensor([0.1, 1, 5])) / 2,
    "focal": lambda m, b: ((1 - (-terms(m, b)).exp()) ** 2 * terms(m, b)).mean(),
    "by hand, over weights": lambda m, b: (b[2] * by_hand(m, b)).sum() / b[2].sum(),
    "by hand, normalised first": lambda m, b: (b[2] / b[2].sum() * by_hand(m, b)).sum(),
    "by hand, selected": lambda m, b: by_hand(m, b)[b[2] > 0.05].mean(),
    "by hand, over the mask": lambda m, b: (mask(b) * by_hand(m, b)).sum() / mask(b).sum().clamp(1),
    "Huber, selected": lambda m, b: F.huber_loss(m(b[0])[mask(b)], b[0][mask(b), :3]),
    "a margin, selected": lambda m, b: F.multi_margin_loss(m(b[0])[mask(b)], b[1][mask(b)], p=2),
    "with a penalty": lambda m, b: (b[2] * terms(m, b)).sum() / b[2].sum() + penalty(m),
}


def problem(examples=19):
    generator = torch.Generator().manual_seed(0)
    x, weights = torch.randn(examples, 4, generator=generator), torch.linspace(1.5, 0.1, examples)
    return mlp(4, 5, 3), (x, torch.arange(examples) % 3, weights)


def split(data, sizes):
    return list(zip(*(column.split(sizes) for column in data), strict=True))


def assert_as_one_batch(model, data, sizes, loss, **options):
    objective = ln.Objective(model, split(data, sizes), loss_fn=loss, **options)
    torch.testing.assert_close(objective.loss(), loss(model, data).detach())
    torch.testing.assert_close(objective.gradient(), gradient(model, lambda: loss(model, data)))


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("name", MEANS)
@pytest.mark.parametrize("sizes", [[18, 1], [2, 9, 1, 7], [5, 5, 5, 4]], ids=str)
def test_a_mean_does_not_depend_on_the_batching(name, sizes):
    assert_as_one_batch(*problem(), sizes, MEANS[name])


@pytest.mark.long
@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("name", MEANS)
@given(st.sets(st.integers(1, 18), min_size=1))
def test_a_mean_does_not_depend_on_any_batching(name, cuts):
    sizes = torch.tensor([0, *sorted(cuts), 19]).diff().tolist()
    assert_as_one_batch(*problem(), sizes, MEANS[name])


# One loss for each way to find the weights: from a divisor, from the terms' shares, by measuring.
ONE_OF_EACH = ["masked, over the mask", "weights normalised first", "by hand, normalised first"]


@pytest.mark.parametrize(
    ("name", "size"),
    [
        *((name, 8) for name in MEANS),
        *(pytest.param(n, 1, marks=() if n in ONE_OF_EACH else pytest.mark.long) for n in MEANS),
    ],
)
def test_the_trace_weighs_batches_alike_in_float32(name, size):
    model, data = problem()
    truth = ln.hessian_trace(ln.Objective(model, data, loss_fn=MEANS[name]), method="exact").value
    torch.set_default_dtype(torch.float32)
    objective = ln.Objective(model.float(), split(data, size), loss_fn=MEANS[name])
    found = ln.hessian_trace(objective, rtol=0.05, probes=40, seed=0)
    assert abs(found.value - truth) <= 4 * found.stderr + 1e-4 * truth


@pytest.mark.parametrize(
    "loss",
    [
        lambda m, b: (b[2] * by_hand(m, b)).sum(),
        lambda m, b: ignoring(m, b, reduction="sum") + 2 * terms(m, b).sum(),
        lambda m, b: terms(m, b).sum() / 7,
    ],
)
def test_sums_over_batches_count_equally(loss):
    model, data = problem()
    objective = ln.Objective(model, split(data, 8), loss_fn=loss)
    torch.testing.assert_close(objective.loss(), loss(model, data).detach() / 3)


def test_sequences_of_different_lengths_weigh_by_their_tokens():
    model = nn.Sequential(nn.Embedding(5, 3), nn.Linear(3, 5))
    batches = [(torch.randint(5, shape),) for shape in [(2, 7), (3, 2), (2, 4)]]

    def loss(model, batch):
        (tokens,) = batch
        return -model(tokens).log_softmax(-1).gather(-1, tokens[..., None]).mean()

    truth = loss(model, [torch.cat([batch[0].flatten() for batch in batches])]).detach()
    torch.testing.assert_close(ln.Objective(model, batches, loss_fn=loss).loss(), truth)


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("name", [name for name in MEANS if name != "by hand, selected"])
@pytest.mark.parametrize("size", [1, 7])
def test_the_first_batch_may_be_all_masked(name, size):
    model, data = problem()
    assert_as_one_batch(model, [column.flip(0) for column in data], size, MEANS[name])


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("criterion", [F.huber_loss, F.smooth_l1_loss, F.soft_margin_loss])
@pytest.mark.parametrize("strength", [0, 1e-3])
def test_lengths_count_where_batches_cannot_be_joined(criterion, strength):
    model, data = mlp(4, 5, 3), (torch.randn(1, 19, 4), torch.randn(1, 19, 3))

    def loss(model, batch):
        return criterion(model(batch[0]), batch[1]) + strength * penalty(model)

    batches = list(zip(*(column.split([2, 12, 5], 1) for column in data), strict=True))
    found = ln.Objective(model, batches, loss_fn=loss).gradient()
    torch.testing.assert_close(found, gradient(model, lambda: loss(model, data)))


@pytest.mark.parametrize("size", [3, 4, 5, 8])
def test_the_route_says_if_the_loss_depends_on_the_batching(size):
    model, data = problem()

    def route(loss):
        objective = ln.Objective(model, split(data, size), loss_fn=loss)
        return ln.hessian_trace(objective, probes=4, seed=0).route

    assert "batching" in route(lambda m, b: (b[2] ** 4 * terms(m, b)).mean().sqrt())
    assert "batching" not in route(MEANS["focal"])


@pytest.mark.parametrize("combine", [sum, lambda losses: torch.stack(losses).mean()])
def test_means_over_different_counts_are_pointed_out(combine):
    model, data = problem()

    def two_tasks(model, batch):
        return combine([ignoring(model, batch), F.cross_entropy(model(batch[0]), batch[1])])

    with pytest.warns(UserWarning, match="weight_fn"):
        ln.Objective(model, split(data, 8), loss_fn=two_tasks).loss()


def test_weight_fn_has_the_last_word():
    model, data = problem()
    loss, batches = MEANS["weighted, over examples"], split(data, 8)
    objective = ln.Objective(model, batches, loss_fn=loss, weight_fn=lambda b: b[2][0])
    weights = torch.stack([batch[2][0] for batch in batches])
    values = torch.stack([loss(model, batch).detach() for batch in batches])
    torch.testing.assert_close(objective.loss(), weights @ values / weights.sum())
    noisy = ln.Objective(model, batches, loss_fn=loss, weight_fn=lambda b: len(b[0]) < 8)
    alone = ln.Objective(model, batches[-1:], loss_fn=loss)
    flip = ln.LabelNoise(flip=0.1)
    torch.testing.assert_close(noisy.under(flip).gradient(), alone.under(flip).gradient())


@pytest.mark.parametrize("weight", [-1, float("nan"), None, "many", torch.ones(2)])
def test_a_bad_weight_is_refused(weight):
    model, data = problem()
    objective = ln.Objective(model, split(data, 8), loss_fn=ignoring, weight_fn=lambda _: weight)
    with pytest.raises(ValueError, match="weight_fn must return"):
        objective.loss()
