"""The defaults follow the planned run. The clock here is a stand-in, so no time is judged."""

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import labelnoise_torch as ln

from ..loops import tracked
from ..spy import Spy
from ..training import blobs, loader
from ..watching import rows_seen, watched
from .small import WIDTH, Classifier


def costly(planned, **options):
    """How many examples a network of a million weights is measured on."""
    net, seen = nn.Sequential(nn.Linear(4, 1000), nn.Linear(1000, 1000), nn.Linear(1000, 3)), Spy()

    def loss_fn(net, batch):
        seen(batch[0])
        return F.cross_entropy(net(batch[0]), batch[1])

    monitors = [ln.SpectrumMonitor(10**9, rtol=0.9, density=False, **options)]
    tracker = ln.Tracker(net, monitors, loss_fn=loss_fn, steps=planned)
    for batch in zip(*(each.split(32) for each in blobs(1280)), strict=True):
        tracker.step(batch)
    seen.items.clear()
    tracker.measure()
    return max(map(len, seen.items))


def test_a_fixed_sample_grows_with_the_planned_run():
    assert costly(100) < costly(10**6) == costly(100, examples=512) == 512


def test_a_short_run_of_a_tiny_model_keeps_all_its_small_batches():
    module, data = Classifier(middle=lambda: nn.BatchNorm1d(WIDTH)), loader(96)
    assert (
        len(rows_seen(module, data, length={"max_epochs": 1}, probes=1, root_diagonal=False)) == 96
    )


def test_monitors_share_their_sample_and_their_checks():
    def evaluations(count):
        calls = Spy()

        def loss_fn(module, batch):
            calls(len(batch[0]))
            return F.cross_entropy(module.net(batch[0]), batch[1])

        # With more probes, hard examples would get a batch of their own.
        options = {"loss_fn": loss_fn, "probes": 4}
        monitors = [ln.HessianTraceMonitor(9, prefix=p, **options) for p in "abc"[:count]]
        watched(Classifier(), *monitors)
        return len(calls.items)

    # Each further monitor evaluates the merged sample at each of its two points: once for the
    # trace, and once for the root diagonal.
    assert evaluations(3) == evaluations(1) + 2 * 2 * 2


def monitored_run(clock, step_seconds, steps, is_planned=True):
    """A gradient of 16 examples takes as long as a step. Returns the tracker, and the seconds that
    the monitors took."""

    def loss_fn(net, batch):
        seconds = step_seconds * len(batch[0]) / 16
        return F.mse_loss(clock.charged(net(batch[0]), seconds / 3, 2 * seconds / 3), batch[1])

    net = nn.Sequential(nn.BatchNorm1d(4, affine=False), nn.Linear(4, 8), nn.Linear(8, 1))
    batches = [(torch.randn(16, 4), torch.randn(16, 1)) for _ in range(150)]
    monitors = ln.HessianTraceMonitor(), ln.ManifoldDistanceMonitor(), ln.SpectrumMonitor()
    options = {"criterion": None, "loss_fn": loss_fn, "steps": steps if is_planned else None}
    tracker = tracked(net, None, *monitors, **options)
    for step in range(steps):
        clock.now += step_seconds
        tracker.step(batches[step % 150])
    if is_planned:
        tracker.measure()
    seconds = clock.now - steps * step_seconds
    assert seconds == pytest.approx(sum(monitor.seconds for monitor in monitors), abs=0.01)
    return tracker, seconds


@pytest.mark.parametrize("is_planned", [True, False])
@pytest.mark.parametrize(("step_seconds", "steps"), [(5, 4), (0.7, 24), (0.7, 300), (0.2, 1500)])
def test_all_monitors_together_keep_to_the_budget(clock, step_seconds, steps, is_planned):
    _, seconds = monitored_run(clock, step_seconds, steps, is_planned)
    assert seconds <= max(0.12 * clock.now, 10)


def test_a_longer_run_gets_more_points_and_smaller_errors(clock, caplog):
    def errors(steps, step_seconds=0.5):
        clock.now, series = 0.0, monitored_run(clock, step_seconds, steps)[0].series
        return series, torch.tensor([*series["curvature/trace_stderr"].values()])

    assert not len(errors(8, 5)[1]) and "A point would take about" in caplog.text
    (_, few), (series, many) = errors(300), errors(3000)
    assert 1 <= len(few) < 5 <= len(many) and many.median() < 0.6 * few.median()
    steps = torch.tensor([*series["curvature/trace"]])
    assert steps[0] == 0 and steps[-1] == 3000 and steps.diff().max() <= 1150
