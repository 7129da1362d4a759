import pytest
import torch
import torch.nn.functional as F
from scipy.integrate import solve_ivp
from torch import nn

import labelnoise_torch as ln

from ..reference import fit, mlp, smoothing

pytestmark = pytest.mark.usefixtures("float64")


def from_function(f, *x):
    return ln.Manifold(ln.Objective.from_function(f, torch.tensor(x)))


def random_manifold(seed):
    generator = torch.Generator().manual_seed(seed)
    inner, outer, x = (torch.randn(shape, generator=generator) for shape in [(6, 5), (2, 6), (5,)])

    def loss(y):
        residual = outer @ ((inner @ y / 2).sin() - (inner @ x / 2).sin())
        return (residual.square() * (2 + y[:2].cos())).sum() + residual[0] ** 2 * residual[1].tanh()

    return ln.Objective.from_function(loss, x)


def layer_norm_classifier():
    model = nn.Sequential(nn.Linear(3, 5), nn.LayerNorm(5), nn.Tanh(), nn.Linear(5, 3))
    x, y = torch.randn(3, 3), torch.arange(3)
    fit(model, lambda: F.cross_entropy(model(x), y, label_smoothing=smoothing(0.2, 3)))
    objective = ln.Objective(model, (x, y), criterion=F.cross_entropy)
    return model, objective.under(ln.LabelNoise(flip=0.2))


@pytest.mark.parametrize(
    "case", [0, *(pytest.param(n, marks=pytest.mark.long) for n in ("classifier", 1, 2))]
)
def test_derivatives_agree_with_finite_differences_of_the_projection(case):
    objective = layer_norm_classifier()[1] if case == "classifier" else random_manifold(case)
    manifold = ln.Manifold(objective)
    x = manifold.project()
    u, v = F.normalize(torch.randn(2, len(x)), dim=1)
    h = 1e-3
    plus_u, minus_u, plus_v, minus_v = (
        manifold.project(x + h * d, rtol=1e-9) for d in (u, -u, v, -v)
    )
    torch.testing.assert_close(
        manifold.tangent(u, x), (plus_u - minus_u) / (2 * h), rtol=0, atol=1e-5
    )
    differences = (plus_u + minus_u - 2 * x - 0.5 * (plus_v + minus_v - 2 * x)) / h**2
    found = manifold.second_derivative(u.outer(u) - 0.5 * v.outer(v), x)
    assert (found - differences).norm() < 1e-3 * differences.norm()


def test_flow_agrees_with_scipy():
    objective = random_manifold(3)
    start = objective.point() + 0.5
    reference = solve_ivp(
        lambda _, y: -objective.gradient(torch.tensor(y)).numpy(),
        (0, 0.7),
        start,
        "LSODA",
        rtol=1e-10,
        atol=1e-12,
    )
    found = ln.Manifold(objective).flow(0.7, start)
    torch.testing.assert_close(found, torch.tensor(reference.y[:, -1]), rtol=0, atol=1e-6)


def test_projection_from_afar_agrees_with_the_closed_form():
    problem = ln.problems.OLM(8, 20, 2, seed=0)
    x = 0.5 + torch.rand(40)
    found = ln.Manifold(problem.objective()).project(x)
    torch.testing.assert_close(found, problem.project(x), rtol=0, atol=1e-6)


def test_diagnosis_of_a_regular_point():
    found = from_function(
        lambda x: x[0] ** 2 + 4 * (x[1] - x[2].sin()) ** 2, 0.0, 0.0, 0.0
    ).diagnose()
    assert found and found.rank == 2
    assert (found.spectral_gap, found.max_stable_lr) == pytest.approx((2, 2 / 16))
    assert str(found) == "the assumptions hold: rank 2, spectral gap 2, stable below lr 0.125"


def test_a_diagnosis_prints_its_first_problem():
    found = from_function(lambda x: x[0].abs() + x[1] ** 2, 0.1, 0.1).diagnose()
    assert len(found.problems) == 2 and repr(found) == (
        "the assumptions do NOT hold: The limit needs a smooth loss, and this one has kinks, "
        "and 1 more (see .problems)"
    )


def test_each_call_follows_the_modes_that_the_model_is_in():
    model = nn.Sequential(nn.Linear(2, 3), nn.BatchNorm1d(3), nn.Tanh(), nn.Linear(3, 1)).eval()
    x = torch.randn(3, 2)
    manifold = ln.Manifold(ln.Objective(model, (x, model(x).detach()), criterion=F.mse_loss))
    assert manifold.distance().value == 0
    model.train()
    assert manifold.distance().value > 0.01


def test_answers_follow_the_dtype():
    constant = torch.eye(2, dtype=torch.float32)
    x = torch.tensor([3.0, 4.0], dtype=torch.float32)
    manifold = ln.Manifold(ln.Objective.from_function(lambda x: (x @ constant @ x - 1) ** 2, x))
    torch.testing.assert_close(manifold.project(), x / 5)
    torch.testing.assert_close(manifold.tangent(x, x / 5), 0 * x)


def test_bad_input():
    def circle(x):
        return (x @ x - 1) ** 2

    v, data = torch.ones(2), (torch.randn(4, 3), torch.arange(4) % 3)
    hard = ln.Manifold(ln.Objective(mlp(3, 9, 3), data, criterion=F.cross_entropy))
    cases = [
        (lambda: from_function(circle, 1.1, 0.0).tangent(v), "off the manifold"),
        (lambda: from_function(lambda x: -x @ x, 1.0, 0.0).project(), "diverges"),
        (lambda: from_function(lambda x: -(x.sum() ** 4), 1.0, 0.0).project(), "diverges"),
        (lambda: from_function(lambda x: x[0] ** 2 - x[1] ** 2, 1.0, 0.0).project(), "saddle"),
        (lambda: from_function(circle, 0.0, 0.0).tangent(v), "saddle"),
        (
            lambda: from_function(lambda x: x[0] ** 2 + x[1] ** 4, 0.0, 0.0).tangent(v),
            "spectral gap",
        ),
        (lambda: from_function(circle, 1.0, 0.0).second_derivative(torch.eye(3)), "shape"),
        (lambda: from_function(circle, 1.0, 0.0).second_derivative(v.outer(v).triu()), "symmetric"),
        (hard.distance, "no finite minimiser"),
        (hard.project, "no finite minimiser"),
    ]
    for action, words in cases:
        with pytest.raises(ValueError, match=words):
            action()
