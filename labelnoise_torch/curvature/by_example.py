"""The trace of each example's own loss.

The estimator of ``trace_parts.py`` already has a column for each example. Here it takes a pass for
each direction where those are few, which is exact, and else probes until the *vector* of the traces
has the relative error ``rtol``. Examples that it cannot tell apart are measured one at a time.
"""

import math
import warnings
from dataclasses import dataclass, replace

import torch
from torch import Tensor

from .. import accelerators
from ..objective import (
    EMPTY,
    BatchLoss,
    ObjectiveSpec,
    Pieces,
    PointLoss,
    Ranks,
    UncuttableError,
    batch_size,
    in_pieces,
    within_memory,
)
from ..per_example import Layout
from ..support.progress import progress
from ..support.rounding import SAME_DERIVATIVE
from .batch_split import BatchSplit
from .estimator import estimate
from .quick_trace import QuickTraceEstimator
from .trace_methods import Request, traces_within
from .trace_parts import Norms, Remainder, TraceEstimator

# Up to so many directions are always enumerated, and more once as many probes would be needed.
_FEW_DIRECTIONS = 64
_BUDGET = 1000
# A model up to this size is copied, so that it may go on training. A loop that keeps its estimates
# would fill the memory with copies of a larger one.
_LARGEST_COPY = 2**19


@dataclass(frozen=True)
class ByExample:
    """What a trace has measured, kept for a later call. ``x`` is ``None`` for the model's own
    weights. The ``checksums`` are those of the loss then."""

    objective: ObjectiveSpec
    x: Tensor | None
    checksums: tuple[float, float]
    method: str
    request: Request

    def detached(self) -> "ByExample":
        """With a copy of the model's tensors, if they are few."""
        state = self.objective.state
        if state.total > _LARGEST_COPY or state.shards:
            return self
        x = None if self.x is None else self.x.detach().clone()
        return replace(self, objective=replace(self.objective, state=state.copied()), x=x)

    def __call__(self) -> tuple[Tensor, Tensor]:
        """The traces and their errors. All ranks call this together, and each gets its own."""
        objective = self.objective
        if objective.state.shards:
            raise ValueError("For by_example, load a checkpoint into an unsharded model.")
        if objective.state.statistics:
            raise ValueError(
                "Under batch statistics an example has no loss of its own. For by_example, measure "
                "after model.eval(), or pass batch_statistics=False to the Objective."
            )
        x = objective.checked_point(self.x)
        found = within_memory(objective, lambda fitting: self._by_columns(fitting, x), x)
        if found is None:
            found = self._one_by_one(x)
        values, errors = found.to(x)
        return values, errors

    def _by_columns(self, fitting: ObjectiveSpec, x: Tensor) -> Tensor | None:
        """Of shape ``(2, examples)``, or ``None`` if the examples cannot be told apart."""
        request = self.request
        with fitting.at(x) as loss:
            loss.first()  # which shows whether the labels have to be sampled
            kind = _QuickExampleEstimator if accelerators.are_enabled() else _ExampleEstimator
            estimator, is_rescaled = (
                kind(loss, request),
                fitting.loss_of is not self.objective.loss_of,
            )
            is_tried = not (is_rescaled or loss.draws())
            converged = is_tried and estimate(estimator, request.rtol, _BUDGET)
            self._refuse_changes(loss)
            if not (is_tried and estimator.tells_apart()):
                return None
            columns, found = estimator.by_example(), [torch.zeros(2, 0, device="cpu").double()]
            for index, batch in loss.batches():
                if index not in columns:
                    found.append(found[0].new_full((2, batch_size(batch)), math.nan))
                    continue
                weights, values, variances = columns[index]
                divisors = weights.sum() if estimator.is_sum else weights
                found.append(torch.stack([values, variances.sqrt()]) / divisors)
        if not converged and request.rtol:
            warnings.warn(
                f"by_example has not reached rtol={request.rtol:g} in {_BUDGET:,} probes. "
                "by_example_stderr has the error of each.",
                stacklevel=1,
            )
        return torch.cat(found, 1)

    def _refuse_changes(self, loss: PointLoss) -> None:
        pairs = zip(loss.checksums(), self.checksums, strict=True)
        if loss.ranks.total(not all(math.isclose(*pair, rel_tol=1e-6) for pair in pairs)):
            raise ValueError(
                "The model or the data has changed since this trace was measured. Read by_example "
                "before you train or load, or call hessian_trace again."
            )

    def _one_by_one(self, x: Tensor) -> Tensor:
        objective, found = self.objective, []
        try:
            in_pieces(objective, x, 1)  # only for its check, as it would rescale a sum
        except UncuttableError as reason:
            raise ValueError(
                f"The trace cannot be split by example, as {reason}. Make an Objective for each "
                "example, if their losses alone are what you want."
            ) from None
        singles = replace(objective.as_on_first_rank(), weight_fn=None)
        with singles.on(Pieces(objective.batches, 1), Ranks()).alone_at(x) as loss:
            examples = [example for _, example in loss.batches()]
        with objective.ranks.together(), progress("examples", len(examples)) as bar:
            for example in examples:
                try:
                    (own,) = traces_within(
                        singles.on([example], Ranks()), x, self.method, self.request
                    )
                    found.append((own.estimate.value, own.estimate.stderr))
                except ValueError as error:
                    if str(error) != EMPTY:
                        raise
                    found.append((math.nan, math.nan))
                bar.update()
        return torch.tensor(found, dtype=torch.float64, device="cpu").view(-1, 2).T


class _ExampleEstimator(TraceEstimator):
    """It stops after its pilot unless it ``tells_apart`` the examples."""

    title = "trace by example"
    is_sum = False  # so an example's loss is its part of the batch's, and is not divided

    def __init__(self, loss: PointLoss, request: Request) -> None:
        super().__init__(loss, request.matrix, True, request.scales[0], request.seed)
        self._is_in_order, self._examples = True, dict[int, int]()
        for part in self.parts:
            if isinstance(part, Norms):
                part.pilot = _FEW_DIRECTIONS
            elif isinstance(part, Remainder) and part.name == "remainder":
                part.enumerates = _FEW_DIRECTIONS

    def set_up(self, batch: BatchLoss) -> BatchSplit:
        split = super().set_up(batch)
        layout = split.norms["norms"].layout if split.norms else Layout(1)
        if layout.examples > 1 and max(self._examples.values(), default=1) == 1:
            self._is_in_order = self._try_one_example(batch, layout)
        is_pooled = layout.examples == 1
        self._examples[batch.index] = batch_size(batch.batch) if is_pooled else layout.examples
        return split

    def size_of(self, value: Tensor) -> Tensor:
        squares = sum(each.values.square().sum().item() for each in self.by_example().values())
        return value.new_tensor(math.sqrt(self.loss.ranks.total(squares)) / self.weight)

    def is_within(self, rtol: float) -> bool:
        return not self.tells_apart() or super().is_within(rtol)

    def tells_apart(self) -> bool:
        """Whether there is a column for each example, in their order, on all ranks."""
        columns = {index: len(each.values) for index, each in self.by_example().items()}
        return not self.loss.ranks.total(columns != self._examples or not self._is_in_order)

    def _try_one_example(self, batch: BatchLoss, layout: Layout) -> bool:
        """Whether it has its outputs alone too. It also finds ``is_sum``, by whether its curvature
        doubles in a batch that has it twice."""
        self.is_sum = all(call.reduction == "sum" for call in batch.convex_calls)
        if layout != Layout(batch_size(batch.batch)):  # such as time-major sequences
            return True
        rows = sum(layout.arrange(root.weights).flatten(1).sum(1) for root in batch.roots())
        chosen = torch.as_tensor(rows, device="cpu").argmax()[None]
        once, twice = (self.loss.on_examples(batch, chosen.repeat(count)) for count in (1, 2))
        if once is None or twice is None:
            return True
        self.is_sum = math.isclose(_curvature(twice), 2 * _curvature(once), rel_tol=SAME_DERIVATIVE)
        if not (
            self.is_sum
            or math.isclose(_curvature(twice), _curvature(once), rel_tol=SAME_DERIVATIVE)
        ):
            return False  # it adds a sum to a mean
        pairs = zip(once.outputs, batch.outputs, strict=False)
        return all(_is_same(alone, layout.arrange(whole)[int(chosen)]) for alone, whole in pairs)


class _QuickExampleEstimator(_ExampleEstimator, QuickTraceEstimator):
    """With the accelerators."""


def _is_same(found: Tensor, expected: Tensor) -> bool:
    slack = SAME_DERIVATIVE * expected.norm()
    return found.shape == expected.shape and bool((found - expected).norm() <= slack)


def _curvature(batch: BatchLoss) -> float:
    return sum(root.weights.sum().item() for root in batch.roots())
