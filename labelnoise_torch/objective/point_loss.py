"""The loss at one point, and passes over its data."""

import copy
import functools
import math
from collections.abc import Callable, Iterable, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager
from typing import TYPE_CHECKING, Any, TypeVar

import torch
from torch import Tensor

from ..losses import perturb_stand_in
from ..support.failures import users_code
from ..support.progress import progress
from ..support.randomness import generator_for, normal, rewound_generators
from .averaging import average
from .batch_loss import BatchLoss
from .batches import Pieces, prepared
from .label_trials import L, LabelledBatch, Run
from .labels import Labels
from .loaders import EMPTY, known_length
from .model_state import Held
from .recorder import Recorder

if TYPE_CHECKING:
    from .spec import ObjectiveSpec

T = TypeVar("T")
SKIPPED = object()  # in place of the loss of a batch that training leaves out
_END = object()
# Against the size of the weights: enough to leave a minimiser, too little to change the loss much.
_NEARBY = 0.01
_FAR = 2.0  # against the weights that keep the size of a signal


class PointLoss:
    """An objective while its model is held at ``x``, whose pieces are the ``leaves``.

    A single batch is evaluated once. Several stream, one at a time.
    """

    def __init__(
        self,
        objective: "ObjectiveSpec",
        x: Tensor,
        leaves: list[Tensor],
        isolation: Held,
        seed: Callable[[int], None],
        higher_order: bool,
    ) -> None:
        self.x, self.leaves, self.data = x, leaves, objective.batches
        self.state, self.ranks = objective.state, objective.ranks
        self.checks, self.is_opaque = objective.checks, objective.is_opaque
        self.is_single = known_length(self.data) == 1
        # For each set of unfamiliar operations, whether autograd's second derivative is right.
        self.trusted_kinds: dict[frozenset[str], bool] = {}
        self.caveats: set[str] = set()
        self._objective, self.isolation, self._seed = objective, isolation, seed
        self._higher_order = higher_order
        self._held: BatchLoss | None = None
        self._seen: list[float] | None = None

    def over(self, data: Iterable[Any]) -> "PointLoss":
        """The same model at the same point, on other batches that weigh by the same rule."""
        other = copy.copy(self)
        other.data, other.is_single = data, known_length(data) == 1
        other._held = other._seen = None
        return other

    def moved(self, x: Tensor) -> AbstractContextManager["PointLoss"]:
        """The loss at another point, on this rank alone."""
        return self._objective.alone_at(x)

    def nearby_point(self) -> Tensor:
        """A point for trials, which at a minimiser would compare nothing but rounding."""
        size = self.x.square().mean().sqrt().item() or 1.0
        noise = normal(self.x.shape, self.x, generator_for(self.x.device, "nearby"))
        return self.x + _NEARBY * size * noise

    def spread(self) -> Tensor:
        """For each parameter, the size that would keep the size of a signal."""
        sizes = [(leaf.numel(), math.prod(leaf.shape[1:]) or 1) for leaf in self.leaves]
        return torch.cat([self.x.new_full((size,), inputs**-0.5) for size, inputs in sizes])

    def distant_point(self, distance: float) -> Tensor:
        """Each parameter moves by so many times its ``spread``."""
        steps = normal(self.x.shape, self.x, generator_for(self.x.device, "far"))
        return self.x + distance * self.spread() * steps

    @property
    def is_noisy(self) -> bool:
        return self._objective.noise is not None

    def release(self) -> None:
        """Let go of the graph that is kept for the first batch."""
        self._held = None

    def release_unaveraged(self) -> None:
        if self._held is not None and self._held.awaits_average:
            self.release()

    def draws(self) -> int:
        """The draws of the labels on which the batches so far have rested, on any rank."""
        return max(self.ranks.gather(self.checks.draws)) if self._objective.noise else 0

    def evaluate(self, batch: Any, index: int) -> BatchLoss:
        run, noise = functools.partial(self._run, batch, index), self._objective.noise
        if noise is None:
            return run(Labels)[0]
        elsewhere = functools.partial(self._elsewhere, batch, index)
        return average(LabelledBatch(run, noise, self.checks), self._objective.group, elsewhere)

    @contextmanager
    def _elsewhere(self, batch: Any, index: int) -> Iterator[Run[Any]]:
        """The batch far from here, where a head of zeros, say, cannot make it look simple."""
        with self.moved(self.distant_point(_FAR)) as there:
            yield functools.partial(there._run, batch, index)

    def _run(self, batch: Any, index: int, make: Callable[[], L]) -> tuple[BatchLoss, L]:
        objective, dtype = self._objective, self.x.dtype
        widen = any(p.dtype != dtype for p in self.state.parameters)
        while True:
            labels = make()
            self.isolation.rewind()
            held = self.isolation
            recorder = Recorder(
                labels,
                index,
                self.checks,
                held.stand_ins,
                dtype,
                held.unshare,
                widen,
                self._higher_order,
            )
            private = prepared(batch, self.x)
            self._seed(2 * index)
            token = perturb_stand_in.set(labels.perturb)
            try:
                with recorder, users_code:
                    value = objective.loss_of(private)
            finally:
                perturb_stand_in.reset(token)
            if value is SKIPPED or recorder.finish():
                break
        if value is SKIPPED:
            return BatchLoss(self.x.new_zeros(()), [], self.leaves, batch, index, None), labels
        if not isinstance(value, Tensor) or value.numel() != 1:
            found = tuple(value.shape) if isinstance(value, Tensor) else type(value).__name__
            raise ValueError(f"The loss must be a scalar tensor, got {found}. Return its mean.")
        value = value.reshape(()) if value.dim() else value
        calls = [] if objective.is_opaque else recorder.calls
        weigh = self.checks.weigh or BatchLoss.terms
        result = BatchLoss(value, calls, self.leaves, batch, index, weigh)
        result.stops_gradients = recorder.stop_gradients.are_used
        result.has_batch_statistics = recorder.has_batch_statistics
        result.own_noises = recorder.own_noises
        return result, labels

    def batches(self) -> Iterator[tuple[int, Any]]:
        if isinstance(self.data, list):
            yield from enumerate(self.data)
            return
        if isinstance(pieces := self.data, Pieces):  # cut from batches that are seeded as ever
            whole = self.over(pieces.whole).batches()
            yield from enumerate(piece for _, batch in whole for piece in pieces.of(batch))
            return
        lifted, generators = self.isolation.lifted, ExitStack()
        try:
            with lifted():
                generators.enter_context(rewound_generators(self.data))
                self._seed(1)
                batch = next(source := iter(self.data), _END)
            index = 0
            while batch is not _END:
                yield index, batch
                index += 1
                with lifted():
                    self._seed(2 * index + 1)
                    batch = next(source, _END)
        finally:
            with lifted():
                generators.close()

    def first(self) -> BatchLoss | None:
        """The first batch that has terms, which the next pass reuses. A rank may have none."""
        if self._held is None:
            losses = (self.evaluate(batch, index) for index, batch in self.batches())
            self._held = next((each for each in losses if each.weight), None)
        return self._held

    def holds_everywhere(self, test: Callable[[BatchLoss], bool]) -> bool:
        """Whether the first batch of every rank passes ``test``."""
        first = self.first()
        return not self.ranks.total(first is not None and not test(first))

    def visit(self, use: Callable[[BatchLoss], None], must_be_finite: bool = True) -> None:
        """One pass. A callback, unlike a loop, lets each graph go before the next is built."""
        if self.is_single:
            if (only := self.first()) is not None:
                use(_checked(only, must_be_finite))
            return
        seen = []
        with progress("batches", known_length(self.data)) as bar:
            for index, batch in self.batches():
                held = self._held
                loss = held if held and held.index == index else self.evaluate(batch, index)
                self._held = held = None
                seen.append(loss.weight)
                if loss.weight:
                    use(_checked(loss, must_be_finite))
                del loss
                bar.update()
        if self._seen not in (None, seen):
            raise ValueError("data gave other batches on a second pass. Pass list(data).")
        self._seen = seen

    def reusing(self, build: Callable[[BatchLoss], T]) -> Callable[[BatchLoss], T]:
        """``build``, which keeps its result between passes where there is a single batch."""
        return functools.lru_cache(maxsize=1)(build) if self.is_single else build

    def mean(
        self, of: Callable[[BatchLoss], Tensor], like: Tensor, must_be_finite: bool = True
    ) -> Tensor:
        """The weighted mean over all batches of all ranks, which has the shape of ``like``."""
        if self.is_single and self.ranks.size == 1:
            if (only := self.first()) is None:
                raise ValueError(EMPTY)
            return of(_checked(only, must_be_finite))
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


def _checked(batch: BatchLoss, must_be_finite: bool) -> BatchLoss:
    if must_be_finite and not batch.value.isfinite():
        raise FloatingPointError(
            f"The loss is {batch.value.item()} on batch {batch.index}. "
            "Check the data, and whether training has diverged."
        )
    if not batch.value.requires_grad:
        raise ValueError(
            "The loss does not depend on the trainable parameters. "
            "Check that it is not computed under no_grad, or detached."
        )
    return batch
