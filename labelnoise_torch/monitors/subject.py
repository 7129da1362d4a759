"""The data and the loss that monitors measure, and all that has been found out about them.

Monitors that ask for the same share one subject, and so its sample and its trials.
"""

import math
from collections import defaultdict
from collections.abc import Callable, Hashable, Iterable
from dataclasses import dataclass, replace
from typing import Any

from torch.utils.data import DataLoader

from ..objective import (
    BatchIndex,
    CheckCache,
    Isolation,
    ModeFinder,
    ObjectiveSpec,
    Ranks,
    Snapshot,
    as_batches,
    batch_size,
    batches_at_once,
    cost_of_first_batch,
)
from ..support.randomness import borrowed_global_state
from .budget import Budget, budget_for
from .companions import Companions, Place, attributes_of, rebound
from .given import Given, Streamed
from .moment import Stage
from .rows import kept, with_own_objects
from .run import Run
from .sample import Portion, Sample
from .shape import Shape, shape_for

DEFAULT_EXAMPLES, ALL_EXAMPLES = 512, 4096
# A costly batch is cut to no fewer examples than this.
_FEWEST_EXAMPLES = 32
# Spreading the sample holds the first points back for an epoch, too long in a shorter run.
_EPOCHS_TO_SPREAD = 2


@dataclass(frozen=True, eq=False)
class Wish:
    """What a monitor asks to measure. With ``needs_all``, every rank gets all the data."""

    data: Any
    loss_fn: Callable[[Any, Any], Any] | None
    examples: int | None
    batch_statistics: bool
    needs_all: bool

    @property
    def key(self) -> Hashable:
        return id(self.data), id(self.loss_fn), self.examples, self.batch_statistics, self.needs_all


@dataclass(frozen=True)
class Prepared:
    """So many ``passes`` of its gradient, or operations on ``vectors`` of the model's size, would
    take as long as the whole run."""

    objective: ObjectiveSpec
    passes: float
    vectors: float
    examples: int
    is_whole: bool


class Subject:
    def __init__(self, run: Run, wish: Wish) -> None:
        self._run, self.wish = run, wish
        self._data = run.data if wish.data is None else wish.data
        self._size = wish.examples or (ALL_EXAMPLES if wish.needs_all else DEFAULT_EXAMPLES)
        self._finder = ModeFinder()
        self._given: Given | None = None
        self._budget: Budget | None = None
        self._at_once, self._batch_size, self._shape = 1, 1, Shape()
        self._key: object = None  # while this stays the same, so do the shape and the checks
        self._checks: dict[Any, CheckCache] = defaultdict(CheckCache)
        self.failure: Exception | None = None  # which ends its measurements for the rest of the run
        self.sample: Sample | None = None
        self.has_doubts = False  # on any rank, about which attributes belong to a batch
        self.start_sample()

    @property
    def is_replayed(self) -> bool:
        """Whether the loss is the run's own step, which can be checked against a real one."""
        return self.wish.loss_fn is None and self._run.is_checkable

    @property
    def takes_batches(self) -> bool:
        return self.sample is not None and not self.sample.is_complete and self.failure is None

    @property
    def is_filling(self) -> bool:
        """Whether its points have to wait: for batches, or to see what belongs to each."""
        return self.takes_batches or (self.has_doubts and self.failure is None)

    @property
    def is_sized(self) -> bool:
        return self._budget is not None

    @property
    def is_empty(self) -> bool:
        """Whether it still waits for its first batch."""
        return self.sample is not None and self.is_filling and self.sample.is_empty

    def start_sample(self) -> None:
        self._dicts = Snapshot(self._run.modules()).dicts()
        self.companions = Companions(self._dicts if self._run.is_checkable else [])
        if self._data is None:
            census, length = self._run.census(), self._run.length()
            epochs = (length.steps or 0) * length.batches_in_step / (census.batches or math.inf)
            self.sample = Sample(self._size, self._run.ranks, census, epochs >= _EPOCHS_TO_SPREAD)

    def offer(self, batch: Any, index: int) -> None:
        if self.sample is not None and self.takes_batches and self.sample.takes_next():
            self.sample.offer(batch, index, self.companions.present())

    def _loss(self, item: tuple[Any, int, dict[Place, Any]]) -> Any:
        batch, index, companions = with_own_objects(item)
        for (place, name), value in companions.items():
            self._dicts[place][name] = value
        loss_fn = self.wish.loss_fn
        return loss_fn(self._run.model, batch) if loss_fn else self._run.loss(batch, int(index))

    def _portions(self, stage: Stage) -> tuple[list[Portion], Iterable[Any] | None]:
        """The batches that are held, and the stream of all if there are more."""
        names = self.companions.names()
        if self.sample is not None:
            return [
                replace(each, companions={n: v for n, v in each.companions.items() if n in names})
                for each in self.sample.portions()
            ], None

        def transfer(batch: Any, index: int) -> Portion:
            with Isolation(stage.reach, stage.values):
                before = attributes_of(self._dicts)
                batch = self._run.transfer(kept(batch))
                own = rebound(self._dicts, before)
                if not names <= own.keys():
                    self._run.announce(batch, index)
                    own |= {key: v for key, v in self.companions.present().items() if key in names}
                return Portion(batch, BatchIndex(index), own)

        if self._given is None:
            self._given = self._read(mixed=False)
            first = self._given.portions(transfer)[:1] if isinstance(self._data, DataLoader) else []
            if first and self._alone(stage, first)[0].state.statistics:
                self._given = self._read(mixed=True)
        stream = None if self._given.stream is None else Streamed(self._given.stream, transfer)
        return self._given.portions(transfer), stream

    def _read(self, mixed: bool) -> Given:
        wish, run = self.wish, self._run
        ranks = 1 if wish.needs_all else run.ranks.size
        share = None if wish.needs_all or not wish.examples else -(-wish.examples // ranks)
        return Given(as_batches(self._data, run.has_criterion, mixed, ranks > 1), share, self._size)

    def _alone(self, stage: Stage, portions: list[Portion]) -> tuple[ObjectiveSpec, Hashable]:
        """The loss on these batches as they were trained on, and a mark of its form."""
        objective = ObjectiveSpec(stage.state(), [portion.item for portion in portions], self._loss)
        training, uses_statistics = objective.state.training, self.wish.batch_statistics
        state, form = self._finder.find(objective, training, uses_statistics)
        objective = replace(objective, state=state)
        return objective, (form, frozenset(map(id, stage.weights)), stage.shapes)

    def size_up(self, stage: Stage) -> None:
        """Count the cost of a batch, and cut the default sample to what the run can afford."""
        with borrowed_global_state(next(self._run.model.parameters()).device) as seed:
            seed(0)
            self._size_up(self._alone(stage, self._portions(stage)[0])[0])

    def _size_up(self, objective: ObjectiveSpec) -> None:
        x, ranks, found = objective.point(), self._run.ranks, None
        with objective.alone_at(x) as loss:
            if (first := loss.first()) is not None:
                cost = cost_of_first_batch(loss.over([first.batch]))
                at_once = 1 if first.has_batch_statistics else batches_at_once(cost, x.device)
                found = cost, max(at_once, 1), batch_size(first.batch)
        if (found := next(filter(None, ranks.gather(found)), None)) is None:
            return  # every batch so far was skipped
        cost, self._at_once, self._batch_size = found
        trained = self._batch_size
        if self.sample is None:
            trained = self._run.census().batch_size or min(trained, _FEWEST_EXAMPLES)
        self._budget = budget_for(cost, x, self._run.length(), trained / self._batch_size)
        if self.sample is not None and not (self.wish.examples or self.wish.needs_all):
            batches = self._budget.affordable_batches(self._at_once, self._batch_size)
            examples = int(batches) * self._batch_size or int(batches * self._batch_size)
            examples = max(examples, min(_FEWEST_EXAMPLES, self._batch_size))
            self._size = min(self._size, examples * ranks.size)
            self.sample.shrink(self._size)

    def prepare(self, stage: Stage) -> Prepared:
        """All ranks call this together."""
        with borrowed_global_state(next(self._run.model.parameters()).device) as seed:
            seed(0)
            if not self.is_sized:
                self.size_up(stage)
            portions, stream = self._portions(stage)
            objective, form = self._alone(stage, portions)
            key = form, id(self.sample), [(e.index, e.rows, [*e.companions]) for e in portions]
            # Trials that span the ranks are repeated on all of them or on none.
            if self._run.ranks.total(key != self._key):
                self._key, self._checks = key, defaultdict(CheckCache)
                self._shape = Shape() if stream else shape_for(objective, portions, self._at_once)
        renewed = {noise: each.at_a_later_step() for noise, each in self._checks.items()}
        self._checks = defaultdict(CheckCache, renewed)
        if self._budget is None:
            raise ValueError("No batch has had a loss so far. Pass data= with batches that do.")
        return self._prepared(objective, portions, stream, self._budget)

    def _prepared(
        self, alone: ObjectiveSpec, portions: list[Portion], stream: Any, budget: Budget
    ) -> Prepared:
        batches = self._shape.of(portions)
        examples, pieces = sum(map(batch_size, batches)), len(batches)
        if stream is not None and self._given is not None:
            examples, pieces = self._given.length * self._batch_size, self._given.length
        source = self.sample or self._given
        is_uncut = not self._shape.cuts and any(portion.rows for portion in portions)
        is_whole = source is not None and source.is_whole and not (self.wish.needs_all and is_uncut)
        ranks = self._run.ranks
        is_shared = self.sample is not None or not self.wish.needs_all
        objective = alone.on(stream or batches, ranks if is_shared else Ranks())
        objective = replace(objective, checks_by_noise=self._checks)
        shares = ranks.gather(
            (budget.passes(examples / self._batch_size, pieces), examples, is_whole)
        )
        passes, counts, wholes = zip(*shares, strict=True)
        examples = sum(counts) if is_shared else examples
        return Prepared(objective, min(passes), budget.run / budget.vector, examples, all(wholes))
