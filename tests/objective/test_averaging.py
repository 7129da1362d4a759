"""Totals that are no straight line in their labels, against a sum over every set of labels."""

import itertools

import pytest
import torch
import torch.nn.functional as F

import labelnoise_torch as ln

from ..losses.zoo import FLIP, SIGNS, focal_terms, with_dice
from ..reference import dense_hessian, gradient, mlp
from ..training import Classifier, blobs, loader, trainer

pytestmark = [
    pytest.mark.usefixtures("float64"),
    pytest.mark.filterwarnings("ignore:This loss is averaged over"),
]
Y = torch.tensor([0, 1, 2, 0])
EVERY = torch.tensor(list(itertools.product(range(3), repeat=4)))
CHANCES = (0.15 + 0.55 * (EVERY == Y).double()).prod(1)


def terms(z, y):
    return F.cross_entropy(z, y, reduction="none")


def detached_weights(z, y):
    each = terms(z, y)
    return (each.detach().sqrt() * each).mean()


def reading(z, y):
    """``vmap`` cannot run this."""
    return sum(focal_terms(z[i], torch.tensor(label)) for i, label in enumerate(y.tolist()))


# name: the loss, whether its target comes from perturb(), and whether it has to be sampled
TOTALS = {
    "detached_weights": (detached_weights, False, False),
    "clamped": (lambda z, y: terms(z, y).clamp(max=3).mean(), False, False),
    "flooded": (lambda z, y: (F.cross_entropy(z, y) - 1.2).abs(), False, True),
    "largest": (lambda z, y: terms(z, y).max(), False, True),
    "copied": (lambda z, y: F.cross_entropy(z, y.clone()), True, False),
    "ignored_class": (lambda z, y: terms(z, y.masked_fill(y == 1, -100)).mean(), True, False),
    "class_weights": (lambda z, y: ((1 + y) * terms(z, y)).mean(), True, False),
    "margin": (lambda z, y: F.cross_entropy(z - 0.5 * F.one_hot(y, 3), y), True, False),
    "reading": (reading, True, False),
    "dice": (with_dice, True, True),
}


def problem(criterion, by_hand, noise=FLIP, y=Y):
    model, x = mlp(2, 3, 3), torch.randn(4, 2)
    model[-1].weight.data *= 4
    optimizer = ln.NoisyOptimizer(torch.optim.SGD(model.parameters()), noise)

    def loss_fn(model, batch):
        labels = optimizer.perturb(batch[1], 3 if noise.flip else None) if by_hand else batch[1]
        return criterion(model(batch[0]), labels)

    def expected():
        z = model(x)
        return CHANCES @ torch.stack([criterion(z, labels) for labels in EVERY])

    return model, ln.Objective(model, (x, y), loss_fn=loss_fn).under(noise), expected


@pytest.mark.parametrize("name", TOTALS)
def test_the_loss_and_its_gradient(name):
    criterion, by_hand, is_sampled = TOTALS[name]
    model, objective, expected = problem(criterion, by_hand)
    rtol, slope = 0.05 if is_sampled else 1e-9, gradient(model, expected)
    assert objective.loss().item() == pytest.approx(expected().item(), rel=rtol)
    assert (objective.gradient() - slope).norm() < 2 * rtol * slope.norm()
    found = ln.hessian_trace(objective, method="exact")
    assert ("fixed draws" in found.route) == (found.stderr > 0) == is_sampled
    assert ("exact" in found.route) != is_sampled


def test_draws_are_fixed_and_leave_the_global_state_alone():
    objective = problem(with_dice, True)[1]
    state = torch.get_rng_state()
    with pytest.warns(UserWarning, match="1024 fixed draws"):
        first = objective.gradient()
    assert torch.equal(objective.gradient(), first) and torch.equal(torch.get_rng_state(), state)


def test_error_bars_cover_the_draws():
    """Examples without a label leave the loss as it is, and give each trial other draws."""

    def squared(z, y):
        return F.cross_entropy(z, y).square()

    model, x = mlp(2, 3), torch.randn(4, 2)
    hessian = dense_hessian(
        model, lambda: CHANCES @ torch.stack([squared(model(x), labels) for labels in EVERY])
    )
    scores, tops = [], []
    for trial in range(12):
        padded = F.pad(x, (0, 0, 0, trial)), F.pad(Y, (0, trial), value=-100)
        objective = ln.Objective(model.eval(), padded, criterion=squared).under(FLIP)
        found = ln.hessian_trace(objective, method="exact", rtol=1e-5, seed=trial)
        scores.append((found.value - hessian.trace().item()) / found.stderr)
        top = ln.top_eigenvalues(objective, rtol=1e-5, seed=trial)
        tops.append(abs(top.values - torch.linalg.eigvalsh(hessian)[-1]) <= top.residuals)
        assert not found.converged and not top.converged
    assert 0.25 < torch.tensor(scores).square().mean().sqrt() < 1.3 and sum(tops) >= 11


def test_a_learnt_weight_on_a_loss_needs_no_other_route():
    model = mlp(4, 3)
    model.scale = torch.nn.Parameter(torch.tensor(0.3))

    def loss(z, y, **options):
        return (-model.scale).exp() * F.cross_entropy(z, y, **options) + model.scale

    objective = ln.Objective(model, blobs(6), criterion=loss).under(FLIP)
    found = ln.hessian_trace(objective, method="exact")
    truth = dense_hessian(
        model, lambda: loss(model(blobs(6)[0]), blobs(6)[1], label_smoothing=0.45)
    )
    assert found.route == "exact" and found.value == pytest.approx(truth.trace().item())


def test_a_masked_squared_error_keeps_its_floor_and_gains_the_variance():
    mask = torch.tensor([True, False, True, True])
    _, objective, _ = problem(
        lambda z, y: F.mse_loss(z[mask], y[mask]), True, SIGNS, torch.eye(4, 3)
    )
    assert (objective.loss() - objective.under(None).loss()).item() == pytest.approx(0.64)
    assert ln.Manifold(objective).distance(max_iterations=3).excess_left < 1


@pytest.mark.parametrize("kind", ["by_hand", "rows", "custom"])
def test_a_route_found_at_a_head_of_zeros_holds_elsewhere(kind):
    """There each of these losses is linear in its labels, or a sum over them."""
    model, x, y = mlp(2, 3, 3), torch.randn(4, 2), torch.eye(3)[Y]
    optimizer = ln.NoisyOptimizer(torch.optim.SGD(model.parameters()), FLIP)

    def by_example(z, y):
        return F.softplus((z * y).sum(1)) if kind != "by_hand" else F.softplus(z * y).sum(1)

    def criterion(z, y):
        if kind == "custom":
            return ln.CustomLoss(by_example, labels="binary")(z, y)
        return by_example(z, optimizer.perturb(y, 3 if kind == "rows" else None)).mean()

    kept, fresh = (ln.Objective(model, (x, y), criterion=criterion).under(FLIP) for _ in range(2))
    at_zero = kept.point()
    at_zero[-12:] = 0
    assert kept.loss(at_zero) != kept.loss() == fresh.loss()


def test_a_kink_in_the_total_is_found_wherever_it_lies():
    for level in torch.arange(0.2, 3, 0.4).tolist():
        objective = problem(lambda z, y, level=level: (terms(z, y).mean() - level).abs(), False)[1]
        with pytest.warns(UserWarning, match="fixed draws"):
            objective.loss()


def test_a_first_batch_without_labels_proves_nothing():
    model, (x, y) = mlp(4, 3), blobs(8)

    def criterion(z, y):
        return focal_terms(z, y).mean()

    whole = ln.Objective(model, (x, y), criterion=criterion).under(FLIP).loss()
    data = [(x, torch.full_like(y, -100)), (x, y)]
    halved = ln.Objective(model, data, criterion=criterion, weight_fn=lambda _: 1).under(FLIP)
    torch.testing.assert_close(halved.loss(), whole / 2)


def test_two_losses_on_one_draw_have_no_limit():
    def both(z, y):
        return F.cross_entropy(z[:2], y[:2]) + F.cross_entropy(z[2:], y[:2])

    with pytest.raises(ln.AssumptionError, match="same draw"):
        ln.LimitingDiffusion(problem(both, True)[1], FLIP).drift()


@pytest.mark.filterwarnings("error:.*Monitor. ")
def test_a_monitor_follows_a_loss_that_stops_being_linear():
    class Scheduled(Classifier):
        def training_step(self, batch, batch_idx):
            each = terms(self.net(batch[0]), batch[1])
            return ((1 - (-each).exp()) ** (2 * (self.global_step > 2)) * each).mean()

    runner = trainer(max_steps=6, callbacks=[ln.HessianTraceMonitor(2)], precision="64-true")
    runner.fit(module := Scheduled(FLIP), loader(8))
    focal = ln.Objective(module.net, blobs(8), criterion=lambda z, y: focal_terms(z, y).mean())
    truth = ln.hessian_trace(focal.under(FLIP), method="exact").value
    logged = runner.callback_metrics
    assert abs(logged["curvature/trace"] - truth) < 3 * logged["curvature/trace_stderr"] + 1e-6
