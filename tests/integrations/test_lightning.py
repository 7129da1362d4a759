import csv
import itertools
import random
import sys
import warnings

import numpy as np
import pytest
import pytorch_lightning
import torch
import torch.nn.functional as F
import torchmetrics
from lightning.pytorch import LightningModule
from lightning.pytorch.callbacks import EarlyStopping, ModelCheckpoint
from lightning.pytorch.cli import LightningCLI
from lightning.pytorch.loggers import CSVLogger, TensorBoardLogger
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator
from tensorboard.plugins.custom_scalar.layout_pb2 import Layout
from torch import nn
from torch.utils.data import DataLoader

import labelnoise_torch as ln

from ..monitors.small import rough
from ..reference import dense_hessian
from ..training import FLIP, QUIET, Classifier, blobs, loader, same_state, trainer

pytestmark = pytest.mark.filterwarnings("error:.*Monitor. ")


def exact_trace(net, data, smoothing=0.3, scale=1):
    x, y = data
    net = net.double()
    return (
        scale
        * dense_hessian(net, lambda: F.cross_entropy(net(x.double()), y, label_smoothing=smoothing))
        .trace()
        .item()
    )


def assert_trace(runner, truth):
    metrics = runner.callback_metrics
    assert (
        abs(metrics["curvature/trace"] - truth)
        <= 4 * metrics["curvature/trace_stderr"] + 1e-4 * truth
    )


def monitored(module, data, monitor=None, **options):
    runner = trainer(**{"max_steps": 6, **options}, callbacks=[monitor or ln.HessianTraceMonitor()])
    runner.fit(module, data)
    return runner


def test_everything_reaches_real_event_files_and_every_logger(tmp_path):
    loggers = [TensorBoardLogger(tmp_path, "board"), CSVLogger(tmp_path, "table")]
    monitors = [ln.HessianTraceMonitor(5), ln.ManifoldDistanceMonitor(5), ln.SpectrumMonitor(7)]
    module = Classifier(momentum=0.5)
    runner = trainer(max_steps=12, logger=loggers, callbacks=monitors, accumulate_grad_batches=2)
    runner.fit(module, loader(6, 1))
    events = EventAccumulator(loggers[0].log_dir).Reload()
    last = {tag: events.Scalars(tag)[-1].value for tag in events.Tags()["scalars"]}
    assert [event.step for event in events.Scalars("curvature/trace")] == [0, 5, 10, 12]
    assert len(events.Images("curvature/density")) == 3
    with open(f"{loggers[1].log_dir}/metrics.csv") as file:
        assert sum(bool(row["manifold/distance"]) for row in csv.DictReader(file)) == 4

    x, y = blobs(6)
    floor = -(0.8 * np.log(0.8) + 0.2 * np.log(0.1))
    excess = F.cross_entropy(module.net(x), y, label_smoothing=0.3).item() - floor
    objective = ln.Objective(module.net, (x, y), criterion=F.cross_entropy).under(FLIP)
    assert last["manifold/excess_loss"] == pytest.approx(excess, rel=1e-4)
    assert last["manifold/distance"] == pytest.approx(
        ln.Manifold(objective).distance().value, rel=0.01
    )
    assert last["curvature/top_eigenvalue"] == pytest.approx(
        ln.top_eigenvalues(objective).values.item(), rel=0.01
    )
    assert last["curvature/stability_limit"] == pytest.approx(30)
    assert last["noise/slow_time"] == pytest.approx(12 * 0.04)
    layers = last["curvature_by_layer/net.0"] + last["curvature_by_layer/net.3"]
    assert layers == pytest.approx(last["curvature/trace"])
    assert_trace(runner, exact_trace(module.net, (x, y)))

    (stored,) = events.Tensors("custom_scalars__config__")
    page = Layout.FromString(stored.tensor_proto.string_val[0])
    charts = [chart for category in page.category for chart in category.chart]
    assert len(charts) == 10 and charts[0].margin.series[0].lower == "curvature/trace_lower"
    assert any("grows with the examples" in chart.title for chart in charts)
    assert last["curvature/examples"] == last["manifold/examples"] == 6


class Busy(Classifier):
    """Uses every kind of state that a careless replay would disturb."""

    def __init__(self):
        super().__init__(middle=lambda: nn.Sequential(nn.BatchNorm1d(12), nn.Dropout()))
        self.accuracy = torchmetrics.Accuracy("multiclass", num_classes=3)
        self.seen, self.teacher = [], nn.Linear(4, 12).requires_grad_(False)

    def training_step(self, batch, batch_idx):
        x, y = batch
        self.last = z = self.net(
            x + 0.1 * (torch.randn_like(x) + np.random.rand() + random.random())
        )
        self.teacher.weight.data.lerp_(self.net[0].weight.data, 0.1)
        self.seen.append(x[:, 0].tolist())
        loss = F.cross_entropy(z, y)
        self.accuracy(z, y)
        self.log_dict({"loss": loss, "accuracy": self.accuracy}, on_epoch=True)
        return {"loss": loss}


@pytest.mark.parametrize("options", [{}, {"num_workers": 1, "persistent_workers": True}])
@pytest.mark.parametrize("own_data", [False, True])
def test_a_run_with_monitors_equals_one_without(options, own_data):
    def run(with_monitors):
        module, data = Busy(), loader(12, shuffle=True, **options)
        random.seed(0), np.random.seed(0)
        monitors = [rough(2, data=data if own_data else None)]
        monitors.append(ln.ManifoldDistanceMonitor(4, max_iterations=3))
        if not own_data:
            monitors.append(ln.SpectrumMonitor(4, rtol=0.5))
        runner = trainer(max_epochs=2, callbacks=monitors if with_monitors else [])
        runner.fit(module, data)
        assert ("manifold/excess_loss" in runner.callback_metrics) == with_monitors
        return module, {
            key: runner.callback_metrics[key] for key in ("loss", "loss_epoch", "accuracy_epoch")
        }

    (plain, expected), (watched, found) = run(False), run(True)
    assert same_state(plain, watched) and found == expected and plain.seen == watched.seen


def test_checkpoints_and_early_stopping_get_fresh_values(tmp_path):
    class Validated(Classifier):
        def validation_step(self, batch, batch_idx):
            pass

    saver = ModelCheckpoint(tmp_path, monitor="curvature/trace", mode="min")
    stopper = EarlyStopping("manifold/excess_loss", min_delta=10, patience=2)
    monitors = [ln.HessianTraceMonitor(1000), ln.ManifoldDistanceMonitor(1000, max_iterations=3)]
    runner, module = (
        trainer(max_epochs=9, callbacks=[saver, stopper, *monitors], enable_checkpointing=True),
        Validated(),
    )
    runner.fit(module, loader(), loader())
    runner.validate(module, loader(), verbose=False)
    assert runner.current_epoch == 3
    module.load_state_dict(torch.load(saver.best_model_path)["state_dict"])
    assert saver.best_model_score.item() == pytest.approx(
        exact_trace(module.net, blobs()), rel=0.04
    )


class Summed(Classifier):
    def training_step(self, batch, batch_idx):
        return F.cross_entropy(self.net(batch[0]), batch[1], reduction="sum")


class Hooked(Classifier):
    def on_before_batch_transfer(self, batch, index):
        return {"x": batch["only"][0], "y": batch["only"][1]}

    def on_after_batch_transfer(self, batch, index):
        return batch["x"], batch["y"]


def test_the_loss_is_the_one_that_training_has():
    runner = monitored(module := Summed(), loader())
    assert_trace(runner, exact_trace(module.net, blobs(), scale=4))
    runner = monitored(module := Hooked(), {"only": loader()})
    assert_trace(runner, exact_trace(module.net, blobs()))
    runner = monitored(module := Classifier("bare"), loader(), ln.HessianTraceMonitor(noise=FLIP))
    assert_trace(runner, exact_trace(module.net, blobs()))
    runner = monitored(
        module := Classifier(), loader(), ln.HessianTraceMonitor(noise=None), precision="bf16-mixed"
    )
    assert_trace(runner, exact_trace(module.net, blobs(), smoothing=0))


@pytest.mark.parametrize("whole", [False, True])
def test_compiled_modules(whole):
    torch.compiler.reset()
    module = Classifier()
    net = module.net
    if not whole:
        module.net = torch.compile(net, backend="aot_eager")
    runner = monitored(torch.compile(module, backend="aot_eager") if whole else module, loader())
    assert_trace(runner, exact_trace(net, blobs()))


def test_manual_optimisation_asks_for_a_loss():
    class Manual(Classifier):
        def training_step(self, batch, batch_idx):
            self.manual_backward(super().training_step(batch, batch_idx))
            self.optimizers().step()

    module = Manual()
    module.automatic_optimization = False
    with pytest.raises(ValueError, match="loss_fn="):
        monitored(module, loader())
    monitor = ln.HessianTraceMonitor(
        loss_fn=lambda m, batch: F.cross_entropy(m.net(batch[0]), batch[1])
    )
    assert_trace(monitored(module, loader(), monitor), exact_trace(module.net, blobs()))


def out_of_memory(module, batch):
    raise torch.OutOfMemoryError("out of memory")


@pytest.mark.parametrize(
    ("monitor", "words"),
    [
        (lambda: ln.HessianTraceMonitor(1, loss_fn=out_of_memory), "out of memory"),
        (
            lambda: ln.HessianTraceMonitor(1, data=(blobs()[0] * torch.nan, blobs()[1])),
            "loss is nan",
        ),
        (lambda: ln.ManifoldDistanceMonitor(1, noise=None), "no finite minimiser"),
    ],
)
def test_a_failing_measurement_warns_once_and_harms_nothing(monitor, words):
    plain, watched = Classifier(), Classifier()
    trainer(max_steps=6).fit(plain, loader())
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        monitored(watched, loader(), monitor())
    assert sum(words in str(warning.message) for warning in caught) == 1
    assert same_state(plain, watched) and watched.training


def test_a_logger_that_fails_is_reported_and_training_goes_on():
    def writer(metrics, step):
        raise OSError("the disk is full")

    tracker = ln.Tracker(
        nn.Linear(4, 3), [rough(1)], data=blobs(), criterion=F.cross_entropy, writer=writer
    )
    with pytest.warns(UserWarning, match="a logger failed.*the disk is full") as caught:
        assert all("curvature/trace" in tracker.step() for _ in range(2))
    assert len(caught) == 1


def test_the_standalone_package_of_lightning():
    class Standalone(pytorch_lightning.LightningModule):
        training_step = Classifier.training_step

        def configure_optimizers(self):
            return torch.optim.SGD(self.parameters(), lr=0.1)

    (module := Standalone()).net = nn.Linear(4, 3)
    runner = pytorch_lightning.Trainer(**QUIET, max_steps=6, callbacks=ln.HessianTraceMonitor())
    runner.fit(module, loader())
    assert_trace(runner, exact_trace(module.net, blobs(), smoothing=0))


@pytest.mark.parametrize(
    "kind",
    [ln.HessianTraceMonitor, ln.ManifoldDistanceMonitor, ln.SpectrumMonitor, ln.LimitMonitor],
)
def test_a_misspelt_argument_is_refused_by_name(kind):
    with pytest.raises(TypeError, match=f"{kind.__name__}.*'exampels'"):
        kind(exampels=3)


def test_the_command_line_of_lightning_builds_a_monitor(monkeypatch):
    pytest.importorskip("jsonargparse")
    monkeypatch.setattr(sys, "argv", ["train.py"])
    arguments = {"every_n_steps": 7, "probes": 3, "prefix": "a/"}
    given = {"class_path": "labelnoise_torch.HessianTraceMonitor", "init_args": arguments}
    options = {"trainer": {**QUIET, "callbacks": [given]}, "seed_everything": 0}
    cli = LightningCLI(LightningModule, args=options, run=False, save_config_callback=None)
    (monitor,) = cli.trainer.callbacks
    assert repr(monitor.__getstate__()) == repr(ln.HessianTraceMonitor(**arguments).__getstate__())


def test_bad_arguments_and_states():
    with pytest.raises(ValueError, match="every_n_steps"):
        ln.HessianTraceMonitor(0)
    with pytest.raises(ValueError, match="data is empty"):
        ln.ManifoldDistanceMonitor(data=[])
    with pytest.raises(ValueError, match="Upgrade"):
        ln.SpectrumMonitor().load_state_dict({"version": 2})
    with pytest.raises(ValueError, match="damaged"):
        ln.LimitMonitor().load_state_dict({"version": 1})


class Endless:
    """A sampler that keeps state and never ends, and a collator with a generator of its own."""

    def __init__(self):
        self.passes, self.generator = 0, torch.Generator().manual_seed(0)

    def __iter__(self):
        self.passes += 1
        return (self.passes * step % 24 for step in itertools.count())

    def collate(self, items):
        x, y = torch.utils.data.default_collate(items)
        return x + torch.rand((), generator=self.generator), y


def test_samplers_and_collators_keep_their_state():
    modules = Classifier(), Classifier()
    for module, monitors in zip(modules, ([], [rough(2)]), strict=True):
        data = loader(sampler=(source := Endless()), collate_fn=source.collate)
        trainer(max_steps=5, callbacks=monitors).fit(module, data)
    assert same_state(*modules)


@pytest.mark.parametrize("seed", [0, *(pytest.param(n, marks=pytest.mark.long) for n in (1, 2))])
def test_the_default_budget_suffices_for_the_run_of_the_readme(seed):
    module = Classifier(lr=0.2)
    torch.manual_seed(seed)
    module.net = nn.Sequential(nn.Linear(20, 64), nn.Tanh(), nn.Linear(64, 3))
    x, y = torch.randn(48, 20), torch.arange(48) % 3
    data = DataLoader(list(zip(x, y, strict=True)), 8)
    last = monitored(module, data, ln.ManifoldDistanceMonitor(), max_steps=300).callback_metrics
    objective = ln.Objective(module.net, (x, y), criterion=F.cross_entropy).under(FLIP)
    truth = (ln.Manifold(objective).project(rtol=1e-3) - objective.point()).norm().item()
    assert last["manifold/distance_converged"] and last["manifold/distance_excess_left"] < 1e-3
    assert last["manifold/distance"].item() == pytest.approx(truth, rel=0.05)


def test_the_distance_monitor_can_log_the_linear_step():
    module, monitor = Classifier(), ln.ManifoldDistanceMonitor(method="linear")
    last = monitored(module, loader(6, 3), monitor, max_steps=2).callback_metrics
    objective = ln.Objective(module.net, blobs(6), criterion=F.cross_entropy).under(FLIP)
    truth = ln.Manifold(objective).distance(method="linear").value
    assert last["manifold/distance"].item() == pytest.approx(truth, rel=0.01)
    assert "manifold/distance_excess_left" not in last


def test_a_loss_that_takes_a_gradient_itself():
    def penalised(net, x, y):
        z = net(x := x.clone().requires_grad_())
        (slope,) = torch.autograd.grad(z.sum(), x, create_graph=True)
        return F.cross_entropy(z, y) + slope.square().mean()

    class Penalised(Classifier):
        def training_step(self, batch, batch_idx):
            return penalised(self.net, *batch)

    runner = monitored(module := Penalised(None), loader())
    (x, y), net = blobs(), module.net.double()
    assert_trace(runner, dense_hessian(net, lambda: penalised(net, x.double(), y)).trace().item())
