"""Slow answers that use nothing of the package: first derivatives and finite differences."""

from itertools import pairwise

import torch
import torch.nn.functional as F
from torch import nn


def trainable(model):
    return [p for p in model.parameters() if p.requires_grad]


def flat(tensors):
    return torch.cat([t.detach().reshape(-1) for t in tensors])


def gradient(model, loss):
    model.zero_grad()
    loss().backward()
    return flat(
        torch.zeros_like(p) if p.grad is None else p.grad.to_dense() for p in trainable(model)
    )


def dense_hessian(model, loss, step=1e-6):
    """Central differences of the gradient of ``loss()``, for a float64 model."""
    model.eval()
    columns = []
    for parameter in trainable(model):
        entries = parameter.data.view(-1)
        for index, value in enumerate(entries.tolist()):
            entries[index] = value + step
            ahead = gradient(model, loss)
            entries[index] = value - step
            behind = gradient(model, loss)
            entries[index] = value
            columns.append((ahead - behind) / (2 * step))
    model.zero_grad()
    return torch.stack(columns)


def mlp(*sizes, activation=nn.Tanh):
    layers = [part for pair in pairwise(sizes) for part in (nn.Linear(*pair), activation())]
    return nn.Sequential(*layers[:-1])


def fit(model, loss, iterations=2000):
    """Drive ``loss()`` to its minimum with LBFGS."""
    optimizer = torch.optim.LBFGS(
        model.parameters(),
        max_iter=iterations,
        tolerance_grad=1e-13,
        tolerance_change=0,
        line_search_fn="strong_wolfe",
    )

    def closure():
        optimizer.zero_grad()
        value = loss()
        value.backward()
        return value

    optimizer.step(closure)
    model.zero_grad()
    return model


def fitted_regressor(examples=5, sizes=(3, 8, 1)):
    model, x, y = mlp(*sizes), torch.randn(examples, sizes[0]), torch.randn(examples, sizes[-1])
    return fit(model, lambda: F.mse_loss(model(x), y)), (x, y)


def smoothing(flip, classes):
    return flip * classes / (classes - 1)
