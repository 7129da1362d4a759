"""One batch of a trace, prepared for the probes of each part of ``trace_parts.py``."""

from collections.abc import Callable, Sequence
from functools import cached_property
from typing import Any

import torch
from torch import Tensor

from ..linalg.hutchinson import hutchinson_probe
from ..linalg.vectors import Product, sums_by_piece
from ..objective import BatchLoss, PointLoss, batch_size, sharded_probe
from ..per_example import (
    ExampleNorms,
    Layout,
    ProbeSites,
    Separation,
    for_sampling,
    scale_named,
    undivided,
)
from ..support.randomness import signs
from .gauss_newton import (
    batch_product,
    can_split,
    concave_roots,
    curved_parameters,
    gauss_newton_roots,
    is_network_alone,
    remainder_terms,
)

WholeProbe = Callable[[str | None, torch.Generator], Tensor]  # from a scale to (parameters,)


def in_scale(product: Product, x: Tensor, scale: str | None) -> Product:
    """The matrix whose plain trace is that of this one in the ``scale``."""
    return product if scale is None else lambda v: x * product(x * v)


def whole_probe(loss: PointLoss, batch: BatchLoss, matrix: str = "hessian") -> WholeProbe:
    """A function that draws ``v``, and sums ``v ∘ Hv`` over each parameter."""
    if loss.state.sketch:
        if matrix != "hessian":
            raise ValueError('Of this sharded model, only matrix="hessian" can be probed.')
        return sharded_probe(loss, batch)
    product = batch_product(loss, batch, matrix)

    def probe(scale: str | None, generator: torch.Generator) -> Tensor:
        diagonal = hutchinson_probe(in_scale(product, loss.x, scale), loss.x, generator)
        return sums_by_piece(diagonal, loss.state.sizes)

    return probe


class BatchSplit:
    """The Hessian of one batch, split into what each part probes.

    Attributes:
        scales: Those in which ``norms`` gives its results. The other parts take the first.
        norms: The passes that give ``tr G``, by the name of their part.
        curved: The places of the parameters that have a remainder.
        sites: Where the probes of the remainder enter, by the name of the part that built them.
        whole: Probes the whole matrix, if the batch is not split. It then has nothing else.
    """

    # What ``quick_trace.py`` has found.
    shortcuts: Any
    normalised: Any
    shared: Any = None

    def __init__(
        self,
        loss: PointLoss,
        batch: BatchLoss,
        matrix: str,
        may_split: bool,
        scales: Sequence[str | None],
        generator: torch.Generator,
    ) -> None:
        self.loss, self.batch, self.generator = loss, batch, generator
        self.scale_names = scales
        self.scales = [scale_named(name, batch.leaves) for name in scales]
        self.norms: dict[str, ExampleNorms] = {}
        self.curved: list[int] = []
        self.sites: dict[str, ProbeSites] = {}
        self.whole: WholeProbe | None = None
        is_hessian = matrix == "hessian"
        if not may_split or (is_hessian and not can_split(loss, batch)):
            self.whole = whole_probe(loss, batch, matrix)
            return
        roots = batch.roots() if is_hessian else gauss_newton_roots(loss, batch)
        self.roots = for_sampling(roots, batch_size(batch.batch))
        self.norms["norms"] = ExampleNorms(batch, self.roots, loss.checks, generator)
        self.separation = self.norms["norms"].separation
        self.is_network_alone = is_network_alone(batch, self.roots)
        # Any other loss has its concave part in the remainder.
        if self.is_network_alone or not is_hessian:
            concave = concave_roots(batch, self.roots)
            if concave:
                self.norms["concave"] = ExampleNorms(batch, concave, loss.checks, generator)
        for norms in self.norms.values():
            norms.scales = self.scales
        if is_hessian:
            self.curved = curved_parameters(batch, self.roots)
        if loss.state.sketch and not loss.state.sketch.has_room_for(self._written_out()):
            self.norms, self.curved, self.whole = {}, [], whole_probe(loss, batch, matrix)

    def _written_out(self) -> set[int]:
        """The places of the parameters whose gradients or probes would all be held at once."""
        places = set(self.separation.gathered)
        if self.curved:
            own = self.separation_for_remainder
            places |= set(self.curved).difference(own.direct, own.tied)
        return places

    def signs(self, shape: Sequence[int]) -> Tensor:
        return signs(shape, self.batch.leaves[0], self.generator)

    @cached_property
    def separation_for_remainder(self) -> Separation:
        """Where examples interact they share a probe, which can still enter at the outputs."""
        if not self.is_network_alone:
            return Separation(Layout(1))
        return (
            undivided(self.batch, self.loss.checks) if self.separation.pooled else self.separation
        )

    def remainder_sites(self) -> ProbeSites:
        batch, separation = self.batch, self.separation_for_remainder
        outputs, cotangents = remainder_terms(batch, self.roots, subtracts_concave=False)
        scale = self.scales[0]
        return ProbeSites(batch.leaves, outputs, cotangents, self.curved, separation, scale)

    def whole_sample(self, scale: str | None) -> Tensor:
        """``v ∘ Hv`` of a batch that is not split: ``(parameters, 1)``."""
        assert self.whole is not None
        return self.whole(scale, self.generator)[:, None]
