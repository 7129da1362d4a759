"""Labels that noise must not move, classes that it must not choose, and a divisor that it moves."""

import itertools

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import labelnoise_torch as ln

from ..reference import dense_hessian, fit, gradient, mlp

pytestmark = pytest.mark.usefixtures("float64")
FLIP, STD = ln.LabelNoise(flip=0.3), ln.LabelNoise(std=0.5)


def draws(loss, start, noise, steps):
    """The loss and its gradient in ``start``, in real steps that leave that where it is."""
    z = nn.Parameter(start.clone())
    optimizer = ln.NoisyOptimizer(torch.optim.SGD([z], lr=0.0), noise, seed=0)
    values, slopes = [], []
    for _ in range(steps):
        optimizer.zero_grad()
        with optimizer.noisy():
            value = loss(z, optimizer)
        value.backward()
        values.append(value.detach()), slopes.append(z.grad.clone())
        optimizer.step()
    return torch.stack(values), torch.stack(slopes)


def expected(loss, start, noise):
    holder = nn.ParameterDict({"z": nn.Parameter(start.clone())})
    optimizer = ln.NoisyOptimizer(torch.optim.SGD(holder.parameters()), noise)
    objective = ln.Objective(holder, [()], loss_fn=lambda model, _: loss(model["z"], optimizer))
    return objective.under(noise).loss(), objective.under(noise).gradient().view(start.shape)


def squares(z, y, valid):
    return ((z - y).square() * valid).sum(1)


def bits(z, y, valid):
    return (F.binary_cross_entropy_with_logits(z, y * valid, reduction="none") * valid).sum(1)


@pytest.mark.parametrize(
    ("terms", "mark", "is_valid"),
    [
        (squares, -100, lambda y: y != -100),
        (squares, -999, lambda y: y != -999),
        (squares, 0, lambda y: y > 0),
        (squares, 80, lambda y: (y > -50) & (y < 80)),
        (squares, 0, lambda y: y.bool()),
        (squares, -999, lambda y: ~y.isclose(torch.tensor(-999.0))),
        (bits, 2, lambda y: y != 2),
        (bits, -100, lambda y: y != -100),
        (bits, -1, lambda y: y >= 0),
    ],
)
def test_padding_of_a_custom_loss_stays_padding(terms, mark, is_valid):
    y, z = torch.tensor([[5.0, mark], [mark, 7.0]]), torch.randn(2, 2)
    y = y if terms is squares else torch.tensor([[0.0, mark], [mark, 1.0]])
    labels, noise = ("real", STD) if terms is squares else ("binary", FLIP)
    criterion, valid = (
        ln.CustomLoss(lambda z, y: terms(z, y, is_valid(y)), labels=labels),
        is_valid(y),
    )
    slopes = draws(lambda z, _: criterion(z, y), z, noise, 30)[1]
    assert not slopes[:, ~valid].any() and (slopes[:, valid].std(0) > 0.1).all()
    mean = (
        terms(z, y, valid).mean() + 0.25
        if terms is squares
        else bits(z, 0.3 + 0.4 * y, valid).mean()
    )
    torch.testing.assert_close(expected(lambda z, _: criterion(z, y), z, noise)[0], mean)


@pytest.mark.parametrize("noise", [FLIP, STD, ln.LabelNoise(std=1, distribution="gaussian")])
def test_perturb_leaves_padding(noise):
    optimizer = ln.NoisyOptimizer(torch.optim.SGD(mlp(2, 2).parameters()), noise)
    found = optimizer.perturb(torch.tensor([0.0, -100]).repeat(50))
    assert found[::2].any() and (found[1::2] == -100).all()


def by_mask(z, y):
    return F.cross_entropy(z, y, reduction="none") * (y != 0)


@pytest.mark.parametrize(
    "terms",
    [
        nn.CrossEntropyLoss(reduction="none", ignore_index=0),
        by_mask,
        nn.CrossEntropyLoss(torch.tensor([0.0, 1, 1]).double(), reduction="none"),
    ],
)
def test_a_class_that_a_custom_loss_ignores_is_neither_left_nor_chosen(terms):
    criterion, y, z = ln.CustomLoss(terms, labels="classes"), torch.arange(3), torch.randn(3, 3)
    slopes = draws(lambda z, _: criterion(z, y), z, FLIP, 30)[1]
    assert not slopes[:, 0].any() and slopes[:, 1:].all() and slopes[:, 1, 1].std() > 0.05
    rows = torch.tensor([[0, 0, 0], [0, 0.7, 0.3], [0, 0.3, 0.7]])
    torch.testing.assert_close(
        expected(lambda z, _: criterion(z, y), z, FLIP)[0], F.cross_entropy(z, rows)
    )


# The examples can have four, three, two and one of the classes, and the last is ignored.
POSSIBLE = torch.tensor(
    [[1, 1, 1, 1], [1, 0, 1, 1], [0, 1, 0, 1], [0, 0, 1, 0], [1, 1, 0, 0]]
).bool()
LABELS = torch.tensor([0, 3, 1, 2, -100])
MEAN = torch.tensor(
    [[0.7, 0.1, 0.1, 0.1], [0.15, 0, 0.15, 0.7], [0, 0.7, 0, 0.3], [0, 0, 1, 0]],
    dtype=torch.float64,
)
ROWS = F.one_hot(LABELS[:4]).double()
PLAIN = nn.CrossEntropyLoss(reduction="none")
MASKED = {
    "indices": lambda z, _: F.cross_entropy(z, LABELS),
    "nll": lambda z, _: F.nll_loss(z.log_softmax(1), LABELS),
    "pixels": lambda z, _: F.cross_entropy(z.T[None], LABELS[None]),
    "custom": lambda z, _: ln.CustomLoss(PLAIN, labels="classes")(z, LABELS) * 5 / 4,
    "by hand": lambda z, o: (
        -z.log_softmax(1).gather(1, o.perturb(LABELS[:4], 4, logits=z[:4])[:, None]).mean()
    ),
    "probabilities": lambda z, _: ln.CustomLoss(
        lambda p, y: -p.gather(1, y[:, None]).log(), labels="classes"
    )(z[:4].softmax(1), LABELS[:4]),
    "inside": lambda z, _: (
        ln.CustomLoss(lambda z, y: PLAIN(z - 1e4 * ~POSSIBLE, y), labels="classes")(
            z * POSSIBLE, LABELS
        )
        * 5
        / 4
    ),
    "rows": lambda z, _: F.cross_entropy(z[:4], ROWS),
    "kl": lambda z, _: F.kl_div(z[:4].log_softmax(1), ROWS, reduction="batchmean"),
    "custom rows": lambda z, _: ln.CustomLoss(PLAIN, labels="classes")(z[:4], ROWS),
}


@pytest.mark.parametrize("steps", [100, pytest.param(400, marks=pytest.mark.long)])
@pytest.mark.parametrize(
    ("name", "fill"), [*((name, -1e9) for name in MASKED), ("indices", -torch.inf), ("nll", -1e4)]
)
def test_flips_stay_among_the_classes_that_an_example_can_have(name, fill, steps):
    def loss(z, optimizer):
        return MASKED[name](z.masked_fill(~POSSIBLE, fill), optimizer)

    z = torch.randn(5, 4)
    logs = z.masked_fill(~POSSIBLE, -torch.inf)[:4].log_softmax(1)
    value, slope = expected(loss, z, FLIP)
    torch.testing.assert_close(value, -(MEAN * logs).nan_to_num().sum() / 4)
    torch.testing.assert_close(slope[:4], (logs.exp() - MEAN) / 4)
    values, slopes = draws(loss, z, FLIP, steps)
    assert values.max() < 10
    assert ((slopes.mean(0) - slope).abs() <= 4 * slopes.std(0) / steps**0.5 + 1e-12).all()


def test_a_binary_label_that_the_model_rules_out_is_not_flipped():
    def loss(z, _):
        return F.binary_cross_entropy_with_logits(z + torch.tensor([0, -1e9]), torch.zeros(2))

    values, _ = draws(loss, z := torch.ones(2), FLIP, 30)
    assert values.max() < 1 and values.std() > 0.1
    torch.testing.assert_close(expected(loss, z, FLIP)[0], (F.softplus(z[0]) - 0.3) / 2)


def test_the_trace_the_distance_and_the_limit_with_masked_classes():
    model, x = mlp(3, 6, 4), torch.randn(4, 3)

    def logits(model, fill=-1e4):
        return model(x).masked_fill(~POSSIBLE[:4], fill)

    objective = ln.Objective(
        model, [()], loss_fn=lambda m, _: F.cross_entropy(logits(m), LABELS[:4])
    )
    truth = dense_hessian(model, loss := lambda: F.cross_entropy(logits(model), MEAN)).trace()
    found = ln.hessian_trace(objective.under(FLIP), probes=40, rtol=0, seed=0)
    assert abs(found.value - truth) <= 4 * found.stderr + 1e-6
    fit(model, loss)
    assert ln.Manifold(objective.under(FLIP)).distance().value < 1e-5
    infinite = ln.Objective(
        model, [()], loss_fn=lambda m, _: F.cross_entropy(logits(m, -torch.inf), LABELS[:4])
    )
    drifts = (ln.LimitingDiffusion(each, FLIP).drift().total for each in (objective, infinite))
    torch.testing.assert_close(*drifts)


@pytest.mark.parametrize(("last", "flip"), [(1, 0.2), (2, 0.6)])
@pytest.mark.parametrize("way", ["known", "custom", "by hand"])
def test_a_short_last_batch_does_not_end_a_contrastive_run(last, flip, way):
    model, noise = mlp(4, 3), ln.LabelNoise(flip=flip)
    optimizer = ln.NoisyOptimizer(torch.optim.SGD(model.parameters(), 0.1), noise)
    criterion = ln.CustomLoss(PLAIN, labels="classes") if way == "custom" else F.cross_entropy

    def loss(model, x):
        labels = torch.arange(len(x))
        labels = optimizer.perturb(labels, len(x)) if way == "by hand" else labels
        return criterion(model(x) @ model(x + 0.1).T, labels)

    for x in (batches := [torch.randn(8, 4), torch.randn(last, 4)]):
        with optimizer.noisy():
            loss(model, x).backward()
        optimizer.step()
    data = torch.utils.data.DataLoader(batches, batch_size=None)
    assert ln.Objective(model, data, loss_fn=loss).under(noise).loss().isfinite()
    with pytest.raises(ValueError, match="no trace of the true label"):
        ln.Objective(model, batches[0], loss_fn=loss).under(ln.LabelNoise(flip=0.9)).loss()


@pytest.mark.parametrize(
    ("weights", "labels", "options"),
    [
        ([1, 30], [1, 0, 0, 0, 0, 0], {}),
        ([0.01, 1, 200], [0, 1, -100, 2], {"label_smoothing": 0.2}),
        ([1, 2, 3, 4, 50], [4, 0], {}),
        ([0, 1, 5], [1, 2, 0, 1], {}),
    ],
)
def test_class_weights_move_the_divisor(weights, labels, options):
    """Against every outcome of the flips. Those that leave no weight at all count as zero."""
    classes, y = len(weights), torch.tensor(labels)
    criterion = nn.CrossEntropyLoss(torch.tensor(weights).double(), **options)
    model, x = mlp(2, classes), torch.randn(len(y), 2)

    def mean():
        total, z = 0, model(x)
        for shifts in map(torch.tensor, itertools.product(range(classes), repeat=len(y))):
            chance = torch.tensor([0.7, 0.3 / (classes - 1)])[shifts.sign()].prod()
            value = criterion(z, torch.where(y < 0, y, (y + shifts) % classes))
            total = total + (chance * value if value.isfinite() else 0)
        return total

    objective = ln.Objective(model, (x, y), criterion=criterion).under(FLIP)
    torch.testing.assert_close(objective.loss(), mean().detach())
    torch.testing.assert_close(objective.gradient(), gradient(model, mean))


def test_the_limit_under_class_weights_needs_batches_of_the_runs_size():
    model, data = mlp(3, 8, 3), (torch.randn(4, 3), torch.tensor([0, 0, 1, 2]))
    criterion = nn.CrossEntropyLoss(torch.tensor([1.0, 2, 5]))
    objective = ln.Objective(model, data, criterion=criterion)
    x = ln.Manifold(objective.under(FLIP)).project(rtol=1e-3)
    assert ln.LimitingDiffusion(objective, FLIP, batch_size=4).drift(x).total.norm() > 0
    with pytest.raises(ln.AssumptionError, match="batches of the size that training uses"):
        ln.LimitingDiffusion(objective, FLIP, batch_size=2).drift(x)


@pytest.mark.parametrize(
    "by_hand", [lambda z, y: (z - y).square().mean(), lambda z, y: (y - z).abs().sum(), torch.dist]
)
def test_a_level_that_would_miss_a_term_written_by_hand_is_refused(by_hand):
    both, y = ln.LabelNoise(flip=0.1, std=0.5), torch.arange(3)
    with pytest.raises(ValueError, match=r"std= reached no known loss.*perturb"):
        draws(
            lambda z, _: F.cross_entropy(z[:3], y) + by_hand(z[3], torch.ones(3)),
            torch.randn(4, 3),
            both,
            1,
        )


def test_tasks_may_take_turns_under_both_levels():
    y, losses = (
        torch.arange(3),
        itertools.cycle([F.cross_entropy, lambda z, y: F.mse_loss(z, z.detach())]),
    )
    both = ln.LabelNoise(flip=0.1, std=0.5)
    values, _ = draws(lambda z, _: 2 * next(losses)(z, y), torch.randn(3, 3), both, 2)
    assert values[1].item() == pytest.approx(0.5)
