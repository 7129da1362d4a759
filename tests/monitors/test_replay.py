"""The measured loss is the trained one, and replaying it leaves no trace."""

import itertools
import random
from collections import UserDict

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.checkpoint import checkpoint

import labelnoise_torch as ln

from ..training import Classifier, blobs, loader, same_state
from ..watching import TRACE, Copies, exact, smoothed, true_trace, watched

X, Y = blobs()


def normed():
    return Classifier(middle=lambda: nn.BatchNorm1d(12))


def test_batch_norm_is_measured_as_it_is_trained():
    monitors = exact(9), exact(9, batch_statistics=False, prefix="running/")
    runner = watched(module := normed(), *monitors, data=loader(batch_size=12))
    assert runner.last == true_trace(module.net, batch_size=12)
    assert runner.series["running/" + TRACE][6] == true_trace(module.net)


def test_a_frozen_norm_keeps_its_running_statistics():
    (module := normed()).net[1].eval()
    assert watched(module, exact(9)).last == true_trace(module.net)


class Masks(nn.Module):
    def forward(self, x):
        return x * torch.empty_like(x).bernoulli_(0.5) * 2 if self.training else x


class SkipsItself(nn.Module):
    def forward(self, x):
        return x * (2 * (random.random() < 0.5)) if self.training else x


class Checkpointed(nn.Module):
    def forward(self, x):
        if not self.training:
            return x
        return checkpoint(lambda h: F.dropout(h, 0.5, self.training), x, use_reentrant=False)


@pytest.mark.parametrize("layer", [nn.Dropout, nn.RReLU, Masks, SkipsItself, Checkpointed])
def test_every_kind_of_dropout_is_off(layer):
    runner = watched(module := Classifier(middle=layer), exact(9))
    assert runner.last == true_trace(module.net) and not runner.said


def penalised(net, x, y):
    return smoothed(net, x, y) + net[:3](x.double()).square().mean()


class ByHook(Classifier):
    def __init__(self):
        super().__init__()
        self.seen = seen = []
        self.handle = self.net[2].register_forward_hook(lambda *args: seen.append(args[-1]))

    def training_step(self, batch, batch_idx):
        return super().training_step(batch, batch_idx) + self.seen.pop().square().mean()

    def on_fit_end(self):
        self.handle.remove()
        assert not self.seen


class InTrainModeOnly(Classifier):
    def training_step(self, batch, batch_idx):
        loss = super().training_step(batch, batch_idx)
        if self.training:
            torch.randperm(3)  # as the sampler of a detection model does
            loss = loss + self.net[:3](batch[0]).square().mean()
        return UserDict(loss=loss)


@pytest.mark.parametrize("kind", [ByHook, InTrainModeOnly])
def test_every_term_is_measured(kind):
    runner = watched(module := kind(), exact(9))
    assert runner.last == true_trace(module.net, loss=penalised)


def test_skipped_batches_are_left_out():
    class Skips(Classifier):
        def training_step(self, batch, batch_idx):
            return None if batch_idx < 2 else super().training_step(batch, batch_idx)

    runner = watched(module := Skips(), exact(9))
    assert runner.last == true_trace(module.net, (X[8:], Y[8:])) and 0 in runner.series[TRACE]


def test_a_point_that_waited_has_the_loss_of_its_own_step():
    class WarmsUp(Classifier):
        scale = 1

        def training_step(self, batch, batch_idx):
            loss = (self.scale + self.global_step) * super().training_step(batch, batch_idx)
            self.scale += 1
            return loss

    runner = watched(WarmsUp(lr=0.01), exact(2), copies := Copies())
    for step in (0, 2):
        assert runner.series[TRACE][step] / (1 + 2 * step) == true_trace(copies.at[step])


def test_a_term_that_comes_in_later_is_not_merged_over_batches():
    def spread(net, x, y):
        return smoothed(net, x, y) + net(x.double()).mean(0).square().sum()

    class Late(Classifier):
        def training_step(self, batch, batch_idx):
            loss = super().training_step(batch, batch_idx)
            return loss + self.net(batch[0]).mean(0).square().sum() if self.current_epoch else loss

    runner = watched(module := Late(), exact(100), data=loader(batch_size=12), max_epochs=2)
    assert runner.last == true_trace(module.net, loss=spread, batch_size=12)


class Helper:
    def __init__(self):
        self.generator, self.history = np.random.default_rng(0), np.zeros(2)
        self.counter, self.bank = itertools.count(), {"mean": torch.zeros(4)}


class Stateful(Classifier):
    """Keeps state in every place that a replay could advance."""

    def __init__(self, path):
        super().__init__(middle=lambda: nn.utils.parametrizations.spectral_norm(nn.Linear(12, 12)))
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
    runner = watched(module := Stateful(tmp_path / "watched"), ln.HessianTraceMonitor(2))
    assert same_state(plain, module) and len(runner.series[TRACE]) == 4 and not runner.said
    assert (tmp_path / "watched").read_text() == "step\n" * 6


class ReadsAGlobal(Classifier):
    calls = itertools.count(1)

    def training_step(self, batch, batch_idx):
        return super().training_step(batch, batch_idx) * next(self.calls)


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
    [(ReadsAGlobal, "real step"), (ReadsASecondLoader, "iterator"), (ComputesAhead, "before")],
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


def test_lazy_layers_and_layers_that_thaw():
    class Thaws(Classifier):
        def on_train_batch_start(self, batch, batch_idx):
            self.net[0].requires_grad_(batch_idx > 1)

    runner = watched(module := Thaws(), exact(9), copies := Copies())
    copies.at[0][0].requires_grad_(False)
    assert list(runner.series[TRACE].values()) == [true_trace(copies.at[0]), true_trace(module.net)]
    (module := Classifier()).net[0] = nn.LazyLinear(12)
    runner = watched(module, exact(9))
    assert runner.last == true_trace(module.net) and not runner.said
