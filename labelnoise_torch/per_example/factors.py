"""What some parameters add to the Gram matrix ``A Aᵀ``, between the examples of two batches."""

from abc import ABC, abstractmethod
from typing import Self

import torch
from torch import Tensor

from .operands import Table, Weight, chunks

# A product of two factors is also weighted and summed, which costs as much as this many terms.
_SUMMING = 16
_GRADIENT_NUMBERS = 2**24


class Factor(ABC):
    numbers: int  # that it holds

    @abstractmethod
    def add_to(self, block: Tensor, other: Self) -> int:
        """Add to a block that has its rows and the other's columns, and return the work in flops.

        Where the other is itself, only the lower triangle has to be right.
        """


def _add_lower(block: Tensor, left: Tensor, right: Tensor, is_symmetric: bool) -> int:
    for rows in chunks(len(left), len(right), block.device):
        columns = slice(rows.stop if is_symmetric else None)
        block[rows, columns].addmm_(left[rows], right[columns].T)
    return (2 - is_symmetric) * block.numel() * left.shape[1]


class RowFactor(Factor):
    """The gradients themselves, of shape ``(examples, outputs, entries)``."""

    def __init__(self, gradients: Tensor) -> None:
        self._rows, self.numbers = gradients.flatten(0, 1), gradients.numel()

    def add_to(self, block: Tensor, other: Self) -> int:
        return _add_lower(block, self._rows, other._rows, other is self)


class WeightFactor(Factor):
    """Gradients ``Σₜ δₜ aₜᵀ``, of which two have the inner product ``Σₜₛ (aₜ·aₛ)(δₜ·δₛ)``.

    That form needs ``scales`` of rank one, and takes the nearest such. With many positions, the
    gradients are formed, a few rows at a time.
    """

    def __init__(self, weight: Weight, deltas: Tensor, scales: Tensor | None) -> None:
        self._inputs = weight._inputs(slice(None)).detach()
        self._is_table, self._scales = isinstance(weight, Table), scales
        self._inputs = self._inputs if self._is_table else self._inputs.to(deltas.dtype)
        self._deltas = deltas  # (examples, outputs, groups, positions, fan_out)
        self.numbers = self._inputs.numel() + deltas.numel()

    def add_to(self, block: Tensor, other: Self) -> int:
        groups, positions, fan_out = self._deltas.shape[2:]
        by_pairs = positions * other._deltas.shape[3] * (fan_out + _SUMMING)
        if self._is_table or (groups == 1 and by_pairs < self._inputs.shape[3] * fan_out):
            return self._add_by_pairs(block, other)
        return self._add_by_gradients(block, other)

    def _overlaps(self, other: Self, weights: Tensor | None) -> Tensor:
        """``aₜ·aₛ``, of shape ``(examples, positions, examples, positions)``."""
        left, right = self._inputs.flatten(0, 2), other._inputs.flatten(0, 2)
        if self._is_table:
            overlaps = (left == right.T) * (1 if weights is None else weights[left])
        else:
            overlaps = (left if weights is None else left * weights) @ right.T
        return overlaps.view(len(self._inputs), -1, *other._inputs.shape[::2])

    def _add_by_pairs(self, block: Tensor, other: Self) -> int:
        left, right, by_input = self._deltas[:, :, 0], other._deltas[:, :, 0], None
        if self._scales is not None:
            # In the logarithm, as the scales of Adam span many decades.
            logarithms = self._scales[0].log()
            by_input = (logarithms.mean(0) - logarithms.mean()).exp()
            left = left * logarithms.mean(1).exp()
        overlaps, width, flops = self._overlaps(other, by_input), left.shape[1], 0
        for rows in chunks(
            len(left), left.shape[1:3].numel() * right.shape[:3].numel(), left.device
        ):
            columns = slice(rows.stop if other is self else None)
            own, theirs = left[rows], right[columns]
            products = (own.flatten(0, 2) @ theirs.flatten(0, 2).T).view(
                *own.shape[:3], *theirs.shape[:3]
            )
            products *= overlaps[rows, None, :, columns, None]
            sums = products if own.shape[2] * theirs.shape[2] == 1 else products.sum((2, 5))
            target = block[rows.start * width :][: len(own) * width, : theirs.shape[:2].numel()]
            target += sums.view(target.shape)
            flops += 2 * products.numel() * (own.shape[3] + _SUMMING)
        return flops

    def _gradients(self, rows: slice) -> Tensor:
        gradients = torch.einsum("nkgto,ngti->nkgoi", self._deltas[..., rows], self._inputs)
        if self._scales is not None:
            gradients *= self._scales[:, rows].sqrt()
        return gradients.reshape(self._deltas.shape[:2].numel(), -1)

    def _add_by_gradients(self, block: Tensor, other: Self) -> int:
        groups, positions, fan_out = self._deltas.shape[2:]
        step, flops = max(1, _GRADIENT_NUMBERS // (len(block) * groups * self._inputs.shape[3])), 0
        for start in range(0, fan_out, step):
            left = self._gradients(rows := slice(start, start + step))
            right = left if other is self else other._gradients(rows)
            flops += _add_lower(block, left, right, other is self) + 2 * positions * left.numel()
        return flops
