import csv
import math
import shutil
from pathlib import Path

import pytest
import torch
import torch.nn.functional as F
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

import labelnoise_torch as ln

from ..checkpoints.models import network, objective_of
from ..spy import Spy
from ..training import blobs, same_state


@pytest.fixture(autouse=True)
def in_an_empty_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def save(*names, seed=1, **others):
    for place, name in enumerate(names):
        Path(name).parent.mkdir(parents=True, exist_ok=True)
        torch.save({"model": network(seed + place).state_dict(), **others}, name)


def table(folder="out"):
    with Path(folder, "measures.csv").open(encoding="utf-8", newline="") as file:
        return list(csv.DictReader(file))


def events(folder, tag="curvature/trace"):
    return [(each.step, each.value) for each in EventAccumulator(folder).Reload().Scalars(tag)]


def test_each_row_is_the_measurement_of_its_checkpoint():
    save("run/model_10.pt", "run/model_9.pt")
    smoothed = torch.nn.CrossEntropyLoss(label_smoothing=0.2)
    data, model = tuple(each[:4] for each in blobs()), network()
    measures = ["trace", "relative_trace", "top_eigenvalue", "distance", "loss"]
    objective = ln.Objective(model, data, criterion=smoothed)
    rows = ln.measure_checkpoints(objective, "run", measures=measures, seed=3, out="out")
    assert [row["step"] for row in rows] == [9, 10] and same_state(model, network())
    for row, seed in zip(rows, (2, 1), strict=True):
        live = ln.Objective(network(seed), data, criterion=smoothed)
        assert row["trace"] == ln.hessian_trace(live, seed=3).value
        assert row["relative_trace"] == ln.hessian_trace(live, seed=3, scale="weights").value
        assert row["top_eigenvalue"] == pytest.approx(ln.top_eigenvalues(live).values.item(), 0.01)
        assert row["distance"] == pytest.approx(ln.Manifold(live).distance().value)
        assert row["loss"] == live.loss() and row["error"] is None
    assert [float(row["trace"]) for row in table()] == [row["trace"] for row in rows]
    assert events("out") == [(row["step"], pytest.approx(row["trace"])) for row in rows]
    assert Path("out/measures.png").read_bytes().startswith(b"\x89PNG")


@pytest.mark.parametrize(
    "steps",
    [
        {"9.pt": 9, "10.pth": 10},
        {"epoch=1-step=90.ckpt": 90, "epoch=0-step=100.ckpt": 100},
        {"resnet18_9_seed1.pt": 9, "resnet18_10_seed1.pt": 10, "resnet18_seed1.pt": None},
        {"val_loss=0.9-epoch=9.ckpt": 9, "val_loss=0.12-epoch=10.ckpt": 10, "last.ckpt": None},
        {"step_9/model.pt": 9, "step_10/model.pt": 10},
        {"seed9/final.pt": None, "seed10/final.pt": None},
        {"b/9.pt": 9, "a/10.pt": 10, "b/10.pt": 10},
        {"epoch_1/resnet18.pt": 1, "epoch_2/resnet18.pt": 2},
        {"step_100/rank0.pt": 100, "200/model.pt": 200},
        {"seed0_ep10.pt": 10, "seed1_ep10.pt": 10, "seed0_ep20.pt": 20},
        {"ckpt_1_9.pt": 9, "ckpt_1_10.pt": 10},
        {"model_500.pt": 500, "model_1k.pt": 1000},
        {"1/model_100.pt": 100, "1/best.pt": None},
        {"epochs_90/net_10.pt": 10, "epochs_90/net_20.pt": 20},
        {"a_1_4.pt": None, "a_2_3.pt": None, "b/resnet18.pt": None},
        {"ckpt9.pth.tar": 9, "ckpt10.bin": 10},
    ],
    ids=lambda steps: min(steps),
)
def test_the_steps_come_from_the_names(steps):
    save(*(f"runs/{name}" for name in steps))
    rows = ln.measure_checkpoints(objective_of(network()), ["runs"], measures="loss")
    assert [(row["checkpoint"][5:], row["step"]) for row in rows] == [*steps.items()]


def test_a_stored_step_counts_and_other_files_are_passed_over():
    save("run/epoch_1.pt", global_step=700)
    torch.save(blobs(), "run/data.pt")
    torch.save(torch.optim.Adam(network().parameters()).state_dict(), "run/optimizer.pt")
    for name in ("notes.txt", "tokens.bin", "._epoch_1.pt"):
        Path("run", name).write_text("other")
    Path("run/best.pt").symlink_to("epoch_1.pt")
    Path("run/up").symlink_to("..")
    (row,) = ln.measure_checkpoints(objective_of(network()), "run")
    assert (row["checkpoint"], row["step"]) == ("run/epoch_1.pt", 700)
    with pytest.warns(UserWarning, match=r"data.pt holds none of the model's weights"):
        ln.measure_checkpoints(objective_of(network()), "run/data.pt")


def test_a_damaged_checkpoint_is_named_and_the_others_are_measured():
    save("run/1.pt", "run/2.pt", "run/4.pt")
    Path("run/2.pt").write_bytes(Path("run/2.pt").read_bytes()[:300])
    overflowing = network().state_dict()
    overflowing["1.running_var"].fill_(-1)
    torch.save(overflowing, "run/3.pt")
    with pytest.warns(UserWarning) as warned:
        rows = ln.measure_checkpoints(objective_of(network()), "run", out="out")
    assert [math.isnan(row["trace"]) for row in rows] == [False, True, True, False]
    assert [str(each.message) for each in warned] == [row["error"] for row in rows[1:3]]
    assert "2.pt cannot be read" in table()[1]["error"] and table()[1]["trace"] == ""
    assert "3.pt has no trace. The loss is nan" in rows[2]["error"]


def watched(spy, stop_at=None):
    """The spy gets the first weight of each checkpoint that is measured."""
    firsts = {network(seed)[0].weight[0, 0].item(): seed for seed in range(1, 9)}

    def loss(model, batch):
        if (seed := firsts.get(model[0].weight[0, 0].item())) is not None:
            spy(seed)
        if seed == stop_at is not None:
            raise KeyboardInterrupt
        return F.cross_entropy(model(batch[0]), batch[1])

    return ln.Objective(network(), blobs(), loss_fn=loss)


def measured(paths="run", **options):
    ln.measure_checkpoints(watched(spy := Spy()), paths, out="out", **options)
    return sorted(set(spy.items))


def test_a_second_call_measures_only_what_is_new():
    save("run/1.pt", "run/2.pt", "run/3.pt")
    with pytest.raises(KeyboardInterrupt):
        ln.measure_checkpoints(watched(Spy(), stop_at=3), "run", out="out")
    assert len(before := table()) == 2
    with Path("out/measures.jsonl").open("a") as file:
        file.write('{"format": 1, "condi')
    assert measured() == [3] and measured() == [] and table()[:2] == before

    save("run/2.pt", "run/0.pt", seed=7)
    Path("run/1.pt").unlink()
    assert measured() == [7, 8] and table()[1] == before[0] and table()[2] != before[1]
    assert [step for step, _ in events("out")] == [0, 1, 2, 3]
    (holding_another := watched(spy := Spy())).load("run/3.pt")
    ln.measure_checkpoints(holding_another, "run/0.pt", out="out")
    assert 8 not in spy.items
    assert measured("run/3.pt", measures=["trace", "loss"]) == [3] and len(table()) == 4


@pytest.mark.parametrize(
    "other",
    [
        lambda: ln.Objective(network(), blobs(23), criterion=F.cross_entropy),
        lambda: ln.Objective(network(), blobs(), criterion=lambda *z: 2 * F.cross_entropy(*z)),
        lambda: objective_of(network().train()),
        lambda: objective_of(network(), parameters="3"),
        lambda: objective_of(network()).under(ln.LabelNoise(flip=0.3)),
    ],
)
def test_rows_of_another_objective_are_not_reused_nor_lost(other, caplog):
    save("1.pt")
    (first,) = ln.measure_checkpoints(objective_of(network()), "1.pt", seed=0, out="out")
    rows = ln.measure_checkpoints(other(), "1.pt", seed=0, out="out")
    assert rows == ln.measure_checkpoints(other(), "1.pt", seed=0) and "anew" in caplog.text
    assert measured("1.pt") == [] and float(table()[0]["trace"]) == first["trace"]


def with_a_base(seed=0, variance=1.0):
    model = network(seed)
    model[:3].requires_grad_(False)[1].running_var *= variance
    return objective_of(model)


def test_a_frozen_base_counts_only_where_the_checkpoint_lacks_it(caplog):
    save("whole.pt")
    torch.save(network(1)[3].state_dict(prefix="3."), "head.pt")
    for objective in (with_a_base(), with_a_base(variance=9), with_a_base(seed=5)):
        rows = ln.measure_checkpoints(objective, ["head.pt", "whole.pt"], seed=0, out="out")
        assert rows == ln.measure_checkpoints(objective, ["head.pt", "whole.pt"], seed=0)
    assert Path("out/measures.jsonl").read_text().count('"name": "whole.pt"') == 1


def test_a_pickled_model_in_a_folder_is_named_and_so_is_what_is_passed_over(caplog):
    save("run/1.pt")
    torch.save({"model": network()}, "run/2.pt")
    torch.save(blobs(), "run/data.pt")
    with pytest.warns(UserWarning, match=r"2.pt holds a pickled Sequential"):
        assert len(ln.measure_checkpoints(objective_of(network()), "run")) == 2
    assert "Passed over, with none of the model's weights: run/data.pt" in caplog.text


def on_whole_numbers():
    """Whose checksum is the same on any machine."""
    data = torch.arange(24.0).view(6, 4) % 5, torch.arange(6) % 3
    return ln.Objective(network(), data, criterion=F.cross_entropy)


def test_a_journal_of_format_1_is_continued():
    Path("out").mkdir()
    shutil.copy(Path(__file__).parents[1] / "fixtures/measures_v1.jsonl", "out/measures.jsonl")
    save("run/3.pt")
    ln.measure_checkpoints(on_whole_numbers(), "run", out="out")
    assert [row["step"] for row in table()] == ["1", "2", "3"]
    Path("out/measures.jsonl").write_text('{"format": 2}')
    with pytest.raises(ValueError, match=r"format 2.*Upgrade"):
        measured()


def test_names_stay_text_and_each_run_has_its_events():
    names = ["=cmd|'a'!A1/1.pt", "1e3/1.pt", '@a,"b"\n$\\x$/1.pt', "-1.pt"]
    save(*names)
    ln.measure_checkpoints(objective_of(network()), names, out="out")
    assert all(row[key].startswith("./") for row in table() for key in ("checkpoint", "run"))
    assert len(table()) == 4 and len(events("out/1e3")) == 1


def test_refusals_come_before_any_work():
    objective = objective_of(network())
    Path("out").mkdir()
    with pytest.raises(ValueError, match="no checkpoint in out"):
        ln.measure_checkpoints(objective, "out")
    with pytest.raises(FileNotFoundError, match="nowhere"):
        ln.measure_checkpoints(objective, "nowhere")
    save("1.pt")
    with pytest.raises(ValueError, match="measures must be one of"):
        ln.measure_checkpoints(objective, "1.pt", measures=["sharpness"])
    Path("out/measures.csv").write_text("mine")
    with pytest.raises(FileExistsError, match="would be lost"):
        ln.measure_checkpoints(objective, "1.pt", out="out")
    assert Path("out/measures.csv").read_text() == "mine"
