"""What reads our keys in Lightning gets fresh values, and never an invented one."""

import csv
import datetime
import pickle
import re
from pathlib import Path

import pytest
import torch
import torch.nn.functional as F
from lightning.pytorch import Callback
from lightning.pytorch.callbacks import EarlyStopping, ModelCheckpoint, StochasticWeightAveraging
from lightning.pytorch.loggers import CSVLogger, TensorBoardLogger
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

import labelnoise_torch as ln

from ..monitors.small import Classifier, exact, rough
from ..training import blobs, loader, trainer
from ..watching import TRACE, Copies, charts_of, true_trace, watched


class Validated(Classifier):
    def validation_step(self, batch, batch_idx):
        pass

    def val_dataloader(self):
        return loader(4)


@pytest.mark.parametrize("key", ["curvature/trace_std", "curvature_by_layer/net.9"])
def test_a_misspelt_key_raises_as_lightning_would(key):
    with pytest.raises(RuntimeError, match="which is not available"):
        watched(Classifier(), ln.HessianTraceMonitor(), EarlyStopping(key), max_epochs=2)


def test_an_undefined_value_neither_stops_training_nor_wins(tmp_path):
    class NoisyLater(Validated):
        def on_train_epoch_start(self):
            self.optimizers().noise = ln.LabelNoise(flip=0.2) if self.current_epoch == 3 else None

    key, monitor = "manifold/distance", ln.ManifoldDistanceMonitor(99, examples=6)
    saver = ModelCheckpoint(tmp_path, "{epoch}", monitor=key, mode="max", save_top_k=2)
    stopper = EarlyStopping(key, patience=1)
    runner = watched(NoisyLater(), stopper, saver, monitor, max_epochs=5, enable_checkpointing=True)
    assert runner.current_epoch == 5 and key not in runner.callback_metrics
    assert [path.name for path in tmp_path.iterdir()] == ["epoch=3.ckpt"]
    assert (stopper.strict, saver.save_top_k, len(runner.said)) == (True, 2, 1)


@pytest.mark.parametrize(("interval", "steps"), [("epoch", [2, 4]), ("step", [1, 2, 3, 4])])
def test_a_plateau_scheduler_sees_the_weights_of_the_moment(interval, steps):
    class Scheduled(Classifier):
        def configure_optimizers(self):
            optimizer = super().configure_optimizers()
            scheduler = torch.optim.lr_scheduler.ReduceLROnPlateau(optimizer)
            return [optimizer], [{"scheduler": scheduler, "monitor": TRACE, "interval": interval}]

        def lr_scheduler_step(self, scheduler, metric):
            seen[self.global_step] = metric.item()

    seen, data = {}, loader(batch_size=12)
    runner = watched(Scheduled(), rough(99), data=data, max_epochs=2)
    assert seen == pytest.approx({step: runner.series[TRACE][step] for step in steps})


def test_a_timed_checkpoint_is_scored_on_its_own_weights(tmp_path):
    always = datetime.timedelta(microseconds=1)
    saver = ModelCheckpoint(tmp_path, monitor=TRACE, train_time_interval=always, save_top_k=-1)
    module, data = Classifier(), loader(batch_size=24)
    watched(module, saver, exact(99), data=data, max_steps=3, enable_checkpointing=True)
    assert len(saver.best_k_models) == 3
    for path, score in saver.best_k_models.items():
        module.load_state_dict(torch.load(path)["state_dict"])
        assert score.item() == true_trace(module.net)


def test_the_last_point_is_that_of_the_trained_weights_in_any_order():
    def last(order):
        callbacks = [StochasticWeightAveraging(0.1, 1), rough(99)][::order]
        return watched(Classifier(), *callbacks, max_epochs=3).last

    assert last(1) == last(-1)


def test_points_lie_on_the_axis_of_the_loss_under_two_optimizers():
    class Two(Classifier):
        def training_step(self, batch, batch_idx):
            self.manual_backward(loss := super().training_step(batch, batch_idx))
            self.log("loss", loss)
            for optimizer in self.optimizers():
                optimizer.step()
                optimizer.zero_grad()

        def configure_optimizers(self):
            return [torch.optim.SGD(self.net[place].parameters(), lr=0.1) for place in (0, 3)]

    (module := Two()).automatic_optimization = False
    monitor = ln.HessianTraceMonitor(6, loss_fn=lambda m, b: F.cross_entropy(m.net(b[0]), b[1]))
    series = watched(module, monitor, max_epochs=1).series
    assert (list(series["loss"]), list(series[TRACE])) == ([*range(6)], [0, 3, 6])


def test_points_reach_the_disk_during_the_run_under_the_loggers_prefix(tmp_path):
    loggers = [TensorBoardLogger(tmp_path, prefix="run"), CSVLogger(tmp_path, "table")]

    class Reads(Callback):
        def on_train_epoch_end(self, *_):
            self.events = EventAccumulator(loggers[0].log_dir).Reload()
            with Path(loggers[1].log_dir, "metrics.csv").open() as file:
                self.rows = list(csv.DictReader(file))

    monitors = ln.HessianTraceMonitor(3), ln.SpectrumMonitor(99)
    watched(Classifier(), reads := Reads(), *monitors, logger=loggers, max_epochs=1)
    assert [event.step for event in reads.events.Scalars(f"run-{TRACE}")] == [0, 3, 6]
    assert [row["step"] for row in reads.rows if row[TRACE]] == ["0", "3", "6"]
    assert reads.events.Tags()["images"] == ["run-curvature/density"]
    tags = reads.events.Tags()["scalars"]
    for patterns in charts_of(reads.events).values():
        assert all(any(re.match(pattern, tag) for tag in tags) for pattern in patterns)


def test_a_callback_finds_a_value_while_the_point_waits_for_its_sample():
    class Reads(Callback):
        def on_train_batch_end(self, trainer, *_):
            if trainer.global_step % 2 == 0:
                seen.append(trainer.callback_metrics[TRACE].item())
                assert pickle.loads(pickle.dumps(trainer.callbacks[:2]))

    seen, copies = [], Copies()
    runner = watched(Classifier(), exact(2), Reads(), copies)
    assert seen[0] == true_trace(copies.at[2], [each[:8] for each in blobs()])
    assert runner.series[TRACE][2] == true_trace(copies.at[2])


def test_a_run_that_resumes_within_an_epoch_keeps_its_axis(tmp_path):
    saver = ModelCheckpoint(tmp_path, "{step}", every_n_train_steps=4)
    watched(Classifier(), saver, enable_checkpointing=True)
    runner = watched(Classifier(), exact(3), start=tmp_path / "step=4.ckpt", max_steps=9)
    assert list(runner.series[TRACE]) == [4, 6, 9]


def test_the_trainer_is_left_as_it_was_also_after_an_error():
    class Fails(Copies):
        def on_train_epoch_end(self, *_):
            raise KeyError

    runner = trainer(max_epochs=1, callbacks=[ln.HessianTraceMonitor(), fails := Fails()])
    before = list(runner.callbacks)
    with pytest.raises(KeyError):
        runner.fit(Classifier("bare"), loader())
    assert runner.callbacks == before and "training_step" not in vars(runner.strategy) and fails.at
