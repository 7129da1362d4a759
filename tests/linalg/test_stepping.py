"""The loop of adaptive steps, and the order at which each formula converges."""

import math

import pytest
import torch
from scipy.integrate import solve_ivp
from scipy.optimize import brentq

from labelnoise_torch.linalg.exponential import ExponentialStepper, relaxation_weights
from labelnoise_torch.linalg.stepping import (
    BOGACKI_SHAMPINE,
    DORMAND_PRINCE,
    Stepper,
    adaptive_steps,
    backward_differences,
    combine,
)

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


def test_exponential_steps():
    stepper, one = ExponentialStepper(lambda y: y**3, torch.ones(1)), torch.ones(1)
    stepper.linearise(one, lambda v: 3 * v, tolerance=1e-3)
    assert order_of(lambda step: abs(stepper.attempt(step)[1] - exact(step))) == pytest.approx(
        5, abs=0.3
    )
    assert order_of(lambda step: stepper.attempt(step)[0]) == pytest.approx(stepper.order, abs=0.3)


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


@pytest.mark.parametrize("order", [2, 4])
def test_backward_differences(order):
    """In the logarithm ``s`` of time, as the manifold uses them: ``dy/ds = −eˢ y³``."""

    def error(step):
        times = [-n * step for n in range(order + 1)]
        history = [(s, torch.tensor(exact(math.exp(s)))) for s in times]
        base, rate, guess, gain = backward_differences(history, step)
        point = brentq(lambda y: rate * (y - base.item()) + math.exp(step) * y**3, 0, 1, xtol=1e-16)
        missed = abs(point - exact(math.exp(step)))
        assert 0.5 < gain * abs(point - guess) / missed < 2
        return missed

    assert order_of(error) == pytest.approx(order + 1, abs=0.3)


class Heun(Stepper):
    """On ``y' = −y³``, and undefined beyond the time ``wall``."""

    order, growth = 2, 5.0

    def __init__(self, tolerance, wall=math.inf):
        super().__init__(0.0, 1.0)
        self.y, self.tolerance, self.wall, self.errors = 1.0, tolerance, wall, []

    def attempt(self, step):
        if self.time + step > self.wall:
            return math.inf, None
        euler = self.y - step * self.y**3
        heun = self.y - step * (self.y**3 + euler**3) / 2
        error = abs(heun - euler) / self.tolerance
        return error, (heun, error)

    def accept(self, state, step):
        self.y = state[0]
        self.errors.append(state[1])


def test_the_loop_keeps_to_the_tolerance_and_lands_on_the_end():
    coarse, fine = Heun(1e-4), Heun(1e-6)
    coarse.step = 0.01  # whose error is only 1.5 times the tolerance
    for stepper in (coarse, fine):
        assert sum(adaptive_steps(stepper, 1.3)) == pytest.approx(1.3)
        assert sum(adaptive_steps(stepper, 3)) == pytest.approx(1.7) and stepper.time == 3
        assert max(stepper.errors) <= 1 and abs(stepper.y - exact(3)) < stepper.tolerance
    assert len(fine.errors) / len(coarse.errors) == pytest.approx(10, rel=0.1)


def test_the_loop_gives_up_at_a_wall():
    for wall in (0.0, 0.7):
        stepper = Heun(1e-4, wall)
        for _, _ in zip(adaptive_steps(stepper, 1), range(500), strict=False):
            pass
        assert stepper.has_stopped and stepper.time == pytest.approx(wall)


def test_a_stepper_may_keep_every_step():
    stepper = Heun(1e-4)
    stepper.rejects, stepper.longest = False, 0.5
    assert next(adaptive_steps(stepper, 1)) == 0.5 and stepper.errors[0] > 1 and stepper.step < 0.5
