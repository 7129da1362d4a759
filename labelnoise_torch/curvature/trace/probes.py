"""Samples of a part of the trace."""

from abc import ABC, abstractmethod
from collections.abc import Callable

import torch
from torch import Tensor
from tqdm import tqdm

from ...linalg.hutchinson import hutchinson_probe
from ...linalg.vectors import Product, sums_by_piece
from ...objective import PointLoss
from ...per_example import ExampleNorms
from .tally import Tally

_PROBES_AT_ONCE = 8  # so that a GPU is not made to wait after each


class Probes(ABC):
    """Samples of one part. Each has a row for each parameter, and independent columns."""

    @abstractmethod
    def top_up(self, tally: Tally, passes: int, bar: tqdm) -> None:
        """Add to the tally until it has had this many passes, or is exact."""


def draw(sample: Callable[[], Tensor], tally: Tally, passes: int, bar: tqdm) -> None:
    while (count := min(passes - tally.passes, _PROBES_AT_ONCE)) > 0:
        tally.add([sample() for _ in range(count)])
        bar.update(count)


class WholeProbes(Probes):
    """Plain Hutchinson: ``v ∘ Hv``, summed for each parameter."""

    def __init__(self, loss: PointLoss, product: Product, generator: torch.Generator) -> None:
        self._product, self._generator = product, generator
        self._x, self._sizes = loss.x, loss.state.sizes

    def top_up(self, tally: Tally, passes: int, bar: tqdm) -> None:
        draw(self._sample, tally, passes, bar)

    def _sample(self) -> Tensor:
        diagonal = hutchinson_probe(self._product, self._x, self._generator)
        return sums_by_piece(diagonal, self._sizes)[:, None]


class NormProbes(Probes):
    """``tr G``: the heaviest directions in output space one by one, and probes for the rest."""

    def __init__(self, norms: ExampleNorms) -> None:
        self._norms = norms

    def top_up(self, tally: Tally, passes: int, bar: tqdm) -> None:
        if not tally.passes and not tally.is_exact:
            tally.know(self._norms.known)
            tally.is_exact = self._norms.is_all_known
        if not tally.is_exact:
            self._enumerate_heaviest(tally, passes, bar)
        if not tally.is_exact:
            draw(lambda: self._norms.sample(tally.enumerated), tally, passes, bar)

    def _enumerate_heaviest(self, tally: Tally, passes: int, bar: tqdm) -> None:
        directions, layout = self._norms.directions, self._norms.layout
        more = directions.worth_enumerating(
            layout, tally.enumerated, tally.count, passes - tally.passes
        )
        if more is not None:
            total = torch.zeros((), device="cpu")
            for result in self._norms.enumerated(more):
                total = total + result
                bar.update()
            tally.enumerate(more, total)
        tally.is_exact = not directions.left(layout, tally.enumerated)
