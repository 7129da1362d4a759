"""An Objective measures the model in its own modes, on all its data, in the weights asked for."""

import copy

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.checkpoint import checkpoint
from torch.utils.data import DataLoader, DistributedSampler, TensorDataset
from torchvision.ops import stochastic_depth

import labelnoise_torch as ln

from ..reference import dense_hessian, flat, gradient, mlp
from ..spy import Spy
from ..training import blobs
from ..watching import TRACE, exact

pytestmark = pytest.mark.usefixtures("float64")


class OwnNorm(nn.Module):
    """Nothing in its names says that it is a norm. It may keep its mean in a plain attribute."""

    def __init__(self, is_buffer=True):
        super().__init__()
        self.register_buffer("mu", torch.zeros(5)) if is_buffer else setattr(
            self, "mu", torch.zeros(5)
        )

    def forward(self, x):
        if self.training:
            self.mu.lerp_(x.detach().mean(0), 0.1)
        return x - (x.mean(0) if self.training else self.mu)


class Dropping(nn.Module):
    """Its buffer is named as a norm's would be."""

    def __init__(self):
        super().__init__()
        self.register_buffer("running_mean", torch.zeros(()))

    def forward(self, x):
        self.running_mean.lerp_(x.detach().mean(), 0.1)
        return stochastic_depth(x, 0.5, "row", self.training)


class Margin(nn.Module):
    def forward(self, x):
        return x + self.training


NORMS = {
    "batch norm": lambda: nn.BatchNorm1d(5),
    "own": OwnNorm,
    "attribute": lambda: OwnNorm(False),
}


@pytest.mark.parametrize("name", [*NORMS, "margin"])
def test_each_module_is_measured_in_the_mode_that_it_is_in_now(name):
    layer, (x, y) = {**NORMS, "margin": Margin}[name](), blobs()
    model = nn.Sequential(nn.Linear(4, 5), layer, Dropping(), nn.Tanh(), nn.Linear(5, 3))
    twin = copy.deepcopy(nn.Sequential(*model[:2], *model[3:]))
    evaluated, trained = (
        F.cross_entropy(twin.train(mode)(x), y).detach() for mode in (False, True)
    )
    objective = ln.Objective(model, (x, y), criterion=F.cross_entropy)
    running = ln.Objective(model, (x, y), criterion=F.cross_entropy, batch_statistics=False)
    torch.testing.assert_close(objective.loss(), trained)
    torch.testing.assert_close(running.loss(), evaluated if name in NORMS else trained)
    assert ("batch statistics" in ln.hessian_trace(objective, probes=2).route) == (name in NORMS)
    model.eval()
    torch.testing.assert_close(objective.loss(), evaluated)


class Attending(nn.Module):
    def forward(self, x):
        tokens, rate = x[..., None], 0.5 * self.training
        return F.scaled_dot_product_attention(tokens, tokens, tokens, dropout_p=rate)[..., 0]


@pytest.mark.parametrize("reentrant", [False, True])
@pytest.mark.parametrize("layer", [nn.Dropout, Attending])
def test_dropout_is_also_off_when_checkpointing_runs_it_again(layer, reentrant):
    model, (x, y) = nn.Sequential(nn.Linear(4, 3), layer(), nn.Linear(3, 3)), blobs()

    def loss_fn(model, batch):
        logits = checkpoint(model[1:], model[0](batch[0]), use_reentrant=reentrant)
        return F.cross_entropy(logits, batch[1])

    found = ln.Objective(model.train(), (x, y), loss_fn=loss_fn).gradient()
    torch.testing.assert_close(found, gradient(model.eval(), lambda: F.cross_entropy(model(x), y)))


class Block(nn.Linear):
    """It has weights, and calls dropout itself, as the attention of a transformer does."""

    def __init__(self, reentrant, margin=0.0, is_always_on=False):
        super().__init__(64, 64)
        self.reentrant, self.margin, self.is_always_on = reentrant, margin, is_always_on

    def drop(self, x):
        hidden = F.dropout(super().forward(x), 0.5, self.training or self.is_always_on)
        return hidden + self.margin * self.training

    def forward(self, x):
        if self.reentrant is None:
            return self.drop(x)
        return checkpoint(self.drop, x, use_reentrant=self.reentrant)


def nearly_fitted(block):
    """Its loss is far lower without dropout than with any draw of it."""
    model, x = nn.Sequential(nn.Linear(4, 64), block), blobs()[0]
    return model, (x, F.linear(model[0](x), block.weight, block.bias).detach() + 0.01)


@pytest.mark.parametrize("reentrant", [None, False, True])
def test_dropout_is_off_in_a_fitted_model(reentrant):
    model, (x, y) = nearly_fitted(Block(reentrant))
    found = ln.Objective(model.train(), (x, y), criterion=F.mse_loss).gradient()
    model[1].reentrant = None
    torch.testing.assert_close(found, gradient(model.eval(), lambda: F.mse_loss(model(x), y)))


def test_a_mask_that_a_layer_draws_itself_is_off_in_a_fitted_model():
    class Masking(nn.Linear):
        def forward(self, x):
            hidden = super().forward(x)
            return hidden * 2 * (torch.rand_like(hidden) < 0.5) if self.training else hidden

    model, (x, y) = nearly_fitted(Masking(64, 64))
    found = ln.Objective(model.train(), (x, y), criterion=F.mse_loss).gradient()
    torch.testing.assert_close(found, gradient(model.eval(), lambda: F.mse_loss(model(x), y)))


@pytest.mark.parametrize("reentrant", [False, True])
@pytest.mark.parametrize("options", [{"is_always_on": True}, {"margin": 0.05}])
def test_dropout_that_checkpointing_keeps_on_is_refused(options, reentrant):
    model, data = nearly_fitted(Block(reentrant, **options))
    objective = ln.Objective(model.train(), data, criterion=F.mse_loss)
    for measure in (ln.Objective.gradient, ln.hessian_trace, ln.top_eigenvalues):
        with pytest.raises(ValueError, match="Turn checkpointing off"):
            measure(objective)
    model[1].reentrant = None
    found = ln.Objective(model, data, criterion=F.mse_loss).loss()
    assert found.item() == pytest.approx((model[1].margin - 0.01) ** 2)


def test_a_measurement_inside_another_keeps_the_modes_of_the_last():
    model, data, inner = nn.Sequential(nn.Linear(4, 3), Margin()), blobs(), Spy()
    objective = ln.Objective(model, data, criterion=lambda z, y: z.square().mean())
    trained, _, evaluated = objective.loss(), model.eval(), objective.loss()
    ln.Objective.from_function(lambda x: inner(objective.loss()) or x.sum(), torch.ones(1)).loss()
    assert inner.items[-1] == evaluated != trained


@pytest.mark.parametrize("batches", [1, 2])
def test_a_check_on_part_of_a_batch_passes_no_warning_about_its_size_on(batches, recwarn):
    """The modes are checked on a few examples, and the weights of two batches on their thirds."""
    model, (x, y), fixed = mlp(4, 3).train(), blobs(12), torch.ones(12, 3)

    def criterion(z, y):
        return F.cross_entropy(z, y) + F.mse_loss(z, fixed)

    found = ln.Objective(model, [(x, y)] * batches, criterion=criterion).loss()
    torch.testing.assert_close(found, criterion(model(x), y).detach())
    assert not [str(each.message) for each in recwarn if "target size" in str(each.message)]


def test_a_target_of_the_wrong_size_still_brings_its_warning():
    objective = ln.Objective(mlp(4, 1), (blobs()[0], torch.ones(24)), criterion=F.mse_loss)
    with pytest.warns(UserWarning, match="target size"):
        objective.loss()


@pytest.mark.parametrize("shuffle", [False, True])
def test_the_loader_of_one_rank_stands_for_all_the_data(shuffle):
    model, data = mlp(4, 3), TensorDataset(*blobs(23))
    share = DataLoader(data, 4, sampler=DistributedSampler(data, 3, 1, shuffle))
    found = ln.Objective(model, share, criterion=F.cross_entropy).loss()
    torch.testing.assert_close(found, F.cross_entropy(model(data[:][0]), data[:][1]).detach())


def test_a_share_that_cannot_be_undone_is_refused():
    from accelerate.data_loader import prepare_data_loader

    share = prepare_data_loader(DataLoader(TensorDataset(*blobs()), 4), None, 2, 0)
    with pytest.raises(ValueError, match="distributed=True"):
        ln.Objective(mlp(4, 3), share, criterion=F.cross_entropy)


class Head(nn.Module):
    def __init__(self, layer):
        super().__init__()
        self.layer = layer

    def forward(self, features, target):
        return F.cross_entropy(self.layer(features), target)


def parts():
    """A network, the diagonal of its Hessian, and its data."""
    whole, (x, y) = mlp(4, 5, 3), blobs()
    return whole, dense_hessian(whole, lambda: F.cross_entropy(whole(x), y)).diagonal(), (x, y)


@pytest.mark.parametrize(
    ("choose", "entries"),
    [
        (lambda whole: None, slice(25)),
        (lambda whole: "0", slice(25)),
        (lambda whole: ["criterion.*", "*.bias"], slice(20, None)),
        (lambda whole: reversed([*whole.parameters()]), slice(None)),
        (lambda whole: whole[0].weight.requires_grad_(False), slice(20)),
    ],
)
def test_parameters_chooses_the_weights(choose, entries):
    whole, diagonal, data = parts()
    objective = ln.Objective(whole[:2], data, criterion=Head(whole[2]), parameters=choose(whole))
    assert torch.equal(objective.point(), flat(whole.parameters())[entries])
    assert ln.hessian_trace(objective, method="exact").value == pytest.approx(
        diagonal[entries].sum()
    )


@pytest.mark.parametrize(
    ("choice", "words"),
    [("head", "matches no.*0.weight"), ([], "empty"), ([torch.ones(1)], "Tensor")],
)
def test_a_choice_of_nothing_is_refused(choice, words):
    with pytest.raises((ValueError, TypeError), match=words):
        ln.Objective(mlp(4, 3), blobs(), criterion=F.cross_entropy, parameters=choice)


@pytest.mark.parametrize("where", ["criterion", "closure", "head alone", "probe", "two optimizers"])
def test_a_monitor_measures_the_weights_that_the_optimizers_train(where):
    whole, diagonal, data = parts()
    first, last = (torch.optim.SGD(whole[place].parameters()) for place in (0, 2))
    every = torch.optim.SGD(whole.parameters())
    model, criterion, optimizer = {
        "criterion": (whole[:2], Head(whole[2]), every),
        "closure": (whole[:2], lambda z, y: F.cross_entropy(whole[2](z), y), every),
        "head alone": (whole, F.cross_entropy, last),
        "probe": (whole[:2], lambda z, y: F.cross_entropy(whole[2](z), y), last),
        "two optimizers": (whole, F.cross_entropy, [first, last]),
    }[where]
    tracker = ln.Tracker(model, [exact()], data=data, criterion=criterion, optimizer=optimizer)
    truth = diagonal[25 * (optimizer is last) :].sum()
    assert tracker.measure()[TRACE] == pytest.approx(truth)


def test_a_layer_in_a_closure_is_switched_off_once_it_begins_to_drop():
    from timm.layers import DropPath

    model, drop, (x, y) = mlp(4, 3), DropPath(0.0), blobs()
    objective = ln.Objective(model, (x, y), criterion=lambda z, y: F.cross_entropy(drop(z), y))
    before, drop.drop_prob = objective.loss(), 0.5
    assert objective.loss() == before == F.cross_entropy(model(x), y)
