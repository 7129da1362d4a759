"""When torch drops or changes a private field, the trace gets slower and stays right."""

import itertools
import warnings

import pytest
import torch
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
        with warnings.catch_warnings():
            if damage is not missing:  # which has to be silent
                warnings.filterwarnings("ignore", "Reading the autograd graph failed")
            found = trace()
        assert POOLED in found.route or any(map(shares_of(found).allclose, either)), target
        assert abs(found.value - hessian.trace()) <= 5 * found.stderr + 1e-6, target


def with_a_failing_field(monkeypatch, field, error, times=90):
    """The trace of a model with a layer norm. So many ``times`` its batch takes the shortcuts."""
    model, batch, hessian = with_hessian("layer_norm")
    read = internals._read

    def failing(owner, name):
        if name == field:
            raise error
        return read(owner, name)

    monkeypatch.setattr(internals, "_read", failing)
    objective = ln.Objective(model, repeated(batch, times), loss_fn=cross_entropy)
    found = ln.hessian_trace(objective, rtol=0, probes=20, seed=0)
    assert abs(found.value - hessian.trace()) <= 5 * found.stderr
    return found


@pytest.mark.parametrize("error", [KeyError("a slip"), RuntimeError("a slip")])
@pytest.mark.parametrize("field", ["_saved_mat1", "_saved_normalized_shape"])
def test_an_unexpected_error_is_named_in_a_warning(field, error, monkeypatch):
    """The first field is read by a per-example rule, and the second by a shortcut."""
    with pytest.warns(UserWarning, match=f"{type(error).__name__}: .*a slip.*slower route"):
        found = with_a_failing_field(monkeypatch, field, error)
    assert (POOLED in found.route) == (field == "_saved_mat1")


def test_running_out_of_memory_is_no_reason_to_fall_back(monkeypatch):
    with pytest.raises((MemoryError, torch.OutOfMemoryError)):
        with_a_failing_field(monkeypatch, "_saved_mat1", MemoryError(), times=1)
