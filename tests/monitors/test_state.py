"""Whatever state a step keeps, and wherever, measuring leaves it as it was."""

import collections
import copy
import dataclasses
import functools
import itertools
import random
import sys
import threading
import types

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from hypothesis import example, given, settings
from hypothesis import strategies as st
from torch import nn

import labelnoise_torch as ln

from ..reference import flat, mlp
from ..training import blobs, loader, same_state
from ..watching import TRACE, true_trace, watched
from .small import Classifier, exact

X, Y = blobs()


def averaged(teacher, by):
    for weight in teacher.parameters():
        weight.data.lerp_(torch.full_like(weight, by), 0.1)
    return teacher, teacher(X[:2]).mean().item()


def stepped(learner, by):
    layer, adam = learner
    adam.zero_grad()
    (layer(X[:2]).square().mean() * by).backward()
    adam.step()
    return learner, layer.weight.mean().item()


def learner():
    layer = nn.Linear(4, 1)
    return layer, torch.optim.Adam(layer.parameters(), 0.1)


# How each kind of state starts, and how a step moves it: to its new value, and a number.
KINDS = {
    "number": (float, lambda n, by: (n + by, n)),
    "tensor": (lambda: torch.zeros(3), lambda t, by: (t.add_(by), t[0].item())),
    "large": (lambda: torch.zeros(2**16), lambda t, by: (t, t[:9].add_(by)[0].item())),
    "array": (lambda: np.zeros(3), lambda a, by: (np.add(a, by, out=a), float(a[0]))),
    "list": (list, lambda items, by: (items, items.append(by) or len(items))),
    "iterator": (itertools.count, lambda count, by: (count, next(count))),
    "generator": (lambda: random.Random(0), lambda g, by: (g, g.random())),
    "teacher": (lambda: nn.Sequential(nn.Linear(4, 2), nn.BatchNorm1d(2)), averaged),
    "learner": (learner, stepped),
}


@dataclasses.dataclass(slots=True)
class Slotted:
    value: object


def by_key(holder, key):
    return (lambda: holder[key]), (lambda new: holder.__setitem__(key, new))


def by_name(holder, name="value"):
    return (lambda: getattr(holder, name)), (lambda new: setattr(holder, name, new))


def in_closure(value):
    def write(new):
        nonlocal value
        value = new

    return (lambda: value), write


def in_a_file(value, reach):
    """A global of one of the user's files, which its own code or another file's reaches."""
    file = types.ModuleType("users_file")
    file.VALUE = value
    own = "def read(): return VALUE\ndef write(new):\n    global VALUE\n    VALUE = new"
    other = "def read(): return file.VALUE\ndef write(new): file.VALUE = new"
    names = vars(file) if reach == "own" else {"__name__": "__main__", "file": file}
    exec(own if reach == "own" else other, names)
    return names["read"], names["write"]


def on_a_function(value):
    def function():
        pass

    function.value = value
    return by_name(function)


def in_a_cache(value):
    box = functools.lru_cache(lambda: [])
    box().append(value)
    return (lambda: box()[0]), (lambda new: box().__setitem__(0, new))


def in_a_default(value):
    def read(held=[value]):  # noqa: B006
        return held[0]

    return read, lambda new: read.__defaults__[0].__setitem__(0, new)


# Each takes a value, and returns functions that read and write it.
PLACES = {
    "attribute": lambda value: by_name(types.SimpleNamespace(value=value)),
    "slot": lambda value: by_name(Slotted(value)),
    "class": lambda value: by_name(type("Holder", (), {"value": value})),
    "base class": lambda value: by_name(type("Child", (type("Base", (), {"value": value}),), {})()),
    "list": lambda value: by_key([value], 0),
    "long list": lambda value: by_key([value, *range(2000)], 0),
    "dict": lambda value: by_key({"key": value}, "key"),
    "long dict": lambda value: by_key({**dict.fromkeys(range(2000)), "key": value}, "key"),
    "deque": lambda value: by_key(collections.deque([value]), 0),
    "long deque": lambda value: by_key(collections.deque([value, *range(2000)]), 0),
    "cache": in_a_cache,
    "closure": in_closure,
    "global": functools.partial(in_a_file, reach="own"),
    "other file": functools.partial(in_a_file, reach="other"),
    "function": on_a_function,
    "default": in_a_default,
}
STATES = st.lists(
    st.tuples(
        st.sampled_from([*KINDS]), st.lists(st.sampled_from([*PLACES]), min_size=1, max_size=3)
    ),
    min_size=1,
    max_size=4,
)


def stateful(states):
    """A function that moves all these states, each within its places, and returns their sum."""
    torch.manual_seed(0)
    chains = []
    for kind, places in states:
        value = KINDS[kind][0]()
        for place in places:
            value = PLACES[place](value)
        chains.append((value, len(places), KINDS[kind][1]))

    def advance(by):
        total = 0.0
        for (read, write), depth, move in chains:
            for _ in range(depth - 1):
                read, write = read()
            new, number = move(read(), by)
            write(new)
            total += number
        return total

    return advance


class Stateful(Classifier):
    def __init__(self, states):
        super().__init__()
        self.advance = stateful(states)

    def training_step(self, batch, batch_idx):
        shift = self.advance(0.5 + batch[0].mean().item())
        return super().training_step((batch[0] + shift / 100, batch[1]), batch_idx)


@settings(max_examples=8)
@given(STATES)
@example([(kind, ["list"]) for kind in KINDS])
@example([(kind, ["long list"]) for kind in KINDS])
@example([("tensor", [place]) for place in PLACES] + [("number", [place]) for place in PLACES])
def test_a_run_is_the_same_with_the_monitors_on_and_off(states):
    options = {"data": loader(8), "max_steps": 4}
    watched(plain := Stateful(states), **options)
    monitors = ln.HessianTraceMonitor(2, probes=2), ln.SpectrumMonitor(9, rtol=0.5)
    runner = watched(module := Stateful(states), *monitors, **options)
    assert same_state(plain, module) and plain.advance(1) == module.advance(1)
    assert [*runner.series[TRACE]] == [0, 2, 4] and not runner.said


@settings(max_examples=60)
@given(STATES, st.booleans())
def test_an_objective_finds_the_state_the_same_for_every_batch_and_leaves_it(states, streams):
    advance, twin, model = stateful(states), stateful(states), mlp(4, 3)

    def loss_fn(model, batch):
        return F.cross_entropy(model(batch[0] + advance(1.0)), batch[1])

    data = loader() if streams else list(loader())
    found, shift = ln.Objective(model, data, loss_fn=loss_fn).loss(), twin(1.0)
    torch.testing.assert_close(found, F.cross_entropy(model(X + shift), Y).detach())
    assert (advance(1.0), advance(1.0)) == (shift, twin(1.0))


def test_a_tracker_leaves_the_globals_of_an_installed_model(tmp_path, monkeypatch):
    (folder := tmp_path / "site-packages").mkdir()
    (folder / "installed.py").write_text(
        "import torch\nCALLS = 0\nclass Net(torch.nn.Linear):\n    def forward(self, x):\n"
        "        global CALLS\n        CALLS += 1\n        return super().forward(x)\n"
    )
    monkeypatch.syspath_prepend(folder)
    import installed

    model = installed.Net(4, 3)
    tracker = ln.Tracker(model, [exact()], data=(X, Y), criterion=F.cross_entropy)
    assert tracker.measure()[TRACE] > 0 and sys.modules.pop("installed").CALLS == 0


def test_a_data_set_that_the_model_holds_still_counts_its_way_on():
    class Stream(torch.utils.data.IterableDataset):
        def __iter__(self):
            self.place = 0
            while self.place < len(X):
                self.place += 1
                yield X[self.place - 1], Y[self.place - 1]

    model = mlp(4, 3)
    model.stream = Stream()
    data = torch.utils.data.DataLoader(model.stream, 5)
    found = ln.Objective(model, data, criterion=F.cross_entropy).loss()
    torch.testing.assert_close(found, F.cross_entropy(model(X), Y).detach())


@pytest.mark.parametrize("change", ["prune", "parametrize", "replace"])
def test_a_point_that_waits_has_the_model_of_its_own_step(change):
    from torch.nn.utils import parametrizations, prune

    class Changes(Classifier):
        def on_train_batch_start(self, batch, batch_idx):
            if batch_idx == 2 and change == "prune":
                prune.l1_unstructured(self.net[0], "weight", 0.5)
            elif batch_idx == 2 and change == "parametrize":
                parametrizations.spectral_norm(self.net[0])
            elif batch_idx == 2:
                self.net[0] = copy.deepcopy(self.net[0])

    runner = watched(Changes(), exact(9))
    assert runner.series[TRACE][0] == true_trace(Classifier().net) and not runner.said


WRITES = {
    "clamp": lambda weight: weight.clamp_(-0.2, 0.2),
    "data": lambda weight: weight.data.mul_(0.5),
    "rebind": lambda weight: setattr(weight, "data", weight.data.renorm(2, 0, 0.3)),
    "entries": lambda weight: weight.__setitem__((0, 0), 0.0),
}


@pytest.mark.usefixtures("float64")
@pytest.mark.parametrize("write", WRITES)
def test_a_layer_that_writes_to_its_weight_is_measured_as_it_steps(write):
    class Constrained(nn.Linear):
        def forward(self, x):
            with torch.no_grad():
                WRITES[write](self.weight)
            return super().forward(x)

    def loss(z, y):
        return F.cross_entropy(z, y, label_smoothing=0.3)

    model, (x, y) = nn.Sequential(nn.Linear(4, 5), nn.Tanh(), Constrained(5, 3)), blobs()
    before, plain = flat(model.parameters()), mlp(4, 5, 3)
    plain.load_state_dict(model.state_dict())
    with torch.no_grad():
        WRITES[write](plain[2].weight)
    halves = list(zip(x.split(12), y.split(12), strict=True))
    objective = ln.Objective(model, halves, criterion=lambda z, y: 2 * F.cross_entropy(z, y))
    trace = ln.hessian_trace(objective.under(ln.LabelNoise(flip=0.2)), method="exact").value
    assert trace / 2 == true_trace(plain, (x, y), lambda net, x, y: loss(net(x), y))
    assert torch.equal(flat(model.parameters()), before)


def by_cache(model):
    cached = functools.lru_cache(lambda model: [model[0].weight])
    return lambda: cached(model)


def by_id(model):
    ids = {id(model[0].weight)}
    return lambda: [p for p in model.parameters() if id(p) in ids]


def by_view(model):
    views = [model[0].weight.t()]
    return lambda: views


def by_type(model):
    return lambda: [p for p in model.parameters() if isinstance(p, nn.Parameter) and p.dim() > 1]


@pytest.mark.parametrize("way", [by_cache, by_id, by_view, by_type])
def test_a_loss_finds_its_weights_however_it_picks_them(way):
    picked = way(model := mlp(4, 3))
    objective = ln.Objective(model, [()], loss_fn=lambda *_: picked()[0].square().sum())
    assert [ln.hessian_trace(objective).value for _ in range(2)] == [24, 24]
    picked()[0].sum().backward()
    assert model[0].weight.grad.all()


def test_an_average_through_kept_state_dicts_moves_the_teacher_that_the_loss_reads():
    model, teacher = mlp(4, 3), mlp(4, 3)
    pairs = [*zip(teacher.state_dict().values(), model.state_dict().values(), strict=True)]

    def loss_fn(model, batch):
        for mean, weight in pairs:
            mean.lerp_(weight, 0.5)
        return F.mse_loss(model(X), teacher(X).detach())

    found = ln.Objective(model, [()], loss_fn=loss_fn).loss()
    torch.testing.assert_close(found, loss_fn(model, ()).detach())


def test_what_another_thread_writes_meanwhile_is_kept():
    items, asked, answered = [], threading.Semaphore(0), threading.Semaphore(0)

    def produce():
        asked.acquire()
        items.append(1)
        answered.release()

    def loss_fn(model, batch):
        if not items:
            asked.release()
            answered.acquire(timeout=5)
        return model(X).square().mean()

    threading.Thread(target=produce, daemon=True).start()
    ln.Objective(mlp(4, 3).eval(), [()], loss_fn=loss_fn).loss()
    assert items == [1]
