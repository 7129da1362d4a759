"""Losses as users write them. Each takes the outputs, the target, and ``optimizer.perturb``."""

from dataclasses import dataclass
from typing import Any

import pytest
import torch
import torch.nn.functional as F
from timm.loss import LabelSmoothingCrossEntropy, SoftTargetCrossEntropy
from torchvision.ops import sigmoid_focal_loss

import labelnoise_torch as ln

from ..reference import mlp

FLIP, SIGNS = ln.LabelNoise(flip=0.3), ln.LabelNoise(std=0.8)
GAUSSIAN = ln.LabelNoise(std=0.8, distribution="gaussian")


def focal_terms(z, y):
    terms = F.cross_entropy(z, y, reduction="none")
    return (1 - (-terms).exp()) ** 2 * terms


def dice(z, y):
    p, rows = z.softmax(1), F.one_hot(y, 3).to(z)
    return 1 - (2 * (p * rows).sum(0) / (p + rows).sum(0)).mean()


def with_dice(z, y):
    return F.cross_entropy(z, y) + dice(z, y)


def cauchy(z, y):
    """Not convex in its outputs."""
    return (z - y).square().log1p().sum(1)


def log_cosh(z, y):
    return (z - y).cosh().log().mean(1)


def distance(z, y):
    """The labels of an example interact."""
    return ((z - y).square().sum(1) + 1).sqrt()


def learnt_variance(z, y):
    return F.gaussian_nll_loss(z[:, :1], y[:, :1], z[:, 1:2].exp())


def fused(z, y):
    return F.linear_cross_entropy(z, torch.tensor([[1.0, 2, 0], [0, -1, 1], [2, 0, 1]]).to(z), y)


@dataclass(frozen=True)
class Case:
    criterion: Any
    labels: str
    noise: Any
    by_hand: bool = False

    def data(self, examples):
        model, x = mlp(2, 4, 3), torch.randn(examples, 2)
        model[-1].weight.data *= 4
        z = model(x).detach()
        targets = {
            "real": z + 0.7 + 0.3 * torch.randn_like(z),
            "classes": z.argmax(1),
            "rows": (3 * z).softmax(1),
            "logs": (3 * z).log_softmax(1),
            "bits": (z > 0).to(z),
        }
        return model, x, targets[self.labels]

    def loss(self, optimizer, z, y):
        classes = 3 if self.labels in ("classes", "rows") else None
        return self.criterion(z, optimizer.perturb(y, classes) if self.by_hand else y)

    def objective(self, model, data):
        optimizer = ln.NoisyOptimizer(torch.optim.SGD(model.parameters()), self.noise)
        clean = ln.Objective(model, data, loss_fn=lambda m, b: self.loss(optimizer, m(b[0]), b[1]))
        return clean.under(self.noise)


def custom(fn, labels):
    return ln.CustomLoss(fn, labels=labels)


def binary_focal(z, y):
    return sigmoid_focal_loss(z, y).mean(1)


# Those that are a mean over the examples, whose expectation can be written out.
BY_EXAMPLE = {
    "huber": Case(torch.nn.HuberLoss(delta=0.9), "real", SIGNS),
    "huber_gaussian": Case(F.huber_loss, "real", GAUSSIAN),
    "huber_by_hand": Case(F.huber_loss, "real", SIGNS, True),
    "smooth_l1": Case(torch.nn.SmoothL1Loss(beta=0.5), "real", SIGNS),
    "smooth_l1_gaussian": Case(torch.nn.SmoothL1Loss(beta=0.5), "real", GAUSSIAN),
    "l1": Case(F.l1_loss, "real", SIGNS),
    "l1_gaussian": Case(F.l1_loss, "real", GAUSSIAN),
    "gaussian_nll": Case(learnt_variance, "real", SIGNS),
    "fixed_variance": Case(lambda z, y: F.gaussian_nll_loss(z, y, 0.5), "real", GAUSSIAN),
    "kl": Case(lambda z, y: F.kl_div(z.log_softmax(1), y, reduction="batchmean"), "rows", FLIP),
    "kl_of_logs": Case(
        lambda z, y: F.kl_div(z.log_softmax(1), y, reduction="none", log_target=True).mean(),
        "logs",
        FLIP,
    ),
    "custom_focal": Case(custom(focal_terms, "classes"), "classes", FLIP),
    "custom_rows": Case(custom(lambda z, y: distance(z.softmax(1), y), "classes"), "rows", FLIP),
    "custom_binary": Case(custom(binary_focal, "binary"), "bits", FLIP),
    "custom_cauchy": Case(custom(cauchy, "real"), "real", SIGNS),
    "custom_log_cosh": Case(custom(log_cosh, "real"), "real", GAUSSIAN),
    "custom_distance": Case(custom(distance, "real"), "real", SIGNS),
    "focal": Case(lambda z, y: focal_terms(z, y).mean(), "classes", FLIP),
    "binary_focal": Case(lambda z, y: binary_focal(z, y).mean(), "bits", FLIP, True),
    "timm_smoothing": Case(LabelSmoothingCrossEntropy(), "classes", FLIP, True),
    "timm_soft": Case(SoftTargetCrossEntropy(), "rows", FLIP, True),
    "squares": Case(lambda z, y: (z - y).square().mean(), "real", GAUSSIAN, True),
    "log_cosh": Case(lambda z, y: log_cosh(z, y).mean(), "real", GAUSSIAN, True),
}
if hasattr(F, "linear_cross_entropy"):
    BY_EXAMPLE["fused"] = Case(fused, "classes", FLIP)

SAMPLED = {
    "dice": Case(with_dice, "classes", FLIP, True),
    "root": Case(lambda z, y: F.mse_loss(z, y).sqrt(), "real", SIGNS),
    "hardest": Case(
        lambda z, y: F.cross_entropy(z, y, reduction="none").topk(2).values.mean(), "classes", FLIP
    ),
    "custom_gaussian_distance": Case(custom(distance, "real"), "real", GAUSSIAN),
}


def sweep(names, quick):
    """All these cases for ``make test-long``, and the ``quick`` ones for ``make test`` too."""
    assert set(quick) <= set(names)
    return [pytest.param(name, marks=() if name in quick else pytest.mark.long) for name in names]
