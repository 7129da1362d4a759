import copy
import json
from pathlib import Path

import pytest
import torch
from lightning.pytorch.callbacks import ModelCheckpoint

import labelnoise_torch as ln

from ..training import FLIP, Classifier, loader, same_state, trainer

FIXTURE = Path(__file__).parents[1] / "fixtures" / "checkpoint_v1.ckpt"


class Annealed(Classifier):
    def on_train_epoch_start(self):
        if self.current_epoch == 1:
            self.optimizers().noise = ln.IsotropicNoise(0.05)


def run(module, epochs, start=None, callbacks=()):
    runner = trainer(
        max_epochs=epochs, callbacks=list(callbacks), enable_checkpointing=bool(callbacks)
    )
    runner.fit(module, loader(), ckpt_path=start)
    return runner


def test_a_schedule_resumes_with_its_noise_and_its_clock(tmp_path):
    whole, resumed = Annealed(momentum=0.9), Annealed(momentum=0.9, seed=None)
    saver = ModelCheckpoint(tmp_path, "{epoch}", save_top_k=-1)
    expected = run(whole, 3, callbacks=[saver, ln.HessianTraceMonitor()]).optimizers[0]
    assert (
        "HessianTraceMonitor[]"
        in torch.load(tmp_path / "epoch=1.ckpt", weights_only=True)["callbacks"]
    )
    found = run(resumed, 3, tmp_path / "epoch=1.ckpt").optimizers[0]
    assert same_state(whole, resumed)
    assert (found.noise, found.slow_time) == (expected.noise, expected.slow_time)


@pytest.mark.parametrize(("before", "after"), [("bare", FLIP), (None, FLIP), (FLIP, "bare")])
def test_noise_can_be_turned_on_and_off_across_a_checkpoint(tmp_path, before, after):
    first = run(Classifier(before, momentum=0.9), 1)
    first.save_checkpoint(tmp_path / "first.ckpt")
    second = run(Classifier(after, momentum=0.9), 1, tmp_path / "first.ckpt").optimizers[0]
    assert getattr(second, "noise", "bare") == after
    torch.testing.assert_close(
        second.state_dict()["state"], first.optimizers[0].state_dict()["state"]
    )
    assert run(Classifier(after, momentum=0.9), 2, tmp_path / "first.ckpt").global_step == 12


def test_a_checkpoint_of_format_1_still_opens():
    monitors = [ln.HessianTraceMonitor(), ln.LimitMonitor()]
    runner = trainer(max_epochs=1, callbacks=monitors)
    runner.fit(Classifier(momentum=0.5, seed=None), loader(6, 2), ckpt_path=FIXTURE)
    optimizer, saved = runner.optimizers[0], torch.load(FIXTURE, weights_only=True)
    assert optimizer.slow_time == pytest.approx(3 * 0.2**2)
    assert optimizer.perturb(torch.zeros(16, dtype=torch.long), 3).tolist() == saved["next_labels"]
    for monitor in monitors:
        stored, loaded = saved["callbacks"][monitor.state_key], monitor.state_dict()
        torch.testing.assert_close(loaded.pop("points", None), stored.pop("points", None))
        # Today's format has a later version, and more fields.
        assert loaded.pop("version") >= stored.pop("version")
        for new, old in zip(loaded.pop("stretches", []), stored.pop("stretches", []), strict=True):
            assert old.items() <= new.items()
        assert stored.items() <= loaded.items()


@pytest.mark.parametrize(
    ("change", "words"),
    [
        (lambda text: text[:20], "damaged"),
        (lambda text: None, "damaged"),
        (lambda text: json.dumps({**json.loads(text), "step": "3"}), "damaged"),
        (lambda text: json.dumps({**json.loads(text), "noise": {"kind": "Other"}}), "damaged"),
        (lambda text: json.dumps({**json.loads(text), "penalty": {"strength": -1}}), "damaged"),
        (lambda text: json.dumps({"version": 3}), "Upgrade"),
    ],
)
def test_a_bad_state_changes_nothing(change, words):
    state = copy.deepcopy(run(Classifier(momentum=0.9, lr=0.01), 1).optimizers[0].state_dict())
    state["param_groups"][0]["labelnoise"] = change(state["param_groups"][0]["labelnoise"])
    optimizer = Classifier().configure_optimizers()
    before = optimizer.state_dict()
    with pytest.raises(ValueError, match=words):
        optimizer.load_state_dict(state)
    assert optimizer.state_dict() == before
