"""What the penalty adds is the gradient of ``strength · tr G``, for any loss and any model."""

import gc
import weakref

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.nn.utils.parametrizations import weight_norm
from torch.overrides import TorchFunctionMode

import labelnoise_torch as ln

from ...losses.zoo import BY_EXAMPLE, FLIP, GAUSSIAN, SIGNS, custom, focal_terms, log_cosh
from ...reference import fitted_regressor, flat, gradient, mlp, smoothing
from .oracle import STRENGTH, Attention, added, assert_near, gradients, resting, trace_gradient

pytestmark = [pytest.mark.usefixtures("float64"), pytest.mark.filterwarnings("error")]
Y, WEIGHTS = torch.tensor([0, 2, 1, 2]), torch.tensor([1.0, 3, 0.5]).double()
ROWS = torch.linspace(-2, 2, 12).double().view(4, 3).sin().softmax(1)
SHARES = ROWS.flip(0)
MASK = torch.tensor([1.0, 0, 2, 0.5]).double()

LOSSES = {
    "cross_entropy": lambda z: F.cross_entropy(z, Y),
    "weights": lambda z: F.cross_entropy(z, Y, WEIGHTS, ignore_index=1, label_smoothing=0.1),
    "soft": lambda z: F.cross_entropy(z, ROWS, WEIGHTS, reduction="sum"),
    "positions": lambda z: F.cross_entropy(z.T[None], Y[None]),
    "one_row": lambda z: F.cross_entropy(z[0], Y[0]),
    "nll": lambda z: F.nll_loss(z.log_softmax(1), Y),
    "kl": lambda z: F.kl_div(z.log_softmax(1), ROWS, reduction="batchmean"),
    "mse": lambda z: F.mse_loss(z, ROWS),
    "mse_weights": lambda z: F.mse_loss(z, ROWS, weight=ROWS),
    "logits": lambda z: F.binary_cross_entropy_with_logits(z, ROWS, pos_weight=WEIGHTS),
    "probabilities": lambda z: F.binary_cross_entropy(z.sigmoid(), ROWS),
    "huber": lambda z: F.huber_loss(z, ROWS, delta=0.5),
    "smooth_l1": lambda z: F.smooth_l1_loss(z, ROWS, beta=0.5),
    "gaussian_nll": lambda z: F.gaussian_nll_loss(z, ROWS, ROWS),
    "learnt_variance": lambda z: F.gaussian_nll_loss(z[:, 0], ROWS[:, 0], z[:, 1] + 2),
    "custom_real": lambda z: custom(log_cosh, "real")(z, ROWS),
    "custom_classes": lambda z: custom(focal_terms, "classes")(z, Y),
    "custom_concave": lambda z: BY_EXAMPLE["custom_cauchy"].criterion(z, 3 * ROWS),
    "scaled": lambda z: F.cross_entropy(z, Y).mul_(0.3),
    "unreduced": lambda z: F.mse_loss(z, ROWS, reduction="none").sum(1).mean(),
    "masked": lambda z: F.cross_entropy(z, Y, reduction="none") @ MASK,
    "masked_mse": lambda z: (F.mse_loss(z, ROWS, reduction="none") * MASK[:, None]).sum(),
    "masked_kl": lambda z: F.kl_div(z.log_softmax(1), ROWS, reduction="none").sum(1) @ MASK,
}
if "fused" in BY_EXAMPLE:
    LOSSES["fused"] = lambda z: BY_EXAMPLE["fused"].criterion(z, Y)


@pytest.fixture
def problem():
    model, x = mlp(2, 3, 3), torch.randn(4, 2)
    return model, lambda: model(x)


@pytest.mark.parametrize("name", LOSSES)
def test_each_loss(name, problem):
    (model, outputs), loss = problem, LOSSES[name]
    assert_near(added(model, lambda: loss(outputs())), trace_gradient(model, outputs, loss))
    with resting(model).noisy():
        value = loss(outputs())
    assert torch.equal(value, loss(outputs()))


def test_two_losses_add_up_and_one_that_is_subtracted_adds_nothing(problem):
    (model, outputs), first, second = problem, LOSSES["cross_entropy"], LOSSES["mse"]
    for weight in (2, -2):
        found = added(model, lambda w=weight: first(z := outputs()) + w * second(z), hold=2)
        truth = trace_gradient(model, outputs, lambda z, w=weight: first(z) + max(w, 0) * second(z))
        assert_near(found, truth)


@pytest.mark.parametrize("logit", [-800, 50])
def test_a_saturated_probability_adds_nothing(logit, problem):
    (model, outputs), shift = problem, torch.tensor([logit, 0, 0])
    truth = trace_gradient(
        model, outputs, lambda z: F.binary_cross_entropy_with_logits(z + shift, ROWS)
    )
    found = added(model, lambda: F.binary_cross_entropy((outputs() + shift).sigmoid(), ROWS))
    assert_near(found, truth)


def test_a_custom_loss_whose_examples_interact(problem):
    (model, outputs), cox = problem, custom(lambda z, y: (z.logcumsumexp(0) - z).sum(1), "real")
    truth = trace_gradient(model, outputs, lambda z: cox(z, ROWS))
    assert_near(added(model, lambda: cox(outputs(), ROWS)), truth)


def test_a_term_whose_curvature_autograd_cannot_give_adds_nothing(problem):
    (model, outputs), kept = problem, MASK > 0
    masked = custom(lambda z, y: ((z - y) * kept[:, None]).abs().pow(1.5).sum(1), "real")
    truth = trace_gradient(model, outputs, lambda z: (z - ROWS)[kept].abs().pow(1.5).sum() / 4)
    assert_near(added(model, lambda: masked(outputs(), ROWS)), truth)


def test_a_custom_loss_too_wide_for_a_root(problem):
    """Of its 515 classes, all but the model's three are so unlikely that they add nothing."""
    (model, outputs), loss = problem, custom(nn.CrossEntropyLoss(reduction="none"), "classes")
    truth = trace_gradient(model, outputs, LOSSES["cross_entropy"])
    assert_near(added(model, lambda: loss(F.pad(outputs(), (0, 512), value=-50), Y)), truth)


def test_real_probes_have_that_mean(problem):
    (model, outputs), loss = problem, LOSSES["masked"]
    rows = gradients(model, resting(model), lambda: loss(outputs()), 1000)
    rows = (rows - gradient(model, lambda: loss(outputs()))) / STRENGTH
    truth, error = trace_gradient(model, outputs, loss), rows.std(0).norm() / 1000**0.5
    assert (rows.mean(0) - truth).norm() < 3 * error < 0.25 * truth.norm()


def test_on_the_manifold_it_is_the_gradient_of_the_hessians_trace():
    model, (x, y) = fitted_regressor(4, (2, 4, 1))
    objective = ln.Objective(model, (x, y), criterion=F.mse_loss)
    along = ln.Manifold(objective).tangent(torch.randn(len(start := objective.point())))
    ahead, behind = (
        ln.hessian_trace(objective, start + h * along, method="exact").value for h in (1e-5, -1e-5)
    )
    found = added(model, lambda: F.mse_loss(model(x), y)) @ along
    assert found.item() == pytest.approx((ahead - behind) / 2e-5, rel=1e-4)


def expected_l1(z):
    errors = (z - ROWS) / 0.8
    return 0.8 * (
        errors * (errors / 2**0.5).erf() + (-(errors**2) / 2).exp() * (2 / torch.pi) ** 0.5
    )


@pytest.mark.parametrize(
    ("noise", "loss", "expected"),
    [
        (
            FLIP,
            lambda z: F.cross_entropy(z, Y, WEIGHTS, reduction="sum"),
            lambda z: F.cross_entropy(
                z, Y, WEIGHTS, reduction="sum", label_smoothing=smoothing(0.3, 3)
            ),
        ),
        (SIGNS, LOSSES["huber"], lambda z: sum(LOSSES["huber"](z + s) for s in (0.8, -0.8)) / 2),
        (GAUSSIAN, lambda z: F.l1_loss(z, ROWS), lambda z: expected_l1(z).mean()),
        (
            GAUSSIAN,
            lambda z: F.l1_loss(z, ROWS, weight=SHARES),
            lambda z: (expected_l1(z) * SHARES).sum() / 4,
        ),
    ],
)
def test_under_label_noise_it_is_that_of_the_expected_loss(noise, loss, expected, problem):
    model, outputs = problem
    found = added(model, lambda: loss(outputs()), noise=noise)
    assert_near(found, trace_gradient(model, outputs, expected))


def test_a_custom_loss_is_penalised_on_the_labels_that_were_drawn(problem):
    (model, outputs), loss = problem, custom(log_cosh, "real")
    drawn = resting(model, SIGNS).perturb(ROWS)
    first, second = (
        gradients(model, resting(model, noise), lambda y=y: loss(outputs(), y), 1)
        for noise, y in ((SIGNS, ROWS), (None, drawn))
    )
    assert_near(first, second, 1e-12)


class Apply(nn.Module):
    def __init__(self, function):
        super().__init__()
        self.forward = function


class Cube(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        ctx.save_for_backward(x)
        return x.relu() ** 3

    @staticmethod
    def backward(ctx, slope):
        return 3 * slope * ctx.saved_tensors[0].relu() ** 2


class Rectifier(Cube):
    @staticmethod
    def forward(ctx, x):
        ctx.save_for_backward(x)
        return x.relu()

    @staticmethod
    def backward(ctx, slope):
        return slope * (ctx.saved_tensors[0] > 0)


class Residual(nn.Module):
    def __init__(self, layer, function):
        super().__init__()
        self.layer, self.function = layer, function

    def forward(self, x):
        return x + self.function(self.layer(x))


def fused_attention(x):
    with sdpa_kernel(SDPBackend.FLASH_ATTENTION):
        return F.scaled_dot_product_attention(*[x[None, None]] * 3)[0, 0]


def frozen(layer, name):
    getattr(layer, name).requires_grad_(False)
    return layer


def around(middle):
    return lambda: nn.Sequential(nn.Linear(2, 3), middle(), nn.Tanh(), nn.Linear(3, 3))


MODELS = {
    "attention": Attention,
    "checkpointed_attention": lambda: Attention(checkpointed=True),
    "own_attention_kernel": around(lambda: Apply(fused_attention)),
    "hardsigmoid": around(lambda: Residual(nn.Linear(3, 3), nn.Hardsigmoid())),
    "hardsigmoid_in_place": around(lambda: Apply(lambda x: (F.hardsigmoid(x, True), x)[1])),
    "layer_norm": around(lambda: nn.LayerNorm(3)),
    "rms_norm": around(lambda: nn.RMSNorm(3)),
    "batch_statistics": around(lambda: nn.BatchNorm1d(3)),
    "weight_norm": around(lambda: weight_norm(nn.Linear(3, 3))),
    "custom_function": around(lambda: Apply(lambda x: Cube.apply(x + 0.8))),
    "custom_mask": around(lambda: Apply(lambda x: Rectifier.apply(x + 0.8))),
    "residual": around(lambda: Residual(nn.Linear(3, 3, bias=False), F.gelu)),
    "rows_mixed": around(lambda: Residual(nn.Identity(), lambda x: x.mean(0))),
    "rows_reversed": around(lambda: Apply(lambda x: x.flip(0))),
    "rows_reshaped": around(
        lambda: nn.Sequential(
            Apply(lambda x: x.view(6, 2)), mlp(2, 2), Apply(lambda x: x.view(4, 3))
        )
    ),
    "rows_normalised": around(lambda: nn.LayerNorm((4, 3), elementwise_affine=False)),
    "rows_compete": around(lambda: nn.LogSoftmax(0)),
    "rows_broadcast": lambda: nn.Sequential(
        Apply(lambda x: x[:, :1]), mlp(1, 1), Apply(lambda x: (x.view(1, 4) * x).tanh()), mlp(4, 3)
    ),
    "layer_used_twice": around(lambda: nn.Sequential(twice := nn.Linear(3, 3), nn.Tanh(), twice)),
    "frozen_bias": around(lambda: frozen(nn.Linear(3, 3), "bias")),
    "frozen_weight": around(lambda: frozen(nn.Linear(3, 3), "weight")),
    "recurrent": lambda: nn.Sequential(nn.GRU(2, 1), Apply(lambda out: out[0]), nn.Linear(1, 3)),
    "convolution": lambda: nn.Sequential(
        nn.Unflatten(1, (1, 2, 1)),
        nn.Conv2d(1, 2, (2, 1), padding=(1, 0)),
        nn.GroupNorm(1, 2),
        nn.ReLU(inplace=True),
        nn.MaxPool2d((2, 1), 1),
        nn.Flatten(),
        nn.Linear(4, 3),
    ),
    "sparse_embedding": lambda: nn.Sequential(
        Apply(lambda x: (x[:, 0] > 0).long()), nn.Embedding(2, 2, sparse=True), mlp(2, 2, 3)
    ),
}


@pytest.mark.parametrize("name", MODELS)
def test_each_model(name):
    model, x, loss = MODELS[name](), torch.randn(4, 2), LOSSES["cross_entropy"]
    truth = trace_gradient(model, lambda: model(x), loss)
    assert_near(added(model, lambda: loss(model(x))), truth)
    assert torch.backends.cuda.flash_sdp_enabled()


def test_only_recurrent_layers_go_without_cudnn():
    class Watcher(TorchFunctionMode):
        def __torch_function__(self, func, types, args=(), kwargs=None):
            has_cudnn[func] = torch.backends.cudnn.enabled
            return func(*args, **(kwargs or {}))

    model, has_cudnn = nn.Sequential(nn.Conv1d(2, 2, 1), nn.LSTM(3, 1)), {}
    with Watcher(), resting(model).noisy():
        model(torch.ones(2, 3))
    assert has_cudnn[torch.conv1d] and not has_cudnn[torch.lstm] and torch.backends.cudnn.enabled


def test_a_loss_that_is_kept_lets_go_of_its_outputs_with_its_graph(problem):
    model, outputs = problem
    with resting(model).noisy():
        loss = LOSSES["masked"](z := outputs())
    kept, z = weakref.ref(z), None
    loss.backward(retain_graph=True)
    once = flat(p.grad for p in model.parameters())
    loss.backward()
    gc.collect()
    assert kept() is None
    assert_near(flat(p.grad for p in model.parameters()), 2 * once)


def test_one_probe_is_exact_for_a_plain_network_with_one_output():
    """As it is summed over the examples there, whose signs then cancel."""
    model, x, y = mlp(2, 3, 3, 1), torch.randn(4, 2), torch.randn(4)

    def loss():
        return F.mse_loss(model(x).squeeze(1), y)

    found = (gradients(model, resting(model), loss, 1)[0] - gradient(model, loss)) / STRENGTH
    assert_near(found, trace_gradient(model, lambda: model(x)[:, 0], lambda z: F.mse_loss(z, y)))


def test_a_derivative_that_the_loss_takes_of_itself_gets_no_penalty(problem):
    (model, _), x, slopes = problem, torch.randn(4, 2, requires_grad=True), []
    for penalty in (None, ln.TracePenalty(1)):
        with resting(model, penalty=penalty).noisy():
            loss = F.cross_entropy(model(x), Y)
        in_inputs = torch.autograd.grad(loss, x, retain_graph=True)
        in_weights = torch.autograd.grad(loss, model.parameters(), create_graph=True)
        final = torch.autograd.grad(loss, model.parameters())
        slopes.append((flat([*in_inputs, *in_weights]), flat(final)))
    assert torch.equal(slopes[0][0], slopes[1][0]) and not slopes[0][1].allclose(slopes[1][1])
