"""What a forecast reads, what it leaves alone, and what it refuses."""

import copy
import itertools
import pickle
from functools import partial

import pytest
import torch
import torch.nn.functional as F
from matplotlib.figure import Figure
from torch import nn
from torch.optim import SGD, lr_scheduler
from torch.utils.data import DataLoader, IterableDataset, TensorDataset

import labelnoise_torch as ln
from labelnoise_torch.forecasting import sampling
from labelnoise_torch.objective import snapshot

from ..objective.small_device import Cramped
from ..training import FLIP, blobs, same_state
from .small import Applied, ahead, classifier, flat, miss


def test_nothing_of_the_users_is_changed():
    model = classifier(lambda: nn.Sequential(nn.BatchNorm1d(12), nn.ReLU(), nn.Dropout(0.1)))
    sgd = ln.NoisyOptimizer(SGD(model.parameters(), torch.tensor(0.01), momentum=0.5), FLIP, seed=0)
    schedule = lr_scheduler.CosineAnnealingLR(sgd, 40)
    with sgd.noisy():
        F.cross_entropy(model(blobs()[0]), blobs()[1]).backward()
    sgd.step()

    def states():
        gradients = [p.grad for p in model.parameters()]
        return repr([sgd.state_dict(), schedule.state_dict(), gradients, model.training])

    before, weights, generator = states(), copy.deepcopy(model), torch.get_rng_state()
    run = partial(ahead, model, steps=[20], optimizer=sgd, scheduler=schedule, batch_size=8)
    first, again, other = run().points, run().points, run(seed=None).points
    assert states() == before and same_state(model, weights)
    assert torch.equal(generator, torch.get_rng_state())
    assert torch.equal(first, again) and not torch.equal(first, other)


def test_the_result_has_the_trace_and_the_loss_of_each_point():
    model = classifier().double()
    with torch.inference_mode():
        found = ahead(model, steps=torch.tensor([0, 0, 20, 40]))
    objective = ln.Objective(model, blobs(), criterion=F.cross_entropy).under(FLIP)
    assert found.steps.tolist() == [0, 0, 20, 40] and torch.equal(found.points[1], flat(model))
    for point, trace, loss in zip(found.points, found.trace, found.loss, strict=True):
        assert trace == pytest.approx(
            ln.hessian_trace(objective, point, method="exact").value, 0.03
        )
        assert loss == objective.loss(point) and trace.dtype == torch.float64
    (line,) = pickle.loads(pickle.dumps(found)).plot(Figure().subplots()).lines
    assert line.get_ydata().tolist() == found.trace.tolist()
    assert found.steps_until(1e-9) is None and found.steps_until(1e9) == 0


def test_the_gauss_newton_trace_can_be_asked_for():
    model = classifier(nn.Tanh)
    objective = ln.Objective(model, blobs(), criterion=F.cross_entropy).under(FLIP)
    exact = ln.hessian_trace(objective, method="exact", matrix="gauss_newton").value
    assert ahead(model, steps=[0], matrix="gauss_newton").trace == pytest.approx(exact, rel=1e-3)


def test_a_warm_up_and_a_cycle_of_momentum_are_followed():
    model, (x, y) = classifier(nn.Tanh), blobs()
    sgd, start = SGD(model.parameters(), 0.1, momentum=0.9), flat(model)
    schedule = lr_scheduler.OneCycleLR(sgd, 0.01, 100, base_momentum=0.3, max_momentum=0.6)
    options = {"noise": None, "optimizer": sgd, "scheduler": schedule, "batch_size": 24}
    found = ahead(model, steps=[100], **options)
    with pytest.raises(ValueError, match=r"scheduler ends after 101 more steps.*scheduler_every"):
        ahead(model, steps=[200], **options)
    for _ in range(100):
        sgd.zero_grad()
        F.cross_entropy(model(x), y).backward()
        sgd.step()
        schedule.step()
    assert miss(found.points[0], flat(model), start) < 0.02


class Stream(IterableDataset):
    def __iter__(self):
        return zip(*blobs(), strict=True)


def by_class():
    x, y = blobs()
    return x[y.argsort()], y.sort().values


FORMS = {
    "sorted loader": lambda: DataLoader(TensorDataset(*by_class()), 2),
    "sorted list": lambda: list(zip(*(part.split(5) for part in by_class()), strict=True)),
    "stream": lambda: DataLoader(Stream(), 3),
}


@pytest.mark.parametrize("form", FORMS)
@pytest.mark.parametrize("is_large", [False, True])
def test_the_form_of_the_data_does_not_matter(form, is_large, monkeypatch):
    model = classifier(nn.Tanh)
    expected = ahead(model, steps=[100], lr=0.02, batch_size=12).points[0]
    if is_large:  # real data needs 16 MB, and a model with half a million activations
        monkeypatch.setattr(sampling, "_BUFFER_BYTES", 150)
        monkeypatch.setattr(sampling, "_CHEAP_NUMBERS", 1)
    found = ahead(model, FORMS[form](), [100], lr=0.02, batch_size=12).points[0]
    assert miss(found, expected, flat(model)) < (0.25 if is_large else 0.05)


def test_one_batch_that_does_not_fit_in_memory_is_drawn_from(monkeypatch):
    monkeypatch.setattr(sampling, "_BUFFER_BYTES", 150)
    monkeypatch.setattr(sampling, "_CHEAP_NUMBERS", 1)
    models = classifier(Cramped), classifier(lambda: Cramped(12))
    expected, found = (ahead(m, by_class(), [100], lr=0.02, batch_size=12) for m in models)
    assert miss(found.points, expected.points, flat(models[0])) < 0.1


def test_a_loaders_augmentation_is_drawn_anew():
    class Noisy(TensorDataset):
        def __getitem__(self, index):
            return 1 + torch.randn(1), torch.ones(1)

    model, loader = nn.Linear(1, 1, bias=False), DataLoader(Noisy(torch.ones(2)), 2)
    found = ahead(model, loader, [200], None, 0.01, F.mse_loss, batch_size=2)
    assert found.points.item() == pytest.approx(0.5, abs=0.1)  # E x / E x²


def test_a_sum_is_a_mean_at_a_lower_rate():
    model, summed = classifier(nn.Tanh), partial(F.cross_entropy, reduction="sum")
    batches = list(zip(*(part.split(8) for part in blobs()), strict=True))
    expected = ahead(model, batches, [100], lr=0.04, batch_size=8).points[0]
    found = ahead(model, batches, [100], lr=0.005, criterion=summed, batch_size=8).points[0]
    assert miss(found, expected, flat(model)) < 0.2
    with pytest.raises(ln.AssumptionError, match="batches of 8, but batch_size=4"):
        ahead(model, batches, criterion=summed)


def test_a_language_model_counts_tokens_in_batches_of_several_lengths():
    torch.manual_seed(0)
    model = nn.Sequential(nn.Embedding(6, 8), nn.Tanh(), nn.Linear(8, 6))
    text = torch.arange(6).repeat(4)

    def loss_of(logits, labels):
        return F.cross_entropy(logits.flatten(0, -2), labels.flatten())

    def points(*shapes):
        batches = [(text.view(shape), (text.view(shape) + 1) % 6) for shape in shapes]
        return ahead(model, batches, [400], lr=0.2, criterion=loss_of, batch_size=6).points[0]

    assert miss(points((4, 6), (8, 3)), points((24,), (24,)), flat(model)) < 0.1


def test_the_tokens_of_a_batch_are_counted_on_all_the_data():
    model = nn.Sequential(nn.Embedding(16, 8), nn.Tanh(), nn.Linear(8, 3))
    x, y = torch.arange(128).view(16, 8) % 16, torch.randint(3, (16, 8))
    y[:4, 1:] = -100  # so the first batch has 4 tokens, and the other three have 32

    def summed(logits, labels):
        return F.cross_entropy(logits.mT, labels, reduction="sum")

    with pytest.raises(ln.AssumptionError, match="batches of 25, but batch_size=4"):
        ahead(model, DataLoader(TensorDataset(x, y), 4), criterion=summed)


@pytest.mark.parametrize(
    ("size", "drops", "same_as"), [(23, False, 23 / 12), (23, True, 23), (99, False, 24)]
)
def test_the_short_last_batch_of_the_training_loader_counts(size, drops, same_as):
    model, loader = classifier(), DataLoader(TensorDataset(*blobs()), size, True, drop_last=drops)
    found, expected = (
        ahead(model, *each, batch_size=n).points for *each, n in [(loader, size), (None, same_as)]
    )
    torch.testing.assert_close(found, expected, rtol=0, atol=1e-3)


def test_batches_for_different_heads_are_not_mixed():
    heads, (x, y) = nn.ModuleList([classifier(), classifier()]), blobs(8)
    batches = [(x, (y + task) % 3, torch.full((8,), task)) for task in (0, 1)]
    objective = ln.Objective(
        heads, batches, loss_fn=lambda m, b: F.cross_entropy(m[b[2][0]](b[0]), b[1])
    )
    found = ln.forecast(
        objective, FLIP, [60], optimizer=SGD(heads.parameters(), 0.05), batch_size=8
    )
    alone = ahead(classifier(), (x, y), lr=0.025, batch_size=8).points[0]
    assert miss(found.points[0].chunk(2)[0], alone, flat(classifier())) < 0.15


def test_instance_norm_needs_no_running_statistics():
    norm = Applied(lambda x: F.instance_norm(x[:, None])[:, 0])
    assert ahead(classifier(lambda: norm), steps=[0, 40], lr=0.01).loss.diff() < 0


def with_optimizer(kind, **options):
    return ahead(model := classifier(), optimizer=kind(model.parameters(), **options))


def with_scheduler(kind, is_foreign=False):
    model = classifier()
    sgd, other = SGD(model.parameters()), SGD([torch.ones(1)])
    return ahead(model, optimizer=sgd, scheduler=kind(other if is_foreign else sgd))


def with_objective(middle=nn.ReLU, **options):
    objective = ln.Objective(
        model := classifier(middle), blobs(), criterion=F.cross_entropy, **options
    )
    return ln.forecast(objective, FLIP, [5], optimizer=SGD(model.parameters()), batch_size=4)


def penalised(parameters):
    return ln.NoisyOptimizer(SGD(parameters), FLIP, penalty=ln.TracePenalty())


def spectral():
    return nn.utils.parametrizations.spectral_norm(nn.Linear(12, 12))


@pytest.mark.parametrize(
    ("call", "words"),
    [
        (lambda: with_optimizer(torch.optim.AdamW), "not AdamW"),
        (lambda: with_optimizer(SGD, maximize=True), "maximize"),
        (lambda: with_optimizer(penalised), "TracePenalty"),
        (lambda: ahead(classifier(), optimizer=SGD(classifier().parameters())), "optimizer"),
        (lambda: ahead(classifier(), noise=ln.IsotropicNoise(1)), "not IsotropicNoise"),
        (lambda: with_scheduler(lr_scheduler.ReduceLROnPlateau), "ReduceLROnPlateau"),
        (lambda: with_scheduler(lr_scheduler.ConstantLR, is_foreign=True), "another optimizer"),
        (lambda: with_objective(parameters="0.*"), "holds fixed"),
        (lambda: with_objective(weight_fn=lambda batch: 1), "weight_fn"),
        (
            lambda: with_objective(lambda: nn.BatchNorm1d(12), batch_statistics=False),
            "running stat",
        ),
        (lambda: with_objective(spectral), "buffer '_u'"),
        (
            lambda: ahead(classifier(), criterion=lambda *a: F.cross_entropy(*a).sqrt()),
            "known loss",
        ),
        (lambda: ahead(classifier(), noise=None, criterion=lambda z, _: z.std()), "known loss"),
        (lambda: ahead(classifier(), steps=[5, 3]), "3 follows 5"),
        (lambda: ahead(classifier(), steps=[0.5]), "whole numbers"),
        (lambda: ahead(classifier(), steps=100), "a list"),
        (lambda: ahead(classifier(), batch_size=0), "batch_size"),
        (lambda: ahead(classifier(), rtol=0.5), "0.1 or less"),
    ],
)
def test_what_it_cannot_follow_is_refused_by_name(call, words):
    with pytest.raises(ValueError, match=words):
        call()


def test_a_jitter_that_is_too_large_is_refused():
    model = classifier(lambda: Applied(lambda x: (20 * x).sin()))
    with pytest.raises(ln.AssumptionError, match=r"jitter.*Lower the learning rate"):
        ahead(model, batch_size=1)


def test_a_run_that_grows_too_sharp_for_its_rate_is_refused():
    """Fitting ``a b = 6`` from a small start needs a curvature of 24, and the rate allows 20."""
    model = nn.Sequential(nn.Linear(1, 1, bias=False), nn.Linear(1, 1, bias=False))
    model[0].weight.data.fill_(1.0)
    model[1].weight.data.fill_(1.0)
    sgd = SGD(model.parameters(), 0.1)
    warm_up = lr_scheduler.LambdaLR(sgd, lambda step: 0.1 if step < 300 else 1)
    data, noise = (torch.ones(1, 1), torch.full((1, 1), 6.0)), ln.LabelNoise(std=0.01)
    with pytest.raises(ln.AssumptionError, match=r"unstable.*Lower the learning rate"):
        ahead(model, data, [900], noise, criterion=F.mse_loss, optimizer=sgd, scheduler=warm_up)


def test_steep_walls_within_the_jitter_are_refused():
    """Layer norm turns a small vector round at the least push."""
    model = nn.Sequential(
        nn.Linear(4, 6), nn.LayerNorm(6, elementwise_affine=False), nn.Tanh(), nn.Linear(6, 3)
    )
    model[0].weight.data *= 0.2
    model[0].bias.data *= 0.2
    with pytest.raises(ln.AssumptionError, match="steep walls"):
        ahead(model, steps=[60], lr=0.02)


def test_a_rough_start_is_crossed_with_real_noise():
    model = classifier()
    sgd = SGD(model.parameters(), 1.0)
    options = {
        "optimizer": sgd,
        "scheduler": lr_scheduler.MultiStepLR(sgd, [80], 0.02),
        "batch_size": 2,
    }
    with pytest.warns(UserWarning, match="one possible run"):
        assert ahead(model, steps=[30, 400], **options).loss.diff() < 0
    with pytest.raises(ln.AssumptionError, match=r"At step 70 .* ask for later steps"):
        ahead(model, steps=[70, 400], **options)


def test_a_linear_model_that_its_minibatches_would_blow_up_is_refused():
    """On full batches it is stable, but a single example has a curvature of 64."""
    model, data = nn.Linear(32, 1, bias=False), (32**0.5 * torch.eye(32), torch.zeros(32, 1))
    with pytest.raises(ln.AssumptionError, match="jitter"):
        ahead(model, data, [60], ln.LabelNoise(0.1), 0.035, F.mse_loss, batch_size=1)


@pytest.mark.parametrize("moment", range(1, 12))
def test_ctrl_c_while_the_model_is_swapped_leaves_it_whole(moment, monkeypatch):
    model, write, calls = classifier(), snapshot._Holder.write, itertools.count(1)
    before = [*model.parameters()]

    def interrupted(*args):
        write(*args)
        if next(calls) == moment:
            raise KeyboardInterrupt

    monkeypatch.setattr(snapshot._Holder, "write", interrupted)
    with pytest.raises(KeyboardInterrupt):
        ahead(model)
    assert [*map(id, model.parameters())] == [*map(id, before)]
