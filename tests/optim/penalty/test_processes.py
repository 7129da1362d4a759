"""The penalty under DDP and FSDP2, in real processes, with accumulation."""

from functools import cache

import pytest
import torch
import torch.nn.functional as F

from ...processes import launch
from ...reference import gradient
from ...training import Classifier, same_state
from .oracle import STRENGTH, assert_near, trace_gradient
from .worker import CASES, problem


@pytest.fixture(scope="module")
def launched(tmp_path_factory):
    folder = tmp_path_factory.mktemp("ranks")
    return cache(lambda stage: launch(folder, stage, 2, [0], "tests.optim.penalty.worker"))


@pytest.fixture
def ranks(launched):
    return launched("quick")


@cache
def on_all_the_data(is_weighted):
    model, x, y = problem()

    def loss(z):
        return (F.cross_entropy(z, y, reduction="none") * (y + 0.5 if is_weighted else 1)).mean()

    return gradient(model, lambda: loss(model(x))), trace_gradient(model, lambda: model(x), loss)


@pytest.mark.parametrize(
    ("wrapper", "loss"),
    [*CASES["quick"], *(pytest.param(*case, marks=pytest.mark.long) for case in CASES["long"])],
)
def test_the_mean_gradient(launched, wrapper, loss, float64):
    plain, truth = on_all_the_data(loss == "weighted")
    for results in launched("quick" if (wrapper, loss) in CASES["quick"] else "long"):
        assert_near((results[wrapper, loss] - plain) / STRENGTH, truth)


def test_lightning_trains_alike_under_ddp_and_fsdp2(ranks):
    replicated, sharded = ranks[0]["lightning"]
    torch.testing.assert_close(dict(replicated), sharded)
    assert same_state(replicated, ranks[1]["lightning"][0])
    assert not same_state(replicated, Classifier())


def test_the_ranks_draw_their_own_probes(ranks):
    assert torch.stack([results["probe"] for results in ranks]).corrcoef()[0, 1].abs() < 0.25
