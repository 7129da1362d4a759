import pytest
import torch
import torch.nn.functional as F
from lightning.pytorch.callbacks import LearningRateMonitor
from lightning.pytorch.loggers import CSVLogger
from torch import nn
from torch.utils.checkpoint import checkpoint

import labelnoise_torch as ln

from ..losses.zoo import sweep
from ..reference import dense_hessian, fit, flat, mlp
from ..training import FLIP, Classifier, blobs, loader, same_state, trainer


def wrap(model, noise, kind=torch.optim.SGD, seed=0, **options):
    return ln.NoisyOptimizer(kind(model.parameters(), **{"lr": 0.1, **options}), noise, seed=seed)


def step(optimizer, loss):
    optimizer.zero_grad()
    with optimizer.noisy():
        value = loss()
    value.backward()
    optimizer.step()


def half_squared(z, y):
    return F.mse_loss(z, y) / 2


# criterion, outputs, noise, and c for a batch of 1
ROWS = {
    "half_squared": (half_squared, 1, ln.LabelNoise(std=0.5), 0.25),
    "mse": (nn.MSELoss(), 2, ln.LabelNoise(std=0.5), 0.25),
    "gaussian": (F.mse_loss, 2, ln.LabelNoise(std=0.5, distribution="gaussian"), 0.25),
    "cross_entropy": (nn.CrossEntropyLoss(), 3, FLIP, 1),
    "nll": (lambda z, y: F.nll_loss(input=z.log_softmax(1), target=y), 3, FLIP, 1),
    "bce": (F.binary_cross_entropy_with_logits, 2, FLIP, 1 / 2),
}


@pytest.mark.parametrize("row", sweep(ROWS, ["cross_entropy"]))
def test_gradient_covariance_is_a_multiple_of_the_hessian(float64, row):
    criterion, outputs, noise, c = ROWS[row]
    model, x, size = mlp(3, 5, outputs), torch.randn(3, 3), 4
    y = mean = torch.randn(3, outputs)
    if outputs == 3:
        y, mean = torch.arange(3), 0.1 + 0.7 * torch.eye(3)
    elif row == "bce":
        y, mean = (y > 0).double(), 0.2 + 0.6 * (y > 0)
    expected = F.cross_entropy if outputs == 3 else criterion
    fit(model, lambda: expected(model(x), mean))
    hessian = dense_hessian(model, lambda: expected(model(x), mean))
    optimizer, gradients = wrap(model, noise, lr=1e-30), []
    for batch in torch.randint(3, (3000, size)):
        step(optimizer, lambda batch=batch: criterion(model(x[batch]), y[batch]))
        gradients.append(flat(p.grad for p in model.parameters()))
    second_moment = torch.stack(gradients).T @ torch.stack(gradients) / 3000
    assert (second_moment - c / size * hessian).norm() < 0.1 * c / size * hessian.norm()


def test_correlated_noise_follows_the_order_of_the_groups():
    a, b, seen = nn.Parameter(torch.ones(2)), nn.Parameter(torch.zeros(1)), []
    factor = torch.tensor([[1.0, 0], [1, 1], [0, -2]])
    noise = ln.CovarianceNoise(lambda x: seen.append(x) or factor)
    optimizer = ln.NoisyOptimizer(
        torch.optim.SGD([{"params": [b]}, {"params": [a]}], 1e-30), noise, seed=0
    )
    gradients = []
    for _ in range(2000):
        step(optimizer, lambda: 0 * a.sum())
        gradients.append(flat([b.grad, a.grad]))
    assert seen[0].tolist() == [0, 1, 1]
    torch.testing.assert_close(
        torch.stack(gradients).T.cov(), factor @ factor.T, rtol=0.1, atol=0.1
    )


@pytest.mark.parametrize("shape", [(6, 4), (2, 4, 3, 3), (2, 4, 5)])
@pytest.mark.parametrize("soft", [False, True])
@pytest.mark.parametrize(
    "options",
    [
        {},
        {"reduction": "sum", "label_smoothing": 0.1},
        {"reduction": "none", "weight": torch.arange(1.0, 5)},
    ],
)
def test_the_loss_is_that_of_labels_perturbed_by_hand(shape, soft, options):
    z = torch.randn(shape, requires_grad=True)
    y = z.detach().softmax(1).flip(1) if soft else torch.randint(4, shape[:1] + shape[2:])
    if not soft:
        y[0] = -100
    first, second = (
        ln.NoisyOptimizer(torch.optim.SGD([z]), ln.LabelNoise(flip=0.6), seed=1) for _ in range(2)
    )
    with first.noisy():
        found = F.cross_entropy(z, y, **options)
    noisy = second.perturb(y, 4)
    assert not torch.equal(noisy, y) and (soft or (noisy[0] == -100).all())
    assert torch.equal(found, F.cross_entropy(z, noisy, **options))


def test_a_transformers_model_that_computes_its_own_loss():
    transformers = pytest.importorskip("transformers")
    config = transformers.GPT2Config(
        vocab_size=9, n_embd=8, n_layer=1, n_head=2, bos_token_id=0, eos_token_id=0
    )
    model, ids = transformers.GPT2LMHeadModel(config).eval(), torch.randint(9, (8, 6))
    labels = ids.masked_fill(torch.arange(6) > 3, -100)
    optimizer = wrap(model, ln.LabelNoise(flip=0.5))
    with optimizer.noisy():
        output = model(ids, labels=labels)
    shifted = F.pad(labels[:, 1:], (0, 1), value=-100).flatten()
    by_hand = F.cross_entropy(
        output.logits.flatten(0, 1), wrap(model, optimizer.noise).perturb(shifted, 9)
    )
    assert output.loss == by_hand != model(ids, labels=labels).loss


def test_small_noise_survives_half_precision():
    z = torch.full((4000,), 100.0, dtype=torch.bfloat16, requires_grad=True)
    with ln.NoisyOptimizer(torch.optim.SGD([z]), ln.LabelNoise(std=0.1)).noisy():
        assert F.mse_loss(z, z.detach()).sqrt().item() == pytest.approx(0.1, rel=1e-3)


def test_perturb_chooses_one_loss_among_several():
    class Choosing(Classifier):
        def training_step(self, batch, batch_idx):
            z, noisy = self.net(batch[0]), self.optimizers().perturb(batch[1], 3)
            chosen, other = F.cross_entropy(z, noisy), F.cross_entropy(z, batch[1])
            with torch.no_grad():
                assert (chosen, other) == (F.cross_entropy(z, noisy), F.cross_entropy(z, batch[1]))
            self.differences.append(chosen != other)
            return chosen + other

    module = Choosing()
    module.differences = []
    trainer(max_epochs=1).fit(module, loader())
    assert any(module.differences)


@pytest.mark.parametrize("off", [None, ln.LabelNoise(flip=0), ln.IsotropicNoise(0)])
def test_without_noise_it_is_the_bare_optimizer(off):
    modules = [
        Classifier(noise, nn.Dropout, momentum=0.9, weight_decay=0.01) for noise in ("bare", off)
    ]
    for module in modules:
        torch.manual_seed(1)
        trainer(max_epochs=2).fit(module, loader(shuffle=True))
    assert same_state(*modules)


@pytest.mark.parametrize("noise", [FLIP, ln.IsotropicNoise(0.1)])
def test_validation_and_global_state_see_no_noise(noise):
    class Validated(Classifier):
        def validation_step(self, batch, batch_idx):
            with torch.enable_grad():
                z = self.net(batch[0])
                self.clean.append(F.cross_entropy(z, batch[1]) == -z.log_softmax(1)[0, batch[1]])

    states = []
    for module in (Validated(noise), Validated("bare")):
        module.clean = []
        torch.manual_seed(1)
        trainer(max_epochs=2).fit(module, loader(), loader(batch_size=1))
        states.append(torch.get_rng_state())
        assert len(module.clean) > 48 and all(module.clean)
    assert torch.equal(*states)


def test_default_seeds():
    import lightning as L

    def draw():
        return wrap(model, FLIP, seed=None).perturb(torch.zeros(200, dtype=torch.long), 3).tolist()

    model = nn.Linear(2, 2)
    assert draw() != draw()
    assert (L.seed_everything(3), draw()) == (L.seed_everything(3), draw())


class Unconnected(Classifier):
    def configure_optimizers(self):
        return ln.NoisyOptimizer(torch.optim.SGD(self.parameters(), 0.1), FLIP)


class HandWritten(Classifier):
    def training_step(self, batch, batch_idx):
        z = self.net(batch[0])
        F.cross_entropy(z, batch[1])  # a metric, which is not trained on
        return -z.log_softmax(1).gather(1, batch[1][:, None]).mean()


class Regressor(Classifier):
    def training_step(self, batch, batch_idx):
        return F.mse_loss(self.net(batch[0]), batch[0][:, :3])


class Recomputed(Classifier):
    def training_step(self, batch, batch_idx):
        return checkpoint(F.cross_entropy, self.net(batch[0]), batch[1], use_reentrant=False)


@pytest.mark.parametrize(
    ("make", "words"),
    [
        (Unconnected, r"(?s)module=self.*noisy\(\).*perturb"),
        (HandWritten, "never reached the gradient"),
        (Regressor, r"flip=.*mse_loss.*std="),
        (Recomputed, "checkpointing"),
        (lambda: Classifier(ln.LabelNoise(flip=2 / 3)), r"flip=0.66.*below"),
    ],
)
def test_the_first_step_raises_before_any_weight_changes(make, words):
    module = make()
    with pytest.raises((RuntimeError, ValueError), match=words):
        trainer(max_epochs=1).fit(module, loader())
    assert same_state(module, Classifier())


def test_lightning_still_calls_training_step_through_its_strategy():
    module, runner = Classifier("bare"), trainer(max_steps=2)
    calls, original = [], runner.strategy.training_step
    runner.strategy.training_step = lambda *args: calls.append(1) or original(*args)
    runner.fit(module, loader())
    assert len(calls) == 2, "Lightning has moved the call that optim/trainer.py wraps"


def test_slow_time():
    model, (x, y) = mlp(4, 3), blobs()

    def after_two_steps(optimizer):
        for _ in range(2):
            step(optimizer, lambda: F.cross_entropy(model(x), y))
        return optimizer.slow_time

    assert after_two_steps(wrap(model, FLIP, momentum=0.9, dampening=0.5)) == pytest.approx(0.5)
    assert after_two_steps(wrap(model, FLIP, lr=torch.tensor(0.5))) == 0.5
    assert after_two_steps(wrap(model, FLIP, torch.optim.Adam)) is None
    groups = [{"params": [model[0].weight], "lr": 0.2}, {"params": [model[0].bias]}]
    assert after_two_steps(ln.NoisyOptimizer(torch.optim.SGD(groups), FLIP)) is None


def test_lbfgs_sees_one_draw_in_each_step():
    w, targets = nn.Parameter(torch.zeros(50)), torch.zeros(50)
    optimizer = ln.NoisyOptimizer(
        torch.optim.LBFGS([w], line_search_fn="strong_wolfe"), ln.LabelNoise(std=1)
    )

    def closure():
        optimizer.zero_grad()
        with optimizer.noisy():
            loss = F.mse_loss(w, targets)
        loss.backward()
        return loss

    optimizer.step(closure)
    torch.testing.assert_close(w.detach().abs(), torch.ones(50), rtol=0, atol=1e-3)
    with pytest.raises(ValueError, match="LBFGS"):
        optimizer.noise = ln.IsotropicNoise(1)


def test_hooks_and_schedulers_reach_the_inner_optimizer(tmp_path):
    inner = torch.optim.SGD([nn.Parameter(torch.zeros(1))], 1.0)
    optimizer, calls = ln.NoisyOptimizer(inner, None), []
    scheduler = torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.5)
    optimizer.register_step_post_hook(lambda *_: calls.append(1))
    optimizer.load_state_dict(optimizer.state_dict())
    optimizer.step()
    scheduler.step()
    assert inner.param_groups[0]["lr"] == 0.5 and calls == [1]
    rates = LearningRateMonitor()
    trainer(max_epochs=1, logger=CSVLogger(tmp_path), callbacks=[rates]).fit(Classifier(), loader())
    assert len(rates.lrs) == 1
