"""The sharpness that each optimizer sees, and its limit."""

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import labelnoise_torch as ln

from ..reference import flat
from ..training import blobs
from ..watching import true_hessian

VALUE, LIMIT = "curvature/preconditioned_eigenvalue", "curvature/preconditioned_limit"


def two_rates(kind, net, **options):
    groups = [{"params": net[0].parameters(), "lr": 0.01}, {"params": net[2].parameters()}]
    return kind(groups, lr=0.04, **options)


def trained(make):
    net, (x, y) = nn.Sequential(nn.Linear(4, 5), nn.Tanh(), nn.Linear(5, 3)), blobs()
    optimizer, squares = make(net), []
    monitor = ln.SpectrumMonitor(3, rtol=1e-5)
    tracker = ln.Tracker(net, [monitor], criterion=F.cross_entropy, optimizer=optimizer)
    for _ in range(3):
        optimizer.zero_grad()
        F.cross_entropy(net(x), y).backward()
        squares.append(flat(p.grad for p in net.parameters()).double().square())
        optimizer.step()
        metrics = tracker.step((x, y))
    hessian = true_hessian(net, loss=lambda net, x, y: F.cross_entropy(net(x.double()), y))
    return metrics, hessian, squares


def average(squares, decay):
    return sum((1 - decay) * decay**age * each for age, each in enumerate(reversed(squares)))


RATES = torch.tensor([0.25] * 25 + [1.0] * 18)
OPTIMIZERS = {
    "adam": (
        lambda net: torch.optim.Adam(net.parameters(), 0.01),
        lambda squares: 1 / ((average(squares, 0.999) / (1 - 0.999**3)).sqrt() + 1e-8),
        38 / 0.01,
    ),
    "adamw, wrapped, two rates": (
        lambda net: ln.NoisyOptimizer(two_rates(torch.optim.AdamW, net, betas=(0.5, 0.9)), None),
        lambda squares: RATES / ((average(squares, 0.9) / (1 - 0.9**3)).sqrt() + 1e-8),
        6 / 0.04,
    ),
    "rmsprop": (
        lambda net: torch.optim.RMSprop(net.parameters(), 0.01, momentum=0.5),
        lambda squares: 1 / (average(squares, 0.99).sqrt() + 1e-8),
        3 / 0.01,
    ),
    "sgd": (lambda net: two_rates(torch.optim.SGD, net), lambda _: RATES, 2 / 0.04),
}


@pytest.mark.parametrize("name", OPTIMIZERS)
def test_against_a_dense_hessian(name):
    make, scales, limit = OPTIMIZERS[name]
    metrics, hessian, squares = trained(make)
    root = scales(squares).double().sqrt()
    top = torch.linalg.eigvalsh(root[:, None] * hessian * root)[-1].item()
    assert (metrics[VALUE], metrics[LIMIT]) == pytest.approx((top, limit), rel=1e-3)
    assert "curvature/stability_limit" not in metrics


@pytest.mark.parametrize("share", [0.95, 1.05])
def test_a_run_with_several_rates_diverges_just_above_the_limit(share):
    net, x = nn.Linear(2, 1).double(), torch.tensor([[1.0, 2], [3, -1], [2, 2]]).double()
    batch = x, torch.zeros(3, 1).double()

    def optimizer(scale):
        groups = [
            {"params": [net.weight], "momentum": 0.5},
            {"params": [net.bias], "lr": 9 * scale},
        ]
        return torch.optim.SGD(groups, lr=scale)

    monitor = ln.SpectrumMonitor(rtol=1e-6)
    found = ln.Tracker(net, [monitor], data=batch, criterion=F.mse_loss, optimizer=optimizer(1))
    metrics = found.measure()
    sgd = optimizer(share * metrics[LIMIT] / metrics[VALUE])
    for _ in range(300):
        sgd.zero_grad()
        (loss := F.mse_loss(net(x), batch[1])).backward()
        sgd.step()
    assert loss < 1e-6 if share < 1 else loss > 1e6


def test_plain_sgd_has_its_own_limit():
    metrics = trained(lambda net: torch.optim.SGD(net.parameters(), 0.1))[0]
    assert metrics["curvature/stability_limit"] == 20 and VALUE not in metrics


def test_a_preconditioner_must_be_positive():
    bowl = ln.Objective.from_function(lambda x: x @ x, torch.ones(2))
    with pytest.raises(ValueError, match="positive"):
        ln.top_eigenvalues(bowl, preconditioner=torch.tensor([1.0, -1.0]))


@pytest.mark.usefixtures("float64")
@pytest.mark.parametrize("kind", ["Adam", "AdamW", "RMSprop"])
def test_the_limit_is_where_the_optimizers_own_step_turns_unstable_under_weight_decay(kind):
    """With v held fixed, one step on a parabola is a linear map of the weight and its momentum."""
    model, curvature, decay = torch.nn.Linear(1, 1, bias=False), 2.0, 3.0
    optimizer = getattr(torch.optim, kind)(model.parameters(), lr=0.1, weight_decay=decay)
    data = torch.ones(1, 1), torch.ones(1, 1)
    monitors = [ln.SpectrumMonitor(density=False)]
    tracker = ln.Tracker(
        model, monitors, data=data, criterion=torch.nn.MSELoss(), optimizer=optimizer
    )
    (model(data[0]) - 1).square().sum().backward()
    optimizer.step()
    found = tracker.measure()
    share = found["curvature/preconditioned_eigenvalue"] / found["curvature/preconditioned_limit"]
    state, beta = optimizer.state[model.weight], 0.0 if kind == "RMSprop" else 0.9
    v = state["square_avg"] if kind == "RMSprop" else state["exp_avg_sq"] / 0.001
    rate = 0.1 / v.sqrt().item() / share  # which should put the step on the edge
    slope, kept = (curvature, 1 - 0.1 * decay) if kind == "AdamW" else (curvature + decay, 1)
    step = [[kept - rate * (1 - beta) * slope, -rate * beta], [(1 - beta) * slope, beta]]
    assert torch.linalg.eigvals(torch.tensor(step)).real.min().item() == pytest.approx(-1, rel=1e-5)


def test_the_limit_of_sgd_inside_zero_redundancy():
    from torch.distributed import HashStore, destroy_process_group, init_process_group
    from torch.distributed.optim import ZeroRedundancyOptimizer

    init_process_group("gloo", store=HashStore(), rank=0, world_size=1)
    try:
        model, options = torch.nn.Linear(1, 1), {"lr": 0.1, "momentum": 0.5, "weight_decay": 2}
        zero = ZeroRedundancyOptimizer(model.parameters(), torch.optim.SGD, **options)
        loss = {"data": (torch.ones(2, 1), torch.ones(2, 1)), "criterion": torch.nn.MSELoss()}
        found = ln.Tracker(model, [ln.SpectrumMonitor()], optimizer=zero, **loss).measure()
    finally:
        destroy_process_group()
    assert found["curvature/stability_limit"] == pytest.approx(2 * 1.5 / 0.1 - 2)
