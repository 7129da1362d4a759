"""Every kind of loss: its expectation against real steps, and its trace against a dense one."""

import itertools

import pytest
import torch

import labelnoise_torch as ln

from ..reference import dense_hessian, flat, gradient
from .zoo import BY_EXAMPLE, GAUSSIAN, SAMPLED

pytestmark = pytest.mark.usefixtures("float64")
STEPS, EXAMPLES = 100, 128


@pytest.mark.filterwarnings("ignore:This loss is averaged over")
@pytest.mark.parametrize("name", BY_EXAMPLE | SAMPLED)
def test_the_mean_of_real_steps_is_the_objectives_gradient(name):
    case = (BY_EXAMPLE | SAMPLED)[name]
    # The noise of these does not average out over the examples of a batch.
    steps, examples = {"root": (400, 4), "hardest": (400, 32)}.get(name, (STEPS, EXAMPLES))
    model, x, y = case.data(examples)
    optimizer = ln.NoisyOptimizer(torch.optim.SGD(model.parameters(), 1e-30), case.noise, seed=0)
    rows = []
    for _ in range(steps):
        optimizer.zero_grad()
        with optimizer.noisy():
            loss = case.loss(optimizer, model(x), y)
        loss.backward()
        optimizer.step()
        rows.append(flat([loss, *(p.grad for p in model.parameters())]))
    rows, objective = torch.stack(rows), case.objective(model, (x, y))
    mean, error = rows.mean(0), rows.std(0) / steps**0.5
    assert (
        abs(objective.loss() - mean[0]) < 4 * error[0] < abs(objective.under(None).loss() - mean[0])
    )
    assert (objective.gradient() - mean[1:]).norm() < 3 * error[1:].norm()


def written_out(case, y):
    """The outcomes of one example's labels, each with its chance."""
    if case.noise is GAUSSIAN:  # these losses treat each label on its own
        nodes = torch.linspace(-7, 7, 141)
        return (-nodes.square() / 2).softmax(0), [y + 0.8 * node for node in nodes]
    if case.labels in ("real", "bits"):
        moves = torch.tensor(list(itertools.product([0.0, 1.0], repeat=3)))
        if case.labels == "real":
            return torch.full((8,), 1 / 8), [y + 0.8 * (2 * move - 1) for move in moves]
        return (0.7 - 0.4 * moves).prod(1), [(y - move).abs() for move in moves]
    shifted = [(y + j) % 3 if case.labels == "classes" else y.roll(j, 1) for j in range(3)]
    return torch.tensor([0.7, 0.15, 0.15]), shifted


@pytest.mark.filterwarnings("error:This loss is averaged over", "ignore:There is a performance")
@pytest.mark.parametrize("name", BY_EXAMPLE)
def test_the_expected_loss_and_its_trace(name):
    case = BY_EXAMPLE[name]
    model, x, y = case.data(7)
    chances, targets = written_out(case, y)

    def loss():
        z = model(x)
        if case.noise is GAUSSIAN:  # one call for all nodes
            return chances @ torch.vmap(case.criterion, 0)(
                z.expand(len(targets), -1, -1), torch.stack(targets)
            )
        return chances @ torch.stack([case.criterion(z, target) for target in targets])

    # Kinks under Gaussian noise: the nodes above are 0.08 apart, so only a wide step is smooth.
    is_kinked = name in ("huber_gaussian", "smooth_l1_gaussian", "l1_gaussian")
    rtol = 0.05 if is_kinked else 1e-5
    objective = case.objective(model, [(x[:4], y[:4]), (x[4:], y[4:])])
    assert objective.loss().item() == pytest.approx(loss().item(), rel=rtol / 20)
    slope = gradient(model, loss)
    assert (objective.gradient() - slope).norm() < rtol * slope.norm()
    truth = dense_hessian(model, loss, 0.08 if is_kinked else 1e-6).trace().item()
    exact = ln.hessian_trace(objective, method="exact")
    assert exact.value == pytest.approx(truth, rel=rtol) and exact.stderr == 0
    # So few probes that it cannot fall back on the diagonal.
    fast = ln.hessian_trace(objective, rtol=0, probes=24, seed=0)
    assert abs(fast.value - exact.value) <= 3 * fast.stderr + 1e-9
    assert name.startswith(("timm", "squares", "log_cosh")) or "per-example" in fast.route
