"""Each method, on a matrix whose answer is known."""

from itertools import islice

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from labelnoise_torch.linalg.conjugate_gradients import ConjugateGradients
from labelnoise_torch.linalg.descent import Descent
from labelnoise_torch.linalg.lbfgs import Lbfgs


def draw(seed, *shape):
    return torch.randn(shape, dtype=torch.float64, generator=torch.Generator().manual_seed(seed))


@given(st.integers(0, 99), st.integers(1, 8))
def test_conjugate_gradients_give_the_solution_of_least_norm(seed, rank):
    rows = draw(seed, rank, 8)
    matrix = rows.T @ rows
    target = matrix @ draw(seed + 1, 8)
    solver = ConjugateGradients(lambda v: matrix @ v, target)
    steps = list(islice(solver, rank + 2))
    truth = torch.linalg.pinv(matrix) @ target
    torch.testing.assert_close(solver.solution, truth, rtol=1e-4, atol=1e-5)
    assert sum(steps) == pytest.approx((truth @ target).item())


@given(st.integers(1, 130), st.floats(0, 3))
def test_lbfgs_is_the_bfgs_update_of_its_latest_steps(count, shift):
    rows, steps, identity = draw(0, 200, 150), draw(1, count, 150), torch.eye(150).double()
    matrix, memory = rows.T @ rows / 200, Lbfgs(steps[0])
    for step in steps:
        memory.add(step, matrix @ step)
    changes = steps @ (matrix + shift * identity)
    inverse = identity * (steps[-1] @ changes[-1]) / changes[-1].square().sum()
    for step, change in zip(steps[-100:], changes[-100:], strict=True):
        turn = identity - step.outer(change) / (step @ change)
        inverse = turn @ inverse @ turn.T + step.outer(step) / (step @ change)
    torch.testing.assert_close(memory.solve(rows[0], shift), inverse @ rows[0])


def test_a_descent_steps_back_from_an_infinite_value():
    def barrier(x):
        value = (x - 0.001 * x.log()).sum().item() if (x > 0).all() else float("inf")
        return value, 1 - 0.001 / x

    descent = Descent(barrier, torch.tensor([3.0, 0.5], dtype=torch.float64))
    assert not all(list(islice(descent, 500))[1:])
    assert descent.point.tolist() == pytest.approx([0.001, 0.001])
