import pytest

from labelnoise_torch.per_example import factors


@pytest.fixture
def small_chunks(monkeypatch):
    """A chunk holds a million numbers. No dense matrix could vouch for models that fill several."""
    monkeypatch.setattr(factors, "_CPU_CHUNK", 40)
