"""Loss calls that are given only by their terms ``ℓ(z, y)``. Autograd finds the rest:

    expected terms   Σⱼ pⱼ ℓ(z, yⱼ)    over the outcomes yⱼ of the labels, with probabilities pⱼ
    Hessian          blocks of (..., size, size), from one product for each of their columns
    ideal outputs    argmin over z, by Newton's method, where the family has no formula

The outputs ``z`` have the shape ``(N, ...)``.
"""

from abc import abstractmethod
from collections.abc import Callable, Iterable, Iterator
from functools import cached_property

import torch
from torch import Tensor

from ..support.randomness import generator_for, normal
from ..support.rounding import epsilon, rounding
from .call import LossCall
from .checks import slope
from .roots import BlockRoot, Blocks, spectrum, times

Outcomes = Iterable[tuple[float, Tensor]]  # each target with its chance
# A covariance whose squared norm is within this of a projector's is a multiple of it, to 1e-6.
_SAME_SQUARES = 1e-12
_MOST_STEPS = 60  # a regular minimum takes far fewer, so one that takes more counts as none
_DAMPING_FACTOR = 10.0  # by which the damping falls after a good step, and rises after a bad one
# Against the size of the outputs: near enough to see the curvature, far enough to see a rise.
_NEARBY = 0.05
_FAR = 30  # likewise: beyond the edge of a flat floor
# The Hessian has to stay the same to this along the directions that the loss ignores.
_SAME_RTOL = 1e-2


class AutodiffCall(LossCall):
    """A loss call whose subclass gives ``terms``, the ``blocks`` of its Hessian, and ``ideal``."""

    @abstractmethod
    def terms(self, outputs: Tensor, target: Tensor) -> Tensor:
        """The loss before its reduction."""

    @property
    def blocks(self) -> Blocks:
        return Blocks(self.outputs.shape, None)

    def outcomes(self) -> Outcomes:
        """The targets to average over. All labels move together, which gives the right mean where
        each term has one label."""
        assert self.noise is not None
        law = self.law(self.noise)
        return ((chance, law.together(j)) for j, chance in enumerate(law.chances.tolist()))

    def expected_terms(self, outputs: Tensor) -> Tensor:
        """The terms at these outputs, averaged over the noise."""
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
        """For each outcome, ``S⁺ (gradient − its mean)`` times that root of its probability."""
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


def _by_example(values: Tensor) -> Tensor:
    return values.reshape(len(values), -1)


def _spread(numbers: Tensor, like: Tensor) -> Tensor:
    return numbers.view(-1, *[1] * (like.dim() - 1))


def minimiser(call: AutodiffCall, start: Tensor) -> Tensor | None:
    """The outputs that minimise each example's expected loss, by damped Newton steps from
    ``start``. ``None`` unless every example has a regular minimum."""
    blocks, point, eps = call.blocks, start, epsilon(start)
    damping = None
    for _ in range(_MOST_STEPS):
        terms, gradient, product = call.derivatives(point)
        matrices = blocks.matrices(product, point)
        values, axes = spectrum(matrices)
        along, sizes = times(axes.mT, blocks.split(gradient)), _by_example(point).norm(dim=1) + 1
        newton = torch.where(values > 0, along / values, 0.0)
        sharpest = _by_example(values.abs()).amax(1)
        # Newton's method doubles the digits, so one more step from here reaches rounding.
        is_near = _by_example(newton).norm(dim=1) <= eps**0.6 * sizes
        is_level = _by_example(along).norm(dim=1) <= eps**0.5 * sharpest * sizes
        if (is_near & is_level).all():
            point = point - blocks.joined(times(axes, newton))
            return point if (values >= 0).all() and _is_regular(call, point, matrices) else None
        # At first, no step is longer than the outputs.
        if damping is None:
            damping = _by_example(along).norm(dim=1) / sizes
        divisors = values.abs() + _spread(damping + eps**0.5 * sharpest, values)
        candidate = point - blocks.joined(
            times(axes, torch.where(divisors > 0, along / divisors, 0.0))
        )
        with torch.no_grad():
            is_lower = call.expected_terms(candidate) <= terms + rounding(point) * terms.abs()
        point = torch.where(_spread(is_lower, point), candidate, point)
        damping = torch.where(is_lower, damping / _DAMPING_FACTOR, damping * _DAMPING_FACTOR)
    return None


def _is_regular(call: AutodiffCall, point: Tensor, matrices: Tensor) -> bool:
    """Whether the loss rises where it is curved, and ignores the other directions altogether.

    A loss that has only faded out fails this, and so does one with a flat or a curved floor.
    """
    blocks, eps = call.blocks, epsilon(point)
    values, axes = spectrum(matrices)
    draw = normal(values.shape, values, generator_for(point.device, "regular"))
    reach = 1 + _spread(_by_example(point).abs().amax(1), point)
    curved, flat = (
        reach * blocks.joined(times(axes, draw * mask)) for mask in (values > 0, values <= 0)
    )
    with torch.no_grad():
        floor = call.expected_terms(point)
        rises = [call.expected_terms(point + s * _NEARBY * curved) - floor for s in (1, -1)]
    has_curvature = _by_example(values).amax(1) > 0
    if not all((rise > 0)[has_curvature].all() for rise in rises):
        return False
    for stretch in (1, -_FAR) if flat.any() else ():
        terms, _, product = call.derivatives(point + stretch * flat)
        change = (blocks.matrices(product, point) - matrices).norm()
        is_level = (terms - floor).abs().max() <= eps**0.5 * (floor.abs().max() + values.max())
        if not (is_level and change <= _SAME_RTOL * matrices.norm()):
            return False
    return True
