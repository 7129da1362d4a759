"""The Gram matrix ``A S Aᵀ``: from the factors of the layers, or else one column at a time."""

from dataclasses import dataclass

import torch
from torch import Tensor

from ..per_example import ExampleJacobian, Factor
from ..support.kernels import differentiable_kernels
from ..support.progress import progress
from ..support.randomness import generator_for, normal
from .linearisation import Block, Linearisation
from .precision import SPECTRUM_NOISE, epsilon

_HELD_NUMBERS = 2**27  # in the factors that are held at once
_STRIP = 256


@dataclass(frozen=True)
class Gram:
    matrix: Tensor
    flops: float  # the work that it took


@dataclass(frozen=True)
class _Factors:
    rows: slice
    order: Tensor
    by_place: dict[int, Factor]


class _NoRulesError(Exception):
    """The examples interact, the batches use different parameters, or the factors are too large."""


def rough_gram(jacobian: Linearisation, scales: Tensor | None, dtype: torch.dtype) -> Gram:
    """For a preconditioner. Scales that vary within a weight matrix are only approximated."""
    try:
        with differentiable_kernels(jacobian.x.device, False):
            return factored_gram(jacobian, scales, dtype)
    except _NoRulesError:
        return _by_columns(jacobian, scales)


def exact_gram(jacobian: Linearisation, scales: Tensor | None) -> Gram:
    x = jacobian.x
    gram = rough_gram(jacobian, scales, x.dtype)
    probe = normal(gram.matrix.shape[:1], x, generator_for(x.device, "gram"))
    truth = jacobian.gram_operator(scales)(probe)
    is_right = (gram.matrix @ probe - truth).norm() <= epsilon(x, SPECTRUM_NOISE) * truth.norm()
    return gram if is_right else _by_columns(jacobian, scales)


def _by_columns(jacobian: Linearisation, scales: Tensor | None) -> Gram:
    outputs, product = jacobian.derivatives.outputs, jacobian.gram_operator(scales)
    matrix = jacobian.x.new_zeros(outputs, outputs).fill_diagonal_(1)
    with progress("Gram matrix", outputs) as bar:
        for row in matrix:
            row.copy_(product(row))
            bar.update()
    return Gram(matrix, torch.inf)


def factored_gram(jacobian: Linearisation, scales: Tensor | None, dtype: torch.dtype) -> Gram:
    """Each round holds the factors of as many batches as fit, and passes the later ones by them."""
    derivatives, flops, orders = jacobian.derivatives, 0, list[Tensor]()
    split = derivatives.objective.state.split
    pieces = None if scales is None else split(scales.to(jacobian.dtype))
    matrix = jacobian.x.new_zeros(derivatives.outputs, derivatives.outputs, dtype=dtype)

    def factors_of(block: Block) -> _Factors:
        passes = jacobian.passes(ExampleJacobian, block)
        if not passes.is_separable or passes.numbers_in_rows() > _HELD_NUMBERS:
            raise _NoRulesError
        return _Factors(block.rows, passes.order + block.rows.start, passes.factors(pieces, dtype))

    while len(orders) < len(derivatives.residual.by_batch):
        held, numbers = list[_Factors](), 0
        for own in map(factors_of, jacobian.blocks(len(orders))):
            if numbers < _HELD_NUMBERS:
                held.append(own)
                numbers += sum(factor.numbers for factor in own.by_place.values())
            for other in held:
                if own.by_place.keys() != other.by_place.keys():
                    raise _NoRulesError
                for place, factor in own.by_place.items():
                    flops += factor.add_to(matrix[own.rows, other.rows], other.by_place[place])
        orders += [each.order for each in held]
    _mirror(matrix)
    order = torch.cat(orders)
    if not torch.equal(order, order.sort().values):
        matrix = matrix[order.argsort()][:, order.argsort()]
    return Gram(matrix, flops)


def _mirror(matrix: Tensor) -> None:
    """Copy the lower triangle to the upper, in strips that stay in the cache."""
    for start in range(0, len(matrix), _STRIP):
        strip, corner = slice(start, start + _STRIP), matrix[start:, start:][:_STRIP, :_STRIP]
        corner.copy_(corner.tril() + corner.tril(-1).T)
        matrix[:start, strip] = matrix[strip, :start].T
