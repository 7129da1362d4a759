"""Each format, written by its own library, gives the trace of the live model."""

import argparse
import collections
import copy
import functools
import pickle
from pathlib import Path

import lightning as L
import numpy as np
import pytest
import torch
import torch.distributed.checkpoint as dcp
import torch.nn.functional as F
from safetensors.torch import save_file, save_model
from torch import nn
from torch.optim.swa_utils import AveragedModel

import labelnoise_torch as ln

from ..processes import launch
from ..training import Classifier, loader, same_state, trainer
from .models import network, objective_of, trace_of

pytestmark = pytest.mark.filterwarnings("ignore:.*single process")


class Settings(dict):
    pass


def with_objects(model):
    others = [argparse.Namespace(lr=0.1), Path("a"), np.arange(3), np.float32(1), F.relu, {1, 2}]
    others += [
        functools.partial(max, 1),
        collections.defaultdict(list, a=[1]),
        np.random.get_state(),
    ]
    return Settings(model=model.state_dict(), others=others, settings=Settings(a=1))


def with_optimizer(model):
    adam = torch.optim.Adam((own := copy.deepcopy(model)).parameters())
    own(torch.ones(2, 4)).sum().backward()
    adam.step()
    return {"model_state_dict": model.state_dict(), "optimizer": adam.state_dict(), "epoch": 3}


SAVED = {
    "bare": lambda m: m.state_dict(),
    "under a key": with_optimizer,
    "nested": lambda m: {"app": {"state_dict": m.state_dict()}, "loss": torch.tensor(0.1)},
    "in a list": lambda m: {"models": [m.state_dict()]},
    "beside objects": with_objects,
    "DataParallel": lambda m: nn.DataParallel(m).state_dict(),
    "compiled": lambda m: nn.DataParallel(torch.compile(m)).state_dict(),
    "a wrapped layer": lambda m: nn.Sequential(nn.DataParallel(m[0]), *m[1:]).state_dict(),
    "enclosed": lambda m: nn.ModuleDict({"net": m, "other": nn.Linear(2, 2)}).state_dict(),
    "averaged": lambda m: AveragedModel(m).state_dict(),
    "twice the same": lambda m: {"model": m.state_dict(), "best": copy.deepcopy(m).state_dict()},
    "beside a wider teacher": lambda m: {"a": network(2, 9).state_dict(), "b": m.state_dict()},
    "float64": lambda m: copy.deepcopy(m).double().state_dict(),
}


@pytest.mark.parametrize("name", SAVED)
@pytest.mark.parametrize("is_file", [True, False])
def test_a_state_dict(name, is_file, tmp_path):
    live, fresh = network(1), objective_of(model := network())
    source = SAVED[name](live)
    if is_file:
        torch.save(source, source := tmp_path / "a.pt")
    assert trace_of(fresh) != pytest.approx(trace_of(objective_of(live)), rel=0.01)
    fresh.load(source)
    assert same_state(model, live) and trace_of(fresh) == trace_of(objective_of(live))


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16, torch.float8_e4m3fn])
def test_a_narrow_float_type(dtype, tmp_path):
    live, model = network(1).to(dtype), network()
    save_file(live.state_dict(), tmp_path / "a.safetensors")
    objective_of(model).load(str(tmp_path / "a.safetensors"))
    assert model[0].weight.dtype == torch.float32 and same_state(model, live.float())


def test_a_file_of_an_old_torch(tmp_path):
    torch.save(network(1).state_dict(), tmp_path / "a.pth", _use_new_zipfile_serialization=False)
    objective_of(model := network()).load(tmp_path / "a.pth")
    assert same_state(model, network(1))


@pytest.mark.parametrize("wrap", [torch.compile, nn.DataParallel, lambda m: nn.Sequential(m)])
def test_a_model_that_is_wrapped_itself(wrap):
    objective_of(wrap(model := network())).load(network(1).state_dict())
    assert same_state(model, network(1))


def test_safetensors_keeps_one_name_of_a_tied_weight(tmp_path):
    def tied(seed):
        torch.manual_seed(seed)
        model = nn.Sequential(nn.Linear(4, 4), nn.Tanh(), nn.Linear(4, 4))
        model[2].weight = model[0].weight
        return model

    save_model(tied(1), tmp_path / "model.safetensors")
    objective_of(model := tied(0)).load(tmp_path / "model.safetensors")
    assert same_state(model, tied(1))


@pytest.mark.filterwarnings("ignore:.*weight_norm.*deprecated")
def test_the_older_names_of_weight_norm():
    live, model = nn.utils.weight_norm(nn.Linear(4, 3)), nn.Linear(4, 3)
    objective_of(nn.utils.parametrizations.weight_norm(model)).load(live.state_dict())
    torch.testing.assert_close(model.weight, live.weight)


class Configured(Classifier):
    def __init__(self, folder=None):
        super().__init__("bare", middle=lambda: nn.BatchNorm1d(12))
        self.save_hyperparameters()


@pytest.mark.parametrize("part", ["module", "network"])
def test_a_checkpoint_of_lightning(part, tmp_path):
    runner, live, fresh = trainer(max_steps=5), Configured(tmp_path), Configured()
    runner.fit(live, loader())
    runner.save_checkpoint(tmp_path / "last.ckpt")

    def build(module):
        return (
            ln.Objective(module.eval(), loader())
            if part == "module"
            else objective_of(module.net.eval())
        )

    (objective := build(fresh)).load(tmp_path / "last.ckpt")
    assert trace_of(objective) == trace_of(build(live))


def test_a_model_and_its_average_need_a_key(tmp_path):
    averaging = getattr(L.pytorch.callbacks, "WeightAveraging", None) or pytest.skip()
    saving = L.pytorch.callbacks.ModelCheckpoint(tmp_path, "last", every_n_train_steps=4)
    runner = trainer(max_steps=5, callbacks=[averaging(), saving], enable_checkpointing=True)
    runner.fit(model := Classifier("bare"), loader())
    path = tmp_path / "last.ckpt"
    objective = objective_of(model.net)
    with pytest.raises(ValueError, match=r"2 sets.*key='state_dict.net' or key='current_model_s"):
        objective.load(path)
    for key in ("state_dict", "current_model_state"):
        objective.load(path, key=key)
        assert same_state(model, torch.load(path)[key])
    with pytest.raises(ValueError, match=r"no weights under key='ema'.*state_dict"):
        objective.load(path, key="ema")


def test_a_distributed_checkpoint_and_measurements_on_two_ranks(tmp_path):
    ranks = launch(tmp_path, "save", 2, [0], "tests.checkpoints.worker")
    a, b = objective_of(model := network()), objective_of(network(1))
    expected, trace = ln.compare(a, b, rtol=0), ln.hessian_trace(b, rtol=0)
    for rank, found in enumerate(ranks):
        (row,), again = found["rows"]
        assert again == [row] and row["step"] == 700
        assert row["trace"] == pytest.approx(trace.value, abs=3 * row["trace_stderr"] + 1e-4)
        assert found["comparison"] == pytest.approx(
            (expected.difference, expected.stderr, 24), 1e-4
        )
        torch.testing.assert_close(found["by_example"], trace.by_example[rank::2])
        torch.testing.assert_close(found["losses"], ln.landscape(b, points=3, seed=0).losses)
    assert len((tmp_path / "out/measures.jsonl").read_text().splitlines()) == 1
    a.load(tmp_path / "run/step_3")
    torch.testing.assert_close(model.state_dict(), network(1).state_dict())


class Touching:
    """Unpickling it writes a file."""

    def __init__(self, path):
        self.path = path

    def __reduce__(self):
        return open, (str(self.path), "w")


def test_no_pickled_code_is_run(tmp_path):
    mark, objective = tmp_path / "mark", objective_of(model := network())
    torch.save({"model": network(1).state_dict(), "hook": Touching(mark)}, tmp_path / "a.pt")
    objective.load(tmp_path / "a.pt")
    assert same_state(model, network(1))

    dcp.save({"model": network(2).state_dict()}, checkpoint_id=tmp_path / "b")
    for path in (tmp_path / "b/.metadata", tmp_path / "c.pt"):
        path.write_bytes(pickle.dumps(Touching(mark), 2))
    for name in ("b", "c.pt"):
        with pytest.raises(ValueError, match=f"{name} (cannot be read|is damaged)"):
            objective.load(tmp_path / name)
    assert not mark.exists()


def test_a_pickled_model_is_refused_with_the_way_out(tmp_path):
    torch.save(network(1), tmp_path / "a.pt")
    with pytest.raises(ValueError, match=r"pickled Sequential.*state_dict\(\)"):
        objective_of(network()).load(tmp_path / "a.pt")


def changed_in_a_weight(data):
    start = data.index(network(1)[0].weight.detach().numpy().tobytes())
    return data[:start] + bytes(4) + data[start + 4 :]


@pytest.mark.parametrize(
    ("suffix", "damage"),
    [
        *((s, d) for s in ("pt", "safetensors") for d in (lambda b: b[:-40], lambda b: b"")),
        ("pt", lambda b: b"version https://git-lfs.github.com/spec/v1\n"),
        ("pt", changed_in_a_weight),
    ],
)
def test_a_damaged_file_is_named(suffix, damage, tmp_path):
    path = tmp_path / f"a.{suffix}"
    (torch.save if suffix == "pt" else save_file)(network(1).state_dict(), path)
    path.write_bytes(damage(path.read_bytes()))
    with pytest.raises(ValueError, match=rf"a\.{suffix} .*damaged"):
        objective_of(network()).load(path)
