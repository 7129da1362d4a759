import gc
import os
import random
import secrets

import pytest
import torch
from hypothesis import settings

from labelnoise_torch.manifold import geometry, gram, matrix_free

settings.register_profile("seeded", derandomize=True, deadline=None, max_examples=25, database=None)
settings.load_profile("seeded")
torch.set_num_threads(1)


def pytest_collection_finish():
    """Spare the garbage collector the million objects that the imports have made."""
    gc.freeze()


@pytest.fixture(autouse=True)
def seeded(monkeypatch):
    torch.manual_seed(0)
    # Where seed=None asks the operating system, so that no test passes or fails by luck.
    monkeypatch.setattr(secrets, "randbits", random.Random(0).getrandbits)
    environment = dict(os.environ)
    yield
    # seed_everything and the distributed strategies leave variables behind.
    os.environ.clear()
    os.environ.update(environment)


@pytest.fixture
def float64():
    torch.set_default_dtype(torch.float64)
    yield
    torch.set_default_dtype(torch.float32)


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
            monkeypatch.setattr(gram, "HELD_NUMBERS", 2000)

    return take
