"""The three integrations on two real processes, under DDP and FSDP2."""

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.data import DistributedSampler

import labelnoise_torch as ln

from .. import training
from ..language import VOCABULARY, adapted_model, language_trace
from ..monitors.small import WIDTH, Classifier
from ..processes import launch
from ..reference import smoothing
from ..training import FLIP, blobs, loader, same_state
from ..watching import TRACE, true_hessian, true_trace, watched

pytest.importorskip("peft")


@pytest.fixture(scope="module")
def ranks(tmp_path_factory):
    return launch(tmp_path_factory.mktemp("ranks"), "all", 2, [0], "tests.integrations.worker")


def net_of(state, **options):
    net = Classifier(**options).net
    net.load_state_dict({name.removeprefix("net."): value for name, value in state.items()})
    return net


def test_lightning_with_batch_norm(ranks):
    first, second = (results["watched"] for results in ranks)
    assert (
        same_state(ranks[0]["plain"]["state"], first["state"]) and first["last"] == second["last"]
    )
    order = [index for rank in (0, 1) for index in DistributedSampler(range(24), 2, rank)]
    net, data = net_of(first["state"], middle=lambda: nn.BatchNorm1d(WIDTH)), blobs()
    assert first["last"][TRACE] == true_trace(net, [each[order] for each in data], batch_size=4)


@pytest.mark.parametrize("examples", [5, 1])
def test_the_examples_that_pad_a_share_count_once(ranks, examples):
    first, second = (results[examples] for results in ranks)
    net, data, last = net_of(first["state"]), blobs(examples), first["last"]
    hessian = true_hessian(net, data)
    distance = ln.Manifold(
        ln.Objective(net, data, criterion=F.cross_entropy).under(FLIP)
    ).distance()
    assert last == second["last"] and last[TRACE] == pytest.approx(hessian.trace().item(), rel=1e-3)
    assert last["manifold/distance"] == pytest.approx(distance.value, rel=0.01)
    top = torch.linalg.eigvalsh(hessian)[-1].item()
    assert last["curvature/top_eigenvalue"] == pytest.approx(top, rel=1e-3)


def test_the_ranks_survey_a_large_training_set_together(ranks):
    (plain, first), (_, second) = (results["large"] for results in ranks)
    assert same_state(plain["state"], first["state"]) and not first["said"]
    last, truth = first["last"], true_hessian(net_of(first["state"]), blobs(20_000)).trace()
    assert last == second["last"] and last["curvature/examples"] > 512
    assert abs(last[TRACE] - truth) < 3 * last["curvature/trace_stderr"] < truth / 3


def test_barriers_and_sums_that_are_only_logged_do_no_harm(ranks):
    found = ranks[0]["Waits"]
    assert found["last"][TRACE] == true_trace(net_of(found["state"])) and not found["said"]


@pytest.mark.parametrize(("name", "words"), [("Gathers", "real step"), ("Sums", "all_reduce")])
def test_a_loss_that_needs_the_other_ranks_logs_nothing(ranks, name, words):
    assert all(TRACE not in results[name]["last"] for results in ranks)
    assert any(words in message for results in ranks for message in results[name]["said"])


def test_a_failure_on_one_rank_costs_one_point(ranks):
    for results, words in zip(ranks, ("failed on rank 1", "out of memory"), strict=True):
        (message,) = results["failure"]["said"]
        assert words in message
    assert list(ranks[0]["failure"]["series"][TRACE]) == [0, 6]


def test_the_prediction_is_that_of_one_process_and_no_rank_times_out(ranks):
    alone = watched(training.Classifier(), ln.LimitMonitor(9), data=loader(4, 2), max_steps=4)
    for results in ranks:
        found = results["limit"]["last"]["limit/trace"]
        assert found == pytest.approx(alone.series["limit/trace"][4], rel=0.01)
        assert results["slow"] == "done"


def test_lightning_under_fsdp2(ranks):
    found, key = ranks[0]["sharded"], "curvature/preconditioned_eigenvalue"
    assert same_state(found["state"], ranks[0]["sharded, plain"]["state"]) and not found["said"]
    assert found["series"][TRACE][0] == true_trace(Classifier().net)
    assert found["last"][TRACE] == true_trace(net_of(found["state"]))
    assert found["last"][key] == pytest.approx(ranks[0]["unsharded"]["last"][key], rel=1e-3)
    for said, words in zip(ranks[0]["too large"], ("one tensor", "whole model"), strict=True):
        assert "1,000,000,000,000 parameters" in said and words in said


def test_the_distance_under_fsdp2_gathers_the_model(ranks):
    found = ranks[0]["gathered"]
    objective = ln.Objective(net := net_of(found["state"]), blobs(4), criterion=F.cross_entropy)
    distance = ln.Manifold(objective.under(FLIP)).distance(max_iterations=2000)
    assert found["last"][TRACE] == true_trace(net, blobs(4)) and not found["said"]
    assert found["last"]["manifold/distance"] == pytest.approx(distance.value, rel=0.02)


@pytest.mark.parametrize("name", ["loop", "sharded loop"])
def test_a_plain_loop(ranks, name):
    (plain, _), (state, last) = ranks[0][name]
    assert same_state(plain, state) and last == ranks[1][name][1][1]
    assert last[TRACE] == true_trace(net_of(state))


def test_transformers(ranks):
    (plain, _), (state, series) = ranks[0]["transformers"]
    assert same_state(plain, state) and series == ranks[1]["transformers"][1][1]
    (model := adapted_model()).load_state_dict(state)
    assert series[4] == pytest.approx(language_trace(model, smoothing(0.2, VOCABULARY)), rel=1e-3)
