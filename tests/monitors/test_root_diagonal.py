"""``curvature/root_diagonal`` is ``Σ √Gᵢᵢ``, within its error."""

import copy
import logging

import pytest
import torch
import torch.nn.functional as F
from lightning.pytorch.callbacks import EarlyStopping

import labelnoise_torch as ln

from ..curvature.dense import dense_gauss_newton, language_model, of_cross_entropy
from ..curvature.zoo import cross_entropy
from ..loops import tracked, train
from ..reference import mlp
from ..spy import Spy
from ..training import blobs, loader
from ..watching import SMOOTHING, TRACE, Copies, watched
from .small import Classifier, parts

ROOT, ERROR = "curvature/root_diagonal", "curvature/root_diagonal_stderr"


def true_sum(model, batch, **options):
    return of_cross_entropy(model, batch, **options).diagonal().clamp_min(0).sqrt().sum().item()


def logged(model, data, runs, probes=4, **loss):
    """The values and their errors at so many steps, each of which has probes of its own."""
    tracker = ln.Tracker(model, [ln.HessianTraceMonitor(1, probes=probes)], data=data, **loss)
    points = [tracker.step() for _ in range(runs)]
    return torch.tensor([(point[ROOT], point[ERROR]) for point in points]).T


@pytest.mark.usefixtures("float64")
def test_four_probes_of_one_example_are_unbiased_and_covered():
    """Each entry is the mean of four squared normals, whose root is 6% too low."""
    model, x, y = mlp(2, 60, 100), torch.randn(1, 2), torch.randn(1, 100)
    model[2].requires_grad_(False)
    dense = dense_gauss_newton(model, model(x), lambda z: F.mse_loss(z, y))
    values, errors = logged(model, (x, y), 80, criterion=F.mse_loss) / dense.diagonal().sqrt().sum()
    assert abs(values.mean() - 1) < 0.025
    assert ((values - 1).abs() <= 2 * errors).double().mean() > 0.92
    assert errors.mean() < 2.5 * values.std()


@pytest.mark.usefixtures("float64")
def test_a_language_model_with_a_tied_table():
    model, batch = language_model()
    values, errors = logged(model, batch, 10, loss_fn=cross_entropy) / true_sum(model, batch)
    assert ((values - 1).abs() <= 2 * errors).sum() >= 9 and errors.mean() < 0.15


@pytest.mark.usefixtures("float64")
def test_batches_are_added_before_the_root():
    model, x, y = mlp(4, 6, 3), torch.randn(9, 4), torch.randint(3, (9,))
    model.insert(1, torch.nn.InstanceNorm1d(1, affine=True))  # which has no per-example rule
    model.insert(1, torch.nn.Unflatten(1, (1, 6)))
    model.insert(3, torch.nn.Flatten())
    # The short batch has few enough directions to be enumerated, and the long one is sampled.
    batches = [(x[:7], y[:7]), (x[7:], y[7:])]
    values, errors = logged(model, batches, 6, probes=8, loss_fn=cross_entropy)
    assert (errors > 0).all()
    assert values.mean().item() == pytest.approx(true_sum(model, (x, y)), rel=0.03)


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
    assert TRACE in (series := run(monitor)) and ROOT not in series
    with pytest.raises(RuntimeError, match="which is not available"):
        watched(Classifier(), monitor, EarlyStopping(ROOT), data=loader(4), max_epochs=1)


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
def test_running_out_of_memory_keeps_the_trace(caplog):
    def measure(root_diagonal, room):
        calls = Spy()

        def criterion(z, y):
            calls(z.shape)
            if len(calls.items) > room:
                raise torch.OutOfMemoryError("CUDA out of memory")
            return F.cross_entropy(z, y)

        monitor = ln.HessianTraceMonitor(probes=4, root_diagonal=root_diagonal)
        tracker = ln.Tracker(parts()[0], [monitor], data=blobs(), criterion=criterion)
        return tracker.measure(), len(calls.items)

    alone, calls = measure(False, room=1000)
    found, _ = measure(True, room=calls)
    (notice,) = notices(caplog)
    assert "out of memory" in notice and found == alone and TRACE in found


@pytest.mark.filterwarnings("error")
def test_terms_that_are_left_out_bring_one_notice(caplog):
    series = run(criterion=lambda z, y: F.cross_entropy(z, y) + z.square().mean())
    (notice,) = notices(caplog)
    assert "leaves out" in notice and ROOT in series


def test_the_error_of_the_sample_is_logged_if_there_is_one():
    def measure(criterion):
        return ln.Tracker(net, [ln.HessianTraceMonitor()], data=data, criterion=criterion).measure()

    net, data = torch.nn.Linear(1, 1, bias=False), (torch.arange(1.0, 9)[:, None], torch.ones(8, 1))
    objective = ln.Objective(net, data, criterion=F.mse_loss)
    error = measure(F.mse_loss)["curvature/trace_sample_stderr"]
    assert error == pytest.approx(ln.hessian_trace(objective).sample_stderr)
    by_hand = measure(lambda z, y: (z - y).square().mean())
    assert TRACE in by_hand and "curvature/trace_sample_stderr" not in by_hand
