"""Four real processes under FSDP2 measure what one process does, and never hold the model."""

import math

import pytest
import torch
import torch.nn.functional as F

import labelnoise_torch as ln

from ..processes import launch
from .cases import CASES, QUICK, deep, many_examples, trained


@pytest.fixture(scope="module")
def quick(tmp_path_factory):
    return launch(tmp_path_factory.mktemp("quick"), "quick", 4, [0], "tests.sharded.worker")


@pytest.fixture(scope="module")
def long(tmp_path_factory):
    return launch(tmp_path_factory.mktemp("long"), "long", 4, [0], "tests.sharded.worker")


def agree(sharded, alone):
    value, stderr = sharded[:2]
    return abs(value - alone.value) <= 4 * math.hypot(stderr, alone.stderr) + 1e-5 * abs(value)


@pytest.mark.parametrize(
    "name", [n if n in QUICK else pytest.param(n, marks=pytest.mark.long) for n in CASES]
)
def test_the_ranks_agree_with_one_process(name, request):
    ranks = [each[name] for each in request.getfixturevalue("quick" if name in QUICK else "long")]
    case, found = CASES[name], ranks[0]
    objective = ln.Objective(case.model(), case.batches(), criterion=case.criterion)
    assert all(each["is_untouched"] and each[None] == found[None] for each in ranks)
    for scale in found.keys() & {None, "weights"}:
        method = "hutchinson" if name.startswith("by hand") else "auto"
        rtol = 0.05 if case.probes > 4 else 0.2
        assert agree(
            found[scale], ln.hessian_trace(objective, rtol=rtol, scale=scale, method=method)
        )
        assert found[scale][1] < 0.5 * abs(found[scale][0]) or case.probes < 5
    if "top" in found:
        top = ln.top_eigenvalues(objective).values.item()
        assert found["top"][:2] == (pytest.approx(top, rel=1e-3), True)
        # The few weights above a frozen base are held whole.
        copies = 4 if name == "frozen base" else 1
        assert sum(each["top"][2] for each in ranks) == copies * len(objective.point())


def test_no_rank_takes_half_of_the_model(quick):
    model, data = deep()
    objective = ln.Objective(model, data, criterion=F.cross_entropy).under(ln.LabelNoise(flip=0.2))
    alone, size = ln.hessian_trace(objective), objective.point().nbytes
    for peak, *found in (each["most_held"] for each in quick):
        assert peak < size / 2 and agree(found, alone)


@pytest.mark.parametrize(
    ("call", "words"),
    [
        ("alone", "distributed=True"),
        *((call, "unsharded model") for call in ("diagonal", "point", "x", "by_example")),
        ("exact", 'method="auto"'),
    ],
)
def test_what_needs_the_whole_model_is_refused(quick, call, words):
    assert all(words in each["refusals"][call] for each in quick)


def test_differences_are_refused_where_the_loss_stops_gradients(quick):
    assert "stops some gradients" in quick[0]["refusals"]["detached"]


def test_a_failure_on_one_rank_ends_the_work_of_all(quick):
    said = [each["refusals"]["failure"] for each in quick]
    assert "fault of the user's" in said.pop(1) and all("on rank 1" in each for each in said)


@pytest.mark.long
def test_monitors_leave_training_as_it_is(long):
    for found in (each["in_training"] for each in long):
        assert all(map(torch.equal, found[False][1], found[True][1]))
    case, last = CASES["relu"], long[0]["in_training"][True][0]
    everything = [tuple(map(torch.cat, zip(*case.batches(), strict=True)))]
    alone = trained(case.model(), True, everything)
    for key in ("trace", "relative_trace", "top_eigenvalue", "preconditioned_eigenvalue"):
        assert last[f"curvature/{key}"] == pytest.approx(alone[f"curvature/{key}"], rel=0.01)
    assert "curvature/root_diagonal" not in last


@pytest.mark.long
def test_a_tracker_whose_ranks_each_measure_alone_gathers_the_model(long):
    case, found = CASES["relu"], long[0]["in_training"]["alone"]
    objective = ln.Objective(case.model(), case.batches(), criterion=F.cross_entropy)
    assert agree((found["curvature/trace"], 0), ln.hessian_trace(objective, rtol=0))


@pytest.mark.long
def test_the_ranks_draw_from_a_large_data_set_together(long):
    model, batches = many_examples()
    alone = ln.hessian_trace(ln.Objective(model, batches, criterion=F.cross_entropy), rtol=0)
    assert agree(long[0]["drawn"], alone) and "of 8,000 examples" in long[0]["drawn"][2]
