"""A loader stands for the examples that training sees over many epochs."""

import pytest
import torch
import torch.nn.functional as F
from torch.utils.data import BatchSampler, DataLoader, SubsetRandomSampler, TensorDataset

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
    "in order, so the last are never seen": (lambda: DataLoader(DATA, 4, drop_last=True), range(4)),
}


@pytest.mark.parametrize("name", LOADERS)
def test_drop_last_hides_only_what_training_never_sees(name):
    make, seen = LOADERS[name]
    model, (x, y), loader = mlp(4, 5, 3), DATA[list(seen)], make()
    length, state = len(loader), torch.get_rng_state()
    found = ln.Objective(model, loader, criterion=F.cross_entropy).loss()
    torch.testing.assert_close(found, F.cross_entropy(model(x), y).detach())
    assert torch.get_rng_state().equal(state) and len(list(loader)) == length
