"""Each family's closed forms, against autograd and against sampled labels."""

import pytest
import torch
import torch.nn.functional as F
from hypothesis import given
from hypothesis import strategies as st

import labelnoise_torch as ln
from labelnoise_torch.losses import SoftmaxRoot, as_call

pytestmark = pytest.mark.usefixtures("float64")

NOISE = ln.LabelNoise(std=0.5, flip=0.3)
WEIGHT = torch.tensor([0.5, 1.0, 2.0]).double()
LABELS = torch.tensor([0, 2, 1, 2])
CALLS = {
    "mse": (F.mse_loss, lambda: torch.randn(4, 3), {}),
    "weighted_mse": (F.mse_loss, lambda: torch.randn(4, 3), {"weight": WEIGHT.expand(4, 3)}),
    "hard": (F.cross_entropy, lambda: LABELS, {}),
    "weighted": (F.cross_entropy, lambda: LABELS, {"weight": WEIGHT, "label_smoothing": 0.2}),
    "ignored_class": (F.cross_entropy, lambda: LABELS, {"ignore_index": 0}),
    "soft": (F.cross_entropy, lambda: torch.randn(4, 3).softmax(1), {"weight": WEIGHT}),
    "bits": (F.binary_cross_entropy_with_logits, lambda: torch.rand(4, 3).round(), {}),
    "soft_bits": (
        F.binary_cross_entropy_with_logits,
        lambda: torch.rand(4, 3),
        {"pos_weight": WEIGHT},
    ),
}


def make(name, z, target, reduction="sum"):
    function, _, options = CALLS[name]
    call = as_call(function, (z, target), {**options, "reduction": reduction})
    call.noise = NOISE
    return call


def matrix(root):
    basis = torch.eye(root.shape.numel()).view(-1, *root.shape)
    return torch.stack([root.apply(column).flatten() for column in basis], 1)


@pytest.mark.parametrize("name", CALLS)
def test_derivatives_and_floor(name):
    z, target, one = torch.randn(4, 3), CALLS[name][1](), torch.ones(())
    call = make(name, z, target)

    def loss(z):
        return make(name, z, target).expected()

    torch.testing.assert_close(call.gradient(one), torch.func.grad(loss)(z))
    root = matrix(call.root(one, z))
    torch.testing.assert_close(
        root @ root.T, torch.autograd.functional.hessian(loss, z).view(12, 12)
    )
    torch.testing.assert_close(call.root(one, z).transpose(z).flatten(), root.T @ z.flatten())
    torch.testing.assert_close(torch.func.grad(loss)(call.ideal()), torch.zeros(4, 3))
    torch.testing.assert_close(call.excess().sum(), loss(z) - loss(call.ideal()))


@pytest.mark.parametrize("name", CALLS)
def test_mean_and_covariance_of_the_noise(name):
    target, generator = CALLS[name][1](), torch.Generator().manual_seed(0)
    z = make(name, torch.zeros(4, 3), target).ideal().clone().requires_grad_()
    call = make(name, z, target)
    # 3000 copies of the batch in one call, each of which has draws of its own.
    function, _, options = CALLS[name]
    if name == "weighted_mse":
        options = {"weight": options["weight"].repeat(3000, 1)}
    copies = z.detach().repeat(3000, 1).requires_grad_()
    many = as_call(function, (copies, torch.cat([target] * 3000)), {**options, "reduction": "none"})
    losses = many.on_noisy(many.law(NOISE).drawn(generator)).view(3000, -1).sum(1)
    gradients = torch.autograd.grad(losses.sum(), copies)[0].view(3000, 12)
    assert abs(losses.mean() - call.expected()) <= 4 * losses.std() / 3000**0.5 + 1e-9
    blocks = call.noise_blocks()
    factor = matrix(call.root(torch.ones(()), z.detach())) @ torch.block_diag(
        *blocks.flatten(0, -3)
    )
    claimed = factor @ factor.T
    assert (gradients.T.cov() - claimed).norm() < 0.1 * claimed.norm()


@pytest.mark.parametrize("reduction", ["mean", "sum", "none"])
@pytest.mark.parametrize("shape", [(5,), (2, 5), (2, 5, 3), (2, 5, 3, 4)])
def test_expected_cross_entropy_is_label_smoothing(shape, reduction):
    z, target = (
        torch.randn(shape),
        torch.randint(5, shape[:1] + shape[2:] if len(shape) > 1 else ()),
    )
    if len(shape) > 1:
        target.view(-1)[0] = -100
    smoothed = F.cross_entropy(z, target, reduction=reduction, label_smoothing=0.3 * 5 / 4)
    torch.testing.assert_close(make("hard", z, target, reduction).expected(), smoothed)


@given(st.lists(st.floats(-200, 200), min_size=2, max_size=6), st.booleans())
def test_softmax_root_survives_extreme_logits(logits, is_sorted):
    p = torch.tensor([logits], dtype=torch.float32).softmax(1)
    root = SoftmaxRoot(p, p.new_ones(1))
    root = root.concentrated() if is_sorted else root
    columns = torch.cat([root.apply(e[None].float()) for e in torch.eye(len(logits) - 1)])
    torch.testing.assert_close(columns.T @ columns, p[0].diag() - p.T @ p, rtol=0, atol=1e-6)
    rows = torch.cat([root.transpose(e[None].float()) for e in torch.eye(len(logits))])
    torch.testing.assert_close(rows.T, columns, rtol=0, atol=1e-6)


def flip_classes(target, flip):
    sgd = torch.optim.SGD([torch.zeros(1)])
    return ln.NoisyOptimizer(sgd, ln.LabelNoise(flip=flip), seed=0).perturb(target, num_classes=5)


def test_flips_are_uniform_over_the_other_classes():
    target = torch.tensor([3, -100, 255]).repeat(100_000, 1)
    flipped = flip_classes(target, 0.2)
    assert torch.equal(flipped[:, 1:], target[:, 1:])
    shares = flipped[:, 0].bincount() / len(target)
    torch.testing.assert_close(
        shares, torch.tensor([0.05, 0.05, 0.05, 0.8, 0.05]), rtol=0, atol=0.004
    )


def test_few_labels_flip_as_many_do():
    target = torch.randint(-1, 7, (100,))
    few, many = flip_classes(target, 0.5), flip_classes(target[None], 0.5)
    assert torch.equal(few, many[0]) and not torch.equal(few, target)
