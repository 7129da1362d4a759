"""A target that is also used outside its loss call is refused, and harmless uses are not."""

import pytest
import torch
import torch.nn.functional as F
from timm.loss import LabelSmoothingCrossEntropy
from torch.overrides import TorchFunctionMode
from torchvision.ops import sigmoid_focal_loss

import labelnoise_torch as ln

from ..reference import flat, mlp
from ..training import blobs
from .zoo import dice, with_dice

NOISE = ln.LabelNoise(flip=0.3, std=0.5)
X, Y = blobs(12)
WEIGHTS = torch.tensor([1.0, 2.0, 5.0])


def terms(z, y):
    return F.cross_entropy(z, y, reduction="none")


def rows(y):
    return F.one_hot(y, 3).float()


def with_accuracy(z, y):
    accuracy = (z.argmax(1) == y).float().mean()
    return F.cross_entropy(z, y) if accuracy <= 1 and dice(z, y).item() < 9 else None


def selected(z, y):
    valid = y != -100
    return F.cross_entropy(z[valid], y[valid])


def own_weight(z, y):
    target = rows(y)
    return F.binary_cross_entropy_with_logits(z, target, weight=1 + 4 * target)


REUSING = {
    "torchvision_focal": lambda z, y: sigmoid_focal_loss(z, rows(y), reduction="mean"),
    "dice": with_dice,
    "dice_first": lambda z, y: dice(z, y) + F.cross_entropy(z, y.clone()),
    "gathered": lambda z, y: ((1 - z.softmax(1).gather(1, y[:, None])[:, 0]) * terms(z, y)).mean(),
    "class_weights": lambda z, y: (WEIGHTS[y] * terms(z, y)).mean(),
    "one_class": lambda z, y: terms(z, y)[y == 1].mean(),
    "two_draws": lambda z, y: ((1 - (-terms(z, y)).exp()) ** 2 * terms(z, y)).mean(),
    "margin": lambda z, y: F.cross_entropy(z - 2 * rows(y), y),
    "foreground": lambda z, y: F.cross_entropy(z, y) - (z.softmax(1)[:, 1] * (y > 0)).mean(),
    "scattered": lambda z, y: (
        dice(z, y) + F.cross_entropy(z, torch.zeros(12, 3).scatter_(1, y[:, None], 1.0))
    ),
    "joined": lambda z, y: dice(z, y) + F.cross_entropy(z.repeat(2, 1), torch.cat([y, y])),
    "weight_option": own_weight,
    "relative_error": lambda z, y: (F.mse_loss(z, t := rows(y) + 1, reduction="none") / t).mean(),
}
HARMLESS = {
    "metrics": with_accuracy,
    "mask": lambda z, y: (terms(z, y) * (y != -100)).sum() / (y >= 0).sum(),
    "selected": selected,
    "padding": lambda z, y: terms(z, y).masked_fill(y == 0, 0).sum() / y.count_nonzero(),
    "tensor_padding": lambda z, y: terms(z, y).sum() / (y != torch.tensor(0)).sum(),
    "boxes": lambda z, y: F.cross_entropy(z, y) + z[y > 0].square().mean(),
    "range": lambda z, y: (F.mse_loss(z, t := X[:, :3], reduction="none") * (t.abs() < 1)).mean(),
    "two_heads": lambda z, y: F.cross_entropy(z, y) + 0.4 * F.cross_entropy(2 * z, y),
    "teacher_forcing": lambda z, y: F.cross_entropy(z + F.embedding(y, torch.eye(3)), y),
    "size": lambda z, y: terms(z, y).sum() / y.numel() + torch.zeros_like(y).sum(),
}


def first_step(criterion, model, noise=NOISE):
    optimizer = ln.NoisyOptimizer(torch.optim.SGD(model.parameters(), 0.1), noise, seed=0)
    with optimizer.noisy():
        loss = criterion(model(X), Y)
    loss.backward()
    optimizer.step()


@pytest.mark.parametrize("name", REUSING)
def test_a_reused_target_is_refused_before_any_weight_changes(name):
    model = mlp(4, 3)
    before = flat(model.parameters())
    with pytest.raises(RuntimeError, match=r"outside .* optimizer\.perturb"):
        first_step(REUSING[name], model)
    assert torch.equal(flat(model.parameters()), before)
    with pytest.raises(ValueError, match=r"outside .* optimizer\.perturb"):
        ln.Objective(model, (X, Y), criterion=REUSING[name]).under(NOISE).loss()


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("name", HARMLESS)
def test_a_harmless_use_trains_and_is_measured(name):
    model = mlp(4, 3)
    objective = ln.Objective(model, (X, Y), criterion=HARMLESS[name])
    before = objective.under(NOISE).loss()
    first_step(HARMLESS[name], model)
    assert objective.loss() != objective.under(NOISE).loss() != before


def test_a_reuse_that_starts_later_is_reported():
    model = mlp(4, 3)
    optimizer = ln.NoisyOptimizer(torch.optim.SGD(model.parameters(), 0.1), NOISE, seed=0)
    with pytest.warns(UserWarning, match="outside cross_entropy"):
        for step in range(9):
            with optimizer.noisy():
                (with_dice if step > 5 else F.cross_entropy)(model(X), Y).backward()
            optimizer.step()


def test_a_loss_that_calls_no_known_one_is_pointed_to_perturb():
    with pytest.raises(RuntimeError, match=r"timm's: +target = optimizer\.perturb"):
        first_step(LabelSmoothingCrossEntropy(), mlp(4, 3))


@pytest.mark.parametrize("order", [1, -1])
def test_a_penalty_beside_a_primary_loss_stays_clean(order):
    def main(z):
        return F.mse_loss(z, rows(Y))

    def known(z, y):
        return sum(term(z) for term in (main, lambda z: F.l1_loss(z, torch.ones(12, 3)))[::order])

    def written_out(z, y):
        return main(z) + (z - 1).abs().mean()

    ends, losses = [], []
    with pytest.warns(UserWarning, match="l1_loss is taken for an auxiliary term"):
        for criterion in (known, written_out):
            torch.manual_seed(0)
            first_step(criterion, model := mlp(4, 3))
            ends.append(flat(model.parameters()))
            losses.append(ln.Objective(model, (X, Y), criterion=criterion).under(NOISE).loss())
    torch.testing.assert_close(*ends)
    torch.testing.assert_close(*losses)


@pytest.mark.parametrize("noise", [None, NOISE])
def test_l1_loss_keeps_its_weight(noise):
    z, weight = torch.randn(12, 3, requires_grad=True), torch.rand(12, 3)
    first, second = (ln.NoisyOptimizer(torch.optim.SGD([z]), noise, seed=0) for _ in range(2))
    with first.noisy():
        found = F.l1_loss(z, rows(Y), weight=weight)
    assert found.item() == pytest.approx(
        F.l1_loss(z, second.perturb(rows(Y)), weight=weight).item()
    )
    model = mlp(4, 3)
    objective = ln.Objective(model, (X, rows(Y)), criterion=lambda *a: F.l1_loss(*a, weight=weight))
    torch.testing.assert_close(objective.loss(), F.l1_loss(model(X), rows(Y), weight=weight))


def test_an_auxiliary_term_that_comes_first_need_not_suit_the_noise():
    def criterion(z, y):
        sparsity = F.kl_div(F.logsigmoid(z), torch.full_like(z, 0.1), reduction="batchmean")
        return sparsity + F.cross_entropy(z, y)

    with pytest.warns(UserWarning, match="kl_div is taken for an auxiliary term"):
        first_step(criterion, mlp(4, 3))


def test_a_context_that_stays_open_stops_following_targets():
    class Counting(TorchFunctionMode):
        def __torch_function__(self, func, types, args=(), kwargs=None):
            calls[-1] += 1
            return func(*args, **(kwargs or {}))

    model, calls = mlp(4, 3), [0]
    optimizer = ln.NoisyOptimizer(torch.optim.SGD(model.parameters(), 0.1), NOISE)
    with Counting(), optimizer.noisy():
        for _ in range(7):
            calls.append(0)
            F.cross_entropy(model(X), Y).backward()
            optimizer.step()
    assert calls[-1] < calls[2] / 2
