"""What other devices need, on stand-ins that a CPU can run. None has met the real device."""

import contextlib
import types

import pytest
import torch
import torch.distributed as dist
import torch.nn.functional as F
from lightning.pytorch.strategies import SingleDeviceStrategy
from torch import nn
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.utils.checkpoint import checkpoint

import labelnoise_torch as ln
from labelnoise_torch.objective.ranks import Ranks
from labelnoise_torch.optim import streams
from labelnoise_torch.support.devices import differentiable_kernels
from labelnoise_torch.support.randomness import borrowed_global_state

from .language import language_trainer, logged
from .reference import mlp
from .training import FLIP, Classifier, blobs, loader, trainer

X, Y = blobs()


@contextlib.contextmanager
def kernels(**by_name):
    """Gives the CPU operations that only another device has, and so their nodes in the graph."""
    library = torch.library.Library("aten", "IMPL")
    for name, kernel in by_name.items():
        library.impl(name, kernel, "CPU")
    try:
        yield
    finally:
        library._destroy()


def trace_of(model, x=X, **options):
    objective = ln.Objective(model, (x, Y), criterion=F.cross_entropy)
    return ln.hessian_trace(objective, **{"probes": 8, "seed": 0, **options})


class Applies(nn.Module):
    def __init__(self, function, *layers):
        super().__init__()
        self.function, self.layers = function, nn.ModuleList(layers)

    def forward(self, x):
        return self.function(x, *self.layers)


@pytest.mark.parametrize("is_checkpointed", [False, True])
def test_the_batch_norm_of_cudnn_keeps_the_fast_route(is_checkpointed):
    def norm(x, layer):
        held = layer.weight, layer.bias, layer.running_mean, layer.running_var
        return torch.cudnn_batch_norm(x, *held, False, 0.1, layer.eps)[0]

    def on_cpu(x, *rest):
        return *torch.native_batch_norm(x, *rest), x.new_empty(0, dtype=torch.uint8)

    run = (lambda *args: checkpoint(norm, *args, use_reentrant=False)) if is_checkpointed else norm
    model = nn.Sequential(nn.Linear(4, 6), layer := nn.BatchNorm1d(6), nn.Tanh(), nn.Linear(6, 3))
    native, model[1] = trace_of(model.eval()), Applies(run, layer).eval()
    with kernels(cudnn_batch_norm=on_cpu):
        found = trace_of(model)
    assert found.route == native.route and found.value == pytest.approx(native.value, rel=1e-4)


def test_the_linear_kernel_of_mps_keeps_the_fast_route():
    native = trace_of(model := mlp(4, 6, 3))
    with kernels(linear=lambda x, weight, bias=None: x @ weight.T + bias):
        assert type(model(X).grad_fn).__name__ == "LinearBackward0"
        found = trace_of(model)
    assert "whole-batch" not in found.route and found.value == pytest.approx(native.value, rel=0.1)


def test_the_max_pooling_of_mps_has_a_second_derivative():
    model = nn.Sequential(
        nn.Conv2d(1, 2, 2), nn.Tanh(), nn.MaxPool2d(2), nn.Flatten(), nn.Linear(8, 3)
    )
    native = trace_of(model, x := torch.randn(24, 1, 5, 5))
    with kernels(max_pool2d=lambda *args: torch.ops.aten.max_pool2d_with_indices(*args)[0]):
        assert type(model[:3](x).grad_fn).__name__ == "MaxPool2DBackward0"
        assert trace_of(model, x) == native


def test_attention_that_the_model_chooses_gets_the_plain_kernel():
    def attend(x):
        with sdpa_kernel(SDPBackend.FLASH_ATTENTION):
            return F.scaled_dot_product_attention(*[x.view(-1, 1, 3, 2)] * 3).flatten(1)

    assert "differences" not in trace_of(nn.Sequential(mlp(4, 6), Applies(attend), mlp(6, 3))).route


@pytest.mark.parametrize("device", ["cpu", "cuda"])
@pytest.mark.parametrize("precision", ["highest", "high", "medium"])
def test_tf32_is_off_and_torchs_older_getters_still_answer(device, precision):
    backends = torch.backends
    levels = backends.cuda.matmul, backends.mkldnn.matmul, backends.cudnn.conv, backends.cudnn.rnn
    untouched = [level.fp32_precision for level in levels[:2]]
    torch.set_float32_matmul_precision(precision)
    try:
        before = [level.fp32_precision for level in levels]
        with differentiable_kernels(torch.device(device), False):
            assert torch.get_float32_matmul_precision() == "highest"
            assert backends.cudnn.allow_tf32 == (device == "cpu")
        assert [level.fp32_precision for level in levels] == before
        assert torch.get_float32_matmul_precision() == precision
    finally:
        torch.set_float32_matmul_precision("highest")
        levels[0].fp32_precision, levels[1].fp32_precision = untouched


@pytest.mark.parametrize("name", ["mps", "xpu"])
def test_the_generator_of_any_accelerator_is_seeded_and_put_back(name, monkeypatch):
    own = torch.Generator().manual_seed(5)
    backend = types.SimpleNamespace(
        get_rng_state=lambda device: own.get_state(),
        set_rng_state=lambda state, device: own.set_state(state),
        manual_seed=own.manual_seed,
    )
    monkeypatch.setattr(torch, name, backend)
    with borrowed_global_state(torch.device(name)) as seed:
        seed(1)
        assert own.initial_seed() == 1
    assert own.initial_seed() == 5


def test_objects_are_sent_through_the_device_of_the_weights(monkeypatch):
    events, device = [], torch.device("cuda", 3)
    monkeypatch.setattr(
        torch.cuda, "device", lambda d: events.append(d) or contextlib.nullcontext()
    )
    for name in ("all_gather_object", "broadcast_object_list"):
        monkeypatch.setattr(dist, name, lambda *args, name=name, **_: events.append(name))
    for name, value in (("is_initialized", True), ("get_rank", 0), ("get_world_size", 2)):
        monkeypatch.setattr(dist, name, lambda value=value: value)
    monkeypatch.setattr(Ranks, "_exchange_flag", lambda *_, **__: None)
    Ranks(device).gather(1)
    streams.Streams(0).agree_on_seed([{"params": [types.SimpleNamespace(device=device)]}])
    assert events == [device, "all_gather_object", device, "broadcast_object_list"]


LOG_COSH = ln.CustomLoss(lambda z, y: (z - y).cosh().log().mean(1), labels="real")


@pytest.mark.parametrize(
    "loss",
    [
        lambda z: F.cross_entropy(z, Y, torch.tensor([1.0, 2, 3])),
        lambda z: F.nll_loss(z.log_softmax(1), Y),
        lambda z: (F.cross_entropy(z, Y, reduction="none") * X[:, 0].abs()).mean(),
        lambda z: F.huber_loss(z, X[:, :3]),
        lambda z: LOG_COSH(z, X[:, :3]),
    ],
)
def test_an_ordinary_step_reads_nothing_back(loss, monkeypatch):
    """As on an accelerator, no tensor says that it is on the CPU."""
    model, noise = mlp(4, 5, 3), ln.LabelNoise(flip=0.1, std=0.1)
    sgd = torch.optim.SGD(model.parameters())
    optimizer, reads = ln.NoisyOptimizer(sgd, noise, penalty=ln.TracePenalty(0.1)), []
    monkeypatch.setattr(torch.Tensor, "is_cpu", False, raising=False)
    for step in range(4):
        for name in ("item", "tolist", "__bool__", "__int__", "__float__") if step == 3 else ():
            read = getattr(torch.Tensor, name)
            monkeypatch.setattr(torch.Tensor, name, lambda t, read=read: reads.append(t) or read(t))
        with optimizer.noisy():
            loss(model(X)).backward()
        optimizer.step()
    assert all(each.dtype == torch.float64 for each in reads)  # the chances, which stay on the CPU


def test_the_default_device_makes_no_difference():
    expected = trace_of(model := mlp(4, 6, 3))
    objective = ln.Objective(model, list(loader()), criterion=F.cross_entropy).under(FLIP)
    top = ln.top_eigenvalues(objective, seed=0).values
    options = {"optimizer": torch.optim.SGD(model.parameters()), "batch_size": 4, "seed": 0}
    ahead = ln.forecast(objective, FLIP, [5], **options)
    with torch.device("meta"):
        assert trace_of(model) == expected
        assert ln.top_eigenvalues(objective, seed=0).values == top
        assert ln.forecast(objective, FLIP, [5], **options).trace == ahead.trace


def test_a_frozen_weight_keeps_its_attributes():
    model = mlp(4, 3, 3)
    model[0].weight.requires_grad_(False).scale = 0.0
    model[0].register_forward_hook(lambda layer, _, output: output * layer.weight.scale)
    found = ln.Objective(model, (X, Y), criterion=F.cross_entropy).loss()
    torch.testing.assert_close(found, F.cross_entropy(model(X), Y).detach())


def test_a_single_xla_device_is_refused():
    strategy = type("SingleDeviceXLAStrategy", (SingleDeviceStrategy,), {})()
    with pytest.raises(ValueError, match="SingleDeviceXLAStrategy"):
        trainer(max_steps=1, strategy=strategy).fit(Classifier(), loader())


def test_a_trainer_that_sees_two_gpus(tmp_path, monkeypatch):
    """DataParallel splits the batch, runs each part in a thread, and stacks their losses."""
    from concurrent.futures import ThreadPoolExecutor

    def forward(self, **batch):
        self.device_ids = [0, 1]
        halves = ({k: v.chunk(2)[half] for k, v in batch.items()} for half in (0, 1))
        with ThreadPoolExecutor(1) as pool:
            return {
                "loss": torch.stack([pool.submit(self.module, **h).result().loss for h in halves])
            }

    monkeypatch.setattr(nn.DataParallel, "forward", forward)
    watched, noisy = (language_trainer(tmp_path, max_steps=2) for _ in range(2))
    watched.args._n_gpu = noisy.args._n_gpu = 2
    for module in watched.model.modules():
        module.p = 0.0  # the halves would draw other dropout masks than a replay
    ln.attach(watched, monitors=[ln.HessianTraceMonitor(2, probes=2)])
    watched.train()
    assert [*logged(watched)] == [0, 2]
    ln.attach(noisy, FLIP)
    with pytest.raises(RuntimeError, match="DataParallel"):
        noisy.train()
