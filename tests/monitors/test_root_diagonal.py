"""``curvature/root_diagonal`` is ``Σ √Gᵢᵢ``, within its error."""

import copy
import logging
import math
from types import SimpleNamespace

import pytest
import torch
import torch.nn.functional as F
from labelnoise_torch.per_example.squares import ExampleSquares

import labelnoise_torch as ln
from labelnoise_torch.curvature.root_diagonal import root_diagonal
from labelnoise_torch.monitors import trace
from labelnoise_torch.objective import spec_of

from ..curvature.dense import dense_gauss_newton, language_model, of_cross_entropy
from ..curvature.zoo import cross_entropy
from ..loops import parts, tracked, train
from ..reference import mlp
from ..training import Classifier, blobs, loader
from ..watching import SMOOTHING, TRACE, Copies, watched

ROOT, ERROR = "curvature/root_diagonal", "curvature/root_diagonal_stderr"


def true_sum(model, batch, **options):
    return of_cross_entropy(model, batch, **options).diagonal().clamp_min(0).sqrt().sum().item()


def shares(objective, truth, runs):
    found = [root_diagonal(spec_of(objective), objective.point(), 4, seed) for seed in range(runs)]
    return torch.tensor([(each.value, each.stderr) for each in found]).T / truth


@pytest.mark.usefixtures("float64")
def test_four_probes_of_one_example_are_unbiased_and_covered():
    """Each entry is the mean of four squared normals, whose root is 6% too low."""
    model, x, y = mlp(2, 60, 100), torch.randn(1, 2), torch.randn(1, 100)
    model[2].requires_grad_(False)
    dense = dense_gauss_newton(model, model(x), lambda z: F.mse_loss(z, y))
    objective = ln.Objective(model, (x, y), criterion=F.mse_loss)
    values, errors = shares(objective, dense.diagonal().sqrt().sum(), 80)
    assert abs(values.mean() - 1) < 0.025
    assert ((values - 1).abs() <= 2 * errors).double().mean() > 0.92
    assert errors.mean() < 2.5 * values.std()


@pytest.mark.usefixtures("float64")
def test_a_language_model_with_a_tied_table():
    model, batch = language_model()
    objective = ln.Objective(model, batch, loss_fn=cross_entropy)
    values, errors = shares(objective, true_sum(model, batch), 10)
    assert ((values - 1).abs() <= 2 * errors).sum() >= 9 and errors.mean() < 0.15


@pytest.mark.usefixtures("float64")
def test_batches_are_added_before_the_root():
    model, x, y = mlp(4, 6, 3), torch.randn(9, 4), torch.randint(3, (9,))
    model.insert(1, torch.nn.InstanceNorm1d(1, affine=True))  # which has no per-example rule
    model.insert(1, torch.nn.Unflatten(1, (1, 6)))
    model.insert(3, torch.nn.Flatten())
    # The short batch has few enough directions to be enumerated, and the long one is sampled.
    objective = ln.Objective(model, [(x[:7], y[:7]), (x[7:], y[7:])], loss_fn=cross_entropy)
    found = [root_diagonal(spec_of(objective), objective.point(), 8, seed) for seed in range(6)]
    assert all(each.stderr > 0 for each in found)
    mean = sum(each.value for each in found) / len(found)
    assert mean == pytest.approx(true_sum(model, (x, y)), rel=0.03)


def test_a_real_run_logs_it():
    module, copies = Classifier(), Copies()
    runner = watched(module, copies, ln.HessianTraceMonitor(3, data=blobs()))
    nets, (x, y) = copies.at | {6: module.net}, blobs()
    assert not runner.said and len(runner.series[ROOT]) == 3
    for step, value in zip((0, 3, 6), runner.series[ROOT].values(), strict=True):
        net = copy.deepcopy(nets[step]).double()
        truth = true_sum(net, (x.double(), y), label_smoothing=SMOOTHING)
        assert value == pytest.approx(truth, rel=1e-4)
    assert set(runner.series[ERROR].values()) == {0}


def run(monitor=None, **options):
    net, optimizer = parts()
    tracker = tracked(net, optimizer, monitor or ln.HessianTraceMonitor(1), data=blobs(), **options)
    train(net, optimizer, list(loader())[:2], tracker)
    return tracker.series


def test_it_can_be_turned_off():
    monitor = ln.HessianTraceMonitor(1, root_diagonal=False)
    assert TRACE in (series := run(monitor)) and ROOT not in series and not monitor._logs(ROOT)


def notices(caplog):
    return [record.message for record in caplog.records if ROOT in record.message]


@pytest.mark.filterwarnings("error")
def test_without_a_gauss_newton_matrix_there_is_one_notice(caplog):
    def rooted(z, y):
        return F.cross_entropy(z, y).sqrt()

    with caplog.at_level(logging.WARNING):
        series = run(ln.HessianTraceMonitor(1, noise=None), criterion=rooted)
    (notice,) = notices(caplog)
    assert "curved function" in notice and "matrix=" not in notice
    assert len(series[TRACE]) >= 2 and ROOT not in series


@pytest.mark.filterwarnings("error")
def test_running_out_of_memory_keeps_the_trace(caplog, monkeypatch):
    def fail(self):
        raise torch.OutOfMemoryError("CUDA out of memory")

    monkeypatch.setattr(ExampleSquares, "enumerated", fail)
    series = run()
    (notice,) = notices(caplog)
    assert "out of memory" in notice and len(series[TRACE]) >= 2 and ROOT not in series


@pytest.mark.filterwarnings("error")
def test_terms_that_are_left_out_bring_one_notice(caplog):
    series = run(criterion=lambda z, y: F.cross_entropy(z, y) + z.square().mean())
    (notice,) = notices(caplog)
    assert "leaves out" in notice and ROOT in series


@pytest.mark.parametrize("error", [0.25, math.nan])
def test_the_error_of_the_sample_is_logged_if_there_is_one(error, monkeypatch):
    def with_error(*args, real=trace.trace_within):
        return SimpleNamespace(**vars(real(*args)) | {"sample_stderr": error})

    monkeypatch.setattr(trace, "trace_within", with_error)
    logged = set(run().get("curvature/trace_sample_stderr", {}).values())
    assert logged == (set() if math.isnan(error) else {error})
