"""On a GPU, the answers are those of the CPU, and a step never waits for the device."""

import copy

import pytest
import torch
import torch.nn.functional as F

import labelnoise_torch as ln
from labelnoise_torch.accelerators import shortcuts

from .curvature.zoo import FAST, POOLED, ZOO, build, cross_entropy
from .forecasting.small import ahead, classifier, flat, miss
from .optim.penalty.test_settings import SHARE, Product, batches
from .optim.test_settings import LR, NOISES, STEPS, UNIT, Module, fit
from .reference import fit as fit_to_zero
from .reference import fitted_regressor, mlp
from .training import FLIP, Classifier, loader, same_state, trainer

pytestmark = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")


@pytest.mark.parametrize("name", ZOO)
def test_curvature(name, monkeypatch):
    monkeypatch.setattr(shortcuts, "_SMALLEST", 0)
    model, batch = build(name)
    reference = ln.Objective(copy.deepcopy(model).double(), batch, loss_fn=cross_entropy)
    objective = ln.Objective(model.cuda(), batch, loss_fn=cross_entropy)
    v, state = torch.randn(len(objective.point())), torch.cuda.get_rng_state()
    found, expected = objective.hvp(v), reference.hvp(v)
    assert found.is_cuda and (found.cpu() - expected).norm() < 1e-4 * expected.norm()
    estimate = ln.hessian_trace(objective, rtol=0.02, probes=len(v) - 1, seed=0)
    truth = ln.hessian_trace(reference, method="exact").value
    assert abs(estimate.value - truth) <= 4.5 * estimate.stderr + 1e-4 * abs(truth)
    relative = ln.hessian_trace(objective, rtol=0.02, probes=len(v) - 1, seed=0, scale="weights")
    truth = ln.hessian_trace(reference, method="exact", scale="weights").value
    assert abs(relative.value - truth) <= 4.5 * relative.stderr + 1e-4 * abs(truth)
    assert ZOO[name][2] != FAST or POOLED not in estimate.route
    assert torch.equal(state, torch.cuda.get_rng_state())


@pytest.mark.parametrize("is_large", [False, True])
def test_limit(as_if_large, is_large):
    if is_large:
        as_if_large()
    model, data = fitted_regressor()

    def limit(model, noise):
        return ln.LimitingDiffusion(ln.Objective(model, data, criterion=F.mse_loss), noise)

    noise = ln.LabelNoise(std=0.5)
    expected, found = (
        limit(m, noise).simulate([0.3]).points for m in (model, copy.deepcopy(model).cuda())
    )
    torch.testing.assert_close(found, expected.cuda(), rtol=0, atol=1e-4)
    assert limit(model.cuda(), ln.IsotropicNoise(0.1)).simulate([0.1], paths=2).points.is_cuda


def test_forecast():
    model = classifier()
    expected, found = (ahead(m, steps=[200], lr=0.02) for m in (model, copy.deepcopy(model).cuda()))
    assert found.points.is_cuda and miss(found.points.cpu(), expected.points, flat(model)) < 0.1


@pytest.mark.parametrize("kind", NOISES)
@pytest.mark.parametrize("precision", ["32-true", "16-mixed", "bf16-mixed"])
def test_size_of_the_noise(kind, precision):
    module = fit(
        Module(NOISES[kind], fused=True), accelerator="cuda", devices=1, precision=precision
    )
    assert module.table.weight.std().item() == pytest.approx(LR * UNIT * STEPS**0.5, rel=0.04)


@pytest.mark.parametrize("noise", [FLIP, ln.LabelNoise(std=0.1), ln.IsotropicNoise(0.1)])
def test_no_step_waits_for_the_device(noise):
    model, x, y = mlp(4, 8, 3).cuda(), torch.randn(6, 4).cuda(), torch.arange(6).cuda() % 3
    sgd = torch.optim.SGD(model.parameters(), torch.tensor(0.5).cuda(), fused=True)
    optimizer = ln.NoisyOptimizer(sgd, noise)
    torch.cuda.set_sync_debug_mode("error")
    try:
        for _ in range(3):
            with optimizer.noisy():
                z = model(x)
                (F.cross_entropy(z, y) + F.mse_loss(z, x[:, :3])).backward()
            optimizer.step()
    finally:
        torch.cuda.set_sync_debug_mode("default")
    assert optimizer.slow_time == 0.75


@pytest.mark.filterwarnings("error:.*Monitor. ")
def test_monitors_change_nothing():
    def run(monitors):
        module = Classifier()
        runner = trainer(
            accelerator="cuda", devices=1, max_epochs=2, precision="16-mixed", callbacks=monitors
        )
        runner.fit(module, loader(6, 2, shuffle=True))
        return module, runner.callback_metrics

    kinds = ln.HessianTraceMonitor, ln.ManifoldDistanceMonitor, ln.SpectrumMonitor, ln.LimitMonitor
    (plain, _), (watched, metrics) = run([]), run([kind(3) for kind in kinds])
    assert same_state(plain, watched) and {"limit/gap", "curvature/trace"} <= set(metrics)


@pytest.mark.parametrize("precision", ["32-true", "16-mixed", "bf16-mixed"])
def test_size_of_the_penalty(precision):
    module = Product()
    runner = trainer(accelerator="cuda", devices=1, precision=precision, max_epochs=1)
    runner.fit(module, batches(12))
    steps = round(runner.optimizers[0].slow_time / 0.5**2)  # GradScaler skips its first few
    assert steps and module.net[0].weight.item() == pytest.approx((1 - SHARE) ** steps, rel=0.02)


@pytest.mark.parametrize("is_large", [False, True])
@pytest.mark.parametrize("probes", [1, 16])
def test_limit_of_adam(as_if_large, is_large, probes):
    if is_large:
        as_if_large()
    model, data = mlp(5, 24, 3), (torch.randn(18, 5), torch.arange(18) % 3)
    fit_to_zero(model, lambda: F.cross_entropy(model(data[0]), data[1], label_smoothing=0.3))

    def path(model):
        objective = ln.Objective(model, data, criterion=F.cross_entropy)
        adam = torch.optim.AdamW(model.parameters(), 0.005, (0.9, 0.99))
        limit = ln.LimitingDiffusion(objective, FLIP, batch_size=4, optimizer=adam, probes=probes)
        return limit.simulate([0, 0.002], rtol=1e-3, seed=0)

    expected, found = path(model), path(copy.deepcopy(model).cuda())
    slack = 0.01 * expected.points.diff(dim=1).norm() + (
        4 * expected.stderr[1] if probes == 1 else 0
    )
    assert found.points.is_cuda and (found.points.cpu() - expected.points).norm() < slack
