"""A large frozen base is shared with a measurement, which still cannot change it."""

import copy

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.checkpoint import checkpoint

import labelnoise_torch as ln

from ..language import VOCABULARY, texts
from ..reference import dense_hessian, flat, gradient

DTYPES = pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])


class Adapted(nn.Module):
    """Its frozen matrices are just large enough to be shared, and its adapter has 16 weights."""

    def __init__(self):
        super().__init__()
        self.table, self.base = nn.Embedding(256, 256), nn.Linear(256, 256)
        self.requires_grad_(False).table.weight.mul_(0.2)
        self.down, self.up = nn.Linear(8, 1, bias=False), nn.Linear(1, 8, bias=False)
        self.run = lambda block, x: block(x)

    def block(self, x):
        return (self.base(x) + self.up(self.down(x[:, :8])).repeat(1, 32)).tanh()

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


def test_a_very_large_matrix_is_widened_in_blocks():
    """The forward pass meets it one way round, and the backward pass the other."""
    model = nn.Sequential(nn.Linear(1, 2048), nn.Linear(2048, 4097, False).requires_grad_(False))
    twin, data = copy.deepcopy(model.bfloat16()).float(), (torch.randn(2, 1), torch.randn(2, 4097))
    truth = gradient(twin, lambda: F.mse_loss(twin(data[0]), data[1]))
    objective = ln.Objective(model.eval(), data, criterion=F.mse_loss)
    torch.testing.assert_close(objective.gradient(), truth, rtol=1e-4, atol=1e-8)
    assert peak_bytes(objective.gradient) < 0.75 * 4 * 2048 * 4097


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
def test_a_write_is_seen_by_the_loss_and_not_by_the_model(name, dtype):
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
def test_the_trace_of_an_adapter_under_checkpointing(reentrant, dtype):
    model = Adapted().to(dtype)
    twin = copy.deepcopy(model).double()
    truth = dense_hessian(twin, lambda: F.cross_entropy(twin(DATA[0]), DATA[1])).trace().item()
    if reentrant is not None:
        model.run = lambda block, x: checkpoint(block, x, use_reentrant=reentrant)
    assert_trace(ln.Objective(model, DATA, criterion=F.cross_entropy), truth, not reentrant)


@pytest.mark.filterwarnings("ignore:.*gradient_checkpointing_enable")
def test_a_checkpointed_language_model_with_lora_in_bfloat16_and_in_pieces():
    peft, transformers = pytest.importorskip("peft"), pytest.importorskip("transformers")
    sizes = {"n_embd": 4, "n_inner": 2**14, "n_layer": 1, "n_head": 2, "n_positions": 2**14}
    tokens = {"vocab_size": VOCABULARY, "bos_token_id": 0, "eos_token_id": 0}
    config = transformers.GPT2Config(
        initializer_range=0.5, activation_function="tanh", **sizes, **tokens
    )
    base = transformers.GPT2LMHeadModel(config)
    base.transformer.h[0].mlp.c_proj.weight.data *= 0.02
    lora = peft.LoraConfig(r=1, lora_dropout=0.1, fan_in_fan_out=True, task_type="CAUSAL_LM")
    model = peft.get_peft_model(base, lora).bfloat16()
    batch = torch.utils.data.default_collate(texts(4))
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
        if len(batch["labels"]) > 2 and torch.is_grad_enabled():
            raise torch.OutOfMemoryError
        return model(**batch).loss

    truth = dense_hessian(twin, loss).trace().item()
    model.gradient_checkpointing_enable()
    assert_trace(ln.Objective(model, batch, loss_fn=loss_fn), truth)
