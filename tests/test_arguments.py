"""An argument that could never work is refused at once, by name."""

import pytest
import torch
import torch.nn.functional as F

import labelnoise_torch as ln

from .reference import mlp
from .training import blobs

CIRCLE = ln.problems.Circle().objective()
LIMIT, NAN = ln.LimitingDiffusion(CIRCLE, ln.IsotropicNoise(1)), torch.tensor([1, torch.nan])


def objective(**options):
    return ln.Objective(mlp(4, 3), blobs(), criterion=F.cross_entropy, **options)


@pytest.mark.parametrize(
    ("call", "words"),
    [
        (lambda: ln.hessian_trace(CIRCLE, probes=10**12, rtol=0), "probes.*1,000,000"),
        (lambda: ln.hessian_diagonal(CIRCLE, probes=10**9), "probes.*limit"),
        (lambda: ln.HessianTraceMonitor(probes=10**12), "probes.*limit"),
        (lambda: ln.top_eigenvalues(CIRCLE, max_iterations=10**12), "max_iterations.*limit"),
        (lambda: ln.ManifoldDistanceMonitor(max_iterations=10**12), "max_iterations.*limit"),
        (lambda: LIMIT.simulate([1], paths=10**6), "paths.*100,000"),
        (lambda: ln.LimitMonitor(paths=10**6), "paths.*limit"),
        (lambda: LIMIT.simulate([1], rtol=1e-300), "rtol.*1e-14"),
        (lambda: LIMIT.simulate([1], rtol=1e-9), "rtol of 1e-05"),
        (lambda: ln.Manifold(CIRCLE).project(rtol=1e-300), "rtol.*1e-14"),
        (lambda: ln.SpectrumMonitor(rtol=1e-30), "rtol.*1e-14"),
        (lambda: objective(batch_statistics="no"), "batch_statistics must be True or False"),
        (lambda: objective(distributed="no"), "distributed must be"),
        (lambda: ln.HessianTraceMonitor(batch_statistics="no"), "batch_statistics must be"),
        (lambda: ln.HessianTraceMonitor(root_diagonal="false"), "root_diagonal must be"),
        (lambda: ln.SpectrumMonitor(density=None), "density must be"),
        (lambda: CIRCLE.hvp(NAN), "^v has entries that are NaN"),
        (lambda: CIRCLE.load(NAN), "^source has entries that are NaN"),
        (lambda: ln.Manifold(CIRCLE).tangent(NAN), "^v has"),
    ],
)
def test_refusal(call, words):
    with pytest.raises((ValueError, TypeError), match=words):
        call()
