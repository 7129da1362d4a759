"""On data that is measured whole, the monitor logs the relative trace from the same passes."""

import pytest
import torch
import torch.nn.functional as F

import labelnoise_torch as ln

from ..curvature.layers import diagonal_blocks
from ..curvature.test_coverage import CASES
from ..reference import dense_hessian, mlp
from ..spy import Spy
from ..training import blobs

KEY = "curvature/relative_trace"


def logged(model, data, loss_fn, **options):
    monitor = ln.HessianTraceMonitor(1, root_diagonal=False, **options)
    return ln.Tracker(model, [monitor], data=data, loss_fn=loss_fn).measure()


@pytest.mark.usefixtures("float64")
@pytest.mark.parametrize(
    "name", ["norms", "stratified", "sequences", "batch statistics", "a concave loss", "XTrace"]
)
def test_it_is_the_dense_sum(name):
    model, batches, loss = CASES[name][0]()
    hessian = dense_hessian(model, lambda: sum(loss(model, b) for b in batches) / len(batches))
    truth, found = (
        diagonal_blocks(model, hessian, "weights").sum(),
        logged(model, batches, loss, probes=40),
    )
    assert abs(found[KEY] - truth) <= 4 * found[f"{KEY}_stderr"] + 1e-6 < 0.5 * truth


def test_a_relu_network_makes_no_more_passes_for_it():
    model, (x, y) = mlp(4, 16, 3, activation=torch.nn.ReLU).eval(), blobs()

    def passes(is_on):
        def loss_fn(model, batch):
            (outputs := model(batch[0])).register_hook(lambda _: spy("backward"))
            spy("forward")
            return F.cross_entropy(outputs, batch[1])

        spy, batches = Spy(), [(x[:12], y[:12]), (x[12:], y[12:])]
        found = logged(model, batches, loss_fn, probes=2, relative_trace=is_on)
        assert (KEY in found) == is_on
        return spy.items

    assert passes(True) == passes(False)
