"""Checks of how a loss depends on its labels, which decide how it may be averaged over them.

    is_affine     L(λa + (1 − λ)b) = λ L(a) + (1 − λ) L(b)    so the mean target gives the mean loss
    is_additive   L(a) + L(b) is unchanged if a and b swap    so all labels may take each outcome
                  some of their labels                        together: K evaluations, not Kᴺ
    smoothness    E L″ = E ε L′ on the nodes                  so quadrature suits Gaussian noise

Each has to hold for the value and for the gradient. They serve both the function inside a
``CustomLoss`` and the whole loss of an objective, which reach them as ``Losses``: for each law a
stack of ``S`` targets, ``(S, *target.shape)``, goes in, and ``S`` losses come out.
"""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from ..support.failures import users_code
from ..support.randomness import generator_for
from ..support.rounding import is_rounding, rounding
from .laws import GAUSSIAN_STEP, Gaussian, Law

# Takes a stack of targets for each law, and gives the loss on each set of them.
Losses = Callable[[list[Tensor]], Tensor]
# Takes a number with its graph, and gives its gradient in what is trained.
Gradient = Callable[[Tensor], Tensor]

_MIXED = 0.3  # not a half, at which a threshold or a symmetry could pass for a straight line
_FAR = 100.0  # a robust loss is a parabola near its minimum, so a check has to leave that
# Quadrature is used if it gets the second derivative in the labels right to this.
_QUADRATURE_RTOL = 1e-4
# The share of the curvature that may lie in jumps of the slope, where autograd cannot see it.
_JUMP_SHARE = 0.005
# The most combinations of one example's labels that are enumerated, where those interact.
_MOST_COMBINATIONS = 256


def slope(value: Tensor, point: Tensor, create_graph: bool = False) -> Tensor:
    """The gradient of ``value.sum()`` in ``point``: zero if it does not depend on that."""
    if not value.requires_grad:
        return torch.zeros_like(point)
    total = value.sum()
    with users_code:
        return torch.autograd.grad(
            total, point, retain_graph=True, create_graph=create_graph, materialize_grads=True
        )[0]


def _cancels(values: Tensor, weights: list[float], gradient: Gradient) -> tuple[bool, bool]:
    """Whether this combination of the losses is zero: in value, and in gradient."""
    miss = values @ values.new_tensor(weights)
    size = gradient(values[0]).abs() + gradient(values[1]).abs()
    return is_rounding(miss.detach(), values.detach()), is_rounding(gradient(miss), size)


def _pairs(laws: Sequence[Law], reach: float = 1.0) -> list[list[tuple[Tensor, Tensor]]]:
    """Two cases, each with a pair of targets for each law. The first pair differs in its totals,
    as random targets hardly do. The second is random."""
    extremes = [law.extreme(reach) for law in laws]
    return [
        [(law.target.to(far.dtype), far) for law, far in zip(laws, extremes, strict=True)],
        [(law.together(0), law.scrambled()) for law in laws],
    ]


def is_additive(
    losses: Losses, gradient: Gradient, laws: Sequence[Law], by_example: bool = False
) -> bool:
    """Whether the loss is a sum of one term for each label, or for each example's labels.

    Two sets of labels can then swap some of theirs, and the sum of their losses stays the same.
    """
    generator = generator_for(torch.device("cpu"), "swaps")
    for case, pairs in enumerate(_pairs(laws)):
        stacks = []
        for place, (law, (one, other)) in enumerate(zip(laws, pairs, strict=True)):
            shape = (*law.shape[:1], *[1] * (len(law.shape) - 1)) if by_example else law.shape
            order = torch.randperm(torch.Size(shape).numel(), generator=generator, device="cpu")
            swaps = ((order + place + case) % 2 == 1).view(shape).to(one.device)
            stacks.append(
                torch.stack([one, other, one.where(swaps, other), other.where(swaps, one)])
            )
        if not all(_cancels(losses(stacks), [1, 1, -1, -1], gradient)):
            return False
    return True


def is_affine(losses: Losses, gradient: Gradient, laws: Sequence[Law]) -> tuple[bool, bool]:
    """Whether the loss is a straight line in its targets, and whether its gradient is."""
    in_value = in_gradient = True
    for pairs in _pairs(laws, _FAR):
        stacks = [torch.stack([a, b, _MIXED * a + (1 - _MIXED) * b]) for a, b in pairs]
        cancels = _cancels(losses(stacks), [_MIXED, 1 - _MIXED, -1], gradient)
        in_value, in_gradient = in_value and cancels[0], in_gradient and cancels[1]
    return in_value and in_gradient, in_gradient


@dataclass(frozen=True)
class Smoothness:
    """How a loss depends on labels with Gaussian noise."""

    suits_quadrature: bool = True
    has_jumps: bool = False  # in its slope: the noise turns them into curvature


def smoothness(losses: Losses, laws: Sequence[Law], at_once: int) -> Smoothness:
    """Follows the slope ``g`` and the curvature ``h`` in the Gaussian labels across the nodes of
    the quadrature, ``at_once`` nodes in each evaluation."""
    gaussians = [place for place, law in enumerate(laws) if isinstance(law, Gaussian)]
    if not gaussians:
        return Smoothness()
    first, generator = laws[gaussians[0]], generator_for(torch.device("cpu"), "smoothness")
    # Each label starts elsewhere, or at a minimiser a norm would pass through its kink at zero.
    starts = [
        law.at(torch.rand(law.shape, generator=generator, device="cpu").double() / 2 + 0.25)
        for law in laws
    ]
    slopes, bends = [], []
    for nodes in Gaussian.nodes.split(at_once):
        stacks = [start.detach().expand(len(nodes), *start.shape) for start in starts]
        moves = []
        for place in gaussians:
            stack = stacks[place]
            move = nodes.to(stack).view(-1, *[1] * (stack.dim() - 1)).expand(stack.shape)
            moves.append(move.clone().requires_grad_())
            stacks[place] = stack + laws[place].level * moves[-1]
        values = losses(stacks)
        own = [slope(values, move, create_graph=True) for move in moves]
        total = torch.stack([each.sum() for each in own])
        slopes.append(torch.cat([each.detach().reshape(len(nodes), -1) for each in own], 1))
        bends.append(torch.cat([slope(total, m).reshape(len(nodes), -1) for m in moves], 1))
    g, h = (torch.cat(rows).cpu().double().nan_to_num(0.0, 0.0, 0.0) for rows in (slopes, bends))
    chances = first.chances
    # Stein's lemma, E h = E ε g, gives the mean curvature from the slopes, jumps included.
    miss = (chances @ h - (chances * Gaussian.nodes) @ g).abs().sum()
    slack = rounding(slopes[0]) * (chances @ g.abs()).sum()
    rises = g.diff(dim=0).abs()
    explained = GAUSSIAN_STEP * torch.maximum(h[1:].abs(), h[:-1].abs())
    unexplained = (chances[1:] @ (rises - explained).clamp_min(0)).sum()
    suits = bool(miss <= _QUADRATURE_RTOL * (chances @ h.abs()).sum() + slack)
    has_jumps = bool(unexplained > _JUMP_SHARE * (chances[1:] @ rises).sum() + slack)
    return Smoothness(suits, has_jumps and not suits)


def outcomes_needed(losses: Losses, gradient: Gradient, law: Law) -> int:
    """How many evaluations give the exact mean of a sum over examples, or 0 if no few do.

    That is one for each outcome if the loss is a sum over labels. If the labels of an example
    interact, it is one for each combination of their outcomes.
    """
    count, labels = len(law.chances), law.shape[1:].numel()
    if is_additive(losses, gradient, [law]):
        return count if smoothness(losses, [law], count).suits_quadrature else 0
    if isinstance(law, Gaussian) or labels * math.log(count) > math.log(_MOST_COMBINATIONS + 1):
        return 0
    return count**labels if is_additive(losses, gradient, [law], by_example=True) else 0
