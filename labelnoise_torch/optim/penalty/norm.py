"""``‖Jᵀ c‖²`` for one probe ``c``, as tensors in the graph and the slope in each of them."""

import torch
from torch import Tensor

from ...per_example import rowwise_layers
from ...support.graph import Graph, backward
from .parallel import Parallel


class SquaredNorm:
    """In row-wise layers it is summed over the examples. That has the same mean, less variance,
    and half the cost. All other ``leaves`` share the gradient of the whole batch."""

    def __init__(
        self,
        outputs: Tensor,
        graph: Graph,
        leaves: list[Tensor],
        parallel: Parallel,
        by_example: bool,
    ) -> None:
        self._outputs, self._parallel = outputs, parallel
        used = {id(getattr(node, "variable", None)) for node in graph.inputs}
        self.leaves = [leaf for leaf in leaves if id(leaf) in used]
        trained = set(map(id, self.leaves))
        self._layers = rowwise_layers(graph, len(outputs), trained) if by_example else []
        served = {id(parameter) for layer in self._layers for parameter in layer.parameters}
        self._pooled = [leaf for leaf in self.leaves if id(leaf) not in served]

    def parts(self, probe: Tensor) -> list[Tensor]:
        """What the norm is computed from, with their graph."""
        self._found = self._pulled_back(probe, create_graph=True)
        return [*self._found, *(layer.inputs for layer in self._layers)]

    @torch.no_grad()
    def halved_slopes(self, partner: Tensor | None) -> list[Tensor]:
        """One for each part. With a ``partner``, ``Jᵀ partner`` takes the place of one ``Jᵀ c``."""
        others = self._found if partner is None else self._pulled_back(partner)
        triples = zip(self._layers, self._found, others, strict=False)
        pairs = [layer.halved_slopes(delta, other) for layer, delta, other in triples]
        pooled = (other.detach() for other in others[len(pairs) :])
        return [*(pair[0] for pair in pairs), *pooled, *(pair[1] for pair in pairs)]

    def _pulled_back(self, cotangent: Tensor, create_graph: bool = False) -> list[Tensor]:
        """The gradient at the output of each layer, and then in each pooled parameter."""
        places = [*(layer.output for layer in self._layers), *self._pooled]
        with self._parallel.extra_pass():
            found = backward([self._outputs], places, [cotangent.to(self._outputs)], create_graph)
        with torch.set_grad_enabled(create_graph):
            # A custom backward may give a parameter nothing.
            return [cotangent.new_zeros(()) if u is None else u.to_dense() for u in found]
