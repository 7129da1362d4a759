"""Take the main directions of each hard example exactly, and probe only the rest.

This is Hutch++ for each example on its own. Vectors are in the space of the signs that make up a
probe, with one row for each copy, so a pass treats as many directions as an example has copies.
"""

import math
from collections.abc import Sequence

import torch
from torch import Tensor
from tqdm import tqdm

from ...per_example import Signs
from ...support.graph import backward, filled
from ...support.randomness import signs
from .remainder import RemainderProbes
from .tally import Tally

# An example with fewer directions than this would gain too little for the work of projecting.
_FEWEST_DIRECTIONS = 8


class _Deflation:
    """``images`` holds, for each of some passes, ``M v`` for each copy's random ``v``."""

    def __init__(self, images: Sequence[Tensor], copies: Tensor) -> None:
        self._passes, self._like = len(images), images[0].new_zeros(())
        self.shape = images[0].shape
        self._bases: list[tuple[slice, Tensor]] = []
        start = 0
        for count in copies[copies > 0].tolist():
            rows, start = slice(start, start + count), start + count
            if _FEWEST_DIRECTIONS <= count * len(images) <= self.shape[1]:
                sketch = torch.cat([each[rows] for each in images])
                self._bases.append((rows, torch.linalg.qr(sketch.T).Q.T))

    def directions(self, number: int) -> Tensor:
        """For one of the passes that add up to the exact part. Each copy counts for one over the
        number of copies, which the length makes up for."""
        vectors = self._like.new_zeros(self.shape)
        for rows, basis in self._bases:
            vectors[rows] = basis.chunk(self._passes)[number] * (rows.stop - rows.start) ** 0.5
        return vectors

    def project(self, vectors: Tensor) -> None:
        """Take those directions out, in place."""
        for rows, basis in self._bases:
            vectors[rows].addmm_(vectors[rows] @ basis.T, basis, alpha=-1)


class HardProbes(RemainderProbes):
    """On a batch of copies, in which those of one example are neighbours."""

    _deflation: _Deflation | None = None

    def deflate(self, copies: Tensor, passes: int, tally: Tally, bar: tqdm) -> None:
        """Spend ``passes`` to find the directions, and as many to measure them."""
        if self.inlets.columns == 1 or copies.max() * passes < _FEWEST_DIRECTIONS:
            return
        self._deflation = deflation = _Deflation([self._image() for _ in range(passes)], copies)
        for number in range(passes):
            tally.know(self.full_pass(_dealt_out(deflation.directions(number)))[0])
        tally.void_samples()
        tally.set_up_passes, tally.passes, tally.expected = tally.passes + 2 * passes, 0, None
        self._spreads.clear()
        bar.update(2 * passes)

    def _image(self) -> Tensor:
        """``M v``, carried back to the signs from which ``v`` was made."""
        drawn, source = list[Tensor](), super()._signs()

        def watched(shape: Sequence[int]) -> Tensor:
            drawn.append(source(shape).requires_grad_())
            return drawn[-1]

        probe = self.inlets.draw(watched)
        pairs = zip(self.inlets.gradients, self._images(probe), strict=True)
        images = filled([image for g, image in pairs if g is not None], probe.cotangents)
        found = filled(backward(probe.cotangents, drawn, images), drawn)
        return torch.cat([each.flatten(1) for each in found], 1)

    def _signs(self) -> Signs:
        if self._deflation is None:
            return super()._signs()
        vectors = signs(self._deflation.shape, self._like, self._generator)
        self._deflation.project(vectors)
        return _dealt_out(vectors)


def _dealt_out(vectors: Tensor) -> Signs:
    """A source that hands out these columns, from left to right."""
    start = 0

    def source(shape: Sequence[int]) -> Tensor:
        nonlocal start
        start += (size := math.prod(shape[1:]))
        return vectors[:, start - size : start].reshape(tuple(shape))

    return source
