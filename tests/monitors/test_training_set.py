"""The logged trace is that of the whole training set, within its logged error."""

import copy
import gc
import logging

import lightning as L
import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.data import DataLoader, Dataset, TensorDataset

import labelnoise_torch as ln

from ..curvature.dense import language_model
from ..curvature.layers import diagonal_blocks
from ..reference import dense_hessian, mlp
from ..spy import Spy
from ..watching import TRACE, watched

ERROR, EXAMPLES = "curvature/trace_stderr", "curvature/examples"
RELATIVE = "curvature/relative_trace"


def heavy(count, spread=0.5):
    """Inputs of uneven size. For ``Line``, the trace is twice their mean squared length."""
    generator = torch.Generator().manual_seed(3)
    sizes = torch.randn(count, 1, generator=generator).mul(spread).exp()
    return sizes * torch.randn(count, 4, generator=generator), torch.zeros(count, 1)


def trace_of(x):
    return 2 * x.square().sum(1).mean().item()


class Line(L.LightningModule):
    def __init__(self):
        super().__init__()
        self.net = nn.Linear(4, 1, bias=False)

    def training_step(self, batch, batch_idx):
        return F.mse_loss(self.net(batch[0]), batch[1])

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), lr=0.001)


def plain(every=None, **options):
    return ln.HessianTraceMonitor(every, root_diagonal=False, **options)


def points(model, data, loss_fn, count, **options):
    """A table of so many independent points on fixed weights, by key."""
    tracker = ln.Tracker(model, [plain(1, **options)], data=data, loss_fn=loss_fn)
    found = [tracker.step() for _ in range(count)]
    return {key: torch.tensor([each[key] for each in found]) for key in found[0]}


def assert_honest(found, truth, largest_error, key=TRACE):
    values, errors = found[key], found[f"{key}_stderr"]
    assert ((values - truth).abs() <= 2 * errors).double().mean() >= 0.85
    assert abs(values.mean() - truth) < 3 * errors.mean() / len(values) ** 0.5
    assert errors.mean() < 1.7 * (values - truth).square().mean().sqrt()
    assert errors.median() < largest_error * truth


def confident_classifier(count=16_384):
    """Most examples are far from the boundary, so a few hold the trace. Returns it by layer."""
    model = nn.Sequential(nn.Linear(4, 8, bias=False), nn.Linear(8, 2, bias=False))
    x = torch.randn(count, 4)
    with torch.no_grad():
        model[1].weight *= 150
        hidden, chances = model[0](x), model(x).softmax(1)
    curvature, across = chances.prod(1), (model[1].weight[0] - model[1].weight[1]).square().sum()
    layers = [across * x.square().sum(1), 2 * hidden.square().sum(1)]
    batches = list(zip(x.split(512), chances.argmax(1).split(512), strict=True))
    return model, batches, [(curvature * each).mean().item() for each in layers]


def test_a_forward_pass_finds_the_hard_examples_where_it_is_cheap(clock):
    def costing(forward, backward):
        def loss_fn(model, batch):
            seconds = forward * len(batch[0]), backward * len(batch[0])
            return F.cross_entropy(clock.charged(model(batch[0]), *seconds), batch[1])

        return points(model, batches, loss_fn, 20, rtol=0)

    model, batches, layers = confident_classifier()
    scored, even = costing(2e-6, 2e-5), costing(1e-5, 0)
    assert_honest(scored, sum(layers), 0.03)
    objective = ln.Objective(model, batches, criterion=F.cross_entropy)
    relative = ln.hessian_trace(objective, rtol=0, probes=4, scale="weights")
    assert_honest(scored, relative.value, 0.05, RELATIVE)
    assert scored[EXAMPLES].max() < 8192 < even[EXAMPLES].min()
    for name, share in zip("01", layers, strict=True):
        assert scored[f"curvature_by_layer/{name}"].mean() == pytest.approx(share, rel=0.03)


def test_a_model_that_reorders_its_batch_is_not_weighted_by_the_wrong_examples(clock):
    def loss_fn(model, batch):
        order, rows = batch[0][:, 0].argsort(), len(batch[0])
        outputs = clock.charged(model(batch[0][order]), 2e-6 * rows, 2e-5 * rows)
        return F.cross_entropy(outputs, batch[1][order])

    model, batches, layers = confident_classifier()
    assert_honest(points(model, batches, loss_fn, 20), sum(layers), 0.15)


def briefly_trained(model, batches, loss_fn):
    """At the start, the two parts of the trace nearly cancel."""
    optimizer = torch.optim.Adam([p for p in model.parameters() if p.requires_grad], 0.03)
    for batch in batches:
        optimizer.zero_grad()
        loss_fn(model, batch).backward()
        optimizer.step()


def test_batch_norm_is_surveyed_by_whole_batches(clock):
    def loss_fn(model, batch):
        return F.cross_entropy(clock.charged(model(batch[0]), 0.03), batch[1])

    model = nn.Sequential(
        *(nn.Conv1d(1, 2, 1), nn.BatchNorm1d(2), nn.Tanh(), nn.Conv1d(2, 3, 1), nn.Tanh()),
        *(nn.AdaptiveAvgPool1d(1), nn.Flatten(), nn.Linear(3, 2)),
    ).double()
    y = torch.randint(2, (40, 16))
    x = (torch.randn(40, 16, 1, 64) + y[..., None, None] / 3).double()
    briefly_trained(model, batches := list(zip(x, y, strict=True)), loss_fn)
    twin = copy.deepcopy(model)
    hessian = dense_hessian(twin, lambda: sum(loss_fn(twin.train(), b) for b in batches) / 40)
    found = points(model, batches, loss_fn, 14)
    assert_honest(found, hessian.trace().item(), 0.15)
    assert_honest(found, diagonal_blocks(twin, hessian, "weights").sum().item(), 0.25, RELATIVE)
    assert (found[EXAMPLES] % 16 == 0).all() and found[EXAMPLES].min() < 640


@pytest.mark.usefixtures("float64")
def test_texts_weigh_by_their_tokens(clock):
    """The vocabulary is large enough for the probes to go forwards, and the padding varies."""

    def loss_fn(model, batch):
        logits = clock.charged(model(batch[0]), 0.05).view(*batch[0].shape, -1)
        return F.cross_entropy(logits[:, : batch[1].shape[1]].flatten(0, 1), batch[1].flatten())

    model, _ = language_model(words=60, width=2)
    tokens = torch.randint(6, (60, 10, 1)).repeat(1, 1, 6)
    labels = tokens.masked_fill(torch.arange(6) > torch.randint(6, (60, 10, 1)), -100)
    labels[::2, :, 5] = -100
    batches = [(tokens[n], labels[n, :, : 5 + n % 2]) for n in range(60)]
    briefly_trained(model, batches, loss_fn)
    whole = tokens.flatten(0, 1), labels.flatten(0, 1)
    hessian = dense_hessian(model, lambda: loss_fn(model, whole))
    found = points(model, batches, loss_fn, 14)
    assert_honest(found, hessian.trace().item(), 0.15)
    assert_honest(found, diagonal_blocks(model, hessian, "weights").sum().item(), 0.25, RELATIVE)


@pytest.mark.long
def test_a_loss_that_sums_has_the_trace_of_a_mean_batch(clock):
    def loss_fn(model, batch):
        return F.mse_loss(clock.charged(model(batch[0]), 0.025), batch[1], reduction="sum")

    x, y = heavy(4000)
    batches = list(zip(x.split(20), y.split(20), strict=True))
    assert_honest(points(Line().net, batches, loss_fn, 14), 20 * trace_of(x), 0.1)


@pytest.mark.long
def test_sorted_batches_are_not_taken_for_independent_examples(clock):
    def loss_fn(model, batch):  # the text keeps batches from being cut
        return F.mse_loss(clock.charged(model(batch[0]), 0.025), batch[1])

    x, y = heavy(4000, spread=0.2)
    x = x[x.norm(dim=1).argsort()]
    batches = [(*pair, str(n)) for n, pair in enumerate(zip(x.split(20), y.split(20), strict=True))]
    assert_honest(points(Line().net, batches, loss_fn, 14), trace_of(x), 0.15)


def sorted_loader(count, size=64):
    x, y = heavy(count)
    x = x[x.norm(dim=1).argsort()]
    return x, DataLoader(TensorDataset(x, y), size)


def assert_within(runner, truth, steps, largest_error=0.06):
    for step in steps:
        value, error = runner.series[TRACE][step], runner.series[ERROR][step]
        assert abs(value - truth) <= 3 * error + 1e-5 * truth and error < largest_error * truth


def test_until_sorted_data_has_come_round_the_trace_is_that_of_what_was_seen():
    x, data = sorted_loader(2048)
    runner = watched(Line(), plain(16), data=data, max_epochs=2)
    assert_within(runner, trace_of(x[:1024]), [16], 0.2)
    assert_within(runner, trace_of(x), [32, 48, 64])


def test_a_resume_within_sorted_data_waits_for_all_of_it(tmp_path):
    x, data = sorted_loader(2048)
    watched(Line(), data=data, max_steps=40).save_checkpoint(tmp_path / "run.ckpt")
    runner = watched(Line(), plain(16), data=data, start=tmp_path / "run.ckpt", max_steps=130)
    assert len(runner.series[TRACE]) >= 7
    assert_within(runner, trace_of(x), runner.series[TRACE])


@pytest.mark.parametrize("is_same", [True, False])
def test_a_reloaded_loader_of_sorted_data(is_same):
    class Reloading(Line):
        def train_dataloader(self):
            new = TensorDataset((1 + self.current_epoch) * x, x[:, :1])
            return DataLoader(data.dataset if is_same else new, 64)

    x, data = sorted_loader(2048)
    options = {"max_epochs": 3, "reload_dataloaders_every_n_epochs": 1}
    runner = watched(Reloading(), plain(8), data=False, **options)
    assert_within(runner, trace_of(x if is_same else 3 * x), [72, 80, 96])


def test_more_data_than_is_held_is_drawn_evenly():
    x, data = sorted_loader(60_000, 250)
    runner = watched(Line(), plain(), data=data, max_epochs=2)
    assert len(runner.series[TRACE]) >= 5
    assert_within(runner, trace_of(x), runner.series[TRACE], 0.3)


def test_a_tracker_finds_the_epoch_of_more_sorted_data_than_is_held():
    x, data = sorted_loader(40_000, 100)
    tracker, batches = ln.Tracker(Line().net, [plain(9999)], criterion=F.mse_loss), list(data)
    for batch in batches + batches[:300]:
        tracker.step(batch)
    found = tracker.measure()
    assert abs(found[TRACE] - trace_of(x)) < 2 * found[ERROR] < 0.4 * trace_of(x)


def test_augmented_data_is_not_taken_for_a_closed_set():
    class Growing(Dataset):
        drawn = 0

        def __len__(self):
            return len(x)

        def __getitems__(self, indices):
            self.drawn += len(indices)
            return [(x[n] * (1 if self.drawn <= len(x) else 2), y[n]) for n in indices]

    x, y = heavy(1024, spread=0)
    runner = watched(
        Line(), plain(9999), data=DataLoader(Growing(), 8, shuffle=True), max_epochs=12
    )
    assert runner.last > 3 * trace_of(x) and runner.series[ERROR][1536] > 0.01 * runner.last


@pytest.mark.parametrize("drop_last", [False, True])
def test_a_tracker_finds_where_a_large_epoch_ends(drop_last):
    x, y = heavy(3000)
    tracker = ln.Tracker(Line().net, [plain(9999, rtol=0)], criterion=F.mse_loss)
    for _ in range(2):
        for batch in DataLoader(TensorDataset(x, y), 32, shuffle=True, drop_last=drop_last):
            tracker.step(batch)
    found = tracker.measure()
    assert found[EXAMPLES] == (2976 if drop_last else 3000) and found[ERROR] < 0.005 * found[TRACE]
    assert abs(found[TRACE] - trace_of(x)) <= 3 * found[ERROR] + 1e-5 * found[TRACE]


def test_memory_stays_flat_at_ten_times_the_data():
    def held(steps):
        tracker = ln.Tracker(Line().net, [plain()], criterion=F.mse_loss)
        for _ in range(steps):
            tracker.step((torch.randn(255, 4), torch.zeros(255, 1)))
        gc.collect()
        return sum(
            type(each) is torch.Tensor and each.shape == (255, 4) for each in gc.get_objects()
        )

    assert 0 < held(800) <= held(80)


def test_of_large_data_of_the_users_only_an_even_part_is_read():
    class Counted(TensorDataset):
        def __getitems__(self, indices):
            reads(len(indices))
            return [self[index] for index in indices]

    x, data = sorted_loader(60_000, 100)
    reads = Spy()
    data = DataLoader(Counted(*data.dataset.tensors), 100)
    found = ln.Tracker(Line().net, [plain()], data=data, criterion=F.mse_loss).measure()
    assert sum(reads.items) < 20_000
    assert abs(found[TRACE] - trace_of(x)) < 2 * found[ERROR] < 0.5 * trace_of(x)


@pytest.mark.parametrize("examples", [None, 2000])
def test_one_huge_batch_of_the_users_is_never_run_whole(examples):
    def loss_fn(model, batch):
        assert len(batch[0]) < 5000
        return F.mse_loss(model(batch[0]), batch[1])

    x, y = heavy(50_000, spread=0.2)
    tracker = ln.Tracker(Line().net, [plain(examples=examples)], data=(x, y), loss_fn=loss_fn)
    found = tracker.measure()
    assert abs(found[TRACE] - trace_of(x)) < 3 * found[ERROR] < 0.15 * trace_of(x)


def test_a_term_for_every_fifth_batch_is_not_merged_away():
    class Periodic(Line):
        def training_step(self, batch, batch_idx):
            return super().training_step(batch, batch_idx) * (6 if batch_idx % 5 == 2 else 1)

    x, y = heavy(1000, spread=0)
    runner = watched(Periodic(), plain(99), data=DataLoader(TensorDataset(x, y), 20), max_epochs=1)
    assert_within(runner, 2 * trace_of(x), [50], 0.3)


def test_a_set_count_of_examples_has_their_error_too():
    x, data = sorted_loader(2048)
    runner = watched(Line(), plain(99, examples=800), data=data, max_epochs=1)
    assert runner.series[EXAMPLES][32] == 800 and runner.series[ERROR][32] > 0.02 * runner.last
    assert_within(runner, trace_of(x), [32])


def test_a_point_with_too_large_an_error_is_left_out_with_one_line(clock, caplog):
    """The examples' curvatures have both signs, and nearly cancel."""

    def loss_fn(model, batch):
        return (batch[1] * clock.charged(model(batch[0]), 0.05).square()).mean()

    model, batches = mlp(4, 5, 1), [(torch.randn(8, 4), torch.randn(8, 1)) for _ in range(100)]
    batches += [(x, -y) for x, y in batches]
    tracker = ln.Tracker(model, [plain(1)], data=batches, loss_fn=loss_fn)
    with caplog.at_level(logging.WARNING, "labelnoise_torch"):
        assert [tracker.step() for _ in range(2)] == [{}, {}]
    (line,) = caplog.messages
    assert "curvature/trace is left out" in line and "seconds" in line and "\n" not in line
