"""The parts of one batch's diagonal, ``diag H = diag G + diag R``, and the probes of each."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial

import torch
from torch import Tensor
from tqdm import tqdm

from ..linalg.hutchinson import hutchinson_probe
from ..losses import Root
from ..objective import BatchLoss, PointLoss, batch_hessian, batch_size
from ..per_example import ExampleSquares, Squares, for_sampling
from ..support.graph import backward, flattened
from ..support.randomness import signs
from .gauss_newton import concave_roots, gauss_newton_roots, output_hessian_product
from .trace.remainder import curved_parameters, is_network_alone
from .trace.split import can_split


class GaussNewtonProbes:
    """``diag G``, from one probe, or in full from ``width`` passes. Both are added to a vector."""

    def __init__(
        self, loss: PointLoss, batch: BatchLoss, roots: Sequence[Root], generator: torch.Generator
    ) -> None:
        self._split, self._x = loss.state.split, loss.x
        examples = batch_size(batch.batch)
        self._parts = [
            (sign, ExampleSquares(batch, for_sampling(own, examples), loss.checks, generator))
            for sign, own in ((1, roots), (-1, concave_roots(batch, roots)))
            if own
        ]
        self.width = max(part.width for _, part in self._parts)
        self.is_pooled = any(part.separation.pooled for _, part in self._parts)

    def _add(self, total: Tensor, squares: Squares, weight: float) -> None:
        pieces = self._split(total)
        for place, each in squares.items():
            pieces[place].add_(each, alpha=weight)

    def add_sample(self, total: Tensor, weight: float) -> None:
        for sign, part in self._parts:
            self._add(total, part.sample(), sign * weight)

    def add_exact(self, total: Tensor, weight: float, bar: tqdm) -> None:
        for sign, part in self._parts:
            for squares in part.enumerated():
                self._add(total, squares, sign * weight)
                bar.update()

    def sample(self) -> Tensor:
        self.add_sample(total := torch.zeros_like(self._x), 1.0)
        return total


class RemainderProbes:
    """``v ∘ Rv``, with ``v`` zero on the parameters whose own block of ``R`` is zero.

    Those would add nothing to the mean, and their coupling to the others would add variance.
    """

    def __init__(self, batch: BatchLoss, roots: Sequence[Root], generator: torch.Generator) -> None:
        self._leaves, self._generator = batch.leaves, generator
        outputs = batch.outputs
        if is_network_alone(batch, roots):
            # With the gradient in the outputs held fixed, only the network's own curvature is left.
            cotangents = [call.gradient(call.scale) for call in batch.convex_calls]
        else:
            # These cotangents are zero here, and their derivative takes G away from H.
            pairs = zip(roots, outputs, strict=True)
            cotangents = [-output_hessian_product(root, z - z.detach()) for root, z in pairs]
            outputs.append(batch.value)
            cotangents.append(torch.ones_like(batch.value))
        curved = curved_parameters(batch, roots)
        found = backward(outputs, [self._leaves[p] for p in curved], cotangents, create_graph=True)
        self.gradients = {
            place: gradient
            for place, gradient in zip(curved, found, strict=True)
            if gradient is not None and gradient.requires_grad
        }

    def sample(self) -> Tensor:
        leaves = [self._leaves[place] for place in self.gradients]
        probes = [signs(leaf.shape, leaf, self._generator) for leaf in leaves]
        images = backward(list(self.gradients.values()), leaves, probes)
        pieces = {
            place: probe.mul_(image.to_dense())
            for place, probe, image in zip(self.gradients, probes, images, strict=True)
            if image is not None
        }
        return flattened([pieces.get(place) for place in range(len(self._leaves))], self._leaves)


@dataclass(frozen=True)
class Parts:
    """``products`` samples the rest: the remainder, or all of ``H`` if there are no ``squares``."""

    squares: GaussNewtonProbes | None
    products: Callable[[], Tensor] | None


def parts_of(loss: PointLoss, matrix: str, generator: torch.Generator, batch: BatchLoss) -> Parts:
    if matrix == "gauss_newton":
        return Parts(
            GaussNewtonProbes(loss, batch, gauss_newton_roots(loss, batch), generator), None
        )
    if not can_split(loss, batch):
        return Parts(None, partial(hutchinson_probe, batch_hessian(loss, batch), loss.x, generator))
    roots = batch.roots()
    squares = GaussNewtonProbes(loss, batch, roots, generator)
    remainder = RemainderProbes(batch, roots, generator)
    return Parts(squares, remainder.sample if remainder.gradients else None)
