"""The penalty has the right size in every set-up that we support.

The model is ``f = a b``, and its target is its own output. So ``tr G = 2 (a² + b²)``, one probe is
exact, and a step of SGD shrinks both weights by the share ``4 · lr · strength``.
"""

import copy
import math
import pickle
import sys
from functools import partial

import lightning as L
import pytest
import torch
import torch.nn.functional as F
from lightning.pytorch.callbacks import ModelCheckpoint
from lightning.pytorch.cli import LightningCLI
from lightning.pytorch.tuner import Tuner
from torch import nn
from torch.utils.data import DataLoader

import labelnoise_torch as ln

from ...training import FLIP, QUIET, Classifier, loader, same_state, trainer
from ..test_settings import scaler

STEPS, LR, SHARE = 4, 0.5, 0.125
PENALTY = ln.TracePenalty(SHARE / (4 * LR))
LEFT = (1 - SHARE) ** STEPS


def batches(count=STEPS):
    return DataLoader(torch.ones(count, 1), 1)


class Product(L.LightningModule):
    def __init__(self, penalty: ln.TracePenalty | None = PENALTY, fused: bool = False):
        super().__init__()
        self.net = nn.Sequential(nn.Linear(1, 1, bias=False), nn.Linear(1, 1, bias=False))
        for weight in self.parameters():
            nn.init.ones_(weight)
        self.penalty, self.fused, self.lr = penalty, fused, LR

    def forward(self, x):
        return F.mse_loss(z := self.net(x), z.detach())

    def training_step(self, batch, batch_idx):
        return self(batch)

    def wrapped(self, parameters):
        sgd = torch.optim.SGD(parameters, LR, fused=self.fused)
        return ln.NoisyOptimizer(sgd, penalty=self.penalty, module=self)

    def configure_optimizers(self):
        return self.wrapped(self.parameters())


def fit(module, count=STEPS, **options):
    trainer(max_epochs=1, **options).fit(module, batches(count))
    return module


def skipped_step():
    class Overflowing(Product):
        def training_step(self, batch, batch_idx):
            return self(batch) * (math.inf if batch_idx == 1 else 1)

    return fit(Overflowing(), plugins=[scaler()]), (1 - SHARE) ** (STEPS - 1)


def two_optimizers():
    class Two(Product):
        def training_step(self, batch, batch_idx):
            self.manual_backward(self(batch))
            for optimizer in self.optimizers():
                optimizer.step()
                optimizer.zero_grad()

        def configure_optimizers(self):
            return [self.wrapped(layer.parameters()) for layer in self.net]

    module = Two()
    module.automatic_optimization = False
    return fit(module), LEFT


def several_steps_for_a_batch():
    class Critic(Product):
        def training_step(self, batch, batch_idx):
            for _ in range(3):
                self.optimizers().zero_grad()
                self.manual_backward(self(batch))
                self.optimizers().step()

    module = Critic(ln.TracePenalty(PENALTY.strength / 2, every=2))
    module.automatic_optimization = False
    return fit(module, 2), (1 - SHARE) ** 3


def schedule():
    class Scheduled(Product):
        def on_train_batch_start(self, batch, batch_idx):
            twice = ln.TracePenalty(2 * PENALTY.strength)
            self.optimizers().penalty = [None, PENALTY, twice, ln.TracePenalty(0)][batch_idx]

    return fit(Scheduled(None)), (1 - SHARE) * (1 - 2 * SHARE)


def assigned_within_a_step():
    class Late(Product):
        def training_step(self, batch, batch_idx):
            self.optimizers().penalty = PENALTY
            return self(batch)

    return fit(Late(None)), (1 - SHARE) ** (STEPS - 1)


def compiled():
    torch.compiler.reset()
    graphs = []

    def backend(graph, inputs):
        graphs.append(graph)
        return torch._dynamo.lookup_backend("aot_eager")(graph, inputs)

    module = Product(ln.TracePenalty(PENALTY.strength / 2, every=2))
    fit(torch.compile(module, backend=backend), 2 * STEPS)
    assert len(graphs) == 1
    return module, LEFT


def loop(module, optimizer, backward=torch.Tensor.backward, stepped=None, steps=STEPS):
    for batch in batches(steps):
        optimizer.zero_grad()
        with optimizer.noisy():
            loss = module(batch)
        backward(loss)
        (stepped or optimizer).step()
    return module, LEFT


def compiled_model():
    module = Product()
    module.net.compile(backend="aot_eager")
    return loop(module, module.configure_optimizers())


def nested_contexts():
    optimizer = (module := Product()).configure_optimizers()
    with optimizer.noisy():
        return loop(module, optimizer)


def fabric():
    module, runner = Product(), L.Fabric(accelerator="cpu", precision="bf16-mixed")
    loop(*runner.setup(module, module.configure_optimizers()), runner.backward)
    return module, LEFT


def accelerate():
    optimizer = (module := Product(None)).configure_optimizers()
    outer = pytest.importorskip("accelerate").Accelerator(cpu=True).prepare(optimizer)
    outer.penalty = PENALTY
    return loop(module, optimizer, stepped=outer)


def sam():
    module, kind = Product(), pytest.importorskip("pytorch_optimizer").SAM
    inner = kind(module.parameters(), torch.optim.SGD, rho=1e-6, lr=LR)
    optimizer = ln.NoisyOptimizer(inner, penalty=PENALTY)

    def closure():
        optimizer.zero_grad()
        with optimizer.noisy():
            module(torch.ones(1, 1)).backward()

    for _ in range(STEPS):
        closure()
        optimizer.step(closure)
    return module, LEFT


def lr_find():
    module, runner = Product(), trainer(max_epochs=1)
    Tuner(runner).lr_find(
        module, batches(), num_training=3, update_attr=False, early_stop_threshold=None
    )
    runner.fit(module, batches())
    return module, (1 - SHARE) ** runner.global_step


def cli():
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(sys, "argv", ["train", "--model.penalty", '{"strength": 0.03125}'])
        program = LightningCLI(Product, run=False, trainer_defaults=QUIET)
    return fit(program.model), (1 - SHARE / 2) ** STEPS


def simple(module=Product, count=STEPS, left=LEFT, **options):
    return lambda: (fit(module(), count, **options), left)


SETTINGS = {
    "default": simple(),
    "accumulation": simple(count=3 * STEPS, accumulate_grad_batches=3),
    "every": simple(partial(Product, ln.TracePenalty(PENALTY.strength / 3, 3)), 3 * STEPS),
    "clipping": simple(left=1 - STEPS * LR * 0.1 / 2**0.5, gradient_clip_val=0.1),
    "bf16_mixed": simple(precision="bf16-mixed"),
    "bf16_true": simple(precision="bf16-true"),
    "double": simple(precision="64-true"),
    "grad_scaler": lambda: (fit(Product(), plugins=[scaler()]), LEFT),
    "fused_with_grad_scaler": lambda: (fit(Product(fused=True), plugins=[scaler()]), LEFT),
    **{
        setting.__name__: setting
        for setting in (
            *(skipped_step, two_optimizers, schedule, assigned_within_a_step, compiled),
            *(compiled_model, nested_contexts, fabric, accelerate, sam, lr_find, cli),
            several_steps_for_a_batch,
        )
    },
}


@pytest.mark.filterwarnings("error:.*penalty")
@pytest.mark.parametrize("setting", SETTINGS)
def test_size_of_the_penalty(setting, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    module, left = SETTINGS[setting]()
    assert left < 0.9
    assert [p.item() for p in module.parameters()] == pytest.approx([left, left], rel=0.01)


class Penalised(Classifier):
    def configure_optimizers(self):
        adam = torch.optim.AdamW(self.parameters(), 0.01)
        first = ln.TracePenalty(0.01, every=4)
        return ln.NoisyOptimizer(adam, self.noise, penalty=first, module=self, seed=self.seed)

    def on_train_epoch_start(self):
        if self.current_epoch == 1:
            self.optimizers().penalty = ln.TracePenalty(0.02, every=3)


@pytest.mark.filterwarnings("error:.*Monitor. ", "ignore:Be aware")
@pytest.mark.parametrize("noise", [None, FLIP, ln.IsotropicNoise(0.1)])
def test_a_schedule_resumes_bit_for_bit_and_monitors_change_nothing(noise, tmp_path):
    whole, resumed, fork = (Penalised(noise, seed=seed) for seed in (0, None, 1))
    callbacks = [ModelCheckpoint(tmp_path, "{epoch}", save_top_k=-1), ln.HessianTraceMonitor(4)]
    runner = trainer(max_epochs=3, callbacks=callbacks, enable_checkpointing=True)
    runner.fit(whole, loader())
    for module in (resumed, fork):
        trainer(max_epochs=3).fit(module, loader(), ckpt_path=tmp_path / "epoch=1.ckpt")
    assert same_state(whole, resumed) and not same_state(whole, fork)
    assert runner.callback_metrics["curvature/trace"] > 0


def test_a_step_that_is_not_penalised_is_the_bare_one_and_the_labels_stay_the_same():
    def run(penalty):
        module = Classifier()
        optimizer, losses = (
            ln.NoisyOptimizer(
                torch.optim.SGD(module.parameters(), 1e-30), FLIP, penalty=penalty, seed=0
            ),
            [],
        )
        state = torch.get_rng_state()
        for batch in [loader().dataset[:]] * 6:
            optimizer.zero_grad()
            with optimizer.noisy():
                (loss := module.training_step(batch, 0)).backward()
            optimizer.step()
            losses.append((loss.item(), module.net[0].weight.grad))
        assert torch.equal(state, torch.get_rng_state())
        return losses

    pairs = list(zip(run(None), run(ln.TracePenalty(0.1, every=3)), strict=True))
    assert all(bare[0] == penalised[0] for bare, penalised in pairs)
    is_bare = [torch.equal(a[1], b[1]) for a, b in pairs]
    assert is_bare[:3] == sorted(is_bare[3:]) == [False, True, True]


def test_a_copy_goes_on_with_its_penalty():
    module = Product()
    pair = module.net, ln.NoisyOptimizer(torch.optim.SGD(module.parameters(), LR), penalty=PENALTY)
    for net, optimizer in (copy.deepcopy(pair), pickle.loads(pickle.dumps(pair))):
        loop(lambda x, net=net: F.mse_loss(z := net(x), z.detach()), optimizer)
        assert net[0].weight.item() == pytest.approx(LEFT) and repr(PENALTY) in repr(optimizer)


def test_the_limit_monitor_says_that_it_does_not_predict_a_penalty():
    module = Product()
    with pytest.warns(UserWarning, match="TracePenalty"):
        fit(module, callbacks=[ln.LimitMonitor(2)])
