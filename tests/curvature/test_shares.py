"""Where the trace sits: in which examples, and in which layers."""

import copy
import pickle
from functools import partial

import pytest
import torch
import torch.nn.functional as F
from matplotlib.figure import Figure
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

import labelnoise_torch as ln
from labelnoise_torch.curvature import by_example

from ..reference import dense_hessian, flat, mlp, trainable
from ..spy import Spy
from ..training import blobs
from .layers import diagonal_blocks, shares_of, with_hessian
from .test_coverage import CASES
from .zoo import Custom, build, cross_entropy

pytestmark = pytest.mark.usefixtures("float64")


def one_by_one(model, batch, loss=cross_entropy, scale=None):
    squares = flat(trainable(model)).square() if scale else 1
    singles = ([each[i : i + 1] for each in batch] for i in range(len(batch[0])))
    hessians = (dense_hessian(model, partial(loss, model, single)) for single in singles)
    return torch.stack([(squares * hessian.diagonal()).sum() for hessian in hessians])


def examples(count=10):
    x, y = blobs(count)
    return x.double(), y


@pytest.mark.parametrize("scale", [None, "weights"])
@pytest.mark.parametrize("name", ["tanh", "relu", "layer_norm", "wide_convolution", "tied"])
def test_each_example_has_the_trace_of_its_own_loss(name, scale):
    model, batch = build(name)
    objective = ln.Objective(model.eval(), batch, loss_fn=cross_entropy)
    found = ln.hessian_trace(objective, scale=scale)
    expected = one_by_one(model, batch, scale=scale)
    slack = 4 * found.by_example_stderr + 1e-6
    assert ((found.by_example - expected).abs() <= slack).all()
    assert name in ("tied", "wide_convolution") or not found.by_example_stderr.any()


@pytest.mark.parametrize("name", ["deflated", "stratified", "sequences"])
def test_where_the_remainder_is_sampled(name, monkeypatch):
    """A dense Hessian for each example is affordable only where it would be enumerated."""
    monkeypatch.setattr(by_example, "_FEW_DIRECTIONS", 11)
    model, batches, loss = CASES[name][0]()
    found = ln.hessian_trace(ln.Objective(model, batches, loss_fn=loss), rtol=0.03, seed=0)
    chosen = found.by_example_stderr.topk(4).indices
    data = [torch.cat(each)[chosen] for each in zip(*batches, strict=True)]
    misses = found.by_example[chosen] - one_by_one(model, data, loss)
    assert (misses.abs() <= 4 * found.by_example_stderr[chosen] + 1e-6).all()
    assert found.by_example_stderr.norm() <= 0.03 * found.by_example.norm()


def with_decay(model, batch):
    return cross_entropy(model, batch) + 0.1 * model[0].weight.square().sum()


def sorting(model, batch):
    order = batch[0][:, 0].argsort()
    return F.cross_entropy(model(batch[0][order]), batch[1][order])


LOSSES = {
    "a sum": lambda m, b: F.cross_entropy(m(b[0]), b[1], reduction="sum"),
    "a sum of terms": lambda m, b: F.cross_entropy(m(b[0]), b[1], reduction="none").sum(),
    "a sum over the size": lambda m, b: F.cross_entropy(m(b[0]), b[1], reduction="sum") / len(b[0]),
    "class weights": lambda m, b: F.cross_entropy(m(b[0]), b[1], torch.tensor([1.0, 2, 5])),
    "by hand": lambda m, b: -m(b[0]).log_softmax(1).gather(1, b[1][:, None]).mean(),
    "weight decay": with_decay,
    "sorting its batch": sorting,
}


@pytest.mark.parametrize(
    "name", [pytest.param(n, marks=pytest.mark.long) if n == "weight decay" else n for n in LOSSES]
)
def test_a_shuffling_loader_with_a_short_last_batch(name):
    model, data = mlp(4, 4, 3), examples(9)
    loader = DataLoader(TensorDataset(*data), batch_size=4, shuffle=True)
    found = ln.hessian_trace(ln.Objective(model, loader, loss_fn=LOSSES[name]))
    misses = (found.by_example - one_by_one(model, data, LOSSES[name])).abs()
    assert (misses <= 4 * found.by_example_stderr + 1e-6).all()
    assert (found.by_example_stderr <= 0.02 * found.by_example.abs()).all()


def test_sequences_of_different_lengths_and_one_without_labels():
    def loss(model, batch):
        return F.cross_entropy(model(batch[0]).flatten(0, 1), batch[1].flatten())

    model, x, y = mlp(4, 4, 3), torch.randn(5, 3, 4), torch.randint(3, (5, 3))
    y[0, 1:] = y[2] = y[4] = -100
    batches = [(x[:4], y[:4]), (x[4:], y[4:])]
    found = ln.hessian_trace(ln.Objective(model, batches, loss_fn=loss)).by_example
    labelled = [0, 1, 3]
    torch.testing.assert_close(found[labelled], one_by_one(model, (x[labelled], y[labelled]), loss))
    assert found.isnan().tolist() == [False, False, True, False, True]


def test_it_runs_the_model_a_few_times_and_only_when_it_is_read():
    spy, model = Spy(), mlp(4, 8, 3, activation=nn.ReLU)
    model.register_forward_hook(lambda *_: spy(1))
    found = ln.hessian_trace(ln.Objective(model.eval(), examples(200), criterion=F.cross_entropy))
    before = len(spy.items)
    assert found.by_example is found.by_example and 0 < len(spy.items) - before <= 4


@pytest.mark.parametrize(
    ("middle", "words"),
    [
        (nn.BatchNorm1d(4), "batch_statistics=False"),
        (Custom(lambda m, x: x + x.mean(0)), "examples interact"),
    ],
)
def test_examples_that_interact_are_refused(middle, words):
    model = nn.Sequential(nn.Linear(4, 4), middle, nn.Tanh(), nn.Linear(4, 3)).double()
    found = ln.hessian_trace(ln.Objective(model, examples(), criterion=F.cross_entropy))
    with pytest.raises(ValueError, match=words):
        _ = found.by_example


def test_a_small_model_may_change_before_it_is_read():
    model = nn.Sequential(nn.Linear(4, 4), nn.BatchNorm1d(4), nn.ReLU(), nn.Linear(4, 3)).eval()
    found = ln.hessian_trace(ln.Objective(model, examples(), criterion=F.cross_entropy))
    expected = one_by_one(model, examples())
    model[1].running_var *= 9
    model[3].weight.data *= 3
    torch.testing.assert_close(found.by_example, expected)


@pytest.mark.parametrize("changed", ["0.weight", "1.running_var"])
def test_a_large_model_that_has_changed_is_refused(changed):
    model = nn.Sequential(nn.Linear(4, 70_000), nn.BatchNorm1d(70_000), nn.Linear(70_000, 3)).eval()
    found = ln.hessian_trace(ln.Objective(model, examples(3), criterion=F.cross_entropy))
    model.state_dict()[changed].mul_(1.01)
    with pytest.raises(ValueError, match="changed since"):
        _ = found.by_example


def test_data_that_has_changed_is_refused():
    batches = [examples(), examples()]
    found = ln.hessian_trace(ln.Objective(mlp(4, 5, 3), batches, criterion=F.cross_entropy))
    batches[1][0].mul_(2)
    with pytest.raises(ValueError, match="changed since"):
        _ = found.by_example


def test_a_sum_beside_a_mean_is_refused():
    def loss(model, batch):
        return LOSSES["a sum"](model, batch) + cross_entropy(model, batch)

    found = ln.hessian_trace(ln.Objective(mlp(4, 5, 3), examples(), loss_fn=loss))
    with pytest.raises(ValueError, match="different counts"):
        _ = found.by_example


def test_a_pickle_has_what_was_read_and_no_model():
    found = ln.hessian_trace(ln.Objective(mlp(4, 5, 3), examples(), loss_fn=LOSSES["a sum"]))
    with pytest.raises(ValueError, match="without its model"):
        _ = copy.deepcopy(found).by_example
    expected = found.by_example
    assert torch.equal(pickle.loads(pickle.dumps(found)).by_example, expected)


@pytest.mark.parametrize("method", ["auto", "hutchinson", "xtrace"])
def test_the_errors_of_the_layers_cover_their_shares(method):
    model, batch, hessian = with_hessian("layer_norm")
    objective = ln.Objective(model, batch, loss_fn=cross_entropy)
    truth = diagonal_blocks(model, hessian)
    runs = [
        ln.hessian_trace(objective, rtol=0, probes=24, method=method, seed=s) for s in range(30)
    ]
    errors = torch.tensor([[*run.by_parameter_stderr.values()] for run in runs])
    misses = (torch.stack([shares_of(run) for run in runs]) - truth).abs()
    assert (misses <= 2 * errors + 1e-7).double().mean() >= 0.9
    assert errors.mean() < 3 * misses.square().mean().sqrt()
    assert runs[0].by_layer["1"] == pytest.approx(shares_of(runs[0])[2:4].sum().item())


@pytest.mark.parametrize(("layers", "bars"), [(3, 3), (34, 30)])
def test_the_plot_has_a_bar_with_an_error_for_each_layer(layers, bars):
    objective = ln.Objective(mlp(*[4] * layers, 3), examples(), criterion=F.cross_entropy)
    found = ln.hessian_trace(objective, probes=4)
    ax = found.plot(Figure().subplots())
    assert len(ax.patches) == bars == len(ax.collections[0].get_segments())
    assert sum(bar.get_width() for bar in ax.patches) == pytest.approx(found.value)


def test_the_top_eigenvalues_of_one_layer():
    model, batch, hessian = with_hessian("tanh")
    objective = ln.Objective(model, batch, loss_fn=cross_entropy, parameters="2")
    expected = torch.linalg.eigvalsh(hessian[20:44, 20:44]).flip(0)[:2]
    torch.testing.assert_close(ln.top_eigenvalues(objective, k=2, rtol=1e-8).values, expected)
