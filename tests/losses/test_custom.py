"""``CustomLoss`` and the other autodiff losses: bad input, the distance and the limit."""

import copy
import pickle
from functools import partial

import pytest
import torch
import torch.nn.functional as F

import labelnoise_torch as ln

from ..reference import dense_hessian, fit, flat, gradient, mlp
from ..training import Classifier, blobs, loader, trainer
from .zoo import BY_EXAMPLE, FLIP, GAUSSIAN, SIGNS, cauchy, custom, focal_terms, log_cosh, sweep

X, Y = blobs(6)
ROWS = F.one_hot(Y, 3)


def mean_of_all(z, y):
    return F.cross_entropy(z, y)


@pytest.mark.parametrize(
    ("criterion", "target", "noise", "words"),
    [
        (custom(mean_of_all, "classes"), Y, FLIP, r"one value for each example.*\(6,\)"),
        (custom(lambda z, y: z - y, "real"), X[:, :3], SIGNS, r"shape \(6, 3\).*flatten"),
        (custom(log_cosh, "real"), X[:, :3], FLIP, "does not apply.*CustomLoss.*std="),
        (custom(focal_terms, "classes"), Y, SIGNS, "does not apply.*CustomLoss.*flip="),
        (custom(log_cosh, "classes"), ROWS, FLIP, r"one-hot.*target\.float\(\)"),
        (custom(log_cosh, "binary"), 3 * X[:, :3], FLIP, r"outside \[0, 1\].*std="),
        (custom(log_cosh, "classes"), X[:, :1], FLIP, 'labels="binary"'),
        (F.huber_loss, X[:, :3], FLIP, "does not apply.*huber_loss.*std="),
        (torch.nn.KLDivLoss(reduction="sum"), X[:, :3].abs(), FLIP, "add up to 1"),
        (torch.nn.KLDivLoss(reduction="sum"), ROWS, FLIP, "one-hot"),
    ],
)
def test_bad_input_raises_before_any_weight_changes(criterion, target, noise, words):
    model = mlp(4, 3)
    before = flat(model.parameters())
    optimizer = ln.NoisyOptimizer(torch.optim.SGD(model.parameters(), 0.1), noise)
    with pytest.raises(ValueError, match=words):
        with optimizer.noisy():
            criterion(model(X), target).backward()
        optimizer.step()
    assert torch.equal(flat(model.parameters()), before)
    with pytest.raises(ValueError, match=words):
        ln.Objective(model, (X, target), criterion=criterion).under(noise).loss()


def test_integer_one_hot_rows_are_refused_by_perturb():
    optimizer = ln.NoisyOptimizer(torch.optim.SGD(mlp(4, 3).parameters()), FLIP)
    with pytest.raises(ValueError, match=r"target\.float\(\)"):
        optimizer.perturb(ROWS, 3)
    assert (optimizer.perturb(ROWS.float(), 3).sum(1) == 1).all()


def test_binary_labels_may_hold_a_mask_but_not_signs():
    def perturb(labels):
        optimizer = ln.NoisyOptimizer(torch.optim.SGD(mlp(4, 3).parameters()), FLIP)
        return optimizer.perturb(torch.tensor(labels).repeat(50))

    assert 0 < perturb([0.0, 1, -1])[::3].mean() < 0.5
    with pytest.raises(ValueError, match="as 0 and 1"):
        perturb([1.0, -1])


def test_it_gets_its_noise_inside_compiled_code():
    def step(wrap):
        torch.manual_seed(0)
        model, loss = mlp(4, 3), custom(focal_terms, "classes")
        optimizer = ln.NoisyOptimizer(torch.optim.SGD(model.parameters()), FLIP, seed=0)
        with optimizer.noisy():
            return gradient(model, wrap(lambda: loss(model(X), Y)))

    torch.testing.assert_close(step(partial(torch.compile, backend="aot_eager")), step(lambda f: f))


def test_its_arguments_are_checked_and_it_can_be_copied():
    with pytest.raises(ValueError, match="classes"):
        ln.CustomLoss(log_cosh, labels="regression")
    with pytest.raises(TypeError, match="fn must be a function"):
        ln.CustomLoss("focal", labels="classes")
    loss = custom(focal_terms, "classes")
    for each in (copy.deepcopy(loss), pickle.loads(pickle.dumps(loss))):
        assert each(X[:, :3], Y) == focal_terms(X[:, :3], Y).mean()


def test_it_pickles_as_its_arguments_also_after_use():
    model, loss = mlp(4, 3), custom(focal_terms, "classes")
    unused = pickle.dumps(loss)
    ln.Objective(model, (X, Y), criterion=loss).under(FLIP).loss()
    assert pickle.dumps(loss) == unused and unused.count(b"labelnoise_torch") == 1
    assert set(vars(loss)) - set(vars(torch.nn.Module())) == {"fn", "labels"}


def test_a_function_with_weights_of_its_own_has_the_right_trace(float64):
    model, x, y = mlp(2, 5, 3), torch.randn(6, 2), torch.randn(6, 3)
    model.scale = torch.nn.Parameter(torch.full((3,), 0.7))
    criterion = custom(lambda z, y: cauchy(z * model.scale, y), "real")
    found = ln.hessian_trace(ln.Objective(model, (x, y), criterion=criterion))
    truth = dense_hessian(model, lambda: criterion(model(x), y)).trace().item()
    assert found.value == pytest.approx(truth, rel=1e-6)


def test_a_concave_stretch_of_the_loss_lowers_the_trace(float64):
    """The network is linear in each weight, so the loss's own curvature is all there is."""
    model, x = mlp(6, 30, 3, activation=torch.nn.ReLU), torch.randn(16, 6)
    y = model(x).detach() + torch.tensor([0.8, 1.5, -2.0])
    objective = ln.Objective(model, (x, y), criterion=custom(cauchy, "real"))
    truth = dense_hessian(model, lambda: cauchy(model(x), y).mean()).trace().item()
    found = ln.hessian_trace(objective, rtol=0.05, probes=200, seed=0)
    assert truth < 0 and abs(found.value - truth) < 3 * found.stderr + 1e-6
    assert found.converged and found.probes < 12 and "no remainder" in found.route


REGULAR = [
    "huber",
    "smooth_l1_gaussian",
    "l1_gaussian",
    "gaussian_nll",
    "kl",
    "custom_focal",
    "custom_binary",
    "custom_log_cosh",
    "custom_distance",
]


@pytest.mark.parametrize("name", sweep(REGULAR, ["l1_gaussian", "gaussian_nll", "custom_focal"]))
def test_the_distance_and_the_drift_of_the_limit(float64, name):
    """On the manifold, the drift is that of the covariance which real steps have."""
    case = BY_EXAMPLE[name]
    model, x, y = case.data(2)
    objective = case.objective(model, (x, y))
    manifold = ln.Manifold(objective)
    objective.load(point := manifold.project(rtol=1e-2))
    normal = objective.hvp(torch.randn_like(point))
    distance = manifold.distance(point + 1e-3 * normal / normal.norm())
    assert distance.converged and distance.value == pytest.approx(1e-3, rel=0.05)
    assert distance.excess_left < 1e-3

    optimizer = ln.NoisyOptimizer(torch.optim.SGD(model.parameters(), 1e-30), case.noise, seed=0)
    rows = []
    for _ in range(600):
        with optimizer.noisy():
            rows.append(gradient(model, lambda: case.criterion(model(x), y)))
        optimizer.step()
    truth = manifold.second_derivative(torch.stack(rows).T.cov()) / 2
    found = ln.LimitingDiffusion(objective, case.noise, batch_size=2).drift().total
    assert (found - truth).norm() < 0.15 * truth.norm()


@pytest.mark.parametrize(
    ("criterion", "noise", "words"),
    [
        (F.l1_loss, SIGNS, 'distribution="gaussian"'),
        (F.huber_loss, ln.LabelNoise(std=2.0), "Lower std"),
        (custom(lambda z, y: (z - y).abs().sum(1), "real"), SIGNS, "smooth and curved"),
    ],
)
def test_a_minimum_without_curvature_has_no_limit(float64, criterion, noise, words):
    model, x = mlp(2, 4, 1), torch.randn(2, 2)
    objective = ln.Objective(model, (x, model(x).detach()), criterion=criterion)
    with pytest.raises(ln.AssumptionError, match=words):
        ln.LimitingDiffusion(objective, noise).drift()
    with pytest.raises(ln.AssumptionError, match="descent"):
        ln.Manifold(objective.under(noise)).distance(method="linear")


def test_a_small_model_that_cannot_fit_its_huber_loss_keeps_its_manifold(float64):
    model, x, y = mlp(2, 3, 1, activation=torch.nn.Identity), torch.randn(9, 2), torch.randn(9, 1)
    fit(model, lambda: F.huber_loss(model(x), y))
    assert ln.Manifold(ln.Objective(model, (x, y), criterion=F.huber_loss)).diagnose().rank == 3


def test_a_kink_under_gaussian_noise_is_averaged_but_its_curvature_refused(float64):
    model, x, y = mlp(2, 4, 1), torch.randn(8, 2), torch.randn(8, 1)
    ours, torchs = (
        ln.Objective(model, (x, y), criterion=criterion).under(GAUSSIAN)
        for criterion in (custom(lambda z, y: (z - y).abs().sum(1), "real"), F.l1_loss)
    )
    with pytest.warns(UserWarning, match="fixed draws"):
        torch.testing.assert_close(ours.gradient(), torchs.gradient(), rtol=0, atol=5e-3)
    with pytest.raises(ValueError, match="l1_loss"):
        ln.hessian_trace(ours)


@pytest.mark.filterwarnings("error:.*Monitor. ")
def test_monitors_measure_a_custom_loss_under_its_noise():
    class Focal(Classifier):
        def training_step(self, batch, batch_idx):
            return custom(focal_terms, "classes")(self.net(batch[0]), batch[1])

    monitors = [ln.HessianTraceMonitor(4), ln.ManifoldDistanceMonitor(4, max_iterations=3)]
    (runner := trainer(max_steps=4, callbacks=monitors)).fit(module := Focal(FLIP), loader(8))
    model, (x, y) = module.net.double(), blobs(8)

    def expected():
        shifted = [focal_terms(model(x.double()), (y + j) % 3).mean() for j in range(3)]
        return 0.7 * shifted[0] + 0.15 * (shifted[1] + shifted[2])

    logged = runner.callback_metrics
    truth = dense_hessian(model, expected).trace().item()
    assert logged["curvature/trace"].item() == pytest.approx(truth, rel=0.04)
    assert 0 < logged["manifold/excess_loss"] < expected()


def test_a_function_of_probabilities_is_never_tried_outside_their_range(float64):
    model = torch.nn.Sequential(mlp(6, 30, 3), torch.nn.Sigmoid())
    model[0][-1].bias.data += 4
    x, y, terms = torch.randn(16, 6), torch.ones(16, 3), torch.nn.BCELoss(reduction="none")
    criterion = custom(lambda p, y: terms(p, y).mean(1), "binary")
    found = ln.hessian_trace(ln.Objective(model, (x, y), criterion=criterion), probes=50, seed=0)
    truth = dense_hessian(model, lambda: criterion(model(x), y)).trace().item()
    assert abs(found.value - truth) <= 3 * found.stderr and "per-example" in found.route
