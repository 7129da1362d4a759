"""``labelnoise measure``, on the checkpoints of real Trainers."""

import sys
from pathlib import Path

import lightning as L
import pytest
import torch

import labelnoise_torch as ln
from labelnoise_torch.__main__ import main

from ..checkpoints.models import network
from ..language import adapted_model, language_trainer, texts
from ..training import Classifier, loader, trainer
from .test_series import save, table

PLAIN = "from tests.checkpoints.models import *\nbuild = lambda: objective_of(network())"


@pytest.fixture(autouse=True)
def in_an_empty_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "path", list(sys.path))
    Path("plain.py").write_text(PLAIN)
    yield
    sys.modules.pop("plain", None)


def of_lightning(module=None):
    return ln.Objective(module or Classifier(), loader())


def of_an_adapter(model=None):
    batch = torch.utils.data.default_collate(texts())
    return ln.Objective(model or adapted_model(), batch, loss_fn=lambda m, b: m(**b).loss)


def assert_last_is(objective):
    live, row = ln.hessian_trace(objective, seed=0), table()[-1]
    assert float(row["trace"]) == pytest.approx(live.value, rel=1e-5)


def test_a_run_of_lightning(capsys):
    saving = L.pytorch.callbacks.ModelCheckpoint("run", save_top_k=-1, every_n_train_steps=4)
    runner = trainer(max_steps=12, callbacks=[saving], enable_checkpointing=True)
    runner.fit(module := Classifier(), loader())
    assert main(["measure", f"{__name__}:of_lightning", "run", "--out", "out"]) == 0
    lines = capsys.readouterr().out.splitlines()
    assert [line.split()[1] for line in lines[:4]] == ["step", "4", "8", "12"]
    assert_last_is(of_lightning(module))


def test_a_run_of_hugging_face_with_lora(capsys):
    pytest.importorskip("peft")
    runner = language_trainer("run", save_strategy="steps", save_steps=5, max_steps=10)
    runner.train()
    Path("run/checkpoint-2").mkdir()  # as when a job is stopped while it saves
    assert main(["measure", f"{__name__}:of_an_adapter", "run", "--out", "out"]) == 1
    assert [row["step"] for row in table()] == ["2", "5", "10"]
    assert "checkpoint-2 is a folder without" in capsys.readouterr().err
    assert_last_is(of_an_adapter(runner.model))


@pytest.mark.parametrize("function", ["plain.py:build", "plain:build"])
def test_two_candidates_are_chosen_by_the_flag_that_the_error_names(function, capsys):
    save("1.pt", ema=network(5).state_dict())
    arguments = ["measure", function, "1.pt", "--out", "out"]
    assert main(arguments) == 1 and "--key 'model' or --key 'ema'" in capsys.readouterr().err
    assert main([*arguments, "--key", "ema", "--measures", "loss", "relative_trace"]) == 0
    assert float(table()[0]["loss"]) > 0 < float(table()[0]["relative_trace"])


@pytest.mark.parametrize(
    ("arguments", "words"),
    [
        ("plain.py 1.pt", "names no function"),
        ("other.py:build 1.pt", "no file other.py"),
        ("other.part:build 1.pt", "no module other.part"),
        ("plain.py:make 1.pt", "no function make"),
        ("plain.py:network 1.pt", "returned a Sequential"),
        ("plain.py:build 2.pt", "no file or folder 2.pt"),
        ("plain.py:build empty", "no checkpoint in empty"),
        ("plain.py:build data", "data/a.pt holds none"),
        ("plain.py:build 1.pt --rtol 0", "rtol must be above 0"),
        ("plain.py:build 1.pt --out 1.pt", "File exists"),
    ],
)
def test_a_mistake_gets_one_line(arguments, words, capsys):
    save("1.pt")
    for name in ("empty", "data"):
        Path(name).mkdir()
    torch.save(torch.ones(2), "data/a.pt")
    assert main(["measure", "--out", "out", *arguments.split()]) == 1
    (line,) = capsys.readouterr().err.splitlines()
    assert words in line
