"""A probe's sample of ``tr G``, without the product with a large vocabulary.

For logits ``z = W h`` under cross-entropy, a change ``t`` of ``h`` gives ``‖Sᵀ W t‖²``: the
variance of ``wₖ · t`` when the class ``k`` is drawn with the model's own probabilities. A few draws
of the class estimate that without bias, and read only their own rows of ``W``.
"""

import math
from collections.abc import Collection
from functools import cached_property

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.autograd.graph import GradientEdge

from ..losses import Root, WideSoftmaxRoot
from ..per_example import Signs, chunks, falling_back
from ..support.graph import kind, kinds
from ..support.internals import Node, output_shape, saved

# With so many draws for each position, they add about a tenth to the variance of a probe.
_DRAWS = 96
_FEWEST_CLASSES = 32 * _DRAWS  # for a product with all to be the slower
_KEEPING_ORDER = kinds("View UnsafeView ReshapeAlias Alias ToCopy Clone")
_INPUT_SLOT = {"MmBackward0": 0, "AddmmBackward0": 1}
_BITS = 24  # of a uniform number in float32


class SampledHead:
    """``input`` is the place of ``h`` in the graph, and ``rows`` has those of ``W``."""

    def __init__(self, input: GradientEdge, rows: Tensor, root: WideSoftmaxRoot) -> None:
        self.input, self._rows, self._root = input, rows, root

    @cached_property
    def _totals(self) -> Tensor:
        return self._root.weights.reshape(-1, len(self._rows)).cumsum_(1)

    @classmethod
    def of(cls, outputs: Tensor, root: Root, probed: Collection[Node]) -> "SampledHead | None":
        """If the ``outputs`` are those of one matrix product, in their order. It must not be among
        the ``probed`` nodes, whose own change would be missed."""
        if not isinstance(root, WideSoftmaxRoot) or outputs.shape[-1] < _FEWEST_CLASSES:
            return None
        with falling_back():
            node = outputs.grad_fn
            while kind(node) in _KEEPING_ORDER:
                node = node.next_functions[0][0]  # type: ignore[union-attr]
            shape = math.prod(outputs.shape[:-1]), outputs.shape[-1]
            if (slot := _INPUT_SLOT.get(kind(node))) is None or output_shape(node) != shape:
                return None
            below, number = node.next_functions[slot]  # type: ignore[union-attr]
            if below is not None and node not in probed and (not slot or saved(node, "alpha") == 1):
                return cls(GradientEdge(below, number), saved(node, "mat2").detach().T, root)
        return None

    def squares(self, change: Tensor, signs: Signs) -> Tensor:
        """An estimate of ``‖Sᵀ W t‖²`` for each row ``t`` of the ``change`` of ``h``."""
        masses = self._totals[:, -1:]
        places = torch.exp2(-torch.arange(2, _BITS + 2, device=change.device)).to(change)
        uniform = signs((len(change), _DRAWS, _BITS)) @ places + 0.5
        drawn = torch.searchsorted(self._totals, uniform * masses).clamp_max_(len(self._rows) - 1)
        parts = chunks(len(change), _DRAWS * change.shape[1], change.device)
        logits = [change[part, None] @ F.embedding(drawn[part], self._rows).mT for part in parts]
        return torch.cat(logits)[:, 0].var(1) * masses[:, 0]
