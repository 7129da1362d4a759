"""What an estimate costs, and what it reports when things are hard."""

import gc

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import labelnoise_torch as ln

from ..reference import dense_hessian, mlp
from .layers import repeated


def trained(examples, activation=nn.Tanh, steps=60):
    hidden = [8, 6] if activation is nn.Tanh else [12]  # or the remainder would need no probes
    model, x = mlp(6, *hidden, 10, activation=activation), torch.randn(examples, 6)
    y = torch.randint(10, (examples,))
    optimizer = torch.optim.Adam(model.parameters(), lr=0.05)
    for _ in range(steps):
        optimizer.zero_grad()
        F.cross_entropy(model(x), y).backward()
        optimizer.step()
    return model, x, y


def gauss_newton_trace(model, x):
    """Under cross-entropy, from the Jacobian of each example."""
    values = {name: value.detach() for name, value in model.named_parameters()}
    jacobian_of = torch.func.jacrev(lambda p, row: torch.func.functional_call(model, p, row))
    jacobians = torch.func.vmap(jacobian_of, (None, 0))(values, x)
    jacobian = torch.cat([each.flatten(2) for each in jacobians.values()], 2)
    p = model(x).softmax(1)
    curvature = p.diag_embed() - p[:, :, None] * p[:, None]
    return (jacobian * (curvature @ jacobian)).sum().item() / len(x)


@pytest.mark.parametrize("seeds", [6, pytest.param(30, marks=pytest.mark.long)])
@pytest.mark.parametrize(("examples", "batch_size"), [(1, 1), (3, 3), (40, 20)])
def test_the_likely_classes_are_enumerated(float64, examples, batch_size, seeds):
    model, x = mlp(4, 8, 100, activation=nn.ReLU), torch.randn(examples, 4)
    model[2].weight.data *= 20
    y = torch.arange(examples)
    truth = gauss_newton_trace(model, x)  # a ReLU network has no remainder
    batches = list(zip(x.split(batch_size), y.split(batch_size), strict=True))
    objective = ln.Objective(model, batches, criterion=F.cross_entropy)
    runs = [ln.hessian_trace(objective, rtol=0.02, seed=seed) for seed in range(seeds)]
    assert (
        all(run.converged for run in runs) and sum(run.stderr > 0 for run in runs) > 2 * seeds / 3
    )
    assert all(abs(run.value - truth) <= 4 * run.stderr + 1e-6 for run in runs)
    # Probes alone would need some thousands, over the number of examples.
    assert sum(run.probes for run in runs) < seeds * 70
    assert ln.hessian_trace(objective, rtol=0, seed=0).value == pytest.approx(truth, rel=1e-6)


@pytest.mark.parametrize("seeds", [25, pytest.param(200, marks=pytest.mark.long)])
def test_a_few_probes_that_agree_by_chance_end_nothing(float64, seeds):
    model, x, y = trained(16, steps=5)
    truth = dense_hessian(model, lambda: F.cross_entropy(model(x), y)).trace().item()
    objective = ln.Objective(model, (x, y), criterion=F.cross_entropy)
    runs = [ln.hessian_trace(objective, rtol=0, probes=3, seed=seed) for seed in range(seeds)]
    assert max(abs(run.value - truth) / run.stderr for run in runs) < 4


def test_two_equal_draws_are_no_proof(float64):
    model, x, y = mlp(4, 8, 4, activation=nn.ReLU), torch.randn(1, 4), torch.tensor([0])
    truth = dense_hessian(model, lambda: F.cross_entropy(model(x), y)).trace().item()
    objective = ln.Objective(model, (x, y), criterion=F.cross_entropy)
    for seed in range(30):
        assert ln.hessian_trace(objective, seed=seed).value == pytest.approx(truth, rel=0.03)


def test_xtrace_is_exact_on_a_hessian_of_low_rank(float64):
    rows = torch.randn(5, 300)
    objective = ln.Objective.from_function(lambda x: (rows @ x).square().sum() / 2, torch.ones(300))
    estimate = ln.hessian_trace(objective, seed=0)
    assert estimate.route == "XTrace"
    assert estimate.value == pytest.approx(rows.square().sum().item(), rel=1e-9)


def test_a_vocabulary_is_sampled():
    model = nn.Sequential(nn.Embedding(2000, 8), nn.Linear(8, 2000))
    x = torch.randint(2000, (16, 12))
    objective = ln.Objective(model, (x, x), criterion=lambda z, y: F.cross_entropy(z.mT, y))
    estimate = ln.hessian_trace(objective, seed=0)
    assert estimate.converged and estimate.probes < 20 and "sampled" in estimate.route


@pytest.mark.parametrize("method", ["auto", "hutchinson", "xtrace"])
def test_a_spent_budget_is_reported(method):
    model, x, y = trained(48)
    objective = ln.Objective(model, (x, y), criterion=F.cross_entropy)
    estimate = ln.hessian_trace(objective, rtol=1e-6, probes=5, method=method, seed=3)
    assert not estimate.converged and "NOT converged" in str(estimate)
    assert estimate == ln.hessian_trace(objective, rtol=1e-6, probes=5, method=method, seed=3)


def test_a_near_miss_says_calmly_what_it_reached():
    model, x, y = trained(48)
    objective = ln.Objective(model, (x, y), criterion=F.cross_entropy)
    first = ln.hessian_trace(objective, rtol=0, probes=2, seed=0)
    reached = first.stderr / first.value
    near = ln.hessian_trace(objective, rtol=0.9 * reached, probes=2, seed=0)
    assert not near.converged and "NOT" not in str(near)
    assert f"reached {100 * reached:.3g}%" in str(near)


def test_results_print_as_a_number_and_its_error():
    model, x, y = trained(9, steps=0)
    objective = ln.Objective(model, (x, y), criterion=F.cross_entropy)
    trace = ln.hessian_trace(objective, rtol=0.2, seed=0)
    assert str(trace) == repr(trace) == f"{trace.value:.6g} ± {trace.stderr:.2g}"
    found = ln.hessian_diagonal(objective, rtol=0.9, seed=0)
    ending = f"{found.value.norm():.6g} ± {found.stderr.norm():.2g}"
    assert str(found) == repr(found) == f"180 entries of norm {ending}"
    top = ln.top_eigenvalues(objective, k=6, max_iterations=3, seed=0)
    assert str(top) == repr(top) and str(top).endswith(" (NOT converged)") and len(str(top)) < 100
    assert str(top).startswith(f"{top.values[0]:.6g} ± {top.residuals[0]:.2g}, ")
    density = ln.spectral_density(objective, steps=3, seed=0)
    mean, error = map(float, str(density).partition("mean of ")[2].split(" ± "))
    assert abs(mean - trace.value / 214) <= 2 * error < 10 * mean


@pytest.mark.parametrize("method", ["auto", "hutchinson", "xtrace", "exact"])
def test_the_gauss_newton_trace(float64, method):
    model, x, y = trained(12, steps=5)
    truth = gauss_newton_trace(model, x)
    objective = ln.Objective(model, (x, y), criterion=F.cross_entropy)
    found = ln.hessian_trace(objective, method=method, matrix="gauss_newton", seed=0)
    assert abs(found.value - truth) <= 4 * found.stderr + 1e-9 and "Gauss-Newton" in found.route
    assert abs(ln.hessian_trace(objective, method="exact").value - truth) > 0.05 * truth
    unknown = ln.Objective(model, (x, y), criterion=lambda z, y: z.square().mean())
    with pytest.raises(ValueError, match="CustomLoss"):
        ln.hessian_trace(unknown, method=method, matrix="gauss_newton")


@pytest.mark.parametrize("times", [1, 12], ids=["without shortcuts", "with shortcuts"])
def test_memory_does_not_grow(times):
    model, x, y = trained(16, lambda: nn.Sequential(nn.GELU(), nn.LayerNorm(12), nn.Tanh()), 0)
    batch = repeated((x, y), times)
    held, streamed = (ln.Objective(model, [batch] * n, criterion=F.cross_entropy) for n in (1, 2))

    def live_tensors():
        return sum(type(value) is torch.Tensor for value in gc.get_objects())

    def measure():
        for objective in (held, streamed):
            ln.hessian_trace(objective, rtol=0, probes=5)
            ln.hessian_diagonal(objective, probes=2)

    measure()
    gc.collect()
    # With the collector off, a graph that is held by a cycle would pile up too.
    gc.disable()
    try:
        before = live_tensors()
        for _ in range(2):
            measure()
        assert live_tensors() <= before
    finally:
        gc.enable()


def test_bad_requests_are_refused_at_once():
    def never(model, batch):
        raise AssertionError

    objective = ln.Objective(nn.Linear(2000, 1000), torch.ones(1), loss_fn=never)
    with pytest.raises(ValueError, match=r'50,000.*method="auto"'):
        ln.hessian_trace(objective, method="exact")
    for name, value in [("method", "fast"), ("rtol", -1), ("probes", 0)]:
        with pytest.raises(ValueError, match=name):
            ln.hessian_trace(objective, **{name: value})


def test_a_trained_classifier_needs_a_pass_for_few_of_its_classes(float64):
    model, x, y = trained(48, nn.ReLU, steps=150)
    objective = ln.Objective(model, (x, y), criterion=F.cross_entropy)
    truth = gauss_newton_trace(model, x)
    runs = [ln.hessian_trace(objective, seed=seed) for seed in range(5)]
    assert all(abs(run.value - truth) <= 3 * run.stderr for run in runs)
    assert sorted(run.probes for run in runs)[2] <= 7  # all ten classes take 11
