"""``distributed=True``, with two real processes."""

import pytest
import torch

import labelnoise_torch as ln

from ..processes import launch
from ..training import blobs
from .small_device import by_token, in_batches, network
from .worker import classifier, logged, results_of, sampled, summed, weighted

ROOT = "curvature/root_diagonal"


@pytest.fixture(scope="module")
def ranks(tmp_path_factory):
    return launch(tmp_path_factory.mktemp("ranks"), "all", 2, [0], "tests.objective.worker")


@pytest.fixture(scope="module")
def alone():
    return results_of(ln.Objective(classifier(), blobs(5), loss_fn=weighted))


@pytest.mark.parametrize("case", ["sampler", "an empty rank"])
def test_every_result_is_that_of_all_the_data(ranks, alone, case):
    torch.testing.assert_close(ranks[0][case], ranks[1][case], rtol=0, atol=0)
    torch.testing.assert_close(ranks[0][case], alone, rtol=1e-3, atol=1e-4)


def test_the_sampler_decides_which_examples_count(ranks, alone):
    torch.testing.assert_close(ranks[0]["subclasses"], alone["loss"])
    x, y = blobs(5)
    seen = weighted(classifier(), (x[:4].double(), y[:4]))
    torch.testing.assert_close(ranks[0]["cut"], seen.detach())


def test_ranks_agree_on_an_unseeded_estimate(ranks):
    found, truth = ranks[0]["sampled"], sampled(slice(5), method="exact")["value"]
    assert found == ranks[1]["sampled"] and "deflated" in found["route"]
    assert abs(found["value"] - truth) <= 6 * found["stderr"]


def test_ranks_agree_on_the_error_of_labels_that_only_one_has_drawn(ranks):
    assert repr(ranks[0]["drawn"]) == repr(ranks[1]["drawn"]) and ranks[1]["drawn"]["stderr"] > 0


def test_ranks_agree_on_a_sampled_diagonal(ranks):
    first, second = (found["sampled diagonal"] for found in ranks)
    assert all(torch.equal(first[key], second[key]) for key in ("value", "stderr"))
    whole = ln.Objective(classifier(), blobs(5), loss_fn=weighted)
    errors = (first["value"] - ln.hessian_diagonal(whole, rtol=0).value).abs()
    assert (errors <= 2 * first["stderr"] + 1e-12).double().mean() > 0.85


def test_the_root_diagonal_is_that_of_all_the_data(ranks):
    whole = logged(classifier(), blobs(5), weighted)[ROOT]
    assert ranks[0]["roots"][ROOT] == ranks[1]["roots"][ROOT] == pytest.approx(whole, rel=1e-3)


def test_all_ranks_skip_the_root_diagonal_that_one_cannot_find(ranks):
    first, second = (found["no roots"] for found in ranks)
    assert first["curvature/trace"] == second["curvature/trace"]
    assert ROOT not in first and ROOT not in second


def test_a_failure_reaches_every_rank(ranks):
    assert ranks[0]["failure"].startswith("PeerFailedError")
    assert ranks[1]["failure"].startswith("ZeroDivisionError")
    assert all("differs between the ranks" in found["other points"] for found in ranks)


def test_all_ranks_cut_their_batches_when_one_runs_out_of_memory(ranks):
    for loss_fn in (by_token, summed):
        whole = ln.Objective(network(), in_batches(7, 12, 5), loss_fn=loss_fn)
        for found in ranks:
            torch.testing.assert_close(found["pieces"][loss_fn.__name__], whole.hvp(whole.point()))
    trace = ln.hessian_trace(ln.Objective(network(), in_batches(24), loss_fn=by_token), rtol=0)
    assert [found["pieces"]["monitor"] for found in ranks] == pytest.approx([trace.value] * 2)
    assert ranks[0]["pieces"]["error"].startswith("PeerFailedError")
    assert "one example at a time" in ranks[1]["pieces"]["error"]


def test_a_rank_that_measures_alone_takes_all_the_data(ranks):
    torch.testing.assert_close(ranks[1]["alone"], ranks[0]["together"])


def test_it_needs_a_process_group():
    with pytest.raises(RuntimeError, match="init_process_group"):
        ln.Objective(classifier(), blobs(), loss_fn=weighted, distributed=True)
