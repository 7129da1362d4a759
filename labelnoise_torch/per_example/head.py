"""The last layer's share of ``tr G``, which needs no probes.

For ``z = W h`` it is ``Σₜ ‖hₜ‖² tr(Sₜ Sₜᵀ)`` over the positions, as each has its own term.
"""

import math
from collections.abc import Iterator, Sequence
from contextlib import ExitStack
from dataclasses import dataclass
from functools import partial

import torch
from torch import Tensor
from torch.autograd.graph import GradientEdge

from ..losses import DiagonalRoot, Root, SoftmaxRoot, WideSoftmaxRoot
from ..objective import BatchLoss
from ..support.graph import SELECTING, Graph, backward, kind, kinds
from ..support.internals import Node, UnreadableError, output_shape
from .operands import Matrix, Operand, squared_norms
from .separation import Separation

_SHIFTING = kinds("Add Sub")
# A temperature, or the cap that some language models put on their logits.
_SCALING = kinds("Mul Div Neg Tanh")


@dataclass(frozen=True)
class Head:
    """A matrix product whose every entry goes into at most one of the outputs, and into no more.

    ``steps`` lead from the outputs down to ``node``, each by one of its inputs.
    """

    node: Node
    steps: dict[Node, int]

    @property
    def is_linear(self) -> bool:
        return not any(kind(step) == "TanhBackward0" for step in self.steps)


def find_head(outputs: Tensor, graph: Graph, products: dict[Node, Matrix]) -> Head | None:
    node, steps = outputs.grad_fn, {}
    while node not in products:
        if node is None or graph.uses[node] != 1:
            return None
        slots = [slot for slot, child in enumerate(graph.inputs[node]) if child is not None]
        if kind(node) in _SHIFTING:
            shape = output_shape(node)
            slots = [slot for slot in slots if output_shape(*node.next_functions[slot]) == shape]
        elif kind(node) in _SCALING:
            # A divisor, or something that is broadcast, is not merely scaled.
            is_scaled = slots == [0] or (slots == [1] and kind(node).startswith("Mul"))
            if not is_scaled or output_shape(*node.next_functions[slots[0]]) != output_shape(node):
                return None
        elif kind(node) not in SELECTING:
            return None
        if len(slots) != 1:
            return None
        steps[node], node = slots[0], graph.inputs[node][slots[0]]
    return Head(node, steps) if graph.uses[node] == 1 else None


def matrix_products(separation: Separation) -> dict[Node, Matrix]:
    return {each.node: each for each in separation.all_operands if isinstance(each, Matrix)}


def exact_norms(
    batch: BatchLoss, roots: Sequence[Root], separation: Separation
) -> Iterator[tuple[int, Operand, Tensor]]:
    """For each operand of a last layer: its parameter's place, and each example's share."""
    uses = [*separation.direct.items()]
    uses += [(place, use) for place, own in separation.tied.items() for use in own]
    products = matrix_products(separation)
    for outputs, root in zip(batch.outputs, roots, strict=True):
        try:
            head = find_head(outputs, batch.output_graph, products)
        except UnreadableError:
            continue
        if head is None or (variances := _row_variances(head, outputs, root)) is None:
            continue
        product = products[head.node]
        by_example = product.layout.arrange(variances)
        for place, use in uses:
            if use is product:
                lengths = product.layout.arrange(squared_norms(product.inputs.detach()))
                yield place, use, (by_example * lengths).sum(1)
            elif use.node is head.node and math.prod(use.shape) == product.fan_out:
                yield place, use, by_example.sum(1)  # the bias


def _row_variances(head: Head, outputs: Tensor, root: Root) -> Tensor | None:
    """The mean squared length of each row of the gradient at the head, if no two are correlated."""
    if isinstance(root, DiagonalRoot):
        return squared_norms(_pulled_back(head, outputs, root.apply(torch.ones_like(outputs))))
    if isinstance(root, SoftmaxRoot | WideSoftmaxRoot) and _has_terms_in_rows(head, outputs):
        return squared_norms(_pulled_back(head, outputs, root.deviations()))
    return None


def _pulled_back(head: Head, outputs: Tensor, cotangent: Tensor) -> Tensor:
    (found,) = backward([outputs], [GradientEdge(head.node, 0)], [cotangent])
    assert found is not None
    return found.reshape(len(found), -1)


def _has_terms_in_rows(head: Head, outputs: Tensor) -> bool:
    """Whether all classes of a term come from one row, which is seen by numbering the terms."""
    terms = outputs.shape[:-1]
    if terms.numel() * torch.finfo(outputs.dtype).eps >= 1:
        return False
    numbers = torch.arange(1, terms.numel() + 1, dtype=outputs.dtype, device=outputs.device)
    with ExitStack() as stack:
        for step, slot in head.steps.items():
            if kind(step) not in SELECTING:
                stack.enter_context(step.register_hook(partial(_passed_on, slot)))
        rows = _pulled_back(head, outputs, numbers.view(*terms, 1).expand_as(outputs))
    # Each term has to fill the start of one row. A padded vocabulary leaves the rest unused.
    classes = rows[:, : outputs.shape[-1]]
    lowest, highest = classes.amin(1), classes.amax(1)
    is_whole = classes.shape[1] == outputs.shape[-1]
    return is_whole and bool((lowest == highest).all() & (highest.count_nonzero() == len(numbers)))


def _passed_on(slot: int, own: tuple, incoming: tuple) -> tuple:
    return *own[:slot], incoming[0], *own[slot + 1 :]
