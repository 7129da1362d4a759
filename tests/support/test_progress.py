import io
import sys

import pytest

from labelnoise_torch.support.progress import progress


@pytest.mark.parametrize("is_terminal", [True, False])
def test_a_bar_is_drawn_on_a_terminal_only(is_terminal, monkeypatch):
    class Stream(io.StringIO):
        def isatty(self):
            return is_terminal

    monkeypatch.setattr(sys, "stderr", stream := Stream())
    with progress("long work", 3, delay=0) as bar:
        bar.update()
    assert ("long work" in stream.getvalue()) == is_terminal
