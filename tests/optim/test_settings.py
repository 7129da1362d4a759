"""The noise has the right size in every set-up that we support.

Each of many weights starts at its minimiser and takes tiny steps, so its displacement is the sum
of the noise that it met.
"""

import math
import sys

import lightning as L
import pytest
import pytorch_lightning
import torch
import torch.nn.functional as F
from lightning.pytorch import callbacks
from lightning.pytorch.cli import LightningCLI
from lightning.pytorch.plugins import MixedPrecision
from lightning.pytorch.tuner import Tuner
from torch import nn
from torch.optim import lr_scheduler
from torch.utils.data import DataLoader, TensorDataset

import labelnoise_torch as ln

from ..training import QUIET, trainer

WIDTH, BATCH, STEPS, LR, LEVEL = 8192, 4, 4, 0.5, 1.0
# The deviation of one gradient entry under label noise. The isotropic noise is made to match.
UNIT = 2 * LEVEL / (WIDTH * BATCH**0.5)
NOISES = {"label": ln.LabelNoise(std=LEVEL), "isotropic": ln.IsotropicNoise(UNIT)}


def batches(count=STEPS):
    data = TensorDataset(
        torch.zeros(count * BATCH, dtype=torch.long), torch.zeros(count * BATCH, WIDTH)
    )
    return DataLoader(data, BATCH)


class Steps:
    def build(self, noise, sparse=False, scheduler=None, **sgd):
        self.table = nn.Embedding.from_pretrained(
            torch.zeros(1, WIDTH), freeze=False, sparse=sparse
        )
        self.noise, self.scheduler, self.sgd, self.lr = noise, scheduler, sgd, LR

    def loss(self, batch):
        return F.mse_loss(self.table(batch[0]), batch[1])

    def training_step(self, batch, batch_idx):
        return self.loss(batch)

    def wrapped(self, parameters):
        return ln.NoisyOptimizer(
            torch.optim.SGD(parameters, LR, **self.sgd), self.noise, module=self, seed=0
        )

    def configure_optimizers(self):
        optimizer = self.wrapped(self.parameters())
        if self.scheduler is None:
            return optimizer
        settings = {"scheduler": self.scheduler(optimizer), "interval": "step", "monitor": "flat"}
        return {"optimizer": optimizer, "lr_scheduler": settings}

    def on_train_batch_start(self, *_):
        self.log("flat", 1.0)


class Module(Steps, L.LightningModule):
    def __init__(self, noise, **options):
        super().__init__()
        self.build(noise, **options)


class Configured(Module):
    def __init__(self, noise: ln.LabelNoise | ln.IsotropicNoise):
        super().__init__(noise)


def fit(module, count=STEPS, **options):
    trainer(max_epochs=1, **options).fit(module, batches(count))
    return module


def scaler():
    return MixedPrecision("16-mixed", "cpu", torch.amp.GradScaler("cpu", init_scale=1024.0))


def scheduled(make):
    """The expected size follows the rates that the same scheduler gives a bare optimizer."""

    def setting(noise, _):
        bare = torch.optim.SGD([torch.zeros(1)], LR)
        scheduler, squares = make(bare), 0
        for _ in range(STEPS):
            squares += (bare.param_groups[0]["lr"] / LR) ** 2
            bare.step()
            scheduler.step(*[1.0] * isinstance(scheduler, lr_scheduler.ReduceLROnPlateau))
        module = fit(Module(noise, scheduler=make))
        assert module.trainer.optimizers[0].slow_time == pytest.approx(squares * LR**2)
        return module, squares

    return setting


def accumulation(noise, _):
    return fit(Module(noise), 4 * STEPS, accumulate_grad_batches=4), STEPS / (
        4 if noise == NOISES["label"] else 1
    )


def clipping(noise, _):
    # Label noise is part of the gradient and is clipped with it. Isotropic noise comes after.
    module = fit(Module(noise), gradient_clip_val=UNIT * WIDTH**0.5 / 2)
    return module, STEPS / (4 if noise == NOISES["label"] else 1)


def skipped_step(noise, _):
    class Overflowing(Module):
        def training_step(self, batch, batch_idx):
            return self.loss(batch) * (math.inf if batch_idx == 1 else 1)

    module = fit(Overflowing(noise), plugins=[scaler()])
    assert module.trainer.optimizers[0].slow_time == (STEPS - 1) * LR**2
    return module, STEPS - 1


def skipped_batch(noise, _):
    class Skipping(Module):
        def training_step(self, batch, batch_idx):
            return self.loss(batch) if batch_idx else None

    return fit(Skipping(noise)), STEPS - 1


class Manual(Module):
    def training_step(self, batch, batch_idx):
        self.manual_backward(self.loss(batch))
        optimizers = self.optimizers()
        for optimizer in optimizers if isinstance(optimizers, list) else [optimizers]:
            optimizer.step()
            optimizer.zero_grad()


def manual(noise, _):
    module = Manual(noise)
    module.automatic_optimization = False
    return fit(module), STEPS


def two_optimizers(noise, _):
    class Two(Manual):
        def loss(self, batch):
            return F.mse_loss(self.table(batch[0]) + self.other, batch[1])

        def configure_optimizers(self):
            return [self.wrapped([self.other]), self.wrapped(self.table.parameters())]

    module = Two(noise)
    module.other, module.automatic_optimization = nn.Parameter(torch.zeros(())), False
    return fit(module), STEPS


def group_added_later(noise, _):
    class Growing(Module):
        def loss(self, batch):
            return super().loss(batch) + 0 * self.first

        def configure_optimizers(self):
            return self.wrapped([self.first])

        def on_train_batch_start(self, batch, batch_idx):
            if batch_idx == 1:
                self.zero_grad()
                self.optimizers().add_param_group({"params": self.table.parameters()})

    module = Growing(noise)
    module.first = nn.Parameter(torch.zeros(()))
    return fit(module), STEPS - 1


def lr_find(noise, tmp_path):
    module, runner = Module(noise), trainer(max_epochs=1, default_root_dir=tmp_path)
    Tuner(runner).lr_find(
        module, batches(), num_training=3, update_attr=False, early_stop_threshold=None
    )
    runner.fit(module, batches())
    return module, runner.global_step


def fit_twice(noise, _):
    module = fit(Module(noise))
    module.table.weight.data.zero_()
    module.trainer.fit_loop.max_epochs = 2
    module.trainer.fit(module, batches())
    return module, STEPS


def weight_averaging(noise, _):
    if not hasattr(callbacks, "WeightAveraging"):
        pytest.skip("new in Lightning 2.6")
    shares = torch.arange(1, STEPS + 1) / STEPS
    return fit(Module(noise), callbacks=[callbacks.WeightAveraging()]), shares.square().sum().item()


def stochastic_weight_averaging(noise, _):
    module = Module(noise)
    averaging = callbacks.StochasticWeightAveraging(LR, swa_epoch_start=2, device=None)
    trainer(max_epochs=3, callbacks=[averaging]).fit(module, batches())
    # The mean of the weights at the start of the second and the third epoch.
    return module, STEPS * 1.25


def compiled(noise, _):
    torch.compiler.reset()
    graphs = []

    def backend(graph, inputs):
        graphs.append(graph)
        return graph

    module = Module(noise)
    fit(torch.compile(module, backend=backend), 12)
    assert 1 <= len(graphs) <= 4
    return module, 12


def loop(module, optimizer, backward):
    for batch in batches():
        optimizer.zero_grad()
        with optimizer.noisy():
            loss = module.loss(batch)
        backward(loss)
        optimizer.step()
    return module, STEPS


def plain_loop(noise, _):
    module = Module(noise)
    return loop(module, module.configure_optimizers(), torch.Tensor.backward)


def fabric(noise, _):
    module, runner = Module(noise), L.Fabric(accelerator="cpu", precision="bf16-mixed")
    _, optimizer = runner.setup(module, module.configure_optimizers())
    return loop(module, optimizer, runner.backward)


def cli(noise, tmp_path):
    config = tmp_path / "config.yaml"
    config.write_text(
        f"""
        model:
          noise:
            class_path: labelnoise_torch.{type(noise).__name__}
            init_args: {{std: {noise.std}}}
        trainer:
          max_epochs: 1
          callbacks:
            - class_path: labelnoise_torch.HessianTraceMonitor
              init_args: {{every_n_steps: 2, prefix: own/, examples: 4}}
        """
    )
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(sys, "argv", ["train", "--config", str(config)])
        program = LightningCLI(
            Configured, run=False, trainer_defaults=QUIET, save_config_callback=None
        )
    program.trainer.fit(program.model, batches())
    assert program.trainer.callback_metrics["own/curvature/trace"] == pytest.approx(2)
    return program.model, STEPS


def legacy_package(noise, _):
    class Legacy(Steps, pytorch_lightning.LightningModule):
        pass

    module = Legacy()
    module.build(noise)
    runner = pytorch_lightning.Trainer(max_epochs=1, callbacks=[ln.HessianTraceMonitor()], **QUIET)
    runner.fit(module, batches())
    assert runner.callback_metrics["curvature/trace"].item() == pytest.approx(2)
    return module, STEPS


def schedule_by_assignment(noise, _):
    class Annealed(Module):
        def on_train_batch_start(self, batch, batch_idx):
            self.optimizers().noise = [None, noise, type(noise)(noise.std * 2), None][batch_idx]

    return fit(Annealed(None)), 1 + 4


def simple(module=None, **options):
    return lambda noise, _: (fit(Module(noise, **module or {}), **options), STEPS)


SETTINGS = {
    "default": simple(),
    "bf16_mixed": simple(precision="bf16-mixed"),
    "bf16_true": simple(precision="bf16-true"),
    "double": simple(precision="64-true"),
    "grad_scaler": lambda noise, _: (fit(Module(noise), plugins=[scaler()]), STEPS),
    "fused_with_grad_scaler": lambda noise, _: (
        fit(Module(noise, fused=True), plugins=[scaler()]),
        STEPS,
    ),
    "foreach": simple({"foreach": True}),
    "sparse": simple({"sparse": True}),
    "step_lr": scheduled(lambda o: lr_scheduler.StepLR(o, 1, 0.5)),
    "lambda_lr": scheduled(lambda o: lr_scheduler.LambdaLR(o, lambda step: step / 2)),
    "one_cycle": scheduled(lambda o: lr_scheduler.OneCycleLR(o, LR, 8, cycle_momentum=False)),
    "warm_restarts": scheduled(lambda o: lr_scheduler.CosineAnnealingWarmRestarts(o, 3)),
    "plateau": scheduled(lambda o: lr_scheduler.ReduceLROnPlateau(o, factor=0.5, patience=0)),
    "sequential": scheduled(
        lambda o: lr_scheduler.SequentialLR(
            o, [lr_scheduler.LinearLR(o), lr_scheduler.ExponentialLR(o, 0.5)], [2]
        )
    ),
    **{
        setting.__name__: setting
        for setting in (
            *(accumulation, clipping, skipped_step, skipped_batch, manual, two_optimizers),
            *(group_added_later, lr_find, fit_twice, weight_averaging, stochastic_weight_averaging),
            *(compiled, plain_loop, fabric, cli, legacy_package, schedule_by_assignment),
        )
    },
}


@pytest.mark.parametrize("kind", NOISES)
@pytest.mark.parametrize("setting", SETTINGS)
def test_size_of_the_noise(setting, kind, tmp_path):
    module, steps = SETTINGS[setting](NOISES[kind], tmp_path)
    assert steps > 0
    assert module.table.weight.float().std().item() == pytest.approx(
        LR * UNIT * steps**0.5, rel=0.04
    )
