"""Hutchinson probes of what the per-example norms leave out: ``R = H − G``."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch.autograd.graph import GradientEdge

from ...losses.family import Root
from ...support.randomness import signs
from ..evaluation import Evaluation, backward
from ..hessian import Product
from .operands import Operand
from .separation import Separation


class WholeProbes:
    """Plain Hutchinson: ``v ∘ Hv``, summed for each parameter."""

    def __init__(
        self, product: Product, x: Tensor, sizes: list[int], generator: torch.Generator
    ) -> None:
        self._product, self._x, self._sizes, self._generator = product, x, sizes, generator

    def sample(self) -> Tensor:
        v = signs(self._x.shape, self._x, self._generator)
        return by_parameter(v * self._product(v), self._sizes)[:, None]


def by_parameter(diagonal: Tensor, sizes: list[int]) -> Tensor:
    return torch.stack([piece.sum() for piece in diagonal.split(sizes)])


def curved_parameters(evaluation: Evaluation) -> list[int]:
    """The parameters whose block of ``R`` is not zero by the very shape of the graph."""
    if evaluation.is_plain_sum:
        return sorted(evaluation.output_graph.curved_parameters())
    return sorted(evaluation.graph.parameter_at.values())


class RemainderProbes:
    """Probes of the diagonal blocks of ``R``.

    A parameter that is used once is probed at the output of its operation. That skips the weight
    gradients, and drops the terms that couple two layers' weights: they add variance and no trace.
    """

    def __init__(
        self,
        evaluation: Evaluation,
        roots: Sequence[Root],
        separation: Separation,
        generator: torch.Generator,
    ) -> None:
        self._leaves, self._generator = evaluation.leaves, generator
        outputs = [part.call.outputs for part in evaluation.parts]
        if evaluation.is_plain_sum:
            # With the gradient in the outputs held fixed, only the network's own curvature is left.
            direct = separation.direct
            cotangents = [part.call.gradient(part.scale) for part in evaluation.parts]
        else:
            # Anything may be in the total, so take all of it, and subtract G: these cotangents
            # are zero here, and their derivative is −S Sᵀ J.
            direct = {}
            pairs = zip(roots, outputs, strict=True)
            cotangents = [-root.apply(root.transpose(z - z.detach())) for root, z in pairs]
            outputs.append(evaluation.loss)
            cotangents.append(torch.ones_like(evaluation.loss))
        entries: dict[Any, list[tuple[int, Operand | None]]] = {}
        for place in curved_parameters(evaluation):
            operand = direct.get(place)
            key = place if operand is None else GradientEdge(operand.node, 0)
            entries.setdefault(key, []).append((place, operand))
        self._entries = list(entries.values())
        self._inputs = [self._leaves[key] if isinstance(key, int) else key for key in entries]
        self._gradients = backward(outputs, self._inputs, cotangents, create_graph=True)
        self.spread: Tensor | None = None  # the variance that each example brings, roughly
        self.variance = 0.0  # that of one probe, likewise

    def sample(self) -> Tensor:
        generator, gradients, probes = self._generator, [], {}
        with torch.no_grad():
            for at, (entry, gradient) in enumerate(
                zip(self._entries, self._gradients, strict=True)
            ):
                if gradient is not None:
                    gradients.append(gradient)
                    probes[at] = [
                        signs(gradient.shape, gradient, generator)
                        if operand is None
                        else operand.probe(gradient, generator)
                        for _, operand in entry
                    ]
        images = backward(gradients, self._inputs, [sum(p[1:], p[0]) for p in probes.values()])
        if self.spread is None:
            self.spread = self._spread(images)
            pairs = zip(self._inputs, images, strict=True)
            whole = [
                h.square().sum() for at, h in pairs if isinstance(at, Tensor) and h is not None
            ]
            self.variance = float(self.spread.sum() + 2 * sum(whole))
        rows = [self._leaves[0].new_zeros(())] * len(self._leaves)
        for at, own in probes.items():
            if (image := images[at]) is not None:
                for (place, _), probe in zip(self._entries[at], own, strict=True):
                    rows[place] = (image * probe).sum()
        return torch.stack(rows)[:, None]

    @torch.no_grad()
    def _spread(self, images: list[Tensor | None]) -> Tensor:
        """A probe ``v`` of a matrix ``M`` has a variance of about ``2 ‖Mv‖²``."""
        norms = (
            operand.norms(image)
            for entry, image in zip(self._entries, images, strict=True)
            for _, operand in entry
            if operand is not None and image is not None
        )
        return 2 * sum(norms, self._leaves[0].new_zeros(1))
