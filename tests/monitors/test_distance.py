"""``manifold/distance`` has converged, on one sample for the whole run, or it is not logged."""

import logging
import warnings

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

import labelnoise_torch as ln

from ..language import language_trainer
from ..loops import tracked
from ..spy import Spy
from ..training import loader
from ..watching import watched
from .small import Classifier

DISTANCE, EXAMPLES = "manifold/distance", "manifold/examples"


def least_squares(count):
    generator = torch.Generator().manual_seed(0)
    model = nn.Linear(200, 1, bias=False)
    nn.init.zeros_(model.weight)
    return model, *(torch.randn(count, size, generator=generator) for size in (200, 1))


def run(clock, cost, steps=400, seed=0, state=None):
    """Returns the tracker, and the true distance on the sample that it descended on last."""

    def loss_fn(model, batch):
        seen(batch)
        return F.mse_loss(clock.charged(model(batch[0]), cost * len(batch[0])), batch[1])

    (model, x, y), seen = least_squares(800), Spy()
    options = {"criterion": None, "loss_fn": loss_fn, "steps": steps}
    tracker = tracked(model, None, ln.ManifoldDistanceMonitor(), **options)
    if state:
        tracker.load_state_dict(state)
    order = torch.randperm(800, generator=torch.Generator().manual_seed(seed))
    for step in range(steps - (state["step"] if state else 0)):
        clock.now += 0.05
        rows = order.split(16)[step % 50]
        tracker.step((x[rows], y[rows]))
    tracker.measure()
    inputs, targets = seen.items[-1]
    return tracker, (torch.linalg.pinv(inputs) @ targets).norm().item(), len(inputs)


def test_the_sample_is_as_large_as_lets_the_descent_arrive_and_is_kept(clock):
    sizes = []
    for cost in (1e-5, 4e-3):
        tracker, truth, size = run(clock, cost)
        distances = list(tracker.series[DISTANCE].values())
        assert len(distances) >= 3 and distances == pytest.approx(
            [truth] * len(distances), rel=0.02
        )
        assert set(tracker.series[EXAMPLES].values()) == {size}
        sizes.append(size)
    assert sizes[0] == 128 > sizes[1] >= 8


def test_another_order_of_the_data_gives_the_same_sample(clock):
    assert run(clock, 1e-5, seed=1)[1] == pytest.approx(run(clock, 1e-5)[1], rel=1e-4)


def test_a_resume_keeps_the_size_of_the_sample(clock):
    first, _, size = run(clock, 4e-3)
    resumed = run(clock, 1e-5, steps=800, state=first.state_dict())[0]
    assert size < 128 and set(resumed.series[EXAMPLES].values()) == {size}


def test_a_descent_that_is_cut_short_logs_no_distance(caplog):
    runner = watched(Classifier(), ln.ManifoldDistanceMonitor(2, max_iterations=2))
    assert not runner.series[DISTANCE] and len(runner.series["manifold/excess_loss"]) == 4
    assert set(runner.series["manifold/distance_converged"].values()) == {0}
    (line,) = [each for each in caplog.messages if DISTANCE in each]
    assert "max_iterations=" in line


def test_data_of_the_users_is_never_swapped_for_a_part_of_it(clock, caplog):
    def loss_fn(model, batch):
        return F.mse_loss(clock.charged(model(batch[0]), 0.02 * len(batch[0])), batch[1])

    model, x, y = least_squares(100)
    tracker = ln.Tracker(model, [ln.ManifoldDistanceMonitor()], data=(x, y), loss_fn=loss_fn)
    with caplog.at_level(logging.WARNING, "labelnoise_torch"):
        found = tracker.measure()
    assert DISTANCE not in found and "100 examples are too many" in caplog.text


def test_under_batch_norm_the_sample_may_be_a_part_of_a_batch(clock):
    def loss_fn(model, batch):
        return F.mse_loss(clock.charged(model(batch[0]), 3e-4 * len(batch[0])), batch[1])

    model = nn.Sequential(nn.Linear(200, 8), nn.BatchNorm1d(8), nn.Linear(8, 1))
    _, x, y = least_squares(1024)
    tracker = ln.Tracker(model, [ln.ManifoldDistanceMonitor()], loss_fn=loss_fn, steps=8)
    for batch in [*DataLoader(TensorDataset(x, y), 256)] * 2:
        tracker.step(batch)
    found = tracker.measure()
    assert found[DISTANCE] > 0 and found[EXAMPLES] < 256


def in_lightning(monitor, _):
    return watched(Classifier("bare"), monitor).said


def in_a_loop(monitor, _):
    tracker = ln.Tracker(Classifier().net, [monitor], criterion=F.cross_entropy)
    for batch in loader():
        tracker.step(batch)


def in_transformers(monitor, folder):
    pytest.importorskip("peft")
    ln.attach(trainer := language_trainer(folder), monitors=[monitor])
    trainer.train()


@pytest.mark.parametrize(
    ("train", "advice"),
    [
        (in_lightning, "configure_optimizers"),
        (in_a_loop, "Tracker"),
        (in_transformers, "TrainingArguments"),
    ],
)
def test_plain_cross_entropy_has_no_distance_and_the_advice_fits(train, advice, tmp_path):
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        said = train(ln.ManifoldDistanceMonitor(2), tmp_path) or []
    (message,) = said + [str(each.message) for each in caught if "Monitor" in str(each.message)]
    assert "no finite minimiser" in message and advice in message and "objective" not in message
