"""The gradient of ``tr G`` from dense matrices, and that of real penalised steps."""

import math
from contextlib import ExitStack, contextmanager
from itertools import count
from unittest import mock

import torch
from scipy.linalg import hadamard
from torch import nn
from torch.utils.checkpoint import checkpoint

import labelnoise_torch as ln

from ...reference import flat, trainable

STRENGTH = 0.7
PENALTY = ln.TracePenalty(STRENGTH)


class Attention(nn.Module):
    def __init__(self, checkpointed=False):
        super().__init__()
        self.norm, self.mix = nn.LayerNorm(4), nn.MultiheadAttention(4, 2, batch_first=True)
        self.mix.requires_grad_(False).in_proj_bias.requires_grad_()
        self.norm.weight.data += torch.randn(4) / 3
        self.start, self.checkpointed = nn.Parameter(torch.randn(2, 4)), checkpointed

    def block(self, x):
        x = self.norm(x)
        return x + self.mix(x, x, x, need_weights=False)[0]

    def forward(self, x):
        x = x[..., None] * self.start
        x = checkpoint(self.block, x, use_reentrant=False) if self.checkpointed else self.block(x)
        return self.norm(x)[:, 0, :3]


def trace_gradient(model, outputs, loss, step=1e-5):
    """Central differences of ``tr(Jᵀ M J)``. ``M``, the Hessian of ``loss`` in the outputs, is held
    fixed, and only first derivatives of the model are taken."""
    z = outputs().detach()
    values, axes = torch.linalg.eigh(
        torch.autograd.functional.hessian(loss, z).reshape(z.numel(), -1)
    )
    columns = (axes * values.clamp_min(0).sqrt()).T[values > 1e-12]

    def trace():
        z, weights = outputs().flatten(), trainable(model)
        rows = (torch.autograd.grad(z, weights, c, True, allow_unused=True) for c in columns)
        return flat(g.to_dense() for row in rows for g in row if g is not None).square().sum()

    slopes = []
    for parameter in trainable(model):
        entries = parameter.data.view(-1)
        for index, value in enumerate(entries.tolist()):
            entries[index] = value + step
            ahead = trace()
            entries[index] = value - step
            slopes.append((ahead - trace()) / (2 * step))
            entries[index] = value
    return torch.stack(slopes)


@contextmanager
def balanced_probes(size, hold=1):
    """The probes are the rows of a Hadamard matrix, each for ``hold`` draws. So the mean over
    ``size`` of them is the expectation itself. A longer probe repeats its row.

    This replaces a private name, as real probes would need 10¹⁰ steps for the same accuracy.
    """
    rows, draws = torch.tensor(hadamard(size)), count()

    def signs(shape, like, generator):
        row = rows[next(draws) // hold % size]
        return row[torch.arange(math.prod(shape)) % size].reshape(shape).to(like)

    with ExitStack() as stack:
        for module in ("call", "classification", "custom"):
            stack.enter_context(mock.patch(f"labelnoise_torch.losses.{module}.signs", signs))
        yield


def resting(model, noise=None, penalty=PENALTY, **options):
    """An optimizer whose steps are too short to move a weight."""
    sgd = torch.optim.SGD(model.parameters(), 1e-300)
    return ln.NoisyOptimizer(sgd, noise, penalty=penalty, **{"seed": 0, **options})


def gradients(model, optimizer, loss, steps):
    rows = []
    for _ in range(steps):
        optimizer.zero_grad()
        with optimizer.noisy():
            value = loss()
        value.backward()
        optimizer.step()
        parts = (torch.zeros_like(p) if p.grad is None else p.grad for p in trainable(model))
        rows.append(flat(part.to_dense() for part in parts))
    return torch.stack(rows)


def added(model, loss, size=16, hold=1, noise=None):
    """The mean of what the penalty adds to the gradient, over its strength."""
    with balanced_probes(size, hold):
        penalised = gradients(model, resting(model, noise), loss, size)
    return (penalised - gradients(model, resting(model, noise, None), loss, size)).mean(
        0
    ) / STRENGTH


def assert_near(found, expected, rtol=1e-5):
    assert (found - expected).norm() < rtol * expected.norm()
