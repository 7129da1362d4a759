"""A LightningModule brings its own loss."""

import lightning as L
import pytest
import torch
import torch.nn.functional as F
from torchmetrics import Accuracy

import labelnoise_torch as ln

from ..training import FLIP, Classifier, blobs, loader, trainer


class Busy(Classifier):
    def __init__(self):
        super().__init__()
        self.accuracy, self.outputs, self.steps = Accuracy("multiclass", num_classes=3), [], 0

    def on_after_batch_transfer(self, batch, dataloader_idx):
        return 2 * batch[0], batch[1]

    def training_step(self, batch, batch_idx):
        logits = self.net(batch[0])
        self.outputs.append(logits.detach())
        self.steps += 1
        self.log("accuracy", self.accuracy(logits, batch[1]))
        return {"loss": F.cross_entropy(logits, batch[1])}


@pytest.mark.filterwarnings("error:.*self.log")
@pytest.mark.parametrize("is_fitted", [False, True])
def test_the_loss_is_the_training_step_and_leaves_no_trace(is_fitted):
    module, (x, y) = Busy(), blobs()
    if is_fitted:
        trainer(max_steps=2).fit(module, loader())
    before = module.steps, len(module.outputs), module.accuracy.tp.item()
    expected = ln.Objective(module.net, (2 * x, y), criterion=F.cross_entropy).under(FLIP)
    found = ln.Objective(module, loader(24, 5)).under(FLIP)
    torch.testing.assert_close(found.hvp(found.point()), expected.hvp(found.point()))
    assert (module.steps, len(module.outputs), module.accuracy.tp.item()) == before
    assert "log" not in vars(module) and module.training


def test_a_skipped_batch_does_not_count():
    class Skips(Classifier):
        def training_step(self, batch, batch_idx):
            return super().training_step(batch, batch_idx) if len(batch[0]) == 4 else None

    module, (x, y) = Skips(), blobs(10)
    truth = F.cross_entropy(module.net(x[:8]), y[:8]).detach()
    torch.testing.assert_close(ln.Objective(module, loader(10, 4)).loss(), truth)


def test_a_step_that_cannot_be_replayed_is_refused():
    module = Classifier()
    module.automatic_optimization = False
    with pytest.raises(ValueError, match="loss_fn"):
        ln.Objective(module, loader())
    objective = ln.Objective(module, loader(), loss_fn=lambda m, b: m.training_step(b, 0))
    assert objective.loss() > 0


def test_the_hooks_of_the_data_module_come_first():
    class Scales(L.LightningDataModule):
        def train_dataloader(self):
            return loader()

        def on_after_batch_transfer(self, batch, dataloader_idx):
            return 3 * batch[0], batch[1]

    module, (x, y), fitter = Busy(), blobs(), trainer(max_steps=1)
    fitter.fit(module, Scales())
    truth = F.cross_entropy(module.net(3 * x), y).detach()
    torch.testing.assert_close(ln.Objective(module, loader()).loss(), truth)
