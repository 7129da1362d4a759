"""Models with more weights than a rank may hold whole, and their data."""

from dataclasses import dataclass
from typing import Any

import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.checkpoint import checkpoint

import labelnoise_torch as ln


def mlp(activation):
    """No size divides by four, and the last layer leaves a rank without any row."""
    sizes = [nn.Linear(10, 251), nn.Linear(251, 251), nn.Linear(251, 30), nn.Linear(30, 3)]
    return nn.Sequential(*[part for layer in sizes for part in (layer, activation())][:-1])


def with_batch_norm():
    model = mlp(nn.ReLU)
    model.insert(3, nn.BatchNorm1d(251))
    return model


def with_a_frozen_base():
    model = mlp(nn.Tanh)
    model[:-1].requires_grad_(False)
    model[0].requires_grad_(True)
    return model


class Language(nn.Module):
    """Its table is also its last layer, and its block has dropout and is checkpointed."""

    def __init__(self):
        super().__init__()
        self.table = nn.Embedding(101, 64)
        self.block = nn.TransformerEncoderLayer(64, 4, 384, 0.1, "gelu", batch_first=True)
        nn.init.normal_(self.table.weight, std=0.1)

    def forward(self, tokens):
        hidden = checkpoint(self.block, self.table(tokens), use_reentrant=False)
        return F.linear(hidden, self.table.weight).mT


def deep():
    torch.manual_seed(0)
    layers = [part for _ in range(10) for part in (nn.Linear(400, 400), nn.Tanh())]
    return nn.Sequential(*layers, nn.Linear(400, 3)), (torch.randn(4, 400), torch.arange(4) % 3)


def many_examples():
    torch.manual_seed(0)
    x, y = torch.randn(8000, 10), torch.arange(8000) % 3
    return mlp(nn.ReLU), list(zip(x.split(1000), y.split(1000), strict=True))


def by_hand(outputs, labels):
    return (outputs - F.one_hot(labels, 3)).square().mean()


@dataclass(frozen=True)
class Case:
    network: Any
    criterion: Any = F.cross_entropy
    probes: int = 12
    is_hybrid: bool = False  # two replicas of two shards

    def model(self):
        torch.manual_seed(0)
        return self.network()

    def batches(self):
        """Rank 0 gets two of these, ranks 1 and 2 one each, and rank 3 none."""
        generator, sizes = torch.Generator().manual_seed(0), [9, 8, 5, 6]
        if self.network is Language:
            tokens = torch.randint(101, (28, 6), generator=generator)
            x, y = tokens[:, :-1], tokens[:, 1:]
        else:
            x, y = torch.randn(28, 10, generator=generator), torch.arange(28) % 3
        return list(zip(x.split(sizes), y.split(sizes), strict=True))


CASES = {
    "relu": Case(lambda: mlp(nn.ReLU), is_hybrid=True),
    "language": Case(Language, probes=4),
    "by hand": Case(lambda: mlp(nn.ReLU), by_hand, probes=2),
    "tanh": Case(lambda: mlp(nn.Tanh)),
    "batch norm": Case(with_batch_norm, probes=40),
    "frozen base": Case(with_a_frozen_base),
    "by hand, at length": Case(lambda: mlp(nn.ReLU), by_hand, probes=24),
}
QUICK = ["relu", "language", "by hand"]


def trained(model, is_watched, batches):
    """Three steps of Adam. Unsharded, one process takes the batches of all four."""
    optimizer = torch.optim.Adam(model.parameters(), 1e-3)
    monitors = ln.HessianTraceMonitor(3, probes=16), ln.SpectrumMonitor(3, density=False)
    options = {"criterion": F.cross_entropy, "optimizer": optimizer, "data": batches}
    tracker = ln.Tracker(model, list(monitors), **options) if is_watched else None
    for _ in range(3):
        optimizer.zero_grad()
        F.cross_entropy(model(batches[0][0]), batches[0][1]).backward()
        optimizer.step()
        last = tracker.step() if tracker else None
    return last
