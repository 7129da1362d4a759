"""What was asked of the wrapper happens, or is refused before a weight changes."""

import copy

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import labelnoise_torch as ln

from ..processes import FORKING
from ..reference import flat, mlp
from ..released import Configured
from ..training import FLIP, blobs, loader, trainer

X, Y = blobs()
PENALTY, GRADIENT_NOISE = ln.TracePenalty(0.1), ln.IsotropicNoise(1.0)


def slopes(model, loss, steps=1, **settings):
    """The gradient of each step, at weights that stay where they are."""
    optimizer = ln.NoisyOptimizer(torch.optim.SGD(model.parameters(), lr=0.0), **settings)
    found = []
    for _ in range(steps):
        optimizer.zero_grad()
        with optimizer.noisy():
            loss().backward()
        optimizer.step()
        found.append(flat(p.grad for p in model.parameters()))
    return torch.stack(found)


@pytest.mark.parametrize(("every", "batches"), [(2, 2), (3, 6), (4, 2)])
def test_every_batch_of_a_fixed_order_is_penalised_in_its_turn(every, batches):
    model, penalty = mlp(4, 5, 3), ln.TracePenalty(0.1, every)
    clean = slopes(model, loss := lambda: F.cross_entropy(model(X), Y))
    is_penalised = (slopes(model, loss, 240, penalty=penalty) != clean).any(1)
    assert (is_penalised.view(-1, every).sum(1) == 1).all()
    shares = is_penalised.view(-1, batches).float().mean(0) * every
    assert ((shares - 1).abs() < 0.6).all()


@pytest.mark.parametrize("start", ["warm-up", "adafactor"])
def test_a_first_step_without_a_rate_gets_its_noise_and_its_checks(start):
    from transformers.optimization import Adafactor

    def first_step(noise):
        model = mlp(4, 3)
        inner = (
            Adafactor(model.parameters())
            if start == "adafactor"
            else torch.optim.Adam(model.parameters(), 0.0)
        )
        F.cross_entropy(model(X), Y).backward()
        clean = model[0].weight.grad.clone()
        ln.NoisyOptimizer(inner, noise).step()
        return model[0].weight.grad - clean

    assert first_step(GRADIENT_NOISE).std() > 0.5
    with pytest.raises(RuntimeError, match="never reached"):
        first_step(FLIP)


@pytest.mark.parametrize("setting", [{"noise": GRADIENT_NOISE}, {"penalty": PENALTY}])
def test_a_layerwise_optimizer_is_refused(setting):
    from transformers.trainer_pt_utils import LayerWiseDummyOptimizer

    with pytest.raises(ValueError, match=r"during the backward pass.*LabelNoise"):
        ln.NoisyOptimizer(LayerWiseDummyOptimizer({}), **setting)


@pytest.mark.parametrize(
    "setting", [{"noise": FLIP}, {"noise": GRADIENT_NOISE}, {"penalty": PENALTY}]
)
def test_manual_seed_repeats_a_run_and_an_ensemble_still_differs(setting):
    base = mlp(4, 5, 3)

    def ensemble(seed):
        torch.manual_seed(seed)
        members = copy.deepcopy(base), copy.deepcopy(base)
        return [slopes(m, lambda m=m: F.cross_entropy(m(X), Y), 3, **setting) for m in members]

    first, again, other = ensemble(1), ensemble(1), ensemble(2)
    assert all(map(torch.equal, first, again))
    assert not torch.equal(*first) and not torch.equal(first[0], other[0])


class Scaled(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x, factor):
        ctx.factor = factor
        ctx.save_for_backward(x)
        return x.clone()

    @staticmethod
    def backward(ctx, gradient):
        return gradient * ctx.factor, None


def by_hook(x):
    (x := x.clone()).register_hook(lambda gradient: -0.3 * gradient)
    return x


def by_module_hook(x):
    (layer := nn.Identity()).register_full_backward_hook(lambda _, found, given: (-given[0],))
    return layer(x)


class Doubled(Scaled):
    @staticmethod
    def forward(ctx, x, factor):
        ctx.factor = factor
        return factor * x


REVERSALS = {
    "module hook": by_module_hook,
    "straight through": lambda x: (negated := -x) + (x - negated).detach(),
    "data": lambda x: 2 * x.data - x,
    "function": lambda x: Scaled.apply(x, -1.0),
    "damping": lambda x: Scaled.apply(x, 0.1),
    "hook": by_hook,
    "detach": lambda x: 1.5 * x.detach() - 0.5 * x,
}


@pytest.mark.parametrize("name", REVERSALS)
def test_a_head_behind_a_gradient_reversal_is_left_out_of_the_penalty(name):
    model = nn.ModuleList([nn.Linear(4, 5), nn.Linear(5, 3), nn.Linear(5, 3)])

    def loss(is_known):
        features = model[0](X).tanh()
        main = F.cross_entropy(model[1](features), Y)
        domains = model[2](REVERSALS[name](features))
        by_hand = -domains.log_softmax(1)[torch.arange(24), Y].mean()
        return main + (F.cross_entropy(domains, Y) if is_known else by_hand)

    with pytest.warns(UserWarning, match="gets no penalty.*reversal"):
        found = slopes(model, lambda: loss(True), penalty=PENALTY, seed=0)
    torch.testing.assert_close(found, slopes(model, lambda: loss(False), penalty=PENALTY, seed=0))


@pytest.mark.filterwarnings("error")
def test_true_derivatives_keep_the_penalty():
    model = mlp(4, 5, 3)

    def loss():
        (hidden := model[:2](X)).register_hook(lambda gradient: gradient.clone())
        hidden = 0.99 * Doubled.apply(hidden, 2.0) + 0.01 * torch.ones_like(hidden)
        return F.cross_entropy(model[2](hidden + (hidden.round() - hidden).detach() * 1e-9), Y)

    assert (slopes(model, loss, penalty=PENALTY) != slopes(model, loss))[0, :20].all()


@pytest.mark.parametrize("kind", [torch.optim.SparseAdam, torch.optim.SGD])
def test_a_sparse_table_that_a_batch_leaves_out_gets_its_noise(kind):
    tables = [nn.Embedding(4, 2, sparse=True) for _ in range(2)]
    options = {"momentum": 0.5} if kind is torch.optim.SGD else {}
    optimizer = ln.NoisyOptimizer(kind([t.weight for t in tables], **options), GRADIENT_NOISE)
    for used, unused in (tables, tables[::-1]):
        optimizer.zero_grad()
        before = unused.weight.detach().clone()
        used(torch.tensor([1])).sum().backward()
        optimizer.step()
        assert (unused.weight != before).all()


def test_accelerate_passes_set_to_none_to_those_that_take_it():
    from accelerate import Accelerator

    class Old(torch.optim.SGD):
        def zero_grad(self):
            super().zero_grad()

    for kind, set_to_none in ((torch.optim.SGD, False), (torch.optim.SGD, True), (Old, None)):
        (model := nn.Linear(4, 1))(X).sum().backward()
        wrapper = ln.NoisyOptimizer(kind(model.parameters()), FLIP)
        Accelerator(cpu=True).prepare(wrapper).zero_grad(set_to_none=set_to_none)
        assert model.bias.grad == (0 if set_to_none is False else None)


def test_settings_among_the_hyperparameters_load_in_a_new_process(tmp_path):
    module, runner = Configured(FLIP), trainer(max_steps=1)
    module.hparams.update(others=[GRADIENT_NOISE, PENALTY])
    runner.fit(module, loader())
    runner.save_checkpoint(path := tmp_path / "last.ckpt")
    code = f"""if True:
        import sys, torch
        assert "labelnoise_torch" not in sys.modules
        import labelnoise_torch
        found = repr(torch.load({str(path)!r}, weights_only=True)["hyper_parameters"])
        assert all(each in found for each in {[*map(repr, (FLIP, GRADIENT_NOISE, PENALTY))]})
    """
    process = FORKING.Process(target=exec, args=(code, {}))
    process.start()
    process.join()
    assert process.exitcode == 0
