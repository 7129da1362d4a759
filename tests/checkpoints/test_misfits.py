"""A checkpoint that does not fit is refused by its cause, and the model is left as it was."""

import pytest
import torch
from torch import nn

import labelnoise_torch as ln

from ..training import blobs, same_state
from .models import network, objective_of


def without(*names):
    return {name: each for name, each in network(1).state_dict().items() if name not in names}


MISFITS = {
    "wider": (lambda: network(1, 9).state_dict(), r"0.weight in the shape \(9, 4\).*\(6, 4\)"),
    "deeper": (lambda: network(1).append(nn.Linear(3, 3)).state_dict(), "4.weight.*model lacks"),
    "a missing weight": (lambda: without("3.bias"), "lacks 3.bias"),
    "the first is missing": (lambda: without("0.weight"), "lacks 0.weight"),
    "parameters alone": (lambda: dict(network(1).named_parameters()), "buffers 1.running_mean"),
    "another model": (lambda: nn.GRU(2, 2).state_dict(), "none of the model's weights"),
    "nothing": (dict, "no tensors"),
    "diverged": (lambda: without() | {"3.bias": torch.full((3,), torch.nan)}, "3.bias.*NaN"),
    "quantised": (lambda: without() | {"3.bias": torch.ones(3).char()}, "3.bias as torch.int8"),
    "two": (lambda: {"model": without(), "ema": network(2).state_dict()}, "'model' or key='ema'"),
}


@pytest.mark.parametrize("name", MISFITS)
def test_a_misfit(name):
    model, (make, words) = network(), MISFITS[name]
    with pytest.raises(ValueError, match=words):
        objective_of(model).load(make())
    assert same_state(model, network())


@pytest.mark.parametrize(("key", "seed"), [("", 1), ("ema", 2)])
def test_an_average_inside_the_model_is_chosen_by_its_key(key, seed):
    saved = without() | network(2).state_dict(prefix="ema.module.")
    objective_of(model := network()).load(saved, key=key)
    assert same_state(model, network(seed))


def test_weights_that_are_not_measured_are_loaded_too():
    objective_of(model := network(), parameters="3").load(without("1.num_batches_tracked"))
    assert same_state(model, network(1))


def test_a_frozen_base_may_be_left_out_only_as_a_whole():
    objective = objective_of(model := network()[:3].requires_grad_(False).append(nn.Linear(6, 3)))
    objective.load({name: each for name, each in without().items() if name.startswith("3.")})
    assert same_state(model[:3], network()[:3]) and same_state(model[3], network(1)[3])
    with pytest.raises(ValueError, match=r"lacks 0.bias"):
        objective.load(without("0.bias"))
    with pytest.raises(ValueError, match=r"body.weight.*model lacks"):
        objective.load(nn.ModuleDict({"body": nn.Linear(4, 6), "head": model[3]}).state_dict())


def test_untied_weights_do_not_fit_a_model_that_ties_them():
    model, saved = (nn.Sequential(nn.Linear(4, 4), nn.Linear(4, 4)) for _ in range(2))
    model[1].weight = model[0].weight
    with pytest.raises(ValueError, match=r"0.weight, 1.weight, which the model ties"):
        objective_of(model).load(saved.state_dict())


class Scaled(nn.Linear):
    factor = 1

    def get_extra_state(self):
        return {"factor": self.factor}

    def set_extra_state(self, state):
        self.factor = state["factor"]


def test_extra_state_is_loaded_or_else_nothing():
    model, saved = Scaled(4, 3), Scaled(4, 3).state_dict()
    before = model.weight.clone()
    with pytest.raises(KeyError):
        objective_of(model).load(saved | {"_extra_state": {}})
    assert torch.equal(model.weight, before)
    objective_of(model).load(saved | {"_extra_state": {"factor": 2}})
    assert model.factor == 2 and torch.equal(model.weight, saved["weight"])


def test_what_is_no_checkpoint(tmp_path):
    objective = objective_of(network())
    with pytest.raises(FileNotFoundError, match="no checkpoint at"):
        objective.load(tmp_path / "a.pt")
    with pytest.raises(ValueError, match="measure_checkpoints"):
        objective.load(tmp_path)
    with pytest.raises(TypeError, match=r"state_dict\(\), got Sequential"):
        objective.load(network(1))


def test_measured_weights_outside_the_model():
    outside, model = nn.Parameter(torch.ones(())), network()
    options = {"loss_fn": lambda m, b: (outside * m(b[0])).sum(), "parameters": outside}
    with pytest.raises(ValueError, match="outside the model"):
        ln.Objective(model, blobs(), **options).load(model.state_dict())
