import io
import re
import sys
import threading

import pytest
import torch
from torch import nn

import labelnoise_torch as ln
from labelnoise_torch.support import progress as bars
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


def predictions():
    model, x = nn.Sequential(nn.Linear(2, 4), nn.Tanh(), nn.Linear(4, 1)), torch.randn(2, 2)
    noise, sgd = ln.LabelNoise(std=0.1), torch.optim.SGD(model.parameters(), 0.01)
    objective = ln.Objective(model, (x, torch.ones(2, 1)), criterion=nn.MSELoss())
    return {
        "forecast": lambda: ln.forecast(objective, noise, [100], optimizer=sgd, batch_size=2),
        "simulate": lambda: ln.LimitingDiffusion(objective, noise).simulate([100], rtol=1e-3),
    }


@pytest.mark.parametrize(
    ("name", "lines"),
    [
        ("forecast", [r"following the run +\d+% .*about [\d:]+ left"]),
        (
            "simulate",
            [r"finding the manifold .*gradient flow: \d+%, about", r"following the limit"],
        ),
    ],
)
def test_a_prediction_says_how_long_it_will_take_also_in_a_log(name, lines, monkeypatch, capsys):
    monkeypatch.setattr(bars, "_FIRST_LINE_SECONDS", 0.001)
    monkeypatch.setattr(bars, "_LOGGED_GROWTH", 1)
    threads = threading.active_count() + 1  # tqdm keeps one
    predictions()[name]()
    written = capsys.readouterr().err
    assert all(re.search(line, written) for line in lines) and threading.active_count() <= threads
