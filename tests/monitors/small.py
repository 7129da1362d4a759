"""The classifier of the other tests, but narrow, so that its exact trace takes few probes."""

import torch
from torch import nn

import labelnoise_torch as ln

from .. import training

WIDTH = 3


class Classifier(training.Classifier):
    def __init__(self, noise=training.FLIP, middle=nn.Identity, **options):
        super().__init__(noise, **options)
        torch.manual_seed(0)
        self.net = nn.Sequential(nn.Linear(4, WIDTH), middle(), nn.Tanh(), nn.Linear(WIDTH, 3))


def exact(every=None, **options):
    """With a probe for each parameter and no tolerance, the trace is exact."""
    return ln.HessianTraceMonitor(every, rtol=0, probes=34, root_diagonal=False, **options)


def rough(every=None, **options):
    """For tests that do not look at the value."""
    return ln.HessianTraceMonitor(every, probes=2, **options)


def parts(middle=nn.Identity):
    net = Classifier(middle=middle).net
    sgd = torch.optim.SGD(net.parameters(), lr=0.1, momentum=0.5)
    return net, ln.NoisyOptimizer(sgd, training.FLIP, seed=0)
