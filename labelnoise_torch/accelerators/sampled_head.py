"""The Gauss-Newton part of a shared probe, without the product with a large vocabulary.

For logits ``z = W h`` under cross-entropy, a change ``t`` of ``h`` gives ``‖Sᵀ W t‖²``: the
variance of ``wₖ · t`` when the class ``k`` is drawn with the model's own probabilities. Likewise
``Wᵀ S Sᵀ W t`` is the covariance of ``wₖ`` with ``wₖ · t``. A few draws of the class estimate both
without bias, and read only their own rows of ``W``.

A sure model would draw nothing but its likeliest class. So the draws are among the others, whose
mass is ``q``. With ``d`` for the change of their logit less that of the likeliest, the variance is

    q (Var d + (1 − q) (E d)²)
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
from ..per_example import Signs, chunks, dots, falling_back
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
    def _law(self) -> tuple[Tensor, Tensor, Tensor]:
        """For each position: the likeliest class, its mass, and the running total of the others."""
        weights = self._root.weights.reshape(-1, len(self._rows))
        masses, likeliest = weights.max(1, keepdim=True)
        return likeliest, masses, weights.scatter_(1, likeliest, 0).cumsum_(1)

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
            is_scaled = slot and saved(node, "alpha") != 1
            if is_scaled or any(graph.below[each] & mask for each in others):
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
            terms = self._terms(self._changes.pop(), classes)
            return (gradients[0] + torch.cat([factors @ rows for rows, _, factors in terms])[:, 0],)

        with self.input.node.register_prehook(hand_in):
            yield

    def squares(self, change: Tensor, classes: Tensor) -> Tensor:
        """An estimate of ``‖Sᵀ W t‖²`` for each row ``t`` of the ``change`` of ``h``."""
        return torch.cat([dots(z, factors) for _, z, factors in self._terms(change, classes)])

    def classes(self, signs: Signs) -> Tensor:
        """For each position of one probe: the likeliest, and then some draws."""
        likeliest, _, totals = self._law
        bits = signs((len(totals), _DRAWS, _BITS))
        places = torch.exp2(-torch.arange(2, _BITS + 2, device=bits.device)).to(bits)
        drawn = torch.searchsorted(totals, (bits @ places + 0.5) * totals[:, -1:])
        return torch.cat([likeliest, drawn.clamp_max_(len(self._rows) - 1)], 1)

    def _terms(self, change: Tensor, classes: Tensor) -> Iterator[tuple[Tensor, Tensor, Tensor]]:
        """For some positions at a time: the rows of ``W`` of their ``classes``, the changes of
        those logits, and the factor of each in the estimates. The last two are ``(positions, 1,
        classes)``."""
        _, masses, totals = self._law
        others = totals[:, None, -1:]
        sureness = (masses[:, None] / (masses[:, None] + others)).nan_to_num()
        for part in chunks(len(change), _DRAWS * change.shape[1], change.device):
            rows, sure = F.embedding(classes[part], self._rows), sureness[part]
            logits = change[part, None] @ rows.mT
            mean = logits[..., 1:].mean(2, keepdim=True)
            gap = sure * (mean - logits[..., :1])
            # The square of a mean of the draws is too large by their variance over their number.
            drawn = (logits[..., 1:] - mean) * ((1 - sure / _DRAWS) / (_DRAWS - 1)) + gap / _DRAWS
            yield rows, logits, torch.cat([-gap, drawn], 2) * others[part]
