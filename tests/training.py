"""Real Trainers around small modules."""

import lightning as L
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

import labelnoise_torch as ln

QUIET = {
    "accelerator": "cpu",
    "logger": False,
    "enable_checkpointing": False,
    "enable_progress_bar": False,
    "enable_model_summary": False,
}
FLIP = ln.LabelNoise(flip=0.2)


def trainer(**options):
    return L.Trainer(**{**QUIET, **options})


def blobs(examples=24):
    generator = torch.Generator().manual_seed(1)
    return torch.randn(examples, 4, generator=generator), torch.arange(examples) % 3


def loader(examples=24, batch_size=4, **options):
    return DataLoader(TensorDataset(*blobs(examples)), batch_size, **options)


class Classifier(L.LightningModule):
    """``noise="bare"`` leaves the optimizer unwrapped."""

    def __init__(self, noise=FLIP, middle=nn.Identity, seed=0, **sgd):
        super().__init__()
        torch.manual_seed(0)
        self.net = nn.Sequential(nn.Linear(4, 12), middle(), nn.Tanh(), nn.Linear(12, 3))
        self.noise, self.seed, self.sgd = noise, seed, {"lr": 0.1, **sgd}

    def training_step(self, batch, batch_idx):
        return F.cross_entropy(self.net(batch[0]), batch[1])

    def configure_optimizers(self):
        sgd = torch.optim.SGD(self.parameters(), **self.sgd)
        if self.noise == "bare":
            return sgd
        return ln.NoisyOptimizer(sgd, self.noise, module=self, seed=self.seed)


def same_state(first, second):
    first, second = (
        each if isinstance(each, dict) else each.state_dict() for each in (first, second)
    )
    return all(torch.equal(a, b) for a, b in zip(first.values(), second.values(), strict=True))
