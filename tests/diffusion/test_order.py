"""Each integrator converges at the order that its step control assumes."""

import math

import pytest
import torch

import labelnoise_torch as ln
from labelnoise_torch.diffusion.tableaux import BOGACKI_SHAMPINE, DORMAND_PRINCE
from labelnoise_torch.linalg.polynomials import combine
from labelnoise_torch.manifold.flow import _advance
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
        with objective._at(objective.point()) as loss:
            point, taken, _ = _advance(
                objective, loss.x, loss.gradient(), hessian(loss), step, 1e-3
            )
        assert taken == step
        return abs(point.item() - exact(step))

    assert order_of(error) == pytest.approx(5, abs=0.3)
