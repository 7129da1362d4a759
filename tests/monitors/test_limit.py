import itertools

import lightning as L
import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

import labelnoise_torch as ln

from ..diffusion.networks import half_squared_error, reference_problem
from ..loops import tracked, train
from ..training import FLIP, Classifier, blobs, loader, trainer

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


class FunctionalDropout(nn.Module):
    def forward(self, x):
        return F.dropout(x, 0.5, self.training)


class Jitter(nn.Module):
    def forward(self, x):
        return x + torch.randn_like(x) if self.training else x


class Unknown(Classifier):
    def configure_optimizers(self):
        return ln.NoisyOptimizer(torch.optim.Adagrad(self.parameters()), self.noise, module=self)


class Adaptive(Classifier):
    def configure_optimizers(self):
        return ln.NoisyOptimizer(torch.optim.Adam(self.parameters()), self.noise, module=self)


@pytest.mark.parametrize(
    ("make", "words", "is_forecast"),
    [
        (Unknown, "not for Adagrad", False),
        (lambda: Adaptive(middle=nn.ReLU), "ReLU.*Nor can.*not Adam", False),
        (lambda: Classifier(middle=nn.ReLU), "in its place.*ReLU", True),
        (lambda: Classifier(middle=nn.Dropout), "dropout", True),
        (lambda: Classifier(middle=FunctionalDropout), "dropout", True),
        (lambda: Classifier(middle=Jitter), "random layer", True),
        (lambda: Classifier(middle=lambda: nn.BatchNorm1d(12)), "batch norm", True),
    ],
)
def test_outside_the_limit_there_is_a_forecast_or_no_number(make, words, is_forecast):
    runner = trainer(max_steps=6, callbacks=[ln.LimitMonitor(2)])
    with pytest.warns(UserWarning, match=words):
        runner.fit(make(), loader())
    assert "limit/trace" not in runner.callback_metrics
    assert ("forecast/trace" in runner.callback_metrics) == is_forecast


def relu_run(steps, lr=0.05):
    """A ReLU network under a schedule, with a tracker."""
    net = Classifier(middle=nn.ReLU).net
    optimizer = ln.NoisyOptimizer(torch.optim.SGD(net.parameters(), lr, 0.5), FLIP, seed=0)
    tracker = tracked(net, optimizer, ln.LimitMonitor(steps), data=blobs())
    return net, optimizer, tracker


@pytest.mark.filterwarnings("ignore:.*in its place")
def test_the_forecast_follows_a_schedule_and_survives_a_checkpoint(tmp_path):
    net, optimizer, tracker = relu_run(100)
    schedule = torch.optim.lr_scheduler.StepLR(optimizer, 30, 0.7)
    objective = ln.Objective(net, blobs(), criterion=F.cross_entropy)
    options = {"optimizer": optimizer, "scheduler": schedule, "batch_size": 4, "seed": 0}
    expected = ln.forecast(objective, FLIP, [100, 200], **options)
    for step, batch in zip(range(200), itertools.cycle(loader()), strict=False):
        train(net, optimizer, [batch], tracker)
        schedule.step()
        if step == 150:
            torch.save(tracker.state_dict(), tmp_path / "state.pt")
    (state,) = tracker.state_dict()["monitors"].values()
    assert (state["points"][0] - expected.points[1]).norm() < 0.02 * expected.points[1].norm()
    logged = [tracker.series["forecast/trace"][step] for step in (100, 200)]
    assert logged == pytest.approx(expected.trace.tolist(), rel=0.03)

    net, optimizer, resumed = relu_run(100, lr=0.05 * 0.7**5)
    resumed.load_state_dict(torch.load(tmp_path / "state.pt", weights_only=True))
    for step, batch in zip(range(151, 200), itertools.cycle(loader()), strict=False):
        optimizer.param_groups[0]["lr"] = 0.05 * 0.7 ** (step // 30)
        train(net, optimizer, [batch], resumed)
    assert resumed.series["forecast/trace"][200] == pytest.approx(logged[1], rel=1e-4)


def test_a_forecast_that_is_out_of_range_logs_no_number():
    net, optimizer, tracker = relu_run(96, lr=1.0)
    with pytest.warns(UserWarning, match="jitter"):
        train(net, optimizer, [*loader(batch_size=1)] * 4, tracker)
    assert 96 not in tracker.series["forecast/trace"]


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


FROZEN = {"params": [torch.zeros(1)], "lr": 0.5}


def follow(make, steps, interval, state=None, quiet_steps=0):
    """A loop of full batches on a small network. Returns what the monitors have logged."""
    model, data, objective = reference_problem()
    groups = [{"params": [model[0].weight]}, {"params": [model[2].weight], "lr": 0.005}]
    noise = ln.LabelNoise(std=1)
    optimizer = ln.NoisyOptimizer(make(groups), None if quiet_steps else noise, seed=0)
    limit = ln.LimitingDiffusion(objective, noise, batch_size=3, optimizer=make(groups))
    monitors = ln.LimitMonitor(interval), ln.HessianTraceMonitor(interval)
    tracker = tracked(model, optimizer, *monitors, data=data, criterion=half_squared_error)
    start = objective.point()
    for step in range(steps):
        optimizer.noise = noise if step >= quiet_steps else None
        optimizer.zero_grad()
        with optimizer.noisy():
            half_squared_error(model(data[0]), data[1]).backward()
        optimizer.step()
        tracker.step(data)
        if state is not None and step == steps // 2 + 7:
            torch.save(monitors[0].state_dict(), state)
            monitors[0].load_state_dict(torch.load(state, weights_only=True))
    assert optimizer.slow_time is None
    end = limit.simulate([(steps - quiet_steps) * 0.01**2], start).points[0, 0]
    return tracker.series, objective, start, end


@pytest.mark.filterwarnings("error::UserWarning")
@pytest.mark.usefixtures("float64")
@pytest.mark.parametrize(
    "make",
    [
        lambda groups: torch.optim.SGD([*groups, FROZEN], 0.01, weight_decay=0.001),
        lambda groups: torch.optim.AdamW(groups, 0.01, (0.9, 0.99), weight_decay=0.002),
        pytest.param(lambda groups: torch.optim.RMSprop(groups, 0.01), marks=pytest.mark.long),
    ],
)
def test_the_prediction_follows_other_optimizers(make, tmp_path):
    series, objective, start, end = follow(make, 1500, 500, tmp_path / "state.pt")
    trace = ln.hessian_trace(objective, end).value
    assert series["limit/trace"][1500] == pytest.approx(trace, rel=2e-3)
    assert series["curvature/trace"][1500] == pytest.approx(trace, rel=0.2)
    is_adaptive = "limit/root_diagonal" in series
    assert is_adaptive != isinstance(make([{"params": [torch.zeros(1)]}]), torch.optim.SGD)
    assert series["limit/gap"][1500] < (0.6 if is_adaptive else 1.5) * (end - start).norm()
    if is_adaptive:
        roots = ln.hessian_diagonal(objective, end, matrix="gauss_newton").value.sqrt().sum().item()
        assert series["limit/root_diagonal"][1500] == pytest.approx(roots, rel=2e-3)
        assert series["curvature/root_diagonal"][1500] == pytest.approx(roots, rel=0.1)


@pytest.mark.filterwarnings("error::UserWarning")
@pytest.mark.usefixtures("float64")
def test_noise_may_be_turned_on_when_v_is_zero():
    series, objective, _, end = follow(
        lambda groups: torch.optim.Adam(groups, 0.01, (0.9, 0.99)), 600, 600, quiet_steps=100
    )
    trace = ln.hessian_trace(objective, end).value
    assert series["limit/trace"][600] == pytest.approx(trace, rel=0.02)
