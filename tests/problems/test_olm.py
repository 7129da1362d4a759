import pytest
import torch
from scipy.integrate import solve_ivp

import labelnoise_torch as ln

from ..reference import dense_hessian

pytestmark = pytest.mark.usefixtures("float64")


@pytest.mark.parametrize("distribution", ["gaussian", "rademacher"])
def test_closed_forms(distribution):
    problem, x = ln.problems.OLM(7, 9, 1, distribution=distribution, seed=0), 0.5 + torch.rand(18)

    def loss(x):
        return (problem.inputs @ problem.weights(x) - problem.targets).square().mean() / 2

    flow = solve_ivp(
        lambda _, y: -torch.func.grad(loss)(torch.tensor(y)).numpy(),
        (0, 200),
        x,
        "LSODA",
        rtol=1e-9,
        atol=1e-11,
    )
    point = problem.project(x)
    torch.testing.assert_close(point, torch.tensor(flow.y[:, -1]), rtol=0, atol=1e-6)
    model = problem.model()
    problem.objective(model).load(point)
    hessian = dense_hessian(
        model, lambda: problem.criterion(model(problem.inputs), problem.targets)
    )
    torch.testing.assert_close(problem.trace(point), hessian.trace())
    end = problem.label_noise_flow(x, 9).abs()
    torch.testing.assert_close(end, problem.canonical(problem.sparse_solution()), rtol=0, atol=0.02)


def test_the_linearised_model_is_tangent_to_the_model():
    problem, step = ln.problems.OLM(3, 5, 1, seed=0), 1e-5 * torch.randn(10)
    models = problem.model(2), problem.model(2, linearised=True)
    for model in models:
        problem.objective(model).load(2 + step)
    torch.testing.assert_close(*(model.weights() for model in models), rtol=1e-4, atol=0)
