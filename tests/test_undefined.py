"""Losses that are smooth in the weights, and whose second derivative autograd gives as NaN."""

import copy

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import labelnoise_torch as ln

from .reference import dense_hessian, flat
from .training import blobs

pytestmark = pytest.mark.usefixtures("float64")
ZEROED = (torch.arange(24) % 3 == 0)[:, None]
# Each function, and the same with its awkward rows taken out by hand.
AWKWARD = {
    "normalize": (lambda h: F.normalize(h * ~ZEROED), lambda h: F.normalize(h) * ~ZEROED),
    "cosine": (
        lambda h: h + F.cosine_similarity(h * ~ZEROED, h.flip(1))[:, None],
        lambda h: h + F.cosine_similarity(h, h.flip(1))[:, None] * ~ZEROED,
    ),
    "softmax": (
        lambda h: h.masked_fill(ZEROED, -torch.inf).softmax(1).nan_to_num(),
        lambda h: h.softmax(1) * ~ZEROED,
    ),
    "sinc": (lambda h: torch.sinc(h * ~ZEROED), lambda h: torch.where(ZEROED, 1, torch.sinc(h))),
    "logaddexp": (
        lambda h: torch.logaddexp(h, h.flip(1).masked_fill(ZEROED, -1e4)),
        lambda h: torch.where(ZEROED, h, torch.logaddexp(h, h.flip(1))),
    ),
    "mish": (
        lambda h: F.mish(h + 1e3 * ZEROED) - 1e3 * ZEROED,
        lambda h: torch.where(ZEROED, h, F.mish(h)),
    ),
}


class Net(nn.Module):
    def __init__(self, function):
        super().__init__()
        torch.manual_seed(0)
        self.first, self.function, self.last = nn.Linear(4, 4), function, nn.Linear(4, 3)

    def forward(self, x):
        return self.last(self.function(self.first(x)))


def penalised_gradient(model, loss):
    sgd = torch.optim.SGD(model.parameters())
    with ln.NoisyOptimizer(sgd, penalty=ln.TracePenalty(0.1), seed=0).noisy():
        loss(model).backward()
    return flat(p.grad for p in model.parameters())


@pytest.mark.parametrize("name", AWKWARD)
def test_the_penalty_is_that_of_the_function_without_its_awkward_rows(name):
    x, y = blobs()
    found, truth = (
        penalised_gradient(Net(each), lambda net: F.cross_entropy(net(x), y))
        for each in AWKWARD[name]
    )
    torch.testing.assert_close(found, truth)


def test_the_penalty_on_swin_v2_with_padded_windows():
    from torchvision.models.swin_transformer import SwinTransformerBlockV2

    model = nn.Sequential(
        SwinTransformerBlockV2(4, 2, [4, 4], [0, 0]), nn.Flatten(), nn.Linear(36, 3)
    )
    model.double()
    x, y = torch.randn(2, 3, 3, 4), torch.arange(2)
    assert penalised_gradient(model, lambda net: F.cross_entropy(net(x), y)).isfinite().all()


@pytest.mark.parametrize("name", sorted(AWKWARD.keys() - {"softmax"}))  # whose NaN no trace meets
def test_the_trace_and_the_top_eigenvalue(name):
    (x, y), (model, twin) = blobs(), map(Net, AWKWARD[name])
    hessian = dense_hessian(twin, lambda: F.cross_entropy(twin(x), y))
    trace = ln.hessian_trace(ln.Objective(model, (x, y), criterion=F.cross_entropy))
    assert trace.value == pytest.approx(hessian.trace().item(), rel=1e-5)
    assert "finite differences" in trace.route
    top = ln.top_eigenvalues(ln.Objective(model, (x, y), criterion=F.cross_entropy), seed=0)
    assert top.values.item() == pytest.approx(torch.linalg.eigvalsh(hessian)[-1].item(), rel=1e-3)


@pytest.mark.parametrize("power", [1, 2])
def test_a_norm_at_zero_has_a_trace_only_if_it_is_squared(power):
    anchor = copy.deepcopy(model := nn.Linear(4, 3))

    def loss_fn(model, _):
        return (model.weight - anchor.weight.detach()).norm() ** power

    objective = ln.Objective(model, [()], loss_fn=loss_fn)
    if power == 2:
        assert ln.hessian_trace(objective).value == pytest.approx(2 * 12)
    else:
        with pytest.raises(FloatingPointError, match="small constant"):
            ln.hessian_trace(objective)
