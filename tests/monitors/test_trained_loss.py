"""The measured loss is the trained one."""

import random
from collections import UserDict

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.checkpoint import checkpoint

from ..training import blobs, loader
from ..watching import TRACE, Copies, smoothed, true_trace, watched
from .small import WIDTH, Classifier, exact

X, Y = blobs()


def normed():
    return Classifier(middle=lambda: nn.BatchNorm1d(WIDTH))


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


class NoiseAndMargin(Classifier):
    def training_step(self, batch, batch_idx):
        x = batch[0] + 1e-6 * torch.randn_like(batch[0]) if self.training else batch[0]
        return F.cross_entropy(self.net(x) * (3 if self.training else 1), batch[1])


class OwnMask(Classifier):
    def training_step(self, batch, batch_idx):
        x = batch[0] * (torch.rand_like(batch[0]) > 0.2) / 0.8 if self.training else batch[0]
        return super().training_step((x, batch[1]), batch_idx)


@pytest.mark.parametrize(("kind", "scale"), [(NoiseAndMargin, 3), (OwnMask, 1)])
def test_a_module_that_draws_is_switched_off_only_if_that_is_all_it_does(kind, scale):
    runner = watched(module := kind(), exact(9))
    assert runner.last == true_trace(
        module.net, loss=lambda net, x, y: smoothed(lambda x: scale * net(x), x, y)
    )


def test_a_layer_that_is_added_later_is_measured_in_its_mode():
    class Grows(Classifier):
        def on_train_batch_start(self, batch, batch_idx):
            if batch_idx == 1:
                self.net[1] = nn.BatchNorm1d(WIDTH, affine=False)

    runner = watched(module := Grows(), exact(9), data=loader(batch_size=12), max_steps=2)
    assert runner.last == true_trace(module.net, batch_size=12)
    assert runner.series[TRACE][0] == true_trace(Classifier().net)


class SetByHooks(Classifier):
    """The targets and the weight belong to a batch, and the scale to the present."""

    def on_after_batch_transfer(self, batch, index):
        self.target, self.weight = batch[1], batch[0].abs().mean().item()
        return batch

    def on_train_batch_start(self, batch, batch_idx):
        self.scale = 1 + self.global_step / 5

    def training_step(self, batch, batch_idx):
        return self.scale * self.weight * F.cross_entropy(self.net(batch[0]), self.target)


@pytest.mark.parametrize("data", [None, loader()], ids=["sample", "data"])
def test_what_a_hook_sets_for_a_batch_stays_with_it(data):
    def weighted(net, x, y):
        return 2 * x.abs().mean() * smoothed(net, x, y)

    runner = watched(module := SetByHooks(), exact(9, data=data))
    assert runner.last == true_trace(module.net, loss=weighted, batch_size=4)


def test_a_new_dictionary_for_each_batch_stays_with_it():
    class Mixes(Classifier):
        def on_train_batch_start(self, batch, batch_idx):
            self.mix = {"kind": "mixup", "weight": batch[0].abs().mean().item()}

        def training_step(self, batch, batch_idx):
            return self.mix["weight"] * super().training_step(batch, batch_idx)

    def weighted(net, x, y):
        return x.abs().mean() * smoothed(net, x, y)

    runner = watched(module := Mixes(), exact(99), max_epochs=2)
    assert runner.last == true_trace(module.net, loss=weighted, batch_size=4)


def test_lazy_layers_and_layers_that_thaw():
    class Thaws(Classifier):
        def on_train_batch_start(self, batch, batch_idx):
            self.net[0].requires_grad_(batch_idx > 1)

    runner = watched(module := Thaws(), exact(9), copies := Copies())
    copies.at[0][0].requires_grad_(False)
    assert list(runner.series[TRACE].values()) == [true_trace(copies.at[0]), true_trace(module.net)]
    (module := Classifier()).net[0] = nn.LazyLinear(WIDTH)
    runner = watched(module, exact(9))
    assert runner.last == true_trace(module.net) and not runner.said
