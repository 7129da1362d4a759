"""A large frozen base is shared with a measurement, which still cannot change it."""

import copy

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.checkpoint import checkpoint

import labelnoise_torch as ln
from labelnoise_torch.objective import frozen, objective_of, spec_of
from labelnoise_torch.objective.pieces import within_memory

from ..language import adapted_model, texts
from ..reference import dense_hessian, flat, gradient

DTYPES = pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])


@pytest.fixture
def shares_all(monkeypatch):
    monkeypatch.setattr(frozen, "_FEWEST_SHARED", 0)
    monkeypatch.setitem(frozen._BLOCK, "cpu", 20)


class Adapted(nn.Module):
    def __init__(self, width=12, run=lambda block, x: block(x)):
        super().__init__()
        self.table, self.base = nn.Embedding(7, width), nn.Linear(width, width)
        self.requires_grad_(False)
        self.down, self.up = nn.Linear(width, 1, bias=False), nn.Linear(1, width, bias=False)
        self.run = run

    def block(self, x):
        return (self.base(x) + self.up(self.down(x))).tanh()

    def forward(self, tokens):
        x = self.run(self.block, self.table(tokens).requires_grad_())
        return F.linear(self.base(x).tanh(), self.table.weight)


DATA = torch.arange(10) % 7, torch.arange(10) * 3 % 7


def peak_bytes(work):
    with torch.profiler.profile(profile_memory=True) as profile:
        work()
    events = [e for e in profile.profiler.kineto_results.events() if e.name() == "[memory]"]
    changes = [event.nbytes() for event in sorted(events, key=lambda e: e.start_ns())]
    return torch.tensor(changes).cumsum(0).max().item()


@DTYPES
def test_the_base_is_neither_copied_nor_kept_in_float32(dtype):
    base = [nn.Linear(256, 256).requires_grad_(False) for _ in range(16)]
    model = nn.Sequential(nn.Linear(2, 256), *base).to(dtype)
    objective = ln.Objective(model, (torch.randn(2, 2), torch.randn(2, 256)), criterion=F.mse_loss)
    places = [p.data_ptr() for p in model.parameters()]
    assert peak_bytes(lambda: objective.hvp(objective.point())) < 4 * 256**2 * 4
    assert places == [p.data_ptr() for p in model.parameters()]


def in_inference_mode(weight):
    with torch.inference_mode():
        weight.reshape(-1)[:20] = weight.t().contiguous().flatten()[:20].to(torch.float32)


WRITES = {
    "in place": lambda w: w.mul_(0.5),
    "data": lambda w: w.data.lerp_(torch.ones_like(w), 0.5),
    "new data": lambda w: setattr(w, "data", w.data * 2),
    "view": lambda w: w.t()[2:].chunk(2)[1].zero_(),
    "item": lambda w: w.__setitem__((1, slice(None)), 3.0),
    "out": lambda w: torch.add(w, w, out=w),
    "foreach": lambda w: torch._foreach_mul_([w], 0.5),
    "numpy": lambda w: w.numpy().fill(0.25),
    "bits": lambda w: w.view(torch.int32).bitwise_and_(0x7FFFFFFF),
    "layout": lambda w: w.t_(),
    "set": lambda w: w.set_(w.t().clone()),
    "max_norm": lambda w: F.embedding(torch.arange(3), w, max_norm=0.1),
    "inference": in_inference_mode,
    "copy": lambda w: copy.deepcopy(w).zero_(),
}


@DTYPES
@pytest.mark.parametrize("name", WRITES)
def test_a_write_is_seen_by_the_loss_and_not_by_the_model(shares_all, name, dtype):
    model = Adapted().to(dtype)
    before, twin, held = copy.deepcopy(model), copy.deepcopy(model).float(), [model.base.weight]
    WRITES[name](twin.base.weight)
    truth = gradient(twin, lambda: F.cross_entropy(twin(DATA[0]), DATA[1]))
    # No mode sees set_, so nothing can redirect it from a weight that a list holds.
    for reach in (lambda m: m.base.weight, lambda m: held[0])[: 1 if name == "set" else 2]:

        def loss_fn(m, batch, reach=reach):
            WRITES[name](reach(m))
            return F.cross_entropy(m(batch[0]), batch[1])

        torch.testing.assert_close(ln.Objective(model, DATA, loss_fn=loss_fn).gradient(), truth)
        assert torch.equal(flat(model.parameters()), flat(before.parameters()))


def assert_trace(objective, truth, is_by_example=True):
    exact = ln.hessian_trace(objective, method="exact")
    assert exact.value == pytest.approx(truth, rel=1e-4)
    if is_by_example:
        found = ln.hessian_trace(objective, rtol=0, probes=8, seed=0)
        assert abs(found.value - truth) <= 4 * found.stderr
        assert "per-example" in found.route and "whole-batch" not in found.route


@DTYPES
@pytest.mark.parametrize("reentrant", [None, False, True])
def test_the_trace_of_an_adapter_under_checkpointing(shares_all, reentrant, dtype):
    model = Adapted().to(dtype)
    twin = copy.deepcopy(model).double()
    truth = dense_hessian(twin, lambda: F.cross_entropy(twin(DATA[0]), DATA[1])).trace().item()
    if reentrant is not None:
        model.run = lambda block, x: checkpoint(block, x, use_reentrant=reentrant)
    assert_trace(ln.Objective(model, DATA, criterion=F.cross_entropy), truth, not reentrant)


@pytest.mark.filterwarnings("ignore:.*gradient_checkpointing_enable")
def test_a_checkpointed_language_model_with_lora_in_bfloat16_and_in_pieces(shares_all):
    pytest.importorskip("peft")
    model, batch = adapted_model().bfloat16(), torch.utils.data.default_collate(texts())
    for parameter in filter(lambda p: p.requires_grad, model.parameters()):
        nn.init.normal_(parameter, std=0.3)
    twin = copy.deepcopy(model).double()

    def loss():
        logits = twin(input_ids=batch["input_ids"]).logits[:, :-1].flatten(0, 1)
        return F.cross_entropy(logits, batch["labels"][:, 1:].flatten())

    def loss_fn(model, batch):
        # The layers checkpoint only in train mode, and a measurement is in eval mode.
        for module in model.modules():
            module.training = hasattr(module, "gradient_checkpointing")
        if len(batch["labels"]) > 4 and torch.is_grad_enabled():
            raise torch.OutOfMemoryError
        return model(**batch).loss

    truth = dense_hessian(twin, loss).trace().item()
    model.gradient_checkpointing_enable()
    within_memory(
        spec_of(ln.Objective(model, batch, loss_fn=loss_fn)),
        lambda o: assert_trace(objective_of(o), truth),
    )
