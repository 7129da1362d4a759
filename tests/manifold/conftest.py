import pytest

from labelnoise_torch.manifold import geometry, linearisation, matrix_free


@pytest.fixture
def as_if_large(monkeypatch):
    """A function that sends small models down the routes of large ones, so that the two can be
    compared. Real input needs 2 million entries in the Jacobian to go matrix-free, 16,000 outputs
    to go without a Gram matrix, and a gigabyte of factors to build that matrix in rounds."""

    def take(has_gram=True, in_rounds=False):
        monkeypatch.setattr(geometry, "DENSE_JACOBIAN", 0)
        if not has_gram:
            monkeypatch.setattr(matrix_free, "LARGEST_GRAM", 0)
        if in_rounds:
            monkeypatch.setattr(linearisation, "_HELD_NUMBERS", 2000)

    return take
