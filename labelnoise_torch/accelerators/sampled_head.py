"""The Gauss-Newton part of a shared probe, without the product with a large vocabulary.

For logits ``z = W h`` under cross-entropy, a change ``t`` of ``h`` gives ``‖Sᵀ W t‖²``: the
variance of ``wₖ · t`` when the class ``k`` is drawn with the model's own probabilities. Likewise
``Wᵀ S Sᵀ W t`` is the covariance of ``wₖ`` with ``wₖ · t``. A few draws of the class estimate both
without bias, and read only their own rows of ``W``.
"""

import math
from collections.abc import Collection, Iterator
from contextlib import contextmanager
from functools import cached_property
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.autograd.graph import GradientEdge

from ..losses import Root, WideSoftmaxRoot
from ..per_example import Signs, chunks, falling_back
from ..support.failures import our_code
from ..support.graph import Graph, kind, kinds
from ..support.internals import output_shape, saved

# With so many draws for each position, they add about a tenth to the variance of a probe.
_DRAWS = 96
_FEWEST_CLASSES = 32 * _DRAWS  # for a product with all to be the slower
_KEEPING_ORDER = kinds("View UnsafeView ReshapeAlias Alias ToCopy Clone")
_INPUT_SLOT = {"MmBackward0": 0, "AddmmBackward0": 1}
_BITS = 24  # of a uniform number in float32


class _GradientAtInput(torch.autograd.Function):
    """The gradient at ``h``. Its derivative is the change of ``h``, which is put in a list.

    No graph holds ``h`` as a tensor, so a hook has to hand the answer in. Taking the ``outputs`` as
    an input makes that hook wait for this.
    """

    @staticmethod
    def forward(ctx: Any, outputs: Tensor, known: tuple[Tensor, list[Tensor]]) -> Tensor:
        gradient, ctx.changes = known
        return gradient.detach()

    @staticmethod
    def backward(ctx: Any, change: Tensor) -> tuple[None, None]:
        ctx.changes.append(change)
        return None, None


class SampledHead:
    """``input`` is the place of ``h`` in the graph, and ``rows`` has those of ``W``."""

    def __init__(self, input: GradientEdge, rows: Tensor, root: WideSoftmaxRoot) -> None:
        self.input, self._rows, self._root = input, rows, root
        self._changes: list[Tensor] = []

    @cached_property
    def _totals(self) -> Tensor:
        return self._root.weights.reshape(-1, len(self._rows)).cumsum_(1)

    @classmethod
    def of(
        cls, graph: Graph, outputs: Tensor, root: Root, probed: Collection[int]
    ) -> "SampledHead | None":
        """If the ``outputs`` are those of one matrix product, in their order, which the ``probed``
        parameters reach through a reshaped input alone."""
        if not isinstance(root, WideSoftmaxRoot) or outputs.shape[-1] < _FEWEST_CLASSES:
            return None
        with falling_back():
            node: Any = outputs.grad_fn
            while kind(node) in _KEEPING_ORDER:
                node = node.next_functions[0][0]
            shape = math.prod(outputs.shape[:-1]), outputs.shape[-1]
            if (slot := _INPUT_SLOT.get(kind(node))) is None or output_shape(node) != shape:
                return None
            others, mask = [*graph.inputs[node]], sum(1 << place for place in probed)
            below = others.pop(slot)
            if below is None or kind(below) not in _KEEPING_ORDER:
                return None
            if any(graph.below[each] & mask for each in others) or (
                slot and saved(node, "alpha") != 1
            ):
                return None
            return cls(GradientEdge(below, 0), saved(node, "mat2").detach().T, root)
        return None

    def following_the_input(self, outputs: Tensor, gradient: Tensor) -> Tensor:
        """The ``gradient`` at ``h``, such that a second pass can be ``answering``."""
        return _GradientAtInput.apply(outputs, (gradient, self._changes))

    @contextmanager
    def answering(self, classes: Tensor) -> Iterator[None]:
        """Around a full second pass that also starts at ``input``, with zeros. It then gets an
        estimate of ``Wᵀ S Sᵀ W t`` there."""

        @our_code
        def hand_in(gradients: tuple[Tensor, ...]) -> tuple[Tensor, ...] | None:
            if not self._changes:
                return None
            change = self._changes.pop()
            pieces = [(z - z.mean(2, True)) @ rows for rows, z in self._logits(change, classes)]
            image = torch.cat(pieces)[:, 0] * (self._totals[:, -1:] / (_DRAWS - 1))
            return (gradients[0] + image,)

        with self.input.node.register_prehook(hand_in):
            yield

    def squares(self, change: Tensor, classes: Tensor) -> Tensor:
        """An estimate of ``‖Sᵀ W t‖²`` for each row ``t`` of the ``change`` of ``h``."""
        logits = torch.cat([logits for _, logits in self._logits(change, classes)])
        return logits[:, 0].var(1) * self._totals[:, -1]

    def classes(self, signs: Signs) -> Tensor:
        """Some draws for each position, which serve one probe."""
        bits = signs((len(self._totals), _DRAWS, _BITS))
        places = torch.exp2(-torch.arange(2, _BITS + 2, device=bits.device)).to(bits)
        drawn = torch.searchsorted(self._totals, (bits @ places + 0.5) * self._totals[:, -1:])
        return drawn.clamp_max_(len(self._rows) - 1)

    def _logits(self, change: Tensor, classes: Tensor) -> Iterator[tuple[Tensor, Tensor]]:
        """For some positions at a time: the rows of ``W`` of their ``classes``, and the changes of
        those logits, of shapes ``(positions, draws, width)`` and ``(positions, 1, draws)``."""
        for part in chunks(len(change), _DRAWS * change.shape[1], change.device):
            rows = F.embedding(classes[part], self._rows)
            yield rows, change[part, None] @ rows.mT
