"""The training loss behind an ``Objective``, and passes over its data at one point."""

import copy
from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack, contextmanager
from typing import Any, Generic, TypeVar

import torch
from torch import Tensor

from ..losses.interception import perturb_stand_in
from ..noise import LabelNoise
from ..support.progress import progress
from ..support.randomness import borrowed_global_state, rewound_generators
from .batches import EMPTY, known_length, prepared
from .elementary import HIGHER_ORDER, SECOND_ORDER
from .evaluation import Evaluation
from .ranks import Ranks
from .recorder import LabelRoute, Recorder
from .sandbox import Sandbox

T = TypeVar("T")
_END = object()


class TrainingLoss:
    """A model, its data and its loss. With several ``ranks``, ``batches`` is this rank's share."""

    def __init__(
        self,
        sandbox: Sandbox,
        batches: Iterable[Any],
        batch_loss: Callable[[Any], Tensor],
        ranks: Ranks | None = None,
        is_opaque: bool = False,
    ) -> None:
        self.sandbox, self.batches, self.batch_loss = sandbox, batches, batch_loss
        self.ranks = ranks or Ranks()
        self.is_opaque = is_opaque  # known losses inside it are not looked at
        self.noise: LabelNoise | None = None
        self.route = LabelRoute()

    def replace(self, **attributes: Any) -> "TrainingLoss":
        other = copy.copy(self)
        vars(other).update(attributes)
        return other

    def vector(self, name: str, value: Tensor | None) -> Tensor:
        """A user's flat tensor, checked, or by default the model's parameters."""
        if value is None:
            return self.sandbox.point()
        size = sum(self.sandbox.sizes)
        if not isinstance(value, Tensor) or value.shape != (size,):
            found = tuple(value.shape) if isinstance(value, Tensor) else type(value).__name__
            raise ValueError(
                f"{name} must be a flat tensor of the {size} trainable parameters, like "
                f"objective.point(), got {found}."
            )
        dtype = torch.promote_types(value.dtype, self.sandbox.dtype)
        return value.detach().to(self.sandbox.device, dtype, copy=True)

    @contextmanager
    def at(self, x: Tensor, higher_order: bool = False) -> Iterator["Session"]:
        """Hold the model at ``x``, for plain autograd. Backward passes belong inside too."""
        with torch.inference_mode(False), torch.enable_grad():
            x = x.detach().clone() if x.is_inference() else x.detach()
            leaves = [piece.detach().requires_grad_() for piece in self.sandbox.split(x)]
            with self.holding(x, leaves, higher_order) as session:
                yield session

    @contextmanager
    def holding(self, x: Tensor, leaves: list[Tensor], higher_order: bool) -> Iterator["Session"]:
        """As ``at``, with pieces of ``x`` that may belong to a ``torch.func`` transform."""
        with ExitStack() as stack:
            stand_ins = stack.enter_context(self.sandbox.holding(leaves))
            seed = stack.enter_context(borrowed_global_state(x.device))
            yield Session(self, x, leaves, stand_ins, seed, higher_order)


class Session:
    """The loss at one point. A single batch is evaluated once; several stream, one at a time."""

    def __init__(
        self,
        loss: TrainingLoss,
        x: Tensor,
        leaves: list[Tensor],
        stand_ins: dict[int, Tensor],
        seed: Callable[[int], None],
        higher_order: bool,
    ) -> None:
        self.loss, self.x, self.leaves, self.ranks = loss, x, leaves, loss.ranks
        self.is_single = known_length(loss.batches) == 1
        self.trusted_kinds: dict[frozenset[str], bool] = {}
        self._stand_ins, self._seed = stand_ins, seed
        self._rewrites = HIGHER_ORDER if higher_order else SECOND_ORDER
        self._held: Evaluation | None = None
        self._weights: list[float] | None = None

    def over(self, batches: Iterable[Any]) -> "Session":
        """The same model at the same point, on other data."""
        other = copy.copy(self)
        other.loss, other.is_single = self.loss.replace(batches=batches), known_length(batches) == 1
        other._held = other._weights = None
        return other

    def release(self) -> None:
        """Let go of the graph that is kept for a single batch."""
        self._held = None

    def evaluate(self, batch: Any, index: int) -> Evaluation:
        loss, dtype = self.loss, self.x.dtype
        widen = any(p.dtype != dtype for p in loss.sandbox.parameters)
        while True:
            recorder = Recorder(
                loss.noise, loss.route, self._stand_ins, self._rewrites, dtype, widen
            )
            private = prepared(batch, self.x)
            self._seed(2 * index)
            token = perturb_stand_in.set(recorder.perturb)
            try:
                with recorder:
                    value = loss.batch_loss(private)
            finally:
                perturb_stand_in.reset(token)
            if recorder.finish():
                break
        if not isinstance(value, Tensor) or value.numel() != 1:
            found = tuple(value.shape) if isinstance(value, Tensor) else type(value).__name__
            raise ValueError(f"The loss must be a scalar tensor, got {found}. Return its mean.")
        recorded = [] if loss.is_opaque else recorder.recorded
        value = value.reshape(()) if value.dim() else value
        return Evaluation(value, recorded, self.leaves, batch, index)

    def batches(self) -> Iterator[tuple[int, Any]]:
        batches = self.loss.batches
        if isinstance(batches, list):
            yield from enumerate(batches)
            return
        with rewound_generators(batches):
            self._seed(1)
            source, index = iter(batches), 0
            while (batch := next(source, _END)) is not _END:
                yield index, batch
                index += 1
                self._seed(2 * index + 1)

    def first(self) -> Evaluation | None:
        """The first batch that has terms, which the next pass reuses. A rank may have none."""
        if self._held is None:
            evaluations = (self.evaluate(batch, index) for index, batch in self.batches())
            self._held = next((each for each in evaluations if each.weight), None)
        return self._held

    def visit(self, use: Callable[[Evaluation], None]) -> None:
        """One pass. A callback, unlike a loop, lets each graph go before the next is built."""
        if self.is_single:
            only = self.first()
            if only is not None:
                use(_checked(only))
            return
        weights = []
        with progress("batches", known_length(self.loss.batches)) as bar:
            for index, batch in self.batches():
                held = self._held
                evaluation = held if held and held.index == index else self.evaluate(batch, index)
                self._held = held = None
                weights.append(evaluation.weight)
                if evaluation.weight:
                    use(_checked(evaluation))
                del evaluation
                bar.update()
        if self._weights not in (None, weights):
            raise ValueError("data gave other batches on a second pass. Pass list(data).")
        self._weights = weights

    def mean(self, of: Callable[[Evaluation], Tensor], zero: Tensor) -> Tensor:
        return Sweep(self, lambda evaluation: evaluation).mean(of, zero)

    def holds_everywhere(self, test: Callable[[Evaluation], bool]) -> bool:
        """Whether the first batch of every rank passes ``test``."""
        first = self.first()
        return not self.ranks.total(first is not None and not test(first))


def _checked(evaluation: Evaluation) -> Evaluation:
    if not evaluation.loss.isfinite():
        raise FloatingPointError(
            f"The loss is {evaluation.loss.item()} on batch {evaluation.index}. "
            "Check the data, and whether training has diverged."
        )
    if not evaluation.loss.requires_grad:
        raise ValueError(
            "The loss does not depend on the trainable parameters. "
            "Check that it is not computed under no_grad, or detached."
        )
    return evaluation


class Sweep(Generic[T]):
    """Repeated passes that each need something built from a batch: kept, for a single batch."""

    def __init__(self, session: Session, build: Callable[[Evaluation], T]) -> None:
        self._session, self._build = session, build
        self._kept: T | None = None

    def release(self) -> None:
        self._kept = None
        self._session.release()

    def visit(self, use: Callable[[Evaluation, T], None]) -> None:
        def on_batch(evaluation: Evaluation) -> None:
            built = self._build(evaluation) if self._kept is None else self._kept
            self._kept = built if self._session.is_single else None
            use(evaluation, built)

        self._session.visit(on_batch)

    def mean(self, of: Callable[[T], Tensor], zero: Tensor) -> Tensor:
        """The weighted mean over all batches of all ranks. ``zero`` gives its shape."""
        session = self._session
        if session.is_single and session.ranks.size == 1:
            values: list[Tensor] = []
            self.visit(lambda _, built: values.append(of(built)))
            return values[0] if values else divided(zero, 0.0)
        total, weights = torch.zeros_like(zero), []

        def add(evaluation: Evaluation, built: T) -> None:
            total.add_(of(built), alpha=evaluation.weight)
            weights.append(evaluation.weight)

        self.visit(add)
        return divided(session.ranks.sum(total), session.ranks.total(sum(weights)))


def divided(total: Tensor, weight: float) -> Tensor:
    if not weight:
        raise ValueError(EMPTY)
    return total / weight
