"""The defaults follow the planned run. The clock here is a stand-in, so no time is judged."""

import time

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import labelnoise_torch as ln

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

    monitors = [ln.HessianTraceMonitor(10**9, probes=1, root_diagonal=False, **options)]
    tracker = ln.Tracker(net, monitors, loss_fn=loss_fn, steps=planned)
    for batch in zip(*(each.split(32) for each in blobs(640)), strict=True):
        tracker.step(batch)
    seen.items.clear()
    tracker.measure()
    return len(torch.cat(seen.items).unique(dim=0))


def test_the_default_sample_grows_with_the_planned_run():
    assert costly(100) < costly(30_000) < costly(10**6) == costly(100, examples=512) == 512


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


class Clock(Spy):
    """Its ``items`` are the points so far, each as its monitor's number and its step."""

    now, step = 0.0, 0

    def loss_costing(self, monitor, seconds):
        def charge(_):
            if (monitor, self.step) not in self.items:
                self((monitor, self.step))
                self.now += seconds

        def loss_fn(net, batch):
            (outputs := net(batch[0])).register_hook(charge)
            return F.mse_loss(outputs, batch[1])

        return loss_fn


Clock.__module__ = Spy.__module__


@pytest.mark.parametrize("is_planned", [True, False])
@pytest.mark.parametrize("costs", [(0.01, 2, 0.1), (0.3, 1.5, 1.2), (0.75, 0.8, 1)])
def test_all_monitors_together_keep_to_their_share(costs, is_planned, monkeypatch):
    clock = Clock()
    monkeypatch.setattr(time, "perf_counter", lambda: clock.now)
    losses = [clock.loss_costing(*each) for each in enumerate(costs)]
    monitors = [
        ln.HessianTraceMonitor(loss_fn=losses[0], root_diagonal=False),
        ln.ManifoldDistanceMonitor(loss_fn=losses[1], max_iterations=1),
        ln.SpectrumMonitor(loss_fn=losses[2]),
    ]
    steps = 600 if is_planned else None
    data = torch.ones(1, 1), torch.ones(1, 1)
    tracker = ln.Tracker(nn.Linear(1, 1), monitors, data=data, steps=steps)
    for clock.step in range(1, 601):
        clock.now += 0.18
        tracker.step()
    tracker.measure()
    assert 0.05 < sum(monitor.seconds for monitor in monitors) / clock.now <= 0.12
    traced = torch.tensor([step for monitor, step in clock.items if monitor == 0])
    assert len(traced) >= 10 and traced.diff().max() <= (120 if is_planned else 400)
