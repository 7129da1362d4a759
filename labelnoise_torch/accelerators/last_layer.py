"""The last layer's share of the trace, in closed form.

For outputs ``z = W h`` with a term of the loss at each position ``t``, the share of ``W`` in
``tr G`` is ``Σₜ ‖hₜ‖² tr(Sₜ Sₜᵀ)``, where ``Sₜ Sₜᵀ`` is the Hessian of that term in ``zₜ``. Under
cross-entropy the last factor is ``1 − ‖pₜ‖²``. In a language model this layer holds most of the
trace, so leaving it out of the probes takes away most of their variance.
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
from ..per_example import Matrix, Scale, Separation, Table, Use
from ..support.graph import SELECTING, Graph, backward, kind, kinds
from ..support.internals import Node, UnreadableError, output_shape

_SHIFTING = kinds("Add Sub")
# A temperature, or the cap that some language models put on their logits.
_SCALING = kinds("Mul Div Neg Tanh")

# The nodes from the outputs down to the last layer, each with the slot by which the way goes on.
Steps = dict[Node, int]


def last_layer_norms(
    batch: BatchLoss, roots: Sequence[Root], separation: Separation, scales: Sequence[Scale]
) -> Iterator[tuple[int, Use, Tensor]]:
    """For the weight and the bias of each last layer: the place of the parameter, its use, and
    each example's share of ``tr G``, of shape ``(scales, examples)``."""
    uses = [*separation.direct.items()]
    uses += [(place, use) for place, own in separation.tied.items() for use in own]
    for outputs, root in zip(batch.outputs, roots, strict=True):
        head, steps = _find_head(outputs, batch.output_graph, separation)
        if head is None or (deviations := _deviations(head.node, steps, outputs, root)) is None:
            continue
        for place, use in uses:
            is_bias = use.node is head.node and math.prod(use.shape) == head.fan_out
            if use is head or is_bias:
                rows = (scale.row_norms(place, use, deviations) for scale in scales)
                yield place, use, torch.stack([head.layout.arrange(r).sum(1) for r in rows])


def _find_head(
    outputs: Tensor, graph: Graph, separation: Separation
) -> tuple[Matrix | None, Steps]:
    """The matrix product whose every entry goes into at most one output, and into nothing else."""
    products = {use.node: use for use in separation.uses if isinstance(use, Matrix)}
    node, steps = outputs.grad_fn, Steps()
    while node is not None and graph.uses[node] == 1:
        if node in products:
            return products[node], steps
        try:
            slots = _entrywise_slots(graph, node)
        except UnreadableError:
            break
        if len(slots) != 1:
            break
        steps[node], node = slots[0], graph.inputs[node][slots[0]]
    return None, {}


def _entrywise_slots(graph: Graph, node: Node) -> list[int]:
    """The inputs that this node merely shifts, scales or picks entries of."""
    name = kind(node)
    slots = [slot for slot, child in enumerate(graph.inputs[node]) if child is not None]
    if name in SELECTING:
        return slots
    is_scaled = name in _SCALING and (slots == [0] or (slots == [1] and name.startswith("Mul")))
    if name in _SHIFTING or is_scaled:  # what is broadcast goes into several entries
        shape = output_shape(node)
        return [slot for slot in slots if output_shape(*node.next_functions[slot]) == shape]
    return []


def _deviations(head: Node, steps: Steps, outputs: Tensor, root: Root) -> Tensor | None:
    """That of each entry of the gradient at the head, if no two of its rows are correlated."""
    if isinstance(root, DiagonalRoot):
        return _pulled_back(head, outputs, root.apply(torch.ones_like(outputs)))
    if isinstance(root, SoftmaxRoot | WideSoftmaxRoot) and _has_terms_in_rows(head, steps, outputs):
        return _pulled_back(head, outputs, root.deviations())
    return None


def _pulled_back(head: Node, outputs: Tensor, cotangent: Tensor) -> Tensor:
    (found,) = backward([outputs], [GradientEdge(head, 0)], [cotangent])
    assert found is not None
    return found.reshape(len(found), -1)


def _has_terms_in_rows(head: Node, steps: Steps, outputs: Tensor) -> bool:
    """Whether all classes of a term come from one row of the head. The terms are numbered, and the
    numbers are sent back unscaled."""
    terms = outputs.shape[:-1]
    if terms.numel() * torch.finfo(outputs.dtype).eps >= 1:
        return False
    numbers = torch.arange(1, terms.numel() + 1, dtype=outputs.dtype, device=outputs.device)
    with ExitStack() as stack:
        for step, slot in steps.items():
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


@dataclass(frozen=True)
class TiedHead:
    """A ``table`` that is also the last layer, to be probed with no tensor of the table's size.

    The outputs are linear in that ``product``. So it adds only cross terms with the look-up, to
    which the rows of an example's own tokens alone contribute.
    """

    table: Table
    product: Matrix

    def overlaps(self, delta: Tensor) -> Tensor:
        """For each two positions, twice the gradient at one in the logit of the other's token:
        ``(examples, positions, positions)``. A token that recurs counts once."""
        tokens, places = self.table.tokens, self.table.first_places
        is_first = places.flatten() == torch.arange(places.numel(), device=places.device)
        logits = self.product.deltas(delta.detach())[:, 0]
        picked = logits.gather(2, tokens[:, None].expand(-1, logits.shape[1], -1))
        return picked.mul_(2 * is_first.view_as(tokens)[:, None])

    def cotangent(self, overlaps: Tensor, probe: Tensor) -> Tensor:
        """What the ``probe`` of the look-up, as a change of the head, sends back to its input."""
        return self.product.layout.restore(overlaps @ probe.reshape(*self.table.tokens.shape, -1))


def tied_heads(batch: BatchLoss, separation: Separation) -> dict[int, TiedHead]:
    """By the place of the table."""
    if not separation.tied:
        return {}
    heads = (_find_head(outputs, batch.output_graph, separation) for outputs in batch.outputs)
    linear = [head for head, steps in heads if "TanhBackward0" not in map(kind, steps)]
    found = {}
    for place, uses in separation.tied.items():
        match uses:
            case [Table() as table, Matrix() as product] if product in linear:
                if product.input.requires_grad:
                    found[place] = TiedHead(table, product)
    return found
