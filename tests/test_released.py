"""Programs and files of an earlier release keep working."""

import dataclasses
import hashlib
import importlib
import json
import pickle
import subprocess
import sys
from functools import reduce
from pathlib import Path

import pytest
import torch
from matplotlib.figure import Figure

import labelnoise_torch as ln
from labelnoise_torch.__main__ import _parser
from labelnoise_torch.stored.class_names import STORED_CLASSES

from . import released, store
from .diffusion.networks import half_squared_error, reference_problem
from .loops import parts, tracked
from .training import FLIP, Classifier, blobs, loader, same_state, trainer
from .watching import watched

FIXTURES = Path(__file__).parent / "fixtures"
INTERFACE = json.loads((FIXTURES / "interface_v1.json").read_text("utf-8"))
DIGESTS = {
    "adam_tracker_v2.pt": "d3bea3160502becf",
    "checkpoint_v1.ckpt": "207b777a343ea693",
    "hyperparameters_v1.ckpt": "e3ac78088253c9fd",
    "interface_v1.json": "11ca531d0639d1d6",
    "limit_adam_v2.pt": "b55bd0a1068731be",
    "limit_v1.pt": "fa0ade437e1d5d07",
    "measures_v1.jsonl": "0ec3509ba4f48f63",
    "objects_v1.pt": "b134320e7c5f160a",
    "objects_v2.pt": "2cdd733e29449ab4",
    "objects_v2b.pt": "3d2b88e914a3e7d4",
    "objects_v3.pt": "7d8224fb3b9948de",
    "objects_v4.pt": "8f9adc6ef6806859",
    "objects_v5.pt": "8c43a72a3c37df6c",
    "objects_v6.pt": "ad27f6081530335e",
    "other_states_v1.pt": "395d909488f96561",
    "penalty_v2.pt": "b87de80e29dad72d",
    "tracker_v1.pt": "b0f0b179fea227bd",
    "trajectory_v1.pt": "62c9c25b421cb270",
    "trajectory_v2.pt": "9715dff5b5d18e44",
}


INTERFACE["signatures"]["Objective.load"][1][0] = "source"  # as the changelog says


@pytest.mark.parametrize("name", INTERFACE["signatures"])
def test_a_released_call_still_binds_as_it_did(name):
    then, now = (
        INTERFACE["signatures"][name],
        released.arguments(reduce(getattr, name.split("."), ln)),
    )
    positional = [argument for argument in then if argument[1] == "POSITIONAL_OR_KEYWORD"]
    assert [a[0] for a in now[: len(positional)]] == [a[0] for a in positional]
    found = {argument: (kind, default) for argument, kind, default in now}
    for argument, kind, default in then:
        new_kind, new_default = found.pop(argument)
        assert new_kind == kind and default in (None, new_default), argument
    assert all(default is not None for _, default in found.values())


def test_results_keep_their_fields():
    for name, now in released.result_fields().items():
        then = INTERFACE["results"][name]
        assert now["fields"][: len(then["fields"])] == then["fields"]
        assert set(then["members"]) <= set(now["members"])


def test_monitors_keep_their_keys():
    assert set(INTERFACE["keys"]) <= set(released.logged_keys())


def test_the_command_keeps_its_flags():
    flags = "--steps 3 --seed 1 --logdir a --accelerator cpu --data-dir b"
    for problem in ("digits", "fashion-mnist", "sparse"):
        args = _parser().parse_args(["demo", problem, *flags.split()])
        assert (args.problem, args.steps, args.seed, args.data_dir) == (problem, 3, 1, Path("b"))


@pytest.mark.parametrize("name", DIGESTS)
def test_a_fixture_is_never_rewritten(name):
    assert hashlib.sha256((FIXTURES / name).read_bytes()).hexdigest()[:16] == DIGESTS[name]


@pytest.fixture
def stored():
    return torch.load(FIXTURES / "objects_v1.pt", weights_only=False)


def test_pickles_load_in_a_process_that_has_imported_nothing():
    code = "import sys, torch; print(*torch.load(sys.argv[1], weights_only=False)['results'])"
    command = [sys.executable, "-c", code, FIXTURES / "objects_v1.pt"]
    assert subprocess.check_output(command, text=True).split() == list(INTERFACE["results"])


def test_a_pickled_optimizer_goes_on_with_its_run(stored):
    model, optimizer = stored["run"]
    released.noisy_step(model, optimizer)
    torch.testing.assert_close(model.weight.detach(), stored["next_weight"])
    assert optimizer.noise == FLIP and optimizer.slow_time == pytest.approx(2)


@pytest.mark.parametrize("shape", ["mapping", "list"])
def test_a_state_without_parameter_groups_goes_on_with_its_run(shape):
    stored, loaded = torch.load(FIXTURES / "other_states_v1.pt")[shape], []

    class Other(torch.optim.SGD):
        load_state_dict = loaded.append

    inner = Other([torch.nn.Parameter(torch.zeros(2))])
    (optimizer := ln.NoisyOptimizer(inner, FLIP)).load_state_dict(stored["saved"])
    assert loaded == [stored["inner"]] and optimizer.slow_time == 0.25
    assert torch.equal(optimizer.perturb(torch.zeros(40).long(), 3), stored["next_labels"])


def test_a_state_of_format_2_goes_on_with_its_penalty():
    stored, model = torch.load(FIXTURES / "penalty_v2.pt"), Classifier().net
    sgd = torch.optim.SGD(model.parameters(), lr=0.1, momentum=0.9)
    optimizer = ln.NoisyOptimizer(sgd, FLIP, penalty=ln.TracePenalty(0.1))
    optimizer.load_state_dict(stored["saved"])
    assert optimizer.penalty == ln.TracePenalty(0.2, every=2) == pickle.loads(stored["pickled"])
    assert optimizer.slow_time == pytest.approx(2)
    assert torch.equal(optimizer.perturb(torch.zeros(40).long(), 3), stored["next_labels"])


def test_pickled_results_are_those_of_today(stored):
    for name, result in released.results().items():
        old = stored["results"][name]
        assert type(old) is type(result) and str(old) and repr(old)
        assert dataclasses.asdict(old).keys() == dataclasses.asdict(result).keys()
    assert stored["results"]["distance"].value == pytest.approx(0.01, rel=0.05)
    assert isinstance(stored["error"], ValueError) and "off the manifold" in str(stored["error"])


def test_pickled_noises_and_problems_work(stored):
    olm, network, motor, circle = stored["problems"]
    assert stored["noises"] == [ln.LabelNoise(0.5, None, "gaussian"), ln.IsotropicNoise(0.1)]
    assert olm.objective(network).loss() == olm.objective().loss()
    drift = ln.LimitingDiffusion(motor.objective(), motor.noise).drift()
    assert drift.total.norm().item() == pytest.approx(5 / 8) and circle.objective().loss() == 0


def test_pickled_monitors_work(stored):
    runner = trainer(max_steps=2, callbacks=stored["monitors"])
    runner.fit(Classifier(), loader(4, 2))
    assert {f"a/{key}" for key in INTERFACE["keys"]} <= set(runner.callback_metrics)


@pytest.fixture(params=[f"objects_v{version}.pt" for version in ("2", "2b", "3", "4", "5", "6")])
def later(request):
    return torch.load(FIXTURES / request.param, weights_only=False)


def test_a_pickled_optimizer_goes_on_with_its_penalty_and_its_schedule(later):
    model, optimizer = later["run"]
    for _ in range(2):
        released.noisy_step(model, optimizer)
    torch.testing.assert_close(model.state_dict(), later["next_state"])
    fresh = ln.NoisyOptimizer(torch.optim.SGD(model.parameters()), FLIP)
    fresh.load_state_dict(optimizer.state_dict())
    assert fresh.noise == optimizer.noise == ln.LabelNoise(flip=0.3)
    assert optimizer.penalty == ln.TracePenalty(0.1, every=2)


def test_an_optimizer_pickled_today_goes_on_with_its_run():
    run = store.penalised_run()
    copied = pickle.loads(pickle.dumps(run))
    for each in 2 * [run, copied]:
        released.noisy_step(*each)
    assert same_state(run[0], copied[0]) and run[1].slow_time == copied[1].slow_time


def test_pickled_monitors_keep_their_state_and_their_arguments(later):
    for monitor, state in zip(later["monitors"], later["monitor_states"], strict=True):
        fresh = type(monitor)()
        fresh.load_state_dict(state)
        assert repr(monitor.state_dict()) == repr(fresh.state_dict())
    trainer(max_steps=2, callbacks=list(later["monitors"])).fit(Classifier(), loader(4, 2))
    for old, new in zip(later["monitors"], store.used_monitors(), strict=True):
        assert old.state_dict()["latest"] == pytest.approx(new.state_dict()["latest"])


def test_a_distance_monitor_of_format_2_keeps_the_size_of_its_sample():
    monitor = torch.load(FIXTURES / "objects_v4.pt", weights_only=False)["sized_monitor"]
    tracker = tracked(*parts(), ln.ManifoldDistanceMonitor())
    states = {monitor.state_key: monitor.state_dict()}
    tracker.load_state_dict({"version": 1, "step": 2, "monitors": states})
    for batch in loader():
        tracker.step(batch)
    assert tracker.measure()["manifold/examples"] == 4


def test_a_pickled_loss_and_pickled_results_work(later):
    outputs, labels = blobs()
    assert later["loss"](outputs, labels) == store.squared_hinge(outputs, labels).mean()
    for name, result in released.results().items():
        assert type(later["results"][name]) is type(result) and str(later["results"][name])
    assert later["diagonal"].value.sum() == pytest.approx(later["results"]["trace"].value)
    assert [*map(type, later["errors"])] == [ln.AssumptionError, ln.PeerFailedError]


def test_a_pickled_trace_can_be_plotted_with_or_without_its_errors(later):
    assert len(later["results"]["trace"].plot(Figure().subplots()).patches) == 1


def test_pickled_analyses_are_those_of_today():
    stored = torch.load(FIXTURES / "objects_v5.pt", weights_only=False)["analyses"]
    (trace, comparison, plane), today = stored, store.analyses()
    torch.testing.assert_close(trace.by_example, today[0].by_example)
    assert comparison.difference == pytest.approx(today[1].difference, abs=0.1) and str(comparison)
    assert plane.plot(Figure().subplots()).get_xlabel() == "distance along eigenvector 1"


def test_a_state_of_format_3_goes_on_with_its_forecast():
    stored = torch.load(FIXTURES / "objects_v6.pt", weights_only=False)
    ahead, state, next_trace = stored["forecasts"]
    assert ahead.steps.tolist() == [0, 5] and ahead.plot(Figure().subplots()).lines
    trace = store.forecasting_tracker(state).measure()["forecast/trace"]
    assert trace == pytest.approx(next_trace, rel=0.03)  # each has an error of 1%


@pytest.mark.parametrize("module", STORED_CLASSES)
def test_every_class_that_a_pickle_may_name_is_found(module):
    found = importlib.import_module(f"labelnoise_torch.{module}")
    assert all(isinstance(getattr(found, name), type) for name in STORED_CLASSES[module].split())


def test_a_checkpoint_goes_on_with_its_prediction():
    monitors = ln.HessianTraceMonitor(99), ln.LimitMonitor(99)
    module, start = Classifier(momentum=0.5, seed=None), FIXTURES / "checkpoint_v1.ckpt"
    runner = watched(module, *monitors, data=loader(6, 2), start=start, max_epochs=2)
    # The first release logs these when it resumes the same checkpoint.
    assert runner.series["limit/trace"][6] == pytest.approx(4.4918, rel=1e-3)
    assert runner.series["limit/gap"][6] == pytest.approx(0.3098, rel=0.01)


def test_the_state_of_a_tracker_loads():
    state = torch.load(FIXTURES / "tracker_v1.pt", weights_only=True)
    tracker = tracked(*parts(), ln.HessianTraceMonitor(), ln.LimitMonitor())
    tracker.load_state_dict(state)
    upgraded = tracker.state_dict()
    assert (
        upgraded["step"] == state["step"]
        and upgraded["monitors"].keys() == state["monitors"].keys()
    )
    for name, old in state["monitors"].items():
        new = upgraded["monitors"][name]
        for key in old.keys() - {"version", "stretches"}:
            assert repr(new[key]) == repr(old[key])
        for now, then in zip(new.get("stretches", []), old.get("stretches", []), strict=True):
            assert {key: now[key] for key in then} == then


@pytest.mark.usefixtures("float64")
def test_a_state_of_format_2_goes_on_with_its_prediction_of_adam():
    model, data, _ = reference_problem()
    adamw = torch.optim.AdamW(model.parameters(), 0.01, (0.9, 0.99))
    options = {"data": data, "criterion": half_squared_error}
    optimizer = ln.NoisyOptimizer(adamw, ln.LabelNoise(std=1))
    tracker = tracked(model, optimizer, ln.LimitMonitor(20), **options)
    tracker.load_state_dict(torch.load(FIXTURES / "adam_tracker_v2.pt", weights_only=True))
    # The run that stored it measured this next. Its last value had been 4.4827.
    assert tracker.measure()["limit/root_diagonal"] == pytest.approx(4.48036, abs=2e-4)


def test_a_trajectory_of_format_2_has_its_error():
    assert ln.Trajectory.load(FIXTURES / "trajectory_v2.pt").stderr.tolist() == [0, 0.25]


def test_a_noise_among_the_hyperparameters_loads():
    with torch.serialization.safe_globals([ln.LabelNoise]):
        module = released.Configured.load_from_checkpoint(FIXTURES / "hyperparameters_v1.ckpt")
    assert module.noise == FLIP
