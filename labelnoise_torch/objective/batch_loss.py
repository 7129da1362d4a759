"""One batch's loss, and how it is made of known losses."""

import math
from collections.abc import Callable, Collection
from functools import cached_property
from typing import Any

import torch
from torch import Tensor
from torch.autograd.graph import GradientEdge

from ..losses import LossCall, Root
from ..support.graph import Graph, backward, flattened, kind
from ..support.internals import Node, UnreadableError, output_shape, saved
from .batches import batch_size

_MEAN = 1  # torch's number for reduction="mean"


def _is_mean(node: Node) -> bool:
    """Some losses, such as Huber's, take their mean inside one operation."""
    is_fused = "LossBackward" in kind(node)
    return saved(node, "reduction") == _MEAN if is_fused else kind(node).startswith("MeanBackward")


class BatchLoss:
    """The ``value`` of the loss on batch number ``index``, with its graph down to the ``leaves``.

    ``calls`` are the known losses that it called. Without ``weigh``, training skips the batch.
    """

    stops_gradients = has_batch_statistics = has_jumps = False
    own_noises: Collection[str] = ()  # the layers that would add noise to training
    awaits_average = False  # over its labels, which is left out while the weights are sought
    find_mean: Callable[[], Tensor] | None = None  # where the value is a constant away from it

    def __init__(
        self,
        value: Tensor,
        calls: list[LossCall],
        leaves: list[Tensor],
        batch: Any,
        index: int,
        weigh: Callable[["BatchLoss"], float] | None,
    ) -> None:
        self.value, self.calls, self.leaves = value, calls, leaves
        self.batch, self.index, self._weigh = batch, index, weigh
        self.is_skipped = weigh is None

    @cached_property
    def weight(self) -> float:
        """Its weight in the mean over the data."""
        return 0.0 if self._weigh is None else self._weigh(self)

    def mean_value(self) -> Tensor:
        return (self.value if self.find_mean is None else self.find_mean()).detach()

    def gradient(self) -> Tensor:
        if "CheckpointFunctionBackward" not in self.graph.kinds:
            return flattened(backward([self.value], self.leaves), self.leaves)
        # Reentrant checkpointing hides its parameters from the graph, and works only this way.
        for leaf in self.leaves:
            leaf.grad = None
        self.value.backward(retain_graph=True)
        return flattened([leaf.grad for leaf in self.leaves], self.leaves)

    @cached_property
    def graph(self) -> Graph:
        return Graph([self.value.grad_fn], self.leaves)

    @cached_property
    def output_graph(self) -> Graph:
        return Graph([outputs.grad_fn for outputs in self.outputs], self.leaves)

    @property
    def is_one_call(self) -> bool:
        return len(self.calls) == 1 and self.value.grad_fn is self.calls[0].result.node

    @cached_property
    def sensitivities(self) -> list[Tensor | None]:
        """The derivative of the value in the result of each call."""
        if self.is_one_call:
            return [torch.ones_like(self.value)]
        return backward([self.value], [call.result for call in self.calls], create_graph=True)

    @cached_property
    def convex_calls(self) -> list[LossCall]:
        """The calls that the value adds, and does not subtract, with their scales."""
        convex = []
        for call, sensitivity in zip(self.calls, self.sensitivities, strict=True):
            if sensitivity is None or not call.is_intact or not call.input.numel():
                continue
            if not (sensitivity < 0).any() and not call.has_other_inputs:
                call.set_scale(sensitivity.detach())
                convex.append(call)
        return convex

    @property
    def outputs(self) -> list[Tensor]:
        """The model's outputs that go into ``convex_calls``."""
        return [call.outputs for call in self.convex_calls]

    def roots(self) -> list[Root]:
        """For each of the ``outputs``, the root of the value's Hessian in it."""
        return [call.root(call.scale, call.outputs.detach()) for call in self.convex_calls]

    @cached_property
    def has_known_form(self) -> bool:
        """Whether the value depends on the parameters through ``convex_calls`` alone."""
        results = {call.result.node for call in self.convex_calls}
        if not results or not all(call.is_canonical for call in self.convex_calls):
            return False
        if len(results) > 1 and any(node in self.output_graph.inputs for node in results):
            return False
        return not Graph([self.value.grad_fn], self.leaves, stop=results).parameter_at

    @property
    def is_plain_sum(self) -> bool:
        """Whether the value is a fixed weighted sum of ``convex_calls``, and not, say, a root."""
        curved = (s is not None and s.requires_grad for s in self.sensitivities)
        return self.has_known_form and not any(curved)

    @property
    def has_floor(self) -> bool:
        """Whether the least that any outputs would give is known."""
        return self.has_known_form and not any(c.ideal().isnan().any() for c in self.convex_calls)

    def excess(self) -> Tensor:
        """For a plain sum, the value less the least that any outputs would give."""
        return torch.stack([(call.scale * call.excess()).sum() for call in self.convex_calls]).sum()

    def is_one_mean(self) -> bool:
        """Whether the value is the mean that one known loss returned, and nothing else."""
        return self.is_one_call and self.calls[0].reduction == "mean"

    def terms(self) -> float:
        """The count that the value seems to average over. That is certain if ``is_one_mean``."""
        counts = [count for count in self.divisors if not math.isnan(count)]
        return next(filter(None, counts), 0.0) if counts else float(batch_size(self.batch))

    @cached_property
    def divisors(self) -> list[float]:
        """What each sum within the value is divided by, or NaN where that is no constant."""
        if self.is_one_mean():
            return [float(self.calls[0].denominator)]
        known = {call.result.node: call for call in self.calls if call.reduction != "none"}
        try:
            sums = self._reductions(known)
            means = set(filter(_is_mean, sums))
        except UnreadableError:
            return []
        slopes = backward([self.value], [GradientEdge(node, 0) for node in sums], create_graph=True)
        counts = []
        for node, slope in zip(sums, slopes, strict=True):
            call = known.get(node)
            if call is not None and call.reduction == "mean":
                counts.append(float(call.denominator))
            elif call is None and node in means:
                counts.append(float(math.prod(output_shape(*node.next_functions[0]))))
            elif self.terms_by_share == 0 if call is None else call.has_no_terms:
                counts.append(0.0)  # and not the 1 to which the code may clamp its count
            else:
                is_constant = slope is not None and not slope.requires_grad and slope.item() != 0
                counts.append(1 / abs(slope.item()) if is_constant else math.nan)  # type: ignore[union-attr]
        return counts

    def _reductions(self, known: dict[Node, LossCall]) -> list[Node]:
        """The last operations that turn many numbers into one, with known losses first. Known
        losses further down, as under ``stack(losses).sum()``, come last."""
        found, seen, pending = [], set(), [self.value.grad_fn]
        while pending:
            node = pending.pop()
            if node is None or node in seen:
                continue
            seen.add(node)
            edges = [edge for edge in node.next_functions if edge[0] is not None]
            if node in known or any(output_shape(*edge) for edge in edges):
                found.append(node)
            else:
                pending.extend(child for child, _ in reversed(edges))
        found = [node for node in found if not output_shape(node)]
        deeper = [node for node in known if node not in found and node in self.graph.inputs]
        return [n for n in known if n in found] + [n for n in found if n not in known] + deeper

    @cached_property
    def terms_by_share(self) -> float:
        """One over the largest share that an unreduced term has in the value, if there are any."""
        pairs = zip(self.calls, self.sensitivities, strict=True)
        shares = [s for call, s in pairs if call.reduction == "none" and s is not None]
        if not shares or any(share.requires_grad for share in shares):
            return math.nan
        largest = max((share.abs().max().item() for share in shares if share.numel()), default=0)
        return 1 / largest if largest > 0 else 0.0


class AveragedLoss(BatchLoss):
    """A mean over sets of labels, in a graph of its own.

    The calls of one ``plain`` evaluation still give its weight, and a ``G`` for the trace to split
    off. ``has_jumps`` says that its slope jumps, where autograd sees no curvature.
    """

    has_known_form = False

    def __init__(self, value: Tensor, plain: BatchLoss, has_jumps: bool) -> None:
        super().__init__(value, [], plain.leaves, plain.batch, plain.index, lambda _: plain.weight)
        self._plain, self.has_jumps = plain, has_jumps
        self.stops_gradients = plain.stops_gradients
        self.has_batch_statistics = plain.has_batch_statistics

    @cached_property
    def convex_calls(self) -> list[LossCall]:
        return self._plain.convex_calls

    def terms(self) -> float:
        return self._plain.terms()
