"""A penalty that cannot take effect, or would be wrong, raises before any weight changes."""

import dataclasses
import math
from functools import partial

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.autograd.function import once_differentiable
from torch.utils.checkpoint import checkpoint

import labelnoise_torch as ln

from ...reference import flat, mlp
from ...training import Classifier, blobs, loader, trainer
from .oracle import PENALTY
from .test_gradient import Cube

X, Y = blobs()


@pytest.mark.parametrize(
    ("arguments", "words"),
    [((-0.1,), "not negative"), ((math.nan,), "finite"), ((1, 0), "every"), ((1, 2.5), "every")],
)
def test_bad_arguments(arguments, words):
    with pytest.raises(ValueError, match=words):
        ln.TracePenalty(*arguments)


def test_it_is_immutable_and_is_no_noise():
    optimizer = ln.NoisyOptimizer(torch.optim.SGD(mlp(2, 2).parameters()))
    with pytest.raises(dataclasses.FrozenInstanceError):
        PENALTY.strength = 1
    with pytest.raises(TypeError, match=r"TracePenalty\(0.002\)"):
        optimizer.penalty = 0.002
    with pytest.raises(TypeError, match="penalty="):
        optimizer.noise = PENALTY


class Once(Cube):
    backward = staticmethod(once_differentiable(Cube.backward))


class Detached(Cube):
    @staticmethod
    def backward(ctx, slope):
        return 3 * slope * ctx.saved_tensors[0].detach().relu() ** 2


class Intermediate(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        ctx.cosine = x.cos()
        return x.sin()

    @staticmethod
    def backward(ctx, slope):
        return slope * ctx.cosine


def through(function):
    return lambda model: F.cross_entropy(model[1:](function(model[0](X))), Y)


def bag(model):
    return F.cross_entropy(F.embedding_bag(Y[:, None], model[0].weight[:3, :3]).tanh(), Y)


classes = partial(ln.CustomLoss, labels="classes")
REFUSED = {
    "by_hand": (lambda m: m(X).square().mean(), "never reached.*CustomLoss"),
    "unused": (lambda m: (F.cross_entropy(m(X), Y), m(X).sum())[1], "never reached"),
    "subtracted": (lambda m: -F.cross_entropy(m(X), Y), "never reached.*minimised"),
    "raw_logits": (lambda m: F.nll_loss(m(X), Y), "never reached.*log_softmax"),
    "trained_target": (lambda m: F.mse_loss(m(X), m(-X)), "never reached.*Detach"),
    "target_first": (lambda m: F.mse_loss(X[:, :3], m(X)), "never reached.*output first"),
    "weights_in_the_loss": (
        lambda m: classes(lambda z, y: F.cross_entropy(m[1:](z), y, reduction="none"))(m[0](X), Y),
        "never reached.*into the model",
    ),
    "margin": (
        lambda m: classes(partial(F.multi_margin_loss, p=2, reduction="none"))(m(X), Y),
        "second derivative.*multi_margin",
    ),
    "class_weights": (
        lambda m: F.kl_div(m(X).log_softmax(1), X[:, :3].softmax(1), reduction="none")[:, 0].sum(),
        "never reached.*classes of a kl_div",
    ),
    "once": (through(Once.apply), "backward of Once"),
    "detached": (through(Detached.apply), "backward of Detached"),
    "intermediate": (through(Intermediate.apply), "backward of Intermediate"),
    "reentrant": (through(partial(checkpoint, F.gelu, use_reentrant=True)), "use_reentrant=False"),
    "checkpointed_loss": (
        lambda m: checkpoint(F.cross_entropy, m(X), Y, use_reentrant=False),
        "outside the checkpointed part",
    ),
    "embedding_bag": (bag, "second derivative.*embedding_bag"),
}


def raises_in_time(words, model, step):
    optimizer = ln.NoisyOptimizer(torch.optim.Adam(model.parameters()), penalty=PENALTY)
    before = flat(model.parameters())
    with pytest.raises(RuntimeError, match=f"(?s){words}"):
        step(optimizer)
        optimizer.step()
    assert torch.equal(flat(model.parameters()), before) and not optimizer.state
    assert torch.backends.cuda.flash_sdp_enabled()


@pytest.mark.parametrize("name", REFUSED)
def test_a_loss_or_a_model_without_a_route(name):
    model, (loss, words) = mlp(4, 5, 3), REFUSED[name]

    def step(optimizer):
        with optimizer.noisy():
            loss(model).backward()

    raises_in_time(words, model, step)


@pytest.mark.parametrize("kind", ["attention", "compiled", "weight_norm"])
def test_a_model_that_ran_outside_the_context(kind):
    model = mlp(4, 3)
    if kind == "weight_norm":
        nn.utils.parametrizations.weight_norm(model[0])
    z = (torch.compile(model, backend="aot_eager") if kind == "compiled" else model)(X)
    if kind == "attention":
        z = F.scaled_dot_product_attention(*[z[None, None]] * 3)[0, 0]

    def step(optimizer):
        with optimizer.noisy():
            F.cross_entropy(z, Y).backward()

    raises_in_time("Run the model inside", model, step)


def test_a_context_inside_compiled_code():
    model = mlp(4, 5, 3)

    @torch.compile(backend="aot_eager")
    def loss(optimizer):
        with optimizer.noisy():
            return F.cross_entropy(model(X), Y)

    raises_in_time("compile no code that enters", model, lambda each: loss(each).backward())


def test_a_penalty_that_is_not_connected():
    class Unconnected(Classifier):
        def configure_optimizers(self):
            return ln.NoisyOptimizer(torch.optim.Adam(self.parameters()), penalty=PENALTY)

    with pytest.raises(RuntimeError, match=r"(?s)never reached.*module=self"):
        trainer(max_steps=1).fit(module := Unconnected(), loader())
    assert torch.equal(flat(module.parameters()), flat(Classifier().parameters()))


def test_what_is_left_out_later_or_in_part_is_reported():
    model = mlp(4, 5, 3)
    optimizer = ln.NoisyOptimizer(torch.optim.Adam(model.parameters()), penalty=PENALTY)
    for words, loss in [
        ("Part of the loss", lambda z: F.cross_entropy(z, Y) + F.nll_loss(z, Y)),
        ("output first", lambda z: F.cross_entropy(z, Y) + F.mse_loss(X[:, :3], z)),
        ("no curvature", lambda z: F.l1_loss(z, X[:, :3])),
        ("without its penalty", torch.sum),
    ]:
        with pytest.warns(UserWarning, match=words):
            with optimizer.noisy():
                loss(model(X)).backward()
            optimizer.step()


def test_a_line_search_and_opacus_are_refused():
    model, opacus = mlp(4, 3), pytest.importorskip("opacus")
    with pytest.raises(ValueError, match="line_search_fn=None"):
        ln.NoisyOptimizer(
            torch.optim.LBFGS(model.parameters(), line_search_fn="strong_wolfe"), penalty=PENALTY
        )
    optimizer = ln.NoisyOptimizer(torch.optim.SGD(model.parameters()), penalty=PENALTY)
    opacus.GradSampleModule(model)
    with pytest.raises(ValueError, match="Opacus"), optimizer.noisy():
        model(X)


def test_a_penalty_that_is_not_finite_is_a_gradient_that_is_not_finite():
    """The loss and its own gradient are zero here, and the trace overflows."""
    model, scaler = mlp(1, 1), torch.amp.GradScaler("cpu")
    optimizer = ln.NoisyOptimizer(torch.optim.SGD(model.parameters()), penalty=PENALTY)
    before = flat(model.parameters())
    with optimizer.noisy():
        loss = F.mse_loss(z := model(torch.full((1, 1), 3e38)), z.detach())
    scaler.scale(loss).backward()
    scaler.step(optimizer)
    scaler.update()
    assert loss == 0 and not model[0].weight.grad.isfinite().any() and scaler.get_scale() < 2**16
    assert torch.equal(flat(model.parameters()), before)
