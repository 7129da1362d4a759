"""Pickles every public object that can be pickled, as a user of the installed release would.

``python -m tests.store FILE`` wrote ``objects_v2.pt`` at commit ec65106, ``objects_v2b.pt`` at
117f76c, whose classes held other fields, ``objects_v3.pt`` with version 0.3.0,
``objects_v4.pt`` with 0.4.0, ``objects_v5.pt`` with 0.5.0, and ``objects_v6.pt`` with 0.6.0.
"""

import pickle
import sys

import torch
import torch.nn.functional as F

import labelnoise_torch as ln

from . import released
from .loops import parts, tracked, train
from .training import FLIP, Classifier, blobs, loader, trainer


def squared_hinge(outputs, labels):
    return F.multi_margin_loss(outputs, labels, p=2, reduction="none")


def penalised_run():
    """With its schedules moved on, in the middle of a penalty's interval."""
    model = Classifier().net
    sgd = torch.optim.SGD(model.parameters(), lr=0.1, momentum=0.9)
    optimizer = ln.NoisyOptimizer(sgd, FLIP, penalty=ln.TracePenalty(0.1, every=2), seed=3)
    optimizer.noise = ln.LabelNoise(flip=0.3)
    for _ in range(3):
        released.noisy_step(model, optimizer)
    return model, optimizer


def used_monitors():
    monitors = [
        ln.HessianTraceMonitor(2, prefix="a/", rtol=0.05, probes=9, root_diagonal=False),
        ln.ManifoldDistanceMonitor(2, prefix="a/", data=[blobs(4)], max_iterations=7),
        ln.SpectrumMonitor(2, prefix="a/", examples=2, noise=None, density=False),
        ln.LimitMonitor(2, prefix="a/", paths=2, batch_statistics=False),
    ]
    trainer(max_steps=2, callbacks=list(monitors)).fit(Classifier(), loader(4, 2))
    return monitors


def sized_monitor():
    """It has logged a distance, and so keeps the size of its sample."""
    monitor = ln.ManifoldDistanceMonitor(2)
    trainer(max_steps=2, callbacks=[monitor]).fit(Classifier(), loader(4, 2))
    return monitor


def analyses():
    a, b = (ln.Objective(Classifier().net[:n], blobs(), criterion=F.cross_entropy) for n in (1, 4))
    trace = ln.hessian_trace(a, scale="weights", rtol=0)
    assert len(trace.by_example)  # which is stored once it has been read
    return trace, ln.compare(a, b, seed=0), ln.landscape(a, directions="top", points=3, seed=0)


def forecasting_tracker(state=None):
    """On a ReLU network, with two steps since its last point that are yet to be forecast."""
    net, optimizer = parts(torch.nn.ReLU)
    tracker = tracked(net, optimizer, ln.LimitMonitor(4), data=blobs())
    if state is None:
        train(net, optimizer, loader(), tracker)
    else:
        tracker.load_state_dict(state)
    return tracker


def forecasts():
    net, optimizer = parts(torch.nn.ReLU)
    objective, tracker = (
        ln.Objective(net, blobs(), criterion=F.cross_entropy),
        forecasting_tracker(),
    )
    ahead = ln.forecast(objective, FLIP, [0, 5], optimizer=optimizer, batch_size=4, seed=0)
    return ahead, tracker.state_dict(), tracker.measure()["forecast/trace"]


def stored_objects():
    run = penalised_run()
    following = pickle.loads(pickle.dumps(run))
    for _ in range(2):
        released.noisy_step(*following)
    monitors = used_monitors()
    return {
        "run": run,
        "next_state": following[0].state_dict(),
        "monitors": monitors,
        "monitor_states": [monitor.state_dict() for monitor in monitors],
        "sized_monitor": sized_monitor(),
        "loss": ln.CustomLoss(squared_hinge, labels="classes"),
        "results": released.results(),
        "diagonal": ln.hessian_diagonal(ln.problems.Circle().objective(), seed=0),
        "analyses": analyses(),
        "forecasts": forecasts(),
        "errors": [ln.AssumptionError("a saddle"), ln.PeerFailedError("another rank")],
    }


if __name__ == "__main__":
    from . import store  # so that pickles name this module, and not __main__

    torch.save(store.stored_objects(), sys.argv[1])
