"""The defaults follow the planned run. The clock here is a stand-in, so no time is judged."""

from types import SimpleNamespace

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import labelnoise_torch as ln
from labelnoise_torch.monitors import schedule
from labelnoise_torch.monitors.monitor import Monitor

from ..spy import Spy
from ..training import Classifier, blobs, loader
from ..watching import rows_seen, watched


def costly(planned, **options):
    """How many examples a network of a million weights is measured on."""
    net, seen = nn.Sequential(nn.Linear(4, 1000), nn.Linear(1000, 1000), nn.Linear(1000, 3)), Spy()

    def loss_fn(net, batch):
        seen(batch[0])
        return F.cross_entropy(net(batch[0]), batch[1])

    monitors = [ln.HessianTraceMonitor(10**9, **options)]
    tracker = ln.Tracker(net, monitors, loss_fn=loss_fn, steps=planned)
    for batch in zip(*(each.split(32) for each in blobs(640)), strict=True):
        tracker.step(batch)
    seen.items.clear()
    tracker.measure()
    return len(torch.cat(seen.items).unique(dim=0))


def test_the_default_sample_grows_with_the_planned_run():
    assert costly(100) < costly(30_000) < costly(10**6) == costly(100, examples=512) == 512


def test_a_trial_run_of_a_tiny_model_keeps_all_its_small_batches():
    module, data = Classifier(middle=lambda: nn.BatchNorm1d(12)), loader(96)
    assert len(rows_seen(module, data, length={"max_epochs": 1}, probes=1)) == 96


def test_monitors_share_their_sample_and_their_trials():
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


@pytest.mark.parametrize("is_planned", [True, False])
@pytest.mark.parametrize("costs", [(0.01, 2, 0.1), (0.3, 1.5, 1.2), (0.75, 0.8, 1)])
def test_all_monitors_together_keep_to_their_share(costs, is_planned, monkeypatch):
    clock, points = SimpleNamespace(now=0.0), []
    monkeypatch.setattr(schedule, "time", SimpleNamespace(perf_counter=lambda: clock.now))
    monitors = [ln.HessianTraceMonitor(), ln.ManifoldDistanceMonitor(), ln.SpectrumMonitor()]

    def take(monitor, occasion):
        clock.now += costs[monitors.index(monitor)]
        points.append((monitor, occasion.step))

    monkeypatch.setattr(Monitor, "_take", take)
    steps = 600 if is_planned else None
    net = nn.Linear(4, 3)
    tracker = ln.Tracker(net, monitors, data=blobs(), criterion=F.cross_entropy, steps=steps)
    for _ in range(600):
        clock.now += 0.18
        tracker.step()
    tracker.measure()
    assert 0.05 < sum(monitor.seconds for monitor in monitors) / clock.now <= 0.12
    traced = torch.tensor([step for monitor, step in points if monitor is monitors[0]])
    assert len(traced) >= 10 and traced.diff().max() <= (120 if is_planned else 400)
