"""Pickles a ``LimitMonitor`` in the middle of a run, with steps that it has yet to simulate.

``python -m tests.monitors.pickling FILE SGD`` wrote ``limit_v1.pt`` at commit 94ebcbf, and with
``Adam``, ``limit_adam_v2.pt`` at 117f76c.
"""

import pickle
import sys

import torch
from lightning.pytorch import Callback

import labelnoise_torch as ln

from ..training import FLIP, Classifier, loader, trainer


class Pickles(Callback):
    """Keeps the pickle and the state of a monitor after the second step, and ends the run."""

    def __init__(self, monitor):
        self.monitor = monitor

    def on_train_batch_start(self, runner, *_):
        if runner.global_step == 2:
            self.stored = {"pickle": pickle.dumps(self.monitor), "state": self.monitor.state_dict()}
            raise StopRunError


class StopRunError(Exception):
    pass


class WithAdam(Classifier):
    def configure_optimizers(self):
        return ln.NoisyOptimizer(torch.optim.Adam(self.parameters()), FLIP, module=self, seed=0)


def stored_in_a_run(optimizer, noise="auto"):
    monitor = ln.LimitMonitor(99, paths=2, prefix="a/", noise=noise)
    module, pickles = Classifier() if optimizer == "SGD" else WithAdam(), Pickles(monitor)
    try:
        trainer(max_steps=9, callbacks=[pickles, monitor]).fit(module, loader(4, 2))
    except StopRunError:
        return pickles.stored


if __name__ == "__main__":
    from . import pickling  # so that pickles name this module, and not __main__

    torch.save(pickling.stored_in_a_run(sys.argv[2]), sys.argv[1])
