"""With basis vectors in the place of random signs, each part gives each parameter's exact share."""

import math

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import labelnoise_torch as ln
from labelnoise_torch.curvature.trace import remainder, shortcuts
from labelnoise_torch.curvature.trace.remainder import RemainderProbes
from labelnoise_torch.curvature.trace.rider import Ride
from labelnoise_torch.curvature.trace.split import Split
from labelnoise_torch.objective import spec_of
from labelnoise_torch.per_example import directions, separation

from ...reference import dense_hessian, mlp, trainable
from ..zoo import Custom, around, build, cross_entropy, image, images, vectors

pytestmark = pytest.mark.usefixtures("float64")


@pytest.fixture(autouse=True)
def as_in_a_large_model(monkeypatch):
    monkeypatch.setattr(shortcuts, "_SMALLEST", 0)
    monkeypatch.setattr(directions, "_MOST_TO_SORT", 0)


def true_shares(model, loss):
    diagonal = dense_hessian(model, loss).diagonal()
    return torch.stack([p.sum() for p in diagonal.split([p.numel() for p in trainable(model)])])


def basis(probes, columns):
    """Sources of one sign each. Examples with a column of their own take theirs together."""
    sizes = []

    def size(shape):
        return math.prod(shape) // columns

    probes.full_pass(lambda shape: sizes.append(size(shape)) or torch.zeros(shape))
    for unit in torch.eye(sum(sizes)):
        pieces = iter(unit.split(sizes))
        yield lambda shape, pieces=pieces: next(pieces).expand(columns, -1).reshape(shape)


def summed_parts(model, batch, loss_fn):
    """Also returns the split, and the Gauss-Newton trace that rode on the remainder."""
    objective = ln.Objective(model, batch, loss_fn=loss_fn)
    with spec_of(objective).at(objective.point()) as loss:
        split = Split(loss, loss.first(), "hessian", torch.Generator())
        sampled = sum(split.norms.enumerated())
        total, ridden = (split.norms.known + sampled).sum(1), 0
        if split.has_remainder:
            probes = split.remainder(None, may_ride=True)
            probes.ride = split.rider and Ride(torch.ones(1), None)
            for source in basis(probes, probes.inlets.columns):
                rows, norms = probes.full_pass(source)
                total, ridden = total + rows.sum(1), ridden + (0 if norms is None else norms)
        if split.rider:
            torch.testing.assert_close(ridden, sampled.sum(0))
    return total, split


def activation(function):
    return deep(Custom(lambda m, x: function(x.clone())))


def written_out_gelu(x):
    return 0.5 * x * (1 + torch.tanh(0.8 * (x + 0.04 * x**3)))


def used_twice(x):
    inner = (x * x).sin()
    return (inner.exp() * x).softmax(1) + inner


def complex_sine(x):
    return torch.view_as_real(torch.view_as_complex(x.unflatten(1, (2, 2))).sin()).flatten(1)


def deep(*middle):
    """A layer below the one that feeds the middle needs its gradient passed on."""
    return around(nn.Tanh(), nn.Linear(4, 4), *middle)


LAYERS = {
    "GELU right after a layer": (lambda: deep(nn.GELU()), vectors),
    "SiLU right after a norm": (lambda: deep(nn.LayerNorm(4), nn.SiLU()), vectors),
    "complex numbers": (lambda: activation(complex_sine), vectors),
    "a power of a constant": (lambda: activation(lambda x: torch.full((4,), 1.5) ** x), vectors),
    "written-out GELU": (lambda: activation(written_out_gelu), vectors),
    "two chains on one input": (
        lambda: activation(lambda x: F.silu(x) + F.gelu(x).flip(1)),
        vectors,
    ),
    "a chain that leaks": (lambda: activation(used_twice), vectors),
    "batch statistics on images": (
        lambda: image(nn.Conv2d(2, 2, 3), nn.BatchNorm2d(2, track_running_stats=False), nn.ReLU()),
        images,
    ),
    "a norm that is used twice": (lambda: around(*[nn.LayerNorm(4)] * 2), vectors),
    "a norm without weights": (lambda: around(nn.LayerNorm(4, elementwise_affine=False)), vectors),
}
FROM_THE_ZOO = [
    *("layer_norm", "rms_norm", "batch_statistics", "mixed_examples", "grouped_dilated", "tied"),
    *("wide_convolution", "transposed", "attention_time_major", "free_standing", "tied_thrice"),
    *("position_table_as_long_as_the_batch", "weight_norm", "checkpoint"),
]


@pytest.mark.parametrize("name", [*LAYERS, *FROM_THE_ZOO])
def test_layers(name):
    if name in LAYERS:
        model, batch = LAYERS[name][0](), (LAYERS[name][1](), torch.arange(6) % 3)
        model(batch[0])
        for parameter in model.parameters():
            parameter.data.add_(0.3 * torch.randn_like(parameter))
    else:
        model, batch = build(name)
    truth = true_shares(model, lambda: cross_entropy(model, batch))
    torch.testing.assert_close(
        summed_parts(model, batch, cross_entropy)[0], truth, atol=1e-6, rtol=1e-5
    )


def language_model(is_tied, vocabulary=5, width=3):
    def forward(m, tokens):
        x = m.table(tokens) + m.places(torch.arange(tokens.shape[1]))
        mixed = (x @ x.mT / width).softmax(-1) @ x
        return m.head(m.norm(x + written_out_gelu(m.mix(mixed))))

    model = Custom(
        forward,
        table=nn.Embedding(vocabulary, width),
        places=nn.Embedding(6, width),
        mix=nn.Linear(width, width),
        norm=nn.LayerNorm(width),
        head=nn.Linear(width, vocabulary),
    )
    if is_tied:
        model.head.weight = model.table.weight
    return model


def flat(logits, labels):
    return F.cross_entropy(logits.flatten(0, 1), labels.flatten())


# The loss on logits and labels, and whether the head then has a closed form.
HEADS = {
    "plain": (flat, True),
    "shifted": (lambda z, y: F.cross_entropy(z[:, :-1].mT, y[:, 1:], ignore_index=0), True),
    "capped": (lambda z, y: flat(2 * (z / 2).tanh(), y), True),
    "padded vocabulary": (lambda z, y: flat(z[..., :4] * 0.7, y), True),
    "squared error": (lambda z, y: F.mse_loss(z, y[..., None].expand_as(z).double()), True),
    "classes along the positions": (lambda z, y: flat(z.mT, y[:, :1].expand(-1, 5)), False),
    "two terms in a row": (
        lambda z, y: F.cross_entropy(z[..., :4].reshape(-1, 2), y.repeat(2, 1).flatten() % 2),
        False,
    ),
    "a mean over positions": (lambda z, y: F.cross_entropy(z.mean(1), y[:, 0]), False),
}


@pytest.mark.parametrize("is_tied", [False, True])
@pytest.mark.parametrize(("name", "examples"), [*((name, 9) for name in HEADS), ("plain", 1)])
def test_the_last_layer(name, examples, is_tied):
    model, tokens = language_model(is_tied), torch.randint(4, (examples, 4))
    criterion, is_closed = HEADS[name]
    batch = tokens, tokens.roll(1, 1)
    truth = true_shares(model, lambda: criterion(model(tokens), batch[1]))
    found, split = summed_parts(model, batch, lambda m, b: criterion(m(b[0]), b[1]))
    torch.testing.assert_close(found, truth, atol=1e-6, rtol=1e-5)
    assert bool(split.norms.exact) == is_closed and not split.separation.pooled
    assert name != "plain" or bool(split.rider) == (examples > 1)


@pytest.mark.parametrize(
    ("name", "is_halved"),
    [
        *(("language", True), ("attention", True), ("rms_norm", True), ("batch_statistics", True)),
        *(("group_norm_silu", False), ("attention_time_major", False)),
    ],
)
def test_half_passes_give_the_totals_of_full_ones(name, is_halved, monkeypatch):
    tokens = torch.randint(5, (12, 4))
    model, batch = (language_model(True), (tokens, tokens)) if name == "language" else build(name)
    criterion = flat if name == "language" else F.cross_entropy
    halves, half = [], RemainderProbes.half_pass
    monkeypatch.setattr(RemainderProbes, "half_pass", lambda *args: halves.append(1) or half(*args))

    def trace():
        objective = ln.Objective(model, batch, criterion=criterion)
        return ln.hessian_trace(objective, rtol=0, probes=14, seed=0)

    quick = trace()
    assert bool(halves) == is_halved
    monkeypatch.setattr(remainder, "_FULL_EVERY", 1)
    full = trace()
    assert (quick.value, quick.stderr) == pytest.approx((full.value, full.stderr), rel=1e-8)
    assert sum(quick.by_parameter.values()) == pytest.approx(quick.value)


def test_the_last_layer_of_a_very_sure_model_does_not_round_to_zero():
    model, x = nn.Linear(3, 4, dtype=torch.float32), torch.randn(20, 2, 3, dtype=torch.float32)
    model.bias.data[0] += 25
    objective = ln.Objective(model, (x, torch.zeros(20, 2).long()), criterion=flat)
    others = model(x).double().softmax(-1)[..., 1:].sum(-1)
    truth = (2 * others * (x.square().sum(-1) + 1)).mean().item()
    found = ln.hessian_trace(objective, probes=5)
    assert found.value == pytest.approx(truth, rel=1e-4, abs=0) and found.stderr == 0


@pytest.mark.parametrize(("start", "tests_run"), [(0.0, 2), (1e-30, 1)])
def test_independence_is_tested_again_only_if_in_doubt(start, tests_run, monkeypatch):
    tests, test = [], separation._test
    monkeypatch.setattr(separation, "_test", lambda *args: tests.append(1) or test(*args))
    gate = Custom(lambda m, x: x + m.opening * x.mean(0), opening=start)
    model = nn.Sequential(*mlp(3, 6, 6), gate, nn.ReLU(), nn.Linear(6, 3))
    objective = ln.Objective(model, (vectors(), torch.arange(6) % 3), loss_fn=cross_entropy)
    first = ln.hessian_trace(objective, rtol=0.1, seed=0)
    assert ln.hessian_trace(objective, rtol=0.1, seed=0).value == pytest.approx(first.value)
    assert len(tests) == tests_run and "whole-batch" not in first.route
    gate.opening = 0.01
    assert "whole-batch" in ln.hessian_trace(objective, rtol=0.1, seed=0).route


def test_a_tied_head_whose_input_is_detached():
    def loss_fn(model, batch):
        hidden = model.mix(model.table(batch[0])).tanh()
        return flat(model.head(frozen), batch[1]) + F.mse_loss(hidden, 0 * frozen)

    model, frozen, tokens = language_model(True), torch.randn(9, 4, 3), torch.randint(5, (9, 4))
    truth = true_shares(model, lambda: loss_fn(model, (tokens, tokens)))
    torch.testing.assert_close(summed_parts(model, (tokens, tokens), loss_fn)[0], truth)
