"""XTrace (Epperly, Tropp and Webber, arXiv 2301.07825): every probe both deflates and samples."""

import math

import torch
from torch import Tensor

from ..support.progress import progress
from ..support.randomness import signs
from .error_bars import widened_variance
from .vectors import Product, resolution, sums_by_piece

# Fewer probes give no usable variance, and a larger sketch spends its time on orthogonalising.
FIRST_SKETCH, _LARGEST_SKETCH = 12, 96
FEWEST_PRODUCTS = 4  # two probes, for one variance
_SKETCH_NUMBERS = 2**26
# The leave-one-out estimates share their sketch, so their spread understates the variance.
_DEPENDENCE = 2.5


def sketch_limit(size: int) -> int:
    """The most probes in one sketch. Beyond it, independent sketches are averaged."""
    return min(_LARGEST_SKETCH, _SKETCH_NUMBERS // size, size // 2)


def _leave_one_out(
    probes: Tensor, images: Tensor, basis: Tensor, basis_images: Tensor
) -> tuple[Tensor, Tensor]:
    """The estimate from each probe, and the mean estimate of the diagonal. Vectors are rows.

    With ``Π`` the projector on the images of the other probes, probe ``ω`` gives
    ``tr(ΠHΠ) + ωᵀ (I − Π) H (I − Π) ω``.
    """
    count = len(probes)
    left, values, right = torch.linalg.svd((images @ basis.T).cpu().double())
    floor = torch.finfo(probes.dtype).eps * values[0] + torch.finfo(torch.float64).tiny ** 0.25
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
    diagonal = (probes * (rest_images - back @ basis)).mean(0)
    mean_projector = torch.eye(count, device="cpu").to(probes) - own.T @ own / count
    cross = own.T @ own @ inner
    squeezed = inner + (own.T @ (captured[:, None] * own) - cross - cross.T) / count
    diagonal += (basis * (2 * mean_projector @ basis_images - squeezed @ basis)).sum(0)
    return samples.cpu().double(), diagonal


def _extended(basis: Tensor, vectors: Tensor, generator: torch.Generator) -> Tensor:
    """New orthonormal rows that, with ``basis``, span ``vectors`` even if those are dependent."""
    jitter = torch.finfo(vectors.dtype).eps * (vectors.abs().max() + 1e-20)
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
) -> tuple[Tensor, float, int]:
    """The trace of each diagonal block of the given ``sizes``, the standard error of their sum,
    and the products spent. ``product`` has to take rows, which are vectors like ``x``."""
    limit, spent = max(sketch_limit(len(x)), 2), 0
    # For each sketch: its probes, its estimate for each block, and that estimate's variance.
    sketches: list[tuple[int, Tensor, float]] = []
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

            samples, diagonal = _leave_one_out(probes, images, basis, basis_images)
            variance = _DEPENDENCE * samples.var().item() / len(samples)
            shares = sums_by_piece(diagonal, sizes).cpu().double()
            sketches.append((len(probes), shares, variance))
            # Larger sketches are far better than in proportion, so the weights are squares.
            total = sum(size**2 for size, _, _ in sketches)
            shares = torch.stack([size**2 / total * own for size, own, _ in sketches]).sum(0)
            variance = sum((size**2 / total) ** 2 * own for size, _, own in sketches)
            freedom, value = sum(size - 1 for size, _, _ in sketches), shares.sum().item()
            stderr = math.sqrt(widened_variance(variance, freedom))
            if stderr <= rtol * abs(value) or budget - spent < FEWEST_PRODUCTS:
                return shares, max(stderr, resolution(x) * abs(value)), spent
