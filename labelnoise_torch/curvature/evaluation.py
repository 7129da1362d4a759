"""One batch's loss, and how it is made of known losses."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import torch
from torch import Tensor

from ..losses.family import LossCall, Root
from .batches import batch_size
from .graph import Graph
from .recorder import RecordedCall


@dataclass(frozen=True)
class Part:
    """A known loss inside the total. ``scale`` is the weight that the total gives each term."""

    call: LossCall
    scale: Tensor
    place: int  # among all the recorded calls

    def root(self) -> Root:
        return self.call.root(self.scale, self.call.outputs.detach())


def backward(
    outputs: Sequence[Any],
    inputs: Sequence[Any],
    cotangents: Sequence[Tensor] | None = None,
    create_graph: bool = False,
) -> list[Tensor | None]:
    """``autograd.grad`` that keeps the graph, and gives ``None`` where nothing flows."""
    live = [i for i, output in enumerate(outputs) if getattr(output, "requires_grad", True)]
    if not live or not inputs:
        return [None] * len(inputs)
    gradients = torch.autograd.grad(
        [outputs[i] for i in live],
        inputs,
        None if cotangents is None else [cotangents[i] for i in live],
        retain_graph=True,
        create_graph=create_graph,
        allow_unused=True,
    )
    return list(gradients)


def filled(gradients: Sequence[Tensor | None], like: Sequence[Tensor]) -> list[Tensor]:
    pairs = zip(gradients, like, strict=True)
    return [torch.zeros_like(other) if g is None else g for g, other in pairs]


def flattened(gradients: Sequence[Tensor | None], like: Sequence[Tensor]) -> Tensor:
    dense = (g.to_dense() if g.is_sparse else g for g in filled(gradients, like))
    return torch.cat([g.reshape(-1) for g in dense])


class Evaluation:
    """The loss of batch number ``index`` with its graph, down to the ``leaves``."""

    def __init__(
        self,
        loss: Tensor,
        recorded: list[RecordedCall],
        leaves: list[Tensor],
        batch: Any,
        index: int,
    ) -> None:
        self.loss, self.recorded, self.leaves = loss, recorded, leaves
        self.batch, self.index = batch, index

    @cached_property
    def graph(self) -> Graph:
        return Graph([self.loss.grad_fn], self.leaves)

    @cached_property
    def output_graph(self) -> Graph:
        return Graph([part.call.outputs.grad_fn for part in self.parts], self.leaves)

    @cached_property
    def _sensitivities(self) -> list[Tensor | None]:
        """The derivative of the total in the result of each recorded call."""
        if len(self.recorded) == 1 and self.loss.grad_fn is self.recorded[0].result.node:
            return [torch.ones_like(self.loss)]
        return backward([self.loss], [each.result for each in self.recorded], create_graph=True)

    @cached_property
    def parts(self) -> list[Part]:
        """The known losses that are convex in the outputs, as the total uses them."""
        parts = []
        for place, (each, sensitivity) in enumerate(
            zip(self.recorded, self._sensitivities, strict=True)
        ):
            call = each.call
            others = (call.target, *call.options.values())
            if sensitivity is None or any(getattr(v, "requires_grad", False) for v in others):
                continue
            if call.input._version != each.input_version or (sensitivity < 0).any():
                continue
            scale = sensitivity.detach()
            if call.reduction == "mean":
                # A loss in which every label is ignored has no terms to weigh.
                scale = (scale / call.denominator).nan_to_num(posinf=0.0)
            parts.append(Part(call, scale, place))
        return parts

    @cached_property
    def has_known_form(self) -> bool:
        """Whether the total depends on the parameters through ``parts`` alone."""
        results = {self.recorded[part.place].result.node for part in self.parts}
        if not results or not all(part.call.is_canonical for part in self.parts):
            return False
        if len(results) > 1 and any(node in self.output_graph.inputs for node in results):
            return False
        return not Graph([self.loss.grad_fn], self.leaves, stop=results).parameter_at

    @property
    def is_plain_sum(self) -> bool:
        """Whether the total is a fixed weighted sum of ``parts``, and not, say, a root of one."""
        curved = (s is not None and s.requires_grad for s in self._sensitivities)
        return self.has_known_form and not any(curved)

    @cached_property
    def weight(self) -> float:
        """The number of terms that this loss averages, which weighs it against other batches."""
        pairs = zip(self.recorded, self._sensitivities, strict=True)
        used = [(each.call, s) for each, s in pairs if s is not None]
        if not used:
            return float(batch_size(self.batch))
        call, sensitivity = used[0]
        if call.reduction == "mean" or sensitivity.requires_grad or not call.examples:
            return float(call.denominator)
        # The user's code divides for itself, and its divisor shows in the derivative.
        sizes = sensitivity[sensitivity != 0].abs()
        is_uniform = len(sizes) > 0 and sizes.max() <= sizes.min() * (1 + 1e-6)
        return 1 / float(sizes[0]) if is_uniform else float(len(sizes))

    def gradient(self) -> Tensor:
        if "CheckpointFunctionBackward" not in self.graph.kinds:
            return flattened(backward([self.loss], self.leaves), self.leaves)
        # Reentrant checkpointing hides its parameters from the graph, and works only this way.
        for leaf in self.leaves:
            leaf.grad = None
        self.loss.backward(retain_graph=True)
        return flattened([leaf.grad for leaf in self.leaves], self.leaves)
