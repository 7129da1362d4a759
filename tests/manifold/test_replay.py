"""A small model's drift is recorded and replayed, and gives the path of the plain route."""

import math

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import labelnoise_torch as ln
from labelnoise_torch import accelerators
from labelnoise_torch.accelerators.tape import ReplayError, Tape

from ..spy import Spy
from .test_large_models import UNIT, problem, vectors

pytestmark = pytest.mark.usefixtures("float64")


def with_and_without_replays(model, objective, **options):
    """The two paths, and the number of forward passes that the replays have saved."""
    limit, passes = ln.LimitingDiffusion(objective, UNIT, **options), Spy()
    limit.drift()  # for the checks that run only once
    model.register_forward_hook(lambda *_: passes(1))
    found = limit.simulate([0.02], rtol=1e-4).points
    with_replays = len(passes.items)
    with accelerators.disabled():
        expected = limit.simulate([0.02], rtol=1e-4).points
    return found, expected, len(passes.items) - 2 * with_replays


@pytest.mark.parametrize("name", ["mlp", "positions", "convolutions", "reused"])
def test_a_replayed_path_is_that_of_the_model(name):
    torch.manual_seed(1)
    model, _, objective = problem(name, [2])
    first, *others = model.parameters()
    sgd = torch.optim.SGD([{"params": first, "lr": 1e-4}, {"params": others}], weight_decay=1e-3)
    found, expected, saved = with_and_without_replays(model, objective, optimizer=sgd)
    assert (found - expected).norm() < 1e-4 * (expected - objective.point()).norm()
    assert saved > 0


@pytest.mark.parametrize("read", [torch.Tensor.item, torch.Tensor.tolist])
def test_a_model_that_reads_its_weights_is_not_replayed(read):
    class Reading(nn.Linear):
        def forward(self, x):
            return (super().forward(x) * (1 + 1e-3 * read(self.weight.detach().norm()))).tanh()

    model, x = Reading(3, 2), vectors(2)
    objective = ln.Objective(model, (x, model(x).detach()), criterion=F.mse_loss)
    found, expected, saved = with_and_without_replays(model, objective)
    assert torch.equal(found, expected) and saved < 0


def test_a_model_that_fails_where_a_recording_is_checked_is_not_replayed():
    class LookingUp(nn.Linear):
        def forward(self, x):
            places = (30 * (self.weight.detach() - start).abs()).long()
            return F.linear(x, self.weight * torch.ones(1)[places], self.bias).tanh()

    model, x = LookingUp(3, 2), vectors(2)
    start = model.weight.detach().clone()
    objective = ln.Objective(model, (x, model(x).detach()), criterion=F.mse_loss)
    found, expected, saved = with_and_without_replays(model, objective)
    assert torch.equal(found, expected) and saved < 0


def test_a_replay_ends_where_the_gram_matrix_becomes_ill_conditioned():
    """The outputs are ``a`` and ``a + b c``, and the path takes ``b`` towards zero."""

    class Product(nn.Module):
        def __init__(self):
            super().__init__()
            self.weights = nn.Parameter(torch.tensor([1.0, 0.5, 0.0]))

        def forward(self, x):
            a, b, c = self.weights
            passes(1)
            return a + x * b * c

    passes, model, x = Spy(), Product(), torch.tensor([0.0, 1.0])
    objective = ln.Objective(model, (x, torch.ones(2)), criterion=F.mse_loss)
    limit, counts = ln.LimitingDiffusion(objective, UNIT), []
    limit.drift()  # for the checks that run only once
    for time in (0.5, 4, 9):
        passes.items.clear()
        end = limit.simulate([time]).points[0, 0]
        assert end[1].item() == pytest.approx(0.5 * math.exp(-time), abs=2e-5)
        counts.append(len(passes.items))
    assert counts[0] == counts[1] < counts[2]


def test_a_tape_renews_what_is_changed_in_place_and_notices_another_branch():
    def function(x):
        total = torch.zeros(3)
        total[1:] += x[:2].exp()
        return [total if x[0] > 0 else -total]

    tape = Tape(function, torch.ones(3))
    for x in torch.rand(3, 3):
        torch.testing.assert_close(tape(x), function(x))
    with pytest.raises(ReplayError):
        tape(-torch.ones(3))
