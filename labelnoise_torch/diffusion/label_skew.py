"""The third moment of the gradient noise that noisy labels bring. A flipped label is lopsided: it
is mostly right, and now and then far off."""

import torch
import torch.nn.functional as F
from torch import Tensor

from ..manifold import HALF_THE_DIGITS, Derivatives, epsilon
from ..objective import BatchLoss


class LabelSkew:
    """``E[g ⊗ g ⊗ g] = Σⱼ gⱼ ⊗ gⱼ ⊗ gⱼ``, with ``gⱼ = Aᵀ uⱼ`` for one outcome of one label.

    ``batches_in_data`` is the number of examples, over that in a step.
    """

    def __init__(self, derivatives: Derivatives, x: Tensor, batches_in_data: float) -> None:
        self._outputs, pieces = derivatives.outputs, list[tuple[Tensor, Tensor]]()

        def add(batch: BatchLoss) -> None:
            start = derivatives.residual.rows[batch.index].start
            segments = derivatives.residual.by_batch[batch.index]
            for call, segment in zip(batch.convex_calls, segments, strict=True):
                if call.noise and (blocks := call.noise_skews()) is not None:
                    scale = (call.scale * derivatives.shares[batch.index]).sqrt()[..., None, None]
                    blocks = (batches_in_data ** (2 / 3) * scale * blocks).detach()
                    pieces.append(_rows(blocks.flatten(0, -3), start))
                start += segment.root.shape.numel()

        with derivatives.objective.at(x, higher_order=True) as loss:
            loss.visit(add)
        pieces = pieces or [_rows(x.new_zeros(0, 1, 1), 0)]
        width = max(values.shape[1] for values, _ in pieces)
        self._values, self._places = (
            torch.cat([F.pad(each, (0, width - each.shape[1])) for each in own])
            for own in zip(*pieces, strict=True)
        )

    def __len__(self) -> int:
        return len(self._values)

    def _dense(self, values: Tensor, places: Tensor) -> Tensor:
        return values.new_zeros(len(values), self._outputs).scatter_add_(1, places, values)

    def all(self) -> Tensor:
        """Every ``uⱼ``."""
        return self._dense(self._values, self._places)

    def sample(self, count: int, generator: torch.Generator) -> Tensor:
        """Some ``uⱼ``, each scaled so that its cube is on average the whole sum."""
        sizes = self._values.norm(dim=1) ** 3
        totals = sizes.cumsum(0)
        drawn = totals[-1] * sizes.new_empty(count).uniform_(generator=generator)
        chosen = torch.searchsorted(totals, drawn).clamp_max_(len(self) - 1)
        gains = (totals[-1] / sizes[chosen]) ** (1 / 3)
        return self._dense(self._values[chosen] * gains[:, None], self._places[chosen])


def _rows(blocks: Tensor, start: int) -> tuple[Tensor, Tensor]:
    """The columns that are not zero, and the outputs to which their entries belong."""
    terms, size, _ = blocks.shape
    if size == 1:  # the outcomes then fold into one, which is zero for symmetric noise
        cubes = blocks**3
        total = cubes.sum(2, keepdim=True)
        is_skewed = total.abs() > epsilon(blocks, HALF_THE_DIGITS) * cubes.abs().sum(
            2, keepdim=True
        )
        blocks = total.sign() * total.abs() ** (1 / 3) * is_skewed
    places = torch.arange(start, start + terms * size, device=blocks.device).view(terms, 1, size)
    kept = blocks.mT.any(2)
    return blocks.mT[kept], places.expand_as(blocks.mT)[kept]
