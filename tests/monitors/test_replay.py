"""Replaying a step leaves no trace, and is checked against a real step."""

import csv
import itertools
from pathlib import Path

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from lightning.pytorch.loggers import CSVLogger
from torch import nn

from ..spy import Spy
from ..training import blobs, loader, same_state
from ..watching import TRACE, Copies, true_trace, watched
from .small import WIDTH, Classifier, exact, rough

X, Y = blobs()


def test_weights_that_are_reached_through_a_list():
    class Listing(Classifier):
        def __init__(self):
            super().__init__()
            self.teacher = nn.Linear(4, WIDTH).requires_grad_(False)
            self.pairs = list(zip(self.net[0].parameters(), self.teacher.parameters(), strict=True))

        def training_step(self, batch, batch_idx):
            for own, average in self.pairs:
                average.lerp_(own.detach(), 0.5)
            penalty = sum(own.square().sum() for own, _ in self.pairs)
            return super().training_step(batch, batch_idx) + penalty

    watched(plain := Listing())
    runner = watched(module := Listing(), exact(9))
    assert same_state(plain, module) and runner.last - 2 * 5 * WIDTH == true_trace(module.net)


def test_weights_that_are_reached_through_the_trainer():
    class Listing(Classifier):
        def __init__(self):
            super().__init__()
            self.register_buffer("average", torch.zeros(WIDTH))

        def on_train_start(self):
            self.trainer.pair = self.net[0].bias, self.average

        def training_step(self, batch, batch_idx):
            own, average = self.trainer.pair
            average.lerp_(own.detach(), 0.5)
            return super().training_step(batch, batch_idx) + own.square().sum()

    watched(plain := Listing())
    runner = watched(module := Listing(), exact(9))
    assert same_state(plain, module) and runner.last - 2 * WIDTH == true_trace(module.net)


def test_a_carried_state_is_measured_as_it_is_at_the_point():
    class Carries(Classifier):
        state = None

        def training_step(self, batch, batch_idx):
            x = batch[0] if self.state is None else batch[0] + self.state
            self.state = torch.ones(4, 4)
            return super().training_step((x, batch[1]), batch_idx)

    assert watched(module := Carries(), exact(9)).last == true_trace(module.net, (X + 1, Y))


def test_the_step_can_read_its_logger_and_cannot_write_to_it(tmp_path):
    class Logs(Classifier):
        def training_step(self, batch, batch_idx):
            (table,) = (each for each in self.loggers if isinstance(each, CSVLogger))
            assert table.log_dir.startswith(str(tmp_path)) and "key" not in table.experiment.metrics
            table.log_metrics({"own": 1}, self.global_step)
            return super().training_step(batch, batch_idx)

    runner = watched(Logs(), rough(9), logger=CSVLogger(tmp_path))
    with Path(runner.logger.log_dir, "metrics.csv").open() as file:
        assert sum(bool(row["own"]) for row in csv.DictReader(file)) == 6 and not runner.said


def test_a_large_bank_a_data_set_and_a_callback_are_not_written():
    class Writes(Classifier):
        def __init__(self):
            super().__init__()
            self.dataset, self.bank = (
                torch.utils.data.TensorDataset(torch.zeros(24)),
                torch.zeros(2**16),
            )

        def training_step(self, batch, batch_idx):
            self.dataset.tensors[0].add_(1)
            self.bank += 1
            self.trainer.callbacks[-1].at[len(self.trainer.callbacks[-1].at) + 100] = None
            return super().training_step(batch, batch_idx) / self.bank[0]

    runner = watched(module := Writes(), rough(2), copies := Copies())
    assert module.bank[0] == module.dataset[0][0] == len(copies.at) / 2 == 6 and not runner.said


def test_the_data_set_behind_the_trainer_is_not_written():
    class Relabels(Classifier):
        def training_step(self, batch, batch_idx):
            self.trainer.train_dataloader.dataset.tensors[0].mul_(0.9)
            return super().training_step(batch, batch_idx)

    watched(plain := Relabels())
    runner = watched(module := Relabels(), rough(2))
    assert same_state(plain, module) and not runner.said


class Helper:
    def __init__(self):
        self.generator, self.history = np.random.default_rng(0), np.zeros(2)
        self.counter, self.bank = itertools.count(), {"mean": torch.zeros(4)}


class Stateful(Classifier):
    """Keeps state in every place that a replay could advance."""

    def __init__(self, path):
        super().__init__(middle=lambda: nn.utils.parametrizations.spectral_norm(nn.Linear(3, 3)))
        self.helper, self.file = Helper(), path.open("w")

    def training_step(self, batch, batch_idx):
        helper = self.helper
        helper.history += 1
        helper.bank["mean"].data.lerp_(batch[0].mean(0), 0.1)
        self.file.write("step\n")
        self.optimizers().param_groups[0]["lr"] *= 0.9
        self.trainer.strategy.barrier()
        shift = helper.generator.random() + next(helper.counter) + helper.history[0]
        return super().training_step((batch[0] - helper.bank["mean"] + shift / 9, batch[1]), 0)

    def on_fit_end(self):
        self.file.close()


def test_no_state_of_the_step_is_advanced(tmp_path):
    watched(plain := Stateful(tmp_path / "plain"))
    runner = watched(module := Stateful(tmp_path / "watched"), rough(2))
    assert same_state(plain, module) and len(runner.series[TRACE]) == 4 and not runner.said
    assert (tmp_path / "watched").read_text() == "step\n" * 6


class ReadsTheOutsideWorld(Classifier):
    calls = Spy()

    def training_step(self, batch, batch_idx):
        self.calls(batch_idx)
        return super().training_step(batch, batch_idx) * len(self.calls.items)


class ReadsASecondLoader(Classifier):
    def on_train_start(self):
        self.other = iter(batch for batch in loader())

    def training_step(self, batch, batch_idx):
        return super().training_step(next(self.other), batch_idx)


class ComputesAhead(Classifier):
    def on_train_batch_start(self, batch, batch_idx):
        self.penalty = self.net[0].weight.square().sum()

    def training_step(self, batch, batch_idx):
        return super().training_step(batch, batch_idx) + self.penalty


@pytest.mark.parametrize(
    ("kind", "words"),
    [
        (ReadsTheOutsideWorld, "real step"),
        (ReadsASecondLoader, "iterator"),
        (ComputesAhead, "before"),
    ],
)
def test_a_step_that_cannot_be_replayed_logs_nothing_and_the_advice_works(kind, words):
    def loss_fn(module, batch):
        return F.cross_entropy(module.net(batch[0]), batch[1])

    module = kind(lr=0.01)
    runner = watched(module, exact(2), exact(9, loss_fn=loss_fn, prefix="own/"))
    (message,) = runner.said
    assert words in message and "loss_fn=" in message and not runner.series[TRACE]
    assert runner.series["own/" + TRACE][6] == true_trace(module.net)


class OwnAutocast(Classifier):
    def training_step(self, batch, batch_idx):
        with torch.autocast("cpu", torch.bfloat16):
            return super().training_step(batch, batch_idx)


@pytest.mark.parametrize(
    ("kind", "precision"), [(Classifier, "bf16-true"), (OwnAutocast, "32"), (Classifier, "64")]
)
def test_rounding_is_no_mismatch(kind, precision):
    runner = watched(module := kind(middle=nn.Dropout), exact(9), precision=precision)
    data = X.to(module.dtype), Y
    assert runner.last == true_trace(module.net, data) and not runner.said
