import math
from pathlib import Path

import pytest
import torch
import torch.nn.functional as F
from matplotlib.figure import Figure
from torch import nn

import labelnoise_torch as ln

from ..reference import fit, fitted_regressor, flat, gradient, mlp, smoothing

pytestmark = pytest.mark.usefixtures("float64")


def surface(x):
    return ((x[:3] @ x[:3] - 1) * (2 + x[0])) ** 2 / 2 + (x[3] - x[0] * x[1]) ** 2 / 2


def test_reference_values():
    x = torch.tensor([2 / 3, 2 / 3, 1 / 3, 4 / 9])
    objective, zero = ln.Objective.from_function(surface, x), [0.0] * 4
    values, vectors = torch.linalg.eigh(torch.autograd.functional.hessian(surface, x))
    sigma = torch.tensor([[1.0, 0], [1, 1], [0, 2], [-1, 1]])
    table = {
        ln.IsotropicNoise(1): [
            [-0.54917308, -0.54917308, -0.66847620, -1.18166898],
            zero,
            [-0.07936971, 0.10813029, -0.05752115, 0.01917372],
        ],
        ln.CovarianceNoise(lambda _: vectors[:, 2:] * values[2:].sqrt()): [
            zero,
            zero,
            [-2.97003745, 2.36329588, 1.21348315, -0.40449438],
        ],
        ln.CovarianceNoise(lambda _: sigma): [
            [-0.59492403, -0.59492403, -0.61746332, -0.96000392],
            [2.58391787, -1.35990235, -2.44803105, 0.81601035],
            [-0.26033684, 0.41050044, -0.30032720, 0.10010907],
        ],
    }
    for noise, rows in table.items():
        drift = ln.LimitingDiffusion(objective, noise).drift()
        found = torch.stack([drift.compensation, drift.mixed, drift.regularization])
        torch.testing.assert_close(found, torch.tensor(rows), rtol=0, atol=1e-6)
    assert ln.Manifold(objective).diagnose().spectral_gap == pytest.approx(1.06794313, abs=1e-6)


def test_olm_follows_its_closed_form_to_sparse_recovery():
    problem = ln.problems.OLM(20, 40, 2, seed=1)
    times, start = [0, 0.1, 0.5, 1, 2, 5, 8], problem.objective().point()
    trajectory = ln.LimitingDiffusion(problem.objective(), ln.LabelNoise(std=1)).simulate(times)
    assert trajectory.exit_time.isinf().all()
    for time, point in zip(times[:-1], trajectory.points[0], strict=False):
        exact = problem.label_noise_flow(start, time)
        assert (point - exact).norm() < 1e-3 * exact.norm()
    weights = problem.weights(trajectory.points[0])
    assert (weights[-1] - problem.truth).norm() < 1e-3
    assert (weights @ problem.inputs.T - problem.targets).abs().max() < 1e-7


def test_implicit_steps_find_the_start_at_the_end_of_a_flat_valley():
    """Nearly fitted, but with weights so small that gradient flow has far to go along them."""
    problem = ln.problems.OLM(4, 5, 2, seed=0)
    x = problem.canonical(problem.truth + 0.004) + 0.002
    limit, truth = ln.LimitingDiffusion(problem.objective(), None), problem.project(x)
    coarse, fine = (
        (limit.simulate([0], x, rtol=rtol).points[0, 0] - truth).norm() for rtol in (1e-3, 1e-4)
    )
    assert coarse < 1e-3 and fine < 1e-4
    with pytest.raises(ln.AssumptionError, match="above its floor"):
        limit.simulate([0], x, rtol=1e-4, max_steps=2)


@pytest.mark.parametrize("k", [3, pytest.param(5, marks=pytest.mark.long)])
def test_motor_turns(k):
    motor, times = ln.problems.Motor(k), torch.linspace(0, 4, 6)
    points = ln.LimitingDiffusion(motor.objective(), motor.noise).simulate(times, paths=2).points
    torch.testing.assert_close(
        points[1, :, 1].atan2(points[1, :, 0]), k / 8 * times, rtol=0, atol=1e-3
    )


@pytest.mark.long
def test_circle_settles_at_its_stationary_mean():
    diffusion = ln.LimitingDiffusion(ln.problems.Circle().objective(), ln.IsotropicNoise(1))
    points = diffusion.simulate([0, 6], torch.tensor([-0.6, 0.8]), paths=2000, seed=0).points[:, 1]
    assert (points.norm(dim=1) - 1).abs().max() < 1e-7
    assert abs(points[:, 0].mean() - (3**0.5 - 2)) < 3 * points[:, 0].std() / 2000**0.5


def test_random_paths_stay_on_the_manifold_and_follow_their_seed():
    circle, state = ln.problems.Circle(), torch.get_rng_state()
    diffusion = ln.LimitingDiffusion(circle.objective(), ln.IsotropicNoise(1))
    first, second = (diffusion.simulate([0.1], paths=3, seed=5).points for _ in range(2))
    assert torch.equal(first, second) and torch.equal(state, torch.get_rng_state())
    assert (first.norm(dim=2) - 1).abs().max() < 1e-7


def test_a_step_of_a_diffusion_has_a_weak_error_of_second_order():
    """Brownian motion on the circle has the angle ``√t z``. These times take one step, and so
    share their draws ``z``, which the shortest shows."""
    circle = ln.Objective.from_function(lambda x: (x @ x - 1) ** 2, torch.eye(2)[0])
    diffusion = ln.LimitingDiffusion(circle, ln.IsotropicNoise(1))

    def ends(time):
        return diffusion.simulate([time], paths=50, rtol=0.1, seed=0).points[:, 0]

    draws = ends(1e-12)[:, 1] / 1e-6
    coarse, fine = ((ends(t)[:, 0] - (t**0.5 * draws).cos()).mean().abs() for t in (2e-3, 1e-3))
    assert math.log2(coarse / fine) == pytest.approx(2, abs=0.2)


def test_brownian_motion_on_a_sphere_has_its_known_mean():
    sphere = ln.Objective.from_function(lambda x: (x @ x - 1) ** 2, torch.eye(4)[0])
    diffusion = ln.LimitingDiffusion(sphere, ln.IsotropicNoise(1))
    heights = diffusion.simulate([0.5], paths=3000, observe=lambda x: x[0], seed=0).points
    assert heights.shape == (3000, 1)
    assert abs(heights.mean() - math.exp(-0.75)) < 3 * heights.std() / 3000**0.5


WEIGHT = torch.tensor([0.5, 1.0, 2.0]).double()
LABEL_LOSSES = {
    "mse": (lambda z, y: 3 * F.mse_loss(z, y), "values"),
    "summed": (lambda z, y: F.mse_loss(z, y, reduction="sum") / len(y), "values"),
    "bce": (F.binary_cross_entropy_with_logits, "bits"),
    "weighted_bce": (
        lambda z, y: F.binary_cross_entropy_with_logits(z, y, pos_weight=WEIGHT),
        "bits",
    ),
    "cross_entropy": (F.cross_entropy, "classes"),
    "smoothed": (lambda z, y: F.cross_entropy(z, y, label_smoothing=0.2), "classes"),
}


@pytest.mark.parametrize("name", LABEL_LOSSES)
def test_label_drift_is_that_of_the_enumerated_covariance(name):
    criterion, kind = LABEL_LOSSES[name]
    model, x = mlp(3, 7, 3), torch.randn(3, 3)
    y = {"values": torch.randn(3, 3), "bits": torch.rand(3, 3).round(), "classes": torch.arange(3)}[
        kind
    ]
    noise = ln.LabelNoise(std=0.7) if kind == "values" else ln.LabelNoise(flip=0.2)
    objective = ln.Objective(model, [(x[:1], y[:1]), (x[1:], y[1:])], criterion=criterion)
    manifold = ln.Manifold(objective.under(noise))
    objective.load(manifold.project(rtol=1e-3))

    def outcomes(label):
        if kind == "classes":
            return [((label + shift) % 3, 0.1 if shift else 0.8) for shift in range(3)]
        masks = torch.cartesian_prod(*[torch.tensor([0.0, 1.0])] * 3)
        if kind == "values":
            return [(label + 0.7 * (2 * mask - 1), 1 / 8) for mask in masks]
        return [
            ((label - mask).abs(), 0.2 ** mask.sum() * 0.8 ** (3 - mask.sum())) for mask in masks
        ]

    covariance = 0
    for example, label in zip(x, y, strict=True):
        for noisy, chance in outcomes(label):
            g = gradient(model, lambda e=example, n=noisy: criterion(model(e[None]), n[None]))
            covariance = covariance + chance * g.outer(g) / 3
    drift = ln.LimitingDiffusion(objective, noise, batch_size=4).drift()
    torch.testing.assert_close(
        drift.total, manifold.second_derivative(covariance / 4) / 2, rtol=0, atol=1e-8
    )
    assert drift.total.norm() > 1e-4


def test_the_matrix_free_routes_agree_with_dense_algebra(as_if_large):
    model = nn.Sequential(nn.Linear(3, 6), nn.LayerNorm(6), nn.Tanh(), nn.Linear(6, 3))
    x, y = torch.randn(4, 3), torch.arange(4) % 3
    fit(model, lambda: F.cross_entropy(model(x), y, label_smoothing=smoothing(0.2, 3)))
    smooth = nn.CrossEntropyLoss(label_smoothing=0.3)
    batches, factor = [(x[:2], y[:2]), (x[2:], y[2:])], torch.randn(57, 2)
    label = ln.LimitingDiffusion(
        ln.Objective(model, batches, criterion=F.cross_entropy),
        ln.LabelNoise(flip=0.2),
        extra_drift=torch.sin,
    )
    others = [
        ln.LimitingDiffusion(ln.Objective(model, batches, criterion=smooth), noise)
        for noise in (ln.IsotropicNoise(0.1), ln.CovarianceNoise(lambda _: factor))
    ]

    def results():
        """Those of label noise come first, and need no Gram matrix."""
        yield label.drift().total
        yield label.simulate([0.1, 0.3], flat(model.parameters()) + 0.02).points
        yield from (each.drift().total for each in others)
        yield others[0].simulate([0.01], seed=0).points

    dense = list(results())
    for has_gram in (True, False):
        as_if_large(has_gram)
        for expected, found in zip(dense if has_gram else dense[:2], results(), strict=False):
            torch.testing.assert_close(found, expected, rtol=1e-4, atol=1e-4)


def test_a_flow_exits_where_its_wall_vanishes():
    objective = ln.Objective.from_function(lambda x: x[0] * x[1] ** 2 / 2, torch.tensor([1.0, 0.0]))
    diffusion = ln.LimitingDiffusion(
        objective, None, extra_drift=lambda x: torch.tensor([-0.5, 0.0])
    )
    with pytest.warns(UserWarning, match="lost rank"):
        trajectory = diffusion.simulate([1, 3, 4])
    assert trajectory.exit_time.item() == pytest.approx(2, abs=1e-3)
    torch.testing.assert_close(
        trajectory.points[0, :, 0], torch.tensor([0.5, 0, 0]), rtol=0, atol=1e-3
    )


def test_paths_of_a_diffusion_exit_one_by_one():
    objective = ln.Objective.from_function(lambda x: x[0] * x[1] ** 2 / 2, torch.tensor([1.0, 0.0]))
    diffusion = ln.LimitingDiffusion(objective, ln.CovarianceNoise(lambda x: torch.eye(2)[:, :1]))
    with pytest.warns(UserWarning, match="exited"):
        trajectory = diffusion.simulate([1, 1.2], paths=1000, seed=0)
    exited = trajectory.exit_time <= 1
    assert exited.double().mean().item() == pytest.approx(math.erfc(0.5**0.5), abs=0.06)
    assert torch.equal(trajectory.points[exited, 0], trajectory.points[exited, 1])


def test_trajectories_are_saved_loaded_and_plotted(tmp_path):
    diffusion = ln.LimitingDiffusion(ln.problems.Circle().objective(), ln.IsotropicNoise(1))
    trajectory, path = diffusion.simulate([0, 0.1], paths=3), tmp_path / "paths.pt"
    trajectory.save(path)
    loaded = ln.Trajectory.load(path)
    assert torch.equal(loaded.points, trajectory.points) and loaded.exit_reason == (None,) * 3
    assert loaded.stderr is None and torch.load(path)["version"] == 2
    assert str(loaded) == "3 path(s) to slow time 0.1, points of shape (3, 2, 2)"
    assert len(loaded.plot(Figure().subplots()).lines) == 2
    torch.save({**torch.load(path), "version": 99}, path)
    with pytest.raises(ValueError, match="Upgrade"):
        ln.Trajectory.load(path)
    path.write_bytes(path.read_bytes()[:200])
    with pytest.raises(ValueError, match="damaged"):
        ln.Trajectory.load(path)


def test_a_trajectory_of_format_1_still_opens():
    loaded = ln.Trajectory.load(Path(__file__).parents[1] / "fixtures" / "trajectory_v1.pt")
    assert loaded.times.tolist() == [1, 3] and loaded.points[0, 0].tolist() == pytest.approx(
        [0.5, 0]
    )
    assert loaded.exit_time.item() == pytest.approx(2, abs=1e-3) and "rank" in loaded.exit_reason[0]
    assert loaded.stderr is None and str(loaded).endswith(", 1 EXITED")


def test_bad_input():
    model, data = fitted_regressor()
    noise = ln.LabelNoise(std=1)

    def limit(model=model, data=data, criterion=F.mse_loss, noise=noise, **options):
        return ln.LimitingDiffusion(
            ln.Objective(model, data, criterion=criterion), noise, **options
        )

    twins = data[0][[0, 0]], data[1][:2]
    cases = [
        (lambda: limit().simulate([1, 0.5]), "0.5 follows 1"),
        (lambda: limit().simulate([-1]), "times"),
        (lambda: limit(mlp(3, 8, 1, activation=nn.ReLU)).simulate([1]), "ReLU"),
        (lambda: limit(mlp(3, 8, 1)).drift(), "off the manifold"),
        (lambda: limit(data=twins).simulate([1]), "cannot be fitted"),
        (lambda: limit(criterion=nn.MSELoss(reduction="sum")).drift(), "sums over its batch"),
        (lambda: limit(noise=ln.CovarianceNoise(lambda x: x)).drift(), r"shape \(41, m\)"),
        (lambda: limit(extra_drift=lambda x: x[:2]).drift(), "extra_drift"),
        (lambda: ln.LimitingDiffusion(ln.problems.Circle().objective(), noise), "needs labels"),
    ]
    for action, words in cases:
        with pytest.raises(ValueError, match=words):
            action()
    with pytest.raises(MemoryError, match="observe="):
        limit().simulate(torch.arange(10**6), paths=10**5)
    huge = ln.Objective.from_function(lambda x: x @ x, torch.zeros(10**6))
    with pytest.raises(MemoryError, match="unknown form"):
        ln.LimitingDiffusion(huge, ln.IsotropicNoise(1)).drift()


def test_noise_of_unknown_size_is_refused():
    model, (x, y) = fitted_regressor()
    optimizer = ln.NoisyOptimizer(torch.optim.SGD(model.parameters()), ln.LabelNoise(std=1))
    objective = ln.Objective(
        model, x, loss_fn=lambda m, x: F.mse_loss(m(x), 1 * optimizer.perturb(y))
    )
    with pytest.raises(ValueError, match="perturb it last"):
        ln.LimitingDiffusion(objective, optimizer.noise).drift()
