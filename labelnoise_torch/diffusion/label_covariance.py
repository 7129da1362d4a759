"""The gradient covariance that label noise brings, from the user's own loss and batch size."""

from collections.abc import Iterator

import torch
from torch import Tensor

from ..losses import DiagonalRoot, LossCall, Root
from ..manifold import AssumptionError, Derivatives
from ..objective import BatchLoss, PointLoss
from ..support.memory import require
from .examples import examples_in, taken_twice

_SAME_RTOL = 1e-6  # weights that were computed in float32 agree to this
# On a batch taken twice, a term of a mean has half its weight, and a term of a sum all of it.
_BETWEEN_MEAN_AND_SUM = 0.75
_DIVISOR_SHARE = 0.05  # by which one flip may move the divisor, if batches are of another size

_Term = tuple[LossCall, Tensor, Root]  # with its scale in the loss over all the data


class LabelCovariance:
    """``Σ = Aᵀ W Wᵀ A`` for batches of ``examples_per_step``. Mostly that is ``constant · H``."""

    def __init__(self, derivatives: Derivatives, x: Tensor, examples_per_step: float) -> None:
        if not derivatives.outputs:
            raise AssumptionError(
                derivatives.irregularity
                or "The limit of label noise needs a loss that is a fixed weighted sum of known "
                "losses, such as mse_loss. Write your own as a CustomLoss, and move a penalty to "
                "extra_drift, as weight decay does."
            )
        self._derivatives, self._examples_per_step = derivatives, examples_per_step
        self._examples, self._has_noise = 0, False
        self._ratios: list[Tensor | None] = []
        self._blocks: list[Tensor] = []
        with derivatives.objective.at(x, higher_order=True) as loss:
            loss.visit(lambda batch: self._add(loss, batch))
            if not self._has_noise:
                raise AssumptionError(
                    "The size of the label noise is not known, as what perturb() returns is "
                    "changed before it reaches the loss. Mask or scale the target first, and "
                    "perturb it last."
                )
            self.batches_in_data = self._examples / examples_per_step
            self.constant = self._constant()
            if self.constant is None:
                fix = "Use fewer examples, or a loss without weights, smoothing or soft targets."
                require(6 * derivatives.outputs**2, x, "The covariance of this label noise", fix)
                loss.visit(self._add_blocks)
                self.factor = torch.block_diag(*self._blocks)

    def _terms(self, batch: BatchLoss) -> Iterator[_Term]:
        segments = self._derivatives.residual.by_batch[batch.index]
        for call, segment in zip(batch.convex_calls, segments, strict=True):
            yield call, call.scale * self._derivatives.shares[batch.index], segment.root

    def _add(self, loss: PointLoss, batch: BatchLoss) -> None:
        if any(call.shares_labels for call in batch.convex_calls):
            raise AssumptionError(
                "The limit takes the noise of two losses to be independent, but these get the "
                "same draw. Call perturb() once for each, or join them in one CustomLoss."
            )
        examples = examples_in(loss, batch)
        if not self._examples and examples != self._examples_per_step:
            _refuse_a_sum(loss, batch, examples, self._examples_per_step)
            _refuse_a_moving_divisor(batch, examples, self._examples_per_step)
        self._examples += examples
        self._has_noise |= any(call.noise for call in batch.convex_calls)
        self._ratios += [_ratios(*term) for term in self._terms(batch)]

    def _constant(self) -> float | None:
        ratios = [each for each in self._ratios if each is not None]
        if len(ratios) < len(self._ratios):
            return None
        values = self.batches_in_data * torch.cat(ratios)
        return values.max().item() if values.max() <= values.min() * (1 + _SAME_RTOL) else None

    def _add_blocks(self, batch: BatchLoss) -> None:
        for call, scale, _ in self._terms(batch):
            size = (self.batches_in_data * scale).sqrt()[..., None, None]
            blocks = call.noise_blocks() * (call.noise is not None) * size
            self._blocks += blocks.detach().flatten(0, -3)


def _ratios(call: LossCall, scale: Tensor, root: Root) -> Tensor | None:
    ratio = call.noise_ratio() if call.noise else torch.zeros_like(scale)
    if ratio is None:
        return None
    # Terms without curvature, such as ignored tokens, have no say.
    is_curved = root.weights != 0
    is_curved = is_curved if isinstance(root, DiagonalRoot) else is_curved.any(-1)
    return (ratio * scale).detach().expand(is_curved.shape)[is_curved]


def _refuse_a_sum(loss: PointLoss, batch: BatchLoss, examples: int, wanted: float) -> None:
    """A loss that sums over its batch depends on its size, so the data must have the run's."""
    call = batch.convex_calls[0]
    if call.reduction == "mean":
        return
    scale = taken_twice(loss, batch).convex_calls[0].scale
    if scale.max() > _BETWEEN_MEAN_AND_SUM * call.scale.max():
        raise AssumptionError(
            f"The loss sums over its batch, so its scale is that of batches of {examples}, but "
            f"batch_size={wanted:g}. Give the Objective batches of the size that training uses, "
            "or average the loss."
        )


def _refuse_a_moving_divisor(batch: BatchLoss, examples: int, wanted: float) -> None:
    for call in (call for call in batch.convex_calls if call.depends_on_batching):
        weight, labels = call.options["weight"], call.target.flatten()
        typical = weight[labels[(labels >= 0) & (labels < len(weight))]].mean()
        if weight.max() - weight.min() > _DIVISOR_SHARE * min(examples, wanted) * typical:
            raise AssumptionError(
                f"Under class weights, flips move the divisor of a batch's loss, so that of "
                f"batches of {examples} is not that of batch_size={wanted:g}. Give the Objective "
                "batches of the size that training uses."
            )
