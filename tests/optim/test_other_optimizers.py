"""The wrapper around, and inside, the optimizers of other libraries."""

import inspect
import io

import pytest
import schedulefree
import torch
import torch.nn.functional as F
from accelerate import Accelerator
from opacus import GradSampleModule
from opacus.optimizers import DPOptimizer
from pytorch_optimizer import GSAM, SAM, CosineScheduler, Lookahead, ProportionScheduler
from torch import nn
from torch.distributed.checkpoint import state_dict as distributed

import labelnoise_torch as ln

from ..reference import flat, mlp
from ..training import FLIP, Classifier, blobs, loader, same_state, trainer

X, Y = blobs()


def sgd(parameters):
    return torch.optim.SGD(parameters, 0.1, momentum=0.9)


def sam(parameters, rho=0.05):
    return SAM(parameters, torch.optim.SGD, lr=0.1, momentum=0.9, rho=rho)


KINDS = {
    name: kind
    for name, kind in vars(torch.optim).items()
    if inspect.isclass(kind) and kind is not torch.optim.Optimizer
} | {
    "LBFGS": lambda p: torch.optim.LBFGS(p, max_iter=2),
    "schedule_free_adamw": schedulefree.AdamWScheduleFree,
    "schedule_free_sgd": lambda p: schedulefree.SGDScheduleFree(p, 0.1),
    "schedule_free_wrapper": lambda p: schedulefree.ScheduleFreeWrapper(torch.optim.SGD(p, 0.1)),
    "sam": sam,
    "lookahead": lambda p: Lookahead(sgd(p), k=2),
}


class Run:
    """A model whose weights are matrices, which Muon needs, or a table for SparseAdam."""

    def __init__(self, name, noise, seed=0, kinds=KINDS):
        torch.manual_seed(0)
        self.model, self.x = nn.Sequential(nn.Linear(4, 5, False), nn.Linear(5, 3, False)), X
        if name == "SparseAdam":
            self.model, self.x = nn.Embedding(24, 3, sparse=True), torch.arange(24)
        self.optimizer = kinds[name](self.model.parameters())
        if noise != "bare":
            self.optimizer = ln.NoisyOptimizer(self.optimizer, noise, seed=seed)
        self.name, self.losses = name, []

    def closure(self):
        self.optimizer.zero_grad()
        with getattr(self.optimizer, "noisy", torch.enable_grad)():
            loss = F.cross_entropy(self.model(self.x), Y)
        loss.backward()
        self.losses.append(loss.item())
        return loss

    def train(self, steps):
        getattr(self.optimizer, "train", list)()
        for _ in range(steps):
            if self.name != "LBFGS":
                self.closure()
            self.optimizer.step(*[self.closure] * (self.name in ("LBFGS", "sam")))
        getattr(self.optimizer, "eval", list)()
        return self

    def taking_up(self, other):
        torch.save([other.model.state_dict(), other.optimizer.state_dict()], file := io.BytesIO())
        file.seek(0)
        weights, state = torch.load(file, weights_only=False)
        self.model.load_state_dict(weights)
        self.optimizer.load_state_dict(state)
        return self


@pytest.mark.parametrize("name", KINDS)
def test_without_noise_it_trains_saves_and_resumes_as_the_bare_one(name):
    bare, ours = Run(name, "bare").train(3), Run(name, None).train(3)
    assert same_state(bare.model, ours.model)
    truth = Run(name, "bare").taking_up(bare).train(3)
    assert not same_state(truth.model, bare.model)
    for noise, source in ((None, ours), (None, bare), ("bare", ours)):
        assert same_state(Run(name, noise).taking_up(source).train(3).model, truth.model)


@pytest.mark.parametrize("noise", [FLIP, ln.IsotropicNoise(0.1)], ids=["label", "isotropic"])
@pytest.mark.parametrize("name", ["schedule_free_sgd", "schedule_free_wrapper", "sam", "lookahead"])
def test_a_noisy_run_resumes_with_its_noise(name, noise):
    first = Run(name, noise).train(4)
    resumed = Run(name, noise, seed=None).taking_up(first).train(3)
    torch.testing.assert_close(resumed.model.state_dict(), first.train(3).model.state_dict())
    assert not same_state(resumed.model, Run(name, None).train(4).train(3).model)


def test_public_members_are_those_of_the_inner_optimizer():
    inner = Lookahead(sgd(mlp(4, 3).parameters()), k=2)
    optimizer = ln.NoisyOptimizer(inner)
    optimizer.k = 7
    assert optimizer.inner is inner and inner.k == 7 and "backup_and_load_cache" in dir(optimizer)
    assert optimizer.backup_and_load_cache == inner.backup_and_load_cache
    assert not hasattr(optimizer, "eval")


@pytest.mark.parametrize("state", [[1, 2], {"count": 3}, {"param_groups": 4}, None])
def test_an_inner_state_of_any_shape_comes_back(state):
    class Odd(torch.optim.SGD):
        def state_dict(self):
            return state

        def load_state_dict(self, given):
            self.given = given

    saved = ln.NoisyOptimizer(Odd(mlp(4, 3).parameters()), FLIP, seed=3).state_dict()
    optimizer = ln.NoisyOptimizer(Odd(mlp(4, 3).parameters()), FLIP)
    optimizer.load_state_dict(saved)
    assert optimizer.inner.given == state and optimizer.state_dict() == saved


@pytest.mark.parametrize("way", ["closure", "halves", "halves_of_the_inner"])
def test_both_passes_of_sam_see_one_draw_and_the_next_step_another(way):
    def frozen(parameters):
        return SAM(parameters, torch.optim.SGD, lr=1e-30, rho=1e-30)

    run = Run("sam", FLIP, kinds={"sam": frozen})
    if way == "closure":
        run.train(3)
    for _ in range(3 * (way != "closure")):
        run.closure()
        (run.optimizer if way == "halves" else run.optimizer.inner).first_step(zero_grad=True)
        run.closure()
        run.optimizer.second_step(zero_grad=True)
    assert run.losses[::2] == run.losses[1::2] and len(set(run.losses)) == 3


def test_the_wrapper_as_the_base_of_sam_resumes():
    def around(seed):
        def base(groups, **options):
            return ln.NoisyOptimizer(torch.optim.SGD(groups, **options), FLIP, seed=seed)

        run = Run("sam", "bare", kinds={"sam": lambda p: SAM(p, base, lr=0.1, rho=0.0)})
        run.optimizer.noisy = run.optimizer.base_optimizer.noisy
        return run

    first = around(0).train(2)
    assert around(None).taking_up(first).train(2).losses == first.train(2).losses[4:]
    assert first.losses[::2] == first.losses[1::2]


def test_gsams_own_closure_gets_gradient_noise():
    def moved(noise):
        torch.manual_seed(0)
        base = torch.optim.SGD((model := mlp(4, 3)).parameters(), 0.1)
        rho = ProportionScheduler(CosineScheduler(base, 9, 0.1, 0.1), 0.1, 0.1, 0.05, 0.05)
        optimizer = ln.NoisyOptimizer(GSAM(model.parameters(), base, model, rho), noise, seed=0)
        optimizer.set_closure(F.cross_entropy, X, Y)
        optimizer.step()
        return flat(model.parameters())

    assert (moved(ln.IsotropicNoise(1.0)) - moved(None)).abs().min() > 0


def test_a_step_behind_the_wrappers_back_is_reported():
    run = Run("sam", FLIP)
    with pytest.warns(UserWarning, match="second_step"):
        for _ in range(2):
            run.closure()
            run.optimizer.first_step(zero_grad=True)
            run.closure()
            run.optimizer.base_optimizer.step()


def test_optimizers_that_take_turns_on_one_model_are_no_sam():
    model, losses = mlp(4, 3), []
    turns = [ln.NoisyOptimizer(torch.optim.SGD(model.parameters(), 1e-30), FLIP) for _ in range(2)]
    for optimizer in turns * 3:
        with turns[0].noisy(), turns[1].noisy():
            losses.append(F.cross_entropy(model(X), Y))
        losses[-1].backward()
        optimizer.step()
        optimizer.zero_grad()
    assert len({loss.item() for loss in losses}) == 6


def test_the_batches_of_an_accumulation_get_their_own_draws():
    run = Run("SGD", FLIP)
    for _ in range(3):
        with run.optimizer.noisy():
            (loss := F.cross_entropy(run.model(X), Y)).backward()
        run.losses.append(loss.item())
    assert len(set(run.losses)) == 3


def test_sam_is_put_back_if_the_noise_never_arrives():
    model = mlp(4, 3)
    optimizer, before = ln.NoisyOptimizer(sam(model.parameters()), FLIP), flat(model.parameters())
    F.cross_entropy(model(X), Y).backward()
    with pytest.raises(RuntimeError, match="never reached"):
        optimizer.step(lambda: F.cross_entropy(model(X), Y).backward())
    assert torch.equal(flat(model.parameters()), before)


@pytest.mark.parametrize("is_inside", [False, True])
def test_lookahead_resumes_in_lightning_and_is_measured_under_its_noise(is_inside, tmp_path):
    class Stacked(Classifier):
        def configure_optimizers(self):
            inner = torch.optim.SGD(self.parameters(), 0.1)
            if is_inside:
                return Lookahead(ln.NoisyOptimizer(inner, FLIP, module=self, seed=self.seed), k=3)
            return ln.NoisyOptimizer(Lookahead(inner, k=3), FLIP, module=self, seed=self.seed)

    (runner := trainer(max_epochs=1)).fit(Stacked(), loader())
    runner.save_checkpoint(path := tmp_path / "run.ckpt")
    trainer(max_epochs=2).fit(resumed := Stacked(seed=None), loader(), ckpt_path=path)
    monitor = ln.ManifoldDistanceMonitor(12, max_iterations=2)
    (runner := trainer(max_epochs=2, callbacks=[monitor])).fit(whole := Stacked(), loader())
    assert same_state(resumed, whole)
    assert "manifold/distance_converged" in runner.callback_metrics  # the clean loss has no search


@pytest.mark.parametrize("steps_before", [0, 3])
def test_noise_assigned_on_accelerates_wrapper_takes_effect(steps_before):
    def losses(prepare):
        model = mlp(4, 3)
        nn.init.eye_(model[0].weight), nn.init.zeros_(model[0].bias)
        ours = ln.NoisyOptimizer(sgd(model.parameters()), None, seed=0)
        for _ in range(steps_before):
            ours.step()
        optimizer, found = prepare(ours), []
        for noise in (FLIP, None, ln.IsotropicNoise(0.3), FLIP):
            optimizer.noise = noise
            with ours.noisy():
                loss = F.cross_entropy(model(X), Y)
            loss.backward()
            optimizer.step()
            optimizer.zero_grad()
            assert ours.noise == optimizer.noise == noise
            found.append(loss.item())
        return found

    assert losses(Accelerator(cpu=True).prepare) == losses(lambda optimizer: optimizer)


@pytest.mark.parametrize("source", [FLIP, "bare"])
def test_a_flattened_distributed_checkpoint(source):
    options = distributed.StateDictOptions(flatten_optimizer_state_dict=True)
    first, second = Run("Adam", source).train(3), Run("Adam", FLIP, seed=None)
    state = distributed.get_optimizer_state_dict(first.model, first.optimizer, options=options)
    second.model.load_state_dict(first.model.state_dict())
    distributed.set_optimizer_state_dict(second.model, second.optimizer, state, options=options)
    found, saved = second.optimizer.state_dict(), first.optimizer.state_dict()
    torch.testing.assert_close(found["state"], saved["state"])
    assert source == "bare" or found["param_groups"] == saved["param_groups"]


def private(model, optimizer):
    return DPOptimizer(optimizer, noise_multiplier=0, max_grad_norm=9, expected_batch_size=24)


@pytest.mark.filterwarnings("ignore:Full backward hook")
def test_gradient_noise_goes_inside_opacus_and_is_refused_around_it():
    model, noise = GradSampleModule(mlp(4, 300)), ln.IsotropicNoise(2.0)
    inner, before = torch.optim.SGD(model.parameters(), 1.0), flat(model.parameters())
    with pytest.raises(ValueError, match="Put NoisyOptimizer inside"):
        ln.NoisyOptimizer(private(model, inner), noise)
    optimizer = private(model, ln.NoisyOptimizer(inner, noise, seed=0))
    (0 * model(X).sum()).backward()
    optimizer.step()
    assert (flat(model.parameters()) - before).std().item() == pytest.approx(2, rel=0.1)


def test_any_optimizer_that_replaces_the_gradient_refuses_gradient_noise():
    class Replacing(torch.optim.SGD):
        def step(self):
            for parameter in self.param_groups[0]["params"]:
                parameter.grad = torch.ones_like(parameter)
            super().step()

    model = mlp(4, 3)
    optimizer = ln.NoisyOptimizer(Replacing(model.parameters()), ln.IsotropicNoise(1.0))
    before = flat(model.parameters())
    model(X).sum().backward()
    with pytest.raises(ValueError, match="Replacing replaces the gradient"):
        optimizer.step()
    assert torch.equal(flat(model.parameters()), before)
