"""The gradient covariance that label noise brings, from the user's own loss and batch size."""

import torch
from torch import Tensor

from ..curvature.batches import batch_size, take
from ..support.memory import require
from .landscape import AssumptionError, Landscape, Target


class LabelCovariance:
    """``Σ = Aᵀ W Wᵀ A`` for batches of ``examples_per_step``. Mostly that is ``constant · H``."""

    def __init__(self, landscape: Landscape, x: Tensor, examples_per_step: float) -> None:
        if not landscape.has_residual:
            raise AssumptionError(
                "The limit of label noise needs a loss that is a fixed weighted sum of mse_loss or "
                "the cross-entropies. Move a penalty to extra_drift, as weight decay does."
            )
        self._targets = [target for own in landscape.targets.values() for target in own]
        if not any(target.part.call.noise for target in self._targets):
            raise AssumptionError(
                "The size of the label noise is not known, as what perturb() returns is changed "
                "before it reaches the loss. Mask or scale the target first, and perturb it last."
            )
        examples = sum(own[0].part.call.examples for own in landscape.targets.values())
        _refuse_other_batch_size(landscape, x, examples_per_step)
        self._per_step = examples / examples_per_step
        self.constant = self._constant()
        if self.constant is None:
            fix = "Use fewer examples, or a loss without weights, smoothing or soft targets."
            require(6 * landscape.outputs**2, x, "The covariance of this label noise", fix)
            self.factor = torch.block_diag(*(b for t in self._targets for b in self._blocks(t)))

    def _constant(self) -> float | None:
        constants = []
        for target in self._targets:
            call = target.part.call
            ratio = call.noise_ratio() if call.noise else torch.zeros_like(target.scale)
            if ratio is None:
                return None
            # Terms without curvature, such as ignored tokens, have no say.
            is_curved = target.root.apply(target.ideal.new_ones(target.root.shape)) != 0
            is_curved = is_curved.any(-1) if is_curved.shape != target.root.shape else is_curved
            constants.append((ratio * target.scale).expand(is_curved.shape)[is_curved])
        values = self._per_step * torch.cat(constants)
        return values.max().item() if values.max() <= values.min() * (1 + 1e-6) else None

    def _blocks(self, target: Target) -> Tensor:
        call = target.part.call
        blocks = call.noise_blocks() * (call.noise is not None)
        return (blocks * (self._per_step * target.scale).sqrt()[..., None, None]).flatten(0, -3)


def _refuse_other_batch_size(landscape: Landscape, x: Tensor, examples_per_step: float) -> None:
    """A loss that sums over its batch depends on its size, so the data must have the run's."""
    index, (first, *_) = next(iter(landscape.targets.items()))
    batch, call = landscape.loss.batches[index], first.part.call  # type: ignore[index]
    if call.reduction == "mean" or call.examples == examples_per_step:
        return
    twice = take(batch, torch.arange(batch_size(batch)).repeat(2))
    with landscape.loss.at(x) as session:
        scale = session.evaluate(twice, index).parts[0].scale
    if scale.max() > 0.75 * first.part.scale.max():
        raise AssumptionError(
            f"The loss sums over its batch, so its scale is that of batches of {call.examples}, "
            f"but batch_size={examples_per_step:g}. Give the Objective batches of the size that "
            "training uses, or average the loss."
        )
