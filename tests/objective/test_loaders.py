"""A loader stands for the examples that training sees over many epochs."""

import pytest
import torch
import torch.nn.functional as F
from lightning.pytorch.utilities import CombinedLoader
from torch.utils.data import (
    BatchSampler,
    DataLoader,
    RandomSampler,
    SubsetRandomSampler,
    TensorDataset,
    WeightedRandomSampler,
)

import labelnoise_torch as ln

from ..reference import mlp
from ..training import blobs

DATA = TensorDataset(*blobs(7))


class OwnLoader(DataLoader):
    def __iter__(self):
        yield from super().__iter__()


class OwnBatches(BatchSampler):
    pass


def subset():
    return SubsetRandomSampler([0, 2, 3, 5, 6])


LOADERS = {
    "shuffled": (lambda: DataLoader(DATA, 4, shuffle=True, drop_last=True), range(7)),
    "all in the last batch": (lambda: DataLoader(DATA, 6, True, drop_last=True), range(7)),
    "a subclass": (lambda: OwnLoader(DATA, 4, shuffle=True, drop_last=True), range(7)),
    "a subset": (lambda: DataLoader(DATA, 3, sampler=subset(), drop_last=True), [0, 2, 3, 5, 6]),
    "a batch sampler": (
        lambda: DataLoader(DATA, batch_sampler=OwnBatches(subset(), 3, drop_last=True)),
        [0, 2, 3, 5, 6],
    ),
    "with replacement": (lambda: DataLoader(DATA, 3, sampler=RandomSampler(DATA, True)), range(7)),
    "a long epoch": (lambda: DataLoader(DATA, 3, sampler=RandomSampler(DATA, False, 9)), range(7)),
    "in order, so the last are never seen": (lambda: DataLoader(DATA, 4, drop_last=True), range(4)),
}


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("name", LOADERS)
def test_drop_last_hides_only_what_training_never_sees(name):
    make, seen = LOADERS[name]
    model, (x, y), loader = mlp(4, 5, 3), DATA[list(seen)], make()
    length, state = len(loader), torch.get_rng_state()
    found = ln.Objective(model, loader, criterion=F.cross_entropy).loss()
    torch.testing.assert_close(found, F.cross_entropy(model(x), y).detach())
    assert torch.get_rng_state().equal(state) and len(list(loader)) == length


@pytest.mark.parametrize(
    "sampler", [RandomSampler(DATA, num_samples=4), WeightedRandomSampler([1, 2, 3, 4], 7)]
)
def test_a_sampler_that_draws_other_examples_each_epoch_is_pointed_out(sampler):
    with pytest.warns(UserWarning, match="one fixed draw"):
        ln.Objective(mlp(4, 5, 3), DataLoader(DATA, 2, sampler=sampler), criterion=F.cross_entropy)


@pytest.mark.parametrize("columns", [1, 2])
def test_a_list_of_like_tensors_is_one_batch_if_the_loss_takes_it_as_one(columns):
    model, x = mlp(4, 5, 4), torch.randn(6, 4)
    batch = next(iter(DataLoader(TensorDataset(*[x, -x][:columns]), 6)))
    with pytest.warns(UserWarning, match="tuple"):
        found = ln.Objective(model, batch, loss_fn=lambda m, b: F.mse_loss(m(b[0]), b[-1])).loss()
    torch.testing.assert_close(found, F.mse_loss(model(x), batch[-1]).detach())
    found = ln.Objective(model, list(x.split(3)), loss_fn=lambda m, b: F.mse_loss(m(b), b)).loss()
    torch.testing.assert_close(found, F.mse_loss(model(x), x).detach())


@pytest.mark.parametrize("wrap", [dict, CombinedLoader, lambda loaders: list(loaders.values())])
def test_several_loaders_are_refused_with_a_fix(wrap):
    loaders = wrap({"a": DataLoader(DATA, 4), "b": DataLoader(DATA, 4)})
    with pytest.raises(TypeError, match="several loaders"):
        ln.Objective(mlp(4, 5, 3), loaders, loss_fn=lambda m, b: m(b["a"][0]).sum())
