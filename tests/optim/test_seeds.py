from concurrent.futures import ThreadPoolExecutor

import lightning as L
import pytest
import torch
import torch.nn.functional as F
from torch import nn

import labelnoise_torch as ln

from ..training import FLIP, Classifier, loader, same_state, trainer


def around(parameter, noise, **options):
    return ln.NoisyOptimizer(torch.optim.SGD([parameter], 1.0), noise, **options)


@pytest.mark.parametrize("noise", [FLIP, ln.IsotropicNoise(0.1)], ids=["label", "isotropic"])
def test_another_seed_forks_a_run_and_the_fork_resumes(noise, tmp_path):
    def run(seed, epochs, start=None, name="last"):
        module, runner = Classifier(noise, seed=seed), trainer(max_epochs=epochs)
        runner.fit(module, loader(8), ckpt_path=start and tmp_path / start)
        runner.save_checkpoint(tmp_path / name)
        assert runner.optimizers[0].slow_time == pytest.approx(0.02 * epochs)
        return module

    run(0, 1, name="trunk")
    whole, fork = run(0, 5), run(1, 5, "trunk")
    assert same_state(run(0, 5, "trunk"), whole) and same_state(run(None, 5, "trunk"), whole)
    assert not same_state(fork, whole) and not same_state(fork, run(2, 5, "trunk"))
    run(1, 3, "trunk", "fork")
    assert same_state(run(None, 5, "fork"), fork)


def test_twin_optimizers_draw_apart_and_seed_everything_repeats_them():
    def draws():
        L.seed_everything(0, verbose=False)
        twins = [around(nn.Parameter(torch.ones(2)), ln.LabelNoise(std=1.0)) for _ in range(3)]
        return [tuple(twin.perturb(torch.zeros(40)).tolist()) for twin in twins]

    first = draws()
    assert len(set(first)) == 3 and draws() == first


@pytest.mark.parametrize("second", ["same", "other", "by_hand"])
def test_nested_contexts_share_one_draw(second):
    z, y, noise = torch.zeros(50, requires_grad=True), torch.zeros(50), ln.LabelNoise(std=1.0)
    outer = around(z, noise)
    inner = outer if second == "same" else around(z, noise)
    with outer.noisy(), inner.noisy():
        loss = F.mse_loss(z, inner.perturb(y) if second == "by_hand" else y)
    loss.backward()
    outer.step(), inner.step()
    assert loss.item() == 1


def test_nested_contexts_with_different_noises_are_refused():
    z = torch.zeros(5, requires_grad=True)
    first, second = around(z, FLIP), around(z, ln.LabelNoise(flip=0.3))
    with first.noisy(), pytest.raises(ValueError, match="different label noise"), second.noisy():
        pass


def test_a_loss_in_another_thread_stays_clean():
    z, y = torch.zeros(50, requires_grad=True), torch.zeros(50)
    with around(z, ln.LabelNoise(std=1.0)).noisy(), ThreadPoolExecutor(1) as pool:
        assert pool.submit(F.mse_loss, z, y).result() == 0 and F.mse_loss(z, y) == 1
