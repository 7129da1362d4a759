"""The trace and the diagonal of a symmetric ``(D, D)`` matrix ``M``, from its products alone.

For ``v`` of random signs, ``E v ∘ Mv = diag M`` (Hutchinson). XTrace (Epperly, Tropp and Webber,
arXiv 2301.07825) lets every probe both sample the trace and take a large eigenvalue out of the
others' samples. Error bars rest on a variance that is itself estimated, so they are widened.
"""

import math

import torch
from scipy.special import ndtri, stdtrit
from torch import Tensor

from ..support.progress import progress
from ..support.randomness import signs
from ..support.rounding import epsilon, resolution
from .vectors import Product, sums_by_piece

# Student's law is applied at 99%, not at 95%. Probes are skewed, and sampling stops when their
# variance looks small, so at 95% the runs whose probes happened to agree would be overconfident.
_LEVEL = 0.995
_ROWS_PER_PASS = 128  # unit vectors that share one pass over the data
# Fewer probes give no usable variance, and a larger sketch spends its time on orthogonalising.
FIRST_SKETCH, _LARGEST_SKETCH = 12, 96
FEWEST_PRODUCTS = 4  # two probes, for one variance
_SKETCH_NUMBERS = 2**26  # in each of the four matrices that a sketch keeps: 256 MiB
# The leave-one-out estimates share their sketch, so their spread understates the variance.
_DEPENDENCE = 2.5


def widened_variance(variance: float, degrees_of_freedom: float, level: float = _LEVEL) -> float:
    """A sample variance, scaled up by Student's law where few samples stand behind it."""
    if variance == 0 or math.isinf(variance):
        return variance
    return variance * float(stdtrit(degrees_of_freedom, level) / ndtri(level)) ** 2


def widened_variances(variances: Tensor, degrees_of_freedom: Tensor) -> Tensor:
    """The same for float64 tensors on the CPU."""
    quantiles = stdtrit(degrees_of_freedom.nan_to_num(nan=1.0).clamp_min(1).numpy(), _LEVEL)
    return variances * torch.from_numpy(quantiles / ndtri(_LEVEL)).square()


def hutchinson_probe(product: Product, like: Tensor, generator: torch.Generator) -> Tensor:
    """``v ∘ Mv`` for random signs ``v`` in the shape of ``like``."""
    v = signs(like.shape, like, generator)
    return v * product(v)


def exact_diagonal(product: Product, like: Tensor) -> Tensor:
    """One product for each entry. ``product`` has to take rows."""
    diagonal = torch.empty_like(like)
    with progress("exact diagonal", len(like)) as bar:
        for start in range(0, len(like), _ROWS_PER_PASS):
            rows = like.new_zeros(min(_ROWS_PER_PASS, len(like) - start), len(like))
            rows.diagonal(start).fill_(1)
            diagonal[start : start + len(rows)] = product(rows).diagonal(start)
            bar.update(len(rows))
    return diagonal


def sketch_limit(size: int) -> int:
    """The most probes in one sketch. Beyond it, independent sketches are averaged."""
    return min(_LARGEST_SKETCH, _SKETCH_NUMBERS // size, size // 2)


def _leave_one_out(
    probes: Tensor, images: Tensor, basis: Tensor, basis_images: Tensor
) -> tuple[Tensor, Tensor, Tensor]:
    """The trace from each probe, ``(probes,)``; their mean estimate of the diagonal, ``(D,)``; and
    the part of that which each probe has sampled, ``(probes, D)``.

    All arguments have the shape ``(probes, D)``, and ``basis`` is orthonormal and spans ``images``.
    With ``Π`` the projector on the images of the other probes, probe ``ω`` gives
    ``tr(ΠMΠ) + ωᵀ (I − Π) M (I − Π) ω``.
    """
    count = len(probes)
    left, values, right = torch.linalg.svd((images @ basis.T).cpu().double())
    floor = epsilon(probes) * values[0] + torch.finfo(torch.float64).tiny ** 0.25
    # Row i is the direction, within the basis, that only image i brings.
    own = left / values.clamp_min(floor) @ right
    own = (own / own.norm(dim=1, keepdim=True)).to(probes)
    inner = basis @ basis_images.T
    inside = probes @ basis.T
    inside = inside - own * (own * inside).sum(1, keepdim=True)
    rest, rest_images = probes - inside @ basis, images - inside @ basis_images
    captured = (own @ inner * own).sum(1)
    samples = inner.trace() - captured + (rest * rest_images).sum(1)

    back = rest_images @ basis.T
    back = back - own * (own * back).sum(1, keepdim=True)
    sampled = probes * (rest_images - back @ basis)
    diagonal = sampled.mean(0)
    mean_projector = torch.eye(count, device="cpu").to(probes) - own.T @ own / count
    cross = own.T @ own @ inner
    squeezed = inner + (own.T @ (captured[:, None] * own) - cross - cross.T) / count
    diagonal += (basis * (2 * mean_projector @ basis_images - squeezed @ basis)).sum(0)
    return samples.cpu().double(), diagonal, sampled


def _extended(basis: Tensor, vectors: Tensor, generator: torch.Generator) -> Tensor:
    """New orthonormal rows that, with ``basis``, span ``vectors`` even if those are dependent."""
    jitter = epsilon(vectors) * (vectors.abs().max() + 1e-20)
    vectors = vectors + jitter * signs(vectors.shape, vectors, generator)
    for _ in range(2):
        vectors = torch.linalg.qr((vectors - vectors @ basis.T @ basis).T).Q.T
    return vectors


def xtrace(
    product: Product,
    x: Tensor,
    sizes: list[int],
    rtol: float,
    budget: int,
    generator: torch.Generator,
) -> tuple[Tensor, Tensor, int]:
    """The trace of each diagonal block of the given ``sizes``; the standard error of each and,
    last, of their sum; and the products spent. ``product`` has to take rows like ``x``."""
    limit, spent = max(sketch_limit(len(x)), 2), 0
    # For each sketch: its probes, its estimate for each block, and the variances.
    sketches: list[tuple[int, Tensor, Tensor]] = []
    probes = images = basis = basis_images = x.new_empty(0, len(x))
    with progress("XTrace", unit=" products") as bar:
        while True:
            if len(probes) == limit:
                probes = images = basis = basis_images = x.new_empty(0, len(x))
            elif len(probes):
                sketches.pop()
            more = max(FIRST_SKETCH - len(probes), len(probes) // 3)
            more = min(more, limit - len(probes), (budget - spent) // 2)
            fresh = signs((more, len(x)), x, generator)
            probes, images = torch.cat([probes, fresh]), torch.cat([images, product(fresh)])
            added = _extended(basis, images[-more:], generator)
            basis, basis_images = (
                torch.cat([basis, added]),
                torch.cat([basis_images, product(added)]),
            )
            spent += 2 * more
            bar.update(2 * more)

            samples, diagonal, sampled = _leave_one_out(probes, images, basis, basis_images)
            by_block = sums_by_piece(sampled.T, sizes).cpu().double()
            variances = torch.cat([by_block, samples[None]]).var(1) * _DEPENDENCE / len(samples)
            sketches.append((len(probes), sums_by_piece(diagonal, sizes).cpu().double(), variances))
            # Larger sketches are far better than in proportion, so the weights are squares.
            total = sum(size**2 for size, _, _ in sketches)
            shares = torch.stack([size**2 / total * own for size, own, _ in sketches]).sum(0)
            terms = [(size**2 / total) ** 2 * own for size, _, own in sketches]
            freedom, value = sum(size - 1 for size, _, _ in sketches), shares.sum().item()
            errors = (torch.stack(terms).sum(0) * widened_variance(1.0, freedom)).sqrt()
            if errors[-1] <= rtol * abs(value) or budget - spent < FEWEST_PRODUCTS:
                return shares, errors.clamp_min(resolution(x) * abs(value)), spent
