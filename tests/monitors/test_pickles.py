"""A monitor is copied as its arguments and its state, and those of earlier releases still load."""

import copy
import dataclasses
import pickle
import pickletools
import sys
from pathlib import Path

import pytest
import torch
from lightning_utilities import apply_to_collection

import labelnoise_torch as ln

from ..training import blobs, loader, trainer
from ..watching import TRACE, true_trace, watched
from .pickling import stored_in_a_run
from .small import Classifier, exact, rough

FIXTURES = Path(__file__).parents[1] / "fixtures"
COPIES = pytest.mark.parametrize(
    "copied",
    [copy.deepcopy, lambda value: pickle.loads(pickle.dumps(value))],
    ids=["copy", "pickle"],
)


def modules_named_in(pickled):
    words = (word for _, word, _ in pickletools.genops(pickled) if isinstance(word, str))
    return {word for word in words if word.startswith(("labelnoise_torch", "tests", "lightning"))}


def pickled_arguments(monitor):
    (record,) = monitor.__getstate__().values()
    return record["arguments"]


@COPIES
def test_a_copy_has_the_arguments_and_the_state_and_measures_the_same(copied):
    monitor = exact(2, prefix="a/", data=blobs(6), noise=None)
    first = watched(Classifier(), monitor, max_steps=2)
    twin = copied(monitor)
    assert twin.state_dict() == monitor.state_dict() and twin.seconds == monitor.seconds > 0
    assert watched(Classifier(), twin, max_steps=2).series == first.series


def test_a_pickle_names_no_private_class_and_holds_nothing_of_the_run():
    stored = stored_in_a_run("Adam")
    assert modules_named_in(stored["pickle"]) == {"labelnoise_torch"}
    assert repr(pickle.loads(stored["pickle"]).state_dict()) == repr(stored["state"])


def factor(x):
    return 0.01 * x[:, None]


def test_steps_under_a_noise_that_holds_code_keep_its_kind():
    twin = pickle.loads(stored_in_a_run("SGD", ln.CovarianceNoise(factor))["pickle"])
    (stretch,) = copy.deepcopy(twin).state_dict()["stretches"]
    assert stretch["noise"] == {"kind": "CovarianceNoise"}
    assert pickled_arguments(twin)["noise"].factor is factor


class Counting(ln.HessianTraceMonitor):
    def __init__(self, name):
        super().__init__(2, probes=2, prefix=f"{name}/")
        self.name, self.steps = name, []

    def on_train_batch_end(self, trainer, *_):
        self.steps.append(trainer.global_step)

    def state_dict(self):
        return {**super().state_dict(), "steps": self.steps}

    def load_state_dict(self, state_dict):
        super().load_state_dict(state_dict)
        self.steps += state_dict["steps"]


@COPIES
def test_a_subclass_keeps_its_own_attributes(copied):
    watched(Classifier(), monitor := Counting("own"), max_steps=2)
    twin = copied(monitor)
    assert (type(twin), twin.name, twin.steps) == (Counting, "own", [1, 2])
    assert twin.state_dict() == monitor.state_dict() and f"own/{TRACE}" in repr(twin.state_dict())


class Keeps(ln.HessianTraceMonitor):
    """Its own attributes have the names of arguments."""

    def __init__(self):
        super().__init__(2, rtol=0, probes=34, root_diagonal=False)
        self.data, self.prefix, self.noise, self.rtol = blobs(6), "own", 0.5, None


def test_the_attributes_of_a_subclass_do_not_change_what_is_measured():
    with pytest.warns(UserWarning, match="does not change what is measured") as caught:
        monitor = Keeps()
    twin = pickle.loads(pickle.dumps(monitor))
    runner = watched(module := Classifier(), twin, max_steps=6)
    assert runner.last == true_trace(module.net) and not runner.said
    assert (twin.prefix, twin.noise, len(caught)) == ("own", 0.5, 4)


@pytest.mark.parametrize("name", ["every_n_steps", "examples", "probes"])
def test_an_argument_that_is_set_too_late_is_not_silently_ignored(name):
    with pytest.warns(UserWarning, match=f"Pass {name}= when you make"):
        setattr(rough(), name, 5)


def test_a_subclass_may_be_a_dataclass():
    @dataclasses.dataclass
    class Named(ln.SpectrumMonitor):
        prefix: str

        def __post_init__(self):
            super().__init__(prefix=f"{self.prefix}/")

    assert Named("own").state_key == "Named[own/]"


def test_libraries_do_not_open_a_monitor_and_its_data():
    monitor = rough(data=blobs())
    assert apply_to_collection([monitor], torch.Tensor, torch.zeros_like)[0] is monitor


def test_a_pickle_of_a_later_release_is_refused():
    pickled = pickle.dumps(rough(), protocol=0).replace(b"I1\n", b"I99\n", 1)
    with pytest.raises(ValueError, match=r"pickled .* format 99.*Upgrade"):
        pickle.loads(pickled)


@pytest.mark.parametrize(("name", "optimizer"), [("limit_v1", "SGD"), ("limit_adam_v2", "Adam")])
def test_a_prediction_that_an_earlier_release_pickled_keeps_its_steps(name, optimizer):
    stored = torch.load(FIXTURES / f"{name}.pt", weights_only=False)
    old, loaded = pickle.loads(stored["pickle"]), ln.LimitMonitor(99, paths=2, prefix="a/")
    loaded.load_state_dict(stored["state"])
    assert type(old) is type(loaded) and pickled_arguments(old) == pickled_arguments(loaded)
    assert repr(old.state_dict()) == repr(loaded.state_dict())
    assert modules_named_in(pickle.dumps(old)) == {"labelnoise_torch"}
    found, today = old.state_dict(), stored_in_a_run(optimizer)["state"]
    (stretch,), (expected,) = found["stretches"], today["stretches"]
    assert found["version"] == 3 and torch.equal(found["points"], today["points"])
    for key in ("noise", "groups", "time", "time_per_example"):
        assert stretch[key] == expected[key]


class Saves(Classifier):
    def __init__(self, path):
        super().__init__()
        self.path = path

    def on_train_end(self):
        if self.trainer.is_global_zero:
            torch.save(self.trainer.callback_metrics[TRACE], self.path)


@pytest.mark.long
def test_processes_that_lightning_spawns_get_working_monitors(tmp_path, monkeypatch):
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo0" if sys.platform == "darwin" else "lo")
    monkeypatch.setenv("MASTER_ADDR", "127.0.0.1")
    runner = trainer(max_epochs=1, devices=2, strategy="ddp_spawn", callbacks=[exact(99)])
    runner.fit(module := Saves(tmp_path / "trace.pt"), loader())
    assert torch.load(module.path).item() == true_trace(module.net)
