"""The trace is right on any model and any loss."""

import copy
import itertools
from contextlib import nullcontext

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import labelnoise_torch as ln
from labelnoise_torch import accelerators

from ..reference import dense_hessian, fit, mlp, smoothing, trainable
from .layers import diagonal_blocks, shares_of, with_hessian
from .zoo import DIFFERENCES, FAST, POOLED, ZOO, build, cross_entropy

pytestmark = pytest.mark.usefixtures("float64")


def assert_covers(estimate, truth):
    assert estimate.converged
    assert abs(estimate.value - truth) <= 4 * estimate.stderr + 1e-6 * abs(truth)
    assert sum(estimate.by_parameter.values()) == pytest.approx(estimate.value)


@pytest.mark.parametrize("name", ZOO)
def test_model(name):
    model, batch, hessian = with_hessian(name)
    objective = ln.Objective(model.train(), batch, loss_fn=cross_entropy, batch_statistics=False)
    v = torch.randn(len(hessian))
    torch.testing.assert_close(objective.hvp(v), hessian @ v, rtol=1e-5, atol=1e-6)

    # A budget below the number of parameters keeps the estimator from giving the exact answer.
    estimate = ln.hessian_trace(objective, rtol=0.02, probes=len(v) - 1, seed=0)
    assert abs(estimate.value - hessian.trace()) <= 4 * estimate.stderr + 1e-6
    route = ZOO[name][2]
    if route == FAST:
        assert "per-example" in estimate.route
        assert POOLED not in estimate.route and DIFFERENCES not in estimate.route
    else:
        assert route in estimate.route
    assert all(isinstance(p, nn.Parameter) for p in model.parameters())


@pytest.mark.parametrize("name", [name for name in ZOO if ZOO[name][2] != DIFFERENCES])
def test_gauss_newton_norms_of_every_parameter(name):
    model, (x, y) = build(name)
    logits, parameters = model.eval()(x), trainable(model)
    expected = torch.zeros(len(parameters))
    for row, p in zip(logits, logits.detach().softmax(1), strict=True):
        for k in range(3):
            found = torch.autograd.grad(row[k] - p @ row, parameters, None, True, allow_unused=True)
            norms = [0.0 if g is None else g.to_dense().square().sum() for g in found]
            expected += p[k] * torch.tensor(norms) / len(x)

    objective = ln.Objective(model, (x, y), loss_fn=cross_entropy)
    for route in (nullcontext, accelerators.disabled):
        with route():
            found = ln.hessian_trace(objective, matrix="gauss_newton", rtol=0, seed=0)
        assert found.route.startswith("exact per-example") and found.stderr == 0
        torch.testing.assert_close(shares_of(found), expected)


@pytest.mark.parametrize(
    "name",
    [
        "tied",
        *(
            pytest.param(name, marks=pytest.mark.long)
            for name in ("tanh", "attention", "group_norm_silu", "free_standing")
        ),
    ],
)
def test_shares_of_the_parameters_are_unbiased(name):
    model, batch, hessian = with_hessian(name)
    truth = diagonal_blocks(model, hessian)
    objective = ln.Objective(model, batch, loss_fn=cross_entropy)
    runs = [ln.hessian_trace(objective, rtol=0, probes=15, seed=seed) for seed in range(30)]
    shares = torch.stack([shares_of(run) for run in runs])
    assert list(runs[0].by_parameter) == [name for name, _ in model.named_parameters()]
    assert ((shares.mean(0) - truth).abs() <= 4.5 * shares.std(0) / 30**0.5 + 1e-6).all()


def penalty(model):
    return sum(p.square().sum() for p in model.parameters())


def accumulated_in_place(m, x, y):
    loss = F.cross_entropy(m(x), y)
    loss += 0.1 * penalty(m)
    loss /= 4
    return loss


WEIGHTS = torch.tensor([0.5, 1.0, 3.0], dtype=torch.float64)
LOSSES = {
    "mse": lambda m, x, y: F.mse_loss(m(x), x),
    "weighted_mse": lambda m, x, y: F.mse_loss(m(x), x, weight=x.abs()),
    "half_sum": lambda m, x, y: 0.5 * F.mse_loss(m(x), x, reduction="sum"),
    "root": lambda m, x, y: F.mse_loss(m(x), x).sqrt(),
    "nll": lambda m, x, y: F.nll_loss(m(x).log_softmax(1), y),
    "nll_on_raw_scores": lambda m, x, y: F.nll_loss(m(x), y) + F.mse_loss(m(x), x),
    "class_weights": lambda m, x, y: F.cross_entropy(m(x), y, WEIGHTS, label_smoothing=0.1),
    "ignored": lambda m, x, y: F.cross_entropy(m(x), y, ignore_index=1),
    "soft": lambda m, x, y: F.cross_entropy(m(x), x.softmax(1), WEIGHTS),
    "masked": lambda m, x, y: (F.cross_entropy(m(x), y, reduction="none") * (y > 0)).sum() / 3,
    "picked": lambda m, x, y: F.cross_entropy(m(x)[y > 0], y[y > 0]),
    "bce": lambda m, x, y: F.binary_cross_entropy_with_logits(
        m(x), x.sigmoid(), None, pos_weight=WEIGHTS
    ),
    "bce_on_probabilities": lambda m, x, y: F.binary_cross_entropy(
        m(x).sigmoid(), (x > 0).double()
    ),
    "two_losses": lambda m, x, y: F.cross_entropy(z := m(x), y) + 0.3 * F.mse_loss(z, x),
    "subtracted": lambda m, x, y: F.mse_loss(z := m(x), x) - 0.3 * F.cross_entropy(z, y),
    "learnt_target": lambda m, x, y: F.mse_loss(m(x), m(-x)),
    "unused_metric": lambda m, x, y: (F.mse_loss(m(x), x), F.cross_entropy(m(x), y))[1],
    "penalty": lambda m, x, y: F.cross_entropy(m(x), y) + 0.1 * penalty(m),
    "in_place": accumulated_in_place,
    "contrastive": lambda m, x, y: F.cross_entropy(m(x) @ m(x + 1).T, torch.arange(len(x))),
    "unknown": lambda m, x, y: (m(x) - x).cosh().log().mean(),
}


@pytest.mark.parametrize("name", LOSSES)
def test_loss(name):
    model, x, y = mlp(3, 24, 3), torch.randn(12, 3), torch.arange(12) % 3
    truth = dense_hessian(model, lambda: LOSSES[name](model, x, y)).trace().item()
    objective = ln.Objective(model, (x, y), loss_fn=lambda m, batch: LOSSES[name](m, *batch))
    estimate = ln.hessian_trace(objective, rtol=0.02, probes=170, seed=1)
    assert abs(estimate.value - truth) <= 4 * estimate.stderr + 1e-6
    # On raw scores these probes leave an error of 10% to 12%, depending on the seed.
    assert estimate.stderr < (0.15 if name == "nll_on_raw_scores" else 0.1) * abs(truth)
    assert ("per-example" in estimate.route) == (name not in ("unknown", "learnt_target"))


@pytest.mark.parametrize(
    ("method", "on_manifold"),
    [
        *itertools.product(["auto", "xtrace", "exact"], [False, True]),
        ("hutchinson", True),
        pytest.param("hutchinson", False, marks=pytest.mark.long),
    ],
)
def test_every_method_on_and_off_the_manifold(method, on_manifold):
    model, x, y = mlp(3, 10, 3), torch.randn(6, 3), torch.arange(6) % 3

    def expected_loss():
        return F.cross_entropy(model(x), y, label_smoothing=smoothing(0.2, 3))

    if on_manifold:
        fit(model, expected_loss)
    truth = dense_hessian(model, expected_loss).trace().item()
    objective = ln.Objective(model, (x, y), criterion=F.cross_entropy).under(
        ln.LabelNoise(flip=0.2)
    )
    assert_covers(ln.hessian_trace(objective, method=method, rtol=0.02, seed=0), truth)


def test_connectionist_temporal_classification():
    model, x, y = mlp(3, 4, 3), torch.randn(5, 2, 3), torch.tensor([[1, 2], [2, 1]])

    def loss_fn(model, batch):
        return F.ctc_loss(model(batch[0]).log_softmax(2), batch[1], (5, 5), (2, 2))

    estimate = ln.hessian_trace(ln.Objective(model, (x, y), loss_fn=loss_fn))
    assert_covers(estimate, dense_hessian(model, lambda: loss_fn(model, (x, y))).trace().item())
    assert DIFFERENCES in estimate.route


def test_padding_row_is_treated_as_frozen():
    model = nn.Sequential(
        nn.Embedding(4, 5, padding_idx=0), nn.Tanh(), nn.Flatten(), nn.Linear(15, 3)
    )
    batch = torch.randint(4, (6, 3)), torch.arange(6) % 3
    truth = dense_hessian(model, lambda: cross_entropy(model, batch)).trace().item()
    objective = ln.Objective(model, batch, loss_fn=cross_entropy)
    estimate = ln.hessian_trace(objective, rtol=0.005, probes=60, seed=0)
    assert abs(estimate.value - truth) <= 4 * estimate.stderr + 1e-6 < 0.05 * truth


def test_compiled_model():
    model, batch = build("tanh")
    compiled = torch.compile(model, backend="aot_eager")
    compiled(batch[0])
    estimate = ln.hessian_trace(ln.Objective(compiled, batch, criterion=F.cross_entropy), seed=0)
    assert_covers(
        estimate, dense_hessian(model, lambda: cross_entropy(model, batch)).trace().item()
    )
    assert "0.weight" in estimate.by_parameter


@pytest.mark.parametrize("family", ["GPT2", pytest.param("Llama", marks=pytest.mark.long)])
def test_transformers_model_with_padded_labels(family):
    transformers = pytest.importorskip("transformers")
    sizes = {"vocab_size": 7, "bos_token_id": 0, "eos_token_id": 0, "initializer_range": 0.4}
    if family == "GPT2":
        config = transformers.GPT2Config(
            n_positions=6, n_embd=4, n_inner=4, n_layer=1, n_head=2, **sizes
        )
    else:
        config = transformers.LlamaConfig(
            hidden_size=4, intermediate_size=6, num_hidden_layers=1, num_attention_heads=2, **sizes
        )
    model = transformers.AutoModelForCausalLM.from_config(config).double()
    ids = torch.randint(7, (5, 6))
    mask = torch.arange(6) < torch.tensor([6, 3, 2, 5, 4])[:, None]
    labels = ids.masked_fill(~mask, -100)
    optimizer = torch.optim.Adam(model.parameters(), lr=0.02)
    for _ in range(100):
        optimizer.zero_grad()
        model.eval()(ids, attention_mask=mask, labels=labels).loss.backward()
        optimizer.step()
    # These models compute in float32 here and there, so the reference needs a long step.
    twin = copy.deepcopy(model)
    truth = (
        dense_hessian(twin, lambda: twin(ids, attention_mask=mask, labels=labels).loss, 1e-3)
        .trace()
        .item()
    )
    batches = [
        {"input_ids": ids[part], "attention_mask": mask[part], "labels": labels[part]}
        for part in (slice(0, 2), slice(2, 5))
    ]
    objective = ln.Objective(model, batches, loss_fn=lambda m, batch: m(**batch).loss)
    assert ln.hessian_trace(objective, method="exact").value == pytest.approx(truth, rel=1e-3)
    estimate = ln.hessian_trace(objective, rtol=0.02, probes=150, seed=0)
    assert abs(estimate.value - truth) <= 4 * estimate.stderr < 0.2 * truth
    assert "per-example" in estimate.route and POOLED not in estimate.route
