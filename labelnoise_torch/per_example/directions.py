"""The directions in output space over which ``tr G`` sums, and which of them to enumerate.

Of a thousand classes, a few hold most of an example's curvature. Those are taken one at a time,
and probes are left with the light remainder.
"""

from collections.abc import Sequence

import torch
from torch import Tensor

from ..losses import Root, SoftmaxRoot, WideSoftmaxRoot
from ..support.randomness import signs
from .operands import Layout

_FEWEST_PROBES = 4  # for the directions that are left, so that their variance can be judged
# Enumerating more discards the probes so far, so it has to promise this share of their variance.
_WORTHWHILE = 0.7
# An example with several terms and more directions than this has no few that hold most of them.
_MOST_TO_SORT = 256


def for_sampling(roots: Sequence[Root], examples: int) -> list[Root]:
    """Roots of the same Hessians that are quicker to probe, where enumerating would not pay."""

    def is_large(root: Root) -> bool:
        has_several_terms = root.shape[:-1].numel() > examples
        return has_several_terms and root.shape.numel() > _MOST_TO_SORT * examples

    return [r.wide() if isinstance(r, SoftmaxRoot) and is_large(r) else r for r in roots]


class Directions:
    """The columns of some roots, numbered in one run. Sets of them have a row for each example."""

    def __init__(self, roots: Sequence[Root], like: Tensor, generator: torch.Generator) -> None:
        self._roots = roots
        self._sizes = [root.shape.numel() for root in roots]
        self.is_wide = any(isinstance(root, WideSoftmaxRoot) for root in roots)
        self._like, self._generator = like, generator

    def _cotangents(self, vector: Tensor) -> list[Tensor]:
        pieces = zip(self._roots, vector.split(self._sizes), strict=True)
        return [root.apply(piece.view(root.shape)) for root, piece in pieces]

    def random(self, without: Tensor | None = None) -> list[Tensor]:
        """Cotangents for the outputs: a sum of the directions, each with a random sign."""
        vector = signs((sum(self._sizes),), self._like, self._generator)
        if without is not None:
            vector[without] = 0
        return self._cotangents(vector)

    def single(self, chosen: Tensor) -> list[Tensor]:
        """Cotangents for one direction of each example."""
        return self._cotangents(self._like.new_zeros(sum(self._sizes)).index_fill_(0, chosen, 1))

    def by_example(self, layout: Layout) -> Tensor:
        numbers = torch.arange(sum(self._sizes), device=self._like.device)
        if layout.examples == 1:
            return numbers[None]
        pieces = zip(self._roots, numbers.split(self._sizes), strict=True)
        return torch.cat([layout.arrange(n.view(root.shape)).flatten(1) for root, n in pieces], 1)

    def left(self, layout: Layout, known: Tensor | None) -> int:
        return sum(self._sizes) // layout.examples - (0 if known is None else known.shape[1])

    def worth_enumerating(
        self, layout: Layout, known: Tensor | None, probes: int, passes: int
    ) -> Tensor | None:
        """The directions to add to the ``known``, with ``probes`` drawn and ``passes`` to spend."""
        left = self.left(layout, known)
        most = left if left <= passes else passes - _FEWEST_PROBES
        if most < 1 or (most < left and self.is_wide):
            return None
        numbers = self.by_example(layout)
        weights = torch.cat([root.weights.reshape(-1) for root in self._roots])
        if known is not None:
            weights[known] = -1
        weights = weights[numbers]
        heaviest, places = weights.topk(most)
        if most < left:
            # An example's probes scatter in proportion to the weight that is left to them.
            total = weights.clamp_min_(0).sum(1, keepdim=True).cpu().double()
            rest = (total - heaviest.cpu().double().cumsum(1)).square().sum(0)
            lowest, place = (rest / (passes - torch.arange(1, most + 1, device="cpu"))).min(0)
            if lowest >= _WORTHWHILE * total.square().sum() / (probes + passes):
                return None
            places = places[:, : int(place) + 1]
        return numbers.gather(1, places)
