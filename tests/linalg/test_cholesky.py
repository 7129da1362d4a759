import pytest
import torch

from labelnoise_torch.linalg.cholesky import shifted_cholesky


def with_eigenvalues_from_one_to_two(size):
    generator = torch.Generator().manual_seed(0)
    axes = torch.linalg.qr(torch.randn(size, size, generator=generator).double()).Q
    return axes * torch.linspace(1, 2, size).double() @ axes.T


@pytest.mark.parametrize("size", [1, 5, 384, 385, 900])
@pytest.mark.parametrize("shift", [0, 0.5, -0.99])
def test_the_factor_is_lapacks_and_the_matrix_is_left_alone(size, shift):
    matrix = with_eigenvalues_from_one_to_two(size)
    before = matrix.clone()
    expected = torch.linalg.cholesky(matrix + shift * torch.eye(size).double())
    torch.testing.assert_close(shifted_cholesky(matrix, shift), expected, rtol=0, atol=1e-12)
    assert torch.equal(matrix, before)


@pytest.mark.parametrize("size", [5, 900])
def test_one_negative_eigenvalue_leaves_no_factor(size):
    assert shifted_cholesky(with_eigenvalues_from_one_to_two(size), -1.0001) is None


def test_nan_leaves_no_factor():
    matrix = with_eigenvalues_from_one_to_two(400)
    matrix[399, 0] = matrix[0, 399] = torch.nan
    assert shifted_cholesky(matrix, 0) is None
