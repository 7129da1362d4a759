"""The parts of one batch's trace, ``tr H = tr G + tr R``, and the probes of each."""

from functools import cached_property

import torch
from torch import Tensor

from ...objective import BatchLoss, PointLoss, batch_size, has_second_derivative, take
from ...per_example import (
    ExampleNorms,
    Layout,
    Separation,
    for_sampling,
    scaled,
    separate,
    undivided,
)
from ...support.memory import raise_if_out_of_memory
from ...support.randomness import generator_for, signs
from ..gauss_newton import batch_product, concave_roots, gauss_newton_roots
from .deflation import HardProbes
from .probes import NormProbes, Probes, WholeProbes
from .remainder import RemainderProbes, curved_parameters, is_network_alone, of_the_whole_loss
from .rider import rider_for
from .shortcuts import Shortcuts

# Per-example norms for tr G, and those to subtract where the loss is concave in its outputs.
NORMS = ("norms", "concave")
# Then probes of the remainder R and of its hard examples, and plain ones where there is no split.
PARTS = (*NORMS, "remainder", "hard", "whole")
# Copies have to give the outputs of their examples to this accuracy, which float32 allows.
_COPY_RTOL = 1e-4


def can_split(loss: PointLoss, batch: BatchLoss) -> bool:
    return bool(batch.convex_calls) and has_second_derivative(loss, batch)


class Unsplit:
    """A batch on which the matrix is probed as a whole."""

    def __init__(
        self, loss: PointLoss, batch: BatchLoss, matrix: str, generator: torch.Generator
    ) -> None:
        product = batch_product(loss, batch, matrix)
        self.probes: dict[str, Probes] = {"whole": WholeProbes(loss, product, generator)}


class Split:
    """A batch with a known loss. ``separation`` says whether its examples interact."""

    def __init__(
        self, loss: PointLoss, batch: BatchLoss, matrix: str, generator: torch.Generator
    ) -> None:
        self._loss, self._batch, self._generator = loss, batch, generator
        has_remainder = matrix == "hessian"
        roots = batch.roots() if has_remainder else gauss_newton_roots(loss, batch)
        self._roots = roots = for_sampling(roots, batch_size(batch.batch))
        self.norms = ExampleNorms(batch, roots, loss.checks, generator, exact_head=True)
        self.separation = self.norms.separation
        self.probes: dict[str, Probes] = {"norms": NormProbes(self.norms)}
        self.is_network_alone = is_network_alone(batch, roots)
        if (self.is_network_alone or not has_remainder) and (
            concave := concave_roots(batch, roots)
        ):
            self.probes["concave"] = NormProbes(
                ExampleNorms(batch, concave, loss.checks, generator)
            )
        self._curved = curved_parameters(batch, roots) if has_remainder else []
        self.has_remainder = bool(self._curved)
        self.rider = None
        if self.has_remainder and self.is_network_alone:
            self.rider = rider_for(batch, roots, self.norms, self._curved)
            self.norms.quick_backward = self._shortcuts.first

    @cached_property
    def _probed(self) -> Separation:
        """Where examples interact they share a probe, which can still be put at the outputs."""
        if not self.separation.pooled:
            return self.separation
        return undivided(self._batch, self._loss.checks.rules)

    @cached_property
    def _shortcuts(self) -> Shortcuts:
        kept = {*self.separation.nodes, *self._probed.nodes}
        return Shortcuts(self._batch.output_graph, kept, self._loss.checks.rules)

    def _cotangents(self) -> list[Tensor]:
        """With the gradient in the outputs held fixed, only the network's own curvature is left."""
        return [call.gradient(call.scale) for call in self._batch.convex_calls]

    def remainder(self, copies: Tensor | None, may_ride: bool) -> RemainderProbes:
        """Without the examples that have ``copies``."""
        batch = self._batch
        if not self.is_network_alone:
            return of_the_whole_loss(batch, self._roots, self._generator)
        cotangents = self._cotangents()
        if copies is not None:
            kept = (copies == 0).to(cotangents[0])
            cotangents = [scaled(each, self.separation.layout, kept) for each in cotangents]
        known = self._curved, self._probed, self._shortcuts, self._generator
        return RemainderProbes(
            batch, batch.outputs, cotangents, *known, self.rider if may_ride else None
        )

    def hard_remainder(self, copies: Tensor) -> HardProbes | None:
        """On a batch of the ``copies``, or ``None`` unless it gives their examples' outputs."""
        members = torch.repeat_interleave(copies)
        layout, own_layout = self.separation.layout, Layout(len(members))

        def picked(tensor: Tensor) -> Tensor:
            return layout.arrange(tensor.detach())[members].flatten(0, 1)

        try:
            batch = self._loss.evaluate(take(self._batch.batch, members), self._batch.index)
            pairs = list(zip(batch.outputs, map(picked, self._batch.outputs), strict=True))
            if not all(
                a.shape == b.shape and (a - b).norm() <= _COPY_RTOL * b.norm() for a, b in pairs
            ):
                return None
        except Exception as error:
            raise_if_out_of_memory(error)
            return None  # not every batch can be cut
        like, checks = self._loss.x, self._loss.checks
        for_trial = generator_for(like.device, "copies")
        trial = [signs(outputs.shape, like, for_trial) for outputs in batch.outputs]
        separation = separate(batch, trial, checks.rules, for_trial)[0]
        if separation.pooled or separation.layout != own_layout:
            return None
        shares = 1 / copies[members].to(like)
        cotangents = [scaled(picked(each), own_layout, shares) for each in self._cotangents()]
        shortcuts = Shortcuts(batch.output_graph, separation.nodes, checks.rules)
        curved = sorted(batch.output_graph.curved_parameters(batch.has_batch_statistics))
        return HardProbes(
            batch, batch.outputs, cotangents, curved, separation, shortcuts, self._generator
        )
