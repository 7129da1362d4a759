import pytest

from labelnoise_torch.support import memory


@pytest.fixture
def cgroups(monkeypatch, tmp_path):
    """A folder that stands for the system's cgroups, with the process's ``membership`` in it. No
    test can afford to fill the memory of the machine."""
    (tmp_path / "membership").write_text("0::/")
    monkeypatch.setattr(memory, "_MEMBERSHIP", tmp_path / "membership")
    monkeypatch.setattr(memory, "_CGROUPS", tmp_path)
    return tmp_path
