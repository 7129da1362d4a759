"""Take the main directions of a probed matrix exactly, and leave only the rest to the probes.

A probe is a vector ``z`` of signs, and a sample is ``zᵀMz``. For orthonormal directions ``Q``,

    tr M = Σ qᵀMq + E yᵀMy        y = z − Q Qᵀz

whatever ``Q`` is, and the samples scatter least if it holds the main eigenvectors. That is Hutch++
(Meyer, Musco, Musco and Woodruff). Here the directions come from Lanczos' method: the pass that
measures one also gives ``Mq``, from which the next is made. Each column has directions of its own.
"""

from collections.abc import Sequence
from dataclasses import dataclass

import torch
from torch import Tensor
from tqdm import tqdm

from ..per_example import Probe, Signs, dealt_out, dots, squared_norms
from ..support.graph import backward, filled
from ..support.rounding import SAME_DERIVATIVE, SAME_VALUE, epsilon
from .quick_probes import QuickSites

_STEP_COST = 2.5  # of measuring one more direction, in probes
_FEWEST_PROBES = 6  # that follow, however little seems to be left
_FIRST_GAIN = 0.3  # the share of a probe's variance that the first direction is hoped to take
_MOST_NUMBERS = 2**25  # in all the directions: 128 MiB
# What is left of a product once the known directions are out, below this share, may be rounding.
_LEAST_REST = 10 * SAME_DERIVATIVE


@dataclass
class _Directions:
    """Of the examples that have the same number of copies. ``rows`` has the columns of each, of
    shape ``(examples, copies)``, and ``basis`` is ``(examples, directions, signs)``."""

    rows: Tensor
    basis: Tensor

    def rest_of(self, vectors: Tensor) -> Tensor:
        return vectors.baddbmm_(vectors @ self.basis.mT, self.basis, alpha=-1)

    def extend(self, images: Tensor) -> Tensor:
        """By what is new in these ``images``. Returns as many vectors, each of length 1 or 0."""
        vectors = images[self.rows]
        floors = _LEAST_REST**2 * squared_norms(vectors).cpu().double()[:, None]
        for floor in (floors, 0.25):  # the second turn removes the rounding of the first
            vectors = self.rest_of(vectors)
            squares, axes = torch.linalg.eigh((vectors @ vectors.mT).cpu().double().nan_to_num())
            factors = torch.where(squares > floor, squares.rsqrt(), 0.0)
            vectors = (axes * factors[:, None]).mT.to(vectors) @ vectors
        self.basis = torch.cat([self.basis, vectors], 1)
        return vectors


class DeflatingSites(QuickSites):
    """A matrix of signs has a row for each column of the samples.

    What is left may lie in a few directions, which some probes can miss. So a probe is taken to
    have a ``least_variance``: at least that of the last direction that was measured.
    """

    least_variance = 0.0
    _groups: Sequence[_Directions] = ()

    @property
    def can_deflate(self) -> bool:
        """In half precision no directions would be orthogonal."""
        return bool(self.edges) and self.is_linear and epsilon(self.known) < SAME_VALUE

    def deflate(self, copies: Tensor, allowed: float, most: int, signs: Signs, bar: tqdm) -> int:
        """Move directions from the probes to what is ``known``, as long as that saves probes, and
        return the passes that it took. ``allowed`` is the variance that their mean may have.

        Each number in ``copies`` is that of a run of columns that hold one example. Those share
        their directions, so a pass measures one in each.
        """
        if copies.sum() != self.columns:
            return 0
        images, passes = self._product(self._without_directions(signs))[1], 1
        gain = _FIRST_GAIN * 2 * images.square().sum().item()
        groups = self._groups or _grouped(copies, images)
        room = _MOST_NUMBERS - sum(group.basis.numel() for group in groups)
        while gain > _STEP_COST * allowed and passes < most and passes * images.numel() <= room:
            self._groups, vectors = groups, torch.empty_like(images)
            for group in groups:
                # A copy counts for one over the number of copies, which the length makes up for.
                vectors[group.rows] = group.extend(images).mul_(group.rows.shape[1] ** 0.5)
            shares, images = self._product(dealt_out(vectors))
            self.known, passes = self.known + shares, passes + 1
            bar.update()
            # The variance that a probe has lost: twice the squares in these rows and columns of M.
            inside = dots(vectors, images).square() / squared_norms(vectors)
            outside = sum(group.rest_of(images[group.rows]).square().sum() for group in groups)
            gain = (2 * inside.nansum() + 4 * outside).item()
            self.least_variance = max(gain, _FEWEST_PROBES * allowed)
        return passes

    def draw(self, signs: Signs, keeps_pieces: bool = True) -> Probe:
        return super().draw(self._without_directions(signs), keeps_pieces)

    def _without_directions(self, signs: Signs) -> Signs:
        if not self._groups:
            return signs
        vectors = signs((self.columns, self._groups[0].basis.shape[2]))
        for group in self._groups:
            vectors[group.rows] = group.rest_of(vectors[group.rows])
        return dealt_out(vectors)

    def _product(self, signs: Signs) -> tuple[Tensor, Tensor]:
        """The sample for these ``signs``, and its image carried back to them."""
        drawn: list[Tensor] = []

        def watched(shape: Sequence[int]) -> Tensor:
            drawn.append(signs(shape).detach().requires_grad_())
            return drawn[-1]

        with torch.enable_grad():
            probe = super().draw(watched)
        with torch.no_grad():
            images = self.images(probe)
            shares = self.shares(probe, images)
        reached = [image for g, image in zip(self.gradients, images, strict=True) if g is not None]
        found = filled(backward(probe.cotangents, drawn, filled(reached, probe.cotangents)), drawn)
        return shares, torch.cat([each.reshape(self.columns, -1) for each in found], 1)


def _grouped(copies: Tensor, like: Tensor) -> list[_Directions]:
    counts = copies.repeat_interleave(copies)
    rows = [(counts == count).nonzero().view(-1, count) for count in counts.unique().tolist()]
    return [
        _Directions(own.to(like.device), like.new_empty(len(own), 0, like.shape[1])) for own in rows
    ]
