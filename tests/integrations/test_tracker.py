"""The monitors in a loop of the user's own."""

import copy
import gc
import io

import lightning as L
import pytest
import torch
import torch.nn.functional as F
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator
from torch import nn
from torch.utils.tensorboard import SummaryWriter

import labelnoise_torch as ln

from .. import training
from ..loops import tracked, train
from ..monitors.small import WIDTH, exact, parts, rough
from ..training import blobs, loader, same_state
from ..watching import TRACE, charts_of, true_trace, watched

pytestmark = pytest.mark.filterwarnings("error:.*Monitor. ")


def epochs(count, **options):
    return [batch for _ in range(count) for batch in loader(**options)]


def test_it_logs_the_trained_loss_and_changes_nothing():
    def middle():
        return nn.Sequential(nn.BatchNorm1d(WIDTH), nn.Dropout())

    train(*(plain := parts(middle)), epochs(3, batch_size=12))
    net, optimizer = parts(middle)
    start = copy.deepcopy(net)
    tracker = tracked(net, optimizer, exact(4), ln.SpectrumMonitor(5))
    returned = train(net, optimizer, epochs(3, batch_size=12), tracker)
    net.eval()
    last = tracker.measure()
    assert same_state(plain[0], net) and not net.training
    assert [TRACE in each for each in returned] == [False, False, False, True, False, False]
    net[1][1].p = start[1][1].p = 0
    assert last[TRACE] == true_trace(net, batch_size=12)
    assert list(tracker.series[TRACE]) == [0, 4, 6]
    assert tracker.series[TRACE][0] == true_trace(start, batch_size=12)


def test_shuffled_epochs_count_each_example_once():
    net, optimizer = parts()
    tracker = tracked(net, optimizer, exact(99))
    train(net, optimizer, epochs(2, shuffle=True)[:9], tracker)
    assert tracker.measure()[TRACE] == true_trace(net)


def test_the_first_point_has_the_weights_that_training_starts_from():
    net, optimizer = parts()
    tracker = tracked(net, optimizer, exact(99), data=blobs())
    net[0].weight.data.mul_(2)
    start = copy.deepcopy(net)
    train(net, optimizer, epochs(1), tracker)
    assert tracker.series[TRACE] == {0: true_trace(start)}


def test_measure_sees_weights_that_changed_without_a_step():
    net, optimizer = parts()
    tracker = tracked(net, optimizer, exact(), data=list(blobs()))
    assert tracker.measure()[TRACE] == true_trace(net)
    net[0].weight.data.mul_(2)
    assert tracker.measure()[TRACE] == true_trace(net)


def test_a_summary_writer_gets_the_dashboard(tmp_path):
    net = parts()[0]
    optimizer = ln.NoisyOptimizer(torch.optim.AdamW(net.parameters()), None)
    monitors = ln.SpectrumMonitor(6), rough(6)
    with SummaryWriter(tmp_path) as writer:
        train(net, optimizer, epochs(1), tracked(net, optimizer, *monitors, writer=writer))
        events = EventAccumulator(str(tmp_path)).Reload()
    assert [event.step for event in events.Scalars(TRACE)] == [0, 6]
    assert next(iter((charts := charts_of(events)).values())) == [TRACE]
    assert len(charts) == 7 and "Examples behind the trace" in charts
    assert events.Scalars("curvature/preconditioned_limit")[0].value == pytest.approx(
        38_000, rel=1e-4
    )


def test_it_resumes():
    net, optimizer = parts()
    train(net, optimizer, epochs(1), first := tracked(net, optimizer, exact(3)))
    torch.save(first.state_dict(), file := io.BytesIO())
    second = tracked(net, optimizer, exact(3), data=loader())
    second.load_state_dict(torch.load(io.BytesIO(file.getvalue()), weights_only=True))
    train(net, optimizer, epochs(1)[:3], second)
    assert second.series[TRACE] == {9: true_trace(net)}


def test_under_fabric():
    fabric, (net, optimizer) = L.Fabric(accelerator="cpu", precision="bf16-mixed"), parts()
    model, wrapped = fabric.setup(net, optimizer)
    returned = train(model, wrapped, epochs(1), tracked(model, wrapped, exact(6)), fabric.backward)
    assert returned[-1][TRACE] == true_trace(net)


def test_under_accelerate_with_accumulation():
    accelerate = pytest.importorskip("accelerate")
    accelerator = accelerate.Accelerator(cpu=True, gradient_accumulation_steps=2)
    net, noisy = parts()
    model, optimizer, data = accelerator.prepare(net, noisy, loader())
    tracker = tracked(model, optimizer, exact(3))
    for x, y in data:
        with accelerator.accumulate(model), noisy.noisy():
            accelerator.backward(F.cross_entropy(model(x), y))
            optimizer.step()
            optimizer.zero_grad()
        tracker.step((x, y))
    assert list(tracker.series[TRACE]) == [0, 3] and tracker.series[TRACE][3] == true_trace(net)


def test_the_prediction_counts_accumulated_batches_as_lightning_does():
    module, data = training.Classifier(), loader(4, 2)
    runner = watched(module, ln.LimitMonitor(99), data=data, accumulate_grad_batches=2)
    net = training.Classifier().net
    optimizer = ln.NoisyOptimizer(torch.optim.SGD(net.parameters(), 0.1), module.noise, seed=0)
    tracker = tracked(net, optimizer, ln.LimitMonitor(99), data=data)
    for _ in range(6):
        optimizer.zero_grad()
        for x, y in data:
            with optimizer.noisy():
                (F.cross_entropy(net(x), y) / 2).backward()
        optimizer.step()
        tracker.step((x, y))
    assert tracker.measure()["limit/trace"] == pytest.approx(runner.series["limit/trace"][6])


def test_its_hooks_go_with_it():
    net, optimizer = parts()
    tracked(net, optimizer, ln.LimitMonitor())
    gc.collect()
    assert not optimizer._optimizer_step_pre_hooks
    assert not net[0].weight._post_accumulate_grad_hooks


@pytest.mark.parametrize(
    ("use", "words"),
    [
        (lambda net: ln.Tracker(net, [exact()]), "criterion"),
        (lambda net: tracked(net, None, ln.HessianTraceMonitor), "must be a list"),
        (lambda net: tracked(net, None, exact(), exact()), "prefix="),
        (lambda net: tracked(net, None, exact(), writer="logs"), "SummaryWriter"),
        (lambda net: tracked(net, None, exact()).step(), r"step\(batch\)"),
        (lambda net: tracked(net, None, exact()).measure(), "data="),
        (lambda net: copy.deepcopy(tracked(net, None, exact())), "state_dict"),
        (lambda net: tracked(net, None, exact()).load_state_dict({"version": 2}), "Upgrade"),
        (lambda net: tracked(net, None, exact()).load_state_dict(net.state_dict()), "no state"),
    ],
)
def test_bad_input_is_refused_early(use, words):
    with pytest.raises((TypeError, ValueError), match=words):
        use(parts()[0])
