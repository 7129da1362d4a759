import lightning as L
import pytest
import torch
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

import labelnoise_torch as ln

from ..training import Classifier, loader, trainer

PROBLEM = ln.problems.OLM(8, 12, 1, distribution="rademacher", seed=0)


class Sparse(L.LightningModule):
    def __init__(self, **sgd):
        super().__init__()
        self.net, self.sgd = PROBLEM.model(), sgd

    def training_step(self, batch, batch_idx):
        return PROBLEM.criterion(self.net(batch[0]), batch[1])

    def configure_optimizers(self):
        optimizer = ln.NoisyOptimizer(
            torch.optim.SGD(self.parameters(), **self.sgd), ln.LabelNoise(2), module=self, seed=0
        )
        return [optimizer], [torch.optim.lr_scheduler.MultiStepLR(optimizer, [300], 0.5)]


def fit(epochs, start=None):
    module = Sparse(lr=0.02, momentum=0.6, dampening=0.6, weight_decay=0.01)
    monitors = [ln.LimitMonitor(500), ln.HessianTraceMonitor(10**6)]
    runner = trainer(max_epochs=epochs, accumulate_grad_batches=2, callbacks=monitors)
    runner.fit(
        module, DataLoader(TensorDataset(PROBLEM.inputs, PROBLEM.targets), 2), ckpt_path=start
    )
    return runner


def test_the_prediction_reads_the_run_and_resumes(tmp_path):
    fit(350).save_checkpoint(tmp_path / "half.ckpt")
    metrics = fit(500, tmp_path / "half.ckpt").callback_metrics
    # Here c = 2² / 4. With ±1 data, weight decay λ acts as label noise with c = λ / 2η.
    clock = 600 * 0.02**2 + 400 * 0.01**2 + 0.01 / 2 * (600 * 0.02 + 400 * 0.01)
    start = PROBLEM.objective().point()
    exact = PROBLEM.label_noise_flow(start, clock)
    assert metrics["limit/trace"].item() == pytest.approx(PROBLEM.trace(exact).item(), rel=0.01)
    assert metrics["curvature/trace"].item() == pytest.approx(PROBLEM.trace(exact).item(), rel=0.25)
    assert 0 < metrics["limit/gap"] < 0.25 * (exact - PROBLEM.project(start)).norm()


class Unknown(Classifier):
    def configure_optimizers(self):
        return ln.NoisyOptimizer(torch.optim.Adagrad(self.parameters()), self.noise, module=self)


@pytest.mark.parametrize(
    ("make", "words"),
    [
        (Unknown, "not for Adagrad"),
        (lambda: Classifier(middle=nn.ReLU), "ReLU"),
        (lambda: Classifier(middle=nn.Dropout), "dropout"),
    ],
)
def test_no_number_outside_the_theory(make, words):
    runner = trainer(max_steps=4, callbacks=[ln.LimitMonitor(2)])
    with pytest.warns(UserWarning, match=words):
        runner.fit(make(), loader())
    assert "limit/trace" not in runner.callback_metrics


def test_a_draw_with_replacement_is_not_enough():
    data = loader(sampler=torch.utils.data.WeightedRandomSampler(torch.ones(24), 24))
    with pytest.raises(ValueError, match="all the training data"):
        trainer(max_steps=1, callbacks=[ln.LimitMonitor()]).fit(Classifier(), data)


def test_a_sample_is_not_enough():
    with pytest.raises(ValueError, match="all the training data"):
        trainer(max_steps=1, callbacks=[ln.LimitMonitor(examples=5)]).fit(Classifier(), loader())


def test_a_covariance_needs_the_parameters_in_order():
    class Reversed(Classifier):
        def configure_optimizers(self):
            sgd = torch.optim.SGD([*self.parameters()][::-1], lr=0.1)
            return ln.NoisyOptimizer(sgd, ln.CovarianceNoise(lambda x: 0.01 * x[:, None]))

    runner = trainer(max_steps=2, callbacks=[ln.LimitMonitor()])
    with pytest.warns(UserWarning, match="in the order of"):
        runner.fit(Reversed(), loader(6, 2))
    assert "limit/trace" not in runner.callback_metrics
