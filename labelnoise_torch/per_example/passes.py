"""Backward passes that keep the examples' gradients apart, for sums of their squares."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from typing import Generic, TypeVar

import torch
from torch import Tensor
from torch.autograd.graph import GradientEdge

from ..losses import Root
from ..objective import BatchLoss, CheckCache
from ..support.graph import backward
from .directions import Directions
from .operands import Layout
from .separation import Deltas, separate

T = TypeVar("T")


class ExamplePasses(ABC, Generic[T]):
    """Some square of ``Jᵢᵀ Sᵢ εᵢ``, for every example ``i`` in one pass.

    Its mean over ±1 vectors ``ε`` equals its sum over the basis vectors.
    """

    _concentrates = True  # whether any root of the same Hessian will do

    def __init__(
        self,
        batch: BatchLoss,
        roots: Sequence[Root],
        checks: CheckCache,
        generator: torch.Generator,
    ) -> None:
        self._outputs, self._leaves = batch.outputs, batch.leaves
        roots = [root.concentrated() for root in roots] if self._concentrates else roots
        self.directions = Directions(roots, self._leaves[0], generator)
        self.separation, deltas = separate(
            batch, self.directions.random(), checks.rules, generator, checks.separations
        )
        self._spare_deltas = None if self.separation.pooled else deltas
        self._nodes = self.separation.nodes
        # Pooled parameters tie the examples' estimates together, so they count as one.
        self.layout = Layout(1) if self.separation.pooled else self.separation.layout
        self.quick_backward: Callable[..., list[Tensor | None]] = backward  # without a graph

    @abstractmethod
    def _squared(self, deltas: Deltas, pooled: dict[int, Tensor]) -> T:
        """From the gradients at the sites, and the dense ones of the pooled parameters."""

    def sample(self, without: Tensor | None = None) -> T:
        """One probe of all directions but those that are left out."""
        deltas, self._spare_deltas = self._spare_deltas, None
        if not deltas or without is not None:
            return self._pass(self.directions.random(without))
        with torch.no_grad():
            return self._squared(deltas, {})

    def enumerated(self, chosen: Tensor | None = None, create_graph: bool = False) -> Iterator[T]:
        """One result for each chosen direction. All of them add up to the exact value."""
        self._spare_deltas = None
        for column in (self.directions.by_example(self.layout) if chosen is None else chosen).T:
            yield self._pass(self.directions.single(column), create_graph)

    def _pass(self, cotangents: list[Tensor], create_graph: bool = False) -> T:
        places = self.separation.pooled
        edges = [GradientEdge(node, 0) for node in self._nodes]
        run = partial(backward, create_graph=True) if create_graph else self.quick_backward
        found = run(self._outputs, [*edges, *(self._leaves[place] for place in places)], cotangents)
        with torch.set_grad_enabled(create_graph):
            pairs = zip(places, found[len(edges) :], strict=True)
            pooled = {place: each.to_dense() for place, each in pairs if each is not None}
            return self._squared(dict(zip(self._nodes, found, strict=False)), pooled)
