"""With basis vectors in the place of random signs, the parts give each parameter's exact share.

No public argument chooses the signs, so these tests take the parts of the estimator in hand.
"""

import math
from contextlib import contextmanager

import pytest
import torch
import torch.nn.functional as F

import labelnoise_torch as ln
from labelnoise_torch.curvature.estimator import estimate
from labelnoise_torch.curvature.quick_trace import QuickTraceEstimator
from labelnoise_torch.curvature.trace_parts import TraceEstimator
from labelnoise_torch.objective import spec_of

from .layers import (
    FROM_THE_ZOO,
    LAYERS,
    diagonal_blocks,
    flat,
    language_model,
    repeated,
    true_shares,
    with_hessian,
)
from .zoo import cross_entropy

pytestmark = pytest.mark.usefixtures("float64")
FULL_PASS, HALF_PASS = 8, 9  # numbers of samples
SCALES = pytest.mark.parametrize("scale", [None, "weights"])


@contextmanager
def split_after_the_pilot(kind, model, batch, loss_fn, scale=None):
    objective = ln.Objective(model, batch, loss_fn=loss_fn)
    with spec_of(objective).at(objective.point()) as loss:
        estimator = kind(loss, "hessian", may_split=True, scale=scale, seed=0)
        estimate(estimator, rtol=0, budget=2)
        yield estimator.held


def basis(sites):
    """Sources of one sign each. Examples with a column of their own take theirs together."""
    sizes, columns = [], sites.columns
    sites.draw(lambda shape: sizes.append(math.prod(shape) // columns) or torch.zeros(shape))
    for unit in torch.eye(sum(sizes)):
        pieces = iter(unit.split(sizes))
        yield lambda shape, pieces=pieces: next(pieces).expand(columns, -1).reshape(shape)


def summed_parts(split):
    norms, sites = split.norms["norms"], split.sites.get("remainder")
    remainder = [sites.sample(source, FULL_PASS) for source in basis(sites)] if sites else []
    remainder += [sites.known] if hasattr(sites, "known") else []
    return (norms.known + sum(norms.enumerated()))[0].sum(1) + sum(r.sum(1) for r in remainder)


# The accelerators have closed forms or shared probes for these.
ACCELERATED = ["tied", "tanh", "GELU right after a layer", "weight_norm", "mixed_examples"]
ACCELERATED += ["batch_statistics", "batch statistics on images", "two batch norms"]
ACCELERATED += ["a repeated look-up after a batch norm"]


@pytest.mark.parametrize(
    ("name", "kind"),
    [
        *((name, TraceEstimator) for name in [*LAYERS, *FROM_THE_ZOO]),
        *((name, QuickTraceEstimator) for name in ACCELERATED),
    ],
)
@SCALES
def test_layers(name, kind, scale):
    model, batch, hessian = with_hessian(name)
    truth = diagonal_blocks(model, hessian, scale)
    with split_after_the_pilot(kind, model, batch, cross_entropy, scale) as split:
        torch.testing.assert_close(summed_parts(split), truth, atol=1e-6, rtol=1e-5)


# The loss on logits and labels, and whether the head then has a closed form.
HEADS = {
    "plain": (flat, True),
    "shifted": (lambda z, y: F.cross_entropy(z[:, :-1].mT, y[:, 1:], ignore_index=0), True),
    "capped": (lambda z, y: flat(2 * (z / 2).tanh(), y), True),
    "padded vocabulary": (lambda z, y: flat(z[..., :4] * 0.7, y), True),
    "squared error": (lambda z, y: F.mse_loss(z, y[..., None].expand_as(z).double()), True),
    "classes along the positions": (lambda z, y: flat(z.mT, y[:, :1].expand(-1, 5)), False),
    "two terms in a row": (
        lambda z, y: F.cross_entropy(z[..., :4].reshape(-1, 2), y.repeat(2, 1).flatten() % 2),
        False,
    ),
    "a mean over positions": (lambda z, y: F.cross_entropy(z.mean(1), y[:, 0]), False),
}


@pytest.mark.parametrize(
    ("name", "examples", "is_tied"),
    [
        *((name, 3, True) for name in HEADS),
        *(("plain", 1, True), ("plain", 1, False), ("capped", 3, False)),
        *(pytest.param(name, 9, False, marks=pytest.mark.long) for name in HEADS),
    ],
)
def test_the_last_layer(name, examples, is_tied):
    model, tokens = language_model(is_tied), torch.randint(4, (examples, 4))
    criterion, is_closed = HEADS[name]
    batch = tokens, tokens.roll(1, 1)

    def loss_fn(model, batch):
        return criterion(model(batch[0]), batch[1])

    truth = true_shares(model, lambda: loss_fn(model, batch))
    with split_after_the_pilot(QuickTraceEstimator, model, batch, loss_fn) as split:
        torch.testing.assert_close(summed_parts(split), truth, atol=1e-6, rtol=1e-5)
        assert bool(split.norms["norms"].known_uses) == is_closed and not split.separation.pooled


@pytest.mark.parametrize("is_tied", [pytest.param(False, marks=pytest.mark.long), True])
@SCALES
def test_a_probe_that_both_parts_share(is_tied, scale):
    """The vocabulary and the batch are large enough for every accelerator to come into play."""
    model, tokens = language_model(is_tied, vocabulary=45), torch.randint(8, (3, 6))
    batch = tokens, tokens.roll(1, 1)

    def loss_fn(model, batch):
        return flat(model(batch[0]), batch[1])

    truth, batch = true_shares(model, lambda: loss_fn(model, batch), scale), repeated(batch, 3)
    with split_after_the_pilot(QuickTraceEstimator, model, batch, loss_fn, scale) as split:
        norms, sites = split.norms["norms"], split.sites["remainder"]
        sites.proportions, sites.adds_norms = None, False
        torch.testing.assert_close(summed_parts(split), truth, atol=1e-6, rtol=1e-5)
        sites.proportions, sites.adds_norms = torch.ones(len(truth)) / len(truth), True
        full = torch.stack([sites.sample(source, FULL_PASS).sum(0) for source in basis(sites)])
        half = torch.stack([sites.sample(source, HALF_PASS) for source in basis(sites)])
    torch.testing.assert_close(half, full)
    torch.testing.assert_close(full.sum() + norms.known.sum(), truth.sum())


def test_a_tied_head_whose_input_is_detached():
    def loss_fn(model, batch):
        hidden = model.mix(model.table(batch[0])).tanh()
        return flat(model.head(frozen), batch[1]) + F.mse_loss(hidden, 0 * frozen)

    model, frozen, tokens = language_model(True), torch.randn(9, 4, 3), torch.randint(5, (9, 4))
    truth = true_shares(model, lambda: loss_fn(model, (tokens, tokens)))
    with split_after_the_pilot(QuickTraceEstimator, model, (tokens, tokens), loss_fn) as split:
        torch.testing.assert_close(summed_parts(split), truth)
