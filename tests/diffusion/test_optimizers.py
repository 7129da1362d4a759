"""The limit of several rates, Adam and RMSprop, against dense formulas and real training."""

import copy
import math

import pytest
import torch
import torch.nn.functional as F
from scipy.integrate import solve_ivp
from torch.optim import SGD, Adam, AdamW, RMSprop

import labelnoise_torch as ln

from ..reference import fit, mlp
from . import networks
from .networks import adam_drift, classifier, outputs_of, reference_problem

pytestmark = [pytest.mark.usefixtures("float64"), pytest.mark.filterwarnings("error::UserWarning")]
UNIT, FLIP = ln.LabelNoise(std=1), ln.LabelNoise(flip=0.2)


@pytest.fixture(params=["dense", "matrix-free"])
def any_frame(request, as_if_large):
    if request.param == "matrix-free":
        as_if_large()


def two_groups(model, **second):
    return [{"params": [model[0].weight]}, {"params": [model[2].weight], **second}]


def close(found, expected, atol):
    torch.testing.assert_close(found, torch.as_tensor(expected), rtol=0, atol=atol)


@pytest.mark.usefixtures("any_frame")
def test_reference_values():
    model, _, objective = reference_problem()
    sgd, adam = (
        ln.LimitingDiffusion(objective, UNIT, batch_size=3, optimizer=optimizer)
        for optimizer in (
            SGD(two_groups(model, lr=0.005), 0.02),
            Adam(model.parameters(), 0.005, (0.9, 0.99), eps=0),
        )
    )
    first = [0.0400281, -0.0188627, 0.0046681, 0.0365565, -0.0277876, 0.0194320]
    close(sgd.drift().total, [*first, -0.0174745, 0.0211792, -0.0014086], 1e-6)
    first = [0.4599188, -0.2835195, 0.0305576, 0.5145201, -0.5572992, 0.1011536]
    close(adam.drift().total, [*first, -0.4134971, 0.4607502, -0.3109740], 1e-6)
    first = [1.71010, -0.77498, 0.46496, 1.68549, -1.43659, 0.65336]
    path = adam.simulate([1])
    close(path.points[0, 0], [*first, 1.23270, -0.73488, 0.59621], 1e-4)
    assert path.stderr is None and adam.drift().stderr == 0


@pytest.mark.usefixtures("any_frame")
@pytest.mark.parametrize("kind", [Adam, AdamW, RMSprop])
def test_every_setting_and_the_state_are_read(kind):
    model, data, objective = classifier()
    x, memory = objective.point(), {"alpha": 0.995} if kind is RMSprop else {"betas": (0.9, 0.995)}
    options = {"alpha": 0.99, "momentum": 0.5} if kind is RMSprop else {"betas": (0.9, 0.99)}
    groups = two_groups(model, lr=0.001, weight_decay=0.03, **memory)
    optimizer = kind(groups, 0.004, eps=0.01, weight_decay=0.01, **options)
    model[0].weight.grad = gradient = 1 + torch.rand(6, 3)
    optimizer.step()  # which leaves the second layer without a state
    objective.load(x)
    before = copy.deepcopy(optimizer.state_dict())

    def by_layer(first, second):
        return torch.tensor([first, second]).repeat_interleave(18)

    noise, rate = networks.flip_noise(data, 6, 0.2), 0.008 if kind is RMSprop else 0.004
    v = adam_drift(*noise, x, x**0, 1, 1, batch=2)[1]
    v[:18] = (gradient.flatten() + 0.01 * x[:18] * (kind is not AdamW)).square()
    v[:18] *= 0.01 if kind is RMSprop else 1
    ratios = by_layer(1, 0.25)
    drift, _, projector = adam_drift(*noise, x, v, rate, by_layer(0.01, 0.005), ratios, 0.01, 2)
    scales = ratios if kind is AdamW else ratios / (v.sqrt() + 0.01)
    found = ln.LimitingDiffusion(objective, FLIP, batch_size=2, optimizer=optimizer).drift()
    close(found.regularization, drift, 1e-6)
    close(found.extra, projector @ (-by_layer(0.01, 0.03) / rate * scales * x), 1e-6)
    torch.testing.assert_close(optimizer.state_dict()["state"], before["state"], rtol=0, atol=0)


@pytest.mark.parametrize(
    "criterion",
    [
        F.binary_cross_entropy_with_logits,
        ln.CustomLoss(lambda z, y: (F.softplus(z) - y * z).mean(1), labels="binary"),
    ],
)
def test_flipped_bits_are_lopsided_too(criterion):
    model, inputs, bits = networks.network(3, 6, 1), torch.randn(3, 3), torch.eye(3)[:, :1]
    objective = ln.Objective(model, (inputs, bits), criterion=criterion).under(FLIP)
    objective.load(x := ln.Manifold(objective).project(rtol=1e-2))
    mean = 0.2 + 0.6 * bits

    def gradients(x):
        rows = torch.func.jacrev(lambda x: outputs_of(x, inputs, 6)[:, 0])(x)
        return torch.cat([mean * rows, (mean - 1) * rows])

    noise = gradients, torch.cat([1 - mean, mean])[:, 0] / 3
    v = adam_drift(*noise, x, x**0, 1, 1)[1]
    optimizer = Adam(model.parameters(), 0.005, (0.9, 0.99), eps=0)
    found = ln.LimitingDiffusion(objective, FLIP, optimizer=optimizer).drift().total
    close(found, adam_drift(*noise, x, v, 0.005, 0.01)[0], 1e-6)


def solved_by_scipy(noise, start, rate, forgetting, time, batch):
    def slope(_, state):
        x, logarithm = torch.tensor(state).chunk(2)
        v = logarithm.exp()
        drift, target, _ = adam_drift(*noise, x, v, rate, forgetting, eps=1e-8, batch=batch)
        return torch.cat([drift, forgetting / rate**2 * (target / v - 1)]).numpy()

    v = adam_drift(*noise, start, start**0, 1, 1, batch=batch)[1]
    state = torch.cat([start, v.log()])
    return torch.tensor(solve_ivp(slope, (0, time), state, "LSODA", rtol=1e-7).y[: len(start), -1])


@pytest.mark.parametrize(("rate", "forgetting"), [(0.03, 0.001), (0.002, 0.02)])
def test_a_slow_or_a_stiff_v_follows_its_equation(rate, forgetting):
    model, data, objective = reference_problem()
    optimizer = Adam(model.parameters(), rate, (0.9, 1 - forgetting))
    limit = ln.LimitingDiffusion(objective, UNIT, batch_size=3, optimizer=optimizer)
    noise = networks.squared_error_noise(data[0], 3)
    truth = solved_by_scipy(noise, objective.point(), rate, forgetting, 0.4, 3)
    close(limit.simulate([0.4]).points[0, 0], truth, 2e-5)


def test_a_unit_that_is_switched_off_does_not_stop_the_path():
    model, inputs = networks.network(1, 2, 1), torch.ones(1, 1)
    model[0].weight.data, model[2].weight.data = (
        torch.tensor([[1], [0.2]]),
        torch.tensor([[1, 0.2]]),
    )
    objective = ln.Objective(model, (inputs, model(inputs).detach()), criterion=F.mse_loss)
    optimizer = Adam(model.parameters(), 0.005, (0.9, 0.99))
    with pytest.warns(UserWarning, match="switches units off"):
        path = ln.LimitingDiffusion(objective, UNIT, optimizer=optimizer).simulate([2], rtol=1e-3)
    assert path.exit_time.isinf() and path.points[0, 0, [1, 3]].abs().max() < 1e-3
    assert objective.loss(path.points[0, 0]) < 1e-12 and path.points[0, 0, 0] > 1.1


@pytest.mark.parametrize(
    ("kind", "decay", "rate", "within"),
    [
        ("squared", 0.002, 0.01, 0.07),
        pytest.param("classes", 0, 0.005, 0.1, marks=pytest.mark.long),
    ],
)
def test_the_mean_of_real_runs(kind, decay, rate, within):
    model, (inputs, targets), objective = reference_problem() if kind == "squared" else classifier()
    criterion, noise, time = networks.half_squared_error, UNIT, 0.5
    if kind == "classes":
        criterion, noise, time = F.cross_entropy, FLIP, 0.15
    settings = {"lr": rate, "betas": (0.9, 0.99), "weight_decay": decay}
    start, width, runs = objective.point(), len(model[0].weight), 128
    adam = AdamW(model.parameters(), **settings)
    limit = ln.LimitingDiffusion(objective, noise, batch_size=len(inputs), optimizer=adam)
    # Adam treats every entry on its own, so one tensor holds all the runs.
    points = start.repeat(runs, 1).requires_grad_()
    optimizer = ln.NoisyOptimizer(AdamW([points], **settings), noise, seed=0)
    for _ in range(round(time / rate**2)):
        optimizer.zero_grad()
        with optimizer.noisy():
            outputs = outputs_of(points, inputs, width).flatten(0, 1)
            (runs * criterion(outputs, torch.cat([targets] * runs))).backward()
        optimizer.step()
    end = limit.simulate([time], rtol=1e-3).points[0, 0]
    mean = limit.simulate([0], points.mean(0), rtol=1e-3).points[0, 0]
    assert (mean - end).norm() < within * (end - start).norm()


def test_the_sampled_drift_is_as_far_off_as_it_says(tmp_path):
    model, data = mlp(5, 24, 3), (torch.randn(18, 5), torch.arange(18) % 3)
    fit(model, lambda: F.cross_entropy(model(data[0]), data[1], label_smoothing=0.3))
    objective = ln.Objective(model, data, criterion=F.cross_entropy)
    optimizer = Adam(model.parameters(), 0.005, (0.9, 0.99))
    exact, sampled = (
        ln.LimitingDiffusion(objective, FLIP, batch_size=4, optimizer=optimizer, probes=probes)
        for probes in (16, 4)
    )
    truth, drifts = exact.drift(), [sampled.drift(seed=seed) for seed in range(30)]
    errors = torch.stack([drift.total - truth.total for drift in drifts])
    claimed = torch.tensor([drift.stderr for drift in drifts]).square().mean().sqrt()
    assert truth.stderr == 0 and 0.75 < errors.square().sum(1).mean().sqrt() / claimed < 1.3
    assert errors.mean(0).norm() < 1.5 * claimed / math.sqrt(30)
    path, reference = (each.simulate([0, 0.002], rtol=1e-3, seed=0) for each in (sampled, exact))
    assert (
        path.stderr[0] == 0 and 0.3 < (path.points - reference.points).norm() / path.stderr[1] < 3
    )
    assert str(path).endswith(f" ± {path.stderr[1]:.2g}")
    assert str(drifts[0]) == f"drift of norm {drifts[0].total.norm():.4g} ± {drifts[0].stderr:.2g}"
    path.save(tmp_path / "path.pt")
    assert torch.equal(ln.Trajectory.load(tmp_path / "path.pt").stderr, path.stderr)


@pytest.mark.long
def test_a_sampled_path_of_several_steps_is_as_far_off_as_it_says():
    model, data = mlp(5, 24, 3), (torch.randn(18, 5), torch.arange(18) % 3)
    fit(model, lambda: F.cross_entropy(model(data[0]), data[1], label_smoothing=0.3))
    objective = ln.Objective(model, data, criterion=F.cross_entropy)
    options = {"batch_size": 4, "optimizer": Adam(model.parameters(), 0.005, (0.9, 0.99))}
    exact, sampled = (ln.LimitingDiffusion(objective, FLIP, probes=n, **options) for n in (16, 4))
    truth, time = exact.simulate([0.01], rtol=1e-3).points[0, 0], 0.01
    paths = [sampled.simulate([time], seed=seed) for seed in range(8)]
    errors = torch.stack([path.points[0, 0] - truth for path in paths])
    claimed = torch.cat([path.stderr for path in paths]).square().mean().sqrt()
    assert 0.7 < errors.square().sum(1).mean().sqrt() / claimed < 1.4
    assert errors.mean(0).norm() < 1.5 * claimed / math.sqrt(8)


@pytest.mark.parametrize("name", ["label", "smoothed", "isotropic", "correlated", "unknown loss"])
def test_several_rates_are_plain_sgd_in_other_variables(name, as_if_large):
    model, data, _ = classifier()
    root, factor = torch.tensor([0.5, 1.0]).repeat_interleave(18), torch.randn(36, 2)
    factor = factor if name == "correlated" else torch.eye(36)

    def loss_under(root):
        def loss(model, batch):
            x = root * torch.cat([p.flatten() for p in model.parameters()])
            logits = outputs_of(x, batch[0], 6)
            if name == "unknown loss":
                return (logits[:, 0] - 1).square().sum()
            return F.cross_entropy(logits, batch[1], label_smoothing=0.1 * (name != "label"))

        return ln.Objective(model, data, loss_fn=loss)

    own = other = FLIP
    if name not in ("label", "smoothed"):
        own = ln.CovarianceNoise(lambda _: factor) if name == "correlated" else ln.IsotropicNoise(1)
        other = ln.CovarianceNoise(lambda _: root[:, None] * factor)
    # The momentum makes the second rate four times the first.
    optimizer = SGD(two_groups(model, momentum=0.75), 0.001, weight_decay=0.002)
    limit = ln.LimitingDiffusion(loss_under(1), own, optimizer=optimizer)
    plain = ln.LimitingDiffusion(loss_under(root), other, extra_drift=lambda x: -0.5 * root**2 * x)
    start = loss_under(1).point() + 0.02
    x = root * plain.simulate([0], start / root, rtol=1e-5).points[0, 0]
    expected = plain.drift(x / root)

    def check(with_start):
        if with_start:
            close(limit.simulate([0], start, rtol=1e-5).points[0, 0], x, 1e-4)
        found = limit.drift(x)
        for term in ("compensation", "mixed", "regularization", "extra"):
            close(getattr(found, term), root * getattr(expected, term), 1e-6)

    # The way to the manifold depends on the loss and the frame, and not on the noise.
    check(with_start=name in ("label", "isotropic", "unknown loss"))
    if name != "unknown loss":  # which has only the dense Hessian
        as_if_large()
        check(with_start=name == "label")


def test_a_path_leaves_at_the_speed_of_the_drift_where_a_bias_has_most_of_the_noise():
    model, x = mlp(3, 4, 4, 1), torch.randn(3, 3)
    for parameter in model.parameters():
        parameter.data *= 0.3
    objective = ln.Objective(model, (x, model(x).detach()), criterion=F.mse_loss)
    limit = ln.LimitingDiffusion(objective, UNIT, optimizer=Adam(model.parameters(), 1e-4))
    drift = limit.drift().total
    time = 1e-5 / drift.norm().item()
    moved = limit.simulate([time], rtol=1e-2).points[0, 0] - objective.point()
    assert (moved / time - drift).norm() < 0.01 * drift.norm()


def test_decay_takes_a_weight_without_noise_to_zero_and_spares_one_without_a_gradient():
    model, x = mlp(3, 8, 1), torch.randn(3, 3) * torch.tensor([0, 1, 1])
    model.unused = torch.nn.Parameter(torch.ones(1))
    objective = ln.Objective(model, (x, model(x).detach()), criterion=F.mse_loss)
    adam = Adam(model.parameters(), weight_decay=1e-4)
    with pytest.warns(UserWarning, match="switches units off"):
        path = ln.LimitingDiffusion(objective, UNIT, optimizer=adam).simulate([0.002], rtol=1e-3)
    objective.load(path.points[0, 0])
    assert path.exit_time.isinf() and model[0].weight[:, 0].abs().max() < 1e-3 and model.unused == 1


def test_a_plain_function_takes_the_optimizer_of_its_point():
    x = torch.tensor([1.0, 0.0], requires_grad=True)
    objective = ln.Objective.from_function(lambda x: x[1] ** 2, x)
    limit = ln.LimitingDiffusion(objective, None, optimizer=SGD([x], 0.1, weight_decay=0.2))
    close(limit.simulate([1]).points[0, 0], [math.exp(-2), 0], 1e-4)


def test_inference_mode_changes_nothing():
    model, _, objective = reference_problem()
    limit = ln.LimitingDiffusion(objective, UNIT, optimizer=Adam(model.parameters()))
    with torch.inference_mode():
        drift, path = limit.drift().total, limit.simulate([0.001], seed=0).points
        assert ln.Manifold(objective).diagnose()
    assert torch.equal(drift, limit.drift().total)
    assert torch.equal(path, limit.simulate([0.001], seed=0).points)


def test_settings_outside_its_range_are_warned_of():
    model, _, objective = reference_problem()
    cases = [
        (Adam(model.parameters(), betas=(0.9, 0.95)), "well below 1 − β₁.*0.975"),
        (RMSprop(model.parameters(), alpha=0.5), "β₂ is 0.5"),
        (SGD(model.parameters(), 3.0), "unstable"),
        (Adam(model.parameters(), 30.0), "unstable"),
    ]
    for optimizer, words in cases:
        with pytest.warns(UserWarning, match=words):
            ln.LimitingDiffusion(objective, UNIT, optimizer=optimizer).drift()
    ln.LimitingDiffusion(
        objective, UNIT, optimizer=Adam(model.parameters(), 1e-3, (0.9, 0.975))
    ).drift()


def test_optimizers_outside_the_theory_are_refused():
    model, data, objective = classifier()
    weights, penalty = list(model.parameters()), ln.TracePenalty(0.1)
    smoothed = ln.Objective(model, data, criterion=torch.nn.CrossEntropyLoss(label_smoothing=0.1))
    cases = [
        (objective, FLIP, torch.optim.Adagrad(weights), "not for Adagrad"),
        (objective, FLIP, Adam(weights, amsgrad=True), "amsgrad"),
        (objective, FLIP, SGD(weights[:1]), "1 of the model's 2"),
        (objective, FLIP, SGD(two_groups(model, lr=0)), "rate is zero"),
        (objective, FLIP, ln.NoisyOptimizer(SGD(weights), penalty=penalty), "optimizer.inner"),
        (smoothed, ln.IsotropicNoise(1), Adam(weights), "only under LabelNoise"),
        (smoothed, FLIP, Adam(weights), "multiple of the Hessian"),
    ]
    for own, noise, optimizer, words in cases:
        with pytest.raises(ValueError, match=words):
            ln.LimitingDiffusion(own, noise, optimizer=optimizer).drift()
    with pytest.raises(TypeError, match="torch optimizer"):
        ln.LimitingDiffusion(objective, FLIP, optimizer=Adam)
