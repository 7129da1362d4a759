"""When torch drops or changes a private field, the trace gets slower and stays right."""

import itertools

import pytest
from torch import Tensor

import labelnoise_torch as ln
from labelnoise_torch import accelerators
from labelnoise_torch.support import internals

from ..curvature.layers import repeated, shares_of, with_hessian
from ..curvature.zoo import POOLED, cross_entropy

pytestmark = pytest.mark.usefixtures("float64")
MODELS = ["layer_norm", "batch_norm", "grouped_dilated", "transposed", "tied", "free_standing"]


def missing(value):
    raise internals.UnreadableError


def changed(value):
    if isinstance(value, bool):
        return not value
    if isinstance(value, Tensor):
        return 2 * value + 1 if value.is_floating_point() else value.roll(1)
    return tuple(map(changed, value)) if isinstance(value, tuple) else value + 1


@pytest.mark.parametrize("name", MODELS)
def test_each_field_that_is_read(name, monkeypatch):
    """No input can change torch, so the one function that reads its fields stands in for that."""
    model, batch, hessian = with_hessian(name)
    if name in ("layer_norm", "free_standing"):  # whose shortcuts read fields too
        batch = repeated(batch)

    def trace():
        objective = ln.Objective(model, batch, loss_fn=cross_entropy)
        return ln.hessian_trace(objective, rtol=0, probes=4, seed=0)

    read, fields = internals._read, set()
    monkeypatch.setattr(internals, "_read", lambda o, field: fields.add(field) or read(o, field))
    usual = trace()
    with accelerators.disabled():  # whose passes are all full, which gives other shares
        either = [shares_of(usual), shares_of(trace())]
    assert POOLED not in usual.route and len(fields) > 3
    for target, damage in itertools.product(sorted(fields), [missing, changed, lambda value: None]):

        def damaged(owner, field, target=target, damage=damage):
            return damage(read(owner, field)) if field == target else read(owner, field)

        monkeypatch.setattr(internals, "_read", damaged)
        found = trace()
        assert POOLED in found.route or any(map(shares_of(found).allclose, either)), target
        assert abs(found.value - hessian.trace()) <= 5 * found.stderr + 1e-6, target
