import warnings

import pytest

from labelnoise_torch.per_example import factors


@pytest.fixture
def small_chunks(monkeypatch):
    """A chunk holds a million numbers. No dense matrix could vouch for models that fill several."""
    monkeypatch.setattr(factors, "_CPU_CHUNK", 40)


@pytest.fixture(autouse=True)
def no_unexpected_fallback():
    """No model in these tests may reach the slower route by an error of ours."""
    warnings.filterwarnings("error", "Reading the autograd graph failed")
