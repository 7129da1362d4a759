"""The sample is what training receives, and taking it disturbs nothing."""

import itertools
import logging.handlers
import os

import lightning as L
import pytest
import torch
import torch.nn.functional as F
from hypothesis import given
from hypothesis import strategies as st
from lightning.pytorch.callbacks import ModelCheckpoint
from torch import nn
from torch.utils.data import DataLoader, Dataset, IterableDataset, TensorDataset

from ..spy import Spy
from ..training import blobs, loader, same_state
from ..watching import TRACE, Copies, rows_seen, true_trace, watched
from .small import WIDTH, Classifier, exact, rough

X, Y = blobs()


class Scaled(DataLoader):
    def __iter__(self):
        return ((x / 50, y) for x, y in super().__iter__())


class OpensItsFileOnce(Dataset):
    owner = None

    def __len__(self):
        return len(X)

    def __getitems__(self, indices):
        self.owner = self.owner or os.getpid()
        assert torch.utils.data.get_worker_info() and self.owner == os.getpid()
        return [(X[index], Y[index]) for index in indices]


class Stream(IterableDataset):
    def __iter__(self):
        return zip(X, Y, strict=True)


class Forever(IterableDataset):
    def __iter__(self):
        generator = torch.Generator().manual_seed(0)
        return ((torch.randn(4, generator=generator), n % 3) for n in itertools.count())


LOADERS = {
    "own iterator": lambda: Scaled(TensorDataset(50 * X, Y), 4),
    "lazy, in workers": lambda: DataLoader(OpensItsFileOnce(), 4, num_workers=1),
    "stream": lambda: DataLoader(Stream(), 5),
    "one-shot": lambda: itertools.cycle(list(loader())),
    "shuffled, dropping": lambda: loader(batch_size=5, shuffle=True, drop_last=True),
    "subset": lambda: loader(sampler=torch.utils.data.SubsetRandomSampler(range(24))),
}


@pytest.mark.parametrize("name", LOADERS)
def test_any_data_that_trains_is_measured_whole(name):
    runner = watched(module := Classifier(), exact(100), data=LOADERS[name](), max_steps=14)
    assert runner.last == true_trace(module.net) and not runner.said


@pytest.mark.parametrize("option", ["limit_train_batches", "overfit_batches"])
def test_only_the_examples_that_are_trained_on(option):
    runner = watched(module := Classifier(), exact(100), **{option: 2})
    assert runner.last == true_trace(module.net, (X[:8], Y[:8]))


def test_points_that_fall_due_early_wait_for_the_sample():
    runner = watched(Classifier(), exact(4), copies := Copies(), max_steps=7)
    assert list(runner.series[TRACE]) == [0, 4, 7]
    for step in (0, 4):
        assert runner.series[TRACE][step] == true_trace(copies.at[step])
    assert runner.series["noise/slow_time"][4] == pytest.approx(0.04)


class Doubling(Classifier):
    def on_train_batch_start(self, batch, batch_idx):
        batch[0].mul_(2)

    def training_step(self, batch, batch_idx):
        return super().training_step((batch[0].add_(1), batch[1]), batch_idx)


def test_a_batch_is_kept_as_the_step_receives_it():
    runner = watched(module := Doubling(), exact(100))
    assert runner.last == true_trace(module.net, (2 * X + 1, Y))


class Record:
    def __init__(self, items):
        self.x, self.y = torch.utils.data.default_collate(items)


class ChangesItsRecord(Classifier):
    def training_step(self, record, batch_idx):
        record.x = 2 * record.x
        return super().training_step((record.x, record.y), batch_idx)


def test_a_batch_may_be_any_object():
    runner = watched(module := ChangesItsRecord(), exact(100), data=loader(collate_fn=Record))
    assert runner.last == true_trace(module.net, (2 * X, Y))


def test_the_sample_follows_a_reloaded_loader():
    class Curriculum(Classifier):
        def train_dataloader(self):
            return DataLoader(TensorDataset((1 + self.current_epoch) * X, Y), 12)

    module, copies = Curriculum(), Copies()
    runner = watched(
        module, exact(3), copies, data=False, max_epochs=3, reload_dataloaders_every_n_epochs=1
    )
    assert runner.series[TRACE][3] == true_trace(copies.at[3], (2 * X, Y))
    assert runner.last == true_trace(module.net, (3 * X, Y))


@pytest.mark.parametrize(("epochs", "y"), [(2, Y.repeat(4)), (1, Y.repeat(4).sort().values)])
def test_sorted_data_is_sampled_from_all_of_an_epoch(epochs, y):
    data = DataLoader(TensorDataset(torch.arange(96.0)[:, None].expand(-1, 4) / 96, y), 4)
    seen = rows_seen(Classifier(), data, examples=16, probes=1, length={"max_epochs": epochs})
    # Its first batch serves to find the modes.
    assert 16 <= len(seen) <= 20 and seen.median() > 0.2 and seen.max() > 0.7


@pytest.mark.parametrize(
    "data",
    [lambda: DataLoader(Forever(), 4), lambda: iter(DataLoader(Forever(), 4))],
    ids=["loader", "iterator"],
)
def test_endless_data_gives_as_many_examples_as_were_asked_for(data):
    assert len(rows_seen(Classifier(), None, given=data(), examples=12, probes=1)) == 12


def test_endless_data_is_cut_off_otherwise():
    assert len(rows_seen(Classifier(), None, given=DataLoader(Forever(), 256), probes=1)) == 10_240


def test_large_data_of_the_users_is_measured_whole():
    data = DataLoader(TensorDataset(*blobs(700)), 256)
    assert len(rows_seen(Classifier(), None, given=data, probes=1)) == 700


def test_a_large_batch_is_cut_only_if_its_examples_do_not_interact():
    runner = watched(module := Classifier(), exact(9, examples=6, data=(X, Y)))
    assert runner.last == true_trace(module.net, (X[:6], Y[:6]))
    module = Classifier(middle=lambda: nn.BatchNorm1d(WIDTH))
    runner = watched(module, exact(9, examples=6), data=loader(batch_size=24))
    assert runner.last == true_trace(module.net, batch_size=24)


class Centring(Classifier):
    def __init__(self):
        super().__init__()
        self.register_buffer("mean", torch.zeros(4))
        self.generator, self.transfers = torch.Generator().manual_seed(0), 0

    def on_before_batch_transfer(self, batch, index):
        self.transfers += 1
        return batch[0] + 0.1 * torch.rand((), generator=self.generator), batch[1]

    def on_after_batch_transfer(self, batch, index):
        return batch[0] - self.mean.lerp_(batch[0].mean(0), 0.1), batch[1]


@pytest.mark.parametrize("examples", [None, 24, 600])
def test_transfer_hooks_are_not_advanced(examples):
    data = examples and loader(examples, examples // 2)
    watched(plain := Centring())
    runner = watched(module := Centring(), rough(2, data=data))
    assert same_state(plain, module) and module.transfers == 6 and len(runner.series[TRACE]) == 4


def test_a_batch_that_cannot_be_copied_warns_once():
    class Locked(Record):
        def __deepcopy__(self, memo):
            raise TypeError("holds a lock")

    data = loader(collate_fn=Locked)
    watched(plain := ChangesItsRecord(), data=data)
    runner = watched(module := ChangesItsRecord(), exact(2), data=data)
    (message,) = runner.said
    assert "holds a lock" in message and "data=" in message and same_state(plain, module)
    follows = watched(ChangesItsRecord(), exact(9, data=[Record(TensorDataset(X, Y))]), data=data)
    assert follows.series[TRACE] and not follows.said


def test_a_checkpoint_holds_no_data_and_a_resumed_run_finds_it_all_again(tmp_path):
    watched(Classifier(), exact(100), max_steps=2).save_checkpoint(tmp_path / "run.ckpt")
    stored = torch.load(tmp_path / "run.ckpt", weights_only=True)["callbacks"]
    assert "tensor" not in repr(stored)
    module, data = Classifier(), loader(shuffle=True)
    runner = watched(module, exact(100), data=data, start=tmp_path / "run.ckpt", max_steps=13)
    assert runner.last == true_trace(module.net)


class Line(L.LightningModule):
    """Each example adds twice the square of its row's sum to the trace."""

    def __init__(self):
        super().__init__()
        self.slope = nn.Parameter(torch.ones(()))

    def training_step(self, batch, batch_idx):
        return F.mse_loss(self.slope * batch.sum(1), torch.zeros(len(batch)))

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), lr=0)


def trace_of_line(x):
    return pytest.approx(2 * x.square().mean().item(), rel=1e-5)


def test_padding_does_not_make_an_old_example_new(tmp_path):
    def padded(rows):
        calls(rows)
        return F.pad(torch.stack(rows), (0, len(calls.items)))

    calls, x = Spy(), torch.arange(6.0)[:, None]
    data = DataLoader(x, 2, collate_fn=padded)
    saver = ModelCheckpoint(tmp_path, "{step}", every_n_train_steps=2)
    watched(Line(), saver, data=data, max_steps=2, enable_checkpointing=True)
    # The rest of the first epoch has one batch, which the second has again.
    runner = watched(Line(), exact(99), data=data, start=tmp_path / "step=2.ckpt", max_epochs=2)
    assert runner.last == trace_of_line(x)


@given(st.lists(st.integers(0, 5), min_size=1, max_size=9), st.integers(1, 4), st.booleans())
def test_epochs_of_any_data_give_that_data_once(values, size, is_counted):
    """Equal examples keep their weight. Only a loader tells how many there are."""
    x, notices = 1.5 ** torch.tensor(values)[:, None], logging.handlers.BufferingHandler(99)
    data = DataLoader(x, size) if is_counted else DataLoader(x.split(size), batch_size=None)
    logging.getLogger("labelnoise_torch").addHandler(notices)
    runner = watched(Line(), exact(99), data=data, max_epochs=2)
    logging.getLogger("labelnoise_torch").removeHandler(notices)
    assert runner.last == trace_of_line(x)
    assert not any("so far" in record.msg for record in notices.buffer)
