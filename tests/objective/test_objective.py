import copy
import dataclasses
import pickle
import random
from collections import namedtuple

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from hypothesis import given
from hypothesis import strategies as st
from torch import nn
from torch.utils.data import DataLoader, Dataset, IterableDataset, TensorDataset

import labelnoise_torch as ln

from ..reference import dense_hessian, flat, gradient, mlp


def classifier_and_data(examples=10):
    return mlp(3, 6, 3), torch.randn(examples, 3), torch.arange(examples) % 3


def test_batches_weigh_by_their_terms():
    x = torch.tensor([1.0, 1, 1, 1, 3])[:, None]
    loader = DataLoader(TensorDataset(x, x), batch_size=4)
    objective = ln.Objective(nn.Linear(1, 1, bias=False), loader, criterion=F.mse_loss)
    assert ln.hessian_trace(objective).value == pytest.approx(5.2)


WEIGHTS = torch.tensor([0.5, 1.0, 3.0])
CRITERIA = [
    F.cross_entropy,
    lambda z, y: F.cross_entropy(z, y, WEIGHTS),
    lambda z, y: F.cross_entropy(z, y, ignore_index=0),
    lambda z, y: F.cross_entropy(z, y, reduction="sum") / len(y),
    lambda z, y: F.cross_entropy(z, y, reduction="none").mean(),
    lambda z, y: F.cross_entropy(z, y, ignore_index=0, reduction="sum") / (y > 0).sum(),
    lambda z, y: (z.sum(1) - y).cosh().mean(),
]


@given(st.integers(1, 10), st.sampled_from(CRITERIA))
def test_the_batch_size_changes_nothing(size, criterion):
    model, x, y = classifier_and_data()
    loader = DataLoader(TensorDataset(x, y), batch_size=size, shuffle=True)
    objective = ln.Objective(model, loader, criterion=criterion)
    torch.testing.assert_close(objective.loss(), criterion(model(x), y).detach())
    torch.testing.assert_close(
        objective.gradient(), gradient(model, lambda: criterion(model(x), y))
    )


Pair = namedtuple("Pair", "x y")


@dataclasses.dataclass(frozen=True)
class Record:
    name: str
    x: torch.Tensor
    y: torch.Tensor


@pytest.mark.parametrize(
    ("pack", "unpack"),
    [
        (lambda x, y: [x, y], tuple),
        (Pair, lambda b: (b.x, b.y)),
        (lambda x, y: {"in": {"x": x}, "y": y}, lambda b: (b["in"].pop("x").mul_(1), b.pop("y"))),
        (lambda x, y: Record("a", x, y), lambda b: (b.x, b.y)),
        (lambda x, y: torch.cat([x, y[:, None]], 1), lambda b: (b[:, :3], b[:, 3].long())),
    ],
)
@pytest.mark.parametrize("several", [False, True])
def test_any_batch_structure(pack, unpack, several):
    model, x, y = classifier_and_data()

    def loss_fn(model, batch):
        x, y = unpack(batch)
        return F.cross_entropy(model(x), y)

    data = [pack(x[:3], y[:3]), pack(x[3:], y[3:])] if several else pack(x, y)
    objective = ln.Objective(model, data, loss_fn=loss_fn)
    for _ in range(2):
        torch.testing.assert_close(objective.loss(), F.cross_entropy(model(x), y).detach())


class Augmented(Dataset):
    def __init__(self):
        self.own = np.random.default_rng(0)

    def __len__(self):
        return 8

    def __getitem__(self, index):
        return torch.randn(3) + np.random.rand() + random.random() + self.own.random(), index % 3


def test_measuring_leaves_everything_as_it_was():
    model = nn.Sequential(nn.Linear(3, 8), nn.BatchNorm1d(8), nn.Dropout(), nn.Linear(8, 3))
    model[3].eval()
    model(torch.randn(4, 3)).sum().backward()
    loader = DataLoader(Augmented(), 4, shuffle=True, generator=torch.Generator().manual_seed(0))

    def snapshot():
        tensors = [*model.state_dict().values(), *(p.grad for p in model.parameters())]
        return (
            [t.tolist() for t in (*tensors, torch.get_rng_state(), loader.generator.get_state())],
            [m.training for m in model.modules()],
            [id(p) for p in model.parameters()],
            (random.getstate(), np.random.get_state()[1].tolist()),
            loader.dataset.own.bit_generator.state,
        )

    before = snapshot()
    objective = ln.Objective(model, loader, criterion=F.cross_entropy)
    assert objective.loss() == objective.loss()
    first, second = (ln.hessian_trace(objective, method="hutchinson", probes=4) for _ in range(2))
    assert first.value != second.value
    ln.top_eigenvalues(objective, objective.point() + 1)
    assert snapshot() == before


def test_a_failing_loss_leaves_the_model_whole():
    model, x, y = classifier_and_data()
    parameters = list(model.parameters())
    with pytest.raises(RuntimeError, match="shapes"):
        ln.Objective(model, (x[:, :2], y), criterion=F.cross_entropy).loss()
    assert model.training and all(
        a is b for a, b in zip(parameters, model.parameters(), strict=True)
    )


def test_only_load_changes_the_model():
    model, x, y = classifier_and_data()
    objective = ln.Objective(model, (x, y), criterion=F.cross_entropy)
    start = objective.point()
    elsewhere = objective.loss(start + 1)
    assert torch.equal(flat(model.parameters()), start)
    objective.load(start + 1)
    torch.testing.assert_close(F.cross_entropy(model(x), y).detach(), elsewhere)


def test_parameters_held_by_a_closure_are_followed():
    model, x, y = classifier_and_data()
    held = list(model.parameters())
    objective = ln.Objective(
        model, (x, y), loss_fn=lambda m, b: sum(p.square().sum() for p in held)
    )
    point = torch.randn_like(objective.point())
    torch.testing.assert_close(objective.gradient(point), 2 * point)


@pytest.mark.parametrize("setting", ["weights", "autocast", "inference"])
def test_measures_in_float32_whatever_the_setting(setting):
    model, x, y = classifier_and_data()
    model, x = model.bfloat16().float(), x.bfloat16().float()
    exact = copy.deepcopy(model).double()
    truth = dense_hessian(exact, lambda: F.cross_entropy(exact(x.double()), y)).trace().item()
    if setting == "weights":
        model, x = model.bfloat16(), x.bfloat16()
    with (
        torch.autocast("cpu", enabled=setting == "autocast"),
        torch.inference_mode(setting == "inference"),
    ):
        objective = ln.Objective(model, (x.clone(), y.clone()), criterion=F.cross_entropy)
        assert ln.hessian_trace(objective, method="exact").value == pytest.approx(truth, rel=1e-5)
        assert ln.hessian_trace(objective, seed=0).value == pytest.approx(truth, rel=0.04)
        assert objective.gradient().dtype == torch.float32


def test_under_replaces_the_earlier_noise():
    model, x, y = classifier_and_data()
    clean = ln.Objective(model, (x, y), criterion=F.cross_entropy)
    twice = clean.under(ln.LabelNoise(flip=0.5)).under(ln.LabelNoise(flip=0.2))
    torch.testing.assert_close(
        twice.loss(), F.cross_entropy(model(x), y, label_smoothing=0.3).detach()
    )
    assert twice.under(ln.IsotropicNoise(1)).loss() == clean.loss()


@pytest.mark.parametrize("copied", [copy.deepcopy, lambda each: pickle.loads(pickle.dumps(each))])
def test_a_copy_measures_its_own_model(copied):
    model, x, y = classifier_and_data()
    model.objective = ln.Objective(model, (x, y), criterion=F.cross_entropy, parameters="2")
    model.objective = model.objective.under(ln.LabelNoise(flip=0.2))
    before, other = model.objective.loss(), copied(model)
    other.objective.load(2 * other.objective.point())
    truth = F.cross_entropy(other(x), y, label_smoothing=0.3).detach()
    torch.testing.assert_close(other.objective.loss(), truth)
    assert model.objective.loss() == before != truth and len(other.objective.point()) == 21


def test_perturb_chooses_the_noisy_loss_in_a_measurement_too():
    model, x, y = classifier_and_data()
    optimizer = ln.NoisyOptimizer(torch.optim.SGD(model.parameters()), ln.LabelNoise(flip=0.2))
    z, bits = model(x).detach(), (x > 0).float()

    def two_losses(model, _):
        return F.cross_entropy(model(x), 2 - y) + F.cross_entropy(model(x), optimizer.perturb(y, 3))

    def by_hand(model, _):
        return (F.softplus(model(x)) - optimizer.perturb(bits) * model(x)).mean()

    def gathered(model, _):
        return model(x).gather(1, optimizer.perturb(y, 3)[:, None]).mean()

    def expected(loss_fn):
        return ln.Objective(model, x, loss_fn=loss_fn).under(optimizer.noise).loss()

    smoothed = F.cross_entropy(z, y, label_smoothing=0.3)
    torch.testing.assert_close(expected(two_losses), F.cross_entropy(z, 2 - y) + smoothed)
    torch.testing.assert_close(
        expected(by_hand), F.binary_cross_entropy_with_logits(z, 0.6 * bits + 0.2)
    )
    torch.testing.assert_close(expected(gathered), (z * (0.7 * F.one_hot(y) + 0.1)).sum(1).mean())


class Stream(IterableDataset):
    def __init__(self, source):
        self.source = source

    def __iter__(self):
        return iter(self.source)


def test_streams_are_read_and_must_repeat():
    model, x, y = classifier_and_data()

    def objective(source):
        return ln.Objective(model, DataLoader(Stream(source), 4), criterion=F.cross_entropy)

    whole = F.cross_entropy(model(x), y).detach()
    torch.testing.assert_close(objective(list(zip(x, y, strict=True))).loss(), whole)
    with pytest.raises(ValueError, match="second pass"):
        ln.top_eigenvalues(objective(zip(x, y, strict=True)))


def test_bad_input():
    model, x, y = classifier_and_data()

    def objective(data=(x, y), criterion=F.cross_entropy):
        return ln.Objective(model, data, criterion=criterion)

    for empty in ([], (x[:0], y[:0]), DataLoader(TensorDataset(x[:0], y[:0]))):
        with pytest.raises(ValueError, match="data is empty"):
            objective(empty)
    cases = [
        (lambda: objective((x, y * 0 - 100)).loss(), ValueError, "ignored"),
        (lambda: objective(iter([(x, y)])), TypeError, r"list\(data\)"),
        (lambda: objective(TensorDataset(x, y)), TypeError, "DataLoader"),
        (lambda: objective(criterion=None), ValueError, "exactly one"),
        (lambda: objective((x, y, y)).loss(), ValueError, "loss_fn"),
        (
            lambda: objective(criterion=nn.CrossEntropyLoss(reduction="none")).loss(),
            ValueError,
            "scalar",
        ),
        (lambda: objective().loss(torch.zeros(3)), ValueError, "45 trainable"),
        (lambda: objective((x * torch.nan, y)).loss(), FloatingPointError, "nan"),
        (lambda: objective().under(ln.LabelNoise(std=1)).loss(), ValueError, "flip="),
        (lambda: objective().under(ln.LabelNoise(flip=0.7)).loss(), ValueError, "below"),
        (lambda: ln.hessian_trace(model), TypeError, "Objective"),
    ]
    for action, error, words in cases:
        with pytest.raises(error, match=words):
            action()
    stale = objective()
    model[0].weight = nn.Parameter(model[0].weight.detach() + 1)
    with pytest.raises(RuntimeError, match="new Objective"):
        stale.loss()
