"""A pickle or a copy of the wrapper goes on with its run, and names only public classes."""

import copy
import io
import pickle
from operator import attrgetter

import pytest
import torch
import torch.nn.functional as F

import labelnoise_torch as ln

from ..reference import mlp
from ..training import FLIP, blobs, same_state

X, Y = blobs()
CLONES = {"copy": copy.deepcopy, "pickle": lambda value: pickle.loads(pickle.dumps(value))}
every_clone = pytest.mark.parametrize("clone", CLONES.values(), ids=CLONES)


def tenth_of(x):
    return x[:, None] / 10


SETTINGS = {
    "labels": {"noise": FLIP},
    "isotropic": {"noise": ln.IsotropicNoise(0.1)},
    "covariance": {"noise": ln.CovarianceNoise(tenth_of)},
    "penalty": {"noise": FLIP, "penalty": ln.TracePenalty(0.1, every=2)},
}


class Tagged(ln.NoisyOptimizer):
    def __init__(self, optimizer, noise, tag):
        super().__init__(optimizer, noise, seed=0)
        self.tag, self._count = tag, 3


def started(kind=ln.NoisyOptimizer, **settings):
    model = mlp(4, 3)
    optimizer = kind(torch.optim.SGD(model.parameters(), 0.1, momentum=0.9), **settings)
    return train(model, optimizer, 3)


def train(model, optimizer, steps):
    for _ in range(steps):
        optimizer.zero_grad()
        with optimizer.noisy():
            F.cross_entropy(model(X), Y).backward()
        optimizer.step()
    return model, optimizer


@every_clone
@pytest.mark.parametrize("setting", SETTINGS)
def test_a_clone_goes_on_bit_for_bit(clone, setting):
    original = started(**SETTINGS[setting])
    cloned = clone(original)
    assert same_state(train(*original, 3)[0], train(*cloned, 3)[0])
    assert cloned[1].state_dict()["param_groups"] == original[1].state_dict()["param_groups"]


@every_clone
@pytest.mark.filterwarnings("error")
def test_a_clone_keeps_its_place_in_a_step_and_the_choice_of_labels(clone):
    _, optimizer = started(noise=FLIP)
    optimizer.perturb(Y, 3)
    cloned = clone(optimizer)
    assert torch.equal(cloned.perturb(Y, 3), optimizer.perturb(Y, 3))
    z = X[:, :3].clone().requires_grad_()
    with cloned.noisy():
        loss = F.cross_entropy(z, Y)
    assert loss == F.cross_entropy(z, Y)


@every_clone
def test_a_subclass_keeps_its_attributes_and_a_scheduler_is_left_behind(clone):
    model, optimizer = started(Tagged, noise=FLIP, tag=["mine"])
    scheduler = torch.optim.lr_scheduler.StepLR(optimizer, 1)
    own, cloned = clone((model, optimizer))
    assert type(cloned) is Tagged and (cloned.tag, cloned._count) == (["mine"], 3)
    train(own, cloned, 1)
    assert cloned.slow_time > scheduler.optimizer.slow_time


def test_a_shallow_copy_shares_the_run():
    model, optimizer = started(noise=FLIP)
    assert train(model, copy.copy(optimizer), 1)[1].slow_time == optimizer.slow_time


def test_a_pickle_names_only_public_classes():
    class Listing(pickle.Unpickler):
        def find_class(self, module, name):
            if module.startswith("labelnoise_torch"):
                names.add(name)
            return super().find_class(module, name)

    names = set()
    Listing(io.BytesIO(pickle.dumps(started(**SETTINGS["penalty"])))).load()
    assert names == {"NoisyOptimizer", "LabelNoise", "TracePenalty"}


def test_a_pickle_of_a_newer_release_is_refused():
    state = started(noise=FLIP)[1].__getstate__()
    state["_run"]["format"] += 1
    with pytest.raises(ValueError, match="Upgrade"):
        object.__new__(ln.NoisyOptimizer).__setstate__(state)


class Owner(torch.nn.Linear):
    """It holds its optimizer and its scheduler, and the optimizer's noise holds it."""

    def __init__(self):
        super().__init__(4, 3)
        sgd = torch.optim.SGD(self.parameters(), 0.1, momentum=0.9)
        self.optimizer = ln.NoisyOptimizer(sgd, ln.CovarianceNoise(self.factor))
        self.scheduler = torch.optim.lr_scheduler.StepLR(self.optimizer, 1, gamma=0.5)

    def factor(self, x):
        return x[:, None] * self.bias.norm()

    def fit(self):
        for _ in range(2):
            train(self, self.optimizer, 1)
            self.scheduler.step()
        return self


@every_clone
@pytest.mark.parametrize("first", ["optimizer", "scheduler", "optimizer.noise", "weight"])
def test_a_reference_cycle_is_cloned_from_any_of_its_members(clone, first):
    original = Owner().fit()
    _, cloned = clone((attrgetter(first)(original), original))
    assert cloned.scheduler.optimizer is cloned.optimizer is not original.optimizer
    assert same_state(original.fit(), cloned.fit())
    assert cloned.optimizer.slow_time == original.optimizer.slow_time


@every_clone
def test_what_is_hung_on_the_wrapper_is_left_behind_as_on_any_optimizer(clone):
    model, optimizer = started(noise=FLIP)
    optimizer.scheduler = torch.optim.lr_scheduler.LambdaLR(optimizer, lambda _: 1.0)
    optimizer.last_loss = model(X).sum()
    assert clone(optimizer).slow_time == optimizer.slow_time
