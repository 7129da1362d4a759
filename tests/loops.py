"""Training loops of a user's own, with a Tracker."""

import torch
import torch.nn.functional as F

import labelnoise_torch as ln
from labelnoise_torch.demo.training import History

from .training import FLIP, Classifier


def parts(middle=torch.nn.Identity):
    net = Classifier(middle=middle).net
    sgd = torch.optim.SGD(net.parameters(), lr=0.1, momentum=0.5)
    return net, ln.NoisyOptimizer(sgd, FLIP, seed=0)


def train(net, optimizer, batches, tracker=None, backward=torch.Tensor.backward):
    """Returns what each call of ``step`` did."""
    returned = []
    for x, y in batches:
        optimizer.zero_grad()
        with optimizer.noisy():
            backward(F.cross_entropy(net(x), y))
        optimizer.step()
        returned.append(tracker and tracker.step((x, y)))
    return returned


def tracked(net, optimizer, *monitors, **options):
    """A tracker, whose ``series`` holds what it has written."""
    history = History()
    options = {"criterion": F.cross_entropy, "writer": history.log_metrics, **options}
    tracker = ln.Tracker(net, monitors, optimizer=optimizer, **options)
    tracker.series = history.series
    return tracker
