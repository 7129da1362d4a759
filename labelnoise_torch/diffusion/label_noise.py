"""The gradient noise that noisy labels bring, from the user's own loss and batch size.

It lies in the normal space, so its limit is a deterministic flow. With ``A`` the Jacobian of the
residual, of shape ``(M, D)``, its covariance is

    Σ = Aᵀ W Wᵀ A            W of shape (M, M), with one block for each label

Mostly that is ``c H`` for a constant ``c``, and the drift is ``−(c/4) P S ∇ tr(S H)``.
"""

from collections.abc import Callable, Iterator
from typing import cast

import torch
import torch.nn.functional as F
from torch import Tensor

from ..losses import DiagonalRoot, LossCall, Root
from ..manifold import (
    HALF_THE_DIGITS,
    AssumptionError,
    Derivatives,
    Frame,
    Geometry,
    ResidualFrame,
    lyapunov_third,
)
from ..objective import BatchLoss, PointLoss, batch_size
from ..support.memory import require
from ..support.rounding import epsilon
from .drift import Dynamics, PointFunction
from .step_rule import StepRule

_SAME_CONSTANT = 1e-6  # weights that were computed in float32 agree to this
# On a batch taken twice, a term of a mean has half its weight, and a term of a sum all of it.
_BETWEEN_MEAN_AND_SUM = 0.75
_DIVISOR_SHARE = 0.05  # by which one flip may move the divisor, if batches are of another size


class LabelDynamics(Dynamics):
    """Label noise under SGD, with ``examples_per_step`` examples in each step."""

    def __init__(
        self,
        rule: StepRule,
        extra_drift: PointFunction | None,
        geometry: Geometry,
        examples_per_step: float,
    ) -> None:
        super().__init__(rule, extra_drift)
        self._constant, steps_per_epoch = noise_constant(geometry, examples_per_step)
        if self._constant is None:
            self._factor = _noise_factor(geometry, steps_per_epoch)

    def tangent_drifts(self, frame: Frame) -> tuple[Tensor, Tensor]:
        frame = cast(ResidualFrame, frame)  # noise_constant has refused any other loss
        if self._constant is not None:
            return torch.zeros_like(frame.x), -0.25 * self._constant * frame.trace_slope()
        rows = frame.eigenvalues.sqrt()[..., None] * (frame.output_axes @ self._factor)
        slope = frame.tangent(lyapunov_third(frame, rows @ rows.mT)[:, None])[:, 0]
        return torch.zeros_like(frame.x), -0.5 * slope


def _terms(
    derivatives: Derivatives, batch: BatchLoss
) -> Iterator[tuple[LossCall, Tensor, Root, int]]:
    """Each loss call, its scale in the whole loss, its root and its first row of ``A``."""
    row, share = derivatives.residual.rows[batch.index].start, derivatives.shares[batch.index]
    segments = derivatives.residual.by_batch[batch.index]
    for call, segment in zip(batch.convex_calls, segments, strict=True):
        yield call, call.scale * share, segment.root, row
        row += segment.root.shape.numel()


def _visit_terms(geometry: Geometry, use: Callable[[LossCall, Tensor, Root, int], None]) -> None:
    def on_batch(batch: BatchLoss) -> None:
        for term in _terms(geometry.derivatives, batch):
            use(*term)

    with geometry.objective.at(geometry.start, higher_order=True) as loss:
        loss.visit(on_batch)


def noise_constant(geometry: Geometry, examples_per_step: float) -> tuple[float | None, float]:
    """``c``, or ``None`` if ``Σ`` is no multiple of ``H``; and the number of steps in an epoch.

    Raises where the size of the noise cannot be told from this objective.
    """
    derivatives = geometry.derivatives
    if not derivatives.outputs:
        raise AssumptionError(
            derivatives.irregularity
            or "The limit of label noise needs a loss that is a fixed weighted sum of known "
            "losses, such as mse_loss. Write your own as a CustomLoss, and move a penalty to "
            "extra_drift, as weight decay does."
        )
    examples, has_noise, ratios = 0, False, list[Tensor | None]()

    def add(batch: BatchLoss) -> None:
        nonlocal examples, has_noise
        if any(call.shares_labels for call in batch.convex_calls):
            raise AssumptionError(
                "The limit takes the noise of two losses to be independent, but these get the "
                "same draw. Call perturb() once for each, or join them in one CustomLoss."
            )
        count = examples_in(loss, batch)
        if not examples and count != examples_per_step:
            _refuse_a_sum(loss, batch, count, examples_per_step)
            _refuse_a_moving_divisor(batch, count, examples_per_step)
        examples += count
        for call, scale, root, _ in _terms(derivatives, batch):
            has_noise = has_noise or bool(call.noise)
            ratios.append(_noise_over_curvature(call, scale, root))

    with geometry.objective.at(geometry.start, higher_order=True) as loss:
        loss.visit(add)
    if not has_noise:
        raise AssumptionError(
            "The size of the label noise is not known, as what perturb() returns is changed "
            "before it reaches the loss. Mask or scale the target first, and perturb it last."
        )
    steps_per_epoch, known = examples / examples_per_step, [r for r in ratios if r is not None]
    if len(known) < len(ratios):
        return None, steps_per_epoch
    least, most = (steps_per_epoch * torch.cat(known)).aminmax()
    return most.item() if most <= least * (1 + _SAME_CONSTANT) else None, steps_per_epoch


def _noise_over_curvature(call: LossCall, scale: Tensor, root: Root) -> Tensor | None:
    """For each term of a loss call, if the one is a multiple of the other."""
    ratio = call.noise_ratio() if call.noise else torch.zeros_like(scale)
    if ratio is None:
        return None
    # Terms without curvature, such as ignored tokens, have no say.
    is_curved = root.weights != 0
    is_curved = is_curved if isinstance(root, DiagonalRoot) else is_curved.any(-1)
    return (ratio * scale).detach().expand(is_curved.shape)[is_curved]


def _noise_factor(geometry: Geometry, steps_per_epoch: float) -> Tensor:
    """``W``."""
    outputs, blocks = geometry.derivatives.outputs, list[Tensor]()
    fix = "Use fewer examples, or a loss without weights, smoothing or soft targets."
    require(6 * outputs**2, geometry.start, "The covariance of this label noise", fix)

    def add(call: LossCall, scale: Tensor, root: Root, row: int) -> None:
        size = (steps_per_epoch * scale).sqrt()[..., None, None] if call.noise is not None else 0
        blocks.extend((call.noise_blocks() * size).detach().flatten(0, -3))

    _visit_terms(geometry, add)
    return torch.block_diag(*blocks)


class LabelSkew:
    """The third moment of the gradient noise, which Adam feels. A flipped label is lopsided: it is
    mostly right, and now and then far off.

        E[g ⊗ g ⊗ g] = Σⱼ gⱼ ⊗ gⱼ ⊗ gⱼ,      gⱼ = Aᵀ uⱼ

    Each ``uⱼ``, of shape ``(M,)``, stands for one outcome of one label, and is kept sparse. Their
    number is the length of this object, which is zero for symmetric noise.
    """

    def __init__(self, geometry: Geometry, steps_per_epoch: float) -> None:
        self._outputs, pieces = geometry.derivatives.outputs, list[tuple[Tensor, Tensor]]()

        def add(call: LossCall, scale: Tensor, root: Root, row: int) -> None:
            blocks = call.noise_skews() if call.noise else None
            if blocks is not None:
                blocks = steps_per_epoch ** (2 / 3) * scale.sqrt()[..., None, None] * blocks
                pieces.append(_sparse_columns(blocks.detach().flatten(0, -3), row))

        _visit_terms(geometry, add)
        pieces = pieces or [_sparse_columns(geometry.start.new_zeros(0, 1, 1), 0)]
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
        """Every ``uⱼ``, as a row."""
        return self._dense(self._values, self._places)

    def sample(self, count: int, generator: torch.Generator) -> Tensor:
        """Some ``uⱼ``, each scaled so that its cube is on average the whole sum."""
        sizes = self._values.norm(dim=1) ** 3
        totals = sizes.cumsum(0)
        drawn = totals[-1] * sizes.new_empty(count).uniform_(generator=generator)
        chosen = torch.searchsorted(totals, drawn).clamp_max_(len(self) - 1)
        gains = (totals[-1] / sizes[chosen]) ** (1 / 3)
        return self._dense(self._values[chosen] * gains[:, None], self._places[chosen])


def _sparse_columns(blocks: Tensor, start: int) -> tuple[Tensor, Tensor]:
    """For ``blocks`` of shape ``(labels, outputs of each, outcomes)`` from the row ``start`` on:
    the columns that are not zero, and the rows to which their entries belong."""
    labels, size, _ = blocks.shape
    if size == 1:  # the outcomes then fold into one, which is zero for symmetric noise
        cubes = blocks**3
        total, gross = cubes.sum(2, keepdim=True), cubes.abs().sum(2, keepdim=True)
        is_skewed = total.abs() > epsilon(blocks, HALF_THE_DIGITS) * gross
        blocks = total.sign() * total.abs() ** (1 / 3) * is_skewed
    places = torch.arange(start, start + labels * size, device=blocks.device).view(labels, 1, size)
    kept = blocks.mT.any(2)
    return blocks.mT[kept], places.expand_as(blocks.mT)[kept]


def _call_on_doubled(loss: PointLoss, batch: BatchLoss) -> LossCall | None:
    """The first loss call on every example twice over, or ``None`` if the batch does not have its
    examples along its first dimension."""
    examples = torch.arange(batch_size(batch.batch), device="cpu").repeat(2)
    doubled = loss.on_examples(batch, examples)
    return doubled.convex_calls[0] if doubled and doubled.convex_calls else None


def examples_in(loss: PointLoss, batch: BatchLoss) -> int:
    """How many examples a batch has, in the unit of ``batch_size``.

    For a loss on classes, those are the labels. For any other it is the length of the batch,
    whatever shape the outputs have been given, provided that they grow with it.
    """
    rows = batch_size(batch.batch)
    if not batch.convex_calls:
        return rows
    call = batch.convex_calls[0]
    labels = call.class_labels
    if labels is not None:
        return labels
    if len(call.outputs) == rows:
        return rows
    doubled = _call_on_doubled(loss, batch)
    if doubled is not None and doubled.outputs.numel() == 2 * call.outputs.numel():
        return rows
    return len(call.outputs)


def _refuse_a_sum(loss: PointLoss, batch: BatchLoss, examples: int, wanted: float) -> None:
    """A loss that sums over its batch depends on its size, so the data must have the run's."""
    call = batch.convex_calls[0]
    if call.reduction == "mean":
        return
    doubled = _call_on_doubled(loss, batch)
    if doubled is None:
        raise AssumptionError(
            f"The loss may sum over its batch of {examples}, which could not be checked, as it "
            f"fails on other batches. Give the Objective batches of batch_size={wanted:g}."
        )
    if doubled.scale.max() > _BETWEEN_MEAN_AND_SUM * call.scale.max():
        raise AssumptionError(
            f"The loss sums over its batch, so its scale is that of batches of {examples}, but "
            f"batch_size={wanted:g}. Give the Objective batches of the size that training uses, "
            "or average the loss."
        )


def _refuse_a_moving_divisor(batch: BatchLoss, examples: int, wanted: float) -> None:
    """Under class weights, a mean divides by the sum of the weights of the batch's labels."""
    for call in batch.convex_calls:
        if not call.depends_on_batching:
            continue
        weight, labels = call.options["weight"], call.target.flatten()
        typical = weight[labels[(labels >= 0) & (labels < len(weight))]].mean()
        if weight.max() - weight.min() > _DIVISOR_SHARE * min(examples, wanted) * typical:
            raise AssumptionError(
                f"Under class weights, flips move the divisor of a batch's loss, so that of "
                f"batches of {examples} is not that of batch_size={wanted:g}. Give the Objective "
                "batches of the size that training uses."
            )
