"""The family of any loss: its terms are given, and autograd finds the rest."""

from abc import abstractmethod
from collections.abc import Callable, Iterable, Iterator
from functools import cached_property

import torch
from torch import Tensor

from .blocks import BlockRoot, Blocks
from .family import LossCall

Outcomes = Iterable[tuple[float, Tensor]]  # each target with its chance
# A covariance whose squared norm is within this of a projector's is a multiple of it, to 1e-6.
_SAME_SQUARES = 1e-12


def slope(value: Tensor, point: Tensor, create_graph: bool = False) -> Tensor:
    if not value.requires_grad:
        return torch.zeros_like(point)
    return torch.autograd.grad(
        value.sum(), point, retain_graph=True, create_graph=create_graph, materialize_grads=True
    )[0]


class AutodiffCall(LossCall):
    """A subclass gives ``terms``, the ``blocks`` of its Hessian, and its ``ideal``."""

    @abstractmethod
    def terms(self, outputs: Tensor, target: Tensor) -> Tensor:
        """The loss before its reduction."""

    @property
    def blocks(self) -> Blocks:
        return Blocks(self.outputs.shape, None)

    def outcomes(self) -> Outcomes:
        """All labels move together, which is right where each term has one label."""
        assert self.noise is not None
        law = self.law(self.noise)
        return ((chance, law.together(j)) for j, chance in enumerate(law.chances.tolist()))

    def expected_terms(self, outputs: Tensor) -> Tensor:
        if not self.level:
            return self.terms(outputs, self.target)
        terms = [chance * self.terms(outputs, target) for chance, target in self.outcomes()]
        return sum(terms[1:], terms[0])

    def expected(self) -> Tensor:
        return self.reduce(self.expected_terms(self.outputs))

    @torch.enable_grad()
    def derivatives(
        self, outputs: Tensor, scale: Tensor | float = 1.0
    ) -> tuple[Tensor, Tensor, Callable[[Tensor], Tensor]]:
        """The expected terms, their gradient, and the product with their Hessian."""
        point = outputs.detach().requires_grad_()
        terms = self.expected_terms(point)
        gradient = slope(scale * terms, point, create_graph=True)

        @torch.enable_grad()
        def product(vector: Tensor) -> Tensor:
            return slope(gradient * vector, point)

        return terms.detach(), gradient.detach(), product

    def gradient(self, scale: Tensor) -> Tensor:
        return self.derivatives(self.outputs, scale)[1]

    def root(self, scale: Tensor, outputs: Tensor) -> BlockRoot:
        product = self.derivatives(outputs, scale)[2]
        return BlockRoot(self.blocks, self.blocks.matrices(product, outputs.detach()))

    @torch.no_grad()
    def excess(self) -> Tensor:
        return self.expected_terms(self.outputs) - self.expected_terms(self.ideal())

    def noise_sources(self) -> Iterator[Outcomes]:
        """The independent parts of the noise in a block."""
        yield self.outcomes()

    def grouped(self, whitened: Tensor) -> Tensor:
        """With the outputs whose noise is correlated along the last axis."""
        return whitened

    @cached_property
    def _ideal_root(self) -> BlockRoot:
        return self.root(self.outputs.new_ones(()), self.ideal())

    @cached_property
    def _noise_blocks(self) -> Tensor:
        return self._noise_columns(2)

    def noise_skews(self) -> Tensor | None:
        return self._noise_columns(3) if self.level else None

    def _noise_columns(self, moment: int) -> Tensor:
        point, columns = self.ideal().detach().requires_grad_(), []
        for source in self.noise_sources():
            with torch.enable_grad():
                found = [(p, slope(self.terms(point, target), point)) for p, target in source]
            mean = sum(chance * gradient for chance, gradient in found)
            columns += [p ** (1 / moment) * self._ideal_root.solved(g - mean) for p, g in found]
        return torch.stack([self.grouped(column) for column in columns], -1)

    def noise_blocks(self) -> Tensor:
        if not self.level:
            return self.grouped(self._ideal_root.weights * 0)[..., None]
        return self._noise_blocks

    def noise_ratio(self) -> Tensor | None:
        factor, projector = self.noise_blocks(), self._ideal_root.projector
        covariance = factor @ factor.mT
        ranks = self.grouped(projector.diagonal(dim1=-2, dim2=-1)).sum(-1).round()
        ratio = factor.square().sum((-2, -1)) / ranks.clamp_min(1)
        # Within the range of the projector, only a multiple of it has so small a norm.
        if (covariance.square().sum((-2, -1)) > (1 + _SAME_SQUARES) * ratio.square() * ranks).any():
            return None
        terms = projector.shape[:-2]
        return ratio.reshape(*ratio.shape, *[1] * (len(terms) - ratio.dim())).expand(terms)
