"""A measurement that runs out of memory is repeated in pieces, if they give the same loss."""

import gc
import weakref

import lightning
import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.data import DataLoader, Dataset

import labelnoise_torch as ln
from labelnoise_torch.support.memory import available_bytes

from ..reference import dense_hessian, flat, smoothing
from ..spy import Spy
from ..training import Classifier, blobs, same_state
from ..watching import true_trace, watched
from .small_device import Cramped, by_token, examples, in_batches, network

BATCHES = in_batches(12, 7)
V = torch.linspace(-1, 1, 31, dtype=torch.float64)


@pytest.fixture(scope="module", autouse=True)
def quick_collections():
    gc.freeze()  # each failed attempt collects garbage, which would visit all that is imported
    yield
    gc.unfreeze()


def product(model, loss):
    parameters = list(model.parameters())
    gradient = torch.autograd.grad(loss(model), parameters, create_graph=True)
    return flat(torch.autograd.grad(torch.cat([g.flatten() for g in gradient]) @ V, parameters))


def tokens(batch):
    return (batch[1] >= 0).sum()


def summed(model, batch):
    return by_token(model, batch, reduction="sum")


def by_hand(model, batch):
    return by_token(model, batch, reduction="none").sum() / tokens(batch).clamp(min=1)


def penalised(model, batch):
    return by_token(model, batch) + 0.1 * sum(p.pow(4).sum() for p in model.parameters())


def with_forces(model, batch):
    x = batch[0].requires_grad_()
    return torch.autograd.grad(model(x).square().sum(), x, create_graph=True)[0].square().mean()


def mean_of(loss_fn, weigh, batches=BATCHES):
    total = sum(map(weigh, batches))
    return lambda m: sum(weigh(b) * loss_fn(m, (b[0].clone(), b[1])) for b in batches) / total


def one(batch):
    return 1


def uneven(batch):
    return len(batch[0]) ** 2


def trace_of(objective, **options):
    return ln.hessian_trace(objective, seed=0, **options)


@pytest.mark.parametrize("where", ["forward", "backward"])
@pytest.mark.parametrize(
    ("loss_fn", "weigh", "weight_fn"),
    [
        (by_token, tokens, None),
        (by_hand, tokens, None),
        (penalised, tokens, None),
        (summed, one, None),
        (by_hand, tokens, tokens),
        (by_token, uneven, uneven),
        (summed, uneven, uneven),
    ],
)
def test_pieces_give_the_loss_of_the_whole_batches(loss_fn, weigh, weight_fn, where):
    objective = ln.Objective(network(4, where), BATCHES, loss_fn=loss_fn, weight_fn=weight_fn)
    truth = mean_of(loss_fn, weigh)
    torch.testing.assert_close(objective.hvp(V), product(network(), truth))
    torch.testing.assert_close(objective.loss(), truth(network()).detach())


def test_a_loss_that_takes_derivatives_is_cut_if_its_forward_pass_fits():
    def fails_later(model, batch):
        loss = with_forces(model, batch)
        if len(batch[0]) > 4:
            loss.register_hook(model[2].fail)
        return loss

    found = ln.Objective(network(), BATCHES, loss_fn=fails_later).hvp(V)
    torch.testing.assert_close(found, product(network(), mean_of(with_forces, lambda b: len(b[0]))))


@pytest.mark.parametrize(("loss_fn", "weigh"), [(by_token, tokens), (summed, one)])
def test_the_trace_under_label_noise(loss_fn, weigh):
    def smoothed(model, batch):
        reduction = "sum" if loss_fn is summed else "mean"
        return by_token(model, batch, label_smoothing=smoothing(0.2, 3), reduction=reduction)

    truth = dense_hessian(model := network(), lambda: mean_of(smoothed, weigh)(model)).trace()
    objective = ln.Objective(network(4), BATCHES, loss_fn=loss_fn).under(ln.LabelNoise(flip=0.2))
    assert trace_of(objective, method="exact").value == pytest.approx(truth.item(), rel=1e-6)
    found = trace_of(objective, rtol=0, probes=4)
    assert abs(found.value - truth) <= 4 * found.stderr
    assert "per-example" in found.route and found.route.endswith("in pieces of 3 examples")


def test_the_diagonal_and_the_spectrum_are_measured_in_pieces():
    truth = dense_hessian(model := network(), lambda: mean_of(by_token, tokens)(model))
    top = torch.linalg.eigvalsh(truth)[-1].item()

    def cramped():
        return ln.Objective(network(4), BATCHES, loss_fn=by_token)

    diagonal = ln.hessian_diagonal(cramped(), rtol=0, seed=0)
    torch.testing.assert_close(diagonal.value, truth.diagonal(), atol=1e-6, rtol=1e-5)
    assert ln.top_eigenvalues(cramped(), seed=0).values.item() == pytest.approx(top, rel=1e-3)
    assert ln.spectral_density(cramped(), probes=1).nodes.max().item() == pytest.approx(top, 1e-3)


def test_a_training_step_on_batches_that_are_dictionaries():
    class Module(lightning.LightningModule):
        def training_step(self, batch, batch_idx):
            return {"loss": by_token(self.net, (batch["input"], batch["labels"]))}

    module = Module()
    module.net = network(1)
    objective = ln.Objective(module, [{"input": x, "labels": y} for x, y in BATCHES])
    torch.testing.assert_close(objective.hvp(V), product(network(), mean_of(by_token, tokens)))


def test_a_monitor_tries_its_pieces_again_at_each_point():
    def later_with_a_sum(module, batch):
        reduction = "sum" if module.global_step else "mean"
        return F.cross_entropy(module.net(batch[0]), batch[1], reduction=reduction)

    plain, module = Classifier(), Classifier()
    for each in (plain, module):
        each.net[1], each.net[3] = Cramped(12, "backward"), nn.Identity()
        each.net[0] = nn.Linear(4, 3)
    module.load_state_dict(plain.state_dict())
    watched(plain, max_steps=2)
    options = {"data": blobs(), "loss_fn": later_with_a_sum, "noise": None}
    monitor = ln.HessianTraceMonitor(2, rtol=0, probes=128, **options)
    runner = watched(module, monitor, max_steps=2)
    assert not runner.said and same_state(plain, module)
    module.net[1].limit = None
    assert runner.last == true_trace(module.net, loss=summed_over)


def summed_over(net, x, y):
    return F.cross_entropy(net(x.double()), y, reduction="sum")


def test_a_loader_keeps_its_random_augmentation():
    class Augmented(Dataset):
        def __len__(self):
            return 19

        def __getitem__(self, index):
            x, y = examples()
            return x[index] + torch.randn(5, 3), y[index]

    loader, state = DataLoader(Augmented(), 8), torch.get_rng_state()
    found, truth = (ln.Objective(network(n), loader, loss_fn=by_token) for n in (4, None))
    torch.testing.assert_close(found.gradient(), truth.gradient())
    assert torch.equal(state, torch.get_rng_state())


@pytest.mark.parametrize(
    "error", [MemoryError, lambda: torch.empty(2**60, dtype=torch.uint8)], ids=["python", "cpu"]
)
def test_other_ways_to_run_out(error):
    found = ln.Objective(network(4, "backward", error), BATCHES, loss_fn=by_hand).hvp(V)
    torch.testing.assert_close(found, product(network(), mean_of(by_hand, tokens)))


def test_another_error_is_not_tried_again():
    sizes = Spy()

    def failing(model, batch):
        sizes(len(batch[0]))
        return 1 / 0

    with pytest.raises(ZeroDivisionError):
        ln.Objective(network().eval(), BATCHES, loss_fn=failing).gradient()
    assert sizes.items == [12]


def test_later_measurements_start_at_the_size_that_fitted():
    objective, sizes = ln.Objective(model := network(4), BATCHES, loss_fn=by_token), Spy()
    objective.hvp(V)
    model[2].watch = sizes
    objective.hvp(V)
    assert sizes.items == [3, 3, 3, 3, 3, 2, 2]


def test_the_graph_of_a_failed_attempt_is_freed():
    losses, alive = Spy(), Spy()

    def in_a_cycle(model, batch):
        cycle = [by_token(model, batch)]
        cycle.append(cycle)
        if len(batch[0]) == 12:
            losses(weakref.ref(cycle[0]))
        elif not alive.items:
            alive([ref() is not None for ref in losses.items])
        return cycle[0]

    gc.disable()
    try:
        ln.Objective(network(6, "backward").eval(), BATCHES[0], loss_fn=in_a_cycle).gradient()
    finally:
        gc.enable()
    assert alive.items == [[False]]


class Centred(nn.Module):
    def forward(self, x):
        return x - 0.1 * x.mean(0)


def contrastive(model, batch):
    z = model(batch[0]).mean(1)
    return F.cross_entropy(z @ z.T, torch.arange(len(z)))


def of_one_size(model, batch):
    return model(batch[0]).view(12, 15).square().mean()


@pytest.mark.parametrize(
    ("middle", "loss_fn", "words"),
    [
        (None, contrastive, "examples interact"),
        (Centred(), by_token, "examples interact"),
        (None, lambda m, b: summed(m, b) + m[0].weight.square().sum(), "nor the sum"),
        (None, lambda m, b: (m(b[0]) - torch.randn(len(b[0]), 5, 3)).square().mean(), "random"),
        (nn.BatchNorm1d(5), by_token, "statistics"),
        (None, of_one_size, "fails on a part"),
    ],
)
def test_a_loss_that_pieces_would_change_is_refused(middle, loss_fn, words):
    model = network(6, middle=middle)
    nn.init.zeros_(model[3].weight)  # so that the loss here shows nothing
    objective = ln.Objective(model, BATCHES[0], loss_fn=loss_fn, batch_statistics=True)
    with pytest.raises(torch.OutOfMemoryError, match=words) as caught:
        objective.gradient()
    assert "shape (12, 5, 3)" in str(caught.value) and "smaller batches" in str(caught.value)


def test_class_weights_that_follow_the_noisy_labels_are_not_cut():
    optimizer = ln.NoisyOptimizer(torch.optim.SGD(network().parameters()), ln.LabelNoise(flip=0.3))

    def weighted(model, batch):
        y = optimizer.perturb(batch[1][:, 0].clamp(min=0), 3)
        terms = F.cross_entropy(model(batch[0][:, 0]), y, reduction="none")
        return ((1 + 4 * y) * terms).sum() / (1 + 4 * y).sum()

    objective = ln.Objective(network(3, "backward"), in_batches(6), loss_fn=weighted)
    with pytest.raises(torch.OutOfMemoryError, match="refused"), pytest.warns(match="fixed draws"):
        objective.under(optimizer.noise).gradient()


@pytest.mark.parametrize(
    ("settings", "words"),
    [((0,), "one example at a time"), ((4, "always"), "forward pass of a whole batch")],
)
def test_the_last_error_gives_the_sizes(settings, words):
    (model := network(*settings))[3].requires_grad_(False)
    sizes = r"on cpu, with 16 trainable parameters of 31, and batches of shape \(12, 5, 3\)"
    with pytest.raises(MemoryError, match=f"{sizes}.*{words}.*CUDA out of memory"):
        ln.Objective(model, BATCHES, loss_fn=by_token).gradient()


def test_no_check_takes_a_lack_of_memory_for_a_verdict():
    """The check of the weights runs out for a while. Guessing instead would weigh by examples."""

    def hidden_count(model, batch):
        terms = by_token(model, batch, reduction="none").square()
        return (terms / tokens(batch).clamp(min=1)).sum()

    batches, model, calls = in_batches(4, 4, 3), network().eval(), Spy()
    objective = ln.Objective(model, batches, loss_fn=hidden_count)

    def watch(examples):
        calls(examples)
        if 5 <= len(calls.items) < 50:
            raise RuntimeError("DefaultCPUAllocator: can't allocate memory")

    model[2].watch = watch
    with pytest.raises(MemoryError, match="can't allocate"):
        objective.loss()
    model[2].watch = Spy()
    torch.testing.assert_close(objective.loss(), hidden_count(model, examples(11)).detach())


class Broad(nn.Module):
    """Its activations take 400 kB for each token."""

    def forward(self, x):
        return x + (x[..., None] * torch.linspace(0, 1, 12_500, dtype=x.dtype)).mean(-1)


@pytest.mark.parametrize(("last", "size"), [(nn.Identity(), 6), (Centred(), 12)])
def test_a_cpu_cuts_beforehand_and_never_refuses_on_an_estimate(cgroups, last, size):
    files = {"max": str(10**8), "current": "0", "stat": "inactive_file 0"}
    for name, text in files.items():
        (cgroups / f"memory.{name}").write_text(text)
    model, sizes = network(middle=nn.Sequential(Broad(), last)).eval(), Spy()
    truth = product(model, lambda m: by_token(m, BATCHES[0]))
    model[2].watch = sizes
    torch.testing.assert_close(ln.Objective(model, BATCHES[0], loss_fn=by_token).hvp(V), truth)
    assert sizes.items[-1] == size


@pytest.mark.parametrize(
    ("membership", "folder", "names"),
    [
        ("0::/", "", ("max", "current", "")),
        ("0::/slurm/job/step", "slurm/job", ("max", "current", "")),
        ("3:cpu:/\n5:memory:/job", "memory/job", ("limit_in_bytes", "usage_in_bytes", "total_")),
    ],
    ids=["container", "nested", "version 1"],
)
def test_the_limit_of_a_cgroup_counts(membership, folder, names, cgroups):
    (limit, used, prefix), group = names, cgroups / folder
    (group / "step").mkdir(parents=True)
    (cgroups / "membership").write_text(membership)
    files = {f"memory.{limit}": "1000", f"memory.{used}": "700", "step/memory.max": "max"}
    for name, text in (files | {"memory.stat": f"anon 600\n{prefix}inactive_file 100"}).items():
        (group / name).write_text(text)
    assert available_bytes() == 400
    (model := network().eval())[2].watch = sizes = Spy()
    with pytest.raises(MemoryError, match="half of its memory"):
        ln.hessian_diagonal(ln.Objective(model, BATCHES, loss_fn=by_token))
    assert set(sizes.items) <= {12, 7}  # a refusal is not tried again in pieces
