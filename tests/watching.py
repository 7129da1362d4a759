"""Runs with monitors, and the traces that they should log."""

import copy
import warnings

import pytest
import torch
import torch.nn.functional as F
from lightning.pytorch import Callback
from tensorboard.plugins.custom_scalar.layout_pb2 import Layout

import labelnoise_torch as ln
from labelnoise_torch.demo.training import History

from .reference import dense_hessian
from .spy import Spy
from .training import blobs, loader, trainer

TRACE = "curvature/trace"
SMOOTHING = 0.3  # the mean of flip=0.2 among three classes


def exact(every=None, **options):
    """With a probe for each parameter and no tolerance, a small model's trace is exact."""
    return ln.HessianTraceMonitor(every, rtol=0, probes=128, **options)


def smoothed(net, x, y):
    return F.cross_entropy(net(x.double()), y, label_smoothing=SMOOTHING)


def true_hessian(net, data=None, loss=smoothed, batch_size=None):
    """With ``batch_size``, the mean over such batches with the net in train mode."""
    net, (x, y) = copy.deepcopy(net).double(), data or blobs()
    batches = list(zip(x.split(batch_size or len(x)), y.split(batch_size or len(x)), strict=True))

    def mean():
        net.train(batch_size is not None)
        return sum(loss(net, *batch) * len(batch[0]) for batch in batches) / len(x)

    return dense_hessian(net, mean)


def true_trace(*args, **kwargs):
    return pytest.approx(true_hessian(*args, **kwargs).trace().item(), rel=1e-3)


class Copies(Callback):
    """Keeps the net as it was at each step."""

    def __init__(self):
        self.at = {}

    def on_train_batch_start(self, trainer, module, *_):
        self.at[trainer.global_step] = copy.deepcopy(module.net)


def watched(module, *callbacks, data=None, start=None, **options):
    """Returns the Trainer, with its ``series`` and with what the monitors ``said``."""
    history = History()
    length = {} if "max_epochs" in options else {"max_steps": 6}
    options = {"logger": history, "log_every_n_steps": 1, **length, **options}
    runner = trainer(callbacks=list(callbacks), **options)
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        runner.fit(
            module, loader() if data is None else None if data is False else data, ckpt_path=start
        )
    runner.said = [str(each.message) for each in caught if "Monitor: " in str(each.message)]
    runner.series, runner.last = history.series, history.last(TRACE)
    return runner


def rows_seen(module, data, given=None, length=None, **options):
    """The distinct inputs on which a monitor evaluates its loss at the last step."""
    seen = Spy()

    def loss_fn(module, batch):
        seen((module.global_step, batch[0]))
        return F.cross_entropy(module.net(batch[0]), batch[1])

    monitor = ln.HessianTraceMonitor(10**6, loss_fn=loss_fn, data=given, **options)
    runner = watched(module, monitor, data=data, **(length or {}))
    assert not runner.said
    return torch.cat([x for step, x in seen.items if step == runner.global_step]).unique(dim=0)


def charts_of(events):
    """The tags or patterns of each chart in a dashboard, by its title and in its order."""
    (stored,) = events.Tensors("custom_scalars__config__")
    page = Layout.FromString(stored.tensor_proto.string_val[0])
    return {
        chart.title: [*chart.multiline.tag, *(series.value for series in chart.margin.series)]
        for category in page.category
        for chart in category.chart
    }
