"""Each method, on a matrix whose answer is known."""

from functools import cache
from itertools import islice

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch.utils._python_dispatch import TorchDispatchMode

from labelnoise_torch.linalg.lbfgs import Descent, Lbfgs
from labelnoise_torch.linalg.solvers import (
    ConjugateGradients,
    cholesky_inverse,
    iterative_solve,
    shifted_cholesky,
    spectral_solve,
)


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


def test_conjugate_gradients_wait_for_the_device_once_in_a_round():
    rows, reads = draw(0, 40, 40), []

    class Reads(TorchDispatchMode):
        def __torch_dispatch__(self, operation, types, args=(), kwargs=None):
            reads.append("_local_scalar" in str(operation))
            return operation(*args, **kwargs or {})

    method = ConjugateGradients(lambda v: rows @ (v @ rows), draw(1, 40), at_once=10)
    with Reads():
        steps = list(islice(method, 30))
    assert len(steps) == 30 and sum(reads) == 1


@pytest.mark.parametrize(("rank", "shift"), [(8, 0), (8, 0.3), (5, 0), (5, 0.3)])
def test_every_solver_agrees_with_the_pseudo_inverse(rank, shift):
    rows = draw(0, rank, 8)
    matrix, target = rows.T @ rows, draw(1, rank) @ rows
    shifted = matrix + shift * torch.eye(8).double()
    truth, (values, axes) = torch.linalg.pinv(shifted) @ target, torch.linalg.eigh(matrix)
    torch.testing.assert_close(spectral_solve(values, axes.T, target, shift, floor=1e-9), truth)
    found, steps = iterative_solve(lambda v: shifted @ v, target, None, None, 1e-10, 0, 100)
    torch.testing.assert_close(found, truth)
    inverse = cholesky_inverse(matrix, shift)
    assert steps < 100 and (inverse is None) == (rank < 8 and not shift)
    if inverse is not None:
        torch.testing.assert_close(inverse(target), truth)


@cache
def with_eigenvalues_from_one_to_two(size):
    generator = torch.Generator().manual_seed(0)
    axes = torch.linalg.qr(torch.randn(size, size, generator=generator).double()).Q
    return axes * torch.linspace(1, 2, size).double() @ axes.T


@pytest.mark.parametrize("size", [1, 5, 384, 385, 800])
@pytest.mark.parametrize("shift", [0, 0.5, -0.99])
def test_the_factor_is_lapacks_and_the_matrix_is_left_alone(size, shift):
    matrix = with_eigenvalues_from_one_to_two(size)
    before = matrix.clone()
    expected = torch.linalg.cholesky(matrix + shift * torch.eye(size).double())
    torch.testing.assert_close(shifted_cholesky(matrix, shift), expected, rtol=0, atol=1e-12)
    assert torch.equal(matrix, before)


@pytest.mark.parametrize("size", [5, 800])
def test_one_negative_eigenvalue_leaves_no_factor(size):
    assert shifted_cholesky(with_eigenvalues_from_one_to_two(size), -1.0001) is None


def test_nan_leaves_no_factor():
    matrix = with_eigenvalues_from_one_to_two(400).clone()
    matrix[399, 0] = matrix[0, 399] = torch.nan
    assert shifted_cholesky(matrix, 0) is None


@pytest.mark.parametrize(("count", "shift"), [(1, 0), (2, 3), (37, 0.1), (100, 0), (130, 1)])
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
