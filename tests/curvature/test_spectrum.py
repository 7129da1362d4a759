import pytest
import torch
from matplotlib.figure import Figure

import labelnoise_torch as ln

from .layers import with_hessian
from .zoo import cross_entropy

pytestmark = pytest.mark.usefixtures("float64")


def with_spectrum(values):
    return ln.Objective.from_function(
        lambda x: (values * x * x).sum() / 2, torch.zeros(len(values))
    )


def test_top_eigenvalues_match_a_dense_hessian():
    model, batch, hessian = with_hessian("attention")
    found = ln.top_eigenvalues(
        ln.Objective(model, batch, loss_fn=cross_entropy), k=3, rtol=1e-6, seed=0
    )
    assert found.converged
    torch.testing.assert_close(
        found.values, torch.linalg.eigvalsh(hessian).flip(0)[:3], rtol=1e-5, atol=0
    )
    torch.testing.assert_close(
        found.vectors @ hessian, found.values[:, None] * found.vectors, rtol=0, atol=1e-4
    )


def test_repeated_and_negative_eigenvalues():
    values = torch.cat([torch.tensor([5.0, 5, 5, 2, -50]), torch.zeros(200)])
    found = ln.top_eigenvalues(with_spectrum(values), k=5, seed=0)
    torch.testing.assert_close(found.values, torch.tensor([5.0, 5, 5, 2, 0]))


def test_too_few_iterations_are_reported():
    objective = with_spectrum(torch.linspace(0, 1, 1000))
    assert not ln.top_eigenvalues(objective, max_iterations=6, seed=0).converged
    with pytest.raises(ValueError, match="k=1001"):
        ln.top_eigenvalues(objective, k=1001)


def test_density_of_a_known_spectrum():
    values = torch.cat([torch.linspace(-1, 1, 750), torch.linspace(9, 10, 250)])
    found = ln.spectral_density(with_spectrum(values), seed=0)
    assert torch.trapezoid(found.density, found.grid).item() == pytest.approx(1, abs=1e-3)
    upper = found.grid > 5
    assert torch.trapezoid(found.density[upper], found.grid[upper]).item() == pytest.approx(
        0.25, abs=1e-3
    )
    torch.testing.assert_close(
        (found.weights * found.nodes**2).sum(1).mean(), values.square().mean()
    )
    assert found.plot(Figure().subplots()).get_yscale() == "log"


def test_impossible_requests_are_refused_at_once():
    def never(model, batch):
        raise AssertionError

    objective = ln.Objective(torch.nn.Linear(2000, 1000), torch.ones(1), loss_fn=never)
    cases = [
        (lambda: ln.top_eigenvalues(objective, k=10**6), "Lower k"),
        (lambda: ln.top_eigenvalues(objective, k=10**9), "Lower k"),
        (lambda: ln.spectral_density(objective, steps=10**6), "Lower steps"),
        (lambda: ln.spectral_density(objective, steps=10**12), "Lower steps"),
        (lambda: ln.spectral_density(objective, probes=10**12), "probes"),
        (lambda: objective.hvp(None), "v must be a flat tensor"),
        (lambda: ln.Manifold(objective).tangent(None), "v must be a flat tensor"),
    ]
    for action, words in cases:
        with pytest.raises((ValueError, MemoryError), match=words):
            action()
