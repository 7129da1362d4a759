"""Small networks on their manifolds, and the limit of Adam written out with dense matrices."""

from functools import cache

import torch
import torch.nn.functional as F
from torch import nn
from torch.func import jacrev

import labelnoise_torch as ln


def half_squared_error(output, target):
    return F.mse_loss(output, target) / 2


def outputs_of(points, inputs, width):
    """Of a tanh network without biases, for each row of ``points``."""
    first, second = points.tensor_split([width * inputs.shape[-1]], -1)
    hidden = (inputs @ first.unflatten(-1, (width, -1)).mT).tanh()
    return hidden @ second.unflatten(-1, (-1, width)).mT


def network(inputs, width, outputs):
    layers = nn.Linear(inputs, width, bias=False), nn.Tanh(), nn.Linear(width, outputs, bias=False)
    return nn.Sequential(*layers)


def reference_problem():
    model, inputs = network(2, 3, 1), torch.tensor([[1, 0.3], [-0.4, 1], [0.7, -0.9]])
    model[0].weight.data = torch.tensor([[1.2, -0.5], [0.4, 1.1], [-0.9, 0.6]])
    model[2].weight.data = torch.tensor([[1.5, -1, 0.8]])
    data = inputs, model(inputs).detach()
    return model, data, ln.Objective(model, data, criterion=half_squared_error)


def _unfitted_classifier():
    torch.manual_seed(0)
    model, data = network(3, 6, 3), (torch.randn(4, 3), torch.arange(4) % 3)
    for parameter in model.parameters():
        parameter.data *= 2.5
    objective = ln.Objective(model, data, criterion=F.cross_entropy)
    return model, data, objective.under(ln.LabelNoise(flip=0.2))


@cache
def _minimiser():
    return ln.Manifold(_unfitted_classifier()[2]).project(rtol=1e-2)


def classifier():
    x, (model, data, objective) = _minimiser(), _unfitted_classifier()
    objective.load(x)
    return model, data, objective


def adam_drift(gradients, chances, x, v, rate, forgetting, ratios=1.0, eps=0.0, batch=1):
    """``gradients(x)`` has the gradient noise of every outcome of every example, with the law of
    the labels held fixed. Returns the drift, the diagonal of the covariance, and the projector."""

    def variances(x):
        return chances @ gradients(x).square() / batch

    g, slopes, rho = gradients(x), jacrev(variances)(x), forgetting / rate * torch.ones_like(x)
    s = ratios / (v.sqrt() + eps)
    root = g * chances.sqrt()[:, None]  # of the Hessian, as c = 1 / batch
    gram, pushed = root * s @ root.T, root * s
    response = torch.zeros_like(x)
    for shift in rho.unique():
        m = pushed.T @ torch.linalg.solve(gram + shift * torch.eye(len(gram)), pushed)
        skew = chances @ (g.square() * (g @ (s.diag() - m))) / batch**2
        response += (rho == shift) * shift * ((m * slopes).sum(1) / (4 * batch) + skew / 2)
    projector = torch.eye(len(x)) - pushed.T @ torch.linalg.pinv(gram, 1e-10) @ root
    drift = -s * (s @ slopes) / 4 + response / (v.sqrt() * (v.sqrt() + eps))
    return projector @ drift, variances(x), projector


def squared_error_noise(inputs, width):
    """For labels ± 1."""

    def gradients(x):
        rows = jacrev(lambda x: outputs_of(x, inputs, width)[:, 0])(x)
        return torch.cat([rows, -rows])

    return gradients, torch.full((2 * len(inputs),), 0.5 / len(inputs))


def flip_noise(data, width, flip, classes=3):
    rows = F.one_hot(data[1], classes) * (1 - flip * classes / (classes - 1)) + flip / (classes - 1)

    def gradients(x):
        jacobian = jacrev(lambda x: outputs_of(x, data[0], width))(x)
        return ((rows[:, None] - torch.eye(classes)) @ jacobian).flatten(0, 1)

    return gradients, rows.flatten() / len(rows)
