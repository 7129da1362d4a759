"""The objective at one point: the loss of each batch, and passes over the data.

    mean(f) = Σ_b w_b f(ℓ_b) / Σ_b w_b

``ℓ_b`` is the ``BatchLoss`` of batch ``b``, ``w_b`` its weight, and ``f`` anything that is measured
on it: its value, its gradient ``(D,)``, or a Hessian product. The sums span all ranks.
"""

import math
from collections.abc import Callable, Iterable, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager
from dataclasses import dataclass, field, replace
from functools import lru_cache, partial
from typing import Any, TypeVar

import torch
from torch import Tensor

from ..losses import perturb_stand_in
from ..noise import LabelNoise
from ..support.failures import users_code
from ..support.internals import watching_operations
from ..support.progress import progress
from ..support.randomness import generator_for, normal, rewound_generators
from .averaging import Run, average
from .batch_loss import SKIPPED, WEIGHTS, BatchLoss, Cost
from .batches import EMPTY, Pieces, known_length, on_guessed_batches, prepared, take
from .checks import Check, CheckCache
from .model_state import HeldModel, ModelState
from .ranks import Ranks
from .recorder import Evaluation, Labels, Recorder

T = TypeVar("T")
L = TypeVar("L", bound=Labels)
_COST = Check[Cost]("cost of a batch")
_END = object()
# Against the size of the weights: enough to leave a minimiser, too little to change the loss much.
_NEARBY = 0.01
# In units of ``spread``: so far that a head of zeros, say, cannot make the loss look simple.
_FAR = 2.0


@dataclass(eq=False, repr=False)
class PointLoss:
    """An objective while its model is held at ``x``, as ``ObjectiveSpec.at`` gives it.

    The graph of a single batch is built once and kept. Several batches stream, one at a time.
    """

    x: Tensor
    leaves: list[Tensor]  # the slices of x, which the model has in place of its parameters
    state: ModelState
    data: Iterable[Any]
    loss_of: Callable[[Any], Tensor]
    ranks: Ranks
    checks: CheckCache
    is_opaque: bool
    noise: LabelNoise | None
    group: int | None
    higher_order: bool
    isolation: HeldModel
    seed: Callable[[int], None]  # seeds the global generators, which are put back afterwards
    moved: Callable[..., AbstractContextManager["PointLoss"]]  # ``ObjectiveSpec.alone_at``
    checks_here: CheckCache = field(default_factory=CheckCache)  # which hold only at this point
    caveats: set[str] = field(default_factory=set)  # words for the route of a result

    def __post_init__(self) -> None:
        self.is_single = known_length(self.data) == 1
        self._first: BatchLoss | None = None
        self._weights_seen: list[float] | None = None
        self._checksum: Tensor | None = None

    @property
    def is_noisy(self) -> bool:
        return self.noise is not None

    def over(self, data: Iterable[Any]) -> "PointLoss":
        """The same model at the same point, on other batches that weigh by the same rule."""
        return replace(self, data=data)

    def evaluate(self, batch: Any, index: int) -> BatchLoss:
        """The loss of one batch, averaged over the label noise. ``index`` seeds its draws."""
        run = partial(self._run, batch, index)
        if self.noise is None:
            return run(Labels)[0]
        far_away = partial(self._far_away, batch, index)
        return average(run, far_away, self.noise, self.checks, self.group)

    def if_weighted(self, batch: Any, index: int) -> BatchLoss | None:
        """As ``evaluate``, for a measurement: ``None`` if the batch has no weight in the mean."""
        loss = self.evaluate(batch, index)
        return _usable(loss, must_be_finite=True) if loss.weight else None

    def on_examples(self, batch: BatchLoss, examples: Tensor) -> BatchLoss | None:
        """The loss on these rows of a batch, which may repeat; or ``None`` if the batch cannot be
        cut, or the loss rejects the result."""
        with on_guessed_batches():
            return self.evaluate(take(batch.batch, examples), batch.index)
        return None

    def _run(
        self, batch: Any, index: int, policy: Callable[[Evaluation], L]
    ) -> tuple[BatchLoss, L]:
        """Call the user's loss under a ``Recorder``. It is called again if that shows something
        that should have been known beforehand, such as that it takes derivatives itself."""
        widens = any(p.dtype != self.x.dtype for p in self.state.parameters)
        while True:
            self.isolation.rewind()
            evaluation = Evaluation(self.isolation, self.checks, index, widens, self.higher_order)
            labels = policy(evaluation)
            recorder = Recorder(labels, evaluation)
            private = prepared(batch, self.x)
            self.seed(2 * index)
            token = perturb_stand_in.set(labels.perturb)
            try:
                with recorder, users_code:
                    value = self.loss_of(private)
            finally:
                perturb_stand_in.reset(token)
            if value is SKIPPED:
                return BatchLoss(self.x.new_zeros(()), [], self.leaves, batch, index, None), labels
            if recorder.finish(value) and labels.finish():
                break
        loss = BatchLoss(
            _scalar(value),
            [] if self.is_opaque else labels.calls,
            self.leaves,
            batch,
            index,
            self.checks.known(WEIGHTS) or BatchLoss.terms,
            stops_gradients=evaluation.stops_gradients,
            has_batch_statistics=recorder.has_batch_statistics,
            own_noises=recorder.own_noises,
            keeps_dropout=recorder.keeps_dropout,
        )
        return loss, labels

    @contextmanager
    def _far_away(self, batch: Any, index: int) -> Iterator[Run[Any]]:
        """Hold the model at a far point, and give the way to evaluate this batch there."""
        with self.moved(self.distant_point(_FAR)) as there:
            yield partial(there._run, batch, index)

    def batches(self) -> Iterator[tuple[int, Any]]:
        """Each batch with its index. A loader's random augmentations are the same at every pass."""
        if isinstance(self.data, list):
            yield from enumerate(self.data)
            return
        if isinstance(pieces := self.data, Pieces):  # the whole batches keep their own seeds
            whole = self.over(pieces.whole).batches()
            yield from enumerate(piece for _, batch in whole for piece in pieces.of(batch))
            return
        lifted, generators = self.isolation.lifted, ExitStack()
        try:
            with lifted():
                generators.enter_context(rewound_generators(self.data))
                self.seed(1)
                with users_code:
                    source = iter(self.data)
                    batch = next(source, _END)
            index = 0
            while batch is not _END:
                yield index, batch
                index += 1
                with lifted(), users_code:
                    self.seed(2 * index + 1)
                    batch = next(source, _END)
        finally:
            with lifted():
                generators.close()

    def first(self) -> BatchLoss | None:
        """The first batch that has any weight, which the next pass reuses. A rank may have none."""
        if self._first is None:
            losses = (self.evaluate(batch, index) for index, batch in self.batches())
            self._first = next((each for each in losses if each.weight), None)
        return self._first

    def release(self) -> None:
        """Let go of the graph that is kept for the first batch."""
        self._first = None

    def release_unaveraged(self) -> None:
        """Likewise, if that graph still lacks the mean over its labels."""
        if self._first is not None and self._first.awaits_average:
            self.release()

    def holds_everywhere(self, condition: Callable[[BatchLoss], bool]) -> bool:
        """Whether the first batch of every rank meets the ``condition``."""
        first = self.first()
        return not self.ranks.total(first is not None and not condition(first))

    def visit(self, use: Callable[[BatchLoss], None], must_be_finite: bool = True) -> None:
        """One pass over the batches of this rank that have any weight. A callback, unlike a loop,
        lets each graph go before the next is built."""
        if self.is_single:
            if (only := self.first()) is not None:
                use(_usable(only, must_be_finite))
            return
        weights, checksum = [], self.x.new_zeros(())
        with progress("batches", known_length(self.data)) as bar:
            for index, batch in self.batches():
                kept = self._first
                loss = kept if kept and kept.index == index else self.evaluate(batch, index)
                self._first = kept = None
                weights.append(loss.weight)
                if loss.weight:
                    use(_usable(loss, must_be_finite))
                    checksum = checksum + loss.value.detach()
                del loss
                bar.update()
        if self._weights_seen not in (None, weights):
            raise ValueError("data gave other batches on a second pass. Pass list(data).")
        self._weights_seen, self._checksum = weights, checksum

    def checksums(self) -> tuple[float, float]:
        """Two numbers that change with the weights, the buffers or this rank's data: the norm of
        the point, and the sum of the batches' losses. After any pass they need no other."""
        if self.is_single:
            self._checksum = None if (only := self.first()) is None else only.value.detach()
        elif self._checksum is None:
            self.visit(lambda _: None)
        return self.x.norm().item(), float(self._checksum or 0)

    def reusing(self, build: Callable[[BatchLoss], T]) -> Callable[[BatchLoss], T]:
        """``build``, which keeps its result between passes where there is a single batch."""
        return lru_cache(maxsize=1)(build) if self.is_single else build

    def mean(
        self, of: Callable[[BatchLoss], Tensor], like: Tensor, must_be_finite: bool = True
    ) -> Tensor:
        """The weighted mean over all batches of all ranks, which has the shape of ``like``."""
        if self.is_single and self.ranks.size == 1:
            if (only := self.first()) is None:
                raise ValueError(EMPTY)
            return of(_usable(only, must_be_finite))
        total, weights = torch.zeros_like(like), []

        def add(batch: BatchLoss) -> None:
            total.add_(of(batch), alpha=batch.weight)
            weights.append(batch.weight)

        self.visit(add, must_be_finite)
        total, weight = self.ranks.sum(total), self.ranks.total(sum(weights))
        if not weight:
            raise ValueError(EMPTY)
        return total / weight

    def value(self) -> Tensor:
        return self.mean(BatchLoss.mean_value, self.x.new_zeros(()))

    def gradient(self) -> Tensor:
        return self.mean(BatchLoss.gradient, self.x)

    def draws(self) -> int:
        """How many draws of the labels the batches so far have rested on, on any rank. It is 0
        where the mean over the labels is exact."""
        return max(self.ranks.gather(self.checks.draws)) if self.noise else 0

    def nearby_point(self) -> Tensor:
        """A fixed point for checks, which at a minimiser would compare nothing but rounding."""
        size = self.x.square().mean().sqrt().item() or 1.0
        noise = normal(self.x.shape, self.x, generator_for(self.x.device, "nearby"))
        return self.x + _NEARBY * size * noise

    def spread(self) -> Tensor:
        """For each entry of ``x``, ``1 / √fan_in``: the scale of a fresh initialisation."""
        fans_in = (math.prod(leaf.shape[1:]) or 1 for leaf in self.leaves)
        sizes = zip(self.state.sizes, fans_in, strict=True)
        return torch.cat([self.x.new_full((size,), inputs**-0.5) for size, inputs in sizes])

    def distant_point(self, distance: float) -> Tensor:
        """A fixed point at which each entry has moved by about ``distance`` times its spread."""
        steps = normal(self.x.shape, self.x, generator_for(self.x.device, "far"))
        return self.x + distance * self.spread() * steps


def cost_of_first_batch(loss: PointLoss) -> Cost:
    """What its forward pass costs. It is counted once for each objective."""

    def count() -> Cost:
        cost = Cost()
        index, batch = next(loss.batches(), (0, None))
        if batch is not None:
            with watching_operations(cost.add):
                loss.evaluate(batch, index)
        return cost

    return loss.checks.verdict(_COST, count)


def _scalar(value: Any) -> Tensor:
    if not isinstance(value, Tensor) or value.numel() != 1:
        found = tuple(value.shape) if isinstance(value, Tensor) else type(value).__name__
        raise ValueError(f"The loss must be a scalar tensor, got {found}. Return its mean.")
    return value.reshape(()) if value.dim() else value


def _usable(batch: BatchLoss, must_be_finite: bool) -> BatchLoss:
    """The batch, unless its loss cannot be measured."""
    if must_be_finite and not batch.value.isfinite():
        raise FloatingPointError(
            f"The loss is {batch.value.item()} on batch {batch.index}. "
            "Check the data, and whether training has diverged."
        )
    if batch.keeps_dropout:
        raise ValueError(
            "Dropout runs inside activation checkpointing, where it cannot be turned off without "
            "changing the rest of the loss. Turn checkpointing off for the measurement, or use an "
            "nn.Dropout layer there in place of the function."
        )
    if not batch.value.requires_grad:
        raise ValueError(
            "The loss does not depend on the trainable parameters. "
            "Check that it is not computed under no_grad, or detached."
        )
    return batch
