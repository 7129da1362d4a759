"""Each integrator converges at the order that its step control assumes."""

import math

import pytest
import torch
import torch.nn.functional as F
from numpy.polynomial.hermite_e import hermegauss
from scipy.integrate import solve_ivp

import labelnoise_torch as ln
from labelnoise_torch.diffusion.diffusion_stepper import DiffusionStepper
from labelnoise_torch.diffusion.problem import Problem, Training
from labelnoise_torch.diffusion.step_rule import Group
from labelnoise_torch.diffusion.tableaux import BOGACKI_SHAMPINE, DORMAND_PRINCE
from labelnoise_torch.linalg.polynomials import combine
from labelnoise_torch.linalg.relaxation import relaxation_weights
from labelnoise_torch.manifold.approach import ORDER, implicit_step
from labelnoise_torch.manifold.flow import _advance
from labelnoise_torch.manifold.geometry import Geometry
from labelnoise_torch.objective import spec_of
from labelnoise_torch.objective.hessian import hessian

pytestmark = pytest.mark.usefixtures("float64")


def exact(time):
    """The solution of ``y' = −y³`` from 1, which is gradient flow on ``y⁴ / 4``."""
    return (1 + 2 * time) ** -0.5


def order_of(error, step=0.02):
    return math.log2(error(step) / error(step / 2))


@pytest.mark.parametrize("tableau", [BOGACKI_SHAMPINE, DORMAND_PRINCE])
def test_runge_kutta(tableau):
    def take(step):
        slopes = [-torch.ones(())]
        for weights in tableau.stages:
            point = 1 + step * combine(weights, slopes)
            slopes.append(-(point**3))
        return abs(point - exact(step)), abs(step * combine(tableau.error, slopes))

    assert order_of(lambda step: take(step)[0], 0.01) > tableau.order + 0.7
    assert order_of(lambda step: take(step)[1]) == pytest.approx(tableau.order, abs=0.3)


def test_gradient_flow():
    objective = ln.Objective.from_function(lambda y: y[0] ** 4 / 4, torch.ones(1))

    def error(step):
        with spec_of(objective).at(objective.point()) as loss:
            point, taken, _ = _advance(
                objective, loss.x, loss.gradient(), hessian(loss), step, 1e-3
            )
        assert taken == step
        return abs(point.item() - exact(step))

    assert order_of(error) == pytest.approx(5, abs=0.3)


@pytest.mark.parametrize("stiffness", [3.0, 1e9])
def test_runge_kutta_with_a_relaxing_variable(stiffness):
    """``y' = −y v`` and ``v' = k (y² − v)``, which for a large ``k`` is the equation above."""
    tableau = BOGACKI_SHAMPINE

    def error(step):
        slopes, values = [-torch.ones(())], [1.0, 1.0]
        for stage, weights in enumerate(tableau.stages, 2):
            values.append((point := 1 + step * combine(weights, slopes)).item() ** 2)
            own = relaxation_weights(stiffness * step, tableau.nodes[:stage], tableau.stage_errors)
            v = sum(a * b for a, b in zip(own, values, strict=True))
            slopes.append(-point * v)
        if stiffness > 1e6:
            return abs(point - exact(step))
        truth = solve_ivp(
            lambda _, s: [-s[0] * s[1], stiffness * (s[0] ** 2 - s[1])],
            (0, step),
            [1, 1],
            "DOP853",
            rtol=1e-13,
            atol=1e-15,
        )
        return math.dist([point, v], truth.y[:, -1])

    assert order_of(error) == pytest.approx(4, abs=0.3)


def test_implicit_gradient_flow():
    """Here the residual is ``y² / √2``, and the time is ``exp s``."""
    model = torch.nn.ParameterList([torch.ones(1)])
    objective = ln.Objective(
        model, [()], loss_fn=lambda m, _: F.mse_loss(m[0] ** 2, torch.zeros(1)) / 4
    )
    frame = Geometry(spec_of(objective), objective.point())._frame(objective.point())

    def error(step):
        history = [
            (-n * step, torch.tensor([exact(math.exp(-n * step))])) for n in range(ORDER + 1)
        ]
        _, point, estimate = implicit_step(frame, history, step, 1e-12)
        missed = abs(point.item() - exact(math.exp(step)))
        assert 0.5 < estimate / missed < 2
        return missed

    assert order_of(error) == pytest.approx(ORDER + 1, abs=0.3)


def test_euler_steps_of_a_diffusion():
    """Brownian motion on the circle loses ``exp(−t / 2)`` of its mean. Quadrature over the draw
    gives the mean of one step."""
    circle = ln.Objective.from_function(lambda x: (x @ x - 1) ** 2, torch.eye(2)[0])
    training = Training(ln.IsotropicNoise(1), 1, [Group(1.0)])
    problem = Problem(spec_of(circle), training, circle.point(), 1e-8, 0)
    nodes, weights = map(torch.tensor, hermegauss(9))
    problem.dynamics.noise.draw = lambda *_: nodes[:, None, None].expand(-1, 1, 2)
    frame = problem.frame_at_the_point().moved(circle.point().repeat(9, 1))
    stepper = DiffusionStepper(problem.dynamics, frame, 0.0, 0.02, None, None)

    def error(step):
        return abs(stepper._trial(step)[0].x[:, 0] @ weights / weights.sum() - math.exp(-step / 2))

    assert order_of(error, 0.002) == pytest.approx(2, abs=0.2)
