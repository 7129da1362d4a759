"""A point is that of the training loss, at the trained weights, on the batches of training."""

import itertools

import pytest
import torch
import torch.nn.functional as F
from lightning.pytorch.callbacks import EarlyStopping, ModelCheckpoint

import labelnoise_torch as ln

from ..language import language_trace, language_trainer, logged, texts
from ..monitors.small import Classifier, exact
from ..training import blobs, loader
from ..watching import TRACE, smoothed, true_trace, watched

X, Y = blobs()


class Validated(Classifier):
    """Validation has another loss, and other weights, as it has under a moving average."""

    def training_step(self, batch, batch_idx):
        return super().training_step(batch, batch_idx) * (1 if self.trainer.training else 5)

    def validation_step(self, batch, batch_idx):
        pass

    def val_dataloader(self):
        return loader()

    def on_validation_model_eval(self):
        super().on_validation_model_eval()
        self.net[0].weight.data *= 4

    def on_validation_model_train(self):
        self.net[0].weight.data /= 4


@pytest.mark.parametrize("reader", ["stopping", "checkpoint"])
def test_a_point_that_is_taken_for_validation(reader, tmp_path):
    saver = ModelCheckpoint(tmp_path, monitor=TRACE, save_on_train_epoch_end=False)
    callback = EarlyStopping(TRACE) if reader == "stopping" else saver
    options = {"max_epochs": 1, "enable_checkpointing": reader == "checkpoint"}
    runner = watched(module := Validated(), exact(99), callback, **options)
    assert runner.last == true_trace(module.net) and not runner.said


def test_a_point_that_is_taken_for_the_best_model_of_a_trainer(tmp_path):
    options = {"eval_strategy": "steps", "eval_steps": 3, "metric_for_best_model": TRACE}
    runner = language_trainer(tmp_path, keywords={"eval_dataset": texts()}, **options)
    loop, truths = runner.evaluation_loop, []

    def on_other_weights(*args, **kwargs):
        truths.append(language_trace(runner.model, 0.0))
        for name, weight in runner.model.named_parameters():
            weight.data += "lora" in name
        return loop(*args, **kwargs)

    runner.evaluation_loop = on_other_weights
    ln.attach(runner, monitors=[exact(99, data=torch.utils.data.default_collate(texts()))])
    runner.train()
    assert logged(runner)[3] == pytest.approx(truths[0], rel=1e-3)


def loss_of(module, batch):
    return F.cross_entropy(module.net(batch[0]), batch[1])


@pytest.mark.parametrize("batches", [1, 2, 3])
def test_a_step_that_draws_its_own_batches(batches):
    class Draws(Classifier):
        def training_step(self, dataloader_iter):
            return sum(loss_of(self, next(dataloader_iter)[0]) for _ in range(batches)) / batches

    runner = watched(module := Draws(), exact(99, loss_fn=loss_of), max_epochs=2)
    first, last = runner.series[TRACE].values()
    assert first == true_trace(Draws().net) and last == true_trace(module.net)


def test_a_step_has_the_default_dtype_of_its_precision():
    class Makes(Classifier):
        def training_step(self, batch, batch_idx):
            return super().training_step((batch[0] @ torch.eye(4), batch[1]), batch_idx)

    runner = watched(module := Makes(), exact(9), precision="64-true")
    assert runner.last == true_trace(module.net) and torch.get_default_dtype() == torch.float32


class Weighted(Classifier):
    """A hook sets a number for each batch, on one of the layers."""

    def __init__(self, number):
        super().__init__(lr=0.01)
        self.number = number

    def on_train_batch_start(self, batch, batch_idx):
        self.net[1].scale = self.number(batch_idx, self.global_step)

    def training_step(self, batch, batch_idx):
        return self.net[1].scale * super().training_step(batch, batch_idx)


@pytest.mark.parametrize(
    ("own", "is_given"),
    [
        *itertools.product([(3, 1), (1, 1, 4, 1)], [False, True]),
        ((6, 5, 4, 3, 2, 1), False),
        pytest.param((6, 5, 4, 3, 2, 1), True, marks=pytest.mark.long),
        *(pytest.param((*range(1, 13),), each, marks=pytest.mark.long) for each in (False, True)),
    ],
)
def test_a_number_that_comes_back_with_its_batch_stays_with_it(own, is_given):
    size = 24 // len(own)

    def weighted(net, x, y):
        return own[int((x[0].float() == X).all(1).nonzero()) // size] * smoothed(net, x, y)

    module = Weighted(lambda index, step: own[index])
    data = loader(batch_size=size)
    runner = watched(module, exact(999, data=data if is_given else None), data=data, max_epochs=3)
    for net, found in zip(
        (Classifier().net, module.net), runner.series[TRACE].values(), strict=True
    ):
        assert found == true_trace(net, loss=weighted, batch_size=size)


@pytest.mark.parametrize(
    "schedule", [lambda step: min(step + 1, 6 - step / 4), lambda step: 2 + step % 15]
)
def test_a_schedule_has_its_present_value_though_it_turns(schedule):
    runner = watched(
        module := Weighted(lambda index, step: schedule(step)), exact(999), max_steps=20
    )
    assert runner.last / schedule(19) == true_trace(module.net)


def test_a_number_that_is_set_after_each_step_has_its_present_value():
    class Normalised(Classifier):
        scale = 1.0

        def on_train_batch_end(self, outputs, batch, batch_idx):
            self.scale = 1 + self.global_step % 2 + self.global_step / 10

        def training_step(self, batch, batch_idx):
            return self.scale * super().training_step(batch, batch_idx)

    runner = watched(module := Normalised(lr=0.01), exact(999), max_steps=12)
    assert runner.last / 2.2 == true_trace(module.net)
