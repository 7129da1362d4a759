"""Trials of how a loss depends on its labels, which decide how it may be averaged over them."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from ..support.randomness import generator_for
from .autodiff import slope
from .laws import GAUSSIAN_STEP, Gaussian, Law

# Takes a stack of targets for each law, and gives the loss on each set of them.
Losses = Callable[[list[Tensor]], Tensor]
# Takes a number with its graph, and gives its gradient in what is trained.
Gradient = Callable[[Tensor], Tensor]

_ROUNDINGS = 100
_MIXED = 0.3  # not a half, at which a threshold or a symmetry could pass for a straight line
_FAR = 100.0  # a robust loss is a parabola near its minimum, so a trial has to leave that
# Quadrature is used if it gets the second derivative in the labels right to this.
_QUADRATURE_RTOL = 1e-4
# The share of the curvature that may lie in jumps of the slope, where autograd cannot see it.
_JUMP_SHARE = 0.005


def is_rounding(miss: Tensor, size: Tensor) -> bool:
    return bool(miss.norm() <= _ROUNDINGS * torch.finfo(miss.dtype).eps * size.norm())


def _cancels(values: Tensor, weights: list[float], gradient: Gradient) -> tuple[bool, bool]:
    """Whether this combination of the losses is zero: in value, and in gradient."""
    miss = values @ values.new_tensor(weights)
    size = gradient(values[0]).abs() + gradient(values[1]).abs()
    return is_rounding(miss.detach(), values.detach()), is_rounding(gradient(miss), size)


def _pairs(laws: Sequence[Law], reach: float = 1.0) -> list[list[tuple[Tensor, Tensor]]]:
    """Targets that differ in their totals, as random ones hardly do; and random ones."""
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
    for trial, pairs in enumerate(_pairs(laws)):
        stacks = []
        for place, (law, (one, other)) in enumerate(zip(laws, pairs, strict=True)):
            shape = (*law.shape[:1], *[1] * (len(law.shape) - 1)) if by_example else law.shape
            order = torch.randperm(torch.Size(shape).numel(), generator=generator, device="cpu")
            swaps = ((order + place + trial) % 2 == 1).view(shape).to(one.device)
            stacks.append(
                torch.stack([one, other, one.where(swaps, other), other.where(swaps, one)])
            )
        if not all(_cancels(losses(stacks), [1, 1, -1, -1], gradient)):
            return False
    return True


def is_affine(losses: Losses, gradient: Gradient, laws: Sequence[Law]) -> tuple[bool, bool]:
    """Whether the loss is a straight line in its targets, and whether its gradient is."""
    verdicts = []
    for pairs in _pairs(laws, _FAR):
        stacks = [torch.stack([a, b, _MIXED * a + (1 - _MIXED) * b]) for a, b in pairs]
        verdicts.append(_cancels(losses(stacks), [_MIXED, 1 - _MIXED, -1], gradient))
    return all(map(all, verdicts)), all(in_gradient for _, in_gradient in verdicts)


@dataclass(frozen=True)
class Smoothness:
    suits_quadrature: bool = True
    has_jumps: bool = False  # in its slope: the noise turns them into curvature


def smoothness(losses: Losses, laws: Sequence[Law], at_once: int) -> Smoothness:
    """Follows the slope and the curvature in the Gaussian labels, across the quadrature's nodes."""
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
    # Stein's lemma gives the mean curvature from the slopes alone, jumps included.
    miss = (chances @ h - (chances * Gaussian.nodes) @ g).abs().sum()
    rounding = _ROUNDINGS * torch.finfo(slopes[0].dtype).eps * (chances @ g.abs()).sum()
    rises = g.diff(dim=0).abs()
    explained = GAUSSIAN_STEP * torch.maximum(h[1:].abs(), h[:-1].abs())
    unexplained = (chances[1:] @ (rises - explained).clamp_min(0)).sum()
    suits = bool(miss <= _QUADRATURE_RTOL * (chances @ h.abs()).sum() + rounding)
    has_jumps = bool(unexplained > _JUMP_SHARE * (chances[1:] @ rises).sum() + rounding)
    return Smoothness(suits, has_jumps and not suits)
